"""Hyperparameters by descent on the held-out loss, or on the marginal likelihood."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any, Literal

import jax
import numpy as np

from jaxreg import losses
from jaxreg._analysis.dispersion import check_dispersion, known_dispersion, why_no_likelihood
from jaxreg._analysis.estimates import Inference
from jaxreg._analysis.held_out_mean import descend_on_folds
from jaxreg._analysis.inference import model_based
from jaxreg._analysis.observed import Observed
from jaxreg._analysis.prior import needs_reference_levels, ridges_of
from jaxreg._analysis.reml import MarginalLikelihood, middle_logs
from jaxreg._analysis.rows import computing_for
from jaxreg._analysis.search import LogSpace, Visit
from jaxreg._analysis.study import require_curvature
from jaxreg._analysis.weighting import Weighting, check_weighting, may_be_repeats
from jaxreg._core import checks
from jaxreg._core.blas import blas_threads
from jaxreg._core.boundary import EXACT, warn
from jaxreg._core.module import PyTree
from jaxreg._core.resources import require_room
from jaxreg._core.result import Summarized, Table
from jaxreg._data.dataset import Dataset
from jaxreg._data.folds import read_folds
from jaxreg._data.frames import encode
from jaxreg._designs.centring import column_moments
from jaxreg._linear.fit import fit
from jaxreg._linear.problem import TOLERANCES, Settings, match_columns
from jaxreg._linear.results import Fit
from jaxreg._penalties.penalty import Penalty, as_penalty
from jaxreg._penalties.smooth import smooth_terms
from jaxreg._sweep.sweeps import read_concrete
from jaxreg._sweep.theta import with_held_theta

_FOLDS = 5
_LEVEL = 0.95
_FEWEST_FOR_THREADS = 256  # columns; on fewer, the threads of BLAS mostly wait for each other
_SHOWN = 40  # terms in a summary


class Tuning(Summarized):
    """The result of `tune`.

    Attributes:
        params: the best hyperparameters found, shaped like the start. With no start, they are a
            dictionary with an entry for each smooth term.
        mean: their mean held-out deviance. It flatters them, so judge ``best`` on other rows. Under
            ``score="reml"`` it is minus the log marginal likelihood of an observation, less a
            constant.
        best: the `Fit` on all the rows with them.
        residual: the largest |∂ log mean / ∂ log param| that the bounds do not block. Under
            ``score="reml"``, the marginal likelihood of all the rows takes the place of the mean.
        converged: whether that is within ``tol``. At a kink of a sparse penalty it need not be.
        history: the mean at the start and after each step.
        inference: under ``score="reml"``, the `Inference` of ``best`` at 95%; else None.
    """

    params: PyTree
    mean: Any
    best: Fit
    residual: Any
    converged: Any
    history: Any
    inference: Inference | None = None

    @property
    def edf(self) -> dict[Any, float]:
        """`Inference.edf`: each term's effective degrees of freedom, under ``score="reml"``."""
        if self.inference is None:
            raise AttributeError("edf needs score='reml'; or pass the penalty to jr.inference")
        return self.inference.edf

    def _summary(self) -> dict[str, Any]:
        mean = f"{self.mean:.6g}, from {self.history[0]:.6g} in {len(self.history) - 1} steps"
        rows = [[term, f"{edf:.2f}"] for term, edf in self.edf.items()] if self.inference else []
        edf = (
            Table([], rows[:_SHOWN], f"the first {_SHOWN}" * (len(rows) > _SHOWN)) if rows else None
        )
        return {"params": self.params, "edf": edf, "mean": mean, "converged": self.converged}


def tune(
    X: Any,
    y: Any = None,
    loss: Any = "squared",
    *,
    penalty: Callable[[Any], Penalty],
    start: PyTree = None,
    score: Literal["deviance", "reml"] = "deviance",
    formula: str | None = None,
    folds: Any = _FOLDS,
    bounds: tuple[Any, Any] | None = None,
    tol: float = 1e-4,
    max_steps: int = 200,
    groups: Any = None,
    seed: int = 0,
    sample_weight: Any = None,
    weighting: Weighting = None,
    dispersion: Any = None,
    offset: Any = None,
    fit_intercept: bool = True,
    standardize: bool = False,
) -> Tuning:
    """Choose the hyperparameters of a penalty, by descent on their logarithms to a local minimum.

    Arguments that are not listed here are those of `cross_validate`.

    Args:
        penalty: a function from the hyperparameters to a penalty, such as `smooth`.
        start: any pytree of positive numbers. For the smooth terms of a formula it may be left out.
        score: ``"deviance"`` is the mean held-out deviance. L-BFGS descends on it with gradients
            through the fits, so JAX must be able to trace ``penalty``. If the score is flat at
            ``start``, it first tries ``start`` times each power of ten in bounds.
            ``"reml"`` is the Laplace approximation of the marginal likelihood. It takes Newton
            steps, needs no folds, and compiles nothing. The penalty must be a sum of `smooth` and
            `l2` terms, whose strengths the hyperparameters are.
        weighting, dispersion: for ``"reml"``, as in `inference`. Weights that are not whole numbers
            count as precisions.
        folds: as in `cross_validate`. For one validation set, give ``[(train, validation)]``.
        bounds: (lower, upper), numbers or pytrees like ``start``; by default 10¹⁸ times either way.
        tol, max_steps: of the descent; see `Tuning`.

    >>> tuning = jr.tune(X, y, penalty=lambda lams: jr.l2(lams), start=np.full(10, 1e-3))
    >>> print(tuning.mean < tuning.history[0], tuning.params.shape)
    True (10,)
    >>> import pandas
    >>> table = pandas.DataFrame({"age": X[:, 0], "bmi": X[:, 2]})
    >>> tuning = jr.tune(table, y, penalty=jr.smooth, formula="s(age) + s(bmi)", score="reml")
    >>> {term: round(edf, 1) for term, edf in tuning.edf.items()}
    {'s(age)': 2.6, 's(bmi)': 1.0}
    """
    if isinstance(penalty, Penalty) or not callable(penalty):
        raise TypeError(
            "penalty must be a function of the hyperparameters, such as jr.smooth or "
            "lambda a: a * jr.l1()"
        )
    if not (isinstance(score, str) and score in ("deviance", "reml")):
        raise ValueError(f"score must be 'deviance' or 'reml', not {score!r}")
    is_reml = score == "reml"
    if is_reml and not (groups is None and np.isscalar(folds) and folds == _FOLDS):
        raise ValueError("score='reml' holds out no rows, so leave out folds and groups")
    if not is_reml and (weighting is not None or dispersion is not None):
        raise ValueError("weighting and dispersion matter only to score='reml'")
    tol = checks.number("tol", tol)
    max_steps = checks.count("max_steps", max_steps)
    loss = losses._as_loss(loss)
    identifiable = is_reml and (start is None or needs_reference_levels(as_penalty(penalty(start))))
    has_level = fit_intercept or (is_reml and loss._couples_rows)
    X, y, fit_intercept = encode(X, y, formula, has_level, sample_weight, identifiable=identifiable)
    data = read_concrete("tune", X, y, loss, sample_weight, offset)
    require_curvature("tune", data.loss)
    data.require_row_weights("tune")
    settings = Settings(fit_intercept=fit_intercept, standardize=standardize)
    boundary = data.boundary

    def penalty_at(params: PyTree) -> Penalty:
        return match_columns(data, as_penalty(penalty(params)))

    if is_reml:
        _require_likelihood(data, sample_weight, weighting, dispersion)
        known = known_dispersion(data.loss, dispersion)
        if known or not (weighting or may_be_repeats(data, sample_weight)):
            weighting = "precision"
        observed = Observed.of(data, y, sample_weight, weighting, fit_intercept, standardize)
        start = _first_strengths(data, bounds) if start is None else start
        space = LogSpace.of(start, bounds, float)
        tuning = _by_reml(data, observed, penalty_at, settings, known, space, tol, max_steps)
        return boundary.export(boundary.cast(tuning))

    splits = read_folds(data, folds, groups, seed)
    start = _first_strengths(data, bounds) if start is None else start
    space = LogSpace.of(start, bounds, boundary.dtype)
    data = with_held_theta(data, penalty_at(space.params(space.start)), settings)
    visits = descend_on_folds(data, penalty, settings, splits, space, tol, max_steps)
    best = fit(
        X,
        y,
        data.loss,
        penalty(space.params(visits[-1].point)),
        sample_weight=sample_weight,
        offset=offset,
        fit_intercept=fit_intercept,
        standardize=standardize,
    )
    return boundary.export(_result(visits, space, best, tol, max_steps))


def _require_likelihood(
    data: Dataset, sample_weight: Any, weighting: Weighting, dispersion: Any
) -> None:
    check_weighting(weighting)
    check_dispersion(data.loss, dispersion)
    if data.outputs and not data.loss._is_joint:
        raise ValueError("score='reml' takes one target; call tune once for each column of y")
    if doubt := why_no_likelihood(data, sample_weight, dispersion):
        raise ValueError(f"score='reml' needs a likelihood, and {doubt}")
    size = (data.X.shape[1] + 1) * data.n_outputs
    require_room("the information matrix", 6 * size**2, float, "use fewer columns")


def _first_strengths(data: Dataset, bounds: tuple[Any, Any] | None) -> dict[Any, Any]:
    """For each smooth term, strengths that leave it about half of its degrees of freedom."""
    columns = data.coef_names[0]
    if not (columns and columns.smooths):
        raise TypeError("tune needs a start, unless the formula has smooth terms, such as s(age)")
    terms = smooth_terms(columns)
    variances = column_moments(data)[1]
    start = {
        term: np.exp(middle_logs(variances, own.parts_among(columns))).squeeze()
        for term, own in terms.items()
    }
    lower, upper = (jax.tree.broadcast(bound, start) for bound in bounds or (0, np.inf))
    return dict(jax.tree.map(np.clip, start, lower, upper))


def _by_reml(
    data: Dataset,
    observed: Observed,
    penalty_at: Callable[[PyTree], Penalty],
    settings: Settings,
    dispersion: float | None,
    space: LogSpace,
    tol: float,
    max_steps: int,
) -> Tuning:
    y, offset = EXACT.cast((data.y, data.offset))
    data = dataclasses.replace(data, y=y, offset=offset, boundary=EXACT)

    def penalty_of(logs: np.ndarray) -> Penalty:
        return penalty_at(space.params(logs))

    ridges = ridges_of(data, penalty_of, len(space.start))
    search = MarginalLikelihood(data, observed, settings, penalty_of, ridges, dispersion)
    is_narrow = data.X.shape[1] < _FEWEST_FOR_THREADS
    with computing_for(data.loss), blas_threads(1) if is_narrow else contextlib.nullcontext():
        visits, best = search.maximize(space.start, space.lower, space.upper, tol, max_steps)
        found = model_based(data, observed, best, penalty_of(visits[-1].point), dispersion, _LEVEL)
    EXACT.report("tune", best.status, best.residual, TOLERANCES[0])
    tuning = _result(visits, space, best, tol, 0)
    return tuning._replace(inference=found, converged=tuning.converged & best.converged)


def _result(visits: list[Visit], space: LogSpace, best: Fit, tol: float, patience: int) -> Tuning:
    """It warns if the search took more than ``patience`` steps, and is short of ``tol``."""
    last = visits[-1]
    if not last.residual <= tol and len(visits) > patience:
        warn(
            f"tune did not converge in {len(visits) - 1} steps (residual {last.residual:.1e}, "
            f"tol {tol:.1e}): raise max_steps, or use fewer columns if they fit y exactly."
        )
    history = np.array([visit.value for visit in visits], space.dtype)
    residual = np.asarray(last.residual, space.dtype)
    return Tuning(space.params(last.point), history[-1], best, residual, residual <= tol, history)
