"""Running the code of a formula on pandas series, with the arithmetic of a stored expression."""

import ast
import copy
import functools
import operator
import types
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np

from jaxreg._data.arithmetic import FUNCTIONS, OPERATORS, apply, widened
from jaxreg._data.columns import Category, agree, read_column
from jaxreg._data.expressions import TRANSFORMS, Code, built_in, formulaic

_PYTHON = {  # the operator of each of NumPy's functions that has another name
    **{"subtract": "sub", "multiply": "mul", "divide": "truediv", "floor_divide": "floordiv"},
    **{"power": "pow", "negative": "neg", "positive": "pos", "equal": "eq", "not_equal": "ne"},
    **{"less": "lt", "less_equal": "le", "greater": "gt", "greater_equal": "ge"},
    **{"bitwise_and": "and_", "bitwise_or": "or_", "bitwise_xor": "xor"},
    **{"left_shift": "lshift", "right_shift": "rshift"},
}


class _Outcome(NamedTuple):
    values: Any  # None if it failed
    state: dict[str, Any]
    error: Exception | None = None

    def agrees(self, other: "_Outcome") -> bool:
        return not (self.error or other.error) and agree(self.values, other.values)


def run(code: Code, columns: Mapping[Any, Any], is_exact: bool) -> Any:
    """The value of ``code``. Unless ``is_exact``, it computes in the columns' own types."""
    given = {variable: columns[name] for variable, name in code.columns.items()}

    def attempt(integers: type | None, keeps_categories: bool = False) -> _Outcome:
        series = {k: _series(values, integers, keeps_categories) for k, values in given.items()}
        state = copy.deepcopy(code.state)
        try:
            return _Outcome(_Run(code, state, is_exact)(series), state)
        except Exception as error:  # the caller's code may raise anything
            return _Outcome(None, state, error)

    best = _without_overflow(attempt, given) if is_exact else attempt(None)
    # Plain labels let `map` give numbers, and `fillna` a new level. But they have no order.
    if is_exact and any(isinstance(v, Category) and v.is_declared for v in given.values()):
        declared = attempt(int, keeps_categories=True)
        best = best if declared.error or best.agrees(declared) else declared
    if best.error:
        raise best.error
    if not code.state:
        code.state.update(best.state)
    return best.values


def _without_overflow(attempt: Callable[[type], _Outcome], columns: Mapping[str, Any]) -> _Outcome:
    """Inside a function, int64 may wrap. Floats show that, and Python's integers settle it."""
    whole = attempt(int)
    integers = [v for v in columns.values() if isinstance(v, np.ndarray) and v.dtype.kind in "iu"]
    if not integers or whole.agrees(rounded := attempt(float)):
        return whole
    if not (exact := attempt(object)).error:
        return exact
    fits = all(np.abs(each, dtype=float).max() < 2**53 for each in integers)
    is_sound = fits and not rounded.error and not isinstance(whole.values, Category)
    return rounded if is_sound else whole


def _series(values: Any, integers: type | None, keeps_categories: bool) -> Any:
    import pandas  # which formulaic requires

    if isinstance(values, Category) and keeps_categories and values.is_declared:
        values = pandas.Categorical.from_codes(values.codes, values.levels, values.is_ordered)
    elif isinstance(values, Category):
        values = values.labels()
    elif integers and isinstance(values, np.ndarray) and values.dtype.kind in "iu":
        values = widened(values) if integers is int else values.astype(integers)
    return pandas.Series(values, copy=True)


class _Run:
    """One evaluation, through which each operator and call of the code passes."""

    def __init__(self, code: Code, state: dict[str, Any], is_exact: bool) -> None:
        self._source = code.source
        self._state = state
        self._is_exact = is_exact
        self._names = built_in() if is_exact else built_in() | formulaic().transforms.TRANSFORMS

    def __call__(self, series: dict[str, Any]) -> Any:
        source = self._source
        hooks = {"_call_": self._call, "_operate_": self._operate}
        names = self._names | series | hooks | {"_values_": self._names | source.values}
        return read_result(
            eval(_compiled(source.text, frozenset(source.scope), frozenset(self._names)), names)
        )

    def _call(self, text: str, function: Any, /, *arguments: Any, **options: Any) -> Any:
        if getattr(function, "__is_stateful_transform__", False):
            is_listed = any(function is self._names[name] for name in TRANSFORMS)
            if self._is_exact and is_listed and arguments and _numbers(arguments[0]) is not None:
                arguments = np.asarray(arguments[0], float), *arguments[1:]
            return function(*arguments, **options, _state=self._state.setdefault(text, {}))
        if any(function is each for each in FUNCTIONS.values()) and not options:
            return self._apply(function, function, arguments)
        return function(*arguments, **options)

    def _operate(self, name: str, *operands: Any) -> Any:
        otherwise = getattr(operator, _PYTHON.get(name, name))
        return self._apply(FUNCTIONS[f"np.{name}"], otherwise, operands)

    def _apply(
        self, function: Callable[..., Any], otherwise: Callable[..., Any], operands: tuple[Any, ...]
    ) -> Any:
        """`apply` on columns of numbers. Text, dates and the rest are left to pandas."""
        if not (self._is_exact and any(getattr(each, "ndim", 0) for each in operands)):
            return otherwise(*operands)
        numbers = [_numbers(each) for each in operands]
        series = [each for each in operands if nw.dependencies.is_pandas_series(each)]
        are_aligned = all(each.index.equals(series[0].index) for each in series)
        if any(each is None for each in numbers) or not are_aligned:
            return otherwise(*operands)
        result = apply(function, *numbers)
        is_series = series and function is not np.where
        return type(series[0])(result, series[0].index) if is_series else result


def _numbers(value: Any) -> Any:
    """A number as it is, a series or an array of numbers as an array, and otherwise None."""
    if isinstance(value, int | float | np.number | np.bool_):
        return None if isinstance(value, np.timedelta64) else value
    is_column = type(value) is np.ndarray or nw.dependencies.is_pandas_series(value)
    if not is_column or value.dtype.name == "category":
        return None
    array = np.asarray(value)
    if array.dtype == object and all(isinstance(each, bool) for each in array.flat):
        return array.astype(bool)
    are_whole = array.dtype == object and all(isinstance(each, int) for each in array.flat)
    return array if are_whole or array.dtype.kind in "biuf" else None


@functools.lru_cache(maxsize=256)
def _compiled(text: str, known: frozenset[str], functions: frozenset[str]) -> types.CodeType:
    """The text, with its ``known`` parts looked up, and its operators and calls sent to hooks."""

    def call(hook: str, first: str, *rest: ast.expr) -> ast.Call:
        return ast.Call(ast.Name(hook, ast.Load()), [ast.Constant(first), *rest], [])

    def value(key: str) -> ast.expr:
        return ast.Subscript(ast.Name("_values_", ast.Load()), ast.Constant(key), ast.Load())

    class Rewriter(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> ast.AST:
            written = ast.unparse(node) if isinstance(node, ast.expr) else ""
            if written in known and not isinstance(node, ast.Constant):
                return value(written)
            match node := self.generic_visit(node):
                case ast.Call(function, arguments, options):
                    if isinstance(function, ast.Name) and function.id in functions:
                        function = value(function.id)  # though a column may have its name
                    node = call("_call_", written, function, *arguments)
                    node.keywords = options
                case ast.BinOp(a, op, b) | ast.Compare(a, [op], [b]) if type(op) in OPERATORS:
                    node = call("_operate_", OPERATORS[type(op)], a, b)
                case ast.UnaryOp(sign, a) if type(sign) in OPERATORS:
                    node = call("_operate_", OPERATORS[type(sign)], a)
            return node

    tree = Rewriter().visit(ast.parse(text, mode="eval"))
    assert isinstance(tree, ast.Expression)
    return compile(ast.fix_missing_locations(tree), "<formula>", "eval")


def read_result(result: Any) -> Any:
    """What code returned, with a series or an array of labels read as a column of X would be."""
    import pandas  # which formulaic requires

    bare = getattr(result, "__wrapped__", result)
    is_labels = isinstance(bare, np.ndarray) and bare.ndim == 1 and bare.dtype.kind in "OUMm"
    if is_labels or isinstance(bare, list | pandas.Series | pandas.Categorical):
        result = read_column(nw.from_native(pandas.Series(bare), series_only=True))
        if result is None:
            raise ValueError("it gives neither numbers nor text")
    kind = getattr(getattr(result, "__formulaic_metadata__", None), "kind", None)
    return Category.of(bare) if kind and kind.value == "categorical" else result
