"""Peers that run as other programs. Only the time inside their calls counts."""

import functools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse

from benchmarks.case import CORES, Answer, Unavailable
from benchmarks.problems import JUDGED_TARGETS, Problem

HERE = Path(__file__).parent
SPECIALISTS = "SPECIALISTS"  # names an environment with NumPy 1, which adelie needs, and with R


def _printed(program: str, *arguments: str) -> str | None:
    if not shutil.which(program):
        return None
    return subprocess.run([program, *arguments], capture_output=True, text=True).stdout.strip()


@functools.cache
def glmnet_version() -> str | None:
    return _printed("Rscript", "-e", "library(doParallel); cat(format(packageVersion('glmnet')))")


def _specialists_program(name: str) -> Path:
    if SPECIALISTS not in os.environ:
        raise Unavailable(f"{SPECIALISTS} does not name the environment of the specialists")
    return Path(os.environ[SPECIALISTS], "bin", name)


def _exchange(
    script: list[Any], arrays: dict[str, Any], *arguments: Any
) -> tuple[float, np.ndarray]:
    """Hand a script a folder of float64 arrays. It adds "output": its seconds, then its path."""
    with tempfile.TemporaryDirectory() as folder:
        for name, values in arrays.items():
            if values is not None:
                np.asarray(values, np.float64).tofile(Path(folder, name))
        if status := subprocess.run([*script, folder, *map(str, arguments)]).returncode:
            raise Unavailable(f"{script[-1].name} ended with status {status}")
        output = np.fromfile(Path(folder, "output"))
    return float(output[0]), output[1:]


def glmnet(problem: Problem, tol: float | None) -> Answer:
    if not glmnet_version():
        raise Unavailable("Rscript, with glmnet and doParallel, is not on the PATH")
    X = problem.X
    arrays = {name: getattr(problem, name) for name in ("X", "y", "lams", "folds", "offset")}
    arrays |= {"shape": X.shape, "tol": tol}
    if scipy.sparse.issparse(X):
        arrays |= {"X": X.data, "indices": X.indices, "indptr": X.indptr}
    family = {"squared": "gaussian", "logistic": "binomial"}.get(problem.loss, problem.loss)
    arguments = family, problem.l1_ratio, CORES, JUDGED_TARGETS
    seconds, output = _exchange(["Rscript", HERE / "glmnet.R"], arrays, *arguments)
    paths = output.reshape(-1, len(problem.lams), 1 + X.shape[1]).transpose(1, 2, 0)
    return Answer((paths[:, 1:], paths[:, 0]), seconds=seconds)


def _fits(problem: Any, seconds: float, output: np.ndarray) -> Answer:
    """From a row for each λ, which holds an intercept and then the coefficients."""
    table = output.reshape(len(problem.lams), -1)
    coefs = table[:, 1:].reshape(len(table), -1, *problem.y.shape[1:])
    return Answer((coefs, table[:, 0]), seconds=seconds)


def specialist(function: str, setting: Any, problem: Any, tol: None) -> Answer:
    """A ``function`` of specialists.py."""
    script = [_specialists_program("python"), "-I", "-W", "ignore", HERE / "specialists.py"]
    arrays = {"X": problem.X, "y": problem.y, "lams": problem.lams, "setting": setting}
    return _fits(problem, *_exchange(script, arrays, function, len(problem.y)))


def quantreg(quantile: float, problem: Any, tol: None) -> Answer:
    script = [_specialists_program("Rscript"), HERE / "quantreg.R"]
    arrays = {"X": problem.X, "y": problem.y, "lams": problem.lams}
    return _fits(problem, *_exchange(script, arrays, quantile))


def mgcv(function: str, problem: Any, tol: None) -> Answer:
    script = [_specialists_program("Rscript"), HERE / "mgcv.R"]
    seconds, z = _exchange(script, {"X": problem.X, "y": problem.y}, function, problem.family)
    return Answer(z, seconds=seconds)
