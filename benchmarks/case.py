"""What a benchmark consists of."""

import dataclasses
import os
from collections.abc import Callable
from typing import Any, NamedTuple

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
OURS = "jaxreg"


class Answer(NamedTuple):
    """What a contender returns."""

    output: Any  # for the judge; None from a cross-validation that keeps no path
    result: Any = None  # jaxreg's whole result, with its statuses
    seconds: float | None = None  # from a program that keeps its own time


class Unavailable(Exception):
    """A peer or a data set is not installed, or a contender cannot solve the problem."""


@dataclasses.dataclass(frozen=True)
class Contender:
    name: str
    run: Callable[[Any, float | None], Answer]  # of the problem and a tolerance, None by default
    imports: tuple[str, ...] = ()  # loaded before the clock starts
    digits: int | None = 1  # the search for a tolerance starts at 10^-digits; None if it has none
    compiles: bool = False  # a peer whose code counts as loaded only once it has run


def _itself(problem: Any) -> Any:
    return problem


@dataclasses.dataclass(frozen=True)
class Case:
    """The first contender is jaxreg. A run solves the problem if its error is within accuracy."""

    name: str
    make: Callable[..., Any]
    error: Callable[[Any, Any], float]
    accuracy: float
    contenders: tuple[Contender, ...]
    rehearsal: Callable[[Any], Any] = _itself  # just the part of the problem that is judged
    is_drawn: bool = False  # whether make takes a seed and a correlation rho
