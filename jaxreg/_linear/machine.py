"""Kernel machines: z = K·coef + intercept, under the penalty λ·½·coefᵀK·coef."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np

from jaxreg._core import checks
from jaxreg._core.status import Status
from jaxreg._kernels.ascent import Point, ascend, rescaled
from jaxreg._kernels.dual import Dual
from jaxreg._kernels.kernel import Kernel
from jaxreg._kernels.matrix import KernelMatrix
from jaxreg._linear.assembly import result_fields
from jaxreg._linear.dataset import Dataset
from jaxreg._linear.driver import Cells
from jaxreg._linear.results import Fit
from jaxreg._penalties.elementwise import is_plain_ridge
from jaxreg._penalties.penalty import Penalty

_STEPS = 100_000  # each improves one working set


def refuse_with_kernel(**options: Any) -> None:
    for name, value in options.items():
        if value is not None:
            raise ValueError(f"{name} cannot be used with a kernel")


def ridge_strength(penalty: Penalty) -> float:
    """The λ of λ·`l2`, which is the only penalty that a kernel can express."""
    strength = sum(term.strength for term in penalty._terms)
    if not (is_plain_ridge(penalty) and strength > 0):
        raise ValueError(f"with a kernel, penalty must be λ * jr.l2() for λ > 0, not {penalty}")
    return float(strength)


@dataclasses.dataclass(frozen=True)
class Machine:
    """One kernel matrix, for any number of row weights, targets and λ."""

    data: Dataset
    matrix: KernelMatrix
    fit_intercept: bool
    tol: float
    max_steps: int
    memory: float

    @classmethod
    def of(
        cls, data: Dataset, kernel: Any, fit_intercept: bool, tol: Any, max_steps: Any, memory: int
    ) -> "Machine":
        if data.boundary.traced:
            raise TypeError("a fit with a kernel cannot run under jit, grad or vmap")
        if data.loss._pieces(data.y) is None:
            raise ValueError(
                "with a kernel, loss must be squared, huber, hinge, squared_hinge, perceptron, "
                f"absolute or quantile, not {data.loss}"
            )
        data.require_finite()
        kernel = kernel if isinstance(kernel, Kernel) else Kernel(kernel)
        budget = _STEPS if max_steps is None else checks.count("max_steps", max_steps)
        with jax.enable_x64(True):  # for a user's kernel
            matrix = KernelMatrix(kernel._for(data.X, data.weights), data.X, memory)
        return cls(data, matrix, bool(fit_intercept), float(tol), budget, memory)

    def fit(self, lam: float) -> Fit:
        data = self.data
        each = [next(self.path(data.weights, t, [lam]))[0] for t in range(data.y[0].size)]
        cells = jax.tree.map(lambda *v: np.stack(v, -1) if data.y.ndim == 2 else v[0], *each)
        data.boundary.report("fit", cells.status, cells.residual, self.tol)
        fields = result_fields(data, cells, cells.level, self.matrix.basis)
        return data.boundary.export(Fit(**fields))

    def path(
        self,
        weights: np.ndarray,
        target: int,
        lams: Iterable[float],
        check: Callable[[], None] = lambda: None,
    ) -> Iterator[tuple[Cells, np.ndarray]]:
        """At each of the falling ``lams``, the solution and every row's z, less its offset."""
        point, last = Point(*np.zeros((2, len(weights)))), None
        for lam in map(float, lams):
            checks.require("with a kernel, λ", lam, lam > 0, "> 0")
            dual = self._dual(weights, target, lam)
            point = rescaled(point, last[0], dual, last[1] / lam) if last else point
            point, verdict, steps = ascend(
                dual, self.matrix, point, self.tol, self.max_steps, self.memory, check
            )
            short = Status.MAX_STEPS if steps == self.max_steps else Status.STALLED
            status = Status.CONVERGED if verdict.residual <= self.tol else short
            status = Status.DIVERGED if np.isnan(verdict.residual) else status
            numbers = point.a, verdict.intercept, lam * verdict.value, verdict.residual
            coef, level, value, residual = self.data.boundary.as_floats(numbers)
            cells = Cells(coef, level, value, residual, np.int32(status), np.int32(steps))
            yield cells, point.fitted + verdict.intercept
            last = dual, lam

    def _dual(self, weights: np.ndarray, target: int, lam: float) -> Dual:
        """A row's coefficient is −weight/λ times its slope."""
        y, offset = (v.reshape(len(v), -1)[:, target] for v in (self.data.y, self.data.offset))
        pieces = self.data.loss._pieces(y.astype(float))
        assert pieces is not None
        knot, lower, upper, softness = (np.asarray(part, float) for part in pieces)
        used = weights > 0
        reach = np.where(used, weights, 1) / lam
        bounds = np.where(used, -reach * upper, 0), np.where(used, -reach * lower, 0)
        knot = np.where(used, knot - offset, 0)
        return Dual(knot, softness / reach, *bounds, weights, self.fit_intercept)

    def largest_lam(self) -> float:
        """A λ that leaves about a tenth of a degree of freedom."""
        weights, bends = self.data.weights, []
        spread = weights @ self.matrix.diagonal
        spread -= self.fit_intercept * weights @ self.matrix.times(weights)
        for target in range(self.data.y[0].size):
            dual = self._dual(weights, target, 1.0)
            size = weights @ np.abs(dual.knot - self.fit_intercept * weights @ dual.knot)
            bends.append(1 if dual.ridge.any() or size == 0 else 1 / size)
        return float(10 * abs(spread) * max(bends)) or 1.0
