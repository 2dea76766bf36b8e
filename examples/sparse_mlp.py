"""A small network that drops whole input columns, by a group lasso in proximal Adam.

The breast-cancer data gets 30 columns of pure noise beside its 30 measurements.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_breast_cancer

import jaxreg as jr

HIDDEN, STEPS, TRAINING_ROWS = 16, 3_000, 400


def load():
    rng = np.random.default_rng(0)
    X, y = load_breast_cancer(return_X_y=True)
    order = rng.permutation(len(y))
    X, y = np.c_[X, rng.normal(size=X.shape)][order], y[order]
    X = (X - X[:TRAINING_ROWS].mean(axis=0)) / X[:TRAINING_ROWS].std(axis=0)
    return (X[:TRAINING_ROWS], y[:TRAINING_ROWS]), (X[TRAINING_ROWS:], y[TRAINING_ROWS:])


def logits(params, X):
    hidden = jnp.tanh(X @ params["inputs"] + params["biases"])
    return hidden @ params["outputs"] + params["intercept"]


def loss(params, data):
    return optax.sigmoid_binary_cross_entropy(logits(params, data[0]), data[1]).mean()


def only(name):
    return lambda params: {key: key == name for key in params}


def initial_params(columns):
    first, second = jax.random.split(jax.random.key(0))
    return {
        "inputs": 0.1 * jax.random.normal(first, (columns, HIDDEN)),
        "biases": jnp.zeros(HIDDEN),
        "outputs": 0.3 * jax.random.normal(second, (HIDDEN,)),
        "intercept": jnp.zeros(()),
    }


def train(data):
    params = initial_params(data[0].shape[1])
    # Without the second term, the inputs could shrink for free while the outputs grow.
    penalty = jr.on(0.04 * jr.group_lasso(axis=1), only("inputs"))
    penalty += jr.on(0.02 * jr.l2(), only("outputs"))
    optimizer = jr.proximal_adam(optax.cosine_decay_schedule(0.02, STEPS), penalty)

    @jax.jit
    def step(params, state):
        updates, state = optimizer.update(jax.grad(loss)(params, data), state, params)
        return optax.apply_updates(params, updates), state

    state = optimizer.init(params)
    for _ in range(STEPS):
        params, state = step(params, state)
    return params


def main():
    training, (X, y) = load()
    params = train(training)
    measured, noise = np.split(np.any(params["inputs"] != 0, axis=1), 2)
    accuracy = np.mean((logits(params, X) > 0) == y)
    print(f"Columns in use: {measured.sum()} of 30 measured, {noise.sum()} of 30 noise")
    print(f"Every weight of the others is exactly 0. Test accuracy: {accuracy:.3f}")
    return measured, noise, accuracy


if __name__ == "__main__":
    main()
