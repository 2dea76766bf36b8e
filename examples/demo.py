"""A tour on the diabetes data. Run it as ``python examples/demo.py [figure.png]``."""

import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure
from sklearn.datasets import load_diabetes

import jaxreg as jr


def squared_loss(w, data):
    X, y = data
    return jnp.mean((X @ w - y) ** 2) / 2


def compare_solvers(X, y, lam=0.5):
    exact = jr.ridge(X, y, lam).coef
    ridge, ball = lam * jr.l2(), jr.l2_ball(squared_radius=exact @ exact)
    epochs, batch = 2_000, 17
    schedule = optax.cosine_decay_schedule(0.05, epochs * len(y) // batch)
    print(f"Distance from closed-form ridge at λ = {lam}, relative to its norm")
    for name, penalty, solver, tol in [
        ("gradient descent", ridge, jr.GradientDescent(), None),
        ("SGD", ridge, jr.SGD(schedule, batch, epochs, key=0), 1e-4),
        ("projected gradient", ball, jr.ProjectedGradient(), None),
    ]:
        fit = jr.fit(X, y, penalty=penalty, solver=solver, tol=tol)
        distance = np.linalg.norm(fit.coef - exact) / np.linalg.norm(exact)
        print(f"  {name:18}  {distance:.1e} after {fit.steps} passes, converged: {fit.converged}")
    print(f"  The ball ‖w‖² ≤ {exact @ exact:.1f} reports the equivalent λ = {fit.multiplier:.6f}")


def show_shrinkage(X, y, rate=0.01, lam=5.0):
    w, row = np.ones(X.shape[1]), (X[:1], y[:1])
    free, decayed = (
        jr.minimize(squared_loss, w, row, penalty=penalty, solver=jr.SGD(rate), tol=0).params
        for penalty in (None, lam * jr.l2())
    )
    print(f"\nOne SGD step with η = {rate} and λ = {lam}, so 1 − ηλ = {1 - rate * lam}")
    print("  each weight is multiplied by", ((decayed - (free - w)) / w).round(12))


def show_zeros(X, y, names, lam=5.0):
    print(f"\nAt λ = {lam}, L2 makes weights small and L1 makes them zero")
    print("    " + "".join(f"{name:>7}" for name in names))
    for label, penalty in (("L2", jr.l2()), ("L1", jr.l1())):
        coef = jr.fit(X, y, penalty=lam * penalty).coef
        print(f"  {label}" + "".join(f"{value:7.2f}" if value else f"{0:7}" for value in coef))


def draw(cv, y, names, file):
    figure = Figure(figsize=(10, 7), layout="constrained")
    (paths, curve), (best, calibration) = figure.subplots(2, 2)
    jr.plot.path(cv, paths, names=names).set_title("Lasso path, on standardized columns")
    jr.plot.cross_validation(cv, curve).set_title("10-fold cross-validation")
    jr.plot.coefficients(cv, best, names=names).set_title("The fit at lam_min")
    jr.plot.calibration(cv, y, calibration).set_title("Its calibration")
    file.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(file, dpi=90)


def main(file):
    diabetes = load_diabetes(scaled=False)
    X, y, names = diabetes.data, diabetes.target, diabetes.feature_names
    X = (X - X.mean(axis=0)) / X.std(axis=0)
    compare_solvers(X, y)
    show_shrinkage(X, y)
    show_zeros(X, y, names)
    cv = jr.cross_validate(X, y, penalty=jr.l1(), keep=True)
    draw(cv, y, names, file)
    print(f"\n{cv}\n\nThe figure is in {file}")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "build/demo.png"))
