"""From a data frame, with or without a formula, to the matrix that a model is fitted on."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
import scipy.sparse

from jaxreg._core import checks
from jaxreg._core.boundary import warn
from jaxreg._core.labels import Names, index_of
from jaxreg._core.resources import require_room
from jaxreg._data.columns import Category, Frame, as_level
from jaxreg._data.encoding import Encoding, Factor, Product, Term, as_matrix, compute, read_columns
from jaxreg._data.expressions import Code, Column, columns_of, formulaic
from jaxreg._data.formula import Formula, Variable, read_formula


@dataclasses.dataclass(frozen=True)
class ModelMatrix:
    """X as numbers, and what is known of where they came from. It can stand for X in any call."""

    values: Any
    names: Names = None
    index: Any = None
    encoding: Encoding | None = None


def encode(
    X: Any,
    y: Any,
    formula: Any,
    fit_intercept: bool = True,
    sample_weight: Any = None,
    *,
    identifiable: bool = False,
    dense: bool = False,
) -> tuple[Any, Any, bool]:
    """X, y and ``fit_intercept``, as a formula makes them.

    ``identifiable`` drops a reference level and the unused levels of each category, even with no
    formula. ``dense`` keeps a frame with many levels from becoming a sparse matrix.
    """
    if formula is not None:
        if (names := checks.column_names(X)) is None:
            raise TypeError(
                f"a formula names columns, so X must be a data frame, not {type(X).__name__}"
            )
        frame, parsed = Frame(X, names), read_formula(formula, names)
        fit_intercept = fit_intercept and parsed.has_intercept
        parsed = parsed._replace(has_intercept=fit_intercept)
        X, y = _learn(frame, parsed, formula, identifiable), _response(frame, parsed, y)
    elif identifiable or dense:
        X = model_matrix(X, fit_intercept, identifiable)
    if dense and X.encoding and scipy.sparse.issparse(X.values):
        remedy = "use jr.fit or jr.path, which keep it sparse"
        require_room("a dense encoded X", np.prod(X.values.shape), float, remedy)
        X = dataclasses.replace(X, values=X.values.toarray())
    return X, y, fit_intercept


def model_matrix(X: Any, has_intercept: bool = True, identifiable: bool = False) -> ModelMatrix:
    """Any X, with the categories of a data frame encoded."""
    if isinstance(X, ModelMatrix):
        return X
    if (names := checks.column_names(X)) is None:
        return ModelMatrix(X)
    if has_sparse_columns(X):
        return ModelMatrix(X, names, index_of(X))
    frame = Frame(X, names)
    if not frame.has_categories():
        return ModelMatrix(frame.matrix(), names, index_of(X))
    variables = {name: Variable(Column(name)) for name in names}
    plain = Formula(variables, {name: (name,) for name in names}, has_intercept, {})
    return _learn(frame, plain, None, identifiable)


def has_sparse_columns(X: Any) -> bool:
    """Whether X is a pandas frame, all of whose columns are sparse."""
    return hasattr(getattr(X, "sparse", None), "to_coo") and X.ndim == 2


def new_rows(X: Any, names: Names, encoding: Encoding | None) -> ModelMatrix:
    """The matrix of new rows, for a model with these coefficients. Columns are found by name."""
    if isinstance(X, ModelMatrix):
        return X
    given, index = checks.column_names(X), index_of(X)
    if encoding is None:
        is_as_fitted = given is None or names is None or given == names
        values = X if is_as_fitted else Frame(X, given or ()).select(names or ())
        return ModelMatrix(values, given if is_as_fitted else names, index)
    if given is None:
        used = [name for factor in encoding.factors for name in columns_of(factor.expression)]
        raise TypeError(
            "this model encodes the columns of a data frame, so X must be a data frame with "
            f"{checks.listing(list(dict.fromkeys(used)))}, not {type(X).__name__}"
        )
    return ModelMatrix(encoding.encode(_with_rows(Frame(X, given))), names, index, encoding)


def _with_rows(frame: Frame) -> Frame:
    if not frame.rows:
        raise ValueError(f"X has no rows: shape {0, len(frame.names)}")
    return frame


def _learn(frame: Frame, formula: Formula, text: str | None, identifiable: bool) -> ModelMatrix:
    """Find the levels, the knots and the columns of each term, and encode the rows."""
    variables = formula.variables
    bare = [
        v.expression.name
        for v in variables.values()
        if isinstance(v.expression, Column) and v.coding is None
    ]
    columns = read_columns(_with_rows(frame), [v.expression for v in variables.values()], bare)
    computed = [compute(name, v.expression, columns) for name, v in variables.items()]
    factors = [
        _factor(name, variable, values, frame.rows, identifiable)
        for (name, variable), values in zip(variables.items(), computed, strict=True)
    ]
    for factor, values in zip(factors, computed, strict=True):
        if isinstance(factor.expression, Code):
            _warn_unless_by_row(factor, values, columns, frame.rows)
    terms = _terms(formula, factors, drops_references=identifiable or text is not None)
    encoding = Encoding(tuple(factors), terms, text)
    if not encoding.columns:
        raise ValueError("X gives no columns to fit, since each of its categories has one level")
    matrix = encoding.matrix(computed)
    return ModelMatrix(matrix, tuple(encoding.columns), index_of(frame.native), encoding)


def _factor(name: Any, variable: Variable, values: Any, rows: int, identifiable: bool) -> Factor:
    if variable.coding is not None or isinstance(values, Category):
        return _category(name, variable, Category.of(values), identifiable)
    shape = as_matrix(values).shape
    if len(shape) != 2 or shape[0] != rows:
        raise ValueError(f"{name} must give a value for each of {rows} rows, not the shape {shape}")
    if not isinstance(values, dict) and np.ndim(values) == 1:
        return Factor(name, variable.expression)
    about = getattr(values, "__formulaic_metadata__", None)
    given = list(values) if hasattr(values, "keys") else getattr(about, "column_names", None)
    fields = tuple(map(as_level, given or range(shape[1])))
    return Factor(
        name, variable.expression, None, fields, 0 if about and about.spans_intercept else None
    )


def _category(name: Any, variable: Variable, values: Category, identifiable: bool) -> Factor:
    coding = variable.coding or {}
    levels = (
        values.levels if coding.get("levels") is None else tuple(map(as_level, coding["levels"]))
    )
    if len(set(levels)) < len(levels):
        raise ValueError(f"the levels of {name!r} must be distinct, not {checks.listing(levels)}")
    is_used = np.bincount(Factor(name, None, levels).read(values), minlength=len(levels)) > 0
    if identifiable:
        levels, is_used = tuple(itertools.compress(levels, is_used)), is_used[is_used]
    factor = Factor(name, variable.expression, levels, reference=int(is_used.argmax()))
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


def _terms(formula: Formula, factors: list[Factor], drops_references: bool) -> tuple[Term, ...]:
    """Each term's columns, less those that the intercept and the terms before it already span.

    All the levels of a category span what its other levels and the intercept do. So a term is a
    sum of pieces, one for each subset of its categories, and it keeps only the pieces that are new.
    """
    places = {factor.name: place for place, factor in enumerate(factors)}
    spanned: set[frozenset[int]] = {frozenset()} if formula.has_intercept else set()
    terms = []
    for name, members in formula.terms.items():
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
        terms.append(Term(name, products))
    return tuple(terms)


def _joined(pieces: list[dict[int, bool]], new: dict[int, bool]) -> list[dict[int, bool]]:
    """Add a piece. If it is another times a reduced category, they make one with all its levels."""
    for piece in pieces:
        extra = new.items() - piece.items()
        if len(new) == len(piece) + 1 and len(extra) == 1:
            ((place, is_reduced),) = extra
            if is_reduced:
                return _joined([each for each in pieces if each is not piece], new | {place: False})
    return [*pieces, new]


def _warn_unless_by_row(factor: Factor, values: Any, columns: Mapping[Any, Any], rows: int) -> None:
    """Code such as ``x - x.mean()`` would give new rows other values than it gave in the fit."""
    part = slice(rows // 2, None)
    fewer = {
        name: dataclasses.replace(v, codes=v.codes[part]) if isinstance(v, Category) else v[part]
        for name, v in columns.items()
    }
    whole = factor.read(values)[part]
    try:
        again = factor.read(compute(factor.name, factor.expression, fewer))
        if np.allclose(again, whole, rtol=1e-9, atol=1e-9 * np.abs(whole).max()):
            return
    except ValueError:
        pass
    warn(
        f"{factor.name} gives a row a value that depends on the other rows, so predictions for new "
        "rows would be wrong. Use center or scale, or make it a column of X.",
        UserWarning,
    )


def _response(frame: Frame, formula: Formula, y: Any) -> Any:
    """The y on the left of a formula, if it has one."""
    if not formula.responses:
        return y
    columns = frame.read_any(name for v in formula.responses.values() for name in columns_of(v))
    computed = {name: compute(name, each, columns) for name, each in formula.responses.items()}
    arrays = {k: v.labels() if isinstance(v, Category) else v for k, v in computed.items()}
    import pandas  # which formulaic requires

    left = (
        arrays.popitem()[1]
        if len(arrays) == 1
        else pandas.DataFrame(arrays, index_of(frame.native))
    )
    if y is not None and not np.array_equal(y, left):
        raise ValueError("y differs from the left of the formula; leave out one of the two")
    return left
