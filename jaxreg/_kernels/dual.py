"""The dual problem of a kernel machine, and its certificate."""

from typing import NamedTuple

import numpy as np

_EPSILON = float(np.finfo(float).eps)


class Verdict(NamedTuple):
    intercept: float
    value: float  # the objective, over λ
    residual: float


class Dual(NamedTuple):
    """Maximize knot·a − tube·Σ|a| − ½·aᵀKa − ½·Σ ridge·a² over lower ≤ a ≤ upper.

    With an intercept, also Σa = 0. Methods take a, ``fitted`` = Ka, and the ``root`` of a
    `KernelMatrix`.
    """

    knot: np.ndarray
    ridge: np.ndarray
    lower: np.ndarray  # a row of weight 0 has both bounds at 0
    upper: np.ndarray
    weights: np.ndarray
    has_intercept: bool
    tube: float = 0.0

    def on_sides(self, a: np.ndarray, fitted: np.ndarray) -> "Dual":
        """The problem with no tube in which each coefficient keeps to one side of 0.

        A row at 0 gets the side that it leans to, so the steepest pair of rows can always move.
        """
        if not self.tube:
            return self
        intercept, _ = self._balance(a, fitted, np.zeros(len(a)))
        is_up = np.where(a == 0, self.knot - fitted > intercept, a > 0)
        return self._replace(
            knot=self.knot - np.where(is_up, self.tube, -self.tube),
            lower=np.where(is_up, 0, self.lower),
            upper=np.where(is_up, self.upper, 0),
            tube=0.0,
        )

    def is_free(self, a: np.ndarray) -> np.ndarray:
        """Which rows are at neither a bound nor the kink of a tube."""
        return np.asarray((a > self.lower) & (a < self.upper) & ((a != 0) | (not self.tube)))

    def gradient(self, a: np.ndarray, fitted: np.ndarray) -> np.ndarray:
        """The gradient but for a tube. At a solution it equals the intercept where a is free."""
        gradient: np.ndarray = self.knot - fitted - self.ridge * a
        return gradient

    def noise(self, a: np.ndarray, root: np.ndarray) -> np.ndarray:
        """How far rounding may have moved each row's gradient. At a = 0 nothing is summed."""
        noise: np.ndarray = 4 * _EPSILON * (a.any() * np.abs(self.knot) + root * (root @ np.abs(a)))
        return noise

    def exceeds(self, goal: float, a: np.ndarray, fitted: np.ndarray, root: np.ndarray) -> bool:
        """Whether over ``goal`` remains, rounding aside. It steers, and proves nothing."""
        noise = self.noise(a, root)
        intercept, kkt = self._balance(a, fitted, noise)
        if kkt == 0 or kkt > goal:
            return kkt > goal
        best, losses, gaps = self._rows(a, self.knot - fitted - intercept)
        gap = np.maximum(gaps - np.abs(best - a) * noise, 0).sum()
        return _share(gap, losses.sum() + abs(a @ fitted) / 2) > goal

    def certify(
        self, a: np.ndarray, fitted: np.ndarray, root: np.ndarray, noise: np.ndarray
    ) -> Verdict:
        """The larger of the KKT residual and the most that the relative duality gap can be.

        ``noise`` is that of this ``fitted``, which may be less than in float64.
        """
        intercept, _ = self._balance(a, fitted, noise)
        _, kkt = self._balance(a, fitted, self.noise(a, root))
        miss = self.knot - fitted - intercept
        # A row's gap is convex in its miss, and so is largest at an end of the miss's range.
        (_, *below), (_, *above) = self._rows(a, miss - noise), self._rows(a, miss + noise)
        gap = np.maximum(below[1], above[1]).sum()
        gap += self.has_intercept * abs(a.sum()) * np.sqrt(self.weights @ miss**2)
        least = np.minimum(below[0], above[0]).sum() + (abs(a @ fitted) - np.abs(a) @ noise) / 2
        residual = max(_share(gap, least), kkt, _EPSILON)
        return Verdict(intercept, self.value(a, fitted, intercept), residual)

    def value(self, a: np.ndarray, fitted: np.ndarray, intercept: float) -> float:
        """The primal objective, over λ."""
        return float(self._rows(a, self.knot - fitted - intercept)[1].sum() + a @ fitted / 2)

    def leaning(self, a: np.ndarray, root: np.ndarray) -> np.ndarray:
        """A slope that moves free rows clear of a kink, where one side of it is far the steeper."""
        above, below = self.upper - a, a - self.lower
        is_kinked = (above > 0) & (below > 0) & (self.ridge == 0)
        side = 1.0 * (above > 1000 * below) - (below > 1000 * above)
        return np.asarray(
            np.where(is_kinked, 3 * side * self.noise(a, root)[is_kinked].max(initial=0), 0)
        )

    def _balance(self, a: np.ndarray, fitted: np.ndarray, noise: np.ndarray) -> tuple[float, float]:
        """The intercept, and the KKT residual beyond ``noise``."""
        gradient = self.gradient(a, fitted)
        rising = gradient - np.where(a >= 0, self.tube, -self.tube) if self.tube else gradient
        falling = gradient - np.where(a > 0, self.tube, -self.tube) if self.tube else gradient
        highest = np.where(a < self.upper, rising - noise, -np.inf).max()
        lowest = np.where(a > self.lower, falling + noise, np.inf).min()
        ends = [end for end in (highest, lowest) if np.isfinite(end)]
        intercept = sum(ends) / len(ends) if self.has_intercept and ends else 0.0
        violation = max(highest - intercept, intercept - lowest, 0)
        level = self.weights @ self.knot * self.has_intercept
        spread = np.sqrt(self.weights @ (self.knot - level) ** 2)
        return float(intercept), float(violation / (spread or 1))

    def _rows(self, a: np.ndarray, miss: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each row's best coefficient for its ``miss``, its loss, and its part of the gap."""
        edge = np.clip(miss, -self.tube, self.tube)
        beyond = miss - edge
        with np.errstate(divide="ignore", invalid="ignore"):
            best = np.clip(np.where(beyond == 0, 0, beyond / self.ridge), self.lower, self.upper)
        losses = best * (beyond - self.ridge * best / 2)
        gaps = (best - a) * (beyond - self.ridge * (best + a) / 2)
        return best, losses, gaps + np.abs(a) * (self.tube - np.sign(a) * edge)


def _share(gap: float, value: float) -> float:
    """gap / value, but at most 1."""
    return float(gap and gap / max(value, gap))
