"""Plots that illustrate the theory of regularization."""

from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxreg._core import checks
from jaxreg._data.dataset import read_dataset
from jaxreg._linear.fit import fit
from jaxreg._penalties.balls import L1Ball, L2Ball
from jaxreg.plot._axes import along_lams, axes

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def bias_variance(result: Any, ax: "Axes | None" = None) -> "Axes":
    """Bias², variance, noise and their sum, from `jaxreg.bias_variance`. Bagged fits are dashed."""
    ax, order = axes(ax), np.argsort(result.values)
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
        along_lams(ax, values)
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
        read_dataset(X, y, loss, None, None),
        [t.atom for t in getattr(ball, "_terms", ())],
    )
    data.require_columns("contours")
    if data.X.shape[1] != 2 or data.y.ndim != 1:
        raise ValueError(
            f"contours needs two columns and one target, but X has shape {data.X.shape}"
        )
    if data.loss._couples_rows:
        raise ValueError(f"contours needs a loss of one row, not {data.loss}")
    if len(atoms) != 1 or not isinstance(atoms[0], L1Ball | L2Ball):
        raise ValueError(f"ball must be jr.l1_ball(...) or jr.l2_ball(...), not {ball}")
    radius, order = float(atoms[0].limit), 1 if isinstance(atoms[0], L1Ball) else 2
    checks.require("the ball's radius", radius, 0 < radius < np.inf, "positive and finite")
    held, free = fit(X, y, loss, ball), np.asarray(fit(X, y, loss).coef)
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
    ax, surface = axes(ax), (*spans.T, heights.reshape(len(spans), -1))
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
