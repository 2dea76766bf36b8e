"""One split's least-squares problem, from moments."""

from typing import Any, NamedTuple

import numpy as np

from jaxreg._core.arrays import epsilon, namespace, sqrt
from jaxreg._designs.moments import Moments, Products


class HeldOut(NamedTuple):
    """Held-out rows: their products about their own means, and those less the training means."""

    products: Products
    dx: Any
    dy: Any

    def of_targets(self, targets: Any) -> "HeldOut":
        return HeldOut(self.products.of_targets(targets), self.dx, self.dy[targets])

    def squared_error(self, coef: Any) -> Any:
        """For ``coef`` of shape (..., targets, features). NaN where too many digits cancel."""
        xx, yx, yy = self.products
        with np.errstate(all="ignore"):
            image = (coef.reshape(-1, len(xx)) @ xx).reshape(coef.shape)
            error = yy + (coef * (image - 2 * yx)).sum(axis=-1) + (self.dy - coef @ self.dx) ** 2
            return unless_cancelled(error, yy + coef**2 @ xx.diagonal())


def unless_cancelled(total: Any, terms: Any) -> Any:
    """A sum of terms as large as ``terms``, or NaN if too many of its digits are rounding."""
    return namespace(total).where(total >= epsilon(total) ** (1 / 3) * terms, total, np.nan)


def column_scale(variance: Any, varies: Any, standardize: Any) -> Any:
    """What each column is divided by. A constant column is left as it is."""
    return namespace(variance).where(standardize & varies, sqrt(variance), 1)


class System(NamedTuple):
    """The problem with its intercept eliminated."""

    train: Products
    test: HeldOut | None
    scale: Any  # of the columns, for the penalty
    centre: Any  # a row of X
    rest: Any  # the training mean less ``centre``
    level: Any  # the training mean of each target

    @classmethod
    def of(
        cls, train: Moments, test: Moments | None, fit_intercept: bool, standardize: bool
    ) -> "System":
        xx, yx, yy = products = train.products
        scale = column_scale(xx.diagonal(), xx.diagonal() > 0, bool(standardize))
        x, y = train.x.times(bool(fit_intercept)), train.y.times(bool(fit_intercept))
        if not fit_intercept:
            dx, dy = train.x.minus(x), train.y.minus(y)
            products = Products(xx + np.outer(dx, dx), yx + np.outer(dy, dx), yy + dy**2)
        held_out = test and HeldOut(test.products, test.x.minus(x), test.y.minus(y))
        return cls(products, held_out, scale, x.pivot, x.rest, y.pivot + y.rest)

    def of_targets(self, targets: Any) -> "System":
        train, test = self.train.of_targets(targets), self.test and self.test.of_targets(targets)
        return self._replace(train=train, test=test, level=self.level[targets])

    def scaled(self) -> Products:
        """The training products of the scaled columns."""
        xx, yx, yy = self.train
        return Products(xx / self.scale / self.scale[:, None], yx / self.scale, yy)
