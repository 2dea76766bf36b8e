"""`minimize_path` and `minimize_cv`."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from matplotlib.figure import Figure
from sklearn.linear_model import LassoCV, lasso_path
from sklearn.model_selection import KFold
from support import N, P, close, compilations, least_squares, normal_equations, problem

import jaxreg as jr

DATA = X, Y = problem()
ZERO = np.zeros(P)
LAMS = np.geomspace(2, 0.01, 6)
LASSOS = lasso_path(X, Y, alphas=LAMS, tol=1e-14, max_iter=10**5)[1].T


def ridges(lams, rows=slice(None)):
    return np.array([normal_equations(X[rows], Y[rows], v, fit_intercept=False)[0] for v in lams])


def path(**options):
    return jr.minimize_path(least_squares, ZERO, DATA, **{"lams": LAMS} | options)


def cv(**options):
    return jr.minimize_cv(least_squares, ZERO, DATA, **{"lams": LAMS, "folds": KFold(4)} | options)


def test_a_lasso_path_is_one_program_and_starts_warm():
    with compilations() as seen:
        found, repeated = path(), path(lams=np.full(6, 0.1), penalty=2 * jr.l1())
    assert len(seen) <= 1
    assert isinstance(found, jr.Solution)
    assert found.converged.tolist() == [True] * 6
    close(found.params, LASSOS, 1e-6)
    assert repeated.steps[0] > 0 == repeated.steps[1:].max()
    assert repr(pickle.loads(pickle.dumps(found))) == repr(found)


def test_a_path_along_a_radius():
    found = path(penalty=jr.l1_ball(1), lams=np.abs(LASSOS[1:]).sum(axis=1))
    close(found.params, LASSOS[1:], 1e-6)
    close(found.multiplier, LAMS[1:], 1e-6)


def test_a_failure_does_not_spoil_the_next_lambda():
    options = {"penalty": lambda lam: lam**2 * jr.l2(), "solver": jr.GradientDescent(0.05)}
    with pytest.warns(jr.ConvergenceWarning, match="1 of 3"):
        found = path(lams=[1, 30, 0.5], **options)
    close(found.params[::2], ridges([1, 0.25]), 1e-6)


@pytest.mark.slow
def test_a_path_and_its_scores_have_exact_derivatives(x64):
    def scores(lams):
        found = cv(penalty=jr.l2(), lams=lams, tol=1e-12)
        return found.mean.sum() + found.path.params.sum()

    def exact(lams):
        errors = [X[b] @ ridges(lams, a).T - Y[b, None] for a, b in KFold(4).split(X)]
        return np.mean(np.square(errors), axis=(0, 1)).sum() / 2 + ridges(lams).sum()

    slopes = [(exact(LAMS + h) - exact(LAMS - h)) / 2e-6 for h in 1e-6 * np.eye(6)]
    close(jax.jit(jax.grad(scores))(LAMS), slopes, 1e-7)


@pytest.mark.slow
def test_cross_validation_matches_scikit_learn(capsys):
    folds = KFold(5)  # of two sizes
    peer = LassoCV(alphas=LAMS, cv=folds, fit_intercept=False, tol=1e-14, max_iter=10**5).fit(X, Y)
    found, shares = cv(folds=folds, progress=True), np.array([10, 10, 10, 9, 9]) / N
    scores = peer.mse_path_.T / 2
    mean = shares @ scores
    se = np.sqrt(shares @ (scores - mean) ** 2 / 4)
    close(found.scores, scores, 1e-6)
    close(np.c_[found.mean, found.se], np.c_[mean, se], 1e-6)
    assert found.lam_min == LAMS[mean.argmin()]
    assert found.lam_1se == LAMS[mean <= mean.min() + se[mean.argmin()]].max() > found.lam_min
    close(found.best.params, LASSOS[mean.argmin()], 1e-6)
    assert "36/36" in capsys.readouterr().err
    assert f"{found.lam_1se:.6g}: score" in repr(found)
    close(jr.plot.cross_validation(found, Figure().subplots()).lines[0].get_ydata(), mean, 1e-6)
    assert len(jr.plot.path(found, Figure().subplots()).lines) == P + 2


def counting(params, data, key, state):
    noise = jax.random.normal(key, (P,))
    return least_squares(params["w"] + 0.01 * noise, data), state + 1


def median_error(params, data, state):
    return jnp.median(jnp.abs(data[0] @ params["w"] - data[1]))


def training(rate=0.05, **options):
    solver = jr.Optax(optax.adam(optax.linear_schedule(0.05, rate, 500)), 12, 5, jax.random.key(0))
    settings = {"penalty": jr.l2(), "lams": [1.0, 0.1], "solver": solver, "key": 0, "state": 0}
    settings |= {"folds": 2, "score": median_error}
    return jr.minimize_cv(counting, {"w": ZERO}, DATA, **settings | options)


@pytest.mark.slow
def test_a_checkpoint_resumes_and_refuses_another_sweep(tmp_path):
    whole, first = training(), training(checkpoint=tmp_path)
    assert (whole.path.state.tolist(), whole.score) == ([20, 40], "median_error")
    files = sorted(tmp_path.glob("*-[01].npz"))
    kept = {file: file.stat().st_mtime_ns for file in files[::2]}
    for file in files[1::2]:
        file.unlink()
    for found in (first, training(checkpoint=tmp_path)):
        close(found.scores, whole.scores, 1e-12)
        close(found.path.params["w"], whole.path.params["w"], 1e-12)
    assert (len(files), kept) == (4, {file: file.stat().st_mtime_ns for file in kept})
    for name, change in {"solver": {"rate": 0.01}, "folds": {"seed": 1}, "key": {"key": 1}}.items():
        with pytest.raises(ValueError, match=f"other .*{name}"):
            training(checkpoint=tmp_path, **change)


@pytest.mark.slow
def test_a_small_memory_gives_the_same_scores():
    close(cv(memory=100).scores, cv().scores, 1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lams": 20}, "must list the values"),
        ({"lams": [1, -1]}, "lams must be"),
        ({"penalty": jr.nonnegative()}, "nothing for lams to scale"),
        ({"penalty": lambda lam: lam}, "penalty must be"),
        ({"folds": N + 1}, "only 48 rows"),
        ({"folds": [0, 1]}, "one id for each"),
        ({"score": "auc"}, "score must be a function"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        cv(**options)
