"""What a run notes at each step: its history, the best point so far, and a progress bar."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg._core.arrays import select
from jaxreg._core.module import Module, PyTree, static
from jaxreg._solvers.problem import PackedProblem, call_with, scalar

_bars: dict[int, Any] = {}  # a program knows its bar by number, so a new bar compiles nothing
_numbers = itertools.count()


class History(Module):
    """The objective, ‖params‖ and the residual at the start (index 0) and after each step.

    ``monitor`` has the values of the function of that name, if there was one. Under a JAX
    transformation each series has ``max_steps + 1`` entries, NaN after the last step.
    """

    objective: Any
    norm: Any
    residual: Any
    monitor: Any = None

    def _first(self, steps: Any) -> "History":
        first: History = jax.tree.map(lambda series: np.asarray(series)[: int(steps) + 1], self)
        return first


class Best(NamedTuple):
    """Where the monitor was lowest."""

    score: Array
    steps: Array
    x: Array
    state: PyTree


class Watch(Module):
    log_length: int = static(default=0)
    monitor: Callable[..., Any] | None = None
    patience: Any = None
    bar: Any = None

    def observe(self, problem: PackedProblem, x: Array, state: PyTree) -> PyTree:
        """The monitor's values."""
        if self.monitor is None:
            return None
        seen = call_with(self.monitor, problem.layout.unpack(x), state=state)
        if self.patience is not None:
            seen = scalar("with patience, monitor", seen)
        return jax.tree.map(lambda leaf: jnp.asarray(leaf, x.dtype), seen)

    def better(
        self, best: Best | None, seen: PyTree, steps: Array, x: Array, state: PyTree
    ) -> Best | None:
        if self.patience is None:
            return None
        new = Best(jnp.where(jnp.isnan(seen), jnp.inf, seen), steps, x, state)
        return new if best is None else select(new.score < best.score, new, best)

    def is_patient(self, best: Best | None, steps: Array) -> Any:
        return True if best is None else steps - best.steps < self.patience

    def tick(self) -> None:
        if self.bar is not None:
            jax.debug.callback(_advance, self.bar)


def _advance(number: Any) -> None:
    _bars[int(number)].update()


@contextlib.contextmanager
def progress_bar(is_wanted: bool, steps: Any) -> Iterator[Any]:
    """The number of a bar for `Watch`, or None."""
    if not is_wanted:
        yield None
        return
    from tqdm.auto import tqdm  # its import is slow, and warns in a bare notebook

    number = next(_numbers)
    with tqdm(total=int(steps), unit="step") as _bars[number]:
        try:
            yield np.int32(number)
        finally:
            jax.effects_barrier()
            del _bars[number]
