"""λmax for any convex penalty, from solves alone.

The null model x₀ is the solution at every λ from λmax up. For any other feasible x,

    λmax ≥ −∇f(x₀)·(x − x₀) / (Ω(x) − Ω(x₀)),

and solving at that bound gives an x with a better one (Dinkelbach, 1967).
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

_RISE, _MOST_RISES = 30, 14
_FALL, _MOST_FALLS = 10, 9
_MOST_BOUNDS = 30
_MARGIN = 1e-4  # at λmax itself a solve is degenerate, and its zeros are not exact


class Trial(NamedTuple):
    """The solution at some λ."""

    x: np.ndarray
    loss: float
    gradient: np.ndarray | None  # of the loss; None if that has a kink
    cost: float  # Ω(x), without λ; exactly 0 where the penalty is at its least


def find_lam_max(solve: Callable[[float], Trial], guess: float, scale: float, tol: float) -> float:
    """λmax, or 0 if λ changes nothing. The loss is of this ``scale``, and solved to ``tol``."""
    lam, null = guess, solve(guess)
    for _ in range(_MOST_RISES):
        # Constraints may keep the cost above 0. It then comes to dwarf the loss.
        if not 0 < lam * null.cost < 1e3 * max(scale, abs(null.loss)):
            break
        lam *= _RISE
        null = solve(lam)

    def differs(trial: Trial) -> bool:
        gain = null.loss - trial.loss
        return trial.cost > null.cost and gain > 10 * tol * max(scale, abs(null.loss))

    for _ in range(_MOST_FALLS):
        lam /= _FALL
        if differs(trial := solve(lam)):
            break
    else:
        return 0.0
    for _ in range(_MOST_BOUNDS):
        gain = null.loss - trial.loss
        if null.gradient is not None:
            gain = float(np.sum(null.gradient * (null.x - trial.x)))
        lam = max(lam, gain / (trial.cost - null.cost)) * (1 + _MARGIN)
        if not differs(trial := solve(lam)):
            break
    return lam
