"""A quadratic penalty as a normal prior, and which penalties have standard errors at all."""

from collections.abc import Callable
from typing import Literal

import numpy as np
import scipy.sparse

from jaxreg._analysis.laplace import Ridges
from jaxreg._analysis.observed import Observed
from jaxreg._data.dataset import Dataset
from jaxreg._linear.problem import check_penalty
from jaxreg._native.maps import quadratic_of
from jaxreg._penalties.elementwise import L1, L2
from jaxreg._penalties.penalty import Penalty
from jaxreg._penalties.smooth import Smooth


def in_force(penalty: Penalty) -> Penalty:
    """Without its terms of strength 0."""
    return Penalty(tuple(t for t in penalty._terms if t.atom.is_constraint or np.any(t.strength)))


def kind_of(penalty: Penalty) -> Literal["none", "quadratic", "l1"]:
    atoms = [term.atom for term in in_force(penalty)._terms]
    if all(atom.is_quadratic for atom in atoms):
        return "quadratic" if atoms else "none"
    if all(isinstance(atom, L1) for atom in atoms):
        return "l1"
    names = " + ".join(dict.fromkeys(atom.name for atom in atoms))
    raise ValueError(
        f"inference has no standard errors under {names}. It takes quadratic penalties, such as "
        "l2, smooth and tikhonov, or else l1 alone. For others, resample with "
        "jr.path(..., resamples=jr.Subsample())"
    )


def needs_reference_levels(penalty: Penalty) -> bool:
    """Only a ridge can tell all the levels of a category from the intercept."""
    atoms = (term.atom for term in in_force(penalty)._terms)
    return not any(atom.is_quadratic and not isinstance(atom, Smooth) for atom in atoms)


def prior_precision(data: Dataset, observed: Observed, penalty: Penalty) -> np.ndarray:
    """The Hessian in the parameters of a quadratic ``penalty`` times the sum of the weights."""
    composite = check_penalty(data, in_force(penalty), standardize=False)
    shape = composite.separable.l2.shape
    matrix = scipy.sparse.diags_array(np.ravel(composite.separable.l2).astype(float))
    for placed in composite.smooth:
        quadratic = quadratic_of(placed, shape)
        assert quadratic is not None
        (D, _), inner = quadratic
        matrix = matrix + float(placed.strength) * (D.T @ inner @ D)
    features = shape[0]
    blocks = matrix.toarray().reshape(features, data.n_outputs, features, data.n_outputs)
    blocks = blocks.transpose(1, 0, 3, 2) * observed.scale * observed.scale[:, None, None]
    if data.loss._is_shift_invariant and data.outputs:
        blocks = _against_first_class(blocks)
    padding = (0, 0), (int(observed.has_intercept), 0)
    blocks = np.pad(blocks * observed.weights.sum(), 2 * padding)
    return blocks.reshape(len(blocks) * blocks.shape[1], -1)


def ridges_of(data: Dataset, penalty_of: Callable[[np.ndarray], Penalty], count: int) -> Ridges:
    """The weights of a ridge that is linear in ``count`` strengths, whose logarithms it takes."""

    def weights(strengths: np.ndarray) -> np.ndarray:
        penalty = in_force(penalty_of(np.log(strengths)))
        if others := [t.atom.name for t in penalty._terms if not isinstance(t.atom, L2)]:
            raise ValueError(
                f"score='reml' takes smooth and l2, but not {others[0]}. Tune without it and add "
                "it in jr.fit, or use score='deviance'"
            )
        ridge = check_penalty(data, penalty, standardize=False).separable.l2
        found = np.asarray(ridge).reshape(len(ridge), -1)
        if (found != found[:, :1]).any():
            raise ValueError("score='reml' needs a penalty that treats all the outputs alike")
        return found[:, 0]

    total = weights(np.ones(count))
    parts = np.array([weights(1 + unit) - total for unit in np.eye(count)])
    fixed = total - parts.sum(axis=0)
    ridges = Ridges(np.where(abs(fixed) > 1e-12 * total, fixed, 0), parts)
    trial = np.linspace(0.3, 7, count)
    is_linear = np.allclose(ridges.at(np.log(trial)), weights(trial), rtol=1e-6, atol=0)
    if not (is_linear and parts.min() >= 0 and ridges.fixed.min() >= 0):
        raise ValueError(
            "score='reml' needs hyperparameters that are strengths, each of which only multiplies "
            "a part of the penalty"
        )
    return ridges


def _against_first_class(blocks: np.ndarray) -> np.ndarray:
    """The prior of the differences from the first class, whatever the classes have in common."""
    classes = len(blocks)
    own = blocks[0, :, 0]
    if not np.array_equal(blocks, np.einsum("ab,ij->aibj", np.eye(classes), own)):
        raise ValueError("inference needs a penalty that treats all the classes alike")
    return np.asarray(np.einsum("ab,ij->aibj", np.eye(classes - 1) - 1 / classes, own))
