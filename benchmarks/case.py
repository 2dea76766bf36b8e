"""What a benchmark consists of."""

import dataclasses
import os
from collections.abc import Callable
from typing import Any, NamedTuple

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
TOLERANCES = tuple(10.0**-k for k in range(1, 15))


class Timed(NamedTuple):
    """The output of a contender that keeps its own time, leaving out what only the judge needs."""

    output: Any
    seconds: float


class Unavailable(Exception):
    """A peer or a data set is not installed."""


@dataclasses.dataclass(frozen=True)
class Contender:
    name: str
    run: Callable[[Any, float | None], Any]  # of the problem and a tolerance; None is the default
    imports: tuple[str, ...] = ()  # loaded before the clock starts
    has_tolerance: bool = True


@dataclasses.dataclass(frozen=True)
class Case:
    """The first contender is jaxreg. A run solves the problem if its error is within accuracy."""

    name: str
    make: Callable[..., Any]  # with a floor, it takes a seed and a correlation rho too
    error: Callable[[Any, Any], float]
    accuracy: float
    contenders: tuple[Contender, ...]
    rehearsal: Callable[[Any], Any] | None = None  # a cheaper problem that rules tolerances out
    floor: Callable[[Any], Any] | None = None  # the least work that the problem takes
