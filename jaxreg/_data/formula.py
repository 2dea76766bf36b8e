"""Reading a formula. Formulaic splits it into terms, and each factor becomes an expression."""

import ast
import builtins
import itertools
import re
import types
from collections import ChainMap
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxreg._core import checks
from jaxreg._core.boundary import caller
from jaxreg._data.arithmetic import FUNCTIONS, OPERATORS
from jaxreg._data.expressions import (
    TRANSFORMS,
    Call,
    Code,
    Column,
    Source,
    built_in,
    columns_of,
    formulaic,
)
from jaxreg._data.scope import frozen, is_data
from jaxreg._data.splines import SMOOTHS

_QUOTED = re.compile(r"""`([^`]*)`|\bQ\('([^']*)'\)|\bQ\("([^"]*)"\)|'[^']*'|"[^"]*\"""")
_PLAIN = str, int, float, list, tuple, range, np.ndarray, np.generic
_ALIASES = {"1": "_column_one_", ".": "_column_dot_"}  # else the intercept, and all the columns


class Variable(NamedTuple):
    """A factor of a formula, before it has seen the data."""

    expression: Any
    coding: dict[str, Any] | None = None  # the ``contrasts`` and ``levels`` of a C(...)
    by: "_Piece | None" = None  # the factor that multiplies a smooth


class Formula(NamedTuple):
    variables: dict[Any, Variable]
    terms: dict[Any, tuple[Any, ...]]  # the names of each term's factors
    has_intercept: bool
    responses: dict[str, Any]  # the expressions on the left of a ~


class _Piece(NamedTuple):
    text: str
    method: str  # formulaic's: "lookup", "python" or "literal"


_Term = tuple[_Piece, ...]


class _Unlisted(Exception):
    """An expression needs more than the listed functions."""


def read_formula(text: Any, names: tuple[Any, ...]) -> Formula:
    """The formula over a frame with these columns."""
    columns = {str(name): name for name in names}
    if len(columns) < len(set(names)):
        raise ValueError("a formula cannot tell apart columns whose names are alike as text")
    left, right, has_intercept = _sides(text, list(columns))
    if any(len(term) > 1 for term in left):
        raise ValueError("the left of a formula takes columns joined by +, and no interactions")
    responses = {term[0].text: _variable(term[0], columns).expression for term in left}
    if responses:  # so that the dot leaves out what they read
        read = {str(name) for each in responses.values() for name in columns_of(each)}
        _, right, _ = _sides(text, [name for name in columns if name not in read])
    variables = {f.text: _variable(f, columns) for f in dict.fromkeys(itertools.chain(*right))}
    for token in formulaic().parser.algos.tokenize(text):  # a misspelt "- id" would remove nothing
        if token.kind.value == "name" and token.token not in (*columns, "."):
            raise _unknown(token.token, columns)
    if not right:
        raise ValueError(f"the formula {text!r} has no terms but the intercept")
    named = [tuple(factor.text for factor in term) for term in right]
    by = {name: variable.by for name, variable in variables.items() if variable.by}
    variables |= {factor.text: _variable(factor, columns) for factor in by.values()}
    terms = {
        ":".join(term): tuple(dict.fromkeys([*term, *(by[f].text for f in term if f in by)]))
        for term in named
    }
    if len(terms) < len(named):
        raise ValueError("a column of X has the name of an interaction in the formula; rename it")
    return Formula(variables, terms, has_intercept, responses)


def source_in(
    formula: Any, factor: str, columns: Mapping[str, Any], stored: Mapping[str, Any]
) -> Source:
    """The code of a stored factor, taken from the ``formula`` that the caller gave again.

    The ``stored`` values of the caller's variables win over those that they have now.
    """
    if any(each.text == factor for term in _sides(formula, [])[1] for each in term):
        return _Python(factor, columns).source(stored)
    raise ValueError(f"formula must be the one that was fitted, which has the factor {factor}")


def _sides(text: Any, columns: list[str]) -> tuple[list[_Term], list[_Term], bool]:
    """The terms on the left and on the right, and whether there is an intercept."""
    if not isinstance(text, str):
        raise TypeError(f"formula must be text, such as 'age + area', not {type(text).__name__}")
    library = formulaic()
    aliased = _QUOTED.sub(lambda m: f"`{_ALIASES[m[1]]}`" if m[1] in _ALIASES else m[0], text)
    available = [_ALIASES.get(name, name) for name in columns]
    try:
        parsed = library.Formula(aliased, _context={"__formulaic_variables_available__": available})
    except (library.errors.FormulaicError, SyntaxError) as error:
        reason = re.sub(r"\x1b\[[\d;]*m", "", str(error))  # without a terminal's colours
        raise ValueError(
            f"the formula cannot be read. Names with spaces or signs go in `backticks`. {reason}"
        ) from error
    left, right = getattr(parsed, "lhs", []), getattr(parsed, "rhs", parsed)
    if not isinstance(right, library.SimpleFormula) or isinstance(left, tuple):
        raise ValueError(f"the formula {text!r} has several parts; give one, with no |")
    return _terms(left), _terms(right), len(_terms(right)) < len(right)


def _terms(parsed: Any) -> list[_Term]:
    def piece(factor: Any) -> _Piece:
        text = factor.expr
        for name, alias in _ALIASES.items():
            text = text.replace(alias, name)
        return _Piece(text, factor.eval_method.value)

    terms = (tuple(map(piece, term.factors)) for term in parsed)
    return [term for term in terms if term != (_Piece("1", "literal"),)]


def _variable(factor: _Piece, columns: Mapping[str, Any]) -> Variable:
    if factor.method == "literal":
        raise ValueError(f"the formula has the constant {factor.text}; put arithmetic in I(...)")
    if factor.method == "python":
        return _Python(factor.text, columns).variable()
    if factor.text not in columns:
        raise _unknown(factor.text, columns)
    return Variable(Column(columns[factor.text]))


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
        match self._root:
            case ast.Call(ast.Name(name), arguments, options) if name in SMOOTHS:
                if self._coding is None and not callable(self._scope.get(name)):
                    return self._smooth(name, arguments, options)
        self._variables_in(self._root)  # which refuses an unknown name
        columns = self._columns_in(self._root)
        if not columns:
            raise ValueError(f"{self._factor} in the formula uses no column of X")
        try:
            expression = self._tree(self._root)
        except _Unlisted:
            expression = Code(self.source({}), columns, {})
        if self._coding is None:
            return Variable(expression)
        coding = {str(option.arg): self._value(option.value) for option in self._coding}
        if unknown := coding.keys() - {"contrasts", "levels"}:
            raise ValueError(f"C takes contrasts and levels, but no {unknown.pop()}")
        return Variable(expression, coding)

    def _smooth(self, name: str, arguments: list[ast.expr], options: list[ast.keyword]) -> Variable:
        named = {str(option.arg): option.value for option in options}
        by = named.pop("by", None)
        for node in (*arguments, *named.values()):
            self._variables_in(node)  # which refuses an unknown name
        if not all(map(self._columns_in, arguments)) or any(map(self._columns_in, named.values())):
            raise ValueError(
                f"{self._factor} takes columns, and then options by name, as in s(age, k=20)"
            )
        try:
            variables = tuple(map(self._tree, arguments))
        except _Unlisted:
            raise ValueError(
                f"{self._factor} may smooth a column, or arithmetic and common NumPy functions of "
                "columns. Make anything else a column of X"
            ) from None
        values = {key: np.asarray(self._value(node)).tolist() for key, node in named.items()}
        return Variable(Call(name, variables, values, {}), by=self._piece(by) if by else None)

    def _piece(self, node: ast.expr) -> _Piece:
        """A part of it, as it would be written if it were a factor of its own."""
        if isinstance(node, ast.Name):
            return _Piece(self._quoted.get(node.id, node.id), "lookup")
        text = re.sub(r"\w+", self._requote, ast.unparse(node))
        return _Piece(text, "python")

    def _requote(self, word: re.Match[str]) -> str:
        return f"`{self._quoted[word[0]]}`" if word[0] in self._quoted else word[0]

    def source(self, stored: Mapping[str, Any]) -> Source:
        scope = dict(self._outside(self._root, stored))
        return Source(self._factor, ast.unparse(self._root), scope | dict(stored))

    def _outside(self, node: ast.AST, stored: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
        """The largest parts that use no column, by their text, each with its value frozen."""
        if isinstance(node, ast.Name | ast.Attribute | ast.Subscript | ast.Call):
            text = ast.unparse(node)
            names = {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}
            is_built_in = bool(names) and names <= built_in().keys()
            if text in stored or (is_built_in and isinstance(node, ast.Name | ast.Attribute)):
                return
            is_read = not isinstance(getattr(node, "ctx", None), ast.Store)
            is_free = is_read and not names & (_bound(self._root) - _bound(node))
            if is_free and not self._columns_in(node):
                value = self._value(node)
                if self._stands_alone(node, value):
                    yield from frozen(text, value).items()
                    return
        for child in ast.iter_child_nodes(node):
            yield from self._outside(child, stored)

    def _stands_alone(self, node: ast.expr, value: Any) -> bool:
        """Whether a copy of it serves again and again. A method needs a copy of its owner."""
        if isinstance(node, ast.Attribute) and not is_data(value):
            return isinstance(self._value(node.value), types.ModuleType)
        return isinstance(node, ast.Name) or not isinstance(value, Iterator)

    def _columns_in(self, node: ast.expr) -> dict[str, Any]:
        called = {each.func for each in ast.walk(self._root) if isinstance(each, ast.Call)}
        names = (v.id for v in ast.walk(node) if isinstance(v, ast.Name) and v not in called)
        return {name: self._columns[name] for name in names if name in self._columns}

    def _variables_in(self, node: ast.expr) -> dict[str, Any]:
        """The caller's variables that ``node`` uses."""
        variables = {}
        called = {ast.unparse(v.func) for v in ast.walk(self._root) if isinstance(v, ast.Call)}
        known = {*_bound(node), *self._columns_in(node), *built_in()}
        for name in (v.id for v in ast.walk(node) if isinstance(v, ast.Name) and v.id not in known):
            if name in self._scope:
                variables[name] = self._scope[name]
            elif not hasattr(builtins, name):
                if name in called and name != "offset":
                    raise _no_function(name)
                raise _unknown(self._quoted.get(name, name), self._columns)
        return variables

    def _value(self, node: ast.expr) -> Any:
        """The value of a part that uses no column, such as a list of knots."""
        return eval(ast.unparse(node), self._variables_in(node) | built_in())

    def _tree(self, node: ast.expr, is_option: bool = False) -> Any:
        if not self._columns_in(node):
            value = self._value(node)
            array = np.asarray(value) if isinstance(value, _PLAIN) else np.array(None)
            if value is not None and (array.dtype == object or (array.ndim and not is_option)):
                raise _Unlisted
            return value if isinstance(value, np.floating) else array.tolist()
        match node:
            case ast.Name(name):
                return Column(self._columns[name])
            case ast.Call(ast.Name("I"), [inner], []):
                return self._tree(inner)
            case ast.BinOp(left, operator, right) | ast.Compare(left, [operator], [right]):
                return self._call(f"np.{OPERATORS.get(type(operator))}", [left, right], [])
            case ast.UnaryOp(sign, inner):
                return self._call(f"np.{OPERATORS.get(type(sign))}", [inner], [])
            case ast.Call(function, arguments, options):
                return self._call(ast.unparse(function), arguments, options)
        raise _Unlisted

    def _call(self, function: str, arguments: list[ast.expr], options: list[ast.keyword]) -> Call:
        is_transform = function in TRANSFORMS
        is_spread = any(isinstance(each, ast.Starred) for each in arguments)
        is_listed = (is_transform or function in FUNCTIONS) and all(o.arg for o in options)
        if not is_listed or is_spread:
            raise _Unlisted
        # A column in such a place would be written to, or be learnt as knots: code is checked.
        taken = 1 if is_transform else getattr(FUNCTIONS[function], "nin", len(arguments))
        named_columns = () if function == "np.clip" else (option.value for option in options)
        if any(map(self._columns_in, (*arguments[taken:], *named_columns))) and arguments:
            raise _Unlisted
        values = tuple(self._tree(v, is_transform and k > 0) for k, v in enumerate(arguments))
        named = {str(option.arg): self._tree(option.value, is_transform) for option in options}
        return Call(function, values, named, {})


def _bound(node: ast.AST) -> set[str]:
    """The names that its lambdas and comprehensions bind."""
    nodes = list(ast.walk(node))
    stored = {v.id for v in nodes if isinstance(v, ast.Name) and isinstance(v.ctx, ast.Store)}
    return stored | {each.arg for each in nodes if isinstance(each, ast.arg)}


def _no_function(name: str) -> ValueError:
    if name in SMOOTHS:
        return ValueError(f"a smooth {name}(...) must be a whole factor, and not inside another")
    return ValueError(
        f"the formula calls {name!r}, which is not defined. It has the splines bs, cr and cc, "
        "the smooths s and te, poly, center, scale, log, C for a category, I for arithmetic, and "
        "np for NumPy"
    )
