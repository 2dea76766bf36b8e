"""Proportional odds (McCullagh, 1980): P(y ≤ k) = expit(cut[k] − z)."""

import numbers
from decimal import Decimal
from typing import Any, NoReturn

import numpy as np

from jaxreg._core import checks
from jaxreg._core.arrays import namespace
from jaxreg._core.labels import Names
from jaxreg.losses._base import Response, special
from jaxreg.losses._classification import Classifier, require_labels


class Ordinal(Classifier):
    """Minus the log-likelihood of ordered levels, where P(y ≤ k) = expit(cuts[k] − X @ coef).

    y is an ordered category, or numbers. The result's ``cuts`` are never penalized, and take the
    place of the intercept. Called directly, the loss takes the place k = 0, 1, ... of a row's level
    and, along the last axis of z, the log-odds of its lying above each cut.

    >>> fit = jr.fit(X, np.digitize(y, [100, 200]), "ordinal", 0.001 * jr.l1())
    >>> print(fit.cuts.round(1), fit.predict_proba(X[:1]).round(2))
    [-1.1  1.3] [[0.07 0.39 0.54]]
    """

    _built_in_as = "ordinal"
    # The solver sees the loss at the best cuts, and those depend on all the rows.
    _has_probabilities = _couples_rows = _is_shift_invariant = True

    def __call__(self, y: Any, z: Any) -> Any:
        xp = namespace(y, z)
        places = xp.broadcast_to(y, np.shape(z)[:-1]).astype(int)[..., None]
        lower, upper = (xp.take_along_axis(side, places, -1)[..., 0] for side in _sides(z))
        return xp.logaddexp(0, -lower) + xp.logaddexp(0, upper) - xp.log(-xp.expm1(upper - lower))

    def mean(self, z: Any) -> Any:
        """Each level's probability."""
        return self._probabilities(z)

    def deviance(self, y: Any, z: Any) -> Any:
        return 2 * self(y, z)

    def _read(self, y: Any, names: Names, dtype: Any) -> Response:
        """Numbers. The order of a category is read before this is asked."""
        if checks.is_traced(y):
            refuse_jax_engine()
        _, classes, codes = checks.labels("y", y)
        if codes.ndim != 1:
            raise ValueError(f"the ordinal loss takes one y, of shape (rows,), not {codes.shape}")
        if not all(isinstance(label, numbers.Real | Decimal) for label in classes):
            raise ValueError(
                f"the ordinal loss needs a y with an order, and {checks.listing(classes)} have "
                "none. Give numbers, or an ordered category, such as "
                "pd.Categorical(y, ['low', 'medium', 'high'], ordered=True) or a polars Enum"
            )
        require_labels(classes, len(codes), dtype)
        return Response(codes.astype(float), classes)

    def _members(self, y: Any) -> Any:
        return y[:, None] == np.arange(y.max() + 1)

    def _probabilities(self, z: Any) -> Any:
        lower, upper = _sides(z)
        expit = special(z).expit  # as a product, a rare level's chance keeps its digits
        return expit(lower) * expit(-upper) * -namespace(z).expm1(upper - lower)

    def _decide(self, z: Any) -> Any:
        return self._probabilities(z).argmax(axis=-1)

    def _misclassified(self, y: Any, z: Any) -> Any:
        return 1.0 * (self._decide(z) != y)

    def _expected_place(self, z: Any) -> Any:
        return special(z).expit(z).sum(axis=-1)


def _sides(z: Any) -> tuple[Any, Any]:
    """For each level, the log-odds of reaching it and of passing it."""
    xp = namespace(z)
    z = xp.asarray(z) * 1.0
    end = xp.full_like(z[..., :1], np.inf)
    return xp.concatenate([end, z], axis=-1), xp.concatenate([z, -end], axis=-1)


def above_cuts(z: Any, cuts: Any) -> Any:
    """The log-odds (..., rows, cuts), from linear predictors (..., rows) and cuts (..., cuts)."""
    return z[..., None] - cuts[..., None, :]


def refuse_jax_engine() -> NoReturn:
    raise ValueError(
        "the ordinal loss runs only on the native engine. So it needs the compiled core and all of "
        "X in one process's memory, and cannot be used with method='products', a solver, several "
        "devices or the held-out score of tune, nor under jit, grad or vmap"
    )
