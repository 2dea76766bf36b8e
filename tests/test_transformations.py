"""The proximal optimizers for optax."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from penalty_cases import CONVEX
from support import N, P, close, cvx_fit, least_squares, normal_equations, problem

import jaxreg as jr

pytestmark = pytest.mark.usefixtures("x64")
DATA = X, Y = problem()
FADING = optax.cosine_decay_schedule(0.02, 4000)
OPTIMIZERS = {
    "sgd": lambda *a, **k: jr.proximal_sgd(0.05, *a, **k),
    "momentum": lambda *a, **k: jr.proximal_sgd(0.02, *a, momentum=0.9, **k),
    "nesterov": lambda *a, **k: jr.proximal_sgd(0.02, *a, momentum=0.9, nesterov=True, **k),
    "adagrad": lambda *a, **k: jr.proximal_adagrad(0.5, *a, **k),
    "adam": lambda *a, **k: jr.proximal_adam(FADING, *a, **k),
}
every_optimizer = pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)


def train(optimizer, params=None, loss=lambda w, step: least_squares(w, DATA), steps=4000):
    def update(carry, step):
        params, state = carry
        updates, state = optimizer.update(jax.grad(loss)(params, step), state, params)
        return (optax.apply_updates(params, updates), state), None

    params = jnp.ones(P) if params is None else params
    return jax.lax.scan(update, (params, optimizer.init(params)), jnp.arange(steps))[0][0]


def assert_is_lasso(w, lam=0.8):
    _, wanted = cvx_fit(
        X, Y, "squared", lambda w: (5 * lam * CONVEX["l1"][1](w)[0], []), None, 0, False
    )
    np.testing.assert_array_equal(w == 0, np.abs(wanted) < 1e-8)
    assert 0 < np.count_nonzero(w) < P
    close(w, wanted, 1e-6)


@every_optimizer
def test_the_lasso_with_its_exact_zeros(make):
    w = train(make(0.8 * jr.l1()))
    assert_is_lasso(w)
    assert jr.optimality_residual(least_squares, w, DATA, penalty=0.8 * jr.l1()) < 1e-6
    assert jr.optimality_residual(least_squares, w, DATA, penalty=0.4 * jr.l1()) > 1e-2


@every_optimizer
def test_ridge_under_a_ball(make):
    wanted, _ = normal_equations(X, Y, 0.5, fit_intercept=False)
    close(train(make(jr.l2_ball(squared_radius=wanted @ wanted))), wanted, 1e-6)


@pytest.mark.parametrize("name", ["sparse groups", "tikhonov", "l1 ball", "simplex", "l1 + box"])
def test_adam_with_other_penalties(name):
    penalty, definition = CONVEX[name]
    w = train(OPTIMIZERS["adam"](penalty))
    value, _ = cvx_fit(X, Y, "squared", definition, fit_intercept=False)
    assert jr.objective(least_squares, penalty)(w, DATA) == pytest.approx(value, rel=1e-7)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (jr.proximal_sgd(0.02, None, 0.9, True), optax.sgd(0.02, 0.9, True)),
        (jr.proximal_adagrad(0.1, None), optax.adagrad(0.1)),
        (jr.proximal_adam(FADING, None), optax.adam(FADING)),
    ],
    ids=["sgd", "adagrad", "adam"],
)
def test_without_a_penalty_the_steps_are_those_of_optax(ours, theirs):
    close(train(ours, steps=20), train(theirs, steps=20), 1e-12)


def test_chains_schedules_and_injection():
    rising = optax.linear_schedule(0.0, 0.8, 500)
    inject = optax.inject_hyperparams(jr.proximal_adam, static_args="penalty")
    for optimizer in (
        jr.proximal_adam(FADING, jr.l1(), lam=rising),
        inject(FADING, jr.l1(), lam=rising),
    ):
        assert_is_lasso(train(optax.chain(optax.clip_by_global_norm(10.0), optimizer)))
    with pytest.raises(TypeError, match="static_args='penalty'"):
        optax.inject_hyperparams(jr.proximal_adam)(0.1, jr.l1()).init(jnp.ones(P))


def test_accumulated_batches():
    def half(w, step):
        return least_squares(w, [jnp.asarray(v)[jnp.arange(0, N, 2) + step % 2] for v in DATA])

    assert_is_lasso(train(optax.MultiSteps(OPTIMIZERS["sgd"](0.8 * jr.l1()), 2), loss=half))


def matrices(params):
    return jax.tree.map(lambda leaf: leaf.ndim == 2, params)


@pytest.mark.parametrize("library", ["flax", "equinox"])
def test_a_layer_with_a_free_bias(library):
    if library == "flax":
        layer = nn.Dense(1)
        params, predict = layer.init(jax.random.key(0), X), lambda params: layer.apply(params, X)
    else:
        params, predict = eqx.nn.Linear(P, 1, key=jax.random.key(0)), lambda m: jax.vmap(m)(X)
    optimizer = OPTIMIZERS["adam"](0.3 * jr.l1(), mask=matrices)
    trained = train(optimizer, params, lambda p, _: jnp.mean((predict(p)[:, 0] - Y) ** 2) / 2)
    bias, weight = sorted(jax.tree.leaves(trained), key=np.size)
    _, wanted = cvx_fit(X, Y, "squared", lambda w: (1.5 * CONVEX["l1"][1](w)[0], []))
    assert jax.tree.map(jnp.result_type, trained) == jax.tree.map(jnp.result_type, params)
    np.testing.assert_array_equal(weight.ravel() == 0, np.abs(wanted) < 1e-8)
    close(np.r_[weight.ravel(), bias], np.r_[wanted, np.mean(Y - X @ wanted)], 1e-4)


def test_what_cannot_be_done_is_refused():
    for name in ("slope", "nuclear", "own prox"):
        with pytest.raises(ValueError, match="use jr.proximal_sgd"):
            jr.proximal_adam(0.1, CONVEX[name][0])
    optimizer = jr.proximal_sgd(0.1, jr.l1())
    with pytest.raises(ValueError, match="needs params"):
        optimizer.update(Y, optimizer.init(Y))


ADAPTIVE = {
    "adam": lambda penalty: jr.proximal_adam(0.01, penalty),
    "adagrad": lambda penalty: jr.proximal_adagrad(0.01, penalty, 0.0, 0.0),
}


@pytest.mark.parametrize("make", ADAPTIVE.values(), ids=ADAPTIVE)
@pytest.mark.parametrize(
    "penalty",
    [1e-4 * p for p in (jr.l1(), jr.l2(), jr.mcp(), jr.multi_task())]
    + [jr.l1_ball(100), jr.l2_ball(radius=10)],
    ids=repr,
)
def test_rows_outside_the_batch_move_by_the_learning_rate_at_most(make, penalty):
    table, optimizer = jnp.ones((50, 2)), make(penalty)
    gradient = -table.at[0].set(0).at[1].set(1e-12)
    updates, _ = jax.jit(optimizer.update)(gradient, optimizer.init(table), table)
    assert np.abs(updates[:2]).max() <= 0.01 * (1 + 1e-6)


@every_optimizer
def test_integer_leaves_stay_and_take_no_share_of_a_ball(make):
    params = {"w": jnp.array([0.3, 0.4]), "index": jnp.array([7, 2**30 + 1]), "on": jnp.array(True)}
    optimizer = make(jr.l2_ball(radius=2))
    gradients = jax.grad(lambda p: 0 * p["w"].sum(), allow_int=True)(params)
    updates, _ = jax.jit(optimizer.update)(gradients, optimizer.init(params), params)
    for name, leaf in optax.apply_updates(params, updates).items():
        np.testing.assert_array_equal(leaf, params[name], strict=True)


@every_optimizer
def test_optax_finds_the_moments_in_the_state(make):
    optimizer = make(jr.l1())
    state = optimizer.init({"w": jnp.ones(2)})
    marked = optax.tree_map_params(optimizer, lambda _: "moment", state)
    for mark, leaf in zip(jax.tree.leaves(marked), jax.tree.leaves(state), strict=True):
        assert isinstance(mark, str) == (leaf.shape == (2,))
