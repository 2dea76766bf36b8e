"""The orders in which scikit-learn visits rows, so that a ``random_state`` means the same here."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from sklearn.utils import check_random_state

from jaxreg._native.library import core

_LARGEST = 2**31 - 1


def draw_seeds(random_state: Any, models: int, is_classifier: bool) -> list[int]:
    """A seed for each model."""
    rng = check_random_state(random_state)
    sources = map(check_random_state, rng.randint(_LARGEST, size=models)) if models > 1 else [rng]
    seeds = []
    for source in sources:
        if is_classifier:
            source.randint(1, _LARGEST)  # spent on something else there
        seeds.append(int(source.randint(_LARGEST)))
    return seeds


def orders(n_rows: int, seed: int | None) -> Iterator[np.ndarray]:
    """Each epoch's rows: the powers of one permutation, or always in order without a seed."""
    if seed is None:
        return itertools.repeat(np.arange(n_rows))
    rows = np.arange(n_rows)
    (core().sgd_shuffle if core() else _shuffle)(rows, seed or 1)
    return itertools.accumulate(itertools.repeat(rows), np.take)


def _shuffle(rows: np.ndarray, state: int) -> None:
    """Fisher–Yates, driven by Marsaglia's xorshift."""
    for i in range(len(rows) - 1):
        state ^= (state << 13) & 0xFFFFFFFF
        state ^= state >> 17
        state ^= (state << 5) & 0xFFFFFFFF
        j = i + (state & _LARGEST) % (len(rows) - i)
        rows[i], rows[j] = rows[j], rows[i]
