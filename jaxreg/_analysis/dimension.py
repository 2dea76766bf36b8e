"""Degrees of freedom, and the criteria that are built on them."""

from typing import Any

import numpy as np
import scipy.linalg
import scipy.optimize

from jaxreg._analysis.saturation import (
    events,
    fold_count,
    informative_rows,
    is_saturated,
    may_saturate,
)
from jaxreg._analysis.study import StudiedFit, Study
from jaxreg._analysis.weighting import (
    Weighting,
    check_weighting,
    has_unit_dispersion,
    likelihood_weights,
    observations,
)
from jaxreg._core import checks
from jaxreg._core.result import Summarized
from jaxreg._data.dataset import read_features
from jaxreg._data.frames import encode
from jaxreg._linear.results import Fit, Path
from jaxreg._sweep.sweeps import cross_validate, read_concrete
from jaxreg.losses._negative_binomial import is_estimated


def effective_dim(
    X: Any,
    y: Any = None,
    loss: Any = "squared",
    penalty: Any = None,
    lams: Any = None,
    **options: Any,
) -> Any:
    """The degrees of freedom of a fit: the trace of ∂ŷ/∂y, in which an intercept counts 1.

    It is Σ s²/(s² + Nλ) for ridge, and the number of non-zeros for the lasso. Arguments are those
    of `fit`; with ``lams`` they are those of `path`, and the result has an entry for each λ.
    Independent targets add a last axis.

    >>> print(jr.effective_dim(X, y, penalty=0.5 * jr.l1()).round(6))
    5.0
    """
    study = Study.of("effective_dim", X, y, loss, penalty, lams, options)
    return study.export(study.tabulate(_dimension))


def _dimension(solved: StudiedFit) -> Any:
    rows, leverage = solved.rows, solved.leverage
    gains = leverage.gains(solved.strength)
    if np.array_equal(rows.response, rows.hessian):
        return leverage.loss @ gains
    return np.einsum("i,ikl,ilk->", solved.weights, leverage.own(gains), rows.response)


def ridge_lam(
    X: Any,
    dim: Any,
    *,
    formula: str | None = None,
    sample_weight: Any = None,
    fit_intercept: bool = True,
    standardize: bool = False,
) -> Any:
    """The λ at which ridge on a dense X has the `effective_dim` ``dim``, a number or a sequence.

    ``dim`` counts the intercept, and may be up to the rank of the design, where λ is 0.

    >>> print(jr.effective_dim(X, y, penalty=jr.ridge_lam(X, 5) * jr.l2()).round(6))
    5.0
    """
    X, _, fit_intercept = encode(X, None, formula, fit_intercept, sample_weight, dense=True)
    y = np.zeros(read_features(X.values).shape[0])
    data = read_concrete("ridge_lam", X, y, "squared", sample_weight, None)
    if not data.is_dense:
        raise TypeError("ridge_lam needs a dense X")
    data.require_finite()
    A, weights = data.X.astype(float), data.weights
    centred = A - A[weights.argmax()]
    centred -= weights @ centred
    spread = np.sqrt(weights @ centred**2)
    A = (centred if fit_intercept else A) / np.where(standardize & (spread > 0), spread, 1)
    sizes = scipy.linalg.svdvals(A * np.sqrt(weights)[:, None])
    squares = sizes[sizes > max(A.shape) * np.finfo(float).eps * sizes[0]] ** 2

    def solve(freedom: float) -> float:
        def excess(log_lam: float) -> float:
            return float(np.sum(squares / (squares + np.exp(log_lam))) - freedom)

        low, high = np.log(squares[-1]) - 50, np.log(squares.sum() / freedom) + 1
        return float(np.exp(scipy.optimize.brentq(excess, low, high))) if excess(low) > 0 else 0.0

    dim, least = checks.strengths("dim", dim), int(fit_intercept)
    rule = f"above {least} and at most {least + len(squares)}, the rank of the design"
    checks.require("dim", dim, (dim > least) & (dim <= least + len(squares)), rule, "entry")
    return data.boundary.export(np.vectorize(solve, [data.boundary.dtype])(dim - least))


class InformationCriteria(Summarized):
    """Estimates of prediction error along a path, from the training rows alone. Lower is better.

    Attributes:
        dim: (λ[, target]): the `effective_dim`.
        gcv, aic, bic: the criteria, shaped alike. They are infinite at a fit that is saturated.
        lam_min: the λ that each criterion chooses, by its name.
        best: the `Fit` there, by the same names.
        path: the `Path`.
    """

    dim: Any
    gcv: Any
    aic: Any
    bic: Any
    lam_min: dict[str, Any]
    best: dict[str, Fit]
    path: Path

    @property
    def lams(self) -> Any:
        """The λ grid, ``path.lams``."""
        return self.path.lams

    def _summary(self) -> dict[str, Any]:
        chosen = {f"lam_min[{name!r}]": np.asarray(lam)[()] for name, lam in self.lam_min.items()}
        return {"lams": self.path._summary()["lams"], **chosen}


def information_criteria(
    X: Any,
    y: Any = None,
    loss: Any = "squared",
    penalty: Any = None,
    lams: Any = 100,
    *,
    weighting: Weighting = None,
    **options: Any,
) -> InformationCriteria:
    """GCV, AIC and BIC along a `path`, whose arguments it takes.

    With the mean deviance D and the `effective_dim` d, GCV is D/(1 − d/N)², AIC is L + 2d, and BIC
    is L + d·log N. For counts and labels, L is the weighted sum of the rows' deviances. For the
    rest, whose dispersion is unknown, L is N·log D. N counts the observations. Under the
    negative binomial loss the criteria can compare values of θ, and an estimated θ adds 1 to d in
    AIC and BIC.

    The formulas fail as a fit nears interpolation. So a path with fewer than five observations for
    each degree of freedom is cross-validated, and the criteria are infinite where that shows a fit
    to be following the noise. An automatic grid goes on as that of `cross_validate` does, by GCV.

    Args:
        weighting: what ``sample_weight`` means, as in `inference`. Pass ``"precision"`` for rows
            that are the means of groups, weighted by their sizes.

    >>> criteria = jr.information_criteria(X, y, penalty=jr.l1())
    >>> print(np.count_nonzero(criteria.best["bic"].coef))
    7
    """
    check_weighting(weighting)
    if options.get("class_weight") is not None:
        raise TypeError("with class_weight the loss is no likelihood; use cross_validate or loo")
    lams = 100 if lams is None else lams
    study = Study.of("information_criteria", X, y, loss, penalty, lams, dict(options))
    data = study.data
    sample_weight = options.get("sample_weight")
    weights = likelihood_weights(data, study.y, sample_weight)
    counts = observations(data, sample_weight, weighting)
    is_known = has_unit_dispersion(data, sample_weight)
    n = counts.sum()
    freedom = n * study.free_outputs
    # A negative binomial's deviance has a part that depends on θ, and that no fit can lower.
    floors = data.loss._least_deviance(np.asarray(data.y, float))
    floor = data.weights @ floors if np.ndim(floors) else 0.0

    def tabulate(part: Study) -> np.ndarray:
        return part.tabulate(lambda fit: (_dimension(fit), fit.weights @ fit.rows.deviance))

    def errors(table: np.ndarray) -> np.ndarray:
        """GCV. Near interpolation it falls for no good reason, which must not draw the grid on."""
        share = table[:, 0] / freedom
        gcv = (table[:, 1] - floor) / (1 - np.minimum(share, 0.5)) ** 2
        return np.asarray(np.where(share < 0.5, gcv, gcv[0]))

    study, both = study.extended(tabulate, errors)
    dim = both[:, 0]
    deviance = both[:, 1]
    if not data.loss._is_built_in and (deviance < 0).any():
        raise ValueError(
            f"the criteria need a deviance, which is 0 at a perfect fit, but {data.loss} is "
            "negative. Define deviance in a subclass of jr.losses.Loss, or use cross_validate"
        )

    trials = weights.sum() if is_known and data.loss._is_classifier else n
    outputs = data.n_outputs // (study.n_targets or 1)
    with np.errstate(divide="ignore", invalid="ignore"):  # a perfect fit has no finite criterion
        misfit = weights.sum() * deviance if is_known else n * outputs * np.log(deviance / outputs)
        gcv = floor + (deviance - floor) / np.maximum(1 - dim / freedom, 0) ** 2
    size = dim + is_estimated(data.loss)
    values = {"gcv": gcv, "aic": misfit + 2 * size, "bic": misfit + np.log(trials) * size}

    doubts = _doubts(study, dim, counts, weights if is_known else None)
    if np.any(list(doubts.values())):
        options.pop("checkpoint", None)  # it holds the path
        folds = fold_count(int(np.count_nonzero(counts)), data.X.shape[1])
        checked = cross_validate(
            X, y, data.loss, penalty, study.result.lams, folds, score="deviance", **options
        )
        is_lost = is_saturated(deviance, checked, floor)
        values = {name: np.where(doubts[name] & is_lost, np.inf, v) for name, v in values.items()}
    chosen = {name: study.choose(badness) for name, badness in values.items()}
    return InformationCriteria(
        **{name: study.export(each) for name, each in {"dim": dim, **values}.items()},
        lam_min={name: lam for name, (lam, _) in chosen.items()},
        best={name: fit for name, (_, fit) in chosen.items()},
        path=study.result,
    )


def _doubts(
    study: Study, dim: np.ndarray, counts: np.ndarray, weights: np.ndarray | None
) -> dict[str, np.ndarray]:
    """For each criterion, whether each target's path may saturate.

    ``weights`` are given if the dispersion is known. AIC and BIC then rest on the events, and hold
    even for a table that has a parameter for each cell, if its counts are large.
    """
    data = study.data
    targets = data.y.T if study.n_targets else [data.y]
    dim = dim / study.free_outputs

    def given(evidence: list[float]) -> np.ndarray:
        return may_saturate(dim, np.reshape(evidence, dim.shape[1:]))

    by_rows = given([informative_rows(y, counts) for y in targets])
    by_events = by_rows if weights is None else given([events(data, y, weights) for y in targets])
    return {"gcv": by_rows | by_events, "aic": by_events, "bic": by_events}
