"""Finding one contender's tolerance, and timing it."""

import importlib
import time
import warnings
from typing import Any, NamedTuple

from benchmarks import optimizers, structured, sweeps
from benchmarks.case import TOLERANCES, Case, Contender, Timed, Unavailable

CASES = {case.name: case for module in (sweeps, optimizers, structured) for case in module.CASES}
REPEATS = 3


class Measurement(NamedTuple):
    error: float
    first: float
    best: float
    default: float | None  # at the default tolerance; for jaxreg only


def _load(name: str, index: int) -> tuple[Case, Contender]:
    warnings.simplefilter("ignore")  # the judge decides what is solved
    contender = CASES[name].contenders[index]
    for module in contender.imports:
        importlib.import_module(module)
    return CASES[name], contender


def _timed(contender: Contender, problem: Any, tol: float | None) -> Timed:
    start = time.perf_counter()
    output = contender.run(problem, tol)
    return output if isinstance(output, Timed) else Timed(output, time.perf_counter() - start)


def loosest_tolerance(name: str, index: int, problem: Any) -> float | None:
    case, contender = _load(name, index)
    trials = [case.rehearsal(problem), problem] if case.rehearsal else [problem]
    for tol in TOLERANCES if contender.has_tolerance else [None]:
        errors = (case.error(trial, _timed(contender, trial, tol).output) for trial in trials)
        if all(error <= case.accuracy for error in errors):
            return tol
    raise Unavailable("no tolerance solves the problem")


def measure(name: str, index: int, problem: Any, tol: float | None) -> Measurement:
    case, contender = _load(name, index)

    def best(tol: float | None) -> float:
        return min(_timed(contender, problem, tol).seconds for _ in range(REPEATS))

    output, first = _timed(contender, problem, tol)
    error = case.error(problem, output)
    del output
    return Measurement(error, first, best(tol), None if index else best(None))
