"""What the plots share."""

import numbers
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxreg._core.checks import listing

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


def place_of(target: Any, model: Any) -> int | None:
    """The place of a target or a class, given by name or position, among a linear model's outputs.

    It is None if the model has only one.
    """
    if not getattr(model, "_has_outputs", False):
        if target not in (None, 0, *(getattr(model, "_classes", None) or ())[1:]):
            raise ValueError(f"the result has one output, so leave out target={target!r}")
        return None
    count, names = model.coef.shape[-1], model._output_names or ()
    named = [k for k, name in enumerate(names) if target in (name, str(name))]
    if isinstance(target, numbers.Integral) and -count <= (position := int(target)) < count:
        if named and named != [position % count]:
            other = position - count if position >= 0 else position + count
            raise ValueError(
                f"target={target} is a name, and also the position of {names[position]!r}; give "
                f"target='{target}' for the name, or target={other} for the position"
            )
        return int(position % count)
    if len(named) != 1:
        choices = f"one of {listing(names)}, or " * bool(names) + f"a position below {count}"
        raise ValueError(
            f"there are {count} targets or classes; give target= as {choices}, not {target!r}"
        )
    return named[0]


def of_target(values: np.ndarray, place: int | None) -> np.ndarray:
    return values if place is None else values[..., place]


def scale_for(ax: "Axes", lams: np.ndarray) -> None:
    if lams.all():
        ax.set_xscale("log")
    elif lams.any():  # a logarithmic axis would hide λ = 0
        ax.set_xscale("symlog", linthresh=lams[lams > 0].min())


def along_lams(ax: "Axes", lams: np.ndarray) -> None:
    scale_for(ax, lams)
    ax.set_xlabel("λ")
