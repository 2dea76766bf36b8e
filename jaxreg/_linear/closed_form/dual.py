"""Ridge on wide data and with a kernel, from the eigenvectors of the rows' inner products.

Let G hold those of the centred rows, each times the root of its weight, and G = U·diag(values)·Uᵀ.
With Z = U times those roots, the rows' coefficients are

    a = Q·y,    Q = Z·diag(1/(values + λ))·Zᵀ.

A fold needs no decomposition of its own. Leaving out the rows F is the same as giving them the
targets at which a_F = 0, and those are their held-out predictions, −Q_FF⁻¹·Q_F,rest·y_rest
(An, Liu and Venkatesh 2007, Pattern Recognition 40).
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxreg import losses
from jaxreg._backend import Backend, Job, Paths, pieces
from jaxreg._core.arrays import epsilon, namespace, sqrt
from jaxreg._designs.moments import Mean
from jaxreg._kernels.backend import KernelBackend
from jaxreg._linear.closed_form.backend import MOST_TARGETS, RidgeBackend, of_targets
from jaxreg._linear.closed_form.spectrum import (
    centred_rows,
    coefficients,
    eigen,
    gains_of,
    relative,
    summed,
)

_UNEVEN = 1e6  # a held-out row whose weight is this far below the largest would lose digits in Q
_EIGEN_COST = 6  # of a decomposition, in products of two matrices of its size
_LOOSE = 1e-6  # a tolerance whose square the products of a fold's matrices can still resolve
_FEWEST_FITS = 16  # with a kernel; fewer are quicker one by one


class _Dual(NamedTuple):
    """The decomposition of a split's training rows."""

    rows: np.ndarray
    weights: Any  # of those rows
    Z: Any
    values: Any
    defect: Any  # the squared norm of each column of G·U − U·diag(values), with its rounding
    V: Any  # what each column of Z adds to the coefficients
    mean: Mean  # of the training rows of X

    def gap(self, lams: Any) -> Any:
        """A bound on the duality gap as a share of the objective, for any target.

        It holds for a fold too, which is the same problem with other targets.
        """
        return namespace(lams).tensordot(self.defect, gains_of(self.values, lams), 1) / lams


class DualRidgeBackend(RidgeBackend):
    """It works in float64, but for the product of many float32 targets with a fold's operator."""

    def __init__(self, job: Job, fallback: Callable[[], Backend]) -> None:
        super().__init__(job, fallback)
        job.data.require_finite()
        with self.computing():  # now, while it can have all the cores
            self._X = self._placed(self._features())
            self._whole = self._decompose(0)

    def _features(self) -> Any:
        """The matrix that the coefficients multiply."""
        return self.job.data.X

    def _products(self, rows: np.ndarray, weights: Any) -> tuple[Any, Any, Mean, Any]:
        """G, the diagonal that its rounding scales with, the mean row, and the map from Z to V."""
        A, mean, scale = centred_rows(self._X[rows], weights, *self._flags)
        G = A @ A.T
        return G, G.diagonal(), mean, lambda Z: A.T @ (Z / sqrt(weights)[:, None]) / scale[:, None]

    def _is_accurate(self, gap: Any) -> bool:
        """Short of half the digits of the data's type, the ``fallback`` can do better."""
        return bool(gap.max() <= min(self.job.tol, epsilon(self.job.tol)))

    def _rounding(self, coef: Any, lams: Any, dual: _Dual) -> Any:
        """The gap that rounding ``coef`` to the data's type would open, if it matters."""
        return 0.0

    def _trace(self) -> float:
        return float(self._whole.values.sum())

    def _decompose(self, split: int) -> _Dual:
        rows, weights = self._training(split)
        G, diagonal, mean, lift = self._products(rows, weights)
        values, U, defect = eigen(G, diagonal)
        Z = sqrt(weights)[:, None] * U
        Z -= self._flags[0] * weights[:, None] * Z.sum(axis=0)  # so that Σa = 0 to the last digits
        return _Dual(rows, weights, Z, values, defect.sum(axis=0), lift(Z), mean)

    def _training(self, split: int) -> tuple[np.ndarray, Any]:
        """The rows of positive weight, and their weights."""
        weights = self.job.splits[split].weights(self.job.data)
        return np.flatnonzero(weights), self._placed(weights[weights > 0])

    def _paths(self, split: int, targets: range, lams: Any) -> Iterator[Paths]:
        job = self.job
        test = self.job.splits[split].test
        if test is not None and self._is_cheaper_from_the_whole(split, len(lams)):
            share = job.data.weights @ job.splits[split].repeats
            if self._is_accurate(self._whole.gap(share * lams)):
                return self._held_out(split, targets, share * lams, self._whole)
        dual = self._decompose(split) if split else self._whole
        if not self._is_accurate(dual.gap(of_targets(lams, targets).min(keepdims=True))):
            return iter(())
        return (self._refit if test is None else self._held_out)(split, targets, lams, dual)

    def _is_cheaper_from_the_whole(self, split: int, n_lams: int) -> bool:
        """Whether a fold is all the rows but some, and had better use their decomposition."""
        job = self.job
        fold = self.job.splits[split]
        weights = self.job.data.weights
        is_rest = isinstance(fold.train, int) and fold.test_repeats.max() == 1
        if not is_rest or job.standardize or weights[fold.test].min() * _UNEVEN < weights.max():
            return False
        rows = len(self._whole.rows)
        held = int(fold.test_repeats.sum())
        return 2 * n_lams * held**2 * rows <= _EIGEN_COST * (rows - held) ** 3

    def _centred(self, rows: np.ndarray, weights: Any, targets: range) -> tuple[Any, Any]:
        """Some rows of some targets less their means, and those means."""
        Y = self._placed(self._targets(rows, targets))
        pivot = self._flags[0] * Y[weights.argmax()]  # as in `Mean`, but in place
        Y -= pivot
        rest = self._flags[0] * (weights @ Y)
        Y -= rest
        return Y, pivot + rest

    def _refit(self, split: int, targets: range, lams: Any, dual: _Dual) -> Iterator[Paths]:
        job = self.job
        centre, rest = dual.mean
        for part in pieces(targets, self._width(2 * len(lams) * sum(dual.V.shape))):
            Y, level = self._centred(dual.rows, dual.weights, part)
            own = of_targets(lams, part)
            projected = dual.Z.T @ Y
            gains = gains_of(dual.values, own)
            value = own / 2 * summed(gains, projected**2)
            coef = coefficients(dual.V, gains, projected)
            level = level - rest @ coef
            gap = (sqrt(dual.gap(own) * value) + sqrt(self._rounding(coef, own, dual))) ** 2
            residual = relative(gap, value, dual.weights @ Y**2, level - centre @ coef, job.tol)
            cells = self._cells(value, residual)._replace(coef=coef, level=level)
            yield Paths.of_targets(job, split, part, cells, centre)

    def _held_out(self, split: int, targets: range, lams: Any, dual: _Dual) -> Iterator[Paths]:
        job = self.job
        test = self.job.splits[split].test
        xp = namespace(lams)
        assert test is not None
        rows, weights = self._training(split)
        shares = job.data.weights[test]
        Z = dual.Z[np.isin(dual.rows, rows)]
        size = len(lams) * len(test)
        maps = functools.partial(self._maps, test, lams, dual)
        is_small = size * len(rows) * job.tol.itemsize <= job.resources.memory // 2
        operator = None
        if len(targets) >= len(rows) and is_small and len(test):
            mean = self._flags[0] * weights  # centred targets have no part along it
            each = (_without(block @ Z.T, mean).astype(job.tol.dtype) for block in maps())
            operator = _Operator.of(xp.concatenate(list(each)), float(job.tol))
        gap = xp.maximum(dual.gap(lams), epsilon(lams))
        most = MOST_TARGETS if operator else len(targets)  # or else each part forms the maps again
        for part in pieces(targets, self._width(2 * (size + len(rows)), most)):
            Y, level = self._centred(rows, weights, part)
            if operator:
                z = operator.times(Y)
            else:
                projected = Z.T @ Y
                z = xp.concatenate([xp.tensordot(block, projected, 1) for block in maps()])
            residual = xp.broadcast_to(gap, (len(lams), len(part)))
            cells = self._cells(np.nan * residual, residual)  # a fold's objective is not kept
            if job.wants_squared_error and shares.any():
                z -= (self._placed(self._targets(test, part)) - level).astype(z.dtype)
                z *= z
                error = xp.asarray(shares / shares.sum(), z.dtype) @ z
                paths = Paths.of_targets(job, split, part, cells, None, error)
                if paths.squared_error is None:
                    return
            else:
                z = np.asarray(z + level)[..., slice(None) if job.n_targets else 0]
                paths = Paths.of_targets(job, split, part, cells, None)._replace(predictor=z)
            yield paths

    def _maps(self, test: np.ndarray, lams: Any, dual: _Dual) -> Iterator[Any]:
        """For a few λ at a time, the matrices that take Zᵀy to the predictions less y's mean."""
        is_left_out = dual is self._whole
        if is_left_out:
            left = dual.Z[np.searchsorted(dual.rows, test)]
        else:
            left = dual.mean.remove(self._X[test]) @ dual.V
        for block in pieces(range(len(lams)), self.job.fitting(4 * left.size, len(lams))):
            self.job.workers.check()
            gains = 1 / (dual.values + lams[block.start : block.stop])
            maps = left * gains[:, None]
            xp = namespace(left)
            yield -xp.linalg.inv(xp.tensordot(maps, left.T, 1)) @ maps if is_left_out else maps


def _without(matrices: Any, direction: Any) -> Any:
    return matrices - matrices.sum(axis=-1, keepdims=True) * direction


class _Operator(NamedTuple):
    """A matrix for each λ, from training targets to predictions, as ``mix`` times a ``basis``.

    The matrices vary smoothly with λ, so a few of them span the rest to within a loose ``tol``.
    """

    mix: Any  # (λ, basis), or None where the basis is the matrices themselves
    basis: Any  # (basis, held-out rows, training rows)

    @classmethod
    def of(cls, matrices: Any, tol: float) -> "_Operator":
        if tol < _LOOSE:
            return cls(None, matrices)
        xp = namespace(matrices)
        flat = matrices.reshape(len(matrices), -1)
        parts = (each.astype(float) for each in xp.array_split(flat, 16, axis=1))
        products: Any = sum(each @ each.T for each in parts)
        sizes = xp.maximum(sqrt(products.diagonal()), xp.finfo(flat.dtype).tiny)[:, None]
        values, vectors = xp.linalg.eigh(products / sizes / sizes.T)
        vectors = vectors[:, values > tol**2]
        basis = xp.tensordot((vectors / sizes).T.astype(flat.dtype), matrices, 1)
        return cls((sizes * vectors).astype(flat.dtype), basis)

    def times(self, Y: Any) -> Any:
        xp = namespace(Y)
        z = xp.tensordot(self.basis, Y.astype(self.basis.dtype, copy=False), 1)
        return z if self.mix is None else xp.tensordot(self.mix, z, 1)


class KernelRidgeBackend(DualRidgeBackend):
    """The kernel matrix K is both the rows' inner products and what the coefficients multiply."""

    def __init__(self, job: Job, one_by_one: KernelBackend) -> None:
        self._one_by_one = one_by_one
        self.basis = one_by_one.basis
        super().__init__(job, lambda: one_by_one)

    @staticmethod
    def serves(job: Job) -> bool:
        is_many = len(job.splits) * len(job.targets) * job.n_lams >= _FEWEST_FITS
        is_many |= job.resources.method == "products"
        is_stored = 8 * len(job.data.y) ** 2 <= job.resources.memory
        is_plain = type(job.data.loss) is losses.Squared and job.data.target_weights is None
        return is_plain and is_many and is_stored

    def scales(self, point: int) -> tuple[float, float]:
        return self._one_by_one.scales(point)

    def _features(self) -> Any:
        return self._one_by_one.matrix.among(np.arange(len(self.job.data.y)))

    def _products(self, rows: np.ndarray, weights: Any) -> tuple[Any, Any, Mean, Any]:
        xp = namespace(weights)
        K = self._X[rows]
        root = sqrt(weights)
        mean = self._flags[0] * (weights @ K)
        G = (K - mean)[:, rows]
        G = root[:, None] * (G - self._flags[0] * (G @ weights)[:, None]) * root
        diagonal = weights * self._one_by_one.matrix.root[rows] ** 2
        is_used = np.isin(np.arange(len(mean)), rows)
        place = np.cumsum(is_used) - 1
        return G, diagonal, Mean(mean, 0 * mean), lambda Z: xp.where(is_used[:, None], Z[place], 0)

    def _is_accurate(self, gap: Any) -> bool:
        return bool(gap.max() <= self.job.tol)

    def _rounding(self, coef: Any, lams: Any, dual: _Dual) -> Any:
        if self.job.tol.dtype == np.float64:
            return 0.0
        change = coef.astype(self.job.tol.dtype) - coef
        image = self._X @ change
        moved = image[:, dual.rows] - (dual.mean.pivot @ change)[:, None]
        return (dual.weights @ moved**2 + lams * abs((change * image).sum(axis=1))) / 2
