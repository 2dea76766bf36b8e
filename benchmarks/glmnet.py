"""glmnet, through Rscript. Only the time inside R's own call counts."""

import functools
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import scipy.sparse

from benchmarks.case import CORES, Timed, Unavailable
from benchmarks.problems import JUDGED_TARGETS, Problem


@functools.cache
def version() -> str | None:
    if not shutil.which("Rscript"):
        return None
    command = ["Rscript", "-e", "library(doParallel); cat(format(packageVersion('glmnet')))"]
    return subprocess.run(command, capture_output=True, text=True).stdout or None


def glmnet(problem: Problem, tol: float | None) -> Timed:
    if not version():
        raise Unavailable("Rscript, with glmnet and doParallel, is not on the PATH")
    X = problem.X
    arrays = {"shape": X.shape, "X": X, "y": problem.y, "lams": problem.lams}
    if scipy.sparse.issparse(X):
        arrays |= {"X": X.data, "indices": X.indices, "indptr": X.indptr}
    if problem.folds is not None:
        arrays["folds"] = problem.folds
    if problem.offset is not None:
        arrays["offset"] = problem.offset
    family = {"squared": "gaussian", "logistic": "binomial"}.get(problem.loss, problem.loss)
    with tempfile.TemporaryDirectory() as folder:
        for name, values in arrays.items():
            np.asarray(values, np.float64).tofile(Path(folder, name))
        arguments = folder, family, problem.l1_ratio, tol or 1e-7, CORES, JUDGED_TARGETS
        script = Path(__file__).with_suffix(".R")
        subprocess.run(["Rscript", script, *map(str, arguments)], check=True)
        output = np.fromfile(Path(folder, "output"))
    paths = output[1:].reshape(-1, len(problem.lams), 1 + X.shape[1]).transpose(1, 2, 0)
    return Timed((paths[:, 1:], paths[:, 0]), output[0])
