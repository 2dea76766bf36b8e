"""Ridge regression in closed form: W = V·diag(1/(values + λ))·projected, for every λ and target.

The same code runs on NumPy arrays, and on JAX arrays under any transformation. ``lams`` has the
shape (λ, 1), or (λ, targets) where each target has its own.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
import scipy.linalg

from jaxreg._backend import Cells
from jaxreg._core.arrays import apply_if, divide, epsilon, namespace, sqrt
from jaxreg._core.precise import rounded_size, subtract_product
from jaxreg._core.status import Status
from jaxreg._designs.moments import Mean
from jaxreg._designs.system import column_scale

_UNEVEN = 100  # where the columns' sizes differ by more, solutions get a step of refinement


def gains_of(values: Any, lams: Any) -> Any:
    """1/(values + λ), of shape (rank, λ, 1 or targets)."""
    sums = values[:, None, None] + lams
    return 1 / sums if namespace(sums) is np and lams.all() else divide(1, sums)  # fewer passes


def summed(gains: Any, factors: Any) -> Any:
    """Σᵢ gainsᵢ·factorsᵢ, of shape (λ, targets)."""
    return gains[..., 0].T @ factors if gains.shape[-1] == 1 else (gains * factors[:, None]).sum(0)


def coefficients(V: Any, gains: Any, projected: Any) -> Any:
    """V·diag(gains)·projected, of shape (λ, features, targets), in one product."""
    return namespace(gains).tensordot(V, gains * projected[:, None], 1).swapaxes(0, 1)


def relative(gap: Any, value: Any, total: Any, intercept: Any, tol: Any) -> Any:
    """``gap`` over ``value``, with the cost of rounding the intercept to ``tol``'s type."""
    xp = namespace(value)
    eps = epsilon(tol)
    gap = gap + (eps * intercept) ** 2 / 8
    return xp.maximum(divide(gap, xp.maximum(value, eps * total)), epsilon(value))


def eigen(G: Any, diagonal: Any) -> tuple[Any, Any, Any]:
    """Values, vectors and `Spectrum.defect`, for a G whose rounding scales with ``diagonal``."""
    xp = namespace(G)
    eps = epsilon(G)
    values, V = xp.linalg.eigh(G)
    values = xp.maximum(values, eps**2 * values.max())
    sizes = sqrt(diagonal @ V**2)
    return values, V, (abs(V.T @ G @ V - xp.diag(values)) + 4 * eps * sizes * sizes[:, None]) ** 2


class Spectrum(NamedTuple):
    """VᵀAᵀA·V ≈ diag(values) for the centred, scaled rows A, with a measure of that ≈.

    For the centred targets B, ``projected`` is VᵀAᵀB and ``total`` is each target's ‖B‖².
    """

    V: Any  # (features, rank)
    values: Any
    defect: Any  # the squares of the entries of VᵀAᵀA·V − diag(values), with their rounding
    leak: Any = 0.0  # the squared norm of what V leaves out of A

    @classmethod
    def of_gram(cls, gram: Any) -> "Spectrum":
        """Quick, but it squares the conditioning."""
        values, V, defect = eigen(gram, gram.diagonal())
        return cls(V * (gram.diagonal() > 0)[:, None], values, defect)

    @classmethod
    def of_factor(cls, R: Any, C: Any, rank: Any) -> tuple["Spectrum", Any]:
        """From A = Q·R and C = QᵀB, which keeps all the digits; and ``projected``."""
        xp = namespace(R)
        eps = epsilon(R)
        U, s, Vt = xp.linalg.svd(R, full_matrices=False)
        is_real = xp.arange(len(s)) < rank
        s = xp.where(is_real, xp.maximum(s, xp.finfo(s.dtype).tiny ** 0.25), 0)
        image = R @ Vt.T
        rounding = 4 * eps * sqrt(Vt**2 @ (R * R).sum(axis=0))
        miss = abs(U.T @ image - xp.diag(s)) + rounding
        leak = xp.sum((R - image @ Vt) ** 2) if len(s) < R.shape[1] else 0.0
        defect = (s[:, None] * miss + s * miss.T + miss.T @ miss) ** 2
        return cls(Vt.T, s**2, defect, leak), s[:, None] * (U.T @ C)

    def coef(self, lams: Any, projected: Any) -> Any:
        return coefficients(self.V, gains_of(self.values, lams), projected)

    def error(self, lams: Any) -> Any:
        """At each λ, a bound on the relative error of AᵀA + λI as this spectrum gives it."""
        # A value of 0 stands for columns that are dependent to within their rounding.
        xp = namespace(self.V)
        least = xp.where(self.values > 0, self.values, self.values.max()).min()
        gains = gains_of(xp.maximum(self.values, least), lams)
        squares = (xp.tensordot(self.defect, gains, 1) * gains).sum(axis=0)
        return sqrt(squares + divide(self.leak, least + lams))

    def certify(
        self, lams: Any, projected: Any, total: Any, intercept: Any, tol: Any
    ) -> tuple[Any, Any]:
        """The objective, and a bound on its distance from the optimum as a share of it."""
        xp = namespace(self.V)
        error = self.error(lams)
        value = xp.maximum(total - summed(gains_of(self.values, lams), projected**2), 0) / 2
        gap = xp.where(error < 0.5, error**2 * total, total)
        return value, relative(gap, value, total, intercept, tol)

    def invert(self, B: Any, lam: Any) -> Any:
        """(AᵀA + λI)⁻¹·B; NaN where that matrix is singular."""
        is_wide = self.V.shape[0] > self.V.shape[1]
        inner = self.V.T @ B
        W = self.V @ (inner / (self.values[:, None] + lam))
        W = W + (B - self.V @ inner) / lam if is_wide else W
        return namespace(W).where((lam == 0) & (is_wide | (self.values[-1] == 0)), np.nan, W)


def status_of(residual: Any, tol: Any) -> Any:
    xp = namespace(residual)
    failure = xp.where(xp.isnan(residual), int(Status.DIVERGED), int(Status.STALLED))
    return xp.where(residual <= tol, int(Status.CONVERGED), failure).astype(np.int32)


def centred_rows(
    X: Any, weights: Any, fit_intercept: Any, standardize: Any
) -> tuple[Any, Mean, Any]:
    """A: the rows less their mean, scaled, times their weights' roots; that mean and that scale."""
    mean = Mean.of(X, weights)
    variance = weights @ mean.remove(X) ** 2
    mean = mean.times(fit_intercept)
    scale = column_scale(variance, variance > 0, standardize)
    return mean.remove(X) * sqrt(weights)[:, None] / scale, mean, scale


def solve_by_rows(
    X: Any, Y: Any, weights: Any, lams: Any, fit_intercept: Any, standardize: Any, tol: Any
) -> tuple[Cells, Spectrum]:
    """Cells of shape (λ, [features,] targets), by QR. Their level is the intercept."""
    xp = namespace(X)
    eps = epsilon(X)
    A, x, units = centred_rows(X, weights, fit_intercept, standardize)
    y = Mean.of(Y, weights).times(fit_intercept)
    B = y.remove(Y) * sqrt(weights)[:, None]
    mean = x.pivot + x.rest
    scale = units[:, None]
    norms = sqrt((A * A).sum(0))
    order = xp.argsort(-norms)  # large columns first: the SVD then keeps small values accurate
    is_tall = A.shape[0] >= A.shape[1]
    is_uneven = xp.any((norms > 0) & (_UNEVEN * norms < norms.max()))
    back = xp.argsort(order)
    Q, R = xp.linalg.qr(A[:, order]) if is_tall else (None, A[:, order])
    # The rank is judged with each column in units of its own rounding error.
    in_units = divide(R, xp.hypot(norms, mean / units)[order])
    # Even with no vectors wanted, XLA would set aside a square matrix as large as R is wide.
    balanced = xp.linalg.svd(in_units, full_matrices=False, compute_uv=False)
    rank = xp.sum(balanced > 10 * eps * A.shape[1] ** 0.5)

    def project(B: Any) -> Any:
        return B if Q is None else Q.T @ B

    C = project(B)
    total = (B * B).sum(axis=0)
    spectrum, projected = Spectrum.of_factor(R, C, rank)
    spectrum = spectrum._replace(V=spectrum.V[back])

    def least_squares(C: Any) -> Any:
        """Of least norm. With full rank, by back substitution, which ignores the columns' units."""
        W = spectrum.coef(xp.zeros((1, 1), X.dtype), (R @ spectrum.V[order]).T @ C)[0]
        if is_tall:
            triangular: Any = (scipy if xp is np else jax.scipy).linalg.solve_triangular
            W = apply_if(rank == len(R), lambda _: triangular(R, C, check_finite=False)[back], W)
        return W / scale

    def intercept_of(W: Any) -> Any:
        return subtract_product((y.pivot + (y.rest - x.rest @ W))[None], x.pivot[None], W)[0]

    def refined(fit: tuple[Any, ...]) -> tuple[Any, ...]:
        # Least squares is where digits are scarce. Fitting the residual wins some back.
        W = apply_if(is_tall & (rank == len(R)), lambda _: least_squares(C), fit[0])
        intercept = intercept_of(W)
        miss = subtract_product(Y, xp.c_[X, xp.ones_like(X[:, 0])], xp.vstack([W, intercept]))
        shift = Mean.of(miss, weights).times(fit_intercept)
        miss = shift.remove(miss) * sqrt(weights)[:, None]
        step = least_squares(project(miss))
        value = (miss * miss).sum(axis=0) / 2
        # QR solves a problem whose columns are each off by a few roundings.
        terms = (norms**2 @ (W * scale) ** 2) + total
        gap = (4 * eps) ** 2 * (terms + divide(value, balanced[rank - 1] ** 2))
        bound = relative(gap, value, total, rounded_size(intercept, mean, W), tol)
        residual = xp.where(is_tall & (rank == len(R)), bound, fit[3])
        return W + step, intercept + (shift.pivot + shift.rest - mean @ step), value, residual

    def at(lam: Any) -> Cells:
        def where_unpenalized(fit: tuple[Any, ...]) -> tuple[Any, ...]:
            return tuple(xp.where(lam == 0, *pair) for pair in zip(refined(fit), fit, strict=True))

        def polished(W: Any) -> Any:
            # The SVD may round a small column as coarsely as the largest.
            slope = (R.T @ (C - R @ W[order]))[back] - lam * W
            is_real = spectrum.values[:, None] > 0
            return W + spectrum.coef(lam[None], is_real * (spectrum.V.T @ slope))[0]

        W = spectrum.coef(lam[None], projected)[0]
        W = apply_if(is_uneven, polished, W) / scale
        intercept = intercept_of(W)
        size = rounded_size(intercept, mean, W)
        value, residual = spectrum.certify(lam[None], projected, total, size, tol)
        first = W, intercept, value[0], residual[0]
        *fit, residual = apply_if((lam == 0).any(), where_unpenalized, first)
        status = status_of(residual, tol)
        return Cells(fit[0], fit[1], fit[2], residual, status, xp.zeros_like(status))

    if xp is np:
        return jax.tree.map(lambda *each: np.stack(each), *map(at, lams)), spectrum
    return jax.lax.map(at, lams), spectrum
