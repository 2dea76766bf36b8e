"""The squared loss on tall dense data: many folds and targets at once, on Gram matrices."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg._backend import Backend, Cells, Job, Paths, Task, grid_of, padded, pieces
from jaxreg._core.processes import from_each
from jaxreg._core.status import Status
from jaxreg._designs.fold_moments import FoldMoments
from jaxreg._designs.system import System
from jaxreg._newton.gram import count_segments, entries_of_gram, solve_systems
from jaxreg._newton.lanes import scaled_penalty
from jaxreg._newton.method import Control
from jaxreg._newton.scales import scales_of
from jaxreg._penalties.penalty import Penalty


class BatchedGramBackend(Backend):
    """What it cannot certify, and nonconvex paths, go to the ``fallback``."""

    uses_xla = True

    def __init__(self, job: Job, fallback: Callable[[], Backend]) -> None:
        super().__init__(job)
        self._moments = FoldMoments(job)
        self._fallback = fallback
        features = job.data.X.shape[1]
        n_splits = len(job.splits)
        fair = -(-n_splits * len(job.targets) // job.shares)
        per_split, per_path = entries_of_gram(features, job.n_lams)
        room = job.room
        self._width = len(pieces(job.targets, max(min((room - per_split) // per_path, fair), 1))[0])
        together = min(room // (per_split + per_path * self._width), fair // self._width)
        self._splits = pieces(range(n_splits), max(together, 1))
        spare = room - len(self._splits[0]) * (per_split + per_path * self._width)
        self._segments = count_segments(job, len(self._splits[0]) * self._width, spare)

    def tasks(self) -> list[Task]:
        return grid_of(self._splits, pieces(self.job.targets, self._width))

    def scales(self, point: int) -> tuple[float, float]:
        form = self.job.resolved[point].separable
        if not np.all(((form.l1 > 0) | (form.l2 > 0)) & (form.lower <= 0) & (form.upper >= 0)):
            return self._fallback().scales(point)  # the null model is not 0
        system = self.job.data.boundary.cast(self._moments.system(0))
        return tuple(np.asarray(_scales(system, self.job.penalties[point])))

    def solve(self, task: Task, point: int, lams: np.ndarray) -> Iterator[Paths]:
        job = self.job
        size = len(self._splits[0])
        solved: Any = None
        if job.resolved[point].is_convex:
            index = padded(task.targets, self._width)
            systems = [self._moments.system(split).of_targets(index) for split in task.splits]
            tests = [system.test for system in systems]
            systems = [systems[i]._replace(test=None) for i in padded(range(len(systems)), size)]
            stacked = jax.tree.map(lambda *each: np.stack(each), *systems)
            solve = functools.partial(self._solve, stacked, point, index)
            solved = _dealt_out(solve, lams, job) if job.data.is_shared else solve(lams)
            solved = jax.device_get(solved)
        for i, split in enumerate(task.splits):
            cells = solved and jax.tree.map(lambda values, i=i: values[i], solved)
            if cells is None or (job.tol > 0 and np.any(cells.status != Status.CONVERGED)):
                alone = Task(range(split, split + 1), task.targets)
                yield from self._fallback().solve(alone, point, lams)
                continue
            job.workers.advance(len(lams) * len(task.targets))
            test = tests[i]
            error = test and test.squared_error(cells.coef.swapaxes(1, 2))
            yield Paths.of_targets(job, split, task.targets, cells, systems[i].centre, error)

    def _solve(self, systems: System, point: int, targets: np.ndarray, lams: np.ndarray) -> Cells:
        job = self.job
        systems, lams = job.data.boundary.cast((systems, lams))
        control = Control.of(job, point)
        cells: Cells = solve_systems(
            systems, job.penalties[point], control, targets, lams, self._segments
        )
        return cells


def _dealt_out(solve: Callable[[np.ndarray], Cells], lams: np.ndarray, job: Job) -> Cells:
    """solve(lams), by the devices of all the processes, among which the λ are dealt out."""
    devices = job.resources.devices
    own = []
    hands = padded(lams, -(-len(lams) // len(devices)) * len(devices)).reshape(-1, len(devices)).T
    for device, hand in zip(devices, hands, strict=True):
        if device in job.resources.own_devices:
            with jax.default_device(device):
                own.append(solve(hand))

    def in_order(*each: np.ndarray) -> np.ndarray:
        return np.stack(each, 2).reshape(len(each[0]), -1, *each[0].shape[2:])[:, : len(lams)]

    parts = from_each(lambda: jax.device_get(own))
    cells: Cells = jax.tree.map(in_order, *itertools.chain(*parts))
    return cells


@jax.jit
def _scales(system: System, penalty: Penalty) -> Array:
    xx, yx, _ = system.scaled()

    def of_target(target: Array, yx: Array) -> Array:
        own = scaled_penalty(penalty, target, system.scale, yx)
        return scales_of(own, jnp.zeros_like(yx), -yx, xx.diagonal())

    return jax.vmap(of_target)(jnp.arange(len(yx)), yx).max(axis=0)
