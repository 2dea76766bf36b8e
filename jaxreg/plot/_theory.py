"""Plots of results. They need the ``plot`` extra.

Each function draws on ``ax``, or on a new figure, and returns the axes.
"""

import typing as _typing
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

import jaxreg._linear.fit as _fit
from jaxreg._core import checks as _checks
from jaxreg._data import dataset as _dataset
from jaxreg._penalties import balls as _balls
from jaxreg._sweep import model_results as _models

if _typing.TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["bias_variance", "contours", "cross_validation", "history", "path"]

_NAMED = 10  # curves in a legend, each in a colour of its own


def path(
    result: Any,
    ax: "Axes | None" = None,
    *,
    names: Sequence[Any] | None = None,
    index: Any = (),
    target: int | None = None,
    of: Callable[[Any], Any] | None = None,
) -> "Axes":
    """Each coefficient along λ, from any path or cross-validation. The largest ten are named.

    ``index`` picks a point of the grid, and ``target`` one of several targets or classes. For
    `minimize_path` and `minimize_cv`, ``of(params)`` gives what to draw in place of every
    parameter, such as the norm of each input's weights.

    >>> from matplotlib.figure import Figure
    >>> len(jr.plot.path(jr.path(X, y), Figure().subplots()).lines)
    10
    """
    fits = getattr(result, "path", result)
    lams = np.asarray(fits.lams)
    labels: Any
    if isinstance(fits, _models.SolutionPath):
        coef, labels = _entries(fits, of)
    elif of is not None:
        raise ValueError("of is for the results of minimize_path and minimize_cv")
    else:
        coef = _of_target(np.asarray(fits.coef)[index], target, fits._has_outputs)
        lams, labels = lams[index] if lams.ndim > 1 else lams, fits.feature_names
    if coef.ndim != 2:
        raise ValueError(f"give index=, with an entry for each of the axes {fits.axes[:-1]}")
    labels = labels if names is None else names
    labels = [f"x{j}" for j in range(coef.shape[1])] if labels is None else list(labels)
    if len(labels) != coef.shape[1]:
        raise ValueError(f"names has {len(labels)} entries, for {coef.shape[1]} coefficients")
    ax, order, sizes = _axes(ax), np.argsort(lams), np.abs(coef).max(axis=0)
    ranked = np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes)]
    named = np.sort(ranked[:_NAMED])
    ax.plot(lams[order], coef[order][:, ranked[_NAMED:]], color="0.8", linewidth=0.7)
    lines = ax.plot(lams[order], coef[order][:, named])
    if lines:
        legend = ax.legend(lines, ["name"] * len(lines), ncols=2, fontsize="small")
        for text, j in zip(legend.get_texts(), named, strict=True):
            text.set(text=str(labels[j]), parse_math=False)
    if fits is not result:
        _mark_choices(ax, result, target)
    _along_lams(ax, lams)
    ax.set_ylabel("parameter" if isinstance(fits, _models.SolutionPath) else "coefficient")
    return ax


def cross_validation(cv: Any, ax: "Axes | None" = None, *, target: int | None = None) -> "Axes":
    """The mean held-out score ± one standard error at the best grid point, and both chosen λ."""
    has_targets = np.ndim(cv.mean) > np.ndim(cv.lams)
    grid, chosen = getattr(cv.path, "grid", {}), getattr(cv, "best_params", {})
    mean, se, *best = (
        _of_target(np.asarray(values), target, has_targets)
        for values in (cv.mean, cv.se, *(chosen.values() if has_targets else ()))
    )
    best = best or list(chosen.values())
    point = tuple(list(axis).index(v) for axis, v in zip(grid.values(), best, strict=True))
    ax, lams = _axes(ax), np.asarray(cv.lams)[point]
    ax.errorbar(
        lams, mean[point], se[point], fmt=".", markersize=4, ecolor="0.8", label="mean ± 1 s.e."
    )
    _mark_choices(ax, cv, target)
    _along_lams(ax, lams)
    ax.set_ylabel(f"held-out {cv.score}", parse_math=False)
    ax.legend()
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
    ax, parts = _axes(ax), jax.tree.leaves_with_path(getattr(log, what))
    for place, series in parts:
        name = f"{label or ''} {jax.tree_util.keystr(place, simple=True, separator='.')}".strip()
        ax.plot(np.asarray(series), label=name or None)
    ax.set(xlabel="step", ylabel=what, yscale="log" if what == "residual" else "linear")
    for text in ax.legend().get_texts() if label or len(parts) > 1 else ():
        text.set_parse_math(False)
    return ax


def bias_variance(result: Any, ax: "Axes | None" = None) -> "Axes":
    """Bias², variance, noise and their sum, from `jaxreg.bias_variance`. Bagged fits are dashed."""
    ax, order = _axes(ax), np.argsort(result.values)
    values = result.values[order]
    for each, style, prefix in ((result, "-", ""), (result.bagged, "--", "bagged ")):
        terms = () if each is None else (each.bias_squared, each.variance, each.error)
        for term, name, colour in zip(
            terms, ("bias²", "variance", "error"), ("C0", "C1", "k"), strict=False
        ):
            ax.plot(values, term[order], style, color=colour, label=prefix + name)
    if result.noise is not None:
        ax.axhline(result.noise, color="0.5", linestyle=":", label="noise")
    if result.axis == "lam":
        _along_lams(ax, values)
    else:
        ax.set_xlabel("features")
    ax.set_ylabel("squared error")
    ax.legend(fontsize="small")
    return ax


def contours(
    X: Any, y: Any, ball: Any, ax: "Axes | None" = None, *, loss: Any = "squared"
) -> "Axes":
    """The contours of the loss in two coefficients, and where the lowest touches a ``ball``.

    ``ball`` is an `l1_ball` or an `l2_ball`. The intercept stays at that of the constrained fit.
    """
    data, atoms = (
        _dataset.read_dataset(X, y, loss, None, None),
        [t.atom for t in getattr(ball, "_terms", ())],
    )
    if data.X.shape[1] != 2 or data.y.ndim != 1:
        raise ValueError(
            f"contours needs two columns and one target, but X has shape {data.X.shape}"
        )
    if len(atoms) != 1 or not isinstance(atoms[0], _balls.L1Ball | _balls.L2Ball):
        raise ValueError(f"ball must be jr.l1_ball(...) or jr.l2_ball(...), not {ball}")
    radius, order = float(atoms[0].limit), 1 if isinstance(atoms[0], _balls.L1Ball) else 2
    _checks.require("the ball's radius", radius, 0 < radius < np.inf, "positive and finite")
    held, free = _fit.fit(X, y, loss, ball), np.asarray(_fit.fit(X, y, loss).coef)
    best, rows = np.asarray(held.coef), np.asarray(data.X if data.is_dense else data.X.toarray())
    centred, level = rows - rows.mean(axis=0), float(held.intercept) + rows.mean(axis=0) @ best
    margin = 0.6 * max(radius, np.abs(free - best).max())
    spans = np.linspace(np.minimum(free, -radius) - margin, np.maximum(free, radius) + margin, 120)
    with jax.enable_x64(True):
        mean_loss = jax.jit(lambda w: data.loss._rows(data.y, centred @ w + level).mean())
        heights = np.asarray(
            jax.lax.map(mean_loss, np.dstack(np.meshgrid(*spans.T)).reshape(-1, 2))
        )
    low, touching = heights.min(), max(float(held.value), heights.min())
    rise = touching - low or (np.median(heights) - low) / 4
    ax, surface = _axes(ax), (*spans.T, heights.reshape(len(spans), -1))
    ax.contour(*surface, low + rise * np.array([0.1, 0.4, 2, 3.5]), colors="0.75", linewidths=0.8)
    ax.contour(*surface, [low + rise], colors="C3")
    angles = np.linspace(0, 2 * np.pi, 201)
    rim = np.array([np.cos(angles), np.sin(angles)])
    ax.fill(*radius * rim / np.linalg.norm(rim, order, axis=0), alpha=0.3)
    ax.plot(*free, "k+", label="unconstrained")
    ax.plot(*best, "ko", markersize=5, label=f"on the L{order} ball")
    first, second = data.feature_names or ("w₀", "w₁")
    ax.set_xlabel(str(first), parse_math=False)
    ax.set_ylabel(str(second), parse_math=False)
    ax.set_aspect("equal")
    ax.legend(fontsize="small")
    return ax


def _axes(ax: "Axes | None") -> "Axes":
    if ax is not None:
        return ax
    import matplotlib.pyplot as plt

    return plt.subplots(layout="constrained")[1]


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


def _of_target(values: np.ndarray, target: int | None, has_targets: bool) -> np.ndarray:
    if has_targets and target is None:
        raise ValueError(f"there are {values.shape[-1]} targets or classes; give target=")
    return values[..., target] if has_targets else values


def _mark_choices(ax: "Axes", cv: Any, target: int | None) -> None:
    for name, style in (("lam_min", "--"), ("lam_1se", ":")):
        lam = np.asarray(getattr(cv, name))
        lam = _of_target(lam, target, lam.ndim > 0)
        ax.axvline(float(lam), color="black", linestyle=style, linewidth=1, label=name)


def _along_lams(ax: "Axes", lams: np.ndarray) -> None:
    if lams.all():
        ax.set_xscale("log")
    elif lams.any():  # a logarithmic axis would hide λ = 0
        ax.set_xscale("symlog", linthresh=lams[lams > 0].min())
    ax.set_xlabel("λ")
