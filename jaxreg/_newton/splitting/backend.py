"""Sweeps whose penalty has no exact prox: as tasks for the host, or as one pure program."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg._backend import Cells, Job, Task
from jaxreg._core.arrays import divide, inverse_curvature
from jaxreg._newton.backend import NewtonBackend
from jaxreg._newton.driver import has_null_model
from jaxreg._newton.lane_problem import _LaneLoss
from jaxreg._newton.lanes import Lane, Model, build_lanes
from jaxreg._newton.scales import scales_of
from jaxreg._newton.single import start_of
from jaxreg._newton.splitting.lam_max import Trial, find_lam_max
from jaxreg._newton.splitting.lane import (
    cold,
    one_of,
    origin,
    solve_at,
    solve_in_turn,
    traced_paths,
)
from jaxreg._newton.sweep import Rows, Swept, path_scores


class SplitBackend(NewtonBackend):
    """Lanes take turns at one program, which solves one λ. Other grid points use Newton steps."""

    def scales(self, point: int, is_of_first_release: bool = False) -> tuple[float, float]:
        if not self.job.resolved[point].splits:
            return super().scales(point, is_of_first_release)
        model, lanes = self._problem(Task(range(1), range(1)), point)
        lane = one_of(lanes, 0)
        guess, stiff = map(float, _first_scales(model, lane))
        if not has_null_model(self.job.penalties[point]):
            return 0.0, stiff
        # Smooth terms never stop shrinking, so λmax is that of the others.
        smooth = tuple(term._replace(strength=0 * term.strength) for term in lane.penalty.smooth)
        return self._lam_max(
            model, lane._replace(penalty=lane.penalty._replace(smooth=smooth)), guess
        ), stiff

    def _lam_max(self, model: Model, lane: Lane, guess: float) -> float:
        job, number = self.job, lane.scale.dtype.type
        guess = guess if 0 < guess < np.inf else 1.0
        warm, tol = cold(model, lane, number(guess)), number(np.finfo(number).eps ** 0.6)

        def solve(lam: float) -> Trial:
            nonlocal warm
            job.workers.check()
            solved = solve_at(model, lane, number(lam), warm, tol, np.int32(job.max_steps), 0)
            warm, gradient = solved.warm, None if model.is_kinked else np.asarray(solved.gradient)
            return Trial(np.asarray(warm.x), float(solved.loss), gradient, float(solved.cost) / lam)

        return find_lam_max(solve, guess, float(lane.start_size), float(tol))

    def _path(self, task: Task, point: int, model: Model, lanes: Lane, lams: np.ndarray) -> Cells:
        job = self.job
        if not job.resolved[point].splits:
            return super()._path(task, point, model, lanes, lams)
        lams, start = lams.astype(lanes.scale.dtype), start_of(model, lanes, job.start, False)
        limits = job.tol, job.max_steps, 0, len(task.splits)

        def report() -> None:
            job.workers.advance(1)
            job.workers.check()

        return solve_in_turn(model, lanes, lams, start and start.w, *limits, report)[0]


@jax.jit
def _first_scales(model: Model, lane: Lane) -> tuple[Array, Array]:
    """A guess at λmax, and the λ at which the smooth terms leave almost no freedom; or 0."""
    bare = lane.penalty.without_blocks()
    null = _LaneLoss(model, lane._replace(penalty=bare)).assess(origin(lane))
    move, sizes = -null.gradient * inverse_curvature(lane.norms**2), null.sizes
    guess = divide(-jnp.sum(null.gradient * move), lane.penalty.cost(move))
    bend = divide(sizes.slope**2, sizes.excess) if model.is_kinked else sizes.curvature
    return guess, scales_of(bare, null.w, null.gradient, bend * lane.norms**2)[1]


def split_sweep(job: Job, point: int, lams: Array, score: Any = None) -> Swept:
    """`sweep`, for a grid point whose penalty has no exact prox."""
    data, n_kept = job.data, sum(split.test is None for split in job.splits)
    model = Model.of(data, job.fit_intercept, job.standardize, job.resources)
    weights = jnp.stack([(data.entry_weights.T * split.repeats).T for split in job.splits])
    weights /= weights.sum(axis=1, keepdims=True)
    lanes = build_lanes(model, data, job.penalties[point], weights, None, job.sweeps_bound)
    cells, _ = traced_paths(model, lanes, lams, None, job.tol, np.int32(job.max_steps))
    held_out = Rows.of(job).held_out(np.arange(len(job.splits)), None)
    scores = score and path_scores(model, held_out, score, cells)
    cells, scores = jax.tree.map(lambda values: values.swapaxes(0, 1), (cells, scores))
    kept = cells._replace(coef=cells.coef[:n_kept], level=cells.level[:n_kept])
    return Swept(kept, model.centre, scores)
