"""Kernel machines: z = K·coef + intercept, under the penalty λ·½·coefᵀK·coef."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxreg._backend import Backend, Cells, Job, Paths, Task, grid_of, pieces
from jaxreg._core import checks
from jaxreg._core.status import Status
from jaxreg._kernels.ascent import DualPoint, ascend, rescaled
from jaxreg._kernels.dual import Dual
from jaxreg._kernels.kernel import Kernel
from jaxreg._kernels.matrix import KernelMatrix
from jaxreg._penalties.elementwise import is_plain_ridge
from jaxreg._penalties.penalty import Penalty


def refuse_with_kernel(**options: Any) -> None:
    for name, value in options.items():
        if value is not None:
            raise ValueError(f"{name} cannot be used with a kernel")


def _strength(penalty: Penalty) -> float:
    """The λ of λ·`l2`, which is the only penalty that a kernel can express."""
    strength = sum(term.strength for term in penalty._terms)
    if not (is_plain_ridge(penalty) and strength > 0):
        raise ValueError(f"with a kernel, penalty must be λ * jr.l2() for λ > 0, not {penalty}")
    return float(strength)


class KernelBackend(Backend):
    """One kernel matrix serves all splits, targets and λ. A split is a vector of dual bounds."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        data = job.data
        refuse_with_kernel(start=job.start, standardize=job.standardize or None)
        if data.is_shared:
            raise ValueError("a kernel needs all the rows in one process; use jax.local_devices()")
        self._strengths = [_strength(penalty) for penalty in job.penalties]
        if data.loss._is_joint or data.loss._pieces(data.y) is None:
            raise ValueError(
                "with a kernel, loss must be squared, huber, hinge, squared_hinge, perceptron, "
                f"absolute, quantile, epsilon_insensitive or its square, not {data.loss}"
            )
        data.require_finite()
        kernel = job.kernel if isinstance(job.kernel, Kernel) else Kernel(job.kernel)
        X = np.asarray(data.X) if data.is_dense else data.X.tocsr()
        is_shared = len(self.tasks()) * len(job.penalties) > 1
        # One fit uses most rows only twice, which does not repay the storing of cheap ones.
        is_lone = not is_shared and job.n_lams == 1
        memory = 0 if is_lone and kernel._is_cheap(X) else job.resources.memory
        with jax.enable_x64(True):  # for a user's kernel
            kernel = kernel._for(X, data.weights)
            self.matrix = KernelMatrix(kernel, X, memory, is_shared)
        self.basis = self.matrix.basis

    def tasks(self) -> list[Task]:
        return grid_of(pieces(range(len(self.job.splits)), 1), pieces(self.job.targets, 1))

    def scales(self, point: int) -> tuple[float, float]:
        job, weights, curvatures = self.job, self.job.data.weights, []
        spread = weights @ self.matrix.diagonal
        spread -= job.fit_intercept * weights @ self.matrix.times(weights)
        for target in job.targets:
            dual = self._dual(weights, target, 1.0)
            size = weights @ np.abs(dual.knot - job.fit_intercept * weights @ dual.knot)
            curvatures.append(1 if dual.ridge.any() or size == 0 else 1 / size)
            if dual.ridge.any():  # as it then has for every target
                break
        return 0.0, (float(10 * abs(spread) * max(curvatures)) or 1.0) / self._strengths[point]

    def solve(self, task: Task, point: int, lams: np.ndarray) -> Iterator[Paths]:
        return (self._path(task.splits[0], each, point, lams) for each in pieces(task.targets, 1))

    def _path(self, index: int, target: range, point: int, lams: np.ndarray) -> Paths:
        job, split = self.job, self.job.splits[index]
        weights, tol, path = split.weights(job.data, target[0]), float(job.tol), []
        limits = tol, int(job.max_steps), job.resources.memory, job.workers.check
        dtype = job.data.boundary.dtype
        at, last = DualPoint(*np.zeros((2, len(weights)))), None
        for lam in map(float, lams * self._strengths[point]):
            checks.require("with a kernel, λ", lam, lam > 0, "> 0")
            dual = self._dual(weights, target[0], lam)
            at = rescaled(at, last[0], dual, last[1] / lam) if last else at
            with jax.enable_x64(True):
                at, verdict, steps = ascend(dual, self.matrix, at, *limits, dtype)
            short = Status.MAX_STEPS if steps == job.max_steps else Status.STALLED
            status = Status.CONVERGED if verdict.residual <= tol else short
            status = Status.DIVERGED if np.isnan(verdict.residual) else status
            numbers = at.a, verdict.intercept, lam * verdict.value, verdict.residual
            z = None if split.test is None else at.fitted[split.test] + verdict.intercept
            path.append((Cells(*numbers, np.int32(status), np.int32(steps)), z))
            job.workers.advance(1)
            last = dual, lam
        axis = (..., None) if job.n_targets else ...
        cells, z = jax.tree.map(lambda *values: np.stack(values)[axis], *path)
        return Paths(index, target, cells, predictor=z)

    def _dual(self, weights: np.ndarray, target: int, lam: float) -> Dual:
        """A row's coefficient is −weight/λ times its slope."""
        data = self.job.data
        y, offset = (v.reshape(len(v), -1)[:, target] for v in (data.y, data.offset))
        pieces = data.loss._pieces(y.astype(float))
        assert pieces is not None
        knot, lower, upper, softness = (np.asarray(part, float) for part in pieces[:4])
        used = weights > 0
        reach = np.where(used, weights, 1) / lam
        bounds = np.where(used, -reach * upper, 0), np.where(used, -reach * lower, 0)
        knot = np.where(used, knot - offset, 0)
        tube = float(pieces.tube or 0)
        return Dual(knot, softness / reach, *bounds, weights, bool(self.job.fit_intercept), tube)
