"""The squared loss on tall dense data: whole paths from each fold's Gram matrix."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg._linear.driver import Cells, null_tolerance, overwhelming
from jaxreg._linear.system import System, build_system
from jaxreg._linear.walk import SEGMENT, Walkers, finish, prepare, walk
from jaxreg._penalties.penalty import Penalty
from jaxreg._sweep.fold_moments import FoldMoments
from jaxreg._sweep.route import Block, NullModel, Route, Sweep, Task, padded, pieces


def as_block(
    sweep: Sweep, split: int, targets: range, cells: Cells, centre: Array, error: Any
) -> Block:
    """A block from host arrays whose last axis holds ``targets`` and padding."""
    kept = slice(len(targets)) if sweep.n_targets else 0
    cells, error = jax.tree.map(lambda values: np.asarray(values)[..., kept], (cells, error))
    usable = error is not None and not np.isnan(error).any()
    return Block(split, targets, cells, np.asarray(centre), error if usable else None)


class GramRoute(Route):
    def __init__(self, sweep: Sweep, n_lams: int) -> None:
        super().__init__(sweep, n_lams)
        self._moments = FoldMoments(sweep)
        features = sweep.data.X.shape[1]
        self._by_products = sweep.resources.by_products
        brief = int(np.clip(2**21 // features**2, 1, 64))  # keeps one compiled call short
        most = sweep.fitting(4 * max(n_lams, SEGMENT) * features, brief)
        self._width = len(pieces(sweep.targets, most)[0])

    def tasks(self) -> list[Task]:
        n_splits, whole = len(self.sweep.splits), self.sweep.targets
        shares = -(-4 * self.sweep.shares // n_splits)
        chunks = -(-len(whole) // (self._width * shares))
        size = chunks * self._width
        targets = [whole[i : i + size] for i in range(0, len(whole), size)]
        return [Task(range(s, s + 1), t) for s, t in itertools.product(range(n_splits), targets)]

    def system(self, split: int) -> System:
        sweep = self.sweep
        test = self._moments.test(split) if sweep.wants_squared_error else None
        flags = np.bool_(sweep.fit_intercept), np.bool_(sweep.standardize)
        return build_system(*self._moments.train(split), test, *flags)

    def _null_fits(
        self, system: System, whole: range, penalty: Penalty
    ) -> Iterator[tuple[range, Walkers]]:
        dtype = self.sweep.data.boundary.dtype
        for start in range(0, len(whole), self._width):
            targets = whole[start : start + self._width]
            walkers = prepare(system, penalty, padded(targets, self._width))
            if walkers.rest_at_zero():
                yield targets, walkers
                continue
            lams = np.full(SEGMENT + 2, overwhelming(dtype), dtype)
            tol, cap = null_tolerance(self.sweep.tol), np.int32(self.sweep.max_steps)
            null, _ = walk(system.train.xx, walkers, lams, np.int32(1), tol, cap, self._by_products)
            yield targets, null._replace(earlier=null.last)

    def null_models(self, penalty: Penalty) -> Iterable[NullModel]:
        system = self.system(0)
        diagonal = np.diag(system.train.xx)
        for _, walkers in self._null_fits(system, self.sweep.targets, penalty):
            curvature = jnp.broadcast_to(diagonal, walkers.last.w.shape)
            yield NullModel(walkers.penalty, *walkers.last, curvature)

    def solve(self, task: Task, penalty: Penalty, lams: np.ndarray) -> Iterator[Block]:
        sweep, split = self.sweep, task.splits[0]
        system, cap = self.system(split), np.int32(sweep.max_steps)
        history = np.concatenate([lams[:1], lams[:1], lams]).astype(sweep.data.boundary.dtype)
        for targets, walkers in self._null_fits(system, task.targets, penalty):
            parts = []
            for first in range(0, len(lams), SEGMENT):
                count = min(SEGMENT, len(lams) - first)
                segment = padded(history[first:], SEGMENT + 2)
                walkers, log = walk(
                    system.train.xx,
                    walkers,
                    segment,
                    np.int32(count),
                    sweep.tol,
                    cap,
                    self._by_products,
                )
                parts.append(jax.tree.map(lambda values, n=count: np.asarray(values)[:, :n], log))
                sweep.workers.advance(count * len(targets))
            log = jax.tree.map(lambda *values: np.concatenate(values, axis=1), *parts)
            index = padded(targets, self._width)
            train, error = system._replace(test=None), None
            cells = finish(train, index, walkers.penalty, history[2:], log, sweep.tol)
            if system.test is not None and sweep.splits[split].test is not None:
                error = system.test.along_path(index, np.asarray(cells.coef).swapaxes(1, 2))
            yield as_block(sweep, split, targets, cells, system.centre, error)
