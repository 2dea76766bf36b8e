"""Fitted linear models: one fit, and a path of them."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.sparse import JAXSparse

from jaxreg import losses
from jaxreg._backend import Engine
from jaxreg._core import checks
from jaxreg._core.arrays import divide, namespace
from jaxreg._core.boundary import Boundary, under_transformation
from jaxreg._core.labels import Names, compare_indexes, index_of
from jaxreg._core.module import static
from jaxreg._core.result import Certified, Table
from jaxreg._core.status import Status
from jaxreg._data.dataset import is_sparse, read_features, read_offset, require_finite
from jaxreg._data.encoding import Encoding
from jaxreg._data.frames import new_rows
from jaxreg._data.precision import precision_of
from jaxreg._kernels.kernel import Kernel
from jaxreg._kernels.matrix import Basis
from jaxreg._linear.assess import assess, read_scored
from jaxreg._linear.effects import effects_frame
from jaxreg._linear.tables import coefficient_table, data_frame, feature_labels
from jaxreg._solvers.watch import History
from jaxreg.losses._classification import Classifier
from jaxreg.losses._links import log_odds, predicted_mean
from jaxreg.losses._negative_binomial import is_estimated
from jaxreg.losses._ordinal import above_cuts

_SHOWN = 8  # values of λ in a printed path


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
    cuts: Any = None
    _has_offset: bool = static(default=False)
    _has_weights: bool = static(default=False)  # of a Cox model, whose curves need them again
    _encoding: Encoding | None = static(default=None)
    _engine: Any = None  # a leaf, so that both engines' results have one structure

    @property
    def engine(self) -> str | None:
        """``"native"`` or ``"jax"``: the engine that ran. None for a file of an earlier release."""
        return None if self._engine is None else Engine(int(np.max(self._engine))).name.lower()

    @property
    def kernel(self) -> Kernel | None:
        """A kernel machine's `Kernel`, with its ``gamma`` worked out; else None."""
        return self._basis.kernel if self._basis else None

    @property
    def classes(self) -> np.ndarray | None:
        """A classifier's sorted labels, or an ordinal y's levels from the lowest up; else None."""
        return None if self._classes is None else np.array(self._classes)

    @property
    def terms(self) -> tuple[Any, ...] | None:
        """For each of ``feature_names``, the column or the formula's term that it was made from."""
        return self._encoding.columns.terms if self._encoding else self.feature_names

    @property
    def levels(self) -> dict[Any, tuple[Any, ...]]:
        """The levels of each category, in order. A reference level is among them."""
        factors = self._encoding.factors if self._encoding else ()
        return {factor.name: factor.levels for factor in factors if factor.levels is not None}

    @property
    def formula(self) -> str | None:
        """The formula that was fitted, if there was one."""
        return self._encoding.formula if self._encoding else None

    @property
    def _output_names(self) -> Names:
        return self._classes if self.loss._is_joint else self.target_names

    def design_matrix(self, X: Any) -> Any:
        """The rows of X as the model sees them, with a column for each of ``feature_names``.

        It is a SciPy sparse array where categories have many levels.
        """
        return read_features(new_rows(X, self.feature_names, self._encoding).values)

    def linear_predictor(self, X: Any, offset: Any = None) -> Any:
        """X @ coef + intercept + offset, of shape (..., rows) or (..., rows, outputs).

        A data frame's columns are found by name, in any order, and others are ignored. A model that
        was fitted with an offset needs one here too; ``offset=0`` leaves it out on purpose.
        """
        matrix = new_rows(X, self.feature_names, self._encoding)
        X = matrix.values
        names = matrix.names
        compare_indexes({"X": matrix.index, "offset": index_of(offset)})
        if self._has_offset and offset is None:
            raise ValueError(
                "this model was fitted with an offset, so it needs one to predict or score. Pass "
                "the offset of these rows, or offset=0 to leave it out"
            )
        # The product is the last to leave NumPy, whose float64 JAX may not have.
        xp: Any = jnp if _arrays(self.coef, self.intercept, X) else np
        X = read_features(X, xp is jnp and not self._basis)
        coef = xp.asarray(self.coef)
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
        if offset is not None:
            shift = read_offset(offset, z.shape[axis:], self._output_names)
            z = z + shift.astype(np.result_type(z.dtype, precision_of(offset, shift)))
        return z if Boundary.of(z, _arrays(offset)).on_host else jnp.asarray(z)

    def predict(self, X: Any, offset: Any = None) -> Any:
        """The predicted mean of y, or for a classifier the predicted label."""
        z = self.linear_predictor(X, offset)
        if not (isinstance(self.loss, Classifier) and self.loss._predicts_labels):
            return predicted_mean(self.loss, z)
        classes = np.array(self._classes)
        index = self.loss._decide(self._log_odds(z))
        is_numeric = isinstance(z, jax.Array) and classes.dtype.kind in "biuf"
        return jnp.asarray(classes)[index] if is_numeric else classes[index]

    def predict_proba(self, X: Any, offset: Any = None) -> Any:
        """Class probabilities, with a last axis in the order of ``classes``."""
        if not (isinstance(self.loss, Classifier) and self.loss._has_probabilities):
            raise ValueError(
                f"probabilities need the ordinal, logistic or multinomial loss, not {self.loss}"
            )
        return self.loss._probabilities(self._log_odds(self.linear_predictor(X, offset)))

    def _log_odds(self, z: Any) -> Any:
        return log_odds(self.loss, z) if self.cuts is None else above_cuts(z, self.cuts)

    def score(
        self, X: Any, y: Any, score: Any = None, *, sample_weight: Any = None, offset: Any = None
    ) -> Any:
        """How well the model predicts y. With the default score, higher is better.

        The result is a number, with an axis for each of a path's, and a last one for separate
        targets. It is NaN where the rows do not define it, as for the AUC of one class.

        Args:
            score: any score of `cross_validate`, or ``"deviance_explained"``, which
                is 1 − deviance / the deviance of an intercept and the offset alone. The default is
                ``"accuracy"`` for labels, ``"concordance"`` for a Cox model, ``"r2"`` for the
                squared loss or one of your own, and else ``"deviance_explained"``.

        >>> fit = jr.fit(X[:300], y[:300], penalty=0.1 * jr.l1())
        >>> print(fit.score(X[300:], y[300:]).round(2))
        0.51
        """
        if under_transformation():
            raise TypeError("score cannot run under jit, grad or vmap; use linear_predictor there")
        rows = new_rows(X, self.feature_names, self._encoding, sample_weight)
        z = np.asarray(self.linear_predictor(rows, offset), float)
        given = {"X": X, "y": y, "sample_weight": sample_weight, "offset": offset}
        compare_indexes({name: index_of(values) for name, values in given.items()})
        shape = z.shape[-1 - self._has_outputs :]
        data = read_scored(
            self.loss, self._output_names, shape, y, sample_weight, offset, self._classes
        )
        return assess(data, z, score, self.cuts)

    def to_frame(self, intercept: bool = False) -> Any:
        """A pandas frame with a row for each coefficient, and its value in the column ``coef``.

        The index holds the coefficients' names. A path's axes come before them, and targets,
        classes or outputs after them. A model with categories or a formula adds the column
        ``term``, and a path with resamples adds ``selection_frequency``.

        Args:
            intercept: whether to put a row named ``"intercept"`` first, or an ordinal model's cuts.

        >>> jr.fit(X[:, :2], y).to_frame(intercept=True).round()
                    coef
        feature
        intercept  152.0
        x0         301.0
        x1          17.0
        """
        axes = self._axis_labels()
        coef = np.asarray(self.coef)
        axis = len(axes)
        if coef.ndim != axis + 1 + self._has_outputs:
            raise ValueError("to_frame needs one result, not a batch of them from vmap")
        count = coef.shape[axis]
        last = self._has_outputs * (1,)
        labels = [*range(count)] if self._basis else feature_labels(self.feature_names, count)
        terms = list(self.terms or ())
        columns = {"coef": coef, **self._by_coefficient()}
        if intercept:
            names, values = self._constants(axis)
            firsts = dict.fromkeys(columns, np.nan * values) | {"coef": values}
            columns = {k: np.concatenate([firsts[k], v], axis) for k, v in columns.items()}
            labels = [*names, *labels]
            terms = ["intercept" if self.cuts is None else "cut"] * len(names) + terms
        if self._encoding and not self._basis:
            columns["term"] = np.fromiter(terms, object).reshape(-1, *last)
        axes["row" if self._basis else "feature"] = labels
        return data_frame(axes | self._output_labels(), columns)

    def _constants(self, axis: int) -> tuple[list[str], np.ndarray]:
        """The names of the intercept or of the cuts, and their values along the features' axis."""
        if self.cuts is None:
            return ["intercept"], np.expand_dims(self.intercept, axis)
        return [f"{a}|{b}" for a, b in itertools.pairwise(self._classes or ())], np.asarray(
            self.cuts
        )

    def _axis_labels(self) -> dict[str, Any]:
        """The labels along each leading axis."""
        return {}

    def _output_labels(self) -> dict[str, Any]:
        """The labels along the last axis of several targets, classes or outputs."""
        if not self._has_outputs:
            return {}
        name = ("class" if self._classes else "output") if self.loss._is_joint else "target"
        return {name: self._output_names or range(self.coef.shape[-1])}

    def _by_coefficient(self) -> dict[str, Any]:
        """More arrays that are shaped like ``coef``."""
        return {}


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
        intercept: a scalar, or (T,). A Cox model's is 0, unless eᶻ needs one to stay in range.
        cuts: under the ordinal loss, (levels − 1,), rising. They stand in for the intercept, which
            is 0. Else None.
        value: the objective.
        status: a `Status` code. This and the next two have shape (T,) for independent targets.
        residual: the larger of the relative duality gap and the KKT residual.
        steps: the steps that the solver took.
        multiplier: under a norm ball, the λ of the equivalent penalty; else None.
        history: a `History`, if one was asked for.
        loss: the loss, as an object of `jaxreg.losses`.
        feature_names: for a data frame, the coefficients' names, such as ``"age"`` or
            ``"area[B]"``; else None.
        target_names: the column names of a y that is a data frame; else None.
    """

    history: History | None = None

    def effects(self, X: Any) -> Any:
        """Each term's part of the linear predictor, as a pandas frame with a column for each term.

        A row's sum, plus the intercept and the offset, is its `linear_predictor`. Several targets
        or classes add a second level to the columns.

        >>> jr.fit(X[:, :2], y).effects(X[:2, :2]).round(1)
        term    x0   x1
        0     11.5  0.9
        1     -0.6 -0.8
        """
        if self._basis:
            raise ValueError("a kernel machine has no terms, so it has no effects")
        matrix = self.design_matrix(X)
        require_finite(matrix, self.feature_names)
        coef = np.asarray(self.coef)
        terms = feature_labels(self.terms, len(coef))
        return effects_frame(matrix, coef, terms, self._output_labels(), index_of(X))

    def _summary(self) -> dict[str, Any]:
        coef = np.asarray(self.coef)
        rows: dict[str, Any] = {"loss": self.loss, "formula": self.formula, "classes": self.classes}
        rows |= {"intercept": self.intercept} if self.cuts is None else {"cuts": self.cuts}
        rows["kernel"] = self.kernel
        rows["coef"] = f"{np.count_nonzero(coef)} of {coef.size} non-zero"
        if coef.ndim == 1 + self._has_outputs and not self._basis:
            outputs = next(iter(self._output_labels().values()), None)
            rows["coef"] = coefficient_table(coef, self.feature_names, outputs)
        return {**rows, "multiplier": self.multiplier, "value": self.value}

    def _towards(self, other: "Fit", share: np.ndarray) -> "Fit":
        """The point at ``share`` of the way to another fit. Nothing is proven about it."""
        xp = namespace(self.coef)

        def blend(own: Any, others: Any) -> Any:
            return (own + share * (others - own)).astype(own.dtype)

        def unless_moved(values: Any, blank: Any) -> Any:
            return xp.where(share > 0, blank, values)[()]

        return self._replace(
            coef=blend(self.coef, other.coef),
            intercept=blend(self.intercept, other.intercept),
            cuts=None if self.cuts is None else blend(self.cuts, other.cuts),
            status=unless_moved(self.status, int(Status.INTERPOLATED)),
            residual=unless_moved(self.residual, np.nan),
            value=unless_moved(self.value, np.nan),
            steps=unless_moved(self.steps, 0),
            multiplier=None if self.multiplier is None else unless_moved(self.multiplier, np.nan),
        )


def _places(name: str, labels: Any, point: Mapping[str, Any]) -> Any:
    """Where the value in ``point``, or each target's, lies along an axis."""
    labels = list(labels)
    if name not in point and len(labels) > 1:
        raise TypeError(
            f"the path also varies {name}; give {name}=, one of {checks.listing(labels)}"
        )

    def place(value: Any) -> int:
        if found := [k for k, label in enumerate(labels) if np.array_equal(label, value)]:
            return found[0]
        raise ValueError(f"{name} must be one of {checks.listing(labels)}, not {value!r}")

    value = point.get(name, labels[0])
    is_by_target = isinstance(value, np.ndarray) and value.ndim > np.ndim(labels[0])
    return np.array([place(each) for each in value]) if is_by_target else place(value)


def _between(lams: np.ndarray, lam: np.ndarray) -> tuple[Any, Any, np.ndarray]:
    """The places in ``lams`` of the nearest values below and above, and how far between it lies."""
    gaps = lams - lam[..., None]
    gaps = np.where(np.abs(gaps) <= 4 * np.finfo(lams.dtype).eps * lams, 0, gaps)
    under = np.where(gaps <= 0, -gaps, np.inf)
    over = np.where(gaps >= 0, gaps, np.inf)
    span = under.min(axis=-1) + over.min(axis=-1)
    rule = f"within the path's range, {lams.min():.6g} to {lams.max():.6g}"
    checks.require("lam", lam, span < np.inf, rule, "target")
    return under.argmin(axis=-1), over.argmin(axis=-1), divide(under.min(axis=-1), span)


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
    _are_halves: bool = static(default=False)  # whether these are refits on half the rows or fewer

    @property
    def selection_frequency(self) -> Any:
        """The share of resamples in which each coefficient is non-zero, shaped like ``coef``."""
        if self.resamples is None:
            raise AttributeError("selection_frequency needs resamples=, such as jr.Subsample(100)")
        return (self.resamples.coef != 0).mean(axis=0)

    def false_selections(self, threshold: float = 0.8) -> Any:
        """A bound on the expected number of false selections in stability selection, for each λ.

        A coefficient is selected at a λ if its `selection_frequency` there reaches ``threshold``.
        The bound is q²/((2·threshold − 1)·p), where a refit has q non-zeros on average among its p
        coefficients (Meinshausen and Bühlmann, 2010). It assumes that the columns with no effect
        are all equally likely to be selected.

        >>> path = jr.path(X, y, lams=[1.0, 0.5], resamples=jr.Subsample(100))
        >>> path.false_selections(threshold=0.9).round()
        array([1., 2.])
        """
        if self.resamples is None or not self.resamples._are_halves:
            raise ValueError(
                "the bound needs resamples=jr.Subsample(...), on at most half the rows"
            )
        if not 0.5 < (threshold := float(checks.number("threshold", threshold))) <= 1:
            raise ValueError(f"threshold must be above 0.5 and at most 1, not {threshold}")
        shares = self.selection_frequency
        shares = (
            shares.reshape(*shares.shape[: len(self.axes)], -1) if self.loss._is_joint else shares
        )
        axis = len(self.axes)
        return shares.sum(axis) ** 2 / ((2 * threshold - 1) * shares.shape[axis])

    def __len__(self) -> int:
        return len(self.coef)

    def __getitem__(self, index: Any) -> Fit:
        index = index if isinstance(index, tuple) else (index,)
        if len(index) != len(self.axes) or any(isinstance(i, slice) or np.ndim(i) for i in index):
            raise IndexError(f"give one integer for each of the axes {self.axes}")
        for i, size in zip(index, self.coef.shape, strict=False):
            range(size)[i]  # JAX would clamp an index that is out of range
        return self._pick(lambda values: values[index])

    def at(self, lam: Any, **point: Any) -> Fit:
        """The `Fit` at a value of λ, and at the values of any other axes, given by name.

        Between two of ``lams`` the coefficients are interpolated along a line. That fit was never
        solved, so its status is ``INTERPOLATED``; call `fit` at that λ for a proven one.
        Independent targets may each have their own values, such as ``cv.lam_min``.

        >>> path = jr.path(X, y, lams=[1.0, 0.5, 0.1])
        >>> print(path.at(0.5).converged, path.at(0.3).converged, path.at(0.3).coef.shape)
        True False (10,)
        """
        labels = self._axis_labels()
        if unknown := [name for name in point if name not in labels]:
            raise TypeError(f"the path has no axis {unknown[0]!r}; its axes are {self.axes}")
        places = [_places(name, labels[name], point) for name in self.axes[:-1]]
        *places, lam = np.broadcast_arrays(*places, checks.strengths("lam", lam))
        if lam.shape not in ((), self.status.shape[len(self.axes) :]):
            raise ValueError(
                f"at takes one λ, or one for each independent target, not the shape {lam.shape}"
            )
        lams = np.broadcast_to(self.lams, self.coef.shape[: len(self.axes)])[*places]
        lower, upper, share = _between(lams, lam)
        below, above = (self._each_target_at((*places, k)) for k in (lower, upper))
        return below._towards(above, share) if share.any() else below

    def _axis_labels(self) -> dict[str, Any]:
        labels = {"resample": range(len(self)), **self.grid, "lam": np.asarray(self.lams)}
        return {name: labels[name] for name in self.axes}

    def _by_coefficient(self) -> dict[str, Any]:
        return {} if self.resamples is None else {"selection_frequency": self.selection_frequency}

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
        for name in ("intercept", "cuts", "value", "steps", "multiplier", "status", "residual"):
            fields[name] = None if fields[name] is None else choose(fields[name])
        return Fit(**{**fields, "coef": (choose_coef or choose)(self.coef)})

    def to_xarray(self) -> Any:
        """All of the path as an ``xarray.Dataset``. It needs the ``xarray`` extra."""
        import xarray

        outputs = tuple(self._output_labels())
        entry = "row" if self._basis else "feature"
        variables = {"coef": ((*self.axes, entry, *outputs), self.coef)}
        for name in ("intercept", "value", "multiplier", "converged", "status", "residual"):
            if (values := getattr(self, name)) is not None:
                variables[name] = ((*self.axes, *outputs)[: np.ndim(values)], values)
        if self.cuts is not None:
            variables["cuts"] = ((*self.axes, "cut"), self.cuts)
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
        lams = np.asarray(self.lams)
        coef = np.asarray(self.coef)
        counts = np.count_nonzero(coef, axis=coef.ndim - 1 - self._has_outputs)
        extent: Any = f"shape {coef.shape}, {counts.min()} to {counts.max()} non-zero"
        if counts.ndim == 1:
            shown = np.unique(np.linspace(0, len(lams) - 1, _SHOWN).round().astype(int))
            rows = [[lams[k], counts[k], np.asarray(self.value)[k]] for k in shown]
            extent = Table(["lam", "non-zero", "value"], rows, extent)
        return {
            "loss": self.loss,
            "theta": "one estimate, held along the path" if is_estimated(self.loss) else None,
            "formula": self.formula,
            "axes": ", ".join(
                f"{name} {n}" for name, n in zip(self.axes, coef.shape, strict=False)
            ),
            **self.grid,
            "lams": f"{lams.flat[0]:.4g} to {lams.flat[-1]:.4g}",
            "coef": extent,
            "resamples": self.resamples and len(self.resamples),
        }

    def _exported(self, boundary: Boundary) -> Self:
        resamples = self.resamples and self.resamples._exported(boundary)
        bare = boundary.export(self._replace(grid={}, resamples=None))
        return bare._replace(grid=self.grid, resamples=resamples)
