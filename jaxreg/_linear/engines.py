"""The choice of engine."""

import functools
import threading
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from jaxreg import losses
from jaxreg._backend import Backend, Cells, Job, Task
from jaxreg._core.arrays import Numbers
from jaxreg._core.workers import Workers
from jaxreg._data.dataset import Dataset
from jaxreg._kernels.backend import KernelBackend
from jaxreg._kernels.matrix import Basis
from jaxreg._linear.assembly import as_returned
from jaxreg._linear.called import CalledBackend
from jaxreg._linear.closed_form.backend import RidgeBackend, solve_each_at
from jaxreg._linear.closed_form.dual import DualRidgeBackend, KernelRidgeBackend
from jaxreg._linear.closed_form.gram import GramRidgeBackend
from jaxreg._linear.closed_form.traced import TracedRidgeBackend
from jaxreg._linear.problem import Settings, is_least_squares, make_job
from jaxreg._native.adapter import has_loss
from jaxreg._native.backend import GramBackend, RowsBackend
from jaxreg._native.library import core
from jaxreg._native.structure import has_structure, is_form
from jaxreg._newton.backend import LanesBackend
from jaxreg._newton.gram_backend import BatchedGramBackend
from jaxreg._newton.traced import TracedBackend
from jaxreg._penalties.elementwise import is_plain_ridge
from jaxreg._penalties.penalty import Penalty

_LARGEST_GRAM = 2048  # features
_LARGEST_SPECTRUM = 4096


def choose_backend(job: Job) -> Backend:
    """The backend for a job. Nothing else chooses an engine."""
    if job.kernel is not None:
        by_pairs = KernelBackend(job)
        return KernelRidgeBackend(by_pairs) if KernelRidgeBackend.serves(job) else by_pairs

    data = job.data
    rows, features = data.X.shape
    is_tall = features <= max(rows, 64)
    is_quadratic = is_least_squares(data) and job.solver is None
    is_ridge = is_quadratic and all(map(is_plain_ridge, job.penalties))
    is_elementwise = all(each.is_elementwise for each in job.resolved)
    has_gram = is_quadratic and is_tall and features <= _LARGEST_GRAM and job.start is None
    is_sweep = job.n_lams * len(job.splits) > 1
    is_native = _suits_the_core(job)

    if data.boundary.traced:
        if job.keeps_all_digits or (is_ridge and (job.n_targets or not data.outputs)):
            return TracedRidgeBackend(job)
        if job.resources.by_coordinates and is_native:
            return CalledBackend(job, solve_lone)
        by_gram = has_gram and is_elementwise and is_sweep and job.resolved[0].is_convex
        return TracedBackend(job, by_gram)

    on_rows = _once(RowsBackend if is_native and job.is_held else LanesBackend, job)
    if job.keeps_all_digits:
        return RidgeBackend(job, on_rows)
    if is_ridge and min(rows, features) <= _LARGEST_SPECTRUM and (is_tall or job.is_held):
        fallback = _once(lambda job: RidgeBackend(job, on_rows), job) if job.is_held else on_rows
        return (GramRidgeBackend if is_tall else DualRidgeBackend)(job, fallback)
    if has_gram and is_native and (is_elementwise or not data.outputs):
        if is_sweep or len(job.targets) * len(job.penalties) > 1 or not job.is_held:
            return GramBackend(job, on_rows)
    elif has_gram and is_elementwise and (is_sweep or not job.is_held):
        return BatchedGramBackend(job, on_rows)
    return on_rows()


def _suits_the_core(job: Job) -> bool:
    """Whether the native engine is wanted on the job's devices, can solve it, and was built."""
    data = job.data
    if job.solver is not None or job.resources.by_products or len(job.resources.devices) > 1:
        return False
    if data.boundary.traced:  # a callback cannot call JAX in turn, and gives no multipliers
        is_plain = (
            data.is_dense and data.loss._is_built_in and not isinstance(data.loss, losses.Cox)
        )
        is_served = is_plain and len(job.splits) == 1 and is_form(job.resolved[0])
    else:
        is_served = has_loss(data.loss) and all(map(has_structure, job.resolved))
    return is_served and core() is not None


def _once(make: Callable[[Job], Backend], job: Job) -> Callable[[], Backend]:
    """A fallback copies X, so it is made only when a thread first needs it."""
    lock = threading.Lock()
    cached = functools.cache(lambda: make(job))

    def get() -> Backend:
        with lock:
            return cached()

    return get


class LonePath(NamedTuple):
    cells: Cells  # as they are returned, with λ first
    basis: Basis | None
    tol: Numbers


def solve_lone(
    data: Dataset,
    penalty: Penalty,
    settings: Settings,
    lams: Numbers | None = None,
    start: Numbers | None = None,
) -> LonePath:
    """One penalty's path on all the rows, by default at λ = 1.

    ``lams`` may have a column for each independent target.
    """
    lams = np.ones(1) if lams is None else lams
    with Workers() as workers:
        job = make_job(data, [penalty], settings, workers, n_lams=len(lams), start=start)
        backend = choose_backend(job)

        def work(task: Task) -> list[Cells]:
            return [
                as_returned(data, paths.cells, paths.centre, job.resolved[0], 1, paths.columns(job))
                for paths in solve_each_at(backend, task, 0, lams)
            ]

        parts = [cells for each in backend.run(work, backend.tasks()) for cells in each]
    if len(parts) > 1:
        parts = [jax.tree.map(lambda *each: np.concatenate(each, axis=-1), *parts)]
    return LonePath(parts[0], backend.basis, job.tol)
