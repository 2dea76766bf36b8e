"""Cox's partial likelihood (Cox, 1972), with Efron's (1977) or Breslow's (1974) rule for ties.

An event of row i at time t has the loss log(Σⱼ vⱼ·exp(zⱼ)) − zᵢ, over the rows j of its stratum
with startⱼ < t ≤ timeⱼ. Where d events tie, Efron's rule takes the mean of d such logarithms, in
which the tied rows count 1, 1 − 1/d, ..., 1/d times.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg._core import checks
from jaxreg._core.arrays import namespace
from jaxreg._core.labels import Names, compare_indexes, index_of
from jaxreg._core.module import static
from jaxreg.losses._base import Loss, Response, read_numbers

_FIELDS = "time", "event", "start", "stratum"


def survival(time: Any, event: Any, start: Any = None, strata: Any = None) -> np.ndarray:
    """The y of a Cox model: a structured array, with the fields time, event, start and stratum.

    Args:
        time: when each row had its event, or was censored.
        event: 1 or True for an event, and 0 or False for a censored row.
        start: for late entry and covariates that change. A row is at risk in (start, time].
        strata: labels of any type. Each stratum has a baseline hazard of its own.

    >>> jr.survival([5, 8, 8], [True, False, True])[1:]["event"]
    array([False,  True])
    """
    given = {"time": time, "event": event, "start": start, "strata": strata}
    compare_indexes({name: index_of(values) for name, values in given.items()})
    if checks.is_traced(given):
        raise TypeError("survival needs values that are known; call it outside jit, grad and vmap")
    columns = {
        name: checks.labels(name, values)[0] if name == "strata" else _numbers(name, values)
        for name, values in given.items()
        if values is not None or name in ("time", "event")
    }
    time, event = columns["time"], columns["event"]
    for name, values in columns.items():
        if values.ndim != 1 or values.shape != time.shape:
            wanted = f"({len(time)},), as time has" if time.ndim == 1 else "(rows,)"
            raise ValueError(f"{name} must have shape {wanted}, not {values.shape}")
    checks.require("event", event, (event == 0) | (event == 1), "1 (an event) or 0 (censored)")
    start, strata = columns.get("start", -np.inf), columns.get("strata", np.int8(0))
    checks.require("start", start, start < time, "before time")
    y = np.empty(len(time), list(zip(_FIELDS, (float, bool, float, strata.dtype), strict=True)))
    y["time"], y["event"], y["start"], y["stratum"] = time, event, start, strata
    return y


def _numbers(name: str, values: Any) -> np.ndarray:
    array = np.asarray(checks.numeric(name, values), float)
    checks.finite(name, array)
    return array


def is_survival(y: Any) -> bool:
    return isinstance(y, np.ndarray) and y.dtype.names == _FIELDS


def as_table(y: Any) -> np.ndarray:
    """The fields of `survival` as the columns of a float64 array, with the strata numbered."""
    if not is_survival(y) or y.ndim != 1:
        raise ValueError("the Cox loss needs a y from jr.survival(time, event)")
    read_numbers(y["time"], None)  # the array may have been edited
    checks.require("start", y["start"], y["start"] < y["time"], "before time")
    codes = np.unique(y["stratum"], return_inverse=True)[1]
    return np.column_stack([y["time"], y["event"], y["start"], codes])


class RiskSets(NamedTuple):
    """The times of events, numbered by stratum and then by time, and who is at risk at each."""

    first: np.ndarray  # (rows,): a row lives through the times first ≤ t < last
    last: np.ndarray
    event: np.ndarray  # (rows,): whether it then has its event, at the time ``last``
    block: np.ndarray  # (times,): rising numbers. No row is at risk in two blocks
    times: np.ndarray  # (times,)
    strata: np.ndarray  # (times,)

    @classmethod
    def of(cls, table: np.ndarray) -> "RiskSets":
        time, event, start, strata = table.T
        clock, ticks = np.unique([start, time], return_inverse=True)
        entry, end = ticks.reshape(2, -1) + strata.astype(np.int64) * len(clock)
        keys, event = np.unique(end[event > 0]), event > 0
        first, after = (np.searchsorted(keys, each, side="right") for each in (entry, end))
        spans = after - first > 1
        joins, parts = (np.bincount(v[spans], minlength=len(keys) + 1) for v in (first + 1, after))
        block = np.cumsum(np.cumsum(joins - parts)[:-1] == 0) - 1
        return cls(first, after - event, event, block, clock[keys % len(clock)], keys // len(clock))

    def log_denominators(self, z: Any, weights: Any, is_efron: bool) -> Any:
        """For each row with an event, the logarithm of the risks that it is compared with."""
        xp, size, times = namespace(z), len(self.times), self.last[self.event]
        counts, blocks = self.event | (self.first < self.last), np.append(self.block, 0)[self.first]
        shifts = _maxima(blocks, xp.where(counts, z, -np.inf), size + 1)[blocks]
        risks = weights * xp.exp(xp.where(counts, z - shifts, 0))
        survivors = xp.zeros(size, z.dtype)
        for level, rows, nodes in self._cover():
            survivors += _totals(nodes, risks[rows], size)[np.arange(size) >> level]
        order = np.argsort(times, kind="stable")
        place = np.argsort(order) - np.searchsorted(times[order], times)
        share = (1 - is_efron * place / np.bincount(times)[times]).astype(z.dtype)
        tied = _totals(times, risks[self.event], size)
        return xp.log(survivors[times] + share * tied[times]) + shifts[self.event]

    def log_hazards(self, z: np.ndarray, weights: np.ndarray, is_efron: bool) -> np.ndarray:
        """The logarithm of the baseline hazard's step at each time."""
        times, logs = self.last[self.event], self.log_denominators(z, weights, is_efron)
        steps = np.full(len(self.times), -np.inf)
        np.logaddexp.at(steps, times, np.log(self.among_ties(weights[self.event])) - logs)
        return steps

    def among_ties(self, values: Any) -> Any:
        """For each row with an event, the mean of ``values`` over the events at its time."""
        times = self.last[self.event]
        return _totals(times, values, len(self.times))[times] / np.bincount(times)[times]

    def _cover(self) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Cut each row's times into aligned runs of 2^level, so that no sum needs a subtraction."""
        first, last = self.first, self.last
        for level in range(len(self.times).bit_length()):
            left, right = (np.flatnonzero((first < last) & (v % 2 == 1)) for v in (first, last))
            yield level, np.r_[left, right], np.r_[first[left], last[right] - 1]
            first, last = (first + 1) // 2, last // 2


def _maxima(index: np.ndarray, values: Any, size: int) -> Any:
    if namespace(values) is jnp:
        return jax.ops.segment_max(jax.lax.stop_gradient(values), index, size)
    largest = np.full(size, -np.inf, values.dtype)
    np.maximum.at(largest, index, values)
    return largest


def _totals(index: np.ndarray, values: Any, size: int) -> Any:
    if namespace(values) is np:
        return np.bincount(index, values, size)
    return jax.ops.segment_sum(values, index, size)


class Cox(Loss):
    """Minus the log partial likelihood of proportional hazards, for a y from `jaxreg.survival`.

    It is a function of all the rows at once. Called on them, it gives each row's share, which is 0
    for a censored row. ``ties`` is ``"efron"`` or ``"breslow"``. There is no intercept, and
    ``predict`` gives the relative hazard eᶻ.

    >>> jr.losses.Cox()(jr.survival([1, 2, 3], [1, 1, 0]), np.zeros(3)).round(3)
    array([1.099, 0.693, 0.   ])
    """

    _built_in_as = "cox"
    _couples_rows = _is_shift_invariant = True
    ties: str = static(default="efron")

    def __post_init__(self) -> None:
        if self.ties not in ("efron", "breslow"):
            raise ValueError(f"ties must be 'efron' or 'breslow', not {self.ties!r}")

    def __call__(self, y: Any, z: Any) -> Any:
        if checks.is_traced(y):
            raise TypeError("the Cox loss cannot take a traced y; close over the survival data")
        is_table = isinstance(y, np.ndarray) and y.shape[1:] == (len(_FIELDS),)
        sets, xp = RiskSets.of(y if is_table else as_table(y)), namespace(z)
        z = xp.asarray(z) * 1.0
        if z.shape != sets.event.shape:
            raise ValueError(f"z must have shape {sets.event.shape}, as y has, not {z.shape}")
        logs = sets.among_ties(sets.log_denominators(z, 1, self.ties == "efron"))
        return _totals(np.flatnonzero(sets.event), logs - z[sets.event], len(z))

    def mean(self, z: Any) -> Any:
        return namespace(z).exp(z)

    def _read(self, y: Any, names: Names, dtype: Any) -> Response:
        return Response(as_table(y))

    def _events(self, table: np.ndarray) -> np.ndarray:
        return table[:, _FIELDS.index("event")] > 0

    def _shape_of_z(self, y: Any) -> tuple[int, ...]:
        return (len(y),)
