"""What goes into `minimize`, and what comes out."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg._core import checks
from jaxreg._core.arrays import Layout
from jaxreg._core.boundary import Boundary
from jaxreg._core.module import PyTree
from jaxreg._core.resources import with_automatic_axes
from jaxreg._core.result import Certified
from jaxreg._penalties.composite import Composite
from jaxreg._penalties.moduli import require_real
from jaxreg._solvers.loop import History
from jaxreg._solvers.problem import Problem

LossFunction = Callable[[Any, Any], Any]


class Solution(Certified):
    """The result of `minimize`.

    Attributes:
        params: the last iterate, shaped like the start. It is an answer only if ``converged``.
        value: loss + penalty there.
        status: a `Status` code.
        residual: the KKT residual, relative to the local scale of each parameter; or, if
            larger, the share of the objective that a search for a lower point removed.
        steps: the steps taken (epochs, for `SGD`).
        multiplier: under a norm ball, the λ of the equivalent `l2` or `l1` penalty; else None.
        history: a `History` if one was asked for; else None.
    """

    params: PyTree
    value: Any
    steps: Any
    multiplier: Any
    history: History | None

    def _summary(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("params", "value", "multiplier", "steps")}


def enter(params: PyTree, data: PyTree) -> tuple[Boundary, PyTree, PyTree]:
    """The call's boundary, and its arrays in one precision. Integer data stays integer."""

    def as_array(name: str, leaf: Any) -> Any:
        is_ready = isinstance(leaf, int | float | jax.Array)
        return with_automatic_axes(leaf) if is_ready else checks.numeric(name, leaf)

    if not jax.tree.leaves(params):
        raise ValueError("params holds no arrays")
    require_real("params", params)
    params = jax.tree.map(functools.partial(as_array, "params"), params)
    data = jax.tree.map(functools.partial(as_array, "data"), data)
    boundary = Boundary.of((params, data))
    data = jax.tree.map(lambda x: np.asarray(x) if isinstance(x, int) else x, boundary.cast(data))
    return boundary, boundary.as_floats(params), data


def problem_of(
    loss: LossFunction, params: PyTree, data: PyTree, penalty: Composite, smooth: bool
) -> Problem:
    layout = Layout.of(params)

    def packed_loss(x: Array, rows: Array | None) -> Array:
        batch = data if rows is None else jax.tree.map(lambda leaf: leaf[rows], data)
        value = loss(layout.unpack(x), batch)
        if jnp.shape(value) != ():
            raise ValueError(f"loss must return a scalar, not shape {jnp.shape(value)}; average it")
        return jnp.asarray(value, x.dtype)

    def count_rows() -> int:
        shapes = [leaf.shape for leaf in jax.tree.leaves(data)]
        lengths = {shape[0] if shape else 0 for shape in shapes}
        if len(lengths) != 1 or 0 in lengths:
            raise ValueError(
                f"SGD needs data whose leaves share a first axis of rows, but they have {shapes}"
            )
        return int(lengths.pop())

    return Problem(packed_loss, penalty, count_rows, smooth)


def require_finite(name: str, tree: PyTree) -> None:
    for path, leaf in jax.tree.leaves_with_path(tree):
        if jnp.issubdtype(leaf.dtype, jnp.floating):
            checks.finite(name + jax.tree_util.keystr(path), leaf)
