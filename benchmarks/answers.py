"""Small sweeps on JAX's default device, judged by NumPy alone."""

import jax
import numpy as np
import scipy.special

import jaxreg as jr
from benchmarks.problems import correlated_design

SHAPES = {"squared": (600, 40), "logistic": (60, 200), "multinomial": (300, 20)}
# As shares of λmax, of the score and of the predictions. TF32 would miss the last by 30 times.
LIMITS = {"float64": (1e-7, 1e-6, 1e-12), "float32": (2e-4, 1e-3, 1e-5)}
_MEANS = {
    "squared": lambda z: z,
    "logistic": scipy.special.expit,
    "multinomial": lambda z: scipy.special.softmax(z, axis=-1),
}


def check(loss: str, dtype: str) -> tuple[bool, str]:
    """Whether a cross-validated lasso is right, and its errors in words."""
    rng, (rows, features) = np.random.default_rng(0), SHAPES[loss]
    X = correlated_design(rng, rows, features).astype(dtype)
    noisy = X[:, [0, 5, 10]] + rng.gumbel(size=(rows, 3))
    y = {"squared": noisy[:, 0], "logistic": noisy[:, 0] > 0.5, "multinomial": noisy.argmax(1)}[
        loss
    ]
    y = (np.eye(3)[y] if loss == "multinomial" else y).astype(dtype)
    top, folds = abs(X.T @ (y - y.mean(axis=0))).max() / rows, np.arange(rows) % 3
    lams = top * np.geomspace(0.9, 0.1, 5)
    options = {"resamples": [np.flatnonzero(folds)], "method": "products", "progress": False}
    cv = jr.cross_validate(X, y, loss, jr.l1(), lams, folds, score="squared_error", **options)

    def predictor(coef: np.ndarray, intercept: np.ndarray) -> np.ndarray:
        return np.einsum("ij,lj...->li...", X.astype(float), coef) + intercept[:, None]

    coef, z = cv.path.coef, predictor(cv.path.coef, cv.path.intercept)
    slopes, bound = (_MEANS[loss](z) - y) / rows, lams.reshape(-1, *[1] * (coef.ndim - 1))
    gradient = np.einsum("ij,li...->lj...", X, slopes)
    violation = np.where(coef == 0, abs(gradient) - bound, abs(gradient + bound * np.sign(coef)))
    refit = cv.path.resamples  # on the training rows of the first fold
    misses = (_MEANS[loss](predictor(refit.coef[0], refit.intercept[0])) - y)[:, folds == 0]
    scores = (misses**2).reshape(len(lams), -1).sum(axis=1) / misses.shape[1]
    with jax.enable_x64(dtype == "float64"):
        predicted = np.asarray(cv.path.linear_predictor(jax.device_put(X)))
    errors = {
        "optimality": max(violation.max(), abs(slopes.sum(axis=1)).max()) / top,
        "scores": abs(cv.scores[0] / scores - 1).max(),
        "predictions": abs(predicted - z).max() / abs(z).max(),
    }
    is_right = np.all(np.array([*errors.values()]) <= LIMITS[dtype]) and cv.converged.all()
    return bool(is_right), ", ".join(f"{name} {error:.0e}" for name, error in errors.items())
