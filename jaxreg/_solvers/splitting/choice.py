"""Whether `PrimalDual` takes Newton steps or first-order steps."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg._core import checks
from jaxreg._core.arrays import Layout, flat, scatter
from jaxreg._core.module import PyTree
from jaxreg._penalties.atom import Mapped, Term, keep
from jaxreg._penalties.composite import split_terms
from jaxreg._penalties.penalty import Penalty
from jaxreg._solvers.splitting.banded import WIDTH

LARGEST_NEWTON = 2048  # real numbers among the parameters


def is_large(penalty: Penalty, params: PyTree) -> bool:
    """Whether Newton steps would be slow: there are many unknowns, and no factor to help."""
    if np.prod(Layout.of(params).packed_shape) <= LARGEST_NEWTON:
        return False
    return any(
        _is_wide(term, keep(params, chosen)) for term, chosen in split_terms(penalty._terms, params)
    )


def _is_wide(term: Term, params: PyTree) -> bool:
    """Whether it has many rows, and acts on an image or through a map that is not banded."""
    like = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), params)
    is_image = any(sum(size > WIDTH for size in v.shape) > 1 for v in jax.tree.leaves(like))
    if not isinstance(atom := term.atom, Mapped):
        return is_image
    image = jax.make_jaxpr(lambda v: flat(atom.image(v)))(like)
    if image.out_avals[0].size <= LARGEST_NEWTON // 2:
        return False
    if is_image or checks.is_traced(image.consts):  # a traced map cannot be probed
        return is_image
    unread = jax.tree.map(lambda leaf: 0.0 if checks.is_traced(leaf) else leaf, atom)
    with jax.core.eval_context():
        return int(_reach(unread, like)) > WIDTH


@jax.jit
def _reach(atom: Mapped, params: PyTree) -> Array:
    """How far DᵀD spreads a few entries from the middle."""
    layout, x = Layout.of(params), flat(params)
    _, forward = jax.linearize(lambda v: flat(atom.image(layout.unpack(v))), x)
    distances = jnp.abs(jnp.arange(x.size).reshape(x.shape) - x.size // 2) - WIDTH
    (spread,) = jax.linear_transpose(forward, x)(forward((distances <= 0) * scatter(x, 1)))
    return jnp.max(jnp.where(spread != 0, distances, 0))
