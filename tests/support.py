"""Data and independent answers for the tests."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxreg as jr

REFERENCE = Path(__file__).parents[2] / "shared" / "reference"
needs_reference = pytest.mark.skipif(not REFERENCE.is_dir(), reason="no reference data")

QUANTILE = jr.losses.Quantile(0.8)
N, P = 48, 6  # most tests use one shape, so that they share compiled programs


def expected(name):
    return json.loads((REFERENCE / name).read_text())


def frame(name):
    return pd.read_csv(REFERENCE / name)


def problem(loss="squared", seed=0, n=N, p=P):
    """Correlated columns with their own means and scales, and targets that suit the loss."""
    rng = np.random.default_rng(seed)
    Z = rng.normal(size=(n, p)) + 0.5 * rng.normal(size=(n, 1))
    z = Z[:, :3] @ [1.0, -0.8, 0.5]
    X = Z * rng.uniform(0.5, 2, p) + rng.normal(size=p)
    if loss in ("logistic", "squared_hinge", "hinge", "perceptron"):
        return X, (z + 1.5 * rng.logistic(size=n) > 0).astype(float)
    if loss == "multinomial":
        return X, (np.c_[z, -z, Z[:, 3]] + 1.5 * rng.gumbel(size=(n, 3))).argmax(1)
    if loss in ("poisson", "tweedie"):
        return X, rng.poisson(np.exp(z / 2)).astype(float)
    if loss == "gamma":
        return X, rng.gamma(2, np.exp(z / 2))
    return X, 2 + z + rng.normal(size=n)


def log_cosh(y, z):
    return jnp.logaddexp(y - z, z - y) - jnp.log(2.0)


def least_squares(w, data):
    X, y = data
    return jnp.mean((X @ w - y) ** 2) / 2


def normal_equations(X, y, lam, weights=None, fit_intercept=True):
    """Ridge by NumPy: (coef, intercept)."""
    v = np.ones(len(X)) if weights is None else weights
    v = v / v.sum()
    x_mean, y_mean = fit_intercept * (v @ X), fit_intercept * (v @ y)
    A = (X - x_mean).T * v
    coef = np.linalg.solve(A @ (X - x_mean) + lam * np.eye(X.shape[1]), A @ (y - y_mean))
    return coef, y_mean - x_mean @ coef


def cvx_loss(loss, y, z):
    """Each row's loss."""
    if loss == "multinomial":
        return cp.log_sum_exp(z, axis=1) - cp.sum(cp.multiply(np.eye(3)[y], z), axis=1)
    return {
        "squared": lambda: cp.square(y - z) / 2,
        "logistic": lambda: cp.logistic(z) - cp.multiply(y, z),
        "poisson": lambda: cp.exp(z) - cp.multiply(y, z),
        "gamma": lambda: cp.multiply(y, cp.exp(-z)) + z,
        "tweedie": lambda: 2 * cp.exp(z / 2) + 2 * cp.multiply(y, cp.exp(-z / 2)),
        "huber": lambda: cp.huber(y - z, 1) / 2,
        "squared_hinge": lambda: cp.square(cp.pos(1 - cp.multiply(2 * y - 1, z))),
        "hinge": lambda: cp.pos(1 - cp.multiply(2 * y - 1, z)),
        "perceptron": lambda: cp.pos(-cp.multiply(2 * y - 1, z)),
        "absolute": lambda: cp.abs(y - z),
        QUANTILE: lambda: cp.maximum(0.8 * (y - z), 0.2 * (z - y)),
        log_cosh: lambda: cp.logistic(2 * (y - z)) - (y - z) - np.log(2),
    }[loss]()


def cvx_solve(objective, constraints=()):
    task = cp.Problem(cp.Minimize(objective), list(constraints))
    tight = {"tol_gap_abs": 1e-10, "tol_gap_rel": 1e-10, "tol_feas": 1e-10}
    task.solve(cp.CLARABEL, canon_backend=cp.SCIPY_CANON_BACKEND, **tight)
    return task.value


def cvx_fit(X, y, loss, regularizer, weights=None, offset=0.0, fit_intercept=True):
    """(objective, coef) by cvxpy. ``regularizer(w)`` gives a cost and a list of constraints."""
    outputs = (3,) if loss == "multinomial" else y.shape[1:]
    w, b = cp.Variable((X.shape[1], *outputs)), cp.Variable((1, *outputs))
    v = np.ones(len(X)) if weights is None else weights
    z = X @ w + np.full((len(X), 1), float(fit_intercept)) @ b + offset
    cost, constraints = regularizer(w)
    return cvx_solve(cp.sum(v @ cvx_loss(loss, y, z)) / v.sum() + cost, constraints), w.value


def close(actual, desired, tol=1e-7):
    """Equal shapes, and equal values relative to the largest."""
    actual, desired = np.asarray(actual), np.asarray(desired)
    assert actual.shape == desired.shape
    np.testing.assert_allclose(
        actual, desired, rtol=0, atol=tol * np.abs(desired).max(), equal_nan=False
    )


@contextlib.contextmanager
def compilations():
    """A list that gains an entry for each program that XLA compiles."""
    seen = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def child_environment():
    """For a Python process that imports from here, and shares the compiled programs."""
    direct = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    return direct | {
        "PYTHONPATH": os.pathsep.join(map(str, Path(__file__).parents[:2])),
        "JAX_COMPILATION_CACHE_DIR": jax.config.jax_compilation_cache_dir,
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0.05",
    }


def run_script(script):
    child = subprocess.run(
        [sys.executable, "-c", script], env=child_environment(), capture_output=True, text=True
    )
    assert child.returncode == 0, child.stderr
