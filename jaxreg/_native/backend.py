"""The native engine's backends: on the rows of X, on its products, and on Gram matrices."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxreg import losses
from jaxreg._backend import Backend, Cells, Job, Paths, Task, grid_of, pieces
from jaxreg._core.resources import out_of_memory, require_room
from jaxreg._core.status import Status
from jaxreg._designs.fold_moments import FoldMoments
from jaxreg._designs.probing import probe_columns
from jaxreg._designs.system import System
from jaxreg._native.adapter import design_of, intercepts_of, loss_of
from jaxreg._native.library import core
from jaxreg._native.structure import form_of, is_form, needs_structure, structure_of
from jaxreg._penalties.bounded import has_multiplier

_MOST_TOGETHER = 12  # folds that share each reading of a tall X
_ROWS_PER_THREAD = 2048  # at least, of a tall X
_ENTRIES_PER_THREAD = 2**19
_LANES = 8  # and of a sparse X
_WIDEST_TOGETHER = 1024  # features, since they also share a Hessian
_MOST_TARGETS = 32  # in one call on a Gram matrix
_PER_COEFFICIENT = 24  # numbers that one problem keeps, at least
_FEWER = "drop the columns that are empty or rare, or hash them into fewer"
# NumPy's exponentials would take a tenth of a sweep, so the core finds these held-out deviances.
_SCORED = losses.Logistic, losses.Poisson, losses.Gamma, losses.Tweedie
_NO_LAMS = np.empty(0)  # asks the core for the scales of λ instead
_NUMBERS = 5  # in a summary, before the intercepts


class _Results(NamedTuple):
    """The arrays that the core fills for one problem, with a row for each λ."""

    summary: np.ndarray  # the value, residual, status, steps, multiplier and intercepts
    coef: np.ndarray | None = None
    held_out: np.ndarray | None = None  # rows of X, for one of the two that follow
    predictor: np.ndarray | None = None
    shares: np.ndarray | None = None  # those rows' weights in the mean loss
    mean_loss: np.ndarray | None = None


def _on_core(results: list[_Results]) -> list[Any]:
    return [core().Results(*each) for each in results]


def _suits_lanes(loss: losses.Loss) -> bool:
    """A margin loss is left out, since dual ascent is quicker, and takes one problem at a time."""
    is_smooth = isinstance(loss, losses.Squared) or loss._pieces(np.float64(1)) is None
    return loss._is_built_in and is_smooth and not loss._couples_rows


def _by_output(values: Any) -> np.ndarray:
    """A copy in float64, of shape (outputs, rows)."""
    return np.array(values.T, float, order="C", ndmin=2)


class _CoreBackend(Backend):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._structures: dict[int, Any] = {}  # by grid point

    def solve(self, task: Task, point: int, lams: np.ndarray) -> Iterator[Paths]:
        return self.fill(task, point, lams, None)

    def _request(self, point: int, lams: np.ndarray, targets: Any) -> tuple[Any, list[Any]]:
        """What the core is asked at a grid point, and the penalty's form for each target."""
        job = self.job
        penalty = self.job.resolved[point]
        structure = None
        if needs_structure(job, penalty, lams):
            structure = self._structures.get(point) or structure_of(penalty, job.sweeps_bound)
            self._structures[point] = structure
        is_single = job.data.boundary.dtype.type is np.float32
        request = core().Request(
            lams, float(job.tol), int(job.max_steps), is_single, structure, job.workers.advance
        )
        return request, [form_of(penalty, target, structure is None) for target in targets]

    def _cells(self, point: int, coef: Any, summary: np.ndarray, level: np.ndarray) -> Cells:
        """``summary`` has its numbers on the first axis."""
        status = summary[2].astype(np.int32)
        steps = summary[3].astype(np.int32)
        cells = Cells(coef, level, summary[0], summary[1], status, steps)
        if not has_multiplier(self.job.resolved[point]):
            return cells
        return cells._replace(multiplier=summary[4].astype(self.job.data.boundary.dtype))


class RowsBackend(_CoreBackend):
    """Any loss on a dense or sparse X. A problem is a split's weights on the one copy of X."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        data = job.data
        self._outputs = data.n_outputs // len(job.targets)
        size = data.X.shape[1] * self._outputs
        self._work = f"solving for {size:,} coefficients"
        require_room(self._work, _PER_COEFFICIENT * size, float, _FEWER)
        # Where a shift of z changes nothing, the core keeps an idle intercept, and centres X.
        self._has_intercept = bool(job.fit_intercept) or data.loss._couples_rows
        self._loss = loss_of(data.loss, data.y)
        self._prepare()

    def _prepare(self) -> None:
        """Copy X, and share out the work."""
        job = self.job
        data = job.data
        by_means = not job.is_elementwise
        self.uses_blas = by_means and not all(map(is_form, job.resolved))  # in a called-back block
        units = job.units
        problems = len(job.splits) * len(job.targets) * len(job.penalties)
        fits = problems * job.n_lams
        try:
            self._design = design_of(data, self._has_intercept, units, by_means, fits)
        except MemoryError as error:
            remedy = "give a dense X as a memory-mapped file, or " + _FEWER
            raise out_of_memory("a copy of X", remedy) from error
        self.together = self._most_together(problems) if problems > 1 else 1
        calls = problems // len(job.splits) * -(-len(job.splits) // self.together)
        # Spare cores take turns at the λ. A nonconvex answer would depend on the start.
        is_large = job.n_lams >= 16 and data.X.size > 2**15 and not job.is_checkpointed
        if is_large and data.loss._is_built_in and all(each.is_convex for each in job.resolved):
            stride = min(units // problems, 4) or 1
            self.segments = [slice(first, None, stride) for first in range(stride)]
        # Any that are still spare help with each call.
        self._design.threads = max(units // (calls * len(self.segments)), 1)

    def _most_together(self, problems: int) -> int:
        """Several folds share each reading of a sparse X. Those of a tall one share a Hessian."""
        job = self.job
        data = job.data
        rows, features = data.X.shape
        is_tall = features <= min(rows // 8, _WIDEST_TOGETHER)
        goes_together = (
            (is_tall if data.is_dense else not self._design.is_tall and _suits_lanes(data.loss))
            and self._outputs == 1
            and data.loss.outputs is None
            and all(each.is_elementwise and each.is_convex for each in job.resolved)
            and not isinstance(data.loss, losses._Kinked)
        )
        # Threads that take a stretch of the rows each read X once between them.
        shares_rows = data.is_dense and data.loss._is_built_in and not data.loss._couples_rows
        team = min(rows // _ROWS_PER_THREAD, rows * features // _ENTRIES_PER_THREAD, job.units)
        team = max(team, 1) if shares_rows else 1
        most = min(
            -(-problems // (job.shares // team)), _MOST_TOGETHER if data.is_dense else _LANES
        )
        entries = 8 * rows if data.is_dense else 16 * rows + 2 * _PER_COEFFICIENT * features
        return job.fitting(entries, most) if goes_together else 1

    def _design_for(self, split: int, target: int | None) -> Any:
        return self._design

    def tasks(self) -> list[Task]:
        job = self.job
        splits = pieces(range(len(job.splits)), self.together)
        return grid_of(splits, pieces(job.targets, -(-len(job.targets) // (4 * job.shares))))

    def scales(self, point: int) -> tuple[float, float]:
        def of_target(target: int) -> Any:
            results = _Results(np.empty((0, _NUMBERS + self._outputs)))
            return self._call(range(1), target, point, _NO_LAMS, [results])

        return tuple(np.max(self.run(of_target, self.job.targets), axis=0))

    def fill(
        self, task: Task, point: int, lams: np.ndarray, room: np.ndarray | None
    ) -> Iterator[Paths]:
        for target in task.targets:
            own = room[..., target] if room is not None and self.job.n_targets else room
            results = [self._allocate(split, len(lams), own) for split in task.splits]
            self._call(task.splits, target, point, lams, results)
            for split, filled in zip(task.splits, results, strict=True):
                yield self._paths(split, target, point, filled)

    def _paths(self, split: int, target: int, point: int, results: _Results) -> Paths:
        data = self.job.data
        outputs = (self._outputs,) * bool(data.outputs)
        summary, coef, held_out, z, shares, mean_loss = results
        numbers = summary.T[..., None] if self.job.n_targets else summary.T
        coef = None if coef is None else coef.reshape(-1, data.X.shape[1], *outputs)
        cells = self._cells(point, coef, numbers, summary[:, _NUMBERS:].reshape(-1, *outputs))
        z = None if z is None else z.reshape(*z.shape[:2], *outputs)
        deviance = None
        if mean_loss is not None:
            least = data.loss._least(data.y[held_out].astype(float))
            deviance = 2 * (mean_loss - np.sum(shares * least))
        return Paths(split, range(target, target + 1), cells, predictor=z, score=deviance)

    def _allocate(self, split: int, count: int, room: np.ndarray | None) -> _Results:
        """A fold gets the least that its score needs."""
        job = self.job
        data = job.data
        summary = np.empty((count, _NUMBERS + self._outputs))
        features = data.X.shape[1]
        test = job.splits[split].test
        if test is not None and not data.loss._couples_rows:
            is_scored = job.wants_deviance and type(data.loss) in _SCORED and not data.outputs
            if is_scored and len(used := test[data.weights[test] > 0]):
                shares = np.asarray(data.weights[used], float)
                shares = shares / shares.sum()
                return _Results(summary, held_out=used, shares=shares, mean_loss=np.empty(count))
            size = count * len(test) * self._outputs * self.together
            if len(test) <= features or job.fitting(size, 2) == 2:
                z = np.empty((count, len(test), self._outputs))
                return _Results(summary, held_out=test, predictor=z)
        shape = count, features * self._outputs
        coef = np.zeros(shape) if room is None or test is not None else room[split]
        return _Results(summary, coef.reshape(shape))

    def _call(
        self, splits: range, target: int, point: int, lams: np.ndarray, results: list[_Results]
    ) -> Any:
        job = self.job
        data = self.job.data
        own = (slice(None), target) if job.n_targets else ...
        y = _by_output(data.y[own])
        offset = _by_output(data.offset[own]) if data.has_offset else None
        if offset is not None and data.loss._is_of_residual:
            y -= offset
            offset = None
        least = data.loss._least(y.T) if data.loss._is_built_in else None
        column = target if job.n_targets else None
        weights = np.array([job.splits[s].weights(data, column).T for s in splits])
        weights = weights.reshape(len(splits), -1, len(data.y))
        start = job.start if job.starts is None else job.starts[point]
        request, (form,) = self._request(point, lams, [column])
        rows = core().RowData(
            X=self._design_for(splits[0], column),
            loss=self._loss,
            outputs=self._outputs,
            y=y,
            offset=offset if offset is not None and offset.any() else None,
            least=None if least is None else np.ascontiguousarray(least.T),
            weights=weights,
            start=None if start is None else np.ravel(start[own]),
            intercepts=intercepts_of(data, weights[0, 0], self._has_intercept),
            fit_intercept=self._has_intercept,
            standardize=bool(job.standardize),
        )
        try:
            return core().solve_rows(rows, form, request, _on_core(results))
        except MemoryError as error:
            raise out_of_memory(self._work, _FEWER) from error


class OperatorBackend(RowsBackend):
    """An X that gives only products. It is called from the caller's thread alone."""

    def _prepare(self) -> None:
        self.is_collective = True
        self._probed = functools.lru_cache(2)(self._probe)

    def _design_for(self, split: int, target: int | None) -> Any:
        return self._probed(split, None if self.job.data.target_weights is None else target)

    def _probe(self, split: int, target: int | None) -> Any:
        X = self.job.data.X
        weights = self.job.splits[split].weights(self.job.data, target)
        pooled = weights.reshape(len(weights), -1).mean(axis=1)
        columns = probe_columns(X, pooled, self._has_intercept)
        return core().Operator(X.shape[0], X.times, X.adjoint, *columns)


class GramBackend(_CoreBackend):
    """The squared loss on tall dense data, which reads X only once.

    A Gram matrix squares the conditioning. What it cannot certify goes to the ``fallback``.
    """

    def __init__(self, job: Job, fallback: Callable[[], Backend]) -> None:
        super().__init__(job)
        self._moments = FoldMoments(job)
        self._fallback = fallback
        self._width = job.fitting(3 * job.n_lams * job.data.X.shape[1], _MOST_TARGETS)
        self._whole = functools.cache(lambda: self._moments.system(0))

    def tasks(self) -> list[Task]:
        job = self.job
        shares = -(-8 * job.shares // len(job.splits))
        targets = pieces(job.targets, max(-(-len(job.targets) // shares), 4))
        return grid_of(pieces(range(len(job.splits)), 1), targets)

    def scales(self, point: int) -> tuple[float, float]:
        summaries = np.empty((len(self.job.targets), 0, _NUMBERS + 1))
        results = list(map(_Results, summaries))
        return self._call(self._whole(), self.job.targets, point, _NO_LAMS, results)

    def fill(
        self, task: Task, point: int, lams: np.ndarray, room: np.ndarray | None
    ) -> Iterator[Paths]:
        job = self.job
        split = task.splits[0]
        system = self._moments.system(split) if split else self._whole()
        for targets in pieces(task.targets, self._width):
            summary = np.empty((len(targets), len(lams), _NUMBERS + 1))
            if room is None or job.splits[split].test is not None:
                coef = np.zeros((len(targets), len(lams), len(system.scale)))
            else:
                coef = np.atleast_3d(room[split]).transpose(2, 0, 1)[targets.start : targets.stop]
            self._call(system, targets, point, lams, list(map(_Results, summary, coef)))
            cells = self._cells(point, coef.transpose(1, 2, 0), summary.T, summary.T[_NUMBERS])
            if job.tol > 0 and np.any(cells.status == Status.STALLED) and not job.data.is_shared:
                job.workers.advance(-cells.status.size)
                with (fallback := self._fallback()).computing():
                    yield from fallback.solve(Task(task.splits, targets), point, lams)
                continue
            test = system.test and system.test.of_targets(slice(targets.start, targets.stop))
            error = test and test.squared_error(coef.swapaxes(0, 1))
            yield Paths.of_targets(job, split, targets, cells, None, error)

    def _call(
        self, system: System, targets: range, point: int, lams: np.ndarray, results: list[_Results]
    ) -> tuple[float, float]:
        is_by_target = self.job.resolved[point].separable.l1.ndim == 2
        own = system.of_targets(slice(targets.start, targets.stop))
        request, forms = self._request(point, lams, targets if is_by_target else [0])
        scales: tuple[float, float] = core().solve_gram(
            *own.train,
            own.scale,
            own.centre + own.rest,
            own.level,
            forms,
            request,
            _on_core(results),
        )
        return scales
