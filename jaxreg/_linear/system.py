"""One split's least-squares problem, from moments."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxreg._core.arrays import epsilon
from jaxreg._linear.lanes import column_scale
from jaxreg._linear.moments import Moments, Products, pool


class HeldOut(NamedTuple):
    """Held-out rows: their products about their own means, and those less the training means."""

    products: Products
    dx: Array
    dy: Array

    def of_targets(self, targets: Any) -> "HeldOut":
        return HeldOut(self.products.of_targets(targets), self.dx, self.dy[targets])

    def in_basis(self, basis: Array) -> "HeldOut":
        xx, yx, yy = self.products
        return HeldOut(Products(basis.T @ xx @ basis, yx @ basis, yy), self.dx @ basis, self.dy)

    def squared_error(self, coef: Any) -> Any:
        """For ``coef`` of shape (..., targets, features). NaN where too many digits cancel."""
        xx, yx, yy = self.products
        image = (coef.reshape(math.prod(coef.shape[:-1]), len(xx)) @ xx).reshape(coef.shape)
        error = yy + (coef * (image - 2 * yx)).sum(axis=-1) + (self.dy - coef @ self.dx) ** 2
        return unless_cancelled(error, yy + coef**2 @ xx.diagonal())

    def along_path(self, targets: np.ndarray, coef: np.ndarray) -> np.ndarray:
        """`squared_error` on the host, sparing the features that a path's first half leaves out."""
        whole = jax.tree.map(np.asarray, self).of_targets(targets)
        (xx, yx, yy), (early, late) = whole.products, np.array_split(coef, 2)
        used = np.flatnonzero(early.any(axis=(0, 1)))
        part = HeldOut(Products(xx[used][:, used], yx[:, used], yy), whole.dx[used], whole.dy)
        with np.errstate(all="ignore"):
            return np.concatenate([part.squared_error(early[..., used]), whole.squared_error(late)])


def unless_cancelled(total: Any, terms: Any) -> Array:
    """A sum of terms as large as ``terms``, or NaN if too many of its digits are rounding."""
    xp = total.__array_namespace__()
    kept: Array = xp.where(total >= epsilon(total) ** (1 / 3) * terms, total, xp.nan)
    return kept


class System(NamedTuple):
    """The problem in w = coef·scale, with the intercept eliminated."""

    train: Products
    test: HeldOut | None
    scale: Array
    centre: Array  # a row of X
    rest: Array  # the training mean less ``centre``, in scaled units
    level: Array  # the training mean of each target

    def of_targets(self, targets: Any) -> "System":
        train, test = self.train.of_targets(targets), self.test and self.test.of_targets(targets)
        return self._replace(train=train, test=test, level=self.level[targets])


def build_system(
    blocks: Sequence[Moments],
    repeats: ArrayLike,
    test: Moments | None,
    fit_intercept: ArrayLike,
    standardize: ArrayLike,
) -> System:
    """The system of the pooled ``blocks``."""
    system: System
    system, shifts = _train(blocks, repeats, test, fit_intercept, standardize)
    return system._replace(test=None if test is None else HeldOut(test.products, *shifts))


@jax.jit
def _train(
    blocks: Sequence[Moments],
    repeats: Array,
    test: Moments | None,
    fit_intercept: Array,
    standardize: Array,
) -> tuple[System, tuple[Array, Array] | None]:
    train = pool(blocks, repeats)
    shares = repeats * jnp.stack([block.weight for block in blocks]) / train.weight
    # Summing the diagonal apart lets the whole matrix be pooled and scaled in one pass.
    variance = shares @ jnp.stack(
        [jnp.diagonal(b.products.xx) + b.x.minus(train.x) ** 2 for b in blocks]
    )
    scale = column_scale(variance, variance > 0, standardize)
    x, y = train.x.times(fit_intercept), train.y.times(fit_intercept)
    dx, dy, (xx, yx, yy) = train.x.minus(x), train.y.minus(y), train.products
    unit = 1 / scale
    products = Products(
        (xx + dx * dx[:, None]) * (unit * unit[:, None]), (yx + dy[:, None] * dx) * unit, yy + dy**2
    )
    system = System(products, None, scale, x.pivot, x.rest * unit, y.pivot + y.rest)
    return system, test and (test.x.minus(x), test.y.minus(y))
