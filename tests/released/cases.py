"""What is asked of the stored objects and checkpoints, both when recorded and when tested.

The pickles and checkpoints refer to the functions and the loss here, so those keep their names.
"""

import inspect
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import scipy.sparse

import jaxreg as jr

FOLDER = Path(__file__).parent
# Stored, not drawn: a checkpoint knows its data to the last bit.
with np.load(FOLDER / "data.npz") as stored:
    X, Y, counts = stored["X"], stored["Y"], stored["counts"]
y, labels, classes = Y[:, 0], Y[:, 0] > 0, np.array(["a", "b", "c"])[Y.argmax(axis=1)]


def log_cosh(y, z):
    return jnp.logaddexp(y - z, z - y) - jnp.log(2.0)


class PseudoHuber(jr.losses.Loss):
    delta: float

    def __call__(self, y, z):
        return jnp.sqrt(self.delta**2 + (y - z) ** 2)


def cubed_error(y, z):
    return abs(y - z) ** 3


def least_squares(w, data):
    return jnp.mean((data[0] @ w - data[1]) ** 2) / 2


def positive_part(w):
    return jnp.sum(jnp.maximum(w, 0))


def shrink_positive_part(w, step):
    return w - jnp.clip(w, 0, step)


def centre(w):
    return w - w.mean()


_WITH_PROBABILITIES = jr.losses.Logistic | jr.losses.Multinomial
_LAMS = [0.1, 0.03, 0.01]
SWEEPS = {
    "lasso": {"lams": 5},
    "logistic": {"y": labels, "loss": "logistic", "lams": _LAMS, "score": "auc"},
    "own-loss": {"loss": log_cosh, "score": cubed_error},
    "targets": {"y": Y, "penalty": jr.elastic_net, "grid": {"l1_ratio": [0.5, 1]}},
    "ridge": {"penalty": jr.l2()},
    "group-lasso": {"penalty": jr.group_lasso([0, 0, 1, 1])},
    "l1-ball": {"penalty": jr.l1_ball(1), "lams": [0.25, 0.5, 1]},
    "sparse": {"X": scipy.sparse.csr_array(X * (abs(X) > 0.5))},
    "float32": {"X": X.astype(np.float32), "y": y.astype(np.float32)},
    "kernel": {"y": labels, "loss": "hinge", "kernel": "rbf"},
}


def sweep(name, checkpoint):
    options = {"X": X, "y": y, "lams": _LAMS, "folds": 3} | SWEEPS[name]
    return jr.cross_validate(**options, checkpoint=checkpoint)


def sweep_answers(cv):
    return {
        "lams": cv.lams,
        "scores": cv.scores,
        "lam_min": cv.lam_min,
        "lam_1se": cv.lam_1se,
        "coef": cv.path.coef,
        "intercept": cv.path.intercept,
        "value": cv.path.value,
        "multiplier": cv.path.multiplier,
        "converged": cv.converged,
        "predictor": cv.best.linear_predictor(X),
    }


def behaviour(name, thing):
    """What a stored object computes. An estimator that can go on learning does so."""
    if isinstance(thing, jr.Penalty):
        w = {"matrix": Y[:4], "pair": (y[:4], y[4:8])}.get(name.split("-")[-1], y[:4])
        return {"value": thing(w), "prox": thing.prox(w, 0.5), "at prox": thing(thing.prox(w, 0.5))}
    if isinstance(thing, jr.losses.Multinomial):
        return {"value": thing(np.eye(3)[0], Y[0]), "mean": thing.mean(Y[0])}
    if isinstance(thing, jr.losses.Loss):
        return {"value": thing(1.0, -0.75), "mean": thing.mean(-0.75)}
    if name.startswith("solver"):
        tol = 0 if isinstance(thing, jr.SGD) else 1e-10
        solution = jr.minimize(least_squares, np.zeros(4), (X, y), solver=thing, tol=tol)
        return {"params": solution.params}
    if isinstance(thing, jr.Kernel):
        return {"matrix": thing(X[:3], X[:2])}
    if isinstance(thing, jr.InformationCriteria):
        return {criterion: fit.predict(X[:5]) for criterion, fit in thing.best.items()}
    if isinstance(thing, jr.CrossValidation | jr.LeaveOneOut | jr.Tuning):
        return behaviour(name, thing.best)
    methods = ["predict", "linear_predictor", "decision_function", "transform"]
    if not isinstance(thing, jr.Fit | jr.Path) or isinstance(thing.loss, _WITH_PROBABILITIES):
        methods.append("predict_proba")
    answers = {key: getattr(thing, key)(X[:5]) for key in methods if hasattr(thing, key)}
    if isinstance(thing, jr.Path):
        answers["first"] = thing[(0,) * len(thing.axes)].predict(X[:5])
    if hasattr(thing, "partial_fit"):
        thing.partial_fit(X, classes if hasattr(thing, "classes_") else y)
        answers |= {"next coef": thing.coef_, "next intercept": thing.intercept_, "t": thing.t_}
    return answers


def parameters(function):
    """Each parameter's name, kind and default, as text."""
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]
