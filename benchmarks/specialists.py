"""Times a peer that needs NumPy 1, on the problem that external.py wrote to a folder.

Each function loads its library, and returns the call to be timed. That gives the coefficients and
the intercepts at each λ.
"""

import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

Call = Callable[[], tuple[Any, Any]]


def spgl1_ball(X: np.ndarray, y: np.ndarray, lams: np.ndarray, radius: np.ndarray) -> Call:
    from spgl1 import spg_lasso

    return lambda: (spg_lasso(X, y, radius.item())[0], [0.0])


def sortedl1_path(X: np.ndarray, y: np.ndarray, lams: np.ndarray, weights: np.ndarray) -> Call:
    from sortedl1 import Slope

    def call() -> tuple[Any, Any]:
        by_column = Slope(lam=weights, fit_intercept=False).path(X, y, alphas=lams)[0]
        return np.reshape(by_column, (X.shape[1], -1)).T, 0 * lams

    return call


def spams_path(X: np.ndarray, y: np.ndarray, lams: np.ndarray) -> Call:
    """The fused lasso for one target, and the nuclear norm for many."""
    from spams import fistaFlat

    def call() -> tuple[Any, Any]:
        design, targets = np.asfortranarray(X), np.asfortranarray(y.reshape(len(X), -1))
        coef, path = np.zeros((X.shape[1], targets.shape[1]), order="F"), []
        for strength in lams * len(X):  # its loss is a sum
            options = {"regul": "fused-lasso", "lambda2": strength}
            if targets.shape[1] > 1:
                options = {"regul": "trace-norm", "compute_gram": True}
            coef = fistaFlat(targets, design, coef, loss="square", lambda1=strength, **options)
            path.append(coef)
        return path, 0 * lams

    return call


def adelie_path(X: np.ndarray, y: np.ndarray, lams: np.ndarray, group_size: np.ndarray) -> Call:
    import adelie

    family = adelie.glm.binomial if np.isin(y, (0, 1)).all() else adelie.glm.gaussian
    starts = np.arange(0, X.shape[1], int(group_size.item()))
    options = {"groups": starts, "penalty": np.ones(len(starts)), "lmda_path": lams}
    options |= {"early_exit": False, "progress_bar": False}  # it must fit the whole path

    def call() -> tuple[Any, Any]:
        state = adelie.grpnet(np.asfortranarray(X), family(y), **options)
        return state.betas.toarray(), state.intercepts

    return call


def main(folder: Path, function: str, rows: int) -> None:
    names = [name for name in ("X", "y", "lams", "setting") if (folder / name).exists()]
    X, *others = (np.fromfile(folder / name) for name in names)
    call = globals()[function](X.reshape(rows, -1), *others)
    start = time.perf_counter()
    coefs, intercepts = call()
    seconds = time.perf_counter() - start
    table = np.c_[intercepts, np.reshape(coefs, (len(intercepts), -1))]
    np.append(seconds, table).tofile(folder / "output")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
