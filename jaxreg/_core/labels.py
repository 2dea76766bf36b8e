"""What pandas' labels mean: names of columns are matched, and indexes of rows must agree."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

import narwhals.stable.v2 as nw
import numpy as np

from jaxreg._core.checks import column_names, listing

Names: TypeAlias = tuple[Any, ...] | None

INDEX = "index"  # the field in which a structured array keeps the labels of its rows


class Roughness(NamedTuple):
    """The penalty of a smooth term. Each part, such as ∫f″², is a weighted sum of squares."""

    columns: tuple[Any, ...]  # the names of the term's coefficients
    parts: np.ndarray  # (parts, columns): the weights
    control_points: np.ndarray | None  # (points, columns) for one curve, which rises if they do

    def parts_among(self, columns: "Columns") -> np.ndarray:
        """``parts``, with an entry for each of these coefficients."""
        places = {name: place for place, name in enumerate(self.columns)}
        with_zeros = np.c_[self.parts, np.zeros(len(self.parts))]
        return np.asarray(with_zeros[:, [places.get(name, -1) for name in columns]])

    def without(self, names: tuple[Any, ...]) -> "Roughness":
        kept = [j for j, name in enumerate(self.columns) if name not in names]
        points = None if self.control_points is None else self.control_points[:, kept]
        return Roughness(tuple(self.columns[j] for j in kept), self.parts[:, kept], points)


class Columns(tuple[Any, ...]):
    """The names of a linear model's coefficients, and what each was made from.

    Attributes:
        terms: for each coefficient, its column of the data frame, or its term of the formula.
        sources: for each term that is a function of one column, such as a spline, that column.
        references: for each category or B-spline that dropped a level or a basis function, its
            place among them all. It has no coefficient, and counts as 0.
        objections: for the name of a penalty on neighbours and that of a term or column, why the
            order of its coefficients does not serve that penalty.
        smooths: for each smooth term, its `Roughness`.
    """

    terms: tuple[Any, ...]
    sources: Mapping[Any, Any]
    references: Mapping[Any, int]
    objections: Mapping[tuple[str, Any], str]
    smooths: Mapping[Any, Roughness]

    def __new__(
        cls,
        names: Iterable[Any],
        terms: Iterable[Any] | None = None,
        sources: Mapping[Any, Any] | None = None,
        references: Mapping[Any, int] | None = None,
        objections: Mapping[tuple[str, Any], str] | None = None,
        smooths: Mapping[Any, Roughness] | None = None,
    ) -> "Columns":
        self = super().__new__(cls, names)
        self.terms = tuple(self if terms is None else terms)
        self.sources = sources or {}
        self.references = references or {}
        self.objections = objections or {}
        self.smooths = smooths or {}
        return self

    def take(self, places: Iterable[int]) -> "Columns":
        """Some of the coefficients."""
        names, terms = zip(*((self[j], self.terms[j]) for j in places), strict=True)
        return Columns(names, terms, self.sources, self.references, self.objections, self.smooths)

    @functools.cached_property
    def _places(self) -> dict[Any, list[int]]:
        found: dict[Any, list[int]] = {}
        for labels in ([self.sources.get(term, term) for term in self.terms], self.terms, self):
            found |= places_by_label(labels)
        return found

    def find(self, name: Any) -> list[int]:
        """The places of the coefficient of that name; else of the term; else of the column."""
        return self._places.get(name, [])


def places_by_label(labels: Iterable[Any]) -> dict[Any, list[int]]:
    """Where each distinct label stands, in the order of their first places."""
    places: dict[Any, list[int]] = {}
    for place, label in enumerate(labels):
        places.setdefault(label, []).append(place)
    return places


def index_of(values: Any) -> Any:
    """The index of a series, a data frame or a structured array that has one; else None."""
    if values is None or isinstance(values, float):
        return None
    if isinstance(values, np.ndarray):
        pandas = INDEX in (values.dtype.names or ()) and nw.dependencies.get_pandas()
        return pandas.Index(values[INDEX].ravel()) if pandas else None
    native = nw.to_native(values, pass_through=True)
    kinds = nw.dependencies.is_pandas_like_series, nw.dependencies.is_pandas_like_dataframe
    return native.index if any(is_kind(native) for is_kind in kinds) else None


def axis_names(values: Any) -> tuple[Names, Names]:
    """The names along the first two axes."""
    index = index_of(values)
    return None if index is None else tuple(index), column_names(values)


def compare_indexes(indexes: Mapping[str, Any]) -> dict[str, Any]:
    """Refuse arguments whose indexes differ. Return the first index, under its argument's name."""
    given = [(name, index) for name, index in indexes.items() if index is not None]
    for name, index in given[1:]:
        first, wanted = given[0]
        if len(index) == len(wanted) and not _are_equal(index, wanted):
            raise ValueError(
                f"{first} and {name} have different indexes, so their rows could be paired by "
                f"label or by position. To pair them by label, reindex one like the other; to "
                "pair them by position, take the values of either with .to_numpy()"
            )
    return dict(given[:1])


def _are_equal(first: Any, second: Any) -> bool:
    """Whether two indexes hold the same labels in the same order, whatever their types."""
    return bool(first.equals(second) or first.astype(object).equals(second.astype(object)))


def by_name(name: str, array: Any, given: tuple[Names, ...], wanted: tuple[Names, ...]) -> Any:
    """``array``, whose leading axes have the ``given`` names, in the order of those ``wanted``."""
    for axis, (own, columns) in enumerate(zip(given, wanted, strict=False)):
        if own is not None and own != columns and (order := _order(name, own, columns)):
            array = array.take(np.array(order), axis)
    return array


def _order(name: str, own: tuple[Any, ...], columns: Names) -> list[int] | None:
    places = {label: place for place, label in enumerate(own)}
    if columns is not None and len(places) == len(own) and places.keys() == set(columns):
        return [places[column] for column in columns]
    if own == tuple(range(len(own))):  # pandas numbers what has no names
        return None
    if columns is None:
        raise ValueError(
            f"{name} has names ({listing(own)}), but what it applies to has no names to match "
            "them with. Name both, or pass its values with .to_numpy() to go by position"
        )
    known = set(columns)
    faults = {
        "unknown": [label for label in own if label not in known],
        "missing": [column for column in columns if column not in places],
    }
    fault = "; ".join(f"{k}: {listing(v)}" for k, v in faults.items() if v) or "some repeat"
    raise ValueError(
        f"the names in {name} cannot be matched with the columns ({fault}). Correct them, or "
        "pass its values with .to_numpy() to go by position"
    )
