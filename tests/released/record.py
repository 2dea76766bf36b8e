"""Writes the fixtures of this folder with jaxreg 0.1.0, which is commit da92dfc.

They stand for users' files and programs, so never write them again with later code. With the
oldest supported Python, jax and scikit-learn, from the folder ``tests``::

    PYTHONPATH=<a checkout of that commit> python -m released.record

data.npz is the input: 30 rows of normal draws, with three linear targets and Poisson counts.
"""

import dataclasses
import inspect
import json
import pickle
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from released import cases
from released.cases import FOLDER, X, Y, classes, counts, labels, y

import jaxreg as jr
import jaxreg.sklearn as models

LAMS, LASSO, RIDGE = [0.1, 0.03, 0.01], 0.1 * jr.l1(), 0.1 * jr.l2()


def results():
    frame = pd.DataFrame(X, columns=list("abcd"))
    solution = jr.minimize(cases.least_squares, np.zeros(4), (X, y), penalty=LASSO, history=True)
    grid = {"penalty": jr.elastic_net, "grid": {"l1_ratio": [0.5, 1]}}
    return {
        "fit": jr.fit(X, y, penalty=LASSO),
        "fit-frame": jr.fit(frame, y, penalty=LASSO),
        "fit-jax": jr.fit(jnp.asarray(X), jnp.asarray(y), penalty=RIDGE),
        "fit-ridge": jr.ridge(X, Y, 0.1),
        "fit-logistic": jr.fit(X, labels, "logistic", LASSO),
        "fit-multinomial": jr.fit(X, classes, "multinomial", RIDGE),
        "fit-poisson": jr.fit(X, counts, "poisson", LASSO),
        "fit-own-loss": jr.fit(X, y, cases.log_cosh, LASSO),
        "fit-ball": jr.fit(
            X, y, penalty=jr.l1_ball(1), solver=jr.ProjectedGradient(), history=True
        ),
        "kernel-svm": jr.fit(X, labels, "hinge", RIDGE, kernel="rbf"),
        "kernel-ridge": jr.fit(
            X, y, penalty=RIDGE, kernel=jr.Kernel("polynomial", degree=2, coef0=1)
        ),
        "kernel-path": jr.path(X, labels, "hinge", lams=LAMS, kernel="rbf"),
        "path": jr.path(X, y, lams=LAMS, resamples=jr.Bootstrap(3)),
        "cross-validation": jr.cross_validate(X, y, lams=LAMS, folds=3),
        "cross-validation-grid": jr.cross_validate(X, Y, lams=LAMS, folds=3, **grid),
        "best-subset": jr.best_subset(X, y, 2),
        "solution": solution,
        "history": solution.history,
        "tuning": jr.tune(X, y, penalty=lambda lam: lam * jr.l2(), start=0.1, folds=3),
        "leave-one-out": jr.loo(X, y, penalty=jr.l2(), lams=LAMS),
        "bias-variance": jr.bias_variance(X, y, X[:5], y[:5], lams=LAMS, samples=3),
        "information-criteria": jr.information_criteria(X, y, lams=LAMS),
    }


def penalties():
    weights, groups = np.array([2, 1, 0.5, 0]), [0, 0, 1, 1]
    return {
        "l1": LASSO,
        "l2": jr.l2(weights),
        "elastic-net": jr.elastic_net(0.3, weights),
        "sum": LASSO + RIDGE + jr.nonnegative(),
        "box": jr.box(-0.5, weights),
        "mcp": 0.5 * jr.mcp(),
        "scad": 0.5 * jr.scad(),
        "group-lasso": jr.group_lasso(groups),
        "sparse-group-lasso": jr.sparse_group_lasso(groups),
        "multi-task-matrix": jr.multi_task(),
        "nuclear-matrix": jr.nuclear_norm(),
        "l1-ball": jr.l1_ball(0.5),
        "l2-ball": jr.l2_ball(radius=0.5),
        "simplex": jr.simplex(),
        "k-sparse": jr.k_sparse(2),
        "slope": jr.slope(weights),
        "tikhonov": jr.tikhonov(X.T @ X),
        "on-pair": jr.on(LASSO, (True, False)),
        "custom": jr.custom_penalty(cases.positive_part, cases.shrink_positive_part),
        "custom-constraint": jr.custom_constraint(cases.centre),
    }


def losses():
    given = {"Huber": [0.5], "Quantile": [0.8], "Tweedie": [1.2]}
    names = sorted(set(jr.losses.__all__) - {"Loss"})
    built_in = {name: getattr(jr.losses, name)(*given.get(name, [])) for name in names}
    return built_in | {"own": cases.PseudoHuber(0.5)}


def solvers():
    return {
        "gradient-descent": jr.GradientDescent(),
        "proximal-gradient": jr.ProximalGradient(anderson=5),
        "projected-gradient": jr.ProjectedGradient(),
        "lbfgs": jr.LBFGS(5),
        "sgd": jr.SGD(0.05, batch_size=5, epochs=3, key=0, average=True),
    }


def others():
    return {
        "kernel": jr.Kernel("rbf", gamma=0.3),
        "bootstrap": jr.Bootstrap(3, seed=1),
        "subsample": jr.Subsample(3, 0.6),
        "polynomial": jr.features.Polynomial(2).fit(X),
        "legendre": jr.features.Legendre(2).fit(X),
    }


def estimators():
    passes = {"max_iter": 3, "tol": None, "random_state": 0}
    given = {
        "ElasticNet": {"alpha": 0.1},
        "ElasticNetCV": {"alphas": LAMS, "cv": 3},
        "Lasso": {"alpha": 0.1},
        "LassoCV": {"alphas": LAMS, "cv": 3},
        "LogisticRegressionCV": {"alphas": [10, 1], "cv": 3},
        "Perceptron": passes,
        "RegularizedRegressor": {"penalty": jr.l1()},
        "SGDClassifier": passes | {"loss": "log_loss"},
        "SGDRegressor": passes | {"average": True, "penalty": "elasticnet"},
    }
    made = {name: getattr(models, name)(**given.get(name, {})) for name in models.__all__}
    return {
        name: model.fit(X, classes if model.__sklearn_tags__().classifier_tags else y)
        for name, model in made.items()
    }


def plain(value):
    return np.asarray(value).copy() if isinstance(value, jax.Array | np.ndarray) else value


def attributes(thing, prefix=""):
    """Every public value that an object holds, by its dotted name."""
    for name in dir(thing):
        if name.startswith("_") or not hasattr(thing, name):
            continue
        value = getattr(thing, name)
        if isinstance(value, jr.Fit | jr.Path | jr.History | jr.Kernel):
            yield from attributes(value, f"{prefix}{name}.")
        elif not callable(value) and name not in ("best", "sparse_coef_"):
            yield prefix + name, jax.tree.map(plain, value)


def record_objects():
    kinds = {"penalty": penalties, "loss": losses, "solver": solvers, "other": others}
    recorded = {}
    for kind, make in (kinds | {"sklearn": estimators, "result": results}).items():
        for name, thing in make().items():
            name, pickled = f"{kind}-{name}", pickle.dumps(thing)
            held = dict(attributes(thing))
            recorded[name] = pickled, held, jax.tree.map(plain, cases.behaviour(name, thing))
    (FOLDER / "objects.pickle").write_bytes(pickle.dumps(recorded))


def record_checkpoints():
    answers = {}
    for name in cases.SWEEPS:
        folder = FOLDER / "checkpoints" / name
        shutil.rmtree(folder, ignore_errors=True)
        answers[name] = cases.sweep_answers(cases.sweep(name, folder))
        chunks = sorted(folder.glob("chunk-*"))
        # Some folders keep the fit on all the rows, and some lose it.
        for chunk in chunks[len(answers) % 2 :: 2]:
            chunk.unlink()
    (FOLDER / "checkpoints.pickle").write_bytes(pickle.dumps(answers))


def members(cls):
    """A class's public attributes, with the parameters of those that are jaxreg's methods."""
    fields = [f.name for f in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    own = [name for c in cls.__mro__ if c.__module__.startswith("jaxreg") for name in vars(c)]
    operators = ["call", "len", "getitem", "add", "radd", "mul", "rmul", "truediv"]
    for name in sorted({*fields, *own}):
        if not name.startswith("_") or name.strip("_") in operators:
            member = getattr(cls, name, None)
            is_method = inspect.isfunction(member) and not name.endswith("_request")
            yield name, cases.parameters(member) if is_method else None


def record_interface():
    interface = {}
    for module in (jr, jr.features, jr.losses, jr.plot, models):
        for name in module.__all__:
            thing, key = getattr(module, name), f"{module.__name__}:{name}"
            has_call = callable(thing) and thing not in (jr.ConvergenceWarning, jr.Status)
            given = cases.parameters(thing) if has_call else None
            # A constructor that takes private fields is for jaxreg alone.
            interface[key] = None if any(p[0][0] == "_" for p in given or []) else given
            if inspect.isclass(thing):
                interface |= {f"{key}.{member}": given for member, given in members(thing)}
    lines = (f"{json.dumps(key)}: {json.dumps(given)}" for key, given in interface.items())
    (FOLDER / "interface.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    record_interface()
    record_checkpoints()
    record_objects()
