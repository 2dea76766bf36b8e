"""The columns of a pandas, polars or pyarrow frame, each as numbers or as a category."""

import dataclasses
import functools
import numbers
import re
from collections.abc import Iterable, Sequence
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from jaxreg._core import checks
from jaxreg._core.boundary import warn

_NUMBER = re.compile(r"[-+−(]?\s*[$€£¥]?\s*[-+−]?[.,]?\d[\d.,'\s]*([eE][-+]?\d+)?\s*[%$€£¥)]?")
_FEWEST_IDS = 20  # fewer distinct texts than this are never taken for identifiers


@dataclasses.dataclass(frozen=True)
class Category:
    """Row i has the value ``levels[codes[i]]``. A missing one has the code −1."""

    levels: tuple[Any, ...]
    codes: np.ndarray
    is_text: bool = False  # whether it was plain text, and not declared to be categorical

    @classmethod
    def of(cls, values: "Category | np.ndarray") -> "Category":
        """Numbers as a category with sorted levels."""
        if isinstance(values, Category):
            return values
        distinct, codes = np.unique(values, return_inverse=True)
        levels = tuple(map(as_level, distinct[distinct == distinct]))  # NaN comes last
        return cls(levels, np.where(codes < len(levels), codes, -1))

    def labels(self) -> np.ndarray:
        """Each row's level, or None."""
        return np.array([*self.levels, None], object).take(self.codes)

    def counts(self) -> np.ndarray:
        return np.bincount(self.codes + 1, minlength=len(self.levels) + 1)[1:]

    def codes_among(self, levels: Sequence[Any]) -> np.ndarray:
        """Each row's place in ``levels``, by its value or else by its text; −1 if it has none."""
        places = {str(level): k for k, level in enumerate(levels)}
        places |= {level: k for k, level in enumerate(levels)}
        found = [places.get(level, places.get(str(level), -1)) for level in self.levels]
        return np.array([*found, -1]).take(self.codes)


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


class Frame:
    """A data frame, whose columns are read by name, and only when they are asked for."""

    def __init__(self, native: Any, names: tuple[Any, ...], role: str = "X") -> None:
        frame = checks.as_frame(native)
        assert frame is not None
        self.native, self.names, self.rows = (
            nw.to_native(native, pass_through=True),
            names,
            len(frame),
        )
        self._frame, self._role, self._read = frame, role, dict[Any, Any]()

    @functools.cached_property
    def _schema(self) -> list[tuple[str, Any]]:
        return list(self._frame.schema.items())

    @functools.cached_property
    def _places(self) -> dict[Any, list[int]]:
        places: dict[Any, list[int]] = {}
        for place, name in enumerate(self.names):
            places.setdefault(name, []).append(place)
        return places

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
        """`read`, with dates and the like as they are, for the caller's own code."""
        columns = self.read(names)
        others = [name for name, values in columns.items() if values is None]
        return columns | {name: np.asarray(self.select([name]))[:, 0] for name in others}


def _is_number(kind: Any) -> bool:
    return bool(kind.is_numeric() or kind == nw.Boolean)


def read_column(column: Any) -> np.ndarray | Category | None:
    """Numbers, in which NaN is missing; or a `Category`; or None for dates, lists and the like."""
    kind = column.dtype
    if kind in (nw.Categorical, nw.Enum):
        return _read_category(column)
    if kind != nw.String and (values := checks.column_values(column)) is not None:
        if values.dtype == object and not all(isinstance(v, bool | np.bool_) for v in values):
            return values.astype(float)
        return values.astype(bool) if values.dtype == object else values
    return _read_text(column) if kind in (nw.String, nw.Object) else None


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
    return Category(tuple(map(as_level, levels)), codes)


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


def require_usable(columns: dict[Any, Any], as_text: Iterable[Any] = ()) -> None:
    """Raise one error for all that is wrong with these columns, with the remedy for each.

    Those named in ``as_text`` are about to get a coefficient for each distinct text.
    """
    faults, texts = [], {name: columns[name] for name in as_text}
    texts = {name: v for name, v in texts.items() if isinstance(v, Category) and v.is_text}
    if others := [name for name, values in columns.items() if values is None]:
        faults.append(
            f"X has columns that are not numeric: {checks.listing(others)}. They are not text or "
            "categories either. Turn them into numbers, such as days since a start, or drop them."
        )
    if numeric := {name: v for name, v in texts.items() if _looks_numeric(v)}:
        faults.append(
            f"X has text that looks like numbers in {_examples(numeric)}. Convert it to numbers, "
            "or make it categorical if the numbers are codes."
        )
    shares = {name: _distinct_share(v) for name, v in texts.items() if name not in numeric}
    remedy = "Drop identifiers, and make a column categorical if each text is to get a coefficient."
    if ids := [name for name, share in shares.items() if share > 0.9]:
        faults.append(
            f"X has text that looks like an identifier in {_named(ids)}: nearly every row has "
            f"its own. {remedy}"
        )
    gaps = {name: _gaps(values) for name, values in columns.items() if values is not None}
    if firsts := {name: int(rows.argmax()) for name, rows in gaps.items() if rows.any()}:
        faults.append(
            f"X has NaN (missing values) or infinity in {_named(list(firsts))}, first at row "
            f"{min(firsts.values())}. {checks.FILL_OR_DROP}"
            + " In a category, a level such as 'unknown' can stand for them."
            * any(isinstance(columns[name], Category) for name in firsts)
        )
    if faults:
        raise ValueError("\n".join(faults))
    if doubtful := [name for name, share in shares.items() if share > 0.5]:
        warn(
            f"X has text that may be an identifier in {_named(doubtful)}: there are fewer than "
            f"two rows for each value. {remedy}",
            UserWarning,
        )


def _gaps(values: np.ndarray | Category) -> np.ndarray:
    return values.codes < 0 if isinstance(values, Category) else ~np.isfinite(values)


def _named(names: list[Any]) -> str:
    return f"column{'s' * (len(names) > 1)} {checks.listing(names)}"


def _distinct_share(text: Category) -> float:
    return len(text.levels) / np.sum(text.codes >= 0) if len(text.levels) >= _FEWEST_IDS else 0.0


def _looks_numeric(text: Category) -> bool:
    is_code = len(set(map(len, text.levels))) == 1 and all(map(str.isdigit, text.levels))
    if is_code and text.levels[0].startswith("0") and len(text.levels[0]) > 1:  # such as "007"
        return False
    is_number = np.array([bool(_NUMBER.fullmatch(level.strip())) for level in text.levels], bool)
    counts = text.counts()
    return bool(2 * is_number.sum() > len(is_number) or counts @ is_number > 0.8 * counts.sum())


def _examples(columns: dict[Any, Category]) -> str:
    """The columns' names, and for the first of them a value that stops it from being numbers."""
    name, text = next(iter(columns.items()))
    example = next((v for v in text.levels if not checks.parses(v)), text.levels[0])
    row = int(np.argmax(text.codes == text.levels.index(example)))
    return f"{_named(list(columns))} (row {row} of {name!r} is {example!r})"
