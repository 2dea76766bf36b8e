"""What standard errors are made of: the information matrix, and each row's score.

Parameters are ordered by output, and within an output as the columns of the design.
"""

import itertools
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import scipy.linalg
import scipy.sparse
import scipy.special

from jaxreg import losses
from jaxreg._core import checks
from jaxreg._native.adapter import derivatives
from jaxreg._native.ordinal import best_cuts
from jaxreg.losses._base import Likelihood
from jaxreg.losses._coupling import convexified
from jaxreg.losses._links import predicted_mean
from jaxreg.losses._risk_sets import PartialLikelihood

Matrix: TypeAlias = Any  # a NumPy array, or a SciPy sparse one

_LEAST_PIVOT = 1e-11  # below it, rounding would leave a standard error under five digits
_BLOCK = 2**16  # entries


class Information(NamedTuple):
    """The information matrix, and the rows' parts in it.

    Leverages are those of a linear model with the columns ``design``, in which row i has the
    Hessian rootsᵢᵀ·rootsᵢ in z. It may end with nuisance parameters, which ``scores`` has too.
    """

    matrix: np.ndarray
    sizes: np.ndarray  # of the terms that make up its diagonal
    scores: Matrix  # (rows, parameters): the gradient of each row's weighted loss
    design: Matrix
    roots: np.ndarray  # (rows, outputs, outputs)


def inverse_of(matrix: np.ndarray, sizes: np.ndarray, labels: list[Any]) -> np.ndarray:
    """If there is none, the error names the first parameter that the earlier ones explain.

    ``sizes`` are those of the terms that make up its diagonal.
    """
    units = np.sqrt(np.where(sizes > 0, sizes, 1))
    matrix = matrix / units / units[:, None]
    factor, failure = scipy.linalg.lapack.dpotrf(matrix, lower=True)
    sound = failure - 1 if failure else len(matrix)
    is_lost = np.append(~(factor.diagonal()[:sound] ** 2 > _LEAST_PIVOT), True)
    if (first := int(is_lost.argmax())) == len(matrix):
        inverse = scipy.linalg.cho_solve((factor, True), np.eye(len(matrix)))
        return np.asarray(inverse / units / units[:, None])
    parts = abs(np.linalg.solve(matrix[:first, :first], matrix[:first, first]))
    others = [labels[j] for j in np.flatnonzero(parts > 1e-6)]
    others = [label for label in others if label != "intercept"] or others  # centring adds it
    cause = f"is collinear with {checks.listing(others)}" if others else "has no effect on the loss"
    raise ValueError(
        f"the coefficients have no standard errors, since {labels[first]!r} {cause}; drop it"
    )


def dense(A: Matrix) -> np.ndarray:
    return np.asarray(A.toarray() if scipy.sparse.issparse(A) else A)


def gram(A: Matrix, weights: np.ndarray) -> np.ndarray:
    """Aᵀ·diag(weights)·A."""
    if scipy.sparse.issparse(A):
        return dense(A.T @ (A * weights[:, None]))
    total = np.zeros((A.shape[1],) * 2)
    for rows in _blocks(A):
        total += A[rows].T @ (A[rows] * weights[rows, None])
    return total


def row_covariances(A: Matrix, covariance: np.ndarray) -> np.ndarray:
    """(rows, outputs, outputs): of each row's z, from the ``covariance`` of the parameters."""
    size = A.shape[1]
    outputs = len(covariance) // size
    blocks = covariance.reshape(outputs, size, outputs, size)
    found = np.empty((A.shape[0], outputs, outputs))
    for rows in _blocks(A):
        own = A[rows]
        for a, b in itertools.combinations_with_replacement(range(outputs), 2):
            products = np.einsum("ij,ij->i", own @ blocks[a, :, b], dense(own))
            found[rows, a, b] = found[rows, b, a] = products
    return found


def _blocks(A: Matrix) -> list[slice]:
    """Of rows, whose temporary arrays stay in the cache."""
    height = max(_BLOCK // max(A.shape[1], 1), 512)
    return [slice(top, top + height) for top in range(0, A.shape[0], height)]


def grams(A: Matrix, hessians: np.ndarray) -> np.ndarray:
    """The Hessian in the parameters, from the rows' in z, of shape (rows, outputs, outputs)."""
    return np.block([[gram(A, entry) for entry in row] for row in hessians.transpose(1, 2, 0)])


def side_by_side(A: Matrix, factors: np.ndarray) -> Matrix:
    """A copy of A for each output, with its rows times the ``factors`` of shape (outputs, rows)."""
    parts = [A * factor[:, None] for factor in factors]
    return scipy.sparse.hstack(parts, "csr") if scipy.sparse.issparse(A) else np.hstack(parts)


def of_rows(loss: losses.Loss, A: Any, y: Any, z: Any, weights: Any) -> Information:
    """For a loss of each row."""
    slopes, curvatures = derivatives(loss, y, z)
    free = _free(loss)
    matrix = grams(A, weights[:, None, None] * curvatures[:, free, free])
    scores = side_by_side(A, weights * slopes.T[free])
    roots = roots_of(_expected_curvatures(loss, y, z, weights))
    return Information(matrix, abs(matrix.diagonal()), scores, A, roots)


def expected_information(
    loss: losses.Loss, A: Any, y: Any, z: Any, weights: Any
) -> tuple[np.ndarray, np.ndarray]:
    """The matrix of the plain errors, and the sizes of the terms that make up its diagonal."""
    if loss._couples_rows:
        return of_coupled_rows(loss, A, y, z, weights)[:2]
    matrix = grams(A, _expected_curvatures(loss, y, z, weights))
    return matrix, abs(matrix.diagonal())


def pearson_sum(loss: losses.Loss, y: Any, z: Any, weights: Any) -> float:
    """The weighted sum of the squared Pearson residuals."""
    variances = _expected_curvatures(loss, y, z, np.ones(len(y)))[:, 0, 0]
    slopes = derivatives(loss, y, z)[0][:, 0]
    return float(weights @ (slopes**2 / np.maximum(variances, np.finfo(float).tiny)))


def _expected_curvatures(loss: losses.Loss, y: Any, z: Any, weights: Any) -> np.ndarray:
    """Times the weights. A family's expected curvature is that where y is its mean."""
    y = predicted_mean(loss, z) if has_pearson_residuals(loss) else y
    free = _free(loss)
    return np.asarray(weights[:, None, None] * derivatives(loss, y, z)[1][:, free, free])


def _free(loss: losses.Loss) -> slice:
    """The outputs that have parameters. The first class is the reference."""
    return slice(int(loss._is_shift_invariant), None)


def has_pearson_residuals(loss: losses.Loss) -> bool:
    return loss._is_built_in and isinstance(loss, Likelihood) and not loss._is_joint


def roots_of(hessians: np.ndarray) -> np.ndarray:
    """R with RᵀR the matrices of shape (rows, k, k), once they are positive semidefinite."""
    if hessians.shape[1] == 1:
        return np.asarray(np.sqrt(np.maximum(hessians, 0)))
    diagonal, cross = convexified(hessians)
    values, vectors = np.linalg.eigh(cross + diagonal[..., None] * np.eye(hessians.shape[1]))
    return np.asarray(np.sqrt(np.maximum(values, 0))[..., None] * vectors.swapaxes(1, 2))


def of_coupled_rows(loss: losses.Loss, A: Any, y: Any, z: Any, weights: Any) -> Information:
    """For a loss from which a baseline hazard or the cuts have been eliminated."""
    if isinstance(loss, losses.Cox):
        return of_cox(loss, A, y, z, weights)
    return of_ordinal(A, y, z, weights)


def cox_slopes(likelihood: PartialLikelihood, weights: np.ndarray, z: np.ndarray) -> np.ndarray:
    """(rows, 1): the gradient in z of the sum of the losses."""
    _, risks, tie_weights, shares, denominators = likelihood.at(z, weights)
    expected = risks * likelihood.spread(tie_weights / denominators, shares)
    return np.asarray(expected - likelihood.to_rows(weights[likelihood.events]))[:, None]


def of_cox(loss: losses.Cox, A: Any, y: Any, z: Any, weights: Any) -> Information:
    """Each event adds the covariance of the columns over its risk set.

    A row's score has its own event, and its part in the others' risk sets (Lin and Wei, 1989).
    Leverages are those of the Poisson model of the events, in which the baseline is a constant
    times its estimate.
    """
    A = dense(A)
    likelihood = loss._likelihood(y)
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
    scores = np.c_[scores, expected - weights * loss._events(y)]
    design = np.c_[A - expected @ A / expected.sum(), np.ones(len(A))]
    matrix = whole - gram(means, tie_weights)
    return Information(matrix, whole.diagonal(), scores, design, np.sqrt(expected)[:, None, None])


def _beyond_cuts(y: Any, z: Any, weights: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each row's chances of a lower level and of a higher one, and the gap between its cuts."""
    cuts = np.r_[-np.inf, best_cuts(y, weights, z[None])[0], np.inf]
    lower, upper = cuts[y.astype(int)], cuts[y.astype(int) + 1]
    return scipy.special.expit(lower - z), scipy.special.expit(z - upper), upper - lower


def ordinal_slopes(y: np.ndarray, weights: np.ndarray, z: np.ndarray) -> np.ndarray:
    """(rows, 1): the gradient in z of the sum of the losses, at the best cuts."""
    below, above, _ = _beyond_cuts(y, z, weights)
    return np.asarray(weights * (above - below))[:, None]


def of_ordinal(A: Any, y: Any, z: Any, weights: Any) -> Information:
    """The observed information and the scores, less what the cuts take up.

    Leverages are those of a model in which the cuts move together.
    """
    A = dense(A)
    below, above, gaps = _beyond_cuts(y, z, weights)
    places = np.arange(len(y)), y.astype(int)
    members = scipy.sparse.csr_array((np.ones(len(y)), places))
    lower, upper = members[:, 1:], members[:, :-1]  # (rows, cuts): each row's two
    odds = np.exp(-gaps) / -np.expm1(-gaps)
    of_lower, of_upper = (weights * chance * (1 - chance) for chance in (below, above))
    mixed = lower.T @ (of_lower[:, None] * A) + upper.T @ (of_upper[:, None] * A)
    of_cuts = gram(lower, of_lower) + gram(upper, of_upper)
    of_cuts += gram(upper - lower, weights * odds * (1 + odds))
    moves = np.linalg.solve(of_cuts, mixed)  # of the cuts, for a unit of each coefficient
    slopes = weights * (above - below)
    scores = slopes[:, None] * A + (weights * (below + odds))[:, None] * (lower @ moves)
    scores -= (weights * (above + odds))[:, None] * (upper @ moves)
    curvatures = of_lower + of_upper
    whole = gram(A, curvatures)
    design = np.c_[A - curvatures @ A / curvatures.sum(), np.ones(len(A))]
    roots = np.sqrt(curvatures)[:, None, None]
    matrix = whole - mixed.T @ moves
    return Information(matrix, whole.diagonal(), np.c_[scores, slopes], design, roots)
