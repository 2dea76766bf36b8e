"""The JAX engine's backend: any loss, design and penalty, by Newton steps on batches of lanes."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxreg._backend import Backend, Cells, Job, Paths, Task, grid_of, padded, pieces
from jaxreg._designs.sharded import Shards
from jaxreg._newton.driver import Driver, has_null_model
from jaxreg._newton.lanes import Lane, Model, build_lanes
from jaxreg._newton.scales import null_scales
from jaxreg._newton.single import Method, solve_lanes, start_of

_MOST_LANES = 32
_ARRAYS_PER_LANE = 24  # alive during a step, along the rows and along the features


class NewtonBackend(Backend):
    uses_xla = True

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        data, devices = job.data, job.resources.devices
        (rows, features), n_problems = data.X.shape, len(job.splits) * len(job.targets)
        # Splitting rows costs a sum over the devices in each product, and splitting problems
        # costs a copy of X on each.
        is_tall = len(devices) > 1 and data.is_dense and rows > features
        is_large = rows * features * data.boundary.dtype.itemsize > job.resources.memory
        self.is_collective |= is_tall and (is_large or n_problems < len(devices))
        self._shards = Shards.of(data.X, devices) if self.is_collective else None
        self._model = Model.of(
            data, job.fit_intercept, job.standardize, job.resources, self._shards
        )

        outputs = data.y[0].size // len(job.targets)
        entries = outputs * (job.n_lams * features + _ARRAYS_PER_LANE * (rows + features))
        # Lanes that take turns on all the devices, or at one file, had better go together.
        is_joint = self.is_collective or data.streams(job.resources.memory)
        shares = job.shares // job.workers.count if is_joint else job.shares
        most = job.fitting(entries, min(_MOST_LANES, -(-n_problems // shares)))
        self._splits = pieces(range(len(job.splits)), most)
        self._targets = pieces(job.targets, most // len(self._splits[0]))
        self._n_lanes = len(self._splits[0]) * len(self._targets[0])
        self._copy_on = functools.cache(functools.partial(jax.device_put, self._model))

    def tasks(self) -> list[Task]:
        return grid_of(self._splits, self._targets)

    def scales(self, point: int, is_of_first_release: bool = False) -> tuple[float, float]:
        found = []
        for targets in pieces(self.job.targets, self._n_lanes):
            model, lanes = self._problem(Task(range(1), targets), point)
            null = self._driver(model, lanes).fit_null_model(self.job.tol).point
            found.append(null_scales(lanes, null, model.is_kinked))
        lam_max, stiff, first = np.max(found, axis=0)
        return first if is_of_first_release else lam_max, stiff

    def solve(self, task: Task, point: int, lams: np.ndarray) -> Iterator[Paths]:
        for targets in pieces(task.targets, self._n_lanes // len(task.splits)):
            yield from self._solve(task._replace(targets=targets), point, lams)

    def column_scale(self) -> Any:
        """What standardizing all the rows divides each column by."""
        return np.asarray(self._problem(Task(range(1), range(1)), 0)[1].scale)[0]

    def _problem(self, task: Task, point: int) -> tuple[Model, Lane]:
        """The lanes of a task, and the model on this thread's device."""
        job, data, model, shards = self.job, self.job.data, self._model, self._shards
        splits, targets = padded(list(itertools.product(*task)), self._n_lanes).T
        weights = [job.splits[s].weights(data) for s in splits]
        if shards:
            weights = [shards.spread(each, is_weight=True) for each in weights]
            data = dataclasses.replace(
                data, y=shards.spread(data.y), offset=shards.spread(data.offset)
            )
        elif len(job.workers.devices) > 1:
            model = self._copy_on(jax.config.jax_default_device)
        targets, penalty = targets if job.n_targets else None, job.penalties[point]
        return model, build_lanes(
            model, data, penalty, np.stack(weights), targets, job.sweeps_bound
        )

    def _driver(self, model: Model, lanes: Lane) -> Driver:
        return Driver(model, lanes, self.job.max_steps, self.job.workers.check)

    def _solve(self, task: Task, point: int, lams: np.ndarray) -> Iterator[Paths]:
        job, (n_splits, n_targets) = self.job, map(len, task)
        model, lanes = self._problem(task, point)
        penalty, path = job.penalties[point], list[Cells]()
        if list(lams) == [1] and not job.sweeps_bound:  # a lone fit has its own ways to start
            start = job.start
            if start is not None and job.n_targets:
                start = start[:, padded(task.targets, self._n_lanes)]
            first = start_of(model, lanes, start, bool(job.n_targets))
            cells, _ = solve_lanes(model, lanes, Method.of(penalty, job.max_steps), job.tol, first)
            solutions: Iterator[Cells] = iter([jax.tree.map(np.asarray, cells)])
        else:
            solutions = self._driver(model, lanes).path(lams, job.tol, has_null_model(penalty))
        for cells in solutions:
            path.append(cells)
            job.workers.advance(n_splits * n_targets)
        for i, split in enumerate(task.splits):

            def gather(*values: np.ndarray, first: int = i * n_targets) -> np.ndarray:
                stacked = np.stack([each[first : first + n_targets] for each in values])
                return np.moveaxis(stacked, 1, -1) if job.n_targets else stacked[:, 0]

            centre = np.asarray(self._model.centre)
            yield Paths(split, task.targets, jax.tree.map(gather, *path), centre)
