"""Plots along λ."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxreg._linear.results import Path
from jaxreg._sweep.models.results import SolutionPath
from jaxreg.plot._axes import along_lams, axes, of_target, place_of, scale_for
from jaxreg.plot._names import SIZE, lines_in, name_curves, names_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_COUNTS = 7  # along the top


def path(
    result: Any,
    ax: "Axes | None" = None,
    *,
    names: Sequence[Any] | None = None,
    index: Any = (),
    target: Any = None,
    of: Callable[[Any], Any] | None = None,
    named: int = 10,
    legend: bool = False,
) -> "Axes":
    """Each coefficient along λ, from any path or cross-validation. The top counts the non-zeros.

    Args:
        names: of all the coefficients; by default those of the fitted data frame.
        index: a point of the grid, where the path has more axes than λ.
        target: one of several targets or classes, by its name or its position.
        of: for `minimize_path` and `minimize_cv`, a function of the parameters that gives what to
            draw in their place, such as the norm of each input's weights.
        named: how many of the largest coefficients get a colour and a name, if so many fit.
        legend: whether the names go in a legend, and not at the ends of their curves.

    >>> from matplotlib.figure import Figure
    >>> len(jr.plot.path(jr.path(X, y), Figure().subplots()).lines)
    10
    """
    fits = getattr(result, "path", result)
    lams = np.asarray(fits.lams)
    labels: Any
    if isinstance(fits, SolutionPath):
        coef, labels = _entries(fits, of)
    elif of is not None:
        raise ValueError("of is for the results of minimize_path and minimize_cv")
    else:
        coef = np.asarray(fits.coef)[index]
        lams, labels = lams[index] if lams.ndim > 1 else lams, fits.feature_names
    place = place_of(target, getattr(result, "best", fits))
    if not isinstance(fits, SolutionPath):
        coef = of_target(coef, place)
    if coef.ndim != 2:
        raise ValueError(f"give index=, with an entry for each of the axes {fits.axes[:-1]}")
    labels = names_of(coef.shape[1], names, labels)
    ax, order, sizes = axes(ax), np.argsort(lams), np.abs(coef).max(axis=0)
    lams, coef = lams[order], coef[order]
    ranked = np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes)]
    largest = np.sort(ranked[: named if legend else min(named, lines_in(ax))])
    ax.plot(lams, coef[:, ranked[len(largest) :]], color="0.8", linewidth=0.7)
    curves = ax.plot(lams, coef[:, largest])
    if fits is not result:
        _mark_choices(ax, result, place)
    along_lams(ax, lams)
    _count_along_top(ax, lams, coef)
    ax.set_ylabel("parameter" if isinstance(fits, SolutionPath) else "coefficient")
    if curves:
        key = ax.legend(curves, ["name"] * len(curves), ncols=2, fontsize=SIZE)
        key.set_visible(legend)
        for text, j in zip(key.get_texts(), largest, strict=True):
            text.set(text=str(labels[j]), parse_math=False, visible=legend)
        if not legend:
            name_curves(ax, curves, [labels[j] for j in largest])
    return ax


def cross_validation(cv: Any, ax: "Axes | None" = None, *, target: Any = None) -> "Axes":
    """The mean held-out score ± one standard error at the best grid point, and both chosen λ.

    The top counts the non-zeros of the fit on all the rows, if its path was kept.

    >>> from matplotlib.figure import Figure
    >>> jr.plot.cross_validation(jr.cross_validate(X, y), Figure().subplots()).get_ylabel()
    'held-out deviance'
    """
    has_targets = np.ndim(cv.mean) > np.ndim(cv.lams)
    grid, chosen = getattr(cv.path, "grid", {}), getattr(cv, "best_params", {})
    place = place_of(target, cv.best) if has_targets else None
    mean, se, *best = (
        of_target(np.asarray(values), place)
        for values in (cv.mean, cv.se, *(chosen.values() if has_targets else ()))
    )
    best = best or list(chosen.values())
    point = tuple(list(axis).index(v) for axis, v in zip(grid.values(), best, strict=True))
    ax, lams = axes(ax), np.asarray(cv.lams)[point]
    ax.errorbar(
        lams, mean[point], se[point], fmt=".", markersize=4, ecolor="0.8", label="mean ± 1 s.e."
    )
    _mark_choices(ax, cv, place)
    along_lams(ax, lams)
    if isinstance(cv.path, SolutionPath):
        _count_along_top(ax, lams, _entries(cv.path, None)[0])
    elif isinstance(cv.path, Path):
        _count_along_top(ax, lams, of_target(np.asarray(cv.path.coef)[point], place))
    ax.set_ylabel(f"held-out {cv.score}", parse_math=False)
    where = ", ".join(f"{name} = {value}" for name, value in zip(grid, best, strict=True))
    ax.legend(title=where or None, fontsize=SIZE).get_title().set_parse_math(False)
    return ax


def _entries(fits: Any, of: Callable[[Any], Any] | None) -> tuple[np.ndarray, list[str]]:
    """The entries of the parameters, or of a function of them, as (λ, entries); and their names."""
    values = fits.params
    if of is not None:
        each = [of(fits._at(k).params) for k in range(len(fits.lams))]
        values = jax.tree.map(lambda *leaves: np.stack(leaves), *each)
    columns, names = [], []
    for place, leaf in jax.tree.leaves_with_path(values):
        stem = jax.tree_util.keystr(place, simple=True, separator=".")
        columns.append(np.reshape(leaf, (len(leaf), -1)))
        names += [f"{stem}{list(index) or ''}" for index in np.ndindex(leaf.shape[1:])]
    return np.hstack(columns), names


def _mark_choices(ax: "Axes", cv: Any, place: int | None) -> None:
    for name, style in (("lam_min", "--"), ("lam_1se", ":")):
        lam = np.asarray(getattr(cv, name))
        lam = of_target(lam, place if lam.ndim else None)
        ax.axvline(float(lam), color="black", linestyle=style, linewidth=1, label=name)


def _count_along_top(ax: "Axes", lams: np.ndarray, coef: np.ndarray) -> None:
    """The non-zeros at a few of the λ, which are evenly spread across the axis."""
    places = ax.xaxis.get_transform().transform(lams)
    most = int(np.clip(ax.bbox.width / ax.figure.dpi * 1.2, 2, _COUNTS))
    wanted = np.linspace(places.min(), places.max(), most)
    gaps = np.subtract.outer(wanted, places)
    nearest = abs(gaps).argmin(axis=1)
    is_near = np.abs(places[nearest] - wanted) <= np.ptp(places) / most / 4
    shown = np.unique(nearest[is_near])
    top: Any = ax.secondary_xaxis("top")
    scale_for(top, lams)
    top.set_xticks(lams[shown], [str(np.count_nonzero(coef[k])) for k in shown], fontsize=SIZE)
    top.minorticks_off()
    top.set_xlabel("non-zeros", fontsize=SIZE)
