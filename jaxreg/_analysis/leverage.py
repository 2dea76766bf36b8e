"""How a fit answers a change in one row: the matrices behind degrees of freedom and leave-one-out.

Arrays here have the axes (rows, outputs, directions), with one output unless they are coupled.
"""

from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
import scipy.sparse

from jaxreg._analysis.face import Directions, FittedPoint
from jaxreg._analysis.information import dense
from jaxreg._analysis.rows import RowTerms
from jaxreg._data.dataset import Dataset
from jaxreg._designs.centring import column_moments
from jaxreg._designs.system import column_scale

_MOST_ENTRIES = 2**28  # of the free columns, which are held dense


class Leverage(NamedTuple):
    """The free directions, in a basis that makes the loss's and the penalty's Hessians diagonal."""

    moves: np.ndarray  # each row's change of z along each direction
    loss: np.ndarray  # the curvatures along each direction
    penalty: np.ndarray

    def gains(self, strength: Any) -> Any:
        """The inverse curvatures, were the penalty ``strength`` times as strong."""
        return 1 / (self.loss + strength * self.penalty)

    def own(self, gains: np.ndarray) -> Any:
        """(rows, outputs, outputs): how far each row's z moves for a change in its slope."""
        return (self.moves * gains[..., None, :]) @ self.moves.swapaxes(1, 2)


class HostDesign:
    """X in float64, as the fits of a study see it."""

    def __init__(self, data: Dataset, fit_intercept: bool, standardize: bool) -> None:
        self._X = data.X.astype(float, copy=False)
        self._weights, self._fit_intercept = data.weights, fit_intercept
        means, variances = column_moments(data)
        self._centre = means * fit_intercept
        self._scale = column_scale(variances, variances > 0, standardize)
        self._spreads = np.sqrt(variances + (means - self._centre) ** 2) / self._scale

    def predictor(self, coef: np.ndarray, intercept: np.ndarray) -> np.ndarray:
        return np.asarray(self._X @ coef + intercept)

    def solution(
        self, coef: np.ndarray, rows: RowTerms, dtype: Any, residual: float
    ) -> FittedPoint:
        """For coefficients that were returned in ``dtype``, with this ``residual``."""
        slopes = self._weights[:, None] * rows.slope
        scale = np.repeat(self._scale, slopes.shape[1])
        w = coef.ravel() * scale
        gradient = np.ravel(self._X.T @ slopes - np.outer(self._centre, slopes.sum(axis=0))) / scale
        second_order = np.einsum("i,ikk->", self._weights, abs(rows.hessian)) / slopes.shape[1]
        sizes = np.repeat(self._spreads, slopes.shape[1]) * (second_order or 1) ** 0.5
        return FittedPoint(
            w=w,
            scale=scale,
            gradient=gradient,
            units=1 / np.where(sizes > 0, sizes, sizes.max() or 1),
            objective=abs(self._weights @ rows.deviance) / 2 + abs(gradient @ w),
            rounding=min(np.finfo(dtype).eps ** (2 / 3), 1e-6),
            accuracy=float(np.clip(100 * residual, 1e-8, 1e-4)),
        )

    def leverage(self, directions: Directions, rows: RowTerms) -> Leverage:
        columns = self._along(directions.basis, rows.z.shape[1])
        return leverage(
            columns, rows.hessian, self._weights, directions.curvature, self._fit_intercept
        )

    def _along(self, basis: Any, outputs: int) -> np.ndarray:
        n_rows, n_directions = self._X.shape[0], basis.shape[1]
        if n_rows * outputs * n_directions > _MOST_ENTRIES:
            raise ValueError(
                f"{n_rows} rows of {n_directions} free coefficients would take "
                f"{8 * n_rows * outputs * n_directions / 2**30:.0f} GiB; use jr.cross_validate"
            )
        basis = scipy.sparse.csr_array(basis)
        used = np.unique(basis.nonzero()[0] // outputs)
        columns = dense(self._X[:, used]) / self._scale[used]
        parts = (basis[used * outputs + k] for k in range(outputs))
        is_dense = basis.nnz > basis.shape[0]
        return np.stack([columns @ (p.toarray() if is_dense else p) for p in parts], axis=1)


def leverage(
    columns: np.ndarray,
    curvatures: np.ndarray,
    weights: np.ndarray,
    curvature: np.ndarray,
    free_level: bool,
) -> Leverage:
    """Diagonalize, given each row's Hessian in z, its weight, and the penalty's ``curvature``."""
    n_rows, outputs, _ = columns.shape
    if free_level:  # the intercept takes up the means, which would otherwise cancel
        columns = columns - columns[np.argmax(weights)]
        columns -= np.tensordot(weights, columns, 1)
    columns, curvature = _narrowed(columns, curvature)
    if free_level:
        levels = np.broadcast_to(np.eye(outputs), (n_rows, outputs, outputs))
        columns, curvature = np.dstack([levels, columns]), np.r_[np.zeros(outputs), curvature]
    if not len(curvature):
        return Leverage(columns, curvature, curvature)

    values, vectors = np.linalg.eigh(weights[:, None, None] * curvatures)
    values[values < 1e-14 * values.max(axis=1, keepdims=True)] = 0
    root = (np.sqrt(values)[:, :, None] * vectors.swapaxes(1, 2)) @ columns
    R = np.linalg.qr(root.reshape(-1, len(curvature)), mode="r")
    stacked = np.vstack([R, np.diag(np.sqrt(np.abs(curvature)))])
    norms = np.linalg.norm(stacked, axis=0)
    norms[norms == 0] = 1
    _, sizes, rows = np.linalg.svd(stacked / norms, full_matrices=False)
    real = sizes > 1e-13 * sizes[0]  # along the others, nothing changes
    basis = rows[real].T / sizes[real] / norms[:, None]
    if np.any(curvature < 0):  # a concave penalty: whiten by the true Hessian
        values, vectors = np.linalg.eigh((R @ basis).T @ (R @ basis) + basis.T * curvature @ basis)
        basis = basis @ (vectors[:, values > 1e-12] / np.sqrt(values[values > 1e-12]))
    basis = basis @ np.linalg.eigh(basis.T * curvature @ basis)[1]
    moves = (columns.reshape(-1, len(basis)) @ basis).reshape(n_rows, outputs, -1)
    return Leverage(moves, np.sum((R @ basis) ** 2, axis=0), curvature @ basis**2)


def _narrowed(columns: np.ndarray, curvature: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Replace more penalized columns than rows by as many as rows, with the same effect."""
    held, height = curvature > 0, columns.shape[0] * columns.shape[1]
    if held.sum() <= height:
        return columns, curvature
    wide = (columns[..., held] / np.sqrt(curvature[held])).reshape(height, -1)
    square = scipy.linalg.qr(wide.T, mode="r")[0][:height].T.reshape(*columns.shape[:2], height)
    return np.dstack([columns[..., ~held], square]), np.r_[curvature[~held], np.ones(height)]
