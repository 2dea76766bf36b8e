"""The roughness of a formula's smooth terms."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxreg._core.arrays import namespace
from jaxreg._core.checks import listing, strengths
from jaxreg._core.labels import Columns, Names, Roughness, index_of
from jaxreg._core.module import PyTree
from jaxreg._penalties.atom import Atom, Elementwise, PerEntry, Spread, find_columns
from jaxreg._penalties.elementwise import L2
from jaxreg._penalties.penalty import Penalty, single
from jaxreg._penalties.separable import Separable


class Smooth(Elementwise):
    """A linear model replaces it by a weighted ridge, which is what it is in the splines' basis."""

    name = "smooth"
    is_smooth = is_quadratic = True
    weights: PyTree

    @property
    def trait(self) -> str:
        return "weighted l2"

    def add_to(self, form: Separable, strength: Array, spread: Spread) -> Separable:
        raise TypeError("smooth acts on the terms of a formula, so it needs jr.fit or a sweep")

    def in_order_of(self, names: tuple[Names, Names]) -> Atom:
        columns = names[0] if isinstance(names[0], Columns) else Columns(())
        smooths = smooth_terms(columns)
        xp = namespace(*jax.tree.leaves(self.weights))
        weights = xp.zeros(len(columns))
        for (term, own), given in zip(smooths.items(), self._by_term(columns), strict=True):
            given = xp.asarray(given)
            if given.shape not in ((), (count := len(own.parts),)):
                raise ValueError(
                    f"{term} takes one strength{f', or {count}' * (count > 1)}, not {given.shape}"
                )
            weights = weights + xp.broadcast_to(given, (count,)) @ own.parts_among(columns)
        return L2(PerEntry(weights, "weights", False))

    def _by_term(self, columns: Columns) -> list[Any]:
        terms = list(smooth_terms(columns))
        weights = self.weights
        if isinstance(weights, Mapping):
            found = dict.fromkeys(terms, 1.0)
            for name, places in zip(
                weights, find_columns("weights", weights, columns), strict=True
            ):
                named = {columns.terms[place] for place in places} & found.keys()
                if len(named) != 1:
                    raise ValueError(
                        f"weights must name smooth terms, which are {listing(terms)}, not {name!r}"
                    )
                found[named.pop()] = weights[name]
            return list(found.values())
        if weights is None or not (isinstance(weights, list | tuple) or np.ndim(weights)):
            return [1.0 if weights is None else weights] * len(terms)
        if len(weights) == len(terms):
            return list(weights)
        ends = np.cumsum([len(columns.smooths[term].parts) for term in terms])
        if len(weights) != ends[-1]:
            raise ValueError(
                f"weights has {len(weights)} entries, for the smooth terms {listing(terms)}"
            )
        return [weights[start:end] for start, end in zip([0, *ends], ends, strict=False)]


def smooth_terms(columns: Columns | None) -> dict[Any, Roughness]:
    """Those that have coefficients among ``columns``. There must be one."""
    smooths = columns.smooths if columns else {}
    if found := {term: own for term, own in smooths.items() if columns and term in columns.terms}:
        return found
    raise ValueError(
        "jr.smooth needs a smooth term, as in formula='s(age) + area'. If your code has a function "
        "named s or te, the formula calls that one"
    )


def smooth(weights: Any = None) -> Penalty:
    """½·Σ weight·∫f″², over the terms f of a formula that are written ``s(x)`` or ``te(a, b)``.

    Each variable is rescaled to run from 0 to 1, so its unit does not matter. A strong weight
    leaves a straight line. The other columns are not penalized. `tune` chooses the weights.

    Args:
        weights: a number for each smooth term, 1 by default: a list in the formula's order, or a
            mapping from the terms' names. A term's entry may itself be a list, with a number for
            each variable of a ``te``, and for each level of a ``by``.

    >>> import pandas
    >>> table = pandas.DataFrame({"bmi": X[:, 2], "bp": X[:, 3]})
    >>> fit = jr.fit(table, y, penalty=jr.smooth([1e-3, 1e3]), formula="s(bmi) + s(bp)")
    >>> print(fit.converged, fit.effects(table).columns.tolist())
    True ['s(bmi)', 's(bp)']
    """
    labels = index_of(weights)
    if labels is not None and list(labels) != list(range(len(labels))):
        weights = dict(zip(labels, weights, strict=True))
    weights = dict(weights) if isinstance(weights, Mapping) else weights
    return single(Smooth(jax.tree.map(lambda leaf: strengths("weights", leaf), weights)))
