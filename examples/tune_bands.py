"""One ridge strength for each of 24 bands of features, tuned by gradient descent."""

import numpy as np

import jaxreg as jr

BANDS, WIDTH, TRAINING_ROWS = 24, 8, 300


def simulate(rows=5_000, seed=0):
    """A few bands carry most of the signal, as a few feature spaces do in an encoding model."""
    rng = np.random.default_rng(seed)
    band = np.repeat(np.arange(BANDS), WIDTH)
    X = rng.normal(size=(rows, len(band)))
    coef = rng.normal(size=len(band)) * 0.6**band
    return X, X @ coef + 2 * rng.normal(size=rows), band


def main():
    X, y, band = simulate()
    train, test = slice(TRAINING_ROWS), slice(TRAINING_ROWS, None)
    single = jr.cross_validate(X[train], y[train], penalty=jr.l2(), folds=5)
    banded = jr.tune(
        X[train],
        y[train],
        penalty=lambda lams: jr.l2(lams[band]),
        start=np.full(BANDS, single.lam_min),
        folds=5,
        tol=1e-3,
    )
    # The single λ gets the benefit of hindsight: the best of its whole path on the test rows.
    single_error = np.mean((single.path.predict(X[test]) - y[test]) ** 2, axis=1).min()
    banded_error = np.mean((banded.best.predict(X[test]) - y[test]) ** 2)
    with np.printoptions(formatter={"float": "{:.2g}".format}):
        print(f"λ of each band, after {len(banded.history) - 1} steps:\n{banded.params}")
    print(f"Test error: {single_error:.3f} with the best single λ, {banded_error:.3f} with bands")
    return single_error, banded_error


if __name__ == "__main__":
    main()
