"""λmax for any convex penalty, from solves alone.

The null model x₀ is the solution at every λ from λmax up. For any other feasible x,

    λmax ≥ −∇f(x₀)·(x − x₀) / (Ω(x) − Ω(x₀)),

and solving at that bound gives an x with a better one (Dinkelbach, 1967).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxreg._core.arrays import Numbers

_RISE = 30
_MOST_RISES = 14
_FALL = 10
_MOST_FALLS = 9
_MOST_BOUNDS = 30
_MARGIN = 1e-4  # at λmax itself a solve is degenerate, and its zeros are not exact


class PathPoint(NamedTuple):
    """The solution at some λ."""

    x: Numbers
    loss: Any
    gradient: Numbers | None  # of the loss; None if that has a kink
    cost: Any  # Ω(x), without λ; exactly 0 where the penalty is at its least


def find_lam_max(
    solve: Callable[[float], PathPoint], guess: float, scale: float, tol: float
) -> float:
    """λmax, or 0 if λ changes nothing. The loss is of this ``scale``, and solved to ``tol``."""
    lam = guess
    null = solve(guess)
    for _ in range(_MOST_RISES):
        # Constraints may keep the cost above 0. It then comes to dwarf the loss.
        if not 0 < lam * null.cost < 1e3 * max(scale, abs(null.loss)):
            break
        lam *= _RISE
        null = solve(lam)

    def differs(trial: PathPoint) -> bool:
        gain = null.loss - trial.loss
        return bool(trial.cost > null.cost and gain > 10 * tol * max(scale, abs(null.loss)))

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
