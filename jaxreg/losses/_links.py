"""From a linear predictor to what a loss predicts, in NumPy or in JAX."""

from typing import Any

import numpy as np

from jaxreg._core import checks
from jaxreg._core.arrays import namespace
from jaxreg._core.boundary import Boundary
from jaxreg.losses._base import Loss, special
from jaxreg.losses._classification import Classifier


def predicted_mean(loss: Loss, z: Any) -> Any:
    """The loss's inverse link at ``z``, in the type and the precision of ``z``."""
    if isinstance(z, np.ndarray) and not loss._overrides("mean"):
        with np.errstate(over="ignore"):
            return loss.mean(z)
    if checks.is_traced(z):
        return loss._means(z)
    boundary = Boundary.of(z)
    with boundary.computing():  # a user's own link is written in JAX
        return boundary.export(loss._means(z))


def log_odds(loss: Loss, z: Any) -> Any:
    """What a classifier decides by: z itself, unless a subclass has a link of its own."""
    if not (isinstance(loss, Classifier) and loss._has_probabilities and loss._overrides("mean")):
        return z
    chances = predicted_mean(loss, z)
    with np.errstate(divide="ignore"):
        return namespace(z).log(chances) if loss._is_joint else special(z).logit(chances)
