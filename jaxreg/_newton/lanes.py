"""Batches of problems over one design matrix: one lane per fold, resample or target."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg import losses
from jaxreg._backend import Job
from jaxreg._core.arrays import Numbers, epsilon, lead, sqrt
from jaxreg._core.module import Module, static
from jaxreg._data.dataset import Dataset
from jaxreg._designs.centring import build_design, centre_on_host
from jaxreg._designs.design import Design
from jaxreg._designs.moments import Mean
from jaxreg._designs.sharded import Shards
from jaxreg._designs.streamed import Streamed
from jaxreg._designs.system import column_scale
from jaxreg._newton.cox import RiskSetLoss
from jaxreg._penalties.bounded import with_bound_times
from jaxreg._penalties.composite import Composite, resolve
from jaxreg._penalties.penalty import Penalty
from jaxreg.losses._ordinal import refuse_jax_engine
from jaxreg.losses._own import first_intercepts


class Model(Module):
    """What all lanes share."""

    design: Design  # X − centre
    centre: Numbers
    loss: losses.Loss
    fit_intercept: Array | np.bool_
    standardize: Array | np.bool_
    by_products: bool = static(default=False)  # whether to solve as on an accelerator

    @classmethod
    def of(cls, job: Job, shards: Shards | None = None) -> "Model":
        data = job.data
        loss = data.boundary.cast(data.loss)
        if isinstance(loss, losses.Ordinal):
            refuse_jax_engine()
        is_cox = isinstance(loss, losses.Cox)
        if is_cox and not job.is_held:
            raise ValueError(
                "a Cox model needs all of X in the memory of one process; for a memory-mapped X, "
                "raise memory to its size"
            )
        if data.streams(job.resources.memory) and any(each.splits for each in job.resolved):
            raise ValueError(
                f"a penalty with no exact prox needs all {data.X.nbytes:,} bytes of X in memory; "
                "raise memory to that"
            )
        if shards or not job.is_held:
            centre = centre_on_host(data, job.fit_intercept)
            design = (
                shards.design(data, centre)
                if shards
                else Streamed.of(data.X, centre, job.resources)
            )
        else:
            design, centre = build_design(data, job.fit_intercept or is_cox)
        return cls(
            design=design,
            centre=centre,
            loss=RiskSetLoss(loss._likelihood(data.y)) if isinstance(loss, losses.Cox) else loss,
            fit_intercept=np.bool_(job.fit_intercept and not is_cox),
            standardize=np.bool_(job.standardize),
            by_products=job.resources.by_products,
        )

    @property
    def is_quadratic(self) -> bool:
        return type(self.loss) is losses.Squared

    @property
    def is_kinked(self) -> bool:
        return isinstance(self.loss, losses._Kinked)

    @property
    def is_streamed(self) -> bool:
        return isinstance(self.design, Streamed)

    def seen_through(self, envelope: losses.Loss | None) -> "Model":
        """The model with a lane's envelope, if it has one, as its loss."""
        return self if envelope is None else self._replace(loss=envelope)


class Lane(Module):
    """One problem, in the variables w = coef·scale. A batch has a leading axis in each field."""

    y: Array
    offset: Array  # like z: (rows,), or (rows, outputs) where the loss or the penalty couples them
    weights: Array  # (rows,), or like z; summing to 1 over the rows
    scale: Array  # (features,)
    norms: Array  # the root mean square of each scaled column
    penalty: Composite
    level: Array  # already taken off y, and owed to the intercept
    sweeps_bound: bool = static()  # whether λ scales a set's bound rather than the strengths
    start: Any = None  # a good intercept for w = 0
    start_size: Any = None  # the mean |loss| there
    least: Array | None = None  # the mean loss's infimum, where it is known

    @property
    def row_weights(self) -> Array:
        return _pooled(self.weights)

    def origin(self, coef: Array | None = None) -> Array:
        """The w of ``coef``, or 0, with a good intercept as one more row."""
        w = jnp.zeros_like(self.norms) if coef is None else coef * lead(self.scale, coef)
        return jnp.concatenate([w, self.start[None]])

    def mean(self, values: Array) -> Array:
        """The weighted mean over rows, summed over outputs. Rows of weight 0 may hold anything."""
        weights = lead(self.weights, values)
        return jnp.sum(weights * jnp.where(weights == 0, 0, values))

    def shift(self, design: Design, w: Array) -> Array:
        """X·coef."""
        return design.dot(w / lead(self.scale, w))

    def predictor(self, design: Design, w: Array, intercept: Array) -> Array:
        return self.shift(design, w) + intercept + self.offset

    def loss(self, model: Model, z: Array) -> Array:
        return self.mean(model.loss._rows(self.y, z))


@jax.jit
@jax.vmap
def at_lams(lane: Lane, lam: Array) -> Lane:
    """The lanes, each with its penalty at its own λ."""
    penalty = with_bound_times(lane.penalty, lam) if lane.sweeps_bound else lane.penalty.times(lam)
    return lane._replace(penalty=penalty)


def _pooled(weights: Array) -> Array:
    return weights if weights.ndim == 1 else weights.mean(axis=1)


def scaled_penalty(penalty: Penalty, target: Array | None, scale: Array, like: Array) -> Composite:
    """The penalty on w = coef·scale, for one target. Bounds stay in the data's units."""
    if target is not None:  # weights and bounds may have a column per target
        penalty = jax.tree.map(
            lambda leaf: jnp.take(leaf, target, axis=1, mode="clip") if leaf.ndim == 2 else leaf,
            penalty,
        )
    return resolve(penalty._terms, like, is_scaled=True).on_scaled(lead(scale, like))


def build_lanes(
    model: Model,
    data: Dataset,
    penalty: Penalty,
    weights: Any,
    targets: np.ndarray | None,
    sweeps_bound: bool = False,
) -> Lane:
    """One lane per row of ``weights``, each for its entry of ``targets``, or for all of y."""
    y, offset = (
        values[None] if targets is None else values.T[targets] for values in (data.y, data.offset)
    )
    lanes: Lane = lanes_of(
        model, penalty, y, offset, data.boundary.cast(weights), targets, sweeps_bound
    )
    return lanes


@functools.partial(jax.jit, static_argnames="sweeps_bound")
def lanes_of(
    model: Model,
    penalty: Penalty,
    y: Array,
    offset: Array,
    weights: Array,
    targets: Array | None,
    sweeps_bound: bool,
) -> Lane:
    """Lanes from arrays with a leading axis of lanes. In ``y`` and ``offset`` it may be of one."""

    def one(y: Array, offset: Array, weights: Array, target: Array | None) -> Lane:
        pooled = _pooled(weights)
        mean = model.design.tdot(pooled)
        square = model.design.squared_tdot(pooled)
        variance = square - mean**2
        varies = variance > epsilon(square) ** 0.75 * square
        scale = column_scale(variance, varies, model.standardize)
        like = jnp.zeros((len(scale), *offset.shape[1:]), offset.dtype)
        composite = scaled_penalty(penalty, target, scale, like)
        y = weights if model.loss._couples_rows else y
        if composite.is_elementwise:  # pin the columns that only repeat the intercept
            form = composite.separable
            pinned = lead(~varies & (model.fit_intercept | model.loss._couples_rows), like)
            lower, upper = jnp.where(
                pinned, composite.project(like), jnp.stack([form.lower, form.upper])
            )
            composite = composite._replace(separable=form._replace(lower=lower, upper=upper))
        level = jnp.zeros(offset.shape[1:], y.dtype)
        if model.loss._is_of_residual:  # a large mean of y would round the residuals
            y = y - offset
            offset = jnp.zeros_like(offset)
            means = jax.vmap(Mean.of, 1)(y, weights) if weights.ndim == 2 else Mean.of(y, weights)
            level = jax.lax.stop_gradient(model.fit_intercept * jnp.add(*means))
            y -= level
        if weights.ndim == 2:
            square = model.design.squared_tdot(weights)
        norms = jnp.broadcast_to(lead(sqrt(square) / lead(scale, square), like), like.shape)
        lane = Lane(y, offset, weights, scale, norms, composite, level, sweeps_bound=sweeps_bound)
        start = jax.lax.stop_gradient(_first_intercept(model, lane))
        size = lane.mean(jnp.abs(model.loss._rows(lane.y, start + offset)))
        least = model.loss._least(lane.y)
        least = None if least is None else lane.mean(least)
        return lane._replace(start=start, start_size=size, least=least)

    y, offset = (jnp.broadcast_to(v, (len(weights), *v.shape[1:])) for v in (y, offset))
    return jax.vmap(one)(y, offset, weights, targets)


def _first_intercept(model: Model, lane: Lane) -> Array:
    """The best of the intercepts that the usual links would give, whatever the loss is."""
    if model.is_quadratic or model.loss._couples_rows:  # y is centred, or a shift does nothing
        return jnp.zeros_like(lane.level)
    weights = lead(lane.weights, lane.offset)
    shift = jnp.sum(weights * lane.offset, axis=0)
    mean_losses: Any = jax.vmap(lambda guess: lane.loss(model, guess + lane.offset))
    if model.loss.outputs is not None:
        best = first_intercepts(mean_losses, lane.y, lane.weights, shift)
        return jnp.where(model.fit_intercept, best, 0)
    mean = jnp.sum(weights * lane.y, axis=0)
    exposure = jax.nn.logsumexp(lane.offset, axis=0, b=weights)
    logit = jnp.log(mean) - jnp.log1p(-mean)
    guesses = jnp.stack([mean - shift, jnp.log(mean) - exposure, logit - shift, -shift])
    values = mean_losses(guesses)
    usable = jnp.isfinite(values) & jnp.isfinite(guesses).reshape(len(guesses), -1).all(axis=1)
    return jnp.where(
        model.fit_intercept, guesses[jnp.argmin(jnp.where(usable, values, jnp.inf))], 0
    )
