"""The squared loss on tall dense data: many folds, targets and λ at once, on Gram matrices."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg._backend import Backend, Cells, Job, Paths, Task, grid_of, padded, pieces
from jaxreg._core.arrays import divide, epsilon, sqrt
from jaxreg._core.status import Status, status_of
from jaxreg._designs.fold_moments import FoldMoments
from jaxreg._designs.system import System
from jaxreg._newton.certificate import Magnitudes, certify
from jaxreg._newton.hessian import Unfactored
from jaxreg._newton.lanes import scaled_penalty
from jaxreg._newton.quadratic import Minimum, Quadratic, minimize_quadratic
from jaxreg._newton.scales import scales_of
from jaxreg._penalties.penalty import Penalty

_ARRAYS_PER_CELL = 32  # alive during a step
_ROUNDS = 40


class BatchedGramBackend(Backend):
    """What it cannot certify, and nonconvex paths, go to the ``fallback``."""

    uses_xla = True

    def __init__(self, job: Job, fallback: Callable[[], Backend]) -> None:
        super().__init__(job)
        self._moments, self._fallback = FoldMoments(job), fallback
        features, n_splits = job.data.X.shape[1], len(job.splits)
        fair = -(-n_splits * len(job.targets) // job.shares)
        paths = job.fitting(features * (_ARRAYS_PER_CELL * job.n_lams + 3 * features), fair)
        self._width = len(pieces(job.targets, paths)[0])
        self._splits = pieces(range(n_splits), paths // self._width)

    def tasks(self) -> list[Task]:
        return grid_of(self._splits, pieces(self.job.targets, self._width))

    def scales(self, point: int) -> tuple[float, float]:
        form = self.job.resolved[point].separable
        if not np.all(((form.l1 > 0) | (form.l2 > 0)) & (form.lower <= 0) & (form.upper >= 0)):
            return self._fallback().scales(point)  # the null model is not 0
        system = self.job.data.boundary.cast(self._moments.system(0))
        return tuple(np.asarray(_scales(system, self.job.penalties[point]))[:2])

    def solve(self, task: Task, point: int, lams: np.ndarray) -> Iterator[Paths]:
        job, size = self.job, len(self._splits[0])
        solved: Any = None
        if job.resolved[point].is_convex:
            index = padded(task.targets, self._width)
            systems = [self._moments.system(split).of_targets(index) for split in task.splits]
            tests = [system.test for system in systems]
            systems = [systems[i]._replace(test=None) for i in padded(range(len(systems)), size)]
            flattest = np.array([_least_curvature(system) for system in systems])
            stacked = jax.tree.map(lambda *each: np.stack(each), *systems), flattest
            arguments = job.data.boundary.cast((*stacked, job.penalties[point], index, lams))
            rounds = np.int32(min(job.max_steps, _ROUNDS))
            solved = jax.device_get(_solve_all(*arguments, job.tol, rounds))
        for i, split in enumerate(task.splits):
            cells = solved and jax.tree.map(lambda values, i=i: values[i], solved)
            if cells is None or (job.tol > 0 and np.any(cells.status != Status.CONVERGED)):
                alone = Task(range(split, split + 1), task.targets)
                yield from self._fallback().solve(alone, point, lams)
                continue
            job.workers.advance(len(lams) * len(task.targets))
            test = tests[i]
            error = test and test.squared_error(cells.coef.swapaxes(1, 2))
            yield Paths.of_targets(job, split, task.targets, cells, systems[i].centre, error)


def _least_curvature(system: System) -> float:
    """The least eigenvalue of the correlations between the columns that vary."""
    xx = system.train.xx
    varies = xx.diagonal() > 0
    norms = np.sqrt(xx.diagonal()[varies])
    correlations = np.nan_to_num(xx[np.ix_(varies, varies)] / norms / norms[:, None])
    return float(np.linalg.eigvalsh(correlations).min(initial=1))


@jax.jit
def _scales(system: System, penalty: Penalty) -> Array:
    xx, yx, _ = system.scaled()

    def of_target(target: Array, yx: Array) -> Array:
        own = scaled_penalty(penalty, target, system.scale, yx)
        return scales_of(own, jnp.zeros_like(yx), -yx, xx.diagonal())

    return jax.vmap(of_target)(jnp.arange(len(yx)), yx).max(axis=0)


@jax.jit
def _solve_all(
    systems: System,
    flattest: Array,
    penalty: Penalty,
    targets: Array,
    lams: Array,
    tol: Array,
    max_rounds: Array,
) -> Cells:
    """Cells of shape (split, λ, [features,] target)."""

    def of_split(system: System, flattest: Array) -> Cells:
        xx, yx, yy = system.scaled()
        hessian = Unfactored(jnp.maximum(xx.diagonal(), 0), xx)

        def cell(target: Array, yx: Array, yy: Array, lam: Array) -> tuple[Minimum, Array]:
            own = scaled_penalty(penalty, target, system.scale, yx).times(lam)
            norms, slope, one = sqrt(hessian.diagonal), sqrt(yy), jnp.ones_like(yy)
            sizes = Magnitudes(norms, slope, 4 * epsilon(one) * slope, one, yy / 2, jnp.int32(2))
            quadratic = Quadratic(hessian, jnp.zeros_like(yx), -yx, sizes)
            best = minimize_quadratic(quadratic, own, tol, max_rounds)
            value, gradient = best.excess + own.cost(best.w), quadratic.gradient_at(best.w)
            # The proof forgives no rounding: it is the gap as it stands, or by strong convexity.
            sizes = quadratic.sizes_at(best.w, gradient)
            bare = certify(own, best.w, gradient, sizes._replace(rounding=0 * sizes.rounding))
            noise = epsilon(one) * (slope + jnp.sqrt(jnp.sum((norms * best.w) ** 2))) * norms
            bend = jnp.maximum(flattest - 8 * epsilon(one), 0) * norms**2 + own.separable.l2
            by_bend = jnp.sum(
                jnp.where(norms > 0, (jnp.abs(bare.violation) + noise) ** 2 / bend, 0)
            )
            by_gap = bare.proof + jnp.max(jnp.where(norms > 0, noise / own.separable.l1, 0))
            gap = jnp.minimum(jnp.fmin(divide(by_bend, 2 * value), by_gap), 1)
            return best._replace(residual=jnp.maximum(best.residual, gap)), value

        by_target = jax.vmap(cell, (0, 0, 0, None))
        best, value = jax.vmap(by_target, (None, None, None, 0))(targets, yx, yy, lams)
        coef, status = best.w / system.scale, status_of(best.residual, tol)
        level = system.level - coef @ system.rest
        return Cells(coef.swapaxes(1, 2), level, value, best.residual, status, best.rounds)

    return jax.vmap(of_split)(systems, flattest)
