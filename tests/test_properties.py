"""Random small problems, with every loss and every option."""

import jax
import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from penalty_cases import l1, l2
from support import N, P, close, cvx_fit, log_cosh, problem

import jaxreg as jr

LOSSES = [
    "squared",
    "logistic",
    "multinomial",
    "poisson",
    "gamma",
    "tweedie",
    "huber",
    "squared_hinge",
    log_cosh,
]
pytestmark = pytest.mark.parametrize(
    "loss", LOSSES, ids=lambda loss: getattr(loss, "__name__", loss)
)
PATTERN = np.random.default_rng(0).random((N, P)) < [1, 1, 0.4, 0.4, 0.4, 0.4]  # of non-zeros
seeds = st.integers(0, 2**16)


class Case:
    def __init__(self, loss, seed):
        rng = np.random.default_rng(seed)
        self.X, self.y = problem(loss, seed)
        self.X *= PATTERN
        self.lam, self.ratio = 10 ** rng.uniform(-2.5, -0.5), rng.choice([0, 0.5, 1])
        self.factors = np.r_[rng.choice([0.0, 1.0]), rng.uniform(0.5, 2, P - 1)]
        self.bounds = [(-np.inf, np.inf), (0, np.inf), (-0.2, 0.3)][rng.integers(3)]
        self.penalty = jr.elastic_net(self.ratio, self.factors) + jr.box(*self.bounds)
        # Doubling some rows and dropping as many keeps the shape of the repeated data.
        self.weights = rng.permutation(np.repeat([0, 1, 2], [8, N - 16, 8]))
        self.offset = 0.3 * rng.normal(size=(N, 3) if loss == "multinomial" else N)
        self.options = {
            "loss": loss,
            "fit_intercept": rng.random() < 0.8,
            "standardize": rng.random() < 0.5,
        }

    def fit(self, rows=slice(None), hold=np.asarray, weights=None):
        X, penalty = hold(self.X[rows]), self.lam * self.penalty
        return jr.fit(
            X,
            self.y[rows],
            penalty=penalty,
            sample_weight=weights,
            offset=self.offset[rows],
            **self.options,
        )


@settings(max_examples=10)
@given(seed=seeds)
def test_fits_match_cvxpy(loss, seed):
    case = Case(loss, seed)
    spread = np.sqrt(np.cov(case.X.T, fweights=case.weights, ddof=0).diagonal())
    scale, factors = spread ** case.options["standardize"], case.factors
    if loss == "multinomial":
        scale, factors = scale[:, None], factors[:, None]

    def regularizer(w):
        cost = case.ratio * l1(w, factors * scale) + (1 - case.ratio) * l2(w, factors * scale**2)
        return case.lam * cost, [w >= max(case.bounds[0], -100), w <= min(case.bounds[1], 100)]

    value, coef = cvx_fit(
        case.X, case.y, loss, regularizer, case.weights, case.offset, case.options["fit_intercept"]
    )
    fit = case.fit(weights=case.weights)
    assert fit.value == pytest.approx(value, rel=1e-7)
    assert fit.steps <= 15
    np.testing.assert_allclose(
        *(np.diff(c) if c.ndim == 2 else c for c in (fit.coef, coef)), atol=1e-3
    )


@settings(max_examples=10)
@given(seed=seeds)
def test_weights_equal_repeated_rows_and_sparse_equals_dense(loss, seed):
    case = Case(loss, seed)
    weighted = case.fit(weights=case.weights)
    repeated = case.fit(np.repeat(np.arange(N), case.weights))
    for other in (repeated, case.fit(hold=scipy.sparse.csc_array, weights=case.weights)):
        assert other.value == pytest.approx(weighted.value, rel=1e-10)
        z, wanted = (fit.linear_predictor(case.X, case.offset) for fit in (other, weighted))
        close(*(np.diff(v) if v.ndim == 2 else v for v in (z, wanted)), 1e-6)


@settings(max_examples=6)
@given(seed=seeds)
def test_a_sweeps_cells_equal_lone_fits(loss, seed):
    case, folds = Case(loss, seed), np.arange(N) % 3
    lams = case.lam * np.array([0.5, 4, 1])
    options = {"sample_weight": case.weights, "offset": case.offset, **case.options}
    cv = jr.cross_validate(case.X, case.y, penalty=case.penalty, lams=lams, folds=folds, **options)
    assert cv.path.value[2] == pytest.approx(case.fit(weights=case.weights).value, rel=1e-10)
    for k in range(3):
        fit = case.fit(weights=case.weights * (folds != k))
        y = np.eye(3)[case.y] if loss == "multinomial" else case.y
        with jax.enable_x64(True):
            deviance = np.ravel(fit.loss.deviance(y, fit.linear_predictor(case.X, case.offset)))
        assert cv.scores[k, 2] == pytest.approx(
            np.average(deviance, weights=case.weights * (folds == k)), rel=1e-6
        )
