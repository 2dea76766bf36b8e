"""Losses of one row, loss(y, z), where z is the linear predictor.

Wherever a ``loss`` is asked for, give one of these objects, its name (such as ``"poisson"``),
or any smooth function ``loss(y, z)`` of two scalars written with ``jax.numpy``.
The built-in losses compute in JAX if an argument is JAX's, and otherwise in NumPy.
"""

import typing as _typing
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import jax.scipy.special
import numpy as _np
import scipy.special as _scipy_special
from jax import Array

from jaxreg._core import checks as _checks
from jaxreg._core import module as _module
from jaxreg._core.arrays import namespace as _namespace

__all__ = [
    "Absolute",
    "Gamma",
    "Hinge",
    "Huber",
    "Logistic",
    "Loss",
    "Multinomial",
    "Perceptron",
    "Poisson",
    "Quantile",
    "Squared",
    "SquaredHinge",
    "Tweedie",
]


class _Expansion(_typing.NamedTuple):
    """Each row's loss, gradient, and Hessian diag(curvature) − coupling·couplingᵀ in z."""

    value: Array
    slope: Array
    curvature: Array
    coupling: Array | None = None


class _Pieces(_typing.NamedTuple):
    """A loss as the largest u·(z − knot) − ½·softness·u² over lower ≤ u ≤ upper."""

    knot: Any
    lower: Any
    upper: Any
    softness: float = 0.0


def _special(*values: Any) -> Any:
    return _scipy_special if _namespace(*values) is _np else jax.scipy.special


class Loss(_module.Module):
    """The base class of losses. A subclass defines ``__call__``; autodiff does the rest."""

    _is_classifier: ClassVar[bool] = False
    _is_of_residual: ClassVar[bool] = False  # a function of y − z

    def __call__(self, y: Any, z: Any) -> Any:
        """The loss of target ``y`` at the linear predictor ``z``."""
        raise NotImplementedError

    def mean(self, z: Any) -> Any:
        """The prediction at ``z``: the inverse link."""
        return z

    def deviance(self, y: Any, z: Any) -> Any:
        """The default held-out score: the unit deviance of a likelihood, or else the loss."""
        return self._rows(y, z)

    def _rows(self, y: Any, z: Any) -> Any:
        """The loss of many rows, with as many axes as ``z``."""
        if self._is_built_in:
            return self(y, z).astype(z.dtype)
        return jnp.vectorize(lambda y, z: self(y, z))(y, z).astype(z.dtype)

    @property
    def _is_built_in(self) -> bool:
        return type(self) in _NAMED.values()

    def _expand(self, y: Array, z: Array) -> _Expansion:
        def first(z: Array) -> tuple[Array, Array]:
            values, pull = jax.vjp(lambda z: self._rows(y, z), z)
            return pull(jnp.ones_like(values))[0], values

        slope, curvature, value = jax.jvp(first, (z,), (jnp.ones_like(z),), has_aux=True)
        return _Expansion(value, slope, curvature)

    def _least(self, y: Any) -> Any:
        """The infimum over z for a convex loss, which gives a duality gap; None if unknown."""
        return None

    def _pieces(self, y: Any) -> _Pieces | None:
        """The dual form of a piecewise quadratic loss; None for any other."""
        return None

    def _check(self, y: Any) -> None:
        """Refuse targets outside the loss's domain."""


class _Likelihood(Loss):
    def deviance(self, y: Any, z: Any) -> Any:
        return 2 * (self._rows(y, z) - self._least(y))

    def _least(self, y: Any) -> Any:
        raise NotImplementedError


class Squared(_Likelihood):
    """½(y − z)². Its deviance is the squared error.

    >>> print(jr.losses.Squared()(1.0, 4.0))
    4.5
    """

    _is_of_residual = True

    def __call__(self, y: Any, z: Any) -> Any:
        return _namespace(y, z).square(y - z) / 2

    def _pieces(self, y: Any) -> _Pieces:
        return _Pieces(y, -jnp.inf, jnp.inf, 1.0)

    def _least(self, y: Any) -> Any:
        return _namespace(y).zeros_like(y)


class Logistic(_Likelihood):
    """log(1 + eᶻ) − yz, for y in [0, 1]. `fit` takes any two class labels.

    >>> print(jax.grad(jr.losses.Logistic(), argnums=1)(1.0, 0.0))
    -0.5
    """

    _is_classifier = True

    def __call__(self, y: Any, z: Any) -> Any:
        if _namespace(y, z) is _np:  # its logaddexp is several times slower
            return _np.log1p(_np.exp(-_np.abs(z))) + _np.where(z > 0, 1 - y, y) * _np.abs(z)
        return y * jax.nn.softplus(-z) + (1 - y) * jax.nn.softplus(z)

    def mean(self, z: Any) -> Any:
        return _special(z).expit(z)

    def _expand(self, y: Array, z: Array) -> _Expansion:
        # One exponential, and no cancellation however sure the model is.
        odds = jnp.exp(-jnp.abs(z))
        unlikely = odds / (1 + odds)
        wrong = jnp.where(z > 0, 1 - y, y)
        slope = jnp.where(z > 0, wrong - unlikely, unlikely - wrong)
        return _Expansion(wrong * jnp.abs(z) + jnp.log1p(odds), slope, unlikely / (1 + odds))

    def _least(self, y: Any) -> Any:
        return _special(y).entr(y) + _special(y).entr(1 - y)


class Multinomial(_Likelihood):
    """logsumexp(z) − y·z, for one-hot y over the last axis. `fit` takes any class labels.

    There is one column of coefficients per class, and no reference class. Under a JAX
    transformation, where the labels cannot be seen, pass ``y`` one-hot.

    >>> print(jr.losses.Multinomial()(jnp.array([0.0, 1.0]), jnp.zeros(2)).round(3))
    0.693
    """

    _is_classifier = True

    def __call__(self, y: Any, z: Any) -> Any:
        return -(y * _special(y, z).log_softmax(z, axis=-1)).sum(axis=-1)

    def mean(self, z: Any) -> Any:
        return _special(z).softmax(z, axis=-1)

    def _rows(self, y: Any, z: Any) -> Any:
        return self(y, z)[..., None]

    def _expand(self, y: Array, z: Array) -> _Expansion:
        # The likeliest class is worked out from the others, so that nothing cancels.
        top = jnp.arange(z.shape[-1]) == jnp.argmax(z, axis=-1, keepdims=True)
        behind = z.max(axis=-1, keepdims=True) - z
        odds = jnp.exp(-behind)
        rest = jnp.sum(jnp.where(top, 0, odds), axis=-1, keepdims=True)
        chance = odds / (1 + rest)
        others = jnp.where(top, 0, chance - y)
        slope = jnp.where(top, -others.sum(axis=-1, keepdims=True), others)
        value = jnp.log1p(rest) + jnp.sum(y * behind, axis=-1, keepdims=True)
        return _Expansion(value, slope, chance, chance)

    def _least(self, y: Any) -> Any:
        return _special(y).entr(y).sum(axis=-1, keepdims=True)


class _LogLink(_Likelihood):
    def mean(self, z: Any) -> Any:
        return _namespace(z).exp(z)

    def _check(self, y: Any) -> None:
        _checks.require("y", y, y >= 0, f"≥ 0 for the {type(self).__name__} loss")


class Poisson(_LogLink):
    """eᶻ − yz, for counts y ≥ 0. Give the log of the exposure as the ``offset``.

    >>> print(jr.losses.Poisson()(3.0, 0.0))
    1.0
    """

    def __call__(self, y: Any, z: Any) -> Any:
        return _namespace(y, z).exp(z) - y * z

    def _least(self, y: Any) -> Any:
        return y + _special(y).entr(y)


class Gamma(_LogLink):
    """y·e⁻ᶻ + z, for y > 0.

    >>> print(jr.losses.Gamma()(3.0, 0.0))
    3.0
    """

    def __call__(self, y: Any, z: Any) -> Any:
        return y * _namespace(y, z).exp(-z) + z

    def _least(self, y: Any) -> Any:
        return 1 + _namespace(y).log(y)

    def _check(self, y: Any) -> None:
        _checks.require("y", y, y > 0, "> 0 for the Gamma loss")


class Tweedie(_LogLink):
    """e^((2 − p)z)/(2 − p) − y·e^((1 − p)z)/(1 − p), for y ≥ 0 and a ``power`` 1 < p < 2.

    >>> print(jr.losses.Tweedie(power=1.5)(3.0, 0.0))
    8.0
    """

    power: Any = 1.5

    def __post_init__(self) -> None:
        power = _checks.number("power", self.power)
        rule = "strictly between 1 (Poisson) and 2 (Gamma)"
        _checks.require("power", power, (power > 1) & (power < 2), rule)
        object.__setattr__(self, "power", power)

    def __call__(self, y: Any, z: Any) -> Any:
        up, down, xp = 2 - self.power, 1 - self.power, _namespace(y, z, self.power)
        return xp.exp(up * z) / up - y * xp.exp(down * z) / down

    def _least(self, y: Any) -> Any:
        return y ** (2 - self.power) / ((2 - self.power) * (self.power - 1))


class Huber(Loss):
    """½r² where |r| ≤ δ, and δ(|r| − δ/2) beyond, for r = y − z and δ = ``delta`` in y's units.

    >>> print(jr.losses.Huber(delta=1.0)(0.0, 3.0))
    2.5
    """

    _is_of_residual = True
    delta: Any = 1.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "delta", _checks.number("delta", self.delta, positive=True))

    def __call__(self, y: Any, z: Any) -> Any:
        xp, miss = _namespace(y, z, self.delta), abs(y - z)
        return xp.where(miss <= self.delta, (y - z) ** 2 / 2, self.delta * (miss - self.delta / 2))[
            ()
        ]

    def _pieces(self, y: Any) -> _Pieces:
        return _Pieces(y, -self.delta, self.delta, 1.0)

    def _least(self, y: Any) -> Any:
        return _namespace(y).zeros_like(y)


class SquaredHinge(Loss):
    """max(0, 1 − sz)², where s is 1 for y > 0 and −1 otherwise. `fit` takes any two labels.

    >>> print(jr.losses.SquaredHinge()(0.0, 1.0))
    4.0
    """

    _is_classifier = True

    def __call__(self, y: Any, z: Any) -> Any:
        xp = _namespace(y, z)
        short = 1 - xp.where(y > 0, z, -z)
        return xp.square(xp.where(short <= 0, 0, short))

    def _pieces(self, y: Any) -> _Pieces:
        sign, xp = 2.0 * (y > 0) - 1, _namespace(y)
        lower, upper = xp.where(y > 0, -xp.inf, 0), xp.where(y > 0, 0, xp.inf)
        return _Pieces(sign, lower, upper, 0.5)

    def _least(self, y: Any) -> Any:
        return _namespace(y).zeros_like(y)


class _Kinked(Loss):
    """Two straight pieces that meet at 0."""

    def __call__(self, y: Any, z: Any) -> Any:
        knot, lower, upper, _ = self._pieces(y)
        # At the knot the steeper piece gives the slope, or the perceptron would never leave 0.
        is_above = (z > knot) | ((z == knot) & (upper > -lower))
        return _namespace(y, z, upper).where(is_above, upper, lower) * (z - knot) + 0.0

    def _pieces(self, y: Any) -> _Pieces:
        raise NotImplementedError

    def _least(self, y: Any) -> Any:
        return _namespace(y).zeros_like(y)


class Hinge(_Kinked):
    """max(0, 1 − sz), where s is 1 for y > 0 and −1 otherwise. `fit` takes any two labels.

    >>> print(jr.losses.Hinge()(0.0, 1.0))
    2.0
    """

    _is_classifier = True

    def _pieces(self, y: Any) -> _Pieces:
        positive = 1.0 * (y > 0)
        return _Pieces(2 * positive - 1, -positive, 1 - positive)


class Perceptron(_Kinked):
    """max(0, −sz), with s as in `Hinge`.

    Without an offset its minimizer is w = 0. The classic algorithm is `SGD` on this loss.

    >>> print(jr.losses.Perceptron()(0.0, 1.0))
    1.0
    """

    _is_classifier = True

    def _pieces(self, y: Any) -> _Pieces:
        return Hinge()._pieces(y)._replace(knot=0.0 * y)


class Absolute(_Kinked):
    """|y − z|, whose fit is a conditional median.

    >>> print(jr.losses.Absolute()(1.0, 4.0))
    3.0
    """

    _is_of_residual = True

    def _pieces(self, y: Any) -> _Pieces:
        return _Pieces(y, -1.0, 1.0)


class Quantile(_Kinked):
    """τ·(y − z) where y > z, and (1 − τ)·(z − y) elsewhere, for τ = ``quantile`` in (0, 1).

    >>> print(jr.losses.Quantile(0.75)(1.0, 5.0))
    1.0
    """

    _is_of_residual = True
    quantile: Any = 0.5

    def __post_init__(self) -> None:
        level = _checks.number("quantile", self.quantile)
        _checks.require("quantile", level, (level > 0) & (level < 1), "strictly between 0 and 1")
        object.__setattr__(self, "quantile", level)

    def _pieces(self, y: Any) -> _Pieces:
        return _Pieces(y, -self.quantile, 1 - self.quantile)


class _Custom(Loss):
    function: Callable[[Any, Any], Any]

    def __call__(self, y: Any, z: Any) -> Any:
        value = jnp.asarray(self.function(y, z))
        if value.shape != jnp.shape(z):
            raise ValueError(f"loss(y, z) must return one number for a row, not {value.shape}")
        return value

    def __repr__(self) -> str:
        function = getattr(self.function, "func", self.function)
        return str(getattr(function, "__name__", function))


_NAMED: dict[str, type[Loss]] = {
    "squared": Squared,
    "logistic": Logistic,
    "multinomial": Multinomial,
    "poisson": Poisson,
    "gamma": Gamma,
    "tweedie": Tweedie,
    "huber": Huber,
    "squared_hinge": SquaredHinge,
    "hinge": Hinge,
    "perceptron": Perceptron,
    "absolute": Absolute,
    "quantile": Quantile,
}


def _as_loss(loss: Any) -> Loss:
    """Check a ``loss`` argument."""
    if isinstance(loss, str) and loss in _NAMED:
        return _NAMED[loss]()
    if isinstance(loss, type) and issubclass(loss, Loss):
        return loss()
    if callable(loss):
        return loss if isinstance(loss, Loss) else _Custom(_module.as_pytree(loss))
    raise ValueError(f"loss must be a function loss(y, z) or one of {list(_NAMED)}, not {loss!r}")
