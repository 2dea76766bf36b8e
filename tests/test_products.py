"""The JAX engine as it runs on an accelerator, tried on the CPU."""

import itertools
from unittest import mock

import jax
import numpy as np
import pytest
from support import N, close, compilations, problem

import jaxreg as jr
from jaxreg._backend import Job
from jaxreg._core import resources
from jaxreg._designs.design import Dense
from jaxreg._linear import engines
from jaxreg._newton import backend, gram, gram_backend, newton, sizes

X, Y = problem()
WEIGHTS = np.random.default_rng(0).integers(0, 4, N)


@pytest.mark.parametrize(
    ("loss", "penalty"),
    [
        ("squared", jr.elastic_net(0.7, [0, 1, 1, 2, 1, 1]) + jr.box(-0.3)),
        pytest.param("squared", jr.mcp(), marks=pytest.mark.slow),
        ("logistic", jr.l1()),
    ],
    ids=["net", "mcp", "logistic"],
)
def test_both_engines_cross_validate_alike(loss, penalty):
    X, y = problem(loss)
    options = {"y": np.c_[y, y[::-1]], "sample_weight": WEIGHTS, "standardize": True}
    one, other = (
        jr.cross_validate(X, loss=loss, penalty=penalty, lams=8, folds=3, method=method, **options)
        for method in ("coordinates", "products")
    )
    close(other.lams, one.lams)
    close(other.path.coef, one.path.coef, 1e-6)
    close(other.scores, one.scores, 1e-6)
    np.testing.assert_array_equal(other.path.coef == 0, one.path.coef == 0)


@pytest.mark.slow
def test_a_wide_path_outgrows_its_working_set_on_the_device():
    X, y = problem("logistic", n=50, p=200)
    options = {"loss": "logistic", "penalty": jr.elastic_net(0.05), "lams": 6, "folds": 3}
    options["offset"] = np.cos(np.arange(50))
    one = jr.cross_validate(X, y, method="coordinates", **options)
    other = jr.cross_validate(X, y, method="products", **options)
    counts = (other.path.coef != 0).sum(axis=1)
    assert 0 < counts[1] < sizes.fixed_capacities(Dense(X), 1)[0] < counts[-1]
    close(other.lams, one.lams)
    close(other.path.coef, one.path.coef, 1e-6)
    close(other.scores, one.scores, 1e-6)


@pytest.mark.slow
def test_a_grid_and_a_bootstrap_compile_nothing_more():
    def solve(ratios, count, seed):
        options = {"grid": {"l1_ratio": ratios}, "resamples": jr.Bootstrap(count, seed=seed)}
        return jr.path(X, Y, penalty=jr.elastic_net, lams=4, method="products", memory=1, **options)

    solve([0.5], 1, 0)
    with compilations() as compiled:
        assert solve([0.2, 0.6, 0.9], 7, 1).resamples.converged.all()
    assert not compiled


def test_all_folds_and_lams_are_solved_in_one_batch(monkeypatch):
    monkeypatch.delattr(backend.LanesBackend, "__init__")  # which takes one λ after another
    assert jr.cross_validate(X, Y, lams=8, folds=3, method="products").converged.all()


@pytest.mark.slow
@pytest.mark.parametrize("shared", [0.3, 30], ids=["easy", "nearly collinear"])
def test_a_large_batch_at_a_fixed_step_meets_the_optimality_conditions(shared, monkeypatch):
    monkeypatch.delattr(backend.LanesBackend, "__init__")  # nothing may fall back on the rows
    monkeypatch.setattr(Job, "shares", 1)
    rng, lams = np.random.default_rng(0), np.geomspace(1, 0.01, 50)
    X = (rng.normal(size=(200, 32)) + shared * rng.normal(size=(200, 1))) * rng.uniform(0.1, 3, 32)
    X[:, 7], Y = 5, X[:, :4] @ rng.normal(size=(4, 90)) + rng.normal(size=(200, 90))
    path = jr.path(X, Y, lams=lams, method="products")
    assert path.coef.size >= gram._STEADY
    pull = (X - X.mean(axis=0)).T @ (Y - path.predict(X)) / len(X) / lams[:, None, None]
    assert abs(pull).max() <= 1 + 1e-4
    close(pull[path.coef != 0], np.sign(path.coef[path.coef != 0]), 1e-4)


@pytest.mark.slow
def test_a_batch_keeps_to_its_memory_budget(monkeypatch):
    temporaries, solve = [], gram_backend.solve_systems

    def measured(*arguments):
        temporaries.append(solve.lower(*arguments).compile().memory_analysis().temp_size_in_bytes)
        return solve(*arguments)

    monkeypatch.setattr(gram_backend, "solve_systems", measured)
    rng = np.random.default_rng(0)
    X, Y = rng.normal(size=(400, 100)), rng.normal(size=(400, 12))
    assert jr.path(X, Y, lams=20, method="products", memory=2**22).converged.all()
    assert 0 < max(temporaries) <= 2**22


@pytest.mark.slow
@pytest.mark.parametrize("method", ["auto", "coordinates", "products", "ridge"])
def test_vmap_over_lam_does_not_copy_x_for_each(method):
    def solve(lam, X, y):
        if method == "ridge":
            return jr.ridge(X, y, lam).coef
        return jr.fit(X, y, "logistic", lam * jr.l1(), method=method).coef

    X, y, lams = np.ones((4000, 100), "f"), np.ones(4000, "f"), np.ones(64, "f")
    program = jax.jit(jax.vmap(solve, (0, None, None))).lower(lams, X, y).compile()
    assert program.memory_analysis().temp_size_in_bytes < len(lams) / 2 * X.nbytes


def test_newton_steps_make_no_trip_to_the_host():
    with mock.patch.object(newton, "_step", wraps=newton._step) as step:
        fit = jr.fit(*problem("logistic"), "logistic", 0.01 * jr.l1(), method="products")
    assert fit.converged
    assert step.call_count <= 1 < fit.steps  # it is traced, if it was not compiled already


@pytest.mark.slow
def test_a_fit_exported_for_a_gpu_asks_for_full_precision_products():
    def solve(X):
        return jr.fit(X, Y, penalty=0.1 * jr.l1(), method="products").coef

    text = jax.export.export(jax.jit(solve), platforms=["cuda"])(X).mlir_module()
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert products
    assert all("HIGHEST" in line for line in products)


@pytest.mark.slow
def test_a_rough_shared_hessian_does_not_reach_the_answer(monkeypatch):
    def rounded(*arguments):  # to fewer bits than TF32 has, and no longer positive definite
        shared = renewed(*arguments)
        matrix = jax.lax.reduce_precision(shared.gram.matrix, 8, 6)
        return shared._replace(gram=shared.gram._replace(matrix=matrix))

    renewed, (X, y) = newton.renewed, problem("logistic", n=405)
    X[:, 5] = X[:, 0] + 1e-2 * X[:, 5]
    arguments = X, y, "logistic", jr.l2(), [1e-2, 1e-6], 3
    exact = jr.cross_validate(*arguments)
    monkeypatch.setattr(newton, "renewed", mock.Mock(wraps=rounded))
    monkeypatch.setattr(engines, "core", lambda: None)
    monkeypatch.setattr(Job, "shares", 1)
    close(jr.cross_validate(*arguments).path.coef, exact.path.coef, 1e-6)
    assert newton.renewed.called


@pytest.mark.parametrize("noise", [1, 1e-3, 0])
def test_the_bound_on_the_least_curvature_is_safe_and_close(x64, noise):
    A = X - X.mean(axis=0)
    A[:, 1], A[:, 4] = 0, 3 * A[:, 0] + noise * A[:, 4]
    least = max(np.linalg.eigvalsh(np.corrcoef(np.delete(A, 1, axis=1).T))[0], 0)
    assert 0.9 * least - 1e-14 <= jax.jit(gram.least_curvature)(A.T @ A) <= least + 1e-15


def test_an_x_on_the_device_is_not_fetched(x64, monkeypatch):
    held, fetch = jax.device_put(X), np.asarray
    expected = jr.cross_validate(X, Y, lams=8, folds=3)

    def guarded(values, *rest, **options):
        assert values is not held
        return fetch(values, *rest, **options)

    monkeypatch.setattr(np, "asarray", guarded)
    cv = jr.cross_validate(held, Y, lams=8, folds=3, method="products")
    assert isinstance(cv.path.coef, jax.Array)
    close(cv.scores, expected.scores, 1e-6)


@pytest.mark.parametrize(
    ("stats", "host", "budget"),
    [
        ({"bytes_limit": 60 * 2**30, "bytes_in_use": 2**30}, 2**40, 2**33),
        ({"bytes_limit": 60 * 2**30, "bytes_in_use": 55 * 2**30}, 2**40, 2**30),
        ({"bytes_limit": 60 * 2**30, "bytes_in_use": 0}, 2**33, 2**31),
        (None, 2**40, 2**29),
    ],
)
def test_the_default_budget_follows_the_free_memory_of_the_device(monkeypatch, stats, host, budget):
    device = mock.Mock(process_index=0, memory_stats=lambda: stats)
    monkeypatch.setattr(jax, "local_devices", lambda: [device])
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr("jaxreg._core.xla.may_have_accelerator", lambda: True)
    monkeypatch.setattr(resources, "usable_memory", lambda: host)
    monkeypatch.setattr(resources, "_budget", resources._budget.__wrapped__)
    jax.devices()
    assert resources.Resources.of().for_jax().memory == budget
    assert resources.Resources.of(method="coordinates").memory == 2**29


@pytest.mark.parametrize(
    "message",
    [
        "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 13421772800 bytes.",
        "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 12.50GiB.",
    ],
)
def test_a_full_device_names_the_size_and_keeps_the_finished_chunks(tmp_path, monkeypatch, message):
    solve, calls = gram_backend.solve_systems, itertools.count()

    def fails_later(*arguments):
        if next(calls) >= 2:
            raise jax.errors.JaxRuntimeError(message)
        return solve(*arguments)

    options = {"lams": 4, "folds": 3, "method": "products", "memory": 1}
    monkeypatch.setattr(gram_backend, "solve_systems", fails_later)
    with pytest.raises(MemoryError, match=r"needed 12.5 GiB more.*lower memory="):
        jr.cross_validate(X, Y, checkpoint=tmp_path, **options)
    monkeypatch.setattr(gram_backend, "solve_systems", mock.Mock(wraps=solve))
    resumed = jr.cross_validate(X, Y, checkpoint=tmp_path, **options)
    assert gram_backend.solve_systems.call_count == 2  # of four
    close(resumed.scores, jr.cross_validate(X, Y, lams=4, folds=3).scores, 1e-6)


def test_xlas_own_error_is_recognized():
    with (
        pytest.raises(MemoryError, match="needed 1,048,576.0 GiB"),
        resources.Resources.of().computing(traced=False),
    ):
        jax.numpy.zeros(2**48, np.float32).block_until_ready()


def test_an_unknown_method_is_refused():
    with pytest.raises(ValueError, match="method must be one of"):
        jr.path(X, Y, method="gpu")
