"""Compiled walks along λ, for the squared loss with a Gram matrix."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreg._core.arrays import epsilon, sqrt
from jaxreg._core.status import status_of
from jaxreg._linear.certificate import Yardstick
from jaxreg._linear.descent import sparse_product
from jaxreg._linear.driver import Cells
from jaxreg._linear.hessian import Gram, Hessian, Rounded
from jaxreg._linear.lanes import scaled_penalty
from jaxreg._linear.quadratic import (
    Minimum,
    Quadratic,
    admissible,
    continuation,
    minimize_quadratic,
)
from jaxreg._linear.system import System
from jaxreg._penalties.composite import Composite
from jaxreg._penalties.penalty import Penalty

SEGMENT = 50  # λ per compiled call: one program for any grid, and a chance to stop


class Spot(NamedTuple):
    w: Array
    gradient: Array


class Walkers(NamedTuple):
    """Targets on their way along the path. Every field has a leading axis of targets."""

    yx: Array
    yy: Array
    penalty: Composite
    last: Spot
    earlier: Spot

    def rest_at_zero(self) -> bool:
        """Whether the null model is w = 0, where they start."""
        form = self.penalty.separable
        l1, lower, upper = map(np.asarray, (form.l1, form.lower, form.upper))
        return bool(np.all((l1 > 0) & (lower <= 0) & (upper >= 0)))

    def quadratic(self, hessian: Hessian) -> Quadratic:
        """One target's loss."""
        norms, slope, one = sqrt(hessian.diagonal), sqrt(self.yy), jnp.ones_like(self.yy)
        sizes = Yardstick(norms, slope, 4 * epsilon(one) * slope, one, self.yy / 2, jnp.int32(2))
        return Quadratic(hessian, jnp.zeros_like(norms), -self.yx, sizes)


@jax.jit
def prepare(system: System, penalty: Penalty, targets: Array) -> Walkers:
    _, yx, yy = system.of_targets(targets).train
    composite = jax.vmap(functools.partial(scaled_penalty, penalty), (0, None, 0))(
        targets, system.scale, yx
    )
    origin = Spot(jnp.zeros_like(yx), -yx)
    return Walkers(yx, yy, composite, origin, origin)


@functools.partial(jax.jit, static_argnames="by_products")
def walk(
    xx: Array,
    walkers: Walkers,
    lams: Array,
    count: Array,
    tol: Array,
    max_rounds: Array,
    by_products: bool,
) -> tuple[Walkers, Minimum]:
    """Solve at ``lams[2 : 2 + count]``. The first two are where the walkers come from."""
    gram, one = Rounded.beside(Gram.of(xx, xx.shape[:1])), jnp.ones((), xx.dtype)

    def of_target(walker: Walkers) -> tuple[Walkers, Minimum]:
        quadratic = walker.quadratic(gram.in_unit(sqrt(walker.yy)))

        def start(penalty: Composite, last: Spot, earlier: Spot, share: Array) -> Spot:
            ahead = jax.tree.map(lambda new, old: new + share * (new - old), last, earlier)
            guess, gradient = lax.optimization_barrier(ahead)  # so that w equals it to the bit
            w = admissible(penalty, last.w, guess)
            if by_products:
                return Spot(w, quadratic.gradient_at(w))
            # This gradient only guides the first sweeps. An exact one follows them.
            return Spot(w, gradient + sparse_product(gram, w - guess))

        def solve(k: Array, carry: tuple[Spot, Spot, Minimum]) -> tuple[Spot, Spot, Minimum]:
            last, earlier, log = carry
            recent = lax.dynamic_slice_in_dim(lams, k, 3)
            penalty = walker.penalty.times(recent[2])
            spot = start(penalty, last, earlier, continuation(recent) * penalty.is_convex)
            best, gradient = minimize_quadratic(
                quadratic, penalty, *spot, tol, max_rounds, by_products
            )
            log = jax.tree.map(lambda rows, row: rows.at[k].set(row), log, best)
            return Spot(best.w, gradient), last, log

        blank = Minimum(walker.last.w, one, one, jnp.int32(0))
        log = jax.tree.map(lambda row: jnp.zeros((SEGMENT, *row.shape), row.dtype), blank)
        last, earlier, log = lax.fori_loop(0, count, solve, (walker.last, walker.earlier, log))
        return walker._replace(last=last, earlier=earlier), log

    walked: tuple[Walkers, Minimum] = (
        jax.vmap(of_target)(walkers) if by_products else lax.map(of_target, walkers)
    )
    return walked


@jax.jit
def finish(
    system: System, targets: Array, penalty: Composite, lams: Array, log: Minimum, tol: Array
) -> Cells:
    system = system.of_targets(targets)
    W, residual, loss, rounds = (jnp.swapaxes(values, 0, 1) for values in log)
    value = loss + penalty.separable.times(lams[:, None, None]).entries(W).sum(axis=-1)
    coef, level = W / system.scale, system.level - W @ system.rest
    return Cells(jnp.swapaxes(coef, 1, 2), level, value, residual, status_of(residual, tol), rounds)
