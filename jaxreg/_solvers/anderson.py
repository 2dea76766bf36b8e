"""Anderson extrapolation: the blend of recent points that is closest to stationary."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxreg._core.arrays import epsilon
from jaxreg._solvers.problem import Point, Problem


class Recent(NamedTuple):
    """The last few points, oldest first."""

    x: Array
    gradient: Array
    mapping: Array  # the proximal gradient step from x, per unit of step size

    @classmethod
    def of(cls, problem: Problem, point: Point, step: Array, count: int = 1) -> "Recent":
        mapping = (point.x - problem.prox(point.x - step * point.gradient, step)) / step
        return cls(*(jnp.stack([values] * count) for values in (point.x, point.gradient, mapping)))

    def add(self, new: "Recent") -> "Recent":
        return Recent(*jax.tree.map(lambda rows, row: jnp.concatenate([rows[1:], row]), self, new))

    def blend(self) -> tuple[Array, Array]:
        """x and the gradient, in the affine combination that gives the shortest mapping.

        That gradient is exact for a quadratic loss, and costs no evaluation.
        """
        mapping = self.mapping.reshape(len(self.x), -1)
        changes = mapping[-1] - mapping[:-1]
        system = changes @ changes.T
        sizes = jnp.diagonal(system)
        system += jnp.diag(jnp.where(sizes > 0, epsilon(sizes) ** 0.6 * sizes, 1))
        shares = jnp.linalg.solve(system, changes @ mapping[-1])
        x, gradient = (v[-1] - jnp.tensordot(shares, v[-1] - v[:-1], 1) for v in self[:2])
        return x, gradient
