"""The automatic λ grid."""

import dataclasses
import sys
from typing import Any

import numpy as np

from jaxreg._backend import Backend, Job
from jaxreg._core.arrays import lead
from jaxreg._core.workers import Workers
from jaxreg._data.dataset import Dataset
from jaxreg._kernels.backend import KernelBackend
from jaxreg._linear.engines import choose_backend
from jaxreg._linear.problem import check_penalty, independent_targets
from jaxreg._newton.backend import NewtonBackend
from jaxreg._penalties.balls import L1Ball, L2Ball
from jaxreg._penalties.bounded import Bounded
from jaxreg._penalties.elementwise import l1, l2, nonnegative
from jaxreg._penalties.k_sparse import KSparse
from jaxreg._penalties.penalty import Penalty
from jaxreg._penalties.simplex import Simplex


def automatic_lams(backend: Backend, point: int, count: int, ratio: float | None) -> np.ndarray:
    """A geometric grid from λmax down to ``ratio`` times it.

    A penalty with no λmax starts where its ridge part leaves a tenth of a degree of freedom.
    """
    if backend.job.sweeps_bound:
        return _automatic_bounds(backend.job, point, count, ratio)
    with backend.computing():
        lam_max, stiff = backend.scales(point)
    rows, features = backend.job.data.X.shape
    is_tall = rows > features or isinstance(backend, KernelBackend)
    depth = (1e-4 if is_tall else 1e-2) if lam_max else (1e-7 if is_tall else 1e-6)
    return float(lam_max or stiff or 1) * np.geomspace(1, ratio or depth, count)


def _bounded(penalty: Penalty) -> Bounded:
    return next(term.atom for term in penalty._terms if isinstance(term.atom, Bounded))


def most_bounds(data: Dataset, penalty: Penalty) -> int:
    """How many distinct bounds an automatic grid can have: only counts of non-zeros run out."""
    rows, features = data.X.shape
    counts = min(features, max(rows // 2, 1)) * data.y[0].size
    return int(counts) if isinstance(_bounded(penalty), KSparse) else sys.maxsize


def _automatic_bounds(job: Job, point: int, count: int, ratio: float | None) -> np.ndarray:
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
            )
        )
    power = 2 if getattr(bounded, "squared_radius", None) is not None else 1
    with job.data.boundary.computing():
        last = float(bounded.size(w) / bounded.limit) ** power
    return (last or 1) * np.geomspace(ratio or 1e-2**power, 1, count)


def _weakest_fit(job: Job) -> Any:
    """The standardized coefficients at the end of the automatic grid."""
    backend = choose_backend(job)
    lams = automatic_lams(backend, 0, job.n_lams, None)
    with backend.computing():
        ends = [p.cells.coef[-1] for task in backend.tasks() for p in backend.solve(task, 0, lams)]
        coef = np.concatenate(ends, axis=-1).astype(job.data.boundary.dtype)
    if not job.standardize:
        return coef
    with job.data.boundary.computing():
        return coef * lead(NewtonBackend(job).column_scale(), coef)
