"""What random products tell of an operator's columns.

For standard normal ξ, entry j of Xᵀ·(√weights·ξ) is normal, and its variance is the column's mean
square (Bekas, Kokiopoulou and Saad, 2007). The estimates set the solver's step sizes and units.
"""

from typing import NamedTuple

import numpy as np
import scipy.special

from jaxreg._core.magnitudes import require_in_range
from jaxreg._data.linear_operator import ImplicitMatrix

_PAIRS = 8  # of probes; the product of each pair's sum shows the rounding
_LOG_BIAS = scipy.special.digamma(_PAIRS) - np.log(_PAIRS)  # of a mean of squared normals
_LOG_VARIANCE = scipy.special.polygamma(1, _PAIRS)
_MOST_SHIFT = 2.0  # of a log mean square toward the others: over five standard errors
_NOISE = 30  # a column within so many rounding errors of 0 counts as 0
_LEAST_NORM = 1e-4  # of the norm whose usual rounding would be the column's


class ProbedColumns(NamedTuple):
    centre: np.ndarray  # exact
    norms: np.ndarray  # about the root mean square of each column, less its centre
    errors: np.ndarray  # the rounding that each brings to a product, in the same units


def probe_columns(X: ImplicitMatrix, weights: np.ndarray, is_centred: bool) -> ProbedColumns:
    """Under row ``weights`` that sum to 1. The same arguments always give the same numbers."""
    weights = np.array(weights, float)
    centre = X.adjoint(weights.copy()) if is_centred else np.zeros(X.shape[1])
    random = np.random.default_rng(0)
    roots = np.sqrt(weights)
    squares, misses = np.zeros((2, X.shape[1]))
    for pair in range(_PAIRS):
        probes = roots * random.standard_normal((2, len(weights)))
        totals = probes.sum(axis=1)
        both = X.adjoint(probes.sum(axis=0))
        first, second = map(X.adjoint, probes)
        if pair == 0:
            require_in_range("X", np.abs(both).max(keepdims=True), None, np.float64)
        squares += (first - totals[0] * centre) ** 2 + (second - totals[1] * centre) ** 2
        misses += (first + second - both) ** 2
    norms = np.sqrt(squares / (2 * _PAIRS))
    errors = np.maximum(np.sqrt(misses / (4 * _PAIRS)), X.precision * (norms + np.abs(centre)))
    is_used = norms > _NOISE * errors
    norms[is_used] = _pooled(norms[is_used]) if is_used.any() else 0
    # A transform rounds all its entries alike, so a faint column's own units would be too fine.
    norms = np.maximum(norms, _LEAST_NORM * errors / X.precision)
    return ProbedColumns(centre, is_used * norms, is_used * errors)


def _pooled(norms: np.ndarray) -> np.ndarray:
    """The estimates, drawn together as far as chance explains their spread (James and Stein).

    Most operators have columns of one size, and chance would spoil their conditioning.
    """
    logs = 2 * np.log(norms) - _LOG_BIAS
    shifts = logs.mean() - logs
    share = _LOG_VARIANCE / max(np.mean(shifts**2), _LOG_VARIANCE)
    pooled: np.ndarray = np.exp((logs + np.clip(share * shifts, -_MOST_SHIFT, _MOST_SHIFT)) / 2)
    return pooled
