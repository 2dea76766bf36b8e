"""The JAX engine's backend: any loss, design and penalty, on batches of lanes."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator

import jax
import numpy as np
from jax import Array

from jaxreg._backend import Backend, Cells, Job, Paths, PureScore, Task, grid_of, padded, pieces
from jaxreg._designs.sharded import Shards
from jaxreg._newton.held_out import HeldOutRows, SplitRows, lane_scores
from jaxreg._newton.lanes import Model, build_lanes
from jaxreg._newton.method import Control, Method
from jaxreg._newton.path import method_for, solve_path
from jaxreg._newton.sizes import entries_per_lane

_MOST_LANES = 32  # on a CPU, where they take turns


class LanesBackend(Backend):
    uses_xla = True

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        data = job.data
        devices = job.resources.devices
        rows, features = data.X.shape
        n_problems = len(job.splits) * len(job.targets)
        is_by_row = not data.loss._couples_rows
        # Splitting rows costs a sum over the devices in each product, and splitting problems
        # costs a copy of X on each.
        is_tall = len(devices) > 1 and data.is_dense and rows > features and is_by_row
        is_large = rows * features * data.boundary.dtype.itemsize > job.resources.memory
        self.is_collective |= is_tall and (is_large or n_problems < len(devices))
        self._shards = Shards.of(data.X, devices) if self.is_collective else None
        with job.computing():
            self._model = Model.of(job, self._shards)
        self._copy_on = functools.cache(functools.partial(jax.device_put, self._model))

        outputs = data.n_outputs // len(job.targets)
        entries = entries_per_lane(self._model, outputs, job.n_lams)
        is_on_device = job.resources.by_products and job.is_held and not self._shards
        has_folds = job.splits[-1].test is not None
        self._rows = SplitRows.of(job) if has_folds and is_on_device and is_by_row else None
        if self._rows and job.score is None:  # the predictors go to the host
            entries += job.n_lams * self._rows.tests.shape[1] * outputs
        # Lanes that take turns on all the devices, or at one file, had better go together.
        is_joint = self.is_collective or not job.is_held
        fair = -(-n_problems // (job.shares // job.units if is_joint else job.shares))
        most = job.fitting(entries, fair if job.resources.by_products else min(fair, _MOST_LANES))
        most = 1 if any(each.splits for each in job.resolved) else most  # those gain nothing
        self._splits = pieces(range(len(job.splits)), most)
        self._targets = pieces(job.targets, most // len(self._splits[0]))
        self._n_lanes = len(self._splits[0]) * len(self._targets[0])

    def tasks(self) -> list[Task]:
        return grid_of(self._splits, self._targets)

    def scales(self, point: int) -> tuple[float, float]:
        lam_max, stiff = np.max([each.scales() for each in self.on_all_rows(point)], axis=0)
        return lam_max, stiff

    def on_all_rows(self, point: int) -> Iterator[Method]:
        """The batches that hold every target's fit on all the rows."""
        for targets in pieces(self.job.targets, self._n_lanes):
            yield self._method(Task(range(1), targets), point)

    def solve(self, task: Task, point: int, lams: np.ndarray) -> Iterator[Paths]:
        for targets in pieces(task.targets, self._n_lanes // len(task.splits)):
            yield from self._solve(Task(task.splits, targets), point, lams)

    def _pairs(self, task: Task) -> tuple[np.ndarray, np.ndarray | None]:
        """Each lane's split, and its target if they are independent."""
        splits, targets = padded(list(itertools.product(*task)), self._n_lanes).T
        return splits, targets if self.job.n_targets else None

    def _method(self, task: Task, point: int) -> Method:
        """The lanes of a task, on this thread's device."""
        job = self.job
        data = job.data
        model = self._model
        splits, targets = self._pairs(task)
        columns = [None] * len(splits) if targets is None else targets
        weights = [job.splits[s].weights(data, t) for s, t in zip(splits, columns, strict=True)]
        if shards := self._shards:
            weights = [shards.spread(each, is_weight=True) for each in weights]
            data = dataclasses.replace(
                data, y=shards.spread(data.y), offset=shards.spread(data.offset)
            )
        elif len(job.workers.devices) > 1:
            model = self._copy_on(jax.config.jax_default_device)
        penalty = job.penalties[point]
        lanes = build_lanes(model, data, penalty, np.stack(weights), targets, job.sweeps_bound)
        return method_for(model, lanes, Control.of(job, point), job.workers.check)

    def _solve(self, task: Task, point: int, lams: np.ndarray) -> Iterator[Paths]:
        job = self.job
        method = self._method(task, point)
        splits, targets = self._pairs(task)
        count = len(task.targets)
        report = functools.partial(job.workers.advance, len(task.splits) * count)
        cells = solve_path(method, lams, job.start_of(targets), report).cells
        scores = None
        if self._rows:
            held_out = self._rows.held_out(splits, targets)
            scores = np.asarray(_path_scores(method.model, held_out, job.score, cells))
        for i, split in enumerate(task.splits):

            def own(values: np.ndarray, first: int = i * count) -> np.ndarray:
                part = values[:, first : first + count]
                return np.moveaxis(part, 1, -1) if job.n_targets else part[:, 0]

            paths = Paths(split, task.targets, cells.map(own), np.asarray(self._model.centre))
            test = job.splits[split].test
            if scores is None or test is None:
                yield paths
            elif job.score is None:
                yield paths._replace(predictor=own(scores)[:, : len(test)])
            else:
                yield paths._replace(score=own(scores))


@jax.jit
def _path_scores(
    model: Model, held_out: HeldOutRows, score: PureScore | None, cells: Cells
) -> Array:
    scores: Array = jax.lax.map(functools.partial(lane_scores, model, held_out, score), cells)
    return scores
