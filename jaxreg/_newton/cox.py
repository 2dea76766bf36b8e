"""Cox's partial likelihood, as a loss of the rows that Newton steps can expand."""

from typing import Self

import jax.numpy as jnp
from jax import Array

from jaxreg import losses
from jaxreg._core.arrays import divide
from jaxreg.losses._base import Expansion
from jaxreg.losses._coupling import Coupling
from jaxreg.losses._risk_sets import EventTerms, PartialLikelihood


class RiskSetLoss(losses.Loss):
    """Its y is the rows' weights, on which the risk sets depend. Each row has the mean loss."""

    _couples_rows = True
    likelihood: PartialLikelihood

    def _rows(self, y: Array, z: Array) -> Array:
        return jnp.full_like(z, self.likelihood.value(z, y) / y.sum())

    def _least(self, y: Array) -> Array:
        z = jnp.zeros_like(y)
        return jnp.subtract(self._rows(y, z), self.likelihood.deviance(z, y) / 2)

    def _expand(self, y: Array, z: Array) -> Expansion:
        """A row's curvature is its expected count of events, and its slope is that less its own."""
        likelihood = self.likelihood
        terms = likelihood.at(z, y)
        hazards = likelihood.spread(terms.weights / terms.denominators, terms.shares)
        expected = divide(terms.risks, y) * hazards
        slope = expected.at[likelihood.events].add(-1)
        return Expansion(self._rows(y, z), slope, expected, _RiskSetCoupling(likelihood, terms))


class _RiskSetCoupling(Coupling):
    """−Σ weight·ppᵀ over the events, where p holds each row's share of the event's risk set."""

    likelihood: PartialLikelihood
    terms: EventTerms

    def times(self, dz: Array) -> Array:
        terms = self.terms
        means = self.likelihood.gather(terms.risks * dz, terms.shares) / terms.denominators
        sums = self.likelihood.spread(terms.weights / terms.denominators * means, terms.shares)
        return -jnp.multiply(terms.risks, sums)

    def diagonal(self) -> Array:
        """An upper bound, which serves for scaling."""
        return jnp.zeros_like(self.terms.risks)

    def weighted(self, weights: Array) -> Self:
        return self
