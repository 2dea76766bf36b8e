"""Float32 ridge on 3,600 × 4,000, with 80,000 targets, 20 λ and 12 folds, without the path.

It prints the time and the peak memory, and checks a few targets against the closed form.
"""

import argparse
import time

import numpy as np
import scipy.linalg

import jaxreg as jr
from benchmarks.case import CORES
from benchmarks.problems import correlated_design
from benchmarks.process import processor, reset_peak, resident

LAMS = np.geomspace(1e4, 1e-2, 20)
FOLDS = 12
CHECKED = 5  # targets
ACCURACY = 1e-5  # of scores and coefficients, relative to the largest


def make(rows: int, features: int, targets: int) -> tuple[np.ndarray, np.ndarray]:
    """Targets of a few shared factors, from clear signals down to all but pure noise."""
    rng = np.random.default_rng(0)
    X = correlated_design(rng, rows, features).astype(np.float32)
    factors = X @ rng.standard_normal((features, 20), np.float32) / (20 * features) ** 0.5
    sizes = np.geomspace(10, 0.1, targets, dtype=np.float32)
    loadings = sizes * rng.standard_normal((20, targets), np.float32)
    Y = rng.standard_normal((rows, targets), np.float32)
    for first in range(0, rows, 100):  # so that no second array of Y's size is made
        Y[first : first + 100] += factors[first : first + 100] @ loadings
    return X, Y


def closed_form(X: np.ndarray, Y: np.ndarray, lams: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each target's coefficients and intercept at its own λ, by Cholesky's method in float64."""
    x_mean, y_mean = X.mean(axis=0, dtype=float), Y.mean(axis=0, dtype=float)
    A = X - x_mean
    products, duals = A @ A.T, []
    for y, lam in zip((Y - y_mean).T, lams, strict=True):
        factor = scipy.linalg.cho_factor(products + len(X) * float(lam) * np.eye(len(X)))
        duals.append(scipy.linalg.cho_solve(factor, y))
    coef = A.T @ np.transpose(duals)
    return coef, y_mean - x_mean @ coef


def errors(X: np.ndarray, Y: np.ndarray, folds: np.ndarray, cv: jr.CrossValidation) -> list[float]:
    """Of the chosen fits' coefficients, and of their scores on the first fold."""
    targets, test = np.linspace(0, Y.shape[1] - 1, CHECKED).astype(int), folds == 0
    Y, lams = Y[:, targets], cv.lam_min[targets]
    wanted = closed_form(X, Y, lams)[0]
    of_coef = np.abs(cv.best.coef[:, targets] - wanted).max(axis=0) / np.abs(wanted).max(axis=0)
    coef, intercept = closed_form(X[~test], Y[~test], lams)
    wanted = np.mean((Y[test] - X[test] @ coef - intercept) ** 2, axis=0)
    scores = cv.scores[0, np.abs(cv.lams[:, None] - lams).argmin(axis=0), targets]
    return [of_coef.max(), np.abs(scores / wanted - 1).max()]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.many_targets", description=__doc__)
    for name, default in (("rows", 3_600), ("features", 4_000), ("targets", 80_000)):
        parser.add_argument(f"--{name}", type=int, default=default)
    X, Y = make(**vars(parser.parse_args()))
    folds = np.arange(len(X)) * FOLDS // len(X)
    before, start = reset_peak(), time.perf_counter()
    cv = jr.cross_validate(X, Y, penalty=jr.l2(), lams=LAMS, folds=folds, keep_path=False)
    seconds, peak = time.perf_counter() - start, resident("VmHWM")
    print(
        f"{X.shape[0]:,} × {X.shape[1]:,}, {Y.shape[1]:,} targets; {CORES} cores of {processor()}"
    )
    print(f"{seconds:.1f} s; peak memory {peak * 1e6 / 2**30:.2f} GiB", end=", ")
    print(f"of which {before * 1e6 / 2**30:.2f} GiB held the imports and the input", flush=True)
    is_converged = all(each.converged.all() for each in (cv, cv.best, cv.best_1se))
    of_coef, of_scores = errors(X, Y, folds, cv)
    print(f"Converged: {is_converged}. Against the closed form, on {CHECKED} targets:", end=" ")
    print(f"coefficients within {of_coef:.0e}, scores within {of_scores:.0e}.")
    if not (is_converged and max(of_coef, of_scores) <= ACCURACY):
        raise SystemExit("The answer is not accurate enough.")


if __name__ == "__main__":
    main()
