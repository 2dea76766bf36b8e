"""Losses of one row, loss(y, z), where z is the linear predictor.

Wherever a ``loss`` is asked for, give one of these objects, its name (such as ``"poisson"``),
or any smooth function ``loss(y, z)`` of two scalars written with ``jax.numpy``. A subclass of
`Loss` may also have several outputs.
The built-in losses compute in JAX if an argument is JAX's, and otherwise in NumPy.
"""

from typing import Any

from jaxreg._core.module import as_pytree as _as_pytree
from jaxreg.losses import _base, _kinked
from jaxreg.losses._base import Loss
from jaxreg.losses._classification import Binomial, Logistic, Multinomial, SquaredHinge
from jaxreg.losses._cox import Cox
from jaxreg.losses._kinked import Absolute, EpsilonInsensitive, Hinge, Perceptron, Quantile
from jaxreg.losses._negative_binomial import NegativeBinomial, _EstimatedNegativeBinomial
from jaxreg.losses._ordinal import Ordinal
from jaxreg.losses._regression import (
    Gamma,
    Huber,
    Poisson,
    Squared,
    SquaredEpsilonInsensitive,
    Tweedie,
)

__all__ = [
    "Absolute",
    "Binomial",
    "Cox",
    "EpsilonInsensitive",
    "Gamma",
    "Hinge",
    "Huber",
    "Logistic",
    "Loss",
    "Multinomial",
    "NegativeBinomial",
    "Ordinal",
    "Perceptron",
    "Poisson",
    "Quantile",
    "Squared",
    "SquaredEpsilonInsensitive",
    "SquaredHinge",
    "Tweedie",
]

_Custom = _base._Custom
_Expansion = _base.Expansion
_Kinked = _kinked.Kinked
_CLASSES: list[type[Loss]] = [globals()[name] for name in __all__]
_NAMED = {kind._built_in_as: kind for kind in _CLASSES if kind is not Loss}
_STORED = *_NAMED.values(), _EstimatedNegativeBinomial
# So that pickles name this module, and outlive a file's move.
for _kind in (Loss, *_STORED, _Custom):
    _kind.__module__ = __name__


def _as_loss(loss: Any) -> Loss:
    """Check a ``loss`` argument."""
    if isinstance(loss, str) and loss in _NAMED:
        return _NAMED[loss]()
    if isinstance(loss, type) and issubclass(loss, Loss):
        return loss()
    if callable(loss):
        return loss if isinstance(loss, Loss) else _Custom(_as_pytree(loss))
    raise ValueError(f"loss must be a function loss(y, z) or one of {list(_NAMED)}, not {loss!r}")
