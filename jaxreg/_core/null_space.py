"""The solutions of normals @ d = 0, where most of the equations hold one entry or tie two."""

from typing import Any

import numpy as np
import scipy.linalg
import scipy.sparse
import scipy.sparse.csgraph
import scipy.sparse.linalg

_CANCELLED = 1e-9  # of its terms: what is left of a sum that should be 0


def without_ties(normals: Any) -> tuple[Any, Any]:
    """A sparse orthonormal basis that meets each equation of one or two entries.

    Also the equations that are left, in terms of that basis.
    """
    basis = scipy.sparse.eye_array(normals.shape[1], format="csr")
    while True:
        rest = normals @ basis
        rest = scipy.sparse.csr_array(rest * (abs(rest) > _CANCELLED * (abs(normals) @ abs(basis))))
        rest.eliminate_zeros()
        counts = np.diff(rest.indptr)
        if np.any(counts == 1):
            held = rest[counts == 1].indices
            basis = basis[:, np.setdiff1d(np.arange(basis.shape[1]), held)]
        elif np.any(counts == 2):
            basis = basis @ _merged(_of_unit_length(rest[counts == 2]))
        else:
            return basis, _of_unit_length(rest[counts > 0])


def null_space(normals: Any) -> np.ndarray:
    """A dense orthonormal basis, for sparse ``normals`` of unit length."""
    if normals.shape[0] == 0:
        return np.eye(normals.shape[1])
    return np.asarray(scipy.linalg.null_space(normals.toarray()))


def _of_unit_length(rows: Any) -> Any:
    return scipy.sparse.diags_array(1 / np.sqrt((rows * rows).sum(axis=1))) @ rows


def _merged(ties: Any) -> Any:
    """One direction for each set of entries that the ``ties`` connect."""
    size, square = ties.shape[1], (ties.T @ ties).tocsc()
    count, sets = scipy.sparse.csgraph.connected_components(abs(ties).T @ abs(ties))
    shares = np.zeros(size)
    shares[np.unique(sets, return_index=True)[1]] = 1
    others = np.flatnonzero(shares == 0)
    solve = scipy.sparse.linalg.splu(square[others][:, others]).solve
    for _ in range(2):  # the second round restores the digits that the square loses
        shares[others] -= solve((ties.T @ (ties @ shares))[others])
    shares /= np.sqrt(np.bincount(sets, shares**2))[sets]
    return scipy.sparse.csr_array((shares, (np.arange(size), sets)), (size, count))
