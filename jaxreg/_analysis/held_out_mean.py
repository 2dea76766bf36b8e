"""The mean held-out deviance, as a differentiable function of a penalty's hyperparameters."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg._analysis.search import LogSpace, Visit, descend, flatten
from jaxreg._core.boundary import Boundary
from jaxreg._core.labels import Columns, Names
from jaxreg._core.module import Module, PyTree, as_pytree, static
from jaxreg._core.resources import Resources, require_room
from jaxreg._core.workers import Workers
from jaxreg._data.dataset import Dataset
from jaxreg._data.encoding import Encoding
from jaxreg._data.folds import Split
from jaxreg._linear.problem import Settings, make_job, match_columns
from jaxreg._linear.scores import Score, fold_weights
from jaxreg._newton.traced import Program, solve_program
from jaxreg._penalties.names import match
from jaxreg._penalties.penalty import Penalty, as_penalty


def descend_on_folds(
    data: Dataset,
    penalty: Callable[[PyTree], Penalty],
    settings: Settings,
    splits: list[Split],
    space: LogSpace,
    tol: float,
    max_steps: int,
) -> list[Visit]:
    require_room("the folds' weights", 2 * len(splits) * len(data.y), float, "use fewer folds")
    settings = dataclasses.replace(settings, resources=Resources.of().for_jax())
    boundary = data.boundary
    with boundary.computing(), Workers() as workers:
        first = match_columns(data, as_penalty(penalty(space.params(space.start))))
        job = make_job(data, [first], settings, workers, splits=splits)
        job = dataclasses.replace(job, score=Score("deviance").as_pure(boundary.cast(data.loss)))
        weights = fold_weights(data, splits, by_target=False)
        held_out = _HeldOutMean(
            penalty=as_pytree(penalty),
            names=data.coef_names,
            encoding=data.encoding,
            shape=(data.X.shape[1], *data.outputs),
            program=Program.of(job, by_gram=False),
            shares=weights / weights.sum(),
        )
        held_out = jax.device_put(boundary.cast(held_out))

        def evaluate(logs: np.ndarray) -> tuple[float, np.ndarray]:
            value, slopes = _value_and_gradient(space.params(logs), held_out)
            return float(value), flatten(slopes) * np.exp(logs)

        return descend(evaluate, space.start, space.lower, space.upper, tol, max_steps)


class _HeldOutMean(Module):
    """The mean held-out deviance, as a pure function of the hyperparameters."""

    penalty: Callable[[PyTree], Penalty]
    names: tuple[Columns | None, Names] = static()  # along the axes of the coefficients
    encoding: Encoding | None = static()  # which tells apart smooths of one name
    shape: tuple[int, ...] = static()
    program: Program  # of the folds
    shares: Array  # of the held-out weight

    def __call__(self, params: PyTree) -> Array:
        matched = match(self.penalty(params), self.names, self.shape)
        penalty = Boundary(self.shares.dtype, on_host=False, traced=True).cast(matched)
        found = solve_program(
            self.program._replace(penalty=penalty), jnp.ones_like(self.shares[:1])
        )
        return jnp.mean(self.shares @ found.scores[:, 0])


_value_and_gradient = jax.jit(jax.value_and_grad(lambda params, held_out: held_out(params)))
