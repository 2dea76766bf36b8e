"""What the plots share."""

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def axes(ax: "Axes | None", height: float | None = None) -> "Axes":
    """``ax``, or those of a new figure, ``height`` inches high."""
    if ax is not None:
        return ax
    import matplotlib.pyplot as plt

    figure, new = plt.subplots(layout="constrained")
    figure.set_figheight(height or figure.get_figheight())
    return new


def of_target(values: np.ndarray, target: int | None, has_targets: bool) -> np.ndarray:
    if has_targets and target is None:
        raise ValueError(f"there are {values.shape[-1]} targets or classes; give target=")
    return values[..., target] if has_targets else values


def scale_for(ax: "Axes", lams: np.ndarray) -> None:
    if lams.all():
        ax.set_xscale("log")
    elif lams.any():  # a logarithmic axis would hide λ = 0
        ax.set_xscale("symlog", linthresh=lams[lams > 0].min())


def along_lams(ax: "Axes", lams: np.ndarray) -> None:
    scale_for(ax, lams)
    ax.set_xlabel("λ")
