"""The result of cross-validation."""

from collections.abc import Mapping
from typing import Any, NoReturn, Self

import jax.numpy as jnp
import numpy as np

from jaxreg._core.arrays import namespace
from jaxreg._core.boundary import Boundary, warn
from jaxreg._core.module import Module, static
from jaxreg._core.result import Certified
from jaxreg._linear.results import Fit, Path
from jaxreg._sweep.choice import Choice
from jaxreg._sweep.scores import Score

_NEEDS_PATH = "needs the path, which was not kept; use best or best_1se, or pass keep_path=True"


class DroppedPath(Module):
    """What ``keep_path=False`` leaves of a `Path`: its axes, and an error for all the rest."""

    lams: Any
    grid: Mapping[str, Any]
    axes: tuple[str, ...] = static()

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"{name} {_NEEDS_PATH}")

    def __getitem__(self, index: Any) -> NoReturn:
        raise TypeError(f"path[{index}] {_NEEDS_PATH}")

    def __repr__(self) -> str:
        return f"a path over {', '.join(self.axes)} that was not kept"

    def _exported(self, boundary: Boundary) -> Self:
        return self._replace(lams=boundary.export(self.lams))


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
        path: the `Path` on all the rows. With ``keep_path=False`` it has only ``lams``, ``grid``
            and ``axes``.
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
        return self._path_to_xarray().assign(arrays).assign_attrs(score=self.score)

    def _path_to_xarray(self) -> Any:
        if not isinstance(self.path, DroppedPath):
            return self.path.to_xarray()
        import xarray

        grid, names = self.path.grid, self.best.target_names
        coords: dict[str, Any] = {name: np.asarray(values) for name, values in grid.items()}
        coords["lams" if grid else "lam"] = (self.path.axes, np.asarray(self.lams))
        coords |= {"target": np.fromiter(names, object)} if names and np.ndim(self.lam_min) else {}
        return xarray.Dataset(coords=coords)

    def _summary(self) -> dict[str, Any]:
        lams = np.asarray(self.lams)
        rows = {"loss": self.best.loss, "score": f"{self.score}, over {len(self.scores)} folds"}
        rows |= {"lams": f"{lams.flat[0]:.4g} to {lams.flat[-1]:.4g}", **self.best_params}
        for name, fit in (("lam_min", self.best), ("lam_1se", self.best_1se)):
            rows[name] = lam = np.asarray(getattr(self, name))
            if lam.ndim == 0:
                point = tuple(list(self.path.grid[k]).index(v) for k, v in self.best_params.items())
                cell = (*point, int(np.argmin(np.abs(lams[point] - lam))))
                score = f"{float(self.mean[cell]):.6g} ± {float(self.se[cell]):.2g}"
                rows[name] = f"{lam:.6g}: score {score}, {np.count_nonzero(fit.coef)} non-zero"
        return rows


def assemble(
    path: Path,
    choice: Choice,
    fits: list[Fit],
    of_folds: tuple[Any, Any, Any],
    score: Score,
    boundary: Boundary,
) -> CrossValidation:
    """From the ``fits`` at the two chosen cells, and the folds' scores, statuses and residuals."""
    lams = namespace(*choice.best).asarray(path.lams)

    def chosen(values: Any, index: Any) -> Any:
        if boundary.traced:
            return jnp.asarray(values)[index]
        return np.asarray(values)[index] if np.ndim(index) else values[index]

    arrays = {
        **dict(zip(("scores", "status", "residual"), of_folds, strict=True)),
        "mean": choice.mean,
        "se": choice.se,
        "lam_min": lams[choice.best],
        "lam_1se": lams[choice.best_1se],
        "best": fits[0],
        "best_1se": fits[1],
    }
    kind: Any = type(path.grid)  # an ordered one under a transformation
    best_params = kind(zip(path.grid, map(chosen, path.grid.values(), choice.best), strict=True))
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
