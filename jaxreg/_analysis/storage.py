"""`save` and `load`.

The names in ``_RECORDS`` and their fields are the file format. A field that a file lacks takes its
default. For any other change, raise the archive's version, and convert the older in `_migrations`.
"""

import dataclasses
import datetime
from typing import Any

import jax
import narwhals.stable.v2 as nw
import numpy as np
import scipy.sparse

from jaxreg import _migrations, losses
from jaxreg._analysis.best_subset import BestSubset
from jaxreg._analysis.bias_variance import BiasVariance
from jaxreg._analysis.dimension import InformationCriteria
from jaxreg._analysis.estimates import Inference
from jaxreg._analysis.loo import LeaveOneOut
from jaxreg._analysis.survival import SurvivalCurves
from jaxreg._analysis.tune import Tuning
from jaxreg._core.archive import read_archive, stored_name, write_archive
from jaxreg._core.arrays import is_key
from jaxreg._data.by_row import Sample
from jaxreg._data.columns import Category
from jaxreg._data.encoding import Encoding
from jaxreg._data.expressions import Call, Code, Column
from jaxreg._data.factors import Factor, FormulaTerm
from jaxreg._data.formula import source_in
from jaxreg._data.kinds import Kind
from jaxreg._data.scope import is_data
from jaxreg._kernels.kernel import Kernel
from jaxreg._kernels.matrix import Basis
from jaxreg._linear.results import Fit, Path
from jaxreg._solvers.entry import Solution
from jaxreg._solvers.watch import History
from jaxreg._sweep.models.results import SolutionCV, SolutionPath
from jaxreg._sweep.selection import CrossValidation, DroppedPath

_RESULTS = (
    Inference,
    *(Fit, BestSubset, Path, CrossValidation, Solution, SolutionPath, SolutionCV),
    *(BiasVariance, InformationCriteria, LeaveOneOut, SurvivalCurves, Tuning),
)
_PARTS = (
    *(DroppedPath, History, Basis, Kernel),
    *(Encoding, Factor, FormulaTerm, Column, Call, Kind, Sample, Category),
)
_RECORDS: dict[str, Any] = {
    stored_name(kind): kind for kind in (*_RESULTS, *_PARTS, *losses._STORED)
}


def save(file: Any, result: Any) -> None:
    """Store a fit, a path, or any other result in one ``.npz`` file, with no pickle.

    ``file`` is a path, which is used as it is and replaced only once the write is complete, or a
    binary stream. Code is not stored; see `load`.

    >>> import io
    >>> fit, file = jr.fit(X, y, penalty=0.5 * jr.l1()), io.BytesIO()
    >>> jr.save(file, fit)
    >>> print(np.array_equal(jr.load(io.BytesIO(file.getvalue())).predict(X), fit.predict(X)))
    True
    """
    if type(result) not in _RESULTS:
        raise TypeError(
            f"save(file, result) takes a Fit, Path or CrossValidation, or another of jaxreg's "
            f"results, not {type(result).__name__}"
        )
    arrays: dict[str, np.ndarray] = {}
    write_archive(file, {"result": _encode(result, "result", arrays)}, arrays)


def load(file: Any, *, loss: Any = None, kernel: Any = None, formula: str | None = None) -> Any:
    """Read what `save` stored, in this or any earlier release, with NumPy arrays.

    Nothing in the file is unpickled, or evaluated as code.

    Args:
        file: a path or a binary stream.
        loss: for a result with your own loss. A `Loss` subclass must be given again; a function
            need not be, since predictions do not use it.
        kernel: for a result with your own kernel function, that function.
        formula: the formula that was fitted, if it calls anything but arithmetic, common NumPy
            functions, ``C`` and the transforms ``bs``, ``cr``, ``cc``, ``poly``, ``center`` and
            ``scale``. The file has its levels and knots either way, and the values of the
            variables that it names.
    """
    tree, arrays = read_archive(file, "result")
    code = {
        "loss": None if loss is None else losses._as_loss(loss),
        "kernel": kernel,
        "formula": formula,
    }
    try:
        return _decode(tree, arrays, code)
    except (KeyError, TypeError) as error:
        raise ValueError(f"{file} holds a damaged result: {error!r}") from error


def _encode(value: Any, place: str, arrays: dict[str, np.ndarray]) -> Any:
    """JSON for ``value``. Arrays go into ``arrays``, under the names of their places."""

    def each(items: Any) -> list[Any]:
        return [_encode(item, f"{place}.{i}", arrays) for i, item in enumerate(items)]

    if _RECORDS.get(name := stored_name(type(value))) is type(value):
        keys = getattr(value, "_fields", None) or [f.name for f in dataclasses.fields(value)]
        fields = {key: _encode(getattr(value, key), f"{place}.{key}", arrays) for key in keys}
        return {"record": name, "fields": fields}
    if isinstance(value, Code):
        scope = {key: item for key, item in value.source.scope.items() if is_data(item)}
        parts = each((value.columns, value.state, scope))
        return {"factor": value.source.factor, "parts": parts}
    if nw.dependencies.is_pandas_series(value):
        return {"series": each((value.to_numpy(), value.index.to_numpy()))}
    if isinstance(value, set | frozenset):
        return {"set": each(value)}
    if isinstance(value, jax.Array) and is_key(value):
        return {"key": each((jax.random.key_data(value), str(jax.random.key_impl(value))))}
    if isinstance(value, np.ndarray) and value.dtype == object:
        return {"objects": each(value.flat), "shape": value.shape}
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        arrays[place] = np.asarray(value)
        return {"array": place}
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list):
        return each(value)
    if isinstance(value, tuple) and (type(value) is tuple or "names" in place):
        return {"tuple": each(value)}
    if isinstance(value, dict):
        return {"dict": each(value.items())}
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    if isinstance(value, datetime.date):
        return {"time" if isinstance(value, datetime.datetime) else "date": value.isoformat()}
    if scipy.sparse.issparse(value):
        return {"csr": each((value.data, value.indices, value.indptr)), "shape": value.shape}
    if isinstance(value, losses._Custom):
        return {"code": "loss", "name": repr(value), "is_needed": False}
    if isinstance(value, losses.Loss) or place.endswith("kernel.kind"):
        role = "loss" if isinstance(value, losses.Loss) else "kernel"
        return {"code": role, "name": getattr(value, "__name__", name), "is_needed": True}
    raise TypeError(
        f"{place} holds a {name}, which cannot be saved; use text, numbers, dates or arrays, in "
        "lists, tuples or dictionaries"
    )


def _decode(tree: Any, arrays: dict[str, np.ndarray], code: dict[str, Any]) -> Any:
    def decode(tree: Any) -> Any:
        return _decode(tree, arrays, code)

    match tree:
        case list():
            return list(map(decode, tree))
        case {"array": name}:
            return arrays[name][()]
        case {"objects": items, "shape": shape}:
            return np.fromiter(decode(items), object).reshape(shape)
        case {"tuple": items}:
            return tuple(decode(items))
        case {"set": items}:
            return set(decode(items))
        case {"series": parts}:
            import pandas  # which formulaic requires

            return pandas.Series(*decode(parts))
        case {"dict": items}:
            return dict(decode(items))
        case {"bytes": text}:
            return bytes.fromhex(text)
        case {"time": text}:
            return datetime.datetime.fromisoformat(text)
        case {"date": text}:
            return datetime.date.fromisoformat(text)
        case {"csr": parts, "shape": shape}:
            return scipy.sparse.csr_array(tuple(decode(parts)), tuple(shape))
        case {"record": name, "fields": dict()}:
            fields = _migrations.current_fields(tree)
            return _RECORDS[name](**{key: decode(field) for key, field in fields.items()})
        case {"key": parts}:
            bits, kind = decode(parts)
            return jax.random.wrap_key_data(bits, impl=kind)
        case {"factor": name, "parts": parts}:
            if code["formula"] is None:
                raise ValueError(
                    f"this result's formula has {name}, which is code and was not stored; pass the "
                    "same formula to load, as formula="
                )
            columns, state, scope = _migrations.code_parts(decode(parts))
            return Code(source_in(code["formula"], name, columns, scope), columns, state)
        case {"code": role, "name": name, "is_needed": is_needed}:
            if code[role] is None and is_needed:
                raise ValueError(f"this result uses your own {role}; pass {role}={name} to load")
            return _absent_loss(name) if code[role] is None else code[role]
        case dict():
            raise KeyError(*tree)
    return tree


def _absent_loss(name: str) -> losses.Loss:
    def absent(y: Any, z: Any) -> Any:
        raise ValueError(f"the code of this loss was not stored; pass loss={name} to load")

    absent.__name__ = name
    return losses._as_loss(absent)
