"""How a data frame becomes a matrix: a record, which a result keeps to encode new rows."""

import dataclasses
import functools
import hashlib
import itertools
import json
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import scipy.sparse

from jaxreg._core.archive import stored_name
from jaxreg._core.labels import Columns
from jaxreg._core.resources import require_room
from jaxreg._data.by_row import require_unchanged
from jaxreg._data.columns import Frame
from jaxreg._data.expressions import Code, columns_of, is_smooth
from jaxreg._data.factors import Entries, Factor, FormulaTerm, Product, require_columns
from jaxreg._data.orders import objections_to, spline_of
from jaxreg._data.smooth_terms import roughness

_FEWEST_SPARSE = 64  # columns of a sparse matrix; a narrower one is quicker dense
_MOST_FILLED = 0.25  # the share of a sparse matrix's entries that may be non-zero
_NAME = 128  # bytes of a column's name, roughly
# The names under which checkpoints know the operators &, | and ~.
_RECORDED = {"bitwise_and": "logical_and", "bitwise_or": "logical_or", "invert": "logical_not"}


@dataclasses.dataclass(frozen=True, eq=False)
class Encoding:
    """Equal encodings compare equal, so that results which share one share compiled programs."""

    factors: tuple[Factor, ...]
    terms: tuple[FormulaTerm, ...]
    formula: str | None = None
    # The columns of smooths that other terms span. They follow from the matrix, so need no digest.
    dropped: tuple[Any, ...] = dataclasses.field(default=(), compare=False)

    @functools.cached_property
    def digest(self) -> str:
        """Of its structure, as checkpoints record it beside that of the matrix."""
        text = json.dumps(self, default=_as_json)
        for bitwise, logical in _RECORDED.items():
            text = text.replace(f'"np.{bitwise}"', f'"np.{logical}"')
        return hashlib.blake2b(text.encode()).hexdigest()

    @functools.cached_property
    def _identity(self) -> bytes:
        """Of all that its columns depend on, the values of the caller's variables included."""
        return hashlib.blake2b(repr(_spelt_out(self)).encode()).digest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Encoding) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def __repr__(self) -> str:
        return f"Encoding({self.formula or ' + '.join(str(term.name) for term in self.terms)})"

    @functools.cached_property
    def columns(self) -> Columns:
        """The names of the matrix's columns, and what each is made from."""
        return self._every_column.take(self._kept) if self.dropped else self._every_column

    @property
    def _kept(self) -> list[int]:
        return [j for j, name in enumerate(self._every_column) if name not in self.dropped]

    def kept_of(self, matrix: Any) -> Any:
        """``matrix``, without the dropped columns."""
        return matrix[:, self._kept] if self.dropped else matrix

    @functools.cached_property
    def _every_column(self) -> Columns:
        names, terms, sources, references, smooths = [], [], {}, {}, {}
        for term in self.terms:
            own = [name for product in term.products for name in self._names(term, product)]
            names += own
            terms += [term.name] * len(own)
            if any(is_smooth(self.factors[j].expression) for p in term.products for j, _ in p):
                smooths[term.name] = roughness(term, self.factors, own).without(self.dropped)
            if len(term.products) == 1 and len(term.products[0]) == 1:
                ((place, is_reduced),) = term.products[0]
                factor = self.factors[place]
                if len(used := set(columns_of(factor.expression))) == 1:
                    sources[term.name] = used.pop()
                if is_reduced and factor.levels and factor.contrasts is None:
                    references[term.name] = factor.reference or 0
                elif _lacks_first_function(factor, is_reduced):
                    references[term.name] = 0
        objections = objections_to(self.terms, self.factors, sources)
        return Columns(names, terms, sources, references, objections, smooths)

    def _names(self, term: FormulaTerm, product: Product) -> list[Any]:
        labels = [self.factors[place].labels(is_reduced) for place, is_reduced in product]
        if len(labels) == 1:
            return labels[0]
        count = math.prod(map(len, labels))
        remedy = "merge rare levels, or leave the term out"
        require_room(f"the {count:,} columns of {term.name}", count * _NAME, np.uint8, remedy)
        return [":".join(map(str, each[::-1])) for each in itertools.product(*labels[::-1])]

    def encode(self, frame: Frame, used: np.ndarray | None = None) -> Any:
        """The matrix for new rows, of which only those that are ``used`` may have a weight."""
        columns = read_columns(frame, [factor.expression for factor in self.factors])
        for factor in self.factors:
            if factor.sample is not None:
                require_unchanged(factor.name, factor.expression, factor.sample)
        if used is not None:
            return self.matrix([factor.read_idle(columns, used)[0] for factor in self.factors])
        require_columns(columns, self.factors)
        return self.matrix([factor.read(factor.compute(columns)) for factor in self.factors])

    def matrix(self, values: list[np.ndarray]) -> Any:
        """From what each factor reads. It is sparse where levels make it wide and mostly zero."""
        rows, width = len(values[0]), len(self._every_column)
        parts = [part for part in self._parts(values) if part.width]
        starts = np.cumsum([0, *(part.width for part in parts)])
        if starts[-1] != width:
            raise ValueError(f"the formula gave {starts[-1]} columns, but the model has {width}")
        filled = sum(part.values.shape[1] for part in parts)
        if width >= _FEWEST_SPARSE and filled <= _MOST_FILLED * width:
            return self.kept_of(_sparse(parts, starts, filled))
        require_room("the encoded X", rows * width, float, "use fewer rows or terms")
        matrix = np.zeros((rows, width), order="F")
        for start, part in zip(starts, parts, strict=False):
            if len(part.places) == 1:
                matrix[:, start + part.places[0]] = part.values
            else:
                np.put_along_axis(matrix, start + part.places, part.values, axis=1)
        return self.kept_of(matrix)

    def _parts(self, values: list[np.ndarray]) -> Iterator[Entries]:
        for term in self.terms:
            for product in term.products:
                each = [self.factors[j].entries(values[j], is_reduced) for j, is_reduced in product]
                yield functools.reduce(Entries.times, each)


def _lacks_first_function(factor: Factor, is_reduced: bool) -> bool:
    spline = spline_of(factor)
    return spline is not None and spline.name == "bs" and (is_reduced or factor.reference is None)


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


def read_columns(frame: Frame, expressions: Sequence[Any]) -> dict[Any, Any]:
    """The columns that ``expressions`` use. Dates and the like are None, unless code uses them."""
    listed = (name for each in expressions for name in columns_of(each))
    coded = (name for each in expressions if isinstance(each, Code) for name in columns_of(each))
    return frame.read(listed) | frame.read_any(coded)


def _spelt_out(value: Any) -> Any:
    """Nested lists whose text tells any two values apart, and is the same once they are stored."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        parts = [getattr(value, field.name) for field in dataclasses.fields(value)]
        return [stored_name(type(value)), *map(_spelt_out, parts)]
    if hasattr(value, "iloc"):
        return _spelt_out([list(value.index), value.to_numpy()])
    if isinstance(value, dict | set | frozenset):
        items = value.items() if isinstance(value, dict) else value
        return sorted(repr(_spelt_out(each)) for each in items)
    if isinstance(value, list | tuple):
        return list(map(_spelt_out, value))
    return _spelt_out(value.tolist()) if isinstance(value, np.ndarray | np.generic) else value


def _as_json(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        fields = (field.name for field in dataclasses.fields(value) if field.compare)
        return [stored_name(type(value)), *(getattr(value, name) for name in fields)]
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)
