"""How an expression uses its columns, as far as its text shows."""

import ast
from collections.abc import Iterator
from typing import Any

from jaxreg._data.expressions import Call, Code, Column
from jaxreg._data.scope import is_fixed, names_in

_ABOUT_GAPS = (
    "fillna fill_value combine_first isna isnull notna notnull isnan isnat isfinite nan_to_num "
    "fmax fmin nanmax nanmin nanmean nansum na nan NA NaT"
)
_ACROSS_ROWS = (
    "all any argmax argmin argsort average bfill count cummax cummin cumprod cumsum diff "
    "duplicated ewm expanding factorize ffill gradient groupby idxmax idxmin interpolate kurt lag "
    "max mean median min mode nanmax nanmean nanmedian nanmin nanpercentile nanquantile nanstd "
    "nansum nunique pct_change percentile prod ptp qcut quantile rank roll rolling sem shift skew "
    "sort sort_values std sum unique value_counts var"
)
_AXES = {"0", "1", "-1"}


def with_gaps_filled(expression: Any) -> set[Any]:
    """The columns that are given to something that deals with missing values, as `fillna` does."""
    found = set()
    for code, call in _calls(expression):
        parts = (call.func, *call.args, *(option.value for option in call.keywords))
        words = {option.arg for option in call.keywords} | {_called(call)}
        for part in parts:
            if not _columns(code, part):
                words |= _words(part) | names_in(code.source.scope.get(ast.unparse(part)))
        found |= _columns(code, call) if words & {*_ABOUT_GAPS.split()} else set()
    return found


def in_own_functions(expression: Any) -> set[Any]:
    """The columns that are given to the caller's own functions, which may do anything."""
    found = set()
    for code, call in _calls(expression):
        for part in (call.func, *call.args):
            owners = (code.source.scope.get(ast.unparse(each)) for each in ast.walk(part))
            is_own = isinstance(part, ast.Lambda) or not all(map(is_fixed, owners))
            found |= _columns(code, call) if is_own and not _columns(code, part) else set()
    return found


def summary_in(expression: Any) -> str | None:
    """A call that combines the rows of a column, such as ``x.mean()``, if there is one."""
    for code, call in _calls(expression):
        if _called(call) in _ACROSS_ROWS.split() and _acts_down_rows(code, call):
            return ast.unparse(call)
    return None


def _acts_down_rows(code: Code, call: ast.Call) -> bool:
    """Whether a call is given a whole column, and not each row's text or several columns."""
    match call:
        case ast.Call(ast.Attribute(owner), rest) if _columns(code, owner):
            pass
        case ast.Call(ast.Attribute(ast.Name("np" | "pd")), [owner, *rest]):
            pass
        case ast.Call(ast.Name(name), [ast.Name() as owner, *rest]):
            if not is_fixed(code.source.scope.get(name)):
                return False
        case _:
            return False
    if isinstance(owner, ast.Name):
        return owner.id in code.columns
    has_axis = any(v.arg == "axis" for v in call.keywords) or {*map(ast.unparse, rest)} & _AXES
    is_accessor = isinstance(owner, ast.Attribute) and owner.attr in ("str", "dt")
    return bool(_columns(code, owner)) and not (has_axis or is_accessor)


def comparisons(expression: Any) -> Iterator[tuple[Any, Any]]:
    """Each column that is tested for being equal to a constant, with that constant."""
    match expression:
        case Call(function, arguments, options):
            if function in ("np.equal", "np.not_equal"):
                for column, other in (arguments[:2], arguments[1::-1]):
                    if isinstance(column, Column) and not isinstance(other, Column | Call):
                        yield column.name, other
            for each in (*arguments, *options.values()):
                yield from comparisons(each)
        case Code():
            for node in _nodes(expression):
                yield from _compared(expression, node)


def reads_order(expression: Any) -> bool:
    """Whether it asks for the codes or the levels of a pandas categorical."""
    return isinstance(expression, Code) and "cat" in _words(expression.source.root)


def _compared(code: Code, node: ast.AST) -> Iterator[tuple[Any, Any]]:
    match node:
        case (
            ast.Compare(ast.Name(name), [ast.Eq() | ast.NotEq()], [other])
            | ast.Compare(other, [ast.Eq() | ast.NotEq()], [ast.Name(name)])
            | ast.Call(ast.Attribute(ast.Name(name), "isin" | "eq" | "ne"), [other])
            | ast.Call(ast.Attribute(ast.Name("np"), "isin"), [ast.Name(name), other])
        ) if name in code.columns and not _columns(code, other):
            for part in getattr(other, "elts", [other]):
                is_literal = isinstance(part, ast.Constant)
                value = part.value if is_literal else code.source.scope.get(ast.unparse(part))
                for each in value if isinstance(value, list | tuple | set) else [value]:
                    yield code.columns[name], each


def _nodes(code: Code) -> Iterator[ast.AST]:
    """The nodes of its text, outside any lambda, whose argument may have a column's name."""
    waiting: list[ast.AST] = [code.source.root]
    while waiting:
        yield (node := waiting.pop())
        waiting += () if isinstance(node, ast.Lambda) else ast.iter_child_nodes(node)


def _calls(expression: Any) -> Iterator[tuple[Code, ast.Call]]:
    if isinstance(expression, Code):
        yield from ((expression, v) for v in _nodes(expression) if isinstance(v, ast.Call))


def _called(call: ast.Call) -> str:
    return str(getattr(call.func, "attr", None) or getattr(call.func, "id", ""))


def _columns(code: Code, node: ast.AST) -> set[Any]:
    names = {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}
    names -= {each.arg for each in ast.walk(node) if isinstance(each, ast.arg)}
    return {code.columns[name] for name in names if name in code.columns}


def _words(node: ast.AST) -> set[str]:
    """Its names, attributes and constants."""
    named = (v for v in ast.walk(node) if isinstance(v, ast.Name | ast.Attribute | ast.Constant))
    return {each.attr if isinstance(each, ast.Attribute) else ast.unparse(each) for each in named}
