"""The debiased lasso (Zhang and Zhang, 2014; van de Geer and others, 2014).

Let rⱼ be what a lasso of column j on the others leaves of it, with the loss's curvatures h as the
rows' weights. One Newton step along rⱼ takes the shrinkage out of a coefficient:

    bⱼ = wⱼ − Σᵢ rᵢⱼ·slopeᵢ / (aⱼ·Σᵢ hᵢ·rᵢⱼ·xᵢⱼ).

aⱼ is the share of rⱼ that the lasso's other columns have not fitted, which adjusts for its degrees
of freedom. The shrinkage of large coefficients would still bias their neighbours. So those that are
beyond doubt lose their penalty, and the step is taken again.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxreg import losses
from jaxreg._analysis.information import dense, gram, inverse_of
from jaxreg._analysis.observed import Observed
from jaxreg._core.boundary import EXACT
from jaxreg._core.resources import require_room
from jaxreg._data.dataset import read_dataset
from jaxreg._linear.engines import solve_lone
from jaxreg._linear.problem import Settings
from jaxreg._linear.results import Fit
from jaxreg._native.adapter import derivatives
from jaxreg._penalties.elementwise import box, l1

_MOST_ROUNDS = 4  # of freeing coefficients
_ENTRIES = 2**20  # of the coefficients of the regressions that are solved together
_TOL = 1e-3  # of those regressions, which only choose directions
# Their λ, in units of √(log p / n). At 1, intervals are a fifth shorter, but in simulations they
# covered only 82 to 86% of weak effects that have correlated neighbours.
_STRENGTH = 0.3
_FALL = 0.7  # a regression whose residual falls to this share is repeated with a smaller λ
_FULLEST = 0.25  # unless it has this many non-zeros for each row, and would come to fit them all
_LEAST_RESIDUAL = 1e-5  # of a column's spread, below which it counts as collinear


class Debiased(NamedTuple):
    parameters: np.ndarray
    factor: np.ndarray  # (rows, parameters): the covariance is factorᵀ·factor
    dispersion: float
    df: float


def require_debiasable(loss: losses.Loss) -> None:
    kinds = losses.Squared, losses.Logistic, losses.Poisson
    if not (loss._is_built_in and isinstance(loss, kinds)):
        raise ValueError(
            f"the debiased lasso takes the squared, logistic or Poisson loss, not {loss}"
        )


def debias(
    observed: Observed,
    fit: Fit,
    refit: Callable[[np.ndarray], Fit],
    dispersion: Callable[[float, int], tuple[float, float]],
    labels: list[Any],
) -> Debiased:
    """Debias a lasso's ``fit``.

    Args:
        refit: the same lasso, with no penalty on the coefficients that a mask marks.
        dispersion: φ and the degrees of freedom, from the squared Pearson residuals and the
            number of parameters that a lasso used.
        labels: of the parameters.
    """
    rows, size = observed.design.shape
    require_room("the debiased lasso", 6 * rows * size, float, "use fewer rows or columns")
    A = dense(observed.design)
    first = int(observed.has_intercept)
    is_free = np.arange(size) < first
    doubt = np.sqrt(2 * np.log(max(size, 2)))  # the largest statistic that noise is likely to give
    residuals = None
    for _ in range(_MOST_ROUNDS):
        slopes, curvatures = derivatives(fit.loss, observed.y, observed.predictor(fit))
        slopes = observed.weights * slopes.ravel()
        curvatures = observed.weights * curvatures.ravel()
        if residuals is None or not isinstance(fit.loss, losses.Squared):
            residuals = _residuals(A, curvatures, first, observed.counts.sum(), labels)
        parameters = observed.parameters(fit)
        is_used = is_free | (parameters != 0)
        directions = _apart_from(is_free, residuals, A, curvatures, labels)
        unfitted = _apart_from(is_used, directions, A, curvatures, labels)
        shares = (curvatures @ unfitted**2) / (curvatures @ directions**2)
        if (is_lost := ~(shares > _LEAST_RESIDUAL**2)).any():
            raise _collinear(labels[is_lost.argmax()], "those that the lasso selected")
        gains = 1 / (shares * (curvatures @ (directions * A)))
        pearson = slopes @ (slopes / np.maximum(curvatures, np.finfo(float).tiny))
        scale, df = dispersion(pearson, int(is_used.sum()))
        factor = np.sqrt(scale * curvatures)[:, None] * unfitted * gains
        found = Debiased(parameters - gains * (slopes @ directions), factor, scale, df)
        variances = np.square(factor).sum(axis=0)
        is_sure = is_free | (found.parameters**2 > doubt**2 * variances)
        if (is_sure == is_free).all():
            break
        is_free = is_sure
        fit = refit(is_free[first:])
        if not fit.converged:  # those columns may separate the classes
            break
    return found


def _apart_from(
    is_chosen: np.ndarray,
    vectors: np.ndarray,
    A: np.ndarray,
    weights: np.ndarray,
    labels: list[Any],
) -> np.ndarray:
    """Each of ``vectors``, made orthogonal to the chosen columns of A other than its own."""
    chosen = np.flatnonzero(is_chosen)
    if len(chosen) >= len(A):
        raise ValueError(
            f"the lasso selected {len(chosen)} columns on {len(A)} rows; penalize more"
        )
    columns = A[:, chosen]
    matrix = gram(columns, weights)
    inverse = inverse_of(matrix, matrix.diagonal(), [labels[j] for j in chosen])
    parts = inverse @ ((columns.T * weights) @ vectors)
    apart = vectors - columns @ parts
    apart[:, chosen] += (columns @ inverse) * (parts[:, chosen].diagonal() / inverse.diagonal())
    return np.asarray(apart)


def _residuals(
    A: np.ndarray, weights: np.ndarray, first: int, count: float, labels: list[Any]
) -> np.ndarray:
    """What the other columns leave of each, by a lasso whose λ goes with that residual's size.

    The columns before ``first`` are the intercept's. Where rows abound, λ falls towards 0.
    """
    shares = weights / weights.sum()
    Z = A[:, first:] - first * (shares @ A[:, first:])
    spreads = np.sqrt(shares @ Z**2)
    if (is_constant := spreads <= 1e-12 * np.abs(A[:, first:]).max(axis=0)).any():
        raise ValueError(f"{labels[first + is_constant.argmax()]!r} is constant, so drop it")
    Z /= spreads
    width = Z.shape[1]
    lam = _STRENGTH * np.sqrt(np.log(width) / count * min(width / count, 1))
    residuals = np.hstack([A[:, :first], Z])
    for targets in np.array_split(np.arange(width), -(-width * width // _ENTRIES)):
        sizes = np.ones(len(targets))
        while width > 1 and len(targets):
            coef = _regressions(Z, weights, targets, lam * sizes)
            left = Z[:, targets] - Z @ coef
            residuals[:, first + targets] = left
            now = np.sqrt(shares @ left**2)
            if now.min() < _LEAST_RESIDUAL:
                raise _collinear(labels[first + targets[now.argmin()]], "others")
            is_falling = (now < _FALL * sizes) & (np.count_nonzero(coef, axis=0) < _FULLEST * count)
            targets = targets[is_falling]
            sizes = now[is_falling]
    return residuals


def _regressions(
    Z: np.ndarray, weights: np.ndarray, targets: np.ndarray, lams: np.ndarray
) -> np.ndarray:
    """One fit with many targets, each of which is barred from its own column."""
    bounds = np.where(np.arange(Z.shape[1])[:, None] == targets, 0, np.inf)
    data = read_dataset(Z, Z[:, targets], "squared", weights, None)
    penalty = l1() * lams + box(-bounds, bounds)
    cells = solve_lone(data, penalty, Settings(fit_intercept=False, tol=_TOL)).cells.at(0)
    EXACT.report("a regression of a column on the others", cells.status, cells.residual, _TOL)
    return np.asarray(cells.coef)


def _collinear(label: Any, others: str) -> ValueError:
    return ValueError(
        f"the coefficients have no standard errors, since {label!r} is collinear with {others}; "
        "drop it"
    )
