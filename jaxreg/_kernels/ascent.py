"""Solving a kernel machine's dual: steps on pairs of rows, and Newton steps once they are due."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxreg._kernels.dual import Dual, Verdict
from jaxreg._kernels.face import improve_face
from jaxreg._kernels.matrix import EXTENDED_GAIN, KernelMatrix
from jaxreg._kernels.pairs import improve_pairs, working_size


class DualPoint(NamedTuple):
    a: np.ndarray
    fitted: np.ndarray  # K·a


def rescaled(point: DualPoint, old: Dual, new: Dual, growth: float) -> DualPoint:
    """The best multiple of the last solution, for bounds that have grown by ``growth``."""
    a, fitted = point
    curvature = a @ fitted + new.ridge @ a**2
    slope = new.knot @ a - new.tube * np.abs(a).sum()
    factor = np.clip(slope / curvature, 1, growth) if curvature > 0 else growth
    scaled = np.clip(factor * a, new.lower, new.upper)
    if factor == growth:  # rounding must not take a row off its bound
        scaled = np.where(a == old.lower, new.lower, np.where(a == old.upper, new.upper, scaled))
    return DualPoint(scaled, factor * fitted)


def ascend(
    dual: Dual,
    matrix: KernelMatrix,
    point: DualPoint,
    tol: float,
    max_steps: int,
    memory: float,
    check: Callable[[], None],
    dtype: np.dtype[Any],
) -> tuple[DualPoint, Verdict, int]:
    """Improve ``point`` until it is certified in ``dtype``, or only rounding is left to remove."""
    steps, tried = 0, []

    def is_final(point: DualPoint) -> bool:
        tried.append(_certify(dual, matrix, point, tol, dtype))
        return not tried[-1][1].residual > tol or steps == max_steps

    for goal in (tol, tol / 1000):  # the second leaves nearly all of tol to rounding
        point, more = _climb(dual, matrix, point, goal, max_steps - steps, memory, check)
        steps += more
        if is_final(point):
            break
        sided = dual.on_sides(*point)
        gradient = sided.gradient(*tried[-1][0]) + sided.leaning(point.a, matrix.root)
        with matrix.threads():
            a, steps = improve_face(sided, matrix, point.a, gradient, memory), steps + 1
        if is_final(DualPoint(a, matrix.times(a))):
            break
    return *min(tried, key=lambda each: each[1].residual), steps


def _certify(
    dual: Dual, matrix: KernelMatrix, point: DualPoint, tol: float, dtype: np.dtype[Any]
) -> tuple[DualPoint, Verdict]:
    """The certificate of the answer in ``dtype``, and the point with the Ka that it rests on."""
    (a, fitted), root = point, matrix.root
    noise = dual.noise(a, root)
    verdict = dual.certify(a, fitted, root, noise)
    if verdict.residual > tol > 0:  # the free rows are the ones whose rounding counts
        free = np.flatnonzero(dual.is_free(a))
        if (precise := matrix.precise_times(free, a)) is not None:
            fitted = fitted.copy()
            fitted[free] = precise
            last_digits = np.finfo(float).eps * (np.abs(dual.knot[free]) + np.abs(precise))
            noise[free] = noise[free] * EXTENDED_GAIN + 2 * last_digits
            verdict = dual.certify(a, fitted, root, noise)
    if dtype != np.float64:
        short, intercept = a.astype(dtype).astype(float), float(dtype.type(verdict.intercept))
        lost = max(dual.value(short, matrix.times(short), intercept) - verdict.value, 0)
        share = lost / (abs(verdict.value) + lost or 1)
        verdict = verdict._replace(residual=verdict.residual + share)
    return DualPoint(a, fitted), verdict


def _climb(
    dual: Dual,
    matrix: KernelMatrix,
    point: DualPoint,
    goal: float,
    max_steps: int,
    memory: float,
    check: Callable[[], None],
) -> tuple[DualPoint, int]:
    """Step until no more than ``goal`` remains; also return the count of steps."""
    (a, fitted), steps, spent, is_fresh = point, 0, 0, False
    is_unbounded = bool(np.isinf(dual.lower).any() and (dual.lower == -dual.upper).all())
    is_unbounded &= not dual.tube
    goal = max(goal, float(np.finfo(float).eps))
    was_free = np.zeros(len(a), bool)
    while True:
        check()
        if steps == max_steps or not dual.exceeds(goal, a, fitted, matrix.root):
            if is_fresh:
                return DualPoint(a, fitted), steps
            fitted, is_fresh = matrix.times(a), True  # the updates' rounding errors add up
            continue
        sided = dual.on_sides(a, fitted)
        free, gradient = sided.is_free(a), sided.gradient(a, fitted)
        # A Newton step is due once the free rows have settled, and the pairs have cost as much.
        # Costs are in rough nanoseconds.
        count, unsettled = int(free.sum()), int(np.sum(free != was_free))
        size, cost = working_size(count, memory), count**3 / 500 + 2 * count**2 + 1e5
        with matrix.threads(count):
            if is_unbounded or spent >= cost * min(1 + unsettled, 6):
                new, spent = improve_face(sided, matrix, a, gradient, memory), 0
            else:
                new, pairs = improve_pairs(sided, matrix, a, gradient, size)
                spent += (pairs * size + len(a) * (200 + min(size, pairs))) // 2
            a, fitted, was_free = new, fitted + matrix.times(new - a), free
        steps, is_fresh = steps + 1, False
