"""The nuclear norm."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg._core.arrays import divide, namespace
from jaxreg._penalties.atom import HostBlock, Norm
from jaxreg._penalties.penalty import Penalty, single

_Factors = tuple[Array, Array, Array]
_Rule = TypeVar("_Rule", bound=Callable[..., Any])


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

    def on_host(self, shape: tuple[int, ...]) -> HostBlock:
        rows, columns = _matrix(np.empty(shape)).shape

        def tall(x: np.ndarray) -> np.ndarray:
            return x.reshape(rows, columns).T if rows < columns else x.reshape(rows, columns)

        def flat(matrix: np.ndarray) -> np.ndarray:
            return np.ravel(matrix.T if rows < columns else matrix)

        @functools.lru_cache(8)  # the solver asks again and again
        def value(data: bytes) -> float:
            x = np.frombuffer(data)
            return float(np.linalg.norm(tall(x), "nuc")) if np.isfinite(x).all() else np.nan

        @np.errstate(all="ignore")  # the core rejects a trial that overflows
        def prox(x: np.ndarray, threshold: float) -> tuple[np.ndarray, Any]:
            if not np.isfinite(x).all():
                return x * np.nan, np.zeros_like
            U, s, Vt = np.linalg.svd(tall(x), full_matrices=False)
            follow = np.errstate(all="ignore")(_derivative(U, s, Vt, threshold))
            return flat(U * np.maximum(s - threshold, 0) @ Vt), lambda v: flat(follow(tall(v)))

        return HostBlock(lambda x: value(x.tobytes()), prox)


def _matrix(leaf: Any) -> Any:
    return leaf.reshape(*leaf.shape[:1] or (1,), -1)


def _factors(matrix: Array) -> _Factors:
    U, s, Vt = jnp.linalg.svd(matrix, full_matrices=False)
    return U, s, Vt


# The derivative of a compiled call is traced later, when that call's precision no longer holds.
# So each rule here asks for its own, and so must JAX's rule for the SVD.
def _in_full_precision(rule: _Rule) -> _Rule:
    return cast(_Rule, jax.default_matmul_precision("highest")(rule))


_svd = jax.custom_jvp(_factors)


@_svd.defjvp
@_in_full_precision
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[_Factors, _Factors]:
    both: tuple[_Factors, _Factors] = jax.jvp(_factors, primals, tangents)
    return both


@jax.custom_jvp
def _spectrum(matrix: Array) -> Array:
    return jnp.linalg.svd(matrix, compute_uv=False)


@_spectrum.defjvp
@_in_full_precision
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    U, s, Vt = _svd(*primals)
    return s, jnp.sum(U.conj() * (tangents[0] @ Vt.conj().T), axis=0).real


@jax.custom_jvp
@_in_full_precision
def _shrink_spectrum(tall: Array, threshold: Array) -> Array:
    U, s, Vt = _svd(tall)
    return U * jnp.maximum(s - threshold, 0) @ Vt


@_shrink_spectrum.defjvp
@_in_full_precision
def _(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    (tall, threshold), (change, rise) = primals, tangents
    U, s, Vt = _svd(tall)
    kept = (s > threshold) | (threshold == 0)
    moved = _derivative(U, s, Vt, threshold)(change) - U * jnp.where(kept, rise, 0) @ Vt
    return U * jnp.where(kept, s - threshold, 0) @ Vt, moved


def _derivative(U: Any, s: Any, Vt: Any, threshold: Any) -> Callable[[Any], Any]:
    """Of the shrinkage, by divided differences, which are finite even at equal singular values."""
    xp = namespace(s)
    kept = (s > threshold) | (threshold == 0)
    shrunk, both = xp.where(kept, s - threshold, 0), kept & kept[:, None]
    symmetric = xp.where(both, 1, divide(shrunk - shrunk[:, None], s - s[:, None]))
    skew = xp.where(
        both,
        1 - divide(2 * threshold, s + s[:, None]),
        divide(shrunk + shrunk[:, None], s + s[:, None]),
    )
    outside = xp.where(kept, 1 - divide(threshold, s), 0)

    def times(change: Any) -> Any:
        turned = change @ Vt.conj().T
        inner = U.conj().T @ turned
        mirrored = inner.conj().T
        within = (symmetric * (inner + mirrored) + skew * (inner - mirrored)) / 2
        return (U @ (within - inner * outside) + turned * outside) @ Vt

    return times


def nuclear_norm() -> Penalty:
    """The sum of a matrix's singular values, which lowers its rank: reduced-rank regression.

    Each leaf is a matrix of its own, whose rows are its first axis.

    >>> jr.nuclear_norm().prox(np.array([[3.0, 0.0], [0.0, 0.5]]))
    array([[2., 0.],
           [0., 0.]])
    """
    return single(Nuclear())
