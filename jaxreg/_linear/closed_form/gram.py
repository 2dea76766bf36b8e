"""Ridge on tall data, from the eigenvectors of each split's Gram matrix. X is read once."""

import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxreg._backend import Backend, Job, Paths, pieces
from jaxreg._core.arrays import divide, epsilon, namespace, sqrt
from jaxreg._designs.fold_moments import FoldMoments
from jaxreg._designs.system import HeldOut, System, unless_cancelled
from jaxreg._linear.closed_form.backend import MOST_TARGETS, RidgeBackend, of_targets
from jaxreg._linear.closed_form.spectrum import Spectrum, coefficients, gains_of, summed

_CACHED = 2**20  # coefficients formed at once: new pages would cost as much as the products


class GramRidgeBackend(RidgeBackend):
    def __init__(self, job: Job, fallback: Callable[[], Backend]) -> None:
        super().__init__(job, fallback)
        self._moments = FoldMoments(job)
        self._whole: tuple[System, Spectrum] | None = None  # which several tasks share
        self._lock = threading.Lock()

    def _trace(self) -> float:
        system = self._moments.system(0)
        return float(system.train.xx.diagonal() @ system.scale**-2.0)

    def _decompose(self, split: int) -> tuple[System, Spectrum]:
        """The split's system, and its spectrum with V in the data's units."""
        system = self._placed(self._moments.system(split))
        scale = system.scale[:, None]
        spectrum = Spectrum.of_gram(system.train.xx / scale / scale.T)
        return system, spectrum._replace(V=spectrum.V / scale)

    def _paths(self, split: int, targets: range, lams: Any) -> Iterator[Paths]:
        job = self.job
        if split:
            whole, spectrum = self._decompose(split)
        else:
            with self._lock:
                whole, spectrum = self._whole = self._whole or self._decompose(0)
        least = of_targets(lams, targets).min(keepdims=True)
        if job.is_held and not spectrum.error(least).max() <= epsilon(lams) ** 0.5:
            return  # a factorization of the rows has more digits
        V = spectrum.V
        size = len(lams) * len(spectrum.V)
        errors = whole.test and _SquaredErrors(spectrum, whole.test)
        most = MOST_TARGETS // 2 if errors else max(_CACHED // size, 32)
        for part in pieces(targets, self._width(2 * size, most)):
            system = whole.of_targets(slice(part.start, part.stop))
            own = of_targets(lams, part)
            projected = V.T @ system.train.yx.T
            gains = gains_of(spectrum.values, own)
            total = system.train.yy
            error = errors and system.test and errors.of(system.test, gains, projected, total)
            coef = None
            level = None
            intercept = 0
            if error is None or np.isnan(np.asarray(error)).any():
                coef = coefficients(V, gains, projected)
                level = system.level - system.rest @ coef
                intercept = level - system.centre @ coef
            value, residual = spectrum.certify(own, projected, total, intercept, job.tol)
            cells = self._cells(value, residual)._replace(coef=coef, level=level)
            yield Paths.of_targets(job, split, part, cells, system.centre, error)


class _SquaredErrors:
    """Held-out errors at the cost of two λ, however many there are.

    The gains are gᵢ = 1/(valuesᵢ + λ). So gᵢgⱼ = (gᵢ − gⱼ)/(valuesⱼ − valuesᵢ), or, for values that
    are nearly equal, (gᵢ² + gⱼ²)/2. Either way, the sum over j no longer depends on λ.
    """

    def __init__(self, spectrum: Spectrum, test: HeldOut) -> None:
        V = spectrum.V
        values = spectrum.values
        xp = namespace(spectrum.V)
        xx = V.T @ test.products.xx @ V
        apart = values - values[:, None]
        is_near = abs(apart) <= epsilon(values) ** 0.4 * xp.maximum(values, values[:, None])
        is_diagonal = xp is np and np.count_nonzero(is_near) == len(values)  # as it mostly is
        self._near = xx.diagonal()[:, None] if is_diagonal else xp.where(is_near, xx, 0)
        self._far = xp.where(is_near, 0, divide(xx, apart))
        # By Cauchy and Schwarz, the terms of far·projected sum to at most √(reach·total).
        self._reach = (self._far**2 @ values)[:, None, None]
        self._V = V
        self._shift = (test.dx @ V)[:, None, None]

    def of(self, test: HeldOut, gains: Any, projected: Any, total: Any) -> Any:
        """Of shape (λ, targets), and NaN where too many digits cancel."""
        _, yx, yy = test.products
        squares = projected**2
        near = self._near
        near = near * squares if near.shape[1] == 1 else projected * (near @ projected)
        far = self._far @ projected
        far -= self._V.T @ yx.T
        far *= projected
        quadratic = summed(gains**2, near)
        shift = summed(gains * self._shift, projected)
        error = yy + quadratic + 2 * summed(gains, far) + (test.dy - shift) ** 2
        size = sqrt(summed(gains**2 * self._reach, squares) * total)
        return unless_cancelled(error, yy + abs(quadratic) + size)
