"""Plots of results. They need the ``plot`` extra.

Each function draws on ``ax``, or on a new figure, and returns the axes.
"""

from jaxreg.plot._effects import effects
from jaxreg.plot._fits import calibration, coefficients, history
from jaxreg.plot._sweeps import cross_validation, path
from jaxreg.plot._theory import bias_variance, contours

__all__ = [
    "bias_variance",
    "calibration",
    "coefficients",
    "contours",
    "cross_validation",
    "effects",
    "history",
    "path",
]
