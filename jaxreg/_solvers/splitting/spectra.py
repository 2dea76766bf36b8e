"""The sizes that limit a first-order step, by power iterations that go on from step to step."""

import functools
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreg._core.arrays import divide, epsilon, select
from jaxreg._solvers.implicit import Linear
from jaxreg._solvers.problem import PackedProblem, Point
from jaxreg._solvers.splitting.lagrangian import Lagrangian, probes

_MARGIN = 1.04  # the iterations approach a norm from below


class Eigenpair(NamedTuple):
    """The largest eigenvalue of a symmetric map and its eigenvector, as far as they are known."""

    value: Array
    vector: Array

    @classmethod
    def unknown(cls, like: Array) -> Self:
        return cls(jnp.zeros((), like.dtype), probes(like)[0] / like.size**0.5)

    @classmethod
    def seen(cls, v: Array, image: Array) -> Self:
        """What one product tells."""
        size = length(image)
        return cls(divide(size, length(v)), divide(image, size))

    @property
    def bound(self) -> Array:
        return _MARGIN * self.value


def length(v: Array) -> Array:
    return jnp.sqrt(jnp.vdot(v, v))


def leaf_scales(problem: PackedProblem, point: Point) -> Array:
    """Each entry's share of the step: less than 1 in a leaf that curves more than another."""
    x, layout = point.x, problem.layout
    if layout.is_lone:
        return jnp.ones((), x.dtype)
    rows = layout.gather(jnp.abs(_hessian(problem, point)(probes(x)[0] / x.size**0.5)))
    levels = jnp.stack([jnp.mean(leaf) for leaf in jax.tree.leaves(rows)])
    ratios = jnp.min(jnp.where(levels > 0, levels, jnp.inf)) / levels
    shares = layout.structure.unflatten(jnp.where(ratios < 1, ratios, 1))
    scales: Array = problem.composite.metric(
        layout.spread(jax.tree.map(jnp.full_like, rows, shares))
    )
    return scales


def refined(
    spectra: tuple[Eigenpair, ...],
    problem: PackedProblem,
    mapped: Lagrangian,
    point: Point,
    scales: Array,
    count: Array,
) -> tuple[Eigenpair, ...]:
    """Of the Hessian and of each DᵢᵀDᵢ, in the metric of ``scales``, after ``count`` products."""
    unit = jnp.sqrt(scales)

    def gram(k: int, v: Array) -> Array:
        images = enumerate(mapped.forward(v))
        return mapped.backward(tuple(y if j == k else jnp.zeros_like(y) for j, y in images))

    def improve(matrix: Linear, old: Eigenpair) -> Eigenpair:
        new = Eigenpair.seen(old.vector, unit * matrix(unit * old.vector))
        return select((new.value > 0) & (new.value < jnp.inf), new, old)

    grams = (functools.partial(gram, k) for k in range(len(mapped.pieces)))
    matrices: list[Linear] = [_hessian(problem, point), *grams]
    improved: tuple[Eigenpair, ...] = lax.fori_loop(
        0, count, lambda _, old: tuple(map(improve, matrices, old)), spectra
    )
    return improved


def _hessian(problem: PackedProblem, point: Point) -> Linear:
    """By differences, since JAX takes the second derivative of abs(r)² to be 0 where r is 0."""
    x = point.x
    reach = length(x)
    reach = jnp.where(reach > 0, reach, divide(jnp.abs(point.value), length(point.gradient)))
    nudge = epsilon(x) ** (1 / 3) * jnp.where(reach > 0, reach, 1)
    return lambda v: (problem.at(x + nudge * v).gradient - point.gradient) / nudge
