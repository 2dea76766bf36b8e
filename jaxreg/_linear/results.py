"""Fitted linear models: one fit, and a path of them."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.sparse import JAXSparse

from jaxreg import losses
from jaxreg._core import checks
from jaxreg._core.boundary import Boundary, warn
from jaxreg._core.labels import compare_indexes, index_of
from jaxreg._core.module import static
from jaxreg._core.result import Certified
from jaxreg._data.dataset import is_sparse, read_features, read_offset, require_finite
from jaxreg._kernels.kernel import Kernel
from jaxreg._kernels.matrix import Basis
from jaxreg._solvers.loop import History
from jaxreg.losses._classification import Classifier

_SHOWN = 12  # coefficients in a printed result


class LinearResult(Certified):
    """Coefficients of shape (..., features) or (..., features, outputs), and what they predict."""

    coef: Any
    intercept: Any
    value: Any
    steps: Any
    multiplier: Any
    loss: losses.Loss
    feature_names: tuple[Any, ...] | None = static()
    target_names: tuple[Any, ...] | None = static()
    _classes: tuple[Any, ...] | None = static()
    _has_outputs: bool = static()
    _basis: Basis | None = static()
    _: dataclasses.KW_ONLY
    _has_offset: bool = static(default=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"_has_offset": False} | state)  # the first release's pickles lack it

    @property
    def kernel(self) -> Kernel | None:
        """A kernel machine's `Kernel`, with its ``gamma`` worked out; else None."""
        return self._basis.kernel if self._basis else None

    @property
    def classes(self) -> np.ndarray | None:
        """A classifier's sorted labels; None for other losses."""
        return None if self._classes is None else np.array(self._classes)

    def linear_predictor(self, X: Any, offset: Any = None) -> Any:
        """X @ coef + intercept + offset, of shape (..., rows) or (..., rows, outputs).

        A data frame must have the columns that were fitted, in the same order. A model that was
        fitted with an offset warns if it gets none; ``offset=0`` leaves it out on purpose.
        """
        self._check_names(names := checks.column_names(X))
        compare_indexes({"X": index_of(X), "offset": index_of(offset)})
        if self._has_offset and offset is None:
            warn(
                "this model was fitted with an offset, and is predicting without one. Pass the "
                "offset of these rows, or offset=0 to leave it out.",
                UserWarning,
            )
        xp: Any = np if Boundary.of(self.coef, _arrays(X, offset)).on_host else jnp
        X, coef = read_features(X, xp is jnp and not self._basis), xp.asarray(self.coef)
        require_finite(X, names)
        axis = coef.ndim - 1 - self._has_outputs
        width = self._basis.shape[1] if self._basis else coef.shape[axis]
        if X.shape[1] != width:
            raise ValueError(f"X has {X.shape[1]} columns, but the fit has {width}")
        X = X.tocsr() if self._basis and is_sparse(X) else X
        columns = xp.moveaxis(coef, axis, 0)
        flat = columns.reshape(len(columns), -1)
        if is_sparse(X) and not isinstance(X, JAXSparse) and checks.is_traced(flat):
            X = jax.experimental.sparse.BCOO.from_scipy_sparse(X)
        if self._basis:
            z = self._basis.times(X, np.asarray(flat)).astype(coef.dtype)
        else:
            with jax.default_matmul_precision("highest"):  # or a GPU would round to TF32
                z = X @ flat
        z = xp.moveaxis(xp.asarray(z).reshape(-1, *columns.shape[1:]), 0, axis)
        z = z + xp.expand_dims(xp.asarray(self.intercept), axis)
        if offset is None:
            return z
        outputs = self._classes if self.loss._is_joint else self.target_names
        return z + read_offset(offset, z.shape[axis:], outputs).astype(z.dtype)

    def predict(self, X: Any, offset: Any = None) -> Any:
        """The predicted mean of y, or for a classifier the predicted label."""
        z = self.linear_predictor(X, offset)
        if not (isinstance(self.loss, Classifier) and self.loss._predicts_labels):
            return predicted_mean(self.loss, z)
        classes, index = np.array(self._classes), self.loss._decide(z)
        is_numeric = isinstance(z, jax.Array) and classes.dtype.kind in "biuf"
        return jnp.asarray(classes)[index] if is_numeric else classes[index]

    def predict_proba(self, X: Any, offset: Any = None) -> Any:
        """Class probabilities, with a last axis in the order of ``classes``."""
        if not (isinstance(self.loss, Classifier) and self.loss._has_probabilities):
            raise ValueError(
                f"probabilities need the logistic or multinomial loss, not {self.loss}"
            )
        z = self.loss._class_predictors(self.linear_predictor(X, offset))
        return predicted_mean(self.loss, z)

    def _check_names(self, names: tuple[Any, ...] | None) -> None:
        fitted = self.feature_names
        if names is None or fitted is None or names == fitted:
            return
        known, given = set(fitted), set(names)
        faults = {
            "unexpected": [name for name in names if name not in known],
            "missing": [name for name in fitted if name not in given],
        }
        if not any(faults.values()):
            faults = {"out of order": [a for a, b in zip(names, fitted, strict=False) if a != b]}
        listed = "; ".join(f"{k}: {checks.listing(v)}" for k, v in faults.items() if v)
        raise ValueError(f"the columns of X differ from those that were fitted ({listed})")


def predicted_mean(loss: losses.Loss, z: Any) -> Any:
    """The loss's inverse link at ``z``, in the type and the precision of ``z``."""
    if isinstance(z, np.ndarray) and type(loss).mean.__module__.startswith(losses.__name__):
        with np.errstate(over="ignore"):
            return loss.mean(z)
    if checks.is_traced(z):
        return loss._means(z)
    boundary = Boundary.of(z)
    with boundary.computing():  # a user's own link is written in JAX
        return boundary.export(loss._means(z))


def _are_plain(labels: tuple[Any, ...]) -> bool:
    """Whether NumPy would keep the labels as they are."""
    return len(set(map(type, labels))) == 1 and not isinstance(labels[0], tuple)


def _arrays(*values: Any) -> list[Any]:
    return [value for value in values if isinstance(value, jax.Array | JAXSparse)]


class Fit(LinearResult):
    """A fitted linear model.

    Attributes:
        coef: (features,), or (features, T) for T targets, classes or outputs, in the data's units.
            With a kernel, it has an entry for each training row.
        intercept: a scalar, or (T,).
        value: the objective.
        status: a `Status` code. This and the next two have shape (T,) for independent targets.
        residual: the larger of the relative duality gap and the KKT residual.
        steps: the steps that the solver took.
        multiplier: under a norm ball, the λ of the equivalent penalty; else None.
        history: a `History`, if one was asked for.
        loss: the loss, as an object of `jaxreg.losses`.
        feature_names, target_names: a data frame's column names; else None.
    """

    history: History | None = None

    def _summary(self) -> dict[str, Any]:
        coef = np.asarray(self.coef)
        rows = {"loss": self.loss, "classes": self.classes, "intercept": self.intercept}
        rows |= {"kernel": self.kernel, "coef": f"{np.count_nonzero(coef)} of {coef.size} non-zero"}
        if coef.ndim == 1 + self._has_outputs and not self._basis:
            size = np.abs(coef).reshape(len(coef), -1).max(axis=1)
            shown = np.sort(np.argsort(-size, kind="stable")[:_SHOWN])
            shown = shown if len(coef) <= _SHOWN else shown[size[shown] > 0]
            names = [str(self.feature_names[j]) if self.feature_names else f"x{j}" for j in shown]
            rows["coef"] += ", the largest:" if np.count_nonzero(size) > _SHOWN else ""
            for name, values in zip(names, coef[shown], strict=True):
                text = (
                    np.array2string(values, precision=4, threshold=6)
                    if values.ndim
                    else f"{values: .6g}"
                )
                rows["coef"] += f"\n{name:{max(map(len, names))}}  {text}"
        return {**rows, "multiplier": self.multiplier, "value": self.value}


class Path(LinearResult):
    """Fits along λ. Each array of a `Fit` gains the leading axes named in ``axes``.

    ``path[i]`` is the `Fit` at ``lams[i]``; with more axes, give an index for each.

    Attributes:
        lams: (λ,), or (grid axes..., λ), since each grid point has its own λmax.
        grid: the values along each grid axis, by name.
        axes: the names of the leading axes: ``"resample"``, the grid's, then ``"lam"``.
        resamples: the `Path` of the bootstrap or subsample refits, if any were asked for.
    """

    lams: Any
    grid: Mapping[str, Any]
    axes: tuple[str, ...] = static()
    resamples: "Path | None" = None

    @property
    def selection_frequency(self) -> Any:
        """The share of resamples in which each coefficient is non-zero, shaped like ``coef``."""
        if self.resamples is None:
            raise AttributeError("selection_frequency needs resamples=, such as jr.Subsample(100)")
        return (self.resamples.coef != 0).mean(axis=0)

    def __len__(self) -> int:
        return len(self.coef)

    def __getitem__(self, index: Any) -> Fit:
        index = index if isinstance(index, tuple) else (index,)
        if len(index) != len(self.axes) or any(isinstance(i, slice) or np.ndim(i) for i in index):
            raise IndexError(f"give one integer for each of the axes {self.axes}")
        for i, size in zip(index, self.coef.shape, strict=False):
            range(size)[i]  # JAX would clamp an index that is out of range
        return self._pick(lambda values: values[index])

    def _each_target_at(self, cell: tuple[Any, ...]) -> Fit:
        """The fit at one index for each axis, or at arrays with an index for each target."""
        if np.ndim(cell[-1]) == 0:
            return self._pick(lambda values: values[cell])
        targets = np.arange(len(cell[-1]))
        return self._pick(
            lambda values: values[*cell, targets], lambda coef: coef[*cell, :, targets].T
        )

    def _pick(self, choose: Any, choose_coef: Any = None) -> Fit:
        fields = {name: vars(self)[name] for name in LinearResult.__dataclass_fields__}
        for name in ("intercept", "value", "steps", "multiplier", "status", "residual"):
            fields[name] = None if fields[name] is None else choose(fields[name])
        return Fit(**{**fields, "coef": (choose_coef or choose)(self.coef)})

    def to_xarray(self) -> Any:
        """All of the path as an ``xarray.Dataset``. It needs the ``xarray`` extra."""
        import xarray

        output = ("class" if self._classes else "output") if self.loss._is_joint else "target"
        outputs, entry = (output,) * self._has_outputs, "row" if self._basis else "feature"
        variables = {"coef": ((*self.axes, entry, *outputs), self.coef)}
        for name in ("intercept", "value", "multiplier", "converged", "status", "residual"):
            if (values := getattr(self, name)) is not None:
                variables[name] = ((*self.axes, *outputs)[: np.ndim(values)], values)
        if self.resamples is not None:
            dims = variables["coef"][0]
            variables["selection_frequency"] = (dims, self.selection_frequency)
            variables["resample_coef"] = (("resample", *dims), self.resamples.coef)
        labels = {
            "feature": self.feature_names,
            "target": self.target_names,
            "class": self._classes,
        }
        coords: dict[str, Any] = {
            name: list(values) if _are_plain(values) else np.fromiter(values, object)
            for name, values in labels.items()
            if values and name in (entry, *outputs)
        }
        coords |= {name: np.asarray(values) for name, values in self.grid.items()}
        lam_axes = self.axes[len(self.axes) - np.ndim(self.lams) :]
        coords["lams" if self.grid else "lam"] = (lam_axes, np.asarray(self.lams))
        return xarray.Dataset({k: (d, np.asarray(v)) for k, (d, v) in variables.items()}, coords)

    def _summary(self) -> dict[str, Any]:
        lams, coef = np.asarray(self.lams), np.asarray(self.coef)
        counts = np.count_nonzero(coef, axis=coef.ndim - 1 - self._has_outputs)
        return {
            "loss": self.loss,
            "axes": ", ".join(
                f"{name} {n}" for name, n in zip(self.axes, coef.shape, strict=False)
            ),
            **self.grid,
            "lams": f"{lams.flat[0]:.4g} to {lams.flat[-1]:.4g}",
            "coef": f"shape {coef.shape}, {counts.min()} to {counts.max()} non-zero",
            "resamples": self.resamples and len(self.resamples),
        }

    def _exported(self, boundary: Boundary) -> Self:
        resamples = self.resamples and self.resamples._exported(boundary)
        bare = boundary.export(self._replace(grid={}, resamples=None))
        return bare._replace(grid=self.grid, resamples=resamples)
