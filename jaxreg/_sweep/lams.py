"""The automatic λ grid."""

import dataclasses
import sys
from typing import Any

import numpy as np

from jaxreg import losses
from jaxreg._backend import Backend, Job
from jaxreg._core.arrays import lead
from jaxreg._core.processes import of_each_part, over_rows
from jaxreg._core.workers import Workers
from jaxreg._data.dataset import Dataset
from jaxreg._linear.engines import choose_backend
from jaxreg._linear.problem import check_penalty, independent_targets
from jaxreg._newton.backend import NewtonBackend
from jaxreg._penalties.balls import L1Ball, L2Ball
from jaxreg._penalties.bounded import Bounded
from jaxreg._penalties.elementwise import l1, l2, nonnegative
from jaxreg._penalties.k_sparse import KSparse
from jaxreg._penalties.penalty import Penalty
from jaxreg._penalties.simplex import Simplex

_DISPARITY = 300  # of the columns' spreads, beyond which the grid reaches further
_SAMPLE = 256  # rows that give those spreads


def automatic_lams(
    backend: Backend, point: int, count: int, ratio: float | None, is_of_first_release: bool = False
) -> np.ndarray:
    """A geometric grid from λmax down to ``ratio`` times it.

    A penalty with no λmax starts where its ridge part leaves a tenth of a degree of freedom.
    The checkpoints of the first release hold no grid, so they need it as it was made then.
    """
    job, has_kernel = backend.job, backend.basis is not None
    if job.sweeps_bound:
        return _automatic_bounds(job, point, count, ratio, is_of_first_release)
    with backend.computing():
        if isinstance(backend, NewtonBackend):
            lam_max, stiff = backend.scales(point, is_of_first_release)
        else:
            lam_max, stiff = backend.scales(point)
    is_tall = job.data.X.shape[0] > job.data.X.shape[1] or has_kernel
    depth = (1e-4 if is_tall else 1e-2) if lam_max else (1e-7 if is_tall else 1e-6)
    if not (ratio or job.standardize or has_kernel or is_of_first_release):
        depth /= _disparity(job, point, bool(lam_max)) ** (1 if lam_max else 2)
    return float(lam_max or stiff or 1) * np.geomspace(1, ratio or depth, count)


def _disparity(job: Job, point: int, is_sparse: bool) -> float:
    """How many times the widest column's spread is a typical one's, for its penalty; or 1.

    A column such as a timestamp sets the top of the grid, far above where the others matter.
    """
    X, form = job.data.X, job.resolved[point].separable
    used = np.flatnonzero(job.data.weights)
    with np.errstate(all="ignore"):
        if job.data.is_dense:
            rows = used[:: -(-len(used) // _SAMPLE)]
            spreads = np.ptp(over_rows(X, rows, lambda X, rows: X[rows]).astype(float), axis=0)
        else:
            ends = of_each_part(X, lambda X: [X.max(axis=0).toarray(), X.min(axis=0).toarray()])
            spreads = np.ptp(np.reshape(ends, (-1, X.shape[1])), axis=0)
        weights = (form.l1 if is_sparse else np.sqrt(form.l2)).reshape(len(spreads), -1).max(axis=1)
        spreads = spreads / weights if weights.any() else spreads
        spreads = np.sort(spreads[(spreads > 0) & (spreads < np.inf)])
    disparity = spreads[-1] / spreads[(len(spreads) - 1) // 2] if len(spreads) else 1
    return min(float(disparity), 1e30) if disparity > _DISPARITY else 1


def _bounded(penalty: Penalty) -> Bounded:
    return next(term.atom for term in penalty._terms if isinstance(term.atom, Bounded))


def most_bounds(data: Dataset, penalty: Penalty) -> int:
    """How many distinct bounds an automatic grid can have: only counts of non-zeros run out."""
    rows, features = data.X.shape
    counts = min(features, max(rows // 2, 1)) * data.n_outputs
    return int(counts) if isinstance(_bounded(penalty), KSparse) else sys.maxsize


def _automatic_bounds(
    job: Job, point: int, count: int, ratio: float | None, is_of_first_release: bool
) -> np.ndarray:
    """Rising factors of a set's bound, up to where the equivalent penalty's grid would end."""
    penalty = job.penalties[point]
    bounded = _bounded(penalty)
    if isinstance(bounded, KSparse):
        return np.arange(1, count + 1) / max(float(bounded.k), 1)
    others = Penalty(tuple(term for term in penalty._terms if term.atom is not bounded))
    twin = {L2Ball: l2(), L1Ball: l1(), Simplex: l1() + nonnegative()}[type(bounded)]
    twin = job.data.boundary.cast(twin + others)
    with Workers(job.resources.own_devices) as workers:
        resolved = check_penalty(job.data, twin, job.standardize)
        w = _weakest_fit(
            dataclasses.replace(
                job,
                splits=job.splits[:1],
                penalties=[twin],
                resolved=[resolved],
                n_targets=independent_targets(job.data, twin),
                n_lams=8,
                sweeps_bound=False,
                workers=workers,
            ),
            is_of_first_release,
        )
    power = 2 if getattr(bounded, "squared_radius", None) is not None else 1
    with job.data.boundary.computing():
        last = float(bounded.size(w) / bounded.limit) ** power
    return (last or 1) * np.geomspace(ratio or 1e-2**power, 1, count)


def _weakest_fit(job: Job, is_of_first_release: bool) -> Any:
    """The standardized coefficients at the end of the automatic grid."""
    backend = choose_backend(job)
    lams = automatic_lams(backend, 0, job.n_lams, None, is_of_first_release)
    with backend.computing():
        ends = [p.cells.coef[-1] for task in backend.tasks() for p in backend.solve(task, 0, lams)]
        coef = np.concatenate(ends, axis=-1).astype(job.data.boundary.dtype)
    if not job.standardize:
        return coef
    if job.data.loss._couples_rows:  # which that backend lacks, and the scale does not depend on
        data = dataclasses.replace(job.data, y=job.data.offset, loss=losses.Squared())
        job = dataclasses.replace(job, data=data)
    with job.data.boundary.computing():
        return coef * lead(NewtonBackend(job).column_scale(), coef)
