"""Designs, losses and penalties, in the forms that the compiled core takes."""

from typing import Any

import jax
import numpy as np
import scipy.sparse

from jaxreg import losses
from jaxreg._core.callbacks import by_blocks
from jaxreg._core.checks import is_traced
from jaxreg._data.dataset import Dataset
from jaxreg._native.library import core
from jaxreg._penalties.composite import Composite
from jaxreg._penalties.groups import Groups

_MOST_UNPENALIZED = 2400  # the core's proof factors their Hessian


def design_of(data: Dataset, centred: bool, threads: int) -> Any:
    """The core's own copy of X. Making it also checks X."""
    X, weights = data.X, data.weights if centred else None
    if scipy.sparse.issparse(X):
        X = X.tocsc()
        design = core().Sparse(X.shape[0], X.indptr, X.indices, X.data, weights)
    else:
        is_readable = X.dtype in (np.float32, np.float64) and X.flags.aligned
        design = core().Dense(X if is_readable else X.astype(float), weights, threads)
    if not design.is_finite:
        data.require_finite()
        raise ValueError("X has values so large that their differences overflow; scale it")
    return design


def loss_of(loss: losses.Loss) -> Any:
    """The core's twin of a built-in loss, or a callback to JAX for any other."""
    if not loss._is_built_in:
        return core().Callback(lambda given: by_blocks(_expand, loss, *given))
    if (pieces := loss._pieces(np.float64(1))) is not None:
        knot, lower, upper, softness = map(float, pieces)
        return core().Piecewise(lower, upper, softness, knot if loss._is_classifier else None)
    if isinstance(loss, losses._LogLink):
        return core().Tweedie(float(getattr(loss, "power", 1 + isinstance(loss, losses.Gamma))))
    return getattr(core(), type(loss).__name__)()


@jax.jit
def _expand(loss: losses.Loss, y: jax.Array, z: jax.Array) -> jax.Array:
    return jax.numpy.stack(loss._expand(y, z)[:3])


def serves(data: Dataset, penalty: Composite) -> bool:
    """Whether the core has this penalty, and can take this loss."""
    is_coupled = isinstance(data.loss, losses.Multinomial | losses._Kinked)
    form = penalty.separable
    is_small = form.l1.size <= _MOST_UNPENALIZED or bool(penalty.blocks) or is_traced(form)
    return (
        (data.loss._is_built_in or not is_coupled)
        and (is_small or int(np.sum(form.l1 + form.l2 == 0)) <= _MOST_UNPENALIZED)
        and not penalty.smooth
        and all(isinstance(block.atom, Groups) for block in penalty.blocks)
    )


def form_of(penalty: Composite, target: int | None) -> tuple[Any, Any, Any]:
    """Each entry's terms as the rows of one array; then its group, and the groups' weights."""
    form = penalty.separable
    rows = [form.l1, form.l2, form.lower, form.upper]
    rows += [] if form.taper is None else [form.taper.start, form.taper.stop, form.taper.rate]
    if target is not None and form.l1.ndim == 2:
        rows = [row[:, target] for row in rows]
    groups = weights = None
    for block in penalty.blocks:
        assert isinstance(block.atom, Groups)
        groups, weights = block.atom.membership(form.l1.shape)
        weights = weights * float(block.strength)
    return np.array(rows, float).reshape(len(rows), -1), groups, weights
