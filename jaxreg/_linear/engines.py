"""The choice of engine."""

import functools
import threading
from collections.abc import Callable
from typing import Any

from jaxreg import losses
from jaxreg._backend import Backend, Job
from jaxreg._kernels.backend import KernelBackend
from jaxreg._linear.closed_form.backend import RidgeBackend
from jaxreg._linear.closed_form.dual import DualRidgeBackend, KernelRidgeBackend
from jaxreg._linear.closed_form.gram import GramRidgeBackend
from jaxreg._linear.cox import CoxBackend
from jaxreg._native.adapter import has_loss
from jaxreg._native.backend import GramBackend, RowsBackend
from jaxreg._native.library import core
from jaxreg._native.structure import has_structure, is_form
from jaxreg._newton.backend import NewtonBackend
from jaxreg._newton.gram_backend import BatchedGramBackend
from jaxreg._newton.splitting.backend import SplitBackend
from jaxreg._penalties.elementwise import is_plain_ridge

_LARGEST_GRAM = 2048
_LARGEST_SPECTRUM = 4096


def choose_backend(job: Job, kernel: Any = None, is_closed_form: bool = False) -> Backend:
    """The backend for a job. ``is_closed_form`` asks for ridge on the rows, whatever their size."""
    if kernel is not None:
        backend = KernelBackend(job, kernel)
        return KernelRidgeBackend(backend) if KernelRidgeBackend.serves(job) else backend
    data, (rows, features) = job.data, job.data.X.shape
    is_held = not (data.is_shared or data.streams(job.resources.memory))
    on_core = is_native(job)
    if data.loss._couples_rows and not (is_held and on_core):
        return CoxBackend(job, choose_backend)
    if any(each.splits for each in job.resolved) and not (is_held and on_core):
        if data.streams(job.resources.memory):
            raise ValueError(
                f"a penalty with no exact prox needs all {data.X.nbytes:,} bytes of X in memory; "
                "raise memory to that"
            )
        with data.boundary.computing():
            return SplitBackend(job)
    is_quadratic = type(data.loss) is losses.Squared and data.is_dense
    is_quadratic &= data.target_weights is None  # or no two targets would share a decomposition
    is_tall = features <= max(rows, 64)
    problems = len(job.splits) * len(job.targets) * len(job.penalties) * job.n_lams

    def on_rows() -> Backend:
        if is_held and on_core:
            return RowsBackend(job)
        with data.boundary.computing():
            return NewtonBackend(job)

    has_spectrum = min(rows, features) <= _LARGEST_SPECTRUM and (is_tall or is_held)
    is_ridge = is_quadratic and has_spectrum and all(map(is_plain_ridge, job.penalties))
    if is_closed_form:
        return RidgeBackend(job, _once(on_rows))
    if is_ridge:
        fallback = _once(
            functools.partial(RidgeBackend, job, _once(on_rows)) if is_held else on_rows
        )
        if is_tall:
            return GramRidgeBackend(job, fallback, is_held)
        return DualRidgeBackend(job, fallback)
    has_gram = is_quadratic and is_tall and features <= _LARGEST_GRAM and job.start is None
    is_elementwise = all(each.is_elementwise for each in job.resolved)
    if has_gram and on_core and (is_elementwise or not data.outputs):
        if problems > 1 or not is_held:
            return GramBackend(job, _once(on_rows))
    elif has_gram and is_elementwise and (job.n_lams > 1 or len(job.splits) > 1 or not is_held):
        return BatchedGramBackend(job, _once(on_rows))
    return on_rows()


def is_native(job: Job) -> bool:
    """Whether the native engine is wanted for a job's device, has its penalties, and was built."""
    is_here = not job.resources.by_products and len(job.resources.devices) <= 1
    is_here |= job.data.loss._couples_rows  # for which JAX has only first-order steps
    # A callback cannot call JAX in turn, and it gives no multipliers for the derivatives.
    has_penalty = is_form if job.data.boundary.traced else has_structure
    is_served = has_loss(job.data.loss) and all(map(has_penalty, job.resolved))
    return is_here and is_served and core() is not None


def _once(make: Callable[[], Backend]) -> Callable[[], Backend]:
    """A fallback copies X, so it is made only when a thread first needs it."""
    lock, cached = threading.Lock(), functools.cache(make)

    def get() -> Backend:
        with lock:
            return cached()

    return get
