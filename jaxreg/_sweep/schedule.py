"""A sweep as tasks for a backend, which fill tables on the host."""

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from jaxreg import losses
from jaxreg._backend import Backend, Cells, Job, Paths, Task
from jaxreg._linear.closed_form.backend import RidgeBackend
from jaxreg._linear.engines import choose_backend
from jaxreg._linear.problem import step_limit
from jaxreg._linear.scores import Score
from jaxreg._newton.backend import NewtonBackend
from jaxreg._sweep.checkpoint import Checkpoint, fingerprints
from jaxreg._sweep.lams import automatic_lams
from jaxreg._sweep.plan import Options, Plan
from jaxreg._sweep.relaxed import RelaxedBackend
from jaxreg._sweep.tables import ChosenFits, Tables


class Schedule:
    """It settles the backend and the λ, which have the axes (grid point, λ)."""

    def __init__(self, job: Job, plan: Plan, options: Options, score: Score | None) -> None:
        self._job, self._plan, self._score, data = job, plan, score, job.data
        self._checkpoint = checkpoint = None
        if options.checkpoint is not None:
            asked = (plan.n_lams, plan.ratio) if plan.given is None else plan.given
            steps = step_limit(options.max_steps, data.loss)
            marks = functools.partial(fingerprints, job, asked, steps, score, options)
            self._checkpoint = checkpoint = Checkpoint(options.checkpoint, marks, data.is_shared)
        judge = (
            RelaxedBackend(job, plan.mixes) if plan.mixes else choose_backend(job, options.kernel)
        )
        self._backend = judge
        self.basis = self._backend.basis
        # With a kink λmax depends on the solver, and the first release had only the JAX engine.
        is_kinked = isinstance(data.loss, losses._Kinked) and options.kernel is None
        is_old = bool(checkpoint and checkpoint.is_of_first_release)
        if is_old and is_kinked:
            with data.boundary.computing():
                judge = NewtonBackend(job)

        def lams_at(point: int) -> Any:
            if plan.given is not None:
                return plan.given
            return automatic_lams(judge, point, plan.n_lams, plan.ratio, is_old)

        def choose_lams() -> np.ndarray:
            return np.stack([lams_at(point) for point in range(len(job.penalties))])

        self.lams = checkpoint.lams(choose_lams) if checkpoint else choose_lams()
        self.lams = self.lams.repeat(plan.n_mixes, axis=1)
        self._orders = np.argsort(-plan.strengths(self.lams), axis=1, kind="stable")

    def solve(self, keep_path: bool, keep: bool) -> Tables:
        """Cells and scores, with the axes (split, grid point, λ, ...).

        Without ``keep_path`` only the folds are solved, and the first split's entries are blank.
        """
        job, backend, checkpoint = self._job, self._backend, self._checkpoint
        n_kept, first = (len(self._plan.kept), 0) if keep_path else (0, 1)
        tables = Tables(job, n_kept, self._orders, self._score, self._plan.n_coef, keep)
        tasks = [Task(range(max(s.start, first), s.stop), t) for s, t in backend.tasks()]
        chunks = list(itertools.product(range(len(self.lams)), (t for t in tasks if t.splits)))
        if checkpoint:
            n_cells = sum(len(s) * len(t) for _, (s, t) in chunks)
            chunks = checkpoint.resume(tables, chunks)
            job.workers.advance(
                self.lams.shape[1] * (n_cells - sum(len(s) * len(t) for _, (s, t) in chunks))
            )

        def work(item: tuple[tuple[int, Task], slice]) -> None:
            (point, task), segment = item
            for paths in backend.solve(task, point, self.lams[point, self._orders[point, segment]]):
                tables.record(point, segment, paths)
            if checkpoint:
                checkpoint.keep(tables, point, task)

        items = itertools.product(chunks, backend.segments)
        if checkpoint:
            _run_gently(backend, work, items)
        else:
            backend.run(work, items)
        return tables

    def refit(self, points: np.ndarray, indices: np.ndarray) -> Cells:
        """The fits on all the rows, at each target's grid point and at its ``indices`` of λ.

        ``indices`` has the shape (fits, targets), and the cells have the fits first.
        """
        job, backend = self._job, self._backend
        fits = ChosenFits(job, points, len(indices), self._plan.n_coef)
        stages = np.argsort(self._orders, axis=1)[points, indices]  # their places along the path
        is_closed_form = isinstance(backend, RidgeBackend)

        def work(chunk: tuple[int, Task]) -> int:
            point, task = chunk
            if is_closed_form:
                for paths in backend.solve(task, point, self.lams[point, indices]):
                    fits.record(point, paths)
                return len(indices) * len(task.targets)
            # The path is followed as far as it is needed, for its warm starts.
            needed = self._orders[point, : stages[:, points == point].max() + 1]
            for paths in backend.solve(task, point, self.lams[point, needed]):
                fits.record(point, _at(paths, np.minimum(stages, len(needed) - 1), job))
            return len(needed) * len(task.targets)

        tasks = [Task(range(1), t) for splits, t in backend.tasks() if splits.start == 0]
        chunks = [(p, task) for task in tasks for p in np.unique(points[task.targets]).tolist()]
        n_solved = sum(backend.run(work, chunks))
        job.workers.advance(max(self.lams.size * len(job.targets) - n_solved, 0))
        return fits.cells


def _run_gently(backend: Backend, work: Callable[[Any], None], items: Iterable[Any]) -> None:
    """`Backend.run`, where running out of memory lets the items that have begun come to an end."""
    errors: list[MemoryError] = []

    def attempt(item: Any) -> None:
        try:
            with backend.computing():  # which turns XLA's error into a MemoryError
                if not errors:
                    work(item)
        except MemoryError as error:
            errors.append(error)

    backend.run(attempt, items)
    if errors:
        raise errors[0]


def _at(paths: Paths, stages: np.ndarray, job: Job) -> Paths:
    """``paths`` at some of its λ, which ``stages`` gives for each of the job's targets."""

    def pick(values: Any) -> Any:
        if not job.n_targets:
            return values[stages[:, 0]]
        own = np.expand_dims(stages[:, paths.targets], tuple(range(1, values.ndim - 1)))
        return np.take_along_axis(values, own, axis=0)

    return paths._replace(cells=Cells(*(v if v is None else pick(v) for v in paths.cells)))
