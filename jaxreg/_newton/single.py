"""Lanes at their own strengths, as `fit` asks: one λ, from the best start that there is."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg._backend import Cells
from jaxreg._core.arrays import divide
from jaxreg._core.boundary import under_transformation
from jaxreg._core.module import Module, static
from jaxreg._newton.driver import Driver, Trail, has_null_model
from jaxreg._newton.lane_problem import differentiable, solve_first_order, start_at
from jaxreg._newton.lanes import Lane, Model
from jaxreg._newton.splitting.lane import solve_in_turn, traced_paths
from jaxreg._newton.steps import Start
from jaxreg._penalties.elementwise import is_plain_net
from jaxreg._penalties.penalty import Penalty, is_smooth
from jaxreg._solvers.implicit import frozen
from jaxreg._solvers.loop import History
from jaxreg._solvers.solver import Solver
from jaxreg._solvers.splitting.primal_dual import PrimalDual

_STAGES = 20
_ROUGH = 1e-4  # the tolerance on the way


class Method(Module):
    """How to solve."""

    solver: Solver | None  # None for Newton steps
    max_steps: Any
    log_length: int = static()
    is_smooth: bool = static()
    has_null_model: bool = static()
    is_net: bool = static()

    @classmethod
    def of(
        cls, penalty: Penalty, max_steps: Any, solver: Solver | None = None, log_length: int = 0
    ) -> "Method":
        traits = is_smooth(penalty), has_null_model(penalty), is_plain_net(penalty)
        return cls(solver, max_steps, log_length, *traits)


def start_of(model: Model, lanes: Lane, coef: Any, by_target: bool) -> Start | None:
    """The start at ``coef``, which is shaped as a fit's."""
    return None if coef is None else start_at(model, lanes, coef.T if by_target else coef[None])


def solve_lanes(
    model: Model, lanes: Lane, method: Method, tol: Any, start: Start | None
) -> tuple[Cells, History | None]:
    if _is_split(lanes, method):
        return _by_splitting(solve_in_turn, model, lanes, method, tol, start)
    if method.solver is not None:
        limits = tol, method.max_steps, method.is_smooth, method.log_length
        solved: tuple[Cells, History | None] = solve_first_order(
            model, lanes, start and start.w, method.solver, *limits
        )
        return solved
    if start is None and _needs_the_path(model, lanes, method.has_null_model):
        start = _along_the_path(model, lanes, method.max_steps, tol)
    driver = Driver(model, lanes, method.max_steps, trail=Trail.of(model, lanes, start))
    starts_there = model.is_quadratic and method.is_net
    if start is None and method.has_null_model and not (starts_there or under_transformation()):
        driver.fit_null_model(tol)
    return driver.cells(driver.solve(1.0, tol), tol), None


@jax.jit
def solve_traced(
    model: Model, lanes: Lane, method: Method, tol: Array, start: Start | None = None
) -> tuple[Cells, History | None]:
    """Solve as one compiled program, with implicit derivatives."""
    if _is_split(lanes, method):
        return _by_splitting(traced_paths, model, lanes, method, tol, start)
    cells, log = frozen(lambda: solve_lanes(model, lanes, method, tol, start))
    return differentiable(model, lanes, cells, tol), log


def _is_split(lanes: Lane, method: Method) -> bool:
    if lanes.penalty.conflict and not isinstance(method.solver, PrimalDual | None):
        raise ValueError(lanes.penalty.conflict)
    return bool(lanes.penalty.splits) or isinstance(method.solver, PrimalDual)


def _by_splitting(
    solve: Any, model: Model, lanes: Lane, method: Method, tol: Any, start: Start | None
) -> tuple[Cells, History | None]:
    limits = tol, method.max_steps, method.log_length
    paths = solve(model, lanes, np.ones(1, lanes.scale.dtype), start and start.w, *limits)
    solved: tuple[Cells, History | None] = jax.tree.map(lambda values: values[0], paths)
    return solved


def _needs_the_path(model: Model, lanes: Lane, is_sparse: bool) -> bool:
    """MCP and SCAD have their best minima there. Wide fits with a kink stay sparse on it."""
    rows, features = model.design.shape
    is_wide_and_kinked = is_sparse and model.is_kinked and features >= rows
    return lanes.penalty.separable.taper is not None or is_wide_and_kinked


def _along_the_path(model: Model, lanes: Lane, max_steps: int, tol: Any) -> Start:
    """Rough solutions at a geometric sequence of strengths that ends just above the lanes' own."""
    driver = Driver(model, lanes, max_steps)
    cold = driver.solve(1.0, tol + jnp.inf)  # at w = 0: no step is taken
    gradient, first = cold.point.gradient, cold.as_start()

    def stage(start: Start, k: Any) -> Start:
        trail = Trail.of(model, lanes, start)
        driver = Driver(model, _strengthened(lanes, gradient, k), max_steps, trail=trail)
        return driver.solve(1.0, tol + _ROUGH).as_start()._replace(escapes=start.escapes)

    if under_transformation():
        last: Start = jax.lax.fori_loop(1, _STAGES, lambda k, start: stage(start, k), first)
        return last
    return functools.reduce(stage, range(1, _STAGES), first)


@jax.jit
@functools.partial(jax.vmap, in_axes=(0, 0, None))
def _strengthened(lane: Lane, gradient: Array, stage: Array) -> Lane:
    top = jnp.maximum(divide(jnp.abs(gradient), lane.penalty.separable.l1).max(), 1)
    return lane._replace(penalty=lane.penalty.times(top ** (1 - stage / _STAGES)))
