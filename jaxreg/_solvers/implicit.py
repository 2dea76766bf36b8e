"""Derivatives of a solution, from its optimality condition rather than from the steps taken."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreg._core.arrays import divide, epsilon, inverse_curvature, norm, repeat_while, scatter
from jaxreg._core.status import Status
from jaxreg._solvers.problem import PackedProblem

Tree = TypeVar("Tree")
Linear = Callable[[Array], Array]
Solve = Callable[[Linear, Array], Array]
"""Of a linear map and a right-hand side, as in ``lax.custom_linear_solve``."""

BALANCING_ROUNDS, _PROBES = 6, 3
_MAX_CG_STEPS = 20_000


def frozen(function: Callable[[], Tree]) -> Tree:
    """Call ``function`` out of autodiff's sight, whatever it closes over."""
    program, shapes = jax.make_jaxpr(function, return_shape=True)()
    leaves = jax.core.eval_jaxpr(program.jaxpr, lax.stop_gradient(list(program.consts)))
    result: Tree = jax.tree.unflatten(jax.tree.structure(shapes), leaves)
    return result


def with_derivative(value: Array, source: Array) -> Array:
    """``value`` with the derivatives of ``source``, which equals it up to rounding."""
    return value + jnp.where(jnp.isinf(source), 0, source - lax.stop_gradient(source))


def as_root(condition: Linear, x: Array, solve: Solve, transposed: Solve) -> Array:
    """``x``, with the derivatives of a root of ``condition``, to any order.

    The two solvers invert the Jacobian of ``condition`` at x, and its transpose.
    """

    def tangent(jacobian: Linear, b: Array) -> Array:
        change: Array = lax.custom_linear_solve(jacobian, b, solve, transposed)
        return change

    root: Array = lax.custom_root(condition, x, _given, tangent)
    return root


def _given(condition: Linear, x: Array) -> Array:
    """The root that was found already.

    For a second derivative through a scan, older JAX drops the root's rule and differentiates this
    instead. That would be wrong in silence, so there it gets a term of value 0 and slope NaN.
    """
    if jax.__version_info__ >= (0, 12):
        return x
    return x + jnp.sqrt(jnp.abs(0 * jnp.nan_to_num(condition(x))))


def is_solution(status: Array, residual: Array) -> Array:
    """Whether a solve ended near enough to a solution for its derivatives to mean anything."""
    nearly = (status != Status.NO_MINIMIZER) & (residual <= jnp.sqrt(epsilon(residual)))
    return (status == Status.CONVERGED) | nearly


def as_minimizer(problem: PackedProblem, x: Array, solved: Array, tol: Array) -> Array:
    """``x``, with the derivatives of the fixed point x = prox(x − steps·gradient).

    They are NaN unless x is ``solved`` and the linear system behind them is too.
    """
    gradient = jax.grad(problem.smooth)
    steps = frozen(lambda: problem.composite.safe_steps(balance(jax.linearize(gradient, x)[1], x)))
    unit = jnp.sqrt(steps)  # in these units, the prox's Jacobian D and the Hessian H are symmetric
    eps = epsilon(x)
    goal = jnp.clip(tol**2, 2 * eps, 1e-8 + 2 * eps)

    def solver(is_transposed: bool) -> Solve:
        def solve(jacobian: Linear, b: Array) -> Array:
            slope, hessian = jax.linearize(gradient, x)
            _, follow = jax.linearize(lambda u: problem.shrink(u, steps), x - steps * slope)
            scale = divide(1, unit) if is_transposed else unit
            size = jnp.max(jnp.abs(b / scale))  # so that a tiny cotangent does not underflow
            b = divide(b / scale, size)
            v = _invert(
                lambda v: follow(unit * v) / unit,
                lambda v: unit * hessian(unit * v),
                b,
                is_transposed,
                goal,
            )
            miss, sizes = norm(jacobian(scale * v) / scale - b), norm(b) + norm(v)
            sound = (miss <= 1e3 * (goal * norm(b) + eps * sizes)) & (miss <= eps**0.3 * norm(b))
            return jnp.where(solved & sound, scale * v * size, jnp.nan)

        return solve

    def condition(x: Array) -> Array:
        return x - problem.shrink(x - steps * gradient(x), steps)

    return as_root(condition, x, solver(False), solver(True))


def balance(hessian: Linear, x: Array, rounds: int = BALANCING_ROUNDS) -> Array:
    """Per-entry steps under which the Hessian's rows have about unit length (Ruiz's scaling)."""

    def improve(turn: Array, unit: Array) -> Array:
        seeds = (turn * _PROBES + jnp.arange(1, _PROBES + 1)).astype(x.dtype)
        images = jax.vmap(lambda seed: unit * hessian(unit * scatter(x, seed)))(seeds)
        return unit * jnp.sqrt(inverse_curvature(jnp.max(jnp.abs(images), axis=0)))

    unit: Array = lax.fori_loop(0, rounds, improve, jnp.ones_like(x))
    return unit**2


def _invert(D: Linear, H: Linear, b: Array, is_transposed: bool, goal: Array) -> Array:
    """Solve (I − D + DH)·v = b, or its transpose, for symmetric D and H.

    Neither system is symmetric, but both reduce to K = D − D² + DHD, which is, and which is
    positive semidefinite at a minimum.
    """

    def relax(v: Array) -> Array:
        return v - H(v)

    rhs = D(b if is_transposed else relax(b))
    inner = D(_conjugate_gradients(lambda y: D(y - relax(D(y))), rhs, goal))
    return b + (relax(inner) if is_transposed else inner)


class _BestIterate(NamedTuple):
    y: Array
    residual: Array
    direction: Array
    size: Array
    best: Array
    best_size: Array
    is_flat: Array


def _conjugate_gradients(K: Linear, rhs: Array, goal: Array) -> Array:
    """The iterate of least residual. K may be singular, so the search ends where K is flat."""

    def step(s: _BestIterate) -> _BestIterate:
        image = K(s.direction)
        curvature = jnp.sum(s.direction * image)
        is_flat = ~(jnp.abs(curvature) > epsilon(rhs) / 16 * jnp.sum(s.direction**2))
        y, residual = (
            s.y + s.size / curvature * s.direction,
            s.residual - s.size / curvature * image,
        )
        size = jnp.sum(residual**2)
        better = (size < s.best_size) & ~is_flat
        best = jnp.where(better, y, s.best), jnp.where(better, size, s.best_size)
        return _BestIterate(
            y, residual, residual + size / s.size * s.direction, size, *best, is_flat
        )

    size, zeros = jnp.sum(rhs**2), jnp.zeros_like(rhs)
    start = _BestIterate(zeros, rhs, rhs, size, zeros, size, jnp.array(False))
    cap = min(1000 + 200 * rhs.size, _MAX_CG_STEPS)
    end, _ = repeat_while(lambda s: (s.size > goal**2 * size) & ~s.is_flat, step, start, cap)
    return end.best
