"""A new solver in a dozen lines, raced against FISTA on a lasso.

Run it with ``python -m examples.own_solver``.
"""

from pathlib import Path

import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure

import jaxreg as jr


class Spectral(jr.Solver):
    """Proximal gradient with Barzilai and Borwein's step: 1/η is the last move's curvature."""

    first_step: float = 1e-3
    packs_params = True

    def init(self, problem, params):
        return params, problem.grad(params)

    def step(self, problem, params, state):
        gradient = problem.grad(params)
        move, change = params - state[0], gradient - state[1]
        size = jnp.where(move @ change > 0, move @ move / (move @ change), self.first_step)
        return problem.prox(params - size * gradient, size), (params, gradient)


def loss(w, data):
    X, y = data
    return jnp.mean((X @ w - y) ** 2) / 2


def main(file=Path("build/own_solver.png")):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 400))
    X[:, 1:] += 0.9 * X[:, :-1]
    data = X, X[:, ::40].sum(axis=1) + rng.normal(size=200)
    solvers = {"FISTA with restarts": jr.ProximalGradient(anderson=0), "Spectral": Spectral()}
    ax, results = Figure((6, 3.5), layout="constrained").subplots(), {}
    for name, solver in solvers.items():
        results[name] = found = jr.minimize(
            loss, np.zeros(400), data, penalty=0.05 * jr.l1(), solver=solver, history=True
        )
        jr.plot.history(found, ax, label=name)
        print(f"{name}: {found.steps} steps, objective {found.value:.10f}")
    file.parent.mkdir(exist_ok=True)
    ax.figure.savefig(file)
    return results


if __name__ == "__main__":
    main()
