"""Telling the levels of a category from dates, amounts and identifiers that were left as text."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

import numpy as np

_FEWEST_IDS = 20  # fewer distinct texts than this are never taken for identifiers
_MOST_BANDS = 12  # so few amounts or times may be levels, as "36 months" and "60 months" are
_MOST_UNITS = 6  # among more words than this, the numbers are parts of names
_MOST_READ = 1000  # the commonest levels, which stand for all

_DIGITS = r"[.,]?\d[\d.,'’ ]*"
_SIGN = "[-+−–]?"
_CURRENCIES = (
    "aed ars aud bdt bgn brl cad chf clp cny cop czk dkk egp eur euro euros gbp ghs hkd huf idr "
    "ils inr isk jpy kes krw kwd kzt lkr mxn myr ngn nok npr nzd php pkr pln qar rmb ron rsd rub "
    "sar sek sgd thb twd tzs uah ugx usd vnd xaf xof zar"
)
_CURRENCY = (  # two letters with no space, as in "FR10" and "rs334", begin a code
    rf"(?:[a-z]{{0,2}}[$£¥€₠-₿¢฿]|(?:{_CURRENCIES.replace(' ', '|')}|"
    r"(?:fr|kr|kč|rp|rs|tl|zł)(?!\d))\.?)"
)
_NUMBER = re.compile(
    rf"\(? ?{_SIGN} ?(?:{_CURRENCY}|%)? ?\(?{_SIGN}{_DIGITS}(?:e[-+]?\d+)?"
    rf"-? ?(?:[%‰]|{_CURRENCY})?\)?"
)
_UNIT = r"(?:/?[^\W\d_]|/(?:5|10+)\b|[%°'\"′])(?:[^\W\d_]|[°'\"′/.·% ]|(?<=m)[23]\b)*"
_AMOUNT = re.compile(
    rf"(?:[~≈<>≤≥]|ca\.?|about|approx\.?)? ?{_SIGN}{_CURRENCY}? ?{_SIGN}"
    rf"{_DIGITS}(?:({_UNIT})(?:\d[\d.,]* ?{_UNIT}){{0,2}})?"  # as in "1h 30m"
)

_DAY = r"(?:0?[1-9]|[12]\d|3[01])"
_MONTH = r"(?:0?[1-9]|1[0-2])"
_YEAR = r"(?:1[6-9]|2[01])\d\d"
_NAME = (
    r"(?:jan|ene|gen|f[eé][bv]|m[aä]r|mrt|a[pbv]r|ma[yig]|mei|ju[nli]|giu|lug|aug|ago|ao[uû]|"
    r"se[pt]|o[ckut]t|nov|d[eéi][cz])[^\W\d_]{0,7}\.?"
)
_PLAIN_NAME = (  # with only a number beside it, `_NAME` would take "Market 12" for a date
    r"(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?|"
    r"sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?|mär|mrz|mrt|mai|mei|okt|dez|dic)\.?"
)
_NTH = rf"{_DAY}(?:st|nd|rd|th|\.)?"
_CLOCK = (
    r"(?:\d{1,3}:[0-5]\d(?::[0-5]\d(?:[.,]\d+)?)?(?: ?[ap]\.?m\.?)?|\d\d?(?:\.\d\d)? ?[ap]\.?m\.?)"
    r"(?: ?[a-z]{1,4})?(?: ?[-+]\d\d(?::?\d\d)?)?"
)
_DAYS = (
    rf"{_YEAR}[-/.年] ?(?:{_MONTH}|{_NAME})[-/.月] ?{_DAY}[.日]?",
    rf"{_DAY}[-/.] ?{_DAY}[-/.] ?{_YEAR}",
    rf"{_DAY}/{_DAY}/\d\d",
    rf"{_NTH}[-/ ]?(?:of |de )?{_NAME}[-/, ']*(?:de )?(?:{_YEAR}|\d\d)",
    rf"{_NAME}[-/ ]{_NTH}(?:[-/, ]+| {_CLOCK} )(?:{_YEAR}|\d\d)",
    rf"{_YEAR}\d{{4}}t\d{{4,6}}z?",
)
_AND_TIME = rf"(?:(?:t|,? (?:at )?){_CLOCK})?"
_DATE = re.compile(rf"(?:[^\W\d_]{{2,10}}\.?,? )?(?:{'|'.join(_DAYS)}){_AND_TIME}")
_TIMES = (  # these could be codes or bands too
    rf"(?:\d+ days?,? )?{_CLOCK}",
    rf"\d\d?[-/.]\d\d?[-/.]\d\d{_AND_TIME}",
    rf"{_YEAR}(?:[-/m]{_MONTH}|[-/ ]?(?:q[1-4]|w\d\d?|{_NAME}))",
    rf"(?:{_MONTH}[-/]|q[1-4][-/ ]){_YEAR}",
    rf"{_NAME}[-/, ]+{_YEAR}",
    rf"{_PLAIN_NAME}[-/, ']+(?:\d\d|{_NTH})",
    rf"{_NTH}[-/ ]{_PLAIN_NAME}",
    rf"{_DAY}/{_DAY}",
)
_TIME = re.compile("|".join(_TIMES))
_INVISIBLE = dict.fromkeys([0, 0xAD, *range(0x200B, 0x2010), 0x2060, 0xFEFF])


def spelling(value: object) -> str:
    """Text without its letter case and its stray or invisible spaces.

    >>> spelling(" New  York ")
    'new york'
    """
    text = unicodedata.normalize("NFKC", str(value)).translate(_INVISIBLE)
    return " ".join(text.casefold().split())


def respellings(texts: Iterable[object], known: Iterable[object]) -> dict[object, object]:
    """For each of ``texts`` that differs in `spelling` alone from a known one, the first such."""
    firsts = {spelling(each): each for each in reversed(list(known))}
    return {text: first for text in texts if (first := firsts.get(spelling(text), text)) != text}


def resemblance(levels: Sequence[str], counts: np.ndarray) -> str | None:
    """What text with these distinct values, so often each, looks like; None for a category.

    >>> resemblance(["EUR 120", "EUR 85"], np.ones(2)), resemblance(["A1", "18-25"], np.ones(2))
    ('numbers', None)
    """
    commonest = np.argsort(-counts, kind="stable")[:_MOST_READ]
    texts = [spelling(levels[k]) for k in commonest]

    def are_most(matches: Iterable[object]) -> bool:
        found = np.array([bool(match) for match in matches], bool)
        return bool(2 * found.sum() > len(found) or counts[commonest] @ found > 0.8 * counts.sum())

    is_sparse = 2 * len(levels) > counts.sum()  # fewer than two rows for each value
    is_varied = len(levels) > _MOST_BANDS or (is_sparse and 2 * len(levels) > _MOST_BANDS)
    if are_most(_DATE.fullmatch(v) or (is_varied and _TIME.fullmatch(v)) for v in texts):
        return "dates or times"
    if not _are_codes(levels) and are_most(map(_NUMBER.fullmatch, texts)):
        return "numbers"
    amounts = [_AMOUNT.fullmatch(text) for text in texts]
    if is_varied and not _are_codes(levels) and are_most(amounts) and _share_units(amounts):
        return "numbers"
    return "an identifier" if is_sparse and len(levels) >= _FEWEST_IDS else None


def _are_codes(levels: Sequence[str]) -> bool:
    """Whether they are digits of one length with leading zeros, such as "007"."""
    has_one_length = len(set(map(len, levels))) == 1 and len(levels[0]) > 1
    return has_one_length and all(map(str.isdigit, levels)) and min(levels).startswith("0")


def _share_units(amounts: Sequence[re.Match[str] | None]) -> bool:
    """Whether many numbers have a few units, unlike the seats "12A" or the ordinals "3rd"."""
    found = [amount for amount in amounts if amount]
    units = {amount[1].strip() for amount in found if amount[1]}
    are_letters = len(units) > 1 and all(len(unit) == 1 for unit in units)
    is_label = are_letters and not units <= set("kmbtghsd%")
    is_ordinal = any(unit.split()[0] == "th" for unit in units)
    varies = 2 * len({tuple(re.findall(r"\d+", each[0])) for each in found}) > len(found)
    return varies and len(units) <= _MOST_UNITS and not (is_label or is_ordinal)
