"""The negative binomial's θ, estimated together with the coefficients of one fit."""

import dataclasses

import numpy as np

from jaxreg._core import checks
from jaxreg._core.arrays import Numbers
from jaxreg._core.status import Status
from jaxreg._data.dataset import Dataset
from jaxreg._linear.engines import solve_lone
from jaxreg._linear.problem import Settings
from jaxreg._linear.scores import product
from jaxreg._penalties.penalty import Penalty
from jaxreg.losses._negative_binomial import (
    _EstimatedNegativeBinomial,
    climb,
    lacks_theta,
    likeliest_theta,
)

_ROUNDING = 1e-4  # by which a count may miss a whole number, in float32 too
_GIVE = "give it, as in jr.losses.NegativeBinomial(theta=2.0)"


def with_theta(data: Dataset, penalty: Penalty, settings: Settings) -> Dataset:
    """``data``, in whose loss an unknown θ is its `joint_theta`."""
    if not lacks_theta(data.loss):
        return data
    require_estimable(data, settings)
    return at_theta(data, joint_theta(data, penalty, settings))


def joint_theta(data: Dataset, penalty: Penalty, settings: Settings) -> float:
    """The θ that, with the coefficients, minimizes −mean log-likelihood + penalty.

    That is a θ which is the likeliest for the means that are fitted under it. The two barely
    depend on each other, so a few fits find it.
    """
    settings = dataclasses.replace(settings, solver=None, history=False, tol=None, max_steps=None)
    used = np.flatnonzero(data.weights)
    y = np.asarray(data.y[used], float)
    tol = 1e-8 if data.boundary.dtype == np.float64 else 1e-4  # of log θ
    start: Numbers | None = None

    def likeliest(theta: float) -> float:
        nonlocal start
        cells, backend = solve_lone(at_theta(data, theta), penalty, settings, start=start)
        if (status := Status(int(cells.status[0]))) in (Status.DIVERGED, Status.MAX_STEPS):
            raise ValueError(f"θ cannot be estimated, since a fit ended as {status.name}; {_GIVE}")
        if backend.job.resolved[0].is_convex and status == Status.CONVERGED:
            start = cells.coef[0]
        z = product(backend.job, used, None, np.asarray(cells.coef, float))[0]
        z = z + float(cells.level[0]) + data.offset[used]
        return likeliest_theta(y, z, data.weights[used], theta)

    def excess(log_theta: float) -> float:
        move = float(np.log(likeliest(np.exp(log_theta))) - log_theta)
        return move if abs(move) > tol else 0.0

    # The first round comes near enough that a short step passes the answer.
    return climb(excess, likeliest(1.0), 0.05, tol)


def at_theta(data: Dataset, theta: float) -> Dataset:
    """``data`` under this estimate."""
    return dataclasses.replace(data, loss=_EstimatedNegativeBinomial(theta))


def require_estimable(data: Dataset, settings: Settings) -> None:
    if data.boundary.traced:
        raise TypeError(
            f"the negative binomial's θ cannot be estimated under jit, grad or vmap; {_GIVE}, or "
            "pass the loss of a fit that was made outside"
        )
    obstacles = {
        "for several targets at once, but only for each column of y alone": bool(data.outputs),
        "from the rows of several processes": data.is_shared,
        "with a kernel": settings.kernel is not None,
        "from counts that are all 0": not data.y[data.weights > 0].any(),
    }
    for obstacle, holds in obstacles.items():
        if holds:
            raise ValueError(f"the negative binomial's θ cannot be estimated {obstacle}; {_GIVE}")
    is_whole = (abs(data.y - data.y.round()) <= _ROUNDING) | (data.weights == 0)
    rule = "whole counts to estimate θ (for rates, fit the counts with offset=log(exposure))"
    checks.require("y", data.y, is_whole, rule)
