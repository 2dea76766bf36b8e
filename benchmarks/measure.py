"""Timing one call, finding a tolerance, and letting contenders take turns."""

import contextlib
import dataclasses
import functools
import importlib
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy.sparse

from benchmarks import (
    additive,
    breadth,
    cox,
    kernel_ridge,
    machines,
    optimizers,
    real,
    structured,
    sweeps,
    tariff,
)
from benchmarks.case import OURS, Answer, Contender, Unavailable
from benchmarks.process import reset_peak, resident

REPEATS = 3
TOLERANCES = tuple(10.0**-digits for digits in range(1, 15))
CASES = {
    case.name: case
    for module in (
        real,
        sweeps,
        breadth,
        cox,
        tariff,
        additive,
        structured,
        machines,
        kernel_ridge,
        optimizers,
    )
    for case in module.CASES
}


class Measurement(NamedTuple):
    seconds: float
    error: float | None  # None where only the rehearsal can be judged
    converged: bool
    extra_mb: float  # the peak during the call, above what the process held before it
    output_mb: float


def megabytes(tree: Any) -> float:
    parts = [
        part
        for leaf in jax.tree.leaves(tree)
        for part in (
            (leaf.data, leaf.indices, leaf.indptr) if scipy.sparse.issparse(leaf) else [leaf]
        )
    ]
    return sum(np.asarray(part).nbytes for part in parts) / 1e6


def all_converged(result: Any) -> bool:
    """Whether every fit did: on the folds, and on all the rows."""
    records = [] if result is None else [result, getattr(result, "path", result)]
    return all(np.all(record.converged) for record in records)


def timed(contender: Contender, problem: Any, tol: float | None) -> tuple[Answer, float]:
    start = time.perf_counter()
    answer = contender.run(problem, tol)
    return answer, time.perf_counter() - start if answer.seconds is None else answer.seconds


def measure(name: str, who: str, problem: Any, tol: float | None) -> Measurement:
    """One call in this process. The case and the contender go by name, which pickles."""
    case = CASES[name]
    contender = next(each for each in case.contenders if each.name == who)
    for module in contender.imports:
        importlib.import_module(module)
    before = reset_peak()
    with warnings.catch_warnings(action="ignore"):  # the judge decides what is solved
        (output, result, _), seconds = timed(contender, problem, tol)
    extra = resident("VmHWM") - before
    error = None if output is None else case.error(problem, output)
    return Measurement(seconds, error, all_converged(result), extra, megabytes(result))


def solving(contender: Contender, solves: Callable[[float | None], bool]) -> Iterator[float | None]:
    """The powers of ten that solve a problem, loosest first. It raises when they run out."""
    solves = functools.cache(solves)
    if contender.digits is None:
        yield from filter(solves, [None])
    else:
        k = contender.digits - 1
        while k and solves(TOLERANCES[k - 1]):
            k -= 1
        yield from filter(solves, TOLERANCES[k:])
    raise Unavailable("no tolerance solves the problem")


def fastest(found: list[Measurement]) -> float:
    return min(each.seconds for each in found)


def take_turns(
    runs: dict[str, Callable[[], Measurement]], found: dict[str, list[Measurement]]
) -> None:
    """Fill ``found`` up to REPEATS calls each, in turns, so that a drift in speed reaches all.

    A peer that is more than twice as slow as another is not repeated.
    """
    for _ in range(REPEATS):
        for who, run in runs.items():
            peers = {peer: fastest(calls) for peer, calls in found.items() if peer != OURS}
            is_beaten = who in peers and peers[who] > 2 * min(peers.values())
            if len(found[who]) < REPEATS and not is_beaten:
                settle()
                found[who].append(run())


def settle() -> None:
    """Let the last contender's threads stop spinning."""
    time.sleep(0.3)


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def print_header(title: str, *columns: str) -> None:
    print(f"\n## {title}\n")
    print_row(*columns)
    print_row(*["---"] * len(columns))


def _make(name: str, draw: dict[str, Any]) -> Any:
    return CASES[name].make(**draw)


@dataclasses.dataclass
class Bench:
    """What the sections share. Peers run in this process, and jaxreg never does."""

    process: Executor  # makes the problems, and serves jaxreg's later calls
    peer: str | None  # a part of the names of the peers to run; None for no peer
    draw: dict[str, Any]
    problems: dict[str, Any] = dataclasses.field(default_factory=dict)
    notes: list[str] = dataclasses.field(default_factory=list)

    def problem(self, name: str) -> Any:
        if name not in self.problems:
            self.problems[name] = self.process.submit(_make, name, self.draw).result()
        return self.problems[name]

    def admits(self, peer: str) -> bool:
        return self.peer is not None and self.peer in peer

    def peers(self, name: str) -> list[Contender]:
        return [each for each in CASES[name].contenders[1:] if self.admits(each.name)]

    @contextlib.contextmanager
    def skipping(self, what: str) -> Iterator[None]:
        """Note what cannot run here, and go on."""
        try:
            yield
        except (ImportError, Unavailable) as reason:
            self.notes.append(f"Skipped {what}: {reason}.")

    def print_notes(self) -> None:
        if self.notes:
            print("", *(f"- {note}" for note in self.notes), sep="\n", flush=True)
        self.notes.clear()
