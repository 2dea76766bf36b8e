"""A term near a point, on the piece of space where it is smooth. All is NumPy's, and flattened."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from jaxreg._penalties.separable import Separable


class Face(NamedTuple):
    normals: Any  # sparse rows: a move d stays on the face if normals @ d = 0
    gradient: Any = 0.0  # along the face
    hessian: Callable[[Any], Any] | None = None  # times a matrix; None where the face is flat
    spheres: Any = None  # sparse rows of ones: sets of entries whose L2 norm is held too


def holding(is_held: np.ndarray) -> Any:
    """The normals that keep some entries where they are."""
    return scipy.sparse.eye_array(is_held.size, format="csr")[np.flatnonzero(is_held)]


def differences(first: np.ndarray, second: np.ndarray, size: int) -> Any:
    """The rows x[second] − x[first]."""
    entries = scipy.sparse.eye_array(size, format="csr")
    return entries[second] - entries[first]


def members(groups: np.ndarray, count: int) -> Any:
    """A sparse row of ones for each group, from each entry's group."""
    places = groups, np.arange(len(groups))
    return scipy.sparse.csr_array((np.ones(len(groups)), places), (count, len(groups)))


def stacked(*normals: Any) -> Any:
    return scipy.sparse.vstack([scipy.sparse.csr_array(each) for each in normals], format="csr")


def is_at_kink(form: Separable, x: np.ndarray, slack: np.ndarray) -> np.ndarray:
    """Which entries are at a bound, or at 0 under an L1 term."""
    l1, lower, upper = (np.ravel(each) for each in (form.l1, form.lower, form.upper))
    return np.asarray(((abs(x) <= slack) & (l1 > 0)) | (x - slack <= lower) | (x + slack >= upper))


def curvatures(form: Separable, x: np.ndarray) -> np.ndarray:
    """Each entry's second derivative."""
    l2, taper = np.ravel(form.l2), form.taper
    if taper is None:
        return l2
    return np.asarray(l2 - np.ravel(taper.rate * taper.holds(abs(x).reshape(form.l2.shape))))


def separable_face(form: Separable, x: np.ndarray, slack: np.ndarray) -> Face:
    gradient = np.ravel(form.l1) * np.sign(x) + np.ravel(form.l2) * x
    hessian = scipy.sparse.diags_array(curvatures(form, x))
    return Face(holding(is_at_kink(form, x, slack)), gradient, hessian.dot)
