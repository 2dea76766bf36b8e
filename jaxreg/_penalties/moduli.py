"""Penalties of complex entries. Most read only the moduli, and their prox keeps the phases."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreg._core.arrays import Layout, flat, is_complex, rescaling
from jaxreg._core.module import PyTree
from jaxreg._penalties.atom import Atom, Block, Mapped
from jaxreg._penalties.separable import Separable


class OnComplex(Block):
    """A block that meets complex leaves. It has none of the twins that the core has for reals."""

    block: Block

    name = property(lambda self: self.block.name)
    is_constraint = property(lambda self: self.block.is_constraint)
    is_smooth = property(lambda self: self.block.is_smooth)
    is_convex = property(lambda self: self.block.is_convex)
    is_finite = property(lambda self: self.block.is_finite)

    def value(self, params: PyTree, strength: Array) -> Array:
        return self.block.value(params, strength)

    def prox(self, params: PyTree, steps: PyTree, strength: Array) -> PyTree:
        return self.block.prox(params, steps, strength)

    def metric(self, steps: PyTree) -> PyTree:
        return self.block.metric(steps)


class OnParts(OnComplex):
    """A real quadratic form zᴴPz, which is the sum of those of the real and imaginary parts."""

    def value(self, params: PyTree, strength: Array) -> Array:
        real, imaginary = (jax.tree.map(part, params) for part in (jnp.real, jnp.imag))
        return self.block.value(real, strength) + self.block.value(imaginary, strength)


class OnModuli(OnComplex):
    def value(self, params: PyTree, strength: Array) -> Array:
        return self.block.value(moduli(params), strength)

    def prox(self, params: PyTree, steps: PyTree, strength: Array) -> PyTree:
        # A tiny modulus stands in for 0, so that the ratio there is the slope of the prox.
        sizes = moduli(params, is_positive=True)

        def scaled(leaf: Array, old: Array, new: Array) -> Array:
            if not is_complex(leaf):
                return new
            ratio = (rescaling(old) * new) / (rescaling(old) * old)  # its slope squares the divisor
            return lax.complex(ratio * leaf.real, ratio * leaf.imag)

        return jax.tree.map(scaled, params, sizes, self.block.prox(sizes, steps, strength))


class Entrywise(Block):
    """L1, MCP and SCAD as a block, since they couple the two parts of a complex entry."""

    name = "l1"
    is_finite = True
    form: Separable

    is_convex = property(lambda self: self.form.taper is None)

    def value(self, params: PyTree, strength: Array) -> Array:
        return jnp.sum(self.form.times(strength).entries(flat(params)))

    def prox(self, params: PyTree, steps: PyTree, strength: Array) -> PyTree:
        return Layout.of(params).unpack(self.form.times(strength).prox(flat(params), flat(steps)))

    def metric(self, steps: PyTree) -> PyTree:
        return steps


_MEANINGS: dict[str, type[OnComplex]] = {
    **dict.fromkeys(("l1", "mcp", "scad", "group_lasso", "multi_task", "slope"), OnModuli),
    **dict.fromkeys(("l1_ball", "l2_ball", "k_sparse"), OnModuli),
    **dict.fromkeys(("l2", "tikhonov"), OnParts),
    **dict.fromkeys(("nuclear_norm", "custom_penalty", "custom_constraint"), OnComplex),
}


def require_meaning(atom: Atom) -> None:
    """Refuse a penalty that has no meaning for complex numbers."""
    if not (isinstance(atom, Mapped) or atom.name in _MEANINGS):
        raise TypeError(
            f"{atom.name} takes real numbers, not complex ones, which have no order; choose the "
            "real leaves with jr.on, or a part with jr.compose(penalty, jnp.real). For a complex "
            "equation, give jr.linear_constraint one complex number or array as both bounds"
        )


def on_complex(block: Block) -> Block:
    """``block``, for leaves of which some are complex."""
    return block if isinstance(block, Mapped) else _MEANINGS[block.name](block)


def bare(block: Block) -> Block:
    """The inverse of `on_complex`."""
    return block.block if isinstance(block, OnComplex) else block


def moduli(params: PyTree, is_positive: bool = False) -> PyTree:
    """With each complex leaf replaced by its moduli, whose slope at 0 is 0."""

    def modulus(leaf: Array) -> Array:
        if not is_complex(leaf):
            return leaf
        factor = rescaling(jnp.maximum(jnp.abs(leaf.real), jnp.abs(leaf.imag)))
        square = jnp.square(factor * leaf.real) + jnp.square(factor * leaf.imag)
        size = jnp.sqrt(jnp.where(square == 0, 1, square)) / factor
        return jnp.where(square == 0, is_positive * jnp.finfo(size.dtype).tiny ** 0.75, size)

    return jax.tree.map(modulus, params)
