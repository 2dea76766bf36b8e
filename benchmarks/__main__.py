"""Time jaxreg beside its peers, each at the loosest tolerance that solves the problem."""

import argparse
import contextlib
import importlib.metadata
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax

from benchmarks import glmnet, small
from benchmarks.case import CORES, Case, Unavailable
from benchmarks.floors import Work, measure_machine
from benchmarks.measure import CASES, REPEATS, first_call, later_call, loosest_tolerance
from benchmarks.process import in_new_process, new_process, processor, resident

SMALL = "small"


def tolerances(case: Case, problem: Any, only: str) -> Iterator[tuple[int, float | None]]:
    """Each contender that can run, and its tolerance."""
    for index, contender in enumerate(case.contenders):
        try:
            if index == 0 or only in contender.name:
                yield index, in_new_process(loosest_tolerance, case.name, index, problem)
        except (ImportError, Unavailable) as reason:
            print(f"| {case.name} | {contender.name} | skipped: {reason} |", flush=True)


def run(case: Case, only: str, draw: dict[str, Any], machine: Work) -> None:
    try:
        problem = case.make(**draw)
    except (ImportError, Unavailable) as reason:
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
    floor = f"{case.floor(problem).seconds(machine):.2g}" if case.floor else ""
    for index, tol in tols.items():
        (error, first), name = firsts[index], case.contenders[index].name
        cells = [case.name, name, f"{tol:.0e}" if tol else "", f"{error:.0e}", f"{best[index]:.3g}"]
        ours = ["", f"{first:.3g}", f"{default:.3g}", f"{peak:.0f}", floor]
        cells += [f"{best[index] / best[0]:.2f}×", "", "", "", ""] if index else ours
        print(f"| {' | '.join(cells)} |", flush=True)


def describe(machine: Work) -> None:
    installed = {d.name: d.version for d in importlib.metadata.distributions()}
    installed["glmnet"] = glmnet.version()
    names = "jax", "scikit-learn", "glmnet", "jaxopt", "skglm"
    print(", ".join(f"{name} {installed.get(name) or 'missing'}" for name in names))
    backend = in_new_process(jax.default_backend)
    print(f"{CORES} cores of {processor()}; JAX runs on {backend}, where a float64 product reaches")
    print(f"{machine.operations / 1e9:.0f} GFLOP/s and a sum {machine.bytes / 1e9:.0f} GB/s")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    names = [*CASES, SMALL]
    parser.add_argument("cases", nargs="*", help=f"by default all: {', '.join(names)}")
    parser.add_argument("--peer", default="", help="run only the peers whose name contains this")
    parser.add_argument("--seed", type=int, help="draw other data")
    parser.add_argument("--rho", type=float, help="the correlation of neighbouring columns")
    arguments = parser.parse_args()
    draw = {name: value for name in ("seed", "rho") if (value := vars(arguments)[name]) is not None}
    if draw:
        names = [name for name, case in CASES.items() if case.floor]
    if unknown := set(arguments.cases) - set(names):
        parser.error(f"no such case: {', '.join(sorted(unknown))}; choose from {', '.join(names)}")
    chosen, machine = arguments.cases or names, in_new_process(measure_machine)
    describe(machine)
    columns = "tol | Error | Seconds | Ratio | First call | Default tol | Peak MB | Floor"
    print(f"\n| Problem | Contender | {columns} |\n{'| --- ' * 10}|")
    for name in chosen:
        if name != SMALL:
            run(CASES[name], arguments.peer, draw, machine)
    if SMALL in chosen:
        small.report()


if __name__ == "__main__":
    main()
