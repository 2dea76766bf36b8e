"""Held-out scores, against scikit-learn and NumPy."""

import jax
import numpy as np
import pytest
from sklearn.metrics import r2_score

import jaxreg as jr
from jaxreg._linear.scores import Score

rng = np.random.default_rng(0)
X = rng.normal(size=(60, 8))
Y = X[:, :3] @ rng.normal(size=(3, 3)) + rng.normal(size=(60, 3)) + [0, 5, 1e4]
WEIGHTS = rng.integers(0, 4, 60).astype(float)
FOLDS = np.arange(60) % 3
LAMS = [0.5, 0.05]


def pearson(y, predicted, sample_weight):
    c = np.cov(y, predicted, aweights=sample_weight)
    return c[0, 1] / np.sqrt(c[0, 0] * c[1, 1])


METRICS = {"r2": r2_score, "correlation": pearson}


@pytest.mark.parametrize("score", METRICS)
@pytest.mark.parametrize("penalty", [jr.l2(), jr.l1()], ids=["ridge", "lasso"])
def test_r2_and_correlation_of_each_target(score, penalty):
    options = {"sample_weight": WEIGHTS, "offset": X[:, 0]}
    cv = jr.cross_validate(X, Y, "squared", penalty, LAMS, FOLDS, score=score, **options)
    for fold in range(3):
        test = fold == FOLDS
        path = jr.path(
            X, Y, "squared", penalty, LAMS, sample_weight=WEIGHTS * ~test, offset=X[:, 0]
        )
        for k, predicted in enumerate(path.predict(X[test], X[test, 0])):
            wanted = [
                METRICS[score](y, p, sample_weight=WEIGHTS[test])
                for y, p in zip(Y[test].T, predicted.T, strict=True)
            ]
            np.testing.assert_allclose(cv.scores[fold, k], wanted, atol=1e-8)
    np.testing.assert_array_equal(cv.lam_min, np.array(LAMS)[cv.mean.argmax(axis=0)])


@pytest.mark.parametrize("score", METRICS)
def test_constants_score_zero(score):
    y = np.column_stack([Y[:, 0], np.where(FOLDS == 0, 0.1, Y[:, 1])])
    cv = jr.cross_validate(X, y, lams=[1e3, 0.05], folds=FOLDS, score=score)
    assert not cv.scores[0, :, 1].any()
    assert np.all(cv.scores[:, 0] <= 0 if score == "r2" else cv.scores[:, 0] == 0)


@pytest.mark.parametrize("score", METRICS)
def test_they_use_the_inverse_link_and_trace(score):
    y, z = np.exp(Y[:, :2] / 4), Y[None, :, :2] / 5 + X[:, :2] / 10
    wanted = [METRICS[score](y[:, t], np.exp(z[0, :, t]), sample_weight=WEIGHTS) for t in (0, 1)]
    z[:, WEIGHTS == 0] = np.inf

    def of(z):
        return Score(score).of_arrays(jr.losses.Poisson(), False, y, z, WEIGHTS)

    np.testing.assert_allclose(of(z), np.mean(wanted), rtol=1e-12)
    np.testing.assert_allclose(jax.jit(of)(z), np.mean(wanted), rtol=1e-5)


def test_one_held_out_row_has_no_r2():
    with pytest.raises(ValueError, match="two held-out rows"):
        jr.cross_validate(X, Y, folds=60, score="r2")
