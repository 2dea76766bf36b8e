"""The two engines together."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import close, compilations, problem

import jaxreg as jr
from jaxreg._core import xla

X, Y = problem()


def test_the_native_engine_is_called_back_with_derivatives(x64):
    def both(lam, y):  # two callbacks, so that one runs on a thread of XLA's
        fits = (jr.fit(X, k * y, penalty=lam * jr.l1(), method="coordinates") for k in (1, 2))
        return jnp.stack([jnp.r_[fit.coef, fit.intercept] for fit in fits])

    run = jax.jit(jax.vmap(lambda lam: jax.jvp(both, (lam, Y), (1.0, 0 * Y))))
    assert "callback" in run.lower(np.ones(3)).as_text()
    values, slopes = run(np.array([0.1, 0.3, -1]))
    for lam, value, slope in zip([0.1, 0.3], values, slopes, strict=False):
        close(value, both(lam, Y), 1e-13)
        close(slope, (both(lam + 1e-6, Y) - both(lam - 1e-6, Y)) / 2e-6, 1e-6)
    assert np.isnan(values[2]).all()


def test_a_fit_can_be_exported(x64):
    def solve(X, y):
        return jr.fit(X, y, penalty=0.1 * jr.l1()).coef

    close(jax.export.export(jax.jit(solve))(X, Y).call(X, Y), solve(X, Y))


def test_only_jaxregs_own_programs_are_forgotten_when_there_are_too_many(monkeypatch):
    mine, penalty = jax.jit(lambda x: x + 1), jr.l1()
    mine(Y), penalty(Y)
    monkeypatch.setattr(xla, "_MOST_PROGRAMS", 3)
    for size in range(1, 9):
        assert penalty(np.ones(size)) == size
    monkeypatch.undo()
    with compilations() as seen:
        mine(Y)
        assert not seen
        assert penalty(Y) == pytest.approx(np.abs(Y).sum())
        assert seen
