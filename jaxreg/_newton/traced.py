"""A job as one pure program, whose loops over chunks, λ and Newton steps all run on the device."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreg._backend import Cells, Job, PureBackend, PureScore, Solutions, padded, pieces
from jaxreg._core.arrays import Numbers, apply_if, lead
from jaxreg._core.module import Module, PyTree, static
from jaxreg._core.status import Status
from jaxreg._designs.moments import Products
from jaxreg._designs.system import System
from jaxreg._newton.gram import count_segments, entries_of_gram, solve_systems
from jaxreg._newton.held_out import SplitRows, lane_scores
from jaxreg._newton.lanes import Lane, Model, lanes_of
from jaxreg._newton.method import Control, Method, Solved
from jaxreg._newton.path import method_for, solve_path, with_derivatives
from jaxreg._newton.sizes import entries_per_lane
from jaxreg._penalties.penalty import Penalty
from jaxreg._solvers.implicit import frozen

_NOWHERE = np.iinfo(np.int32).max  # an index that is out of any range


class TracedBackend(PureBackend):
    def __init__(self, job: Job, by_gram: bool) -> None:
        """If ``by_gram``, the rows get only what Gram matrices cannot prove."""
        super().__init__(job)
        self._by_gram = by_gram

    def solve_all(self, lams: Array) -> Solutions:
        found: Solutions = solve_program(Program.of(self.job, self._by_gram), lams)
        return found


class Program(Module):
    """A job of one grid point, as a pytree."""

    model: Model
    penalty: Penalty
    control: Control
    rows: SplitRows
    repeats: Numbers  # (splits, rows): how often each row is trained on
    start: Array | None  # (targets or 1, features, ...)
    score: PureScore | None
    splits: Numbers  # (chunks, splits in each), padded. A chunk's lanes pair these with its targets
    targets: Numbers
    n_targets: int = static()
    n_kept: int = static()  # the splits that hold nothing out, which come first
    sweeps_bound: bool = static()
    segments: int = static()  # into which paths on Gram matrices are cut; 0 for none

    @classmethod
    def of(cls, job: Job, by_gram: bool) -> "Program":
        data = job.data
        model = Model.of(job)
        entries = entries_per_lane(model, data.n_outputs // len(job.targets), job.n_lams)
        entries += sum(entries_of_gram(data.X.shape[1], job.n_lams)) * by_gram
        most = job.fitting(entries, len(job.splits) * len(job.targets))
        splits = pieces(range(len(job.splits)), most)
        targets = pieces(job.targets, most // len(splits[0]))
        n_lanes = len(splits[0]) * len(targets[0])
        chunks = list(itertools.product(splits, targets))
        return cls(
            model=model,
            penalty=job.penalties[0],
            control=Control.of(job, 0),
            rows=SplitRows.of(job),
            repeats=np.stack([split.repeats for split in job.splits]),
            start=job.start_of(np.arange(job.n_targets) if job.n_targets else None),
            score=job.score,
            splits=np.array([padded(own, len(splits[0])) for own, _ in chunks], np.int32),
            targets=np.array([padded(own, len(targets[0])) for _, own in chunks], np.int32),
            n_targets=job.n_targets,
            n_kept=job.n_kept,
            sweeps_bound=job.sweeps_bound,
            segments=count_segments(job, n_lanes, job.room - n_lanes * entries) if by_gram else 0,
        )

    def method(self, splits: Array, targets: Array) -> Method:
        """For a lane of each split and target."""
        rows = self.rows
        columns = targets if self.n_targets else None
        is_by_target = self.n_targets and rows.weights.ndim == 2
        weights = rows.weights.T[targets] if is_by_target else rows.weights[None]
        weights *= lead(self.repeats[splits], weights)
        weights /= weights.sum(axis=1, keepdims=True)
        y, offset = (v[None] if columns is None else v.T[columns] for v in (rows.y, rows.offsets))
        lanes = lanes_of(self.model, self.penalty, y, offset, weights, columns, self.sweeps_bound)
        return method_for(self.model, lanes, self.control)


@jax.jit
def solve_program(program: Program, lams: Array, known: Cells | None = None) -> Solutions:
    """The solutions with their derivatives. Those that are ``known`` need only the derivatives."""

    def enter(tables: PyTree, chunk: tuple[Numbers, Numbers]) -> tuple[PyTree, None]:
        # Padding repeats an index, and must be left out or its derivative would count twice.
        splits, targets = _pairs(*(jnp.where(_is_repeat(v), _NOWHERE, v) for v in chunk))

        def put(table: Array, values: Array) -> Array:
            place = table.at[splits, ..., targets]
            return place.set(values.swapaxes(0, 1), mode="drop", unique_indices=True)

        return jax.tree.map(put, tables, _solve_chunk(program, lams, known, *chunk)), None

    def blank(like: Array, n_splits: int = len(program.repeats)) -> Array:
        shape = n_splits, len(lams), *like.shape[2:], max(program.n_targets, 1)
        return jnp.zeros(shape, like.dtype)

    first = program.splits[0], program.targets[0]
    cells, scores = _solve_chunk.eval_shape(program, lams, known, *first)
    kept = {name: blank(getattr(cells, name), program.n_kept) for name in ("coef", "level")}
    tables = cells.map(blank)._replace(**kept), jax.tree.map(blank, scores)
    if len(program.splits) == 1:  # older JAX has no second derivatives through a scan
        tables, _ = enter(tables, first)
    else:
        tables, _ = lax.scan(enter, tables, (program.splits, program.targets))
    cells, scores = tables if program.n_targets else jax.tree.map(lambda v: v[..., 0], tables)
    return Solutions(cells, program.model.centre, scores)


@jax.jit  # so that it is traced once, for its shapes and for the loop
def _solve_chunk(
    program: Program, lams: Array, known: Cells | None, own_splits: Array, own_targets: Array
) -> tuple[Cells, Array | None]:
    """Cells and scores, with the axes (λ, lane, ...)."""
    splits, targets = _pairs(own_splits, own_targets)
    method = program.method(splits, targets)
    control = program.control

    def on_rows() -> Solved:
        return solve_path(method, lams, None if program.start is None else program.start[targets])

    def on_gram() -> Solved:
        systems = _systems(program.model, method.lanes, len(own_splits))
        cells = solve_systems(
            systems, program.penalty, control, own_targets, lams, program.segments
        )
        solved = Solved(cells.map(_by_lane))
        is_open = (control.tol > 0) & jnp.any(cells.status != Status.CONVERGED)
        return apply_if(is_open, lambda _: on_rows(), solved)

    if known is None:
        solved = frozen(on_gram if program.segments else on_rows)
    else:
        by_target = known if program.n_targets else known.map(lambda values: values[..., None])
        solved = Solved(by_target.map(lambda values: _by_lane(values[..., own_targets])))
    if program.n_kept == len(program.repeats):
        return with_derivatives(method, lams, solved)
    held_out = program.rows.held_out(splits, targets if program.n_targets else None)
    score = functools.partial(lane_scores, program.model, held_out, program.score)
    return with_derivatives(method, lams, solved, score)


def _pairs(splits: Array, targets: Array) -> tuple[Array, Array]:
    return jnp.repeat(splits, len(targets)), jnp.tile(targets, len(splits))


def _is_repeat(indices: Numbers) -> Array:
    return jnp.diff(indices, prepend=-1) == 0


def _by_lane(values: Array) -> Array:
    """From the axes (split, λ, ..., target) to (λ, lane, ...)."""
    moved = jnp.moveaxis(values, (0, -1), (1, 2))
    return moved.reshape(len(moved), -1, *moved.shape[3:])


def _systems(model: Model, lanes: Lane, n_splits: int) -> System:
    """Each split's least-squares problem. Its lanes are together, and differ only in target."""

    def of_split(lanes: Lane) -> System:
        weights = lanes.weights[0]
        centring = model.fit_intercept.astype(weights.dtype)
        mean = centring * model.design.tdot(weights)
        rest = centring * (lanes.y @ weights)
        y = jnp.where(weights > 0, lanes.y - rest[:, None], 0)
        form = lanes.penalty.separable  # which pins the columns that only repeat the intercept
        is_used = ~jnp.all((form.lower == 0) & (form.upper == 0), axis=0)
        gram = model.design.gram(weights, centring)
        assert gram is not None
        products = Products(
            xx=jnp.outer(is_used, is_used) * gram,
            yx=is_used * model.design.tdot((weights * y).T).T,
            yy=y**2 @ weights,
        )
        return System(products, None, lanes.scale[0], model.centre, mean, lanes.level + rest)

    return jax.vmap(of_split)(jax.tree.map(lambda v: v.reshape(n_splits, -1, *v.shape[1:]), lanes))
