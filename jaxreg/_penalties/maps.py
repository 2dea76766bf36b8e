"""Penalties and constraints on a linear map of the parameters."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array
from jax.experimental.sparse import JAXSparse

from jaxreg._core import checks
from jaxreg._core.arrays import flat, is_complex, lead, namespace
from jaxreg._core.labels import Names, axis_names, by_name
from jaxreg._core.module import Module, PyTree, as_pytree, static
from jaxreg._core.sparse import intact
from jaxreg._penalties.atom import Mapped, PerEntry, Term, keep, per_column
from jaxreg._penalties.composite import resolve
from jaxreg._penalties.elementwise import box
from jaxreg._penalties.penalty import Penalty, as_penalty

# A large array that is mostly zeros, such as np.diff(np.eye(n), axis=0), is stored by its entries.
_LARGE, _MOST_DENSITY = 10_000, 0.05


class LinearMap(Module):
    """A function of the parameters. Leaves that are masked out reach it as None."""

    name: str = static()  # of the argument that gave it

    def __call__(self, params: PyTree) -> PyTree:
        raise NotImplementedError

    def in_order_of(self, columns: Names) -> "LinearMap":
        return self


class Function(LinearMap):
    function: Callable[[PyTree], PyTree]

    def __call__(self, params: PyTree) -> PyTree:
        like = jax.tree.leaves(params)[0].real

        def image(params: PyTree) -> PyTree:
            result = self.function(params)
            if not jax.tree.leaves(result):
                raise TypeError(f"{self.name} must return arrays, not {result!r}")
            return jax.tree.map(lambda leaf: _in_precision_of(like, leaf), result)

        result = image(params)
        try:
            jax.eval_shape(jax.linear_transpose(image, params), result)
        except (NotImplementedError, AssertionError, TypeError, ValueError) as error:
            raise TypeError(f"{self.name} must be a linear function, and {self} is not") from error
        return result

    def __repr__(self) -> str:
        function = getattr(self.function, "func", self.function)
        return str(getattr(function, "__name__", function))


def _in_precision_of(like: Array, values: Any) -> Array:
    real = like.real.dtype
    return jnp.asarray(
        values, jnp.promote_types(real, jnp.complex64) if is_complex(values) else real
    )


class Mismatch(Module):
    """The real and the imaginary part of map(params) − target."""

    map: LinearMap
    target: Any

    def __call__(self, params: PyTree) -> PyTree:
        def parts(image: Array) -> Array:
            if image.shape[: self.target.ndim] != self.target.shape:
                raise ValueError(
                    f"A gives shape {image.shape}, but a bound has {self.target.shape}"
                )
            return flat(image - lead(self.target, image))

        return jax.tree.map(parts, self.map(params))

    def __repr__(self) -> str:
        return f"{self.map} - target"


class Matrix(LinearMap):
    """It acts on the first axis of each leaf."""

    shape: tuple[int, int] = static()

    def times(self, leaf: Array) -> Array:
        raise NotImplementedError

    def __call__(self, params: PyTree) -> PyTree:
        for leaf in jax.tree.leaves(params):
            if leaf.shape[:1] != self.shape[1:]:
                raise ValueError(
                    f"{self.name} has {self.shape[1]} columns, which does not match the first "
                    f"axis of parameters of shape {leaf.shape}"
                )
        return jax.tree.map(self.times, params)

    def __repr__(self) -> str:
        return f"<{self.shape[0]} × {self.shape[1]} matrix>"


class DenseMatrix(Matrix):
    values: Any
    columns: Names = static()

    def times(self, leaf: Array) -> Array:
        return jnp.tensordot(_in_precision_of(leaf, self.values), leaf, 1)

    def in_order_of(self, columns: Names) -> Self:
        values = by_name(self.name, self.values, (None, self.columns), (None, columns))
        return self._replace(values=values, columns=None)


class SparseMatrix(Matrix):
    values: Any
    rows: Any
    columns: Any

    def times(self, leaf: Array) -> Array:
        values = lead(_in_precision_of(leaf, self.values), leaf)
        return jax.ops.segment_sum(values * leaf[self.columns], self.rows, self.shape[0])


class NamedRow(LinearMap):
    """One row, given as a mapping from names of columns. The other columns count 0."""

    entries: PerEntry

    def __call__(self, params: PyTree) -> PyTree:
        raise TypeError(f"{self.name} names columns, so it needs a linear model, as in jr.fit")

    def in_order_of(self, columns: Names) -> LinearMap:
        row = per_column(self.name, self.entries.values, columns, 0.0)
        if any(map(np.ndim, row)):
            raise ValueError(f"{self.name} must give one number for each column that it names")
        return _read_map(self.name, namespace(*row).asarray(row))

    def __repr__(self) -> str:
        return str(
            jax.tree.map(lambda v: v if checks.is_traced(v) else v.tolist(), self.entries.values)
        )


class Pick(LinearMap):
    """Some rows of the coefficients. The place −1 gives 0, as for a category's reference level."""

    places: Any

    def __call__(self, params: PyTree) -> PyTree:
        return jnp.where(lead(self.places >= 0, params), params[self.places], 0)

    def __repr__(self) -> str:
        return f"<{len(self.places)} columns>"


class Composed(Mapped):
    """``term`` at ``map(params)``. The term's strength is 1, since the outer one holds it."""

    name = "compose"
    term: Term
    map: LinearMap

    @property
    def core(self) -> Term:
        atom = self.term.atom
        return atom.core if isinstance(atom, Composed) else self.term

    @property
    def only_picks(self) -> bool:
        return isinstance(self.map, Pick) and not isinstance(self.term.atom, Composed)

    def image(self, params: PyTree) -> PyTree:
        image, atom = self.map(params), self.term.atom
        if isinstance(atom, Composed):
            return atom.image(keep(image, self.term.selection(image)))
        return image

    def value(self, params: PyTree, strength: Array) -> Array:
        image = self.image(params)
        composite = resolve([self.core._replace(strength=strength)], image)
        return composite.cost(flat(image)) + composite.smooth_value(flat(image))

    def in_order_of(self, names: tuple[Names, Names]) -> Self:
        return self._replace(map=self.map.in_order_of(names[0]))

    def by_differences(self) -> Self:
        return self._replace(term=self.term._replace(atom=self.term.atom.by_differences()))

    def __repr__(self) -> str:
        return f"compose({self.term}, {self.map})"


class LinearConstraint(Composed):
    name = "linear_constraint"

    def __repr__(self) -> str:
        return f"linear_constraint({self.map}, {repr(self.term).removeprefix('box(')}"


def compose(penalty: Penalty, D: Any) -> Penalty:
    """``penalty(D @ w)``: the generalized lasso, trend filtering, overlapping groups and the like.

    It has no exact prox unless ``penalty`` is smooth, so `PrimalDual` solves it.

    Args:
        penalty: any convex penalty or constraint. Its weights and groups refer to the rows of D.
        D: a matrix (an array, a data frame, a SciPy sparse matrix or a BCOO), which acts on the
            first axis of each leaf. Or a linear function of the parameters, written with
            ``jax.numpy``; it may add a constant, and may return any pytree. Either may be complex.

    >>> bends = jr.compose(jr.l1(), lambda w: jnp.diff(w, 2))
    >>> print(bends(np.array([0.0, 1.0, 2.0, 5.0])))
    2.0
    """
    terms, linear_map = as_penalty(penalty)._terms, _read_map("D", D)
    for atom in (term.atom for term in terms):
        if not atom.is_convex:
            raise ValueError(f"compose needs a convex penalty, and {atom.name} is not convex")
    return Penalty(
        tuple(Term(t.strength, Composed(t._replace(strength=1.0), linear_map)) for t in terms)
    )


def linear_constraint(A: Any, lower: Any = None, upper: Any = None) -> Penalty:
    """The constraint lower ≤ A @ w ≤ upper. Equal bounds make it an equation; None is no bound.

    ``A`` is a matrix or a function, as in `compose`. For one constraint it may be a vector, or a
    mapping from names of columns, such as ``{"area": 1}`` for the sum of that category's levels.
    Each bound is a number, or has an entry for each row of A. The solution meets the constraint to
    within the tolerance. Where A @ w is complex, only an equation has a meaning, and A or its
    bounds must be of a complex type, as ``0j`` is.

    >>> zero_sum = jr.linear_constraint(np.ones(10), 0, 0)
    >>> fit = jr.fit(X, y, penalty=0.5 * jr.l1() + zero_sum)
    >>> print(abs(fit.coef.sum()) < 1e-6, fit.converged)
    True True
    """
    if lower is None and upper is None:
        raise TypeError("linear_constraint needs lower, upper or both")
    linear_map = _read_map("A", A)
    if any(map(is_complex, jax.tree.leaves((linear_map, lower, upper)))):
        return _complex_equation(linear_map, lower, upper)
    (bounds,) = box(lower, upper)._terms
    if isinstance(linear_map, Matrix):
        for bound in jax.tree.leaves(bounds.atom):
            if np.shape(bound)[:1] not in ((), (1,), linear_map.shape[:1]):
                raise ValueError(f"A has {linear_map.shape[0]} rows, but a bound has {len(bound)}")
    return Penalty((Term(1.0, LinearConstraint(bounds, linear_map)),))


def _complex_equation(linear_map: LinearMap, lower: Any, upper: Any) -> Penalty:
    if not (
        lower is upper or (not checks.is_traced((lower, upper)) and np.array_equal(lower, upper))
    ):
        raise ValueError(
            "complex numbers have no order, so linear_constraint needs the same lower and upper"
        )
    target = checks.numeric("lower", lower, may_be_complex=True) + 0j
    checks.finite("lower", target)
    (zero,), mismatch = box(0, 0)._terms, Function("A", Mismatch(linear_map, target))
    return Penalty((Term(1.0, LinearConstraint(zero, mismatch)),))


def _read_map(name: str, given: Any) -> LinearMap:
    """A complex matrix counts as a function: the core reads its real form from its products."""
    found = _read_any_map(name, given)
    is_real = not (isinstance(found, DenseMatrix | SparseMatrix) and is_complex(found.values))
    return found if is_real else Function(name, found)


def _read_any_map(name: str, given: Any) -> LinearMap:
    if isinstance(given, JAXSparse):
        return _read_jax_sparse(name, given)
    if scipy.sparse.issparse(given):
        return _read_sparse(name, intact(name, given))
    if isinstance(given, Mapping):
        return NamedRow(name, PerEntry.of(name, dict(given)))
    if callable(given):
        return Function(name, as_pytree(given))
    values, columns = checks.numeric(name, given, may_be_complex=True), checks.column_names(given)
    if values.ndim == 1:
        values, columns = values[None], axis_names(given)[0]
    shape = _checked_shape(name, values.shape)
    if checks.is_traced(values):
        return DenseMatrix(name, shape, values * 1.0, None)
    checks.finite(name, values, columns)
    values = np.array(values, complex if is_complex(values) else float)
    if not columns and values.size >= _LARGE and np.mean(values != 0) <= _MOST_DENSITY:
        return _read_sparse(name, values)
    return DenseMatrix(name, shape, values, columns)


def _read_sparse(name: str, given: Any) -> SparseMatrix:
    checks.numeric(name, np.empty(0, given.dtype), may_be_complex=True)
    matrix = given.reshape(1, -1) if given.ndim == 1 else given
    shape = _checked_shape(name, matrix.shape)
    entries = scipy.sparse.coo_array(
        matrix, dtype=complex if is_complex(matrix) else float, copy=True
    )
    checks.finite(name, entries.data)
    indices = (index.astype(np.int32) for index in (entries.row, entries.col))
    return SparseMatrix(name, shape, entries.data, *indices)


def _read_jax_sparse(name: str, given: Any) -> SparseMatrix:
    matrix = given.to_bcoo() if hasattr(given, "to_bcoo") else given
    if matrix.ndim != 2 or getattr(matrix, "n_sparse", 0) != 2:
        raise ValueError(f"a JAX sparse {name} must be a BCOO matrix with no batch or dense axes")
    xp: Any = jnp if checks.is_traced(matrix) else np
    values, indices = (
        xp.asarray(checks.numeric(name, matrix.data, may_be_complex=True)),
        xp.asarray(matrix.indices),
    )
    is_real = xp.all(
        indices < xp.array(matrix.shape), axis=1
    )  # BCOO pads with indices past its end
    values, indices = xp.where(is_real, values, 0.0), xp.where(is_real[:, None], indices, 0)
    checks.finite(name, values)
    return SparseMatrix(name, _checked_shape(name, matrix.shape), values, *indices.T)


def _checked_shape(name: str, shape: tuple[int, ...]) -> tuple[int, int]:
    if len(shape) != 2 or 0 in shape:
        raise ValueError(
            f"{name} must be a function, or a matrix with rows and columns, not of shape {shape}"
        )
    return int(shape[0]), int(shape[1])
