"""Resamples: the rows of each refit."""

import dataclasses
from collections.abc import Iterable, Sized
from typing import Any

import numpy as np

from jaxreg._core import checks
from jaxreg._data.dataset import Dataset
from jaxreg._data.folds import Split, checked_split, collect, strata_of


@dataclasses.dataclass(frozen=True)
class _Resampling:
    count: int = 100
    _: dataclasses.KW_ONLY
    seed: int = 0

    def __post_init__(self) -> None:
        checks.count("count", self.count)

    def _draw(self, rng: np.random.Generator, rows: np.ndarray) -> np.ndarray:
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class Bootstrap(_Resampling):
    """``count`` refits on rows drawn with replacement; for a classifier, within each class.

    >>> jr.path(X, y, lams=5, resamples=jr.Bootstrap(4, seed=1)).resamples.coef.shape
    (4, 5, 10)
    """

    def _draw(self, rng: np.random.Generator, rows: np.ndarray) -> np.ndarray:
        return rng.choice(rows, len(rows))


@dataclasses.dataclass(frozen=True)
class Subsample(_Resampling):
    """``count`` refits on a ``fraction`` of the rows, as in stability selection.

    Rows are drawn without replacement; for a classifier, within each class.

    >>> jr.path(X, y, lams=[0.5], resamples=jr.Subsample(20)).selection_frequency[0, :3]
    array([0., 0., 1.])
    """

    fraction: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.number("fraction", self.fraction, most=1, positive=True)

    def _draw(self, rng: np.random.Generator, rows: np.ndarray) -> np.ndarray:
        return rng.choice(rows, max(1, round(self.fraction * len(rows))), replace=False)


def count_resamples(resamples: Any) -> int:
    """How many there are, as far as that is known before any is drawn."""
    if isinstance(resamples, _Resampling):
        return int(resamples.count)
    return len(resamples) if isinstance(resamples, Sized) else 0


def read_resamples(data: Dataset, resamples: Any) -> list[Split]:
    """The splits that a ``resamples`` argument stands for."""
    if resamples is None:
        return []
    if isinstance(resamples, _Resampling):
        rng = np.random.default_rng(resamples.seed)
        strata = strata_of(data)
        members = [np.flatnonzero((strata == k) & (data.weights > 0)) for k in np.unique(strata)]
        members = [rows for rows in members if len(rows)]
        draws: Iterable[Any] = (
            np.concatenate([resamples._draw(rng, rows) for rows in members])
            for _ in range(resamples.count)
        )
    elif isinstance(resamples, Iterable) and not isinstance(resamples, str):
        draws = resamples
    else:
        raise TypeError(
            "resamples must be jr.Bootstrap(...), jr.Subsample(...) or arrays of rows, "
            f"not {resamples!r}"
        )
    splits = (checked_split(data, rows, None, f"resample {k}") for k, rows in enumerate(draws))
    return collect(splits, count_resamples(resamples), "resamples")
