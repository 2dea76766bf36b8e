"""Groups that run across leaves, such as all the weights into and out of a hidden unit."""

import dataclasses
import math
from collections.abc import Callable, Hashable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg._core import checks
from jaxreg._core.module import PyTree, static
from jaxreg._penalties.atom import Block, Norm

_Path = tuple[object, ...]
_Place = tuple[Hashable, ...]
"""The keys, attribute names and indices that lead to a branch of a pytree."""


@dataclasses.dataclass(frozen=True)
class UnitAxes:
    """The axis that counts the units, for some branches. As a mask, it chooses their leaves."""

    axes: tuple[tuple[_Place, int], ...]

    @classmethod
    def of(cls, units: PyTree) -> "UnitAxes":
        axes = tuple(
            (_place(path), checks.count(f"units{jax.tree_util.keystr(path)}", axis, -64))
            for path, axis in jax.tree.leaves_with_path(units)
        )
        if not axes:
            raise ValueError("units must give an axis for at least one leaf")
        return cls(axes)

    def __call__(self, params: PyTree) -> PyTree:
        places = [_place(path) for path, _ in jax.tree.leaves_with_path(params)]
        for branch, _ in self.axes:
            if not any(place[: len(branch)] == branch for place in places):
                raise ValueError(
                    f"units names {_text(branch)!r}, but the parameters have no such leaf; they "
                    f"have {checks.listing(list(map(_text, places)))}"
                )
        return jax.tree.map_with_path(lambda path, _: self.axis_at(path) is not None, params)

    def axis_at(self, path: _Path) -> int | None:
        place = _place(path)
        return next((axis for branch, axis in self.axes if place[: len(branch)] == branch), None)

    def __repr__(self) -> str:
        return str({_text(branch): axis for branch, axis in self.axes})


class Units(Block):
    """A norm of the rows of one table, in which each unit has a row of all its entries."""

    name = "group_lasso"
    follows = frozenset({"l1", "l2", "sign"})
    is_finite = is_adaptive = True
    rows: Norm
    units: UnitAxes = static()
    by_size: bool = static()

    def value(self, params: PyTree, strength: Array) -> Array:
        table, _ = self._table(params)
        return self.rows.value(table, self._factor(table) * strength)

    def prox(self, params: PyTree, steps: PyTree, strength: Array) -> PyTree:
        table, as_tree = self._table(params)
        return as_tree(self.rows.prox(table, self._table(steps)[0], self._factor(table) * strength))

    def metric(self, steps: PyTree) -> PyTree:
        table, as_tree = self._table(steps)
        return as_tree(self.rows.metric(table))

    def _factor(self, table: Array) -> float:
        return math.sqrt(table.shape[1]) if self.by_size else 1.0

    def _table(self, tree: PyTree) -> tuple[Array, Callable[[Array], PyTree]]:
        """The table, and the function that takes one back to a tree."""
        found, structure = jax.tree.flatten_with_path(tree)
        axes = [self._axis(path, leaf) for path, leaf in found]
        leaves = [jnp.moveaxis(leaf, axis, 0) for (_, leaf), axis in zip(found, axes, strict=True)]
        if len({len(leaf) for leaf in leaves}) > 1:
            counts = {_text(_place(p)): len(v) for (p, _), v in zip(found, leaves, strict=True)}
            raise ValueError(f"the axes in units must count the same units, but have {counts}")
        blocks = [leaf.reshape(len(leaf), -1) for leaf in leaves]
        ends = np.cumsum([block.shape[1] for block in blocks])

        def as_tree(table: Array) -> PyTree:
            parts = zip(jnp.split(table, ends[:-1], axis=1), leaves, axes, strict=True)
            moved = [jnp.moveaxis(part.reshape(leaf.shape), 0, axis) for part, leaf, axis in parts]
            return jax.tree.unflatten(structure, moved)

        return jnp.concatenate(blocks, axis=1), as_tree

    def _axis(self, path: _Path, leaf: Array) -> int:
        axis = self.units.axis_at(path)
        if axis is None or not -leaf.ndim <= axis < leaf.ndim:
            raise ValueError(
                f"units gives {_text(_place(path))!r} axis {axis}, but its shape is {leaf.shape}"
            )
        return axis

    def __repr__(self) -> str:
        return f"group_lasso(units={self.units})"


def _place(path: _Path) -> _Place:
    """A key, an attribute and an index read alike, so that a dictionary can describe any model."""

    kinds = "key", "name", "idx"
    return tuple(getattr(entry, kind) for entry in path for kind in kinds if hasattr(entry, kind))


def _text(place: _Place) -> str:
    return ".".join(map(str, place))
