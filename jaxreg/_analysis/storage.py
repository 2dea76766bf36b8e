"""`save` and `load`.

The names in ``_RECORDS`` and their fields are the file format. To change one, raise the archive's
version, and convert older headers in `load`. A field that was added with a default is stored apart,
where earlier releases do not look, and needs no new version.
"""

import dataclasses
import datetime
from typing import Any

import jax
import numpy as np
import scipy.sparse

from jaxreg import losses
from jaxreg._analysis.best_subset import BestSubset
from jaxreg._core.archive import read_archive, write_archive
from jaxreg._kernels.kernel import Kernel
from jaxreg._kernels.matrix import Basis
from jaxreg._linear.results import Fit, Path
from jaxreg._solvers.loop import History
from jaxreg._sweep.selection import CrossValidation, DroppedPath

_ADDED_FIELDS = ("_has_offset", "monitor")
_RESULTS = Fit, BestSubset, Path, CrossValidation
_RECORDS: dict[str, Any] = {
    kind.__name__: kind
    for kind in (*_RESULTS, DroppedPath, History, Basis, Kernel, *losses._NAMED.values())
}


def save(file: Any, result: Fit | Path | CrossValidation) -> None:
    """Store a fit, a path or a cross-validation in one ``.npz`` file, with no pickle.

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
            f"save(file, result) takes a Fit, Path or CrossValidation, not {type(result).__name__}"
        )
    arrays: dict[str, np.ndarray] = {}
    write_archive(file, {"result": _encode(result, "result", arrays)}, arrays)


def load(file: Any, *, loss: Any = None, kernel: Any = None) -> Any:
    """Read what `save` stored, in this or any earlier release, with NumPy arrays.

    Args:
        file: a path or a binary stream.
        loss: for a result with your own loss. A `Loss` subclass must be given again; a function
            need not be, since predictions do not use it.
        kernel: for a result with your own kernel function, that function.
    """
    tree, arrays = read_archive(file, "result")
    code = {"loss": None if loss is None else losses._as_loss(loss), "kernel": kernel}
    try:
        return _decode(tree, arrays, code)
    except (KeyError, TypeError) as error:
        raise ValueError(f"{file} holds a damaged result: {error!r}") from error


def _encode(value: Any, place: str, arrays: dict[str, np.ndarray]) -> Any:
    """JSON for ``value``. Arrays go into ``arrays``, under the names of their places."""

    def each(items: Any) -> list[Any]:
        return [_encode(item, f"{place}.{i}", arrays) for i, item in enumerate(items)]

    if isinstance(value, np.ndarray) and value.dtype == object:
        return {"objects": each(value.flat), "shape": value.shape}
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        arrays[place] = np.asarray(value)
        return {"array": place}
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list):
        return each(value)
    if isinstance(value, tuple):
        return {"tuple": each(value)}
    if isinstance(value, dict):
        return {"dict": each(value.items())}
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    if isinstance(value, datetime.date):
        return {"time" if isinstance(value, datetime.datetime) else "date": value.isoformat()}
    if scipy.sparse.issparse(value):
        return {"csr": each((value.data, value.indices, value.indptr)), "shape": value.shape}
    if _RECORDS.get(name := type(value).__name__) is type(value):
        fields = {f.name: getattr(value, f.name) for f in dataclasses.fields(value)}
        encoded = {key: _encode(field, f"{place}.{key}", arrays) for key, field in fields.items()}
        added = {key: encoded.pop(key) for key in _ADDED_FIELDS if key in encoded}
        return {"record": name, "fields": encoded, "added": added}
    if isinstance(value, losses._Custom):
        return {"code": "loss", "name": repr(value), "is_needed": False}
    if isinstance(value, losses.Loss) or place.endswith("kernel.kind"):
        role = "loss" if isinstance(value, losses.Loss) else "kernel"
        return {"code": role, "name": getattr(value, "__name__", name), "is_needed": True}
    raise TypeError(
        f"{place} holds a {name}, which cannot be saved; use text, numbers, dates or arrays"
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
        case {"record": name, "fields": dict(fields)}:
            fields |= tree.get("added", {})
            return _RECORDS[name](**{key: decode(field) for key, field in fields.items()})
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
