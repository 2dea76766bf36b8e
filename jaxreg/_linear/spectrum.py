"""Ridge regression in closed form: W = V·diag(1/(values + λ))·projected, for every λ and target.

The same code runs on NumPy arrays, and on JAX arrays under any transformation.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
import scipy.linalg

from jaxreg._backend import Cells
from jaxreg._core.arrays import apply_if, divide, epsilon, namespace, sqrt
from jaxreg._core.status import Status
from jaxreg._designs.moments import Mean, Products
from jaxreg._designs.system import HeldOut, System, column_scale, unless_cancelled


class Spectrum(NamedTuple):
    """VᵀAᵀA·V ≈ diag(values) for the centred, scaled rows A, with a measure of that ≈."""

    V: Any  # (features, rank)
    values: Any
    projected: Any  # VᵀAᵀB, for the centred targets B
    total: Any  # each target's ‖B‖²
    defect: Any  # the squares of the entries of VᵀAᵀA·V − diag(values), with their rounding
    leak: Any = 0.0  # the squared norm of what V leaves out of A

    @classmethod
    def of_gram(cls, products: Products) -> "Spectrum":
        """Quick, but it squares the conditioning."""
        values, V, defect = _eigen(products.xx)
        V = V * (products.xx.diagonal() > 0)[:, None]
        return cls(V, values, (products.yx @ V).T, products.yy, defect)

    @classmethod
    def of_wide(cls, A: Any, B: Any) -> "Spectrum":
        """The same through the rows' inner products, with nothing of size features²."""
        values, U, defect = _eigen(A @ A.T)
        s, xp = sqrt(values), namespace(A)
        projected = s[:, None] * (U.T @ B)
        return cls(A.T @ divide(U, s), values, projected, (B * B).sum(0), xp.diag(defect.sum(0)))

    @classmethod
    def of_factor(cls, R: Any, C: Any, total: Any, rank: Any) -> "Spectrum":
        """From A = Q·R and C = QᵀB, which keeps all the digits."""
        xp, eps = namespace(R), epsilon(R)
        U, s, Vt = xp.linalg.svd(R, full_matrices=False)
        is_real = xp.arange(len(s)) < rank
        s = xp.where(is_real, xp.maximum(s, xp.finfo(s.dtype).tiny ** 0.25), 0)
        image = R @ Vt.T
        rounding = 4 * eps * sqrt(Vt**2 @ (R * R).sum(axis=0))
        miss = abs(U.T @ image - xp.diag(s)) + rounding
        leak = xp.sum((R - image @ Vt) ** 2) if len(s) < R.shape[1] else 0.0
        defect = (s[:, None] * miss + s * miss.T + miss.T @ miss) ** 2
        return cls(Vt.T, s**2, s[:, None] * (U.T @ C), total, defect, leak)

    def gains(self, lams: Any) -> Any:
        return divide(1, self.values + lams[..., None])

    def coef(self, lams: Any) -> Any:
        return self.V @ (self.gains(lams)[..., None] * self.projected)

    def error(self, lams: Any) -> Any:
        """At each λ, a bound on the relative error of AᵀA + λI as this spectrum gives it."""
        # A value of 0 stands for columns that are dependent to within their rounding.
        xp = namespace(self.V)
        least = xp.where(self.values > 0, self.values, self.values.max()).min()
        gains = divide(1, xp.maximum(self.values, least) + lams[..., None])
        return sqrt(((gains @ self.defect) * gains).sum(axis=-1) + divide(self.leak, least + lams))

    def certify(self, lams: Any, intercept: Any, tol: Any) -> tuple[Any, Any]:
        """The objective, and a bound on its distance from the optimum as a share of it."""
        xp, error = namespace(self.V), self.error(lams)[..., None]
        explained = self.gains(lams) @ self.projected**2
        value = xp.maximum(self.total - explained, 0) / 2
        gap = xp.where(error < 0.5, error**2 * self.total, self.total)
        return value, self.relative(gap, value, intercept, tol)

    def relative(self, gap: Any, value: Any, intercept: Any, tol: Any) -> Any:
        """``gap`` over ``value``, with the cost of rounding the intercept to ``tol``'s type."""
        xp, eps = namespace(self.V), epsilon(tol)
        gap = gap + (eps * intercept) ** 2 / 8
        return xp.maximum(divide(gap, xp.maximum(value, eps * self.total)), epsilon(self.V))

    def invert(self, B: Any, lam: Any) -> Any:
        """(AᵀA + λI)⁻¹·B; NaN where that matrix is singular."""
        is_wide, inner = self.V.shape[0] > self.V.shape[1], self.V.T @ B
        W = self.V @ (inner / (self.values + lam)[:, None])
        W = W + (B - self.V @ inner) / lam if is_wide else W
        return namespace(W).where((lam == 0) & (is_wide | (self.values[-1] == 0)), np.nan, W)

    def squared_errors(self, test: HeldOut, lams: Any) -> Any:
        """The errors on ``test``, which is in the basis V, at the cost of three λ.

        The gains are gᵢ = 1/(valuesᵢ + λ). So gᵢgⱼ = (gᵢ − gⱼ)/(valuesⱼ − valuesᵢ), or, for values
        that are nearly equal, (gᵢ² + gⱼ²)/2. Either way, the sum over j no longer depends on λ.
        """
        (xx, yx, yy), values, xp = test.products, self.values, namespace(self.V)
        projected, gains, apart = self.projected.T, self.gains(lams), values - values[:, None]
        is_near = abs(apart) <= epsilon(values) ** 0.4 * xp.maximum(values, values[:, None])
        near, far = xp.where(is_near, xx, 0), xp.where(is_near, 0, divide(xx, apart))

        def total(gains: Any, factors: Any) -> Any:
            return gains @ (projected * factors).T

        is_diagonal = xp is np and np.count_nonzero(is_near) == len(values)  # as it mostly is
        image = projected * xx.diagonal() if is_diagonal else projected @ near
        quadratic, size = total(gains**2, image), abs(projected) @ abs(far)
        error = yy + quadratic + 2 * total(gains, projected @ far.T - yx)
        error += (test.dy - (gains * test.dx) @ projected.T) ** 2
        return unless_cancelled(
            error, yy + abs(quadratic) + total(gains, xp.sign(projected) * size)
        )


def _eigen(G: Any) -> tuple[Any, Any, Any]:
    xp, eps = namespace(G), epsilon(G)
    values, V = xp.linalg.eigh(G)
    values = xp.maximum(values, eps**2 * values.max())
    sizes = sqrt(G.diagonal() @ V**2)
    return values, V, (abs(V.T @ G @ V - xp.diag(values)) + 4 * eps * sizes * sizes[:, None]) ** 2


def status_of(residual: Any, tol: Any) -> Any:
    xp = namespace(residual)
    failure = xp.where(xp.isnan(residual), int(Status.DIVERGED), int(Status.STALLED))
    return xp.where(residual <= tol, int(Status.CONVERGED), failure).astype(np.int32)


def centred_rows(
    X: Any, Y: Any, weights: Any, fit_intercept: Any, standardize: Any
) -> tuple[Any, Any, System]:
    """A and B: the rows less their means, scaled, and times the roots of their weights."""
    x, y, root = Mean.of(X, weights), Mean.of(Y, weights), sqrt(weights)[:, None]
    variance = weights @ x.remove(X) ** 2
    scale = column_scale(variance, variance > 0, standardize)
    x, y = x.times(fit_intercept), y.times(fit_intercept)
    system = System(Products(None, None, None), None, scale, x.pivot, x.rest, y.pivot + y.rest)
    return x.remove(X) * root / scale, y.remove(Y) * root, system


def solve_by_rows(
    X: Any, Y: Any, weights: Any, lams: Any, fit_intercept: Any, standardize: Any, tol: Any
) -> tuple[Cells, Spectrum]:
    """Cells of shape (λ, [features,] targets), by QR. Their level is the intercept."""
    xp, eps = namespace(X), epsilon(X)
    A, B, system = centred_rows(X, Y, weights, fit_intercept, standardize)
    mean, scale, norms = system.centre + system.rest, system.scale[:, None], sqrt((A * A).sum(0))
    order = xp.argsort(-norms)  # large columns first: the SVD then keeps small values accurate
    is_tall, back = A.shape[0] >= A.shape[1], xp.argsort(order)
    Q, R = xp.linalg.qr(A[:, order]) if is_tall else (None, A[:, order])
    # The rank is judged with each column in units of its own rounding error.
    balanced = xp.linalg.svd(
        divide(R, xp.hypot(norms, mean / system.scale)[order]), compute_uv=False
    )
    rank = xp.sum(balanced > 10 * eps * A.shape[1] ** 0.5)

    def project(B: Any) -> Any:
        return B if Q is None else Q.T @ B

    C = project(B)
    spectrum = Spectrum.of_factor(R, C, (B * B).sum(axis=0), rank)
    spectrum = spectrum._replace(V=spectrum.V[back])

    def least_squares(C: Any) -> Any:
        """Of least norm. With full rank, by back substitution, which ignores the columns' units."""
        W = spectrum._replace(projected=(R @ spectrum.V[order]).T @ C).coef(xp.zeros((), X.dtype))
        if is_tall:
            triangular: Any = (scipy if xp is np else jax.scipy).linalg.solve_triangular
            W = apply_if(rank == len(R), lambda _: triangular(R, C, check_finite=False)[back], W)
        return W / scale

    def intercept_of(W: Any) -> Any:
        return _subtract_product(system.level[None], mean[None], W)[0]

    def refined(fit: tuple[Any, ...]) -> tuple[Any, ...]:
        # Least squares is where digits are scarce. Fitting the residual wins some back.
        W = apply_if(is_tall & (rank == len(R)), lambda _: least_squares(C), fit[0])
        intercept = intercept_of(W)
        miss = _subtract_product(Y, xp.c_[X, xp.ones_like(X[:, 0])], xp.vstack([W, intercept]))
        shift = Mean.of(miss, weights).times(fit_intercept)
        miss = shift.remove(miss) * sqrt(weights)[:, None]
        step, value = least_squares(project(miss)), (miss * miss).sum(axis=0) / 2
        # QR solves a problem whose columns are each off by a few roundings.
        terms = (norms**2 @ (W * scale) ** 2) + spectrum.total
        gap = (4 * eps) ** 2 * (terms + divide(value, balanced[rank - 1] ** 2))
        bound = spectrum.relative(gap, value, intercept, tol)
        residual = xp.where(is_tall & (rank == len(R)), bound, fit[3])
        return W + step, intercept + (shift.pivot + shift.rest - mean @ step), value, residual

    def at(lam: Any) -> Cells:
        W = spectrum.coef(lam) / scale
        intercept = intercept_of(W)
        first = W, intercept, *spectrum.certify(lam, intercept, tol)
        *fit, residual = apply_if(lam == 0, refined, first)
        status = status_of(residual, tol)
        return Cells(fit[0], fit[1], fit[2], residual, status, xp.zeros_like(status))

    if xp is np:
        return jax.tree.map(lambda *each: np.stack(each), *map(at, lams)), spectrum
    return jax.lax.map(at, lams), spectrum


def _subtract_product(Y: Any, X: Any, W: Any) -> Any:
    """Y − X·W, with some extra digits where the two cancel.

    The leading bits of X and W multiply without rounding, and the rest is small.
    """
    xp = namespace(X, W)
    bits = (xp.finfo(X.dtype).nmant - X.shape[1].bit_length()) // 2

    def unit(values: Any) -> Any:
        return xp.ldexp(xp.ones_like(values[0]), xp.frexp(abs(values).max(axis=0))[1])

    def leading(values: Any, unit: Any) -> Any:
        return xp.round(values / unit * 2.0**bits) / 2.0**bits * unit

    X, W = X / unit(X), W * unit(X)[:, None]
    X_head, W_head = leading(X, 1.0), leading(W, unit(W))
    head = Y - X_head @ W_head
    head = head if xp is np else jax.lax.optimization_barrier(head)
    return head - (X_head @ (W - W_head) + (X - X_head) @ W)
