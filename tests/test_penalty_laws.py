"""Laws that every penalty obeys."""

import itertools
import pickle

import chex
import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from penalty_cases import CONCAVE, ORDERED
from penalty_cases import CONVEX as UNORDERED
from support import P, close, cvx_solve

import jaxreg as jr

CONVEX = UNORDERED | ORDERED
ALL = {name: case[0] for name, case in (CONVEX | CONCAVE).items()} | {"k-sparse": jr.k_sparse(2)}
every_penalty = pytest.mark.parametrize("penalty", ALL.values(), ids=ALL)
vectors = st.lists(st.integers(-12, 12), min_size=P, max_size=P).map(lambda v: np.array(v) / 4)
steps = st.sampled_from([0.05, 0.5, 1.0, 2.5])
V = np.array([1.5, -2.0, 0.3, 0.7, -0.1, 2.5])


@pytest.mark.parametrize("name", CONVEX)
@settings(max_examples=12)
@given(v=vectors, step=steps)
def test_prox_and_value_match_cvxpy(name, v, step):
    penalty, definition = CONVEX[name]
    w = cp.Variable(P)
    cost, constraints = definition(w)
    best = cvx_solve(cp.sum_squares(w - v) / 2 + step * cost, constraints)
    x = penalty.prox(v, step)
    assert np.sum((x - v) ** 2) / 2 + step * penalty(x) == pytest.approx(best, abs=1e-7)
    np.testing.assert_allclose(x, w.value, atol=2e-4)


@pytest.mark.parametrize("name", CONCAVE)
@settings(max_examples=30)
@given(v=vectors, step=steps)
def test_a_concave_prox_is_the_global_minimum(name, v, step):
    (penalty, entries), grid = CONCAVE[name], np.linspace(-3, 3, 6001)[:, None]
    x = penalty.prox(v, step)
    assert penalty(x) == pytest.approx(entries(x).sum())
    best = np.min((grid - v) ** 2 / 2 + step * entries(grid), axis=0)
    assert np.all((x - v) ** 2 / 2 + step * entries(x) <= best + 1e-12)


@given(v=vectors)
def test_k_sparse_keeps_the_largest(v):
    x = jr.k_sparse(2).prox(v)
    assert np.count_nonzero(x) <= 2
    assert np.all((x == v) | (x == 0))
    assert x @ x == max(a**2 + b**2 for a, b in itertools.combinations(v, 2))


@pytest.mark.slow
@every_penalty
def test_the_exported_laws_hold(penalty):
    jr.check_penalty(penalty, V)


def test_a_sum_with_no_exact_prox_is_checked_by_its_terms():
    wrong = jr.custom_constraint(lambda w: w / 2)
    with pytest.raises(AssertionError, match=r"^custom_constraint.* finite at the prox"):
        jr.check_penalty(ALL["l1 ball"] + wrong, V)


def size(w):
    return jnp.sum(jnp.abs(w))


def shrink(w, step):
    return w - jnp.clip(w, -step, step)


def keep_large(w, step):
    return jnp.where(w**2 > 2 * step, w, 0)


@pytest.mark.parametrize(
    ("value", "prox", "law"),
    [
        (size, lambda w, step: shrink(w, 1.01 * step), "must minimize"),
        (size, lambda w, step: shrink(w, 1.0), "must minimize"),
        (size, lambda w, step: shrink(w, step) * w / w, "prox must be finite"),
        (size, lambda w, step: jax.lax.stop_gradient(shrink(w, step)), "finite differences"),
        (lambda w: jnp.sum(jnp.sqrt(w**2)), shrink, "derivatives must be finite"),
        (lambda w: jnp.sum(w != 0), keep_large, "convex=False"),
    ],
)
def test_a_broken_law_is_named(value, prox, law):
    with pytest.raises(AssertionError, match=law):
        jr.check_penalty(jr.custom_penalty(value, prox), V)


def test_the_laws_take_any_pytree():
    params = {"bias": 1, "weight": np.ones((2, 3), np.float32)}
    jr.check_penalty(jr.on(jr.total_variation(axis=1), {"bias": False, "weight": True}), params)


@every_penalty
def test_types_follow_the_input(penalty):
    exact = penalty.prox(V, 0.5)
    assert (type(exact), exact.dtype, type(penalty(exact))) == (np.ndarray, np.float64, np.float64)
    with jax.numpy_dtype_promotion("standard"), jax.enable_x64(True):
        single = penalty.prox(jnp.asarray(V, jnp.float32), np.float64(0.5))
        assert isinstance(single, jax.Array)
        assert single.dtype == penalty(single).dtype == np.float32
    close(single, exact, 1e-5)


@pytest.mark.slow
@every_penalty
def test_mapped_calls_match_lone_ones_and_have_finite_derivatives_at_zero(penalty, x64):
    def total(w, strength, step):
        x = (strength * penalty).prox(w, step)
        return jnp.sum(x * V) + (strength * penalty)(w), x

    points, sizes = np.stack([V, -V, 0 * V]), np.array([0.5, 2.0, 1.0])
    mapped = jax.vmap(jax.grad(total, (0, 1), has_aux=True), (0, None, 0))
    slopes, together = jax.jit(mapped)(points, 1.0, sizes)
    one_by_one = np.stack([penalty.prox(v, step) for v, step in zip(points, sizes, strict=True)])
    chex.assert_trees_all_close(together, one_by_one, atol=1e-12)
    chex.assert_tree_all_finite([each[-1] for each in slopes])


@every_penalty
def test_pickling(penalty):
    copy = pickle.loads(pickle.dumps(penalty))
    assert repr(copy) == repr(penalty)
    np.testing.assert_array_equal(copy.prox(V, 0.5), penalty.prox(V, 0.5))
