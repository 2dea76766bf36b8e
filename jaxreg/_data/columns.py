"""The columns of a pandas, polars or pyarrow frame, each as numbers or as a category."""

import dataclasses
import functools
import itertools
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from jaxreg._core import checks
from jaxreg._core.labels import places_by_label
from jaxreg._data.text import resemblance, respellings

_REMEDIES = {
    "numbers": "Convert it to numbers, or make it categorical if the numbers are codes.",
    "dates or times": (
        "Turn them into numbers, such as days since a start, or make the column categorical if "
        "each is to get a coefficient."
    ),
    "an identifier": (
        "There are fewer than two rows for each value. Drop identifiers, and make a column "
        "categorical if each text is to get a coefficient."
    ),
}


@dataclasses.dataclass(frozen=True)
class Category:
    """Row i has the value ``levels[codes[i]]``. A missing one has the code −1."""

    levels: tuple[Any, ...]
    codes: np.ndarray
    is_text: bool = False  # whether it was plain text, and not declared to be categorical
    is_declared: bool = False  # whether its type lists the levels, even those with no rows
    is_ordered: bool = False  # whether its type says that each level is less than the next

    @classmethod
    def of(cls, values: "Category | np.ndarray") -> "Category":
        """Numbers as a category with sorted levels."""
        if isinstance(values, Category):
            return values
        distinct, codes = np.unique(values, return_inverse=True)
        levels = tuple(map(as_level, distinct[distinct == distinct]))  # NaN comes last
        return cls(levels, np.where(codes < len(levels), codes, -1))

    def __len__(self) -> int:
        return len(self.codes)

    def take(self, rows: np.ndarray) -> "Category":
        """The category that a frame of just these rows would have."""
        taken = dataclasses.replace(self, codes=self.codes.take(rows))
        if self.is_declared:
            return taken
        levels = tuple(itertools.compress(self.levels, occurs := taken.counts() > 0))
        places = np.append(np.cumsum(occurs) - 1, -1)
        return dataclasses.replace(self, levels=levels, codes=places.take(taken.codes))

    def labels(self) -> np.ndarray:
        """Each row's level, or None."""
        return np.asarray(np.array([*self.levels, None], object).take(self.codes))

    def counts(self) -> np.ndarray:
        return np.bincount(self.codes + 1, minlength=len(self.levels) + 1)[1:]

    def codes_among(self, levels: Sequence[Any]) -> np.ndarray:
        """Each row's place in ``levels``, by its value or else by its text; −1 if it has none."""
        places = {str(level): k for k, level in enumerate(levels)}
        places |= {level: k for k, level in enumerate(levels)}
        found = [places.get(level, places.get(str(level), -1)) for level in self.levels]
        return np.asarray(np.array([*found, -1]).take(self.codes))


def as_level(value: Any) -> Any:
    """A level as text, a number or a truth value, so that it can be stored and compared."""
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        number = float(str(value) if isinstance(value, np.floating) else value)  # 0.1 in float32
        return int(number) if number.is_integer() else number
    return str(value)


def as_numbers(name: Any, values: Category) -> np.ndarray:
    """The values of a category whose levels are numbers."""
    if texts := [level for level in values.levels if isinstance(level, str)]:
        raise ValueError(
            f"column {name!r} must hold numbers, but it has text, such as {texts[0]!r}; convert it"
        )
    return np.asarray(
        np.array([*values.levels, *[np.nan] * bool(missing(values).any())]).take(values.codes)
    )


def as_matrix(values: Any) -> np.ndarray:
    """One column or several, as (rows, columns). A transform may give them in a dictionary."""
    array = np.column_stack(list(values.values())) if isinstance(values, dict) else values
    array = np.asarray(array, float)
    return array[:, None] if array.ndim == 1 else array


def comparable(values: Any) -> np.ndarray:
    """A factor's values as (rows, columns): numbers, or else labels."""
    if not isinstance(values, Category):
        is_labels = isinstance(values, np.ndarray) and values.dtype == object
        return values.reshape(len(values), -1) if is_labels else as_matrix(values)
    is_text = any(isinstance(level, str) for level in values.levels)
    return values.labels()[:, None] if is_text else as_matrix(as_numbers(None, values))


def agree(first: Any, second: Any) -> bool:
    """Whether two values of a factor are the same, but for the rounding of float32."""
    if getattr(getattr(first, "dtype", None), "names", None):  # records, as `survival` gives
        return bool(np.array_equal(first, second))
    a, b = comparable(first), comparable(second)
    if a.shape != b.shape:
        return False
    if object in (a.dtype, b.dtype):
        return bool(np.all((a == b) | (_is_absent(a) & _is_absent(b))))
    sizes = np.abs(a[np.isfinite(a)])
    typical = np.median(sizes) if sizes.size else 0
    return bool(np.allclose(a, b, rtol=1e-6, atol=1e-6 * typical, equal_nan=True))


def _is_absent(labels: np.ndarray) -> np.ndarray:
    return np.asarray((labels != labels) | np.equal(labels, np.array(None)))


def known_codes(name: Any, values: Category, levels: Sequence[Any]) -> np.ndarray:
    """`Category.codes_among`, which refuses a row that has a value but none of ``levels``."""
    codes = values.codes_among(levels)
    if not (is_unseen := (codes < 0) & (values.codes >= 0)).any():
        return codes
    unseen = [values.levels[code] for code in np.unique(values.codes[is_unseen])]
    raise ValueError(
        f"column {name!r} has level{'s' * (len(unseen) > 1)} {checks.listing(unseen)}, first at "
        f"row {is_unseen.argmax()}, which the model does not know. It has "
        f"{checks.listing(levels)}. Map such rows to one of those, or drop them, or fit with a "
        "categorical column that declares every level"
    )


class Frame:
    """A data frame, whose columns are read by name, and only when they are asked for."""

    def __init__(self, native: Any, names: tuple[Any, ...], role: str = "X") -> None:
        frame = checks.as_frame(native)
        assert frame is not None
        self.native = nw.to_native(native, pass_through=True)
        self.names = names
        self.rows = len(frame)
        self._frame, self._role, self._read = frame, role, dict[Any, Any]()

    @functools.cached_property
    def _schema(self) -> list[tuple[str, Any]]:
        return list(self._frame.schema.items())

    @functools.cached_property
    def _places(self) -> dict[Any, list[int]]:
        return places_by_label(self.names)

    def places(self, names: Sequence[Any]) -> list[int]:
        """Where the named columns are."""
        if absent := [name for name in names if name not in self._places]:
            raise ValueError(
                f"{self._role} lacks columns that the model uses: {checks.listing(absent)}. It has "
                f"{checks.listing(self.names)}"
            )
        if twice := [name for name in dict.fromkeys(names) if len(self._places[name]) > 1]:
            raise ValueError(
                f"{self._role} has several columns named {checks.listing(twice)}; rename them"
            )
        return [self._places[name][0] for name in names]

    def select(self, names: Sequence[Any]) -> Any:
        """A frame of the named columns, in that order."""
        places = self.places(names)
        if nw.dependencies.is_pandas_like_dataframe(self.native):
            return self.native.iloc[:, places]
        return self._frame[:, places].to_native()

    def has_categories(self) -> bool:
        others = (key for key, kind in self._schema if not _is_number(kind))
        return any(isinstance(read_column(self._frame[key]), Category) for key in others)

    def matrix(self) -> np.ndarray:
        """All of a frame of numbers."""
        return checks.frame_values("X", self._frame, self.names, [k for _, k in self._schema])

    def read(self, names: Iterable[Any]) -> dict[Any, Any]:
        """Each named column as `read_column` gives it."""
        names = list(dict.fromkeys(names))
        new = [name for name in names if name not in self._read]
        keys = {name: self._schema[j] for name, j in zip(new, self.places(new), strict=True)}
        if floats := [name for name in new if keys[name][1] == nw.Float64]:
            block = np.asarray(self.select(floats))  # far quicker than thousands of columns apart
            self._read.update(zip(floats, block.T, strict=True) if block.dtype == float else ())
        for name in new:
            if name not in self._read:
                self._read[name] = read_column(self._frame[keys[name][0]])
        return {name: self._read[name] for name in names}

    def read_any(self, names: Iterable[Any]) -> dict[Any, Any]:
        """`read`, with dates and the like as pandas series, for a formula's code."""
        columns = self.read(names)
        return columns | {name: self._series(name) for name, v in columns.items() if v is None}

    def _series(self, name: Any) -> Any:
        import pandas  # which formulaic requires

        key, kind = self._schema[self.places([name])[0]]
        column = self._frame[key]
        zone = getattr(kind, "time_zone", None)
        if zone is None:
            return pandas.Series(np.asarray(column.to_native()))
        instants = column.dt.convert_time_zone("UTC").dt.replace_time_zone(None).to_numpy()
        series = pandas.Series(instants).dt.tz_localize("UTC")
        return series.dt.tz_convert(getattr(column.to_native().dtype, "tz", zone))


def take(columns: Mapping[Any, Any], rows: np.ndarray) -> dict[Any, Any]:
    """Some rows of each column that `Frame.read_any` gives."""
    taken: dict[Any, Any] = {
        name: None if v is None else v.take(rows) for name, v in columns.items()
    }
    return {k: v.reset_index(drop=True) if hasattr(v, "iloc") else v for k, v in taken.items()}


def missing(values: Any) -> np.ndarray:
    """Which rows of a column have no value."""
    if isinstance(values, Category):
        return values.codes < 0
    return np.isnan(values) if isinstance(values, np.ndarray) else np.asarray(values.isna())


def _is_number(kind: Any) -> bool:
    return bool(kind.is_numeric() or kind == nw.Boolean)


def read_column(column: Any) -> np.ndarray | Category | None:
    """Numbers, in which NaN is missing; or a `Category`; or None for dates, lists and the like."""
    kind = column.dtype
    if kind in (nw.Categorical, nw.Enum):
        return _read_category(column)
    if kind != nw.String and (values := checks.column_values(column)) is not None:
        return _read_objects(values) if values.dtype == object else values
    return _read_text(column) if kind in (nw.String, nw.Object) else None


def _read_objects(values: np.ndarray) -> np.ndarray:
    if all(isinstance(value, bool | np.bool_) for value in values):
        return values.astype(bool)
    are_whole = all(isinstance(v, numbers.Integral) and abs(int(v)) < 2**63 for v in values)
    return values.astype(np.int64 if are_whole else float)


def _read_category(column: Any) -> Category:
    native = column.to_native()
    if column.implementation.is_pandas_like() and hasattr(native.dtype, "categories"):
        levels, codes = native.cat.categories.tolist(), native.cat.codes.to_numpy().astype(np.intp)
    elif column.implementation.is_polars() and column.dtype == nw.Categorical:
        text = _read_text(column)  # since its levels have no order of their own
        return Category(text.levels, text.codes)
    else:
        if column.implementation.is_pandas_like():  # an Arrow dictionary
            column = nw.from_native(native.array.__arrow_array__(), series_only=True)
        if column.dtype == nw.Enum:
            levels = list(column.dtype.categories)
        else:
            levels = column.cat.get_categories().drop_nulls().to_list()
        codes = _codes(column, levels)
    is_ordered = nw.is_ordered_categorical(column)
    return Category(tuple(map(as_level, levels)), codes, is_declared=True, is_ordered=is_ordered)


def _read_text(column: Any) -> Any:
    if column.implementation.is_pandas_like():
        try:
            codes, found = column.to_native().factorize()
        except TypeError:  # lists, or other things that cannot be hashed
            return None
        distinct = found.tolist()
    elif column.dtype == nw.Object:
        return None
    else:
        distinct = column.drop_nulls().unique().to_list()
        codes = _codes(column, distinct)
    if distinct and not any(isinstance(value, str) for value in distinct):
        return None
    found = Category(tuple(str(as_level(value)) for value in distinct), codes)
    levels = tuple(sorted(set(found.levels)))
    return Category(levels, found.codes_among(levels), is_text=True)


def _codes(column: Any, levels: list[Any]) -> np.ndarray:
    codes, is_present = np.full(len(column), -1), ~column.is_null()
    if levels:
        places = column.filter(is_present).replace_strict(
            levels, list(range(len(levels))), return_dtype=nw.Int64
        )
        codes[is_present.to_numpy()] = places.to_numpy()
    return codes


def require_usable(
    columns: Mapping[Any, Any], as_text: Iterable[Any] = (), rows: np.ndarray | None = None
) -> None:
    """Raise one error for all that is wrong with these columns, with the remedy for each.

    Those named in ``as_text`` are about to get a coefficient for each distinct text. Where the
    columns hold only some of X's rows, ``rows`` has their places.
    """

    def first(is_wrong: np.ndarray) -> int:
        return int(is_wrong.argmax() if rows is None else rows[is_wrong.argmax()])

    faults = []
    if others := [name for name, values in columns.items() if values is None]:
        faults.append(
            f"X has columns that are not numeric: {checks.listing(others)}. They are not text or "
            "categories either. Turn them into numbers, such as days since a start, or drop them."
        )
    texts = {name: v for name in as_text if isinstance(v := columns[name], Category) and v.is_text}
    looks = {name: resemblance(text.levels, text.counts()) for name, text in texts.items()}
    for look, remedy in _REMEDIES.items():
        if names := [name for name in texts if looks[name] == look]:
            text = texts[names[0]]
            code = next((k for k, v in enumerate(text.levels) if not checks.parses(v)), 0)
            example = f"row {first(text.codes == code)} of {names[0]!r} is {text.levels[code]!r}"
            faults.append(
                f"X has text that looks like {look} in {_named(names)} ({example}). {remedy}"
            )
    gaps = {name: _gaps(values) for name, values in columns.items() if values is not None}
    if firsts := {name: first(is_gap) for name, is_gap in gaps.items() if is_gap.any()}:
        faults.append(
            f"X has NaN (missing values) or infinity in {_named(list(firsts))}, first at row "
            f"{min(firsts.values())}. {checks.FILL_OR_DROP}"
            + " In a category, a level such as 'unknown' can stand for them."
            * any(isinstance(columns[name], Category) for name in firsts)
        )
    if faults:
        raise ValueError("\n".join(faults))


def require_one_spelling(name: Any, values: Any, rows: np.ndarray | None) -> None:
    """Refuse text in which one level is spelt in two ways. ``rows`` has its places in X."""
    if isinstance(values, Category) and values.is_text and (rare := rare_spellings(values)):
        odd, usual = next(iter(rare.items()))
        row = np.argmax(values.codes == values.levels.index(odd))
        raise ValueError(
            f"X has text that differs only in spaces or letter case in column {name!r}: row "
            f"{row if rows is None else rows[row]} is {odd!r}, and others are {usual!r}. Spell "
            "them alike, as with .str.strip().str.lower(), or make the column categorical if they "
            "are different levels."
        )


def rare_spellings(text: Category) -> dict[object, object]:
    """For each level that a commoner one spells with other spaces or letter case, that one."""
    by_count = [text.levels[k] for k in np.argsort(-text.counts(), kind="stable")]
    return respellings(text.levels, by_count)


def _gaps(values: np.ndarray | Category) -> np.ndarray:
    return values.codes < 0 if isinstance(values, Category) else ~np.isfinite(values)


def _named(names: list[Any]) -> str:
    return f"column{'s' * (len(names) > 1)} {checks.listing(names)}"
