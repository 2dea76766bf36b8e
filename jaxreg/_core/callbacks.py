"""Calls between NumPy and compiled programs, in both directions."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg._core.boundary import EXACT

_BLOCK = 8192  # entries in one call of a function of rows


def on_host(function: Callable[..., Any], like: Any, *arguments: Any) -> Any:
    """``function`` of NumPy pytrees, called from a program. Its result is shaped as ``like``.

    Numbers travel as bytes, since the thread that calls back may not have float64 enabled.
    """
    leaves, structure = jax.tree.flatten(jax.tree.map(jnp.asarray, arguments))
    results, result_structure = jax.tree.flatten(like)
    kinds = [leaf.dtype for leaf in leaves]

    def run(*raw: Any) -> list[np.ndarray]:
        given = (np.array(each).view(kind)[..., 0] for each, kind in zip(raw, kinds, strict=True))
        found = jax.tree.leaves(function(*jax.tree.unflatten(structure, given)))
        pairs = zip(found, results, strict=True)
        return [np.array(a, b.dtype, order="C")[..., None].view(np.uint8) for a, b in pairs]

    shapes = [
        jax.ShapeDtypeStruct((*each.shape, each.dtype.itemsize), np.uint8) for each in results
    ]
    raw = (lax.bitcast_convert_type(leaf, np.uint8) for leaf in leaves)
    found = jax.pure_callback(run, shapes, *raw, vmap_method="sequential")
    pairs = zip(found, results, strict=True)
    return jax.tree.unflatten(
        result_structure, [lax.bitcast_convert_type(a, b.dtype) for a, b in pairs]
    )


def by_blocks(
    program: Callable[..., Any], constants: Any, y: Any, z: Any, is_padded: bool = True
) -> np.ndarray:
    """program(constants, y, z) in float64. The arrays and the result have the rows last.

    Padded blocks have one size, so that new numbers of rows compile nothing.
    """
    parts, rows = [], z.shape[-1]
    width = _BLOCK if z.ndim == 1 else max(_BLOCK // (4 * len(z)), 64)
    width = width if is_padded else rows

    def block(values: Any, first: int) -> np.ndarray:
        part, filled = values[..., first : first + width], np.empty((*values.shape[:-1], width))
        filled[..., : part.shape[-1]], filled[..., part.shape[-1] :] = part, part[..., :1]
        return filled

    with EXACT.computing():
        constants = EXACT.cast(constants)
        for first in range(0, rows, width):
            found = program(constants, block(y, first), block(z, first))
            parts.append(np.asarray(found)[..., : rows - first])
    return np.concatenate(parts, axis=-1)
