"""Losses with a kink."""

from typing import Any

from jaxreg._core import checks
from jaxreg._core.arrays import namespace
from jaxreg.losses._base import Loss, Pieces
from jaxreg.losses._classification import Classifier


class Kinked(Loss):
    """Two straight pieces that meet at 0, or that a flat one at 0 joins."""

    _of_formula = ()  # a subclass that calls this formula needs its pieces

    def __call__(self, y: Any, z: Any) -> Any:
        pieces = self._pieces(y)
        _, lower, upper, *_ = pieces
        miss = pieces.beyond(z)
        # At the knot the steeper piece gives the slope, or the perceptron would never leave 0.
        is_above = (miss > 0) | ((miss == 0) & (upper > -lower))
        return namespace(y, z, upper).where(is_above, upper, lower) * miss + 0.0

    def _pieces(self, y: Any) -> Pieces:
        raise NotImplementedError

    def _least(self, y: Any) -> Any:
        return namespace(y).zeros_like(y)


class Hinge(Kinked, Classifier):
    """max(0, 1 − sz), where s is 1 for y > 0 and −1 otherwise. `fit` takes any two labels.

    >>> print(jr.losses.Hinge()(0.0, 1.0))
    2.0
    """

    _built_in_as = "hinge"

    def _pieces(self, y: Any) -> Pieces:
        positive = 1.0 * (y > 0)
        return Pieces(2 * positive - 1, -positive, 1 - positive)


class Perceptron(Kinked, Classifier):
    """max(0, −sz), with s as in `Hinge`.

    Without an offset its minimizer is w = 0. The classic algorithm is `SGD` on this loss.

    >>> print(jr.losses.Perceptron()(0.0, 1.0))
    1.0
    """

    _built_in_as = "perceptron"

    def _pieces(self, y: Any) -> Pieces:
        return Hinge()._pieces(y)._replace(knot=0.0 * y)


class Absolute(Kinked):
    """|y − z|, whose fit is a conditional median.

    >>> print(jr.losses.Absolute()(1.0, 4.0))
    3.0
    """

    _built_in_as = "absolute"
    _is_of_residual = True

    def _pieces(self, y: Any) -> Pieces:
        return Pieces(y, -1.0, 1.0)


class EpsilonInsensitive(Kinked):
    """max(0, |y − z| − ε), for ε = ``epsilon`` in y's units: support vector regression.

    >>> print(jr.losses.EpsilonInsensitive(0.5)(1.0, 4.0))
    2.5
    """

    _built_in_as = "epsilon_insensitive"
    _is_of_residual = True
    epsilon: Any = 0.1

    def __post_init__(self) -> None:
        object.__setattr__(self, "epsilon", checks.number("epsilon", self.epsilon))

    def _pieces(self, y: Any) -> Pieces:
        return Pieces(y, -1.0, 1.0, tube=self.epsilon)


class Quantile(Kinked):
    """τ·(y − z) where y > z, and (1 − τ)·(z − y) elsewhere, for τ = ``quantile`` in (0, 1).

    >>> print(jr.losses.Quantile(0.75)(1.0, 5.0))
    1.0
    """

    _built_in_as = "quantile"
    _is_of_residual = True
    quantile: Any = 0.5

    def __post_init__(self) -> None:
        level = checks.number("quantile", self.quantile)
        checks.require("quantile", level, (level > 0) & (level < 1), "strictly between 0 and 1")
        object.__setattr__(self, "quantile", level)

    def _pieces(self, y: Any) -> Pieces:
        return Pieces(y, -self.quantile, 1 - self.quantile)
