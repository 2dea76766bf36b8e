import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import close

import jaxreg as jr

V = np.array([3.0, -4.0, 0.5])
TREE = {"bias": np.array(0.5), "layer": {"weight": np.array([[3.0], [-4.0]])}}


@pytest.mark.parametrize(
    "make", [jr.l1_ball, lambda r: jr.l2_ball(radius=r), lambda c: jr.l2_ball(squared_radius=c)]
)
def test_balls_at_the_ends_of_a_sweep(make, x64):
    for point in (V, 0 * V):
        np.testing.assert_array_equal(make(0).prox(point), 0 * V)
        np.testing.assert_array_equal(make(np.inf).prox(point), point)
    assert (make(0)(0 * V), make(0)(V), make(np.inf)(V)) == (0, np.inf, 0)
    slopes = jax.jit(jax.vmap(jax.grad(lambda r: make(r).prox(V)[0])))(jnp.array([0, np.inf]))
    chex.assert_tree_all_finite(slopes)


def test_a_tiny_ball_is_not_rounded_away():
    np.testing.assert_allclose(jr.l1_ball(1e-20).prox(V), [0, -1e-20, 0], rtol=1e-12)


def test_zero_strength_removes_a_penalty_but_not_a_constraint():
    np.testing.assert_array_equal((0 * jr.elastic_net(0.5)).prox(V), V)
    np.testing.assert_array_equal((0 * jr.nonnegative()).prox(V), [3, 0, 0.5])
    np.testing.assert_array_equal(jr.l1_ball(1).prox(V, 0), [0, -1, 0])


@pytest.mark.parametrize(
    "penalty", [jr.elastic_net(0.5), jr.l1_ball(2), jr.l2_ball(radius=1), jr.box(-1, 1)], ids=repr
)
def test_a_pytree_counts_as_one_vector(penalty):
    flat = np.array([0.5, 3.0, -4.0])
    result = penalty.prox(TREE, 0.7)
    chex.assert_trees_all_equal_shapes(result, TREE)
    close(np.r_[result["bias"], result["layer"]["weight"].ravel()], penalty.prox(flat, 0.7), 1e-14)
    assert penalty(TREE) == pytest.approx(penalty(flat))


@pytest.mark.parametrize(
    "mask", [{"bias": False, "layer": True}, lambda tree: jax.tree.map(lambda x: x.ndim > 1, tree)]
)
def test_masks(mask):
    result = jr.on(jr.l2_ball(radius=1), mask).prox(TREE)
    chex.assert_trees_all_close(
        result, {"bias": 0.5, "layer": {"weight": np.array([[0.6], [-0.8]])}}
    )
    assert jr.on(jr.l1(), mask)(TREE) == 7


def test_sets_that_clash_may_sit_on_different_leaves():
    penalty = jr.on(jr.l1_ball(1), (True, False)) + jr.on(jr.l2_ball(radius=1), (False, True))
    close(penalty.prox((V[:2], V[:2])), [[0, -1], [0.6, -0.8]], 1e-14)


def test_weights_follow_the_tree_and_the_leading_axis():
    assert jr.l1({"bias": 0, "layer": np.array([1, 10])})(TREE) == 43
    assert jr.l1([1, 0])([V[:2], V[:2] * 10]) == 7  # one per leaf
    assert jr.l1([1, 0])(np.array([[1.0, 2.0], [4.0, 8.0]])) == 3  # one per row


def test_mixed_precision_leaves_keep_their_types():
    result = jr.l1().prox({"a": np.ones(2, np.float32), "b": np.ones(2), "c": np.array([3, 4])})
    assert [leaf.dtype for leaf in result.values()] == [np.float32, np.float64, np.float64]


def test_strength_of_any_scalar_type():
    for lam in (2, 2.0, np.float32(2), np.int64(2), np.array(2.0), jnp.array(2.0)):
        assert (lam * jr.l1())(V) == (jr.l1() * lam)(V) == 15
    assert jax.grad(lambda lam: (lam * jr.l1())(V))(2.0) == 7.5
    assert sum([jr.l1(), jr.l1() / 2])(V) == 11.25


def test_a_traced_negative_strength_or_radius_gives_nan():
    assert np.isnan(jax.jit(lambda lam: (lam * jr.l1()).prox(V))(-1.0)).all()
    assert np.isnan(jax.jit(lambda r: jr.l2_ball(radius=r).prox(V))(-1.0)).all()


@pytest.mark.parametrize(
    "penalty",
    [jr.l1_ball(1) + jr.l2_ball(radius=1), jr.l2_ball(radius=1) + jr.box(0, 0.5)],
    ids=repr,
)
def test_a_sum_with_no_exact_prox_is_refused(penalty):
    assert penalty(0 * V) == 0
    with pytest.raises(ValueError, match="no exact prox"):
        penalty.prox(V)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: -1 * jr.l1(), "strength.*≥ 0"),
        (lambda: np.nan * jr.l1(), "strength"),
        (lambda: np.ones((3, 2)) * jr.l1(), "one number"),
        (lambda: np.ones(3) * jr.nuclear_norm(), "one number"),
        (lambda: (np.ones(len(V)) * jr.l1())(V), "one for each target.*weights="),
        (lambda: jr.l1([1, -1]), "weights.*entry 1"),
        (lambda: jr.l1([1, 1])(V), r"weights has shape \(2,\)"),
        (lambda: jr.elastic_net(1.5), "l1_ratio"),
        (lambda: jr.l1_ball(-1), "radius"),
        (lambda: jr.l2_ball(), "exactly one"),
        (lambda: jr.l2_ball(radius=1, squared_radius=1), "exactly one"),
        (lambda: jr.box([0, 2], 1), "at most upper.*entry 1"),
        (lambda: jr.box(np.nan, 1), "lower"),
        (lambda: jr.on(jr.l1(), np.array([True, False])), "one boolean per leaf"),
        (lambda: jr.on(jr.l1(), {"other": True})(TREE), "mask does not match"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_printing():
    assert repr(0.1 * jr.l1() + jr.l2_ball(radius=2)) == "0.1 * l1() + l2_ball(radius=2.0)"


@pytest.mark.parametrize(
    "unit", [*np.float32([1e-30, 1e20, 6e37]), *np.float64([1e-200, 1e200])], ids=str
)
def test_norms_neither_overflow_nor_vanish(unit):
    point = unit * np.array([3, -4, 0], unit.dtype)
    close(jr.l2_ball(radius=unit).prox(point) / unit, [0.6, -0.8, 0], 1e-6)
    close(jr.l1_ball(2 * unit).prox(point) / unit, [0.5, -1.5, 0], 1e-6)
    for groups in (jr.group_lasso([0, 0, 1]), jr.group_lasso(axis=0)):
        assert groups(point) / unit == pytest.approx(5)
        close(groups.prox(point, unit) / unit, [2.4, -3.2, 0], 1e-6)


def test_a_tiny_set_takes_a_huge_point():
    point = np.float32([3e38, -3e38, 0])
    close(jr.l2_ball(radius=1e-20).prox(point) * 1e20, np.array([1, -1, 0]) / 2**0.5, 1e-6)
    close(jr.simplex(1e-20).prox(point) * 1e20, [1, 0, 0], 1e-6)


def test_complex_entries_keep_their_phases():
    z = np.array([3 + 4j, 0, 12j])
    assert (jr.l1()(z), jr.l2()(z)) == (17, 84.5)
    for penalty, wanted in [
        (jr.l1(), [2.4 + 3.2j, 0, 11j]),
        (jr.l2(), z / 2),
        (jr.group_lasso(axis=0), z * 12 / 13),
        (jr.l2_ball(radius=1), z / 13),
        (jr.k_sparse(1), [0, 0, 12j]),
    ]:
        np.testing.assert_allclose(penalty.prox(z), wanted, rtol=1e-14)
    assert jax.jit(jr.l1().prox)(jnp.asarray(z)).dtype == np.complex64
    for penalty in (jr.nonnegative(), jr.simplex(), jr.monotone()):
        with pytest.raises(TypeError, match="not complex"):
            penalty.prox(z)
