"""Support vector machines."""

import itertools
from dataclasses import field
from numbers import Real
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import scipy.sparse
from sklearn.utils import check_array

from jaxreg import losses
from jaxreg._core.boundary import warn
from jaxreg._kernels.kernel import Kernel
from jaxreg._kernels.matrix import Basis
from jaxreg._linear.fit import fit
from jaxreg._penalties.elementwise import l2
from jaxreg.sklearn._base import (
    COUNT,
    COUNT_OR_ZERO,
    NO_LIMIT,
    NONNEGATIVE,
    POSITIVE,
    POSITIVE_OR_INFINITE,
    RULES,
    Estimator,
    LabelEstimator,
    Regressor,
    Samples,
    Sparsifiable,
    estimator,
    options,
)
from jaxreg.sklearn._solve import (
    ConvergenceWarning,
    Estimate,
    limits,
    net,
    sklearn_warnings,
    solve,
    warn_of_no_steps,
)

_HARDENINGS = 7  # of C, by 100 each, in search of a hard margin


@estimator
class LinearSVC(Sparsifiable, LabelEstimator):
    """Minimizes C·Σ loss + ½‖w‖² (or ‖w‖₁), one class against the rest. The intercept is free."""

    _parameter_constraints: ClassVar[dict[str, Any]] = RULES | {
        "dual": ["boolean", options("auto")],
        "intercept_scaling": [POSITIVE],
        "loss": [options("hinge", "squared_hinge")],
        "max_iter": [COUNT_OR_ZERO, None],
        "multi_class": [options("ovr")],
        "penalty": [options("l1", "l2")],
    }
    penalty: str = field(default="l2", kw_only=False)
    loss: str = field(default="squared_hinge", kw_only=False)
    dual: Any = "auto"
    tol: float = 1e-4
    C: float = 1.0
    multi_class: str = "ovr"
    fit_intercept: bool = True
    intercept_scaling: float = 1
    class_weight: Any = None
    verbose: Any = 0
    random_state: Any = None
    max_iter: int = 1000

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        X, codes, weighted = rows = self._read_labels(X, y, sample_weight)
        _require_free_intercept(self.intercept_scaling)
        if self.max_iter == 0:
            warn_of_no_steps()
            self._zero_model(rows)
            self.n_iter_ = 0
            return self
        targets, fits = self._one_versus_rest(codes).reshape(len(codes), -1).T, []
        plain = np.asarray(1.0 if sample_weight is None else sample_weight, float)
        for target in targets:  # against the rest, only a class's own rows take its weight
            rows = Samples(X, target, np.where(target | (len(targets) == 1), weighted, plain))
            rows = rows.with_every_class()
            penalty = net(float(self.penalty == "l1")) * (1 / (self.C * rows.total))
            fits.append(
                solve(rows, self.loss, penalty, fit_intercept=self.fit_intercept, **limits(self))
            )
        self.coef_, self.intercept_, steps, _ = map(np.array, zip(*fits, strict=True))
        self.n_iter_ = int(steps.max())
        return self


@estimator
class LinearSVR(Regressor):
    """Minimizes C·Σ loss + ½‖w‖², for max(0, |y − z| − ε) or its square. The intercept is free.

    >>> print(LinearSVR(epsilon=10, C=1000).fit(X, y).score(X, y) > 0.5)
    True
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = RULES | {
        "dual": ["boolean", options("auto")],
        "epsilon": [NONNEGATIVE],
        "intercept_scaling": [POSITIVE],
        "loss": [options("epsilon_insensitive", "squared_epsilon_insensitive")],
        "max_iter": [COUNT_OR_ZERO, None],
    }
    _has_many_targets = False
    epsilon: float = 0.0
    tol: float = 1e-4
    C: float = 1.0
    loss: str = "epsilon_insensitive"
    fit_intercept: bool = True
    intercept_scaling: float = 1.0
    dual: Any = "auto"
    verbose: Any = 0
    random_state: Any = None
    max_iter: int = 1000

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        rows = self._read(X, y, sample_weight)
        _require_free_intercept(self.intercept_scaling)
        if self.max_iter == 0:
            warn_of_no_steps()
            found = Estimate(np.zeros(rows.X.shape[1], rows.X.dtype), 0.0, 0, None)
        else:
            is_squared = self.loss.startswith("squared")
            kind = losses.SquaredEpsilonInsensitive if is_squared else losses.EpsilonInsensitive
            penalty = l2() * (1 / (self.C * rows.total))
            found = solve(
                rows, kind(self.epsilon), penalty, fit_intercept=self.fit_intercept, **limits(self)
            )
        self.coef_ = found.coef
        self.intercept_ = np.atleast_1d(found.intercept) if self.fit_intercept else 0.0
        self.n_iter_ = int(found.steps)
        return self


def _require_free_intercept(scaling: float) -> None:
    if scaling != 1:
        raise ValueError("intercept_scaling must be 1: the intercept is not penalized")


class _Machine(NamedTuple):
    """The fit of one pair of classes, or of a regression."""

    coef: np.ndarray
    intercept: float
    steps: int
    converged: bool


def _is_matrix(X: Any) -> bool:
    if scipy.sparse.issparse(X):
        return True
    try:
        check_array(X, dtype=float, ensure_all_finite=False)
    except (TypeError, ValueError):
        return False
    return True


@estimator
class _KernelMachine(Estimator):
    _parameter_constraints: ClassVar[dict[str, Any]] = RULES | {
        "cache_size": [POSITIVE],
        "coef0": [Real],
        "degree": [COUNT_OR_ZERO],
        "gamma": [options("scale", "auto"), NONNEGATIVE],
        "kernel": [options("linear", "poly", "rbf", "sigmoid", "precomputed"), callable],
        "max_iter": [COUNT, NO_LIMIT],
    }
    _objects = None  # the training X, where only the user's kernel can read it
    C: float = 1.0
    kernel: Any = "rbf"
    degree: int = 3
    gamma: Any = "scale"
    coef0: float = 0.0
    shrinking: bool = True
    tol: float = 1e-3
    cache_size: float = 200
    verbose: Any = False
    max_iter: int = -1

    def _training_matrix(self, X: Any) -> Any:
        self._objects = X if callable(self.kernel) and not _is_matrix(X) else None
        return self._as_matrix(X)

    @property
    def _kind(self) -> Any:
        if self._objects is not None:
            return "precomputed"
        return "polynomial" if self.kernel == "poly" else self.kernel

    def _as_matrix(self, X: Any) -> Any:
        return X if self._objects is None else self.kernel(X, self._objects)

    def _kernel_for(self, X: Any) -> Kernel:
        if self._kind == "precomputed" and X.shape[0] != X.shape[1]:
            raise ValueError(f"with a precomputed kernel, X must be a square matrix, not {X.shape}")
        gamma = {"scale": None, "auto": 1 / X.shape[1]}.get(self.gamma, self.gamma)
        kernel = Kernel(self._kind, gamma=gamma, degree=self.degree, coef0=self.coef0)
        return kernel._for(X, np.full(X.shape[0], 1 / X.shape[0]))

    def _solve(self, rows: Samples, loss: Any, kernel: Kernel, C: float) -> _Machine:
        with sklearn_warnings():
            found = fit(
                rows.X,
                rows.y,
                loss,
                l2() * (1 / (C * rows.total)),
                sample_weight=rows.weights,
                tol=self.tol,
                max_steps=None if self.max_iter == -1 else self.max_iter,
                kernel=kernel,
                memory=self.cache_size * 2**20,
            )
        return _Machine(found.coef, found.intercept, found.steps, found.converged)

    def _keep(self, X: Any, kernel: Kernel, coef: np.ndarray, support: np.ndarray) -> None:
        """Store the rows that ``coef``, of shape (rows, machines), uses."""
        is_given = kernel.kind == "precomputed"
        self.support_ = support.astype(np.int32)
        self.support_vectors_ = np.empty((0, 0)) if is_given else X[support]
        self.shape_fit_ = X.shape
        self._basis = Basis(kernel, None if is_given else self.support_vectors_, X.shape)
        self._coef = coef if is_given else coef[support]

    @property
    def coef_(self) -> Any:
        """With the linear kernel, the weights, with a row for each machine. They are read-only."""
        if self.kernel != "linear":
            raise AttributeError("coef_ is only available with the linear kernel")
        coef: Any = self._coef.T @ self.support_vectors_
        is_sparse = scipy.sparse.issparse(self.support_vectors_)
        shown = scipy.sparse.csr_array(coef) if is_sparse else coef
        entries: Any = shown.data if is_sparse else shown
        entries.flags.writeable = False
        return shown

    def _linear_predictor(self, X: Any) -> Any:
        X = self._read_new(self._as_matrix(X))
        return self._basis.times(X, self._coef) + self.intercept_

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = self.kernel == "precomputed"
        return tags


@estimator
class SVR(Regressor, _KernelMachine):
    """Support vector regression, which minimizes C·Σ max(0, |y − f(x)| − ε) + ½‖f‖².

    >>> print(len(SVR(C=100, epsilon=60).fit(X, y).support_) < len(y) / 3)
    True
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = _KernelMachine._parameter_constraints | {
        "epsilon": [NONNEGATIVE]
    }
    _has_many_targets = False
    epsilon: float = 0.1

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        X, y, weights = self._read(self._training_matrix(X), y, sample_weight)
        rows = Samples(X.astype(float), y.astype(float), weights)
        kernel = self._kernel_for(X)
        found = self._solve(rows, losses.EpsilonInsensitive(self.epsilon), kernel, self.C)
        self._keep(rows.X, kernel, found.coef[:, None], np.flatnonzero(found.coef))
        dual_coef = found.coef[None, self.support_]
        self.dual_coef_ = (
            scipy.sparse.csr_array(dual_coef) if scipy.sparse.issparse(X) else dual_coef
        )
        self.n_support_ = np.array([len(self.support_)], np.int32)
        self.intercept_ = np.array([found.intercept], float)
        self.n_iter_ = max(int(found.steps), 1)
        self.fit_status_ = int(not found.converged)
        return self

    def predict(self, X: Any) -> Any:
        """k(X, ``support_vectors_``) @ ``dual_coef_`` + ``intercept_``."""
        return self._linear_predictor(X)[:, 0]


@estimator
class SVC(LabelEstimator, _KernelMachine):
    """The kernel SVM, which minimizes C·Σ hinge + ½‖f‖² for each pair of classes."""

    _parameter_constraints: ClassVar[dict[str, Any]] = _KernelMachine._parameter_constraints | {
        "C": [POSITIVE_OR_INFINITE],
        "decision_function_shape": [options("ovr", "ovo")],
        "probability": ["boolean", options("deprecated")],
    }
    probability: Any = False
    class_weight: Any = None
    decision_function_shape: str = "ovr"
    break_ties: bool = False
    random_state: Any = None

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        X, codes, weights = self._read_labels(self._training_matrix(X), y, sample_weight)
        if np.count_nonzero(np.bincount(codes, weights)) < 2:
            raise ValueError("y needs two classes with samples of positive weight")
        if self.probability and self.probability != "deprecated":
            raise ValueError("probability=True is not supported; use CalibratedClassifierCV(SVC())")
        is_given = self._kind == "precomputed"
        X, kernel, pairs = X.astype(float), self._kernel_for(X), self._pairs()
        coef, fits = np.zeros((len(codes), len(pairs))), []
        for k, pair in enumerate(pairs):
            own = np.flatnonzero(np.isin(codes, pair))
            rows = Samples(X[own][:, own] if is_given else X[own], codes[own], weights[own])
            fits.append(self._fit_pair(rows, kernel))
            coef[own, k] = fits[-1].coef
        # For more than two classes, scikit-learn scores the first of each pair.
        sign = 1 if len(pairs) == 1 else -1
        support = np.flatnonzero(coef.any(axis=1))
        self._keep(X, kernel, sign * coef, support[np.argsort(codes[support], kind="stable")])
        self.n_support_ = np.bincount(codes[support], minlength=len(self.classes_)).astype(np.int32)
        members = np.array(pairs).T[:, None] == codes[self.support_, None]
        self.dual_coef_ = (
            sign
            * coef[self.support_][members.any(0)].reshape(len(support), len(self.classes_) - 1).T
        )
        if scipy.sparse.issparse(X):
            self.dual_coef_ = scipy.sparse.csr_array(self.dual_coef_)
        self.intercept_ = sign * np.array([each.intercept for each in fits], float)
        self.n_iter_ = np.array([max(each.steps, 1) for each in fits])
        self.fit_status_ = int(not all(each.converged for each in fits))
        self.class_weight_ = self._class_weights(self.classes_[codes], None)
        return self

    def _class_weights(self, y: np.ndarray, weights: np.ndarray | None) -> Any:
        return super()._class_weights(y, None)  # as in scikit-learn, rows are counted, not weighed

    def _pairs(self) -> list[tuple[int, int]]:
        return list(itertools.combinations(range(len(self.classes_)), 2))

    def _fit_pair(self, rows: Samples, kernel: Kernel) -> _Machine:
        is_second = rows.y == rows.y.max()
        first, second = (int(rows.weights[side].any()) for side in (~is_second, is_second))
        if not (first and second):  # a class of no weight loses everywhere
            return _Machine(np.zeros(len(rows.y)), second - first, 0, True)
        rows = rows._replace(y=self.classes_[rows.y])
        if np.isfinite(self.C):
            return self._solve(rows, "hinge", kernel, self.C)
        # Once no coefficient is at its bound, a larger C changes nothing.
        rows = rows._replace(weights=np.sign(rows.weights))
        some = rows.X if kernel.kind == "precomputed" else kernel(rows.X[:64], rows.X[:64])
        best = None
        for C in 100.0 ** np.arange(1, _HARDENINGS + 1) / (abs(some).max() or 1):
            machine = self._solve(rows, "hinge", kernel, C)
            if not machine.converged:
                break
            if np.abs(machine.coef).max() < 0.99 * C:
                return machine
            best = machine
        warn("no margin separates the classes; give a finite C.", ConvergenceWarning)
        return (best or machine)._replace(converged=False)

    def _tally(self, z: np.ndarray, first_wins: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each class's wins, and its summed margins."""
        first, second = np.eye(len(self.classes_))[np.array(self._pairs()).T]
        return first_wins @ first + ~first_wins @ second, z @ (first - second)

    def decision_function(self, X: Any) -> Any:
        """Each pair's margin; or for ``"ovr"``, each class's wins plus a share for its margins."""
        z = super().decision_function(X)
        if z.ndim == 1 or self.decision_function_shape == "ovo":
            return z
        wins, margins = self._tally(z, z >= 0)
        return wins + margins / (3 * (np.abs(margins) + 1))

    def predict(self, X: Any) -> Any:
        """The class that wins the most pairs. As in libsvm, a margin of 0 goes to the second."""
        if self.break_ties and self.decision_function_shape == "ovo":
            raise ValueError("break_ties must be False when decision_function_shape is 'ovo'")
        z = self._linear_predictor(X)
        if z.shape[1] == 1:
            return self.classes_[(z[:, 0] >= 0).astype(int)]
        scores = self.decision_function(X) if self.break_ties else self._tally(z, z > 0)[0]
        return self.classes_[scores.argmax(axis=1)]
