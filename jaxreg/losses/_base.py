"""What every loss is, and what autodiff makes of one that a user wrote."""

import functools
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
    """A loss as the largest u·(z − knot) − tube·|u| − ½·softness·u² over lower ≤ u ≤ upper."""

    knot: Any
    lower: Any
    upper: Any
    softness: float = 0.0
    tube: Any = None  # how far on each side of the knot the loss stays 0, if it does

    def beyond(self, z: Any) -> Any:
        """How far z is from the knot, or from the tube around it."""
        miss = z - self.knot
        if self.tube is None:
            return miss
        xp = namespace(miss, self.tube)
        return xp.where(abs(miss) <= self.tube, 0, miss - xp.sign(miss) * self.tube)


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
    # What is known of a built-in formula, and need not hold once a subclass has changed it.
    _of_formula: ClassVar[tuple[str, ...]] = (
        "_is_of_residual",
        "_is_shift_invariant",
        "_least",
        "_pieces",
    )

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if hasattr(cls, "_built_in_as") and cls._overrides("__call__"):
            for name in cls._of_formula:
                setattr(cls, name, getattr(Loss, name))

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

    @classmethod
    def _overrides(cls, method: str) -> bool:
        """Whether a method comes from outside this package."""
        owner = next(base for base in cls.__mro__ if method in vars(base))
        return not owner.__module__.startswith("jaxreg.losses")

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
        if self.outputs is not None or (self._is_joint and self._overrides("deviance")):
            return self._each_row("deviance", y, z)
        return self.deviance(y, z)

    def _means(self, z: Any) -> Any:
        """The prediction of many rows."""
        if not (self._is_joint and self._overrides("mean")):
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

        y_axes, z_axes = (int(y.ndim == z.ndim), 1) if self._is_joint else (0, 0)
        y_row, z_row = jnp.shape(y)[np.ndim(y) - y_axes :], z.shape[z.ndim - z_axes :]
        if self._has_effects(y_row, z_row):  # vmap would write out a callback for each row
            rows = np.broadcast_shapes(
                jnp.shape(y)[: np.ndim(y) - y_axes], z.shape[: z.ndim - z_axes]
            )
            y = jnp.broadcast_to(y, rows + y_row).reshape(-1, *y_row)
            z = jnp.broadcast_to(z, rows + z_row).reshape(-1, *z_row)
            values = jax.lax.map(lambda row: of_row(*row), (y, z)).reshape(rows)
        else:
            signature = f"({'m' * y_axes}),({'k' * z_axes})->()"
            values = jnp.vectorize(of_row, signature=signature)(y, z)
        return values[..., None] if self._is_joint else values

    def _has_effects(self, y_shape: tuple[int, ...], z_shape: tuple[int, ...]) -> bool:
        """Whether the loss of a row of these shapes calls back, as ``jax.debug.print`` does."""
        leaves, structure = jax.tree.flatten(self)
        kinds = tuple((np.shape(leaf), jnp.result_type(leaf)) for leaf in leaves)
        return _calls_back(structure, kinds, y_shape, z_shape)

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
            values, pullback = jax.vjp(lambda z: self._rows(y, z), z)
            return pullback(jnp.ones_like(values))[0], values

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

    def _least_deviance(self, y: Any) -> Any:
        """What `_deviances` gives a perfect prediction."""
        return 0.0

    def _pieces(self, y: Any) -> Pieces | None:
        """The dual form of a piecewise quadratic loss; None for any other."""
        return None


@functools.lru_cache(32)  # the core asks at each of its calls of the loss
def _calls_back(structure: Any, kinds: tuple[Any, ...], *shapes: tuple[int, ...]) -> bool:
    loss = jax.tree.unflatten(structure, [jax.ShapeDtypeStruct(*kind) for kind in kinds])
    row = (jax.ShapeDtypeStruct(shape, jnp.result_type(float)) for shape in shapes)
    return bool(jax.make_jaxpr(lambda loss, y, z: loss(y, z))(loss, *row).effects)


class Likelihood(Loss):
    def deviance(self, y: Any, z: Any) -> Any:
        least = self._least(y)  # unknown, once a subclass has changed the formula
        return self._rows(y, z) if least is None else 2 * (self._rows(y, z) - least)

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
