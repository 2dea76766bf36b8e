"""Which rows each problem trains on, and which it is scored on."""

import contextlib
import itertools
import numbers
from collections.abc import Iterable, Iterator
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from jaxreg import losses
from jaxreg._core import checks
from jaxreg._core.labels import compare_indexes, index_of
from jaxreg._core.module import record
from jaxreg._core.resources import require_room
from jaxreg._data.dataset import Dataset, needed_rows, require_enough

_RECORD = 256  # bytes of a split's Python objects, at least


@record
class Split:
    # How often each row is trained on, or just the number of rows where that is once for all but
    # ``test``. Otherwise a fold for each row would take rows² bytes.
    train: np.ndarray | int
    test: np.ndarray | None = None  # the held-out rows; None for a refit whose result is kept
    name: str = "all the rows"  # as errors call it

    @property
    def repeats(self) -> np.ndarray:
        """How often each row is trained on."""
        if not isinstance(self.train, int):
            return self.train
        repeats = np.ones(self.train, np.uint8)
        if self.test is not None:
            repeats[self.test] = 0
        return repeats

    @property
    def test_repeats(self) -> np.ndarray:
        """How often each row is held out."""
        return np.bincount(
            np.zeros(0, int) if self.test is None else self.test, minlength=len(self.repeats)
        )

    def scored_rows(self, data: Dataset) -> np.ndarray:
        """The rows whose predictions its score needs: all of them, if their losses are coupled."""
        if self.test is None:
            return np.zeros(0, int)
        return np.arange(len(data.y)) if data.loss._couples_rows else self.test

    def weights(self, data: Dataset, target: int | None = None) -> np.ndarray:
        """The training weights, which sum to 1 over the rows.

        Where they differ by target, they are those of ``target``, or else of shape (rows, targets).
        """
        weights = data.entry_weights
        if weights.ndim == 2 and target is not None:
            weights = weights[:, target]
        if self.test is not None or not isinstance(self.train, int):
            weights = (weights.T * self.repeats).T
        shares: np.ndarray = weights / weights.sum(0)
        return shares


def everything(data: Dataset) -> Split:
    return Split(len(data.y))


def overlap(folds: list[Split], weights: Any) -> Any:
    """How many of the folds hold out a row, on average over all that they hold out.

    It is 1 where no two folds share a row, and R for R repeats of them. The variance of the mean
    score of independent rows is that many times what it would be if every fold had new rows.
    """
    counts = np.zeros(len(weights))
    for fold in folds:
        counts[fold.test] += 1
    return 1 if counts.max() <= 1 else (weights * counts**2).sum() / (weights * counts).sum()


def checked_split(data: Dataset, train: Any, test: Any, name: str) -> Split:
    train, test = _rows(train, data, name), None if test is None else _rows(test, data, name)
    repeats = np.bincount(train, minlength=len(data.y))
    if not (data.weights * repeats).any():
        raise ValueError(f"{name} has no training row of positive weight")
    require_enough(data, (data.entry_weights.T * repeats).T, f"the training rows of {name}")
    if test is not None and np.array_equal(
        (rest := Split(len(repeats), test, name)).repeats, repeats
    ):
        return rest
    return Split(repeats.astype(np.min_scalar_type(repeats.max())), test, name)


def collect(splits: Iterator[Split], count: int, what: str) -> list[Split]:
    """List about ``count`` splits, if there is room for so many like the first."""
    first = list(itertools.islice(splits, 1))
    size = sum(getattr(rows, "nbytes", 0) for each in first for rows in (each.train, each.test))
    require_room(f"{count:,} {what}", count * (size + _RECORD), np.uint8, f"ask for fewer {what}")
    return [*first, *splits]


def strata_of(data: Dataset) -> np.ndarray:
    """Each row's class or kind of ending, or zeros where there are none to balance."""
    if isinstance(data.loss, losses.Cox):
        return data.loss._events(data.y).astype(int)
    if isinstance(data.loss, losses.Ordinal):
        return np.asarray(data.y, int)
    if data.classes is None:
        return np.zeros(len(data.y), int)
    codes: np.ndarray = np.unique(data.y > 0.5, axis=0, return_inverse=True)[1]
    return codes.ravel()


def read_folds(data: Dataset, folds: Any, groups: Any, seed: int) -> list[Split]:
    """The splits that a ``folds`` argument stands for."""
    if groups is not None and not hasattr(folds, "get_n_splits"):
        raise ValueError("groups is for a splitter such as GroupKFold; or pass the ids as folds")
    compare_indexes(data.indexes | {"folds": index_of(folds), "groups": index_of(groups)})
    folds = list(folds) if isinstance(folds, Iterator) else folds
    if hasattr(folds, "get_n_splits"):
        splits = _by_splitter(data, folds, groups)
    elif isinstance(folds, list | tuple) and folds and isinstance(folds[0], list | tuple):
        splits = list(_by_pairs(data, folds))
    else:
        splits = _by_ids(data, *_read_ids(data, folds, seed))
    if not any(data.weights[split.test].any() for split in splits):
        raise ValueError("folds holds out no row of positive weight")
    return splits


def _by_pairs(data: Dataset, pairs: Iterable[Any]) -> Iterator[Split]:
    return (checked_split(data, train, test, f"fold {k}") for k, (train, test) in enumerate(pairs))


def _by_splitter(data: Dataset, splitter: Any, groups: Any) -> list[Split]:
    is_plain = data.classes is None and not isinstance(data.loss, losses.Cox)
    target = data.y if is_plain else strata_of(data)
    X = np.empty((len(data.y), 0)) if data.is_shared else data.X
    if np.ma.is_masked(groups):
        raise ValueError("groups must be free of missing values, but some are masked")
    groups = data.X.join("groups", groups) if data.is_shared else groups
    arguments = X, target, *(() if groups is None else (groups,))
    count = 0
    with contextlib.suppress(TypeError, ValueError, NotImplementedError):  # not all can tell
        count = int(splitter.get_n_splits(*arguments))
    return collect(_by_pairs(data, splitter.split(*arguments)), count, "folds")


def _read_ids(data: Dataset, folds: Any, seed: int) -> tuple[Iterable[Any], np.ndarray]:
    """The user's name for each fold, and the index of each row's fold."""
    if isinstance(folds, numbers.Number | str) or folds is None:
        count = checks.count("folds", folds, 2)
        return range(count), _deal(data, count, seed)
    folds = data.X.join("folds", folds) if data.is_shared else folds
    _, labels, ids = checks.labels("folds", folds)
    if ids.shape != data.y.shape[:1]:
        raise ValueError(f"folds must have one id for each of {len(data.y)} rows, not {ids.shape}")
    if len(labels) < 2:
        raise ValueError("folds must have two distinct ids or more")
    return labels, ids


def _by_ids(data: Dataset, labels: Iterable[Any], ids: np.ndarray) -> list[Split]:
    tests = np.split(np.argsort(ids, kind="stable"), np.cumsum(np.bincount(ids))[:-1])
    splits = [Split(len(ids), test, f"fold {k!r}") for k, test in zip(labels, tests, strict=True)]
    # A check reads every row, so it is kept for the folds that hold out the whole of some class.
    members = needed_rows(data, data.entry_weights).reshape(len(ids), -1)
    firsts = ids[members.argmax(axis=0)]
    for k in np.unique(firsts[~(members & (ids[:, None] != firsts)).any(axis=0)]):
        checked_split(data, ids != k, None, splits[k].name)
    return splits


def _deal(data: Dataset, count: int, seed: int) -> np.ndarray:
    """Shuffle, then deal each class out in turn, so that sizes and classes are balanced."""
    if count > (usable := np.count_nonzero(data.weights)):
        raise ValueError(f"folds is {count}, but there are only {usable} rows to hold out")
    luck = np.random.default_rng(seed).random(len(data.y))
    return np.asarray(np.argsort(np.lexsort((luck, strata_of(data), data.weights == 0))) % count)


def _rows(rows: Any, data: Dataset, name: str) -> np.ndarray:
    if np.ma.is_masked(rows):
        raise ValueError(f"{name} must be free of missing values, but some are masked")
    index, is_labels = index_of(rows), nw.dependencies.is_pandas_index(rows)
    rows, n_rows = np.asarray(rows), len(data.y)
    if rows.dtype == bool and rows.shape == (n_rows,):
        compare_indexes(data.indexes | {name: index})
        return np.flatnonzero(rows)
    if is_labels and not all(np.array_equal(each, range(n_rows)) for each in data.indexes.values()):
        raise ValueError(
            f"{name} gives its rows as a pandas index, which could hold labels or positions; pass "
            "X.index.get_indexer(rows) for labels, or rows.to_numpy() for positions"
        )
    if rows.ndim != 1 or (rows.size and rows.dtype.kind not in "iu"):
        raise ValueError(f"{name} must give its rows as indices or as a mask")
    rule = f"rows from 0 to {n_rows - 1}"
    checks.require(name, rows, (rows >= 0) & (rows < n_rows), rule, "entry")
    return np.asarray(rows, np.intp)
