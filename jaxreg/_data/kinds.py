"""What each column of an expression held at the fit, so that new rows are read the same way."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxreg._core import checks
from jaxreg._data import uses
from jaxreg._data.columns import Category, as_numbers, known_codes, missing
from jaxreg._data.expressions import columns_of
from jaxreg._data.text import resemblance, respellings

_MOST_LEVELS = 10_000  # more distinct texts than this are not remembered
_NUMBERS = {"b": "truth", "i": "integer", "u": "integer", "f": "float"}


@dataclasses.dataclass(frozen=True)
class Kind:
    column: Any
    name: str  # "truth", "integer", "float", "text", "category", "ordered", or pandas' type
    levels: tuple[Any, ...] = ()  # none for free text, which new rows are not expected to repeat
    is_closed: bool = False  # whether other levels are refused
    may_be_missing: bool = False

    def conform(self, values: Any) -> Any:
        """A column of new rows, as one of this kind."""
        is_other = not isinstance(values, np.ndarray | Category)
        if self.name in _NUMBERS.values() and not is_other:
            return self._numbers(values)
        if self.name in ("text", "category", "ordered") and not is_other:
            return self._category(values)
        if missing(values).all():
            import pandas  # which formulaic requires

            return pandas.Series([None] * len(values), dtype=self.name)
        if is_other and (values.dtype == self.name or self.name.startswith(("date", "time"))):
            try:
                return values.astype(self.name)
            except TypeError:  # such as times with a zone and without
                pass
        raise self._refusal(values.dtype if is_other else _name(values))

    def _numbers(self, values: np.ndarray | Category) -> np.ndarray:
        numbers = as_numbers(self.column, values) if isinstance(values, Category) else values
        if self.name == "truth":
            is_absent = np.isnan(numbers)
            is_truth = (numbers == 0) | (numbers == 1) | is_absent
            checks.require(f"column {self.column!r}", numbers, is_truth, "True or False")
            return numbers if is_absent.any() else numbers.astype(bool)
        if self.name == "float":
            return numbers if numbers.dtype.kind == "f" else numbers.astype(float)
        if numbers.dtype.kind in "iu":
            return numbers
        are_whole = (np.abs(numbers, dtype=float) < 2**53).all() and not (numbers % 1).any()
        return numbers.astype(np.int64) if are_whole else numbers

    def _category(self, values: np.ndarray | Category) -> Category:
        given = Category.of(values)
        if self.is_closed:
            known_codes(self.column, given, self.levels)
        is_unseen = given.codes_among(self.levels) < 0
        unseen = [given.levels[k] for k in np.unique(given.codes[is_unseen]) if k >= 0]
        if self.name == "text" and unseen and isinstance(values, np.ndarray):
            raise self._refusal(_name(values))
        levels = (*self.levels, *unseen)
        is_declared = self.name != "text"
        codes = given.codes_among(levels)
        return Category(levels, codes, not is_declared, is_declared, self.name == "ordered")

    def _refusal(self, found: object) -> ValueError:
        return ValueError(
            f"column {self.column!r} was of the type {self.name} in the fit, but is {found} now; "
            "convert it"
        )


def kinds_of(expression: Any, columns: Mapping[Any, Any]) -> tuple[Kind, ...]:
    """The kind of each of the training ``columns`` that ``expression`` reads."""
    compared = list(uses.comparisons(expression))
    filled = uses.with_gaps_filled(expression)
    own = uses.in_own_functions(expression)
    kinds = []
    for column in dict.fromkeys(columns_of(expression)):
        values = columns[column]
        may_be_missing = column in filled or (column in own and bool(missing(values).any()))
        kind = Kind(column, _name(values), may_be_missing=may_be_missing)
        if isinstance(values, Category) and not _is_free_text(values):
            constants = [constant for name, constant in compared if name == column]
            _require_spelt_alike(column, constants, values.levels)
            is_closed = bool(constants) or values.is_ordered or uses.reads_order(expression)
            kind = dataclasses.replace(kind, levels=values.levels, is_closed=is_closed)
        kinds.append(kind)
    return tuple(kinds)


def _name(values: Any) -> str:
    if isinstance(values, Category):
        return "ordered" if values.is_ordered else "category" if values.is_declared else "text"
    return _NUMBERS[values.dtype.kind] if isinstance(values, np.ndarray) else str(values.dtype)


def _is_free_text(values: Category) -> bool:
    if values.is_declared:
        return False
    if len(values.levels) > _MOST_LEVELS:
        return True
    return resemblance(values.levels, values.counts()) in ("an identifier", "dates or times")


def _require_spelt_alike(column: Any, constants: list[Any], levels: tuple[Any, ...]) -> None:
    absent = [each for each in constants if np.isscalar(each) and each not in levels]
    for constant, level in respellings(absent, levels).items():
        raise ValueError(
            f"the formula compares column {column!r} with {constant!r}, which no row equals, "
            f"though some are {level!r}; write the two alike"
        )
