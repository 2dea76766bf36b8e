"""What the estimators share: scikit-learn's checks of parameters and data, and prediction."""

import dataclasses
from numbers import Integral, Real
from typing import Any, ClassVar, NamedTuple, TypeVar, dataclass_transform

import numpy as np
import scipy.sparse
import scipy.special
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin

# scikit-learn has no public way to declare and check parameters.
from sklearn.utils._param_validation import Interval, Options, StrOptions
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from jaxreg._core.sparse import intact
from jaxreg._data.precision import survives_float32

Class = TypeVar("Class", bound=type)

NONNEGATIVE = Interval(Real, 0, None, closed="left")
POSITIVE = Interval(Real, 0, None, closed="neither")
SHARE = Interval(Real, 0, 1, closed="both")
COUNT = Interval(Integral, 1, None, closed="left")
COUNT_OR_ZERO = Interval(Integral, 0, None, closed="left")
FINITE = Interval(Real, None, None, closed="neither")
INNER_SHARE = Interval(Real, 0, 1, closed="neither")
NO_LIMIT = Options(Integral, {-1})
POSITIVE_OR_INFINITE = Interval(Real, 0, None, closed="right")
_TRACE = 1e-12  # of the total weight, for a class that has none
_FLAGS = (
    "alpha_per_target break_ties copy_X early_stopping fit_intercept positive refit shrinking "
    "shuffle standardize store_cv_results warm_start"
)
RULES: dict[str, Any] = {
    **{name: ["boolean"] for name in _FLAGS.split()},
    "alpha": [NONNEGATIVE],
    "C": [POSITIVE],
    "class_weight": [dict, StrOptions({"balanced"}), None],
    "cv": ["cv_object"],
    "l1_ratio": [SHARE],
    "max_iter": [COUNT, None],
    "n_jobs": [Integral, None],
    "random_state": ["random_state"],
    "scoring": [str, callable, None],
    "selection": [StrOptions({"cyclic", "random"})],
    "tol": [NONNEGATIVE],
    "verbose": ["verbose"],
}


def options(*names: str) -> Any:
    return StrOptions(set(names))


@dataclass_transform(kw_only_default=True, eq_default=False, field_specifiers=(dataclasses.field,))
def estimator(cls: Class) -> Class:
    """Give a class the constructor that scikit-learn expects: it only stores its arguments."""
    dataclasses.dataclass(cls, repr=False, eq=False, kw_only=True)
    return cls


class Samples(NamedTuple):
    """Checked training data. A classifier's y holds indices into its classes."""

    X: Any
    y: np.ndarray
    weights: np.ndarray

    @property
    def total(self) -> float:
        """The N by which scikit-learn's summed losses differ from means."""
        return float(self.weights.sum(dtype=float))

    def only(self, rows: np.ndarray) -> "Samples":
        """The same shapes, with the other rows at weight 0."""
        return self._replace(weights=self.weights * np.bincount(rows, minlength=len(self.y)))

    def with_every_class(self) -> "Samples":
        """With a trace of weight on a row of each class that has none, to keep it finite."""
        weights = self.weights.copy()
        for code in np.flatnonzero(np.bincount(self.y, weights) == 0):
            weights[np.argmax(self.y == code)] = _TRACE * self.total
        return self._replace(weights=weights)


def _read_weights(given: Any, rows: int) -> np.ndarray:
    if given is None or isinstance(given, Real):
        given = np.full(rows, 1 if given is None else given)
    weights: np.ndarray = check_array(
        given,
        ensure_2d=False,
        dtype=np.float64,
        ensure_non_negative=True,
        input_name="sample_weight",
    )
    if weights.shape != (rows,):
        raise ValueError(f"sample_weight must have the shape {(rows,)}, not {weights.shape}")
    if not weights.any():
        raise ValueError("sample_weight must have a weight that is not zero")
    return weights


class Estimator(BaseEstimator):
    _parameter_constraints: ClassVar[dict[str, Any]] = RULES
    coef_: Any
    intercept_: Any

    def _read(self, X: Any, y: Any, sample_weight: Any, **how: Any) -> Samples:
        self._validate_params()
        X, y = intact("X", X), intact("y", y)
        X, y = validate_data(self, X, y, accept_sparse="csr", dtype=[np.float64, np.float32], **how)
        X = scipy.sparse.csr_array(X) if scipy.sparse.issparse(X) else X
        y = y.toarray() if scipy.sparse.issparse(y) else y
        return Samples(X, y, _read_weights(sample_weight, len(y)))

    def _read_new(self, X: Any) -> Any:
        check_is_fitted(self)
        return validate_data(self, intact("X", X), accept_sparse="csr", reset=False)

    def _linear_predictor(self, X: Any) -> Any:
        z = self._read_new(X) @ self.coef_.T
        return (z.toarray() if scipy.sparse.issparse(z) else np.asarray(z)) + self.intercept_

    def _warm_coef(self) -> Any:
        """The last fit's coefficients, if the next is to start from them."""
        coef = getattr(self, "coef_", None) if self.warm_start else None
        return coef.toarray() if coef is not None and scipy.sparse.issparse(coef) else coef

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "intercept_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


class Regressor(RegressorMixin, Estimator):
    _has_many_targets: ClassVar[bool] = True

    def _read(self, X: Any, y: Any, sample_weight: Any, **how: Any) -> Samples:
        how |= {"y_numeric": True, "multi_output": self._has_many_targets}
        rows = super()._read(X, y, sample_weight, **how)
        y = np.asarray(rows.y, float) if rows.y.dtype != rows.X.dtype else rows.y
        # As in scikit-learn, y takes the type of X; but not at the cost of what is to be fitted.
        is_kept = y.dtype == rows.X.dtype or not survives_float32(y)
        return rows._replace(y=y if is_kept else y.astype(rows.X.dtype))

    def predict(self, X: Any) -> Any:
        """``X @ coef_.T + intercept_``."""
        return self._linear_predictor(X)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = self._has_many_targets
        return tags


class LabelEstimator(ClassifierMixin, Estimator):
    def _read_labels(self, X: Any, y: Any, sample_weight: Any) -> Samples:
        """The rows, with their classes' weights in their own."""
        X, y, weights = self._read(X, y, sample_weight)
        check_classification_targets(y)
        self.classes_, codes = np.unique(y, return_inverse=True)
        self._require_classes()
        return Samples(X, codes, weights * self._class_weights(y, weights)[codes])

    def _class_weights(self, y: np.ndarray, weights: np.ndarray | None) -> Any:
        return compute_class_weight(
            self.class_weight, classes=self.classes_, y=y, sample_weight=weights
        )

    def _require_classes(self) -> None:
        if len(self.classes_) < 2:
            raise ValueError(f"y needs two classes or more, but has one class: {self.classes_[0]}")

    def _one_versus_rest(self, codes: np.ndarray) -> np.ndarray:
        """Targets of 0 and 1: a vector for two classes, else a column for each."""
        count = len(self.classes_)
        return (codes if count == 2 else codes[:, None] == np.arange(count)).astype(np.int8)

    def _zero_model(self, rows: Samples) -> None:
        count = len(self.classes_) if len(self.classes_) > 2 else 1
        self.coef_ = np.zeros((count, rows.X.shape[1]), rows.X.dtype)
        self.intercept_ = np.zeros(count, rows.X.dtype)

    def decision_function(self, X: Any) -> Any:
        """Scores of shape (rows, classes), or (rows,) for the second of two classes."""
        z = self._linear_predictor(X)
        return z[:, 0] if z.shape[1] == 1 else z

    def predict(self, X: Any) -> Any:
        """The label with the highest score."""
        z = self.decision_function(X)
        return self.classes_[(z > 0).astype(int) if z.ndim == 1 else z.argmax(axis=1)]


class Sparsifiable:
    coef_: Any

    def sparsify(self) -> Any:
        """Store ``coef_`` as a sparse matrix."""
        check_is_fitted(self)
        self.coef_ = scipy.sparse.csr_array(self.coef_)
        return self

    def densify(self) -> Any:
        """Store ``coef_`` as an array again."""
        check_is_fitted(self)
        self.coef_ = self.coef_.toarray() if scipy.sparse.issparse(self.coef_) else self.coef_
        return self


def log_probabilities(z: np.ndarray) -> Any:
    """The log-softmax of a decision function."""
    return scipy.special.log_softmax(np.c_[np.zeros_like(z), z] if z.ndim == 1 else z, axis=1)
