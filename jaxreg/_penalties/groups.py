"""The group lasso and its relatives."""

from collections import OrderedDict
from collections.abc import Hashable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array, lax

from jaxreg._core import checks
from jaxreg._core.arrays import divide, lead, namespace, rescaling, sqrt
from jaxreg._core.labels import Columns, axis_names, by_name
from jaxreg._core.module import PyTree, static
from jaxreg._penalties.atom import Norm, Term, find_columns, per_column, read_axes
from jaxreg._penalties.elementwise import l1
from jaxreg._penalties.face import Face, holding, members
from jaxreg._penalties.penalty import Penalty, on, over_features, single
from jaxreg._penalties.units import UnitAxes, Units

_SEGMENTS = {"sum": jax.ops.segment_sum, "min": jax.ops.segment_min}


class Groups(Norm):
    """Σ weight·‖group‖ over disjoint groups. A subclass says what the groups are."""

    name = "group_lasso"
    follows = frozenset({"l1", "l2", "sign"})
    is_adaptive = True
    weights: Any

    def reduce(self, how: str, leaf: Array) -> Array:
        """Each group's sum or minimum."""
        raise NotImplementedError

    def spread(self, values: Array, leaf: Array) -> Array:
        """Each group's value at each of its entries."""
        raise NotImplementedError

    def ids(self, shape: tuple[int, ...]) -> tuple[Any, tuple[int, ...]]:
        """Indices of groups that broadcast to ``shape``, and the shape of the groups' weights."""
        raise NotImplementedError

    def membership(self, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        """On the host, each entry's group and each group's weight, as two vectors."""
        ids, groups = self.ids(shape)
        return np.broadcast_to(ids, shape).ravel(), np.ravel(self._weights(groups))

    def on_core(self, core: Any, shape: tuple[int, ...], is_swept: bool) -> Any:
        return core.GroupNorms(*self.membership(shape))

    def face(self, x: np.ndarray, slack: np.ndarray, shape: tuple[int, ...]) -> Face:
        groups, weights = self.membership(shape)
        sums = members(groups, len(weights))
        norms = np.sqrt(sums @ x**2)
        is_zero = (norms <= np.sqrt(sums @ slack**2)) & (weights > 0)
        stiffness = np.where(is_zero, 0, divide(weights, norms))
        across = scipy.sparse.diags_array(stiffness[groups])
        along = sums * (divide(np.sqrt(stiffness), norms)[groups] * x)
        return Face(
            holding(is_zero[groups]), across @ x, lambda v: across @ v - along.T @ (along @ v)
        )

    def _weights(self, groups: tuple[int, ...]) -> Any:
        if self.weights is not None and self.weights.shape != groups:
            raise ValueError(
                f"weights has shape {self.weights.shape}, but the groups have {groups}"
            )
        return np.ones(groups, np.float32) if self.weights is None else self.weights

    def norms(self, leaf: Array) -> tuple[Array, Array]:
        """Each group's norm and weight."""
        factors = rescaling(-self.reduce("min", -jnp.abs(lax.stop_gradient(leaf))))
        norms = sqrt(self.reduce("sum", jnp.square(self.spread(factors, leaf) * leaf))) / factors
        return norms, jnp.asarray(self._weights(norms.shape), norms.dtype)

    def norm(self, leaf: Array) -> Array:
        return jnp.sum(jnp.multiply(*self.norms(leaf)))

    def dual_norm(self, leaf: Array) -> Array:
        norms, weights = self.norms(leaf)
        return jnp.max(jnp.where(norms == 0, 0, norms / weights))

    def shrink(self, leaf: Array, steps: Array, strength: Array) -> Array:
        norms, weights = (self.spread(values, leaf) for values in self.norms(leaf))
        threshold = steps * strength * weights
        is_zero = (norms <= threshold) & (threshold != 0)
        factors = rescaling(norms)  # XLA may multiply by 1/norm, which vanishes for the largest
        return jnp.where(is_zero, 0, leaf - threshold * divide(factors * leaf, factors * norms))

    def metric(self, steps: PyTree) -> PyTree:
        return jax.tree.map(lambda leaf: self.spread(self.reduce("min", leaf), leaf), steps)


class GroupsById(Groups):
    groups: Any  # each feature's index into ``weights``

    def ids(self, shape: tuple[int, ...]) -> tuple[Any, tuple[int, ...]]:
        if shape[:1] != self.groups.shape:
            raise ValueError(
                f"groups has {len(self.groups)} ids, which does not match the first axis of "
                f"parameters of shape {shape}"
            )
        return self.groups.reshape(-1, *(1,) * (len(shape) - 1)), self.weights.shape

    def reduce(self, how: str, leaf: Array) -> Array:
        groups = self.ids(leaf.shape)[0].ravel()
        rows = getattr(jnp, how)(leaf.reshape(len(leaf), -1), axis=1)
        return _SEGMENTS[how](rows, groups, len(self.weights))

    def spread(self, values: Array, leaf: Array) -> Array:
        return jnp.broadcast_to(lead(values[self.groups], leaf), leaf.shape)

    def selects(self, ndim: int) -> bool:
        return True

    def restrict(self, features: Array, n_features: int) -> Self:
        # Each group is renamed after its first feature in the working set.
        groups, places = self.groups[features], jnp.arange(len(features), dtype=jnp.int32)
        firsts = jax.ops.segment_min(places, groups, len(self.weights))
        return self._replace(groups=firsts[groups], weights=self.weights[groups])


class GroupsByAxis(Groups):
    axis: tuple[int, ...] = static()

    def _axes(self, ndim: int) -> tuple[int, ...]:
        if any(not -ndim <= axis < ndim for axis in self.axis):
            raise ValueError(
                f"{self.name} has axis={self.axis}, but some parameters have {ndim} axes; choose "
                "the leaves with jr.on"
            )
        return tuple(axis % ndim for axis in self.axis)

    def ids(self, shape: tuple[int, ...]) -> tuple[Any, tuple[int, ...]]:
        axes = self._axes(len(shape))
        groups = tuple(size for axis, size in enumerate(shape) if axis not in axes)
        return np.expand_dims(np.arange(np.prod(groups, dtype=int)).reshape(groups), axes), groups

    def reduce(self, how: str, leaf: Array) -> Array:
        values: Array = getattr(jnp, how)(leaf, axis=self._axes(leaf.ndim))
        return values

    def spread(self, values: Array, leaf: Array) -> Array:
        return jnp.broadcast_to(jnp.expand_dims(values, self._axes(leaf.ndim)), leaf.shape)

    def selects(self, ndim: int) -> bool:
        return 0 not in self._axes(ndim)

    def restrict(self, features: Array, n_features: int) -> Self:
        return self if self.weights is None else self._replace(weights=self.weights[features])


class Rows(GroupsByAxis):
    name = "multi_task"

    def _axes(self, ndim: int) -> tuple[int, ...]:
        return tuple(range(1, ndim))

    def __repr__(self) -> str:
        return super().__repr__().replace("axis=()", "").replace(", )", ")")


class GroupsByName(Groups):
    """Groups that a linear model makes from its columns. Weights are as `group_lasso` got them."""

    named: tuple[tuple[Any, Any], ...] = static()  # pairs of a column's name and its group
    by_size: bool = static()

    def reduce(self, how: str, leaf: Array) -> Array:
        raise TypeError(f"{self} names columns, so it needs a linear model, as in jr.fit")

    def by_id(self, columns: Columns) -> Groups:
        found = per_column("groups", dict(self.named), columns, None)
        labels = [t if own is None else own for own, t in zip(found, columns.terms, strict=True)]
        ids = {label: code for code, label in enumerate(dict.fromkeys(labels))}
        codes, weights = np.array([ids[label] for label in labels], np.int32), self.weights
        if isinstance(weights, Mapping):
            # A column's name finds its group too, as "age" does for a spline of it.
            names = [name for name in weights if name not in ids]
            places = dict(zip(names, find_columns("weights", names, columns), strict=True))
            given = {int(c): weights[name] for name in names for c in codes[places[name]]}
            given |= {ids[name]: weights[name] for name in weights if name in ids}
            weights = [given.get(code, 1.0) for code in ids.values()]
            weights = namespace(*weights).asarray(weights)
        return _by_id(tuple(ids), codes, "sqrt_size" if self.by_size else weights)

    def __repr__(self) -> str:
        return f"group_lasso({dict(self.named) or 'columns'!r})"


def group_lasso(
    groups: Any = None, *, axis: Any = None, units: PyTree = None, weights: Any = None
) -> Penalty:
    """Σ weight·‖group‖₂, which sets whole groups to exactly 0. Give one of the first three.

    Args:
        groups: an id of any type for each feature, that is, along each leaf's first axis. With
            several outputs, a group holds all the outputs of its features. In a linear model,
            ``"columns"`` makes a group of each column of a data frame or term of a formula, so that
            a category's levels stay together. A mapping from names of columns to ids does the same,
            but joins the columns that it gives one id.
        axis: the axis or axes along which the norms are taken, as in ``np.linalg.norm``. With
            ``axis=1``, each row of a matrix is a group.
        units: groups across leaves. For each leaf it gives the axis that counts the units, and
            a unit's group has its slice of every such leaf. It is a pytree like the parameters, or
            nested dictionaries of their keys, attribute names and indices. A leaf that has None,
            or is left out, is not penalized.
        weights: one for each group, 1 by default: an array in the order of the sorted ids, a
            mapping from the ids, or ``"sqrt_size"``. A weight of 0 leaves a group free. Where
            ``groups`` names columns, a mapping may omit groups, and an array follows the columns.

    >>> jr.group_lasso(["a", "a", "b", "b"]).prox(np.array([0.5, 0.0, 3.0, 4.0]))
    array([0. , 0. , 2.4, 3.2])
    >>> layers = {"first": np.array([[0.3, 3.0]]), "second": np.array([[0.4], [4.0]])}
    >>> pruned = jr.group_lasso(units={"first": 1, "second": 0}).prox(layers)
    >>> print(pruned["first"], pruned["second"].T)
    [[0.  2.4]] [[0.  3.2]]
    """
    if sum(each is not None for each in (groups, axis, units)) != 1:
        raise TypeError("group_lasso takes exactly one of groups and axis, or else units")
    if units is not None:
        by_size, axes = isinstance(weights, str) and weights == "sqrt_size", UnitAxes.of(units)
        rows = GroupsByAxis(None if by_size else _checked(weights), (1,))
        return Penalty((Term(1.0, Units(rows, axes, by_size), (axes,)),))
    if groups is None:
        atom = GroupsByAxis(_checked(weights), read_axes(axis))
        return single(atom) if 0 in atom.axis else over_features(atom, "weights", weights)
    if checks.is_traced(groups):
        raise TypeError("groups must be concrete; make the penalty outside jit, and pass it in")
    if isinstance(groups, str | Mapping):
        return single(_by_name(groups, weights))
    _, ids, codes = checks.labels("groups", groups)
    if codes.ndim != 1 or not codes.size:
        raise ValueError(f"groups must hold one id for each feature, not shape {codes.shape}")
    return over_features(_by_id(ids, codes, weights), "groups", groups)


def _by_name(groups: str | Mapping[Any, Any], weights: Any) -> GroupsByName:
    if isinstance(groups, str) and groups != "columns":
        raise ValueError(f'the only text that groups can be is "columns", not {groups!r}')
    named = () if isinstance(groups, str) else tuple(groups.items())
    if not all(isinstance(group, Hashable) for _, group in named):
        raise TypeError("groups must map each column's name to one id, as in {'area': 'place'}")
    if isinstance(weights, str) and weights == "sqrt_size":
        return GroupsByName(None, named, True)
    if (index := axis_names(weights)[0]) is not None:
        weights = dict(zip(index, weights, strict=True))
    if isinstance(weights, Mapping):  # a plain one would have JAX sort its keys
        return GroupsByName(OrderedDict((k, _checked(v)) for k, v in weights.items()), named, False)
    return GroupsByName(_checked(weights), named, False)


def _by_id(ids: tuple[Any, ...], codes: np.ndarray, weights: Any) -> GroupsById:
    if isinstance(weights, Mapping):
        if missing := [name for name in ids if name not in weights]:
            raise ValueError(f"weights has no entry for group {checks.listing(missing)}")
        weights = [weights[name] for name in ids]
    elif isinstance(weights, str) and weights == "sqrt_size":
        weights = np.sqrt(np.bincount(codes))
    given = np.ones(len(ids)) if weights is None else _checked(weights)
    weights = by_name("weights", given, axis_names(weights), (ids,))
    if weights.shape != (len(ids),):
        raise ValueError(f"weights needs one entry for each of {len(ids)} groups: {weights.shape}")
    return GroupsById(weights, codes.astype(np.int32))


def sparse_group_lasso(
    groups: Any = None,
    l1_ratio: Any = 0.5,
    *,
    axis: Any = None,
    units: PyTree = None,
    weights: Any = None,
) -> Penalty:
    """r·‖w‖₁ + (1 − r)·`group_lasso`, for r = ``l1_ratio``: few groups, and few entries in each.

    ``weights`` are the groups'. For weights on entries too, add ``jr.l1(...)`` to `group_lasso`.

    >>> jr.sparse_group_lasso([0, 0, 0], 0.5).prox(np.array([4.0, 0.5, 5.0]), 2.0)
    array([2.4, 0. , 3.2])
    """
    ratio = checks.number("l1_ratio", l1_ratio, most=1)
    grouped = group_lasso(groups, axis=axis, units=units, weights=weights)
    entries = l1() if units is None else on(l1(), UnitAxes.of(units))
    return entries.__mul__(ratio) + grouped.__mul__(1 - ratio)


def multi_task(weights: Any = None) -> Penalty:
    """The L2,1 norm Σⱼ weightsⱼ·‖W[j]‖₂, which keeps or drops a feature for all targets at once.

    >>> jr.multi_task().prox(np.array([[3.0, 4.0], [0.5, 0.5]]))
    array([[2.4, 3.2],
           [0. , 0. ]])
    """
    return over_features(Rows(_checked(weights), ()), "weights", weights)


def _checked(weights: Any) -> Any:
    return None if weights is None else checks.strengths("weights", weights)
