"""One Hessian that all the lanes borrow, since on tall data their own differ little.

It is kept while it cuts the error sharply, from one λ to the next too. If even a fresh one does not
halve the error, the lanes use their own for the rest of that λ. So a poor one costs only time, and
it alone is formed by an accelerator's fast products (TF32), with three digits in each factor.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg._core.arrays import apply_if
from jaxreg._newton.assessment import Assessment
from jaxreg._newton.hessian import Gram, Operator, RowCurvature
from jaxreg._newton.lanes import Lane, Model

_SHARP, _USEFUL = 0.15, 0.5  # shares of the KKT residual that a step leaves


class Loan(NamedTuple):
    gram: Gram  # on unscaled columns
    is_stale: Any  # whether a new one is due
    is_fresh: Any  # whether no step has used it yet
    is_open: Any  # whether the lanes borrow it

    @classmethod
    def empty(cls, features: int, dtype: Any) -> "Loan":
        zeros: Any = np.zeros((features, features), dtype)
        return cls(Gram(zeros[0], zeros), np.True_, np.False_, np.True_)


@jax.jit
def renewed(model: Model, lanes: Lane, point: Assessment, loan: Loan) -> Loan:
    """``loan``, with the Hessian of the lanes' mean row curvature if a new one is due."""

    def fresh(_: Gram) -> Gram:
        rows = RowCurvature.of(point.rows.diagonal.mean(axis=0), None, model.fit_intercept)
        penalty, ones = jax.tree.map(lambda v: v[0], lanes.penalty), jnp.ones_like(lanes.scale[0])
        with jax.default_matmul_precision("tensorfloat32" if model.by_products else "default"):
            return Operator.of(model.design, rows, ones, penalty, point.w[0]).as_gram()

    is_due = loan.is_open & loan.is_stale
    is_fresh = loan.is_fresh | is_due
    return Loan(apply_if(is_due, fresh, loan.gram), loan.is_stale & ~is_due, is_fresh, loan.is_open)


@jax.jit
def reviewed(old: Loan, new: Loan, going: Array, before: Array, after: Array) -> Loan:
    """``new``, after a step on ``old`` that took the KKT residuals from ``before`` to ``after``."""
    is_dull, is_useless = (jnp.any(going & (after > s * before)) for s in (_SHARP, _USEFUL))
    is_stale = (old.is_stale | is_dull) & ~new.is_fresh
    return new._replace(is_stale=is_stale, is_open=old.is_open & ~(old.is_fresh & is_useless))
