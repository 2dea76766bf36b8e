"""Terms that have no twin in the core, as functions of flat NumPy arrays, at strength 1."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxreg._core.boundary import EXACT
from jaxreg._penalties.atom import HostBlock
from jaxreg._penalties.composite import Placed


def host_block(placed: Placed, shape: tuple[int, ...]) -> HostBlock:
    """A block on an array of this ``shape``. Only a user's own needs XLA."""
    is_lone = len(placed.layout.shapes) == 1
    if is_lone and (own := placed.atom.on_host(shape)):
        return own
    unit = _unit(placed)

    def value(x: np.ndarray) -> float:
        return float(_call(_value, unit, shape, x)[0])

    def prox(x: np.ndarray, step: float) -> tuple[np.ndarray, Any]:
        def jacobian(v: np.ndarray) -> np.ndarray:  # a norm's is NaN where it is 0
            return np.asarray(np.nan_to_num(_call(_prox, (unit, step), shape, x, v)[1]))

        return _call(_prox, (unit, step), shape, x, x)[0], jacobian

    return HostBlock(value, prox)


def host_smooth(placed: Placed, shape: tuple[int, ...]) -> Callable[[Any, Any], Any]:
    """A function of x and v that gives the term's value, its gradient, and its Hessian times v."""
    return functools.partial(_call, _expand, _unit(placed), shape)


def _unit(placed: Placed) -> Placed:
    unit: Placed = EXACT.cast(placed._replace(strength=np.ones(())))
    return unit


def _call(program: Any, constants: Any, shape: tuple[int, ...], *vectors: np.ndarray) -> Any:
    with EXACT.computing():
        found = program(constants, *(vector.reshape(shape) for vector in vectors))
        return tuple(np.ravel(np.asarray(each)) if each.ndim else float(each) for each in found)


@jax.jit
def _value(placed: Placed, x: Array) -> tuple[Array]:
    return (placed.value(x),)


@jax.jit
def _prox(constants: tuple[Placed, Array], x: Array, v: Array) -> Any:
    placed, step = constants
    return jax.jvp(lambda at: placed.prox(at, step + 0 * x), (x,), (v,))


@jax.jit
def _expand(placed: Placed, x: Array, v: Array) -> tuple[Array, Array, Array]:
    # In reverse mode, since a function with a custom_vjp has no other.
    gradient, times, value = jax.vjp(
        lambda at: jax.value_and_grad(placed.value)(at)[::-1], x, has_aux=True
    )
    return value, gradient, times(v)[0]
