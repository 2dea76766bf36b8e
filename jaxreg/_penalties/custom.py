"""Users' own penalties and constraints."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxreg._core.arrays import epsilon, flat, norm
from jaxreg._core.module import PyTree, as_pytree, static
from jaxreg._penalties.atom import Block, least
from jaxreg._penalties.penalty import Penalty, single


class Custom(Block):
    name = "custom_penalty"
    is_smooth = True
    function: Callable[[PyTree], Any]

    def value(self, params: PyTree, strength: Array) -> Array:
        value = jnp.asarray(self.function(params), strength.dtype)
        if value.shape != ():
            raise ValueError(f"a penalty's value must be a scalar, not of shape {value.shape}")
        return jnp.where(jnp.isinf(value), value, strength * value)

    def __repr__(self) -> str:
        function = getattr(self.function, "func", self.function)
        return f"{self.name}({getattr(function, '__name__', function)})"


class CustomProx(Custom):
    is_smooth = False
    proximal: Callable[[PyTree, Array], PyTree]
    is_convex: bool = static()  # type: ignore[misc]

    def prox(self, params: PyTree, steps: PyTree, strength: Array) -> PyTree:
        return _like(params, self.proximal(params, least(steps) * strength))


class CustomSet(Custom):
    name = "custom_constraint"
    is_smooth, is_constraint, keeps_units = False, True, True
    is_convex: bool = static()  # type: ignore[misc]

    def value(self, params: PyTree, strength: Array) -> Array:
        x = flat(params)
        distance = norm(flat(self.function(params)) - x)
        return jnp.where(distance <= epsilon(x) ** (2 / 3) * norm(x), 0, jnp.inf).astype(x.dtype)

    def prox(self, params: PyTree, steps: PyTree, strength: Array) -> PyTree:
        return _like(params, self.function(params))


def _like(params: PyTree, result: PyTree) -> PyTree:
    wanted, found = (jax.tree.map(jnp.shape, tree) for tree in (params, result))
    if wanted != found:
        raise ValueError(f"a prox or projection must return shape {wanted}, not {found}")
    return jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), result, params)


def _function(name: str, function: Any) -> Any:
    if not callable(function):
        raise TypeError(f"{name} must be a function, not {function!r}")
    return as_pytree(function)


def custom_penalty(
    value: Callable[[Any], Any],
    prox: Callable[[Any, Any], Any] | None = None,
    *,
    convex: bool = True,
) -> Penalty:
    """A penalty of your own, written with ``jax.numpy``.

    Args:
        value: Ω(params), a scalar. Without ``prox`` it must be smooth, and joins the loss.
            Leaves that `on` masks out reach it as None.
        prox: ``prox(params, step)`` = argminₓ ½‖x − params‖² + step·Ω(x). The certificate of
            a fit trusts it.
        convex: whether a penalty with a ``prox`` is convex.

    >>> hinge = jr.custom_penalty(
    ...     lambda w: jnp.sum(jnp.maximum(w, 0)), lambda w, step: w - jnp.clip(w, 0, step)
    ... )
    >>> (0.5 * hinge).prox(np.array([2.0, 0.25, -1.0]))
    array([ 1.5,  0. , -1. ])
    """
    if prox is None:
        return single(Custom(_function("value", value)))
    value, prox = _function("value", value), _function("prox", prox)
    return single(CustomProx(function=value, proximal=prox, is_convex=bool(convex)))


def custom_constraint(project: Callable[[Any], Any], *, convex: bool = True) -> Penalty:
    """A constraint of your own: ``project(params)`` gives the nearest point of the set.

    >>> jr.custom_constraint(lambda w: w - w.mean()).prox(np.array([1.0, 3.0]))
    array([-1.,  1.])
    """
    return single(CustomSet(function=_function("project", project), is_convex=bool(convex)))
