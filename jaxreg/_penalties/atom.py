"""What one kind of penalty provides, and the terms that sums are made of."""

import dataclasses
import difflib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxreg._core.arrays import lead, namespace
from jaxreg._core.checks import count, is_traced, listing, numeric
from jaxreg._core.labels import Columns, Names, axis_names, by_name
from jaxreg._core.module import Module, PyTree, static
from jaxreg._penalties.face import Face
from jaxreg._penalties.separable import Separable

_UNNAMED = {"weights": 1.0, "lower": -np.inf, "upper": np.inf}  # for columns that a mapping omits


def find_columns(argument: str, wanted: Iterable[Any], columns: Names) -> list[list[int]]:
    """The places of the coefficients that each of the ``wanted`` names stands for."""
    known = columns if isinstance(columns, Columns) else Columns(columns or ())
    if unknown := [name for name in wanted if not known.find(name)]:
        texts = {str(name): name for name in (*known.terms, *known)}
        close = difflib.get_close_matches(str(unknown[0]), texts, 1)
        hint = f"it has {listing(list(dict.fromkeys(known.terms)))}"
        hint = f"did you mean {texts[close[0]]!r}?" if close else hint
        hint = hint if known else "its columns have no names, so pass a data frame"
        raise ValueError(f"{argument} names {listing(unknown)}, but X has no such column; {hint}")
    return [known.find(name) for name in wanted]


def per_column(argument: str, given: Mapping[Any, Any], columns: Names, default: Any) -> list[Any]:
    """Each coefficient's value in ``given``. Its own name wins over that of its column."""
    values = [default] * len(columns or ())
    pairs = zip(find_columns(argument, given, columns), given.values(), strict=True)
    for places, value in sorted(pairs, key=lambda pair: -len(pair[0])):
        for place in places:
            values[place] = value
    return values


@dataclasses.dataclass(frozen=True)
class ColumnMask:
    """A mask of `on` that names columns. A linear model replaces it before anything calls it."""

    names: tuple[Any, ...]

    def __call__(self, params: PyTree) -> PyTree:
        raise TypeError(
            f"a penalty on the columns {listing(self.names)} needs a linear model, as in jr.fit; "
            "elsewhere use a mask, weights, or jr.compose(penalty, lambda w: w[places])"
        )


class PerEntry(Module):
    """Numbers for the entries of the parameters: a scalar, an array, or a pytree of them."""

    values: PyTree
    name: str = static()
    listed: bool = static()  # given as a flat list: one number per entry, or one per leaf

    @classmethod
    def of(cls, name: str, values: PyTree) -> "PerEntry":
        listed = isinstance(values, list | tuple) and all(
            jax.tree_util.all_leaves([value]) and np.ndim(value) == 0 for value in values
        )

        def convert(leaf: Any) -> Any:
            array = numeric(name, leaf)
            return array * 1.0 if is_traced(array) else np.array(array, np.float64)

        if any(names := axis_names(values)):
            return NamedEntries(convert(values), name, False, names)
        return cls(convert(values) if listed else jax.tree.map(convert, values), name, listed)

    def in_order_of(self, names: tuple[Names, Names]) -> "PerEntry":
        """For a linear model's coefficients, whose axes have these ``names``."""
        if not isinstance(self.values, Mapping):
            return self
        values = per_column(self.name, self.values, names[0], _UNNAMED[self.name])
        xp = namespace(*jax.tree.leaves(self.values))
        return self._replace(values=xp.stack(xp.broadcast_arrays(*map(xp.asarray, values))))

    def over(self, params: PyTree) -> PyTree:
        """A tree like ``params``. An array is matched with each leaf's leading axes."""
        values = self.values
        if self.listed and isinstance(params, list | tuple):
            outer = jax.tree.structure(params, is_leaf=lambda node: node is not params)
            values = jax.tree.unflatten(outer, list(values))
        elif isinstance(params, jax.Array | np.ndarray) and isinstance(values, list | tuple):
            values = namespace(*jax.tree.leaves(values)).asarray(values)

        def spread(array: Array, leaf: Array) -> Any:
            sizes = zip(array.shape, leaf.shape, strict=False)
            if array.ndim > leaf.ndim or any(size not in (1, wanted) for size, wanted in sizes):
                raise ValueError(
                    f"{self.name} has shape {array.shape}, which does not match the leading "
                    f"axes of parameters of shape {leaf.shape}"
                )
            return namespace(leaf).broadcast_to(lead(array, leaf), leaf.shape).astype(leaf.dtype)

        return jax.tree.map(
            lambda array, branch: jax.tree.map(lambda leaf: spread(array, leaf), branch),
            values,
            params,
        )

    def __repr__(self) -> str:
        return f"{self.name}={self.values}"


class NamedEntries(PerEntry):
    """From a series or a data frame. Where the parameters have no names, its order holds."""

    names: tuple[Names, Names] = static()

    def in_order_of(self, names: tuple[Names, Names]) -> PerEntry:
        return PerEntry(by_name(self.name, self.values, self.names, names), self.name, False)


Spread = Callable[[PerEntry | None, float], Array]
"""Packs per-entry numbers (ones for None), with a filler for the leaves that are masked out."""


class Atom(Module):
    """One kind of penalty."""

    name: ClassVar[str]  # of the public function that makes it
    is_constraint: ClassVar[bool] = False
    is_smooth: ClassVar[bool] = False
    is_quadratic: ClassVar[bool] = False
    is_convex: ClassVar[bool] = True
    keeps_units: ClassVar[bool] = False  # a set that holds in the data's units, not standardized

    def in_order_of(self, names: tuple[Names, Names]) -> "Atom":
        """With whatever names columns put in the order of a linear model's coefficients."""
        named = {k: v.in_order_of(names) for k, v in vars(self).items() if isinstance(v, PerEntry)}
        return self._replace(**named) if named else self

    def by_differences(self) -> "Atom":
        """With any total variation as a norm of differences, for complex or large problems."""
        return self

    def __repr__(self) -> str:
        with np.printoptions(threshold=6, edgeitems=2, precision=4):
            arguments = [
                str(value) if isinstance(value, PerEntry) else f"{field}={value}"
                for field, value in vars(self).items()
                if value is not None
            ]
        return f"{self.name}({', '.join(arguments)})"


class Elementwise(Atom):
    """A sum over entries. Any number of these merge into one `Separable`."""

    @property
    def trait(self) -> str:
        """What a `Block` must accept for the two proxes to chain exactly."""
        raise NotImplementedError

    @property
    def is_uniform(self) -> bool:
        """Whether it treats all the entries of a leaf alike."""
        return all(np.ndim(leaf) == 0 for leaf in jax.tree.leaves(self))

    def add_to(self, form: Separable, strength: Array, spread: Spread) -> Separable:
        raise NotImplementedError


class HostBlock(NamedTuple):
    """A block at strength 1, as functions of flat NumPy arrays."""

    value: Callable[[np.ndarray], float]
    # prox(x, step) gives the point, and a function that multiplies by its Jacobian.
    prox: Callable[[np.ndarray, float], tuple[np.ndarray, Callable[[np.ndarray], np.ndarray]]]


class Block(Atom):
    """A penalty that couples entries. Leaves that are masked out reach it as None."""

    # The elementwise traits f for which prox(f + block) = prox(block) ∘ prox(f).
    follows: ClassVar[frozenset[str]] = frozenset({"l2"})
    # Or else, whether prox(f + block) = prox(f) ∘ prox(block) for every uniform, convex f.
    leads: ClassVar[bool] = False
    is_finite: ClassVar[bool] = False  # known to be so everywhere
    # Whether `metric` leaves enough of per-entry steps for Adam and Adagrad to be themselves.
    is_adaptive: ClassVar[bool] = False

    def value(self, params: PyTree, strength: Array) -> Array:
        raise NotImplementedError

    def prox(self, params: PyTree, steps: PyTree, strength: Array) -> PyTree:
        """argmin Σⱼ (xⱼ − paramsⱼ)²/(2·stepsⱼ) + value(x), for steps that `metric` leaves alone."""
        raise NotImplementedError

    def even_prox(self, params: PyTree, step: Array, strength: Array) -> PyTree:
        """`prox` for one step size, which may take a far shorter program."""
        steps = jax.tree.map(lambda leaf: jnp.full_like(leaf.real, step), params)
        return self.prox(params, steps, strength)

    def metric(self, steps: PyTree) -> PyTree:
        """Lower per-entry steps as far as `prox` needs them equal; by default, all of them."""
        return jax.tree.map(lambda leaf: jnp.full_like(leaf, least(steps)), steps)

    def on_core(self, core: Any, shape: tuple[int, ...], is_swept: bool) -> Any:
        """Its twin in the compiled ``core``, at strength 1 and for one array of this ``shape``.

        Without one, the core calls back to `on_host`. A set's bound may be ``is_swept``.
        """
        return None

    def on_host(self, shape: tuple[int, ...]) -> HostBlock | None:
        """Its twin in NumPy. Without one, `value` and `prox` are compiled."""
        return None

    def face(self, x: np.ndarray, slack: np.ndarray, shape: tuple[int, ...]) -> Face | None:
        """Its face at strength 1, at a flattened array whose entries are in doubt by ``slack``.

        Without one, it is read off the Jacobian of the prox.
        """
        return None

    def conjugate(self, dual: PyTree, strength: Array) -> tuple[ArrayLike, ArrayLike] | None:
        """The largest s ≤ 1 with Ω*(s·dual) finite, and that value; None if it is not known."""
        return None

    def selects(self, ndim: int) -> bool:
        """Whether solutions of ``ndim`` axes are sparse in the first: then working sets pay."""
        return False

    def restrict(self, features: Array, n_features: int) -> Self:
        """The same penalty on some features, the others being 0. Only asked if it `selects`."""
        return self


class Norm(Block):
    """A norm of each leaf, summed over the leaves."""

    is_finite = True

    def norm(self, leaf: Array) -> Array:
        raise NotImplementedError

    def dual_norm(self, leaf: Array) -> Array:
        raise NotImplementedError

    def shrink(self, leaf: Array, steps: Array, strength: Array) -> Array:
        """The prox of one leaf."""
        raise NotImplementedError

    def value(self, params: PyTree, strength: Array) -> Array:
        return strength * sum(map(self.norm, jax.tree.leaves(params)))

    def prox(self, params: PyTree, steps: PyTree, strength: Array) -> PyTree:
        return jax.tree.map(lambda leaf, step: self.shrink(leaf, step, strength), params, steps)

    def conjugate(self, dual: PyTree, strength: Array) -> tuple[Array, float]:
        size = jnp.max(jnp.stack([self.dual_norm(leaf) for leaf in jax.tree.leaves(dual)]))
        return jnp.where(size <= strength, 1, strength / size), 0.0


def read_axes(axis: Any) -> tuple[int, ...]:
    """Check an argument that is one axis or several."""
    axes = tuple(count("axis", each, -64) for each in np.atleast_1d(axis))
    if len(set(axes)) < len(axes):
        raise ValueError(f"axis must not repeat an axis, but is {axes}")
    return axes


def least(tree: PyTree) -> Array:
    """The smallest entry of a pytree."""
    return jnp.min(jnp.stack([jnp.min(leaf) for leaf in jax.tree.leaves(tree)]))


class Term(Module):
    """strength × atom, on the leaves that every mask selects."""

    strength: Any
    atom: Atom
    masks: tuple[Any, ...] = static(default=())  # functions, or flattened trees of booleans

    def in_order_of(self, names: tuple[Names, Names]) -> "Term":
        atom = self.atom.in_order_of(names)
        return self if atom is self.atom else Term(self.strength, atom, self.masks)

    def selection(self, params: PyTree) -> tuple[bool, ...]:
        """Whether the term acts on each leaf."""
        chosen = [True] * len(jax.tree.leaves(params))
        for mask in self.masks:
            prefix = mask(params) if callable(mask) else mask[0].unflatten(mask[1])
            try:
                flags = jax.tree.leaves(jax.tree.broadcast(prefix, params))
            except ValueError as error:
                raise ValueError(f"mask does not match the parameters: {error}") from error
            chosen = [a and bool(b) for a, b in zip(chosen, flags, strict=True)]
        return tuple(chosen)

    def __repr__(self) -> str:
        shown = [f"columns={list(m.names)}" for m in self.masks if isinstance(m, ColumnMask)]
        text = f"on({self.atom!r}, {', '.join(shown) or '...'})" if self.masks else repr(self.atom)
        if self.atom.is_constraint or (isinstance(self.strength, float) and self.strength == 1):
            return text
        factor = f"{self.strength:.4g}" if isinstance(self.strength, float) else self.strength
        return f"{factor} * {text}"


class NamedTerm(Term):
    """One of the atom's fields came as a series or a data frame, which names the features."""

    field: str = static(default="")
    names: tuple[Names, ...] = static(default=())  # along each of that field's axes of features

    def in_order_of(self, names: tuple[Names, Names]) -> Term:
        values = by_name(self.field, vars(self.atom)[self.field], self.names, names[:1] * 2)
        return Term(self.strength, self.atom._replace(**{self.field: values}), self.masks)


class Mapped(Block):
    """A penalty on a linear map of the parameters. It has the traits of that penalty."""

    @property
    def core(self) -> Term:
        """The term that acts on the `image`."""
        raise NotImplementedError

    def image(self, params: PyTree) -> PyTree:
        raise NotImplementedError

    @property
    def only_picks(self) -> bool:
        """Whether the image is some entries of the parameters, each taken once."""
        return False

    is_constraint = property(lambda self: self.core.atom.is_constraint)
    is_smooth = property(lambda self: self.core.atom.is_smooth)
    is_quadratic = property(lambda self: self.core.atom.is_quadratic)
    keeps_units = property(lambda self: self.core.atom.keeps_units)


def keep(tree: PyTree, chosen: tuple[bool, ...]) -> PyTree:
    """``tree`` with None in place of the leaves that are not chosen."""
    leaves, structure = jax.tree.flatten(tree)
    pairs = zip(leaves, chosen, strict=True)
    return jax.tree.unflatten(structure, [x if flag else None for x, flag in pairs])


def merge(part: PyTree, tree: PyTree, chosen: tuple[bool, ...]) -> PyTree:
    """``tree`` with its chosen leaves taken from ``part``: the inverse of `keep`."""
    leaves, structure = jax.tree.flatten(tree)
    new = iter(jax.tree.leaves(part))
    pairs = zip(leaves, chosen, strict=True)
    return jax.tree.unflatten(structure, [next(new) if flag else x for x, flag in pairs])
