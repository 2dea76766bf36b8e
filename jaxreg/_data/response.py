"""Reading y and its weights, which go together: an entry of weight 0 may be missing."""

import itertools
import math
from typing import Any

import jax.numpy as jnp
import narwhals.stable.v2 as nw
import numpy as np
import scipy.sparse
from jax.experimental.sparse import JAXSparse

from jaxreg import losses
from jaxreg._core import checks
from jaxreg._core.arrays import lead, namespace
from jaxreg._core.labels import Names, by_name
from jaxreg._core.resources import require_room
from jaxreg._core.sparse import intact
from jaxreg._data.columns import Category, as_level, read_column
from jaxreg.losses._base import Response
from jaxreg.losses._classification import require_labels
from jaxreg.losses._cox import is_survival

_REMEDY = (
    "Drop those rows, or give them a sample_weight of 0; to leave out single targets, give "
    "sample_weight the shape of y"
)


def read_array(name: str, values: Any) -> Any:
    """Finite numbers, on the host unless they are traced."""
    array = checks.numeric(name, _dense(name, values))
    checks.finite(name, array, checks.column_names(values))
    return array if checks.is_traced(array) else np.asarray(array)


def in_order_of(name: str, values: Any, columns: Names) -> Any:
    """`read_array`, with the columns of a data frame in the order of those names."""
    array, names = read_array(name, values), checks.column_names(values)
    # A lone column serves every target, unless it bears the name of one.
    if names is None or names == (0,) or (len(names) == 1 and names[0] not in (columns or ())):
        return array
    return by_name(name, array, (None, names), (None, columns))


def check_rows(name: str, array: Any, rows: int, max_ndim: int) -> None:
    if not 1 <= array.ndim <= max_ndim or 0 in array.shape[1:]:
        wanted = "(rows,)" if max_ndim == 1 else "(rows,) or (rows, targets)"
        raise ValueError(f"{name} must have shape {wanted}, not {array.shape}")
    if array.shape[0] != rows:
        raise ValueError(f"{name} has {array.shape[0]} rows, but X has {rows}")


def read_response(
    y: Any, sample_weight: Any, loss: losses.Loss, rows: int, dtype: Any, classes: Names = None
) -> tuple[Response, Any]:
    """y as the loss encodes it, and weights of shape (rows,) or (rows, targets) that sum to 1.

    ``classes`` are those of a model that is already fitted.
    """
    if y is None:
        raise TypeError("y is required, and is None")
    if is_survival(y) and not isinstance(loss, losses.Cox):
        raise ValueError(f"y comes from jr.survival, so it needs loss='cox', not {loss}")
    if isinstance(loss, losses.Ordinal) and classes is None:
        classes = _ordered_levels(y, dtype)
    names, y, weights = checks.column_names(y), _dense("y", y), None
    if sample_weight is not None:
        weights = in_order_of("sample_weight", sample_weight, names)
        check_rows("sample_weight", weights, rows, max_ndim=2)
        checks.require("sample_weight", weights, weights >= 0, "≥ 0")
        y, weights = _without_gaps(y, weights)
    try:
        response = _read_labels(y, loss, classes) or loss._read(y, names, dtype)
    except ValueError as error:
        if "missing values" not in str(error) or not checks.missing("y", y)[1].any():
            raise
        fault = str(error).removesuffix(f". {checks.FILL_OR_DROP}")
        raise ValueError(f"{fault}. {_REMEDY}") from None
    if loss._is_joint and classes is None:  # a third spelling would be refused by a binary loss
        _require_spelt_alike(response.classes or ())
    y = response.y
    check_rows("y", y, rows, max_ndim=2)
    _check_domain(y, loss, names)
    if weights is not None and weights.ndim == 2:
        _check_by_target(weights, y, loss)
    if response.trials is not None:
        weights = response.trials if weights is None else weights * response.trials
    weights = np.full(rows, 1 / rows) if weights is None else _normalized(weights, names, dtype)
    if response.classes and checks.is_traced(y):
        y, is_readable = loss._read_traced(y, weights)  # type: ignore[attr-defined]
        weights = jnp.where(is_readable, weights, jnp.nan).astype(dtype)
    return Response(y, response.classes, response.trials), weights


def _ordered_levels(y: Any, dtype: Any) -> Names:
    """The levels of an ordered category, from the lowest up; None for any other y."""
    if isinstance(y, checks.NO_FRAMES):
        return None
    if type(y).__name__ in ("Categorical", "CategoricalIndex"):
        import pandas

        y = pandas.Series(y)
    column = nw.from_native(y, series_only=True, pass_through=True)
    category = read_column(column) if isinstance(column, nw.Series) else None
    if not (isinstance(category, Category) and category.is_ordered):
        return None
    if empty := list(itertools.compress(category.levels, category.counts() == 0)):
        raise ValueError(
            f"y has an empty category: no row has the level {checks.listing(empty)}, so its cut "
            "cannot be estimated. Drop it, as with y.cat.remove_unused_categories()"
        )
    require_labels(category.levels, len(category), dtype)
    return category.levels


def _read_labels(y: Any, loss: Any, classes: Names) -> Response | None:
    """Labels by a fitted model's classes, which new rows need not all have; None for other y."""
    if classes is None or not loss._predicts_labels or (loss._is_joint and np.ndim(y) == 2):
        return None
    _, found, codes = checks.labels("y", y)
    places = {label: place for place, label in enumerate(classes)}
    if isinstance(loss, losses.Ordinal):  # a category's levels may be intervals, kept as text
        found = tuple(label if label in places else as_level(label) for label in found)
    if not (unknown := [label for label in found if label not in places]):
        codes = np.array([places[label] for label in found])[codes]
        return Response(np.eye(len(classes))[codes] if loss._is_joint else 1.0 * codes, classes)
    may_be_shares = classes == (0, 1) and not loss._couples_rows
    if may_be_shares and all(isinstance(v, float) and 0 < v < 1 for v in unknown):
        return None  # proportions
    raise ValueError(
        f"y has labels that the model lacks: {checks.listing(unknown)}. Its classes are "
        f"{checks.listing(classes)}"
    )


def _require_spelt_alike(classes: tuple[Any, ...]) -> None:
    """Refuse classes that differ only in their spaces. Letter case may well tell two apart."""
    firsts: dict[tuple[str, ...], str] = {}
    for label in classes:
        words = tuple(label.split()) if isinstance(label, str) else ()
        if words and (first := firsts.setdefault(words, label)) != label:
            raise ValueError(
                f"y has classes that differ only in spaces, such as {first!r} and {label!r}. Write "
                "them alike, as with .str.strip(), or number them if they are different classes"
            )


def _dense(name: str, values: Any) -> Any:
    if type(values) is np.ndarray:
        return values
    if scipy.sparse.issparse(values):
        require_room(f"a dense {name}", math.prod(values.shape), values.dtype, "give fewer targets")
        return intact(name, values).toarray()
    return values.todense() if isinstance(values, JAXSparse) else values


def _without_gaps(y: Any, weights: Any) -> tuple[Any, Any]:
    """y, with its column's weightiest entry in place of each missing one of weight 0."""
    is_traced = checks.is_traced((y, weights))
    if is_survival(y) or (not is_traced and weights.all()):
        return y, weights
    array, is_gap = (y, y != y) if checks.is_traced(y) else checks.missing("y", y)
    has_gaps = checks.is_traced(is_gap) or is_gap.any()
    if not has_gaps or array.shape[: weights.ndim] != weights.shape:
        return y, weights
    xp: Any = jnp if is_traced else np
    counts = lead(weights, array)
    donors = xp.where(is_gap, -1, counts).argmax(axis=0, keepdims=True)
    if is_traced:  # an error cannot be raised, so a gap that counts makes the fit fail
        array = checks.numeric("y", y)
        is_lost = (is_gap & (counts > 0)).reshape(*weights.shape, -1).any(axis=-1)
        weights = jnp.where(is_lost, jnp.nan, weights)
    elif np.ma.isMaskedArray(y) or isinstance(y, list | tuple):
        array = np.where(is_gap, np.array(None), array) if (is_gap & (counts > 0)).any() else array
    is_filled = is_gap if is_traced else is_gap & (counts == 0)
    return xp.where(is_filled, xp.take_along_axis(array, donors, axis=0), array), weights


def _check_by_target(weights: Any, y: Any, loss: losses.Loss) -> None:
    if y.ndim == 1 or loss._is_joint or loss._couples_rows:
        raise ValueError(
            f"sample_weight must have shape (rows,), not {weights.shape}, since each row has one "
            "loss; only separate targets can have weights of their own"
        )
    if weights.shape != y.shape:
        raise ValueError(
            f"sample_weight must have shape {y.shape[:1]}, or {y.shape} as y has, "
            f"not {weights.shape}"
        )


def _normalized(weights: Any, names: Names, dtype: Any) -> Any:
    if namespace(weights) is jnp:  # NaN makes a negative weight fail, not mislead
        weights = jnp.where(weights >= 0, weights.astype(dtype), jnp.nan)
        return weights / weights.sum(axis=0)
    if not (is_used := weights.any(axis=0)).all():
        j = int(is_used.argmin())
        place = f" in column {names[j] if names else j!r}" * (weights.ndim == 2)
        raise ValueError(f"sample_weight must have a positive entry{place}, but all are 0")
    weights = weights.astype(np.float64) / weights.max(axis=0)
    if weights.ndim == 2 and (weights == weights[:, :1]).all():  # which the quickest backends take
        weights = weights[:, 0]
    return weights / weights.sum(axis=0)


def _check_domain(y: Any, loss: losses.Loss, names: Names) -> None:
    if names is None or y.ndim == 1:
        return loss._check(y)
    for j, name in enumerate(names):
        try:
            loss._check(y[:, j])
        except ValueError as error:
            raise ValueError(f"in column {name!r}, {error}") from None
    return None
