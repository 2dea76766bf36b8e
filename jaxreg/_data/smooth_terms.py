"""The terms of a formula that have a smooth: their roughness, and the columns that they repeat."""

import collections
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.sparse

from jaxreg._core.labels import Columns, Roughness
from jaxreg._data.expressions import columns_of, is_smooth
from jaxreg._data.factors import Factor, FormulaTerm
from jaxreg._data.splines import control_points, roughness_of

_LEAST_PIVOT = 1e-9  # the share of a column's sum of squares that the others must leave


def roughness(term: FormulaTerm, factors: Sequence[Factor], names: list[Any]) -> Roughness:
    """Of a term whose columns have these ``names``.

    It has a part for each variable of a smooth, and each level of a category that multiplies it.
    """
    parts: dict[Any, np.ndarray] = collections.defaultdict(lambda: np.zeros(len(names)))
    places = itertools.count()
    for product in term.products:
        own = [(factors[j], is_reduced) for j, is_reduced in reversed(product)]
        tables = [
            roughness_of(factor.expression.state).T[is_reduced:]
            if is_smooth(factor.expression)
            else np.zeros((len(factor.labels(is_reduced)), 0))
            for factor, is_reduced in own
        ]
        for cell, place in zip(np.ndindex(*map(len, tables)), places, strict=False):
            level = tuple(k for k, (factor, _) in zip(cell, own, strict=True) if factor.levels)
            for (factor, _), table, k in zip(own, tables, cell, strict=True):
                for variable, value in enumerate(table[k]):
                    parts[level, factor.name, variable][place] = value
    matrix = np.array(list(parts.values()))
    ((place, is_reduced), *others), *more = term.products
    margins = getattr(factors[place].expression, "state", {}).get("margins", ())
    is_curve = len(margins) == 1 and not (others or more)
    points = control_points(margins[0])[:, is_reduced:] if is_curve else None
    return Roughness(tuple(names), matrix, points)


def repeated_columns(
    terms: Sequence[FormulaTerm],
    factors: Sequence[Factor],
    columns: Columns,
    matrix: Any,
    has_intercept: bool,
) -> tuple[Any, ...]:
    """The smooths' straight lines that other terms of the same variables already span.

    In ``s(a) + te(a, b)`` both terms have the line in a. No penalty would tell the two apart.
    """
    reads = {
        term.name: {
            c for p in term.products for j, _ in p for c in columns_of(factors[j].expression)
        }
        for term in terms
    }
    pairs = itertools.product(columns.smooths, reads)
    related = {name for a, b in pairs if a != b and reads[a] & reads[b] for name in (a, b)}
    plain = [j for j, term in enumerate(columns.terms) if term in related - columns.smooths.keys()]
    lines = [
        columns.find(name)[0]
        for term, own in columns.smooths.items()
        if term in related
        for name in itertools.compress(own.columns, ~own.parts.any(axis=0))
    ]
    if not lines:
        return ()
    ones = np.full((matrix.shape[0], 1), float(has_intercept))
    chosen = scipy.sparse.hstack([ones, scipy.sparse.csr_array(matrix[:, plain + lines])])
    is_spanned = _are_spanned((chosen.T @ chosen).toarray())[-len(lines) :]
    return tuple(columns[j] for j in itertools.compress(lines, is_spanned))


def _are_spanned(gram: np.ndarray) -> np.ndarray:
    """Whether each column is a combination of those before it."""
    factor = np.zeros_like(gram)
    for j in range(len(gram)):
        rest = gram[j, j:] - factor[:j, j] @ factor[:j, j:]
        if rest[0] > _LEAST_PIVOT * gram[j, j]:
            factor[j, j:] = rest / np.sqrt(rest[0])
    return np.asarray(factor.diagonal() == 0)
