"""Overfitting, its cures, and the trade between bias and variance."""

import numpy as np

import jaxreg as jr

NOISE, DRAWS = 0.3, 30
GRID = np.linspace(-1, 1, 200)


def parabola(x):
    return 1 + x - 2 * x**2


def sample(seed, rows):
    rng = np.random.default_rng(seed)
    x = rng.uniform(-1, 1, rows)
    return x, parabola(x) + NOISE * rng.normal(size=rows)


def powers(x, degree=10):
    return jr.features.Polynomial(degree).fit_transform(x)


def curve(fit):
    return fit.predict(powers(GRID, len(fit.coef)))


def error(fit):
    """The expected squared error on new points."""
    return np.mean((curve(fit) - parabola(GRID)) ** 2) + NOISE**2


def overfitting(figure):
    models = {
        "degree 10": lambda x, y: jr.ridge(powers(x), y, 0),
        "degree 2": lambda x, y: jr.ridge(powers(x, 2), y, 0),
        "3 non-zeros": lambda x, y: jr.best_subset(powers(x), y, 3),
        "‖w‖² ≤ 4": lambda x, y: jr.fit(powers(x), y, penalty=jr.l2_ball(squared_radius=4)),
    }
    samples, errors = [sample(seed, 15) for seed in range(DRAWS)], {}
    for ax, (name, model) in zip(figure.subplots(1, 4, sharey=True), models.items(), strict=True):
        fits = [model(*each) for each in samples]
        errors[name] = np.median([error(fit) for fit in fits])
        ax.plot(GRID, parabola(GRID), "k:", label="truth")
        ax.plot(GRID, curve(fits[0]), label="fit")
        ax.plot(*samples[0], "k.")
        ax.set(title=f"{name}\nmedian test error {errors[name]:.3g}", ylim=(-3, 3), xlabel="x")
    ax.legend(loc="upper left")
    return errors


def more_data(figure):
    counts, errors = [15, 25, 50, 100, 200], {}
    samples = [sample(seed, counts[-1]) for seed in range(DRAWS)]
    for ax, degree in zip(figure.subplots(1, 2, sharey=True), (10, 1), strict=True):
        table = np.empty((len(counts), DRAWS, 2))
        for i, j in np.ndindex(table.shape[:2]):
            x, y = samples[j]
            fit = jr.ridge(powers(x, degree), y, 0, sample_weight=np.arange(len(y)) < counts[i])
            table[i, j] = 2 * fit.value, error(fit)
        training, errors[degree] = np.median(table, axis=1).T
        ax.loglog(counts, errors[degree], "o-", label="test")
        ax.loglog(counts, training, "o-", label="training")
        ax.axhline(NOISE**2, color="0.5", linestyle=":", label="noise")
        ax.set(title=f"degree {degree}", xlabel="training rows", ylabel="median squared error")
        ax.set_xticks(counts, counts)
        ax.tick_params(which="minor", labelbottom=False)
    ax.legend()
    return errors


def bias_and_variance(figure):
    rng, lams, x = np.random.default_rng(0), np.geomspace(1e-5, 10, 19), np.linspace(-1, 1, 20)
    X, truth = jr.features.Legendre(10).fit_transform(x), parabola(x)
    noise = 2 * NOISE * rng.normal(size=(2, 100, len(x)))
    draws, fresh = truth + np.hstack([noise, -noise])  # mirrored, so that the bias is exact
    left, middle, right = figure.subplots(1, 3)
    dimension = jr.effective_dim(X, draws[0], penalty=jr.l2(), lams=lams)
    left.semilogx(lams, dimension)
    left.set(xlabel="λ", ylabel="effective dimension")
    predictions = jr.ridge(X, draws.T, lams).predict(X)
    test, training = (np.mean((predictions - y.T) ** 2, axis=(1, 2)) for y in (fresh, draws))
    theory = 2 * (2 * NOISE) ** 2 * dimension / len(x)
    middle.plot(dimension, test - training, "o", label="simulated")
    middle.plot(dimension, theory, "k:", label="2σ²·dimension / N")
    middle.set(xlabel="effective dimension", ylabel="test error − training error")
    middle.legend()
    split = jr.bias_variance(X, draws, X, fresh[0], truth=truth, lams=lams)
    jr.plot.bias_variance(split, right)
    return {"dimension": dimension, "gap": test - training, "theory": theory, "split": split}


FIGURES = overfitting, more_data, bias_and_variance
