"""`PrimalDual` on a batch of lanes, which take turns."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreg._backend import Cells
from jaxreg._core.arrays import Numbers, divide, epsilon, inverse_curvature, select
from jaxreg._core.module import PyTree
from jaxreg._core.status import Status
from jaxreg._newton.lane_problem import LaneLoss, LaneProblem
from jaxreg._newton.lanes import Lane, Model, at_lams
from jaxreg._newton.method import Control, Method, Solved, Stage
from jaxreg._newton.scales import null_scales
from jaxreg._newton.splitting.lam_max import PathPoint, find_lam_max
from jaxreg._newton.splitting.proof import verdict
from jaxreg._solvers.loop import run, set_out
from jaxreg._solvers.splitting.certificate import Saddle
from jaxreg._solvers.splitting.primal_dual import PrimalDual
from jaxreg._solvers.watch import Watch


class _Resumption(NamedTuple):
    """What one λ hands to the next."""

    x: Array
    memory: PyTree  # the solver's state


class Multipliers(Method):
    def begin(self, coef: Array | None, lam: Numbers) -> _Resumption:
        warm: _Resumption = _begin(self.model, at_lams(self.lanes, lam), coef)
        return warm

    def solve(self, warm: _Resumption, stage: Stage) -> tuple[_Resumption, Solved]:
        warm, solved, _ = _solve(self.model, at_lams(self.lanes, stage.lam), self.control, warm)
        return warm, solved

    def scales(self) -> tuple[float, float]:
        """Those of the first lane."""
        guess, stiff = map(float, _first_scales(self.model, self.lanes))
        if not self.control.has_null_model:
            return 0.0, stiff
        # Smooth terms never stop shrinking, so λmax is that of the others.
        penalty = self.lanes.penalty
        smooth = tuple(term._replace(strength=0 * term.strength) for term in penalty.smooth)
        lanes = self.lanes._replace(penalty=penalty._replace(smooth=smooth))
        ones = np.ones(len(lanes.scale), lanes.scale.dtype)
        tol = epsilon(ones) ** 0.6
        control = self.control._replace(tol=np.asarray(tol, ones.dtype))
        guess = guess if 0 < guess < np.inf else 1.0
        warm = _begin(self.model, at_lams(lanes, guess * ones), None)

        def solve(lam: float) -> PathPoint:
            nonlocal warm
            self.check()
            warm, _, points = _solve(self.model, at_lams(lanes, lam * ones), control, warm)
            point: PathPoint = jax.tree.map(lambda values: np.asarray(values)[0], points)
            return point._replace(loss=float(point.loss), cost=float(point.cost) / lam)

        return find_lam_max(solve, guess, float(np.asarray(lanes.start_size)[0]), tol), stiff


@jax.jit
def _begin(model: Model, lanes: Lane, coef: Array | None) -> _Resumption:
    def of_lane(lane: Lane, coef: Array | None) -> _Resumption:
        problem = LaneProblem.of_lane(model, lane, is_split=True)
        start = set_out(PrimalDual(), problem, lane.origin(coef), Watch())
        return _Resumption(start.x, start.memory)

    warm: _Resumption = lax.map(lambda pair: of_lane(*pair), (lanes, coef))
    return warm


@jax.jit
def _solve(
    model: Model, lanes: Lane, control: Control, warm: _Resumption
) -> tuple[_Resumption, Solved, PathPoint]:
    def of_lane(lane: Lane, warm: _Resumption) -> tuple[_Resumption, Solved, PathPoint]:
        problem = LaneProblem.of_lane(model, lane, is_split=True)
        watch = Watch(control.history_length)
        start = set_out(PrimalDual(), problem, warm.x, watch, warm.memory)
        measure = Saddle(problem, lane.origin())
        outcome = run(PrimalDual(), measure, start, control.tol, control.max_steps, watch)
        point = outcome.point
        end = outcome.progress
        status, residual = verdict(model, lane, outcome, control.tol)
        ending = Cells(None, None, None, residual, status, end.steps, history=outcome.history)
        # One λ that fails must not spoil those after it.
        is_sound = (status != Status.DIVERGED) & (status != Status.INFEASIBLE)
        warm = select(is_sound, _Resumption(end.x, end.memory), warm)
        pairs = zip(lane.penalty.pieces(), end.memory.points, strict=False)
        on_path = PathPoint(
            x=warm.x,
            loss=point.value + problem.composite.kink_value(point.x),
            gradient=None if model.is_kinked else point.gradient,
            cost=sum((piece.penalty.cost(z) for piece, z in pairs), jnp.zeros_like(point.value)),
        )
        return warm, Solved(problem.cells(point, ending), point.multipliers), on_path

    found: tuple[_Resumption, Solved, PathPoint] = lax.map(lambda p: of_lane(*p), (lanes, warm))
    return found


@jax.jit
def _first_scales(model: Model, lanes: Lane) -> tuple[Array, Array]:
    """A guess at λmax, and the λ at which the smooth terms leave almost no freedom; or 0."""
    bare = lanes._replace(penalty=lanes.penalty.without_blocks())
    nulls = jax.vmap(lambda lane: LaneLoss(model, lane).assess(lane.origin()))(bare)
    lane, gradient = jax.tree.map(lambda values: values[0], (lanes, nulls.gradient))
    move = -gradient * inverse_curvature(lane.norms**2)
    guess = divide(-jnp.sum(gradient * move), lane.penalty.cost(move))
    return guess, null_scales(model, bare, nulls)[1]
