"""What a pandas index means: names of columns are matched, and rows pair up by position."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import narwhals.stable.v2 as nw
import numpy as np

from jaxreg._core.boundary import warn
from jaxreg._core.checks import column_names, listing

Names: TypeAlias = tuple[Any, ...] | None


def index_of(values: Any) -> Any:
    """The index of a series or a data frame that has one; else None."""
    if values is None or isinstance(values, np.ndarray | float):
        return None
    native = nw.to_native(values, pass_through=True)
    kinds = nw.dependencies.is_pandas_like_series, nw.dependencies.is_pandas_like_dataframe
    return native.index if any(is_kind(native) for is_kind in kinds) else None


def axis_names(values: Any) -> tuple[Names, Names]:
    """The names along the first two axes."""
    index = index_of(values)
    return None if index is None else tuple(index), column_names(values)


def compare_indexes(indexes: Mapping[str, Any]) -> None:
    """Warn about each argument whose index differs from the first that there is."""
    given = [(name, index) for name, index in indexes.items() if index is not None]
    for name, index in given[1:]:
        first, wanted = given[0]
        if len(index) == len(wanted) and not index.equals(wanted):
            warn(
                f"{first} and {name} have different indexes, and their rows are paired by "
                f"position. To pair them by label, reindex {name}; to silence this, pass "
                f"{name}.to_numpy().",
                UserWarning,
            )


def by_name(name: str, array: Any, given: tuple[Names, ...], wanted: tuple[Names, ...]) -> Any:
    """``array``, whose leading axes have the ``given`` names, in the order of those ``wanted``."""
    for axis, (own, columns) in enumerate(zip(given, wanted, strict=False)):
        if own is not None and own != columns and (order := _order(name, own, columns)):
            array = array.take(np.array(order), axis)
    return array


def _order(name: str, own: tuple[Any, ...], columns: Names) -> list[int] | None:
    places = {label: place for place, label in enumerate(own)}
    if columns is not None and len(places) == len(own) and places.keys() == set(columns):
        return [places[column] for column in columns]
    if own == tuple(range(len(own))):  # pandas numbers what has no names
        return None
    if columns is None:
        fault = "the data's columns have no names"
    else:
        known = set(columns)
        faults = {
            "unknown": [label for label in own if label not in known],
            "missing": [column for column in columns if column not in places],
        }
        fault = "; ".join(f"{k}: {listing(v)}" for k, v in faults.items() if v) or "some repeat"
    message = f"the names in {name} cannot be matched with the columns ({fault})"
    if columns is not None and len(own) not in (1, len(columns)):
        raise ValueError(message)
    warn(f"{message}, so it is read by position. To silence this, pass an array.", UserWarning)
    return None
