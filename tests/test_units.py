"""Groups across leaves: `group_lasso(units=...)`."""

import pickle

import cvxpy as cp
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen
from support import close, cvx_solve

import jaxreg as jr

slow = pytest.mark.slow
draw = np.random.default_rng(0)
SHAPES = {"first": (3, 4), "bias": (4,), "second": (4, 2), "shift": (2,)}
UNITS = {"first": 1, "bias": 0, "second": 0, "shift": None}
POINT = {name: draw.normal(size=shape) for name, shape in SHAPES.items()}
A, Y = draw.normal(size=(40, 26)), draw.normal(size=40)
INPUTS = draw.normal(size=(200, 3)).astype(np.float32)
OUTPUTS = np.tanh(INPUTS @ np.float32([[1], [-1], [0.5]]))


def squared(params, data):
    w = jnp.concatenate([params[name].ravel() for name in SHAPES])
    return jnp.mean((data[0] @ w - data[1]) ** 2) / 2


def table(params):
    return np.c_[params["first"].T, params["bias"], params["second"]]


def best(cost):
    w = {name: cp.Variable(shape) for name, shape in SHAPES.items()}
    rows = cp.hstack([w["first"].T, w["bias"][:, None], w["second"]])
    misfit = cp.sum_squares(A @ cp.hstack([cp.vec(v, "C") for v in w.values()]) - Y) / 80
    return cvx_solve(misfit + cost(rows)), rows.value


def test_the_value_and_the_prox_are_those_of_each_units_row():
    weights, rows = np.array([1, 0, 2, 9.0]), table(POINT)
    penalty = pickle.loads(pickle.dumps(jr.group_lasso(units=UNITS, weights=weights)))
    norms, shrunk = np.linalg.norm(rows, axis=1), penalty.prox(POINT, 0.5)
    close(penalty(POINT), weights @ norms, 1e-14)
    close(table(shrunk), rows * np.maximum(1 - 0.5 * weights / norms, 0)[:, None], 1e-14)
    assert np.array_equal(shrunk["shift"], POINT["shift"])
    close(jr.group_lasso(units=UNITS, weights="sqrt_size")(POINT), 6**0.5 * norms.sum(), 1e-14)


def train(loss, params, penalty, rate):
    optimizer = jr.proximal_adam(optax.cosine_decay_schedule(rate, 2000), penalty)

    def step(_, both):
        params, state = both
        updates, state = optimizer.update(jax.grad(loss)(params), state, params)
        return optax.apply_updates(params, updates), state

    return jax.lax.fori_loop(0, 2000, step, (params, optimizer.init(params)))[0]


def test_minimize_and_adam_match_cvxpy():
    penalty = 0.4 * jr.sparse_group_lasso(units=UNITS, l1_ratio=0.1)
    value, rows = best(lambda rows: 0.36 * cp.mixed_norm(rows) + 0.04 * cp.sum(cp.abs(rows)))
    found = jr.minimize(squared, POINT, (A, Y), penalty=penalty)
    assert found.converged
    assert found.value == pytest.approx(value, rel=1e-7)
    trained = train(lambda params: squared(params, (A, Y)), POINT, penalty, 0.1)
    is_kept = np.linalg.norm(rows, axis=1) > 1e-6
    assert 0 < is_kept.sum() < 4
    for params in (found.params, trained):
        close(table(params), rows, 1e-4)
        assert np.array_equal(table(params).any(axis=1), is_kept)


def test_adam_refuses_layers_that_share_a_matrix():
    penalty = jr.group_lasso(units=UNITS) + jr.group_lasso(units={"second": 1, "shift": 0})
    with pytest.raises(ValueError, match="no exact prox"):
        (adam := jr.proximal_adam(0.1, penalty)).update(POINT, adam.init(POINT), POINT)


def from_linen():
    model = linen.Sequential([linen.Dense(8), jnp.tanh, linen.Dense(1)])
    units = {"params": {"layers_0": {"kernel": 1, "bias": 0}, "layers_2": {"kernel": 0}}}
    return model.init(jax.random.key(0), INPUTS), model.apply, units


def from_equinox():
    model = eqx.nn.MLP(3, 1, 8, 1, jnp.tanh, key=jax.random.key(0))
    params, rest = eqx.partition(model, eqx.is_array)
    units = {"layers": [{"weight": 0, "bias": 0}, {"weight": 1}]}
    return params, lambda params, X: jax.vmap(eqx.combine(params, rest))(X), units


@pytest.mark.parametrize("make", [from_equinox, pytest.param(from_linen, marks=slow)])
def test_adam_removes_whole_units_of_a_network(make):
    params, apply, units = make()

    def loss(params):
        return jnp.mean((apply(params, INPUTS) - OUTPUTS) ** 2)

    params = train(loss, params, 0.003 * jr.group_lasso(units=units), 0.03)
    leaves = [np.asarray(leaf) for leaf in jax.tree.leaves(params) if 8 in leaf.shape]
    in_use = [np.moveaxis(v, v.shape.index(8), 0).reshape(8, -1).any(axis=1) for v in leaves]
    assert len(in_use) == 3
    assert np.all(in_use == in_use[0])
    assert 1 <= in_use[0].sum() <= 2
    assert jax.jit(loss)(params) < 0.01 * OUTPUTS.var()


@pytest.mark.parametrize(
    ("units", "message"),
    [
        ({"frist": 1}, "no such leaf"),
        ({"first": 0, "bias": 0}, "same units"),
        ({"bias": 1}, "axis 1"),
        ({"bias": None}, "at least one leaf"),
        ({"bias": True}, "whole number"),
    ],
)
def test_bad_units_are_refused(units, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jr.group_lasso(units=units)(POINT)
