"""The Laplace approximation of the marginal likelihood, around one fit (Wood, 2011).

For the sum ℓ of the losses, its Hessian H, the dispersion φ and a diagonal penalty ½·βᵀSβ, minus
the logarithm of the marginal likelihood is, up to a constant,

    (ℓ + ½·βᵀSβ)/φ + ½·log|H + S| − ½·log|S|₊,    at the β that minimizes ℓ + ½·βᵀSβ.

|S|₊ is the product of the positive entries. Here ℓ is expanded to second order, and the determinant
to first order in β. So the value and its gradient are exact at the fit, and other strengths can be
tried without reading the rows.
"""

from typing import NamedTuple

import numpy as np
import scipy.linalg

_LONGEST_STEP = 5.0  # of a logarithm
_MOST_STEPS = 100
_MOST_HALVINGS = 12


class Ridges(NamedTuple):
    """S = fixed + exp(logs) @ parts."""

    fixed: np.ndarray  # (parameters,)
    parts: np.ndarray  # (strengths, parameters)

    def at(self, logs: np.ndarray) -> np.ndarray:
        return np.asarray(self.fixed + np.exp(logs) @ self.parts)


class Criterion(NamedTuple):
    """Its value, with its derivatives in the logarithms of the strengths."""

    logs: np.ndarray
    value: float
    gradient: np.ndarray
    hessian: np.ndarray

    def free(self, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
        """Whether each can go downhill within the bounds."""
        return np.where(self.gradient > 0, self.logs > lower, self.logs < upper)

    def residual(self, lower: np.ndarray, upper: np.ndarray) -> float:
        return float(np.abs(self.gradient[self.free(lower, upper)]).max(initial=0))


class Laplace(NamedTuple):
    ridges: Ridges
    parameters: np.ndarray  # of the fit, at which the next four are taken
    loss: float
    slopes: np.ndarray
    information: np.ndarray
    tilt: np.ndarray  # the gradient in β of ½·log|H + S|
    dispersion: float
    # Under the squared loss, φ is integrated out too. This is then the observations less the
    # unpenalized parameters, and ``dispersion`` is the least that rounding can show.
    spare: float | None = None

    def at(self, logs: np.ndarray) -> Criterion:
        ridge = self.ridges.at(logs)
        parts = np.exp(logs)[:, None] * self.ridges.parts
        factor, failure = scipy.linalg.lapack.dpotrf(self.information + np.diag(ridge))
        if failure:
            return Criterion(logs, np.inf, np.full(len(logs), np.nan), np.eye(len(logs)))
        root = scipy.linalg.lapack.dtrtri(factor)[0]
        inverse = root @ root.T
        # From the fit, so that nothing cancels where the step is short.
        step = -inverse @ (self.slopes + ridge * self.parameters)
        beta = self.parameters + step
        forces = parts * beta
        moves = -forces @ inverse  # (strengths, parameters): ∂β/∂log

        fit = self.loss + step @ (self.slopes + self.information @ step / 2) + ridge @ beta**2 / 2
        fit_gradient = forces @ beta / 2
        fit_hessian = np.diag(fit_gradient) + forces @ moves.T
        if self.spare is None:
            value = fit / self.dispersion
            weight = 1 / self.dispersion
        else:
            fit = max(fit, 0) + self.dispersion * self.spare / 2
            value = self.spare / 2 * np.log(fit)
            weight = self.spare / 2 / fit
            fit_hessian -= np.outer(fit_gradient, fit_gradient) / fit

        is_penalized = ridge > 0
        shares = parts[:, is_penalized] / ridge[is_penalized]
        value += np.log(factor.diagonal()).sum() - np.log(ridge[is_penalized]).sum() / 2
        value += self.tilt @ step
        gradient = (parts @ inverse.diagonal() - shares.sum(axis=1)) / 2 + moves @ self.tilt
        crossed = (parts * (inverse @ self.tilt)) @ moves.T
        hessian = np.diag(gradient) + (shares @ shares.T - parts @ inverse**2 @ parts.T) / 2
        hessian += weight * fit_hessian - crossed - crossed.T
        return Criterion(logs, float(value), gradient + weight * fit_gradient, hessian)

    def minimum(
        self, start: np.ndarray, lower: np.ndarray, upper: np.ndarray, tol: float
    ) -> Criterion:
        """Newton steps within the bounds, until the residual is within ``tol`` or none helps."""
        here = self.at(start)
        for _ in range(_MOST_STEPS):
            if not here.residual(lower, upper) > tol:
                break
            step = _newton_step(here, here.free(lower, upper), tol)
            trials = (np.clip(here.logs + step / 2**k, lower, upper) for k in range(_MOST_HALVINGS))
            better = (t for t in map(self.at, trials) if is_better(t, here, lower, upper))
            if (there := next(better, None)) is None:
                break
            here = there
        return here


def is_better(new: Criterion, old: Criterion, lower: np.ndarray, upper: np.ndarray) -> bool:
    """Near the minimum, rounding hides the fall of the value, but not that of the gradient."""
    is_level = new.value < old.value + 1e-3
    is_flatter = new.residual(lower, upper) < old.residual(lower, upper) / 2
    return bool(new.value < old.value or (is_level and is_flatter))


def _newton_step(here: Criterion, is_free: np.ndarray, tol: float) -> np.ndarray:
    """Downhill, whatever the curvature. A strength on its way to ∞ stops once it has no effect."""
    is_moving = is_free & (np.maximum(abs(here.gradient), abs(here.hessian.diagonal())) > tol / 3)
    values, vectors = np.linalg.eigh(here.hessian[np.ix_(is_moving, is_moving)])
    slopes = here.gradient[is_moving] @ vectors
    step = np.zeros(len(is_free))
    step[is_moving] = -vectors @ (
        slopes / np.fmax(abs(values), abs(slopes) / _LONGEST_STEP + 1e-300)
    )
    return step
