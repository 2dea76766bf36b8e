"""Constraints that one number bounds, each taken over all the leaves together."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg._core.arrays import Layout, divide, epsilon, flat, is_complex
from jaxreg._core.module import PyTree
from jaxreg._penalties.atom import Block
from jaxreg._penalties.composite import Composite
from jaxreg._penalties.moduli import Entrywise, bare, moduli

MAX_ROOT_STEPS = 200  # the searches in projections are monotone, and usually end within ten


class Bounded(Block):
    """A set onto which one can project in any diagonal metric. A sweep can scale its bound."""

    is_constraint = is_adaptive = True
    follows = frozenset({"l1", "l2", "weighted l2", "sign"})

    @property
    def limit(self) -> Array:
        raise NotImplementedError

    def size(self, x: Array) -> Array:
        raise NotImplementedError

    def share_used(self, x: np.ndarray) -> float:
        """On the host, the factor of `times` that puts x on the set's edge."""
        raise NotImplementedError

    def contains(self, x: Array, slack: float) -> Array:
        raise NotImplementedError

    def project(self, x: Array, steps: Array) -> Array:
        raise NotImplementedError

    def times(self, factor: Array) -> Self:
        """The set whose bound, as the user wrote it, is ``factor`` times this one's."""
        return self._replace(**{k: factor * v for k, v in vars(self).items() if v is not None})

    def value(self, params: PyTree, strength: Array) -> Array:
        x = flat(params)  # the slack admits what `project` returns, rounding included
        return jnp.where(self.contains(x, epsilon(x) ** (2 / 3)), 0, jnp.inf).astype(x.dtype)

    def prox(self, params: PyTree, steps: PyTree, strength: Array) -> PyTree:
        step = flat(steps)  # a projection depends only on the ratios of the steps
        relative = jnp.where(step.max() > 0, divide(step, step.max()), 1)
        return Layout.of(params).unpack(self.project(flat(params), relative))

    def metric(self, steps: PyTree) -> PyTree:
        return steps


class Ball(Bounded):
    """{x: size(x) ≤ limit}, for a norm ``size``."""

    def dual_size(self, dual: Array) -> Array:
        raise NotImplementedError

    def onto_surface(self, x: Array, steps: Array, limit: Array) -> Array:
        raise NotImplementedError

    def equivalent_strength(self, x: Array, gradient: Array) -> Array:
        raise NotImplementedError

    def contains(self, x: Array, slack: float) -> Array:
        return self.size(x) <= self.limit * (1 + slack)

    def project(self, x: Array, steps: Array) -> Array:
        limit = self.limit
        outside = (self.size(x) > limit) & (limit > 0)
        # Stand-ins keep the unused branch, and so every derivative, finite.
        surface = self.onto_surface(jnp.where(outside, x, 2), steps, jnp.where(outside, limit, 1))
        return jnp.where(outside, surface, self.if_inside(x))

    def if_inside(self, x: Array) -> Array:
        """The projection, unless x lies outside a ball of positive radius."""
        return jnp.where(self.limit > 0, x, jnp.where(self.limit == 0, 0, jnp.nan))

    def conjugate(self, dual: PyTree, strength: Array) -> tuple[float, Array]:
        return 1.0, jnp.where(
            jnp.isinf(self.limit), jnp.inf, self.limit * self.dual_size(flat(dual))
        )

    def multiplier(self, params: PyTree, gradient: PyTree) -> Array:
        """The λ whose penalty has the same solution; exactly 0 where the ball is slack."""
        x = flat(params)
        binds = self.size(x) >= self.limit * (1 - epsilon(x) ** 0.5)
        return jnp.where(binds, self.equivalent_strength(x, flat(gradient)), 0)


def with_bound_times(penalty: Composite, factor: Any) -> Composite:
    """``penalty``, with the bound of its `Bounded` set scaled, as a sweep of constraints does."""
    blocks = tuple(
        block._replace(atom=block.atom.times(factor)) if isinstance(block.atom, Bounded) else block
        for block in penalty.blocks
    )
    splits = tuple(
        split if split.map else split._replace(penalty=with_bound_times(split.penalty, factor))
        for split in penalty.splits
    )
    return penalty._replace(blocks=blocks, splits=splits)


def has_multiplier(penalty: Composite) -> bool:
    """Whether it has a ball, whose equivalent λ is known."""
    balls = [block for block in penalty.blocks if isinstance(bare(block.atom), Ball)]
    return bool(balls) and not penalty.splits


def multiplier(penalty: Composite, x: Array, gradient: Array) -> Array | None:
    """The λ equivalent to the penalty's ball: a vector for several. None if it is not known."""
    if not has_multiplier(penalty):
        return None
    slopes = penalty.separable.violation(x, gradient)
    found = []
    for block in penalty.blocks:
        # At a solution, the slope of a complex entry points against it, so only its size matters.
        if isinstance(atom := bare(block.atom), Entrywise) and atom.is_convex:
            slopes = block.prox(slopes, 1)
        elif isinstance(atom, Ball):
            radial = jax.tree.map(lambda g: -abs(g) if is_complex(g) else g, block.part(slopes))
            found.append(atom.multiplier(moduli(block.part(x)), radial))
    return jnp.squeeze(jnp.stack(found))
