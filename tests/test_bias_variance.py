import numpy as np
import pytest
from sklearn.linear_model import Lasso
from support import N, close, normal_equations, problem

import jaxreg as jr

X, Y = problem()
TRUTH = X[:, 0] - X[:, 4]
DRAWS = TRUTH + np.random.default_rng(1).normal(size=(300, N))


def test_ridge_on_simulated_samples_is_the_definition():
    split = jr.bias_variance(X, DRAWS, X, DRAWS[0], truth=TRUTH, lams=[0, 0.3])
    for i, lam in enumerate(split.values):
        coef, intercept = normal_equations(X, DRAWS.T, lam)
        predictions = X @ coef + intercept
        assert split.variance[i] == pytest.approx(predictions.var(axis=1).mean())
        assert split.error[i] - split.noise == pytest.approx(np.mean((predictions.T - TRUTH) ** 2))
    assert split.variance[0] == pytest.approx(7 / N, rel=0.1)  # σ²·(p + 1)/N
    assert split.noise == pytest.approx(np.mean((DRAWS[0] - TRUTH) ** 2))


@pytest.mark.slow
def test_sizes_use_the_leading_columns_under_any_penalty():
    designs = np.stack([problem(seed=seed)[0] for seed in range(4)])
    split = jr.bias_variance(
        designs, DRAWS[:4], X, truth=TRUTH, sizes=[2, 5], penalty=0.1 * jr.l1()
    )
    for mean, size in zip(split.mean_prediction, split.values, strict=True):
        fits = [
            Lasso(0.1, tol=1e-12).fit(A[:, :size], y) for A, y in zip(designs, DRAWS, strict=False)
        ]
        close(mean, np.mean([fit.predict(X[:, :size]) for fit in fits], axis=0))


def test_the_bootstrap_variance_of_a_mean_and_of_its_bags():
    split = jr.bias_variance(X, Y, X, Y, sizes=[0], samples=1000, bags=2)
    assert split.variance[0] == pytest.approx(Y.var() / N, rel=0.15)
    assert split.bagged.variance[0] == pytest.approx(1.5 * Y.var() / N, rel=0.15)
    assert split.noise is None
    assert "bagged error" in repr(split)


@pytest.mark.parametrize(
    ("options", "message"),
    [({}, "lams or sizes"), ({"sizes": [7]}, "at most 6"), ({"lams": 1, "truth": [1]}, "truth")],
)
def test_bad_input(options, message):
    with pytest.raises(ValueError, match=message):
        jr.bias_variance(X, Y, X, Y, **options)
