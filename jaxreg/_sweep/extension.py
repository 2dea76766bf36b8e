"""How an automatic grid goes on, until the score that chooses λ has turned or levelled off."""

from typing import NamedTuple

import numpy as np

from jaxreg._backend import Job
from jaxreg._core.status import Status
from jaxreg._data.dataset import Dataset
from jaxreg._linear.lams import Scales, continued

_MOST_GROWTH = 20  # times the first count, which is 40 powers of ten or more
_SLOWEST_DECAY = 0.95  # of the gains from one window to the next, which keeps their sum finite
# Data with no noise has no best λ, so a grid that already ends at an exact fit does not grow. One
# that has begun to grow goes on to rounding error. Both are shares of the null model's error.
_EXACT = 1e-9  # the default tolerance: a proof of convergence allows a fit to be this far off
_NO_NOISE = 1e-12  # where the errors lead: noise of under a millionth of y's spread counts as none
_SLIGHT = 0.1  # of a standard error: a gain that is not worth more λ


class Extension(NamedTuple):
    lams: np.ndarray  # (grid point, λ), from the most regularizing to the least
    is_first: bool  # whether they come before the grid's own

    def join(self, old: np.ndarray, new: np.ndarray, axis: int) -> np.ndarray:
        """The grid's values and the extension's, in the order of λ along ``axis``."""
        return np.concatenate([new, old] if self.is_first else [old, new], axis)


def as_errors(scores: np.ndarray, sign: int) -> np.ndarray:
    """Scores as errors, of which 0 is perfect. Every score that rises does so towards 1."""
    return scores if sign > 0 else 1 - scores


def has_failed(status: np.ndarray) -> np.ndarray:
    """Which fits may be far from their solution. One that stalled is as near as rounding allows."""
    return np.asarray((status != Status.CONVERGED) & (status != Status.STALLED))


def next_extension(
    job: Job, scales: list[Scales], lams: np.ndarray, errors: np.ndarray, count: int
) -> Extension | None:
    """The λ to try next, or None if the best lies within the grid.

    Args:
        scales: of each grid point.
        lams: (grid point, λ), from the most regularizing to the least.
        errors: (curve, λ, target), and NaN where a fit failed. Each target chooses among its
            curves, of which a grid point may have several.
        count: how many λ the grid began with.
    """
    if count < 3 or np.isnan(errors).all():  # too few to show a trend
        return None
    unexplained = _unexplained(job.data, errors)
    # Until every column has had its chance, the score may be flat, or may even have turned.
    below = _steps_to([each.floor(unexplained) for each in scales], lams)
    above = _steps_to([each.ceiling for each in scales], lams[:, ::-1])
    is_low_open = not all(each.has_bottom(unexplained) for each in scales)
    is_high_open = not all(each.has_top for each in scales)

    def extension(steps: int, is_first: bool) -> Extension | None:
        if lams.shape[1] > _MOST_GROWTH * count:
            raise ValueError(
                f"the score still improves at λ = {lams[0, 0 if is_first else -1]:.3g}, so no λ is "
                "best; check the score, or end the grid with lam_ratio or lams"
            )
        length = min(max(steps, count // 4, 1), count)
        more = continued(job, lams, -length if is_first else length)
        return Extension(more, is_first) if more.size else None

    is_sound = not np.isnan(errors[:, -1]).all()  # beyond fits that fail, more would fail
    if is_sound and (below or (is_low_open and keeps_falling(job.data, errors, count))):
        return extension(below, is_first=False)
    if above or (is_high_open and keeps_falling(job.data, errors[:, ::-1], count)):
        return extension(above, is_first=True)
    return None


def keeps_falling(data: Dataset, errors: np.ndarray, count: int, margin: float = _SLIGHT) -> bool:
    """Whether some curve is at its least at the end, and on course to beat the best of them.

    The gains over the last two windows of λ are continued as a geometric series. What counts is a
    share ``margin``/√N of the error, for 1/√N is about its standard error.
    """
    window = max(count // 10, 1)
    rows = np.count_nonzero(data.weights)
    least = np.fmin.accumulate(errors, axis=1)
    early, middle, last = (least[:, -1 - k * window] for k in (2, 1, 0))
    best = np.fmin.reduce(last)
    # An error may fall to 0 for ever: on data with no noise, or with classes that are separable.
    resolution = 1 / rows if data.loss._is_classifier else np.finfo(data.boundary.dtype).eps
    with np.errstate(all="ignore"):
        decay = np.fmin((middle - last) / (early - middle), _SLOWEST_DECAY)
        limit = last - (middle - last) * decay / (1 - decay)
        negligible = np.fmax(margin * abs(best) / rows**0.5, resolution * (errors[0, 0] - best))
        is_exact = (last < _EXACT * errors[0, 0]) & (abs(limit) < _NO_NOISE * errors[0, 0])
        is_exact &= errors.shape[1] == count
        return bool(np.any((errors[:, -1] == last) & (limit < best - negligible) & ~is_exact))


def _unexplained(data: Dataset, errors: np.ndarray) -> float:
    """The best error over the null model's, for the target where that is least."""
    if data.loss._is_classifier:  # whose residuals stay near 1 on the rows that matter
        return 1.0
    with np.errstate(all="ignore"):
        shares = np.fmin.reduce(errors, axis=(0, 1)) / errors[0, 0]
    return float(max(shares.min(initial=1, where=shares > 0), np.finfo(data.boundary.dtype).eps))


def _steps_to(ends: list[float], lams: np.ndarray) -> int:
    """How many more λ it takes for each grid point's to pass its end. 0 and ∞ stand for none."""
    with np.errstate(all="ignore"):
        way = np.array(ends) / lams[:, -1]
        spacing = lams[:, -1] / lams[:, -2]
        steps = np.log(way) / np.log(spacing)
    return int(np.ceil(steps.max(initial=0, where=np.isfinite(steps)) - 0.01))
