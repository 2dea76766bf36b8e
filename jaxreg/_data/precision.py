"""The precision of a linear model, which is that of the most precise of X, y and the offset.

Class labels and survival times do not count, since they are never rounded. Nor do the weights: only
their ratios matter, and those are taken in float64.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg._core import checks
from jaxreg._core.arrays import lead
from jaxreg._core.labels import Names
from jaxreg._core.magnitudes import are_in_range, column_sizes, require_in_range

_ROUNDING = 1e-4  # of a column's spread: the most that float32 may take from it
_ZERO = np.float32(0)


def precision_of(given: Any, array: Any) -> type[np.floating[Any]]:
    """The least type that serves ``array``, which was read from ``given``.

    Floating-point arrays keep their type. Integers, booleans, lists and Python's numbers have no
    such type, and need float64 only where float32 cannot hold them.
    """
    if given is None:
        is_held = True
    elif isinstance(array, jax.Array):
        is_held = array.dtype != np.float64
    elif array.dtype == np.float64 and not isinstance(given, (list, tuple, float)):
        is_held = False
    else:
        is_held = _is_float32(array)
    return np.float32 if is_held else np.float64


def precision_of_features(dtype: np.dtype[Any]) -> type[np.floating[Any]]:
    """The type that serves an X of this ``dtype``: float64 for integers."""
    return np.float32 if dtype.itemsize <= 4 and jnp.issubdtype(dtype, jnp.floating) else np.float64


def _is_float32(array: Any) -> bool:
    with np.errstate(over="ignore"):
        return bool(array.dtype == np.float32 or np.all(array.astype(np.float32) == array))


def survives_float32(y: np.ndarray, offset: Any = _ZERO) -> bool:
    """Whether rounding both to float32 leaves the differences between the rows of y − offset."""
    if _is_float32(y) and _is_float32(offset):
        return True
    with np.errstate(all="ignore"):
        exact = np.subtract(y, offset, dtype=float)
        rounded = np.subtract(y.astype(np.float32), offset.astype(np.float32), dtype=float)
        error = np.std((exact - exact[0]) - (rounded - rounded[0]), axis=0)
        return bool(np.all(error <= _ROUNDING * np.std(exact, axis=0)))


def amounts_precision(
    y: np.ndarray, offset: Any, weights: Any, names: Names, widest: Any
) -> type[np.floating[Any]]:
    """The least type that holds the squares of y − offset, where ``weights`` are positive.

    They are refused if even the ``widest`` type at hand would lose them.
    """
    has_offset = offset is not None and not checks.is_traced(offset) and offset.any()
    name = "y − offset" if has_offset else "y"
    counted = y
    if has_offset or np.count_nonzero(weights) < weights.size:
        with np.errstate(all="ignore"):
            amounts = np.subtract(y, offset, dtype=float) if has_offset else y
            counted = amounts if weights.all() else amounts * lead(weights > 0, y)
    sizes = column_sizes(counted.reshape(len(y), -1))
    is_held = are_in_range(sizes, np.float32)
    if is_held and widest != np.float32:
        return np.float32
    require_in_range(name, sizes, names, widest)
    if widest == np.float32 and not survives_float32(y, offset if has_offset else _ZERO):
        raise ValueError(
            f"JAX computes in float32, which would round away the differences between the rows of "
            f"{name}. Subtract a typical value, enable jax_enable_x64, or pass only NumPy arrays, "
            "outside jit"
        )
    return np.float32 if is_held else np.float64
