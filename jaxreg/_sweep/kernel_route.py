"""Kernel machines: all folds, targets and λ share one kernel matrix."""

import itertools
from collections.abc import Iterator

import jax
import numpy as np

from jaxreg._linear.machine import Machine, ridge_strength
from jaxreg._penalties.penalty import Penalty
from jaxreg._sweep.route import Block, Route, Sweep, Task


class KernelRoute(Route):
    def __init__(self, sweep: Sweep, n_lams: int, machine: Machine) -> None:
        super().__init__(sweep, n_lams)
        self.machine = machine

    def tasks(self) -> list[Task]:
        pairs = itertools.product(range(len(self.sweep.splits)), self.sweep.targets)
        return [Task(range(s, s + 1), range(t, t + 1)) for s, t in pairs]

    def solve(self, task: Task, penalty: Penalty, lams: np.ndarray) -> Iterator[Block]:
        sweep, split, path = self.sweep, task.splits[0], []
        weights, strengths = sweep.splits[split].weights(sweep.data), lams * ridge_strength(penalty)
        for solved in self.machine.path(weights, task.targets[0], strengths, sweep.workers.check):
            path.append(solved)
            sweep.workers.advance(1)
        axis = (..., None) if sweep.n_targets else ...
        cells, z = jax.tree.map(lambda *values: np.stack(values)[axis], *path)
        yield Block(split, task.targets, cells, np.zeros(len(weights)), predictor=z)
