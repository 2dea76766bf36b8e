"""Real refits, for the rows whose leave-one-out prediction one Newton step gets wrong.

No formula tells which rows those are, since leaving out a row may change the fit's zeros. So the
rows most in doubt are refitted first, and the step's error on them shows whether to go on.
"""

import dataclasses
import functools
from typing import Any

import numpy as np

from jaxreg._analysis.study import StudiedFit, Study
from jaxreg._backend import Task
from jaxreg._core.boundary import EXACT
from jaxreg._core.workers import Workers
from jaxreg._data.folds import Split
from jaxreg._linear.engines import choose_backend
from jaxreg._linear.problem import TOLERANCES
from jaxreg._sweep.extension import has_failed
from jaxreg._sweep.schedule import tasks_from
from jaxreg._sweep.tables import held_out_predictor

_ACCURACY = 0.01  # of the mean deviance: the error that may be left in the rows not refitted
_FIRST_BATCH = 8  # rows; with fewer, the step may be right on all of them by chance


class Refits:
    """A study's fits without one row each. A row is refitted once, along the whole path."""

    def __init__(self, study: Study) -> None:
        self._study = study
        self._known: dict[int, np.ndarray] = {}  # a row's z, with λ first
        self._statuses: list[np.ndarray] = []
        self._residuals: list[np.ndarray] = []

    def correct(self, solved: StudiedFit, stepped: np.ndarray) -> np.ndarray:
        """Each row's z without it: that of the Newton step, ``stepped``, or else of a refit."""
        is_lost = np.isnan(stepped).any(axis=1)
        # With no penalty, nothing decides the prediction of a row that the fit interpolates.
        rows = np.flatnonzero((solved.weights > 0) & ~(is_lost & solved.is_unpenalized))
        if solved.is_step_exact and not is_lost[rows].any():
            return stepped

        guessed = self._deviances(solved, stepped)
        doubts = self._doubts(solved, guessed)
        queue = rows[np.argsort(-doubts[rows], kind="stable")]
        size = max(_FIRST_BATCH, int(np.isinf(doubts[rows]).sum()))
        z = stepped.copy()
        found = guessed
        error_per_doubt = 1.0
        while error_per_doubt * doubts[queue].sum() > _ACCURACY * _excess(found, solved.weights):
            batch = queue[:size]
            queue = queue[size:]
            size += size // 2
            z[batch] = self._at(batch, solved)
            found = self._deviances(solved, z)
            judged = batch[np.isfinite(found[batch] + doubts[batch])]
            if doubt := doubts[judged].sum():
                error_per_doubt = solved.weights[judged] @ abs(found - guessed)[judged] / doubt
            # The step may have been right so far by chance.
            error_per_doubt = max(error_per_doubt, 1 / (len(rows) - len(queue)))
        return z

    def report(self) -> None:
        """Warn about the refits that did not converge."""
        if self._statuses:
            status, residual = (np.concatenate(v) for v in (self._statuses, self._residuals))
            boundary = self._study.data.boundary
            boundary.report(
                "loo",
                status,
                residual,
                boundary.tolerance(self._study.options.get("tol"), *TOLERANCES),
            )

    def _deviances(self, solved: StudiedFit, z: np.ndarray) -> np.ndarray:
        data = self._study.data
        y = np.asarray(data.y[..., *solved.columns], float)
        with np.errstate(all="ignore"):
            values = EXACT.cast(data.loss)._deviances(y, z.reshape(y.shape))
        return np.where(solved.weights > 0, np.reshape(values, (len(z), -1)).sum(axis=1), 0)

    def _doubts(self, solved: StudiedFit, guessed: np.ndarray) -> np.ndarray:
        """What each row's share of the mean deviance might be off by.

        That is as much as the step changed it. A row that stands out in some column may also keep
        that column's coefficient at 0, which the step cannot see.
        """
        hidden = _excess(solved.rows.deviance, solved.weights) * self._prominence
        with np.errstate(invalid="ignore"):
            doubts = solved.weights * (abs(guessed - solved.rows.deviance) + hidden)
        return np.asarray(np.where(np.isnan(doubts), np.inf, doubts))

    @functools.cached_property
    def _prominence(self) -> np.ndarray:
        """Each row's largest sum of squares in any column, over that of all the other rows."""
        X, weights = self._study.data.X, self._study.data.weights
        if self._study.data.is_dense:
            squares = weights[:, None] * np.square(X - np.median(X, axis=0), dtype=float)
            others = squares.sum(axis=0) - squares
            return np.asarray(np.divide(squares, others, 0 * others, where=others > 0).max(axis=1))
        entries = X.tocoo()
        squares = weights[entries.row] * np.square(entries.data, dtype=float)
        others = np.bincount(entries.col, squares)[entries.col] - squares
        largest = np.zeros(len(weights))
        np.maximum.at(
            largest, entries.row, np.divide(squares, others, 0 * others, where=others > 0)
        )
        return largest

    def _at(self, rows: np.ndarray, solved: StudiedFit) -> np.ndarray:
        if new := [row for row in rows.tolist() if row not in self._known]:
            self._solve(new)
        place: Any = solved.place, ..., *solved.columns
        found = [self._known[row][place] for row in rows.tolist()]
        return np.reshape(found, (len(rows), -1))

    def _solve(self, rows: list[int]) -> None:
        study, data = self._study, self._study.data
        with Workers(study.resources.own_devices) as workers:
            job = study.job(workers)
            folds = [Split(len(data.y), np.array([row])) for row in rows]
            job = dataclasses.replace(job, splits=job.splits + folds)
            order = np.argsort(study.lams if job.sweeps_bound else -study.lams, kind="stable")
            backend = choose_backend(job)
            z = np.empty((len(rows), len(order), *data.outputs))

            def work(task: Task) -> None:
                for paths in backend.solve(task, 0, study.lams[order]):
                    k, status = paths.split - 1, paths.cells.status
                    own = held_out_predictor(job, paths, np.array([rows[k]]))[:, 0]
                    is_lost = has_failed(status).reshape(
                        status.shape + (1,) * (own.ndim - status.ndim)
                    )
                    place: Any = k, order, *paths.target_index(job)
                    z[place] = np.where(is_lost, np.nan, own)
                    self._statuses.append(np.ravel(status))
                    self._residuals.append(np.ravel(paths.cells.residual))

            backend.run(work, tasks_from(backend, 1))
        self._known.update(zip(rows, z, strict=True))


def _excess(deviances: np.ndarray, weights: np.ndarray) -> float:
    """The mean deviance, but for any constant that a user's loss adds to every row's."""
    known = np.isfinite(deviances) & (weights > 0)
    return float(weights[known] @ (deviances[known] - deviances[known].min(initial=np.inf)))
