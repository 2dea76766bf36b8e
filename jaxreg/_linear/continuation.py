"""A start from the path down from λmax, for problems on which a cold one does badly."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxreg._core.arrays import divide
from jaxreg._core.boundary import under_transformation
from jaxreg._linear.driver import Driver
from jaxreg._linear.lanes import Lane, Model
from jaxreg._linear.newton import Start

_STAGES = 20
_ROUGH = 1e-4  # the tolerance on the way


def needs_the_path(model: Model, lanes: Lane, is_sparse: bool) -> bool:
    """MCP and SCAD have their best minima there. Wide fits with a kink stay sparse on it."""
    rows, features = model.design.shape
    is_wide_and_kinked = is_sparse and model.is_kinked and features >= rows
    return lanes.penalty.separable.taper is not None or is_wide_and_kinked


def along_the_path(model: Model, lanes: Lane, max_steps: int, tol: Any) -> Start:
    """Rough solutions at a geometric sequence of strengths that ends just above the lanes' own."""
    driver = Driver(model, lanes, max_steps)
    cold = driver.solve(1.0, tol + jnp.inf)  # at w = 0: no step is taken
    gradient, first = cold.point.gradient, cold.as_start()

    def stage(start: Start, k: Any) -> Start:
        driver = Driver(model, _strengthened(lanes, gradient, k), max_steps, start=start)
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
