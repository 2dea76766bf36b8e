"""Large sweeps on JAX's default device, in both precisions, beside the peers on its host."""

import argparse
import dataclasses
import functools
import warnings

import jax
import numpy as np

from benchmarks import problems, sweeps
from benchmarks.case import Contender, Unavailable
from benchmarks.floors import of_sweep, product_rate
from benchmarks.measure import REPEATS, loosest, timed
from benchmarks.problems import ACCURACY, Problem

NAMES = "many-lasso", "many-ridge", "logistic-cv", "tall-cv"
MEMORY = 2**33


def run(name: str, scale: int, method: str, rates: dict[type, float]) -> None:
    problem = sweeps.make(name, scale=scale)
    ours = Contender("jaxreg", functools.partial(sweeps.jaxreg, method=method, memory=MEMORY))

    def tolerance(contender: Contender, given: Problem) -> float | None:
        def solves(tol: float | None) -> bool:
            output = timed(contender, sweeps.path_alone(given), tol).output
            return problems.excess(problem, *output) <= ACCURACY

        return loosest(contender, solves)

    def seconds_of(contender: Contender, given: Problem) -> float:
        tol = tolerance(contender, given)
        timed(contender, given, tol)
        return min(timed(contender, given, tol).seconds for _ in range(REPEATS))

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
        speeds = f"{of_sweep(problem).operations / seconds / 1e9:.3g} | {rate / 1e9:.3g}"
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
