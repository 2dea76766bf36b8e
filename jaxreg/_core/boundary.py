"""The one place that decides precision, output type and warnings for every entry point."""

import contextlib
import contextvars
import dataclasses
import inspect
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state

from jaxreg._core import xla
from jaxreg._core.arrays import is_complex, is_key
from jaxreg._core.checks import is_traced, number
from jaxreg._core.module import PyTree
from jaxreg._core.status import ADVICE, ConvergenceWarning, Status

Tree = TypeVar("Tree")

WARNING_CLASS = contextvars.ContextVar[type[Warning]]("warning", default=ConvergenceWarning)

_ARRAYS = np.ndarray, np.generic, jax.Array
NO_CONTEXT = contextlib.nullcontext()
_PACKAGE = Path(__file__).parents[1]
with jax.core.eval_context():
    _UNTRACED = get_opaque_trace_state()


def under_transformation() -> bool:
    """Whether ``jit``, ``grad`` or ``vmap`` is at work, even on a value that is closed over."""
    return bool(get_opaque_trace_state() != _UNTRACED)


def _is_float(leaf: Any) -> bool:
    """Whether it is an array of floating-point numbers, real or complex."""
    if not isinstance(leaf, _ARRAYS):
        return False
    return getattr(leaf.dtype, "kind", None) == "f" or jnp.issubdtype(leaf.dtype, jnp.inexact)


def _is_numpy(leaf: Any) -> bool:
    """Whether it is as NumPy would return it, which is as a scalar if it has no axes."""
    return leaf.ndim > 0 if isinstance(leaf, np.ndarray) else isinstance(leaf, np.generic)


def _to_numpy(leaf: Any) -> Any:
    if isinstance(leaf, jax.Array) and not is_key(leaf):
        leaf = np.array(leaf)
    return leaf[()] if isinstance(leaf, np.ndarray) and not leaf.ndim else leaf


def _to_jax(leaf: Any) -> Any:
    return jnp.asarray(leaf) if isinstance(leaf, _ARRAYS) else leaf


@dataclasses.dataclass(frozen=True)
class Boundary:
    """How one call treats its input and output.

    NumPy input is computed in its own precision, whatever JAX's settings, and gives NumPy.
    JAX input follows JAX's settings and gives JAX arrays. A traced call has no side effects.
    """

    dtype: np.dtype[Any]
    on_host: bool
    traced: bool
    device: Any = None  # of the JAX arrays that were given, if they are on one

    @classmethod
    def of(cls, decisive: PyTree, others: PyTree = None) -> "Boundary":
        """Take the precision from ``decisive``, and the output type from ``others`` too."""
        arrays = jax.tree.leaves(decisive)
        sizes = [v.dtype.itemsize // (1 + is_complex(v)) for v in arrays if _is_float(v)]
        widest = cls.widest(arrays + jax.tree.leaves(others))
        return widest.in_float32() if max(sizes, default=8) <= 4 else widest

    @classmethod
    def widest(cls, arguments: Iterable[Any]) -> "Boundary":
        """Take the output type from ``arguments``, with the most precision that it allows."""
        traced = under_transformation()
        given = [each for each in arguments if isinstance(each, jax.Array)]
        if not (traced or given):
            return EXACT
        devices = (
            () if traced else {d for leaf in given if not is_traced(leaf) for d in leaf.devices()}
        )
        device = next(iter(devices)) if len(devices) == 1 else None
        return cls(jax.dtypes.canonicalize_dtype(EXACT.dtype), False, traced, device)

    def in_float32(self) -> "Boundary":
        return Boundary(np.dtype(np.float32), self.on_host, self.traced, self.device)

    @contextlib.contextmanager
    def computing(self) -> Iterator[None]:
        """Begin work that needs XLA, and set its precision for this thread alone."""
        xla.enter(may_forget=not self.traced)
        needs_x64 = not self.traced and self.dtype == np.float64
        # A CPU multiplies in full precision anyway, and "highest" stops it from vectorizing sums.
        # But a traced program may be exported for a GPU, which would round float32 to TF32.
        may_round = jax.default_backend() != "cpu" or (self.traced and self.dtype == np.float32)
        precision = "highest" if may_round else "default"
        with (
            jax.enable_x64(True) if needs_x64 else NO_CONTEXT,
            jax.default_matmul_precision(precision),
        ):
            yield

    def cast(self, tree: Tree) -> Tree:
        """Give all floating-point leaves one precision, so that new numbers never recompile."""
        cast: Tree = jax.tree.map(self._cast, tree)
        return cast

    def _cast(self, leaf: Any) -> Any:
        if isinstance(leaf, float):
            return np.asarray(leaf, self.dtype)
        if is_traced(leaf) and _is_float(leaf):
            return jax.lax.convert_element_type(leaf, self._type_of(leaf))
        return self._as_float(leaf) if isinstance(leaf, complex) or _is_float(leaf) else leaf

    def as_floats(self, tree: Tree) -> Tree:
        """Like `cast`, but integers and booleans become floats too."""
        cast: Tree = jax.tree.map(self._as_float, tree)
        return cast

    def _as_float(self, leaf: Any) -> Any:
        return (jnp if isinstance(leaf, jax.Array) else np).asarray(leaf, self._type_of(leaf))

    def _type_of(self, leaf: Any) -> np.dtype[Any]:
        return np.promote_types(self.dtype, np.complex64) if is_complex(leaf) else self.dtype

    def tolerance(self, tol: Any, float64: float, float32: float) -> Any:
        """The checked tolerance, or the default for this precision."""
        default = float64 if self.dtype == EXACT.dtype else float32
        return self._cast(default if tol is None else number("tol", tol))

    def export(self, tree: Tree) -> Tree:
        """Convert the arrays of a result to the type that the caller gave."""
        if self.on_host and all(map(_is_numpy, jax.tree.leaves(tree))):
            return tree
        with jax.default_device(self.device) if self.device else NO_CONTEXT:
            exported: Tree = jax.tree.map(_to_numpy if self.on_host else _to_jax, tree)
        return exported

    def report(self, what: str, status: Any, residual: Any, tol: Any) -> None:
        """Warn about solves that did not converge, and say why."""
        if self.traced or not np.count_nonzero(status := np.asarray(status)):
            return
        failed = (status != Status.CONVERGED) & (status != Status.STOPPED_EARLY)
        if tol == 0:  # the caller asked for the whole budget to be spent
            failed &= (status != Status.MAX_STEPS) & (status != Status.STALLED)
        if not failed.any():
            return
        causes = ". Also, ".join(ADVICE[Status(code)] for code in np.unique(status[failed]))
        share = f" in {failed.sum()} of {failed.size} fits" if failed.size > 1 else ""
        worst = np.asarray(residual)[failed].max()
        warn(f"{what} did not converge{share} (residual {worst:.1e}, tol {tol:.1e}): {causes}.")


EXACT = Boundary(np.dtype(np.float64), on_host=True, traced=False)


def caller() -> tuple[FrameType | None, int]:
    """The first frame outside this package, and how many lie between it and this function."""
    frame, level = inspect.currentframe(), 0
    while frame is not None and Path(frame.f_code.co_filename).is_relative_to(_PACKAGE):
        frame, level = frame.f_back, level + 1
    return frame, level


def warn(message: str, category: type[Warning] | None = None) -> None:
    """Issue a warning, by default of convergence, at the first frame outside this package."""
    warnings.warn(message, category or WARNING_CLASS.get(), stacklevel=caller()[1])
