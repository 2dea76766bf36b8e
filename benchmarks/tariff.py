"""An insurance tariff: a Poisson elastic net on a frame with a 1,000-level factor."""

import dataclasses
import functools
from typing import Any

import numpy as np
import scipy.sparse

from benchmarks import problems, sweeps
from benchmarks.case import CORES, OURS, Answer, Case, Contender
from benchmarks.problems import Problem

POLICIES, FOLDS, L1_RATIO = 100_000, 5, 0.5
LEVELS = {"zone": 1000, "make": 40, "age_band": 10, "cover": 4, "fuel": 2}
NUMBERS = "log_value", "vehicle_age", "bonus"


@dataclasses.dataclass(frozen=True)
class Tariff(Problem):
    frame: Any = None  # what the contenders get; X is the judge's own encoding of it


def make(seed: int = 0, rho: float = 0.3) -> Problem:
    """Some levels are ten times as common as others. 50 λ go down to λmax/1000."""
    import pandas as pd

    rng = np.random.default_rng(seed)
    numbers = problems.correlated_design(rng, POLICIES, len(NUMBERS), rho)
    frame, blocks = pd.DataFrame(numbers, columns=NUMBERS), [scipy.sparse.csr_array(numbers)]
    for name, count in LEVELS.items():
        popularity = 1 / np.linspace(1, 10, count)
        codes = rng.choice(count, POLICIES, p=popularity / popularity.sum())
        frame[name] = pd.Categorical.from_codes(codes, [f"{name}-{k}" for k in range(count)])
        blocks.append(scipy.sparse.eye_array(count, format="csr")[codes])
    X = scipy.sparse.hstack(blocks, "csc")
    truth = 0.3 * rng.standard_normal(X.shape[1]) * (rng.random(X.shape[1]) < 0.5)
    truth[: len(NUMBERS)] = 0.15, -0.1, 0.2
    exposure = rng.uniform(0.1, 1, POLICIES)
    y = rng.poisson(0.15 * exposure * np.exp(X @ truth)).astype(float)
    first = np.abs(X.T @ (y - exposure * y.sum() / exposure.sum())).max() / POLICIES / L1_RATIO
    lams, folds = first * np.geomspace(1, 1e-3, 50), np.arange(POLICIES) % FOLDS
    tariff = Tariff("tariff", X, y, "poisson", L1_RATIO, lams, folds, np.log(exposure), frame=frame)
    return sweeps.with_optimum(tariff)


def jaxreg(problem: Tariff, tol: float | None) -> Answer:
    return sweeps.jaxreg(dataclasses.replace(problem, X=problem.frame), tol)


def glum(problem: Tariff, tol: float | None, jobs: int) -> Answer:
    """Its cross-validation keeps no public path, so the one that is judged is the rehearsal's."""
    from glum import GeneralizedLinearRegressor, GeneralizedLinearRegressorCV
    from sklearn.model_selection import PredefinedSplit

    options = {"family": "poisson", "l1_ratio": L1_RATIO, "gradient_tol": tol}
    data = {"X": problem.frame, "y": problem.y, "offset": problem.offset}
    if problem.folds is None:
        path = GeneralizedLinearRegressor(alpha=list(problem.lams), alpha_search=True, **options)
        return Answer((path.fit(**data).coef_path_, path.intercept_path_))
    options |= {"cv": PredefinedSplit(problem.folds), "n_jobs": jobs}
    GeneralizedLinearRegressorCV(alphas=problem.lams, **options).fit(**data)
    return Answer(None)


def error(problem: Tariff, output: Any) -> float:
    return problems.excess(problem, *output)


PEERS = [
    Contender(f"glum, n_jobs={n}", functools.partial(glum, jobs=n), ("glum",), digits=4)
    for n in sorted({1, CORES})
]
CONTENDERS = Contender(OURS, jaxreg), *PEERS
CASES = [Case("tariff", make, error, problems.ACCURACY, CONTENDERS, sweeps.path_alone, True)]
