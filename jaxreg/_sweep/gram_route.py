"""The squared loss on tall dense data: whole paths from each fold's Gram matrix."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreg._core.arrays import epsilon, sqrt
from jaxreg._core.status import status_of
from jaxreg._linear.certificate import Yardstick
from jaxreg._linear.descent import sparse_product
from jaxreg._linear.driver import Cells, null_tolerance, overwhelming
from jaxreg._linear.hessian import Gram, Hessian
from jaxreg._linear.lanes import scaled_penalty
from jaxreg._linear.quadratic import Minimum, Quadratic, extrapolate, minimize_quadratic
from jaxreg._linear.system import System, build_system
from jaxreg._penalties.composite import Composite
from jaxreg._penalties.penalty import Penalty
from jaxreg._sweep.fold_moments import FoldMoments
from jaxreg._sweep.route import Block, NullModel, Route, Sweep, Task, padded, pieces

_SEGMENT = 50  # λ per compiled call: one program for any grid, and a chance to stop


def as_block(
    sweep: Sweep, split: int, targets: range, cells: Cells, centre: Array, error: Any
) -> Block:
    """A block from host arrays whose last axis holds ``targets`` and padding."""
    kept = slice(len(targets)) if sweep.n_targets else 0
    cells, error = jax.tree.map(lambda values: np.asarray(values)[..., kept], (cells, error))
    usable = error is not None and not np.isnan(error).any()
    return Block(split, targets, cells, np.asarray(centre), error if usable else None)


class GramRoute(Route):
    def __init__(self, sweep: Sweep, n_lams: int) -> None:
        super().__init__(sweep, n_lams)
        self._moments = FoldMoments(sweep)
        features = sweep.data.X.shape[1]
        self._by_products = sweep.resources.by_products
        brief = int(np.clip(2**21 // features**2, 1, 64))  # keeps one compiled call short
        most = sweep.fitting(4 * max(n_lams, _SEGMENT) * features, brief)
        self._width = len(pieces(sweep.targets, most)[0])

    def tasks(self) -> list[Task]:
        n_splits, whole = len(self.sweep.splits), self.sweep.targets
        shares = -(-4 * self.sweep.shares // n_splits)
        chunks = -(-len(whole) // (self._width * shares))
        size = chunks * self._width
        targets = [whole[i : i + size] for i in range(0, len(whole), size)]
        return [Task(range(s, s + 1), t) for s, t in itertools.product(range(n_splits), targets)]

    def system(self, split: int) -> System:
        sweep = self.sweep
        test = self._moments.test(split) if sweep.wants_squared_error else None
        flags = np.bool_(sweep.fit_intercept), np.bool_(sweep.standardize)
        return build_system(*self._moments.train(split), test, *flags)

    def _null_fits(
        self, system: System, whole: range, penalty: Penalty
    ) -> Iterator[tuple[range, "Walkers"]]:
        dtype = self.sweep.data.boundary.dtype
        for start in range(0, len(whole), self._width):
            targets = whole[start : start + self._width]
            walkers = _prepare(system, penalty, padded(targets, self._width))
            lams = np.full(_SEGMENT + 2, overwhelming(dtype), dtype)
            tol, cap = null_tolerance(self.sweep.tol), np.int32(self.sweep.max_steps)
            w = _walk(system.train.xx, walkers, lams, np.int32(1), tol, cap, self._by_products)[0].w
            yield targets, walkers._replace(w=w, earlier=w)

    def null_models(self, penalty: Penalty) -> Iterable[NullModel]:
        system = self.system(0)
        diagonal = np.diag(system.train.xx)
        for _, walkers in self._null_fits(system, self.sweep.targets, penalty):
            gradient = _gradient(system.train.xx, walkers)
            curvature = jnp.broadcast_to(diagonal, gradient.shape)
            yield NullModel(walkers.penalty, walkers.w, gradient, curvature)

    def solve(self, task: Task, penalty: Penalty, lams: np.ndarray) -> Iterator[Block]:
        sweep, split = self.sweep, task.splits[0]
        system, cap = self.system(split), np.int32(sweep.max_steps)
        history = np.concatenate([lams[:1], lams[:1], lams]).astype(sweep.data.boundary.dtype)
        for targets, walkers in self._null_fits(system, task.targets, penalty):
            parts = []
            for first in range(0, len(lams), _SEGMENT):
                count = min(_SEGMENT, len(lams) - first)
                segment = padded(history[first:], _SEGMENT + 2)
                walkers, log = _walk(
                    system.train.xx,
                    walkers,
                    segment,
                    np.int32(count),
                    sweep.tol,
                    cap,
                    self._by_products,
                )
                parts.append(jax.tree.map(lambda values, n=count: np.asarray(values)[:, :n], log))
                sweep.workers.advance(count * len(targets))
            log = jax.tree.map(lambda *values: np.concatenate(values, axis=1), *parts)
            index = padded(targets, self._width)
            cells, error = finish(system, index, walkers.penalty, history[2:], log, sweep.tol)
            yield as_block(sweep, split, targets, cells, system.centre, error)


class Walkers(NamedTuple):
    """Targets on their way along the path. Every field has a leading axis of targets."""

    yx: Array
    yy: Array
    penalty: Composite
    w: Array
    earlier: Array

    def quadratic(self, hessian: Hessian) -> Quadratic:
        """One target's loss."""
        norms, slope, one = sqrt(hessian.diagonal), sqrt(self.yy), jnp.ones_like(self.yy)
        sizes = Yardstick(norms, slope, 4 * epsilon(one) * slope, one, self.yy / 2, jnp.int32(2))
        return Quadratic(hessian, jnp.zeros_like(norms), -self.yx, sizes)


@jax.jit
def _prepare(system: System, penalty: Penalty, targets: Array) -> Walkers:
    _, yx, yy = system.of_targets(targets).train
    composite = jax.vmap(functools.partial(scaled_penalty, penalty), (0, None, 0))(
        targets, system.scale, yx
    )
    return Walkers(yx, yy, composite, jnp.zeros_like(yx), jnp.zeros_like(yx))


@jax.jit
def _gradient(xx: Array, walkers: Walkers) -> Array:
    return walkers.w @ xx - walkers.yx


@functools.partial(jax.jit, static_argnames="by_products")
def _walk(
    xx: Array,
    walkers: Walkers,
    lams: Array,
    count: Array,
    tol: Array,
    max_rounds: Array,
    by_products: bool,
) -> tuple[Walkers, Minimum]:
    """Solve at ``lams[2 : 2 + count]``. The first two are where the walkers come from."""
    gram, one = Gram.of(xx, xx.shape[:1]), jnp.ones((), xx.dtype)

    def walk(walker: Walkers) -> tuple[Walkers, Minimum]:
        quadratic = walker.quadratic(gram)

        def solve(k: Array, carry: tuple[Array, Array, Minimum]) -> tuple[Array, Array, Minimum]:
            w, earlier, log = carry
            recent = lax.dynamic_slice_in_dim(lams, k, 3)
            penalty = walker.penalty.times(recent[2])
            start = extrapolate(penalty, w, earlier, recent)
            gradient = (gram.dot(start) if by_products else sparse_product(gram, start)) - walker.yx
            best = minimize_quadratic(
                quadratic, penalty, start, gradient, tol, max_rounds, by_products
            )
            return best.w, w, jax.tree.map(lambda rows, row: rows.at[k].set(row), log, best)

        blank = Minimum(walker.w, one, one, jnp.int32(0))
        log = jax.tree.map(lambda row: jnp.zeros((_SEGMENT, *row.shape), row.dtype), blank)
        w, earlier, log = lax.fori_loop(0, count, solve, (walker.w, walker.earlier, log))
        return walker._replace(w=w, earlier=earlier), log

    walked: tuple[Walkers, Minimum] = (
        jax.vmap(walk)(walkers) if by_products else lax.map(walk, walkers)
    )
    return walked


@jax.jit
def finish(
    system: System, targets: Array, penalty: Composite, lams: Array, log: Minimum, tol: Array
) -> tuple[Cells, Array | None]:
    system = system.of_targets(targets)
    W, residual, loss, rounds = (jnp.swapaxes(values, 0, 1) for values in log)
    value = loss + penalty.separable.times(lams[:, None, None]).entries(W).sum(axis=-1)
    coef, level = W / system.scale, system.level - W @ system.rest
    error = system.test and system.test.squared_error(coef)
    return Cells(
        jnp.swapaxes(coef, 1, 2), level, value, residual, status_of(residual, tol), rounds
    ), error
