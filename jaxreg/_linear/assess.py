"""The score of a fitted model on given rows."""

import dataclasses
from typing import Any

import numpy as np

from jaxreg import losses
from jaxreg._core import checks
from jaxreg._core.arrays import lead
from jaxreg._core.boundary import EXACT
from jaxreg._core.labels import Names
from jaxreg._data.columns import Frame
from jaxreg._data.dataset import Dataset, read_offset
from jaxreg._data.response import in_order_of, read_response
from jaxreg._linear.engines import solve_lone
from jaxreg._linear.problem import Settings
from jaxreg._linear.scores import Score, read_score
from jaxreg._linear.theta import at_theta, joint_theta
from jaxreg._native.ordinal import best_cuts
from jaxreg._native.survival import held_out_deviance
from jaxreg._penalties.penalty import Penalty
from jaxreg.losses._classification import Classifier
from jaxreg.losses._ordinal import above_cuts


def assess(data: Dataset, z: np.ndarray, score: Any, cuts: Any = None) -> Any:
    """`LinearResult.score`, from z of shape (..., rows[, outputs])."""
    axes = z.shape[: z.ndim - data.offset.ndim]
    z = z.reshape(-1, *data.offset.shape)
    if cuts is not None:
        z = above_cuts(z, np.asarray(cuts, float).reshape(len(z), -1))
    score = _default(data.loss) if score is None else score
    if score == "deviance_explained":
        deviance = _measure(data, "deviance", z)
        null = _null_deviance(data)
        scores = np.where(null > 0, 1 - deviance / np.where(null > 0, null, 1), deviance == 0)
    else:
        scores = _measure(data, score, z)
    return np.reshape(scores, axes + np.shape(scores)[1:])[()]


def _measure(data: Dataset, score: Any, z: np.ndarray) -> Any:
    chosen = read_score(score, data, [])
    if isinstance(data.loss, losses.Cox) and chosen == Score("deviance"):
        return held_out_deviance(data.loss, data.y, 0 * data.weights, data.weights, z)
    by_target = bool(data.outputs) and not data.loss._is_joint
    used = data.weights > 0
    with np.errstate(all="ignore"):
        return chosen.of_rows(data, by_target, data.y[used], z[:, used], data.entry_weights[used])


def _default(loss: losses.Loss) -> str:
    if isinstance(loss, losses.Cox):
        return "concordance"
    if isinstance(loss, Classifier) and loss._predicts_labels:
        return "accuracy"
    return "deviance_explained" if loss._is_built_in and type(loss) is not losses.Squared else "r2"


def read_scored(
    loss: losses.Loss,
    outputs: Names,
    shape: tuple[int, ...],
    y: Any,
    sample_weight: Any,
    offset: Any,
    classes: Names,
) -> Dataset:
    """The rows, with their labels and targets in a model's order. Its z has this ``shape``."""
    names = checks.column_names(y)
    if names and outputs and names != outputs:
        y = Frame(y, names, "y").select(outputs)
    if outputs and checks.column_names(sample_weight):
        sample_weight = in_order_of("sample_weight", sample_weight, outputs)
    response, weights = read_response(y, sample_weight, loss, shape[0], float, classes)
    y = np.asarray(response.y, float)
    if loss._shape_of_z(y) != shape:
        raise ValueError(f"y has shape {y.shape}, which does not fit predictions of shape {shape}")
    offset = np.broadcast_to(read_offset(offset, shape, outputs), shape)
    return Dataset(
        X=np.zeros((len(y), 1)),
        y=y,
        offset=offset,
        weights=weights if weights.ndim == 1 else weights.mean(axis=1),
        loss=loss,
        boundary=EXACT,
        classes=classes,
        has_offset=bool(offset.any()),
        target_weights=None if weights.ndim == 1 else weights,
    )


def _null_deviance(data: Dataset) -> Any:
    """A negative binomial's null model has its own θ, so that it is one baseline for every θ."""
    if isinstance(data.loss, losses.Ordinal):
        return _ordinal_null_deviance(data)
    if isinstance(data.loss, losses.NegativeBinomial) and data.loss._is_built_in:
        if data.outputs:
            weights = np.broadcast_to(lead(data.entry_weights, data.y), data.y.shape)
            targets = dataclasses.replace(data, target_weights=weights).by_target()
            return np.stack([_null_deviance(each) for each in targets], axis=-1)
        if data.y[data.weights > 0].any():
            data = at_theta(data, joint_theta(data, Penalty(), Settings()))
    return _measure(data, "deviance", _null_predictor(data)[None])


def _ordinal_null_deviance(data: Dataset) -> Any:
    """With cuts only between the levels that these rows have."""
    used = data.weights > 0
    y = np.unique(data.y[used], return_inverse=True)[1]
    if not y.any():
        return np.zeros(1)
    z = data.offset[None, used]
    weights = data.weights[used]
    return data.loss.deviance(y, above_cuts(z, best_cuts(y, weights, z))) @ weights


def _null_predictor(data: Dataset) -> Any:
    """z of the model with only an intercept and the offset, fitted to these rows."""
    if data.loss._couples_rows:  # an intercept has no effect
        return data.offset
    return data.offset + solve_lone(data, Penalty(), Settings()).cells.level[0]
