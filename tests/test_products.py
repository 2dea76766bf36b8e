"""The JAX engine as it runs on an accelerator, tried on the CPU."""

import jax
import numpy as np
import pytest
from support import N, close, problem

import jaxreg as jr
from jaxreg._newton import backend, driver, gram_backend

X, Y = problem()
WEIGHTS = np.random.default_rng(0).integers(0, 4, N)


@pytest.mark.parametrize(
    ("loss", "penalty"),
    [
        ("squared", jr.elastic_net(0.7, [0, 1, 1, 2, 1, 1]) + jr.box(-0.3)),
        ("squared", jr.mcp()),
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


def test_all_folds_and_lams_are_solved_in_one_batch(monkeypatch):
    monkeypatch.delattr(backend.NewtonBackend, "__init__")  # which takes one λ after another
    assert jr.cross_validate(X, Y, lams=8, folds=3, method="products").converged.all()


def test_a_batch_keeps_to_its_memory_budget(monkeypatch):
    sizes, solve = [], gram_backend.solve_systems

    def measured(*arguments):
        sizes.append(solve.lower(*arguments).compile().memory_analysis().temp_size_in_bytes)
        return solve(*arguments)

    monkeypatch.setattr(gram_backend, "solve_systems", measured)
    rng = np.random.default_rng(0)
    X, Y = rng.normal(size=(400, 100)), rng.normal(size=(400, 12))
    assert jr.path(X, Y, lams=20, method="products", memory=2**22).converged.all()
    assert 0 < max(sizes) <= 2**22


@pytest.mark.parametrize("method", ["auto", "coordinates", "products", "ridge"])
def test_vmap_over_lam_does_not_copy_x_for_each(method):
    def solve(lam, X, y):
        if method == "ridge":
            return jr.ridge(X, y, lam).coef
        return jr.fit(X, y, "logistic", lam * jr.l1(), method=method).coef

    X, y, lams = np.ones((4000, 100), "f"), np.ones(4000, "f"), np.ones(64, "f")
    program = jax.jit(jax.vmap(solve, (0, None, None))).lower(lams, X, y).compile()
    assert program.memory_analysis().temp_size_in_bytes < len(lams) / 2 * X.nbytes


def test_newton_steps_make_no_trip_to_the_host(monkeypatch):
    monkeypatch.delattr(driver.Driver, "_iterate")
    assert jr.fit(*problem("logistic"), "logistic", 0.01 * jr.l1(), method="products").converged


def test_certificates_ask_an_accelerator_for_full_precision_products(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")

    def solve(X):
        return jr.fit(X, Y, penalty=0.1 * jr.l1(), method="products").coef

    products = [
        line for line in jax.jit(solve).lower(X).as_text().splitlines() if "dot_general" in line
    ]
    assert products
    assert all("HIGHEST" in line for line in products)


def test_an_unknown_method_is_refused():
    with pytest.raises(ValueError, match="method must be one of"):
        jr.path(X, Y, method="gpu")
