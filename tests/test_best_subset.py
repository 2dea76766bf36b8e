import itertools

import numpy as np
import pytest
import scipy.sparse
from support import close, expected, frame, needs_reference, problem

import jaxreg as jr


def error_of(X, y, columns, weights=1.0):
    root = np.sqrt(weights * np.ones(len(y)))
    A = np.c_[root, X[:, list(columns)] * root[:, None]]
    return np.sum((root * y - A @ np.linalg.lstsq(A, root * y)[0]) ** 2)


def least_error(X, y, k, weights=1.0):
    return min(error_of(X, y, s, weights) for s in itertools.combinations(range(X.shape[1]), k))


@needs_reference
def test_hitters():
    known, X = expected("hitters/expected.json"), frame("hitters/hitters_design.csv")
    X, y, known = X[known["features"]], X.Salary, known["published"]
    for k in (3, 6, 7, 8):
        best = jr.best_subset(X, y, k)
        assert best.proven
        assert list(X.columns[best.support]) == known["best_subset_support"][str(k)]
        assert 1 - 2 * best.value / y.var(ddof=0) == pytest.approx(
            known["best_subset_r_squared"][k - 1]
        )
        if published := known["best_subset_coef"].get(str(k)):
            close(
                np.r_[best.coef[best.support], best.intercept],
                [*published["coef"], published["intercept"]],
            )


@needs_reference
def test_prostate():
    known, table = expected("prostate/expected.json"), frame("prostate/prostate.csv")
    Z = table[known["features"]].apply(lambda column: (column - column.mean()) / column.std())
    best = jr.best_subset(Z[table.train == 1], table.lpsa[table.train == 1], 2)
    np.testing.assert_allclose(best.coef, known["published"]["best_subset"]["coef"], atol=5e-4)


@pytest.mark.parametrize("kind", ["monomials", "repeated", "wide", "weighted"])
def test_it_equals_enumeration(kind):
    for seed in range(10):
        rng = np.random.default_rng(seed)
        X, weights = rng.normal(size=(15, 10)), np.ones(15)
        if kind == "monomials":
            X = rng.uniform(size=(15, 1)) ** np.arange(1, 11)
        elif kind == "repeated":
            X[:, 7:] = np.c_[X[:, 0], X[:, 1] + X[:, 2], np.full(15, 3.0)]
        else:
            weights = rng.integers(1, 4, 15) * (np.arange(15) < (7 if kind == "wide" else 15))
        y = X[:, :3].sum(axis=1) + rng.normal(size=15)
        for k in (1, 3, 5):
            best = jr.best_subset(X, y, k, sample_weight=weights)
            assert best.proven
            assert weights @ (y - best.predict(X)) ** 2 == pytest.approx(
                least_error(X, y, k, weights)
            )


def test_thirty_features_of_pure_noise_are_proven():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(60, 30)), rng.normal(size=60)
    exact, swapped = jr.best_subset(X, y, 15), jr.best_subset(X, y, 15, max_nodes=0)
    assert exact.proven
    assert not swapped.proven
    assert exact.value <= swapped.value * (1 + 1e-12)


def test_beyond_the_limit_no_swap_helps_and_nothing_is_claimed():
    X, y = problem(n=40, p=120)
    best = jr.best_subset(scipy.sparse.csr_array(X), y, 3)
    assert "not proven" in repr(best)
    kept = itertools.combinations(best.support, 2)
    neighbours = [error_of(X, y, (*pair, j)) for pair in kept for j in range(120)]
    assert error_of(X, y, best.support) == pytest.approx(min(neighbours))


def test_the_edges():
    X, y = problem()
    assert jr.best_subset(X, y, 0).predict(X) == pytest.approx(y.mean())
    close(jr.best_subset(X, y, 99).coef, jr.ridge(X, y, 0).coef)
    with pytest.raises(ValueError, match="k must be"):
        jr.best_subset(X, y, -1)
