"""The parts of an encoding.

A term, such as ``area:gender``, is made of products of factors. A factor is a category, with a
column for each level, or numbers in one column or several.
"""

import contextlib
import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxreg._data.by_row import Sample
from jaxreg._data.columns import (
    Category,
    agree,
    as_matrix,
    as_numbers,
    known_codes,
    missing,
    require_usable,
    take,
)
from jaxreg._data.evaluation import compute
from jaxreg._data.expressions import Code, Column, columns_of
from jaxreg._data.kinds import Kind
from jaxreg._data.text import respellings

Product = tuple[tuple[int, bool], ...]  # each factor's place, and whether it drops its reference


class Entries(NamedTuple):
    """A few entries in each row of a matrix: ``values[i, k]`` lies in column ``places[i, k]``."""

    values: np.ndarray  # (rows, entries)
    places: np.ndarray  # the same, or (1, entries) where every row has every column
    width: int

    @classmethod
    def dense(cls, values: np.ndarray) -> "Entries":
        return cls(values, np.arange(values.shape[1])[None], values.shape[1])

    def times(self, other: "Entries") -> "Entries":
        """The product of each column with each of ``other``'s. Its own columns vary fastest."""
        values = other.values[:, :, None] * self.values[:, None]
        places = other.places[:, :, None] * self.width + self.places[:, None]
        flat = (v.reshape(len(v), v.shape[1] * v.shape[2]) for v in (values, places))
        return Entries(next(flat), next(flat), self.width * other.width)


@dataclasses.dataclass(frozen=True)
class Factor:
    name: Any
    expression: Any
    levels: tuple[Any, ...] | None = None  # of a category
    fields: tuple[Any, ...] | None = None  # the labels of several columns, or of contrasts
    reference: int | None = None  # where the columns sum to 1, the one that may be dropped
    contrasts: Any = None  # (levels, fields), which takes the place of dropping a level
    # Of the columns that it computes with. A bare column needs none, and older files have none.
    kinds: tuple[Kind, ...] = dataclasses.field(default=(), compare=False)
    sample: Sample | None = dataclasses.field(default=None, compare=False)

    def labels(self, is_reduced: bool) -> list[Any]:
        """The names of its columns."""
        if is_reduced and self.contrasts is not None:
            return [f"{self.name}[{field}]" for field in self.fields or ()]
        parts = self.fields if self.levels is None else self.levels
        if parts is None:
            return [self.name]
        dropped = self.reference if is_reduced else None
        return [f"{self.name}[{part}]" for k, part in enumerate(parts) if k != dropped]

    def compute(self, columns: Mapping[Any, Any]) -> Any:
        """Its expression's value on new rows."""
        if not self.kinds:
            return compute(self.name, self.expression, columns, is_exact=False)
        own = {kind.column: kind.conform(columns[kind.column]) for kind in self.kinds}
        values = compute(self.name, self.expression, own)
        for kind in self.kinds:
            if kind.levels and (unseen := own[kind.column].levels[len(kind.levels) :]):
                spellings = respellings(unseen, kind.levels)
                self.require_alike(values, own, kind.column, spellings)
        return values

    def require_alike(
        self, values: Any, columns: Mapping[Any, Any], name: Any, spellings: Mapping[Any, Any]
    ) -> None:
        """Refuse ``values`` that would change if a column had these other ``spellings``."""
        if not spellings:
            return
        text = columns[name]
        respelt = Category(tuple(spellings.get(v, v) for v in text.levels), text.codes)
        respelt = dataclasses.replace(text, codes=respelt.codes_among(text.levels))
        if not agree(values, compute(self.name, self.expression, {**columns, name: respelt})):
            odd, usual = next(iter(spellings.items()))
            raise ValueError(
                f"column {name!r} has text that differs only in spaces or letter case, such as "
                f"{odd!r} and {usual!r}, and {self.name} tells them apart. Spell them alike, or "
                "fit with a categorical column that declares both if they are different levels"
            )

    def read(self, values: Any) -> np.ndarray:
        """From what its expression gives: each row's level, or numbers of shape (rows, columns)."""
        if self.levels is not None:
            return self._codes(Category.of(values))
        numbers = as_numbers(self.name, values) if isinstance(values, Category) else values
        numbers = as_matrix(numbers)
        if not isinstance(self.expression, Column) and not np.isfinite(numbers).all():
            row = int(np.isfinite(numbers).all(axis=1).argmin())
            raise ValueError(
                f"{self.name} is NaN or infinite at row {row} of X; change the formula, or drop "
                "such rows"
            )
        return numbers

    def _codes(self, values: Category) -> np.ndarray:
        assert self.levels is not None
        if (values.codes < 0).any():
            require_usable({self.name: values})
        return known_codes(self.name, values, self.levels)

    def read_idle(
        self, columns: Mapping[Any, Any], used: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """`read` of `compute`, where only the ``used`` rows have a weight.

        One of those stands in for the others where they cannot be encoded. The second result
        says which rows it stands in for.
        """
        own = {name: columns[name] for name in columns_of(self.expression)}
        is_used = np.zeros(len(next(iter(own.values()))), bool)
        is_used[used] = True
        levels = self.levels if isinstance(self.expression, Column) else None

        def read(is_kept: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            rows = take(own, np.where(is_kept, np.arange(len(is_kept)), used[0]))
            require_columns(rows, [self])
            return self.read(self.compute(rows)), ~is_kept

        with contextlib.suppress(ValueError):
            return read(np.ones_like(is_used))
        with contextlib.suppress(ValueError):
            return read(is_used | np.all([_is_like(v, used, levels) for v in own.values()], axis=0))
        return read(is_used)

    def entries(self, values: np.ndarray, is_reduced: bool) -> Entries:
        """Its columns, from what `read` gives."""
        if self.levels is None:
            dropped = self.reference if is_reduced else None
            return Entries.dense(values if dropped is None else np.delete(values, dropped, axis=1))
        if is_reduced and self.contrasts is not None:
            return Entries.dense(self.contrasts[values])
        codes, width = values[:, None], len(self.levels)
        if not is_reduced:
            return Entries(np.ones(codes.shape), codes, width)
        is_later = codes >= (self.reference or 0)
        places = (codes - is_later).clip(min=0)
        return Entries(1.0 * (codes != self.reference), places, width - 1)


def _is_like(values: Any, used: np.ndarray, levels: tuple[Any, ...] | None) -> np.ndarray:
    """Which rows of a column have a level of the ``used`` rows, or a number within their range."""
    if levels is not None:
        return Category.of(values).codes_among(levels) >= 0
    if isinstance(values, Category):
        return np.isin(values.codes, values.codes[used])
    if not isinstance(values, np.ndarray):
        return ~missing(values)
    return np.asarray(
        (values >= np.fmin.reduce(values[used])) & (values <= np.fmax.reduce(values[used]))
    )


@dataclasses.dataclass(frozen=True)
class FormulaTerm:
    _stored_name = "Term"
    name: Any
    products: tuple[Product, ...]


def require_columns(
    columns: Mapping[Any, Any],
    factors: Sequence[Factor],
    as_text: Iterable[Any] = (),
    rows: np.ndarray | None = None,
) -> None:
    """`require_usable`. Code may take dates and infinity too, and gaps if it fills them in."""
    listed = {}
    coded = {}
    for factor in factors:
        if not isinstance(factor.expression, Code):
            for name in columns_of(factor.expression):
                is_plain = isinstance(columns[name], np.ndarray | Category)
                listed[name] = columns[name] if is_plain else None
            continue
        for kind in factor.kinds:
            if not kind.may_be_missing:
                values = columns[kind.column]
                is_category = isinstance(values, Category)
                coded[kind.column] = values if is_category else np.where(missing(values), np.nan, 0)
    require_usable(coded | listed, as_text, rows)
