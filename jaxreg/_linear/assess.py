"""The score of a fitted model on given rows."""

from typing import Any

import numpy as np

from jaxreg import losses
from jaxreg._core import checks
from jaxreg._core.boundary import EXACT, under_transformation
from jaxreg._core.labels import compare_indexes, index_of
from jaxreg._core.resources import Resources
from jaxreg._core.workers import Workers
from jaxreg._data.columns import Frame
from jaxreg._data.dataset import Dataset, read_offset
from jaxreg._data.frames import new_rows
from jaxreg._data.response import in_order_of, read_response
from jaxreg._linear.fit import lone_job, solve_path
from jaxreg._linear.problem import step_limit
from jaxreg._linear.results import LinearResult
from jaxreg._linear.scores import Score, read_score
from jaxreg._native.survival import held_out_deviance
from jaxreg._penalties.penalty import as_penalty
from jaxreg.losses._classification import Classifier


def assess(model: LinearResult, X: Any, y: Any, score: Any, sample_weight: Any, offset: Any) -> Any:
    """`LinearResult.score`."""
    if under_transformation():
        raise TypeError("score cannot run under jit, grad or vmap; use linear_predictor there")
    rows = new_rows(X, model.feature_names, model._encoding, sample_weight)
    z = np.asarray(model.linear_predictor(rows, offset), float)
    axes = z.shape[: z.ndim - 1 - model._has_outputs]
    z = z.reshape(-1, *z.shape[len(axes) :])
    given = {"X": X, "y": y, "sample_weight": sample_weight, "offset": offset}
    compare_indexes({name: index_of(values) for name, values in given.items()})
    data = read_scored(model, z.shape[1:], y, sample_weight, offset)
    by_target, used = bool(data.outputs) and not model.loss._is_joint, data.weights > 0

    def measure(score: Any, z: np.ndarray) -> Any:
        chosen = read_score(score, data, [])
        if isinstance(model.loss, losses.Cox) and chosen == Score("deviance"):
            return held_out_deviance(model.loss, data.y, 0 * data.weights, data.weights, z)
        with np.errstate(all="ignore"):
            return chosen.of_rows(
                data, by_target, data.y[used], z[:, used], data.entry_weights[used]
            )

    score = _default(model.loss) if score is None else score
    if score == "deviance_explained":
        deviance, null = measure("deviance", z), measure("deviance", _null_predictor(data)[None])
        scores = np.where(null > 0, 1 - deviance / np.where(null > 0, null, 1), deviance == 0)
    else:
        scores = measure(score, z)
    return np.reshape(scores, axes + np.shape(scores)[1:])[()]


def _default(loss: losses.Loss) -> str:
    if isinstance(loss, losses.Cox):
        return "concordance"
    if isinstance(loss, Classifier) and loss._predicts_labels:
        return "accuracy"
    return "deviance_explained" if loss._is_built_in and type(loss) is not losses.Squared else "r2"


def read_scored(
    model: LinearResult, shape: tuple[int, ...], y: Any, sample_weight: Any, offset: Any
) -> Dataset:
    """The rows, with their labels and targets in the model's order."""
    loss, names, outputs = model.loss, checks.column_names(y), model._output_names
    if names and outputs and names != outputs:
        y = Frame(y, names, "y").select(outputs)
    if outputs and checks.column_names(sample_weight):
        sample_weight = in_order_of("sample_weight", sample_weight, outputs)
    response, weights = read_response(y, sample_weight, loss, shape[0], float, model._classes)
    y = np.asarray(response.y, float)
    if loss._shape_of_z(y) != shape:
        raise ValueError(f"y has shape {y.shape}, which does not fit predictions of shape {shape}")
    offset = np.broadcast_to(read_offset(offset, shape, outputs), shape)
    weights, by_target = (weights, None) if weights.ndim == 1 else (weights.mean(axis=1), weights)
    described = (
        None,
        model.target_names,
        model._classes,
        False,
        bool(offset.any()),
        dict[str, Any](),
    )
    return Dataset(np.zeros((len(y), 1)), y, offset, weights, loss, EXACT, *described, by_target)


def _null_predictor(data: Dataset) -> Any:
    """z of the model with only an intercept and the offset, fitted to these rows."""
    if data.loss._couples_rows:  # an intercept has no effect
        return data.offset
    with Workers() as workers:
        limits = None, step_limit(None, data.loss), Resources.of(), workers
        cells, _ = solve_path(lone_job(data, as_penalty(None), True, False, *limits), np.ones(1))
    return data.offset + cells.level[0]
