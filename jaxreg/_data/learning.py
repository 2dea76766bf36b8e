"""Learning an encoding from the training rows, and reading the left side of a formula."""

import contextlib
import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxreg._core import checks
from jaxreg._core.labels import index_of
from jaxreg._data import by_row
from jaxreg._data.columns import (
    Category,
    Frame,
    as_level,
    as_matrix,
    rare_spellings,
    require_one_spelling,
    take,
)
from jaxreg._data.encoding import Encoding, read_columns
from jaxreg._data.evaluation import compute
from jaxreg._data.expressions import Code, Column, columns_of, formulaic, is_smooth
from jaxreg._data.factors import Factor, FormulaTerm, Product, require_columns
from jaxreg._data.formula import Formula
from jaxreg._data.kinds import kinds_of
from jaxreg._data.orders import spline_of
from jaxreg._data.smooth_terms import repeated_columns


def learn(
    frame: Frame, formula: Formula, text: str | None, used: np.ndarray | None, identifiable: bool
) -> tuple[Encoding, Any, tuple[int, ...]]:
    """The encoding that the ``used`` rows give, by default all, and the matrix of all the rows.

    The last result lists the other rows that it cannot encode, for which a used one stands in.
    """
    variables = formula.variables
    every = read_columns(frame, [v.expression for v in variables.values()])
    columns = every if used is None else take(every, used)
    drafts = [_draft(name, variable.expression, columns) for name, variable in variables.items()]
    plain = [v for v in variables.values() if isinstance(v.expression, Column)]
    bare = [v.expression.name for v in plain if v.coding is None]
    require_columns(columns, drafts, bare, used)
    for variable in plain:
        if (variable.coding or {}).get("levels") is None:
            require_one_spelling(variable.expression.name, columns[variable.expression.name], used)
    multipliers = {variable.by.text for variable in variables.values() if variable.by}
    factors = []
    values = []
    is_stand_in = np.zeros(frame.rows, bool)
    for draft, variable in zip(drafts, variables.values(), strict=True):
        computed = compute(draft.name, draft.expression, columns)
        if variable.coding is None and draft.name in multipliers:
            _refuse_truth_values(draft.name, computed)
        if variable.coding is not None or isinstance(computed, Category):
            factor = _category(draft, variable.coding or {}, Category.of(computed), identifiable)
        else:
            factor = _numbers(
                draft, computed, frame.rows if used is None else len(used), identifiable
            )
        factors.append(factor := _checked(factor, columns, computed))
        if used is None:
            values.append(factor.read(computed))
        else:
            read, is_replaced = factor.read_idle(every, used)
            values.append(read)
            is_stand_in |= is_replaced
    terms = _terms(formula, factors, drops_references=identifiable or text is not None)
    encoding = Encoding(tuple(factors), terms, text)
    if not encoding.columns:
        raise ValueError("X gives no columns to fit, since each of its categories has one level")
    matrix = encoding.matrix(values)
    if encoding.columns.smooths:
        training = matrix if used is None else matrix[used]
        repeated = repeated_columns(
            terms, factors, encoding.columns, training, formula.has_intercept
        )
        encoding = dataclasses.replace(encoding, dropped=repeated) if repeated else encoding
        matrix = encoding.kept_of(matrix)
    return encoding, matrix, tuple(np.flatnonzero(is_stand_in).tolist())


def _refuse_truth_values(name: str, values: Any) -> None:
    if getattr(values, "dtype", None) == np.bool_:
        raise ValueError(
            f"by={name} holds truth values. Write by=C({name}) for a curve for each, or "
            f"by=I(1 * {name}) for one curve that is 0 where it is false"
        )


def _draft(name: Any, expression: Any, columns: Mapping[Any, Any]) -> Factor:
    """A factor that knows its columns, but has no values yet."""
    if isinstance(expression, Column) or any(columns[k] is None for k in columns_of(expression)):
        return Factor(name, expression)
    by_row.require_no_summary(name, expression)
    return Factor(name, expression, kinds=kinds_of(expression, columns))


def _checked(factor: Factor, columns: Mapping[Any, Any], values: Any) -> Factor:
    """The factor, unless its ``values`` hang on stray spellings or on other rows."""
    for kind in factor.kinds:
        if kind.name == "text" and kind.levels:
            factor.require_alike(values, columns, kind.column, rare_spellings(columns[kind.column]))
    if not isinstance(code := factor.expression, Code):
        return factor
    by_row.require_by_row(factor.name, code, columns, values)
    return dataclasses.replace(factor, sample=by_row.sample_of(factor.name, code, columns))


def _numbers(draft: Factor, values: Any, rows: int, identifiable: bool) -> Factor:
    matrix = as_matrix(values)
    if matrix.ndim != 2 or len(matrix) != rows:
        raise ValueError(
            f"{draft.name} must give a value for each of {rows} rows, not the shape {matrix.shape}"
        )
    if not isinstance(values, dict) and np.ndim(values) == 1:
        return draft
    if is_smooth(draft.expression):
        return dataclasses.replace(draft, fields=tuple(range(matrix.shape[1])), reference=0)
    if (spline := spline_of(draft)) and (np.diff(spline.knots) < 0).any():
        raise ValueError(f"the knots of {draft.name} must be in order, and within its bounds")
    about = getattr(values, "__formulaic_metadata__", None)
    given = list(values) if hasattr(values, "keys") else getattr(about, "column_names", None)
    fields = tuple(map(as_level, given or range(matrix.shape[1])))
    sums_to_one = identifiable and spline and np.allclose(matrix.sum(axis=1), 1, rtol=1e-9, atol=0)
    spans_intercept = sums_to_one or (about and about.spans_intercept)
    return dataclasses.replace(draft, fields=fields, reference=0 if spans_intercept else None)


def _category(
    draft: Factor, coding: Mapping[str, Any], values: Category, identifiable: bool
) -> Factor:
    given = coding.get("levels")
    levels = values.levels if given is None else tuple(map(as_level, given))
    if len(set(levels)) < len(levels):
        raise ValueError(
            f"the levels of {draft.name!r} must be distinct, not {checks.listing(levels)}"
        )
    is_used = Category(levels, values.codes_among(levels)).counts() > 0
    if identifiable and is_used.any():
        levels, is_used = tuple(itertools.compress(levels, is_used)), is_used[is_used]
    reference = next(iter(np.flatnonzero(is_used).tolist()), 0)
    factor = dataclasses.replace(draft, levels=levels, reference=reference)
    return (
        factor if coding.get("contrasts") is None else _with_contrasts(factor, coding["contrasts"])
    )


def _with_contrasts(factor: Factor, contrasts: Any) -> Factor:
    kinds, levels = formulaic().transforms.contrasts, list(factor.levels or ())
    contrasts = contrasts() if isinstance(contrasts, type) else contrasts
    try:
        if not isinstance(contrasts, kinds.Contrasts):
            contrasts = kinds.CustomContrasts(contrasts)
        if isinstance(contrasts, kinds.TreatmentContrasts):
            kept = set(contrasts.get_coding_column_names(levels, reduced_rank=True))
            reference = next(k for k, level in enumerate(levels) if level not in kept)
            return dataclasses.replace(factor, reference=reference)
        table = contrasts.get_coding_matrix(levels, reduced_rank=True)
    except (ValueError, TypeError, IndexError) as error:
        raise ValueError(
            f"the contrasts of {factor.name} do not fit its levels, {checks.listing(levels)}: "
            f"{error}"
        ) from error
    mark = contrasts.FACTOR_FORMAT_REDUCED.format(name="", field="").strip("[]")  # such as "S."
    fields = tuple(f"{mark}{field}" for field in table.columns)
    return dataclasses.replace(factor, fields=fields, contrasts=table.to_numpy(float))


def _terms(
    formula: Formula, factors: list[Factor], drops_references: bool
) -> tuple[FormulaTerm, ...]:
    """Each term's columns, less those that the intercept and the terms before it already span.

    All the levels of a category span what its other levels and the intercept do. So a term is a
    sum of pieces, one for each subset of its categories, and it keeps only the pieces that are new.
    """
    places = {factor.name: place for place, factor in enumerate(factors)}
    spanned: set[frozenset[int]] = {frozenset()} if formula.has_intercept else set()
    terms = {}
    for name, members in sorted(formula.terms.items(), key=lambda term: len(term[1])):
        own = [places[member] for member in members]
        optional = [j for j in own if drops_references and factors[j].reference is not None]
        pieces: list[dict[int, bool]] = []
        for size in range(len(optional) + 1):
            for subset in itertools.combinations(optional, size):
                piece = {j: j in subset for j in own if j in subset or j not in optional}
                if frozenset(piece) not in spanned:
                    spanned.add(frozenset(piece))
                    pieces = _joined(pieces, piece)
        products: tuple[Product, ...] = tuple(tuple(piece.items()) for piece in pieces)
        terms[name] = FormulaTerm(name, products)
    return tuple(terms[name] for name in formula.terms)


def _joined(pieces: list[dict[int, bool]], new: dict[int, bool]) -> list[dict[int, bool]]:
    """Add a piece. If it is another times a reduced category, they make one with all its levels."""
    for piece in pieces:
        extra = new.items() - piece.items()
        if len(new) == len(piece) + 1 and len(extra) == 1:
            ((place, is_reduced),) = extra
            if is_reduced:
                return _joined([each for each in pieces if each is not piece], new | {place: False})
    return [*pieces, new]


def _left(name: str, expression: Any, frame: Frame, used: np.ndarray | None) -> Any:
    """The values of one response, on which the rows that are not ``used`` have no effect."""
    columns = frame.read_any(columns_of(expression))
    if used is None or isinstance(expression, Column):
        return compute(name, expression, columns)
    values = _plain(compute(name, expression, take(columns, used)))
    with contextlib.suppress(ValueError):  # the others keep their own values if they can
        whole = _plain(compute(name, expression, columns))
        is_finite = whole.dtype.kind != "f" or np.isfinite(whole).all()
        if is_finite and np.array_equal(whole[used], values):
            return whole
    places = np.zeros(frame.rows, int)
    places[used] = np.arange(len(used))
    return values[places]


def _plain(values: Any) -> np.ndarray:
    return values.labels() if isinstance(values, Category) else np.asarray(values)


def response(frame: Frame, formula: Formula, used: np.ndarray | None, y: Any) -> Any:
    """The y on the left of a formula, if it has one."""
    if not formula.responses:
        return y
    arrays = {name: _left(name, each, frame, used) for name, each in formula.responses.items()}
    import pandas  # which formulaic requires

    if len(arrays) > 1:
        left = pandas.DataFrame({k: _plain(v) for k, v in arrays.items()}, index_of(frame.native))
    elif isinstance(left := arrays.popitem()[1], Category) and left.is_ordered:
        left = pandas.Categorical.from_codes(left.codes, left.levels, ordered=True)
    else:
        left = _plain(left)
    rows = slice(None) if used is None or np.shape(y) != left.shape else used
    if y is not None and not np.array_equal(np.asarray(y)[rows], np.asarray(left)[rows]):
        raise ValueError("y differs from the left of the formula; leave out one of the two")
    return left
