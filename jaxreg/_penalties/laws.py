"""The laws that a penalty's value and prox must obey, checked at random points."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg._core import checks
from jaxreg._core.arrays import Layout, flat
from jaxreg._core.boundary import EXACT, Boundary
from jaxreg._core.module import PyTree
from jaxreg._penalties.composite import needs_splitting
from jaxreg._penalties.penalty import Penalty, as_penalty

_POINTS = 48
_STEPS = 0.05, 0.5, 1.0, 2.5
_NUDGE = 1e-6  # of finite differences
_SLACK = 1e-8  # for rounding, and for a prox that iterates


class _Sample(NamedTuple):
    """At each of some points v, with a step and a direction."""

    value: Any  # Ω(v)
    prox: Any
    change: Any  # of the prox, along the direction
    is_smooth: Any  # whether the derivatives of both, in reverse mode, are finite


def check_penalty(penalty: Penalty, params: PyTree, *, seed: int = 0) -> None:
    """Test a penalty of your own, and raise an ``AssertionError`` that names a law that it breaks.

    Solvers and certificates trust a prox, so a wrong one gives a wrong answer in silence. The laws
    are tried in float64, under ``jit`` and ``vmap``, at 0, at ``params``, and at random points
    around them:

    - The prox is finite, and so is the value there.
    - The prox minimizes ½‖x − v‖² + step·Ω(x), among many other points x.
    - If the penalty is convex, its value is too, and its prox is firmly nonexpansive.
    - Derivatives are finite, and those of the prox match finite differences.

    A sum with no exact prox is checked term by term. For `compose`, check the inner penalty.

    >>> size = lambda w: jnp.sum(jnp.abs(w))
    >>> jr.check_penalty(jr.custom_penalty(size, lambda w, t: w - jnp.clip(w, -t, t)), np.zeros(3))
    >>> jr.check_penalty(jr.custom_penalty(size, lambda w, t: w / (1 + t)), np.zeros(3))
    Traceback (most recent call last):
    AssertionError: custom_penalty(<lambda>) breaks a law: the prox must minimize ...
    """
    terms = as_penalty(penalty)._terms
    params = jax.tree.map(lambda leaf: checks.numeric("params", leaf, may_be_complex=True), params)
    params = EXACT.as_floats(jax.tree.map(np.asarray, params))
    boundary, draw = Boundary.of(params), np.random.default_rng(seed)
    is_split = needs_splitting(terms, params)
    with boundary.computing():
        for part in [Penalty((term,)) for term in terms] if is_split else [Penalty(terms)]:
            _check(part, boundary.cast(part), params, draw)


def _check(given: Penalty, penalty: Penalty, params: PyTree, draw: np.random.Generator) -> None:
    centre = np.ravel(flat(params))
    checks.finite("params", centre)
    noise, directions = draw.normal(size=(2, _POINTS, len(centre)))
    sizes = np.geomspace(0.03, 30, _POINTS)[:, None] * (np.abs(centre).max() or 1)
    v, steps = centre + sizes * noise, np.resize(_STEPS, _POINTS)
    v[:2], directions = [0 * centre, centre], sizes * directions

    def at(points: np.ndarray, steps: np.ndarray = steps) -> _Sample:
        sample: _Sample = jax.device_get(_sample(penalty, params, points, steps, directions))
        return sample

    def require(law: str, holds: Any) -> None:
        if not np.all(holds):
            k = np.argmin(holds)
            point = np.array2string(v[k], precision=4, threshold=8)
            raise AssertionError(
                f"{given} breaks a law: {law}. It fails at v={point}, step={steps[k]}"
            )

    def squares(points: np.ndarray) -> Any:
        return np.sum(points**2, axis=1)

    first = at(v)
    x, cost = first.prox, at(first.prox).value
    require("the prox must be finite", np.isfinite(x).all(axis=1))
    require("the value must be finite at the prox", np.isfinite(cost))
    require("the value must not be NaN", ~np.isnan(first.value))

    least, other = squares(x - v) / 2 + steps * cost, np.roll(x, 1, axis=0)
    slack = _SLACK * (squares(v) + np.abs(least) + sizes[:, 0] ** 2)
    rivals = [v, other, 0 * v, at(v, steps / 2).prox, at(v, 2 * steps).prox]
    rivals += [at(v + sign * directions / 10).prox for sign in (1, -1)]
    rivals += [x + share * (rival - x) for rival in rivals for share in (0.1, 0.001)]
    for rival in rivals:
        theirs = squares(rival - v) / 2 + steps * at(rival).value
        require("the prox must minimize ½‖x − v‖² + step·Ω(x)", ~(theirs < least - slack))

    if all(term.atom.is_convex for term in penalty._terms):
        remedy = "; or pass convex=False"
        chord, middle = (cost + np.roll(cost, 1)) / 2, at((x + other) / 2).value
        require("the value must be convex" + remedy, middle <= chord + _SLACK * abs(chord) + slack)
        moved = at(v + directions).prox - x
        is_firm = squares(moved) <= np.sum(moved * directions, axis=1) + slack
        require("the prox must be firmly nonexpansive" + remedy, is_firm)

    require("derivatives must be finite, at 0 too", first.is_smooth)
    above, below = (at(v + sign * _NUDGE * directions).prox for sign in (1, -1))
    is_kink = squares(above + below - 2 * x) > (1e-4 * _NUDGE) ** 2 * squares(directions)
    is_close = squares((above - below) / (2 * _NUDGE) - first.change) <= 1e-6 * squares(directions)
    is_kink[:2] = True  # 0 and params are seldom in general position
    require("the prox's derivatives must match finite differences", is_close | is_kink)


@jax.jit
def _sample(
    penalty: Penalty, like: PyTree, points: Array, steps: Array, directions: Array
) -> _Sample:
    def unpack(v: Array) -> PyTree:
        return Layout.of(like).unpack(v.reshape(flat(like).shape))

    def one(v: Array, step: Array, direction: Array) -> _Sample:
        def both(v: Array, step: Array) -> tuple[Array, Array]:
            return penalty(unpack(v)), flat(penalty.prox(unpack(v), step)).ravel()

        (value, x), pullback = jax.vjp(both, v, step)
        slopes = flat(pullback((jnp.ones_like(value), direction)))
        change = jax.jvp(lambda v: both(v, step)[1], (v,), (direction,))[1]
        return _Sample(value, x, change, jnp.isfinite(slopes).all() | jnp.isinf(value))

    return jax.vmap(one)(points, steps, directions)
