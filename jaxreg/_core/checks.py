"""Conversion of users' input, with errors that name the argument and the place.

Values inside a JAX transformation cannot be seen, so only their shapes are checked.
"""

import numbers
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

_LISTED = 8  # names shown in one message


def is_traced(tree: Any) -> bool:
    """Whether any leaf is a tracer, whose value is unknown."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def is_sharded(array: Any) -> bool:
    """Whether ``array`` lies on several devices."""
    is_concrete = isinstance(array, jax.Array) and not is_traced(array)
    return is_concrete and len(array.sharding.device_set) > 1


def listing(names: Sequence[Any]) -> str:
    """The first few names, quoted, and a count of the rest."""
    more = f" and {len(names) - _LISTED} more" if len(names) > _LISTED else ""
    return ", ".join(map(repr, names[:_LISTED])) + more


def require(name: str, values: Any, allowed: Any, rule: str, unit: str = "row") -> None:
    """Raise, naming the first offending entry, unless all of ``allowed`` is true."""
    if is_traced(allowed) or np.all(allowed):
        return
    index = tuple(int(i) for i in np.argwhere(~np.asarray(allowed))[0])
    place = ", ".join(f"{axis} {i}" for axis, i in zip((unit, "column"), index, strict=False))
    found = np.broadcast_to(values, np.shape(allowed))[index]
    raise ValueError(f"{name} must be {rule}, but {place or 'it'} is {found}")


def number(
    name: str, value: Any, *, most: float = np.inf, positive: bool = False, finite: bool = True
) -> Any:
    """A non-negative scalar, as a Python float or a floating-point tracer."""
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
    return tuple(table.columns) if hasattr(table, "columns") else None


def numeric(name: str, values: Any) -> Any:
    """An array of real numbers, not copied where that can be helped. Missing values are NaN."""
    if isinstance(values, jax.Array) or is_traced(values):
        array: Any = jax.numpy.asarray(values)
    elif (names := column_names(values)) is not None and hasattr(values, "iloc"):
        array = _frame_values(name, values, names)
    elif np.ma.isMaskedArray(values):
        array = np.ma.filled(values.astype(float), np.nan)
    else:
        try:
            array = np.asarray(values)
        except ValueError as error:
            raise ValueError(f"the rows of {name} have unequal lengths") from error
        if array.dtype == object and hasattr(values, "isna"):
            array = np.where(values.isna(), np.nan, array)
    if array.dtype.kind in "OUS":
        return _parse_objects(name, array, column_names(values))
    if array.dtype.kind in "cmM":
        raise TypeError(f"{name} must hold real numbers, not {array.dtype}")
    return array


def _frame_values(name: str, frame: Any, names: tuple[Any, ...]) -> np.ndarray:
    kinds = list(frame.dtypes)
    text = [
        column
        for j, (column, kind) in enumerate(zip(names, kinds, strict=True))
        if kind.kind not in "biuf"
        and not (kind == np.dtype(object) and all(map(_is_real, frame.iloc[:, j].dropna())))
    ]
    if text:
        message = f"{name} has columns that are not numeric: {listing(text)}; encode or drop them"
        gaps = [c for c, gap in frame.isna().any().items() if gap and c not in text]
        raise ValueError(message + (f". Values are missing in {listing(gaps)}" if gaps else ""))
    single = bool(kinds) and all(str(kind).lower() == "float32" for kind in kinds)
    return np.asarray(frame.to_numpy(np.float32 if single else np.float64, na_value=np.nan))


def _is_real(value: Any) -> bool:
    return isinstance(value, numbers.Number | np.bool_) and not isinstance(value, complex)


def _parse_objects(name: str, array: np.ndarray, names: tuple[Any, ...] | None) -> np.ndarray:
    def parses(value: Any) -> bool:
        try:
            float(value)
        except (TypeError, ValueError):
            return value is None
        return True

    # One text cell turns a whole list into strings, so blame the cell that is no number.
    for allowed in (parses, lambda value: value is None or _is_real(value)):
        good = np.vectorize(allowed, otypes=[bool])(array)
        if names and not good.all():
            text = [names[j] for j in np.flatnonzero(~good.all(0))]
            raise ValueError(f"{name} has columns that are not numeric: {listing(text)}")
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
    with np.errstate(all="ignore"):
        if np.isfinite(array.sum()):  # one pass, and no copy
            return
    good = np.isfinite(array)
    if array.ndim == 2 and not good.all():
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
        f"{listing(bad)}, first at row {rows.min()}"
    )


def labels(name: str, values: Any) -> tuple[np.ndarray, tuple[Any, ...], np.ndarray]:
    """Labels of any type as an array, its sorted distinct values, and each label's index."""
    array = np.asarray(values)
    if array.dtype.kind == "U" and isinstance(values, list):
        array = np.array(values, object)  # or a NaN among strings would become "nan"
    if hasattr(values, "isna"):
        present = ~np.asarray(values.isna())
    else:
        present = (array == array) & np.not_equal(array, np.array(None))
    require(name, array, present, "free of missing values")
    if array.dtype.kind == "f":
        finite(name, array)
    try:
        distinct, codes = np.unique(array, return_inverse=True)
    except TypeError as error:
        raise TypeError(f"{name} mixes labels that cannot be sorted: {error}") from error
    return array, tuple(distinct.tolist()), codes.reshape(array.shape)


def strengths(name: str, values: Any) -> Any:
    """A copy of an array of finite numbers ≥ 0. Traced ones that are not become NaN."""
    array = numeric(name, values)
    if is_traced(array):
        return jax.numpy.where(array >= 0, array, np.nan)
    array = np.array(array, np.float64)
    require(name, array, (array >= 0) & (array < np.inf), "finite and ≥ 0", "entry")
    return array
