"""Searches for the k columns that leave the least residual. Columns and y have norm 1."""

from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
from scipy.linalg.lapack import dgeqrf, dtrtri

_RIDGE = 1e-10  # keeps dependent columns apart, far below anything that data can tell
_TIE = 1e-14


class Subset(NamedTuple):
    error: float
    columns: np.ndarray


def _triangle(M: np.ndarray) -> Any:
    return np.triu(dgeqrf(M)[0][: M.shape[1]])


def branch_and_bound(A: np.ndarray, b: np.ndarray, k: int, max_nodes: int) -> tuple[Subset, bool]:
    """The best subset found, and whether the search ended, which proves it the best.

    A node has columns that are in, and candidates, with those projected off. No subset of the
    candidates fits better than all of them less any one that it lacks.
    """
    p = A.shape[1]
    root = _triangle(np.block([[A, b[:, None]], [_RIDGE * np.eye(p), np.zeros((p, 1))]]))
    best, stack = Subset(np.inf, np.arange(k)), [(0.0, np.arange(0), np.arange(p), root)]
    for _ in range(max_nodes):
        while stack and stack[-1][0] >= best.error * (1 - _TIE) - _TIE**1.5:
            stack.pop()
        if not stack:
            return best, True
        _, chosen, candidates, M = stack.pop()
        wanted = k - len(chosen)
        if wanted == 1:
            columns, y = M[:, :-1], M[:, -1]
            errors = np.sum((y[:, None] - columns * (y @ columns / np.sum(columns**2, 0))) ** 2, 0)
            if errors.min() < best.error:
                best = Subset(errors.min(), np.append(chosen, candidates[errors.argmin()]))
            continue
        R = _triangle(M)
        inverse = dtrtri(R[:-1, :-1])[0]
        without = R[-1, -1] ** 2 + (inverse @ R[:-1, -1]) ** 2 / np.sum(inverse**2, axis=1)
        order = np.argsort(-without)  # the most needed first, so that most branches are cut
        if len(order) > wanted and without[order[wanted]] >= best.error:
            continue
        R, candidates = _triangle(R[:, np.append(order, -1)]), candidates[order]
        if (error := R[wanted:, -1] @ R[wanted:, -1]) < best.error:
            best = Subset(error, np.append(chosen, candidates[:wanted]))
        for j in range(wanted if len(order) > wanted else 0):  # the first candidate left out
            if (bound := without[order[j]]) < best.error:
                kept = np.append(chosen, candidates[:j])
                stack.append((bound, kept, candidates[j + 1 :], R[j:, j + 1 :]))
    return best, not stack


def swap_search(A: np.ndarray, b: np.ndarray, k: int, start: np.ndarray) -> Subset:
    """Add the best column until there are k, then make the best swap until none helps."""
    columns, best = list(start), Subset(np.inf, start)
    while True:
        size = len(columns)
        Q, R = np.linalg.qr(np.vstack([A[:, columns], _RIDGE * np.eye(size)]))
        along, level = Q[: len(b)].T @ A, Q[: len(b)].T @ b
        miss = b - Q[: len(b)] @ level
        correlations, room = miss @ A, np.maximum(1 - np.sum(along**2, axis=0), 1e-13)
        room[columns] = np.inf
        if size < k:
            columns.append(np.argmax(np.where(np.isinf(room), -1, correlations**2 / room)))
            continue
        if not miss @ miss < best.error * (1 - 1e-12):
            return best
        best = Subset(miss @ miss, np.array(columns))
        # Row i is the unit direction that column i alone adds to the span.
        own = scipy.linalg.solve_triangular(R, np.eye(size))
        own /= np.linalg.norm(own, axis=1, keepdims=True)
        shared, lost = own @ along, (own @ level)[:, None]
        gains = (correlations + shared * lost) ** 2 / (room + shared**2) - lost**2
        i, j = np.unravel_index(gains.argmax(), gains.shape)
        if not gains[i, j] > 0:
            return best
        columns[i] = j
