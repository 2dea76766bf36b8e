"""The method of multipliers, with semismooth Newton steps (Li, Sun and Toh, 2018):

    x ← argminₓ L(x, y),    y ← ŷ,

for the augmented Lagrangian L of `lagrangian.py`. Each piece's steps t shrink while it is slow to
settle, so the convergence is superlinear however ill conditioned D is.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxreg._core.arrays import divide, epsilon
from jaxreg._core.module import PyTree, static
from jaxreg._penalties.penalty import Penalty
from jaxreg._solvers.solver import Solver
from jaxreg._solvers.splitting.choice import is_large
from jaxreg._solvers.splitting.first_order import FirstOrderSteps
from jaxreg._solvers.splitting.lagrangian import (
    Duals,
    Lagrangian,
    largest,
    minus,
    natural_size,
    probes,
    times,
)
from jaxreg._solvers.splitting.subproblem import Curvature, InnerPoint, Subproblem
from jaxreg._solvers.splitting.system import LARGEST_DENSE


class _MultiplierState(NamedTuple):
    x: Array  # the parameters are this, tidied
    multipliers: Duals
    points: Duals  # z
    primal_steps: Array
    stiffness: Array  # for each piece: its natural steps over its steps
    violations: Array  # for each piece: how far Dx was from z, in natural units
    curvature: Curvature | None


class PrimalDual(Solver):
    """For any convex sum of penalties, with or without an exact prox. It is chosen where needed.

    Each step minimizes an augmented Lagrangian by Newton's method, and then updates the Lagrange
    multipliers. So steps are few and costly, and the loss needs a second derivative.

    For over 2,048 unknowns under a map that is not banded, as in an image, `minimize` takes
    first-order steps instead. Each is 30 iterations of one gradient, and the default ``tol`` is
    then 1e-2, with the objective to about 1e-4. ``first_order=True`` or ``False`` makes that choice
    instead. Linear models always take Newton steps.

    >>> loss = lambda w, target: jnp.sum((w - target) ** 2) / 2
    >>> penalty = jr.l1() + jr.linear_constraint([1, 1, 1], 0, 0)
    >>> solution = jr.minimize(loss, np.zeros(3), np.array([4.0, 1.0, -2.0]), penalty=penalty)
    >>> print(solution.params.round(6), solution.converged)
    [ 2.  0. -2.] True
    """

    first_order: bool | None = static(default=None)
    packs_params = True

    def __post_init__(self) -> None:
        if not isinstance(self.first_order, bool | None):
            raise TypeError(f"first_order must be True, False or None, not {self.first_order!r}")

    def suited_to(self, penalty: Penalty, params: PyTree) -> Solver:
        """The solver that takes its steps on this problem."""
        is_chosen = is_large(penalty, params) if self.first_order is None else self.first_order
        return FirstOrderSteps() if is_chosen else self

    def default_steps(self) -> int:
        return 200

    def check_penalty(self, penalty: Penalty) -> None:
        for term in penalty._terms:
            if not term.atom.is_convex:
                raise ValueError(
                    f"PrimalDual needs a convex penalty, and {term.atom.name} is not; use "
                    "solver=jr.ProximalGradient()"
                )

    def init(self, problem: Any, params: Array) -> _MultiplierState:
        lagrangian = Lagrangian.of(problem, params)
        curvature = None
        if params.size <= LARGEST_DENSE:
            curvature = Curvature(jnp.zeros((params.size,) * 2, params.dtype), jnp.array(True))
        images = lagrangian.images(params)
        multipliers = tuple(map(jnp.zeros_like, images))
        steps = lagrangian.primal_steps(params)
        stiffness = _first_stiffness(lagrangian, params, problem.grad(params), steps)
        return _MultiplierState(
            params, multipliers, images, steps, stiffness, 0 * stiffness, curvature
        )

    def warm_start(self, problem: Any, params: Array, state: _MultiplierState) -> _MultiplierState:
        lagrangian = Lagrangian.of(problem, params)
        first = _first_stiffness(lagrangian, params, problem.grad(params), state.primal_steps)
        stiffness = jnp.maximum(state.stiffness / 1000, first)
        return state._replace(stiffness=stiffness, violations=0 * state.violations)

    def multipliers(self, state: _MultiplierState) -> Duals:
        return state.multipliers

    def step(
        self, problem: Any, params: Array, state: _MultiplierState
    ) -> tuple[Array, _MultiplierState]:
        lagrangian = Lagrangian.of(problem, params)
        natural = lagrangian.natural_steps(state.primal_steps)
        steps = tuple(t / state.stiffness[k] for k, t in enumerate(natural))
        fixed = lagrangian.images(state.x), state.multipliers, steps, state.primal_steps
        end, count = Subproblem(lagrangian, *fixed).solve(state.x, state.curvature)
        changes = minus(end.multipliers, state.multipliers)
        violations = (
            largest(times(changes, tuple(map(jnp.sqrt, natural))), params) / state.stiffness
        )
        stiffness = _stiffened(lagrangian, state, violations, end, count)
        kept = state.primal_steps, stiffness, violations, end.curvature
        state = _MultiplierState(end.x, end.multipliers, end.points, *kept)
        return _tidied(problem, lagrangian, state, end.size), state


def _tidied(problem: Any, lagrangian: Lagrangian, state: _MultiplierState, size: Array) -> Array:
    """x, with the exact zeros and ties of the pieces' points, which are a violation away."""
    x, eps = state.x, epsilon(state.x)
    if not lagrangian.pieces:
        return x
    for piece, z in zip(lagrangian.pieces, state.points, strict=True):
        x = piece.put(z, x) if piece.put else x
    negligible = jnp.minimum(eps**-0.2 * state.violations.max() + 4 * eps * size, eps**0.5 * size)

    def zeros(piece: Any, z: Array, steps: Array) -> Array:
        is_negligible = (jnp.abs(z) <= negligible * jnp.sqrt(steps)) & (
            piece.penalty.project(0 * z) == 0
        )
        return jnp.where((z == 0) | is_negligible, probes(z)[0], 0)

    # An entry that no zero of a piece reads may be small beside the others, and yet be right.
    natural = lagrangian.natural_steps(state.primal_steps)
    is_read = lagrangian.backward(tuple(map(zeros, lagrangian.pieces, state.points, natural))) != 0
    x = jnp.where(is_read & (jnp.abs(x) <= negligible * jnp.sqrt(state.primal_steps)), 0, x)
    return jnp.where(problem.composite.value(x) < jnp.inf, x, problem.composite.project(x))


def _first_stiffness(lagrangian: Lagrangian, x: Array, gradient: Array, steps: Array) -> Array:
    """Low enough that a weak penalty starts as a ridge, and not with kinks for Newton to find."""
    size, found = natural_size(x, gradient, steps), []
    for piece, step in zip(lagrangian.pieces, lagrangian.natural_steps(steps), strict=True):
        cost = piece.penalty.cost(size * jnp.sqrt(step) * probes(step)[0])
        share = 10 * divide(cost, step.size * size**2)
        found.append(jnp.where(share > 0, jnp.clip(share, epsilon(x), 1), 1))
    return jnp.array(found, x.dtype)


def _stiffened(
    lagrangian: Lagrangian, old: _MultiplierState, violations: Array, end: InnerPoint, count: Array
) -> Array:
    """Raise the stiffness of each piece that is slow to settle, as far as rounding allows."""
    eps, shares = epsilon(end.x), divide(violations, end.size)
    is_slow = (violations > 0.02 * old.violations) & (shares > eps) & end.is_solved
    stiffness = old.stiffness * jnp.where(is_slow, jnp.where(count <= 8, 10, 3), 1)
    # A block's multipliers carry its prox's rounding, times the stiffness. Exact ones are limited
    # only by the conditioning of the Newton steps.
    are_exact = jnp.array([not piece.penalty.blocks for piece in lagrangian.pieces], bool)
    most = jnp.where(are_exact, eps**-0.95, jnp.maximum(shares.max(initial=0) / (4 * eps), 8))
    return jnp.minimum(stiffness, most).astype(end.x.dtype)
