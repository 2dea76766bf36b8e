"""The result of cross-validation, and the choice of λ."""

from typing import Any

import numpy as np

from jaxreg._core.boundary import Boundary, warn
from jaxreg._core.module import static
from jaxreg._core.result import Certified
from jaxreg._linear.results import Fit, Path
from jaxreg._sweep.choice import choose
from jaxreg._sweep.schedule import Solutions
from jaxreg._sweep.scores import Score


class CrossValidation(Certified):
    """Held-out scores along a path, and the fits that they choose.

    With independent targets, every array here gains a last axis of targets, and each target has
    its own λ and grid point.

    Attributes:
        mean: (grid axes..., λ): the mean of the folds' scores, weighted by their held-out weight.
        se: its standard error, from the spread of the folds. NaN with only one fold.
        scores: (fold, grid axes..., λ): each fold's score.
        status, residual: of each fold's fit, shaped like ``scores``.
        lam_min: the λ with the best mean score.
        lam_1se: the most regularizing λ within one standard error of it, at the same grid point.
        best_params: the best grid point, by name.
        best, best_1se: the fits on all the rows at those two λ.
        path: the `Path` on all the rows.
        score: the score's name.
    """

    mean: Any
    se: Any
    scores: Any
    lam_min: Any
    lam_1se: Any
    best_params: dict[str, Any]
    best: Fit
    best_1se: Fit
    path: Path
    score: str = static()

    @property
    def lams(self) -> Any:
        """The λ grid, ``path.lams``."""
        return self.path.lams

    def to_xarray(self) -> Any:
        """The path's ``xarray.Dataset``, with the scores and each fold's certificate added."""
        axes = ("fold", *self.path.axes, "target")[: np.ndim(self.scores)]
        variables = {
            "mean": (axes[1:], self.mean),
            "se": (axes[1:], self.se),
            "scores": (axes, self.scores),
            "fold_converged": (axes, self.converged),
            "fold_residual": (axes, self.residual),
            "lam_min": (("target",)[: np.ndim(self.lam_min)], self.lam_min),
            "lam_1se": (("target",)[: np.ndim(self.lam_min)], self.lam_1se),
        }
        arrays = {name: (dims, np.asarray(values)) for name, (dims, values) in variables.items()}
        return self.path.to_xarray().assign(arrays).assign_attrs(score=self.score)

    def _summary(self) -> dict[str, Any]:
        rows = {"loss": self.path.loss, "score": f"{self.score}, over {len(self.scores)} folds"}
        rows |= {"lams": self.path._summary()["lams"], **self.best_params}
        for name, fit in (("lam_min", self.best), ("lam_1se", self.best_1se)):
            rows[name] = lam = np.asarray(getattr(self, name))
            if lam.ndim == 0:
                point = tuple(list(self.path.grid[k]).index(v) for k, v in self.best_params.items())
                cell = (*point, int(np.argmin(np.abs(np.asarray(self.lams)[point] - lam))))
                score = f"{float(self.mean[cell]):.6g} ± {float(self.se[cell]):.2g}"
                rows[name] = f"{lam:.6g}: score {score}, {np.count_nonzero(fit.coef)} non-zero"
        return rows


def select(
    solutions: Solutions, fold_weights: np.ndarray, score: Score, boundary: Boundary
) -> CrossValidation:
    """Average the folds, and choose each target's grid point and its two λ."""
    path = solutions.path
    strengths = -path.lams if solutions.sweeps_bound else path.lams
    mean, se, best, best_1se = choose(solutions.scores, fold_weights, strengths, score.sign)
    best_params = {
        name: np.asarray(values)[i] if np.ndim(i) else values[i]
        for (name, values), i in zip(path.grid.items(), best[:-1], strict=True)
    }
    arrays = {
        "status": solutions.status,
        "residual": solutions.residual,
        "mean": mean,
        "se": se,
        "scores": solutions.scores,
        "lam_min": path.lams[best],
        "lam_1se": path.lams[best_1se],
        "best": path._each_target_at(best),
        "best_1se": path._each_target_at(best_1se),
    }
    return CrossValidation(
        **boundary.export(arrays),
        best_params=best_params,
        path=path._exported(boundary),
        score=score.name,
    )


def warn_if_cut_short(cv: CrossValidation, sign: int) -> None:
    """Warn where the best λ is an automatic grid's last, and the score is still falling fast."""
    lams = np.asarray(cv.lams).reshape(-1, cv.lams.shape[-1])
    mean, se = (np.asarray(v).reshape(*lams.shape, -1) for v in (sign * np.asarray(cv.mean), cv.se))
    if lams.shape[1] < 10:  # too coarse to show a slope
        return
    with np.errstate(all="ignore"):
        fall = (mean[:, -2] - mean[:, -1]) / np.log10(lams[:, -2:-1] / lams[:, -1:])
        # A score that has all but vanished, as on data with no noise, has nothing left to gain.
        enough = np.maximum(se[:, -1], 1e-4 * np.ptp(mean, axis=1))
        is_short = (mean[:, -1] == mean.min(axis=(0, 1))) & (fall > enough)
    if is_short.any():
        message = "the best λ is the smallest of the grid, and the score is still improving there"
        warn(f"{message}; lower lam_ratio, or give lams", UserWarning)
