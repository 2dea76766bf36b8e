"""Compressed sensing through an operator: a lasso with 65,536 unknowns and a subsampled DCT.

The peer is FISTA with restarts, in NumPy. It proves nothing, and is told when to stop: as soon as
its objective is within jaxreg's default tolerance of jaxreg's.
"""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.fft
from scipy.sparse.linalg import LinearOperator

import jaxreg as jr
from benchmarks.case import CORES
from benchmarks.measure import REPEATS, all_converged, print_header, print_row
from benchmarks.process import in_new_process, processor, resident

UNKNOWNS = 65_536
SPIKES = 1_000
TOLERANCE = 1e-9
MOST_ITERATIONS = 20_000
MEMORY_MB = 500  # the most that the whole process may hold


class Setting(NamedTuple):
    rows: int
    noise: float
    ratio: float | None  # λ over λmax; None for a path of 20 values
    folds: int = 0


SETTINGS = {
    "Strong λ": Setting(16_384, 0.01, 0.1),
    "λ at the noise": Setting(16_384, 0.01, 0.02),
    "Weak λ, nearly as many non-zeros as rows": Setting(16_384, 0.01, 0.001),
    "No noise, near basis pursuit": Setting(8_192, 0, 1e-4),
    "A path of 20 λ": Setting(16_384, 0.01, None),
    "The path, with 5 folds": Setting(16_384, 0.01, None, 5),
}


class SampledCosines(LinearOperator):
    """Some rows of the orthonormal DCT. It counts its products."""

    def __init__(self, rows: np.ndarray) -> None:
        super().__init__(float, (len(rows), UNKNOWNS))
        self.rows = rows
        self.products = 0

    def _matvec(self, w: np.ndarray) -> np.ndarray:
        self.products += 1
        return scipy.fft.dct(w, norm="ortho")[self.rows]

    def _rmatvec(self, r: np.ndarray) -> np.ndarray:
        self.products += 1
        spectrum = np.zeros(UNKNOWNS)
        spectrum[self.rows] = r
        return scipy.fft.idct(spectrum, norm="ortho", overwrite_x=True)


def draw(setting: Setting) -> tuple[SampledCosines, np.ndarray, float]:
    """The operator, the measurements, and λ."""
    rng = np.random.default_rng(0)
    X = SampledCosines(np.sort(rng.choice(UNKNOWNS, setting.rows, replace=False)))
    signal = np.zeros(UNKNOWNS)
    signal[rng.choice(UNKNOWNS, SPIKES, replace=False)] = rng.normal(size=SPIKES)
    y = X.matvec(signal) + setting.noise * rng.normal(size=setting.rows)
    return X, y, (setting.ratio or 1) * np.abs(X.rmatvec(y)).max() / setting.rows


def jaxreg_solves(setting: Setting, X: SampledCosines, y: np.ndarray, lam: float) -> Any:
    if setting.ratio:
        return jr.fit(X, y, penalty=lam * jr.l1(), fit_intercept=False)
    options = {"lams": lam * np.geomspace(1, 0.01, 20), "fit_intercept": False, "progress": False}
    if setting.folds:
        return jr.cross_validate(X, y, folds=setting.folds, **options)
    return jr.path(X, y, **options)


def fista(X: SampledCosines, y: np.ndarray, lam: float, goal: float) -> None:
    """The rows are orthonormal, so the step is known."""
    threshold = lam * len(y)
    last = ahead = np.zeros(UNKNOWNS)
    last_rest = rest_ahead = y
    age = 0
    for _ in range(MOST_ITERATIONS):
        moved = ahead + X.rmatvec(rest_ahead)
        w = moved - np.clip(moved, -threshold, threshold)
        rest = y - X.matvec(w)
        if np.mean(rest**2) / 2 + lam * np.abs(w).sum() <= goal:
            return
        age = 0 if np.einsum("i,i", ahead - w, w - last) > 0 else age + 1
        ahead = w + age / (age + 3) * (w - last)
        rest_ahead = rest + age / (age + 3) * (rest - last_rest)
        last = w
        last_rest = rest
    raise RuntimeError("FISTA did not reach jaxreg's objective")


def measure(setting: Setting) -> list[str]:
    X, y, lam = draw(setting)

    def fastest(call: Callable[[], Any]) -> tuple[Any, list[str]]:
        seconds = []
        for _ in range(REPEATS):
            X.products = 0
            start = time.perf_counter()
            result = call()
            seconds.append(time.perf_counter() - start)
        return result, [f"{min(seconds):.2f}", f"{X.products:,}"]

    result, ours = fastest(lambda: jaxreg_solves(setting, X, y, lam))
    peak = resident("VmHWM")
    ours += [f"{peak:.0f}" + ", over the limit" * (peak > MEMORY_MB)]
    ours += ["yes" if all_converged(result) else "no"]
    if not setting.ratio:
        return [*ours, "", ""]
    return ours + fastest(lambda: fista(X, y, lam, result.value * (1 + TOLERANCE)))[1]


def main() -> None:
    print(f"{CORES} cores of {processor()}")
    columns = "Seconds", "Products", "Peak MB", "Certified", "FISTA's seconds", "FISTA's products"
    print_header(f"A lasso with {UNKNOWNS:,} unknowns", "Problem", "Rows", *columns)
    for name, setting in SETTINGS.items():
        print_row(name, f"{setting.rows:,}", *in_new_process(measure, setting))


if __name__ == "__main__":
    main()
