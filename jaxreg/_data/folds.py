"""Which rows each problem trains on, and which it is scored on."""

import dataclasses
import numbers
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from jaxreg._core import checks
from jaxreg._data.dataset import Dataset, require_all_classes


@dataclasses.dataclass(frozen=True)
class Split:
    repeats: np.ndarray  # how often each row is trained on
    test: np.ndarray | None = None  # the held-out rows; None for a refit whose result is kept

    @property
    def test_repeats(self) -> np.ndarray:
        """How often each row is held out."""
        return np.bincount(
            np.zeros(0, int) if self.test is None else self.test, minlength=len(self.repeats)
        )

    def weights(self, data: Dataset) -> np.ndarray:
        weights: np.ndarray = data.weights * self.repeats
        weights /= weights.sum()
        return weights


def everything(data: Dataset) -> Split:
    return Split(np.ones(len(data.y), np.uint8))


def checked_split(data: Dataset, train: Any, test: Any, name: str) -> Split:
    train, test = _rows(train, data, name), None if test is None else _rows(test, data, name)
    repeats = np.bincount(train, minlength=len(data.y))
    if not (weights := data.weights * repeats).any():
        raise ValueError(f"{name} has no training row of positive weight")
    require_all_classes(data, weights, f"the training rows of {name}")
    return Split(repeats.astype(np.min_scalar_type(repeats.max())), test)


def strata_of(data: Dataset) -> np.ndarray:
    """Each row's class, or zeros where there are none to balance."""
    if data.classes is None:
        return np.zeros(len(data.y), int)
    codes: np.ndarray = np.unique(data.y > 0.5, axis=0, return_inverse=True)[1]
    return codes.ravel()


def read_folds(data: Dataset, folds: Any, groups: Any, seed: int) -> list[Split]:
    """The splits that a ``folds`` argument stands for."""
    if groups is not None and not hasattr(folds, "get_n_splits"):
        raise ValueError("groups is for a splitter such as GroupKFold; or pass the ids as folds")
    splits = [
        checked_split(data, train, test, f"fold {k}")
        for k, (train, test) in enumerate(_pairs(data, folds, groups, seed))
    ]
    if not any(data.weights[split.test].any() for split in splits):
        raise ValueError("folds holds out no row of positive weight")
    return splits


def _pairs(data: Dataset, folds: Any, groups: Any, seed: int) -> Iterable[tuple[Any, Any]]:
    n_rows = len(data.y)
    if hasattr(folds, "get_n_splits"):
        target = data.y if data.classes is None else strata_of(data)
        X = np.empty((n_rows, 0)) if data.is_shared else data.X
        groups = data.X.join("groups", groups) if data.is_shared else groups
        return folds.split(X, target, *(() if groups is None else (groups,)))  # type: ignore[no-any-return]
    if isinstance(folds, numbers.Number | str) or folds is None:
        ids = _deal(data, checks.count("folds", folds, 2), seed)
    else:
        folds = list(folds) if isinstance(folds, Iterator) else folds
        if isinstance(folds, list | tuple) and folds and isinstance(folds[0], list | tuple):
            return folds
        folds = data.X.join("folds", folds) if data.is_shared else folds
        _, labels, ids = checks.labels("folds", folds)
        if ids.shape != (n_rows,):
            raise ValueError(f"folds must have one id for each of {n_rows} rows, not {ids.shape}")
        if len(labels) < 2:
            raise ValueError("folds must have two distinct ids or more")
    return ((ids != k, ids == k) for k in range(ids.max() + 1))


def _deal(data: Dataset, count: int, seed: int) -> np.ndarray:
    """Shuffle, then deal each class out in turn, so that sizes and classes are balanced."""
    if count > (usable := np.count_nonzero(data.weights)):
        raise ValueError(f"folds is {count}, but there are only {usable} rows to hold out")
    luck = np.random.default_rng(seed).random(len(data.y))
    return np.argsort(np.lexsort((luck, strata_of(data), data.weights == 0))) % count


def _rows(rows: Any, data: Dataset, name: str) -> np.ndarray:
    rows, n_rows = np.asarray(rows), len(data.y)
    if rows.dtype == bool and rows.shape == (n_rows,):
        return np.flatnonzero(rows)
    if rows.ndim != 1 or (rows.size and rows.dtype.kind not in "iu"):
        raise ValueError(f"{name} must give its rows as indices or as a mask")
    rule = f"rows from 0 to {n_rows - 1}"
    checks.require(name, rows, (rows >= 0) & (rows < n_rows), rule, "entry")
    return np.asarray(rows, np.intp)
