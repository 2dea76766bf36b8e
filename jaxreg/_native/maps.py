"""The linear maps of penalties, as sparse matrices over the flattened coefficients."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy.sparse
from jax import Array

from jaxreg._core.arrays import flat
from jaxreg._core.boundary import EXACT
from jaxreg._penalties.atom import Mapped
from jaxreg._penalties.composite import Placed, SmoothRidge, on_image
from jaxreg._penalties.maps import Composed, DenseMatrix, Function, LinearMap, Pick, SparseMatrix
from jaxreg._penalties.tikhonov import Tikhonov

_FIRST_PERIOD = 7


class Affine(NamedTuple):
    """x ↦ matrix·x + constant."""

    matrix: scipy.sparse.csr_array
    constant: np.ndarray

    @classmethod
    def identity(cls, size: int) -> "Affine":
        return cls(scipy.sparse.eye_array(size, format="csr"), np.zeros(size))

    def then(self, matrix: Any) -> "Affine":
        return Affine(scipy.sparse.csr_array(matrix @ self.matrix), matrix @ self.constant)


def each_output(matrix: Any, shape: tuple[int, ...]) -> Any:
    """``matrix``, applied to the first axis of a flattened array of this ``shape``."""
    return scipy.sparse.kron(matrix, scipy.sparse.eye_array(math.prod(shape[1:])), format="csr")


def affine_of(mapped: Mapped | None, shape: tuple[int, ...]) -> Affine:
    """The image of coefficients of this ``shape``. Only a function of the user's needs XLA."""
    affine = Affine.identity(math.prod(shape))
    atom = mapped
    while isinstance(atom, Composed):
        if isinstance(atom.map, Function):
            assert mapped is not None
            return _probed(mapped, shape)
        length = affine.matrix.shape[0] // math.prod(shape[1:])
        affine = affine.then(each_output(_matrix_of(atom.map, length), shape))
        inner = atom.term.atom
        atom = inner if isinstance(inner, Composed) else None
    return affine


def quadratic_of(placed: Placed, shape: tuple[int, ...]) -> tuple[Affine, Any] | None:
    """For a term ½·uᵀPu of an image u, that map and a sparse P; for any other, None."""
    atom = placed.atom
    affine = Affine.identity(math.prod(shape))
    if isinstance(atom, SmoothRidge):
        return affine, scipy.sparse.diags_array(np.ravel(atom.weights))
    if isinstance(atom, Mapped) and atom.is_quadratic:
        inner = on_image(atom, np.ones(()), np.zeros(shape))
        affine = affine_of(atom, shape)
        if not inner.smooth:
            return affine, scipy.sparse.diags_array(np.ravel(inner.separable.l2))
        if len(inner.smooth[0].layout.shapes) > 1:
            return None
        atom = inner.smooth[0].atom
        (shape,) = inner.smooth[0].layout.shapes
    if not isinstance(atom, Tikhonov):
        return None
    atom.require(shape)
    return affine, each_output(atom.matrix, shape)


def _matrix_of(given: LinearMap, columns: int) -> Any:
    if isinstance(given, DenseMatrix):
        return scipy.sparse.csr_array(given.values)
    if isinstance(given, SparseMatrix):
        return scipy.sparse.csr_array((given.values, (given.rows, given.columns)), given.shape)
    assert isinstance(given, Pick)
    rows = np.flatnonzero(given.places >= 0)
    entries = np.ones(len(rows)), (rows, given.places[rows])
    return scipy.sparse.csr_array(entries, (len(given.places), columns))


@jax.jit
def _image_and_change(mapped: Mapped, move: Array) -> tuple[Array, Array]:
    found: tuple[Array, Array] = jax.jvp(lambda x: flat(mapped.image(x)), (0 * move,), (move,))
    return found


def _probed(mapped: Mapped, shape: tuple[int, ...]) -> Affine:
    """Reads a sparse map by few products (Curtis, Powell and Reid, 1974).

    One product adds up the columns that are a period apart. If a row has only one entry among
    them, a second product, weighted by their numbers, tells which. The period grows until that
    holds for all the rows.
    """
    size = math.prod(shape)
    numbers = np.arange(size)
    trial = np.random.default_rng(0).normal(size=size)

    def times(move: np.ndarray) -> list[np.ndarray]:
        found = _image_and_change(exact, move.reshape(shape))
        return [np.ravel(np.asarray(each)) for each in found]

    def entries(first: int, period: int) -> tuple[Any, Any, Any]:
        chosen = 1.0 * (numbers % period == first)
        sums = times(chosen)[1]
        rows = np.flatnonzero(sums)
        ratios = times(chosen * numbers)[1][rows] / sums[rows]
        return sums[rows], rows, np.nan_to_num(np.rint(ratios)).clip(0, size - 1).astype(int)

    with EXACT.computing():
        exact = EXACT.cast(mapped)
        period = _FIRST_PERIOD
        constant, wanted = times(trial)
        while True:
            parts = (entries(first, period) for first in range(min(period, size)))
            values, *places = map(np.concatenate, zip(*parts, strict=True))
            matrix = scipy.sparse.csr_array((values, places), (len(constant), size))
            is_right = abs(matrix @ trial - wanted) <= 1e-13 * (abs(matrix) @ abs(trial))
            if period >= size or is_right.all():
                return Affine(matrix, constant)
            period = 4 * period + 1
