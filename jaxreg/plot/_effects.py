"""The terms of an additive model."""

import math
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxreg._analysis.estimates import Inference
from jaxreg._core import checks
from jaxreg._core.labels import places_by_label
from jaxreg._data.columns import Category, Frame
from jaxreg._data.expressions import columns_of
from jaxreg._linear.results import Fit
from jaxreg._linear.tables import feature_labels
from jaxreg.plot._axes import of_target, place_of
from jaxreg.plot._names import SIZE, shortened

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_PANELS = 36
_MOST_LEVELS = 30  # that are named along an axis
_MOST_CURVES = 10  # that are named in a legend
_POINTS = 2000  # of a curve or a surface
_ACROSS = 3
_TITLE = 36  # characters in a line
_INCHES = 3.2, 2.6  # of a panel


class _Panel(NamedTuple):
    """One term at some rows, in the order of its variables."""

    numbers: dict[Any, np.ndarray]
    groups: Category  # of its categories together
    effect: np.ndarray
    margin: np.ndarray | None  # half of each interval


def effects(
    result: Any,
    X: Any,
    axes: "Sequence[Axes] | None" = None,
    *,
    terms: Sequence[Any] | None = None,
    target: Any = None,
) -> "list[Axes]":
    """A panel for each term, with its part of the linear predictor at the rows of X.

    A term of one variable is a curve, with one for each level of a category that multiplies it. A
    category is a point for each level, and a term of two variables is a map. Curves and points have
    their intervals if ``result`` comes from `jaxreg.inference`, or from `jaxreg.tune` with
    ``score="reml"``. It may also be a fit or a cross-validation.

    Args:
        axes: one for each term; by default those of a new figure.
        terms: the names of the terms to draw; by default all.
        target: one of several targets or classes, by its name or its position.

    >>> from matplotlib.figure import Figure
    >>> panels = jr.plot.effects(jr.inference(X[:, :2], y), X[:, :2], Figure().subplots(1, 2))
    >>> [ax.get_xlabel() for ax in panels]
    ['x0', 'x1']
    """
    source = getattr(result, "inference", None) or getattr(result, "best", result)
    fit = getattr(source, "fit", source)
    if not isinstance(fit, Fit) or fit.kernel:
        raise TypeError("effects draws one fit of a linear model, such as path.at(lam)")
    matrix = fit.design_matrix(X)
    if matrix.shape[1] != len(fit.coef):
        raise ValueError(f"X has {matrix.shape[1]} columns, but the fit has {len(fit.coef)}")
    places = places_by_label(feature_labels(fit.terms, len(fit.coef)))
    terms = list(places) if terms is None else [terms] if isinstance(terms, str) else terms
    if unknown := [term for term in terms if term not in places]:
        raise ValueError(f"no such terms: {checks.listing(unknown)}")
    place = place_of(target, fit)
    coef = of_target(np.asarray(fit.coef, float), place)
    output = place or 0
    if isinstance(source, Inference):
        output -= fit.coef.size > source.coef.size  # the first class is the reference
        coef = of_target(source.coef, place and output) if output >= 0 else 0 * coef

    panels = _new_axes(len(terms)) if axes is None else list(np.ravel(np.asarray(axes, object)))
    if len(panels) < len(terms):
        raise ValueError(f"there are {len(panels)} axes for {len(terms)} terms")
    for ax, term in zip(panels, terms, strict=False):
        columns = matrix[:, places[term]]
        numbers, groups = _variables(fit, X, term, columns)
        rows = _spread_rows(numbers, groups)
        has_band = isinstance(source, Inference) and output >= 0
        panel = _Panel(
            numbers={name: values[rows] for name, values in numbers.items()},
            groups=Category(groups.levels, groups.codes[rows]),
            effect=columns[rows] @ coef[places[term]],
            margin=source._effect_margins(columns[rows], places[term], output)
            if has_band
            else None,
        )
        _draw(ax, panel)
        ax.set_title(textwrap.fill(str(term), _TITLE, max_lines=2), size="medium", parse_math=False)
    return panels[: len(terms)]


def _new_axes(count: int) -> "list[Axes]":
    import matplotlib.pyplot as plt

    if count > _MOST_PANELS:
        raise ValueError(f"the model has {count} terms; choose at most {_MOST_PANELS} with terms=")
    across = min(count, _ACROSS)
    down = math.ceil(count / across)
    figure = plt.figure(figsize=(_INCHES[0] * across, _INCHES[1] * down), layout="constrained")
    return [figure.add_subplot(down, across, k + 1) for k in range(count)]


def _variables(fit: Fit, X: Any, term: Any, columns: Any) -> tuple[dict[Any, np.ndarray], Category]:
    """The columns of X that a term reads: the numbers, and all the others as one category."""
    rows = columns.shape[0]
    groups = Category(((),), np.zeros(rows, int))
    if fit._encoding is None:
        return {term: columns @ np.ones(columns.shape[1])}, groups
    products = next(each.products for each in fit._encoding.terms if each.name == term)
    factors = [fit._encoding.factors[j] for j in sorted({j for each in products for j, _ in each})]
    frame = Frame(X, checks.column_names(X) or ())
    numbers: dict[Any, np.ndarray] = {}
    for factor in factors:
        own = frame.read_any(columns_of(factor.expression))
        if factor.levels is not None:
            categories = [Category(factor.levels, factor.read(factor.compute(own)))]
        else:
            are_numbers = {
                k: not isinstance(v, Category) and v.dtype != bool for k, v in own.items()
            }
            numbers |= {name: np.asarray(own[name]) for name in own if are_numbers[name]}
            categories = [Category.of(own[name]) for name in own if not are_numbers[name]]
        for category in categories:
            pairs, codes = np.unique(
                np.c_[groups.codes, category.codes], axis=0, return_inverse=True
            )
            levels = tuple((*groups.levels[a], category.levels[b]) for a, b in pairs)
            groups = Category(levels, codes.ravel())
    return numbers, groups


def _spread_rows(numbers: dict[Any, np.ndarray], groups: Category) -> np.ndarray:
    """Enough rows of each group to draw it, in the order of its first variable."""
    first = next(iter(numbers.values()), groups.codes)
    order = np.lexsort((first, groups.codes))
    parts = np.split(order, np.flatnonzero(np.diff(groups.codes[order])) + 1)
    most = max(_POINTS // len(parts), 50) if numbers else 1
    return np.concatenate(
        [part[np.linspace(0, len(part) - 1, min(most, len(part))).astype(int)] for part in parts]
    )


def _draw(ax: "Axes", panel: _Panel) -> None:
    names = list(panel.numbers)
    if not names:
        _points(ax, panel)
    elif len(names) == 1:
        _curves(ax, panel)
    elif len(names) == 2 and len(panel.groups.levels) == 1:
        _map(ax, panel)
    else:
        ax.scatter(panel.numbers[names[0]], panel.effect, s=4)
    if names:
        ax.set_xlabel(str(names[0]), parse_math=False)
    ax.set_ylabel(ax.get_ylabel() or "effect", parse_math=False)


def _level_name(ax: "Axes", level: tuple[Any, ...]) -> str:
    return shortened(ax, ", ".join(map(str, level)))


def _points(ax: "Axes", panel: _Panel) -> None:
    places = np.arange(len(panel.effect))
    ax.axhline(0, color="0.7", linewidth=0.8)
    ax.errorbar(places, panel.effect, panel.margin, fmt="o", markersize=4)
    shown = places if len(places) <= _MOST_LEVELS else places[:0]
    labels = [_level_name(ax, panel.groups.levels[panel.groups.codes[k]]) for k in shown]
    ax.set_xticks(shown, labels, fontsize=SIZE, rotation=90 * (len(shown) > 4), parse_math=False)
    ax.set_xlim(-0.5, len(places) - 0.5)


def _curves(ax: "Axes", panel: _Panel) -> None:
    (x,) = panel.numbers.values()
    curves = []
    for code in range(len(panel.groups.levels)):
        own = panel.groups.codes == code
        effect = panel.effect[own]
        curves += ax.plot(x[own], effect)
        if panel.margin is not None:
            band = effect - panel.margin[own], effect + panel.margin[own]
            ax.fill_between(x[own], *band, color=curves[-1].get_color(), alpha=0.2, linewidth=0)
    if 1 < len(curves) <= _MOST_CURVES:
        legend = ax.legend(curves, [""] * len(curves), fontsize=SIZE)
        for text, level in zip(legend.get_texts(), panel.groups.levels, strict=True):
            text.set(text=_level_name(ax, level), parse_math=False)


def _map(ax: "Axes", panel: _Panel) -> None:
    """Filled contours over the hull of the rows. Where that has no area, the rows themselves."""
    from matplotlib.tri import Triangulation

    (_, x), (name, y) = panel.numbers.items()
    x_unit, y_unit = ((v - v.min()) / (np.ptp(v) or np.ptp(v) + 1) for v in (x, y))
    reach = abs(panel.effect).max() or 1
    colours: dict[str, Any] = {"cmap": "RdBu_r", "vmin": -reach, "vmax": reach}
    drawn: Any
    if np.linalg.matrix_rank(np.c_[x_unit, y_unit, np.ones(len(x))]) == 3:
        triangles = Triangulation(x_unit, y_unit).triangles
        drawn = ax.tricontourf(Triangulation(x, y, triangles), panel.effect, levels=12, **colours)
    else:
        drawn = ax.scatter(x, y, c=panel.effect, s=4, **colours)
    ax.figure.colorbar(drawn, ax=ax, label="effect")
    ax.set_ylabel(str(name), parse_math=False)
