"""The automatic λ grid."""

import functools
import sys

import numpy as np

from jaxreg._backend import Backend, Job
from jaxreg._core.arrays import lead
from jaxreg._core.processes import of_each_part, over_rows
from jaxreg._core.workers import Workers
from jaxreg._data.dataset import Dataset
from jaxreg._designs.centring import column_moments
from jaxreg._designs.probing import probe_columns
from jaxreg._designs.system import column_scale
from jaxreg._linear.engines import choose_backend
from jaxreg._linear.problem import make_job, settings_of
from jaxreg._penalties.balls import L1Ball, L2Ball
from jaxreg._penalties.bounded import Bounded
from jaxreg._penalties.elementwise import l1, l2, nonnegative
from jaxreg._penalties.groups import Groups
from jaxreg._penalties.k_sparse import KSparse
from jaxreg._penalties.penalty import Penalty
from jaxreg._penalties.simplex import Simplex

# By whether the penalty has a λmax, and whether there are more rows than features.
_DEPTHS = {(True, True): 1e-4, (True, False): 1e-2, (False, True): 1e-7, (False, False): 1e-6}
_MOST_DISPARITY = 1e30
_DISPARITY = 300  # of the columns' spreads, beyond which the grid reaches further
_SAMPLE = 256  # rows that give those spreads
# The correlation with the residual from which a column matters, by whether the data is tall. On
# tall data a weaker one explains under 0.1% of the error; on wide data, chance gives as much.
_CORRELATIONS = {True: 0.03, False: 0.3}
_RIDGE_DEPTH = 0.01  # times the λ that stills the narrowest column under a ridge term
_LITTLE_NOISE = 0.01  # of the null model's error; with less, even slight shrinkage shows


class Scales:
    """Where λ matters at one grid point. Each part is worked out when it is first needed."""

    def __init__(self, backend: Backend, point: int) -> None:
        self.job = backend.job
        self.point = point
        self._backend = backend
        self._penalty = self.job.resolved[point]
        rows, features = self.job.data.X.shape
        self._is_tall = rows > features or backend.basis is not None

    @property
    def top(self) -> float:
        """λmax; or without one, the λ at which ridge terms leave a tenth of a degree of freedom."""
        lam_max, stiff = self._tops
        return float(lam_max or stiff or 1)

    @property
    def has_top(self) -> bool:
        """Whether the fit stays as it is beyond the grid's most regularizing end."""
        if self.job.sweeps_bound:
            return isinstance(_bounded(self.job.penalties[self.point]), KSparse)
        sparse = self._weights(True)
        has_ridge = (self._weights(False) > 0) | bool(self._penalty.smooth)
        return bool(self._tops[0]) and not (sparse.any() and has_ridge[sparse == 0].any())

    def has_bottom(self, unexplained: float) -> bool:
        """Whether the last bound is as good as none: on tall data, unless the noise is slight."""
        if not self.job.sweeps_bound or self.has_top:
            return False
        return self._is_tall and unexplained > _LITTLE_NOISE

    @property
    def ceiling(self) -> float:
        """A λ at which the coefficients that have only a ridge term are all but 0; or 0."""
        return 0.0 if self.job.sweeps_bound or self.has_top else float(self._tops[1])

    @property
    def depth(self) -> float:
        """The default ``lam_ratio``."""
        is_sparse = bool(self._tops[0])
        return _DEPTHS[is_sparse, self._is_tall] / self.disparity ** (1 if is_sparse else 2)

    @property
    def disparity(self) -> float:
        """The widest column's spread over a typical one's where that is large, and else 1.

        A column such as a timestamp sets the top far above where a typical column matters.
        """
        if self._backend.basis is not None:
            return 1.0
        spreads = self._for_penalty(self._spreads, is_sparse=bool(self._tops[0]))
        ratio = float(spreads[0] / spreads[len(spreads) // 2])
        return ratio if ratio > _DISPARITY else 1.0

    @property
    def weakest_ratio(self) -> float:
        """The ``lam_ratio`` at which every column has had its chance."""
        return min(self.depth, self.floor(1) / self.top)

    def floor(self, unexplained: float) -> float:
        """A λ at which the narrowest column has entered, if it matters.

        Under a sparse term a column enters in proportion to its spread and to that of the
        residual, whose variance is the share ``unexplained`` of y's. Under a ridge term it enters
        in proportion to its variance.
        """
        basis = self._backend.basis
        if self.job.sweeps_bound or (basis is not None and basis.kernel.kind != "linear"):
            return np.inf
        rows = np.count_nonzero(self.job.data.weights)
        # A column that the sample of rows finds constant may be a rare flag.
        spreads = np.where(self._spreads == 0, rows > _SAMPLE, self._spreads)

        def narrowest(is_sparse: bool) -> float:
            """Relative to the widest. As many columns as rows leave nothing to the others."""
            widest = self._for_penalty(spreads, is_sparse)[:rows]
            return float(widest[-1] / widest[0])

        lam_max, stiff = self._tops
        sparse = lam_max * _CORRELATIONS[self._is_tall] * narrowest(True) * unexplained**0.5
        return min(sparse or np.inf, _RIDGE_DEPTH * stiff * narrowest(False) ** 2 or np.inf)

    @functools.cached_property
    def _tops(self) -> tuple[float, float]:
        with self._backend.computing():
            return self._backend.scales(self.point)

    @functools.cached_property
    def _spreads(self) -> np.ndarray:
        """Each column's range, as the penalty sees it. That of dense X is from a sample of rows."""
        data = self.job.data
        features = self.job.data.X.shape[1]
        if self.job.standardize:
            return np.ones(features)
        if data.is_operator:  # random products give the standard deviations, which serve as well
            return probe_columns(data.X, data.weights, is_centred=True).norms
        if data.is_dense:
            used = np.flatnonzero(data.weights)
            values = over_rows(data.X, used[:: -(-len(used) // _SAMPLE)], lambda X, rows: X[rows])
        else:
            ends = of_each_part(
                data.X, lambda X: [X.max(axis=0).toarray(), X.min(axis=0).toarray()]
            )
            values = np.reshape(ends, (-1, features))
        low = values.min(axis=0).astype(float)
        high = values.max(axis=0).astype(float)
        rounding = 4 * np.finfo(data.boundary.dtype).eps * abs(high)
        with np.errstate(all="ignore"):
            return np.asarray(np.where(high - low > rounding, high - low, 0))

    def _weights(self, is_sparse: bool) -> np.ndarray:
        """What each column's coefficient is multiplied by in the sparse or the ridge terms."""
        form = self._penalty.separable
        weights = np.asarray(form.l1 if is_sparse else np.sqrt(form.l2), float)
        for block in self._penalty.blocks if is_sparse else ():
            if isinstance(block.atom, Groups):
                groups, sizes = block.atom.membership(weights.shape)
                weights = weights + block.strength * sizes[groups].reshape(weights.shape)
        return np.asarray(np.max(weights.reshape(len(weights), -1), axis=1))

    def _for_penalty(self, spreads: np.ndarray, is_sparse: bool) -> np.ndarray:
        """The penalized columns' spreads over their weights, from the widest down."""
        weights = self._weights(is_sparse)
        with np.errstate(all="ignore"):
            spreads = spreads / weights if weights.any() else spreads
        spreads = -np.sort(-spreads[(spreads > 0) & (spreads < np.inf)])
        return np.maximum(spreads, spreads[0] / _MOST_DISPARITY) if len(spreads) else np.ones(1)


def automatic_lams(scales: Scales, count: int, ratio: float | None) -> np.ndarray:
    """A geometric grid from the top of ``scales`` down to ``ratio`` times it."""
    if scales.job.sweeps_bound:
        return _automatic_bounds(scales, count, ratio)
    return scales.top * np.geomspace(1, ratio or scales.depth, count)


def continued(job: Job, lams: np.ndarray, count: int) -> np.ndarray:
    """The ``count`` values after an automatic grid (grid point, λ), or before it if negative."""
    if count < 0:
        return np.asarray(lams[:, :1] * (lams[:, 1:2] / lams[:, :1]) ** np.arange(count, 0))
    if job.sweeps_bound and any(isinstance(_bounded(each), KSparse) for each in job.penalties):
        most = min(lams.shape[1] + count, *(most_bounds(job.data, p) for p in job.penalties))
        return np.asarray(lams[:, :1] * np.arange(lams.shape[1] + 1, most + 1))
    return np.asarray(lams[:, -1:] * (lams[:, -1:] / lams[:, -2:-1]) ** np.arange(1, count + 1))


def _bounded(penalty: Penalty) -> Bounded:
    return next(term.atom for term in penalty._terms if isinstance(term.atom, Bounded))


def most_bounds(data: Dataset, penalty: Penalty) -> int:
    """How many distinct bounds an automatic grid can have: only counts of non-zeros run out."""
    rows, features = data.X.shape
    counts = min(features, max(rows // 2, 1)) * data.n_outputs
    return int(counts) if isinstance(_bounded(penalty), KSparse) else sys.maxsize


def _automatic_bounds(scales: Scales, count: int, ratio: float | None) -> np.ndarray:
    """Rising factors of a set's bound, up to where the equivalent penalty's grid would end."""
    job = scales.job
    penalty = job.penalties[scales.point]
    bounded = _bounded(penalty)
    if isinstance(bounded, KSparse):
        return np.arange(1, count + 1) / max(float(bounded.k), 1)
    others = Penalty(tuple(term for term in penalty._terms if term.atom is not bounded))
    twin = {L2Ball: l2(), L1Ball: l1(), Simplex: l1() + nonnegative()}[type(bounded)] + others
    with Workers(job.resources.own_devices) as workers:
        backend = choose_backend(make_job(job.data, [twin], settings_of(job), workers, n_lams=8))
        equivalent = type(scales)(backend, 0)
        lams = automatic_lams(equivalent, backend.job.n_lams, equivalent.weakest_ratio)
        with backend.computing():
            ends = [p.cells.coef[-1] for t in backend.tasks() for p in backend.solve(t, 0, lams)]
    w = np.concatenate(ends, axis=-1).astype(job.data.boundary.dtype)
    if job.standardize:
        _, variances = column_moments(job.data)
        w = w * lead(column_scale(variances, variances > 0, True), w)
    power = 2 if getattr(bounded, "squared_radius", None) is not None else 1
    top = bounded.share_used(np.asarray(w, float)) or 1
    return top * np.geomspace(ratio or 1e-2**power, 1, count)
