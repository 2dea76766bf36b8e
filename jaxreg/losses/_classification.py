"""Smooth losses of class labels, and how any classifier reads and predicts labels."""

import numbers
from decimal import Decimal
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg._core import checks
from jaxreg._core.arrays import divide, lead, namespace
from jaxreg._core.labels import Names
from jaxreg._core.resources import require_room
from jaxreg.losses._base import Expansion, Likelihood, Loss, Pieces, Response, read_numbers, special
from jaxreg.losses._coupling import Softmax

_COPIES = 4  # shaped like y: itself, and at least the predictor and the loss's two derivatives


class Classifier(Loss):
    """A loss of labels. Unless a subclass says otherwise there are two, encoded as 0 and 1."""

    _is_classifier = True
    _has_probabilities: ClassVar[bool] = False  # and then y may hold proportions
    _predicts_labels: ClassVar[bool] = True

    def _read(self, y: Any, names: Names, dtype: Any) -> Response:
        if checks.is_traced(y):
            return Response(jnp.asarray(y), (0, 1))  # for `_read_traced`, once weights are known
        labels, classes, codes = checks.labels("y", y)
        if self._has_probabilities and _are_proportions(classes):
            return Response(labels.astype(float), (0, 1))
        _require_two(classes)
        if len(classes) > 2:
            raise ValueError(
                f"y must have two classes, but has {len(classes)}: {checks.listing(classes)}; "
                "use loss='multinomial'"
            )
        return Response(codes, classes)

    def _read_traced(self, y: Array, weights: Array) -> tuple[Array, Any]:
        """Labels as 0 and 1 by their sign, and whether that is how they would be read untraced.

        The classes cannot depend on traced values, so labels such as 1 and 2 must fail.
        """
        counts, seen = lead(weights > 0, y), jax.lax.stop_gradient(y)
        low, high = jnp.where(counts, seen, jnp.inf).min(), jnp.where(counts, seen, -jnp.inf).max()
        are_two = jnp.all((seen == low) | (seen == high) | ~counts)
        is_signed = ((low <= 0) & (high > 0)) | ((low == high) & (abs(low) <= 1))
        are_proportions = (low >= 0) & (high <= 1) & self._has_probabilities
        encoded = jnp.where(are_proportions & (y >= 0) & (y <= 1), y, y > 0)
        return encoded, are_proportions | (are_two & is_signed)

    def _members(self, y: Any) -> Any:
        """Whether each row has some of each class: (rows, classes) or (rows, targets, classes)."""
        return np.stack([y < 1, y > 0], axis=-1)

    def _probabilities(self, z: Any) -> Any:
        """With a last axis of classes, from the log-odds."""
        return special(z).expit(namespace(z).stack([-z, z], axis=-1))

    def _decide(self, z: Any) -> Any:
        """The index of the predicted class."""
        return (z > 0) * 1

    def _misclassified(self, y: Any, z: Any) -> Any:
        return namespace(z).where(z > 0, 1 - y, y)

    def _ranking(self, z: Any) -> Any:
        """What orders the rows by their chance of being 1, in each column of y."""
        return z


def _require_two(classes: tuple[Any, ...]) -> None:
    if len(classes) < 2:
        raise ValueError(f"y must have two classes or more, but has only {checks.listing(classes)}")


def require_labels(classes: tuple[Any, ...], rows: int, dtype: Any) -> None:
    """Refuse too few classes, and so many that they can hardly be meant as such."""
    _require_two(classes)
    has_fractions = any(isinstance(label, float) and label % 1 for label in classes)
    if has_fractions and 2 * len(classes) > rows:
        raise ValueError(f"y must hold class labels, but has {len(classes)} distinct numbers")
    what = f"{len(classes):,} classes of {rows:,} rows"
    remedy = "merge rare classes, and check that y holds labels, not ids or amounts"
    require_room(what, _COPIES * rows * len(classes), dtype, remedy)


def _are_proportions(values: tuple[Any, ...]) -> bool:
    """Whether sorted ``values`` are numbers in [0, 1], and not just its ends."""
    ends = values[:1] + values[-1:]
    are_numbers = all(isinstance(end, numbers.Real | Decimal) for end in ends)
    is_within = are_numbers and all(0 <= end <= 1 for end in ends)
    return is_within and any(0 < value < 1 for value in values[:2])


class Logistic(Classifier, Likelihood):
    """log(1 + eᶻ) − yz, for y in [0, 1]. `fit` takes any two class labels.

    >>> print(jax.grad(jr.losses.Logistic(), argnums=1)(1.0, 0.0))
    -0.5
    """

    _built_in_as = "logistic"
    _has_probabilities = True

    def __call__(self, y: Any, z: Any) -> Any:
        if namespace(y, z) is np:  # its logaddexp is several times slower
            return np.log1p(np.exp(-np.abs(z))) + np.where(z > 0, 1 - y, y) * np.abs(z)
        return y * jax.nn.softplus(-z) + (1 - y) * jax.nn.softplus(z)

    def mean(self, z: Any) -> Any:
        return special(z).expit(z)

    def _expand(self, y: Array, z: Array) -> Expansion:
        if not self._is_built_in:
            return super()._expand(y, z)
        # One exponential, and no cancellation however sure the model is.
        odds = jnp.exp(-jnp.abs(z))
        unlikely = odds / (1 + odds)
        wrong = jnp.where(z > 0, 1 - y, y)
        slope = jnp.where(z > 0, wrong - unlikely, unlikely - wrong)
        return Expansion(wrong * jnp.abs(z) + jnp.log1p(odds), slope, unlikely / (1 + odds))

    def _least(self, y: Any) -> Any:
        return special(y).entr(y) + special(y).entr(1 - y)


class Binomial(Logistic):
    """`Logistic` for counts: `fit` takes a y with two columns, the successes and the failures.

    A row counts as that many rows of ones and zeros, so the mean loss is over the trials.
    ``predict`` gives the probability of success. Called directly, it takes a row's proportion.

    >>> fit = jr.fit([[0], [1]], [[1, 3], [9, 1]], "binomial")
    >>> fit.predict([[0], [1]]).round(6)
    array([0.25, 0.9 ])
    """

    _built_in_as = "binomial"
    _predicts_labels = False

    def _read(self, y: Any, names: Names, dtype: Any) -> Response:
        counts = read_numbers(y, names)
        if counts.shape[1:] != (2,):
            raise ValueError(
                "the binomial loss needs a y of shape (rows, 2), the successes and the failures, "
                f"not {counts.shape}; for labels or proportions use loss='logistic'"
            )
        checks.require("y", counts, counts >= 0, "counts ≥ 0", names=names)
        # Traced counts could not be checked, and NaN makes their fit fail.
        counts = namespace(counts).where(counts >= 0, counts.astype(dtype), np.nan)
        trials = counts.sum(axis=1)
        if not (checks.is_traced(trials) or trials.any()):
            raise ValueError("y must count some successes and some failures, but is all 0")
        return Response(divide(counts[:, 0], trials), (0, 1), trials)


class Multinomial(Classifier, Likelihood):
    """logsumexp(z) − y·z, for one-hot y over the last axis. `fit` takes any class labels.

    There is one column of coefficients per class, and no reference class. Under a JAX
    transformation, where the labels cannot be seen, pass ``y`` one-hot.

    >>> print(jr.losses.Multinomial()(jnp.array([0.0, 1.0]), jnp.zeros(2)).round(3))
    0.693
    """

    _built_in_as = "multinomial"
    _has_probabilities = _is_joint = _is_shift_invariant = True

    def __call__(self, y: Any, z: Any) -> Any:
        return -(y * special(y, z).log_softmax(z, axis=-1)).sum(axis=-1)

    def mean(self, z: Any) -> Any:
        return special(z).softmax(z, axis=-1)

    def _rows(self, y: Any, z: Any) -> Any:
        return super()._rows(y, z) if self._overrides("__call__") else self(y, z)[..., None]

    def _expand(self, y: Array, z: Array) -> Expansion:
        if not self._is_built_in:
            return super()._expand(y, z)
        # The likeliest class is worked out from the others, so that nothing cancels.
        top = jnp.arange(z.shape[-1]) == jnp.argmax(z, axis=-1, keepdims=True)
        behind = z.max(axis=-1, keepdims=True) - z
        odds = jnp.exp(-behind)
        rest = jnp.sum(jnp.where(top, 0, odds), axis=-1, keepdims=True)
        chance = odds / (1 + rest)
        others = jnp.where(top, 0, chance - y)
        slope = jnp.where(top, -others.sum(axis=-1, keepdims=True), others)
        value = jnp.log1p(rest) + jnp.sum(y * behind, axis=-1, keepdims=True)
        return Expansion(value, slope, chance, Softmax(chance))

    def _least(self, y: Any) -> Any:
        return special(y).entr(y).sum(axis=-1, keepdims=True)

    def _read(self, y: Any, names: Names, dtype: Any) -> Response:
        if np.ndim(y) == 2:
            shares = read_numbers(y, names)
            checks.require("y", shares, shares >= 0, "class labels, or rows of probabilities")
            total = shares.sum(axis=1)
            checks.require("the sum of a row of y", total, abs(total - 1) < 1e-5, "1")
            return Response(shares / total[:, None], names or tuple(range(shares.shape[1])))
        if checks.is_traced(y):
            raise ValueError("under a JAX transformation, the multinomial loss needs a one-hot y")
        _, classes, codes = checks.labels("y", y)
        require_labels(classes, len(codes), dtype)
        return Response(codes[..., None] == np.arange(len(classes)), classes)

    def _read_traced(self, y: Array, weights: Array) -> tuple[Array, Any]:
        return y, True

    def _members(self, y: Any) -> Any:
        return y > 0

    def _probabilities(self, z: Any) -> Any:
        return special(z).softmax(z, axis=-1)

    def _decide(self, z: Any) -> Any:
        return z.argmax(-1)

    def _misclassified(self, y: Any, z: Any) -> Any:
        xp = namespace(z)
        return 1 - xp.take_along_axis(xp.broadcast_to(y, z.shape), self._decide(z)[..., None], -1)

    def _ranking(self, z: Any) -> Any:
        return special(z).log_softmax(z, axis=-1)


class SquaredHinge(Classifier):
    """max(0, 1 − sz)², where s is 1 for y > 0 and −1 otherwise. `fit` takes any two labels.

    >>> print(jr.losses.SquaredHinge()(0.0, 1.0))
    4.0
    """

    _built_in_as = "squared_hinge"

    def __call__(self, y: Any, z: Any) -> Any:
        xp = namespace(y, z)
        short = 1 - xp.where(y > 0, z, -z)
        return xp.square(xp.where(short <= 0, 0, short))

    def _pieces(self, y: Any) -> Pieces:
        sign, xp = 2.0 * (y > 0) - 1, namespace(y)
        lower, upper = xp.where(y > 0, -xp.inf, 0), xp.where(y > 0, 0, xp.inf)
        return Pieces(sign, lower, upper, 0.5)

    def _least(self, y: Any) -> Any:
        return namespace(y).zeros_like(y)
