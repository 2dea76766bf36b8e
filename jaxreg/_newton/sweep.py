"""A sweep as one pure program: its loops over chunks, λ and Newton steps all run on the device."""

import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreg._backend import Cells, Job, padded, pieces
from jaxreg._core.arrays import apply_if, lead, namespace, select
from jaxreg._core.status import Status
from jaxreg._designs.moments import Products
from jaxreg._designs.system import System
from jaxreg._newton.driver import Driver, Trail, has_null_model, null_tolerance, overwhelming
from jaxreg._newton.gram import count_segments, entries_of_gram, solve_systems
from jaxreg._newton.lane_problem import differentiable
from jaxreg._newton.lanes import Lane, Model, lanes_of
from jaxreg._newton.plan import entries_per_lane
from jaxreg._newton.steps import Iterate
from jaxreg._penalties.penalty import Penalty
from jaxreg._solvers.implicit import frozen

_NOWHERE = np.iinfo(np.int32).max  # an index that is out of any range


class Swept(NamedTuple):
    """Arrays with the axes (split, λ, ...), and last the target, where targets are independent."""

    cells: Cells  # only the leading splits that hold nothing out have a coef and a level
    centre: Array  # of X, at which the level is taken
    scores: Array | None


class Rows(NamedTuple):
    """The data that lanes are cut from, and for each split how it uses the rows."""

    y: Any
    offset: Any  # only its first row, if it is 0
    weights: Any  # (rows,), or (rows, targets)
    tests: Any  # (splits, held-out rows), padded with each split's last
    n_tests: Any  # (splits,)

    @classmethod
    def of(cls, job: Job) -> "Rows":
        tests = [np.zeros(0, int) if each.test is None else each.test for each in job.splits]
        counts = np.array([len(test) for test in tests], np.int32)
        indices = [padded(test if len(test) else [0], int(counts.max(initial=1))) for test in tests]
        data = job.data
        offset = data.offset if data.has_offset else data.offset[:1]
        arrays = data.boundary.as_floats((data.y, offset, data.entry_weights))
        return cls(*arrays, np.array(indices, np.int32), counts)

    def held_out(self, splits: Any, targets: Any) -> "HeldOutRows":
        """For the lanes of these splits and targets; with no ``targets``, for all of y."""
        rows = self.tests[splits]
        place = rows if targets is None else (rows, targets[:, None])
        is_real = np.arange(rows.shape[1]) < self.n_tests[splits, None]
        weights = self.weights[rows if self.weights.ndim == 1 else place]
        weights = namespace(weights).where(lead(is_real, weights), weights, 0)
        return HeldOutRows(rows, self.y[place], self.offsets[place], weights)

    @property
    def offsets(self) -> Any:
        shape = len(self.y), *self.offset.shape[1:]
        return namespace(self.offset).broadcast_to(self.offset, shape)


class HeldOutRows(NamedTuple):
    rows: Any
    y: Any
    offset: Any
    weights: Any  # 0 on the padding


def sweep(job: Job, point: int, lams: Array, score: Any = None) -> Swept:
    """Solve every split × target of a grid point at ``lams``, most regularized first.

    It is pure, and its coefficients, values and scores have implicit derivatives. ``score`` is a
    callable pytree. It gets y, z and the weights of the rows that one problem holds out, padded
    with rows of weight 0, and may return any array, such as z itself. Where no weight is held
    out, the score means nothing. Call this function within `Job.computing`.
    """
    data, penalty, features = job.data, job.penalties[point], job.data.X.shape[1]
    model = Model.of(data, job.fit_intercept, job.standardize, job.resources)
    by_gram = job.suits_gram and job.resolved[point].is_convex
    entries = entries_per_lane(model, data.n_outputs // len(job.targets), len(lams))
    entries += sum(entries_of_gram(features, len(lams))) * by_gram
    most = job.fitting(entries, len(job.splits) * len(job.targets))
    splits = pieces(range(len(job.splits)), most)
    targets = pieces(job.targets, most // len(splits[0]))
    chunks = [
        np.array([padded(span, len(spans[0])) for span in spans], np.int32)
        for spans in zip(*itertools.product(splits, targets), strict=True)
    ]
    repeats = np.stack([split.repeats for split in job.splits])
    n_kept = sum(split.test is None for split in job.splits)
    limits = job.tol, np.int32(job.max_steps)
    n_lanes = len(splits[0]) * len(targets[0])
    segments = count_segments(job, n_lanes, job.room - n_lanes * entries) if by_gram else 0
    traits = job.n_targets, n_kept, job.sweeps_bound, segments
    arrays = Rows.of(job), repeats, *chunks, data.boundary.as_floats(lams)
    return Swept(*_solve_chunks(model, penalty, score, *arrays, *limits, *traits))


@functools.partial(jax.jit, static_argnames=("n_targets", "n_kept", "sweeps_bound", "segments"))
def _solve_chunks(
    model: Model,
    penalty: Penalty,
    score: Any,
    data: Rows,
    repeats: Array,
    split_chunks: Array,
    target_chunks: Array,
    lams: Array,
    tol: Array,
    max_steps: Array,
    n_targets: int,
    n_kept: int,
    sweeps_bound: bool,
    segments: int,
) -> tuple[Cells, Array, Array | None]:
    """A chunk's lanes are each of its splits with each of its targets.

    Gram matrices come first, with paths cut into so many ``segments``, unless that is 0.
    """

    @jax.jit  # so that it is traced once, for its shapes and for the loop
    def solve(own_splits: Array, own_targets: Array) -> tuple[Cells, Array | None]:
        splits, targets = _pairs(own_splits, own_targets)
        columns = targets if n_targets else None
        y, offset = (v.T[targets] if n_targets else v[None] for v in (data.y, data.offsets))
        weights = (
            data.weights.T[targets] if n_targets and data.weights.ndim == 2 else data.weights[None]
        )
        weights *= lead(repeats[splits], weights)
        weights /= weights.sum(axis=1, keepdims=True)
        lanes = lanes_of(model, penalty, y, offset, weights, columns, sweeps_bound)

        def on_rows() -> Cells:
            span = -has_null_model(penalty), len(lams)
            cells: Cells = solve_path(model, lanes, lams, tol, max_steps, *span)[0]
            return cells

        def on_gram() -> Cells:
            systems = _systems(model, lanes, len(own_splits))
            by_split = solve_systems(systems, penalty, own_targets, lams, tol, max_steps, segments)
            cells: Cells = jax.tree.map(_by_lane, by_split)
            is_open = (tol > 0) & jnp.any(cells.status != Status.CONVERGED)
            return apply_if(is_open, lambda _: on_rows(), cells)

        held_out = data.held_out(splits, columns)

        @jax.checkpoint  # or a gradient would keep arrays along the rows for every λ
        def at(pair: tuple[Array, Cells]) -> tuple[Cells, Array | None]:
            lam, cells = pair
            penalties = jax.vmap(lambda lane: lane.penalty_at(lam))(lanes)
            cells = differentiable(model, lanes._replace(penalty=penalties), cells, tol)
            return cells, score and _scores_at(model, held_out, score, cells)

        solved: tuple[Cells, Array | None] = lax.map(
            at, (lams, frozen(on_gram if segments else on_rows))
        )
        return solved

    def enter(tables: Any, chunk: tuple[Array, Array]) -> tuple[Any, None]:
        # Padding repeats an index, and must be left out or its derivative would count twice.
        splits, targets = _pairs(*(jnp.where(_is_repeat(v), _NOWHERE, v) for v in chunk))

        def put(table: Array, values: Array) -> Array:
            place = table.at[splits, ..., targets]
            return place.set(values.swapaxes(0, 1), mode="drop", unique_indices=True)

        return jax.tree.map(put, tables, solve(*chunk)), None

    def table(like: Any, n_splits: int = len(repeats)) -> Array:
        return jnp.zeros((n_splits, len(lams), *like.shape[2:], max(n_targets, 1)), like.dtype)

    cells, scores = solve.eval_shape(split_chunks[0], target_chunks[0])
    kept = {name: table(getattr(cells, name), n_kept) for name in ("coef", "level")}
    tables = jax.tree.map(table, cells)._replace(**kept), jax.tree.map(table, scores)
    tables, _ = lax.scan(enter, tables, (split_chunks, target_chunks))
    cells, scores = tables if n_targets else jax.tree.map(lambda values: values[..., 0], tables)
    return cells, model.centre, scores


def _pairs(splits: Array, targets: Array) -> tuple[Array, Array]:
    return jnp.repeat(splits, len(targets)), jnp.tile(targets, len(splits))


def _is_repeat(indices: Array) -> Array:
    return jnp.diff(indices, prepend=-1) == 0


def _by_lane(values: Array) -> Array:
    """From the axes (split, λ, ..., target) to (λ, lane, ...)."""
    moved = jnp.moveaxis(values, (0, -1), (1, 2))
    return moved.reshape(len(moved), -1, *moved.shape[3:])


def _systems(model: Model, lanes: Lane, n_splits: int) -> System:
    """Each split's least-squares problem. Its lanes are together, and differ only in target."""

    def of_split(lanes: Lane) -> System:
        weights, design = lanes.weights[0], model.design
        centring = model.fit_intercept.astype(weights.dtype)
        mean, rest = centring * design.tdot(weights), centring * (lanes.y @ weights)
        y = jnp.where(weights > 0, lanes.y - rest[:, None], 0)
        xx: Any = design.gram(weights, centring)
        yx = design.tdot((weights * y).T).T
        form = lanes.penalty.separable  # which pins the columns that only repeat the intercept
        is_used = ~jnp.all((form.lower == 0) & (form.upper == 0), axis=0)
        products = Products(xx * jnp.outer(is_used, is_used), yx * is_used, y**2 @ weights)
        return System(products, None, lanes.scale[0], model.centre, mean, lanes.level + rest)

    return jax.vmap(of_split)(jax.tree.map(lambda v: v.reshape(n_splits, -1, *v.shape[1:]), lanes))


@jax.jit
def solve_path(
    model: Model, lanes: Lane, lams: Array, tol: Array, max_steps: Array, first: Array, stop: Array
) -> tuple[Cells, Iterate]:
    """Cells with the axes (λ, lane, ...), solved from index ``first`` to before ``stop``.

    Index −1 is the null model. The last iterate is returned too.
    """

    @jax.jit
    def stage(k: Array, trail: Trail) -> tuple[Trail, Iterate, Cells]:
        null = overwhelming(lams.dtype), null_tolerance(tol)
        driver = Driver(model, lanes, max_steps, trail=trail)
        state = driver.solve(*select(k < 0, null, (lams[k], tol)))
        return driver.trail._replace(is_first=k < 0), state, driver.cells(state, tol)

    def enter(k: Array, carry: tuple[Trail, Iterate, Cells]) -> tuple[Trail, Iterate, Cells]:
        trail, state, cells = stage(k, carry[0])
        put = functools.partial(lax.dynamic_update_index_in_dim, index=jnp.maximum(k, 0), axis=0)
        return trail, state, jax.tree.map(put, carry[2], cells)

    first, stop, trail = jnp.int32(first), jnp.int32(stop), Trail.of(model, lanes)
    _, state, cells = stage.eval_shape(first, trail)
    state = jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), state)
    cells = jax.tree.map(lambda like: jnp.zeros((len(lams), *like.shape), like.dtype), cells)
    _, state, cells = lax.fori_loop(first, stop, enter, (trail, state, cells))
    return cells, state


@jax.jit
def path_scores(model: Model, held_out: HeldOutRows, score: Any, cells: Cells) -> Array:
    """The ``score`` of cells with the axes (λ, lane, ...)."""
    scores: Array = lax.map(functools.partial(_scores_at, model, held_out, score), cells)
    return scores


def _scores_at(model: Model, held_out: HeldOutRows, score: Any, cells: Cells) -> Array:
    def one(test: HeldOutRows, cells: Cells) -> Any:
        # All the rows are multiplied, since gathering each lane's own would copy X.
        z = model.design.dot(cells.coef)[test.rows] + cells.level
        weights = jnp.where(test.weights.any(), test.weights, 1)  # 0/0 would spoil every gradient
        return score(test.y, z + test.offset, weights)

    scores: Array = jax.vmap(one)(held_out, cells)
    return scores
