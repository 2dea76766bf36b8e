"""The JAX engine's backend: any loss, design and penalty, by Newton steps on batches of lanes."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator

import jax
import numpy as np

from jaxreg._backend import Backend, Cells, Job, Paths, Task, grid_of, padded, pieces
from jaxreg._designs.sharded import Shards
from jaxreg._newton.driver import Driver, has_null_model
from jaxreg._newton.lanes import Lane, Model, build_lanes
from jaxreg._newton.plan import entries_per_lane
from jaxreg._newton.scales import null_scales
from jaxreg._newton.single import Method, solve_lanes, start_of
from jaxreg._newton.steps import Iterate
from jaxreg._newton.sweep import Rows, path_scores, solve_path

_MOST_LANES = 32  # on a CPU, where they take turns
_PREDICTOR = jax.tree_util.Partial(lambda y, z, weights: z)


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
        with job.computing():
            flags = job.fit_intercept, job.standardize
            self._model = Model.of(data, *flags, job.resources, self._shards)

        outputs = data.n_outputs // len(job.targets)
        entries = entries_per_lane(self._model, outputs, job.n_lams)
        has_folds = job.splits[-1].test is not None
        is_scored = has_folds and self._model.stays_on_device and not self._shards
        self._rows = Rows.of(job) if is_scored else None
        if self._rows and job.score is None:  # the predictors go to the host
            entries += job.n_lams * self._rows.tests.shape[1] * outputs
        # Lanes that take turns on all the devices, or at one file, had better go together.
        is_joint = self.is_collective or data.streams(job.resources.memory)
        shares = job.shares // job.workers.count if is_joint else job.shares
        fair = -(-n_problems // shares)
        most = job.fitting(entries, fair if self._model.by_products else min(fair, _MOST_LANES))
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
            if model.stays_on_device:  # by the path's own program, which saves compiling another
                null = self._on_device(model, lanes, np.ones(self.job.n_lams), -1, 0)[1]
            else:
                null = self._driver(model, lanes).fit_null_model(self.job.tol)
            found.append(null_scales(lanes, null.point, model.is_kinked))
        lam_max, stiff, first = np.max(found, axis=0)
        return first if is_of_first_release else lam_max, stiff

    def solve(self, task: Task, point: int, lams: np.ndarray) -> Iterator[Paths]:
        for targets in pieces(task.targets, self._n_lanes // len(task.splits)):
            yield from self._solve(task._replace(targets=targets), point, lams)

    def _pairs(self, task: Task) -> tuple[np.ndarray, np.ndarray | None]:
        """Each lane's split, and its target if they are independent."""
        splits, targets = padded(list(itertools.product(*task)), self._n_lanes).T
        return splits, targets if self.job.n_targets else None

    def _problem(self, task: Task, point: int) -> tuple[Model, Lane]:
        """The lanes of a task, and the model on this thread's device."""
        job, data, model, shards = self.job, self.job.data, self._model, self._shards
        splits, targets = self._pairs(task)
        columns = [None] * len(splits) if targets is None else targets
        weights = [job.splits[s].weights(data, t) for s, t in zip(splits, columns, strict=True)]
        if shards:
            weights = [shards.spread(each, is_weight=True) for each in weights]
            data = dataclasses.replace(
                data, y=shards.spread(data.y), offset=shards.spread(data.offset)
            )
        elif len(job.workers.devices) > 1:
            model = self._copy_on(jax.config.jax_default_device)
        penalty = job.penalties[point]
        return model, build_lanes(
            model, data, penalty, np.stack(weights), targets, job.sweeps_bound
        )

    def _driver(self, model: Model, lanes: Lane) -> Driver:
        return Driver(model, lanes, self.job.max_steps, self.job.workers.check)

    def _on_device(
        self, model: Model, lanes: Lane, lams: np.ndarray, first: int, stop: int
    ) -> tuple[Cells, Iterate]:
        lams, counts = (
            lams.astype(lanes.scale.dtype),
            map(np.int32, (self.job.max_steps, first, stop)),
        )
        solved: tuple[Cells, Iterate] = solve_path(model, lanes, lams, self.job.tol, *counts)
        return solved

    def _path(self, task: Task, point: int, model: Model, lanes: Lane, lams: np.ndarray) -> Cells:
        """Cells with the axes (λ, lane, ...)."""
        job, penalty, count = self.job, self.job.penalties[point], math.prod(map(len, task))
        if list(lams) == [1] and not job.sweeps_bound:  # a lone fit has its own ways to start
            start = job.start
            if start is not None and job.n_targets:
                start = start[:, padded(task.targets, self._n_lanes)]
            first = start_of(model, lanes, start, bool(job.n_targets))
            cells, _ = solve_lanes(model, lanes, Method.of(penalty, job.max_steps), job.tol, first)
            path = [jax.device_get(cells)]
            job.workers.advance(count)
        elif model.stays_on_device:
            cells, _ = self._on_device(model, lanes, lams, -has_null_model(penalty), len(lams))
            jax.block_until_ready(cells)
            job.workers.advance(count * len(lams))
            return cells
        else:
            driver, path = self._driver(model, lanes), []
            if has_null_model(penalty):
                driver.fit_null_model(job.tol)
            for lam in lams:
                cells = driver.cells(driver.solve(lam, job.tol), job.tol)
                path.append(jax.tree.map(np.asarray, cells))
                job.workers.advance(count)
        stacked: Cells = jax.tree.map(lambda *each: np.stack(each), *path)
        return stacked

    def _solve(self, task: Task, point: int, lams: np.ndarray) -> Iterator[Paths]:
        job, n_targets = self.job, len(task.targets)
        model, lanes = self._problem(task, point)
        cells, scores = self._path(task, point, model, lanes, lams), None
        if self._rows:
            held_out = self._rows.held_out(*self._pairs(task))
            if job.score is None:
                held_out = held_out._replace(offset=np.zeros_like(held_out.offset))
            scores = path_scores(model, held_out, job.score or _PREDICTOR, cells)
        solved, centre = jax.tree.map(np.asarray, ((cells, scores), self._model.centre))
        for i, split in enumerate(task.splits):

            def own(values: np.ndarray, first: int = i * n_targets) -> np.ndarray:
                part = values[:, first : first + n_targets]
                return np.moveaxis(part, 1, -1) if job.n_targets else part[:, 0]

            cells, scores = jax.tree.map(own, solved)
            paths, test = Paths(split, task.targets, cells, centre), job.splits[split].test
            if scores is None or test is None:
                yield paths
            elif job.score is None:
                yield paths._replace(predictor=scores[:, : len(test)])
            else:
                yield paths._replace(squared_error=scores)
