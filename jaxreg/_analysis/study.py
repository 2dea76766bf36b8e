"""The fits of a path, one at a time, each with its rows' derivatives and its leverage."""

import dataclasses
import functools
import numbers
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jaxreg import losses
from jaxreg._analysis.face import free_directions
from jaxreg._analysis.leverage import HostDesign, Leverage
from jaxreg._analysis.rows import RowTerms, computing_for
from jaxreg._backend import Job
from jaxreg._core.boundary import EXACT
from jaxreg._core.resources import Resources
from jaxreg._core.workers import Workers
from jaxreg._data.class_weights import weigh_classes
from jaxreg._data.dataset import Dataset
from jaxreg._data.frames import encode
from jaxreg._linear.engines import choose_backend
from jaxreg._linear.fit import fit
from jaxreg._linear.lams import Scales
from jaxreg._linear.problem import (
    Settings,
    check_penalty,
    independent_targets,
    make_job,
    match_columns,
)
from jaxreg._linear.results import Fit, Path
from jaxreg._penalties.bounded import with_bound_times
from jaxreg._penalties.elementwise import l1
from jaxreg._penalties.penalty import Penalty, as_penalty
from jaxreg._sweep.extension import has_failed, next_extension
from jaxreg._sweep.sweeps import path, read_concrete
from jaxreg.losses._negative_binomial import lacks_theta

_ALONG_PATH = "lams", "coef", "intercept", "value", "steps", "multiplier", "status", "residual"


class StudiedFit(NamedTuple):
    """One fit. Its penalty is ``strength`` times the one that ``leverage`` was made for."""

    rows: RowTerms
    weights: np.ndarray
    leverage: Leverage
    strength: float
    columns: tuple[int, ...]  # its independent target, as an index into y's last axis
    place: int  # along the path
    is_unpenalized: bool
    is_step_exact: bool  # whether one Newton step gives the fit without a row


def require_curvature(what: str, loss: losses.Loss) -> None:
    if isinstance(loss, losses._Kinked):
        raise ValueError(f"{what} needs a smooth loss, and {loss} has a kink; use cross_validate")


@dataclasses.dataclass(frozen=True)
class Study:
    """A fit or a path, and what is needed to look into it. That is done in float64."""

    data: Dataset
    y: Any  # as it was given
    penalty: Penalty
    result: Any
    options: dict[str, Any]  # of `fit` or `path`
    solve_at: Callable[[np.ndarray], Path] | None  # for more λ, if the grid is an automatic one

    @classmethod
    def of(
        cls, what: str, X: Any, y: Any, loss: Any, penalty: Any, lams: Any, options: dict[str, Any]
    ) -> "Study":
        if refused := {"grid", "relax", "resamples"} & set(options):
            raise TypeError(f"{what} takes no {refused.pop()}; call it once for each point")
        if refused := {"kernel", "start"} & set(options):
            raise TypeError(f"{what} takes no {refused.pop()}")
        formula, fit_intercept = options.pop("formula", None), options.get("fit_intercept", True)
        sample_weight = options.get("sample_weight")
        X, y, options["fit_intercept"] = encode(X, y, formula, fit_intercept, sample_weight)
        data = read_concrete(what, X, y, loss, sample_weight, options.get("offset"))
        data = weigh_classes(data, options.get("class_weight"))
        require_curvature(what, data.loss)
        data.require_row_weights(what)
        if data.loss.outputs is not None or data.loss._couples_rows:
            raise ValueError(f"{what} does not take {data.loss}; use cross_validate")
        penalty = l1() if penalty is None and lams is not None else as_penalty(penalty)
        arguments = X, y, loss, penalty
        result = fit(*arguments, **options) if lams is None else path(*arguments, lams, **options)
        if lacks_theta(data.loss):
            data = dataclasses.replace(data, loss=result.loss)
        is_automatic = isinstance(lams, numbers.Integral) and options.get("lam_ratio") is None
        further: dict[str, Any] = options | {"checkpoint": None}  # it holds the first stretch
        solve_at = functools.partial(path, X, y, data.loss, penalty, **further)
        matched = match_columns(data, penalty)
        return cls(data, y, matched, result, options, solve_at if is_automatic else None)

    @property
    def is_lone(self) -> bool:
        return isinstance(self.result, Fit)

    @property
    def lams(self) -> np.ndarray:
        """What multiplies the penalty in each fit."""
        return np.ones(1) if self.is_lone else np.asarray(self.result.lams, float)

    @property
    def fit_intercept(self) -> bool:
        return bool(self.options["fit_intercept"])

    @property
    def standardize(self) -> bool:
        return bool(self.options.get("standardize"))

    @property
    def resources(self) -> Resources:
        options = self.options
        return Resources.of(
            options.get("devices"), options.get("memory"), options.get("method", "auto")
        )

    @property
    def sweeps_bound(self) -> bool:
        return not self.is_lone and all(term.atom.is_constraint for term in self.penalty._terms)

    @property
    def n_targets(self) -> int:
        return independent_targets(self.data, self.penalty)

    @property
    def free_outputs(self) -> int:
        """How many numbers one row of one problem has to fit."""
        outputs = self.data.n_outputs // (self.n_targets or 1)
        return int(outputs - self.data.loss._is_shift_invariant)

    def tabulate(self, measure: Callable[[StudiedFit], Any]) -> np.ndarray:
        """``measure`` of every fit, with the axes (λ, ...[, independent target])."""
        with computing_for(self.data.loss):
            table = np.array([measure(solved) for solved in self._solutions()])
        if not self.n_targets:
            return table
        return np.moveaxis(table.reshape(self.n_targets, -1, *table.shape[1:]), 0, -1)

    def extended(
        self, tabulate: Callable[[Self], np.ndarray], errors: Callable[[np.ndarray], np.ndarray]
    ) -> tuple[Self, np.ndarray]:
        """The study and its table, with an automatic grid gone on until the errors have turned.

        Args:
            tabulate: a table with λ first, for a study of any stretch of the path.
            errors: (λ[, target]), from such a table. 0 is perfect, and NaN is unknown.
        """
        table = tabulate(self)
        if self.solve_at is None:
            return self, table
        whole, count = self.result, len(self.lams)
        with Workers(self.resources.own_devices) as workers:
            job = self.job(workers)
            scales = [Scales(choose_backend(job), 0)]
            while True:
                lams = np.asarray(whole.lams, float)[None]
                curves = np.reshape(errors(table), (*lams.shape, -1))
                curves = np.where(np.isfinite(curves), curves, np.nan)
                curves[has_failed(np.asarray(whole.status)).reshape(curves.shape)] = np.nan
                extension = next_extension(job, scales, lams, curves, count)
                if extension is None:
                    return dataclasses.replace(self, result=whole), table
                part = dataclasses.replace(self, result=self.solve_at(extension.lams[0]))
                table = extension.join(table, tabulate(part), 0)
                arrays = {
                    name: extension.join(getattr(whole, name), getattr(part.result, name), 0)
                    for name in _ALONG_PATH
                    if getattr(whole, name) is not None
                }
                whole = whole._replace(**self.data.boundary.export(arrays))

    def job(self, workers: Workers) -> Job:
        """The same problem on all the rows, for a backend to solve."""
        options = self.options
        settings = Settings(
            fit_intercept=self.fit_intercept,
            standardize=self.standardize,
            tol=options.get("tol"),
            max_steps=None if options.get("solver") else options.get("max_steps"),
            resources=self.resources,
        )
        return make_job(
            self.data,
            [self.penalty],
            settings,
            workers,
            n_lams=len(self.lams),
            sweeps_bound=self.sweeps_bound,
        )

    def export(self, table: np.ndarray) -> Any:
        """A table in the caller's precision, and without the axis of λ for a lone fit."""
        table = np.asarray(table[0] if self.is_lone else table, self.data.boundary.dtype)
        return self.data.boundary.export(table)

    def choose(self, badness: np.ndarray) -> tuple[Any, Fit]:
        """Each target's least bad λ, and the fit there."""
        index = np.where(np.isnan(badness), np.inf, badness).argmin(axis=0)
        return self.result.lams[index], self.result._each_target_at((index,))

    def _solutions(self) -> Iterator[StudiedFit]:
        y, offset, loss = EXACT.cast((self.data.y, self.data.offset, self.data.loss))
        data, penalty = dataclasses.replace(self.data, boundary=EXACT), EXACT.cast(self.penalty)
        resolved = check_penalty(data, penalty, self.standardize)
        design = HostDesign(data, self.fit_intercept, self.standardize)
        fits = [self.result] if self.is_lone else list(self.result)
        lams, is_quadratic = self.lams, type(loss) is losses.Squared
        atoms = [
            term.atom for term in penalty._terms if np.any(term.strength) or term.atom.is_constraint
        ]
        # For a quadratic problem, one decomposition serves every λ > 0 and every target.
        is_shared = is_quadratic and all(atom.is_quadratic for atom in atoms)
        is_exact = is_shared and not self.standardize  # or each refit would have its own scales
        is_by_target = bool(self.n_targets) and resolved.separable.l1.ndim == 2
        is_shared &= not is_by_target
        middle = float(np.median(lams[lams > 0])) if lams.any() else 0.0
        known: dict[float, Leverage] = {}
        for target in range(self.n_targets or 1):
            own = (target,) if self.n_targets else ()
            whole = (
                jax.tree.map(operator.itemgetter((..., *own)), resolved)
                if is_by_target
                else resolved
            )
            for place, (lam, each) in enumerate(zip(lams, fits, strict=True)):
                coef, intercept = (
                    np.asarray(v, float)[..., *own] for v in (each.coef, each.intercept)
                )
                z = design.predictor(coef, intercept) + offset[..., *own]
                rows = RowTerms.at(loss, y[..., *own], z, data.weights > 0)
                base = middle if is_shared and lam else lam
                if not is_shared:
                    known.clear()
                if base not in known:
                    at = design.solution(
                        coef, rows, self.data.boundary.dtype, np.max(each.residual)
                    )
                    scaled = (
                        with_bound_times(whole, base) if self.sweeps_bound else whole.times(base)
                    )
                    known[base] = design.leverage(free_directions(scaled, at), rows)
                is_unpenalized = not any(atom.is_constraint or lam for atom in atoms)
                yield StudiedFit(
                    rows=rows,
                    weights=data.weights,
                    leverage=known[base],
                    strength=lam / base if base else 1,
                    columns=own,
                    place=place,
                    is_unpenalized=is_unpenalized,
                    is_step_exact=is_exact or (is_unpenalized and is_quadratic),
                )
