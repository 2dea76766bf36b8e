"""The public penalty object and its algebra."""

from collections.abc import Iterable, Set
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg._core.arrays import Layout
from jaxreg._core.boundary import Boundary
from jaxreg._core.checks import number
from jaxreg._core.labels import axis_names
from jaxreg._core.module import Module, PyTree
from jaxreg._penalties.atom import Atom, ColumnMask, NamedTerm, Term
from jaxreg._penalties.composite import resolve
from jaxreg._penalties.per_target import times_each_target
from jaxreg._penalties.smooth_prox import smooth_prox


class Penalty(Module):
    """A penalty or a constraint: a value Ω(params) and a prox, over any pytree.

    Make one with `l1`, `l2_ball` and the like; set its strength with ``*``; combine with ``+``.
    A constraint is 0 inside its set and ∞ outside, whatever it is multiplied by. An
    elementwise penalty may be multiplied by an array, which gives each target its own strength.

    >>> penalty = 0.5 * jr.l1() + jr.nonnegative()
    >>> print(penalty(np.array([1.0, 3.0])), penalty.prox(np.array([-2.0, 3.0]), 1.0))
    2.0 [0.  2.5]
    """

    _terms: tuple[Term, ...] = ()

    __array_ufunc__ = None  # so that ``np.float64(0.1) * penalty`` reaches __rmul__
    __pandas_priority__ = 5000  # and so does a series of strengths

    def __call__(self, params: PyTree) -> Any:
        """The value Ω(params), a scalar."""
        boundary = Boundary.of(params)
        with boundary.computing():
            return boundary.export(_value(boundary.cast(self), boundary.as_floats(params)))

    def prox(self, params: PyTree, step: Any = 1.0) -> PyTree:
        """argminₓ ½‖x − params‖² + step·Ω(x), shaped like ``params``.

        For a constraint this is the projection. A sum that has no exact prox is refused.
        """
        boundary = Boundary.of(params)
        with boundary.computing():
            penalty, step = boundary.cast((self, number("step", step)))
            shrunk = restore(_prox(penalty, boundary.as_floats(params), step), params)
            return boundary.export(shrunk)

    def __mul__(self, strength: Any) -> "Penalty":
        if isinstance(strength, Penalty):
            return NotImplemented
        if not isinstance(strength, float) and np.ndim(strength):
            return Penalty(times_each_target(self._terms, strength))
        strength = number("a penalty's strength (lam)", strength)
        return Penalty(tuple([t._replace(strength=strength * t.strength) for t in self._terms]))

    def __truediv__(self, divisor: Any) -> "Penalty":
        return self.__mul__(1 / number("a penalty's divisor", divisor, positive=True))

    def __add__(self, other: "Penalty | int") -> "Penalty":
        if isinstance(other, Penalty):
            return Penalty(self._terms + other._terms)
        return self if isinstance(other, int) and other == 0 else NotImplemented  # for sum()

    __rmul__ = __mul__
    __radd__ = __add__

    def __repr__(self) -> str:
        return " + ".join(map(repr, self._terms)) or "no penalty"


def single(atom: Atom) -> Penalty:
    """The penalty made of one atom at strength 1."""
    return Penalty((Term(1.0, atom),))


def over_features(atom: Atom, field: str, given: Any) -> Penalty:
    """`single`, where ``field`` runs over the features and was read from ``given``."""
    names = axis_names(given)
    return Penalty((NamedTerm(1.0, atom, (), field, names),)) if any(names) else single(atom)


def as_penalty(penalty: Any) -> Penalty:
    """Check a ``penalty`` argument. None is no penalty."""
    if penalty is not None and not isinstance(penalty, Penalty):
        raise TypeError(f"penalty must be a penalty, such as 0.1 * jr.l1(), not {penalty!r}")
    return Penalty() if penalty is None else penalty


def is_smooth(penalty: Penalty) -> bool:
    return all(term.atom.is_smooth for term in penalty._terms)


def by_differences(penalty: Penalty) -> Penalty:
    return Penalty(tuple(t._replace(atom=t.atom.by_differences()) for t in penalty._terms))


def on(penalty: Penalty, mask: Any = None, *, columns: Any = None) -> Penalty:
    """Apply ``penalty`` to some leaves only, or to some columns of a linear model.

    Args:
        penalty: any penalty or constraint. It sees only what is chosen, in the order given.
        mask: a pytree of booleans that is a prefix of the parameters, or a function from the
            parameters to one, as in optax. True marks a penalized leaf.
        columns: a list of names, or of positions where X is an array. The name of a category or of
            a formula's term stands for all its coefficients, in the order of its levels.

    >>> params = {"bias": np.array([2.0]), "weight": np.array([2.0])}
    >>> jr.on(jr.l2(), {"bias": False, "weight": True}).prox(params, 1.0)
    {'bias': array([2.]), 'weight': array([1.])}
    >>> fit = jr.fit(X, y, penalty=jr.on(1e6 * jr.l1(), columns=[0, 2]))
    >>> print(np.flatnonzero(fit.coef == 0))
    [0 2]
    """
    if mask is not None and columns is not None:
        raise TypeError("on takes mask or columns, not both")
    mask = _read_mask(mask) if columns is None else _read_columns(columns)
    return Penalty(tuple(t._replace(masks=(*t.masks, mask)) for t in as_penalty(penalty)._terms))


def _read_mask(mask: Any) -> Any:
    flags, structure = jax.tree.flatten(mask)
    if mask is None or any(isinstance(flag, str) for flag in flags):
        raise TypeError("on needs a mask of booleans, or names given as columns=[...]")
    if callable(mask) and jax.tree_util.treedef_is_leaf(structure):
        return mask
    if any(np.ndim(flag) or np.asarray(flag).dtype.kind not in "bi" for flag in flags):
        raise TypeError("mask needs one boolean per leaf; for single entries use weights=")
    return structure, tuple(map(bool, flags))


def _read_columns(columns: Any) -> ColumnMask:
    if isinstance(columns, Set | slice):
        raise TypeError(f"columns must be a list of names in order, not a {type(columns).__name__}")
    is_one = isinstance(columns, str) or not isinstance(columns, Iterable)
    given = columns.tolist() if hasattr(columns, "tolist") and not is_one else columns
    names = (columns,) if is_one else tuple(given)
    if not names or any(isinstance(name, bool | np.bool_ | list) for name in names):
        raise ValueError(f"columns must list at least one name or position, not {columns!r}")
    return ColumnMask(names)


def restore(result: PyTree, params: PyTree) -> PyTree:
    """Give each leaf of ``result`` the floating-point type that it has in ``params``."""

    def convert(new: Array, old: Any) -> Array:
        dtype = getattr(old, "dtype", new.dtype)
        narrower = jnp.issubdtype(dtype, jnp.inexact) and dtype.itemsize < new.dtype.itemsize
        return new.astype(dtype) if narrower else new

    return jax.tree.map(convert, result, params)


@jax.jit
def _value(penalty: Penalty, params: PyTree) -> Array:
    composite, x = resolve(penalty._terms, params), Layout.of(params).pack(params)
    value = composite.value(x) + composite.smooth_value(x)
    return sum((split.indicator(x) for split in composite.splits), value)


@jax.jit
def _prox(penalty: Penalty, params: PyTree, step: Array) -> PyTree:
    composite, layout = resolve(penalty._terms, params), Layout.of(params)
    if composite.conflict:
        raise ValueError(composite.conflict)
    if composite.smooth and is_smooth(penalty):
        return layout.unpack(smooth_prox(composite, layout.pack(params), step))
    if composite.smooth:
        raise ValueError(
            f"{composite.smooth[0].atom.name} has no exact prox together with the other terms; "
            "jr.minimize and jr.fit take the sum, by adding the smooth term to the loss"
        )
    return layout.unpack(composite.prox(layout.pack(params), step))
