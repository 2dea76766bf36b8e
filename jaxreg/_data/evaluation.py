"""The value of a formula's expression on some columns."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxreg._data.arithmetic import EQUALITIES, FUNCTIONS, ORDERINGS, apply
from jaxreg._data.columns import Category, as_level, as_numbers
from jaxreg._data.expressions import Call, Code, Column, formulaic
from jaxreg._data.running import run
from jaxreg._data.splines import SMOOTHS, smooth_columns


def compute(name: Any, expression: Any, columns: Mapping[Any, Any], is_exact: bool = True) -> Any:
    """An array, a `Category`, or whatever a transform or the caller's code returns.

    Unless ``is_exact``, a stored expression computes in float64 throughout, and code in its
    columns' own types. Files that record no kinds of columns were fitted so.
    """
    if isinstance(expression, Column):
        return columns[expression.name]
    try:
        with np.errstate(all="ignore"):
            return _evaluate(expression, columns, is_exact)
    except (ValueError, TypeError, AttributeError, LookupError, ArithmeticError) as error:
        reason = str(error)
        if "extrapolation" in reason and "beyond" in reason:
            reason = (
                "some values lie beyond the spline's bounds, which are by default those of the "
                "training rows. Fit with extrapolation='clip' or 'extend' among its arguments, or "
                "with a wider lower_bound and upper_bound"
            )
        raise ValueError(f"{name} cannot be computed: {reason}") from error


def _evaluate(expression: Any, columns: Mapping[Any, Any], is_exact: bool) -> Any:
    match expression:
        case Column(name):
            return columns[name]
        case Code():
            return run(expression, columns, is_exact)
        case Call():
            return _call(expression, columns, is_exact)
    return expression


def _call(call: Call, columns: Mapping[Any, Any], is_exact: bool) -> Any:
    function = FUNCTIONS.get(call.function)
    parts = (*call.arguments, *call.options.values())
    values = [_evaluate(each, columns, is_exact) for each in parts]
    if is_exact and function in ORDERINGS and (ranks := _ranks(values)):
        values = ranks
    for k, (part, value) in enumerate(zip(parts, values, strict=True)):
        if isinstance(value, Category):
            name = getattr(part, "name", call.function)
            values[k] = value.labels() if function in EQUALITIES else as_numbers(name, value)
        is_column = isinstance(part, Column | Call) and isinstance(values[k], np.ndarray)
        is_labels = isinstance(value, Category) and function in EQUALITIES
        if is_column and not is_labels and not (is_exact and function):
            values[k] = np.asarray(values[k], float)
    count = len(call.arguments)
    named = dict(zip(call.options, values[count:], strict=True))
    if call.function in SMOOTHS:
        return smooth_columns(call.function, values[:count], named, call.state)
    if function is None:
        transform = formulaic().transforms.TRANSFORMS[call.function]
        return transform(*values[:count], **named, _state=call.state)
    if not is_exact:
        return function(*values[:count], **named)
    result = np.asarray(apply(function, *values[:count], **named))
    return Category.of(result) if result.dtype.kind == "U" else result


def _ranks(values: list[Any]) -> list[Any] | None:
    """The sides of a comparison as places among the levels of an ordered category, if they are."""
    levels = next((v.levels for v in values if isinstance(v, Category) and v.is_ordered), None)
    if levels is None:
        return None
    ranks: list[Any] = []
    for value in values:
        if isinstance(value, Category) and value.is_ordered and value.levels == levels:
            ranks.append(value.codes)
        elif np.isscalar(value) and as_level(value) in levels:
            ranks.append(levels.index(as_level(value)))
        elif isinstance(value, str):
            raise ValueError(f"{value!r} is none of the ordered levels that it is compared with")
        else:
            return None
    return ranks
