"""Rows that may be dense or sparse."""

from typing import Any

import numpy as np
import scipy.sparse


def in_float64(X: Any) -> Any:
    is_sparse = scipy.sparse.issparse(X)
    return scipy.sparse.csr_array(X, dtype=float) if is_sparse else np.asarray(X, float)


def dense(values: Any) -> np.ndarray:
    return np.asarray(values.toarray() if scipy.sparse.issparse(values) else values, float)


def squared_norms(X: Any) -> Any:
    return np.einsum("ij,ij->i", X, X) if isinstance(X, np.ndarray) else (X * X).sum(axis=1)
