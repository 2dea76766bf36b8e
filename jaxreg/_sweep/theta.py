"""The negative binomial's θ for a sweep, which holds one estimate for all its fits.

θ measures what the features leave unexplained. A fit that is held back makes it too small, and one
that follows the noise makes it too large. So it comes from the unpenalized fit where the rows are
plenty, as the variance in Mallows' Cp does, and otherwise from held-out predictions.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxreg._data.dataset import Dataset
from jaxreg._data.folds import read_folds
from jaxreg._linear.problem import Settings
from jaxreg._linear.scores import Score
from jaxreg._linear.theta import at_theta, require_estimable, with_theta
from jaxreg._penalties.penalty import Penalty
from jaxreg._sweep.plan import Options
from jaxreg._sweep.run import run_sweep
from jaxreg.losses._negative_binomial import lacks_theta, likeliest_theta

_FOLDS = 5
_LAMS = 20
_ROUNDS = 2  # the first only finds a θ under which to choose λ


def with_held_theta(
    data: Dataset,
    penalty: Penalty | Callable[..., Penalty] | None,
    settings: Settings,
    grid: Mapping[str, Any] | None = None,
) -> Dataset:
    """``data``, in whose loss an unknown θ is estimated. It does not depend on the sweep's λ."""
    if not lacks_theta(data.loss):
        return data
    require_estimable(data, settings)
    used = np.flatnonzero(data.weights)
    features = data.X.shape[1]
    # Fitting p coefficients biases 1/θ by about p/√(2·rows) of its standard error.
    if len(used) >= max(features**2 / 2, 10 * features) or len(used) < _FOLDS:
        return with_theta(data, Penalty(), settings)

    pilot = Options(
        settings=dataclasses.replace(settings, tol=None, max_steps=None),
        penalty=penalty,
        lams=_LAMS,
        lam_ratio=None,
        grid=grid,
        relax=None,
        resamples=None,
        progress=False,
        checkpoint=None,
        keep=True,
        keep_path=False,
    )
    folds = read_folds(data, _FOLDS, None, seed=0)
    theta = 1.0
    for _ in range(_ROUNDS):
        cv = run_sweep("the search for θ", at_theta(data, theta), pilot, folds, Score("deviance"))
        y, z = (np.asarray(v, float)[used] for v in (data.y, cv.held_out[cv._cell("min")]))
        theta = likeliest_theta(y, z, data.weights[used], theta)
    return at_theta(data, theta)
