"""The result of cross-validation."""

from collections.abc import Mapping
from typing import Any, NoReturn, Self

import numpy as np

from jaxreg._core.boundary import Boundary, under_transformation
from jaxreg._core.checks import number
from jaxreg._core.module import Module, static
from jaxreg._core.result import Certified
from jaxreg._linear.results import Fit, Path
from jaxreg._sweep.conformal import conformal_interval, require_amounts
from jaxreg.losses._links import predicted_mean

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
        se: its standard error, from the spread of the folds. Holding rows out again does not
            shrink it. NaN with only one fold.
        scores: (fold, grid axes..., λ): each fold's score.
        status, residual: of each fold's fit, shaped like ``scores``.
        lam_min: the λ with the best mean score.
        lam_1se: the most regularizing λ within one standard error of it, at the same grid point.
        best_params: the best grid point, by name. For relaxed fits it has ``"relax"``, the best γ.
        best, best_1se: the fits on all the rows at those two λ.
        path: the `Path` on all the rows. With ``keep_path=False`` it has only ``lams``, ``grid``
            and ``axes``.
        score: the score's name.
        held_out: with ``keep=True``, (grid axes..., λ, rows): each row's linear predictor, offset
            included, from the fold that held it out; NaN if none did. Classes or outputs are on a
            last axis, as are an ordinal model's log-odds of lying above each cut.
            Without ``keep=True`` it is None.

    >>> cv = jr.cross_validate(X, y, lams=[2.0, 0.1], folds=5, keep=True)
    >>> print(cv.held_out.shape, cv.predict(X[:2]).round(1))
    (2, 442) [202.7  73.8]
    >>> cv.to_frame()[["lam", "nonzero", "chosen"]]
       lam  nonzero    chosen
    0  2.0        2
    1  0.1        7  min, 1se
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
    held_out: Any = None
    _y: Any = None  # kept along with ``held_out``, as are the rows' weights
    _weights: Any = None

    @property
    def lams(self) -> Any:
        """The λ grid, ``path.lams``."""
        return self.path.lams

    @property
    def engine(self) -> str | None:
        """`Fit.engine`."""
        return self.best.engine

    def predict(self, X: Any, offset: Any = None, *, lam: str = "min") -> Any:
        """`Fit.predict` of ``best``, or with ``lam="1se"`` of ``best_1se``."""
        return self._fit(lam).predict(X, offset)

    def predict_proba(self, X: Any, offset: Any = None, *, lam: str = "min") -> Any:
        """`Fit.predict_proba` of ``best``, or with ``lam="1se"`` of ``best_1se``."""
        return self._fit(lam).predict_proba(X, offset)

    def linear_predictor(self, X: Any, offset: Any = None, *, lam: str = "min") -> Any:
        """`Fit.linear_predictor` of ``best``, or with ``lam="1se"`` of ``best_1se``."""
        return self._fit(lam).linear_predictor(X, offset)

    def held_out_mean(self, lam: str = "min") -> Any:
        """Each row's held-out prediction on the scale of y, at ``lam_min`` or at ``lam_1se``.

        For a classifier these are probabilities, where the loss has them; of two classes, the
        second's.
        """
        loss = self._fit(lam).loss
        cell = self._cell(lam)
        if self.held_out is None:
            raise ValueError("held-out predictions need cross_validate(..., keep=True)")
        z = self.held_out[*cell[:-1], :, cell[-1]].T if self._by_target else self.held_out[cell]
        return predicted_mean(loss, z)

    def interval(
        self, X: Any, offset: Any = None, *, level: float = 0.9, lam: str = "min"
    ) -> tuple[Any, Any]:
        """The lower and upper ends of a conformal interval for the y of each new row.

        It holds about the share ``level`` of rows that are drawn as the training rows were, even if
        the model is wrong. Its width comes from the held-out errors, so it needs ``keep=True``.
        Under a loss with a log link, it widens with the prediction as that loss's noise does.

        >>> cv = jr.cross_validate(X[:300], y[:300], keep=True)
        >>> lower, upper = cv.interval(X[300:], level=0.9)
        >>> print(np.mean((lower <= y[300:]) & (y[300:] <= upper)).round(1))
        0.9
        """
        if under_transformation():
            raise TypeError("interval cannot run under jit, grad or vmap")
        loss = self._fit(lam).loss
        require_amounts(loss)
        if not 0 < (level := float(number("level", level))) < 1:
            raise ValueError(f"level must be strictly between 0 and 1, not {level}")
        if self._y is None:
            raise ValueError(
                "an interval needs the held-out errors of cross_validate(..., keep=True)"
            )
        predicted = self.predict(X, offset, lam=lam)
        arrays = predicted, self.held_out_mean(lam), self._y, self._weights
        predictions, held_out, y, weights = (np.asarray(each, float) for each in arrays)
        boundary = Boundary.of(predicted)
        ends = conformal_interval(loss, predictions, held_out, y, weights, level)
        return boundary.export(boundary.cast(ends))

    @property
    def _by_target(self) -> bool:
        return bool(np.ndim(self.lam_min))

    def _fit(self, lam: str) -> Fit:
        if not (isinstance(lam, str) and lam in ("min", "1se")):
            raise ValueError(f"lam must be 'min' or '1se', not {lam!r}; for others use cv.path.at")
        return self.best if lam == "min" else self.best_1se

    def _cell(self, lam: str) -> tuple[Any, ...]:
        """The index into ``mean`` of ``lam_min`` or of ``lam_1se``."""

        def index(values: Any, best: Any) -> Any:
            if self._by_target:
                return np.array([_position(values, each) for each in best])
            return _position(values, best)

        point = tuple(index(values, self.best_params[k]) for k, values in self.path.grid.items())
        chosen = np.asarray(getattr(self, f"lam_{lam}"))
        place = np.abs(np.asarray(self.lams)[point] - chosen[..., None]).argmin(axis=-1)
        return *point, place, *(np.arange(chosen.size),) * self._by_target

    def to_frame(self) -> Any:
        """The scores as a pandas data frame, with a row for each grid point, λ and target.

        After those come the columns ``mean``, ``se``, ``nonzero`` (the count of coefficients, if
        the path was kept), ``converged`` (whether every fold's fit did, and that on all the rows)
        and ``chosen``, which marks ``lam_min`` and ``lam_1se``.
        """
        import pandas as pd

        shape = np.shape(self.mean)
        path = self.path
        index = np.indices(shape).reshape(len(shape), -1)
        columns: dict[str, Any] = {
            name: pd.Series(list(values)).to_numpy()[places]
            for (name, values), places in zip(path.grid.items(), index, strict=False)
        }
        columns["lam"] = np.asarray(self.lams)[*index[: len(path.axes)]]
        if self._by_target:
            names = self.best.target_names or range(shape[-1])
            columns["target"] = pd.Series(list(names)).to_numpy()[index[-1]]
        found = {"mean": self.mean, "se": self.se}
        converged = np.all(self.converged, axis=0)
        if not isinstance(path, DroppedPath):
            axes = range(len(path.axes), np.ndim(path.coef) - self._by_target)
            found["nonzero"] = np.count_nonzero(np.asarray(path.coef), axis=tuple(axes))
            converged = converged & path.converged
        marks = np.zeros(shape, int)
        marks[self._cell("min")] += 1
        marks[self._cell("1se")] += 2
        found |= {"converged": converged, "chosen": np.array(["", "min", "1se", "min, 1se"])[marks]}
        every = [*columns.items(), *((k, np.ravel(np.asarray(v))) for k, v in found.items())]
        return pd.concat([pd.Series(values, name=name) for name, values in every], axis=1)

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
        if self.held_out is not None:
            outputs = ("class" if self.best._classes else "output") * self.best.loss._is_joint
            last = outputs or ("target" if self.best.cuts is None else "cut")
            dims = *self.path.axes, "row", last
            variables["held_out"] = dims[: np.ndim(self.held_out)], self.held_out
        arrays = {name: (dims, np.asarray(values)) for name, (dims, values) in variables.items()}
        return self._path_to_xarray().assign(arrays).assign_attrs(score=self.score)

    def _path_to_xarray(self) -> Any:
        if not isinstance(self.path, DroppedPath):
            return self.path.to_xarray()
        import xarray

        grid = self.path.grid
        names = self.best.target_names
        coords: dict[str, Any] = {name: np.asarray(values) for name, values in grid.items()}
        coords["lams" if grid else "lam"] = (self.path.axes, np.asarray(self.lams))
        coords |= {"target": np.fromiter(names, object)} if names and np.ndim(self.lam_min) else {}
        return xarray.Dataset(coords=coords)

    def _summary(self) -> dict[str, Any]:
        lams = np.asarray(self.lams)
        rows = {"loss": self.best.loss, "score": f"{self.score}, over {len(self.scores)} folds"}
        rows["lams"] = f"{lams.shape[-1]} values, from {lams.max():.4g} to {lams.min():.4g}"
        for name, values in self.path.grid.items():
            rows[name] = f"{self.best_params[name]} is the best of {len(values)}"
        for lam in ("min", "1se"):
            cell = self._cell(lam)
            coef = np.asarray(self._fit(lam).coef)
            chosen = np.asarray(getattr(self, f"lam_{lam}"))
            mean = np.asarray(self.mean)[cell]
            if self._by_target:
                text = f"{chosen.min():.4g} to {chosen.max():.4g} over {len(chosen)} targets: "
                text += f"mean score {mean.mean():.6g}"
            else:
                text = f"{chosen:.6g}: score {mean:.6g} ± {np.asarray(self.se)[cell]:.2g}"
            rows[f"lam_{lam}"] = f"{text}, {np.count_nonzero(coef)} of {coef.size} non-zero"
        rows["held_out"] = None if self.held_out is None else f"shape {self.held_out.shape}"
        return rows


def _position(values: Any, chosen: Any) -> int:
    """Where a grid's ``values`` have the ``chosen`` one, which may have been rounded to float32."""
    kind = np.float32 if getattr(chosen, "dtype", None) == np.float32 else object
    return [np.array_equal(np.asarray(value, kind), chosen) for value in values].index(True)
