"""`minimize` as a training loop: auxiliary outputs, keys, state, monitors and resuming."""

import pickle

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import N, P, close, least_squares, normal_equations, problem

import jaxreg as jr

DATA = X, Y = problem()
HELD = X[:8], X[:8] @ normal_equations(X, Y, 1.0, fit_intercept=False)[0]  # best fitted on the way
ZERO = np.zeros(P)
ADAM = optax.adam(0.05)


def batches():
    return ((X[i : i + 16], Y[i : i + 16]) for i in range(0, N, 16))


def held_out(w):
    return least_squares(w, HELD)


def with_errors(w, data):
    return least_squares(w, data), {"largest": jnp.abs(data[0] @ w - data[1]).max()}


def test_aux_is_that_of_the_solution_and_has_its_derivative(x64):
    def largest(lam):
        options = {"penalty": lam * jr.l2(), "has_aux": True, "tol": 1e-12}
        return jr.minimize(with_errors, ZERO, DATA, **options).aux["largest"]

    def exact(lam):
        return np.abs(X @ normal_equations(X, Y, lam, fit_intercept=False)[0] - Y).max()

    value, slope = jax.value_and_grad(largest)(0.3)
    assert value == pytest.approx(exact(0.3))
    assert slope == pytest.approx((exact(0.3 + 1e-6) - exact(0.3 - 1e-6)) / 2e-6, rel=1e-6)


def drawing(w, rows, key, state):
    """The state collects each batch's draw."""
    return jnp.mean((w - rows) ** 2), jnp.append(state[1:], jax.random.uniform(key))


@pytest.mark.parametrize("source", ["array", "loader", "whole"])
def test_every_update_has_a_new_key_and_the_last_state(source):
    data, solver = {
        "array": (Y, jr.SGD(0.1, 16, 4, key=0)),
        "loader": (lambda: iter(Y.reshape(3, 16)), jr.SGD(0.1, epochs=4)),
        "whole": (Y, jr.Optax(ADAM, epochs=12)),
    }[source]
    first, again, other = (
        jr.minimize(drawing, 0.0, data, solver=solver, key=key, state=np.zeros(13)).state
        for key in (0, 0, 1)
    )
    assert first[0] == 0
    assert len({*first, *other}) == 25
    np.testing.assert_array_equal(first, again)


def test_a_random_loss_is_never_certified():
    def dropped(w, _, rng):  # most draws see no gradient at all
        return jax.random.bernoulli(rng, 0.2) * (w - 1) ** 2 / 2

    options = {"key": jax.random.key(0), "solver": jr.GradientDescent(0.5), "max_steps": 300}
    solution = jr.minimize(dropped, 0.0, **options)
    assert (solution.status, solution.steps) == (jr.Status.MAX_STEPS, 300)
    assert solution.params == pytest.approx(1)
    with pytest.warns(jr.ConvergenceWarning):
        jr.minimize(dropped, 0.0, **options, tol=1e-3)


def by_hand(steps):
    """Gradient descent's iterates."""
    iterates = [ZERO]
    for _ in range(steps):
        iterates.append(iterates[-1] - 0.02 * X.T @ (X @ iterates[-1] - Y) / N)
    return np.array(iterates)


@pytest.mark.parametrize("data", [DATA, lambda: [DATA]], ids=["array", "loader"])
def test_patience_returns_the_best_parameters(data):
    scores = np.mean((by_hand(200) @ HELD[0].T - HELD[1]) ** 2, axis=1) / 2
    best = int(scores.argmin())
    assert 0 < best < 190
    options = {"solver": jr.SGD(0.02, 1 if callable(data) else N, 200), "monitor": held_out}
    solution = jr.minimize(least_squares, ZERO, data, **options, patience=5)
    assert (solution.status, solution.steps) == (jr.Status.STOPPED_EARLY, best + 5)
    close(solution.params, by_hand(best)[-1], 1e-12)
    close(solution.history.monitor, scores[: best + 6], 1e-12)
    assert solution.value == pytest.approx(np.mean((X @ solution.params - Y) ** 2) / 2)


def test_a_fit_that_converged_elsewhere_is_not_called_converged():
    solution = jr.minimize(least_squares, ZERO, DATA, monitor=held_out, patience=1000)
    assert solution.history.residual[-1] < 1e-8
    assert not solution.converged
    assert np.mean((HELD[0] @ solution.params - HELD[1]) ** 2) / 2 == pytest.approx(
        solution.history.monitor.min()
    )


def several(w):
    return {"held out": held_out(w), "first": w[:2]}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("solver", "data"),
    [(None, DATA), (jr.Optax(ADAM, 16, key=0), DATA), (jr.Optax(ADAM), batches)],
    ids=["default", "shuffled", "loader"],
)
def test_a_resumed_run_is_the_unbroken_one(solver, data):
    def run(steps, resume=None):
        options = {"solver": solver, "tol": 0, "monitor": several, "resume": resume}
        return jr.minimize(
            least_squares, ZERO, data, penalty=0.1 * jr.l2(), max_steps=steps, **options
        )

    whole = run(9)
    resumed = run(3, run(3, pickle.loads(pickle.dumps(run(3)))))
    assert resumed.steps == 9
    np.testing.assert_array_equal(resumed.params, whole.params)
    np.testing.assert_array_equal(resumed.history.monitor["first"], whole.history.monitor["first"])
    close(whole.history.monitor["first"][-1], whole.params[:2])


def test_a_bar_counts_the_steps(capsys):
    solver = jr.SGD(0.01, 16, 7)
    jr.minimize(least_squares, ZERO, DATA, solver=solver, tol=0, progress=True)
    assert "7/7" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("loss", "options", "message"),
    [
        (with_errors, {}, "has_aux=True"),
        (least_squares, {"has_aux": True}, r"\(value, aux\)"),
        (lambda w, d, s: least_squares(w, d), {"state": 0.0}, r"\(value, state\)"),
        (lambda w, d, s: (0.0, s), {"state": 0.0, "has_aux": True}, r"\(value, \(aux, state\)\)"),
        (lambda w, d, s: (w @ w, w), {"state": 0.0}, "state that loss returns must have the shape"),
        (least_squares, {"patience": 3}, "needs a monitor"),
        (least_squares, {"monitor": several, "patience": 3}, "monitor must return a scalar"),
        (least_squares, {"monitor": 0.5}, "monitor must be a function"),
        (least_squares, {"key": "seed"}, "key must be"),
        (least_squares, {"resume": ZERO}, "resume must be a result"),
    ],
)
def test_a_mistake_is_named(loss, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jr.minimize(loss, ZERO, DATA, **options)


def test_resuming_another_run_is_refused():
    earlier = jr.minimize(least_squares, ZERO, DATA)
    with pytest.raises(ValueError, match="run of ProximalGradient, not of LBFGS"):
        jr.minimize(least_squares, ZERO, DATA, solver=jr.LBFGS(), resume=earlier)
    with pytest.raises(ValueError, match="does not fit"):
        jr.minimize(least_squares, ZERO[1:], (X[:, 1:], Y), resume=earlier)


class Network(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(use_running_average=not train, momentum=0.5)(nn.Dense(4)(x))
        return nn.Dense(1)(nn.Dropout(0.1, deterministic=not train)(nn.tanh(x)))[:, 0]


def linen_model():
    variables = jax.jit(Network().init, static_argnums=2)(jax.random.key(0), X, False)

    def predict(params, state, x, key=None):
        variables, rngs = {"params": params, **state}, {} if key is None else {"dropout": key}
        return Network().apply(variables, x, key is not None, rngs=rngs, mutable="batch_stats")

    return variables["params"], {"batch_stats": variables["batch_stats"]}, predict


class Layers(eqx.Module):
    def __init__(self, key):
        self.first, self.last = eqx.nn.Linear(P, 4, key=key), eqx.nn.Linear(4, "scalar", key=key)
        self.norm = eqx.nn.BatchNorm(4, "rows", momentum=0.5, mode="batch")
        self.dropout = eqx.nn.Dropout(0.1)

    first: eqx.nn.Linear
    norm: eqx.nn.BatchNorm
    dropout: eqx.nn.Dropout
    last: eqx.nn.Linear

    def __call__(self, x, state, key):
        x, state = self.norm(self.first(x), state, inference=key is None)
        return self.last(self.dropout(jnp.tanh(x), key=key, inference=key is None)), state


def equinox_model():
    model, state = eqx.nn.make_with_state(Layers)(jax.random.key(0))
    params, rest = eqx.partition(model, eqx.is_inexact_array)

    def predict(params, state, x, key=None):
        keys = None if key is None else jax.random.split(key, len(x))
        each = jax.vmap(eqx.combine(params, rest), (0, None, 0), (0, None), axis_name="rows")
        return each(x, state, keys)

    return params, state, predict


@pytest.mark.slow
@pytest.mark.parametrize("build", [linen_model, equinox_model])
def test_a_network_with_dropout_and_batch_statistics_trains_and_resumes(build):
    params, state, predict = build()
    A, y = (np.float32(v) for v in problem(n=320))

    def loss(params, data, key, state):
        z, state = predict(params, state, data[0], key)
        return jnp.mean((z - data[1]) ** 2), ({"mean": z.mean()}, state)

    def monitor(params, state):
        return jnp.mean((predict(params, state, A[256:])[0] - y[256:]) ** 2)

    def train(resume=None, epochs=15):
        options = {"key": 1, "state": state, "has_aux": True, "monitor": monitor, "patience": 99}
        solver = jr.Optax(ADAM, 32, epochs, key=2)
        return jr.minimize(
            loss, params, (A[:256], y[:256]), solver=solver, resume=resume, **options
        )

    whole, resumed = train(epochs=30), train(train())
    coef, intercept = normal_equations(A[:256], y[:256], 0)
    close(monitor(whole.params, whole.state), whole.history.monitor.min(), 1e-4)
    assert whole.history.monitor.min() < 1.25 * np.mean((A[256:] @ coef + intercept - y[256:]) ** 2)
    assert abs(whole.aux["mean"] - y[:256].mean()) < 0.3
    jax.tree.map(np.testing.assert_array_equal, resumed.params, whole.params)


def test_a_model_that_holds_functions_gets_the_remedy():
    with pytest.raises(TypeError, match="equinox.partition"):
        jr.minimize(least_squares, {"w": ZERO, "activation": jnp.tanh}, DATA)
