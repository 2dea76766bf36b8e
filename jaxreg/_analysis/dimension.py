"""Degrees of freedom, and the criteria that are built on them."""

from typing import Any

import numpy as np
import scipy.linalg
import scipy.optimize

from jaxreg import losses
from jaxreg._analysis.study import StudiedFit, Study
from jaxreg._core import checks
from jaxreg._core.result import Summarized
from jaxreg._data.dataset import read_features
from jaxreg._data.frames import encode
from jaxreg._linear.results import Fit, Path
from jaxreg._sweep.sweeps import read_concrete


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
    if np.array_equal(rows.response, rows.bend):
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
        gcv, aic, bic: the criteria, shaped alike.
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
    **options: Any,
) -> InformationCriteria:
    """GCV, AIC and BIC along a `path`, whose arguments it takes.

    With the mean deviance D and the `effective_dim` d, GCV is D/(1 − d/N)², AIC is L + 2d, and BIC
    is L + d·log N. For the logistic, multinomial and Poisson losses, L is the weighted sum of the
    rows' deviances, so the weights are trials or exposures, and their scale matters. For the rest,
    whose dispersion is unknown, L is N·log D. N counts the rows of positive weight, or sums the
    weights if they are repeats: all are whole numbers, and a Poisson y holds counts, not rates.

    >>> criteria = jr.information_criteria(X, y, penalty=jr.l1())
    >>> print(np.count_nonzero(criteria.best["bic"].coef))
    7
    """
    study = Study.of(
        "information_criteria", X, y, loss, penalty, 100 if lams is None else lams, options
    )
    both = study.tabulate(
        lambda solved: (_dimension(solved), solved.weights @ solved.rows.deviance)
    )
    dim, deviance, given = both[:, 0], both[:, 1], options.get("sample_weight")
    weights = np.ones(len(study.data.y)) if given is None else np.asarray(given, float)
    weights = weights.reshape(len(weights), -1)[:, 0]
    if isinstance(study.data.loss, losses.Binomial):
        weights = weights * np.asarray(study.y, float).sum(axis=1)
    are_repeats: Any = not np.any(weights % 1)
    if isinstance(
        study.data.loss, losses.Poisson | losses.NegativeBinomial
    ):  # for each independent target
        are_repeats &= ~np.any(study.data.y[weights > 0] % 1, axis=0 if study.n_targets else None)
    n = np.where(are_repeats, weights.sum(), np.count_nonzero(weights))
    known = losses.Logistic, losses.Multinomial, losses.Poisson, losses.NegativeBinomial
    is_known = isinstance(study.data.loss, known)
    outputs = 1 if is_known else study.data.n_outputs // (study.n_targets or 1)
    with np.errstate(divide="ignore", invalid="ignore"):  # a perfect fit has no finite criterion
        misfit = weights.sum() * deviance if is_known else n * outputs * np.log(deviance / outputs)
        gcv = deviance / np.maximum(1 - dim / (n * study.free_outputs), 0) ** 2
    values = {"gcv": gcv, "aic": misfit + 2 * dim, "bic": misfit + np.log(n) * dim}
    chosen = {name: study.choose(badness) for name, badness in values.items()}
    return InformationCriteria(
        **{name: study.export(each) for name, each in {"dim": dim, **values}.items()},
        lam_min={name: lam for name, (lam, _) in chosen.items()},
        best={name: fit for name, (_, fit) in chosen.items()},
        path=study.result,
    )
