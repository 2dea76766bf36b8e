"""The columns of ``s(x)`` and ``te(a, b)``: cubic regression splines, and their products.

A spline is fixed by its values at k knots. Its basis is the constant, the straight line, and the
eigenvectors of ∫f″², with x rescaled to run from 0 to 1. So that penalty is a weighted ridge, for a
product of splines too, and every solver of ridge serves it (Demmler and Reinsch, 1975).

What is learnt is kept as dictionaries of arrays, which a file can hold.
"""

import functools
import math
from typing import Any, TypedDict

import numpy as np
import scipy.linalg
import scipy.sparse

from jaxreg._core import checks
from jaxreg._core.resources import require_room

SMOOTHS = {"s": 10, "te": 5}  # the knots for each variable, by default
_FEWEST_KNOTS = 3
_MOST_KNOTS = 2000


class Margin(TypedDict):
    """The m functions of one variable."""

    knots: np.ndarray  # (k,)
    is_cyclic: bool
    values: np.ndarray  # (k, m), at the knots
    curvatures: np.ndarray  # (k, m): their second derivatives there
    roughness: np.ndarray  # (m,): ∫f″²


def smooth_columns(
    function: str, variables: list[np.ndarray], options: dict[str, Any], state: dict[str, Any]
) -> np.ndarray:
    """(rows, columns). The first is constant, and the others sum to 0 over the training rows.

    The first call learns the knots and the means, and leaves them in ``state``.
    """
    if not all(np.isfinite(x).all() for x in variables):
        raise ValueError("its variable is NaN or infinite in some rows")
    if not state:
        settings = _for_each_variable(function, len(variables), options)
        state["margins"] = [_margin(x, **own) for x, own in zip(variables, settings, strict=True)]
    margins = state["margins"]
    width = math.prod(len(margin["roughness"]) for margin in margins)
    require_room("its columns", len(variables[0]) * width, float, "lower k")
    columns = functools.reduce(_row_products, map(_evaluate, margins, variables))
    if "centre" not in state:
        state["centre"] = np.append(0, columns.mean(axis=0)[1:])
    columns -= state["centre"]
    return columns


def roughness_of(state: dict[str, Any]) -> np.ndarray:
    """(variables, columns): each column's ∫f″² along each variable."""
    grids = np.meshgrid(*(margin["roughness"] for margin in state["margins"]), indexing="ij")
    return np.reshape(grids, (len(grids), -1))


def control_points(margin: Margin) -> np.ndarray:
    """(points, m): those of its Bézier curves. A spline rises if they do, and varies no more."""
    values = margin["values"]
    curvatures = margin["curvatures"]
    squares = np.square(np.diff(margin["knots"]) / np.ptp(margin["knots"]))[:, None] / 6

    def blend(share: float) -> np.ndarray:
        between = (1 - share) * values[:-1] + share * values[1:]
        return np.asarray(
            between - squares * ((1 - share) * curvatures[:-1] + share * curvatures[1:])
        )

    inner = np.stack([blend(1 / 3), blend(2 / 3)], axis=1).reshape(-1, values.shape[1])
    return np.vstack([values[0], inner, values[-1]])


def _for_each_variable(function: str, count: int, options: dict[str, Any]) -> list[dict[str, Any]]:
    if function == "s" and count != 1:
        raise ValueError("s takes one variable, and options by name; for several write te(a, b)")
    if function == "te" and count < 2:
        raise ValueError("te takes two variables or more; for one write s(x)")
    given = {"k": SMOOTHS[function], "cyclic": False, "lower_bound": None, "upper_bound": None}
    if unknown := options.keys() - given.keys():
        raise ValueError(f"{function} takes by, {', '.join(given)}, but no {unknown.pop()}")
    lists = {k: v if isinstance(v, list) else [v] * count for k, v in (given | options).items()}
    for name, values in lists.items():
        if len(values) != count:
            raise ValueError(f"{name} must be one value, or a list with one for each variable")
    return [{name: values[j] for name, values in lists.items()} for j in range(count)]


def _margin(
    x: np.ndarray, k: int, cyclic: bool, lower_bound: float | None, upper_bound: float | None
) -> Margin:
    if not isinstance(cyclic, bool):
        raise ValueError(f"cyclic must be True or False, not {cyclic!r}")
    knots = _knots(x, checks.count("k", k, _FEWEST_KNOTS), cyclic, lower_bound, upper_bound)
    widths = np.diff(knots) / np.ptp(knots)
    # From the free numbers to those at the knots. A natural spline is straight at its ends.
    to_values = np.eye(k - 1)[np.arange(k) % (k - 1)] if cyclic else np.eye(k)
    to_curvatures = to_values if cyclic else to_values[:, 1:-1]
    # f″ is linear between the knots, and f′ has no jumps.
    sums = np.eye(k)[:-1] + np.eye(k)[1:]
    overlaps = (sums.T * widths) @ sums / 6 + np.diag(widths @ sums) / 6
    factor = np.linalg.cholesky(to_curvatures.T @ overlaps @ to_curvatures)
    jumps = -np.diff(to_curvatures, axis=0).T @ (np.diff(to_values, axis=0) / widths[:, None])
    root = scipy.linalg.solve_triangular(factor, jumps, lower=True)  # ∫f″² = ‖root·values‖²

    size = to_values.shape[1]
    flat = np.vander(np.append(0, widths.cumsum())[:size], 2 - cyclic, increasing=True)
    straight, curved = np.split(np.linalg.qr(flat, mode="complete")[0], [flat.shape[1]], axis=1)
    turn = np.linalg.svd(root @ curved, full_matrices=False)[2][::-1].T
    basis = np.hstack([straight, curved @ turn]) * size**0.5
    basis *= np.where(basis[-1] < 0, -1, 1)
    roots = root @ basis
    roots[:, : flat.shape[1]] = 0
    curvatures = to_curvatures @ scipy.linalg.solve_triangular(factor.T, roots)
    return Margin(
        knots=knots,
        is_cyclic=cyclic,
        values=to_values @ basis,
        curvatures=curvatures,
        roughness=np.square(roots).sum(axis=0),
    )


def _knots(
    x: np.ndarray, k: int, cyclic: bool, lower: float | None, upper: float | None
) -> np.ndarray:
    """At even quantiles of the distinct values, from one bound to the other."""
    if k > _MOST_KNOTS:
        raise ValueError(f"k may be at most {_MOST_KNOTS:,}, not {k:,}")
    if not cyclic and (lower, upper) != (None, None):
        raise ValueError("lower_bound and upper_bound set the period, so they need cyclic=True")
    first = x.min() if lower is None else float(lower)
    last = x.max() if upper is None else float(upper)
    if (lower, upper) != (None, None) and not -np.inf < first < last < np.inf:
        raise ValueError(f"lower_bound must be below upper_bound, not {first:g} and {last:g}")
    if cyclic and first < last:
        x = np.append(first + (x - first) % (last - first), [first, last])
    ordered = np.sort(x)
    is_new = np.diff(ordered, prepend=-np.inf) > 0
    distinct = ordered[is_new]
    if (count := len(distinct)) < k:
        remedy = f"Give k={count} or less" if count >= _FEWEST_KNOTS else "Use it with no smooth"
        raise ValueError(
            f"k={k} needs as many distinct values, but its variable has only {count}. {remedy}, "
            "or make it a category"
        )
    return np.asarray(np.interp(np.linspace(0, count - 1, k), np.arange(count), distinct))


def _evaluate(margin: Margin, x: np.ndarray) -> np.ndarray:
    """(rows, m). Beyond the knots, a spline goes on as a straight line, or repeats."""
    knots = margin["knots"]
    span = np.ptp(knots)
    x = knots[0] + (x - knots[0]) % span if margin["is_cyclic"] else x
    cell = np.searchsorted(knots[1:-1], x).astype(np.int32)
    width = np.diff(knots)[cell]
    after = (x - knots[cell]) / width
    scale = np.square(width / span) / 6

    def cubic(t: np.ndarray) -> np.ndarray:
        inside = t.clip(0, 1)
        return np.asarray(scale * (inside * inside * (3 * t - 2 * inside) - t))

    weights = np.stack([1 - after, cubic(1 - after), after, cubic(after)], axis=1)
    places = 2 * cell[:, None] + np.arange(4, dtype=np.int32)
    table = np.hstack([margin["values"], margin["curvatures"]]).reshape(2 * len(knots), -1)
    entries = weights.ravel(), places.ravel(), np.arange(0, weights.size + 1, 4)
    return np.asarray(scipy.sparse.csr_array(entries, (len(x), len(table))) @ table)


def _row_products(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.reshape(first[:, :, None] * second[:, None], (len(first), -1))
