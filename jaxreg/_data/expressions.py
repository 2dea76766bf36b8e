"""What a factor of a formula is made of.

An expression is a tree of `Column` and `Call` nodes over plain constants. It calls only the
functions that are listed, so it is data, and can be stored and loaded safely. Any other
expression is `Code`, whose text comes only from a formula that the caller gives.
"""

import ast
import dataclasses
import functools
import importlib
import types
from typing import Any

from jaxreg._data.arithmetic import BARE, FUNCTIONS
from jaxreg._data.scope import rebound
from jaxreg._data.splines import SMOOTHS

# Formulaic's, which learn their knots and centres from the training rows.
TRANSFORMS = ("bs", "cr", "cs", "cc", "poly", "center", "scale", "standardize")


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
        if self.function not in (*FUNCTIONS, *TRANSFORMS, *SMOOTHS):
            raise KeyError(self.function)


@dataclasses.dataclass(frozen=True)
class Source:
    """Python text from the caller's formula, and the values that it takes from the caller."""

    factor: str  # as the formula spells it
    text: str
    # For each part of the text that uses no column, such as "rates" or "limits.cap", its value.
    scope: dict[str, Any] = dataclasses.field(compare=False)

    @functools.cached_property
    def root(self) -> ast.expr:
        return ast.parse(self.text, mode="eval").body

    @functools.cached_property
    def values(self) -> dict[str, Any]:
        """``scope``, in which the caller's functions read the data that they read at the fit."""
        return {name: rebound(name, value, self.scope) for name, value in self.scope.items()}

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


def is_smooth(expression: Any) -> bool:
    return isinstance(expression, Call) and expression.function in SMOOTHS


def built_in() -> dict[str, Any]:
    """The names that a formula knows without the caller's help."""
    return dict(formulaic().transforms.TRANSFORMS | BARE)


def formulaic() -> Any:
    try:
        return importlib.import_module("formulaic")
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("a formula needs formulaic: install 'jaxreg[formula]'") from error
