"""A batch of lanes along λ, by the method that suits them."""

from collections.abc import Callable

import jax
import numpy as np
from jax import Array

from jaxreg._backend import Cells
from jaxreg._core.arrays import Numbers, map_over, namespace
from jaxreg._core.module import PyTree
from jaxreg._newton.lane_problem import FirstOrder, differentiable
from jaxreg._newton.lanes import Lane, Model, at_lams
from jaxreg._newton.method import Control, Method, Solved, Stage, along_path
from jaxreg._newton.newton import Newton
from jaxreg._newton.splitting.multipliers import Multipliers
from jaxreg._solvers.splitting.primal_dual import PrimalDual


def method_for(
    model: Model, lanes: Lane, control: Control, check: Callable[[], None] = lambda: None
) -> Method:
    if lanes.penalty.conflict and not isinstance(control.solver, PrimalDual | None):
        raise ValueError(lanes.penalty.conflict)
    if lanes.penalty.splits or isinstance(control.solver, PrimalDual):
        return Multipliers(model, lanes, control, check)
    return (Newton if control.solver is None else FirstOrder)(model, lanes, control, check)


def solve_path(
    method: Method, lams: Numbers, start: Array | None, on_solved: Callable[[], None] = lambda: None
) -> Solved:
    """The solutions at ``lams``, with the axes (λ, lane, ...). ``start`` has each lane's coef."""
    lanes = method.lanes
    xp = namespace(lams, method.control.tol)
    lams = xp.tile(xp.asarray(lams, lanes.scale.dtype)[:, None], len(lanes.scale))
    stages = Stage(lams, xp.full(len(lams), method.control.tol), xp.zeros(len(lams), bool))
    lead_in = method.lead_in(lams[0]) if start is None else []

    def join(own: Array, *earlier: Array) -> Array:
        xp = namespace(own, *earlier)
        joined: Array = xp.concatenate([xp.stack(earlier), own]) if earlier else own
        return joined

    def solve(warm: PyTree, stage: Stage) -> tuple[PyTree, Solved]:
        method.check()
        found = method.solve(warm, stage)
        if isinstance(stage.is_lead_in, np.bool_) and not stage.is_lead_in:
            on_solved()
        return found

    warm = method.begin(start, lams[0])
    solved = along_path(solve, warm, jax.tree.map(join, stages, *lead_in))
    kept: Solved = jax.tree.map(lambda values: values[len(lead_in) :], solved)
    return kept


def with_derivatives(
    method: Method, lams: Array, solved: Solved, score: Callable[[Cells], Array] | None = None
) -> tuple[Cells, Array | None]:
    """A path's cells with their implicit derivatives, and the ``score`` of each."""

    def at(lam: Array, solved: Solved) -> tuple[Cells, Array | None]:
        lanes = at_lams(method.lanes, jax.numpy.full(len(method.lanes.scale), lam))
        cells = differentiable(method.model, lanes, solved, method.control.tol)
        return cells, None if score is None else score(cells)

    # Without the checkpoint, a gradient would keep arrays along the rows for every λ.
    return map_over(jax.checkpoint(at) if len(lams) > 1 else at, lams, solved)
