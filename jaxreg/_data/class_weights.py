"""``class_weight``, which becomes part of the rows' weights."""

import dataclasses
from typing import Any

from jaxreg import losses
from jaxreg._core import checks
from jaxreg._core.arrays import divide, lead, namespace
from jaxreg._data.dataset import Dataset


def weigh_classes(data: Dataset, class_weight: Any) -> Dataset:
    """The data, with each row's share of a class counted that class's weight times."""
    if class_weight is None:
        return data
    if data.classes is None:
        raise ValueError(f"class_weight needs a classification loss, not {data.loss}")
    is_joint, xp = data.loss._is_joint, namespace(data.y, data.weights)
    shares = data.y if is_joint else xp.stack([1 - data.y, data.y], axis=-1)
    if is_ordinal := isinstance(data.loss, losses.Ordinal):
        shares = data.loss._members(data.y)
    masses = lead(data.entry_weights, shares) * shares  # (rows, [targets,] classes)
    if isinstance(class_weight, str) and class_weight == "balanced":
        masses = divide(masses, masses.sum(axis=0))
    else:
        masses = masses * _factors(class_weight, data.classes)

    weights = masses.sum(axis=-1)
    shares = xp.where(weights[..., None] > 0, divide(masses, weights[..., None]), shares)
    y = data.y if is_ordinal else (shares if is_joint else shares[..., 1]).astype(data.y.dtype)
    weights = divide(weights, weights.sum(axis=0)).astype(data.weights.dtype)
    if weights.ndim == 1:
        return dataclasses.replace(data, y=y, weights=weights)
    return dataclasses.replace(data, y=y, weights=weights.mean(axis=1), target_weights=weights)


def _factors(class_weight: Any, classes: tuple[Any, ...]) -> Any:
    if not hasattr(class_weight, "keys"):
        raise ValueError(
            f"class_weight must be 'balanced' or a mapping from labels, not {class_weight!r}"
        )
    given = dict(class_weight)
    if unknown := [label for label in given if label not in classes]:
        raise ValueError(
            f"class_weight names {checks.listing(unknown)}, but the classes are "
            f"{checks.listing(classes)}"
        )
    factors = [
        checks.number(f"class_weight[{label!r}]", given.get(label, 1), positive=True)
        for label in classes
    ]
    return namespace(*factors).asarray(factors)
