"""One Hessian that all the lanes share, since on tall data their own differ little.

It is kept while it cuts the error sharply, from one λ to the next too. If even a fresh one does not
halve the error, the lanes use their own for the rest of that λ. So a poor one costs only time, and
it alone is formed by an accelerator's fast products (TF32), with three digits in each factor.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg._core.arrays import apply_if
from jaxreg._newton.assessment import Assessment
from jaxreg._newton.hessian import Gram, Operator, RowCurvature
from jaxreg._newton.lanes import Lane, Model

_SHARP = 0.15  # shares of the KKT residual that a step leaves
_USEFUL = 0.5


class SharedHessian(NamedTuple):
    gram: Gram  # on unscaled columns
    is_stale: Array | np.bool_  # whether a new one is due
    is_fresh: Array | np.bool_  # whether no step has used it yet
    is_in_use: Array | np.bool_

    @classmethod
    def empty(cls, like: Array) -> "SharedHessian":
        gram = Gram(0 * like, 0 * jnp.diag(like))
        return cls(gram, is_stale=np.True_, is_fresh=np.False_, is_in_use=np.True_)


def renewed(model: Model, lanes: Lane, point: Assessment, shared: SharedHessian) -> SharedHessian:
    """``shared``, with the Hessian of the lanes' mean row curvature if a new one is due."""

    def fresh(_: Gram) -> Gram:
        rows = RowCurvature.of(point.rows.diagonal.mean(axis=0), None, model.fit_intercept)
        penalty = jax.tree.map(lambda values: values[0], lanes.penalty)
        ones = jnp.ones_like(lanes.scale[0])
        with jax.default_matmul_precision("tensorfloat32" if model.by_products else "default"):
            return Operator.of(model.design, rows, ones, penalty, point.w[0]).as_gram()

    is_due = shared.is_in_use & shared.is_stale
    return shared._replace(
        gram=apply_if(is_due, fresh, shared.gram),
        is_stale=shared.is_stale & ~is_due,
        is_fresh=shared.is_fresh | is_due,
    )


@jax.jit
def reviewed(
    old: SharedHessian, new: SharedHessian, going: Array, before: Array, after: Array
) -> SharedHessian:
    """``new``, after a step on ``old`` that took the KKT residuals from ``before`` to ``after``."""
    is_dull = jnp.any(going & (after > _SHARP * before))
    is_useless = jnp.any(going & (after > _USEFUL * before))
    return new._replace(
        is_stale=(old.is_stale | is_dull) & ~new.is_fresh,
        is_in_use=old.is_in_use & ~(old.is_fresh & is_useless),
    )
