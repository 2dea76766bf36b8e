"""Large sweeps on JAX's default device, in both precisions, beside the peers on its host."""

import argparse
import dataclasses
import functools
import time
import warnings

import jax
import numpy as np

from benchmarks import problems, sweeps
from benchmarks.case import OURS, Contender, Unavailable
from benchmarks.measure import REPEATS, solving, timed
from benchmarks.problems import ACCURACY, Problem

NAMES = "many-lasso", "many-ridge", "logistic-cv", "tall-cv"
MEMORY = 2**33


def product_rate(dtype: type, size: int) -> float:
    """The FLOP/s of a plain matrix product, at full precision."""
    with jax.enable_x64(True), jax.default_matmul_precision("highest"):
        square, matrix = jax.jit(lambda A: A @ A), jax.device_put(np.ones((size, size), dtype))
        seconds = []
        for _ in range(6):
            start = time.perf_counter()
            square(matrix).block_until_ready()
            seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)


def useful_operations(problem: Problem) -> float:
    """One gradient for each fit on tall data, since a certificate needs one.

    For the squared loss it comes from a Gram matrix that is formed once. Ridge needs that product
    only for the coefficients that it returns.
    """
    (rows, features), targets = problem.X.shape, problem.y[0].size
    splits = 1 if problem.folds is None or not problem.l1_ratio else problem.folds.max() + 2
    fits = len(problem.lams) * targets * splits
    if problem.loss == "squared":
        return rows * features * (features + 2 * targets) + 2 * features**2 * fits
    return 4 * rows * features * fits


def run(name: str, scale: int, method: str, rates: dict[type, float]) -> None:
    problem = sweeps.make(name, scale=scale)
    options = {"method": method, "memory": MEMORY, "progress": False}
    ours = Contender(OURS, functools.partial(sweeps.jaxreg, **options))

    def tolerance(contender: Contender, given: Problem) -> float | None:
        def solves(tol: float | None) -> bool:
            output = contender.run(sweeps.path_alone(given), tol).output
            return problems.excess(problem, *output) <= ACCURACY

        return next(solving(contender, solves))

    def seconds_of(contender: Contender, given: Problem) -> float:
        tol = tolerance(contender, given)
        timed(contender, given, tol)
        return min(timed(contender, given, tol)[1] for _ in range(REPEATS))

    peers = {}
    for peer in sweeps.PEERS[name]:
        try:
            peers[peer.name] = seconds_of(peer, problem)
        except (ImportError, Unavailable) as reason:
            print(f"| {name} | {peer.name} | skipped: {reason} |", flush=True)
    for dtype, rate in rates.items():
        own = dataclasses.replace(problem, X=problem.X.astype(dtype), y=problem.y.astype(dtype))
        seconds = seconds_of(ours, own)
        fastest = min(peers, key=peers.__getitem__, default=None)
        ratio = f"{peers[fastest] / seconds:.1f}× {fastest}" if fastest else ""
        speeds = f"{useful_operations(problem) / seconds / 1e9:.3g} | {rate / 1e9:.3g}"
        print(f"| {name} | {dtype.__name__} | {seconds:.3g} | {ratio} | {speeds} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.accelerator", description=__doc__)
    parser.add_argument("--scale", type=int, default=10, help="times the usual rows or targets")
    parser.add_argument("--method", default="auto", help="as in jr.path")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")  # the judge decides what is solved
    size = 2048 if jax.default_backend() == "cpu" else 8192
    rates = {dtype: product_rate(dtype, size) for dtype in (np.float64, np.float32)}
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}\n")
    print("| Problem | Type | Seconds | Ratio | Useful GFLOP/s | Product's GFLOP/s |")
    print("| --- " * 6 + "|")
    for name in NAMES:
        run(name, arguments.scale, arguments.method, rates)


if __name__ == "__main__":
    main()
