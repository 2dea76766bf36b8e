"""Penalties that name columns, turned into penalties on all of a linear model's coefficients.

Elementwise and group penalties get a weight of 0 on the other columns, so every engine that has
them still serves. Any other is composed with a map that picks its columns.
"""

import collections
from typing import Any

import jax
import numpy as np

from jaxreg._core.arrays import namespace
from jaxreg._core.checks import listing
from jaxreg._core.labels import Columns, Names
from jaxreg._penalties.atom import ColumnMask, Elementwise, PerEntry, Term, find_columns
from jaxreg._penalties.groups import GroupsById, GroupsByName, Rows
from jaxreg._penalties.maps import Composed, DenseMatrix, Pick
from jaxreg._penalties.ordered import Ordered
from jaxreg._penalties.penalty import Penalty

_ELSEWHERE = {"weights": 0.0, "lower": -np.inf, "upper": np.inf}


def match(penalty: Penalty, names: tuple[Names, Names], shape: tuple[int, ...]) -> Penalty:
    """``penalty`` for coefficients of this ``shape``, whose axes have these ``names``."""
    terms: list[Term] = []
    groups: list[tuple[Term, np.ndarray]] = []
    for given in penalty._terms:
        for term, places in _matched(_by_term(given, names[0]), names, shape):
            if places is not None and isinstance(term.atom, GroupsById) and not term.masks:
                groups.append((term, places))
            else:
                terms.append(term)
    return Penalty((*terms, *_joined(groups)) if groups else tuple(terms))


def _by_term(term: Term, columns: Names) -> Term:
    """A penalty on the order of all the coefficients, held to the rules for naming their terms."""
    if term.masks or not (_is_about_order(term) and isinstance(columns, Columns)):
        return term
    names = tuple(dict.fromkeys(columns.terms))
    known = {*columns.references, *columns.smooths}
    special = [v for v in names if v in known or (term.atom.name, v) in columns.objections]
    if special and len(names) > 1:
        raise ValueError(
            f"{term.atom.name} would run through the coefficients of several terms, such as "
            f"{special[0]!r}, as one sequence; choose them with jr.on(..., columns=[...])"
        )
    return term._replace(masks=(ColumnMask(names),)) if special else term


def _matched(
    term: Term, names: tuple[Names, Names], shape: tuple[int, ...]
) -> list[tuple[Term, np.ndarray | None]]:
    """Terms on all the coefficients, each with the places that it acts on, or None for all."""
    masks = [mask for mask in term.masks if isinstance(mask, ColumnMask)]
    if not (masks or isinstance(term.atom, GroupsByName)):
        return [(term.in_order_of(names), None)]
    columns = names[0] if isinstance(names[0], Columns) else Columns(names[0] or range(shape[0]))
    if not masks:
        assert isinstance(term.atom, GroupsByName)
        return [(term._replace(atom=term.atom.by_id(columns)), None)]

    inner, matched = term._replace(masks=tuple(m for m in term.masks if m is not masks[-1])), []
    for chain in _chains(term, masks[-1].names, columns, has_names=names[0] is not None):
        places = chain[chain >= 0]
        own = columns.take(places)
        for part, _ in _matched(inner, (names[0] and own, names[1]), (len(places), *shape[1:])):
            curve = _on_curve(part, own, places, shape[0])
            matched.append((curve or _widened(part, chain, shape), places))
    return list(matched)


def _chains(
    term: Term, wanted: tuple[Any, ...], columns: Columns, has_names: bool
) -> list[np.ndarray]:
    """The places of the ``wanted`` columns: as one list, unless the term is about their order.

    Then each category or spline has a list of its own, with −1 for the column that it dropped.
    """
    if not has_names and all(isinstance(name, int | np.integer) for name in wanted):
        wanted = tuple(name + len(columns) * (-len(columns) <= name < 0) for name in wanted)
    elif not has_names:
        find_columns("columns", wanted, None)
    found = find_columns("columns", wanted, columns)
    counts = collections.Counter(place for places in found for place in places)
    if repeated := [columns[place] for place, count in counts.items() if count > 1]:
        raise ValueError(f"columns names {listing(repeated)} more than once")
    if not _is_about_order(term):
        return [np.concatenate(found)]
    chains, singles = [], list[int]()
    for name, places in zip(wanted, found, strict=True):
        if objection := columns.objections.get((term.atom.name, name)):
            raise ValueError(f"{term.atom.name} cannot act on {name!r}: {objection}")
        reference = columns.references.get(columns.terms[places[0]])
        if reference is not None and name != columns[places[0]]:
            chains.append(np.insert(places, reference, -1))
        elif len(places) > 1:
            chains.append(np.array(places))
        else:
            singles += places
    if len(singles) == 1:
        raise ValueError(
            f"{term.atom.name} compares neighbours, but {columns[singles[0]]!r} has only one "
            "coefficient; make it a category, or bound its sign with jr.nonnegative() or jr.box()"
        )
    return chains + [np.array(singles)] * bool(singles)


def _on_curve(term: Term, own: Columns, places: np.ndarray, width: int) -> Term | None:
    """A penalty on the order of a smooth's values acts on its control points."""
    roughness = own.smooths.get(own.terms[0])
    if not (_is_about_order(term) and roughness and roughness.columns == own):
        return None
    assert roughness.control_points is not None  # or there was an objection
    matrix = np.zeros((len(roughness.control_points), width))
    matrix[:, places] = roughness.control_points
    points = DenseMatrix("columns", matrix.shape, matrix, None)
    return term._replace(atom=Composed(Term(1.0, term.atom), points))


def _is_about_order(term: Term) -> bool:
    return isinstance(term.atom, Ordered) and term.atom.axis == 0


def _widened(term: Term, places: np.ndarray, shape: tuple[int, ...]) -> Term:
    """A term on the coefficients at ``places``, as one on all of them."""
    atom, count = term.atom, len(places)
    others = np.setdiff1d(np.arange(shape[0]), places)
    order = np.argsort(np.concatenate([places, others]))

    def padded(values: Any, rest: Any) -> Any:
        rest = np.broadcast_to(rest, (len(others), *values.shape[1:])).astype(values.dtype)
        return namespace(values).concatenate([values, rest])[order]

    def entries(field: str, given: PerEntry | None) -> PerEntry:
        leaves = jax.tree.leaves(given)
        outputs = shape[1:] if any(np.ndim(leaf) > 1 for leaf in leaves) else ()
        ones = namespace(*leaves).ones((count, *outputs))
        values = ones if given is None else given.over(ones)
        return PerEntry(padded(values, _ELSEWHERE[field]), field, False)

    if isinstance(atom, Elementwise):
        fields = {k: entries(k, v) for k, v in vars(atom).items() if k in _ELSEWHERE}
        return term._replace(atom=atom._replace(**fields))
    if isinstance(atom, Rows):
        atom = GroupsById(atom._weights((count,)), np.arange(count, dtype=np.int32))
    if isinstance(atom, GroupsById):
        atom.ids((count,))  # it refuses groups of another length
        ids = padded(atom.groups, len(atom.weights) + np.arange(len(others)))
        weights = namespace(atom.weights).concatenate([atom.weights, np.zeros(len(others))])
        return term._replace(atom=GroupsById(weights, ids))
    if not atom.is_convex:
        raise ValueError(f"{atom.name} is not convex, so it cannot act on some columns only")
    pick = Pick("columns", places.astype(np.int32))
    return term._replace(atom=Composed(Term(1.0, atom), pick))


def _joined(groups: list[tuple[Term, np.ndarray]]) -> list[Term]:
    """Group penalties on different columns as one, which has an exact prox."""
    terms, used = [term for term, _ in groups], [p for _, places in groups for p in places]
    if len(terms) < 2 or len(set(used)) < len(used):
        return terms
    atoms: list[Any] = [term.atom for term in terms]
    ids, first = np.array(atoms[0].groups), 0
    for atom, (_, places) in zip(atoms, groups, strict=True):
        ids[places] = first + atom.groups[places]
        first += len(atom.weights)
    weights = [term.strength * atom.weights for term, atom in zip(terms, atoms, strict=True)]
    kept, ids = np.unique(ids, return_inverse=True)
    return [Term(1.0, GroupsById(namespace(*weights).concatenate(weights)[kept], np.int32(ids)))]
