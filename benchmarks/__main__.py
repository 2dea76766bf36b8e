"""Time jaxreg beside its peers, each at the loosest tolerance that solves the problem."""

import argparse
import importlib.metadata
import multiprocessing
import platform
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jax

from benchmarks.case import CORES, Case, Unavailable
from benchmarks.measure import CASES, Measurement, loosest_tolerance, measure


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """No contender inherits another's compiled code, threads or memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def run(case: Case, only: str) -> None:
    try:
        problem, ours = case.make(), None
    except ImportError as reason:  # a peer supplies the answer
        print(f"| {case.name} | | skipped: {reason} |", flush=True)
        return
    for index, contender in enumerate(case.contenders):
        if index and only not in contender.name:
            continue
        try:
            tol = in_new_process(loosest_tolerance, case.name, index, problem)
        except (ImportError, Unavailable) as reason:
            print(f"| {case.name} | {contender.name} | skipped: {reason} |", flush=True)
            continue
        found: Measurement = in_new_process(measure, case.name, index, problem, tol)
        ours = ours or found.best
        cells = [case.name, contender.name, f"{tol:.0e}" if tol else "", f"{found.error:.0e}"]
        cells += [f"{found.best:.3g}", f"{found.best / ours:.2f}×" if index else ""]
        cells += ["", ""] if index else [f"{found.first:.3g}", f"{found.default:.3g}"]
        print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"by default all: {', '.join(CASES)}")
    parser.add_argument("--peer", default="", help="run only the peers whose name contains this")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    installed = {d.name: d.version for d in importlib.metadata.distributions()}
    packages = [name for name in ("jax", "scikit-learn", "jaxopt", "skglm") if name in installed]
    print(", ".join(f"{name} {installed[name]}" for name in packages))
    print(f"{CORES} cores, {platform.machine()}; JAX runs on {in_new_process(jax.default_backend)}")
    print("\n| Problem | Contender | tol | Error | Seconds | Ratio | First call | Default tol |")
    print("| --- " * 8 + "|")
    for name in arguments.cases or CASES:
        run(CASES[name], arguments.peer)


if __name__ == "__main__":
    main()
