"""Ridge regression for many λ and many targets from one orthogonal factorization."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from jaxreg._core.arrays import apply_if, divide, epsilon
from jaxreg._linear.moments import Mean


class Centred(NamedTuple):
    """Rows with their weighted means taken off, times the root of their weights."""

    rows: Array
    mean: Array


def centre_rows(values: Array, weights: Array, fit_intercept: Array) -> Centred:
    mean = Mean.of(values, weights).times(fit_intercept)
    return Centred(mean.remove(values) * jnp.sqrt(weights)[:, None], mean.pivot + mean.rest)


class Factorization(NamedTuple):
    """A[:, order] = Q·R and R = U·diag(s)·Vᵀ. For a wide A, Q is the identity and is None."""

    order: Array
    Q: Array | None
    R: Array
    U: Array
    s: Array  # 0 past the rank
    V: Array

    def project(self, Y: Array) -> Array:
        return Y if self.Q is None else self.Q.T @ Y

    def solve(self, projected: Array, lam: Array) -> Array:
        """argmin ½‖Y − A·W‖² + ½λ‖W‖² from QᵀY, of least norm where λ = 0."""
        gain = divide(self.s, self.s**2 + lam)[:, None]
        W = self.V @ (gain * (self.U.T @ projected))
        if self.Q is not None:  # back substitution ignores the columns' units
            exact = (lam == 0) & (self.s[-1] > 0)
            W = apply_if(exact, lambda _: solve_triangular(self.R, projected), W)
        return W[jnp.argsort(self.order)]

    def invert(self, B: Array, lam: Array) -> Array:
        """(AᵀA + λI)⁻¹·B; NaN where that matrix is singular."""
        B, is_wide = B[self.order], self.V.shape[0] > self.V.shape[1]
        inner = self.V.T @ B
        W = self.V @ (inner / (self.s**2 + lam)[:, None])
        W = W + (B - self.V @ inner) / lam if is_wide else W
        singular = (lam == 0) & (is_wide | (self.s[-1] == 0))
        return jnp.where(singular, jnp.nan, W[jnp.argsort(self.order)])


def factorize(A: Array, mean: Array) -> Factorization:
    """Factorize the centred rows ``A``, whose columns had the means ``mean``."""
    norms = jnp.sqrt(jnp.sum(A**2, axis=0))
    order = jnp.argsort(-norms)  # large columns first: the SVD then keeps small values accurate
    Q, R = jnp.linalg.qr(A[:, order]) if A.shape[0] >= A.shape[1] else (None, A[:, order])
    U, s, Vt = jnp.linalg.svd(R, full_matrices=False)
    # The rank is judged with each column in units of its own rounding error.
    balanced = jnp.linalg.svd(divide(R, jnp.hypot(norms, mean)[order]), compute_uv=False)
    real = balanced > 10 * epsilon(A) * A.shape[1] ** 0.5
    s = jnp.where(real, jnp.maximum(s, jnp.finfo(s.dtype).tiny ** 0.5), 0)
    return Factorization(order, Q, R, U, s, Vt.T)


def subtract_product(Y: Array, X: Array, W: Array) -> Array:
    """Y − X·W, with some extra digits where the two cancel.

    The leading bits of X and W multiply without rounding, and the rest is small.
    """
    bits = (jnp.finfo(X.dtype).nmant - X.shape[1].bit_length()) // 2

    def unit(values: Array) -> Array:
        return jnp.ldexp(jnp.ones_like(values[0]), jnp.frexp(jnp.abs(values).max(axis=0))[1])

    def leading(values: Array, unit: Array | float) -> Array:
        return jnp.round(values / unit * 2.0**bits) / 2.0**bits * unit

    X, W = X / unit(X), W * unit(X)[:, None]
    X_head, W_head = leading(X, 1.0), leading(W, unit(W))
    head: Array = lax.optimization_barrier(Y - X_head @ W_head)
    return head - (X_head @ (W - W_head) + (X - X_head) @ W)
