"""Cross-validated lassos on public data. The files and their credits lie outside this tree."""

import functools
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse

from benchmarks import sweeps
from benchmarks.case import Unavailable
from benchmarks.problems import Problem

FOLDER = Path(__file__).parents[2] / "shared/reference/benchmarks"

#         file, response, columns that are no features, loss
SETS = {
    "riboflavin": ("riboflavin", "y", [], "squared"),
    "leukemia": ("golub_leukemia", "aml", ["train"], "logistic"),
    "khan": ("khan", "tumor", ["train"], "multinomial"),
    "spam": ("spam", "spam", [], "logistic"),
    "car-claims": ("car_claims", "numclaims", ["clm", "claimcst0", "exposure"], "poisson"),
    "we8there": ("we8there_counts", "Overall", [], "logistic"),
}


def make(name: str) -> Problem:
    """50 λ down to λmax/100, and 10 folds. Dense columns are standardized beforehand."""
    import pandas as pd

    if not FOLDER.exists():
        raise Unavailable(f"{FOLDER} does not exist")
    file, response, others, loss = SETS[name]
    table = pd.read_csv(FOLDER / f"{file}.csv.gz")
    X: Any
    if name == "we8there":
        X = scipy.sparse.csc_matrix((table["count"], (table["row"], table["col"])), dtype=float)
        y = pd.read_csv(FOLDER / "we8there_ratings.csv")[response].to_numpy() > 3
    else:
        X = pd.get_dummies(table.drop(columns=[response, *others]), drop_first=True).to_numpy(float)
        X, y = np.ascontiguousarray((X - X.mean(0)) / X.std(0)), table[response].to_numpy()
    folds = np.argsort(np.argsort(y, kind="stable")) % 10
    y = (y[:, None] == np.unique(y) if loss == "multinomial" else y).astype(float)
    exposure = table["exposure"].to_numpy() if loss == "poisson" else None
    null = y.mean(0) * (1 if exposure is None else exposure / exposure.mean())
    lams = np.abs(X.T @ (y - null)).max() / len(y) * np.geomspace(1, 1e-2, 50)
    offset = None if exposure is None else np.log(exposure)
    return sweeps.with_optimum(Problem(name, X, y, loss, 1.0, lams, folds, offset))


CASES = [sweeps.case(name, functools.partial(make, name), [sweeps.GLMNET]) for name in SETS]
