"""Survival times that differ only by rounding, as 0.3 and 0.1 + 0.2 do, are one time."""

import numpy as np

_SHARE = np.finfo(np.float64).eps ** 0.5  # of a time, that a subtraction may have lost
_SHARE_32 = np.finfo(np.float32).eps ** 0.5
_TICK = 5e-7  # so that timestamps in seconds keep their microseconds
_CONTRAST = 100  # between the gaps that are float32's rounding and the gaps that are real


def without_rounding(time: np.ndarray, other: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Two vectors of times, in which each run of nearly equal values becomes the least of them.

    Whole numbers never merge. A gap is compared with the times' range as well as with their size,
    so that a distant origin, as that of timestamps, merges nothing.

    >>> without_rounding(np.array([0.1 + 0.2, 0.4]), np.array([0.3]))[0].tolist()
    [0.3, 0.4]
    """
    both = np.concatenate([time, other])
    is_finite = np.isfinite(both)
    clock, ticks = np.unique(both[is_finite], return_inverse=True)
    is_whole = clock % 1 == 0
    if is_whole.all():
        return time, other
    gaps = np.diff(clock)
    sizes = np.maximum(abs(clock[:-1]), abs(clock[1:]))
    if len(gaps) and (time <= 0).any():  # then 0 is a time like any other, and not a limit
        sizes = np.maximum(sizes, np.median(sizes))
    scales = np.minimum(sizes, np.ptp(clock))
    is_near = gaps <= np.minimum(_SHARE * scales, _TICK + 1e-12 * scales) + 2 * np.spacing(sizes)
    if _was_float32(time) or _was_float32(other):
        # Distinct times are often this close, so it is rounding only if no other gap is like it.
        is_close = gaps <= _SHARE_32 * scales
        if _CONTRAST * gaps[is_close].max(initial=0) < gaps[~is_close].min(initial=np.inf):
            is_near |= is_close
    is_first = np.append(True, ~is_near | (is_whole[:-1] & is_whole[1:]))
    both[is_finite] = clock[is_first][np.cumsum(is_first) - 1][ticks]
    return both[: len(time)], both[len(time) :]


def _was_float32(times: np.ndarray) -> bool:
    """Whether the times fit in float32, and not just because they are short, as 1.5 is."""
    with np.errstate(over="ignore"):
        fits = np.array_equal(times, times.astype(np.float32))
    return fits and not np.array_equal(64 * times, np.round(64 * times))
