"""A sweep's results, while they are being filled in."""

import threading
from typing import Any

import numpy as np

from jaxreg._backend import Cells, Job, Paths, Task
from jaxreg._linear.assembly import as_returned
from jaxreg._sweep.scores import Score


def _blank(job: Job, kept: tuple[int, ...], every: tuple[int, ...], n_coef: int) -> Cells:
    """Room for cells along the axes ``every``, of which those along ``kept`` have coefficients."""
    data, dtype = job.data, job.data.boundary.dtype
    every += (job.n_targets,) * bool(job.n_targets)
    return Cells(
        coef=np.zeros((*kept, n_coef, *data.outputs), dtype),
        level=np.empty((*kept, *data.outputs), dtype),
        value=np.empty(every, dtype),
        residual=np.empty(every, dtype),
        status=np.empty(every, np.int32),
        steps=np.empty(every, np.int32),
    )


class Tables:
    """A sweep's results, with the axes (split, grid point, λ, ...), filled in as paths arrive."""

    def __init__(
        self, job: Job, n_kept: int, orders: np.ndarray, score: Score | None, n_coef: int
    ) -> None:
        self._job, self._orders, self._score = job, orders, score
        self._lock = threading.Lock()
        self.cells = _blank(job, (n_kept, *orders.shape), (len(job.splits), *orders.shape), n_coef)
        self.scores = np.full_like(self.cells.value, np.nan)

    def record(self, point: int, segment: slice, paths: Paths) -> None:
        job, cells, columns = self._job, paths.cells, paths.columns(self._job)
        lams, targets = self._orders[point, segment], (columns,) * bool(job.n_targets)
        place: Any = paths.split, point, lams, ..., *targets
        if cells.multiplier is not None:
            self._hold_multipliers(cells.multiplier.shape[1:])
        if job.splits[paths.split].test is None:
            cells = as_returned(job.data, cells, paths.centre, job.resolved[point], 1, columns)
        else:
            assert self._score is not None
            self.scores[place] = self._score.of(job, paths)
            cells = cells._replace(coef=None, level=None)
        for table, values in zip(self.cells, cells, strict=True):
            if values is not None:
                table[place] = values

    def part(self, point: int, task: Task) -> dict[str, np.ndarray]:
        """Views of all that ``task`` fills in at a grid point."""
        splits, targets = (slice(span.start, span.stop) for span in task)
        place = (splits, point, ..., *(targets,) * bool(self._job.n_targets))
        tables = {"scores": self.scores, **self.cells._asdict()}
        return {name: table[place] for name, table in tables.items() if table is not None}

    def restore(self, point: int, task: Task, part: dict[str, np.ndarray]) -> None:
        if "multiplier" in part:
            self._hold_multipliers(part["multiplier"].shape[2:])
        for name, view in self.part(point, task).items():
            view[...] = part.get(name, 0) if name == "multiplier" else part[name]

    def _hold_multipliers(self, shape: tuple[int, ...]) -> None:
        with self._lock:
            if self.cells.multiplier is None:
                table = np.zeros(self.cells.value.shape + shape, self.cells.value.dtype)
                self.cells = self.cells._replace(multiplier=table)


class ChosenFits:
    """A few fits on all the rows, in which each target is at its own one of ``points``."""

    def __init__(self, job: Job, points: np.ndarray, n_fits: int, n_coef: int) -> None:
        self._job, self._points = job, points
        self.cells = _blank(job, (n_fits,), (n_fits,), n_coef)

    def record(self, point: int, paths: Paths) -> None:
        job, columns = self._job, paths.columns(self._job)
        cells = as_returned(job.data, paths.cells, paths.centre, job.resolved[point], 1, columns)
        if not job.n_targets:
            self.cells = cells
            return
        for table, values in zip(self.cells, cells, strict=True):
            if table is not None:
                np.copyto(table[..., columns], values, where=self._points[columns] == point)
