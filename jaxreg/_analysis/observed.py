"""The rows of positive weight, as the likelihood counts them."""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from jaxreg._analysis.information import Matrix
from jaxreg._analysis.weighting import Weighting, likelihood_weights, observations
from jaxreg._data.dataset import Dataset
from jaxreg._designs.centring import column_moments, less_centre
from jaxreg._designs.system import column_scale
from jaxreg._linear.results import Fit


class Observed(NamedTuple):
    """In float64. Parameters are ordered by output, and then as the columns of ``design``."""

    rows: np.ndarray  # their places in the data
    design: Matrix  # a column of ones for an intercept, then X less ``centre``
    centre: np.ndarray  # the large means, which would cancel
    scale: np.ndarray  # the penalty acts on the coefficients times this
    y: np.ndarray
    offset: np.ndarray
    weights: np.ndarray  # on the scale that they were given in
    counts: np.ndarray  # of the observations that each row stands for
    has_intercept: bool

    @classmethod
    def of(
        cls,
        data: Dataset,
        y: Any,
        sample_weight: Any,
        weighting: Weighting,
        fit_intercept: bool,
        standardize: bool,
    ) -> "Observed":
        """``y`` and ``sample_weight`` are as they were given."""
        data.require_finite()
        rows = np.flatnonzero(data.weights)
        means, variances = column_moments(data)
        centre = np.where(fit_intercept & (means**2 > variances), means, 0)
        has_intercept = bool(fit_intercept) and not data.loss._couples_rows
        X = data.X if len(rows) == len(data.y) else data.X[rows]
        return cls(
            rows=rows,
            design=_centred(X, centre, has_intercept),
            centre=centre,
            scale=column_scale(variances, variances > 0, standardize),
            y=np.asarray(data.y[rows], float),
            offset=np.asarray(data.offset[rows], float),
            weights=likelihood_weights(data, y, sample_weight)[rows],
            counts=observations(data, sample_weight, weighting)[rows],
            has_intercept=has_intercept,
        )

    def parameters(self, fit: Fit) -> np.ndarray:
        """(columns of ``design``[, outputs])."""
        coef = np.asarray(fit.coef, float)
        level = np.asarray(fit.intercept, float) + self.centre @ coef
        return np.concatenate([[level], coef]) if self.has_intercept else coef

    def predictor(self, fit: Fit) -> np.ndarray:
        return np.asarray(self.design @ self.parameters(fit) + self.offset)

    def report(self, outputs: int) -> Matrix:
        """The map from the parameters to the estimates, which are by feature, then by output."""
        size = self.design.shape[1]
        block = scipy.sparse.eye_array(size, format="lil")
        if self.has_intercept:  # it is that of the centred columns, less centre·w
            block[0, 1:] = -self.centre
        order = np.arange(outputs * size).reshape(outputs, size).T.ravel()
        return scipy.sparse.csr_array(scipy.sparse.block_diag([block] * outputs))[order]


def _centred(X: Any, centre: np.ndarray, has_intercept: bool) -> Matrix:
    if scipy.sparse.issparse(X):
        ones = scipy.sparse.csr_array(np.ones((X.shape[0], int(has_intercept))))
        return scipy.sparse.hstack([ones, less_centre(X.tocsr().astype(float), centre)], "csr")
    design = np.empty((len(X), has_intercept + len(centre)), order="F")
    design[:, 0] = 1
    np.subtract(X, centre, out=design[:, has_intercept:])
    return design
