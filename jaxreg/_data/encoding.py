"""How a data frame becomes a matrix: a record, which a result keeps to encode new rows.

A term, such as ``area:gender``, is made of products of factors. A factor is a category, with a
column for each level, or numbers in one column or several.
"""

import dataclasses
import functools
import hashlib
import itertools
import json
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from jaxreg._core import checks
from jaxreg._core.labels import Columns
from jaxreg._core.resources import require_room
from jaxreg._data.columns import Category, Frame, require_usable
from jaxreg._data.expressions import Code, Column, as_numbers, columns_of, evaluate

_FEWEST_SPARSE = 64  # columns of a sparse matrix; a narrower one is quicker dense
_MOST_FILLED = 0.25  # the share of a sparse matrix's entries that may be non-zero
_NAME = 128  # bytes of a column's name, roughly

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
    fields: tuple[Any, ...] | None = (
        None  # the labels of numbers in several columns, or of contrasts
    )
    reference: int | None = None  # where the columns sum to 1, the one that may be dropped
    contrasts: Any = None  # (levels, fields), which takes the place of dropping a level

    def labels(self, is_reduced: bool) -> list[Any]:
        """The names of its columns."""
        if is_reduced and self.contrasts is not None:
            return [f"{self.name}[{field}]" for field in self.fields or ()]
        parts = self.fields if self.levels is None else self.levels
        if parts is None:
            return [self.name]
        dropped = self.reference if is_reduced else None
        return [f"{self.name}[{part}]" for k, part in enumerate(parts) if k != dropped]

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
        codes = values.codes_among(self.levels)
        if (codes >= 0).all():
            return codes
        require_usable({self.name: values})
        unseen = [values.levels[code] for code in np.unique(values.codes[codes < 0])]
        raise ValueError(
            f"column {self.name!r} has level{'s' * (len(unseen) > 1)} {checks.listing(unseen)}, "
            f"first at row {codes.argmin()}, which the model does not know. It has "
            f"{checks.listing(self.levels)}. Map such rows to one of those, or drop them, or fit "
            "with a categorical column that declares every level"
        )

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
        places = np.maximum(codes - (codes >= self.reference), 0)
        return Entries(1.0 * (codes != self.reference), places, width - 1)


def as_matrix(values: Any) -> np.ndarray:
    """One column or several, as (rows, columns). A transform may give them in a dictionary."""
    array = np.column_stack(list(values.values())) if isinstance(values, dict) else values
    array = np.asarray(array, float)
    return array[:, None] if array.ndim == 1 else array


@dataclasses.dataclass(frozen=True)
class Term:
    name: Any
    products: tuple[Product, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Encoding:
    """Equal encodings compare equal, so that results which share one share compiled programs."""

    factors: tuple[Factor, ...]
    terms: tuple[Term, ...]
    formula: str | None = None

    @functools.cached_property
    def digest(self) -> str:
        return hashlib.blake2b(json.dumps(self, default=_as_json).encode()).hexdigest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Encoding) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def __repr__(self) -> str:
        return f"Encoding({self.formula or ' + '.join(str(term.name) for term in self.terms)})"

    @functools.cached_property
    def columns(self) -> Columns:
        """The names of the matrix's columns, and what each is made from."""
        names, terms, sources, references = [], [], {}, {}
        for term in self.terms:
            own = [name for product in term.products for name in self._names(term, product)]
            names += own
            terms += [term.name] * len(own)
            if len(term.products) == 1 and len(term.products[0]) == 1:
                ((place, is_reduced),) = term.products[0]
                factor = self.factors[place]
                if len(used := set(columns_of(factor.expression))) == 1:
                    sources[term.name] = used.pop()
                if is_reduced and factor.levels and factor.contrasts is None:
                    references[term.name] = factor.reference or 0
        return Columns(names, terms, sources, references)

    def _names(self, term: Term, product: Product) -> list[Any]:
        labels = [self.factors[place].labels(is_reduced) for place, is_reduced in product]
        if len(labels) == 1:
            return labels[0]
        count = math.prod(map(len, labels))
        remedy = "merge rare levels, or leave the term out"
        require_room(f"the {count:,} columns of {term.name}", count * _NAME, np.uint8, remedy)
        return [":".join(map(str, each[::-1])) for each in itertools.product(*labels[::-1])]

    def encode(self, frame: Frame) -> Any:
        """The matrix for new rows."""
        columns = read_columns(frame, [factor.expression for factor in self.factors])
        return self.matrix([compute(f.name, f.expression, columns) for f in self.factors])

    def matrix(self, computed: list[Any]) -> Any:
        """From each factor's values. It is sparse where levels make it wide and mostly zero."""
        values = [factor.read(v) for factor, v in zip(self.factors, computed, strict=True)]
        rows, width = len(values[0]), len(self.columns)
        parts = [part for part in self._parts(values) if part.width]
        starts = np.cumsum([0, *(part.width for part in parts)])
        if starts[-1] != width:
            raise ValueError(f"the formula gave {starts[-1]} columns, but the model has {width}")
        filled = sum(part.values.shape[1] for part in parts)
        if width >= _FEWEST_SPARSE and filled <= _MOST_FILLED * width:
            return _sparse(parts, starts, filled)
        require_room("the encoded X", rows * width, float, "use fewer rows or terms")
        matrix = np.zeros((rows, width), order="F")
        for start, part in zip(starts, parts, strict=False):
            if len(part.places) == 1:
                matrix[:, start + part.places[0]] = part.values
            else:
                np.put_along_axis(matrix, start + part.places, part.values, axis=1)
        return matrix

    def _parts(self, values: list[np.ndarray]) -> Iterator[Entries]:
        for term in self.terms:
            for product in term.products:
                each = [self.factors[j].entries(values[j], is_reduced) for j, is_reduced in product]
                yield functools.reduce(Entries.times, each)


def _sparse(parts: list[Entries], starts: np.ndarray, filled: int) -> Any:
    rows, first = len(parts[0].values), 0
    index = np.int32 if max(rows * filled, starts[-1]) < 2**31 else np.int64
    values, places = np.empty((rows, filled)), np.empty((rows, filled), index)
    for start, part in zip(starts, parts, strict=False):
        own = slice(first, first := first + part.values.shape[1])
        values[:, own], places[:, own] = part.values, start + part.places
    ends = np.arange(rows + 1, dtype=index) * filled
    matrix = scipy.sparse.csr_array((values.ravel(), places.ravel(), ends), (rows, starts[-1]))
    matrix.eliminate_zeros()
    return matrix


def read_columns(frame: Frame, expressions: list[Any], as_text: Any = ()) -> dict[Any, Any]:
    """The columns that ``expressions`` use, checked. The caller's own code may fill in gaps."""
    listed = [
        name for each in expressions if not isinstance(each, Code) for name in columns_of(each)
    ]
    require_usable(frame.read(listed), as_text)
    return frame.read_any(name for each in expressions for name in columns_of(each))


def compute(name: Any, expression: Any, columns: Mapping[Any, Any]) -> Any:
    """`evaluate`, with errors that name the factor."""
    if isinstance(expression, Column):
        return columns[expression.name]
    try:
        with np.errstate(all="ignore"):
            return evaluate(expression, columns)
    except (ValueError, TypeError, AttributeError) as error:
        reason = str(error)
        if "extrapolation" in reason and "beyond" in reason:
            reason = (
                "some values lie beyond the spline's bounds, which are by default those of the "
                "training rows. Fit with extrapolation='clip' or 'extend' among its arguments, or "
                "with a wider lower_bound and upper_bound"
            )
        raise ValueError(f"{name} cannot be computed: {reason}") from error


def _as_json(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        fields = (field.name for field in dataclasses.fields(value) if field.compare)
        return [type(value).__name__, *(getattr(value, name) for name in fields)]
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)
