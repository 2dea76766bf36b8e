"""The dispersion φ, by which a loss is divided to make it minus a log-likelihood."""

from typing import Any

import numpy as np

from jaxreg import losses
from jaxreg._analysis.information import has_pearson_residuals
from jaxreg._analysis.weighting import has_unit_dispersion
from jaxreg._core import checks
from jaxreg._data.dataset import Dataset
from jaxreg.losses._base import Likelihood


def check_dispersion(loss: losses.Loss, dispersion: object) -> None:
    if not isinstance(dispersion, str):
        checks.number("dispersion", 1 if dispersion is None else dispersion, positive=True)
    elif dispersion != "pearson":
        raise ValueError(f"dispersion must be a number or 'pearson', not {dispersion!r}")
    elif not has_pearson_residuals(loss):
        raise ValueError(f"{loss} has no Pearson residuals, so its dispersion cannot be estimated")


def why_no_likelihood(data: Dataset, sample_weight: Any, dispersion: object) -> str | None:
    """What keeps the loss from being a likelihood of a known scale, if anything does."""
    loss = data.loss
    if loss._is_built_in and not (isinstance(loss, Likelihood) or loss._couples_rows):
        return f"{loss} is no likelihood"
    is_scaled = (
        _is_dispersed(loss) or loss._couples_rows or has_unit_dispersion(data, sample_weight)
    )
    if is_scaled or dispersion is not None:
        return None
    return (
        f"{loss} need not be one for this y. Pass dispersion=1 if it is exactly minus the "
        "log-likelihood" + ", or dispersion='pearson'" * has_pearson_residuals(loss)
    )


def known_dispersion(loss: losses.Loss, given: Any) -> float | None:
    """None where it is to be estimated."""
    if isinstance(given, str) or (given is None and _is_dispersed(loss)):
        return None
    return 1.0 if given is None else float(given)


def dispersion_at(
    loss: losses.Loss, pearson: float, count: float, dimension: float
) -> tuple[float, float]:
    """φ from the Pearson residuals of ``count`` observations, and the tests' degrees of freedom."""
    spare = spare_observations(count, dimension)
    return pearson / spare, spare if isinstance(loss, losses.Squared) else np.inf


def spare_observations(count: float, dimension: float) -> float:
    if count <= dimension * (1 + 1e-9):
        raise ValueError(
            f"the dispersion cannot be estimated from {count:g} observations and {dimension:.4g} "
            "coefficients. If sample_weight does not count rows, pass weighting='precision'"
        )
    return float(count - dimension)


def _is_dispersed(loss: losses.Loss) -> bool:
    return loss._is_built_in and isinstance(loss, losses.Squared | losses.Gamma | losses.Tweedie)
