"""The native engine, called back from a program that has the JAX engine's derivatives."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jaxreg._backend import Cells, Job, PureBackend, Solutions
from jaxreg._core.boundary import Boundary
from jaxreg._core.callbacks import on_host
from jaxreg._core.exporting import unless_exported
from jaxreg._core.module import PyTree
from jaxreg._core.precise import uncentred
from jaxreg._core.status import Status
from jaxreg._linear.problem import check_penalty, settings_of
from jaxreg._newton.traced import Program, solve_program
from jaxreg._penalties.penalty import Penalty

_ARRAYS: tuple[str, ...] = (
    "X",
    "y",
    "offset",
    "loss",
    "weights",
    "target_weights",
)  # which may be traced


class CalledBackend(PureBackend):
    """For one split. An exported program cannot call back, and gets the JAX engine."""

    def __init__(self, job: Job, solve_lone: Callable[..., Any]) -> None:
        super().__init__(job)
        self._solve_lone = solve_lone

    def solve_all(self, lams: Array) -> Solutions:
        job = self.job
        data = job.data
        program = Program.of(job, by_gram=False)
        arrays = data.boundary.as_floats({name: getattr(data, name) for name in _ARRAYS})
        failed = _failed(job)
        # The callback outlives the trace, so it must keep none of its tracers.
        solve_lone = self._solve_lone
        boundary = Boundary(data.boundary.dtype, on_host=True, traced=False)
        unknown: dict[str, Any] = dict.fromkeys(_ARRAYS)
        blank = dataclasses.replace(data, **unknown, boundary=boundary, is_mapped=False)
        settings = dataclasses.replace(settings_of(job), tol=None)

        def solve(
            arrays: PyTree, penalty: Penalty, lams: np.ndarray, tol: float, start: np.ndarray | None
        ) -> Any:
            arrays |= jax.tree.map(lambda v: v.astype(float), {k: arrays[k] for k in _ARRAYS[-2:]})
            own = dataclasses.replace(blank, **arrays)
            # Traced numbers were never checked, and an error here would end the whole program.
            try:
                resolved = check_penalty(own, penalty, settings.standardize)
                numbers = jax.tree.leaves((resolved, own.weights, own.loss, lams))
                if any(np.isnan(each).any() for each in numbers):
                    return failed
                exact = dataclasses.replace(settings, tol=tol)
                return solve_lone(own, penalty, exact, lams, start).cells
            except ValueError:
                return failed

        def natively(centre: Array, *arguments: PyTree) -> Cells:
            cells: Cells = on_host(solve, failed, *arguments)
            cells = cells._replace(level=uncentred(cells.level, -centre, cells.coef, 1))
            return cells.map(lambda values: values[None])

        native = Partial(
            natively, program.model.centre, arrays, job.penalties[0], lams, job.tol, job.start
        )
        known = unless_exported(native, Partial(_portably, program, lams))
        found: Solutions = solve_program(program, lams, known)
        return found


def _portably(program: Program, lams: Array) -> Cells:
    with jax.default_matmul_precision("highest"):  # an exported program may run on any device
        cells: Cells = solve_program(program, lams).cells
    return cells


def _failed(job: Job) -> Cells:
    data = job.data
    dtype = data.boundary.dtype
    each = job.n_lams, *job.target_axis
    return Cells(
        coef=np.full((job.n_lams, data.X.shape[1], *data.outputs), np.nan, dtype),
        level=np.full((job.n_lams, *data.outputs), np.nan, dtype),
        value=np.full(each, np.nan, dtype),
        residual=np.full(each, np.nan, dtype),
        status=np.full(each, Status.DIVERGED, np.int32),
        steps=np.zeros(each, np.int32),
    )
