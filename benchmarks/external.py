"""Peers that run as other programs: glmnet and adelie. Only the time inside their calls counts."""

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
ADELIE_PYTHON = "ADELIE_PYTHON"  # adelie needs NumPy 1, and so an environment of its own


def _printed(program: str, *arguments: str) -> str | None:
    if not shutil.which(program):
        return None
    return subprocess.run([program, *arguments], capture_output=True, text=True).stdout.strip()


@functools.cache
def glmnet_version() -> str | None:
    return _printed("Rscript", "-e", "library(doParallel); cat(format(packageVersion('glmnet')))")


@functools.cache
def adelie_version() -> str | None:
    code = "import importlib.metadata as m; print(m.version('adelie'))"
    return _printed(os.environ.get(ADELIE_PYTHON, ""), "-c", code)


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


def adelie(problem: Any, tol: float | None, group_size: int) -> Answer:
    if not adelie_version():
        raise Unavailable(f"{ADELIE_PYTHON} does not name a Python that has adelie")
    script = [os.environ[ADELIE_PYTHON], "-I", HERE / "adelie_path.py"]
    arrays = {"X": problem.X.T, "y": problem.y, "lams": problem.lams, "tol": tol}
    seconds, output = _exchange(script, arrays, group_size, CORES)
    return Answer(output.reshape(len(problem.lams), -1), seconds=seconds)
