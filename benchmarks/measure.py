"""Finding one contender's tolerance, and timing it."""

import importlib
import time
import warnings
from collections.abc import Callable
from typing import Any

from benchmarks import machines, optimizers, real, structured, sweeps
from benchmarks.case import TOLERANCES, Case, Contender, Timed, Unavailable

REPEATS = 3
CASES = {
    case.name: case
    for module in (sweeps, optimizers, structured, machines, real)
    for case in module.CASES
}

_kept: dict[str, Any] = {}  # by the process that serves one contender


def _load(name: str, index: int) -> tuple[Case, Contender]:
    warnings.simplefilter("ignore")  # the judge decides what is solved
    contender = CASES[name].contenders[index]
    for module in contender.imports:
        importlib.import_module(module)
    return CASES[name], contender


def timed(contender: Contender, problem: Any, tol: float | None) -> Timed:
    start = time.perf_counter()
    output = contender.run(problem, tol)
    return output if isinstance(output, Timed) else Timed(output, time.perf_counter() - start)


def loosest(contender: Contender, solves: Callable[[float | None], bool]) -> float | None:
    for tol in TOLERANCES if contender.has_tolerance else [None]:
        if solves(tol):
            return tol
    raise Unavailable("no tolerance solves the problem")


def loosest_tolerance(name: str, index: int, problem: Any) -> float | None:
    case, contender = _load(name, index)
    trials = [case.rehearsal(problem), problem] if case.rehearsal else [problem]

    def solves(tol: float | None) -> bool:
        errors = (case.error(trial, timed(contender, trial, tol).output) for trial in trials)
        return all(error <= case.accuracy for error in errors)

    return loosest(contender, solves)


def first_call(name: str, index: int, problem: Any, tol: float | None) -> tuple[float, float]:
    """The error and the seconds of the first run in this process, which keeps the problem."""
    case, contender = _load(name, index)
    _kept.update(contender=contender, problem=problem)
    output, seconds = timed(contender, problem, tol)
    return case.error(problem, output), seconds


def later_call(tol: float | None) -> float:
    """The seconds of another run."""
    return timed(**_kept, tol=tol).seconds
