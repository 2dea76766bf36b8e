"""Users' names in a figure: as plain text, short enough to fit, and clear of each other."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy.optimize

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.lines import Line2D

SIZE = "small"
_WIDEST = 0.4  # share of the axes' width
_LEADING = 1.3  # between lines of text, in font sizes
_LEADER = 1.5  # from a name to its curve, likewise


def names_of(count: int, given: Sequence[Any] | None, fitted: Sequence[Any] | None) -> list[Any]:
    names = fitted if given is None else given
    if names is not None and len(names) != count:
        raise ValueError(f"names has {len(names)} entries, for {count} coefficients")
    return [f"x{j}" for j in range(count)] if names is None else list(names)


def _em(ax: "Axes") -> float:
    """The size of the names' font, in pixels."""
    from matplotlib.font_manager import FontProperties

    return float(FontProperties(size=SIZE).get_size_in_points() * ax.figure.dpi / 72)


def lines_in(ax: "Axes") -> int:
    """How many names fit one above the other, with some to spare for a layout that shrinks."""
    return max(1, int(0.75 * ax.bbox.height / (_LEADING * _em(ax))))


def _width(text: str) -> float:
    """In font sizes."""
    from matplotlib.font_manager import FontProperties
    from matplotlib.textpath import text_to_path

    return text_to_path.get_text_width_height_descent(text, FontProperties(size=1), False)[0]


def shortened(ax: "Axes", name: Any) -> str:
    """On one line, and cut in the middle if it is too long, since the end may name a level."""
    text = whole = " ".join(str(name).split())
    room = _WIDEST * ax.bbox.width / _em(ax)
    kept = min(len(whole), int(4 * room))
    while _width(text) > room and (kept := kept - 1) > 2:
        text = f"{whole[: kept - kept // 3]}…{whole[-(kept // 3) :]}"
    return text


def name_curves(ax: "Axes", curves: Sequence["Line2D"], names: Sequence[Any]) -> None:
    """Widen the axes to the left, and write there the name of each curve."""
    figure: Any = ax.figure.figure  # that of a subfigure too
    if engine := figure.get_layout_engine():
        engine.execute(figure)  # it may narrow the axes
    ends = np.array([np.asarray(curve.get_xydata())[0] for curve in curves])
    texts, order = [shortened(ax, name) for name in names], np.argsort(ends[:, 1], kind="stable")
    share = 1.05 * (max(map(_width, texts)) + _LEADER + 1) * _em(ax) / ax.bbox.width
    scale = ax.xaxis.get_transform()
    first, last = scale.transform(np.array([ends[:, 0].min(), ax.get_xlim()[1]]))
    left = first - (last - first) * share / max(1 - share, 0.2)
    ax.set_xlim(left=min(scale.inverted().transform(np.array([left]))[0], ax.get_xlim()[0]))
    for rank, j in enumerate(order):
        colour = curves[j].get_color()
        leader = {"arrowstyle": "-", "relpos": (1, 0.5), "shrinkA": 1, "shrinkB": 1}
        ax.annotate(
            texts[j],
            tuple(ends[j]),
            (0, 0),
            textcoords=functools.partial(_place, ax, ends[order], rank),
            arrowprops={**leader, "color": colour, "linewidth": 0.5, "patchA": None},
            color=colour,
            fontsize=SIZE,
            horizontalalignment="right",
            verticalalignment="center",
            parse_math=False,
            in_layout=False,
        )


def _place(ax: "Axes", ends: np.ndarray, rank: int, renderer: Any) -> Any:
    """Where a name goes, worked out at each drawing, so that it holds at any size of figure.

    The nearest heights that are a line apart are an isotonic regression.
    """
    from matplotlib.transforms import Affine2D

    (x, y), line = ax.transData.transform(ends).T, _LEADING * _em(ax)
    stack = line * np.arange(len(y))
    heights = scipy.optimize.isotonic_regression(y - stack).x
    heights = stack + np.clip(heights, ax.bbox.y0 + line / 2, ax.bbox.y1 - line / 2 - stack[-1])
    return Affine2D().translate(x[rank] - _LEADER * _em(ax), heights[rank])
