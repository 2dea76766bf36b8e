"""Ridge on dense data: one decomposition per split serves every λ and every target."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxreg._backend import Backend, Cells, Job, Paths, Task, pieces
from jaxreg._core.arrays import epsilon, namespace
from jaxreg._core.status import Status
from jaxreg._designs.fold_moments import FoldMoments
from jaxreg._designs.system import System
from jaxreg._linear.spectrum import Spectrum, centred_rows, solve_by_rows, status_of

_MOST_TARGETS = 512
_compiled_by_rows = jax.jit(solve_by_rows)


class RidgeBackend(Backend):
    """It tries a Gram matrix if ``is_quick``, then the rows, and last the ``fallback``."""

    def __init__(self, job: Job, fallback: Callable[[], Backend], is_quick: bool) -> None:
        super().__init__(job)
        rows, features = job.data.X.shape
        self._fallback, self._is_quick = fallback, is_quick
        self._has_rows = not (job.data.is_shared or job.data.streams(job.resources.memory))
        self._moments = FoldMoments(job) if is_quick and features <= max(rows, 64) else None
        if self._moments is None:
            job.data.require_finite()

    def computing(self) -> contextlib.AbstractContextManager[Any]:
        on_device = self.job.resources.by_products
        return self.job.data.boundary.computing() if on_device else np.errstate(all="ignore")

    def tasks(self) -> list[Task]:
        job = self.job
        # Each share of the targets repeats the decomposition, so only large ones are worth it.
        # A refit has its coefficients to form, which takes far longer than a fold's scores.
        return [
            Task(range(s, s + 1), targets)
            for s, split in enumerate(job.splits)
            for shares in [job.shares if split.test is None else -(-job.shares // len(job.splits))]
            for targets in pieces(job.targets, max(-(-len(job.targets) // shares), _MOST_TARGETS))
        ]

    def scales(self, point: int) -> tuple[float, float]:
        if self._moments:
            trace = self._moments.system(0).scaled().xx.trace()
        else:
            trace = float((centred_rows(*self._rows(0, range(1)), *self._flags)[0] ** 2).sum())
        strength = self._strength(point)
        return 0.0, 10 * trace / strength if strength else 0.0

    def solve(self, task: Task, point: int, lams: np.ndarray) -> Iterator[Paths]:
        job, split = self.job, task.splits[0]
        strengths = self._placed(lams * self._strength(point))
        quick = self._quick(split, task.targets, strengths) if self._is_quick else None
        for paths in quick or self._by_rows(split, task.targets, strengths):
            if job.tol == 0 or np.all(paths.cells.status == Status.CONVERGED):
                job.workers.advance(paths.cells.status.size)
                yield paths
            else:
                with (fallback := self._fallback()).computing():
                    yield from fallback.solve(Task(task.splits, paths.targets), point, lams)

    def _quick(self, split: int, targets: range, lams: Any) -> Iterator[Paths] | None:
        """None where the Gram matrix has too few digits, and the rows can do better."""
        if self._moments:
            system = self._moments.system(split).of_targets(slice(targets.start, targets.stop))
            system = self._placed(system)
            spectrum = Spectrum.of_gram(system.scaled())
        else:
            A, B, system = centred_rows(*self._rows(split, targets), *self._flags)
            spectrum = Spectrum.of_wide(A, B)
        is_accurate = spectrum.error(lams).max() <= epsilon(lams) ** 0.5
        is_accurate &= spectrum.certify(lams, 0, self.job.tol)[1].max() <= self.job.tol
        if self._has_rows and not is_accurate:
            return None
        return self._paths(split, targets, lams, system, spectrum)

    def _paths(
        self, split: int, targets: range, lams: Any, system: System, whole: Spectrum
    ) -> Iterator[Paths]:
        job, xp, V = self.job, namespace(lams), whole.V / system.scale[:, None]
        test = system.test and system.test.in_basis(V)
        # Small parts reuse their memory, and new pages would cost as much as the products.
        most = _MOST_TARGETS if test else max(2**20 // (len(lams) * len(V)), 32)
        for part in pieces(targets, job.fitting(2 * len(lams) * len(V), most)):
            job.workers.check()
            own = slice(part.start - targets.start, part.stop - targets.start)
            spectrum = whole._replace(
                V=V, projected=whole.projected[:, own], total=whole.total[own]
            )
            gains = spectrum.gains(lams)
            level = system.level[own] - (gains * (system.rest @ V)) @ spectrum.projected
            intercept = level - (gains * (system.centre @ V)) @ spectrum.projected
            value, residual = spectrum.certify(lams, intercept, job.tol)
            status = status_of(residual, job.tol)
            cells = Cells(None, None, value, residual, status, xp.zeros_like(status))
            error = test and spectrum.squared_errors(test.of_targets(own), lams)
            if error is None or xp.isnan(error).any():
                cells = cells._replace(coef=spectrum.coef(lams), level=level)
            yield Paths.of_targets(job, split, part, cells, system.centre, error)

    def _by_rows(self, split: int, targets: range, lams: Any) -> Iterator[Paths]:
        solve = _compiled_by_rows if self.job.resources.by_products else solve_by_rows
        cells, _ = solve(*self._rows(split, targets), lams, *self._flags, self.job.tol)
        yield Paths.of_targets(self.job, split, targets, cells, None)

    def _rows(self, split: int, targets: range) -> tuple[Any, Any, Any]:
        data, own = self.job.data, slice(targets.start, targets.stop)
        y, offset = (values.reshape(len(values), -1)[:, own] for values in (data.y, data.offset))
        Y = np.subtract(y, offset, dtype=float)
        X, Y, weights = self._placed((data.X, Y, self.job.splits[split].weights(data)))
        return X, Y, weights

    def _placed(self, tree: Any) -> Any:
        """On the device in the data's precision, or else on the host in float64."""
        if self.job.resources.by_products:
            return jax.tree.map(jax.numpy.asarray, self.job.data.boundary.as_floats(tree))
        return jax.tree.map(lambda values: np.asarray(values, float), tree)

    def _strength(self, point: int) -> float:
        return sum(float(term.strength) for term in self.job.penalties[point]._terms)

    @property
    def _flags(self) -> tuple[Any, Any]:
        return np.bool_(self.job.fit_intercept), np.bool_(self.job.standardize)
