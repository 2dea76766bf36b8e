"""A loss that a user wrote: its mistakes, its derivatives on the host, and where to start it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg._core.arrays import namespace
from jaxreg._core.boundary import EXACT, under_transformation
from jaxreg._core.callbacks import by_blocks
from jaxreg.losses._base import Loss
from jaxreg.losses._kinked import Kinked

_PROBED_ROWS = 512
_MOST_SEARCHED = 4  # outputs. Where there are more, they tend to be all of one kind


def derivatives_on_host(loss: Loss, y: np.ndarray, z: np.ndarray) -> np.ndarray:
    """The loss, its gradient and its Hessian, flattened and stacked, with the rows last.

    The arguments have the rows last too. Unless the loss is joint, they are vectors.
    """
    return on_rows(_derivatives, loss, y, z)


def on_rows(program: Callable[..., Any], loss: Loss, y: np.ndarray, z: np.ndarray) -> np.ndarray:
    """`by_blocks`, with no padding for a loss that would print it."""
    return by_blocks(program, loss, y, z, not loss._has_effects(y.shape[:-1], z.shape[:-1]))


@jax.jit
def _derivatives(loss: Loss, y: Array, z: Array) -> Array:
    parts = loss._derivatives(y.T, z.T)
    return jnp.concatenate([part.reshape(len(part), -1).T for part in parts])


def check_own(loss: Loss, y: Any, outputs: tuple[int, ...]) -> None:
    """Name what is wrong with the code of a loss, for a ``y`` and a z of shape (rows, *outputs)."""
    if loss._couples_rows or (isinstance(loss, Kinked) and loss._overrides("__call__")):
        raise TypeError(
            f"{type(loss).__name__} cannot be fitted: the {loss._built_in_as} loss has a solver of "
            "its own, which would ignore what a subclass overrides. For a smooth loss of one row, "
            "subclass jr.losses.Loss"
        )
    shapes = (y.shape[1:], outputs) if loss._is_joint else ((), ())
    with contextlib.nullcontext() if under_transformation() else EXACT.computing():
        _call_on_row.eval_shape(loss, *(jax.ShapeDtypeStruct(each, y.dtype) for each in shapes))
    if loss.outputs is None or under_transformation():
        return
    for output in range(outputs[0]):
        if all(_ignores(loss, rows, outputs[0], output) for rows in (y[:_PROBED_ROWS], y)):
            raise ValueError(
                f"{type(loss).__name__} has outputs = {outputs[0]}, but does not depend on "
                f"z[{output}] in any row"
            )


@jax.jit
def _call_on_row(loss: Loss, y: Array, z: Array) -> None:
    with _naming(loss, y, z):
        loss(y, z)
        # JAX clamps an index that is out of range, and NumPy does not.
        for arguments in [(np.ones(y.shape), z), (y, np.ones(z.shape))] if z.ndim else ():
            try:
                with np.errstate(all="ignore"):
                    loss(*arguments)
            except (IndexError, TypeError, AttributeError) as error:
                if "out of bounds" in str(error):
                    raise
    loss._rows(y, z)


@contextlib.contextmanager
def _naming(loss: Loss, y: Array, z: Array) -> Iterator[None]:
    name = repr(loss).partition("(")[0]
    try:
        yield
    except (IndexError, TypeError, ValueError) as error:
        if z.ndim:
            raise ValueError(
                f"{name}(y, z) fails on a row, where y has shape {y.shape} and z has shape "
                f"{z.shape}, since outputs = {len(z)}: {error}"
            ) from error
        if isinstance(error, IndexError) or "0-d" in str(error):
            raise ValueError(
                f"{name}(y, z) fails on a row, where y and z are scalars: {error}. For a vector z "
                "or a y of several columns, set outputs in a subclass of jr.losses.Loss"
            ) from error
        raise


def _ignores(loss: Loss, y: np.ndarray, outputs: int, output: int) -> bool:
    def values(entry: float) -> Any:
        z = np.linspace(0.5, 1, outputs)
        z[output] = entry
        return derivatives_on_host(loss, y.T, np.broadcast_to(z[:, None], (outputs, len(y))))[0]

    usual = values(0.75)
    return all(np.array_equal(usual, values(entry)) for entry in (np.nan, -1e6, 1e6))


def first_intercepts(mean_losses: Callable[[Any], Any], y: Any, weights: Any, shift: Any) -> Any:
    """Intercepts at which to start a loss with ``outputs``, whatever those stand for.

    They are the best of some locations and scales of y. No two are alike, since a loss that is
    symmetric in its outputs, as a mixture's is, has a saddle there.

    Args:
        mean_losses: the mean loss at each row of a matrix of intercepts.
        shift: the mean offset of each output.
    """
    xp, k = namespace(y, weights, shift), len(shift)
    columns = y.reshape(len(y), -1)
    columns = columns[:, np.arange(k) % columns.shape[1]]
    mean = weights @ columns
    spread = xp.sqrt(weights @ (columns - mean) ** 2)
    apart = xp.asarray((np.arange(k) - (k - 1) / 2) / k, shift.dtype)
    plain = [0 * mean, 1 + 0 * mean, xp.log(mean), xp.log(spread), 2 * xp.log(spread)]
    scaled = [mean + spread * apart, spread * (1 + apart), spread**2 * (1 + apart)]
    guesses = xp.concatenate([xp.stack(plain) + apart, xp.stack(scaled)]) - shift
    guesses = xp.where(xp.isfinite(guesses), guesses, guesses[0])

    def best_of(trials: Any) -> Any:
        values = mean_losses(trials)
        return trials[xp.where(xp.isfinite(values), values, np.inf).argmin()]

    best = best_of(guesses)
    for output in range(k if 1 < k <= _MOST_SEARCHED else 0):
        best = best_of(xp.where(np.arange(k) == output, guesses, best))
    return best
