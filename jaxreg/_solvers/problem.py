"""What a solver sees of a problem."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxreg._core.arrays import Layout, conform, flat, is_complex
from jaxreg._core.module import Module, PyTree, as_pytree, static
from jaxreg._penalties.composite import resolve
from jaxreg._penalties.penalty import Penalty, as_penalty, is_smooth
from jaxreg._solvers.entry import LossFunction, enter


class Point(NamedTuple):
    """Packed parameters, with the value and gradient of the objective's smooth part."""

    x: Array
    value: Array
    gradient: Array
    multipliers: Any = None  # of the terms that have no exact prox
    state: PyTree = None  # the model's, after this evaluation


class Problem(Module):
    """loss(params, data) + penalty(params), as a `Solver` sees it: a smooth part f, and a prox.

    f is the loss and the smooth terms of the penalty, and `prox` is that of the other terms. An
    `l2` term that stands beside those goes with them, where their prox stays exact.

    ``rows`` is an array of indices into the first axis of every leaf of ``data``. With it, the
    loss sees only those rows.

    >>> loss = lambda w, rows: jnp.mean((w - rows) ** 2) / 2
    >>> problem = jr.Problem(loss, np.array([2.0, 4.0]), jr.l1())
    >>> w = np.zeros(1)
    >>> print(problem.value(w), problem.grad(w), problem.grad(w, np.array([0])), problem.n_rows)
    5.0 [-3.] [-2.] 2
    >>> print(problem.prox(w - 0.5 * problem.grad(w), 0.5))
    [1.]
    """

    loss: LossFunction
    data: PyTree = None
    penalty: Any = None

    def __post_init__(self) -> None:
        if not callable(self.loss):
            raise TypeError(f"loss must be a function loss(params, data), not {self.loss!r}")
        object.__setattr__(self, "loss", as_pytree(self.loss))
        object.__setattr__(self, "penalty", as_penalty(self.penalty))

    @property
    def n_rows(self) -> int:
        """The length of the first axis, which all the leaves of ``data`` must share."""
        shapes = [jnp.shape(leaf) for leaf in jax.tree.leaves(self.data)]
        lengths = {shape[0] if shape else 0 for shape in shapes}
        if len(lengths) != 1 or 0 in lengths:
            raise ValueError(
                f"the leaves of data must share a first axis of rows, but they have shapes {shapes}"
            )
        return int(lengths.pop())

    def value(self, params: PyTree, rows: Any = None) -> Any:
        """f(params), a scalar."""
        return self.value_and_grad(params, rows)[0]

    def grad(self, params: PyTree, rows: Any = None) -> PyTree:
        """∇f(params), shaped like ``params``. If they are complex, it is ∂f/∂re + i·∂f/∂im."""
        return self.value_and_grad(params, rows)[1]

    def value_and_grad(self, params: PyTree, rows: Any = None) -> tuple[Any, PyTree]:
        """Both, for the price of the gradient."""

        def evaluate(packed: PackedProblem, params: PyTree) -> tuple[Array, PyTree]:
            point = packed.on(rows).point_of(params)
            return point.value, Layout.of(params).unpack(point.gradient)

        both: tuple[Any, PyTree] = self._apply(evaluate, params)
        return both

    def penalty_value(self, params: PyTree) -> Any:
        """The part of the penalty that `prox` handles. With f, it makes up the objective."""
        return self._apply(lambda packed, params: packed.rough_value(flat(params)), params)

    def prox(self, params: PyTree, step: Any) -> PyTree:
        """argminₓ ‖x − params‖²/(2·step) + `penalty_value` (x), for one number ``step``."""
        if jnp.shape(step) != ():
            raise ValueError(f"prox takes one step size, not an array of shape {jnp.shape(step)}")

        def shrink(packed: PackedProblem, params: PyTree) -> PyTree:
            x = flat(params)
            return Layout.of(params).unpack(packed.shrink(x, jnp.asarray(step, x.dtype)))

        return self._apply(shrink, params)

    def without_penalty(self) -> "Problem":
        """The loss alone, for a method that handles all of ``penalty`` by itself."""
        return self._replace(penalty=Penalty())

    def _apply(self, function: Callable[["PackedProblem", PyTree], Any], params: PyTree) -> Any:
        boundary, params, data = enter(params, self.data)
        with boundary.computing():
            params, data = jax.tree.map(jnp.asarray, (params, data))
            loss, penalty = boundary.cast((UserLoss(self.loss), self.penalty))
            return boundary.export(function(PackedProblem.of(loss, params, data, penalty), params))


class UserLoss(Module):
    """A user's loss, called with a key and a state if there are any."""

    function: Callable[..., Any]
    has_aux: bool = static(default=False)

    def __call__(
        self, params: PyTree, data: PyTree, key: Any = None, state: PyTree = None
    ) -> tuple[Array, PyTree, PyTree]:
        """The value, the auxiliary output and the next state."""
        value, aux = call_with(self.function, params, data, key=key, state=state), None
        if self.has_aux and state is not None:
            value, both = _pair(value, "(value, (aux, state))")
            aux, following = _pair(both, "(value, (aux, state))")
        elif self.has_aux:
            value, aux = _pair(value, "(value, aux)")
        elif state is not None:
            value, following = _pair(value, "(value, state)")
        if state is not None:
            state = conform("the state that loss returns", following, state)
        return scalar("loss", value), aux, state


def call_with(function: Callable[..., Any], *arguments: Any, **optional: Any) -> Any:
    """Add the ``optional`` arguments that are not None: by name if it has them, else in order."""
    given = {name: value for name, value in optional.items() if value is not None}
    if given and given.keys() <= inspect.signature(function).parameters.keys():
        return function(*arguments, **given)
    return function(*arguments, *given.values())


def scalar(name: str, value: Any) -> Array:
    """What the user's function ``name`` returned, which must be one number."""
    if not jax.tree_util.all_leaves([value]):
        hint = "; with more to return, pass has_aux=True" if name == "loss" else ""
        raise TypeError(f"{name} must return a scalar, not a {type(value).__name__}{hint}")
    if jnp.shape(value) != ():
        raise ValueError(f"{name} must return a scalar, not shape {jnp.shape(value)}; average it")
    if is_complex(value):
        raise TypeError(
            f"{name} must return a real number, not a complex one; for a complex residual r, "
            "the sum of squares is jnp.vdot(r, r).real"
        )
    return jnp.asarray(value)


def _pair(returned: Any, form: str) -> tuple[Any, Any]:
    if not (isinstance(returned, tuple | list) and len(returned) == 2):
        raise TypeError(f"with these has_aux and state, loss must return {form}")
    return returned[0], returned[1]


class PackedProblem(Problem):
    """A problem whose penalty is resolved for parameters of one layout.

    Its public methods take the parameters as a tree or packed, and the others only packed.
    """

    loss: UserLoss
    composite: Any = None  # a `Composite`, or what acts like one
    layout: Any = None
    key: Any = None
    state: PyTree = None
    known: tuple[PyTree, Point] | None = None  # parameters that have been evaluated already
    is_smooth: bool = static(default=False)  # if so, f has all of the penalty

    def __post_init__(self) -> None:
        pass

    @classmethod
    def of(
        cls,
        loss: UserLoss,
        params: PyTree,
        data: PyTree,
        penalty: Penalty,
        key: Any = None,
        state: PyTree = None,
    ) -> Self:
        composite, layout = resolve(penalty._terms, params), Layout.of(params)
        return cls(loss, data, penalty, composite, layout, key, state, None, is_smooth(penalty))

    @property
    def is_fixed(self) -> bool:
        """Whether the objective is the same at every step."""
        return self.key is None and self.state is None

    def without_penalty(self) -> Problem:
        if self.penalty is None:
            raise ValueError("this solver needs the penalty as a whole; use it with jr.minimize")
        return self._replace(penalty=Penalty(), composite=None, known=None, is_smooth=True)

    def on(self, rows: Any) -> Self:
        """The problem of some rows, or of all for None."""
        if rows is None:
            return self
        rows = jnp.atleast_1d(jnp.asarray(rows))
        batch = self._replace(data=self.take(rows), known=None)
        return batch.drawn(rows[0], self.state)

    def take(self, rows: Array) -> PyTree:
        _ = self.n_rows  # it refuses data that has no rows
        return jax.tree.map(lambda leaf: leaf[rows], self.data)

    def drawn(self, count: Any, state: PyTree) -> Self:
        """With the model in ``state``, and the key's draw number ``count``."""
        key = None if self.key is None else jax.random.fold_in(self.key, count)
        return self._replace(key=key, state=state)

    def evaluate(self, x: Array) -> tuple[Array, tuple[PyTree, PyTree]]:
        """f(x), with the loss's auxiliary output and next state."""
        value, aux, state = self.loss(self.layout.unpack(x), self.data, self.key, self.state)
        value = value.astype(x.dtype)
        if self.composite is not None:
            value += self.composite.smooth_value(x)
            value += self.composite.ridge_value(x) if self.is_smooth else 0
        return value, (aux, state)

    def smooth(self, x: Array) -> Array:
        return self.evaluate(x)[0]

    def at(self, x: Array) -> Point:
        point: Point = _at(self._replace(known=None), x)
        return point

    def point_of(self, params: PyTree) -> Point:
        """`at`, which costs nothing for the very arrays that a step was handed."""
        leaves = jax.tree.leaves(params)
        if self.known and list(map(id, leaves)) == list(map(id, jax.tree.leaves(self.known[0]))):
            return self.known[1]
        return self.at(flat(params))

    def rough_value(self, x: Array) -> Array:
        value: Array = jnp.zeros((), x.dtype) if self.is_smooth else self.composite.value(x)
        return value

    def objective(self, point: Point) -> Array:
        return point.value + self.rough_value(point.x)

    def shrink(self, x: Array, steps: Array) -> Array:
        """The prox, for one step size or for per-entry steps."""
        return x if self.is_smooth else self.composite.prox(x, steps)

    def _apply(self, function: Callable[["PackedProblem", PyTree], Any], params: PyTree) -> Any:
        found = Layout.of(params)
        is_packed = found.is_lone and found.shapes == (self.layout.packed_shape,)
        if not is_packed and vars(found) != vars(self.layout):
            raise ValueError(
                f"params must be shaped like the start, {self.layout.structure} with the shapes "
                f"{self.layout.shapes}, not {found.structure} with {found.shapes}"
            )
        return function(self, params)


@jax.jit  # so that the loss is traced once, however many places evaluate it
def _at(problem: PackedProblem, x: Array) -> Point:
    (value, (_, state)), gradient = jax.value_and_grad(problem.evaluate, has_aux=True)(x)
    return Point(x, value, gradient, state=state)
