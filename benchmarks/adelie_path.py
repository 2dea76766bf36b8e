"""Times adelie's group lasso on the problem that external.py wrote to a folder."""

import sys
import time
from pathlib import Path

import adelie
import numpy as np


def main(folder: Path, group_size: int, cores: int) -> None:
    y, lams = np.fromfile(folder / "y"), np.fromfile(folder / "lams")
    X = np.fromfile(folder / "X").reshape(-1, len(y)).T  # by columns, as adelie prefers
    starts = np.arange(0, X.shape[1], group_size)
    options = {"groups": starts, "penalty": np.ones(len(starts)), "intercept": False}
    options |= {"early_exit": False, "progress_bar": False}  # it must fit the whole path
    if (folder / "tol").exists():
        options["tol"] = np.fromfile(folder / "tol").item()

    def solve(lams: np.ndarray, threads: int) -> tuple[float, np.ndarray]:
        start = time.perf_counter()
        glm = adelie.glm.gaussian(y)
        state = adelie.grpnet(X, glm, lmda_path=lams, n_threads=threads, **options)
        return time.perf_counter() - start, state.betas.toarray()

    solve(lams[:3], cores)  # loads its code before the clock starts
    seconds, coef = min((solve(lams, n) for n in {1, cores}), key=lambda found: found[0])
    if len(coef) < len(lams):
        sys.exit("adelie stopped before the end of the path")
    np.r_[seconds, coef.ravel()].tofile(folder / "output")


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
