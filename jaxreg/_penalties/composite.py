"""A sum of terms, worked out for parameters of a given shape: the form that solvers use."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxreg._core.arrays import Layout, epsilon, flat, is_complex, namespace, scatter
from jaxreg._core.module import Module, PyTree, static
from jaxreg._penalties.atom import Atom, Block, Elementwise, Mapped, PerEntry, Term, keep, merge
from jaxreg._penalties.moduli import Entrywise, bare, on_complex, require_meaning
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

    def steps_of(self, steps: Array) -> PyTree:
        """`part` of per-entry steps, which are real."""
        return keep(self.layout.gather(steps), self.chosen)

    def put(self, part: PyTree, x: Array) -> Array:
        return self.layout.pack(merge(part, self.layout.unpack(x), self.chosen))

    def value(self, x: Array) -> Array:
        return self.atom.value(self.part(x), self.strength)

    def prox(self, x: Array, steps: ArrayLike) -> Array:
        if jnp.ndim(steps) == 0:
            step = jnp.asarray(steps, x.dtype)
            return self.put(self.atom.even_prox(self.part(x), step, self.strength), x)
        steps = jnp.broadcast_to(steps, x.shape)
        return self.put(self.atom.prox(self.part(x), self.steps_of(steps), self.strength), x)

    def metric(self, steps: Array) -> Array:
        lowered = self.atom.metric(self.steps_of(steps))
        return self.layout.spread(merge(lowered, self.layout.gather(steps), self.chosen))


class SmoothRidge(Block):
    """An L2 term that joined the loss because it has no exact prox together with a block."""

    name = "l2"
    is_smooth = True
    weights: PyTree

    def value(self, params: PyTree, strength: Array) -> Array:
        terms = jax.tree.map(lambda w, x: jnp.sum(w * x * x), self.weights, params)
        return 0.5 * strength * jnp.sum(jnp.stack(jax.tree.leaves(terms)))


class SplitTerm(Module):
    """penalty(D·x), for a term that has no exact prox together with the rest of a sum."""

    penalty: "Composite"  # over the packed image
    map: Mapped | None  # None where D only picks the chosen leaves
    layout: Layout
    chosen: tuple[bool, ...] = static()
    keeps_units: bool = static()
    scale: Array | None = None  # x is the coefficients times this

    def image(self, x: Array) -> Array:
        """D·x, plus the constant that a user's function may add."""
        part = keep(self.layout.unpack(x if self.scale is None else x / self.scale), self.chosen)
        return flat(self.map.image(part) if self.map else part)

    @property
    def sets_entries(self) -> bool:
        """Whether its image is entries of x, whose ties and order a solution should keep."""
        if self.map is not None:
            return self.map.only_picks
        return any(b.atom.leads and b.atom.is_constraint for b in self.penalty.blocks)

    def put(self, z: Array, x: Array) -> Array:
        """x, with z as its image."""
        back = jax.linear_transpose(self._replace(scale=None).image, x)
        (entries,), (counts,) = back(z), back(jnp.ones_like(z))
        return jnp.where(counts == 1, entries if self.scale is None else entries * self.scale, x)

    def indicator(self, x: Array) -> Array:
        """∞ outside its set, else 0. A solver meets it to a tolerance, so there is some slack."""
        x = lax.stop_gradient(x)
        image, reach = self.image(x), jnp.abs(x).max()
        moves = (jnp.abs(self.image(x + reach * scatter(x, seed)) - image) for seed in (1, 2, 3))
        slack = epsilon(x) ** 0.5 * sum(moves, jnp.abs(image))
        holds = jnp.all(jnp.abs(self.penalty.project(image) - image) <= slack)
        return jnp.where(holds, 0, jnp.inf).astype(x.dtype)


class Piece(NamedTuple):
    """A term penalty(image(x)) of a sum, as a primal-dual method sees it. It has an exact prox."""

    penalty: "Composite"
    image: Callable[[Array], Array]
    is_mapped: bool = False  # whether the image does more than pick entries
    put: Callable[[Array, Array], Array] | None = None  # put(z, x) is x, with z as its image
    curvature: ArrayLike = 0  # where the piece is a loss: like the diagonal of a Hessian in x


class Composite(Module):
    """A sum in three parts.

    ``separable`` and ``blocks`` have an exact prox, ``smooth`` terms join the loss, and ``splits``
    need a primal-dual method.
    """

    separable: Separable
    blocks: tuple[Placed, ...]
    smooth: tuple[Placed, ...]
    splits: tuple[SplitTerm, ...]
    is_lone_block: bool = static()  # one block over all leaves, and nothing else
    has_prox_part: bool = static()  # whether any term went to ``separable`` or ``blocks``
    has_set: bool = static()  # whether any of those is a constraint
    conflict: str | None = static()  # why there is no exact prox

    @property
    def is_elementwise(self) -> bool:
        return not (self.blocks or self.smooth or self.splits)

    @property
    def selects(self) -> bool:
        return not (self.smooth or self.splits) and all(
            block.atom.selects(len(block.layout.shapes[0])) for block in self.blocks
        )

    @property
    def is_convex(self) -> bool:
        return self.separable.taper is None and all(block.atom.is_convex for block in self.blocks)

    def without_blocks(self) -> Self:
        """The elementwise and the smooth terms."""
        return self._replace(blocks=(), splits=(), conflict=None, is_lone_block=False)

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
            splits=tuple(s._replace(penalty=s.penalty.times(strength)) for s in self.splits),
        )

    def on_scaled(self, scale: Any) -> Self:
        """The penalty on x = coefficients·scale. Sets that keep their units are moved to suit."""

        def stretch(bound: Array) -> Any:
            xp = namespace(bound, scale)
            is_open = xp.isinf(bound)
            return xp.where(is_open, bound, xp.where(is_open, 0, bound) * scale)

        form = self.separable
        return self._replace(
            separable=form._replace(lower=stretch(form.lower), upper=stretch(form.upper)),
            splits=tuple(s._replace(scale=scale) if s.keeps_units else s for s in self.splits),
        )

    def pieces(self) -> tuple[Piece, ...]:
        """All but the smooth terms."""
        rest = self._replace(smooth=(), splits=(), conflict=None)
        own = [Piece(rest, lambda x: x, put=lambda z, _: z)] * self.has_prox_part
        return *own, *(
            Piece(s.penalty, s.image, s.map is not None, s.put if s.sets_entries else None)
            for s in self.splits
        )

    def smooth_value(self, x: Array) -> Array:
        return sum((term.value(x) for term in self.smooth), jnp.zeros((), x.dtype))

    def value(self, x: Array) -> Array:
        """The value of all but the smooth terms. The sets among the splits count 0."""
        values = (block.value(x) for block in self.blocks)
        return sum((*values, *self._split_costs(x)), self.separable.value(x))

    def _split_costs(self, x: Array) -> list[Array]:
        return [split.penalty.cost(split.image(x)) for split in self.splits]

    def ridge_value(self, x: Array) -> Array:
        """`value`, where that is an L2 term alone. Its gradient takes far fewer operations."""
        return jnp.sum(self.separable.l2 / 2 * jnp.square(x))

    def cost(self, x: Array) -> Array:
        """`value`, with the constraints left out."""
        costs = (block.value(x) for block in self.blocks if not block.atom.is_constraint)
        return sum((*costs, *self._split_costs(x)), jnp.sum(self.separable.entries(x)))

    def safe_steps(self, steps: Array) -> Array:
        """Like `metric`, but short enough that a stationary point is a fixed point of `prox`."""
        steps = self.separable.safe_steps(self.metric(steps))
        return steps if all(block.atom.is_convex for block in self.blocks) else steps / _CAUTION

    def metric(self, steps: Array) -> Array:
        """The largest per-entry steps, not above ``steps``, for which `prox` is exact."""
        for block in self.blocks if steps.ndim else ():  # one step size suits every block
            steps = block.metric(steps)
        return steps

    def prox(self, x: Array, steps: ArrayLike) -> Array:
        """The prox for one step size, or for per-entry steps that came from `metric`."""
        if self.conflict:
            raise ValueError(self.conflict)
        if self.is_lone_block:
            return self.blocks[0].prox(x, steps)
        for block in self.blocks:
            if block.atom.leads:
                x = block.prox(x, steps)
        x = self.separable.prox(x, steps)
        for block in self.blocks:
            if not block.atom.leads:  # an L2 term only changes the metric that the block sees
                x = block.prox(x, jnp.divide(steps, 1 + steps * self.separable.l2))
        return x

    def project(self, x: Array) -> Array:
        """A point near x that meets all the constraints but those among the splits."""
        x = jnp.clip(x, self.separable.lower, self.separable.upper)
        for block in self.blocks:
            if block.atom.is_constraint:
                x = block.prox(x, 1)
            elif not block.atom.is_finite:  # a user's own may be infinite somewhere
                x = jnp.where(block.value(x) < jnp.inf, x, block.prox(x, 1))
        return x

    def violation(self, x: Array, gradient: Array, steps: ArrayLike) -> Array:
        """How far each entry is from optimal, in the gradient's units; 0 at a solution.

        It is exact for elementwise terms. Under a block it is the gradient mapping at
        ``steps``, which should be near the inverse of the curvature.
        """
        violation = self.separable.violation(x, gradient)
        if self.blocks:
            steps = self.safe_steps(jnp.asarray(steps))
            mapping = (x - self.prox(x - steps * gradient, steps)) / steps
            for block in self.blocks:
                violation = block.put(block.part(mapping), violation)
        return violation


_Active = tuple[Term, tuple[bool, ...]]  # a term, and whether it acts on each leaf


def resolve(terms: Sequence[Term], params: PyTree, is_scaled: bool = False) -> Composite:
    """Sort ``terms`` into a `Composite` over the packed form of ``params``.

    If ``is_scaled``, its prox is exact after `Composite.on_scaled` too, for any scale.
    """
    xp, layout = namespace(*jax.tree.leaves((terms, params))), Layout.of(params)
    params = jax.tree.map(xp.asarray, params)
    x = layout.pack(params)
    active, reals = _active(terms, params), layout.gather(x)
    held, split, conflict = _divide(active, is_scaled)

    def strength_of(term: Term) -> Any:
        # A traced strength was never checked. NaN makes a negative one fail, not mislead.
        return xp.where(term.strength >= 0, term.strength, jnp.nan).astype(x.dtype)

    def spread(chosen: tuple[bool, ...], numbers: PerEntry | None, filler: float) -> Any:
        if all(chosen):
            return xp.ones_like(x) if numbers is None else layout.spread(numbers.over(reals))
        part = keep(reals, chosen)
        part = jax.tree.map(xp.ones_like, part) if numbers is None else numbers.over(part)
        return layout.spread(merge(part, layout.gather(xp.full_like(x, filler)), chosen))

    def place(block: Block, strength: Array, chosen: tuple[bool, ...]) -> Placed:
        atom = on_complex(block) if _meet(chosen, layout.are_complex) else block
        return Placed(atom, strength, layout, chosen)

    placed = [
        place(term.atom, strength_of(term), chosen)
        for term, chosen in held
        if isinstance(term.atom, Block)
    ]
    blocks = [block for block in placed if not block.atom.is_smooth]
    smooth = [block for block in placed if block.atom.is_smooth]
    form, merged = Separable.zero(x), []
    rough = [chosen for term, chosen in held if _is_rough_elementwise(term.atom)]
    for term, chosen in held:
        if not isinstance(atom := term.atom, Elementwise):
            continue
        add = functools.partial(atom.add_to, spread=functools.partial(spread, chosen))
        if atom.is_smooth and (
            split or not all(_chains(atom, chosen, bare(each.atom), each.chosen) for each in blocks)
        ):
            weights = keep(layout.gather(add(Separable.zero(x), xp.ones((), x.dtype)).l2), chosen)
            smooth.append(place(SmoothRidge(weights), strength_of(term), chosen))
        else:
            form = add(form, strength_of(term))
            merged.append(atom)
    paired = tuple(
        flag and any(each) for flag, *each in zip(layout.are_complex, *rough, strict=True)
    )
    if any(paired):  # their prox comes before that of any other block, as an elementwise one does
        form, entrywise = _without_moduli(form, layout, paired)
        blocks.insert(0, place(entrywise, xp.ones((), x.dtype), paired))
    with_prox = [*merged, *(block.atom for block in blocks)]
    return Composite(
        form,
        tuple(blocks),
        tuple(smooth),
        tuple([_split_off(term, chosen, params, layout) for term, chosen in split]),
        is_lone_block=len(active) == len(blocks) == 1 and all(blocks[0].chosen),
        has_prox_part=bool(with_prox),
        has_set=any(atom.is_constraint for atom in with_prox),
        conflict=conflict,
    )


def _split_off(term: Term, chosen: tuple[bool, ...], params: PyTree, layout: Layout) -> SplitTerm:
    atom, part = term.atom, keep(params, chosen)
    if isinstance(atom, Mapped):
        inner = on_image(atom, term.strength, part)
        if inner.splits:  # the total variation of a complex image
            return _split_off(term._replace(atom=atom.by_differences()), chosen, params, layout)
        return SplitTerm(inner, atom, layout, chosen, atom.keeps_units)
    inner = resolve([Term(term.strength, atom)], part)
    return SplitTerm(inner, None, layout, chosen, atom.keeps_units)


def _is_rough_elementwise(atom: Atom) -> bool:
    return isinstance(atom, Elementwise) and not atom.is_smooth


def _without_moduli(
    form: Separable, layout: Layout, chosen: tuple[bool, ...]
) -> tuple[Separable, Entrywise]:
    """Move the terms of the ``chosen`` leaves, which are complex, to a block. L2 stays."""
    xp, leaves = namespace(form.l1), layout.gather(form.l1)
    moved = jax.tree.map(lambda v: flat(keep(layout.gather(v), chosen)), form)
    zeros = jax.tree.map(xp.zeros_like, keep(leaves, chosen))
    stays = layout.spread(merge(zeros, jax.tree.map(xp.ones_like, leaves), chosen))
    rest = form.times(stays)._replace(l2=form.l2)
    return rest, Entrywise(moved._replace(l2=xp.zeros_like(moved.l2)))


def on_image(mapped: Mapped, strength: Any, params: PyTree) -> Composite:
    """The term under ``mapped``, resolved for the image of ``params``."""
    like = jax.tree.leaves(params)[0].real
    types = like.dtype, np.promote_types(like.dtype, np.complex64)
    shapes = jax.eval_shape(lambda mapped, params: mapped.image(params), mapped, params)
    image = jax.tree.map(
        lambda leaf: namespace(like).zeros(leaf.shape, types[is_complex(leaf)]), shapes
    )
    return resolve([mapped.core._replace(strength=strength)], image)


def needs_splitting(terms: Sequence[Term], params: PyTree, is_scaled: bool = False) -> bool:
    """Whether `resolve` gives splits. It reads only the structure and types of ``params``."""
    return bool(split_terms(terms, params, is_scaled))


def split_terms(terms: Sequence[Term], params: PyTree, is_scaled: bool = False) -> list[_Active]:
    return _divide(_active(terms, params), is_scaled)[1]


def _active(terms: Sequence[Term], params: PyTree) -> list[_Active]:
    """The terms that act on some leaf, each in a form that suits its leaves."""
    are_complex, active = tuple(map(is_complex, jax.tree.leaves(params))), []
    for term in terms:
        chosen, atom = term.selection(params), term.atom
        if _meet(chosen, are_complex):
            require_meaning(atom := atom.by_differences())
        active += [(term._replace(atom=atom), chosen)] * any(chosen)
    return active


def _divide(
    active: list[_Active], is_scaled: bool
) -> tuple[list[_Active], list[_Active], str | None]:
    """The terms that have an exact prox together or are smooth, the others, and why those differ.

    What has the prox is met exactly, so elementwise terms get it first, and then constraints.
    """

    def rank(each: _Active) -> tuple[bool, bool]:
        return isinstance(each[0].atom, Block), not each[0].atom.is_constraint

    def clash(term: Term, chosen: tuple[bool, ...], rivals: list[_Active]) -> str | None:
        atom = term.atom
        if isinstance(atom, Mapped):
            return f"{atom.name} has no exact prox"
        if is_scaled and isinstance(atom, Block) and atom.leads and atom.keeps_units:
            return f"{atom.name} has no exact prox in a linear model, which may scale its columns"
        for rival, theirs in rivals:
            if not _share_prox(rival.atom, theirs, atom, chosen, is_scaled):
                return f"the sum of {rival.atom.name} and {atom.name} has no exact prox"
        return None

    rough = sorted((each for each in active if not each[0].atom.is_smooth), key=rank)
    kept: list[_Active] = []
    split: list[_Active] = []
    reasons = []
    for each in rough:
        reason = clash(*each, kept)
        (split if reason else kept).append(each)
        reasons += [reason] if reason else []
    if not split:
        return active, [], None
    if nonconvex := [term.atom.name for term, _ in rough if not term.atom.is_convex]:
        raise ValueError(
            f"{reasons[0]}, and no solver can do without one, since {nonconvex[0]} is not convex; "
            "drop a term, or put them on different leaves with jr.on"
        )
    conflict = f"{reasons[0]}; jr.minimize and jr.fit solve it, with the solver jr.PrimalDual()"
    return [each for each in active if all(each is not s for s in split)], split, conflict


def _share_prox(
    first: Atom, chosen: tuple[bool, ...], second: Atom, others: tuple[bool, ...], is_scaled: bool
) -> bool:
    """Whether two atoms that are not smooth have an exact prox together. A block comes second."""
    if not _meet(chosen, others):
        return True
    if not isinstance(second, Block):
        return first.is_convex or second.is_convex
    if not (isinstance(first, Elementwise) and first.is_convex):
        return False
    return _chains(first, chosen, second, others) and not (is_scaled and first.trait == "box")


def _meet(chosen: tuple[bool, ...], others: tuple[bool, ...]) -> bool:
    return any(a and b for a, b in zip(chosen, others, strict=True))


def _chains(
    atom: Elementwise, chosen: tuple[bool, ...], block: Block, others: tuple[bool, ...]
) -> bool:
    """Whether the prox of atom + block is that of one after that of the other."""
    if not _meet(chosen, others):
        return True
    if block.leads:
        return atom.is_uniform
    covers = all(a for a, b in zip(chosen, others, strict=True) if b)
    return ("weighted l2" if atom.trait == "l2" and not covers else atom.trait) in block.follows
