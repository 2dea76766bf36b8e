"""Cross-validating how many inputs a network keeps, along a group-lasso path.

It uses the data and the network of ``sparse_mlp``. Run it with ``python -m examples.network_path``.
"""

from pathlib import Path

import numpy as np
import optax
from matplotlib.figure import Figure

import jaxreg as jr
from examples.sparse_mlp import initial_params, load, logits, loss, only

STEPS = 500  # at each λ


def penalty(lam):
    inputs = jr.on(lam * jr.group_lasso(axis=1), only("inputs"))
    return inputs + jr.on(0.02 * jr.l2(), only("outputs"))


def input_norms(params):
    return {"input": np.linalg.norm(params["inputs"], axis=1)}


def main(file=Path("build/network_path.png")):
    data, (X, y) = load()
    rate = optax.cosine_decay_schedule(0.02, STEPS)
    solver = jr.Optax(lambda penalty: jr.proximal_adam(rate, penalty), epochs=STEPS)
    lams = np.geomspace(0.002, 0.3, 14)  # upward: a network cannot leave all-zero weights
    cv = jr.minimize_cv(
        loss, initial_params(X.shape[1]), data, penalty=penalty, lams=lams, solver=solver, tol=0
    )

    figure = Figure((10, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    jr.plot.cross_validation(cv, left)
    jr.plot.path(cv, right, of=input_norms).set_ylabel("norm of an input's weights")
    file.parent.mkdir(exist_ok=True)
    figure.savefig(file)

    measured, noise = np.split(input_norms(cv.best_1se.params)["input"] > 0, 2)
    accuracy = np.mean((logits(cv.best_1se.params, X) > 0) == y)
    print(f"At lam_1se, {measured.sum()} of 30 measured and {noise.sum()} of 30 noise columns stay")
    print(f"Test accuracy: {accuracy:.3f}")
    return measured, noise, accuracy


if __name__ == "__main__":
    main()
