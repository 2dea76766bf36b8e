"""Penalties in the forms that the compiled core takes.

The core has two solvers. One takes a *form*: elementwise terms, and disjoint groups. The other also
takes a *structure*: one block with a prox, and any terms of a linear map. A block with no twin in
the core is called back.
"""

import math
from typing import Any

import numpy as np
import scipy.sparse

from jaxreg import losses
from jaxreg._backend import Job
from jaxreg._native.callbacks import host_block, host_smooth
from jaxreg._native.library import core
from jaxreg._native.maps import Affine, affine_of, quadratic_of
from jaxreg._penalties.composite import Composite, Placed, SmoothRidge, SplitTerm
from jaxreg._penalties.custom import Custom
from jaxreg._penalties.groups import Groups
from jaxreg._penalties.ordered import Ordered

_MOST_UNPENALIZED = 2400  # the first solver's proof factors their Hessian


def is_form(penalty: Composite) -> bool:
    """Whether it has only elementwise terms and disjoint groups."""
    others = [block for block in penalty.blocks if not isinstance(block.atom, Groups)]
    return not (others or penalty.smooth or penalty.splits)


def needs_structure(job: Job, penalty: Composite, lams: np.ndarray) -> bool:
    """Whether the second solver must take the path along ``lams``."""
    if job.data.is_operator:  # the first solver reads columns
        return True
    if not is_form(penalty) or (penalty.blocks and isinstance(job.data.loss, losses._Kinked)):
        return True
    if penalty.separable.l1.size <= _MOST_UNPENALIZED:
        return False
    (l1, l2, lower, upper, *_), groups, weights = form_of(penalty, 0 if job.n_targets else None)
    strengths = l1 + l2 + (0 if groups is None else weights[groups])
    is_free = (strengths * lams.min(initial=1) == 0) & (lower < upper)
    return bool(is_free.sum() > _MOST_UNPENALIZED)


def has_structure(penalty: Composite) -> bool:
    """Whether the core can take it. It lacks only a user's own nonconvex prox."""
    return all(block.atom.is_convex for block in penalty.blocks if isinstance(block.atom, Custom))


def form_of(penalty: Composite, target: int | None, has_groups: bool = True) -> tuple[Any, ...]:
    """Each entry's terms as the rows of one array; then its group, and the groups' weights."""
    form = penalty.separable
    l2 = form.l2
    for each in penalty.smooth:
        if isinstance(each.atom, SmoothRidge):
            l2 = l2 + np.float64(each.strength) * each.atom.weights
    rows = [form.l1, l2, form.lower, form.upper]
    rows += [] if form.taper is None else [form.taper.start, form.taper.stop, form.taper.rate]
    if target is not None and form.l1.ndim == 2:
        rows = [row[:, target] for row in rows]
    groups = weights = None
    for block in penalty.blocks if has_groups else ():
        assert isinstance(block.atom, Groups)
        groups, weights = block.atom.membership(form.l1.shape)
        weights = weights.astype(float) * float(block.strength)
    return np.array(rows, float).reshape(len(rows), -1), groups, weights


def structure_of(penalty: Composite, sweeps_bound: bool) -> Any:
    """All of ``penalty`` that is not in its `form_of` with no groups."""
    shape = penalty.separable.l1.shape
    terms = [_split(split, shape, sweeps_bound) for split in penalty.splits]
    terms += [
        _smooth(each, shape) for each in penalty.smooth if not isinstance(each.atom, SmoothRidge)
    ]
    block, weight = _block(penalty, sweeps_bound)
    return core().Structure(block, weight, [term for term in terms if term], sweeps_bound)


def _block(penalty: Composite, sweeps_bound: bool) -> tuple[Any, float]:
    """The block that it may have, and its strength."""
    if not penalty.blocks:
        return None, 1.0
    (placed,) = penalty.blocks
    shapes = penalty.blocks[0].layout.shapes
    twin = placed.atom.on_core(core(), shapes[0], sweeps_bound) if len(shapes) == 1 else None
    if twin is None:
        shape = penalty.separable.l1.shape
        value, prox = host_block(placed, shape)
        twin = core().CalledBlock(math.prod(shape), value, prox, placed.atom.is_constraint)
    return twin, float(placed.strength)


def _split(split: SplitTerm, shape: tuple[int, ...], sweeps_bound: bool) -> Any:
    affine = affine_of(split.map, shape)
    inner = split.penalty
    form = inner.separable
    size = affine.matrix.shape[0]
    rows = [np.ravel(each) for each in (form.l1, form.lower, form.upper)]
    first = inner.blocks[0] if inner.blocks else None
    if first and isinstance(first.atom, Ordered) and len(first.layout.shapes) == 1:
        # As differences, its Hessian is banded, and its ties can be made exact.
        differences = first.atom.differences(first.layout.shapes[0])
        terms = first.atom.of_difference(float(first.strength))
        rows = [np.full(differences.shape[0], each) for each in terms]
        return _composed(affine.then(differences), rows, keeps_units=split.keeps_units)
    block, weight = _block(inner, sweeps_bound and split.map is None)
    pattern = None if block else scipy.sparse.eye_array(size)
    return _composed(affine, rows, block, None, weight, split.keeps_units, pattern, bool(block))


def _smooth(placed: Placed, shape: tuple[int, ...]) -> Any:
    affine, matrix = quadratic_of(placed, shape) or (Affine.identity(math.prod(shape)), None)
    size = affine.matrix.shape[0]
    if matrix is None:
        smooth = core().CalledSmooth(size, host_smooth(placed, shape))
    else:
        smooth = core().Quadratic(_matrix(matrix))
    free = [np.zeros(size), np.full(size, -np.inf), np.full(size, np.inf)]
    weight = float(placed.strength)
    return _composed(
        affine, free, smooth=smooth, weight=weight, pattern=matrix, is_full=matrix is None
    )


def _composed(
    affine: Affine,
    separable: list[np.ndarray],
    block: Any = None,
    smooth: Any = None,
    weight: float = 1.0,
    keeps_units: bool = False,
    pattern: Any = None,
    is_full: bool = False,
) -> Any:
    """term(affine(w)), or None if it has no rows. The term's Hessian has this ``pattern``."""
    rows, columns = affine.matrix.shape
    if rows == 0:
        return None
    pattern = scipy.sparse.eye_array(rows) if pattern is None else pattern
    bandwidth = columns if is_full else _bandwidth(affine.matrix, pattern)
    numbers = _matrix(affine.matrix), affine.constant, np.array(separable, float)
    return core().Composed(*numbers, block, smooth, weight, keeps_units, bandwidth)


def _bandwidth(D: Any, K: Any) -> int:
    """Of DᵀKD."""
    D = D.tocoo()
    K = K.tocoo()
    first = np.full(D.shape[0], D.shape[1])
    last = np.zeros(D.shape[0], int)
    np.minimum.at(first, D.row, D.col)
    np.maximum.at(last, D.row, D.col)
    return int(np.max(last[K.row] - first[K.col], initial=0))


def _matrix(matrix: Any) -> Any:
    matrix = scipy.sparse.csc_array(matrix, dtype=float)
    matrix.eliminate_zeros()
    return core().Matrix(matrix.shape[0], matrix.indptr, matrix.indices, matrix.data)
