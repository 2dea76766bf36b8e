"""The directions in which a solution can move, and the penalty's curvature along them.

Each term names its own `Face` at the solution. A move must stay on all of them.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from jaxreg._analysis.information import dense
from jaxreg._core.arrays import divide
from jaxreg._core.null_space import null_space, without_ties
from jaxreg._native.callbacks import host_block, host_smooth
from jaxreg._native.maps import Affine, affine_of, quadratic_of
from jaxreg._penalties.composite import Composite, Placed, SplitTerm
from jaxreg._penalties.face import Face, curvatures, holding, is_at_kink, separable_face, stacked

_MOST_COUPLED = 4096  # free coefficients under a penalty that couples them
_CAUTION = 64  # a long step on a nonconvex block may jump away from a local minimum


class FittedPoint(NamedTuple):
    """A fit, flattened, in the variables w = coef·scale on which the penalty acts."""

    w: np.ndarray
    scale: np.ndarray
    gradient: np.ndarray  # of the loss
    units: np.ndarray  # the inverse roots of the diagonal of the loss's Hessian
    objective: float  # above the loss's infimum, roughly
    rounding: float  # of w, as a share of it
    accuracy: float  # of the objective, as a share of it


class Directions(NamedTuple):
    basis: Any  # (coefficients, directions), sparse
    curvature: np.ndarray  # along each direction; the penalty does not couple them


class _Term(NamedTuple):
    """strength × a function of the ``image`` D·w + constant."""

    face: Face
    strength: float
    D: Any
    image: np.ndarray


def free_directions(penalty: Composite, at: FittedPoint) -> Directions:
    shape = penalty.separable.l1.shape
    penalty = penalty.on_scaled(at.scale.reshape(shape))
    if penalty.is_elementwise:
        is_free = ~is_at_kink(penalty.separable, at.w, at.rounding * abs(at.w))
        curvature = curvatures(penalty.separable, at.w) * at.units**2
        return Directions(holding(is_free).T * at.units[is_free], curvature[is_free])

    identity = Affine.identity(at.w.size)
    terms = [_smooth(each, shape, at.w) for each in penalty.smooth]
    for split in penalty.splits:
        affine = _map_of(split, shape)
        terms += _rough(split.penalty, affine, at, None, is_exact=False)
    others = None if penalty.splits else _gradient(terms, at)
    terms += _rough(penalty, identity, at, others, is_exact=not penalty.splits)

    units = scipy.sparse.diags_array(at.units)
    tied, normals = without_ties(stacked(*(t.face.normals @ t.D for t in terms)) @ units)
    _require_few(tied.shape[1])
    tied, within = units @ tied, null_space(normals)
    hessian = np.zeros((tied.shape[1],) * 2)
    for face, strength, D, _ in terms:
        if face.hessian is not None:
            moves = D @ tied
            hessian += strength * dense(moves.T @ face.hessian(moves))
    if spheres := [term for term in terms if term.face.spheres is not None]:
        within = _on_spheres(spheres, _gradient(terms, at), tied, within, hessian)
    if not hessian.any():
        return Directions(tied @ scipy.sparse.csr_array(within), np.zeros(within.shape[1]))
    values, turn = np.linalg.eigh(within.T @ hessian @ within)
    values[abs(values) < 1e-13 * abs(values).max(initial=1)] = 0
    return Directions(tied @ scipy.sparse.csr_array(within @ turn), values)


def _require_few(count: int) -> None:
    if count > _MOST_COUPLED:
        raise ValueError(
            f"{count} coefficients are free, but with a penalty that is not elementwise the "
            f"limit is {_MOST_COUPLED}; use jr.cross_validate"
        )


def _gradient(terms: list[_Term], at: FittedPoint) -> np.ndarray:
    """Of the loss and the ``terms``."""
    parts = (t.strength * (t.D.T @ (t.face.gradient + 0 * t.image)) for t in terms)
    return sum(parts, at.gradient)


def _on_spheres(
    terms: list[_Term], gradient: np.ndarray, tied: Any, within: np.ndarray, hessian: np.ndarray
) -> np.ndarray:
    """What is left of ``within``. Each sphere adds to the ``hessian`` as a ridge term would."""
    normals = stacked(*((t.face.spheres * t.image) @ t.D for t in terms)) @ tied @ within
    strengths = np.linalg.lstsq(normals.T, -gradient @ tied @ within)[0].clip(min=0)
    entries = stacked(*(scipy.sparse.coo_array(t.D) for t in terms)) @ tied
    weights = strengths @ scipy.sparse.block_diag([t.face.spheres for t in terms])
    hessian += dense(entries.T @ (entries * weights[:, None]))
    lengths = np.linalg.norm(normals, axis=1, keepdims=True)
    return np.asarray(within @ null_space(scipy.sparse.csr_array(divide(normals, lengths))))


def _map_of(split: SplitTerm, shape: tuple[int, ...]) -> Affine:
    matrix, constant = affine_of(split.map, shape)
    if split.scale is not None:
        matrix = matrix @ scipy.sparse.diags_array(1 / np.ravel(split.scale))
    return Affine(matrix, constant)


def _smooth(placed: Placed, shape: tuple[int, ...], w: np.ndarray) -> _Term:
    if quadratic := quadratic_of(placed, shape):
        (D, constant), matrix = quadratic
        image = D @ w + constant
        face = Face(holding(np.zeros(len(image))), matrix @ image, matrix.dot)
        return _Term(face, float(placed.strength), D, image)
    expand = host_smooth(placed, shape)

    def hessian(moves: Any) -> np.ndarray:
        return np.reshape([expand(w, move)[2] for move in dense(moves).T], (-1, w.size)).T

    face = Face(holding(np.zeros(w.size)), expand(w, w)[1], hessian)
    return _Term(face, float(placed.strength), Affine.identity(w.size).matrix, w)


def _rough(
    penalty: Composite, affine: Affine, at: FittedPoint, others: np.ndarray | None, is_exact: bool
) -> Iterator[_Term]:
    """The elementwise terms and the block, whose zeros and ties may or may not be exact.

    ``others`` is the gradient of the rest of the objective, if that is smooth.
    """
    D, form = affine.matrix, penalty.separable
    image = D @ at.w + affine.constant
    rounding = at.rounding * (abs(D) @ abs(at.w) + abs(affine.constant))

    def slack(strength: Any) -> Any:
        """How far from its kink an entry may be: too little for the proof to have seen."""
        if is_exact:
            return rounding
        reach = abs(D) @ (abs(at.w) + at.units * at.objective**0.5)
        costs = np.where(strength > 0, divide(at.objective, strength), np.inf)
        return rounding + at.accuracy * np.minimum(reach, costs)

    own = separable_face(form, image, slack(np.ravel(form.l1)))
    yield _Term(own, 1.0, D, image)
    for block in penalty.blocks:
        strength = 1.0 if block.atom.is_constraint else float(block.strength)
        if strength == 0:
            continue
        margins = slack(0 if block.atom.is_constraint else strength)
        is_lone = len(block.layout.shapes) == 1
        face = block.atom.face(image, margins, form.l1.shape) if is_lone else None
        if face is None and others is None:
            raise ValueError(
                f"degrees of freedom and leave-one-out are not known for {block.atom.name} in a "
                "sum with no exact prox; use jr.cross_validate"
            )
        if face is None:
            face = _from_prox(block, strength, -(others + own.gradient), at, form.l1.shape)
        yield _Term(face, strength, D, image)


def _from_prox(
    block: Placed, strength: float, subgradient: np.ndarray, at: FittedPoint, shape: tuple[int, ...]
) -> Face:
    """From the prox's Jacobian, whose eigenvalues δ > 0 have the curvatures (1/δ − 1)/step."""
    step = at.units.min() ** 2 / (1 if block.atom.is_convex else _CAUTION)
    _, times = host_block(block, shape).prox(at.w + step * subgradient, step * strength)
    is_free = times(np.random.default_rng(0).uniform(1, 3, at.w.size)) != 0
    _require_few(int(is_free.sum()))
    free = holding(is_free)
    jacobian = [times(free[[k]].toarray()[0])[is_free] for k in range(free.shape[0])]
    slopes, vectors = np.linalg.eigh(np.reshape(jacobian, (free.shape[0],) * 2))
    moves = slopes > 1e-12
    along = free.T @ vectors[:, moves]
    hessians = (1 / slopes[moves] - 1) / (step * strength)
    normals = stacked(holding(~is_free), vectors[:, ~moves].T @ free)
    return Face(normals, 0.0, lambda v: (along * hessians) @ (along.T @ v))
