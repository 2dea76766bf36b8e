"""Time jaxreg beside its peers, each at the loosest tolerance that solves the problem."""

import argparse
import contextlib
import importlib.metadata
import platform
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax

from benchmarks.case import CORES, Case, Unavailable
from benchmarks.measure import CASES, first_call, later_call, loosest_tolerance
from benchmarks.process import in_new_process, new_process, resident

REPEATS = 3


def tolerances(case: Case, problem: Any, only: str) -> Iterator[tuple[int, float | None]]:
    """Each contender that can run, and its tolerance."""
    for index, contender in enumerate(case.contenders):
        try:
            if index == 0 or only in contender.name:
                yield index, in_new_process(loosest_tolerance, case.name, index, problem)
        except (ImportError, Unavailable) as reason:
            print(f"| {case.name} | {contender.name} | skipped: {reason} |", flush=True)


def run(case: Case, only: str) -> None:
    try:
        problem = case.make()
    except ImportError as reason:  # a peer supplies the answer
        print(f"| {case.name} | | skipped: {reason} |", flush=True)
        return
    tols = dict(tolerances(case, problem, only))
    with contextlib.ExitStack() as stack:
        processes = {index: stack.enter_context(new_process()) for index in tols}

        def call(index: int, function: Callable[..., Any], *arguments: Any) -> Any:
            time.sleep(0.3)  # the last contender's threads stop spinning
            return processes[index].submit(function, *arguments).result()

        firsts = {i: call(i, first_call, case.name, i, problem, tol) for i, tol in tols.items()}
        # Contenders take turns, so that a drift in the machine's speed reaches them all.
        rounds = [{i: call(i, later_call, tol) for i, tol in tols.items()} for _ in range(REPEATS)]
        best = {index: min(each[index] for each in rounds) for index in tols}
        peak = call(0, resident)
        default = min(call(0, later_call, None) for _ in range(REPEATS))
    for index, tol in tols.items():
        (error, first), name = firsts[index], case.contenders[index].name
        cells = [case.name, name, f"{tol:.0e}" if tol else "", f"{error:.0e}", f"{best[index]:.3g}"]
        ours = ["", f"{first:.3g}", f"{default:.3g}", f"{peak:.0f}"]
        cells += [f"{best[index] / best[0]:.2f}×", "", "", ""] if index else ours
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
    columns = "tol | Error | Seconds | Ratio | First call | Default tol | Peak MB"
    print(f"\n| Problem | Contender | {columns} |\n{'| --- ' * 9}|")
    for name in arguments.cases or CASES:
        run(CASES[name], arguments.peer)


if __name__ == "__main__":
    main()
