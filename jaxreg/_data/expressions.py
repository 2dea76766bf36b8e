"""How a factor of a formula is computed from a frame's columns.

An expression is a tree of `Column` and `Call` nodes over plain constants. It calls only the
functions that are listed here, so it is data, and can be stored and loaded safely. Any other
expression is `Code`, whose text comes only from a formula that the caller gives.
"""

import dataclasses
import importlib
import types
from collections.abc import Callable, Mapping
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from jaxreg._data.columns import Category, read_column

# Formulaic's, which learn their knots and centres from the training rows.
TRANSFORMS = ("bs", "cr", "cs", "cc", "poly", "center", "scale", "standardize")
_NUMPY = (
    "abs absolute add arctan cbrt ceil clip cos divide equal exp exp2 expm1 floor floor_divide "
    "greater greater_equal less less_equal log log10 log1p log2 logical_and logical_not logical_or "
    "maximum minimum mod multiply negative not_equal positive power sign sin sqrt square subtract "
    "tan tanh where"
)
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{f"np.{name}": getattr(np, name) for name in _NUMPY.split()},
    **{name: getattr(np, name) for name in ("abs", "exp", "exp2", "log", "log10", "log2", "sqrt")},
    "exp10": lambda x: 10.0**x,
}


@dataclasses.dataclass(frozen=True)
class Column:
    name: Any


@dataclasses.dataclass(frozen=True)
class Call:
    function: str
    arguments: tuple[Any, ...]
    options: dict[str, Any]
    state: dict[str, Any]  # what a transform learnt, which its first evaluation fills in

    def __post_init__(self) -> None:
        if self.function not in FUNCTIONS and self.function not in TRANSFORMS:
            raise KeyError(self.function)


@dataclasses.dataclass(frozen=True)
class Source:
    """Python text from the caller's formula, and the caller's variables that it uses."""

    factor: str  # as the formula spells it
    text: str
    scope: dict[str, Any] = dataclasses.field(compare=False)

    def __reduce__(self) -> tuple[Any, ...]:
        """Modules cannot be pickled, so they go by name."""
        modules = {k: v.__name__ for k, v in self.scope.items() if isinstance(v, types.ModuleType)}
        others = {k: v for k, v in self.scope.items() if k not in modules}
        return _with_modules, (self.factor, self.text, others, modules)


def _with_modules(factor: str, text: str, scope: dict[str, Any], modules: dict[str, str]) -> Source:
    return Source(factor, text, scope | {k: importlib.import_module(v) for k, v in modules.items()})


@dataclasses.dataclass(frozen=True)
class Code:
    source: Source
    columns: dict[str, Any]  # for each variable of the text that is a column, that column's name
    state: dict[str, Any]


def columns_of(expression: Any) -> list[Any]:
    """The names of the columns that an expression reads."""
    match expression:
        case Column(name):
            return [name]
        case Code(_, columns):
            return list(columns.values())
        case Call(_, arguments, options):
            return [name for each in (*arguments, *options.values()) for name in columns_of(each)]
    return []


def evaluate(expression: Any, columns: Mapping[Any, Any]) -> Any:
    """An array, a `Category`, or whatever a transform or the caller's code returns."""
    match expression:
        case Column(name):
            return columns[name]
        case Call(function, arguments, options, state):
            compares = function in ("np.equal", "np.not_equal")
            values = [_operand(each, columns, compares) for each in arguments]
            named = {key: _operand(each, columns, False) for key, each in options.items()}
            if function in FUNCTIONS:
                return FUNCTIONS[function](*values, **named)
            return formulaic().transforms.TRANSFORMS[function](*values, **named, _state=state)
        case Code(source, variables, state):
            return _run(source, {key: columns[name] for key, name in variables.items()}, state)
    return expression


def _operand(expression: Any, columns: Mapping[Any, Any], compares: bool) -> Any:
    values = evaluate(expression, columns)
    if isinstance(values, Category):
        return values.labels() if compares else as_numbers(expression.name, values)
    is_column = isinstance(values, np.ndarray) and isinstance(expression, Column | Call)
    return np.asarray(values, float) if is_column else values  # integers could overflow


def as_numbers(name: Any, values: Category) -> np.ndarray:
    """The values of a category whose levels are numbers."""
    if texts := [level for level in values.levels if isinstance(level, str)]:
        raise ValueError(
            f"column {name!r} must hold numbers, but it has text, such as {texts[0]!r}; convert it"
        )
    return np.array([*values.levels, np.nan], float).take(values.codes)


def _run(source: Source, columns: dict[str, Any], state: dict[str, Any]) -> Any:
    library = formulaic()
    import pandas  # which formulaic requires

    series = {
        k: pandas.Series(v.labels() if isinstance(v, Category) else v) for k, v in columns.items()
    }
    scope = source.scope | library.transforms.TRANSFORMS | series
    result = library.utils.stateful_transforms.stateful_eval(source.text, scope, None, state, None)
    bare = getattr(result, "__wrapped__", result)
    is_labels = isinstance(bare, np.ndarray) and bare.ndim == 1 and bare.dtype.kind in "OU"
    if is_labels or isinstance(bare, pandas.Series | pandas.Categorical):
        result = read_column(nw.from_native(pandas.Series(bare), series_only=True))
        if result is None:
            raise ValueError("it gives neither numbers nor text")
    kind = getattr(getattr(result, "__formulaic_metadata__", None), "kind", None)
    return Category.of(bare) if kind and kind.value == "categorical" else result


def formulaic() -> Any:
    try:
        return importlib.import_module("formulaic")
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("a formula needs formulaic: install 'jaxreg[formula]'") from error
