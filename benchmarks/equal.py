"""Later calls, with each contender at the loosest power-of-ten tolerance that solves the problem.

Tolerances are tried on the case's rehearsal, and then checked on the whole problem. Each time is
the best of three calls. That check is the first of a peer's three; jaxreg's three come after it.
"""

import functools
from collections.abc import Callable
from typing import Any

from benchmarks import additive, breadth
from benchmarks.case import OURS, Case, Contender
from benchmarks.measure import (
    CASES,
    Bench,
    Measurement,
    fastest,
    measure,
    print_header,
    print_row,
    settle,
    solving,
    take_turns,
)

NAMES = tuple(name for name in CASES if name not in (*breadth.MODELS, *additive.NAMES))


def calibrate(
    case: Case, contender: Contender, run: Callable[..., Measurement], problem: Any
) -> tuple[float | None, Measurement]:
    """The contender's tolerance, and its call on the whole problem there."""
    rehearsal = case.rehearsal(problem)
    rehearsed_error = functools.cache(lambda tol: run(rehearsal, tol).error)
    tolerances = solving(contender, lambda tol: rehearsed_error(tol) <= case.accuracy)
    while True:
        tol = next(tolerances)
        settle()
        found = run(problem, tol)
        error = rehearsed_error(tol) if found.error is None else found.error
        if error <= case.accuracy:
            return tol, found._replace(error=error)


def compare(bench: Bench, case: Case) -> None:
    def call(who: str, *arguments: Any) -> Measurement:
        if who == OURS:
            return bench.process.submit(measure, case.name, who, *arguments).result()
        return measure(case.name, who, *arguments)

    problem, checks, runs = bench.problem(case.name), {}, {}
    for contender in case.contenders[0], *bench.peers(case.name):
        who, run = contender.name, functools.partial(call, contender.name)
        with bench.skipping(f"{who} on `{case.name}`"):
            checks[who] = calibrate(case, contender, run, problem)
            runs[who] = functools.partial(run, problem, checks[who][0])
    found = {who: [] if who == OURS else [check] for who, (_, check) in checks.items()}
    take_turns(runs, found)
    for who, (tol, check) in checks.items():
        seconds, has_ratio = fastest(found[who]), who != OURS and OURS in found
        cells = f"`{case.name}`", who, f"{tol:.0e}" if tol else "", f"{check.error:.0e}"
        ratio = f"{seconds / fastest(found[OURS]):.2f}×" if has_ratio else ""
        print_row(*cells, f"{seconds:.3g}", ratio)


def report(bench: Bench, names: list[str]) -> None:
    print_header("Equal accuracy", "Problem", "Contender", "tol", "Error", "Seconds", "Ratio")
    for name in names:
        with bench.skipping(f"`{name}`"):
            compare(bench, CASES[name])
