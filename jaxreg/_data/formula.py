"""Reading a formula. Formulaic splits it into terms, and each factor becomes an expression."""

import ast
import builtins
import re
from collections import ChainMap
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxreg._core import checks
from jaxreg._core.boundary import caller
from jaxreg._data.expressions import FUNCTIONS, TRANSFORMS, Call, Code, Column, Source, formulaic

_QUOTED = re.compile(r"""`([^`]*)`|\bQ\('([^']*)'\)|\bQ\("([^"]*)"\)|'[^']*'|"[^"]*\"""")
_PLAIN = str, int, float, list, tuple, range, np.ndarray, np.generic
_OPERATORS: dict[type, str] = {
    **{ast.Add: "add", ast.Sub: "subtract", ast.Mult: "multiply", ast.Div: "divide"},
    **{ast.Pow: "power", ast.FloorDiv: "floor_divide", ast.Mod: "mod"},
    **{ast.USub: "negative", ast.UAdd: "positive"},
    **{ast.Eq: "equal", ast.NotEq: "not_equal", ast.Lt: "less", ast.LtE: "less_equal"},
    **{ast.Gt: "greater", ast.GtE: "greater_equal"},
    **{ast.BitAnd: "logical_and", ast.BitOr: "logical_or", ast.Invert: "logical_not"},
}


class Variable(NamedTuple):
    """A factor of a formula, before it has seen the data."""

    expression: Any
    coding: dict[str, Any] | None = None  # the ``contrasts`` and ``levels`` of a C(...)


class Formula(NamedTuple):
    variables: dict[Any, Variable]
    terms: dict[Any, tuple[Any, ...]]  # the names of each term's factors
    has_intercept: bool
    responses: dict[str, Any]  # the expressions on the left of a ~


class _Unlisted(Exception):
    """An expression needs more than the listed functions."""


def read_formula(text: Any, names: tuple[Any, ...]) -> Formula:
    """The formula over a frame with these columns."""
    columns = {str(name): name for name in names}
    left, right = _sides(text, list(columns))
    factors = {f.expr: f for term in (*left, *right) for f in term.factors if term != "1"}
    variables = {name: _variable(factor, columns) for name, factor in factors.items()}
    named = [tuple(factor.expr for factor in term.factors) for term in right if term != "1"]
    if not named:
        raise ValueError(f"the formula {text!r} has no terms but the intercept")
    if any(len(term.factors) > 1 for term in left):
        raise ValueError("the left of a formula takes columns joined by +, and no interactions")
    responses = {f.expr: variables[f.expr].expression for term in left for f in term.factors}
    used = {name: variables[name] for term in named for name in term}
    return Formula(used, {":".join(t): t for t in named}, len(named) < len(right), responses)


def source_in(formula: Any, factor: str, columns: Mapping[str, Any]) -> Source:
    """The code of a stored factor, taken from the ``formula`` that the caller gave again."""
    for given in (each.expr for term in _sides(formula, [])[1] for each in term.factors):
        if given == factor:
            return _Python(given, columns).source()
    raise ValueError(f"formula must be the one that was fitted, which has the factor {factor}")


def _sides(text: Any, columns: list[str]) -> tuple[list[Any], list[Any]]:
    if not isinstance(text, str):
        raise TypeError(f"formula must be text, such as 'age + area', not {type(text).__name__}")
    library = formulaic()
    try:
        parsed = library.Formula(text, _context={"__formulaic_variables_available__": columns})
    except (library.errors.FormulaicError, SyntaxError) as error:
        reason = re.sub(r"\x1b\[[\d;]*m", "", str(error))  # without a terminal's colours
        raise ValueError(
            f"the formula cannot be read. Names with spaces or signs go in `backticks`. {reason}"
        ) from error
    left, right = getattr(parsed, "lhs", []), getattr(parsed, "rhs", parsed)
    if not isinstance(right, library.SimpleFormula) or isinstance(left, tuple):
        raise ValueError(f"the formula {text!r} has several parts; give one, with no |")
    return list(left), list(right)


def _variable(factor: Any, columns: Mapping[str, Any]) -> Variable:
    method = factor.eval_method.value
    if method == "literal":
        raise ValueError(f"the formula has the constant {factor.expr}; put arithmetic in I(...)")
    if method == "python":
        return _Python(factor.expr, columns).variable()
    if factor.expr not in columns:
        raise _unknown(factor.expr, columns)
    return Variable(Column(columns[factor.expr]))


def _unknown(name: str, columns: Mapping[str, Any]) -> ValueError:
    if name == "offset":
        return ValueError("a formula takes no offset; pass its values as offset=")
    return ValueError(
        f"the formula names {name!r}, but X has no such column. It has "
        f"{checks.listing(list(columns))}; names with spaces or signs go in `backticks`"
    )


class _Python:
    """A factor that is written in Python. A name in it is a column, or else the caller's."""

    def __init__(self, factor: str, columns: Mapping[str, Any]) -> None:
        self._factor, self._columns, self._quoted = factor, dict(columns), dict[str, str]()
        self._root = ast.parse(_QUOTED.sub(self._unquote, factor).strip(), mode="eval").body
        frame, _ = caller()
        self._scope = ChainMap(dict(frame.f_locals), frame.f_globals) if frame else ChainMap()
        self._coding: list[ast.keyword] | None = None
        match self._root:
            case ast.Call(ast.Name("C"), [inner, *contrasts], options) if len(contrasts) < 2:
                self._root = inner
                self._coding = [*options, *(ast.keyword("contrasts", v) for v in contrasts)]

    def _unquote(self, match: re.Match[str]) -> str:
        if match.lastindex is None:  # a string
            return match[0]
        name = f"_column_{len(self._quoted)}"
        self._quoted[name] = label = match[match.lastindex]
        self._columns |= {name: self._columns[label]} if label in self._columns else {}
        return name

    def variable(self) -> Variable:
        source, columns = self.source(), self._columns_in(self._root)
        if not columns:
            raise ValueError(f"{self._factor} in the formula uses no column of X")
        try:
            expression = self._tree(self._root)
        except _Unlisted:
            expression = Code(source, columns, {})
        if self._coding is None:
            return Variable(expression)
        coding = {str(option.arg): self._value(option.value) for option in self._coding}
        if unknown := coding.keys() - {"contrasts", "levels"}:
            raise ValueError(f"C takes contrasts and levels, but no {unknown.pop()}")
        return Variable(expression, coding)

    def source(self) -> Source:
        return Source(self._factor, ast.unparse(self._root), self._variables_in(self._root))

    def _columns_in(self, node: ast.expr) -> dict[str, Any]:
        called = {each.func for each in ast.walk(node) if isinstance(each, ast.Call)}
        names = (v.id for v in ast.walk(node) if isinstance(v, ast.Name) and v not in called)
        return {name: self._columns[name] for name in names if name in self._columns}

    def _variables_in(self, node: ast.expr) -> dict[str, Any]:
        """The caller's variables that ``node`` uses."""
        nodes, variables = list(ast.walk(node)), {}
        names = [each for each in nodes if isinstance(each, ast.Name)]
        known = {each.arg for each in nodes if isinstance(each, ast.arg)}
        known |= {each.id for each in names if isinstance(each.ctx, ast.Store)}
        known |= {*self._columns_in(node), *formulaic().transforms.TRANSFORMS}
        for name in (each.id for each in names if each.id not in known):
            if name in FUNCTIONS or name in self._scope:
                variables[name] = FUNCTIONS.get(name) or self._scope[name]
            elif any(isinstance(v, ast.Call) and ast.unparse(v.func) == name for v in nodes):
                if not hasattr(builtins, name):
                    raise _unknown(name, {}) if name == "offset" else _no_function(name)
            elif not hasattr(builtins, name):
                raise _unknown(self._quoted.get(name, name), self._columns)
        return variables

    def _value(self, node: ast.expr) -> Any:
        """The value of a part that uses no column, such as a list of knots."""
        scope = self._variables_in(node) | formulaic().transforms.TRANSFORMS
        return eval(ast.unparse(node), scope)

    def _tree(self, node: ast.expr, is_option: bool = False) -> Any:
        if not self._columns_in(node):
            value = self._value(node)
            array = np.asarray(value) if isinstance(value, _PLAIN) else np.array(None)
            if value is not None and (array.dtype == object or (array.ndim and not is_option)):
                raise _Unlisted
            return array.tolist()
        match node:
            case ast.Name(name):
                return Column(self._columns[name])
            case ast.Call(ast.Name("I"), [inner], []):
                return self._tree(inner)
            case ast.BinOp(left, operator, right) | ast.Compare(left, [operator], [right]):
                return self._call(f"np.{_OPERATORS.get(type(operator))}", [left, right], [])
            case ast.UnaryOp(sign, inner):
                return self._call(f"np.{_OPERATORS.get(type(sign))}", [inner], [])
            case ast.Call(function, arguments, options):
                return self._call(ast.unparse(function), arguments, options)
        raise _Unlisted

    def _call(self, function: str, arguments: list[ast.expr], options: list[ast.keyword]) -> Call:
        is_transform = function in TRANSFORMS
        is_spread = any(isinstance(each, ast.Starred) for each in arguments)
        if (
            not (is_transform or function in FUNCTIONS)
            or is_spread
            or not all(o.arg for o in options)
        ):
            raise _Unlisted
        values = tuple(self._tree(v, is_transform and k > 0) for k, v in enumerate(arguments))
        named = {str(option.arg): self._tree(option.value, is_transform) for option in options}
        return Call(function, values, named, {})


def _no_function(name: str) -> ValueError:
    return ValueError(
        f"the formula calls {name!r}, which is not defined. It has the splines bs, cr and cc, "
        "poly, center, scale, log, C for a category, I for arithmetic, and np for NumPy"
    )
