"""Proximal optimizers, as optax transformations.

Each turns gradients into a direction and per-entry steps, and takes the prox in the metric of
those steps. Its fixed points are then the minimizers of loss + penalty. A prox with one step
size after Adam's update has other fixed points: on a lasso it ends at least squares.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxreg._core import checks
from jaxreg._core.arrays import Layout, divide, flat
from jaxreg._core.boundary import Boundary
from jaxreg._core.module import PyTree
from jaxreg._penalties.atom import Block, least
from jaxreg._penalties.bounded import Bounded
from jaxreg._penalties.composite import Composite, resolve
from jaxreg._penalties.moduli import bare
from jaxreg._penalties.penalty import Penalty, as_penalty, on, restore
from jaxreg._solvers.solver import step_size_at

Rule = Callable[[PyTree, Any], tuple[PyTree, PyTree, Any]]
"""From gradients and a state: an estimate of the gradient, its gain per entry, and a new state."""

# A penalty whose slope is this many times an entry's gradients has that entry to itself.
_OUTWEIGHS = 25


class ProximalState(NamedTuple):
    updates: Array  # made so far
    moments: Any


def proximal_sgd(
    learning_rate: Any,
    penalty: Penalty | None,
    momentum: Any = None,
    nesterov: bool = False,
    *,
    lam: Any = 1.0,
    mask: Any = None,
) -> Any:
    """``optax.sgd`` with a prox: w ← prox(w − η·∇loss, η), for the penalty λ·``penalty``.

    Pass it the gradient of the loss alone, and ``params``. It must come last in an
    ``optax.chain``. Under ``optax.inject_hyperparams``, give ``static_args="penalty"``. For
    complex parameters, conjugate the result of ``jax.grad`` first, as for any optax optimizer.

    Args:
        learning_rate: η, a number or a schedule.
        penalty: penalties and constraints.
        momentum, nesterov: as in optax. The prox's step grows with the sum of past gradients.
        lam: λ, a number or a schedule.
        mask: the leaves to penalize, as in `on`.

    >>> import optax
    >>> optimizer, w = jr.proximal_sgd(0.5, jr.l1()), jnp.array([2.0, 0.25])
    >>> updates, _ = optimizer.update(jnp.zeros(2), optimizer.init(w), w)
    >>> print(optax.apply_updates(w, updates))
    [1.5 0. ]
    """
    trace = optax.identity() if momentum is None else optax.trace(momentum, nesterov)

    def rule(gradients: PyTree, state: Any) -> tuple[PyTree, PyTree, Any]:
        # The trace of a constant 1 is the total weight of the gradients in theirs.
        (total, weight), state = trace.update((gradients, 1.0), state)
        mean = jax.tree.map(lambda leaf: leaf / weight, total)
        return mean, jax.tree.map(lambda leaf: jnp.full_like(leaf.real, weight), mean), state

    def start(params: PyTree) -> Any:
        weight = jnp.zeros((), jnp.result_type(float, *jax.tree.leaves(params))).real
        return trace.init((params, weight))

    return _proximal(start, rule, learning_rate, penalty, lam, mask, adaptive=False)


def proximal_adagrad(
    learning_rate: Any,
    penalty: Penalty | None,
    initial_accumulator_value: Any = 0.1,
    eps: Any = 1e-7,
    *,
    lam: Any = 1.0,
    mask: Any = None,
) -> Any:
    """``optax.adagrad`` with a prox, in which entry j has the step η/√(Σ gⱼ² + eps).

    The other arguments, and the notes, are those of `proximal_sgd` and `proximal_adam`.

    >>> optimizer, w = jr.proximal_adagrad(0.5, jr.nonnegative()), jnp.array([0.25])
    >>> print(w + optimizer.update(jnp.ones(1), optimizer.init(w), w)[0])
    [0.]
    """

    def rule(gradients: PyTree, squares: PyTree) -> tuple[PyTree, PyTree, PyTree]:
        squares = jax.tree.map(lambda total, g: total + g * g.conj(), squares, gradients)
        return (
            gradients,
            jax.tree.map(lambda total: _gain(jnp.sqrt(total.real + eps)), squares),
            squares,
        )

    def start(params: PyTree) -> PyTree:
        return optax.tree.full_like(params, initial_accumulator_value)

    return _proximal(start, rule, learning_rate, penalty, lam, mask, adaptive=True)


def proximal_adam(
    learning_rate: Any,
    penalty: Penalty | None,
    b1: Any = 0.9,
    b2: Any = 0.999,
    eps: Any = 1e-8,
    *,
    lam: Any = 1.0,
    mask: Any = None,
) -> Any:
    """``optax.adam`` with a prox, in which entry j has the step η/(√vⱼ + eps).

    Where an entry's gradients have been 0, or tiny beside the penalty's slope, that step would
    erase it. The slope then stands in for √vⱼ, so the entry shrinks by about η in each update.

    The entries of a group share the shortest of their steps. `slope`, `nuclear_norm` and a
    user's own prox need one step for all entries, and are refused. The other arguments, and the
    notes, are those of `proximal_sgd`.

    >>> optimizer, w = jr.proximal_adam(0.1, jr.l1(), lam=20.0), jnp.array([1.0])
    >>> print(w + optimizer.update(jnp.ones(1), optimizer.init(w), w)[0])
    [0.]
    """
    adam = optax.scale_by_adam(b1, b2, eps)

    def rule(gradients: PyTree, state: Any) -> tuple[PyTree, PyTree, Any]:
        _, state = adam.update(gradients, state)
        mean = optax.tree.bias_correction(state.mu, b1, state.count)
        square = optax.tree.bias_correction(state.nu, b2, state.count)
        return mean, jax.tree.map(lambda v: _gain(jnp.sqrt(v.real) + eps), square), state

    return _proximal(adam.init, rule, learning_rate, penalty, lam, mask, adaptive=True)


def _gain(size: Array) -> Array:
    return 1 / jnp.maximum(size, jnp.finfo(size.dtype).tiny ** 0.5)


def _checked(penalty: Any, mask: Any, adaptive: bool) -> Penalty:
    if isinstance(penalty, jax.Array):
        raise TypeError(
            "penalty is a number; optax.inject_hyperparams takes a penalty for a schedule unless "
            "it is given static_args='penalty'. Inject or schedule its strength as lam="
        )
    penalty = as_penalty(penalty)
    for atom in (term.atom for term in penalty._terms):
        if adaptive and isinstance(atom, Block) and not (atom.is_adaptive or atom.is_smooth):
            raise ValueError(
                f"{atom.name} has no prox with a step size for each entry; use jr.proximal_sgd"
            )
    return penalty if mask is None else on(penalty, mask)


def _proximal(
    start: Callable[[PyTree], Any],
    rule: Rule,
    learning_rate: Any,
    penalty: Any,
    lam: Any,
    mask: Any,
    adaptive: bool,
) -> Any:
    penalty = _checked(penalty, mask, adaptive)
    for name, value in (("learning_rate", learning_rate), ("lam", lam)):
        if not callable(value):
            checks.number(name, value)

    def init(params: PyTree) -> ProximalState:
        if jax.tree.leaves(params):  # refuse a mismatch of shapes at once
            jax.eval_shape(_on_floats(penalty, params).__call__, params)
        return ProximalState(jnp.zeros((), jnp.int32), start(params))

    def update(
        gradients: PyTree, state: ProximalState, params: PyTree = None
    ) -> tuple[PyTree, ProximalState]:
        if not jax.tree.leaves(gradients):
            return gradients, state
        if params is None:
            raise ValueError("a proximal optimizer needs params: update(gradients, state, params)")
        params = jax.tree.map(jnp.asarray, params)

        def floats_of(tree: PyTree, others: PyTree) -> PyTree:
            return jax.tree.map(lambda p, a, b: a if _is_float(p) else b, params, tree, others)

        boundary = Boundary.of(params)
        wide, like = boundary.as_floats(params), jnp.zeros((), boundary.dtype)
        rate, strength = (step_size_at(v, state.updates, like) for v in (learning_rate, lam))
        scaled = boundary.cast(_on_floats(penalty, params) * strength)
        zeros = optax.tree.zeros_like(wide)
        gradients = optax.tree.add(floats_of(gradients, zeros), _smooth_gradient(scaled, wide))
        mean, gains, moments = rule(gradients, state.moments)
        mean, gains = (boundary.as_floats(floats_of(tree, zeros)) for tree in (mean, gains))
        moves = restore(_moves(scaled, wide, mean, gains, rate, adaptive), params)
        moves = floats_of(moves, optax.tree.zeros_like(params))
        moments = optax.tree.cast_like(moments, state.moments)
        return moves, ProximalState(optax.safe_increment(state.updates), moments)

    return optax.with_extra_args_support(optax.GradientTransformation(init, update))


def _is_float(leaf: Any) -> bool:
    return bool(jnp.issubdtype(jnp.result_type(leaf), jnp.inexact))


def _on_floats(penalty: Penalty, params: PyTree) -> Penalty:
    """Integer and boolean leaves are not trained, so no penalty sees them."""
    mask = jax.tree.map(_is_float, params)
    return penalty if all(jax.tree.leaves(mask)) else on(penalty, mask)


@jax.jit
def _smooth_gradient(penalty: Penalty, params: PyTree) -> PyTree:
    """Of the terms that join the loss."""
    gradient = jax.grad(resolve(penalty._terms, params).smooth_value)(flat(params))
    return Layout.of(params).unpack(gradient)


def _bounded(penalty: Composite, x: Array, gradient: Array, gains: Array, rate: Array) -> Array:
    """Lower the gains of entries that the prox would erase for want of gradients.

    Any positive gains have the same fixed points.
    """
    # MCP and SCAD are flat far out, but a long step still jumps from there to 0.
    slope = jnp.maximum(jnp.abs(jax.grad(penalty.cost)(x)), penalty.separable.l1 * (x != 0))
    gains = jnp.where(gains * slope > _OUTWEIGHS, divide(1, slope), gains)
    for block in penalty.blocks:
        if isinstance(
            bare(block.atom), Bounded
        ):  # its slope shows in a projection with equal steps
            shortest = least(block.steps_of(gains))
            trial = x - rate * shortest * gradient
            push = jnp.abs(block.prox(trial, 1) - trial)
            is_idle = (gradient == 0) | (gains * push > _OUTWEIGHS * rate * shortest)
            gains = block.put(block.part(jnp.where(is_idle, shortest, gains)), gains)
    return gains


@functools.partial(jax.jit, static_argnames="adaptive")
def _moves(
    penalty: Penalty, params: PyTree, gradient: PyTree, gains: PyTree, rate: Array, adaptive: bool
) -> PyTree:
    composite, layout = resolve(penalty._terms, params), Layout.of(params)
    x = layout.pack(params)
    gradient, gains = layout.pack(gradient), layout.spread(gains)
    if adaptive:
        gains = _bounded(composite, x, gradient, gains, rate)
    steps = composite.metric(rate * gains)
    move = composite.prox(x - steps * gradient, steps) - x
    # Adding the move to x rounds, and must not cross a bound.
    fixed, form = lax.stop_gradient((move, composite.separable))
    landed = lax.stop_gradient(x) + lax.optimization_barrier(fixed)
    inward = jnp.where(
        landed > form.upper, -jnp.inf, jnp.where(landed < form.lower, jnp.inf, fixed)
    )
    return layout.unpack(move + (jnp.nextafter(fixed, inward) - fixed))
