"""The general route: any loss, design and penalty, by Newton steps on batches of lanes."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator

import jax
import numpy as np

from jaxreg._core.arrays import divide, lead
from jaxreg._core.resources import is_cpu
from jaxreg._linear.design import Dense, TwoWay
from jaxreg._linear.driver import Cells, Driver, has_null_model
from jaxreg._linear.lanes import Lane, Model, build_lanes
from jaxreg._linear.screening import Shortlist, is_worth_screening
from jaxreg._linear.sharded import Shards
from jaxreg._penalties.penalty import Penalty
from jaxreg._sweep.route import Block, NullModel, Route, Sweep, Task, padded, pieces

_MOST_LANES = 32
_ARRAYS_PER_LANE = 24  # alive during a step, along the rows and along the features
_CACHED = 2**18  # entries of X that stay in a core's cache
_SHORTEST_LEG = 20  # λ, to make up for a cold start


class NewtonRoute(Route):
    def __init__(self, sweep: Sweep, n_lams: int, may_start_midway: bool) -> None:
        super().__init__(sweep, n_lams)
        data, devices = sweep.data, sweep.resources.devices
        (rows, features), n_problems = data.X.shape, len(sweep.splits) * len(sweep.targets)
        # Splitting rows costs a sum over the devices in each product, and splitting problems
        # costs a copy of X on each.
        is_tall = len(devices) > 1 and data.is_dense and rows > features
        size = rows * features * data.boundary.dtype.itemsize
        is_large = size > sweep.resources.memory
        self.is_collective |= is_tall and (is_large or n_problems < len(devices))
        self._shards = Shards.of(data.X, devices) if self.is_collective else None
        options = sweep.fit_intercept, sweep.standardize, sweep.resources, self._shards
        self._model = Model.of(data, *options, is_differentiable=False)

        outputs = data.y[0].size // len(sweep.targets)
        entries = outputs * (n_lams * features + _ARRAYS_PER_LANE * (rows + features))
        # Lanes that take turns on all the devices, or at one file, had better go together.
        is_joint = self.is_collective or data.streams(sweep.resources.memory)
        self.is_held = not is_joint
        shares = sweep.shares // sweep.workers.count if is_joint else sweep.shares
        most = sweep.fitting(entries, _MOST_LANES)

        # On large tall data a CPU mostly waits for X, and lanes that go together read it once.
        # So the cores share out the path before they share out the lanes.
        design = self._model.design
        waits = type(design) is Dense and is_cpu() and rows >= max(4 * features, _CACHED / features)
        if waits and may_start_midway:
            n_legs = max(min(shares // -(-n_problems // most), n_lams // _SHORTEST_LEG), 1)
            ends = [n_lams * k // n_legs for k in range(n_legs + 1)]
            self.legs = list(itertools.starmap(slice, itertools.pairwise(ends)))
        most = min(most, -(-n_problems // (shares // len(self.legs))))
        self._splits = pieces(range(len(sweep.splits)), most)
        self._targets = pieces(sweep.targets, most // len(self._splits[0]))
        self._n_lanes = len(self._splits[0]) * len(self._targets[0])
        if waits and self._n_lanes > 1 and 4 * size <= sweep.resources.memory:
            self._model = self._model._replace(design=TwoWay.of(design))
        self._copy_on = functools.cache(functools.partial(jax.device_put, self._model))

    def tasks(self) -> list[Task]:
        return [Task(*pair) for pair in itertools.product(self._splits, self._targets)]

    def problem(
        self, task: Task, penalty: Penalty, sweeps_bound: bool = False
    ) -> tuple[Model, Lane]:
        """The lanes of a task, and the model on this thread's device."""
        sweep, data, model, shards = self.sweep, self.sweep.data, self._model, self._shards
        splits, targets = padded(list(itertools.product(*task)), self._n_lanes).T
        weights = [sweep.splits[s].weights(data) for s in splits]
        if shards:
            weights = [shards.spread(each, is_weight=True) for each in weights]
            data = dataclasses.replace(
                data, y=shards.spread(data.y), offset=shards.spread(data.offset)
            )
        elif len(sweep.workers.devices) > 1:
            model = self._copy_on(jax.config.jax_default_device)
        targets = targets if sweep.n_targets else None
        lanes = build_lanes(model, data, penalty, np.stack(weights), targets, sweeps_bound)
        return model, lanes

    def driver(self, model: Model, lanes: Lane) -> Driver:
        return Driver(model, lanes, self.sweep.max_steps, self.sweep.workers.check)

    def null_models(self, penalty: Penalty) -> Iterable[NullModel]:
        for targets in pieces(self.sweep.targets, self._n_lanes):
            model, lanes = self.problem(Task(range(1), targets), penalty)
            point = self.driver(model, lanes).fit_null_model(self.sweep.tol).point
            sizes = point.sizes  # a kink has no curvature, so take that of a parabola like it
            bend = (
                divide(sizes.slope**2, sizes.excess) if self._model.is_kinked else sizes.curvature
            )
            curvature = lanes.norms**2 * lead(bend, lanes.norms)
            yield NullModel(lanes.penalty, point.w, point.gradient, curvature)

    def solve(self, task: Task, penalty: Penalty, lams: np.ndarray) -> Iterator[Block]:
        for targets in pieces(task.targets, self._n_lanes // len(task.splits)):
            yield from self._solve(task._replace(targets=targets), penalty, lams)

    def _solve(self, task: Task, penalty: Penalty, lams: np.ndarray) -> Iterator[Block]:
        sweep, (n_splits, n_targets) = self.sweep, map(len, task)
        model, lanes = self.problem(task, penalty, sweep.sweeps_bound)
        from_null = has_null_model(penalty)
        if from_null and self.is_held and is_worth_screening(model, lanes):
            solutions = Shortlist(model, lanes, self.driver).path(lams, sweep.tol)
        else:
            solutions = self.driver(model, lanes).path(lams, sweep.tol, from_null)
        path: list[Cells] = []
        for cells in solutions:
            path.append(cells)
            sweep.workers.advance(n_splits * n_targets)
        for i, split in enumerate(task.splits):

            def gather(*values: np.ndarray, first: int = i * n_targets) -> np.ndarray:
                stacked = np.stack([each[first : first + n_targets] for each in values])
                return np.moveaxis(stacked, 1, -1) if sweep.n_targets else stacked[:, 0]

            yield Block(
                split, task.targets, jax.tree.map(gather, *path), np.asarray(self._model.centre)
            )
