"""A penalty sees the basis, the units and the origin of the data."""

import numpy as np

import jaxreg as jr

LAMS = np.geomspace(1e-5, 1, 21)


def basis(ax):
    rng, x, grid = np.random.default_rng(0), np.linspace(-1, 1, 40), np.linspace(-1, 1, 200)
    draws, errors = np.sin(7 * x) + 0.3 * rng.normal(size=(100, len(x))), {}
    for features in (jr.features.Polynomial(10), jr.features.Legendre(10)):
        X, name = features.fit_transform(x), type(features).__name__
        split = jr.bias_variance(
            X, draws, features.transform(grid), truth=np.sin(7 * grid), lams=LAMS
        )
        errors[name] = split.error
        ax.loglog(LAMS, split.error, label="monomials" if name == "Polynomial" else name)
    ax.set(title="Fitting sin 7x", xlabel="λ", ylabel="squared distance from the truth")
    ax.legend()
    return errors


def scales(ax):
    rng, units = np.random.default_rng(0), np.array([1, 0.01])
    Z = rng.normal(size=(1000, 2))
    y, effects = Z.sum(axis=1) + 0.3 * rng.normal(size=1000), {}
    for standardize, style in ((False, "-"), (True, "--")):
        path = jr.path(Z * units, y, penalty=jr.l2(), lams=LAMS, standardize=standardize)
        effects[standardize] = path.coef * units
        labels = [f"{unit}{', standardized' * standardize}" for unit in ("in cm", "in m")]
        ax.semilogx(LAMS, effects[standardize], style, label=labels)
    ax.set(title="Two equally useful lengths", xlabel="λ", ylabel="effect of one centimetre")
    ax.legend(fontsize="small")
    return effects


def origin(ax):
    rng, shifts = np.random.default_rng(0), np.linspace(0, 30, 7)
    X = rng.normal(size=(400, 3))
    Y = (X.sum(axis=1) + 0.3 * rng.normal(size=400))[:, None] + shifts
    errors = {}
    for name, A in (("free", X), ("penalized", np.c_[X, np.ones(400)])):
        fit = jr.ridge(A[:100], Y[:100], 0.1, fit_intercept=name == "free")
        errors[name] = np.mean((fit.predict(A[100:]) - Y[100:]) ** 2, axis=0)
        ax.plot(shifts, errors[name], "o-", label=f"{name} intercept")
    ax.set(title="Ridge at λ = 0.1", xlabel="constant added to y", ylabel="test error")
    ax.legend()
    return errors


def fairness(figure):
    return [
        draw(ax) for draw, ax in zip((basis, scales, origin), figure.subplots(1, 3), strict=True)
    ]


FIGURES = (fairness,)
