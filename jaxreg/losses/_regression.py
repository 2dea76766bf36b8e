"""Smooth losses of a numeric target."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxreg._core import checks
from jaxreg._core.arrays import namespace
from jaxreg.losses._base import Likelihood, Loss, Pieces, special


class Squared(Likelihood):
    """½(y − z)². Its deviance is the squared error.

    >>> print(jr.losses.Squared()(1.0, 4.0))
    4.5
    """

    _built_in_as = "squared"
    _is_of_residual = True

    def __call__(self, y: Any, z: Any) -> Any:
        return namespace(y, z).square(y - z) / 2

    def _pieces(self, y: Any) -> Pieces:
        return Pieces(y, -jnp.inf, jnp.inf, 1.0)

    def _least(self, y: Any) -> Any:
        return np.zeros(y.shape, y.dtype) if type(y) is np.ndarray else namespace(y).zeros_like(y)


class LogLink(Likelihood):
    def mean(self, z: Any) -> Any:
        return namespace(z).exp(z)

    def _check(self, y: Any) -> None:
        checks.require("y", y, y >= 0, f"≥ 0 for the {type(self).__name__} loss")


class Poisson(LogLink):
    """eᶻ − yz, for counts y ≥ 0. Give the log of the exposure as the ``offset``.

    >>> print(jr.losses.Poisson()(3.0, 0.0))
    1.0
    """

    _built_in_as = "poisson"

    def __call__(self, y: Any, z: Any) -> Any:
        return namespace(y, z).exp(z) - y * z

    def _least(self, y: Any) -> Any:
        return y + special(y).entr(y)


class Gamma(LogLink):
    """y·e⁻ᶻ + z, for y > 0.

    >>> print(jr.losses.Gamma()(3.0, 0.0))
    3.0
    """

    _built_in_as = "gamma"

    def __call__(self, y: Any, z: Any) -> Any:
        return y * namespace(y, z).exp(-z) + z

    def _least(self, y: Any) -> Any:
        return 1 + namespace(y).log(y)

    def _check(self, y: Any) -> None:
        checks.require("y", y, y > 0, "> 0 for the Gamma loss")


class Tweedie(LogLink):
    """e^((2 − p)z)/(2 − p) − y·e^((1 − p)z)/(1 − p), for y ≥ 0 and a ``power`` 1 < p < 2.

    >>> print(jr.losses.Tweedie(power=1.5)(3.0, 0.0))
    8.0
    """

    _built_in_as = "tweedie"
    power: Any = 1.5

    def __post_init__(self) -> None:
        power = checks.number("power", self.power)
        rule = "strictly between 1 (Poisson) and 2 (Gamma)"
        checks.require("power", power, (power > 1) & (power < 2), rule)
        object.__setattr__(self, "power", power)

    def __call__(self, y: Any, z: Any) -> Any:
        up, down, xp = 2 - self.power, 1 - self.power, namespace(y, z, self.power)
        return xp.exp(up * z) / up - y * xp.exp(down * z) / down

    def _least(self, y: Any) -> Any:
        return y ** (2 - self.power) / ((2 - self.power) * (self.power - 1))


class Huber(Loss):
    """½r² where |r| ≤ δ, and δ(|r| − δ/2) beyond, for r = y − z and δ = ``delta`` in y's units.

    >>> print(jr.losses.Huber(delta=1.0)(0.0, 3.0))
    2.5
    """

    _built_in_as = "huber"
    _is_of_residual = True
    delta: Any = 1.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "delta", checks.number("delta", self.delta, positive=True))

    def __call__(self, y: Any, z: Any) -> Any:
        xp, miss = namespace(y, z, self.delta), abs(y - z)
        return xp.where(miss <= self.delta, (y - z) ** 2 / 2, self.delta * (miss - self.delta / 2))[
            ()
        ]

    def _pieces(self, y: Any) -> Pieces:
        return Pieces(y, -self.delta, self.delta, 1.0)

    def _least(self, y: Any) -> Any:
        return namespace(y).zeros_like(y)


class SquaredEpsilonInsensitive(Loss):
    """max(0, |y − z| − ε)², for ε = ``epsilon`` in y's units.

    >>> print(jr.losses.SquaredEpsilonInsensitive(1.0)(1.0, 4.0))
    4.0
    """

    _built_in_as = "squared_epsilon_insensitive"
    _is_of_residual = True
    epsilon: Any = 0.1

    def __post_init__(self) -> None:
        object.__setattr__(self, "epsilon", checks.number("epsilon", self.epsilon))

    def __call__(self, y: Any, z: Any) -> Any:
        return SquaredEpsilonInsensitive._pieces(self, y).beyond(z) ** 2

    def _pieces(self, y: Any) -> Pieces:
        return Pieces(y, -jnp.inf, jnp.inf, 0.5, self.epsilon)

    def _least(self, y: Any) -> Any:
        return namespace(y).zeros_like(y)
