"""Ridge on dense data: one decomposition serves every λ and every target."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxreg._backend import Backend, Cells, Job, Paths, Task, pieces
from jaxreg._core.arrays import namespace
from jaxreg._core.status import Status
from jaxreg._linear.closed_form.spectrum import centred_rows, solve_by_rows, status_of

MOST_TARGETS = 512
_compiled_by_rows = jax.jit(solve_by_rows)


def solve_each_at(backend: Backend, task: Task, point: int, lams: Any) -> Iterator[Paths]:
    """`Backend.solve`, where ``lams`` may have a column for each of the job's targets."""
    if lams.ndim == 1 or backend.takes_lams_by_target:
        yield from backend.solve(task, point, lams)
        return
    for target in pieces(task.targets, 1):
        yield from backend.solve(Task(task.splits, target), point, lams[:, target[0]])


def of_targets(lams: Any, targets: range) -> Any:
    return lams if lams.shape[1] == 1 else lams[:, targets.start : targets.stop]


class RidgeBackend(Backend):
    """By a QR factorization of the rows, which keeps all the digits. Its subclasses are quicker.

    From the first target that one cannot certify, it hands a task to its ``fallback``.
    """

    takes_lams_by_target = True

    def __init__(self, job: Job, fallback: Callable[[], Backend]) -> None:
        super().__init__(job)
        self._fallback = fallback
        self._on_device = job.resources.by_products
        self._flags = np.bool_(job.fit_intercept), np.bool_(job.standardize)

    def computing(self) -> contextlib.AbstractContextManager[Any]:
        return self.job.resources.in_float64() if self._on_device else np.errstate(all="ignore")

    def tasks(self) -> list[Task]:
        job = self.job
        # Each share of the targets repeats some work, so only large ones are worth it.
        # A refit has its coefficients to form, which takes far longer than a fold's scores.
        return [
            Task(range(s, s + 1), targets)
            for s, split in enumerate(job.splits)
            for shares in [job.shares if split.test is None else -(-job.shares // len(job.splits))]
            for targets in pieces(job.targets, max(-(-len(job.targets) // shares), MOST_TARGETS))
        ]

    def scales(self, point: int) -> tuple[float, float]:
        strength = self._strength(point)
        return 0.0, 10 * self._trace() / strength if strength else 0.0

    def solve(self, task: Task, point: int, lams: np.ndarray) -> Iterator[Paths]:
        """``lams`` may also have a column for each of the job's targets."""
        job = self.job
        left = task.targets
        strengths = self._placed(lams.reshape(len(lams), -1) * self._strength(point))
        for paths in self._paths(task.splits[0], task.targets, strengths):
            if job.tol > 0 and np.any(paths.cells.status != Status.CONVERGED):
                break
            job.workers.advance(paths.cells.status.size)
            left = left[len(paths.targets) :]
            yield paths
        if left:
            with (fallback := self._fallback()).computing():
                yield from solve_each_at(fallback, Task(task.splits, left), point, lams)

    def _trace(self) -> float:
        """The sum of the eigenvalues on all the rows."""
        data = self.job.data
        data.require_finite()
        X, weights = self._placed((data.X, data.weights))
        return float((centred_rows(X, weights, *self._flags)[0] ** 2).sum())

    def _paths(self, split: int, targets: range, lams: Any) -> Iterator[Paths]:
        """The solutions for ``targets``, in their order; or none, if they would lack digits."""
        job = self.job
        data = self.job.data
        data.require_finite()
        rows = data.X, self._targets(slice(None), targets), job.splits[split].weights(data)
        X, Y, weights = self._placed(rows)
        solve = _compiled_by_rows if self._on_device else solve_by_rows
        cells, _ = solve(X, Y, weights, of_targets(lams, targets), *self._flags, job.tol)
        yield Paths.of_targets(job, split, targets, cells, None)

    def _width(self, entries: int, most: int = MOST_TARGETS) -> int:
        """How many targets to take at once: ``most`` suit a CPU's cache, and a device wants all."""
        return self.job.fitting(entries, len(self.job.targets) if self._on_device else most)

    def _cells(self, value: Any, residual: Any) -> Cells:
        """Cells that lack only their coefficients."""
        status = status_of(residual, self.job.tol)
        return Cells(None, None, value, residual, status, namespace(status).zeros_like(status))

    def _targets(self, rows: Any, targets: range) -> Any:
        """Part of y less the offset, with a column for each target. It may be a view of y."""
        data = self.job.data
        part = (rows, slice(targets.start, targets.stop))
        y, offset = (v if v.ndim == 2 else v[:, None] for v in (data.y, data.offset))
        return np.subtract(y[part], offset[part], dtype=float) if data.has_offset else y[part]

    def _placed(self, tree: Any) -> Any:
        """In float64, on the device or the host. Float32 would prove too few digits."""
        place: Any = jax.numpy.asarray if self._on_device else np.asarray
        return jax.tree.map(lambda values: place(values).astype(float, copy=False), tree)

    def _strength(self, point: int) -> float:
        return sum(float(term.strength) for term in self.job.penalties[point]._terms)
