"""The augmented Lagrangian of f(x) + Σᵢ hᵢ(Dᵢx), with the variables zᵢ = Dᵢx minimized out:

    L(x, y) = f(x) + Σᵢ min_z [hᵢ(z) + ‖Dᵢx + tᵢyᵢ − z‖²/(2tᵢ) − tᵢ‖yᵢ‖²/2].

The minimizer is zᵢ = prox(Dᵢx + tᵢyᵢ, tᵢ), and ŷᵢ = yᵢ + (Dᵢx − zᵢ)/tᵢ is a subgradient of hᵢ at
zᵢ. The gradient in x is ∇f + Σ Dᵢᵀŷᵢ. For any steps t, the saddle points of L are solutions.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreg._core.arrays import clip, divide, epsilon, inverse_curvature
from jaxreg._penalties.composite import Piece
from jaxreg._solvers.implicit import BALANCING_ROUNDS, Linear, balance
from jaxreg._solvers.problem import PackedProblem

Duals = tuple[Array, ...]
"""An array for each piece, shaped like its image."""

_PROBES, _PERIOD = 8, 1009


@dataclasses.dataclass(frozen=True)
class Lagrangian:
    smooth: Callable[[Array], Array]
    pieces: tuple[Piece, ...]
    forward: Callable[[Array], Duals]  # v ↦ each Dᵢ·v
    backward: Callable[[Duals], Array]  # y ↦ Σ Dᵢᵀ·yᵢ

    @classmethod
    def of(cls, problem: PackedProblem, like: Array) -> Self:
        pieces = () if problem.is_smooth else problem.composite.pieces()
        return cls.over(pieces, problem.smooth, like)

    @classmethod
    def over(cls, pieces: tuple[Piece, ...], smooth: Callable[[Array], Array], like: Array) -> Self:
        _, forward = jax.linearize(
            lambda x: tuple(p.image(x) for p in pieces), jnp.zeros_like(like)
        )
        transposed = jax.linear_transpose(forward, like)
        return cls(smooth, pieces, forward, lambda duals: transposed(duals)[0])

    def images(self, x: Array) -> Duals:
        return tuple(piece.image(x) for piece in self.pieces)

    def expand(self, x: Array) -> tuple[Array, Array, Linear]:
        """f(x), its gradient, and products with its Hessian."""

        def slope(x: Array) -> tuple[Array, Array]:
            return jax.value_and_grad(self.smooth)(x)[::-1]

        # In reverse mode, since a loss with a custom_vjp has no other.
        gradient, product, value = jax.vjp(slope, x, has_aux=True)
        return value, gradient, lambda v: product(v)[0]

    def respond(self, images: Duals, offsets: Duals, steps: Duals) -> tuple[Duals, Duals]:
        """The multipliers ŷ and the points z, at images + offsets.

        With short steps, that sum rounds away the offsets' digits, so ŷ does without it.
        """
        multipliers, points = [], []
        for piece, image, offset, step in zip(self.pieces, images, offsets, steps, strict=True):
            z = piece.penalty.prox(image + offset, step)
            y = (image - z + offset) / step
            if not piece.penalty.blocks:
                y = clip(y, *piece.penalty.separable.subgradients(z))
            multipliers.append(y)
            points.append(z)
        return tuple(multipliers), tuple(points)

    def primal_steps(self, x: Array, rounds: int = BALANCING_ROUNDS) -> Array:
        """About the inverse of the Hessian's diagonal. Their roots are the natural units of x."""
        value, gradient, hessian = self.expand(x)
        hinted = sum((piece.curvature for piece in self.pieces), jnp.zeros_like(x))
        # A loss with no curvature has the units in which a step changes x, or the loss, by itself.
        reach = divide(jnp.abs(x).max(), jnp.abs(gradient).max())
        reach = jnp.where(reach > 0, reach, divide(jnp.abs(value), jnp.sum(gradient**2)))
        is_flat = ~(hessian(probes(x)[0]).any() | jnp.any(hinted))
        return balance(lambda v: hessian(v) + (hinted + is_flat * divide(1, reach)) * v, x, rounds)

    def natural_steps(self, primal_steps: Array) -> Duals:
        """The steps t at which each row of each D weighs about as much as the loss does."""
        sizes = self.row_sizes(jnp.sqrt(primal_steps))
        rows = (inverse_curvature(divide(1, size**2)) for size in sizes)
        return tuple(p.penalty.metric(t) for p, t in zip(self.pieces, rows, strict=True))

    def row_sizes(self, x: Array) -> Duals:
        """About the norm of the terms in each entry of each D·x, however they cancel.

        A row of zeros, as in x − x, may give rounding errors. They are not linear, and count 0.
        """
        table = _table(x)
        mix = np.sqrt(np.arange(2, _PROBES + 2) / np.pi)

        def add(sums: tuple[Duals, Duals], probe: tuple[Array, ...]) -> tuple[Any, None]:
            row, share, weight = probe
            images = self.forward(x * _tiled(row, x))
            sizes = jax.tree.map(lambda total, v: total + share * jnp.abs(v), sums[0], images)
            return (sizes, jax.tree.map(lambda total, v: total + weight * v, sums[1], images)), None

        # One more probe, a mix of the others, takes away the same mix of their images.
        rows = np.vstack([table, mix @ table])
        factors = np.append(np.full(_PROBES, 1 / _PROBES), 0), np.append(mix, -1)
        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(self.forward, x))
        inputs = tuple(jnp.asarray(each, x.dtype) for each in (rows, *factors))
        (sizes, errors), _ = lax.scan(add, (zeros, zeros), inputs)
        pairs = zip(sizes, errors, strict=True)
        return tuple(jnp.where(jnp.abs(e) > epsilon(x) ** 0.4 * size, 0, size) for size, e in pairs)

    def column_sizes(self, duals: Duals, like: Array) -> Array:
        """The same for each entry of Σ Dᵢᵀ·yᵢ."""
        if not duals:
            return jnp.zeros_like(like)

        def add(total: Array, rows: Duals) -> tuple[Array, None]:
            probed = times(duals, tuple(map(_tiled, rows, duals)))
            return total + jnp.abs(self.backward(probed)) / _PROBES, None

        tables = tuple(jnp.asarray(_table(y), y.dtype) for y in duals)
        return lax.scan(add, jnp.zeros_like(like), tables)[0]

    def infeasibility(self, x: Array) -> Array:
        """How far x is outside any constraint, as a share of that constraint's own terms."""
        worst = jnp.zeros((), x.dtype)
        for piece, image, size in zip(self.pieces, self.images(x), self.row_sizes(x), strict=True):
            if piece.penalty.has_set:
                nearest = piece.penalty.project(image)
                size += jnp.abs(nearest)
                if any(b.atom.is_constraint and not b.atom.leads for b in piece.penalty.blocks):
                    size = size.max()  # a ball or a simplex is one constraint on all its entries
                worst = jnp.maximum(worst, divide(jnp.abs(image - nearest), size).max(initial=0))
        return jnp.minimum(worst, 1)


def probes(like: Array) -> Array:
    """A few fixed, patternless arrays with entries near 1 in size. No two entries cancel in all."""
    return _tiled(jnp.asarray(_table(like), like.dtype), like)


def _table(like: Array) -> np.ndarray:
    noise = np.random.default_rng(0).uniform(-1, 1, (_PROBES, min(like.size, _PERIOD)))
    return np.asarray(np.sign(noise) / 2 + noise)


def _tiled(rows: Array, like: Array) -> Array:
    repeated = jnp.tile(rows, -(-like.size // _PERIOD))[..., : like.size]
    return repeated.reshape(*rows.shape[:-1], *like.shape)


def times(first: Duals, second: Duals) -> Duals:
    return tuple(a * b for a, b in zip(first, second, strict=True))


def minus(first: Duals, second: Duals) -> Duals:
    return tuple(a - b for a, b in zip(first, second, strict=True))


def largest(arrays: Duals, like: Array) -> Array:
    """Each array's largest size, as a vector."""
    return jnp.array([jnp.abs(each).max(initial=0) for each in arrays], like.dtype)


def inner(first: Duals, second: Duals, like: Array) -> Array:
    return sum(map(jnp.sum, times(first, second)), jnp.zeros((), like.dtype))


def natural_size(x: Array, gradient: Array, primal_steps: Array) -> Array:
    """The largest entry of x or of the gradient, in natural units."""
    unit = jnp.sqrt(primal_steps)
    return jnp.maximum(jnp.abs(x / unit), jnp.abs(gradient * unit)).max()
