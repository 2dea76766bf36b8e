"""The orders in which scikit-learn visits rows, so that a ``random_state`` means the same here."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from sklearn.utils import check_random_state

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
    rows, state = list(range(n_rows)), seed or 1
    for i in range(n_rows - 1):  # Fisher–Yates, driven by Marsaglia's xorshift
        state ^= (state << 13) & 0xFFFFFFFF
        state ^= state >> 17
        state ^= (state << 5) & 0xFFFFFFFF
        j = i + (state & _LARGEST) % (n_rows - i)
        rows[i], rows[j] = rows[j], rows[i]
    return itertools.accumulate(itertools.repeat(np.array(rows)), np.take)
