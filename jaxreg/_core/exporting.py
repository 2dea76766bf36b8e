"""A choice between two functions that waits until the program is lowered.

A traced function cannot know whether it will be exported, and `jax.export` refuses callbacks.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import mlir

_either = Primitive("unless_exported")
_either.multiple_results = True


def unless_exported(usual: Any, portable: Any) -> Any:
    """``usual()``, but ``portable()`` in an exported program. Only then is that one traced.

    Both are ``jax.tree_util.Partial``, and give results of one type. They have no derivatives.
    """
    leaves, structure = jax.tree.flatten(jax.tree.map(jnp.asarray, (usual, portable)))
    shapes, results = jax.tree.flatten(jax.eval_shape(lambda function: function(), usual))
    bind = functools.partial(_either.bind, structure=structure, shapes=tuple(shapes))
    found = jax.custom_batching.sequential_vmap(bind)(*jax.lax.stop_gradient(leaves))
    return jax.tree.unflatten(results, found)


def _call(is_exported: bool, *leaves: Any, structure: Any, shapes: Any) -> list[Any]:
    return jax.tree.leaves(structure.unflatten(leaves)[is_exported]())


def _lower(context: Any, *operands: Any, **parameters: Any) -> Any:
    call = functools.partial(_call, context.module_context.lowering_parameters.for_export)
    return mlir.lower_fun(call, multiple_results=True)(context, *operands, **parameters)


def _types(*_: Any, structure: Any, shapes: Any) -> list[Any]:
    return [jax.core.ShapedArray(each.shape, each.dtype) for each in shapes]


_either.def_impl(functools.partial(_call, False))
_either.def_abstract_eval(_types)
mlir.register_lowering(_either, _lower)
