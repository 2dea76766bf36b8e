"""A general quadratic penalty."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array

from jaxreg._core import checks
from jaxreg._core.module import PyTree
from jaxreg._core.sparse import intact
from jaxreg._penalties.atom import Block
from jaxreg._penalties.penalty import Penalty, over_features, single


class Tikhonov(Block):
    name = "tikhonov"
    is_smooth = is_quadratic = True
    matrix: Any

    def require(self, shape: tuple[int, ...]) -> None:
        if shape[:1] != self.matrix.shape[:1]:
            raise ValueError(
                f"matrix has shape {self.matrix.shape}, which does not match the first axis "
                f"of parameters of shape {shape}"
            )

    def value(self, params: PyTree, strength: Array) -> Array:
        def form(leaf: Array) -> Array:
            self.require(leaf.shape)
            return jnp.sum(leaf * jnp.tensordot(self.matrix, leaf, 1)) / 2

        return strength * sum(map(form, jax.tree.leaves(params)))


def tikhonov(matrix: Any) -> Penalty:
    """½·wᵀPw for a symmetric positive semidefinite P = ``matrix``, so that P = I is `l2`.

    P is (features, features), and applies to each output. For ½‖Γw‖², pass ΓᵀΓ.

    >>> differences = np.diff(np.eye(3), axis=0)
    >>> print(jr.tikhonov(differences.T @ differences)(np.array([1.0, 3.0, 3.0])))
    2.0
    """
    dense = intact("matrix", matrix).toarray() if scipy.sparse.issparse(matrix) else matrix
    P = checks.numeric("matrix", dense)
    if P.ndim != 2 or P.shape[0] != P.shape[1]:
        raise ValueError(f"matrix must be square, not of shape {P.shape}")
    if checks.is_traced(P):
        return single(Tikhonov(P * 1.0))
    checks.finite("matrix", P)
    slack = np.finfo(np.float32 if P.dtype == np.float32 else float).eps ** (2 / 3)
    P = np.array(P, np.float64)
    checks.require("matrix", P, np.abs(P - P.T) <= slack * np.abs(P).max(), "symmetric")
    values = np.linalg.eigvalsh(P)
    if values[0] < -slack * values[-1]:
        raise ValueError(
            f"matrix must be positive semidefinite, but has eigenvalue {values[0]:.3g}"
        )
    return over_features(Tikhonov(P), "matrix", matrix)
