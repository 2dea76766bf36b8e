"""Complex parameters. A penalty that reads only sizes acts on the moduli, and keeps the phases."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxreg._core.arrays import divide, namespace
from jaxreg._core.module import PyTree
from jaxreg._penalties.atom import Term

_READ_ONLY_SIZES = frozenset(
    {"l1", "l2", "mcp", "scad", "group_lasso", "multi_task", "slope"}
    | {"l1_ball", "l2_ball", "k_sparse"}
)


def moduli(terms: Sequence[Term], params: PyTree) -> PyTree:
    """``params``, with each complex leaf replaced by its moduli."""
    is_complex = [np.iscomplexobj(leaf) for leaf in jax.tree.leaves(params)]
    if not any(is_complex):
        return params
    for term in terms:
        meets = np.logical_and(is_complex, term.selection(params)).any()
        if meets and term.atom.name not in _READ_ONLY_SIZES:
            raise TypeError(f"{term.atom.name} takes real parameters, not complex ones")
    return jax.tree.map(lambda leaf: abs(leaf) if np.iscomplexobj(leaf) else leaf, params)


def with_phases(sizes: PyTree, params: PyTree) -> PyTree:
    """The inverse of `moduli`, for new ``sizes``."""

    def turn(size: Any, leaf: Any) -> Any:
        if not np.iscomplexobj(leaf):
            return size
        return size * namespace(size).where(leaf == 0, 1, divide(leaf, abs(leaf)))

    return jax.tree.map(turn, sizes, params)


def require_real(what: str, params: PyTree) -> None:
    if any(map(np.iscomplexobj, jax.tree.leaves(params))):
        raise TypeError(
            f"{what} must hold real numbers, not complex ones; keep the real and imaginary parts "
            "along an axis, and tie them with jr.group_lasso(axis=...)"
        )
