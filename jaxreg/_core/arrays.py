"""Small array helpers that stay finite, with finite derivatives, at their edges."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxreg._core.module import Module, PyTree, static

Numbers: TypeAlias = np.ndarray | Array
State = TypeVar("State")
_Values = TypeVar("_Values", Array, np.ndarray)


def namespace(*values: Any) -> Any:
    """``jax.numpy`` if any of ``values`` is JAX's, and else NumPy, which starts no XLA."""
    for value in values:
        if type(value) is not np.ndarray and isinstance(value, jax.Array):
            return jnp
    return np


def is_key(leaf: Any) -> bool:
    """Whether an array holds typed random keys, which NumPy cannot."""
    return bool(jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key))


def is_complex(leaf: Any) -> bool:
    kind = getattr(getattr(leaf, "dtype", None), "kind", None)
    return kind == "c" or isinstance(leaf, complex)


def epsilon(x: Any) -> float:
    """The machine epsilon of an array's type."""
    return float(jnp.finfo(x.dtype).eps)


def lead(values: _Values, like: Any) -> _Values:
    """Append axes to ``values`` so that it broadcasts along the leading axes of ``like``."""
    return values.reshape(values.shape + (1,) * (like.ndim - values.ndim))


def divide(numerator: ArrayLike, denominator: ArrayLike) -> Any:
    """The quotient, and 0 where the denominator is 0."""
    xp, zero = namespace(numerator, denominator), denominator == 0
    return xp.where(zero, 0, numerator / xp.where(zero, 1, denominator))


def sqrt(x: Any) -> Any:
    """The square root, with value and slope 0 at and below 0."""
    xp = namespace(x)
    return xp.where(x <= 0, 0, xp.sqrt(xp.where(x <= 0, 1, x)))


def rescaling(size: Array) -> Array:
    """A power of two, usually 1, that brings ``size`` to where squares can be summed safely."""
    reach, one = jnp.finfo(size.dtype).maxexp // 8, jnp.ones_like(size)
    up = jnp.where(size < 2.0 ** (-2 * reach), 2.0 ** (5 * reach), one)
    return jnp.where(size > 2.0 ** (2 * reach), 2.0 ** (-5 * reach), up)


def norm(x: Array) -> Array:
    """The Euclidean norm of all entries, with gradient 0 at 0. No square overflows or vanishes."""
    factor = rescaling(jnp.max(jnp.abs(x), initial=0))
    length: Array = sqrt(jnp.sum(jnp.square(factor * x))) / factor
    return length


def sums(*terms: Array) -> Array:
    """The sum of each array. XLA compiles one kernel for this, and not one for each."""
    return jnp.stack(terms).reshape(len(terms), -1).sum(axis=1)


def magnitude(x: Array) -> Array:
    """The absolute value, with slope 0 at 0."""
    return x * jnp.sign(x)


def shrink(x: Array, threshold: ArrayLike) -> Array:
    """Soft thresholding, sign(x)·max(|x| − threshold, 0). At threshold 0 its slope is 1."""
    return jnp.where((jnp.abs(x) <= threshold) & (threshold != 0), 0, x - jnp.sign(x) * threshold)


def clip(x: Array, lower: ArrayLike, upper: ArrayLike) -> Array:
    """Clip with slope 0 on a bound, where ``jnp.clip`` has slope ½."""
    return jnp.where(x <= lower, lower, jnp.where(x >= upper, upper, x))


def inverse_curvature(diagonal: Array) -> Array:
    """Per-entry step sizes. An entry with no curvature takes the longest of the others."""
    steps = divide(1, diagonal)
    return jnp.where(steps > 0, steps, jnp.where(steps.max() > 0, steps.max(), 1))


def scatter(like: Array, seed: ArrayLike) -> Array:
    """Fixed, patternless numbers in [−1, 1], to probe a matrix with."""
    index = jnp.arange(1, like.size + 1, dtype=like.dtype).reshape(like.shape)
    return jnp.cos(seed * (index % 1009) ** 2 + index)


def select(condition: ArrayLike, chosen: State, otherwise: State) -> State:
    """``jnp.where`` over two pytrees."""
    result: State = jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, otherwise)
    return result


def conform(name: str, new: PyTree, old: State) -> State:
    """``new`` in the types of ``old``, whose structure and shapes a loop needs it to keep."""
    structures: list[Any] = [jax.tree.structure(tree) for tree in (new, old)]
    found, wanted = structures
    if found != wanted:
        raise TypeError(f"{name} must have the structure {wanted}, not {found}")

    def convert(path: Any, leaf: Any, like: Any) -> Any:
        place, leaf, like = name + jax.tree_util.keystr(path), jnp.asarray(leaf), jnp.asarray(like)
        if leaf.shape != like.shape:
            raise ValueError(f"{place} must have the shape {like.shape}, not {leaf.shape}")
        if is_complex(leaf) and not is_complex(like):
            raise TypeError(f"{place} began as {like.dtype} and became complex; begin as complex")
        if jnp.issubdtype(leaf.dtype, jnp.inexact) and not jnp.issubdtype(like.dtype, jnp.inexact):
            raise TypeError(
                f"{place} began as {like.dtype} and became {leaf.dtype}; begin as a float"
            )
        return leaf.astype(like.dtype)

    conformed: State = jax.tree.map_with_path(convert, new, old)
    return conformed


def repeat_while(
    condition: Callable[[State], Any], body: Callable[[State], State], state: State, cap: ArrayLike
) -> tuple[State, Array]:
    """Apply ``body`` while ``condition`` holds, at most ``cap`` times; also return the count."""
    return lax.while_loop(
        lambda carry: condition(carry[0]) & (carry[1] < cap),
        lambda carry: (body(carry[0]), carry[1] + 1),
        (state, jnp.int32(0)),
    )


def map_over(function: Callable[..., State], *arguments: PyTree) -> State:
    """``lax.map``, but one entry makes no scan, which costs older JAX its second derivatives."""
    if len(jax.tree.leaves(arguments)[0]) > 1:
        mapped: State = lax.map(lambda entries: function(*entries), arguments)
    else:
        found = function(*jax.tree.map(lambda values: values[0], arguments))
        mapped = jax.tree.map(lambda values: values[None], found)
    return mapped


def apply_if(flag: Any, function: Callable[[State], State], state: State) -> State:
    """``function(state)`` where ``flag`` holds, else ``state``.

    Under vmap, `lax.cond` on a batched flag copies all that ``function`` reads for each member.
    """
    if not isinstance(flag, jax.Array):
        return function(state) if flag else state
    return select(flag, lax.cond(_in_any_member(flag), function, lambda same: same, state), state)


@jax.custom_batching.custom_vmap
def _in_any_member(flag: Array) -> Array:
    return flag


_in_any_member.def_vmap(lambda _size, _batched, flags: (_in_any_member(flags.any()), False))


def bucket(size: int, smallest: int = 8, bits: int = 1) -> int:
    """Round up to ``bits`` significant bits, which bounds the number of compilations."""
    grain = 1 << max(int(size).bit_length() - bits, 0)
    return max(smallest, -(-size // grain) * grain)


def aligned_empty(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """An empty array that JAX's CPU backend can use without copying it."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + 64, np.uint8)
    start = -memory.ctypes.data % 64
    return np.ndarray(shape, dtype, memory, start)


class Layout(Module):
    """How a pytree is packed into one real array. A lone real array is its own packing.

    A complex leaf gets a last axis for its real and imaginary parts. So no solver meets a complex
    number, and an unpacked gradient is the direction of ascent, the conjugate of ``jax.grad``.
    """

    structure: Any = static()
    shapes: tuple[tuple[int, ...], ...] = static()
    are_complex: tuple[bool, ...] = static()

    @classmethod
    def of(cls, tree: PyTree) -> "Layout":
        leaves, structure = jax.tree.flatten(tree)
        return cls(structure, tuple(map(np.shape, leaves)), tuple(map(is_complex, leaves)))

    @property
    def is_lone(self) -> bool:
        return jax.tree_util.treedef_is_leaf(self.structure)

    @property
    def packed_shape(self) -> tuple[int, ...]:
        shapes = self._real_shapes()
        return shapes[0] if self.is_lone else (sum(map(math.prod, shapes)),)

    def pack(self, tree: PyTree) -> Array:
        return self._joined(tree, lambda leaf: (leaf.real, leaf.imag))

    def unpack(self, packed: Array) -> PyTree:
        return self._parted(packed, lax.complex)

    def spread(self, tree: PyTree) -> Array:
        """`pack` for a real number at each entry, such as a step, which both parts get."""
        return self._joined(tree, lambda leaf: (leaf, leaf))

    def gather(self, packed: Array) -> PyTree:
        """The inverse of `spread`. Of two parts that differ, it takes the lesser."""
        return self._parted(packed, namespace(packed).minimum)

    def _real_shapes(self) -> list[tuple[int, ...]]:
        pairs = zip(self.shapes, self.are_complex, strict=True)
        return [(*shape, 2) if is_pair else shape for shape, is_pair in pairs]

    def _joined(self, tree: PyTree, parts: Callable[[Array], tuple[Array, Array]]) -> Array:
        leaves = [
            namespace(leaf).stack(parts(leaf), axis=-1) if is_pair else leaf
            for leaf, is_pair in zip(jax.tree.leaves(tree), self.are_complex, strict=True)
        ]
        if self.is_lone:
            lone: Array = namespace(*leaves).asarray(leaves[0])
            return lone
        return jnp.concatenate([jnp.ravel(leaf) for leaf in leaves])

    def _parted(self, packed: Array, whole: Callable[[Array, Array], Array]) -> PyTree:
        leaves, start = [], 0
        for shape, is_pair in zip(self._real_shapes(), self.are_complex, strict=True):
            stop = start + math.prod(shape)
            leaf = packed if self.is_lone else packed[start:stop].reshape(shape)
            leaves.append(whole(*_last_slices(leaf)) if is_pair else leaf)
            start = stop
        return self.structure.unflatten(leaves)


def _last_slices(values: Array) -> tuple[Array, ...]:
    """JAX transposes ``unstack`` to one kernel, but it would start XLA for a NumPy array."""
    return (
        jnp.unstack(values, axis=-1)
        if namespace(values) is jnp
        else (values[..., 0], values[..., 1])
    )


def flat(tree: PyTree) -> Array:
    """A pytree packed into one array."""
    return Layout.of(tree).pack(tree)
