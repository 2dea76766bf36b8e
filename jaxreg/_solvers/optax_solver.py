"""Any optax transformation as a solver."""

from typing import Any

import optax

from jaxreg._core import checks
from jaxreg._core.module import PyTree, static
from jaxreg._penalties.penalty import Penalty, is_smooth
from jaxreg._solvers.problem import Problem
from jaxreg._solvers.solver import Solver, as_key, checked_count, searched_value

_EPOCHS = 100  # the default, with batches


class Optax(Solver):
    """params ← params + the update that an optax transformation makes of the gradient.

    A smooth penalty joins the gradient. For any other, ``tx`` must be a function that takes the
    penalty and gives a transformation that handles it, such as `proximal_adam`. That
    transformation gets the gradient of the loss alone.

    Args:
        tx: a transformation, or such a function. One that searches along a line, such as
            ``optax.lbfgs()``, gets the values that it needs. Each new object compiles anew.
        batch_size: rows per update; by default all of them. A last, shorter batch is used too.
        epochs: passes over the data: by default 100 with a ``batch_size``, and else 10,000. One
            epoch is one of ``Solution.steps``.
        key: a JAX key or an integer seed that shuffles each epoch; None keeps the rows in order.

    >>> loss = lambda w, target: jnp.sum((w - target) ** 2) / 2
    >>> solver = jr.Optax(lambda penalty: jr.proximal_sgd(0.5, penalty))
    >>> target = np.array([3.0, 0.5])
    >>> jr.minimize(loss, np.zeros(2), target, penalty=jr.l1(), solver=solver).params.round(6)
    array([2., 0.])
    """

    tx: Any = static()
    batch_size: int | None = static(default=None)
    epochs: Any = None
    key: Any = None

    def __post_init__(self) -> None:
        if not (callable(self.tx) or hasattr(self.tx, "update")):
            raise TypeError(
                "tx must be an optax transformation, such as optax.adam(0.01), or a function from "
                f"a penalty to one, not {self.tx!r}"
            )
        if self.batch_size is not None:
            object.__setattr__(self, "batch_size", checks.count("batch_size", self.batch_size))
        if self.epochs is not None:
            object.__setattr__(self, "epochs", checked_count("epochs", self.epochs))
        object.__setattr__(self, "key", as_key(self.key))

    def default_steps(self) -> Any:
        if self.epochs is not None:
            return self.epochs
        return _EPOCHS if self.batch_size else super().default_steps()

    def minibatches(self) -> tuple[int | None, Any]:
        return self.batch_size, self.key

    def check_penalty(self, penalty: Penalty) -> None:
        if not (callable(self.tx) or is_smooth(penalty)):
            raise ValueError(
                f"{penalty} is not smooth, so Optax needs tx as a function of the penalty, such as "
                "lambda penalty: jr.proximal_adam(0.01, penalty)"
            )

    def init(self, problem: Problem, params: PyTree) -> PyTree:
        return self._parts(problem)[0].init(params)

    def step(self, problem: Problem, params: PyTree, state: PyTree) -> tuple[PyTree, PyTree]:
        tx, problem = self._parts(problem)
        value, gradient = problem.value_and_grad(params)
        updates, state = tx.update(
            gradient, state, params, value=value, grad=gradient, value_fn=searched_value(problem)
        )
        return optax.apply_updates(params, updates), state

    def _parts(self, problem: Problem) -> tuple[Any, Problem]:
        """The transformation, and the problem whose gradient it takes."""
        if not callable(self.tx):
            return optax.with_extra_args_support(self.tx), problem
        bare = problem.without_penalty()
        return optax.with_extra_args_support(self.tx(problem.penalty)), bare
