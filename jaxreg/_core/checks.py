"""Conversion of users' input, with errors that name the argument and the place.

Values inside a JAX transformation cannot be seen, so only their shapes are checked.
"""

import numbers
from collections.abc import Sequence
from typing import Any

import jax
import narwhals.stable.v2 as nw
import numpy as np
import scipy.sparse.linalg

_LISTED = 8  # names shown in one message
PLAIN = {np.ndarray, float, bool, type(None)}  # asking about these first speeds up a small fit
# To tell that these are no frames, narwhals would search every installed package for plugins.
_MATRICES = scipy.sparse.sparray, scipy.sparse.spmatrix, scipy.sparse.linalg.LinearOperator
NO_FRAMES = np.ndarray, np.generic, int, list, tuple, range, jax.Array, *_MATRICES
_LARGE = 2**14  # entries
_FLOAT64 = np.dtype(np.float64)
FILL_OR_DROP = "Fill in those values, or drop their rows."


def is_traced(tree: Any) -> bool:
    """Whether any leaf is a tracer, whose value is unknown."""
    if type(tree) in PLAIN:
        return False
    if type(tree) is tuple:
        return any(map(is_traced, tree))
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree_util.tree_leaves(tree))


def is_sharded(array: Any) -> bool:
    """Whether ``array`` lies on several devices."""
    is_concrete = isinstance(array, jax.Array) and not is_traced(array)
    return is_concrete and len(array.sharding.device_set) > 1


def listing(names: Sequence[Any]) -> str:
    """The first few names, quoted, and a count of the rest."""
    more = f" and {len(names) - _LISTED} more" if len(names) > _LISTED else ""
    return ", ".join(map(repr, names[:_LISTED])) + more


def require(
    name: str,
    values: Any,
    allowed: Any,
    rule: str,
    unit: str = "row",
    names: Sequence[Any] | None = None,
) -> None:
    """Raise, naming the first offending entry, unless all of ``allowed`` is true."""
    if allowed is True or is_traced(allowed) or np.asarray(allowed).all():
        return
    index = tuple(int(i) for i in np.argwhere(~np.asarray(allowed))[0])
    shown = (index[0], repr(names[index[1]])) if names else index
    place = ", ".join(f"{axis} {i}" for axis, i in zip((unit, "column"), shown, strict=False))
    found = np.broadcast_to(values, np.shape(allowed))[index]
    raise ValueError(f"{name} must be {rule}, but {place or 'it'} is {found}")


def number(
    name: str, value: Any, *, most: float = np.inf, positive: bool = False, finite: bool = True
) -> Any:
    """A non-negative scalar, as a Python float or a floating-point tracer."""
    if type(value) is float and 0 < value < most:
        return value
    if np.ndim(value) != 0:
        raise ValueError(f"{name} must be one number, not an array of shape {np.shape(value)}")
    if is_traced(value):
        return value * 1.0
    if np.asarray(value).dtype.kind not in "biufV":
        raise TypeError(f"{name} must be a number, not {value!r}")
    value = float(value)
    require(name, value, value > 0 if positive else value >= 0, "> 0" if positive else "≥ 0")
    require(name, value, value <= most, f"≤ {most:g}")
    require(name, value, value < np.inf or not finite, "finite")
    return value


def count(name: str, value: Any, least: int = 1) -> int:
    """A whole number of at least ``least``."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    require(name, value, int(value) >= least, f"at least {least}")
    return int(value)


def column_names(table: Any) -> tuple[Any, ...] | None:
    """A data frame's column names, or None for an array."""
    if type(table) in PLAIN or isinstance(table, NO_FRAMES):
        return None
    if nw.dependencies.is_pandas_like_dataframe(nw.to_native(table, pass_through=True)):
        return tuple(table.columns)
    frame = as_frame(table)
    return None if frame is None else tuple(frame.columns)


def as_frame(table: Any) -> nw.DataFrame[Any] | None:
    """A data frame as narwhals holds it, or None. Columns from pandas are named by their places."""
    native: Any = nw.to_native(table, pass_through=True)
    if nw.dependencies.is_pandas_like_dataframe(native):  # narwhals wants distinct names
        native = native.set_axis([str(j) for j in range(native.shape[1])], axis=1)
    elif (arrow := nw.dependencies.get_pyarrow()) and isinstance(native, arrow.RecordBatch):
        native = arrow.table(native)
    frame = nw.from_native(native, pass_through=True)
    if isinstance(frame, nw.LazyFrame):
        raise TypeError("a lazy data frame holds no values yet; collect it first")
    return frame if isinstance(frame, nw.DataFrame) else None


def numeric(name: str, values: Any, may_be_complex: bool = False) -> Any:
    """An array of real numbers, not copied where that can be helped. Missing values are NaN."""
    if type(values) is np.ndarray and values.dtype == _FLOAT64:
        return values
    mask = None
    if isinstance(values, jax.Array) or is_traced(values):
        array: Any = jax.numpy.asarray(values)
    elif (names := column_names(values)) is not None:
        frame: Any = as_frame(values)
        return frame_values(name, frame, names, frame.schema.dtypes())
    else:
        array, mask = _with_mask(name, values)
    if array.dtype.kind == "c" and may_be_complex:
        return array if mask is None else np.where(mask, np.nan, array)
    if array.dtype.kind in "cmM" or array.dtype.type is np.void:
        raise TypeError(f"{name} must hold real numbers, not {array.dtype}")
    if array.dtype.kind in "OUS":
        return _parse_objects(name, np.where(_missing(array, mask), np.nan, array.astype(object)))
    return array if mask is None else np.where(mask, np.nan, array.astype(float))


def _with_mask(name: str, values: Any) -> tuple[np.ndarray, np.ndarray | None]:
    """An array, and which of its entries are masked, if it came with a mask."""
    if isinstance(values, np.memmap):  # it may be too large to copy
        return np.asarray(values), None
    if type(values) in (np.ndarray, float):
        return _in_usual_type(np.asarray(values)), None
    parts = values if isinstance(values, list | tuple) else [values]
    try:
        array = _in_usual_type(np.asarray(values))
    except ValueError as error:
        raise ValueError(f"the rows of {name} have unequal lengths") from error
    if not any(isinstance(part, np.ma.MaskedArray) for part in parts):
        return array, None
    return array, np.reshape([np.ma.getmaskarray(part) for part in parts], array.shape)


def _in_usual_type(array: np.ndarray) -> np.ndarray:
    """In the machine's byte order, and in float64 if it is wider, as JAX and the core need it."""
    if array.dtype.type in (np.longdouble, np.clongdouble):
        with np.errstate(over="ignore"):  # the infinity is refused later, with its place
            return array.astype(complex if array.dtype.kind == "c" else float)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def missing(name: str, values: Any) -> tuple[np.ndarray, np.ndarray]:
    """Values of any type as an array, and which of its entries are missing."""
    array, mask = _with_mask(name, values)
    if array.dtype.kind == "U" and isinstance(values, list):
        array = np.array(values, object)  # or a NaN among strings would become "nan"
    return array, _missing(array, mask)


def _missing(array: np.ndarray, mask: Any = None) -> np.ndarray:
    """Which entries are masked, None, or not equal to themselves, as NaN, NaT and NA are not."""

    def is_absent(value: Any) -> bool:
        return value is None or not (isinstance(same := value == value, bool | np.bool_) and same)

    if array.dtype == object:
        absent = np.fromiter(map(is_absent, array.flat), bool).reshape(array.shape)
    else:
        absent = array != array
    return np.asarray(absent if mask is None else absent | mask)


def frame_values(name: str, frame: Any, names: tuple[Any, ...], dtypes: list[Any]) -> np.ndarray:
    """The numbers in a frame from `as_frame`, whose columns have these names and types."""
    kinds = set(dtypes)
    dtype = np.float32 if kinds == {nw.Float32()} else np.float64
    if len(kinds) == 1 and kinds.pop().is_float():  # one block, which may need no copy
        array = np.asarray(frame.to_native())
        if array.dtype == dtype:
            return array
    array, text, gaps = np.empty(frame.shape, dtype, order="F"), [], []
    for j, (label, column) in enumerate(zip(names, frame.iter_columns(), strict=True)):
        if (values := column_values(column)) is None:
            text.append(label)
        else:
            array[:, j] = values
            gaps += [label] if np.isnan(array[:, j]).any() else []
    if text:
        message = f"{name} has columns that are not numeric: {listing(text)}; encode or drop them"
        raise ValueError(message + (f". Values are missing in {listing(gaps)}" if gaps else ""))
    return array


def column_values(column: Any) -> np.ndarray | None:
    """None unless it holds real numbers. Dates and categories do not, however they are stored."""
    if (
        column.dtype.is_temporal()
        or column.dtype.is_nested()
        or column.dtype in (nw.Categorical, nw.Enum)
    ):
        return None
    values = np.asarray(column.to_native())
    if values.dtype == object:
        values = np.where(_missing(values), np.nan, values)
        return values if all(map(_is_real, values)) else None
    return values if values.dtype.kind in "biuf" and values.ndim == 1 else None


def _is_real(value: Any) -> bool:
    is_number = isinstance(value, numbers.Number | np.bool_)
    return is_number and not isinstance(value, complex | np.complexfloating | np.timedelta64)


def parses(value: Any) -> bool:
    """Whether ``float`` can read it."""
    try:
        float(value)
    except (TypeError, ValueError):
        return False
    return True


def _parse_objects(name: str, array: np.ndarray) -> np.ndarray:
    # One text cell turns a whole list into strings, so blame the cell that is no number.
    for allowed in (parses, _is_real):
        good = np.fromiter(map(allowed, array.flat), bool).reshape(array.shape)
        require(name, array, good, "numeric")
    return array.astype(np.float64)


def finite(name: str, array: Any, names: Sequence[Any] | None = None) -> None:
    """Raise, naming the columns and the first row, if ``array`` holds NaN or infinity."""
    if is_traced(array):
        return
    if is_sharded(array):  # it is not gathered, so no place can be named
        with jax.core.eval_context():
            if not jax.numpy.isfinite(array).all():
                raise ValueError(f"{name} must be free of NaN (missing values) and infinity")
        return
    array = np.asarray(array)
    if array.size > _LARGE:
        with np.errstate(all="ignore"):
            if np.isfinite(array.sum()):  # one pass, and no copy
                return
    good = np.isfinite(array)
    if np.count_nonzero(good) == array.size:
        return
    if array.ndim == 2:
        rows, columns = np.nonzero(~good)
        refuse_non_finite(name, rows, columns, names)
    require(name, array, good, "free of NaN (missing values) and infinity")


def refuse_non_finite(
    name: str, rows: np.ndarray, columns: np.ndarray, names: Sequence[Any] | None
) -> None:
    """Raise for the matrix entries at ``rows`` and ``columns``."""
    bad = [names[j] if names else int(j) for j in np.unique(columns)]
    raise ValueError(
        f"{name} has NaN (missing values) or infinity in column{'s' * (len(bad) > 1)} "
        f"{listing(bad)}, first at row {rows.min()}. {FILL_OR_DROP}"
    )


def labels(name: str, values: Any) -> tuple[np.ndarray, tuple[Any, ...], np.ndarray]:
    """Labels of any type as an array, its sorted distinct values, and each label's index."""
    (array, is_missing), names = missing(name, values), column_names(values)
    require(name, array, ~is_missing, "free of missing values", names=names)
    if array.dtype.kind == "f":
        finite(name, array, names)
    try:
        distinct, codes = np.unique(array, return_inverse=True)
    except TypeError as error:
        raise TypeError(f"{name} mixes labels that cannot be sorted: {error}") from error
    is_fine_time = array.dtype in ("M8[ns]", "m8[ns]")  # which tolist would turn into integers
    return array, tuple(distinct if is_fine_time else distinct.tolist()), codes.reshape(array.shape)


def strengths(name: str, values: Any) -> Any:
    """A copy of an array of finite numbers ≥ 0. Traced ones that are not become NaN."""
    array = numeric(name, values)
    if is_traced(array):
        return jax.numpy.where(array >= 0, array, np.nan)
    array = np.array(array, np.float64)
    require(name, array, (array >= 0) & (array < np.inf), "finite and ≥ 0", "entry")
    return array
