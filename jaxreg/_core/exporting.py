"""A clear error for a program that cannot be exported.

A traced function cannot know whether it will be, so this waits until the program is lowered.
"""

from typing import Any

from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

_guard = Primitive("unless_exported")


def unless_exported(x: Array, reason: str) -> Array:
    """``x``, which has no derivative. `jax.export` raises a ValueError that gives the reason."""
    same: Array = _guard.bind(x, reason=reason)
    return same


def _lower(context: Any, x: Any, reason: str) -> list[Any]:
    if context.module_context.lowering_parameters.for_export:
        raise ValueError(reason)
    return [x]


_guard.def_impl(lambda x, reason: x)
_guard.def_abstract_eval(lambda x, reason: x)
batching.primitive_batchers[_guard] = lambda xs, axes, reason: (
    unless_exported(xs[0], reason),
    axes[0],
)
mlir.register_lowering(_guard, _lower)
