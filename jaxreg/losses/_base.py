"""What every loss is, and what autodiff makes of one that a user wrote."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import jax.scipy.special
import numpy as np
import scipy.special
from jax import Array

from jaxreg._core import checks
from jaxreg._core.arrays import namespace
from jaxreg._core.labels import Names
from jaxreg._core.module import Module
from jaxreg.losses._coupling import Coupling, Cross, convexified


class Expansion(NamedTuple):
    """Each row's loss, its gradient in z, and its Hessian: diag(curvature) plus the coupling."""

    value: Array
    slope: Array
    curvature: Array
    coupling: Coupling | None = None


class Pieces(NamedTuple):
    """A loss as the largest u·(z − knot) − ½·softness·u² over lower ≤ u ≤ upper."""

    knot: Any
    lower: Any
    upper: Any
    softness: float = 0.0


class Response(NamedTuple):
    """A ``y`` as a loss has read it."""

    y: Any  # numbers
    classes: Names = None  # the labels that those stand for
    trials: Any = None  # multiply the rows' weights


def special(*values: Any) -> Any:
    return scipy.special if namespace(*values) is np else jax.scipy.special


def read_numbers(y: Any, names: Names) -> Any:
    y = checks.numeric("y", y)
    checks.finite("y", y, names)
    return y if checks.is_traced(y) else np.asarray(y)


class Loss(Module):
    """The base class of losses. A subclass defines ``__call__``; autodiff does the rest.

    Its methods see one row at a time. Annotated attributes are fields, as in a dataclass.

    Attributes:
        outputs: None, or a count k. Then z is a vector of k linear predictors, ``coef`` has shape
            (features, k), and y is the row's entry of a 1-D y, or its vector in a 2-D one.

    >>> class Normal(jr.losses.Loss):
    ...     outputs = 2  # the mean, and the logarithm of the variance
    ...     def __call__(self, y, z):
    ...         return (z[1] + (y - z[0]) ** 2 * jnp.exp(-z[1])) / 2
    >>> fit = jr.fit(X, y, Normal(), 1e-4 * jr.l1())
    >>> print(fit.coef.shape, fit.converged)
    (10, 2) True
    """

    outputs: ClassVar[int | None] = None
    _built_in_as: ClassVar[str]  # its name
    _is_classifier: ClassVar[bool] = False
    _is_of_residual: ClassVar[bool] = False  # a function of y − z
    _is_shift_invariant: ClassVar[bool] = False  # adding one number to all of z changes nothing
    _couples_rows: ClassVar[bool] = False

    def __call__(self, y: Any, z: Any) -> Any:
        """The loss of target ``y`` at the linear predictor ``z``."""
        raise NotImplementedError(f"{type(self).__name__} must define __call__(self, y, z)")

    def mean(self, z: Any) -> Any:
        """The prediction at ``z``: the inverse link."""
        return z

    def deviance(self, y: Any, z: Any) -> Any:
        """The default held-out score: the unit deviance of a likelihood, or else the loss."""
        return self._rows(y, z) if self.outputs is None else self(y, z)

    @property
    def _is_built_in(self) -> bool:
        return "_built_in_as" in vars(type(self))

    @property
    def _is_joint(self) -> bool:
        """Whether a row has one loss for all its outputs, rather than a loss for each target."""
        return self.outputs is not None

    def _read(self, y: Any, names: Names, dtype: Any) -> Response:
        """Check and encode a user's ``y``, whose columns have these ``names``."""
        return Response(read_numbers(y, names))

    def _check(self, y: Any) -> None:
        """Refuse targets outside the loss's domain."""

    def _shape_of_z(self, y: Any) -> tuple[int, ...]:
        if self.outputs is None:
            return tuple(y.shape)
        return len(y), checks.count(f"{type(self).__name__}.outputs", self.outputs)

    def _rows(self, y: Any, z: Any) -> Any:
        """The loss of many rows, with as many axes as ``z``. For a joint loss the last has one."""
        if self._is_built_in:
            return self(y, z).astype(z.dtype)
        return self._each_row("__call__", y, z)

    def _deviances(self, y: Any, z: Any) -> Any:
        """The deviance of many rows, shaped as `_rows`."""
        return self.deviance(y, z) if self.outputs is None else self._each_row("deviance", y, z)

    def _means(self, z: Any) -> Any:
        """The prediction of many rows."""
        if self.outputs is None or type(self).mean is Loss.mean:
            return self.mean(z)
        means = jax.vmap(lambda z: jnp.asarray(self.mean(z)))(z.reshape(-1, z.shape[-1]))
        return means.reshape(z.shape[:-1] + means.shape[1:])

    def _each_row(self, method: str, y: Any, z: Any) -> Any:
        def of_row(y: Array, z: Array) -> Array:
            value = jnp.asarray(getattr(self, method)(y, z))
            if value.shape:
                name = f"{type(self).__name__}.{method}".removesuffix(".__call__")
                raise ValueError(
                    f"{name}(y, z) must return one number for a row, not {value.shape}"
                )
            return value.astype(z.dtype)

        if not self._is_joint:
            return jnp.vectorize(of_row)(y, z)
        signature = "(m),(k)->()" if y.ndim == z.ndim else "(),(k)->()"
        return jnp.vectorize(of_row, signature=signature)(y, z)[..., None]

    def _expand(self, y: Array, z: Array) -> Expansion:
        """For z of shape (rows, ...). A joint loss's Hessians are made positive semidefinite."""
        value, slope, second = self._derivatives(y, z)
        if not self._is_joint:
            return Expansion(value, slope, second)
        curvature, cross = convexified(second)
        return Expansion(value, slope, curvature, Cross(cross))

    def _derivatives(self, y: Array, z: Array) -> tuple[Array, Array, Array]:
        """Each row's loss, and its first and second derivatives in z, by autodiff."""

        def first(z: Array) -> tuple[Array, Array]:
            values, pull = jax.vjp(lambda z: self._rows(y, z), z)
            return pull(jnp.ones_like(values))[0], values

        def along(direction: Array) -> Any:
            return jax.jvp(first, (z,), (jnp.broadcast_to(direction, z.shape),), has_aux=True)

        if self._is_joint:
            directions = jnp.eye(z.shape[-1], dtype=z.dtype)
            slope, second, value = jax.vmap(along, out_axes=(None, -1, None))(directions)
        else:
            slope, second, value = along(jnp.ones((), z.dtype))
        return value, slope, second

    def _least(self, y: Any) -> Any:
        """The infimum over z for a convex loss, which gives a duality gap; None if unknown."""
        return None

    def _pieces(self, y: Any) -> Pieces | None:
        """The dual form of a piecewise quadratic loss; None for any other."""
        return None


class Likelihood(Loss):
    def deviance(self, y: Any, z: Any) -> Any:
        return 2 * (self._rows(y, z) - self._least(y))

    def _least(self, y: Any) -> Any:
        raise NotImplementedError


class _Custom(Loss):
    function: Callable[[Any, Any], Any]

    def __call__(self, y: Any, z: Any) -> Any:
        value = jnp.asarray(self.function(y, z))
        if value.shape != jnp.shape(z):
            raise ValueError(f"loss(y, z) must return one number for a row, not {value.shape}")
        return value

    def __repr__(self) -> str:
        function = getattr(self.function, "func", self.function)
        return str(getattr(function, "__name__", function))
