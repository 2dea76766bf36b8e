"""Each term's part of the linear predictor."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxreg._core.labels import places_by_label


def effects_frame(
    X: Any, coef: np.ndarray, terms: Sequence[Any], outputs: dict[str, Any], index: Any
) -> Any:
    """A pandas frame with a column for each term, or for each term and each of the ``outputs``."""
    import pandas

    if X.shape[1] != len(coef):
        raise ValueError(f"X has {X.shape[1]} columns, but the fit has {len(coef)}")
    places = places_by_label(terms)
    values = np.column_stack([X[:, own] @ coef[own] for own in places.values()])
    columns = pandas.Index(list(places), name="term", tupleize_cols=False)
    if outputs:
        columns = pandas.MultiIndex.from_product(
            [columns, *outputs.values()], names=["term", *outputs]
        )
    return pandas.DataFrame(values, index, columns)
