"""Where ``method="auto"`` solves a job on a machine with an accelerator: wherever it ends sooner.

The host's costs are fitted to docs/benchmarks.md. The accelerator's are estimates for an H100.
"""

import enum
from typing import NamedTuple

from jaxreg._backend import Job

# Seconds on one core.
_PER_PRODUCT = 5e-11  # of two columns' entries, in a Gram matrix
_PER_GRAM_ENTRY = 3e-10  # in one fit on a Gram matrix
_PER_ENTRY = 1.2e-9  # of X, in one fit on the rows
_UNSCREENED = 0.1  # the share of a wide X that a fit reads, beyond as many columns as it has rows

_DEVICE_CORES = 100  # that an accelerator is worth, once it is busy
_PER_LAM = 5e-3  # seconds of launching kernels
_PER_BYTE = 1e-10  # seconds, between the host and the device


class Place(enum.Enum):
    """Each has the seconds that its programs take to compile."""

    HOST = 0.0
    MOMENTS_ON_DEVICE = 1.5  # and the path on the host
    DEVICE = 10.0


class Work(NamedTuple):
    """A job's size."""

    moments: float  # seconds on one core to form the Gram matrices, if it has them
    solving: float  # and for the rest
    problems: int  # that can be solved side by side
    n_lams: int
    nbytes: float  # of X
    is_on_device: bool  # whether X is there already

    @classmethod
    def of(cls, job: Job, by_moments: bool, is_ridge: bool, is_on_device: bool) -> "Work":
        X = job.data.X
        rows, features = X.shape
        outputs = job.data.n_outputs
        fits = len(job.splits) * len(job.penalties) * job.n_lams * outputs
        order = min(rows, features)
        if is_ridge:  # a decomposition for each split, and then products
            solving = _PER_PRODUCT * (10 * len(job.splits) * order**3 + fits * order * features)
        elif by_moments:
            solving = _PER_GRAM_ENTRY * fits * features**2
        else:
            solving = _PER_ENTRY * fits * X.size * min(_UNSCREENED + rows / features, 1)
        products = _PER_PRODUCT * X.size * (order + outputs) * (by_moments or is_ridge)
        return cls(
            moments=products * by_moments,
            solving=solving + products * (not by_moments),
            problems=len(job.splits) * len(job.penalties) * len(job.targets),
            n_lams=1 if is_ridge else job.n_lams * len(job.penalties),
            nbytes=X.size * X.dtype.itemsize,
            is_on_device=is_on_device,
        )


def quickest_place(work: Work, cores: int, compiled: frozenset[Place] = frozenset()) -> Place:
    """For a host of so many ``cores``. The programs of a place that is ``compiled`` are free."""
    transfer = _PER_BYTE * work.nbytes
    to_host, to_device = (transfer, 0.0) if work.is_on_device else (0.0, transfer)
    solving = work.solving / min(cores, work.problems)
    on_device = to_device + work.moments / _DEVICE_CORES + _PER_LAM
    seconds = {
        Place.HOST: to_host + work.moments / cores + solving,
        Place.MOMENTS_ON_DEVICE: on_device + solving if work.moments else float("inf"),
        Place.DEVICE: on_device + work.solving / _DEVICE_CORES + _PER_LAM * work.n_lams,
    }
    return min(seconds, key=lambda place: seconds[place] + place.value * (place not in compiled))
