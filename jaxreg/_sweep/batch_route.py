"""The Gram route for accelerators: many folds, targets and λ at once, by matrix products."""

import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg._core.status import Status
from jaxreg._linear.hessian import Unfactored
from jaxreg._linear.quadratic import Minimum, minimize_quadratic
from jaxreg._linear.system import System
from jaxreg._linear.walk import Walkers, finish
from jaxreg._penalties.penalty import Penalty
from jaxreg._sweep.gram_route import GramRoute, as_block
from jaxreg._sweep.route import Block, Sweep, Task, padded, pieces

_ARRAYS_PER_CELL = 32  # alive during a step
_ROUNDS = 40


class BatchRoute(GramRoute):
    """What it cannot certify, and nonconvex paths, are walked along λ with exact Newton steps."""

    def __init__(self, sweep: Sweep, n_lams: int) -> None:
        super().__init__(sweep, n_lams)
        features, n_splits = sweep.data.X.shape[1], len(sweep.splits)
        fair = -(-n_splits * len(sweep.targets) // sweep.shares)
        paths = sweep.fitting(features * (_ARRAYS_PER_CELL * n_lams + 3 * features), fair)
        self._width = len(pieces(sweep.targets, paths)[0])
        self._splits = pieces(range(n_splits), paths // self._width)

    def tasks(self) -> list[Task]:
        targets = pieces(self.sweep.targets, self._width)
        return [Task(*pair) for pair in itertools.product(self._splits, targets)]

    def solve(self, task: Task, penalty: Penalty, lams: np.ndarray) -> Iterator[Block]:
        for targets in pieces(task.targets, self._width):
            solved = self._at_once(task._replace(targets=targets), penalty, lams)
            for split, block in itertools.zip_longest(task.splits, solved):
                if block is None or np.any(block.cells.status == Status.MAX_STEPS):
                    yield from super().solve(Task(range(split, split + 1), targets), penalty, lams)
                else:
                    self.sweep.workers.advance(len(lams) * len(targets))
                    yield block

    def _at_once(self, task: Task, penalty: Penalty, lams: np.ndarray) -> Iterator[Block]:
        if not all(term.atom.is_convex for term in penalty._terms):
            return
        sweep, systems = self.sweep, [self.system(split) for split in task.splits]
        index, problems = padded(task.targets, self._width), []
        for system in systems:
            [(_, walkers)] = self._null_fits(system, task.targets, penalty)
            problems.append((system.of_targets(index), walkers))
        problems += problems[-1:] * (len(self._splits[0]) - len(problems))
        rounds = np.int32(min(sweep.max_steps, _ROUNDS))
        solved = jax.device_get(
            _solve_all(problems, sweep.data.boundary.cast(lams), sweep.tol, rounds)
        )
        for i, (split, system) in enumerate(zip(task.splits, systems, strict=True)):
            cells, error = jax.tree.map(lambda values, i=i: values[i], solved)
            yield as_block(sweep, split, task.targets, cells, system.centre, error)


@jax.jit
def _solve_all(
    problems: list[tuple[System, Walkers]], lams: Array, tol: Array, max_rounds: Array
) -> Any:
    def of_split(system: System, walkers: Walkers) -> Any:
        hessian = Unfactored(jnp.maximum(jnp.diagonal(system.train.xx), 0), system.train.xx)

        def cell(walker: Walkers, lam: Array) -> Minimum:
            quadratic, penalty = walker.quadratic(hessian), walker.penalty.times(lam)
            return minimize_quadratic(quadratic, penalty, *walker.last, tol, max_rounds, True)[0]

        log = jax.vmap(jax.vmap(cell, (None, 0)), (0, None))(walkers, lams)
        cells = finish(system, jnp.arange(len(walkers.yy)), walkers.penalty, lams, log, tol)
        return cells, system.test and system.test.squared_error(cells.coef.swapaxes(1, 2))

    return jax.vmap(of_split)(*jax.tree.map(lambda *each: jnp.stack(each), *problems))
