"""The native engine, called back from a program that has the JAX engine's derivatives."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxreg._backend import Cells, Engine, Job, PureBackend, Solutions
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
_NO_EXPORT = "an exported program cannot call method='coordinates' back; use method='auto'"


class CalledBackend(PureBackend):
    """For one split."""

    @property
    def engine(self) -> Engine:
        return Engine.NATIVE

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

        tol = unless_exported(jax.lax.stop_gradient(job.tol), _NO_EXPORT)
        given = arrays, job.penalties[0], lams, tol, job.start
        cells = on_host(solve, failed, *jax.lax.stop_gradient(given))
        level = uncentred(cells.level, -jax.lax.stop_gradient(program.model.centre), cells.coef, 1)
        cells = cells._replace(level=level).map(lambda values: values[None])
        found: Solutions = solve_program(program, lams, cells)
        return found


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
