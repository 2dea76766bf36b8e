"""What the engine's methods have in common, and the one loop that takes them down the λ."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple, Self, TypeVar

import jax
import numpy as np
from jax import Array, lax

from jaxreg._backend import Cells, Job
from jaxreg._core.arrays import Numbers
from jaxreg._core.boundary import under_transformation
from jaxreg._core.module import Module, PyTree, static
from jaxreg._newton.lanes import Lane, Model
from jaxreg._penalties.penalty import is_smooth
from jaxreg._solvers.solver import Solver
from jaxreg._solvers.splitting.lagrangian import Duals

Result = TypeVar("Result")


class Control(Module):
    """What a job asks of the solves at one grid point."""

    solver: Solver | None  # None for Newton steps
    tol: Array
    max_steps: Array
    history_length: int = static()
    is_smooth: bool = static()  # whether the penalty is
    has_null_model: bool = static()  # whether a large λ may zero coefficients exactly

    @classmethod
    def of(cls, job: Job, point: int) -> Self:
        penalty = job.penalties[point]
        atoms = [term.atom for term in penalty._terms]
        return cls(
            solver=job.data.boundary.cast(job.solver),
            tol=job.tol,
            max_steps=job.max_steps,
            history_length=job.history_length,
            is_smooth=is_smooth(penalty),
            has_null_model=not all(atom.is_smooth or atom.is_constraint for atom in atoms),
        )


class Stage(NamedTuple):
    """One solve along a path."""

    lam: Numbers  # (lanes,)
    tol: Array
    is_lead_in: (
        Array | np.bool_
    )  # whether it only finds a start for the next, and so needs no proof


class Solved(NamedTuple):
    cells: Cells
    multipliers: Duals | None = None  # of a penalty that splits, for its derivatives


@dataclasses.dataclass(frozen=True)
class Method:
    """One way to solve a batch of lanes. Its arrays have a leading axis of lanes."""

    model: Model
    lanes: Lane
    control: Control
    check: Callable[[], None]  # raises once the caller has given up

    def begin(self, coef: Array | None, lam: Numbers) -> PyTree:
        """The warm start of a path whose first λ is ``lam``: at ``coef``, or at 0."""
        return coef

    def lead_in(self, lam: Numbers) -> list[Stage]:
        """The stages that lead from 0 to a good start for ``lam``."""
        return []

    def solve(self, warm: PyTree, stage: Stage) -> tuple[PyTree, Solved]:
        """The next warm start, and the solutions."""
        raise NotImplementedError

    def scales(self) -> tuple[float, float]:
        """`Backend.scales`."""
        raise NotImplementedError


def overwhelming(dtype: np.dtype) -> float:
    """A λ that sends every penalized coefficient to 0, yet overflows nothing."""
    return math.pow(np.finfo(dtype).max, 0.4)


def along_path(
    solve: Callable[[PyTree, PyTree], tuple[PyTree, Result]], warm: PyTree, stages: PyTree
) -> Result:
    """The stacked results of solve(warm, stage), each of which gives the next ``warm``.

    Within a program this is a scan. Outside of one, each stage is a call of the same compiled
    programs, so that any number of λ shares them, and Ctrl-C is heard between two.
    """
    if under_transformation():
        return lax.scan(solve, warm, stages)[1]
    leaves, structure = jax.tree.flatten(jax.device_get(stages))
    results = []
    for stage in zip(*leaves, strict=True):
        warm, result = solve(warm, jax.tree.unflatten(structure, stage))
        results.append(jax.device_get(result))
    stacked: Result = jax.tree.map(lambda *each: np.stack(each), *results)
    return stacked
