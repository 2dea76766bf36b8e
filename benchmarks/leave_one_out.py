"""How far `loo`'s approximation is from refitting without each row."""

import numpy as np
from sklearn.datasets import load_breast_cancer, load_diabetes
from sklearn.preprocessing import scale

import jaxreg as jr
from benchmarks.problems import correlated_design

rng = np.random.default_rng(0)
WIDE = correlated_design(rng, 60, 200)
SIGNAL = WIDE[:, ::40].sum(axis=1)
DIABETES, CANCER = (
    (scale(X), y)
    for X, y in (load(return_X_y=True) for load in (load_diabetes, load_breast_cancer))
)
PROBLEMS = {
    "Diabetes, lasso": (*DIABETES, "squared", jr.l1()),
    "Breast cancer, logistic with L2": (*CANCER, "logistic", jr.l2()),
    "Breast cancer, logistic with L1": (*CANCER, "logistic", jr.l1()),
    "Simulated 60 × 200, lasso": (WIDE, SIGNAL + rng.normal(size=60), "squared", jr.l1()),
    "Simulated 60 × 200, logistic with L1": (
        WIDE,
        SIGNAL + rng.logistic(size=60) > 0,
        "logistic",
        jr.l1(),
    ),
}

print(
    "| Problem | At the best λ | Worst along the path | Cost of its choice |\n" + "| --- " * 4 + "|"
)
for name, (X, y, loss, penalty) in PROBLEMS.items():
    exact = jr.cross_validate(X, y, loss, penalty, 15, np.arange(len(y)), progress=False)
    found = jr.loo(X, y, loss, penalty, exact.lams).mean
    errors = np.abs(found / exact.mean - 1)
    regret = exact.mean[np.nanargmin(found)] / exact.mean.min() - 1
    print(
        f"| {name} | {errors[exact.mean.argmin()]:.1%} | {errors.max():.1%} | {regret:.1%} |",
        flush=True,
    )
