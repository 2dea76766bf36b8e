"""Results as tables: pandas frames, and the coefficients in a summary."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxreg._core.labels import Names
from jaxreg._core.result import Table

_ROWS = 12
_COLUMNS = 5  # of coefficients in a summary


def feature_labels(names: Names, count: int) -> list[Any]:
    """The coefficients' names, or x0, x1 and so on where they have none."""
    return list(names) if names else [f"x{j}" for j in range(count)]


def data_frame(axes: Mapping[str, Any], columns: Mapping[str, Any]) -> Any:
    """A pandas frame with a row for each cell of the ``axes``, to which the columns broadcast.

    An axis has a sequence of labels. Labels that also vary along the axes just before it, as λ
    does over a grid, are an array with those axes.
    """
    import pandas

    labels = [_as_array(values) for values in axes.values()]
    shape = tuple(values.shape[-1] for values in labels)
    levels = []
    codes = []
    for axis, values in enumerate(labels):
        places, distinct = pandas.factorize(values.ravel(), use_na_sentinel=False)
        places = places.reshape(values.shape + (1,) * (len(shape) - axis - 1))
        codes.append(np.broadcast_to(places, shape).ravel())
        levels.append(pandas.Index(distinct.tolist(), tupleize_cols=False))
    index = pandas.MultiIndex(levels, codes, names=list(axes))
    data = {name: np.broadcast_to(values, shape).flatten() for name, values in columns.items()}
    return pandas.DataFrame(data, index if len(axes) > 1 else index.get_level_values(0))


def _as_array(labels: Any) -> np.ndarray:
    if hasattr(labels, "dtype"):
        return np.asarray(labels)
    return np.fromiter((str(v) if type(v).__hash__ is None else v for v in labels), object)


def coefficient_table(coef: np.ndarray, names: Names, outputs: Sequence[Any] | None) -> Table:
    """All of a few coefficients, or the largest of many, in the order of the features."""
    matrix = coef.reshape(len(coef), -1)
    size = np.abs(matrix).max(axis=1)
    shown = np.sort(np.argsort(-size, kind="stable")[:_ROWS])
    shown = shown if len(coef) <= _ROWS else shown[size[shown] > 0]
    more = ["…"] * (matrix.shape[1] > _COLUMNS)
    rows = [[str(names[j]) if names else f"x{j}", *matrix[j, :_COLUMNS], *more] for j in shown]
    caption = f"{np.count_nonzero(coef)} of {coef.size} non-zero"
    caption += ", the largest:" if np.count_nonzero(size) > _ROWS else ""
    header = ["", *outputs[:_COLUMNS], *more] if outputs and rows else []
    return Table(header, rows, caption)
