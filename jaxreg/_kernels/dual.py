"""The dual problem of a kernel machine, and its certificate."""

from typing import NamedTuple

import numpy as np

_EPSILON = float(np.finfo(float).eps)


class Verdict(NamedTuple):
    intercept: float
    value: float  # the objective, over λ
    residual: float


class Dual(NamedTuple):
    """Maximize knot·a − ½·aᵀKa − ½·Σ ridge·a² over lower ≤ a ≤ upper.

    With an intercept, also Σa = 0. Methods take a, and ``fitted`` = Ka.
    """

    knot: np.ndarray
    ridge: np.ndarray
    lower: np.ndarray  # a row of weight 0 has both bounds at 0
    upper: np.ndarray
    weights: np.ndarray
    has_intercept: bool

    def pull(self, a: np.ndarray, fitted: np.ndarray) -> np.ndarray:
        """The gradient. At a solution, it equals the intercept wherever a is free."""
        pull: np.ndarray = self.knot - fitted - self.ridge * a
        return pull

    def certify(self, a: np.ndarray, fitted: np.ndarray, diagonal: np.ndarray) -> Verdict:
        """The larger of the relative duality gap and the KKT residual, beyond rounding."""
        pull, root = self.pull(a, fitted), np.sqrt(np.abs(diagonal))
        noise = 4 * _EPSILON * (np.abs(self.knot) + root * (root @ np.abs(a)))
        highest = np.where(a < self.upper, pull - noise, -np.inf).max()
        lowest = np.where(a > self.lower, pull + noise, np.inf).min()
        ends = [end for end in (highest, lowest) if np.isfinite(end)]
        intercept = float(np.mean(ends)) if self.has_intercept and ends else 0.0
        violation = max(highest - intercept, intercept - lowest, 0)

        miss = self.knot - fitted - intercept
        with np.errstate(divide="ignore", invalid="ignore"):
            best = np.clip(np.where(miss == 0, 0, miss / self.ridge), self.lower, self.upper)
        losses = best * (miss - self.ridge * best / 2)
        value = float(losses.sum() + a @ fitted / 2)
        if violation == 0:
            return Verdict(intercept, value, _EPSILON)
        gaps = (best - a) * (miss - self.ridge * (best + a) / 2) - np.abs(best - a) * noise
        gap = np.maximum(gaps, 0).sum() / (losses.sum() + abs(a @ fitted) / 2)
        level = self.weights @ self.knot * self.has_intercept
        kkt = violation / (np.sqrt(self.weights @ (self.knot - level) ** 2) or 1)
        return Verdict(intercept, value, max(gap, kkt, _EPSILON))
