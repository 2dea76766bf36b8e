"""The choice of engine."""

import dataclasses
import threading
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from jaxreg import losses
from jaxreg._backend import Backend, Cells, Job, Task
from jaxreg._core import xla
from jaxreg._core.arrays import Numbers
from jaxreg._core.workers import Workers
from jaxreg._data.dataset import Dataset
from jaxreg._kernels.backend import KernelBackend
from jaxreg._linear.assembly import as_returned
from jaxreg._linear.called import CalledBackend
from jaxreg._linear.closed_form.backend import RidgeBackend, solve_each_at
from jaxreg._linear.closed_form.dual import DualRidgeBackend, KernelRidgeBackend
from jaxreg._linear.closed_form.gram import GramRidgeBackend
from jaxreg._linear.closed_form.traced import TracedRidgeBackend
from jaxreg._linear.placement import Place, Work, quickest_place
from jaxreg._linear.problem import Settings, is_least_squares, make_job
from jaxreg._native.adapter import has_loss
from jaxreg._native.backend import GramBackend, OperatorBackend, RowsBackend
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
    data = job.data
    method = job.resources.method
    if data.is_operator:
        _check_for_operator(job)
        return OperatorBackend(job)
    if job.kernel is not None:
        by_pairs = KernelBackend(job)
        if KernelRidgeBackend.serves(job):
            return KernelRidgeBackend(_placed(job, by_moments=False, is_ridge=True), by_pairs)
        if method == "products":
            raise ValueError(
                "with a kernel, method='products' serves only the squared loss, on a kernel matrix "
                "that fits memory; use method='auto'"
            )
        return by_pairs

    rows, features = data.X.shape
    is_tall = features <= max(rows, 64)
    is_quadratic = is_least_squares(data) and job.solver is None
    is_ridge = is_quadratic and all(map(is_plain_ridge, job.penalties))
    is_elementwise = job.is_elementwise
    has_gram = is_quadratic and is_tall and features <= _LARGEST_GRAM and job.start is None
    is_sweep = job.n_lams * len(job.splits) > 1

    if data.boundary.traced:
        if method == "coordinates":
            _require_core(job)
            return CalledBackend(job, solve_lone)
        job = dataclasses.replace(job, resources=job.resources.for_jax())
        if job.keeps_all_digits or (is_ridge and (job.n_targets or not data.outputs)):
            return TracedRidgeBackend(job)
        by_gram = has_gram and is_elementwise and is_sweep and job.resolved[0].is_convex
        return TracedBackend(job, by_gram)

    has_spectrum = (
        is_ridge and min(rows, features) <= _LARGEST_SPECTRUM and (is_tall or job.is_held)
    )
    by_moments = is_tall if has_spectrum else has_gram and (is_elementwise or not data.outputs)
    job = _placed(
        job, by_moments and not job.keeps_all_digits, has_spectrum or job.keeps_all_digits
    )
    is_native = not (job.resources.by_products or _lack_of_core(job))
    on_rows = _once(RowsBackend if is_native and job.is_held else _on_lanes, job)
    if job.keeps_all_digits:
        return RidgeBackend(job, on_rows)
    if has_spectrum:
        fallback = _once(lambda job: RidgeBackend(job, on_rows), job) if job.is_held else on_rows
        return (GramRidgeBackend if is_tall else DualRidgeBackend)(job, fallback)
    if by_moments and is_native:
        is_many = is_sweep or len(job.targets) * len(job.penalties) > 1
        if is_many or job.resources.moments_on_device or not job.is_held:
            return GramBackend(job, on_rows)
    elif has_gram and is_elementwise and (is_sweep or not job.is_held) and method != "coordinates":
        return BatchedGramBackend(job, on_rows)
    return on_rows()


def _placed(job: Job, by_moments: bool, is_ridge: bool) -> Job:
    """The job with the resources of where it will run, and with X there."""
    resources = job.resources
    X = job.data.X
    may_leave = xla.may_have_accelerator() or resources.devices
    if resources.method == "coordinates" or not may_leave:
        return job
    shapes = X.shape, job.data.offset.shape, job.tol.dtype, len(job.splits)
    kind = shapes, type(job.data.loss), jax.tree.structure(job.penalties[0])
    place = Place.DEVICE
    can_stay = (is_ridge or not _lack_of_core(job)) and (job.is_held or by_moments)
    if can_stay and resources.method == "auto" and len(resources.devices) <= 1:
        work = Work.of(job, by_moments, is_ridge, is_on_device=isinstance(X, jax.Array))
        compiled = frozenset(each for each in Place if (each, kind) in xla.compiled)
        place = quickest_place(work, job.workers.cores, compiled)
        place = Place.HOST if isinstance(job.data.loss, losses.Ordinal) else place
    if place is Place.HOST or not resources.for_jax().is_accelerated:
        is_fetched = isinstance(X, jax.Array) and not resources.by_products
        data = dataclasses.replace(job.data, X=np.asarray(X)) if is_fetched else job.data
        return dataclasses.replace(job, data=data)
    xla.compiled.add((place, kind))
    if place is Place.DEVICE:
        return dataclasses.replace(job, resources=resources.for_jax())
    return dataclasses.replace(
        job, resources=dataclasses.replace(resources, moments_on_device=True)
    )


def _on_lanes(job: Job) -> Backend:
    if job.resources.method == "coordinates":
        _require_core(job)
        raise ValueError(
            "method='coordinates' needs all of X in memory for this job; raise memory to its "
            f"{job.data.X.nbytes:,} bytes, or use method='auto'"
        )
    return LanesBackend(job)


def _check_for_operator(job: Job) -> None:
    if job.standardize:
        job.data.require_columns("standardize=True")
    if job.kernel is not None:
        job.data.require_columns("a kernel")
    if job.data.boundary.traced:
        lack: str | None = "call it under jit, grad or vmap"
    elif job.resources.method == "products":
        lack = "serve method='products'"
    else:
        lack = _lack_of_core(job)
    if lack:
        raise TypeError(
            f"X is an operator, which only the native engine takes, and that cannot {lack}. "
            "Pass a matrix, or write the products in JAX and use jr.minimize"
        )


def _require_core(job: Job) -> None:
    if lack := _lack_of_core(job):
        raise ValueError(f"method='coordinates' cannot {lack}; use method='auto'")


def _lack_of_core(job: Job) -> str | None:
    """What the job needs that the native engine cannot do, if anything."""
    data = job.data
    lacks = {
        "run a solver": job.solver is not None,
        "use several devices": len(job.resources.devices) > 1,
        "take this loss": not has_loss(data.loss),
        "take a nonconvex prox of your own": not all(map(has_structure, job.resolved)),
    }
    if data.boundary.traced:  # a callback cannot call JAX in turn, and gives no multipliers
        is_plain = data.loss._is_built_in and not data.loss._couples_rows
        lacks |= {
            "be traced with folds or resamples": len(job.splits) > 1,
            "be traced with a sparse X": not data.is_dense,
            "be traced with the Cox or the ordinal loss, or one of your own": not is_plain,
            "be traced with any penalty but elementwise terms and groups": not is_form(
                job.resolved[0]
            ),
        }
    for lack, holds in lacks.items():
        if holds:
            return lack
    return None if core() else "run without the compiled core"


def _once(make: Callable[[Job], Backend], job: Job) -> Callable[[], Backend]:
    """A fallback copies X, so it is made only when a thread first needs it."""
    lock = threading.Lock()
    made: list[Backend] = []

    def get() -> Backend:
        with lock:
            made[:] = made or [make(job)]
            return made[0]

    return get


class LonePath(NamedTuple):
    cells: Cells  # as they are returned, with λ first
    backend: Backend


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
    lams = np.array([1.0]) if lams is None else lams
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
    return LonePath(parts[0], backend)
