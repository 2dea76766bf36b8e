"""The operators and functions of a formula, which give pandas' values but never overflow."""

import ast
from collections.abc import Callable
from typing import Any

import numpy as np

OPERATORS: dict[type, str] = {
    **{ast.Add: "add", ast.Sub: "subtract", ast.Mult: "multiply", ast.Div: "divide"},
    **{ast.Pow: "power", ast.FloorDiv: "floor_divide", ast.Mod: "mod"},
    **{ast.USub: "negative", ast.UAdd: "positive"},
    **{ast.Eq: "equal", ast.NotEq: "not_equal", ast.Lt: "less", ast.LtE: "less_equal"},
    **{ast.Gt: "greater", ast.GtE: "greater_equal"},
    **{ast.BitAnd: "bitwise_and", ast.BitOr: "bitwise_or", ast.BitXor: "bitwise_xor"},
    **{ast.Invert: "invert", ast.LShift: "left_shift", ast.RShift: "right_shift"},
}
_NUMPY = (
    "abs absolute arctan cbrt ceil clip cos exp exp2 expm1 floor log log10 log1p log2 logical_and "
    "logical_not logical_or maximum minimum sign sin sqrt square tan tanh where"
)


def exp10(x: Any) -> Any:
    return 10.0**x


BARE: dict[str, Callable[..., Any]] = {  # those that need no "np."
    **{name: getattr(np, name) for name in ("abs", "exp", "exp2", "log", "log10", "log2", "sqrt")},
    "exp10": exp10,
}
FUNCTIONS = BARE | {f"np.{k}": getattr(np, k) for k in (*_NUMPY.split(), *OPERATORS.values())}

ORDERINGS = np.less, np.less_equal, np.greater, np.greater_equal
EQUALITIES = np.equal, np.not_equal
_SELECTIONS = np.where, np.minimum, np.maximum, np.clip, np.abs, np.positive
_LOGICAL = np.logical_and, np.logical_or, np.logical_not
_BITWISE = np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.invert
_WHOLE: dict[Callable[..., Any], Callable[..., Any]] = {  # each, and its twin for floats
    **{each: each for each in (np.add, np.subtract, np.multiply, np.negative, np.square)},
    **{each: each for each in (np.power, np.floor_divide, np.mod)},
    np.left_shift: lambda x, places: x * 2.0**places,
    np.right_shift: lambda x, places: x / 2.0**places,
}
_SAFE = 2.0**62  # an estimate below this is that of a number which int64 holds


def apply(function: Callable[..., Any], *operands: Any, **options: Any) -> Any:
    """One of `FUNCTIONS` on arrays and scalars. Integers beyond int64 become Python's own.

    >>> apply(np.power, np.int8([100]), 2), apply(np.power, np.int8([100]), 10)
    (array([10000]), array([100000000000000000000], dtype=object))
    """
    values = [widened(each) for each in operands]
    if function in (*EQUALITIES, *ORDERINGS, *_LOGICAL):
        return function(*values, **options)
    if function in _BITWISE:
        return _bitwise(function, values)
    # In arithmetic, pandas lets a scalar take the precision of the column.
    values = [each.item() if isinstance(each, np.generic) else each for each in values]
    if function in _SELECTIONS:
        return function(*values, **options)
    kinds = {_kind(each) for each in values}
    if kinds == {"b"}:
        if function is np.multiply:
            return function(*values)
        _require_plain(function, values)
    if function in _WHOLE and "f" not in kinds and not options:
        return _whole(function, values)
    return _real(function, values, options)


def widened(values: Any) -> Any:
    """An array of integers as int64, or as Python's own where that cannot hold them."""
    if not isinstance(values, np.ndarray) or values.dtype.kind not in "iu":
        return values
    fits = values.dtype != np.uint64 or values.max(initial=0) < 2**63
    return values.astype(np.int64 if fits else object, copy=False)


def _kind(values: Any) -> str:
    """NumPy's letter for truth values, integers or floats."""
    array = np.asarray(values)
    if array.dtype == object:
        return "i" if all(isinstance(each, int) for each in array.flat) else "f"
    return array.dtype.kind if array.dtype.kind in "bf" else "i"


def _require_plain(function: Callable[..., Any], truths: list[Any]) -> None:
    """Refuse arithmetic on truth values where pandas' logic and counting disagree."""
    if function is np.add and np.logical_and(*truths).any():
        raise ValueError(
            "it adds truth values, which could mean either of them, as in pandas, or their count. "
            "Write a | b for either, or 1 * a + b for the count"
        )
    if function is np.negative:
        raise ValueError(
            "it negates truth values, which could mean their opposite, as in pandas, or −1. Write "
            "~a for the opposite, or -1 * a"
        )


def _bitwise(function: Callable[..., Any], values: list[Any]) -> Any:
    """Integers and truth values that had gaps are floats. Under ~ those count as truth values."""
    whole: type = bool if function is np.invert else np.int64
    given, values = values, [np.array(v).astype(whole) if _kind(v) == "f" else v for v in values]
    if not all(map(np.array_equal, given, values)):
        raise ValueError("&, |, ^ and ~ take truth values or integers, and no other numbers")
    result = function(*values)
    return result.astype(bool) if any(_kind(each) == "b" for each in values) else result


def _whole(function: Callable[..., Any], values: list[Any]) -> Any:
    floats = [np.asarray(each, float) for each in values]
    estimate = _WHOLE[function](*floats)
    if not np.isfinite(estimate).all() or (function is np.power and (floats[1] < 0).any()):
        return estimate
    fits = all(np.abs(each).max(initial=0) < _SAFE for each in (estimate, *floats))
    return function(*(np.asarray(each).astype(np.int64 if fits else object) for each in values))


def _real(function: Callable[..., Any], values: list[Any], options: dict[str, Any]) -> Any:
    """In the precision of the columns, unless the result is beyond its range."""
    if any(isinstance(each, np.ndarray) and each.dtype in ("f2", "f4") for each in values):
        own = [v.astype(float) if np.ndim(v) and v.dtype == object else v for v in values]
        try:
            with np.errstate(over="raise", under="raise"):
                return function(*own, **options)
        except FloatingPointError:
            pass
    return function(*(np.asarray(each, float) for each in values), **options)
