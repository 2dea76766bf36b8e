"""A sum of terms, worked out for parameters of a given shape: the form that solvers use."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxreg._core.arrays import Layout, namespace
from jaxreg._core.module import Module, PyTree, static
from jaxreg._penalties.atom import Block, Elementwise, Norm, PerEntry, Term, keep, merge
from jaxreg._penalties.separable import Separable

_CAUTION = 64  # a long step on a nonconvex block may jump away from a local minimum


class Placed(Module):
    """A block, with its strength and its leaves. Its methods take and give packed arrays."""

    atom: Block
    strength: Array
    layout: Layout
    chosen: tuple[bool, ...] = static()

    def part(self, x: Array) -> PyTree:
        return keep(self.layout.unpack(x), self.chosen)

    def put(self, part: PyTree, x: Array) -> Array:
        return self.layout.pack(merge(part, self.layout.unpack(x), self.chosen))

    def value(self, x: Array) -> Array:
        return self.atom.value(self.part(x), self.strength)

    def prox(self, x: Array, steps: Array) -> Array:
        return self.put(self.atom.prox(self.part(x), self.part(steps), self.strength), x)

    def metric(self, steps: Array) -> Array:
        return self.put(self.atom.metric(self.part(steps)), steps)


class Ridge(Block):
    """An L2 term that joined the loss because it has no exact prox together with a block."""

    name = "l2"
    is_smooth = True
    weights: PyTree

    def value(self, params: PyTree, strength: Array) -> Array:
        terms = jax.tree.map(lambda w, x: jnp.sum(w * x * x), self.weights, params)
        return 0.5 * strength * jnp.sum(jnp.stack(jax.tree.leaves(terms)))


class Composite(Module):
    """separable + blocks, which have an exact prox, + smooth terms, which join the loss."""

    separable: Separable
    blocks: tuple[Placed, ...]
    smooth: tuple[Placed, ...]
    is_lone_block: bool = static()  # one block over all leaves, and nothing else
    conflict: str | None = static()  # why there is no exact prox

    @property
    def is_elementwise(self) -> bool:
        return not (self.blocks or self.smooth)

    @property
    def selects(self) -> bool:
        return not self.smooth and all(
            block.atom.selects(len(block.layout.shapes[0])) for block in self.blocks
        )

    @property
    def is_convex(self) -> bool:
        return self.separable.taper is None and all(block.atom.is_convex for block in self.blocks)

    def restrict(self, features: Array) -> Self:
        """The penalty on some rows of a lone array, the others being 0."""
        form = jax.tree.map(lambda values: values[features], self.separable)
        blocks = tuple(
            block._replace(
                atom=block.atom.restrict(features, len(self.separable.l1)),
                layout=Layout.of(form.l1),
            )
            for block in self.blocks
        )
        return self._replace(separable=form, blocks=blocks)

    def times(self, strength: ArrayLike) -> Self:
        def scaled(terms: tuple[Placed, ...]) -> tuple[Placed, ...]:
            return tuple(term._replace(strength=strength * term.strength) for term in terms)

        return self._replace(
            separable=self.separable.times(strength),
            blocks=scaled(self.blocks),
            smooth=scaled(self.smooth),
        )

    def smooth_value(self, x: Array) -> Array:
        return sum((term.value(x) for term in self.smooth), jnp.zeros((), x.dtype))

    def value(self, x: Array) -> Array:
        """The value of the part that `prox` handles."""
        return sum((block.value(x) for block in self.blocks), self.separable.value(x))

    def ridge_value(self, x: Array) -> Array:
        """`value`, where that is an L2 term alone. Its gradient takes far fewer operations."""
        return jnp.sum(self.separable.l2 / 2 * jnp.square(x))

    def cost(self, x: Array) -> Array:
        """`value`, with the constraints left out."""
        costs = (block.value(x) for block in self.blocks if not block.atom.is_constraint)
        return sum(costs, jnp.sum(self.separable.entries(x)))

    def safe_steps(self, steps: Array) -> Array:
        """Like `metric`, but short enough that a stationary point is a fixed point of `prox`."""
        steps = self.separable.safe_steps(self.metric(steps))
        return steps if all(block.atom.is_convex for block in self.blocks) else steps / _CAUTION

    def metric(self, steps: Array) -> Array:
        """The largest per-entry steps, not above ``steps``, for which `prox` is exact."""
        for block in self.blocks:
            steps = block.metric(steps)
        return steps

    def prox(self, x: Array, steps: ArrayLike) -> Array:
        """The prox for one step size, or for per-entry steps that came from `metric`."""
        if self.conflict:
            raise ValueError(self.conflict)
        x = self.separable.prox(x, steps)
        for block in self.blocks:  # an L2 term only changes the metric that a block sees
            x = block.prox(x, jnp.divide(steps, 1 + steps * self.separable.l2))
        return x

    def project(self, x: Array) -> Array:
        """A feasible point near x."""
        x = jnp.clip(x, self.separable.lower, self.separable.upper)
        for block in self.blocks:
            if block.atom.is_constraint:
                x = block.prox(x, jnp.ones_like(x))
            elif not isinstance(block.atom, Norm):  # a user's own may be infinite somewhere
                x = jnp.where(block.value(x) < jnp.inf, x, block.prox(x, jnp.ones_like(x)))
        return x

    def violation(self, x: Array, gradient: Array, steps: ArrayLike) -> Array:
        """How far each entry is from optimal, in the gradient's units; 0 at a solution.

        It is exact for elementwise terms. Under a block it is the gradient mapping at
        ``steps``, which should be near the inverse of the curvature.
        """
        violation = self.separable.violation(x, gradient)
        if self.blocks:
            steps = self.safe_steps(jnp.broadcast_to(steps, x.shape))
            mapping = (x - self.prox(x - steps * gradient, steps)) / steps
            for block in self.blocks:
                violation = block.put(block.part(mapping), violation)
        return violation


def resolve(terms: Sequence[Term], params: PyTree) -> Composite:
    """Sort ``terms`` into a `Composite` over the packed form of ``params``."""
    xp, layout = namespace(*jax.tree.leaves((terms, params))), Layout.of(params)
    params = jax.tree.map(xp.asarray, params)
    x = layout.pack(params)
    active = [(term, chosen) for term in terms if any(chosen := term.selection(params))]

    def strength_of(term: Term) -> Any:
        # A traced strength was never checked. NaN makes a negative one fail, not mislead.
        return xp.where(term.strength >= 0, term.strength, jnp.nan).astype(x.dtype)

    def spread(chosen: tuple[bool, ...], numbers: PerEntry | None, filler: float) -> Any:
        if all(chosen):
            return xp.ones_like(x) if numbers is None else layout.pack(numbers.over(params))
        part = keep(params, chosen)
        part = jax.tree.map(xp.ones_like, part) if numbers is None else numbers.over(part)
        return layout.pack(merge(part, layout.unpack(xp.full_like(x, filler)), chosen))

    placed = [
        Placed(term.atom, strength_of(term), layout, chosen)
        for term, chosen in active
        if isinstance(term.atom, Block)
    ]
    blocks = [block for block in placed if not block.atom.is_smooth]
    smooth = [block for block in placed if block.atom.is_smooth]
    loners = [  # no two of these have an exact prox together
        (term.atom, chosen)
        for term, chosen in active
        if not term.atom.is_smooth and (isinstance(term.atom, Block) or not term.atom.is_convex)
    ]
    clashes = [(a[0], b[0]) for a, b in itertools.combinations(loners, 2) if _meet(a[1], b[1])]
    form = Separable.zero(x)
    for term, chosen in active:
        if not isinstance(atom := term.atom, Elementwise):
            continue
        add = functools.partial(atom.add_to, spread=functools.partial(spread, chosen))
        unfit = [block.atom for block in blocks if not _chains(atom, chosen, block)]
        if unfit and atom.is_smooth:
            weights = keep(layout.unpack(add(Separable.zero(x), xp.ones((), x.dtype)).l2), chosen)
            smooth.append(Placed(Ridge(weights), strength_of(term), layout, chosen))
        else:
            form = add(form, strength_of(term))
            clashes += [(atom, block) for block in unfit]
    conflict = None
    if clashes:
        conflict = (
            f"the sum of {clashes[0][0].name} and {clashes[0][1].name} has no exact prox; drop "
            "one of them, or put them on different leaves with jr.on"
        )
    is_lone_block = len(active) == len(blocks) == 1 and all(blocks[0].chosen)
    return Composite(form, tuple(blocks), tuple(smooth), is_lone_block, conflict)


def _meet(chosen: tuple[bool, ...], others: tuple[bool, ...]) -> bool:
    return any(a and b for a, b in zip(chosen, others, strict=True))


def _chains(atom: Elementwise, chosen: tuple[bool, ...], block: Placed) -> bool:
    """Whether prox(atom + block) = prox(block) ∘ prox(atom)."""
    covers = all(a for a, b in zip(chosen, block.chosen, strict=True) if b)
    trait = "weighted l2" if atom.trait == "l2" and not covers else atom.trait
    return not _meet(chosen, block.chosen) or trait in block.atom.follows
