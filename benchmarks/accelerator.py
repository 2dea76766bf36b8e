"""Large sweeps on JAX's default device, in both precisions, beside the peers on its host."""

import argparse
import dataclasses
import functools
import time
import warnings

import jax
import numpy as np

from benchmarks import problems, sweeps
from benchmarks.case import Contender, Unavailable
from benchmarks.measure import loosest, timed
from benchmarks.problems import ACCURACY, Problem

NAMES = "many-lasso", "many-ridge", "logistic-cv", "tall-cv"
MEMORY = 2**33


def product_rate(dtype: type, size: int) -> float:
    """The FLOP/s of a plain matrix product, at full precision."""
    with jax.enable_x64(True), jax.default_matmul_precision("highest"):
        matrix, seconds = jax.device_put(np.ones((size, size), dtype)), []
        for _ in range(4):
            start = time.perf_counter()
            (matrix @ matrix).block_until_ready()
            seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)


def least_operations(problem: Problem) -> float:
    """One gradient for each fit; for the squared loss, from a Gram matrix that is formed once."""
    (rows, features), targets = problem.X.shape, problem.y[0].size
    fits = len(problem.lams) * targets * (1 if problem.folds is None else problem.folds.max() + 2)
    if problem.loss != "squared":
        return 4.0 * rows * features * fits
    return float(rows * features * (features + 2 * targets) + 2 * features**2 * fits)


def run(name: str, scale: int, method: str, rates: dict[type, float]) -> None:
    problem = problems.make(name, scale=scale)
    ours = Contender("jaxreg", functools.partial(sweeps.jaxreg, method=method, memory=MEMORY))
    best = problems.objectives(problem, *ours.run(sweeps.path_alone(problem), 1e-10))

    def tolerance(contender: Contender, given: Problem) -> float | None:
        def solves(tol: float | None) -> bool:
            output = timed(contender, sweeps.path_alone(given), tol).output
            return problems.excess(problem, *output, best) <= ACCURACY

        return loosest(contender, solves)

    peers = {}
    for peer in sweeps.PEERS[name]:
        try:
            peers[peer.name] = timed(peer, problem, tolerance(peer, problem)).seconds
        except (ImportError, Unavailable) as reason:
            print(f"| {name} | {peer.name} | skipped: {reason} |", flush=True)
    for dtype, rate in rates.items():
        own = dataclasses.replace(problem, X=problem.X.astype(dtype), y=problem.y.astype(dtype))
        tol = tolerance(ours, own)
        seconds = min(timed(ours, own, tol).seconds for _ in range(3))
        fastest = min(peers, key=peers.__getitem__, default=None)
        ratio = f"{peers[fastest] / seconds:.1f}× {fastest}" if fastest else ""
        speeds = f"{least_operations(problem) / seconds / 1e9:.3g} | {rate / 1e9:.3g}"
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
