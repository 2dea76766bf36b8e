"""The check of a SciPy sparse matrix's indices.

SciPy's compiled loops trust them, so it must come before any conversion or product.
"""

import itertools
from typing import Any

import numpy as np
import scipy.sparse


def intact(name: str, matrix: Any) -> Any:
    """``matrix`` itself, unless it is a SciPy sparse matrix whose indices are damaged."""
    is_sound = _CHECKS.get(matrix.format) if scipy.sparse.issparse(matrix) else None
    if is_sound and not is_sound(matrix):
        raise ValueError(
            f"the indices of the sparse {name} are damaged: they do not fit its shape, "
            f"{matrix.shape}, or its values. Build it anew from its entries"
        )
    return matrix


def _are_places(indices: np.ndarray, size: int) -> bool:
    """Whether they are a vector of integers from 0 to ``size`` − 1."""
    if indices.ndim != 1 or not len(indices):
        return indices.ndim == 1
    return bool(indices.dtype.kind in "iu" and indices.min() >= 0 and indices.max() < size)


def _compressed(matrix: Any) -> bool:
    starts, indices, block = matrix.indptr, matrix.indices, matrix.data.shape[1:]
    shape = (1, *matrix.shape)[-2:]  # a vector is stored as one row
    if len(block) != 2 * (matrix.format == "bsr") or 0 in block:
        return False
    counts, spare = np.divmod(shape, block or 1)
    lines, length = counts[::-1] if matrix.format == "csc" else counts
    return bool(
        not spare.any()
        and starts.shape == (lines + 1,)
        and indices.shape == matrix.data.shape[:1]
        and starts.dtype.kind in "iu"
        and starts[0] == 0
        and (starts[:-1] <= starts[1:]).all()
        and starts[-1] <= len(indices)
        and _are_places(indices[: starts[-1]], length)
    )


def _coordinates(matrix: Any) -> bool:
    return len(matrix.coords) == matrix.ndim and all(
        indices.shape == matrix.data.shape and _are_places(indices, size)
        for indices, size in zip(matrix.coords, matrix.shape, strict=True)
    )


def _diagonals(matrix: Any) -> bool:
    offsets = matrix.offsets
    if offsets.dtype.kind != "i" or matrix.data.ndim != 2:
        return False
    reach = np.iinfo(offsets.dtype).max - sum(matrix.shape)  # beyond the edge is fine, up to this
    is_within = ((-reach <= offsets) & (offsets <= reach)).all()
    return bool(is_within and offsets.shape == np.unique(offsets).shape == matrix.data.shape[:1])


def _lists(matrix: Any) -> bool:
    rows, columns = matrix.shape
    return (
        len(matrix.rows) == rows
        and list(map(len, matrix.rows)) == list(map(len, matrix.data))
        and _are_places(np.array([*itertools.chain(*matrix.rows)]), columns)
    )


# A dictionary of keys has no arrays, and SciPy checks its keys as it converts them.
_CHECKS = {
    "csr": _compressed,
    "csc": _compressed,
    "bsr": _compressed,
    "coo": _coordinates,
    "dia": _diagonals,
    "lil": _lists,
}
