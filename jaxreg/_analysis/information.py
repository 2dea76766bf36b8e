"""What standard errors are made of: the information matrix, and each row's score.

Parameters are ordered by output, and within an output as the columns of the design.
"""

from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
import scipy.sparse

from jaxreg import losses
from jaxreg._core import checks
from jaxreg._linear.results import predicted_mean
from jaxreg.losses._base import Likelihood
from jaxreg.losses._own import derivatives_on_host

_LEAST_PIVOT = 1e-11  # below it, rounding would leave a standard error under five digits


class Information(NamedTuple):
    matrix: np.ndarray
    sizes: np.ndarray  # of the terms that make up its diagonal
    scores: Any  # (rows, parameters): the gradient of each row's weighted loss
    pearson: float = np.nan  # the weighted sum of the squared Pearson residuals

    def inverse(self, labels: list[Any]) -> np.ndarray:
        """If there is none, the error names the first parameter that the earlier ones explain."""
        units = np.sqrt(np.where(self.sizes > 0, self.sizes, 1))
        matrix = self.matrix / units / units[:, None]
        factor, failure = scipy.linalg.lapack.dpotrf(matrix, lower=True)
        sound = failure - 1 if failure else len(matrix)
        is_lost = np.append(~(factor.diagonal()[:sound] ** 2 > _LEAST_PIVOT), True)
        if (first := int(is_lost.argmax())) == len(matrix):
            inverse = scipy.linalg.cho_solve((factor, True), np.eye(len(matrix)))
            return np.asarray(inverse / units / units[:, None])
        parts = abs(np.linalg.solve(matrix[:first, :first], matrix[:first, first]))
        others = [labels[j] for j in np.flatnonzero(parts > 1e-6)]
        others = [label for label in others if label != "intercept"] or others  # centring adds it
        cause = (
            f"is collinear with {checks.listing(others)}" if others else "has no effect on the loss"
        )
        raise ValueError(
            f"the coefficients have no standard errors, since {labels[first]!r} {cause}; drop it"
        )


def gram(A: Any, weights: Any) -> np.ndarray:
    """Aᵀ·diag(weights)·A."""
    product = A.T @ (A * weights[:, None])
    return np.asarray(product.toarray() if scipy.sparse.issparse(product) else product)


def of_rows(
    loss: losses.Loss, A: Any, y: Any, z: Any, weights: Any, is_expected: bool
) -> Information:
    """For a loss of each row. A family's expected curvature is that where y is its mean."""
    slopes, bends = _derivatives(loss, y, z)
    pearson = np.nan
    if isinstance(loss, Likelihood) and not loss._is_joint:
        expected = _derivatives(loss, predicted_mean(loss, z), z)[1]
        pearson = weights @ (slopes[0] ** 2 / np.maximum(expected[0, 0], np.finfo(float).tiny))
        bends = expected if is_expected else bends
    if loss._is_shift_invariant:  # the first class is the reference
        slopes, bends = slopes[1:], bends[1:, 1:]
    matrix = np.block([[gram(A, weights * bend) for bend in row] for row in bends])
    join = scipy.sparse.hstack if scipy.sparse.issparse(A) else np.hstack
    scores = join([A * (weights * slope)[:, None] for slope in slopes])
    return Information(matrix, abs(matrix.diagonal()), scores, pearson)


def _derivatives(loss: losses.Loss, y: Any, z: Any) -> tuple[Any, Any]:
    """Of shapes (outputs, rows) and (outputs, outputs, rows)."""
    found, k = derivatives_on_host(loss, y.T, z.T), z[0].size
    return found[1 : 1 + k], found[1 + k :].reshape(k, k, -1)


def of_cox(loss: losses.Cox, A: Any, y: Any, z: Any, weights: Any) -> Information:
    """Each event adds the covariance of the columns over its risk set.

    A row's score has its own event, and its part in the others' risk sets (Lin and Wei, 1989).
    """
    A, likelihood = A.toarray() if scipy.sparse.issparse(A) else A, loss._likelihood(y)
    _, risks, tie_weights, shares, denominators = likelihood.at(z, weights)
    means = likelihood.gather(risks[:, None] * A, shares) / denominators[:, None]
    hazards = tie_weights / denominators
    expected = risks * likelihood.spread(hazards, shares)
    scores = expected[:, None] * A
    scores -= risks[:, None] * likelihood.spread(hazards[:, None] * means, shares)
    events = likelihood.events
    tied = likelihood.over_ties(means) / likelihood.over_ties(np.ones((len(events), 1)))
    scores[events] -= weights[events, None] * (A[events] - tied)
    whole = gram(A, expected)
    return Information(whole - gram(means, tie_weights), whole.diagonal(), scores)
