"""A sweep's results, while they are being filled in."""

import threading
from typing import Any

import numpy as np

from jaxreg._linear.assembly import intercepts
from jaxreg._linear.driver import Cells
from jaxreg._sweep.route import Block, Sweep, Task
from jaxreg._sweep.scores import Score


class Tables:
    """A sweep's results, with the axes (split, grid point, λ, ...), filled in as blocks arrive."""

    def __init__(
        self,
        sweep: Sweep,
        n_kept: int,
        orders: np.ndarray,
        score: Score | None,
        bounds: list[Any],
        n_coef: int,
    ) -> None:
        self._sweep, self._orders, self._score, self._bounds = sweep, orders, score, bounds
        self._lock = threading.Lock()
        data, dtype = sweep.data, sweep.data.boundary.dtype
        targets = (sweep.n_targets,) if sweep.n_targets else ()
        kept, every = (n_kept, *orders.shape), (len(sweep.splits), *orders.shape, *targets)
        self.scores = np.full(every, np.nan, dtype)
        self.cells = Cells(
            coef=np.empty((*kept, n_coef, *data.y.shape[1:]), dtype),
            level=np.empty((*kept, *data.y.shape[1:]), dtype),
            value=np.empty(every, dtype),
            residual=np.empty(every, dtype),
            status=np.empty(every, np.int32),
            steps=np.empty(every, np.int32),
        )

    def record(self, point: int, leg: slice, block: Block) -> None:
        sweep, cells = self._sweep, block.cells
        columns = (slice(block.targets.start, block.targets.stop),) if sweep.n_targets else ()
        place: tuple[Any, ...] = (block.split, point, self._orders[point, leg], ..., *columns)
        if cells.multiplier is not None:
            self._hold_multipliers(cells.multiplier.shape[1:])
        if sweep.splits[block.split].test is None:
            lower, upper = (bound[..., *columns] for bound in self._bounds[point])
            if np.isfinite(lower).any() or np.isfinite(upper).any():
                cells = cells._replace(coef=np.clip(cells.coef, lower, upper))
            cells = cells._replace(level=intercepts(sweep.data, cells, block.centre, 1))
        else:
            assert self._score is not None
            self.scores[place] = self._score.of(sweep, block)
            cells = cells._replace(coef=None, level=None)
        for table, values in zip(self.cells, cells, strict=True):
            if values is not None:
                table[place] = values

    def part(self, point: int, task: Task) -> dict[str, np.ndarray]:
        """Views of all that ``task`` fills in at a grid point."""
        splits, targets = (slice(span.start, span.stop) for span in task)
        place = (splits, point, ..., *(targets,) * bool(self._sweep.n_targets))
        tables = {"scores": self.scores, **self.cells._asdict()}
        return {name: table[place] for name, table in tables.items() if table is not None}

    def restore(self, point: int, task: Task, part: dict[str, np.ndarray]) -> None:
        if "multiplier" in part:
            self._hold_multipliers(part["multiplier"].shape[2:])
        for name, view in self.part(point, task).items():
            view[...] = part.get(name, 0) if name == "multiplier" else part[name]

    def _hold_multipliers(self, shape: tuple[int, ...]) -> None:
        with self._lock:
            if self.cells.multiplier is None:
                table = np.zeros(self.cells.value.shape + shape, self.cells.value.dtype)
                self.cells = self.cells._replace(multiplier=table)
