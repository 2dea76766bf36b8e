"""What a solver sees of a problem, and what a solver provides."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Protocol

import jax
from jax import Array

from jaxreg._core.checks import number
from jaxreg._core.module import Module, as_pytree
from jaxreg._penalties.penalty import Penalty


class Point(NamedTuple):
    """Packed parameters, with the value and gradient of the objective's smooth part."""

    x: Array
    value: Array
    gradient: Array


class Proximable(Protocol):
    """A penalty over packed parameters; see `Composite`."""

    def value(self, x: Array) -> Array: ...

    def smooth_value(self, x: Array) -> Array: ...

    def ridge_value(self, x: Array) -> Array: ...

    def prox(self, x: Array, steps: Array) -> Array: ...

    def project(self, x: Array) -> Array: ...

    def safe_steps(self, steps: Array) -> Array: ...


@dataclasses.dataclass(frozen=True)
class Problem:
    """loss + penalty over packed parameters."""

    loss: Callable[[Array, Array | None], Array]  # the mean over some rows, or all for None
    penalty: Proximable
    count_rows: Callable[[], int]
    is_smooth: bool  # if so, all of the penalty counts as smooth and no prox is taken

    def smooth(self, x: Array, rows: Array | None = None) -> Array:
        value = self.loss(x, rows) + self.penalty.smooth_value(x)
        return value + self.penalty.ridge_value(x) if self.is_smooth else value

    def at(self, x: Array) -> Point:
        return Point(x, *jax.value_and_grad(self.smooth)(x))

    def objective(self, point: Point) -> Array:
        return point.value if self.is_smooth else point.value + self.penalty.value(point.x)

    def prox(self, x: Array, step: Array) -> Array:
        return x if self.is_smooth else self.penalty.prox(x, step)


class Solver(Module):
    """An immutable description of a method. One loop runs them all."""

    _takes_prox: ClassVar[bool] = True
    _is_blind: ClassVar[bool] = False  # whether `_step` neither reads nor gives value and gradient

    def _check(self, penalty: Penalty) -> None:
        """Refuse a penalty that this method cannot handle."""
        rough = [term.atom for term in penalty._terms if not term.atom.is_smooth]
        if rough and not self._takes_prox:
            only_sets = all(atom.is_constraint for atom in rough)
            remedy = "ProjectedGradient" if only_sets else "ProximalGradient"
            raise ValueError(
                f"{type(self).__name__} needs a smooth penalty, and {rough[0].name} is not; "
                f"use solver=jr.{remedy}()"
            )

    def _budget(self) -> Any:
        """The default for ``max_steps``."""
        return 10_000

    def _init(self, problem: Problem, point: Point) -> Any:
        """What the method remembers between steps."""
        raise NotImplementedError

    def _step(self, problem: Problem, point: Point, memory: Any, count: Array) -> tuple[Point, Any]:
        raise NotImplementedError


def checked_step_size(step_size: Any) -> Any:
    """A positive number or a schedule, as a pytree."""
    if callable(step_size):
        return as_pytree(step_size)
    return number("step_size", step_size, positive=True)


def step_size_at(step_size: Any, count: Array, like: Array) -> Array:
    """The size of step number ``count``, from 0."""
    return jax.numpy.asarray(step_size(count) if callable(step_size) else step_size, like.dtype)
