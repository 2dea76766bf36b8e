"""The strengths that maximize the marginal likelihood.

Each round fits the model at some strengths, expands the criterion there, and goes to the minimum of
that expansion within a trust region. Under the squared loss it is exact, so one round is enough.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.linalg

from jaxreg import losses
from jaxreg._analysis.dispersion import spare_observations
from jaxreg._analysis.inference import fit_on, labels_by_output, require_minimizer
from jaxreg._analysis.information import (
    cox_slopes,
    dense,
    grams,
    inverse_of,
    of_coupled_rows,
    ordinal_slopes,
    pearson_sum,
    roots_of,
    row_covariances,
)
from jaxreg._analysis.laplace import Criterion, Laplace, Ridges, is_better
from jaxreg._analysis.observed import Observed
from jaxreg._analysis.search import Visit
from jaxreg._data.dataset import Dataset
from jaxreg._linear.problem import Settings
from jaxreg._linear.results import Fit
from jaxreg._linear.theta import with_theta
from jaxreg._native.adapter import derivatives
from jaxreg._penalties.penalty import Penalty
from jaxreg.losses._negative_binomial import lacks_theta

_NUDGE = 2.0**-8  # in standard errors, of the differences that give the loss's third derivatives
_PLATEAU = 6.0  # how far a logarithm may be from its middle, and still surely have an effect
_LEAST_RADIUS = 1e-7
_ROUNDING = 1e-13  # of a linear predictor, as a share of it


class Round(NamedTuple):
    fit: Fit
    laplace: Laplace
    criterion: Criterion


def middle_logs(information: np.ndarray, parts: np.ndarray) -> np.ndarray:
    """Where each part of the penalty is about as curved as the loss, whose diagonal is given."""
    counts = (parts > 0) & (information > 0)
    ratios = np.divide(information, parts, out=np.ones_like(parts), where=counts)
    sizes = counts.sum(axis=1).clip(min=1)
    means = np.log(ratios).sum(axis=1) / sizes
    return np.asarray(means)


@dataclasses.dataclass(frozen=True)
class MarginalLikelihood:
    """Parameters are those of ``observed``, with orthonormal contrasts in place of classes."""

    data: Dataset
    observed: Observed
    settings: Settings
    penalty_of: Callable[[np.ndarray], Penalty]  # of the logarithms of the strengths
    ridges: Ridges  # the same, as weights on the coefficients
    dispersion: float | None  # None where it is to be estimated

    def maximize(
        self, start: np.ndarray, lower: np.ndarray, upper: np.ndarray, tol: float, max_steps: int
    ) -> tuple[list[Visit], Fit]:
        """The start and the end of each round, and the last fit."""
        count = self.observed.counts.sum()
        require_minimizer(first := self._fit(start, self.data.loss))
        now = self._round(start, first)
        visits = [Visit(start, now.criterion.value / count, now.criterion.residual(lower, upper))]
        radius = np.inf  # within which the expansion is trusted
        while len(visits) <= max_steps and now.fit.converged and radius > _LEAST_RADIUS:
            logs = now.criterion.logs
            goal = self._goal(
                now, np.fmax(lower, logs - radius), np.fmin(upper, logs + radius), tol
            )
            promise = now.criterion.value - goal.value
            if visits[-1].residual <= tol and promise < 100 * tol:
                break
            length = abs(goal.logs - logs).max()
            if (better := self._attempt(goal.logs, now, lower, upper)) is None:
                radius = length / 3
                continue
            now, fall = better
            radius = length / 2 if fall < promise / 4 and promise > tol else max(radius, 2 * length)
            residual = now.criterion.residual(lower, upper)
            visits.append(Visit(goal.logs, visits[-1].value - fall / count, residual))
        return visits, now.fit

    def _goal(self, now: Round, lower: np.ndarray, upper: np.ndarray, tol: float) -> Criterion:
        """The expansion's minimum. A plateau has no slope, so a second search starts off it."""
        laplace = now.laplace
        logs = now.criterion.logs
        middle = middle_logs(laplace.information.diagonal(), laplace.ridges.parts)
        inside = logs.clip(middle - _PLATEAU, middle + _PLATEAU).clip(lower, upper)
        goal = laplace.minimum(logs, lower, upper, tol / 10)
        if (inside == logs).all():
            return goal
        other = laplace.minimum(inside, lower, upper, tol / 10)
        return other if other.value < goal.value - 10 * tol else goal

    def _attempt(
        self, logs: np.ndarray, now: Round, lower: np.ndarray, upper: np.ndarray
    ) -> tuple[Round, float] | None:
        """The round at ``logs`` and how much better it is, unless it is no better."""
        if not (fit := self._fit(logs, now.fit.loss, now.fit)).converged:
            return None
        try:
            trial = self._round(logs, fit)
        except ValueError:  # so weak a penalty leaves some coefficients undetermined
            return None
        alike = trial.laplace._replace(dispersion=now.laplace.dispersion).at(logs)
        if not is_better(alike, now.criterion, lower, upper):
            return None
        if lacks_theta(self.data.loss):
            trial = self._round(logs, self._fit(logs, self.data.loss, fit))
        return trial, now.criterion.value - alike.value

    def _fit(self, logs: np.ndarray, loss: losses.Loss, start: Fit | None = None) -> Fit:
        penalty = self.penalty_of(logs)
        data = with_theta(dataclasses.replace(self.data, loss=loss), penalty, self.settings)
        return fit_on(data, penalty, self.settings, start)

    def _round(self, logs: np.ndarray, fit: Fit) -> Round:
        observed = self.observed
        loss = fit.loss
        A = observed.design
        z = observed.predictor(fit)
        contrasts = _contrasts(loss, z[0].size)
        ridges = Ridges(*(self._on_parameters(each, contrasts.shape[1]) for each in self.ridges))
        ridge = ridges.at(logs)
        parameters = (observed.parameters(fit).reshape(A.shape[1], -1) @ contrasts).T.ravel()
        slopes, information = self._derivatives(loss, z, contrasts)
        total = information + np.diag(ridge)
        inverse = inverse_of(total, abs(total.diagonal()), labels_by_output(observed, fit))

        count = observed.counts.sum()
        value = float(fit.value) * observed.weights.sum() - ridge @ parameters**2 / 2
        tilt = np.zeros(len(ridge))
        spare = None
        dispersion = self.dispersion
        if type(loss) is losses.Squared:
            value = observed.weights @ np.square(observed.y - z) / 2
            if dispersion is None:
                spare = spare_observations(count, int(np.sum(ridge == 0)))
                dispersion = _ROUNDING**2 * (observed.weights @ z**2) / count + 1e-300
        else:
            if dispersion is None:
                dimension = len(ridge) - ridge @ inverse.diagonal()
                pearson = pearson_sum(loss, observed.y, z, observed.weights)
                dispersion = max(pearson / spare_observations(count, dimension), _ROUNDING)
            tilt = self._tilt(loss, z, contrasts, dispersion * inverse) / dispersion
        laplace = Laplace(ridges, parameters, value, slopes, information, tilt, dispersion, spare)
        return Round(fit, laplace, laplace.at(logs))

    def _on_parameters(self, weights: np.ndarray, outputs: int) -> np.ndarray:
        observed = self.observed
        padding = [(0, 0)] * (weights.ndim - 1) + [(int(observed.has_intercept), 0)]
        padded = np.pad(weights * observed.scale**2 * observed.weights.sum(), padding)
        return np.tile(padded, outputs)

    def _derivatives(
        self, loss: losses.Loss, z: np.ndarray, contrasts: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The gradient and the Hessian of the sum of the losses, in the parameters."""
        A = self.observed.design
        y = self.observed.y
        weights = self.observed.weights
        if loss._couples_rows:
            return A.T @ self._slopes(loss)(z)[:, 0], of_coupled_rows(loss, A, y, z, weights).matrix
        slopes, hessians = derivatives(loss, y, z)
        if loss._is_shift_invariant:
            slopes = slopes @ contrasts
            hessians = contrasts.T @ hessians @ contrasts
        gradient = A.T @ (weights[:, None] * slopes)
        return gradient.T.ravel(), grams(A, weights[:, None, None] * hessians)

    def _slopes(self, loss: losses.Loss) -> Callable[[np.ndarray], np.ndarray]:
        """z ↦ the gradient in z of the sum of the losses: (rows, outputs)."""
        y = self.observed.y
        weights = self.observed.weights
        if isinstance(loss, losses.Cox):
            return functools.partial(cox_slopes, loss._likelihood(y), weights)
        if isinstance(loss, losses.Ordinal):
            return functools.partial(ordinal_slopes, y, weights)
        return lambda z: weights[:, None] * derivatives(loss, y, z)[0]

    def _tilt(
        self, loss: losses.Loss, z: np.ndarray, contrasts: np.ndarray, covariance: np.ndarray
    ) -> np.ndarray:
        """The gradient of ½·tr(covariance·H): second differences of the slopes along its roots.

        Where rows are independent, only each row's own covariance counts, which has few roots.
        """
        A = self.observed.design
        if loss._couples_rows:
            roots = dense(A @ np.linalg.cholesky(covariance)).T
        else:
            roots = roots_of(row_covariances(A, covariance)).swapaxes(0, 1) @ contrasts.T
        slopes = self._slopes(loss)
        twice = 2 * slopes(z)
        third = np.zeros_like(twice)
        for root in roots.reshape(len(roots), len(z), -1):
            reach = abs(root).max(axis=None if loss._couples_rows else 1, keepdims=True)
            share = _NUDGE / np.maximum(reach, 1)  # a far row's error may span the loss's curve
            nudge = np.reshape(share * root, z.shape)
            third += (slopes(z + nudge) + slopes(z - nudge) - twice) / share**2
        return np.ravel((A.T @ third @ contrasts).T) / 2


def _contrasts(loss: losses.Loss, outputs: int) -> np.ndarray:
    """(outputs, directions): an orthonormal basis of the moves of z that the loss can see."""
    is_shifted = loss._is_shift_invariant and loss._is_joint
    return np.asarray(scipy.linalg.helmert(outputs).T if is_shifted else np.eye(outputs))
