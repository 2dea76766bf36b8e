"""Constraints and penalties, and what they do to the weights."""

import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_diabetes
from sklearn.preprocessing import scale

import jaxreg as jr

DIABETES = load_diabetes()
X, Y = scale(DIABETES.data), scale(DIABETES.target)


def balls(figure):
    rng = np.random.default_rng(0)
    A = rng.normal(size=(100, 2)) @ [[1, 0.3], [0, 0.8]]
    y = A @ [2, 0.6] + 0.3 * rng.normal(size=100)
    left, middle, right = figure.subplots(1, 3)
    jr.plot.contours(A, y, jr.l2_ball(radius=1), left).set_title("‖w‖² ≤ 1")
    jr.plot.contours(A, y, jr.l1_ball(1), middle).set_title("‖w‖₁ ≤ 1")
    bounds = np.linspace(0.5, 6, 23)
    path = jr.path(A, y, penalty=jr.l2_ball(squared_radius=1), lams=bounds)
    descent = (y - path.predict(A)) @ A / len(y)
    left.quiver(*path.coef[2], *descent[2], angles="xy", scale_units="xy", scale=1.5, width=0.008)
    free = np.sum(jr.ridge(A, y, 0).coef ** 2)
    right.plot(bounds, path.multiplier, ".-")
    right.axvline(free, color="0.5", linestyle=":", label="‖w‖² of least squares")
    right.set(xlabel="C", ylabel="equivalent λ")
    right.legend()
    twin = jr.ridge(A, y, path.multiplier).coef
    return {"path": path, "descent": descent, "ridge": twin, "active": bounds < free}


def shrinkage(figure):
    def loss(w, rows):
        return jnp.mean((rows @ w) ** 2)

    left, middle, right = figure.subplots(1, 3)
    options = {"penalty": 2.0 * jr.l2(), "solver": jr.SGD(0.05, epochs=30), "history": True}
    idle = jr.minimize(loss, np.ones(1), np.zeros((1, 1)), tol=0, **options)
    jr.plot.history(idle, left, what="norm", label="SGD, on a row of zeros")
    left.plot(0.9 ** np.arange(31), "k.", label="(1 − ηλ)^step")
    left.legend()
    lams = np.geomspace(10, 1e-3, 60)
    ridge, lasso = (jr.path(X, Y, penalty=penalty, lams=lams) for penalty in (jr.l2(), jr.l1()))
    jr.plot.path(ridge, middle).set_title("L2")
    middle.get_legend().remove()
    jr.plot.path(lasso, right, names=DIABETES.feature_names).set_title("L1")
    return {"norms": idle.history.norm, "ridge": ridge.coef, "lasso": lasso.coef}


def perturbed_inputs(figure):
    rng, sizes, ax = np.random.default_rng(0), np.linspace(0, 1, 6), figure.subplots()
    jitter, results = rng.normal(size=(20, 342, 10)), {}
    for lam in (0, 1):
        fit = jr.ridge(X[:100], Y[:100], lam)
        misses = [(X[100:] + size * jitter) @ fit.coef + fit.intercept - Y[100:] for size in sizes]
        errors, norm = np.mean(np.square(misses), axis=(1, 2)), fit.coef @ fit.coef
        ax.plot(sizes, errors, "o-", label=f"λ = {lam}: ‖w‖² = {norm:.2f}")
        results[lam] = errors, norm
    ax.set(xlabel="σ of the noise added to the test inputs", ylabel="test error")
    ax.legend()
    return results


FIGURES = balls, shrinkage, perturbed_inputs
