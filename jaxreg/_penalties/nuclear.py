"""The nuclear norm."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxreg._core.arrays import divide
from jaxreg._penalties.atom import Norm
from jaxreg._penalties.penalty import Penalty, single

_Factors = tuple[Array, Array, Array]


class Nuclear(Norm):
    name = "nuclear_norm"

    def norm(self, leaf: Array) -> Array:
        return jnp.sum(_spectrum(_matrix(leaf)))

    def dual_norm(self, leaf: Array) -> Array:
        return jnp.max(_spectrum(_matrix(leaf)))

    def shrink(self, leaf: Array, steps: Array, strength: Array) -> Array:
        matrix, threshold = _matrix(leaf), steps.ravel()[0] * strength
        if len(matrix) < matrix.shape[1]:
            return _shrink_spectrum(matrix.T, threshold).T.reshape(leaf.shape)
        return _shrink_spectrum(matrix, threshold).reshape(leaf.shape)


def _matrix(leaf: Array) -> Array:
    return leaf.reshape(*leaf.shape[:1] or (1,), -1)


def _factors(matrix: Array) -> _Factors:
    U, s, Vt = jnp.linalg.svd(matrix, full_matrices=False)
    return U, s, Vt


# The derivative of a compiled call is traced later, when that call's precision no longer holds.
# So each rule here asks for its own, and so must JAX's rule for the SVD.
_svd = jax.custom_jvp(_factors)


@_svd.defjvp
@jax.default_matmul_precision("highest")
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[_Factors, _Factors]:
    both: tuple[_Factors, _Factors] = jax.jvp(_factors, primals, tangents)
    return both


@jax.custom_jvp
def _spectrum(matrix: Array) -> Array:
    return jnp.linalg.svd(matrix, compute_uv=False)


@_spectrum.defjvp
@jax.default_matmul_precision("highest")
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    U, s, Vt = _svd(*primals)
    return s, jnp.sum(U * (tangents[0] @ Vt.T), axis=0)


@jax.custom_jvp
@jax.default_matmul_precision("highest")
def _shrink_spectrum(tall: Array, threshold: Array) -> Array:
    U, s, Vt = _svd(tall)
    return U * jnp.maximum(s - threshold, 0) @ Vt


@_shrink_spectrum.defjvp
@jax.default_matmul_precision("highest")
def _(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    """Divided differences of the shrinkage, which stay finite where the SVD's derivatives don't."""
    (tall, threshold), (change, rise) = primals, tangents
    U, s, Vt = _svd(tall)
    kept = (s > threshold) | (threshold == 0)
    shrunk, both = jnp.where(kept, s - threshold, 0), kept & kept[:, None]
    symmetric = jnp.where(both, 1, divide(shrunk - shrunk[:, None], s - s[:, None]))
    skew = jnp.where(
        both,
        1 - divide(2 * threshold, s + s[:, None]),
        divide(shrunk + shrunk[:, None], s + s[:, None]),
    )
    turned = change @ Vt.T
    inner = U.T @ turned
    within = (symmetric * (inner + inner.T) + skew * (inner - inner.T)) / 2
    beyond = (turned - U @ inner) * jnp.where(kept, 1 - divide(threshold, s), 0)
    return U * shrunk @ Vt, (U @ (within - jnp.diag(jnp.where(kept, rise, 0))) + beyond) @ Vt


def nuclear_norm() -> Penalty:
    """The sum of a matrix's singular values, which lowers its rank: reduced-rank regression.

    Each leaf is a matrix of its own, whose rows are its first axis.

    >>> jr.nuclear_norm().prox(np.array([[3.0, 0.0], [0.0, 0.5]]))
    array([[2., 0.],
           [0., 0.]])
    """
    return single(Nuclear())
