"""Whether the order of a term's coefficients is that of its effect, as `monotone` needs.

A B-spline rises wherever its coefficients do, and varies no more than they do. A natural spline's
coefficients are its values at the knots, between which it may overshoot. For a smooth, the
penalty acts on control points, which are like the coefficients of a B-spline.
"""

import ast
import collections
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jaxreg._data.expressions import Call, Code, Column, columns_of
from jaxreg._data.factors import Factor, FormulaTerm

_PENALTIES = "monotone", "total_variation"
_SPLINES = "bs", "cr", "cs", "cc"
_RISING = "arctan cbrt ceil center clip exp exp2 exp10 expm1 floor log log10 log1p log2 sqrt tanh"
_REMEDY = "Use a spline bs(...) or a category, or list the coefficients one by one"
_EXTRAPOLATION = 7  # its place among the arguments of bs


class Spline(NamedTuple):
    name: str
    argument: Any  # an expression, or None for code
    extrapolation: Any
    state: dict[str, Any]

    @property
    def knots(self) -> list[float]:
        return list(self.state.get("knots", ()))


def spline_of(factor: Factor) -> Spline | None:
    """The spline that a factor is, if it is one."""
    match factor.expression:
        case Call(name, arguments, options, state) if name in (*_SPLINES, "s"):
            given = dict(zip(("x", *range(6), "extrapolation"), arguments, strict=False)) | options
            return Spline(name, given.get("x"), given.get("extrapolation"), state)
        case Code(source, _, states):
            match source.root:
                case ast.Call(ast.Name(name), nodes, keywords) if name in _SPLINES:
                    named = (v.value for v in keywords if v.arg in ("extrapolation", None))
                    mode = None
                    for node in (*nodes[_EXTRAPOLATION:], *named):
                        mode = source.scope.get(ast.unparse(node), getattr(node, "value", node))
                    return Spline(name, None, mode, states.get(source.text, {}))
    return None


def objections_to(
    terms: Sequence[FormulaTerm], factors: Sequence[Factor], sources: Mapping[Any, Any]
) -> dict[tuple[str, Any], str]:
    """For a penalty on neighbours and a term or a column, why the one cannot act on the other."""
    found = {}
    readers = collections.defaultdict(set)
    for term in terms:
        own = {place: is_reduced for product in term.products for place, is_reduced in product}
        for column in (name for j in own for name in columns_of(factors[j].expression)):
            readers[column].add(term.name)
        for penalty in _PENALTIES:
            if objection := _objection(penalty, [(factors[j], own[j]) for j in own]):
                found[penalty, term.name] = objection
    names = {term.name for term in terms}
    for term in terms:
        if term.name not in sources or (column := sources[term.name]) in names:
            continue
        spline = spline_of(factors[term.products[0][0][0]])
        for penalty in _PENALTIES:
            if len(readers[column]) > 1:
                found[penalty, column] = f"several terms use it. Name one, such as {term.name!r}"
            elif (penalty, term.name) in found:
                found[penalty, column] = found[penalty, term.name]
            elif penalty == "monotone" and spline and not _rises(spline.argument):
                found[penalty, column] = (
                    f"the argument of its spline may not rise with it. Name the term, "
                    f"{term.name!r}, for a curve that is monotone in that argument"
                )
    return found


def _objection(penalty: str, factors: list[tuple[Factor, bool]]) -> str | None:
    wide = [(f, is_reduced) for f, is_reduced in factors if f.levels or len(f.fields or ()) > 1]
    if not wide:
        return None
    if len(wide) > 1:
        return f"the coefficients of this interaction form a table, not a sequence. {_REMEDY}"
    ((factor, is_reduced),) = wide
    if len(factors) > 1 and (is_reduced or not factor.levels):
        return f"the order of this interaction's coefficients is not that of its effect. {_REMEDY}"
    if factor.levels:
        has_contrasts = is_reduced and factor.contrasts is not None
        return "its coefficients are contrasts, not levels. Leave out the contrasts" * has_contrasts
    spline = spline_of(factor)
    if spline and spline.name == "bs":
        if penalty == "monotone" and spline.extrapolation not in (None, "raise", "clip", "na"):
            return f"{factor.name} may turn beyond its bounds. Use extrapolation='clip'"
        return None
    if spline and spline.name == "s":
        is_cyclic = spline.state["margins"][0]["is_cyclic"]
        return "it is cyclic, so it ends where it starts" * (is_cyclic and penalty == "monotone")
    if spline and spline.name != "cc" and spline.state.get("constraints") is None:
        overshoots = f"{factor.name} may fall between its knots though its coefficients rise"
        return f"{overshoots}. Use bs(...) in its place" if penalty == "monotone" else None
    return f"the order of the coefficients of {factor.name} says nothing of its shape. {_REMEDY}"


def _rises(expression: Any) -> bool:
    """Whether it is plain that an expression never falls as its column rises."""
    if not isinstance(expression, Call) or not expression.arguments:
        return isinstance(expression, Column)
    name = expression.function.removeprefix("np.")
    first, *rest = (*expression.arguments, *expression.options.values())
    if name in ("add", "multiply", "minimum", "maximum") and not columns_of(first):
        first, rest = rest[0], [first]
    if any(map(columns_of, rest)) or not _rises(first):
        return False
    if name in ("multiply", "divide"):
        return bool(rest[0] > 0)
    is_standardized = name in ("scale", "standardize") and not rest
    return is_standardized or name in ("add", "subtract", "minimum", "maximum", *_RISING.split())
