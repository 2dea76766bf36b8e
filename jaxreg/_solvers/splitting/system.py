"""The Hessian of the augmented Lagrangian in x, H + Σ DᵢᵀWᵢDᵢ, and a preconditioner for it.

Wᵢ is the Jacobian of ŷᵢ. It is 1/tᵢ in the directions that hᵢ holds fixed, so short steps make the
matrix ill conditioned, and only a factorization undoes that.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import cho_solve

from jaxreg._core.arrays import apply_if, epsilon, select
from jaxreg._solvers.implicit import Linear
from jaxreg._solvers.splitting.banded import Banded
from jaxreg._solvers.splitting.lagrangian import Duals, Lagrangian, probes, times

LARGEST_DENSE = 512  # parameters
_BATCH = 64  # products at once, each of which may be as long as the data


@dataclasses.dataclass(frozen=True)
class NewtonSystem:
    lagrangian: Lagrangian
    hessian: Linear  # of f
    weigh: Callable[[Duals], Duals]  # by each W
    primal_steps: Array
    steps: Duals
    damping: Array  # added to the diagonal, in natural units

    def __call__(self, v: Array) -> Array:
        return self.hessian(v) + self._penalties(v) + self.damping / self.primal_steps * v

    def _penalties(self, v: Array, only: int | None = None) -> Array:
        return self._pulled(self.lagrangian.forward(v), only)

    def _pulled(self, duals: Duals, only: int | None) -> Array:
        weighed = self.weigh(duals)
        return self.lagrangian.backward(
            tuple(y if only in (None, k) else jnp.zeros_like(y) for k, y in enumerate(weighed))
        )

    def preconditioner(self, curvature: Array | None) -> Linear:
        """``curvature`` is the `matrix_of` the Hessian of f, maybe of an earlier x; or None."""
        return self._by_bands() if curvature is None else self._by_cholesky(curvature)

    def _by_cholesky(self, curvature: Array) -> Linear:
        steps = self.primal_steps
        matrix = curvature + matrix_of(self._penalties, steps)
        eps, least = epsilon(steps), 1 / steps.ravel()
        added = self.damping * least + 8 * eps * (jnp.abs(matrix.diagonal()) + least)
        factor = jnp.linalg.cholesky(matrix + jnp.diag(added))
        # A loss that is not convex, or rounding, may leave no factor.
        plain = jnp.diag(jnp.sqrt(jnp.abs(matrix.diagonal()) + least))
        factor = jnp.where(jnp.isfinite(factor).all(), factor, plain)
        return lambda v: cho_solve((factor, True), v.ravel()).reshape(v.shape)

    def _by_bands(self) -> Linear:
        """The diagonal of f's Hessian, and each piece's own term: whole if it is banded."""
        like, indices = self.primal_steps, range(len(self.steps))
        noise = times(tuple(map(jnp.sqrt, self.steps)), tuple(map(probes, self.steps)))
        roots = (jax.vmap(functools.partial(self._pulled, only=k))(noise) for k in indices)
        diagonals = [jnp.mean(root**2, axis=0) for root in roots]
        plain, bands, fits = 1 / like + sum(diagonals), [], jnp.array(False)
        for k in indices:
            if self.lagrangian.pieces[k].is_mapped:
                band, is_banded = Banded.of(functools.partial(self._penalties, only=k), like)
                bands.append(select(is_banded, band, jax.tree.map(jnp.zeros_like, band)))
                diagonals[k], fits = jnp.where(is_banded, 0, diagonals[k]), fits | is_banded
        if not bands:
            return lambda v: v / plain
        total = jax.tree.map(lambda *each: sum(each), *bands)
        factor = apply_if(fits, lambda band: band.cholesky(1 / like + sum(diagonals)), total)
        fits &= jnp.isfinite(factor.diagonal).all()
        return lambda v: apply_if(fits, lambda _: factor.solve(v), v / plain)


def matrix_of(linear: Linear, like: Array) -> Array:
    """A symmetric linear map as a matrix."""

    def column(index: Array) -> Array:
        unit = (jnp.arange(like.size) == index).astype(like.dtype)
        return linear(unit.reshape(like.shape)).ravel()

    # Batches of one size make one program.
    batches = -(-like.size // _BATCH)
    indices = jnp.arange(batches * -(-like.size // batches)).reshape(batches, -1)
    columns: Array = lax.map(jax.vmap(column), indices)
    return columns.reshape(-1, like.size)[: like.size]
