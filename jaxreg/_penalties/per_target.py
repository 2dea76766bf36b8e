"""A strength for each target, as in ``lams * jr.l2()``. It becomes a factor of the weights."""

from typing import Any

import jax
import numpy as np

from jaxreg._core.checks import is_traced, strengths
from jaxreg._core.labels import Names, axis_names, by_name
from jaxreg._core.module import PyTree, static
from jaxreg._penalties.atom import Elementwise, PerEntry, Term

_NAME = "a penalty's strength (lam)"


class PerTarget(PerEntry):
    """``values``, of shape (1, targets), times the ``weights`` that the penalty had already."""

    weights: PerEntry | None
    names: Names = static()

    def in_order_of(self, names: tuple[Names, Names]) -> PerEntry:
        values = by_name(self.name, self.values, (None, self.names), names)
        weights = self.weights and self.weights.in_order_of(names)
        return self._replace(values=values, weights=weights, names=None)

    def over(self, params: PyTree) -> PyTree:
        for leaf in jax.tree.leaves(params):
            # The JAX engine has already picked out one target's strength where it has one axis.
            if self.values.ndim == 2 and leaf.shape[1:] != self.values.shape[1:]:
                raise ValueError(
                    f"{self.name} has {self.values.size} values, one for each target, but the "
                    f"coefficients have shape {leaf.shape}; give features their own with weights=, "
                    "and fit one target at many λ with jr.path"
                )
        spread = super().over(params)
        if self.weights is None:
            return spread
        return jax.tree.map(lambda a, b: a * b, spread, self.weights.over(params))

    def __repr__(self) -> str:
        return f"{self.weights}, " * bool(self.weights) + f"for each target {self.values[0]}"


def times_each_target(terms: tuple[Term, ...], lams: Any) -> tuple[Term, ...]:
    """``terms`` at the strengths ``lams``, which leave constraints as they are."""
    values, names = strengths(_NAME, lams), axis_names(lams)[0]
    if values.ndim != 1 or not values.size:
        raise ValueError(
            f"{_NAME} must be one number, or one for each target, not of shape {values.shape}"
        )

    def scaled(term: Term) -> Term:
        if term.atom.is_constraint:
            return term
        if not isinstance(term.atom, Elementwise):
            raise ValueError(
                f"the strength of {term.atom.name} must be one number; only an elementwise "
                "penalty, such as jr.l2(), takes one for each target"
            )
        weights = PerTarget(values[None], _NAME, False, vars(term.atom)["weights"], names)
        return term._replace(atom=term.atom._replace(weights=weights))

    return tuple(map(scaled, terms))


def factor_out(terms: tuple[Term, ...]) -> tuple[tuple[Term, ...], Any]:
    """Undo `times_each_target`; or give ``terms`` and None, if they share no such strengths."""
    weights = [getattr(term.atom, "weights", None) for term in terms]
    factors = [each for each in weights if isinstance(each, PerTarget)]
    if not factors or len(factors) < len(terms):
        return terms, None
    first, *others = (each.values for each in factors)
    if any(is_traced((first, each)) or not np.array_equal(first, each) for each in others):
        return terms, None
    bare = (t.atom._replace(weights=f.weights) for t, f in zip(terms, factors, strict=True))
    return tuple(t._replace(atom=a) for t, a in zip(terms, bare, strict=True)), first[0]
