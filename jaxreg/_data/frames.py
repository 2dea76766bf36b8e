"""From a data frame, with or without a formula, to the matrix that a model is fitted on."""

import dataclasses
from typing import Any

import numpy as np
import scipy.sparse

from jaxreg._core import checks
from jaxreg._core.labels import Names, index_of
from jaxreg._core.module import record
from jaxreg._core.resources import require_room
from jaxreg._core.sparse import intact
from jaxreg._data.columns import Frame
from jaxreg._data.encoding import Encoding
from jaxreg._data.expressions import Column, columns_of
from jaxreg._data.formula import Formula, Variable, read_formula
from jaxreg._data.learning import learn, response
from jaxreg._data.linear_operator import wrap_operator


@record
class ModelMatrix:
    """X as numbers, and what is known of where they came from. It can stand for X in any call."""

    values: Any
    names: Names = None
    index: Any = None
    encoding: Encoding | None = None
    stand_ins: tuple[int, ...] = ()  # rows of weight 0 that hold another row's values


def encode(
    X: Any,
    y: Any,
    formula: Any,
    fit_intercept: bool = True,
    sample_weight: Any = None,
    *,
    identifiable: bool = False,
    dense: bool = False,
) -> tuple[Any, Any, bool]:
    """X, y and ``fit_intercept``, as a formula makes them.

    Levels, knots and scales are learnt from the rows of positive weight. ``identifiable`` drops a
    reference level and the unused levels of each category, even with no formula, and one column of
    a spline that spans the intercept.
    ``dense`` keeps a frame with many levels from becoming a sparse matrix.
    """
    if formula is not None:
        if (names := checks.column_names(X)) is None:
            raise TypeError(
                f"a formula names columns, so X must be a data frame, not {type(X).__name__}"
            )
        frame, parsed = Frame(X, names), read_formula(formula, names)
        fit_intercept = fit_intercept and parsed.has_intercept
        parsed = parsed._replace(has_intercept=fit_intercept)
        used = _used_rows(sample_weight, frame)
        X = _learnt(frame, parsed, formula, used, identifiable)
        y = response(frame, parsed, used, y)
    elif identifiable or dense:
        X = model_matrix(X, sample_weight, fit_intercept, identifiable)
    if dense and X.encoding and scipy.sparse.issparse(X.values):
        remedy = "use jr.fit or jr.path, which keep it sparse"
        require_room("a dense encoded X", np.prod(X.values.shape), float, remedy)
        X = dataclasses.replace(X, values=X.values.toarray())
    return X, y, fit_intercept


def model_matrix(
    X: Any, sample_weight: Any = None, has_intercept: bool = True, identifiable: bool = False
) -> ModelMatrix:
    """Any X, with the categories of a data frame encoded."""
    if isinstance(X, ModelMatrix):
        return X
    if (names := checks.column_names(X)) is None:
        return ModelMatrix(wrap_operator(X))
    if has_sparse_columns(X):
        return ModelMatrix(X, names, index_of(X))
    frame = Frame(X, names)
    if not frame.has_categories():
        return ModelMatrix(frame.matrix(), names, index_of(X))
    variables = {name: Variable(Column(name)) for name in names}
    plain = Formula(variables, {name: (name,) for name in names}, has_intercept, {})
    return _learnt(frame, plain, None, _used_rows(sample_weight, frame), identifiable)


def has_sparse_columns(X: Any) -> bool:
    """Whether X is a pandas frame, all of whose columns are sparse."""
    return hasattr(getattr(X, "sparse", None), "to_coo") and X.ndim == 2


def new_rows(
    X: Any, names: Names, encoding: Encoding | None, sample_weight: Any = None
) -> ModelMatrix:
    """The matrix of new rows, for a model with these coefficients. Columns are found by name."""
    if isinstance(X, ModelMatrix):
        return X
    given, index = checks.column_names(X), index_of(X)
    X = X if given else wrap_operator(X)
    if encoding is None:
        is_as_fitted = given is None or names is None or given == names
        values = X if is_as_fitted else Frame(X, given or ()).select(names or ())
        return ModelMatrix(values, given if is_as_fitted else names, index)
    if given is None:
        used = [name for factor in encoding.factors for name in columns_of(factor.expression)]
        raise TypeError(
            "this model encodes the columns of a data frame, so X must be a data frame with "
            f"{checks.listing(list(dict.fromkeys(used)))}, not {type(X).__name__}"
        )
    frame = _with_rows(Frame(X, given))
    matrix = encoding.encode(frame, _used_rows(sample_weight, frame))
    return ModelMatrix(matrix, names, index, encoding)


def _used_rows(sample_weight: Any, frame: Frame) -> np.ndarray | None:
    """The rows of positive weight; None if all are, or if the weights are traced or unsound."""
    if sample_weight is None or checks.is_traced(sample_weight):
        return None
    if scipy.sparse.issparse(sample_weight):
        sample_weight = intact("sample_weight", sample_weight).toarray()
    weights = checks.numeric("sample_weight", sample_weight)
    if not frame.rows or weights.shape[:1] != (frame.rows,):
        return None
    used = np.flatnonzero(np.asarray(weights).reshape(frame.rows, -1).any(axis=1))
    return used if 0 < len(used) < frame.rows else None


def _with_rows(frame: Frame) -> Frame:
    if not frame.rows:
        raise ValueError(f"X has no rows: shape {0, len(frame.names)}")
    return frame


def _learnt(
    frame: Frame, formula: Formula, text: str | None, used: np.ndarray | None, identifiable: bool
) -> ModelMatrix:
    encoding, matrix, stand_ins = learn(_with_rows(frame), formula, text, used, identifiable)
    return ModelMatrix(matrix, tuple(encoding.columns), index_of(frame.native), encoding, stand_ins)
