import _thread
import gc
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pandas as pd
import pytest
import threadpoolctl
from sklearn.linear_model import enet_path
from support import N, P, close, compilations, log_cosh, normal_equations, problem, run_script

import jaxreg as jr

X, Y = problem()


def test_an_elastic_net_path_matches_scikit_learn_in_any_order(rng):
    lams = rng.permutation(np.geomspace(2, 1e-3, 40))
    path = jr.path(X, Y, penalty=jr.elastic_net(0.7), lams=lams)
    sorted_lams, coef, _ = enet_path(
        X - X.mean(0), Y - Y.mean(), l1_ratio=0.7, alphas=lams, tol=1e-14, max_iter=10**5
    )
    np.testing.assert_array_equal(path.lams, lams)
    close(path.coef[np.argsort(-lams)], coef.T)
    close(path.predict(X).mean(axis=1), np.full(len(sorted_lams), Y.mean()))
    assert path.steps.max() <= 8


@pytest.mark.parametrize("unit", [1e-60, 1e60])
def test_units_beyond_float32_change_neither_a_path_nor_its_cost(unit):
    lams, units = np.geomspace(2, 1e-3, 40), unit ** np.linspace(-1, 1, P)
    plain = jr.path(X, Y, penalty=jr.l1(np.ones(P)), lams=lams)
    scaled = jr.path(X * units, Y * unit, penalty=jr.l1(units), lams=lams * unit)
    close(scaled.coef * units / unit, plain.coef)
    assert scaled.steps.sum() <= 1.1 * plain.steps.sum()


def test_a_paths_certificate_holds_for_the_exact_gradient():
    path = jr.path(X, Y, lams=np.geomspace(2, 1e-3, 120), tol=1e-13)
    pull = (Y - path.predict(X)) @ X / N / path.lams[:, None]
    assert np.abs(pull).max() < 1 + 1e-9
    close(pull[path.coef != 0], np.sign(path.coef[path.coef != 0]), 1e-9)


@pytest.mark.parametrize(
    "loss",
    ["squared", "logistic", "poisson", log_cosh],
    ids=lambda loss: getattr(loss, "__name__", loss),
)
@pytest.mark.parametrize("sign", [0, jr.nonnegative()], ids=["free", "nonnegative"])
def test_lambda_max_is_taken_at_the_fitted_null_model(loss, sign, rng):
    X, y = problem(loss)
    factors = np.array([0, 1, 2, 0.5, 1, 0])
    options = {
        "sample_weight": rng.random(N),
        "offset": rng.normal(size=N) / 3,
        "standardize": True,
    }
    penalty = jr.elastic_net(0.6, factors) + sign
    path = jr.path(X, y, loss, penalty, 2, lam_ratio=1 - 1e-5, **options)
    assert np.count_nonzero(path.coef[:, factors > 0], axis=1).tolist() == [0, 1]
    assert path.coef[0, 0] != 0
    assert not jr.fit(X, y, loss, path.lams[0] * penalty, **options).coef[factors > 0].any()


def test_lambda_max_and_its_neighbours_on_repeated_columns():
    twins = np.c_[X[:, :3], X[:, :3]]
    top = np.abs(twins.T @ (Y - Y.mean())).max() / N
    assert jr.path(twins, Y, lams=1).lams[0] == pytest.approx(top, rel=1e-13)
    lams = [np.nextafter(top, np.inf), top, np.nextafter(top, 0)]
    assert np.abs(jr.path(twins, Y, lams=lams).coef).max() < 1e-14
    assert all(np.abs(jr.fit(twins, Y, penalty=lam * jr.l1()).coef).max() < 1e-14 for lam in lams)


@pytest.mark.parametrize(
    ("penalty", "y"), [(jr.l2(), Y), (jr.elastic_net(0), Y), (jr.l1(), 0 * Y + 3.7)]
)
def test_grids_with_no_lambda_max_are_finite_and_decreasing(penalty, y):
    path = jr.path(X, y, penalty=penalty)
    assert np.all(np.isfinite(path.lams) & (path.lams > 0))
    assert np.all(np.diff(path.lams) < 0)
    plain = normal_equations(X, y, 0)[0]
    assert np.abs(path.coef[0]).max() <= 0.05 * np.abs(plain).max() + 1e-14
    np.testing.assert_allclose(path.coef[-1], plain, atol=1e-3)


def test_a_grid_has_named_axes_and_its_own_lambdas():
    table = pd.DataFrame(X, columns=list("abcdef"))
    grid = {"l1_ratio": [0.25, 1.0], "upper": [0.1, 0.5, np.inf]}
    path = jr.path(
        table,
        Y,
        lams=4,
        grid=grid,
        penalty=lambda l1_ratio, upper: jr.elastic_net(l1_ratio) + jr.box(upper=upper),
    )
    assert path.axes == ("l1_ratio", "upper", "lam")
    assert (path.coef.shape, path.converged.shape) == ((2, 3, 4, P), (2, 3, 4))
    close(path.lams[0], 4 * path.lams[1], 1e-12)
    lone = jr.fit(X, Y, penalty=path.lams[0, 1, 2] * jr.elastic_net(0.25) + jr.box(upper=0.5))
    close(path[0, 1, 2].coef, lone.coef)
    labelled = path.to_xarray().sel(l1_ratio=0.25, upper=0.5, feature="b").isel(lam=2)
    assert (labelled.coef, labelled.lams) == (path.coef[0, 1, 2, 1], path.lams[0, 1, 2])
    assert "l1_ratio 2, upper 3, lam 4" in repr(path)


def test_a_balls_bound_is_swept_as_lambda_is():
    lams = [5.0, 0.1, 1.0]
    ridges = np.array([normal_equations(X, Y, lam)[0] for lam in lams])
    path = jr.path(
        X, Y, penalty=jr.l2_ball(squared_radius=1), lams=[*np.sum(ridges**2, axis=1), 0, 1e9]
    )
    close(path.coef[:3], ridges)
    np.testing.assert_allclose(path.multiplier, [*lams, np.inf, 0], rtol=1e-6)
    cv = jr.cross_validate(X, Y, penalty=jr.l1_ball(1), lams=12, folds=3)
    close(np.abs(cv.path.coef).sum(axis=1), cv.lams)
    assert cv.lams[-1] == pytest.approx(np.abs(normal_equations(X, Y, 0)[0]).sum(), rel=1e-2)
    assert cv.lam_1se <= cv.lam_min


@pytest.mark.parametrize("loss", ["squared", "logistic"])
def test_resamples_equal_fits_on_their_rows(loss, rng):
    X, y = problem(loss)
    draws = [rng.integers(0, N, N) for _ in range(3)]
    path = jr.path(X, y, loss, lams=[0.1, 0.02], resamples=draws, standardize=True)
    lone = np.array(
        [
            [jr.fit(X[r], y[r], loss, lam * jr.l1(), standardize=True).coef for lam in path.lams]
            for r in draws
        ]
    )
    close(path.resamples.coef, lone, 1e-6)
    np.testing.assert_array_equal(path.selection_frequency, (lone != 0).mean(axis=0))
    assert path.to_xarray().resample_coef.dims == ("resample", "lam", "feature")


@pytest.mark.parametrize("resamples", [jr.Subsample(30), jr.Bootstrap(30)], ids=repr)
def test_stability_selection_finds_the_true_features(resamples):
    X, y = problem(n=400)
    first, again = (
        jr.path(X, y, lams=[0.15], resamples=resamples, standardize=True) for _ in range(2)
    )
    assert (first.selection_frequency[0] > 0.8).tolist() == [True] * 3 + [False] * 3
    np.testing.assert_array_equal(first.resamples.coef, again.resamples.coef)


def test_new_lambdas_and_tolerances_compile_nothing():
    options = {"folds": 3, "method": "products"}
    jr.cross_validate(X, Y, lams=np.geomspace(2, 0.01, 7), **options)
    with compilations() as seen:
        lams = np.geomspace(1, 0.1, 7)
        jr.cross_validate(2 * X, Y, lams=lams, tol=1e-4, standardize=True, **options)
        jr.cross_validate(X[:40], Y[:40], lams=lams, **options)
    assert not seen


def test_the_progress_bar(capsys):
    jr.path(X, Y, lams=7)
    assert not capsys.readouterr().err
    jr.cross_validate(X, Y, lams=7, folds=3, progress=True)
    assert "28/28" in capsys.readouterr().err


def test_ctrl_c_stops_the_workers(request):
    gc.disable()  # Python drops an interrupt that lands in a callback of the collector
    request.addfinalizer(gc.enable)
    # A background job starts with SIGINT ignored.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    calls = []

    def score(y, z):
        if not calls:
            _thread.interrupt_main()
        calls.append(threading.current_thread())
        return (y - z) ** 2

    with pytest.raises(KeyboardInterrupt):
        jr.cross_validate(X, Y, lams=1, folds=[(np.arange(1, N), [0])] * 3000, score=score)
    assert len(calls) < 1500
    assert not any(thread.is_alive() for thread in calls)


def test_ctrl_c_at_any_step_leaves_no_worker_running_or_blocked():
    script = """
import faulthandler, gc, itertools, sys, threading, time
from jaxreg._core.workers import Workers

faulthandler.dump_traceback_later(120, exit=True)
gc.disable()

def interrupt(frame, event, argument):
    # Python hears a signal as a function begins, and as a built-in one returns.
    if event in ("call", "c_return") and next(steps) == fatal:
        raise KeyboardInterrupt

def task(item):
    ran.append(threading.current_thread())
    time.sleep(1e-3)
    return item

for fatal in itertools.count():
    steps, ran, results = itertools.count(), [], None
    try:
        with Workers() as workers:
            sys.setprofile(interrupt)
            results = list(workers.map(task, range(5), uses_blas=False))
            sys.setprofile(None)
    except (KeyboardInterrupt, RuntimeError):  # an interrupted Thread.start may raise either
        assert next(steps) > fatal
    assert not any(thread.is_alive() for thread in ran), fatal
    if results:
        break
assert fatal > 50 and results == list(range(5))
"""
    run_script(script)


def test_blas_gets_its_threads_back_after_sweeps_that_overlap_or_fail():
    before, holed = threadpoolctl.threadpool_info(), np.where(X > 3, np.nan, X)
    with ThreadPoolExecutor(4) as pool:
        sweeps = [pool.submit(jr.cross_validate, rows, Y) for rows in [X, holed] * 4]
    assert [type(sweep.exception()) for sweep in sweeps] == [type(None), ValueError] * 4
    assert threadpoolctl.threadpool_info() == before


def test_an_automatic_grid_refuses_to_be_traced():
    with pytest.raises(TypeError, match="the values of λ"):
        jax.jit(lambda y: jr.path(X, y).coef)(Y)


@pytest.mark.parametrize("penalty", [jr.l1(), jr.l2()], ids=str)
def test_a_timestamp_does_not_keep_the_grid_from_the_other_columns(penalty):
    timed = np.c_[X[:, :5], 1.7e9 + 1e7 * X[:, 5]]
    close(jr.path(timed, Y, penalty=penalty)[-1].predict(timed), jr.ridge(X, Y, 0).predict(X), 1e-2)


def test_the_grid_of_a_users_prox_is_on_the_scale_of_the_problem():
    turn, sizes = np.linalg.qr(X[:P])[0], np.r_[np.ones(P - 1), 0]
    rotated = jr.custom_penalty(
        lambda w: sizes @ abs(turn @ w),
        lambda w, step: turn.T @ (turn @ w - (turn @ w).clip(-step * sizes, step * sizes)),
    )
    wanted = jr.path(X, 100 * Y, penalty=jr.l1(sizes), lams=2).lams[0]
    assert wanted / 3 < jr.path(X @ turn, 100 * Y, penalty=rotated, lams=2).lams[0] < 3 * wanted
