"""A sweep's results, while they are being filled in."""

import dataclasses
import functools
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg import losses
from jaxreg._backend import Cells, Job, Paths, PureBackend, Task
from jaxreg._core.arrays import namespace
from jaxreg._data.folds import Split
from jaxreg._linear.assembly import as_returned
from jaxreg._linear.engines import choose_backend
from jaxreg._linear.scores import Score, held_out_log_odds, product, scored_shape
from jaxreg._penalties.composite import Composite
from jaxreg._penalties.penalty import Penalty
from jaxreg._sweep.extension import Extension
from jaxreg._sweep.plan import Plan


def _blank(job: Job, kept: tuple[int, ...], every: tuple[int, ...], n_coef: int) -> Cells:
    """Room for cells along the axes ``every``, of which those along ``kept`` have coefficients."""
    data = job.data
    dtype = job.data.boundary.dtype
    every += job.target_axis
    return Cells(
        coef=np.zeros((*kept, n_coef, *data.outputs), dtype),
        level=np.empty((*kept, *data.outputs), dtype),
        value=np.empty(every, dtype),
        residual=np.empty(every, dtype),
        status=np.empty(every, np.int32),
        steps=np.empty(every, np.int32),
    )


def held_out_predictor(job: Job, paths: Paths, test: np.ndarray) -> Any:
    """The linear predictor of the held-out rows, as the fold's own `Fit` would give it."""
    if isinstance(job.data.loss, losses.Ordinal):
        return np.concatenate(list(held_out_log_odds(job, paths, test)))
    z = paths.predictor
    coef, level = paths.cells[:2]
    data = job.data
    if z is None:
        z = product(job, test, paths.centre, coef) + level[:, None]
    if data.loss._is_shift_invariant:  # the solver's intercepts have an arbitrary mean
        z = z - paths.intercept.mean(axis=tuple(range(1, level.ndim)), keepdims=True)[:, None]
    return z + data.offset[test, *paths.target_index(job)]


class Tables:
    """A sweep's results, with the axes (split, grid point, λ, ...), filled in as paths arrive."""

    def __init__(
        self,
        job: Job,
        n_kept: int,
        lams: np.ndarray,
        orders: np.ndarray,
        score: Score | None,
        n_coef: int,
        keep: bool,
    ) -> None:
        self.lams = lams
        self._job = job
        self._orders = orders
        self._score = score
        self._lock = threading.Lock()
        self.cells = _blank(job, (n_kept, *orders.shape), (len(job.splits), *orders.shape), n_coef)
        self.scores = np.full_like(self.cells.value, np.nan)
        shape = *orders.shape, *scored_shape(job.data)  # the folds' predictors share a table
        self.held_out = np.full(shape, np.nan, self.scores.dtype) if keep else None

    def room(self, point: int, segment: slice) -> np.ndarray | None:
        """For `Backend.fill`, if the λ are sorted either way. It saves the pages of a copy."""
        coef: np.ndarray = self.cells.coef[:, point]
        steps = np.diff(self._orders[point])
        if coef.dtype != np.float64 or np.any(steps != steps[:1]):
            return None
        return coef[:, :: steps[0] if len(steps) else 1][:, segment]

    def record(self, point: int, segment: slice, paths: Paths) -> None:
        job = self._job
        cells = paths.cells
        columns = paths.columns(self._job)
        lams = self._orders[point, segment]
        targets = paths.target_index(job)
        place: Any = paths.split, point, lams, ..., *targets
        if cells.multiplier is not None:
            self._hold_multipliers(cells.multiplier.shape[1:])
        if (test := job.splits[paths.split].test) is None:
            cells = as_returned(job.data, cells, paths.centre, job.resolved[point], 1, columns)
        else:
            assert self._score is not None
            self.scores[place] = self._score.of(job, paths)
            if self.held_out is not None and len(test):
                rows: Any = point, lams[:, None], test, *targets
                self.held_out[rows] = held_out_predictor(job, paths, test)
            cells = cells._replace(coef=None, level=None)
        for table, values in zip(self.cells, cells, strict=True):
            if values is not None and not np.may_share_memory(table, values):
                table[place] = values

    @property
    def nbytes(self) -> int:
        tables = *self.cells, self.scores, self.held_out
        return sum(table.nbytes for table in tables if table is not None)

    def extend(self, other: "Tables", extension: Extension) -> None:
        """Take in the finished tables of more λ."""
        self.lams = extension.join(self.lams, other.lams, 1)
        join = functools.partial(extension.join, axis=2)
        self.cells, self.scores = jax.tree.map(
            join, (self.cells, self.scores), (other.cells, other.scores)
        )
        if self.held_out is not None and other.held_out is not None:
            self.held_out = extension.join(self.held_out, other.held_out, 1)

    def part(self, point: int, task: Task) -> dict[str, np.ndarray]:
        """All that ``task`` fills in at a grid point."""
        return {name: table[place] for name, table, place in self._places(point, task)}

    def restore(self, point: int, task: Task, part: dict[str, np.ndarray]) -> None:
        if "multiplier" in part:
            self._hold_multipliers(part["multiplier"].shape[2:])
        for name, table, place in self._places(point, task):
            table[place] = part.get(name, 0) if name == "multiplier" else part[name]

    def _places(self, point: int, task: Task) -> Iterator[tuple[str, np.ndarray, Any]]:
        splits, columns = (slice(span.start, span.stop) for span in task)
        targets = (columns,) * bool(self._job.n_targets)
        for name, table in {"scores": self.scores, **self.cells._asdict()}.items():
            if table is not None:
                yield name, table, (splits, point, ..., *targets)
        tests = [split.test for split in self._job.splits[splits] if split.test is not None]
        if self.held_out is not None and tests:
            yield "held_out", self.held_out[point], (slice(None), np.concatenate(tests), *targets)

    def _hold_multipliers(self, shape: tuple[int, ...]) -> None:
        with self._lock:
            if self.cells.multiplier is None:
                table = np.zeros(self.cells.value.shape + shape, self.cells.value.dtype)
                self.cells = self.cells._replace(multiplier=table)


class TracedTables(NamedTuple):
    """As `Tables`."""

    lams: Array
    cells: Cells
    scores: Array | None
    held_out: None = None


def traced_tables(job: Job, plan: Plan, score: Score | None) -> TracedTables:
    """Under a transformation nothing can be filled in, so each grid point comes whole."""
    lams = job.data.boundary.as_floats(jnp.asarray(plan.given))
    order = jnp.argsort(-plan.strengths(lams), stable=True)

    def score_of(split: Split, z: Array) -> Any:
        rows = split.scored_rows(job.data)
        if score is None or split.test is None or not len(split.test):
            return jnp.full((len(lams), *job.target_axis), jnp.nan)
        return score.of_split(job.data, bool(job.n_targets), split, z[:, : len(rows)])

    def at(point: tuple[Penalty, Composite]) -> tuple[Cells, Array | None]:
        backend = choose_backend(
            dataclasses.replace(job, penalties=[point[0]], resolved=[point[1]])
        )
        assert isinstance(backend, PureBackend)
        cells, centre, scores = backend.solve_all(lams[order])
        if scores is not None and job.score is None:
            scores = jnp.stack(list(map(score_of, job.splits, scores))).astype(lams.dtype)
        return as_returned(job.data, cells, centre, point[1], 2), scores

    def stacked(trees: list[Any]) -> Any:
        return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)

    points = list(zip(job.penalties, job.resolved, strict=True))
    kinds = {(jax.tree.structure(p), *map(jnp.shape, jax.tree.leaves(p))) for p in points}
    is_alike = len(kinds) == 1 < len(points)  # then they share one program, however many
    with job.computing():
        tables = jax.lax.map(at, stacked(points)) if is_alike else stacked(list(map(at, points)))
    cells, scores = jax.tree.map(lambda v: v.swapaxes(0, 1)[:, :, jnp.argsort(order)], tables)
    return TracedTables(namespace(plan.given).tile(plan.given, (len(points), 1)), cells, scores)


class ChosenFits:
    """A few fits on all the rows, in which each target is at its own one of ``points``."""

    def __init__(self, job: Job, points: np.ndarray, n_fits: int, n_coef: int) -> None:
        self._job = job
        self._points = points
        self.cells = _blank(job, (n_fits,), (n_fits,), n_coef)

    def record(self, point: int, paths: Paths) -> None:
        job = self._job
        columns = paths.columns(self._job)
        cells = as_returned(job.data, paths.cells, paths.centre, job.resolved[point], 1, columns)
        if not job.n_targets:
            self.cells = cells
            return
        for table, values in zip(self.cells, cells, strict=True):
            if table is not None:
                np.copyto(table[..., columns], values, where=self._points[columns] == point)
