"""`bias_variance`: where a model's squared error comes from."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg import losses
from jaxreg._core import checks
from jaxreg._core.labels import Names
from jaxreg._core.module import static
from jaxreg._core.result import Certified
from jaxreg._core.sparse import intact
from jaxreg._data.dataset import is_sparse
from jaxreg._data.frames import encode, new_rows
from jaxreg._linear.fit import fit
from jaxreg._linear.problem import TOLERANCES, read_lams
from jaxreg._linear.ridge import ridge
from jaxreg._penalties.elementwise import is_plain_ridge, l2
from jaxreg._penalties.penalty import Penalty, as_penalty
from jaxreg._sweep.sweeps import read_concrete
from jaxreg.losses._negative_binomial import lacks_theta


class BiasVariance(Certified):
    """The result of `bias_variance`. Each term is a mean over the test rows.

    Attributes:
        axis, values: ``"lam"`` or ``"size"``, and the values along it.
        bias_squared: (values,): (mean prediction − truth)². With no ``truth``, it holds the noise.
        variance: (values,): the variance of the prediction over the samples.
        noise: (y_test − truth)², a number; None unless both were given.
        error: (values,): the sum of the three, which is the expected squared error.
        mean_prediction: (values, test rows).
        bagged: the same for the mean of each sample's ``bags`` bootstrap fits; else None.
        status, residual: (samples, fits of a sample, values).
    """

    values: Any
    bias_squared: Any
    variance: Any
    noise: Any
    mean_prediction: Any
    axis: str = static()
    bagged: "BiasVariance | None" = None

    @property
    def error(self) -> Any:
        return self.bias_squared + self.variance + (0 if self.noise is None else self.noise)

    def _summary(self) -> dict[str, Any]:
        terms = {"bias²": self.bias_squared, "variance": self.variance, "noise": self.noise}
        bagged = self.bagged and self.bagged.error
        return {self.axis: self.values, **terms, "error": self.error, "bagged error": bagged}


def bias_variance(
    X: Any,
    y: Any,
    X_test: Any,
    y_test: Any = None,
    *,
    truth: Any = None,
    formula: str | None = None,
    loss: Any = "squared",
    penalty: Penalty | None = None,
    lams: Any = None,
    sizes: Any = None,
    samples: int = 100,
    bags: int = 0,
    seed: int = 0,
    fit_intercept: bool = True,
    standardize: bool = False,
) -> BiasVariance:
    """Split the expected squared error into bias² + variance + noise, in one compiled call.

    Args:
        X, y: simulated training sets: y of shape (samples, rows), with X of (samples, rows,
            features) or one X for all. Or one data set, with y of (rows,), to bootstrap from.
        X_test: (test rows, features).
        y_test, truth: (test rows,): noisy targets, and their noise-free means. Give one or both.
        formula, loss, fit_intercept, standardize: as in `fit`. The loss must be one for regression.
        penalty: along ``lams`` it is multiplied by each, and is by default ``jr.l2()``.
        lams: the values of λ. Or give
        sizes: how many of the leading columns each model uses.
        samples: the number of bootstrap samples.
        bags: if positive, also judge the mean of this many bootstrap fits of each sample.
        seed: for the bootstrap.

    >>> split = jr.bias_variance(X[:50], y[:50], X[50:], y[50:], lams=[0, 0.1])
    >>> print(split.variance[0] > split.variance[1], split.bias_squared[0] < split.bias_squared[1])
    True True
    """
    X, y, fit_intercept = encode(X, y, formula, fit_intercept, dense=True)
    X_test = new_rows(X_test, X.names, X.encoding)
    X, y = _read("X", X.values, X.names), _read("y", y)
    X_test = _read("X_test", X_test.values, X_test.names)
    if y.ndim not in (1, 2) or X.shape[:-1] not in (y.shape, y.shape[-1:]):
        raise ValueError(f"X of shape {X.shape} does not fit y of shape {y.shape}")
    (n, p), first = X.shape[-2:], X.reshape(-1, *X.shape[-2:])[0]
    data = read_concrete("bias_variance", first, y.reshape(-1, n).T, loss, None, None)
    if data.classes is not None:
        raise ValueError(f"bias_variance needs a loss for regression, not {data.loss}")
    if lacks_theta(data.loss):
        raise ValueError("bias_variance cannot estimate θ; pass jr.losses.NegativeBinomial(theta)")
    data.require_finite(data.boundary.dtype)
    if X_test.shape[1:] != (p,):
        raise ValueError(f"X_test must have shape (rows, {p}), not {X_test.shape}")
    given = {
        name: _read(name, v) for name, v in (("truth", truth), ("y_test", y_test)) if v is not None
    }
    if not given or any(values.shape != (len(X_test),) for values in given.values()):
        raise ValueError(f"give y_test or truth, or both, each of shape ({len(X_test)},)")
    axis, values, strengths, masks = _read_axis(lams, sizes, p)
    penalty = l2() if penalty is None and axis == "lam" else as_penalty(penalty)
    weights = _draw(y, checks.count("samples", samples, 2), checks.count("bags", bags, 0), seed)

    boundary = data.boundary
    with boundary.computing():
        arrays = X.reshape(-1, n, p), y.reshape(-1, n), weights, X_test, strengths, masks
        is_direct = (
            type(data.loss) is losses.Squared and is_plain_ridge(penalty) and not standardize
        )
        flags = is_direct, bool(fit_intercept), bool(standardize)
        solved = _predict(*boundary.as_floats(arrays), *boundary.cast((data.loss, penalty)), flags)
        single, bagged, status, residual = map(np.asarray, solved)
        boundary.report("bias_variance", status, residual, boundary.tolerance(None, *TOLERANCES))
    target, *noisy = given.values()
    noise = np.mean((noisy[0] - target) ** 2) if noisy else None

    def split(predictions: np.ndarray, fits: slice, bagged: BiasVariance | None) -> BiasVariance:
        mean, variance = predictions.mean(axis=0), predictions.var(axis=0).mean(axis=1)
        terms = np.mean((mean - target) ** 2, axis=1), variance, noise
        return BiasVariance(status[:, fits], residual[:, fits], values, *terms, mean, axis, bagged)

    return split(single, slice(1), split(bagged, slice(1, None), None) if bags else None)


def _read(name: str, values: Any, names: Names = None) -> Any:
    dense = intact(name, values).toarray() if is_sparse(values) else values
    array = np.asarray(checks.numeric(name, dense))
    checks.finite(name, array, names or checks.column_names(values))
    return array


def _read_axis(lams: Any, sizes: Any, features: int) -> tuple[str, Any, Any, Any]:
    """The axis's name and values; and at each, the penalty's factor and the columns in use."""
    if (lams is None) == (sizes is None):
        raise ValueError("give either lams or sizes")
    if sizes is None:
        lams = np.atleast_1d(read_lams("lams", lams))
        return "lam", lams, lams, np.ones((len(lams), features))
    sizes = np.array([checks.count("sizes", size, 0) for size in np.atleast_1d(sizes)])
    checks.require("sizes", sizes, sizes <= features, f"at most {features}", "entry")
    return "size", sizes, np.ones(len(sizes)), np.arange(features) < sizes[:, None]


def _draw(y: np.ndarray, samples: int, bags: int, seed: int) -> np.ndarray:
    """(samples, 1 + bags, rows): how often each fit holds each row."""
    rng, n = np.random.default_rng(seed), y.shape[-1]
    own = np.ones(y.shape) if y.ndim == 2 else rng.multinomial(n, np.full(n, 1 / n), samples)
    return np.hstack([own[:, None], rng.multinomial(n, own[:, None] / n, (len(own), bags))])


@functools.partial(jax.jit, static_argnames="flags")
def _predict(
    X: Array,
    y: Array,
    weights: Array,
    X_test: Array,
    strengths: Array,
    masks: Array,
    loss: losses.Loss,
    penalty: Penalty,
    flags: tuple[bool, bool, bool],
) -> Any:
    """For each sample: its own predictions, its bags' mean, and every fit's certificate."""
    is_direct, fit_intercept, standardize = flags

    def of_sample(index: Array) -> Any:
        def one(weights: Array, strength: Array, mask: Array) -> Any:
            data = X[index % len(X)] * mask, y[index % len(y)]
            options: Any = {"sample_weight": weights, "fit_intercept": fit_intercept}
            if is_direct:
                lam = strength * sum(term.strength for term in penalty._terms)
                fitted = ridge(*data, lam, **options)
            else:
                fitted = fit(*data, loss, penalty * strength, standardize=standardize, **options)
            return fitted.predict(X_test * mask), fitted.status, fitted.residual

        predictions, *certificates = jax.lax.map(
            lambda own: jax.lax.map(lambda model: one(own, *model), (strengths, masks)),
            weights[index],
        )
        return predictions[0], predictions[1:].mean(axis=0), *certificates

    return jax.lax.map(of_sample, jnp.arange(len(weights)))
