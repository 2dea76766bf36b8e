"""A sweep as tasks for a backend, which fill tables on the host."""

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from jaxreg import losses
from jaxreg._backend import Backend, Cells, Job, Paths, Task
from jaxreg._core.boundary import warn
from jaxreg._core.processes import from_each
from jaxreg._core.resources import require_room
from jaxreg._linear.engines import choose_backend
from jaxreg._linear.lams import Scales, automatic_lams
from jaxreg._linear.scores import Score, fold_weights
from jaxreg._migrations import FirstScales
from jaxreg._sweep.checkpoint import Checkpoint, fingerprints
from jaxreg._sweep.choice import fold_mean
from jaxreg._sweep.extension import Extension, as_errors, has_failed, keeps_falling, next_extension
from jaxreg._sweep.plan import Options, Plan
from jaxreg._sweep.relaxed import RelaxedBackend
from jaxreg._sweep.tables import ChosenFits, Tables

_FEWEST_TO_JUDGE = 10  # λ, for a word on the user's own lam_ratio


class Schedule:
    """It settles the backend and the λ, which have the axes (grid point, λ)."""

    def __init__(self, job: Job, plan: Plan, options: Options, score: Score | None) -> None:
        self._job = job
        self._plan = plan
        self._options = options
        self._score = score
        self._checkpoint = checkpoint = None
        if options.checkpoint is not None:
            marks = functools.partial(fingerprints, job, plan, score, options)
            self._checkpoint = checkpoint = Checkpoint(
                options.checkpoint, marks, job.data.is_shared
            )
        self._backend = RelaxedBackend(job, plan.mixes) if plan.mixes else choose_backend(job)
        self.basis = self._backend.basis
        self.engine = self._backend.engine
        kind = FirstScales if checkpoint and checkpoint.is_of_first_release else Scales
        self._scales = [kind(self._backend, point) for point in range(len(job.penalties))]

        def choose_lams() -> np.ndarray:
            if plan.given is not None:
                return np.stack([plan.given] * len(self._scales))
            return np.stack(
                [automatic_lams(each, plan.n_lams, plan.ratio) for each in self._scales]
            )

        self.lams = checkpoint.lams(choose_lams) if checkpoint else choose_lams()
        self.lams = self.lams.repeat(plan.n_mixes, axis=1)
        is_of_counts = isinstance(job.data.loss, losses.NegativeBinomial)
        if checkpoint and is_of_counts and score == Score("deviance"):
            checkpoint.reseal("the whole likelihood")  # older scores lack its terms in θ

    def solve(self) -> Tables:
        """Cells and scores, with the axes (split, grid point, λ, ...).

        Without ``keep_path`` only the folds are solved, and the first split's entries are blank.
        An automatic grid grows until the folds' best λ lies within it.
        """
        job = self._job
        tables = self._solve_at(self.lams, self._checkpoint)
        while extension := self._next_extension(tables):
            lams = extension.lams.repeat(self._plan.n_mixes, axis=1)
            self.lams = extension.join(self.lams, lams, 1)
            size = tables.nbytes * self.lams.shape[1] / tables.scores.shape[2]
            remedy = "ask for fewer λ, or pass keep_path=False or standardize=True"
            require_room("the result on a grid that reaches the best λ", size, np.uint8, remedy)
            job.workers.expect(lams.size * len(job.splits) * len(job.targets))
            name = f"{'before' if extension.is_first else 'after'}-{self.lams.shape[1]}"
            checkpoint = self._checkpoint and self._checkpoint.part(name, lams.shape[1])
            tables.extend(self._solve_at(lams, checkpoint), extension)
        if tables.held_out is not None:
            tables.held_out[:, :, list(job.data.stand_ins)] = np.nan
        return tables

    def _next_extension(self, tables: Tables) -> Extension | None:
        job = self._job
        plan = self._plan
        if self._score is None or plan.given is not None:
            return None
        errors = self._errors(tables, self._score)
        if plan.ratio is not None:
            is_fine = plan.n_lams >= _FEWEST_TO_JUDGE and not plan.sweeps_bound
            if is_fine and keeps_falling(job.data, errors, plan.n_lams, margin=1):
                warn(
                    "the score is still improving at the last λ; without lam_ratio, the grid would "
                    "go on to the best",
                    UserWarning,
                )
            return None
        if job.data.is_shared:  # every process must come to the same end
            errors = from_each(lambda: errors)[0]
        return next_extension(job, self._scales, self.lams[:, :: plan.n_mixes], errors, plan.n_lams)

    def _errors(self, tables: Tables, score: Score) -> np.ndarray:
        """The folds' mean, with the axes (grid point and γ, λ, target); NaN where a fit failed."""
        job = self._job
        plan = self._plan
        folds = slice(len(self._plan.kept), None)
        weights = fold_weights(job.data, job.splits[folds], bool(job.n_targets))
        errors = as_errors(fold_mean(tables.scores[folds], weights).astype(float), score.sign)
        errors[has_failed(tables.cells.status[folds]).any(axis=0) | np.isinf(errors)] = np.nan
        errors = errors.reshape(len(errors), -1, plan.n_mixes, len(job.targets)).swapaxes(1, 2)
        return errors.reshape(-1, *errors.shape[2:])

    def _orders(self, lams: np.ndarray) -> np.ndarray:
        """The places of each grid point's λ, from the most regularizing to the least."""
        return np.argsort(-self._plan.strengths(lams), axis=1, kind="stable")

    def _solve_at(self, lams: np.ndarray, checkpoint: Checkpoint | None) -> Tables:
        job = self._job
        backend = self._backend
        orders = self._orders(lams)
        n_kept = job.n_kept if self._options.keep_path else 0
        tables = Tables(
            job, n_kept, lams, orders, self._score, self._plan.n_coef, self._options.keep
        )
        chunks = list(itertools.product(range(len(lams)), tasks_from(backend, 0 if n_kept else 1)))
        if checkpoint:
            n_cells = sum(len(s) * len(t) for _, (s, t) in chunks)
            chunks = checkpoint.resume(tables, chunks)
            job.workers.advance(
                lams.shape[1] * (n_cells - sum(len(s) * len(t) for _, (s, t) in chunks))
            )

        def work(item: tuple[tuple[int, Task], slice]) -> None:
            (point, task), segment = item
            own = lams[point, orders[point, segment]]
            solved = backend.fill(task, point, own, tables.room(point, segment))
            # A lone task leaves the other threads free to score the paths that came together.
            while batch := list(itertools.islice(solved, backend.together)):
                backend.run(functools.partial(tables.record, point, segment), batch)
            if checkpoint:
                checkpoint.keep(tables, point, task)

        segments = [segment for segment in backend.segments if orders[0, segment].size]
        items = itertools.product(chunks, segments)
        if checkpoint:
            _run_gently(backend, work, items)
        else:
            backend.run(work, items)
        return tables

    def refit(self, points: np.ndarray, indices: np.ndarray) -> Cells:
        """The fits on all the rows, at each target's grid point and at its ``indices`` of λ.

        ``indices`` has the shape (fits, targets), and the cells have the fits first.
        """
        job = self._job
        backend = self._backend
        fits = ChosenFits(job, points, len(indices), self._plan.n_coef)
        orders = self._orders(self.lams)
        stages = np.argsort(orders, axis=1)[points, indices]  # their places along the path

        def work(chunk: tuple[int, Task]) -> int:
            point, task = chunk
            if backend.takes_lams_by_target:
                for paths in backend.solve(task, point, self.lams[point, indices]):
                    fits.record(point, paths)
                return len(indices) * len(task.targets)
            # The path is followed as far as it is needed, for its warm starts.
            needed = orders[point, : stages[:, points == point].max() + 1]
            for paths in backend.solve(task, point, self.lams[point, needed]):
                fits.record(point, _at(paths, np.minimum(stages, len(needed) - 1), job))
            return len(needed) * len(task.targets)

        tasks = [Task(range(1), t) for splits, t in backend.tasks() if splits.start == 0]
        chunks = [(p, task) for task in tasks for p in np.unique(points[task.targets]).tolist()]
        n_solved = sum(backend.run(work, chunks))
        job.workers.advance(max(self.lams.size * len(job.targets) - n_solved, 0))
        return fits.cells


def tasks_from(backend: Backend, first: int) -> list[Task]:
    """The backend's tasks, without the splits before the ``first``."""
    tasks = (Task(range(max(s.start, first), s.stop), t) for s, t in backend.tasks())
    return [task for task in tasks if task.splits]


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

    def pick(values: np.ndarray) -> Any:
        if not job.n_targets:
            return values[stages[:, 0]]
        own = np.expand_dims(stages[:, paths.targets], tuple(range(1, values.ndim - 1)))
        return np.take_along_axis(values, own, axis=0)

    return paths._replace(cells=paths.cells.map(pick))
