"""The negative binomial, and its likelihood as a function of θ.

With s(x) = log Γ(x) − (x − ½)·log x + x − ½·log 2π, the remainder of Stirling's formula, the
likelihood's terms in θ have forms that cancel nothing, however large θ is.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.optimize
import scipy.special

from jaxreg._core import checks
from jaxreg._core.arrays import namespace
from jaxreg.losses._base import special
from jaxreg.losses._regression import LogLink, Poisson

LARGEST_THETA = 1e12  # which stands for infinity, the Poisson limit
_SERIES_FROM = 10.0
_STIRLING = 1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360  # of 1/x, 1/x³, ...


class NegativeBinomial(LogLink):
    """(y + θ)·log(1 + eᶻ/θ) − yz, for counts y ≥ 0 of mean μ = eᶻ and variance μ + μ²/θ.

    Unless θ = ``theta`` is given, a fit estimates it by maximum likelihood, and its ``loss`` has
    the estimate. As θ grows, the loss tends to `Poisson`. Counts that vary no more than Poisson
    counts do get θ = 10¹². The score ``"deviance"`` and the information criteria use the whole
    `log_likelihood`, so they can compare values of θ, which the method ``deviance`` cannot.

    >>> print(jr.losses.NegativeBinomial(theta=1.0)(3.0, 0.0).round(3))
    2.773
    >>> jr.fit(X, y, "negative_binomial").loss
    NegativeBinomial(theta=7.316, estimated)
    """

    _built_in_as = "negative_binomial"
    theta: Any = None

    def __post_init__(self) -> None:
        if self.theta is not None:
            object.__setattr__(self, "theta", checks.number("theta", self.theta, positive=True))

    def __call__(self, y: Any, z: Any) -> Any:
        theta = self._known_theta
        xp = namespace(y, z, theta)
        shift = xp.log(theta)
        is_low = z < shift
        # The lesser of μ/θ and θ/μ. In this form, neither large counts nor a large θ cancel.
        odds = xp.exp(xp.where(is_low, z, -z)) * xp.where(is_low, 1 / theta, theta)
        rest = xp.where(is_low, -y * z, theta * (z - shift) - y * shift)
        return (y + theta) * xp.log1p(odds) + rest

    def log_likelihood(self, y: Any, z: Any) -> Any:
        """The logarithm of the probability of the count y, with all its terms.

        >>> print(np.exp(jr.losses.NegativeBinomial(1.0).log_likelihood(3.0, 0.0)).round(4))
        0.0625
        """
        saturated = -Poisson()._least(y) - special(y).gammaln(y + 1)
        return saturated - (self.deviance(y, z) + self._least_deviance(y)) / 2

    @property
    def _known_theta(self) -> Any:
        if self.theta is None:
            raise ValueError(
                "this use of the negative binomial loss cannot estimate θ; give it, as in "
                "jr.losses.NegativeBinomial(theta=2.0), or pass the loss of an earlier fit"
            )
        return self.theta

    def _least(self, y: Any) -> Any:
        theta = self._known_theta
        xp = namespace(y, theta)
        high = y * (xp.log1p(theta / xp.maximum(y, theta)) - xp.log(theta))
        low = y * xp.log1p(y / theta) + special(y, theta).entr(y)
        return theta * xp.log1p(y / theta) + xp.where(y > theta, high, low)

    def _deviances(self, y: Any, z: Any) -> Any:
        """From a perfect Poisson fit, which is one baseline for every θ and for that loss too."""
        return super()._deviances(y, z) + self._least_deviance(y)

    def _least_deviance(self, y: Any) -> Any:
        if self._overrides("__call__") or self._overrides("deviance"):
            return 0.0
        theta = self._known_theta
        return namespace(y, theta).log1p(y / theta) + 2 * (_stirling(theta) - _stirling(theta + y))


class _EstimatedNegativeBinomial(NegativeBinomial):
    """One whose θ came from the data, and so counts as a parameter of the model."""

    _built_in_as = "negative_binomial"

    def __repr__(self) -> str:
        if checks.is_traced(self.theta) or np.ndim(self.theta):
            return f"NegativeBinomial(theta={self.theta!r}, estimated)"
        remark = ": no overdispersion" * bool(self.theta > LARGEST_THETA / 2)
        return f"NegativeBinomial(theta={float(self.theta):.4g}, estimated{remark})"


def lacks_theta(loss: object) -> bool:
    return isinstance(loss, NegativeBinomial) and loss.theta is None


def is_estimated(loss: object) -> bool:
    return isinstance(loss, _EstimatedNegativeBinomial)


def likeliest_theta(y: np.ndarray, z: np.ndarray, weights: np.ndarray, start: float = 1.0) -> float:
    """The θ that maximizes the weighted likelihood of the counts y, whose means are eᶻ."""
    mean = np.exp(z)
    counts, codes = np.unique(y, return_inverse=True)
    totals = np.bincount(codes, weights)

    def slope(log_theta: float) -> float:
        """Times θ², so that it has a limit."""
        theta = np.exp(log_theta)
        u = (y - mean) / (theta + mean)
        closed = np.log((theta + y) / (theta + mean)) - u
        series = u * u * (-1 / 2 + u * (1 / 3 + u * (-1 / 4 + u * (1 / 5 - u / 6))))
        of_counts = counts / (2 * theta * (theta + counts))
        of_counts += _stirling_slope(theta + counts) - _stirling_slope(theta)
        of_rows = np.where(abs(u) < 3e-3, series, closed)
        return float(theta**2 * (weights @ of_rows + totals @ of_counts))

    return climb(slope, start, 0.5, 1e-12)


def climb(slope: Callable[[float], float], start: float, step: float, tol: float) -> float:
    """The θ uphill of ``start`` where ``slope``, a function of log θ, is 0; or the largest θ."""
    slope = functools.cache(slope)
    top = float(np.log(LARGEST_THETA))
    here = float(np.log(start))
    step = float(np.copysign(step, slope(here)))
    while slope(here) and not (here >= top and step > 0):
        there = min(here + step, top)
        if slope(there) * step < 0:
            return float(np.exp(scipy.optimize.brentq(slope, here, there, xtol=tol)))
        here = there
        step *= 2
    return LARGEST_THETA if here >= top else float(np.exp(here))


def _stirling(x: Any) -> Any:
    xp = namespace(x)
    small = xp.minimum(x, _SERIES_FROM)
    inverse = 1 / xp.maximum(x, _SERIES_FROM)
    closed = special(x).gammaln(small) - (small - 0.5) * xp.log(small) + small
    series = inverse * functools.reduce(lambda rest, c: c + rest * inverse**2, _STIRLING[::-1])
    return xp.where(x < _SERIES_FROM, closed - float(np.log(2 * np.pi) / 2), series)


def _stirling_slope(x: Any) -> Any:
    inverse = 1 / np.maximum(x, _SERIES_FROM)
    series = -sum((2 * k + 1) * c * inverse ** (2 * k + 2) for k, c in enumerate(_STIRLING))
    return np.where(x < _SERIES_FROM, scipy.special.digamma(x) - np.log(x) + 0.5 / x, series)
