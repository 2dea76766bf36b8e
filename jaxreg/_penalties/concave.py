"""MCP and SCAD: the lasso's zeros, without its shrinkage of large coefficients."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxreg._core.arrays import namespace
from jaxreg._core.checks import number, require
from jaxreg._core.module import PyTree
from jaxreg._penalties.atom import Elementwise, PerEntry, Spread
from jaxreg._penalties.elementwise import penalty_weights
from jaxreg._penalties.penalty import Penalty, single
from jaxreg._penalties.separable import Separable, Taper


class MCP(Elementwise):
    name = "mcp"
    is_convex = False
    _start = 0  # of the taper, in units of λ
    gamma: Any
    weights: PerEntry | None

    @property
    def trait(self) -> str:
        return "concave"

    def add_to(self, form: Separable, strength: Array, spread: Spread) -> Separable:
        lam = strength * spread(self.weights, 0)
        rate = spread(None, 0) * namespace(lam).where(self.gamma > self._start, 1, jnp.nan)
        taper = Taper(self._start * lam, self.gamma * lam, rate / (self.gamma - self._start))
        if form.taper is not None:  # on other leaves
            taper = jax.tree.map(jnp.add, taper, form.taper)
        return form._replace(l1=form.l1 + lam, taper=taper)


class SCAD(MCP):
    name = "scad"
    _start = 1


def mcp(gamma: Any = 3.0, weights: PyTree = None) -> Penalty:
    """The minimax concave penalty: ``lam * mcp(γ)`` has the slope max(λ − |wⱼ|/γ, 0) in |wⱼ|.

    The strength sets λ, so it is no mere factor; ``weights`` multiply λ entry by entry. γ > 1 is
    on the scale of standardized columns. The penalty is not convex: a fit is a stationary point.

    >>> jr.mcp(gamma=3).prox(np.array([0.5, 2.0, 4.0]))
    array([0. , 1.5, 4. ])
    """
    return single(MCP(_checked(gamma, 1), penalty_weights(weights)))


def scad(gamma: Any = 3.7, weights: PyTree = None) -> Penalty:
    """SCAD: ``lam * scad(γ)`` has the slope λ up to |wⱼ| = λ, falling linearly to 0 at γλ.

    γ > 2. The notes on `mcp` hold here too.

    >>> jr.scad(gamma=3).prox(np.array([0.5, 1.5, 2.5, 4.0]))
    array([0. , 0.5, 2. , 4. ])
    """
    return single(SCAD(_checked(gamma, 2), penalty_weights(weights)))


def _checked(gamma: Any, least: int) -> Any:
    gamma = number("gamma", gamma)
    require("gamma", gamma, gamma > least, f"> {least}")
    return gamma
