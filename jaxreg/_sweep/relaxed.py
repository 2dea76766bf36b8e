"""Relaxed fits (Meinshausen, 2007), in the simplified form of Hastie and the Tibshiranis (2020):

    γ·fit + (1 − γ)·refit,

where the refit minimizes the loss alone, within the penalty's constraints, over the coefficients
that the fit has left non-zero. Where their columns are collinear and the only constraints are
bounds, it is the shortest such minimizer.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxreg._backend import Backend, Cells, Engine, Job, Paths, Task
from jaxreg._core.arrays import bucket
from jaxreg._core.boundary import warn
from jaxreg._core.status import Status
from jaxreg._data.dataset import Dataset
from jaxreg._data.folds import Split
from jaxreg._linear.engines import choose_backend
from jaxreg._linear.problem import make_job, settings_of
from jaxreg._penalties.elementwise import Box, box
from jaxreg._penalties.penalty import Penalty
from jaxreg._sweep.extension import has_failed
from jaxreg._sweep.shortest import WeightedDesign


class RelaxedBackend(Backend):
    """Any backend's paths, relaxed. Each λ comes once for each γ, in the order of ``mixes``."""

    def __init__(self, job: Job, mixes: list[float]) -> None:
        super().__init__(job)
        # A split that holds nothing out is sure to give its coefficients.
        splits = [Split(split.repeats) for split in job.splits]
        self._inner = choose_backend(
            dataclasses.replace(
                job, splits=splits, wants_squared_error=False, wants_deviance=False, score=None
            )
        )
        if self._inner.uses_xla and any(each.splits for each in job.resolved):
            raise ValueError(
                "relax needs exact zeros, and under a penalty with no exact prox only the native "
                "engine gives them; use method='coordinates', on data in memory"
            )
        self._mixes = np.array(mixes)
        self.is_collective = self._inner.is_collective

    @property
    def engine(self) -> Engine:
        return self._inner.engine

    def computing(self) -> Any:
        return self._inner.computing()

    def tasks(self) -> list[Task]:
        return self._inner.tasks()

    def scales(self, point: int) -> tuple[float, float]:
        return self._inner.scales(point)

    def solve(self, task: Task, point: int, lams: np.ndarray) -> Iterator[Paths]:
        for paths in self._inner.solve(task, point, lams[:: len(self._mixes)]):
            fit = _with_intercept(paths)
            refit = self._refit(paths, point)
            yield Paths(paths.split, paths.targets, _blend(fit, refit, self._mixes))
            self.job.workers.advance((len(self._mixes) - 1) * fit.status.size)

    def _refit(self, paths: Paths, point: int) -> Cells:
        job = self.job
        data = self.job.data
        coef = paths.cells.coef
        split = job.splits[paths.split]
        form = job.resolved[point].separable
        # The columns that a plain lasso selects are independent, unless it has many solutions too.
        shortens = bool(np.any(form.l2)) or not job.resolved[point].is_elementwise
        if shortens:
            data.require_columns(f"relax under {job.penalties[point]}")
        terms = job.penalties[point]._terms
        sets = Penalty(
            tuple(t for t in terms if t.atom.is_constraint and not isinstance(t.atom, Box))
        )
        if sets._terms or data.loss._is_joint or not data.outputs:
            own = dataclasses.replace(data, weights=split.weights(data))
            return self._on_supports(own, coef, form.lower, form.upper, shortens, sets)
        each = []  # with no penalty, nothing couples the targets
        for k, target in enumerate(range(data.n_outputs)[paths.columns(job)]):
            arrays = {"y": data.y[:, target], "offset": data.offset[:, target]}
            own = dataclasses.replace(
                data, **arrays, weights=split.weights(data, target), target_weights=None
            )
            lower, upper = (v if v.ndim == 1 else v[:, target] for v in (form.lower, form.upper))
            each.append(self._on_supports(own, coef[..., k], lower, upper, shortens, sets))
        cells: Cells = jax.tree.map(lambda *values: np.stack(values, axis=-1), *each)
        if job.n_targets:
            return cells
        worst = (values.max(axis=-1) for values in (cells.residual, cells.status, cells.steps))
        return Cells(cells.coef, cells.level, cells.value.sum(axis=-1), *worst)

    def _on_supports(
        self, data: Dataset, path: np.ndarray, lower: Any, upper: Any, shortens: bool, sets: Penalty
    ) -> Cells:
        """The refit at each λ of ``path``. Its distinct supports are the grid points of one job."""
        job = self.job
        columns = np.arange(data.X.shape[1]) if sets._terms else self._columns(data, path)
        starts = np.asarray(path[:, columns], float)
        changes = np.append(True, np.diff(starts != 0, axis=0).any(axis=(*range(1, path.ndim),)))
        starts = starts[changes]
        if len(columns) < data.X.shape[1]:
            data = dataclasses.replace(data, X=data.X[:, columns], is_mapped=False)
        data = dataclasses.replace(data, feature_names=None, target_names=None)
        lower, upper = (np.where(starts != 0, bound[columns], 0) for bound in (lower, upper))
        penalties = [box(*bounds) + sets for bounds in zip(lower, upper, strict=True)]
        resources = dataclasses.replace(job.resources, devices=())
        own = make_job(data, penalties, settings_of(job), job.workers)
        own = dataclasses.replace(own, resources=resources, starts=starts)
        backend = choose_backend(own)
        with backend.computing():
            found = [
                _with_intercept(paths)
                for point in range(len(penalties))
                for paths in backend.solve(Task(range(1), range(1)), point, np.ones(1))
            ]
        job.workers.advance(-len(found))  # `solve` counts them, as mixes
        cells: Cells = jax.tree.map(lambda *values: np.concatenate(values), *found)
        cells = _shortest(own, cells, lower, upper) if shortens and not sets._terms else cells
        cells = cells.at(np.cumsum(changes) - 1)
        coef = np.zeros(path.shape)
        coef[:, columns] = cells.coef
        return cells._replace(coef=coef)

    def _columns(self, data: Dataset, path: np.ndarray) -> np.ndarray:
        """Those of X that the refits need, and maybe more."""
        is_used = path.any(axis=(0, *range(2, path.ndim)))
        count = max(int(is_used.sum()), 1)
        if data.streams(self.job.resources.memory):  # a copy might not fit
            count = len(is_used)
        elif self._inner.uses_xla:  # each shape is compiled
            count = bucket(count)
        return np.sort(np.argsort(~is_used, kind="stable")[:count])


def _shortest(job: Job, refits: Cells, lower: np.ndarray, upper: np.ndarray) -> Cells:
    """The refits of least norm with the same losses. The bounds are shaped like their ``coef``."""
    data = job.data
    coef = refits.coef.copy()
    is_centred = job.fit_intercept or data.loss._couples_rows
    columns = WeightedDesign(data.X, np.asarray(data.weights, float), is_centred, job.standardize)
    if data.loss._is_shift_invariant and data.outputs:  # only the classes' differences count
        is_free = (upper - lower == np.inf).all(axis=-1, keepdims=True)
        coef -= is_free * coef.mean(axis=-1, keepdims=True)
    if not columns.are_independent:
        for place in np.flatnonzero(~has_failed(refits.status)):
            for output in np.ndindex(data.outputs):
                at: Any = place, slice(None), *output
                coef[at] = columns.shortest(coef[at], lower[at], upper[at])
    shift = np.tensordot(columns.centre, coef - refits.coef, (0, 1))
    return refits._replace(coef=coef, level=refits.level - job.fit_intercept * shift)


def _with_intercept(paths: Paths) -> Cells:
    coef = np.asarray(paths.cells.coef, float)
    return paths.cells._replace(coef=coef, level=paths.intercept, multiplier=None)


def _blend(fit: Cells, refit: Cells, mixes: np.ndarray) -> Cells:
    """Each λ's mixes, one after another. A mix is only as good as the worse of its two fits."""

    def each_mix(combine: Any, a: Any, b: Any) -> Any:
        mixed = np.stack([a if mix == 1 else combine(a, b, mix) for mix in mixes], axis=1)
        return mixed.reshape(-1, *a.shape[1:])

    def between(a: Any, b: Any, mix: float) -> Any:
        return mix * a + (1 - mix) * b

    rules = (
        *(between,) * 3,
        lambda a, b, _: np.maximum(a, b),
        lambda a, b, _: np.where(a == Status.CONVERGED, b, a),
        lambda a, b, _: a + b,
    )
    with np.errstate(invalid="ignore"):  # a refit that diverged
        return Cells(*map(each_mix, rules, fit, refit))


def without_missing_refits(scores: Any, status: Any) -> Any:
    """The folds' scores, with NaN wherever some split has a refit with no minimizer.

    Such a score only tells where the solver gave up.
    """
    return np.where((status == Status.NO_MINIMIZER).any(axis=0), np.nan, scores)


def report_missing_refits(status: Any) -> Any:
    """Warn about the refits that have no minimizer, and give the statuses that remain to report."""
    is_missing = np.asarray(status) == Status.NO_MINIMIZER
    if is_missing.any():
        warn(
            f"{is_missing.sum()} of {is_missing.size} relaxed fits did not converge, since their "
            "refit has no minimizer: with no penalty, the selected columns separate the classes or "
            "the events, and their coefficients grow without bound. Cross-validation passes over "
            "those fits. To leave them out, end the path sooner with lam_ratio or lams."
        )
    return np.where(is_missing, Status.CONVERGED, status)
