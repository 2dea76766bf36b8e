"""Leave-one-out error, with as few refits as it takes."""

from typing import Any

import numpy as np

from jaxreg._analysis.refits import Refits
from jaxreg._analysis.study import StudiedFit, Study
from jaxreg._core.module import static
from jaxreg._core.result import Summarized
from jaxreg._data.folds import Split
from jaxreg._linear.results import Fit, Path
from jaxreg._linear.scores import read_score
from jaxreg._sweep.extension import as_errors

_LEAST_SLACK = 1e-12  # 1 − leverage; below it the row alone determines its prediction


class LeaveOneOut(Summarized):
    """The result of `loo`.

    Attributes:
        mean: the weighted mean score: a number, or (λ,); independent targets add a last axis.
        linear_predictor: for one fit, each row's z when it is left out, shaped like y; else None.
        best: the `Fit` with the best mean score, or the one fit.
        lam_min, path: along a path, the best λ and the `Path`; else None.
        score: the score's name.
    """

    mean: Any
    linear_predictor: Any
    best: Fit
    lam_min: Any
    path: Path | None
    score: str = static()

    def _summary(self) -> dict[str, Any]:
        lam_min = None if self.path is None else np.asarray(self.lam_min)[()]
        return {"score": self.score, "mean": np.asarray(self.mean)[()], "lam_min": lam_min}


def loo(
    X: Any,
    y: Any = None,
    loss: Any = "squared",
    penalty: Any = None,
    lams: Any = None,
    *,
    score: Any = None,
    **options: Any,
) -> LeaveOneOut:
    """The score of `cross_validate` with one row in each fold, without most of its refits.

    A refit is replaced by one Newton step that keeps the fit's zeros. That is exact for the squared
    loss with a quadratic penalty, unless ``standardize`` is set. Otherwise the rows most in doubt
    are refitted, until the error left in the others is estimated at 1% of the mean deviance. A row
    that an unpenalized fit interpolates gets NaN. Arguments are those of `effective_dim`. The
    ``score``, and the way in which an automatic grid goes on, are those of `cross_validate`.

    >>> print(jr.loo(X, y, penalty=1e-4 * jr.l2()).mean.round(1))
    3001.6
    """
    study = Study.of("loo", X, y, loss, penalty, lams, options)
    data, used = study.data, study.data.weights > 0
    score = read_score(score, data, [Split(used, np.flatnonzero(used), "y")])
    predictors = []

    def tabulate(part: Study) -> np.ndarray:
        refits = Refits(part)

        def measure(solved: StudiedFit) -> Any:
            y = data.y[..., *solved.columns]
            z = refits.correct(solved, _left_out(solved)).reshape(y.shape).astype(y.dtype)
            predictors.extend([z] if part.is_lone else [])
            if np.isnan(z[used]).any():
                return np.nan
            return score.of_rows(data, False, y[used], z[None, used], data.weights[used])[0]

        mean = part.tabulate(measure)
        refits.report()
        return mean

    study, mean = study.extended(tabulate, lambda mean: as_errors(mean, score.sign))
    if study.is_lone:
        z = np.stack(predictors, axis=-1).reshape(data.y.shape)
        z[list(data.stand_ins)] = np.nan
        z = data.boundary.export(z)
        return LeaveOneOut(study.export(mean), z, study.result, None, None, score.name)
    lam, best = study.choose(score.sign * mean)
    return LeaveOneOut(study.export(mean), None, best, lam, study.result, score.name)


def _left_out(solved: StudiedFit) -> Any:
    """Each row's z after a Newton step on the others' loss + (1 − its weight)·penalty."""
    rows, leverage, weights = solved.rows, solved.leverage, solved.weights[:, None]
    gains = leverage.gains(solved.strength * (1 - weights))
    own, gradient = leverage.own(gains), np.tensordot(weights * rows.slope, leverage.moves, 2)
    push = own @ rows.slope[..., None] - leverage.moves @ (gains * gradient)[..., None]
    identity = np.eye(own.shape[1])
    slack = identity - weights[..., None] * own @ rows.hessian
    least = slack[:, 0, 0] if len(identity) == 1 else np.linalg.eigvals(slack).real.min(axis=1)
    is_sound = least[:, None] > _LEAST_SLACK
    step = np.linalg.solve(np.where(is_sound[..., None], slack, identity), push)[..., 0]
    return np.where(is_sound, rows.z + weights * step, np.nan)
