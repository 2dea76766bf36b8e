"""What goes into `minimize`, and what comes out."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg._core import checks
from jaxreg._core.boundary import Boundary
from jaxreg._core.module import PyTree, static
from jaxreg._core.resources import with_automatic_axes
from jaxreg._core.result import Certified

LossFunction = Callable[..., Any]


class Solution(Certified):
    """The result of `minimize`.

    Attributes:
        params: the last iterate, shaped like the start. It is an answer only if ``converged``.
        value: loss + penalty there.
        status: a `Status` code.
        residual: the KKT residual, relative to the local scale of each parameter; or, if
            larger, the share of the objective that a search for a lower point removed.
        steps: the steps taken (epochs, for a stochastic solver).
        multiplier: under a norm ball, the λ of the equivalent `l2` or `l1` penalty; else None.
        history: a `History` if one was asked for; else None.
        aux: with ``has_aux``, the loss's auxiliary output at ``params``, on all the rows.
        state: with ``state``, the model's state that goes with ``params``.
    """

    params: PyTree
    value: Any
    steps: Any
    multiplier: Any
    history: Any
    aux: PyTree = None
    state: PyTree = None
    # What `resume` reads: the leaves of the loop's progress, and the name of its solver.
    _progress: tuple[Any, ...] | None = None
    _solver: str = static(default="")

    def _summary(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("params", "value", "multiplier", "steps")}


def enter(params: PyTree, data: PyTree) -> tuple[Boundary, PyTree, PyTree]:
    """The call's boundary, and its arrays in one precision. Integer data stays integer."""

    def as_array(name: str, leaf: Any) -> Any:
        is_ready = isinstance(leaf, int | float | complex | jax.Array)
        if callable(leaf):
            raise TypeError(
                f"{name} must hold only arrays, but it holds {leaf!r}; split a model into its "
                "arrays and the rest, as equinox.partition and flax.nnx.split do"
            )
        if is_ready:
            return with_automatic_axes(leaf)
        return checks.numeric(name, leaf, may_be_complex=True)

    if not jax.tree.leaves(params):
        raise ValueError("params holds no arrays")
    params = jax.tree.map(functools.partial(as_array, "params"), params)
    data = jax.tree.map(functools.partial(as_array, "data"), data)
    boundary = Boundary.of((params, data))
    data = jax.tree.map(lambda x: np.asarray(x) if isinstance(x, int) else x, boundary.cast(data))
    return boundary, boundary.as_floats(params), data


def require_finite(name: str, tree: PyTree) -> None:
    for path, leaf in jax.tree.leaves_with_path(tree):
        if jnp.issubdtype(leaf.dtype, jnp.inexact):
            checks.finite(name + jax.tree_util.keystr(path), leaf)
