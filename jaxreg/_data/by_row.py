"""Checks that a row's value depends on that row alone, and on nothing that may change later."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxreg._data import uses
from jaxreg._data.columns import Category, agree, comparable, missing, take
from jaxreg._data.evaluation import compute
from jaxreg._data.expressions import Code
from jaxreg._data.scope import is_data, is_fixed

_SPREAD = 4  # rows that are tried alone, besides those with an extreme or a missing value
_SAMPLED = 64  # made-up rows, on which the caller's functions are held to their first answers


class Sample(NamedTuple):
    """Made-up rows, and the values that a factor gave them at the fit."""

    columns: dict[Any, Any]
    values: np.ndarray


def require_no_summary(name: Any, expression: Any) -> None:
    """Refuse a call such as ``x.mean()``, even where it has no effect on the training rows."""
    if call := uses.summary_in(expression):
        raise _mixes_rows(name, f", through {call}")


def require_by_row(name: Any, code: Code, columns: Mapping[Any, Any], values: Any) -> None:
    """Refuse code that gives other ``values`` when it sees fewer rows, or in another order."""
    whole = comparable(values)
    every = np.arange(len(whole))
    own = {column: columns[column] for column in code.columns.values()}
    alone = {*np.linspace(0, every[-1], _SPREAD).astype(int)}
    alone |= {row for each in (*own.values(), whole) for row in _unusual(each)}
    for rows in (every[: len(every) // 2 - 1 : -1], *np.c_[sorted(alone)]):
        again = _attempt(name, code, take(own, rows))
        # Code that fails on a single row will say so itself.
        if len(rows) > 1 if again is None else not agree(whole[rows], again):
            raise _mixes_rows(name)
    # New rows may have gaps, though these have none.
    for column in uses.with_gaps_filled(code):
        some = take(own, np.linspace(0, every[-1], _SAMPLED).astype(int))
        some[column] = _with_gap(some[column], row := _SAMPLED // 2)
        among = _attempt(name, code, some)
        again = _attempt(name, code, take(some, np.array([row])))
        if among is not None and again is not None and not agree(among[[row]], again):
            raise _mixes_rows(name)


def sample_of(name: Any, code: Code, columns: Mapping[Any, Any]) -> Sample | None:
    """A record of what the caller's own functions and objects do, if ``code`` uses any."""
    if all(map(is_fixed, code.source.scope.values())):
        return None
    made_up = {column: _spread(columns[column]) for column in code.columns.values()}
    can_be_stored = all(isinstance(v, Category) or is_data(v) for v in made_up.values())
    values = _attempt(name, code, made_up) if can_be_stored else None
    return None if values is None else Sample(made_up, values)


def require_unchanged(name: Any, code: Code, sample: Sample) -> None:
    again = _attempt(name, code, sample.columns)
    if again is None or not agree(sample.values, again):
        raise ValueError(
            f"{name} no longer gives the values that it gave in the fit, since a function or an "
            "object that it uses has changed. Restore that, or fit again"
        )


def _attempt(name: Any, code: Code, columns: Mapping[Any, Any]) -> np.ndarray | None:
    try:
        return comparable(compute(name, code, columns))
    except Exception:  # the caller's code may raise anything
        return None


def _unusual(values: Any) -> list[int]:
    """The rows of the least value, the greatest, and the first that is missing."""
    if isinstance(values, Category):
        values = np.where(values.codes < 0, np.nan, values.counts().take(values.codes, mode="clip"))
    numbers = np.asarray(values).reshape(len(values), -1)[:, 0]
    if numbers.dtype.kind not in "biufmM" or (is_gap := np.isnan(numbers)).all():
        return []
    present = np.flatnonzero(~is_gap)
    return [*present[[numbers[present].argmin(), numbers[present].argmax()]], int(is_gap.argmax())]


def _with_gap(values: Any, row: int) -> Any:
    is_kept = np.arange(len(values)) != row
    if isinstance(values, Category):
        return dataclasses.replace(values, codes=np.where(is_kept, values.codes, -1))
    return (
        np.where(is_kept, values, np.nan)
        if isinstance(values, np.ndarray)
        else values.where(is_kept)
    )


def _spread(values: Any) -> Any:
    """A column's distinct values at even steps, so that no row of the data is kept."""
    keys = values.codes if isinstance(values, Category) else np.asarray(values)
    is_gap = missing(values)
    present = np.flatnonzero(~is_gap)
    if keys.dtype != object:
        present = present[np.unique(keys[present], return_index=True)[1]]
    rows = np.append(present, np.flatnonzero(is_gap)[:1])
    return take({0: values}, rows[np.linspace(0, len(rows) - 1, _SAMPLED).astype(int)])[0]


def _mixes_rows(name: Any, how: str = "") -> ValueError:
    return ValueError(
        f"{name} gives a row a value that depends on the other rows{how}, so new rows would be "
        "mispredicted. Use center or scale, or compute the number beforehand and name it in the "
        "formula, or make the whole a column of X"
    )
