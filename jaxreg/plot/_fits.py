"""Plots of one fit."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxreg._analysis.estimates import Inference
from jaxreg._core import checks
from jaxreg._core.labels import compare_indexes, index_of
from jaxreg._linear.assess import read_scored
from jaxreg.plot._axes import axes, of_target, place_of
from jaxreg.plot._names import SIZE, lines_in, names_of, shortened

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_Z = 1.96  # standard errors in half of a 95% interval


def coefficients(
    result: Any,
    ax: "Axes | None" = None,
    *,
    names: Sequence[Any] | None = None,
    terms: Sequence[Any] | None = None,
    target: Any = None,
    most: int = 30,
) -> "Axes":
    """A row for each coefficient, with those of one term, such as a category's levels, in a band.

    ``result`` is a fit, a cross-validation (its ``best`` fit is drawn), or the result of
    `jaxreg.inference`, whose intervals are drawn too. A coefficient of 0 is a hollow mark.

    Args:
        names: of all the coefficients; by default those of the fitted data frame.
        terms: the columns or formula terms to draw; by default all.
        target: one of several targets or classes, by its name or its position.
        most: the most rows, if so many fit. Where there are more coefficients, the terms take
            turns to show their largest non-zero ones, so that no one term crowds out the rest.

    >>> from matplotlib.figure import Figure
    >>> ax = jr.plot.coefficients(jr.fit(X, y, penalty=jr.l1()), Figure().subplots(), most=5)
    >>> [label.get_text() for label in ax.get_yticklabels()]
    ['x2', 'x3', 'x8']
    """
    table = getattr(result, "inference", None) or getattr(result, "best", result)
    fit = getattr(table, "fit", table)
    if hasattr(fit, "axes") or not hasattr(fit, "coef"):
        raise TypeError("coefficients draws one fit of a linear model, such as path.at(lam)")
    place = place_of(target, fit)
    # In an inference, other classes are compared with the first, which has no interval.
    padding = [(0, 0), *[(len(fit.coef.T) - len(table.coef.T), 0)] * fit._has_outputs]
    coef = of_target(np.pad(table.coef, padding), place)
    names = names_of(len(coef), names, fit.feature_names)
    sources = fit.terms or names
    if unknown := [term for term in terms or () if term not in sources]:
        raise ValueError(f"no such terms: {checks.listing(unknown)}")
    wanted = [j for j, term in enumerate(sources) if terms is None or term in terms]
    rows = _taking_turns(wanted, coef, sources, checks.count("most", most))
    ax = axes(ax, height=1.4 + 0.24 * len(rows))
    rows = _taking_turns(wanted, coef, sources, min(most, lines_in(ax)))
    heights, values = np.arange(len(rows)), coef[rows]
    bands = np.cumsum([0] + [sources[a] != sources[b] for a, b in pairwise(rows)])[: len(rows)]
    for band in np.unique(bands)[::2]:
        top, bottom = heights[bands == band][[0, -1]]
        ax.axhspan(top - 0.5, bottom + 0.5, color="0.94", linewidth=0, zorder=0)
    ax.axvline(0, color="0.5", linewidth=0.8, zorder=1)
    lower, upper = np.zeros(len(rows)), values
    if isinstance(table, Inference):
        ends = (np.pad(end, padding) for end in (table.lower, table.upper))
        lower, upper = (of_target(end, place)[rows] for end in ends)
    ax.hlines(heights, lower, upper, color="C0", linewidth=1, zorder=2)
    fills = ["C0" if value else "white" for value in values]
    ax.scatter(values, heights, s=20, facecolors=fills, edgecolors="C0", zorder=3)
    labels = [shortened(ax, names[j]) for j in rows]
    ax.set_yticks(heights, labels, fontsize=SIZE, parse_math=False)
    ax.set_ylim(max(len(rows), 1) - 0.5, -0.5)
    share = f" ({len(rows):,} of {len(wanted):,} shown)" if len(rows) < len(wanted) else ""
    ax.set_xlabel(f"coefficient{share}")
    return ax


def _taking_turns(
    wanted: list[int], coef: np.ndarray, sources: Sequence[Any], most: int
) -> list[int]:
    """All of ``wanted`` if they fit; else each term's largest, then each term's second, and on."""
    if len(wanted) <= most:
        return wanted
    taken: Counter[Any] = Counter()
    turns = {}
    for j in sorted((j for j in wanted if coef[j]), key=lambda j: -abs(coef[j])):
        turns[j] = taken[sources[j]]
        taken[sources[j]] += 1
    return sorted(sorted(turns, key=turns.__getitem__)[:most])


def calibration(
    cv: Any,
    y: Any,
    ax: "Axes | None" = None,
    *,
    sample_weight: Any = None,
    lam: str = "min",
    bins: int = 10,
    target: Any = None,
) -> "Axes":
    """The observed mean of y against its held-out prediction. A good model lies on the diagonal.

    The rows are sorted by prediction, and cut into ``bins`` of about equal weight. Each bin has a
    95% interval for its observed mean. For a classifier, y is whether a row is in the class.

    Args:
        cv: the result of `jaxreg.cross_validate` with ``keep=True``.
        y, sample_weight: as they were given to it.
        lam: ``"min"`` or ``"1se"``.
        target: one of several targets or classes, by its name or its position.

    >>> from matplotlib.figure import Figure
    >>> ax = jr.plot.calibration(jr.cross_validate(X, y, keep=True), y, Figure().subplots())
    >>> len(ax.lines[0].get_xdata())
    10
    """
    predicted, loss = np.asarray(cv.held_out_mean(lam)), cv.best.loss
    if loss._couples_rows or loss.outputs is not None:
        raise ValueError(f"calibration needs a loss that predicts the mean of y, not {loss}")
    if len(y) != len(predicted):
        raise ValueError(f"y has {len(y)} rows, but {len(predicted)} were cross-validated")
    compare_indexes({"y": index_of(y), "sample_weight": index_of(sample_weight)})
    shape = len(y), *cv.best.coef.shape[1:]
    data = read_scored(loss, cv.best._output_names, shape, y, sample_weight, None, cv.best._classes)
    weights = np.broadcast_to(np.asarray(data.entry_weights).T, predicted.T.shape).T
    place = place_of(target, cv.best)
    predicted, observed, weights = (
        of_target(np.asarray(values), place) for values in (predicted, data.y, weights)
    )
    kept = np.isfinite(predicted) & (weights > 0)
    predicted, observed, weights = predicted[kept], observed[kept], weights[kept]
    shares = np.linspace(0, 1, checks.count("bins", bins) + 1)[1:-1]
    edges = np.quantile(predicted, shares, weights=weights, method="inverted_cdf")
    _, member = np.unique(np.searchsorted(edges, predicted), return_inverse=True)
    weights = weights / np.bincount(member, weights)[member]
    expected, mean = (np.bincount(member, weights * values) for values in (predicted, observed))
    se = np.sqrt(np.bincount(member, (weights * (observed - mean[member])) ** 2))
    ax = axes(ax)
    ax.errorbar(expected, mean, _Z * se, fmt="o", markersize=4, ecolor="0.6", zorder=3)
    ax.axline((expected[0], expected[0]), slope=1, color="black", linestyle=":", linewidth=1)
    ax.set(xlabel="held-out prediction", ylabel="observed mean, 95% interval")
    return ax


def history(
    result: Any, ax: "Axes | None" = None, *, what: str = "residual", label: str | None = None
) -> "Axes":
    """The ``"residual"``, ``"objective"``, ``"norm"`` or ``"monitor"`` at each step of a solve."""
    log = getattr(result, "history", result)
    if log is None:
        raise ValueError("the result has no history; solve with history=True")
    recorded = [name for name, series in vars(log).items() if series is not None]
    if what not in recorded:
        raise ValueError(f"what must be one of {recorded}, not {what!r}")
    ax, parts = axes(ax), jax.tree.leaves_with_path(getattr(log, what))
    for place, series in parts:
        name = f"{label or ''} {jax.tree_util.keystr(place, simple=True, separator='.')}".strip()
        ax.plot(np.asarray(series), label=name or None)
    ax.set(xlabel="step", ylabel=what, yscale="log" if what == "residual" else "linear")
    for text in ax.legend().get_texts() if label or len(parts) > 1 else ():
        text.set_parse_math(False)
    return ax
