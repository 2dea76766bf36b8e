"""Who is at risk at each time of an event, and sums over those sets, in NumPy or in JAX."""

from typing import Any, NamedTuple

import jax
import numpy as np
import scipy.sparse

from jaxreg._core.arrays import divide, lead, namespace
from jaxreg._core.module import Module, static

_PAIRS = 2**22  # compared at once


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

    def concordance(self, weights: Any, z: Any) -> Any:
        """Harrell's C for each row of ``z``, by comparing every pair."""
        xp, events = namespace(weights, z), np.flatnonzero(self.event)
        agreeing, total = xp.zeros(len(z)), xp.zeros(())
        for some in np.array_split(events, len(events) * z.size // _PAIRS + 1):
            time = self.last[some, None]
            pairs = weights[some, None] * weights * ((self.first <= time) & (time < self.last))
            ahead = (z[:, some, None] > z[:, None]) * 1.0 + (z[:, some, None] >= z[:, None])
            agreeing, total = agreeing + (ahead * pairs).sum(axis=(1, 2)) / 2, total + pairs.sum()
        is_known = (total > 0) & ~(xp.isnan(z) & (weights > 0)).any(axis=1)
        return xp.where(is_known, divide(agreeing, total), np.nan)


class Incidence(Module):
    """A matrix of zeros, with ones at the given places."""

    rows: Any
    columns: Any
    shape: tuple[int, int] = static()

    @property
    def T(self) -> "Incidence":
        return Incidence(self.columns, self.rows, self.shape[::-1])

    def __matmul__(self, values: Any) -> Any:
        if namespace(self.rows, values) is not np:
            return jax.ops.segment_sum(values[self.columns], self.rows, self.shape[0])
        ones = np.ones(len(self.rows))
        return scipy.sparse.coo_array((ones, (self.rows, self.columns)), self.shape) @ values


class EventTerms(NamedTuple):
    """The partial likelihood at one z: a logarithm for each event, in the order of their times."""

    shifted: Any  # (rows,): z less the largest in its block; 0 for a row that is never at risk
    risks: Any  # (rows,): weight·exp(shifted)
    weights: Any  # (events,): the mean weight of the events that tie; 0 for one of no weight
    shares: Any  # (events,): how much those count in the denominator
    denominators: Any  # (events,)

    @property
    def logs(self) -> Any:
        """A denominator that has underflowed makes the loss infinite, and not less."""
        xp = namespace(self.denominators)
        is_sound = self.denominators > xp.finfo(self.denominators.dtype).tiny
        return xp.where(is_sound, xp.log(xp.where(is_sound, self.denominators, 1)), np.inf)


class PartialLikelihood(Module):
    """Each row's times are cut into aligned runs of 2^level, so that no sum needs a subtraction."""

    events: Any  # the rows that have one, in the order of their times
    blocks: Any  # (rows,); the number of times for a row that is never at risk
    runs: Incidence  # (runs, rows)
    times: Incidence  # (times, runs)
    ties: Incidence  # (times, events)
    is_efron: bool = static()

    @classmethod
    def of(cls, sets: RiskSets, is_efron: bool) -> "PartialLikelihood":
        first, last, size = sets.first, sets.last, len(sets.times)
        blocks = np.where(sets.event | (first < last), np.append(sets.block, 0)[first], size)
        events = np.flatnonzero(sets.event)
        events = events[np.argsort(last[events], kind="stable")]
        ties = Incidence(last[events], np.arange(len(events)), (size, len(events)))
        runs, rows, ancestors, count = [], [], [], 0
        for level in range(max(size.bit_length(), 1)):
            left, right = (np.flatnonzero((first < last) & (v % 2 == 1)) for v in (first, last))
            runs += [count + first[left], count + last[right] - 1]
            rows += [left, right]
            ancestors.append(count + (np.arange(size) >> level))
            first, last, count = (first + 1) // 2, last // 2, count + (size >> level) + 1
        return cls(
            events,
            blocks,
            Incidence(np.concatenate(runs), np.concatenate(rows), (count, len(first))),
            Incidence(np.tile(np.arange(size), len(ancestors)), np.ravel(ancestors), (size, count)),
            ties,
            is_efron,
        )

    def gather(self, values: Any, shares: Any) -> Any:
        """For each event, the sum of the rows' ``values`` over its risk set."""
        survivors, tied = self.times @ (self.runs @ values), self.over_ties(values[self.events])
        return survivors[self.ties.rows] + lead(shares, tied) * tied

    def spread(self, values: Any, shares: Any) -> Any:
        """The transpose of `gather`: for each row, a sum over the events that it was at risk of."""
        sums = self.runs.T @ (self.times.T @ (self.ties @ values))
        return sums + self.to_rows(self.over_ties(lead(shares, values) * values))

    def to_rows(self, values: Any) -> Any:
        """Each event's value in its row, and 0 in the others."""
        places = np.arange(len(self.events))
        return Incidence(self.events, places, (len(self.blocks), len(places))) @ values

    def over_ties(self, values: Any) -> Any:
        """For each event, the sum of ``values`` over the events at its time."""
        return (self.ties @ values)[self.ties.rows]

    def at(self, z: Any, weights: Any) -> EventTerms:
        xp, size = namespace(z, weights, self.events), self.ties.shape[0]
        z, weights = xp.asarray(z), xp.asarray(weights, z.dtype)
        counts = (self.blocks < size) & (weights > 0)
        tops = _maxima(self.blocks, xp.where(counts, z, -np.inf), size + 1)
        shifted = xp.where(counts, z - xp.where(counts, tops[self.blocks], 0), 0)
        risks, is_real = weights * xp.exp(shifted), counts[self.events]
        tied = self.ties @ (1 * is_real)
        earlier = xp.cumsum(is_real) - is_real - (xp.cumsum(tied) - tied)[self.ties.rows]
        tied = xp.maximum(tied[self.ties.rows], 1).astype(z.dtype)
        shares = 1 - self.is_efron * earlier.astype(z.dtype) / tied
        denominators = xp.where(is_real, self.gather(risks, shares), 1)
        mean_weights = is_real * self.over_ties(weights[self.events]) / tied
        return EventTerms(shifted, risks, mean_weights, shares, denominators)

    def value(self, z: Any, weights: Any) -> Any:
        """The weighted sum of the losses. In the logarithms, the weights count as of mean 1."""
        terms, xp = self.at(z, weights), namespace(weights)
        scale = xp.log((weights > 0).sum() / weights.sum()).astype(z.dtype)
        return terms.weights @ (terms.logs + scale) - (weights * terms.shifted)[self.events].sum()

    def deviance(self, z: Any, weights: Any) -> Any:
        """Twice the excess over the infimum, at which each time's events are far ahead."""
        terms, xp = self.at(z, weights), namespace(z, weights)
        least = xp.where(terms.weights > 0, terms.shares * self.over_ties(weights[self.events]), 1)
        gains = (weights * terms.shifted)[self.events].sum()
        return 2 * (terms.weights @ (terms.logs - xp.log(least)) - gains)

    def log_hazards(self, z: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The logarithm of the baseline hazard's step at each time, for positive ``weights``."""
        terms, steps = self.at(z, weights), np.full(self.ties.shape[0], -np.inf)
        logs = terms.logs + (z - terms.shifted)[self.events]
        np.logaddexp.at(steps, self.ties.rows, np.log(terms.weights) - logs)
        return steps


def _maxima(index: Any, values: Any, size: int) -> Any:
    if namespace(values) is not np:
        return jax.ops.segment_max(jax.lax.stop_gradient(values), index, size)
    largest = np.full(size, -np.inf, values.dtype)
    np.maximum.at(largest, index, values)
    return largest
