"""Polynomial features, as monomials or as Legendre polynomials."""

import dataclasses
import itertools
import math
from typing import Any, Self

import jax.numpy as jnp
import numpy as np

from jaxreg._core import boundary as _boundary
from jaxreg._core import checks as _checks
from jaxreg._core import sparse as _sparse

__all__ = ["Legendre", "Polynomial"]

_MOST_FEATURES = 10**6
_MOST_ENTRIES = 2**30


@dataclasses.dataclass(eq=False)
class Polynomial:
    """All products Πⱼ xⱼ^kⱼ of total degree 1 to ``degree``, the lowest degrees first.

    There is no constant column, since fits have an intercept. Without ``interactions``, each
    feature is a power of one column. After `fit`, ``names`` and ``degrees`` hold each feature's
    name and total degree.

    >>> square = jr.features.Polynomial(2)
    >>> print(square.fit_transform([[2, 3]]), square.names)
    [[2. 3. 4. 6. 9.]] ('x0', 'x1', 'x0^2', 'x0 x1', 'x1^2')
    """

    degree: int
    _: dataclasses.KW_ONLY
    interactions: bool = True

    def __post_init__(self) -> None:
        _checks.count("degree", self.degree)

    def fit(self, X: Any) -> Self:
        """Learn the columns of X, of shape (rows, columns), or (rows,) for one."""
        width = _read(X).shape[1]
        count = (
            math.comb(width + self.degree, width) - 1 if self.interactions else width * self.degree
        )
        if count > _MOST_FEATURES:
            raise ValueError(
                f"degree {self.degree} on {width} columns makes {count:,} features, over the limit "
                f"of {_MOST_FEATURES:,}; lower it, or set interactions=False"
            )
        self._terms = [
            {j: len(list(same)) for j, same in itertools.groupby(factors)}
            for total in range(1, self.degree + 1)
            for factors in (
                itertools.combinations_with_replacement(range(width), total)
                if self.interactions
                else ((j,) * total for j in range(width))
            )
        ]
        self._width, self._columns = width, _checks.column_names(X)
        labels = self._columns or [f"x{j}" for j in range(width)]
        self.names = tuple(
            " ".join(self._name(labels[j], k) for j, k in term.items()) for term in self._terms
        )
        self.degrees = np.array([sum(term.values()) for term in self._terms])
        return self

    def transform(self, X: Any) -> Any:
        """The features, of shape (rows, features)."""
        if not hasattr(self, "names"):
            raise ValueError("call fit, on the training rows, before transform")
        columns, X = _checks.column_names(X), _read(X)
        if columns and self._columns and columns != self._columns:
            raise ValueError(
                f"X has the columns {_checks.listing(columns)}, "
                f"but {_checks.listing(self._columns)} were fitted"
            )
        if X.shape[1] != self._width:
            raise ValueError(f"X has {X.shape[1]} columns, but {self._width} were fitted")
        if len(X) * len(self._terms) > _MOST_ENTRIES:
            raise ValueError(
                f"{len(X):,} rows of {len(self._terms):,} features are over 2³⁰ entries"
            )
        table, xp = self._table(X), np if isinstance(X, np.ndarray) else jnp
        products = [math.prod(table[k][:, j] for j, k in term.items()) for term in self._terms]
        return xp.stack(products, axis=1)

    def fit_transform(self, X: Any) -> Any:
        """`fit`, then `transform`."""
        return self.fit(X).transform(X)

    def _table(self, X: Any) -> list[Any]:
        """The polynomial of each degree from 0, in each column."""
        return [X**k for k in range(self.degree + 1)]

    def _name(self, column: Any, degree: int) -> str:
        return f"{column}^{degree}" if degree > 1 else str(column)


class Legendre(Polynomial):
    """Like `Polynomial`, with the Legendre polynomial Pₖ(t) in place of xᵏ.

    `fit` learns the map from x to t that takes each column's training range, ``lower`` to
    ``upper``, to [−1, 1]. The features are then nearly orthogonal on evenly spread data.

    >>> jr.features.Legendre(2).fit([10, 20]).transform([10, 15, 25])
    array([[-1. ,  1. ],
           [ 0. , -0.5],
           [ 2. ,  5.5]])
    """

    def fit(self, X: Any) -> Self:
        """Learn the columns of X and their ranges."""
        super().fit(X)
        self.lower, self.upper = _read(X).min(axis=0), _read(X).max(axis=0)
        return self

    def _table(self, X: Any) -> list[Any]:
        span = self.upper - self.lower
        t = ((X - self.lower) - (self.upper - X)) / (span + (span == 0))
        table = [t**0, t]
        for k in range(1, self.degree):
            table.append(((2 * k + 1) * t * table[k] - k * table[k - 1]) / (k + 1))
        return table

    def _name(self, column: Any, degree: int) -> str:
        return f"P{degree}({column})"


def _read(X: Any) -> Any:
    array = _checks.numeric("X", _sparse.intact("X", X).toarray() if hasattr(X, "toarray") else X)
    if array.ndim not in (1, 2) or array.size == 0:
        raise ValueError(f"X must have shape (rows, columns) or (rows,), not {array.shape}")
    _checks.finite("X", array, _checks.column_names(X))
    return _boundary.Boundary.of(array).as_floats(array).reshape(len(array), -1)
