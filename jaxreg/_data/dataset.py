"""A linear model's data, checked once at the entry."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax.experimental.sparse import JAXSparse

from jaxreg import losses
from jaxreg._core import checks
from jaxreg._core.arrays import lead, namespace
from jaxreg._core.boundary import Boundary
from jaxreg._core.labels import Columns, Names, compare_indexes, index_of
from jaxreg._core.magnitudes import column_sizes, require_in_range
from jaxreg._core.module import record
from jaxreg._core.processes import SharedRows, from_each, own_rows
from jaxreg._core.sparse import intact
from jaxreg._data.encoding import Encoding
from jaxreg._data.frames import has_sparse_columns, model_matrix
from jaxreg._data.linear_operator import ImplicitMatrix, refuse_operator, verified
from jaxreg._data.precision import amounts_precision, precision_of, precision_of_features
from jaxreg._data.response import check_rows, in_order_of, read_response
from jaxreg.losses._classification import Classifier
from jaxreg.losses._own import check_own


@record
class Dataset:
    """Arrays are NumPy's unless they are traced, or X was asked to keep to its device."""

    # Dense in its own dtype, CSR or CSC, a traced BCOO, `SharedRows`, or an `ImplicitMatrix`.
    X: Any  # (rows, features)
    y: Any  # (rows,) or (rows, columns), with class labels encoded
    offset: Any  # broadcast to the shape of z
    weights: Any  # (rows,), summing to 1
    loss: losses.Loss
    boundary: Boundary
    feature_names: Names = None
    target_names: Names = None
    classes: Names = None
    is_mapped: bool = False  # whether X is a file's memory map
    has_offset: bool = False
    # The first pandas index among the arguments, under that one's name.
    indexes: dict[str, Any] = dataclasses.field(default_factory=dict)
    # Shaped like y, where the targets' weights differ. Each column sums to 1, and ``weights`` is
    # their mean, which only places the centre of X and scales it for coupled targets.
    target_weights: Any = None
    encoding: Encoding | None = None  # how X was made from a data frame, if not just as it is
    stand_ins: tuple[int, ...] = ()  # rows of weight 0 that X could not encode

    @property
    def is_dense(self) -> bool:
        return type(self.X) is np.ndarray or not (self.is_operator or is_sparse(self.own_rows[0]))

    @property
    def is_operator(self) -> bool:
        return isinstance(self.X, ImplicitMatrix)

    @property
    def is_shared(self) -> bool:
        return isinstance(self.X, SharedRows)

    @property
    def outputs(self) -> tuple[int, ...]:
        """The shape of one row's linear predictor z, and of the intercept. It need not be y's."""
        outputs: tuple[int, ...] = self.offset.shape[1:]
        return outputs

    @property
    def n_outputs(self) -> int:
        return math.prod(self.outputs)

    @property
    def coef_names(self) -> tuple[Columns | None, Names]:
        """The names along the axes of the coefficients."""
        plain = None if self.feature_names is None else Columns(self.feature_names)
        columns = self.encoding.columns if self.encoding else plain
        return columns, self.classes if self.loss._is_joint else self.target_names

    @property
    def entry_weights(self) -> Any:
        """The weights in the loss: (rows,), or (rows, targets) where they differ by target."""
        return self.weights if self.target_weights is None else self.target_weights

    @property
    def own_rows(self) -> tuple[Any, int]:
        """The rows of X that this process holds, and the index of the first."""
        return (self.X.own, self.X.span.start) if self.is_shared else (self.X, 0)

    def streams(self, memory: int) -> bool:
        """Whether X is to stay on disk, given a budget of ``memory`` bytes."""
        return self.is_mapped and self.X.nbytes > memory and not self.boundary.traced

    def by_target(self) -> Iterator["Dataset"]:
        """A data set for each column of y, where the weights differ by target."""
        for y, offset, weights in zip(self.y.T, self.offset.T, self.target_weights.T, strict=True):
            arrays = {"y": y, "offset": offset, "weights": weights}
            yield dataclasses.replace(self, **arrays, target_names=None, target_weights=None)

    def require_columns(self, what: str) -> None:
        if self.is_operator:
            refuse_operator(what)

    def require_row_weights(self, what: str) -> None:
        if self.target_weights is not None:
            raise ValueError(
                f"{what} needs a sample_weight of shape (rows,); call it once for each target"
            )

    def require_finite(self, dtype: Any = np.float64) -> None:
        """Check that X is finite, and in the range of a fit that computes in ``dtype``.

        That takes a pass over it, so it is left to whatever reads X first.
        """
        # A shared X is checked on entry, so that every process hears of an error. An operator
        # checks each product.
        if not (self.is_shared or self.is_operator or checks.is_traced(self.X)):
            _require_usable(self.X, self._sizes, self.feature_names, dtype)

    @functools.cached_property
    def _sizes(self) -> np.ndarray:
        return column_sizes(self.X)


def is_sparse(X: Any) -> bool:
    return type(X) is not np.ndarray and (scipy.sparse.issparse(X) or isinstance(X, JAXSparse))


def read_dataset(
    X: Any, y: Any, loss: Any, sample_weight: Any, offset: Any, keeps_device: bool = False
) -> Dataset:
    """Check and convert the arguments that `fit`, `ridge` and the sweeps share."""
    loss = losses._as_loss(loss)
    matrix, target_names = model_matrix(X, sample_weight), checks.column_names(y)
    X, names = matrix.values, matrix.names
    given = [v for v in (X, y, sample_weight, offset) if type(v) not in checks.PLAIN]
    boundary = Boundary.widest([v.data if isinstance(v, JAXSparse) else v for v in given])
    widest = boundary.dtype
    indexes = _read_indexes(matrix.index, y=y, sample_weight=sample_weight, offset=offset)
    X, is_mapped = read_features(X, keeps_device), isinstance(X, np.memmap)
    X = verified(X) if isinstance(X, ImplicitMatrix) else X
    (response, classes, _), weights = read_response(y, sample_weight, loss, X.shape[0], widest)
    shape = loss._shape_of_z(response)
    target_names = target_names if len(shape) == 2 and loss.outputs is None else None
    shift = None
    if offset is not None:
        shift = read_offset(offset, shape, classes if loss._is_joint else target_names)
    precisions = [precision_of_features(X.dtype), precision_of(offset, shift)]
    if classes is None and not loss._couples_rows:
        precisions.append(precision_of(y, response))
        if not (boundary.traced and checks.is_traced((response, weights))):
            taken = shift if loss._is_of_residual else None
            precisions.append(amounts_precision(response, taken, weights, target_names, widest))
    boundary = boundary if np.float64 in precisions else boundary.in_float32()
    weights = _as_float(weights, boundary) if checks.is_traced(weights) else weights
    # Float32 would tie close times.
    y = response if loss._couples_rows else _as_float(response, boundary)
    if not loss._is_built_in:
        check_own(loss, y, shape[1:])
    offset, has_offset = _spread_offset(shift, shape, boundary)
    data = Dataset(
        X=X,
        y=y,
        offset=offset,
        weights=weights if weights.ndim == 1 else weights.mean(axis=1),
        loss=loss,
        boundary=boundary,
        feature_names=names,
        target_names=target_names,
        classes=classes,
        is_mapped=is_mapped,
        has_offset=has_offset,
        indexes=indexes,
        target_weights=None if weights.ndim == 1 else weights,
        encoding=matrix.encoding,
        stand_ins=matrix.stand_ins,
    )
    # Any other loss needs only a row of positive weight, which `read_response` has made sure of.
    if isinstance(loss, (Classifier, losses.Cox)) and not checks.is_traced((y, weights)):
        require_enough(data, data.entry_weights, "the rows of positive weight")
    return data


def read_shared_dataset(X: Any, y: Any, loss: Any, sample_weight: Any, offset: Any) -> Dataset:
    """`read_dataset`, where each process gives its own rows. All but X are then joined."""
    own: Any = None
    matrix: Any = None

    def read() -> tuple[int, Any]:
        nonlocal own, matrix
        matrix = model_matrix(X)
        own, names = read_features(own_rows(matrix.values)), matrix.names
        if isinstance(own, ImplicitMatrix):
            refuse_operator("a fit on the rows of several processes")
        own = own.tocsr() if is_sparse(own) else own
        _require_usable(own, column_sizes(own), names, np.float64)
        return own.shape[0], (
            own.shape[1],
            own.dtype,
            is_sparse(own),
            names,
            matrix.encoding and matrix.encoding.digest,
        )

    counts, kinds = zip(*from_each(read), strict=True)
    if len(set(kinds)) > 1:
        raise ValueError(
            "X must have the same columns, and the same type, in every process. For that, declare "
            "the levels of each category, and the knots and bounds of each spline"
        )
    shared = SharedRows(own, np.cumsum([0, *counts]))
    given = {"y": y, "sample_weight": sample_weight, "offset": offset}
    indexes = _read_indexes(matrix.index, **given)
    target_names = checks.column_names(y)
    for name in ("sample_weight", "offset"):
        if checks.column_names(given[name]):
            given[name] = in_order_of(name, given[name], target_names)
    joined = {name: shared.join(name, values) for name, values in given.items()}
    data = read_dataset(np.broadcast_to(np.zeros((), own.dtype), shared.shape), loss=loss, **joined)
    target_names = target_names if data.outputs and data.loss.outputs is None else None
    labels = {"feature_names": matrix.names, "target_names": target_names, "indexes": indexes}
    return dataclasses.replace(data, X=shared, encoding=matrix.encoding, **labels)


def read_features(X: Any, keeps_device: bool = False) -> Any:
    """A matrix with at least one row and one column. A JAX array stays one if ``keeps_device``."""
    if has_sparse_columns(X):
        X = X.sparse.to_coo() if all(kind.fill_value == 0 for kind in X.dtypes) else X
    if is_sparse(X):
        X = _read_sparse(X)
    elif not isinstance(X, ImplicitMatrix):
        X = checks.numeric("X", X)
        stays = checks.is_traced(X) or (keeps_device and isinstance(X, jax.Array))
        X = X if stays else np.asarray(X)
    if X.ndim != 2:
        raise ValueError(
            f"X must have shape (rows, features), not {X.shape}; for one feature use X[:, None]"
        )
    if 0 in X.shape:
        raise ValueError(f"X has no {'rows' if X.shape[0] == 0 else 'columns'}: shape {X.shape}")
    return X


def require_finite(X: Any, names: tuple[Any, ...] | None) -> None:
    if isinstance(X, jax.Array) and not checks.is_traced(X):
        with jax.core.eval_context():
            if jnp.isfinite(X).all():  # so that it need not leave its device
                return
    if not (is_sparse(X) or isinstance(X, ImplicitMatrix)):
        checks.finite("X", X, names)
    elif scipy.sparse.issparse(X) and not np.isfinite(X.data).all():
        entries = X.tocoo()
        bad = ~np.isfinite(entries.data)
        checks.refuse_non_finite("X", entries.row[bad], entries.col[bad], names)


def read_offset(offset: Any, shape: tuple[int, ...], outputs: Names) -> Any:
    """An offset that broadcasts to ``shape``: a scalar, one value per row, or one per entry."""
    if offset is None:
        return np.zeros((1,) * len(shape))
    offset = in_order_of("offset", offset, outputs)
    if offset.ndim:
        check_rows("offset", offset, shape[0], max_ndim=len(shape))
    if offset.shape[1:] not in ((), (1,), shape[1:]):
        raise ValueError(f"offset must have shape {shape} or {shape[:1]}, not {offset.shape}")
    return offset.reshape(offset.shape + (1,) * (len(shape) - offset.ndim))


def _spread_offset(offset: Any, shape: tuple[int, ...], boundary: Boundary) -> tuple[Any, bool]:
    """A read offset, or None, broadcast to ``shape``; and whether it may be other than 0."""
    if offset is None:  # one read-only 0, in a fifth of the time that broadcasting takes
        return np.ndarray(shape, boundary.dtype, bytes(8), 0, (0,) * len(shape)), False
    offset = _as_float(offset, boundary)
    has_offset = checks.is_traced(offset) or bool(offset.any())
    return namespace(offset).broadcast_to(offset, shape), has_offset


def needed_rows(data: Dataset, weights: np.ndarray) -> Any:
    """Sets of rows, as (rows, [targets,] sets), from each of which a fit needs one.

    They are the classes, the events, or else just all the rows of positive weight.
    """
    counts: Any = weights > 0
    if isinstance(data.loss, Classifier):
        members = data.loss._members(data.y)
        return members & lead(counts, members)
    if isinstance(data.loss, losses.Cox):
        counts = counts & data.loss._events(data.y)
    return counts[..., None]


def require_enough(data: Dataset, weights: np.ndarray, where: str) -> None:
    """Refuse rows that lack a class, whose intercept would run off to infinity, or an event."""
    seen = needed_rows(data, weights).any(axis=0)
    if seen.all():
        return
    owner = "y"
    if seen.ndim == 2:
        target = int(seen.all(axis=1).argmin())
        seen = seen[target]
        owner = f"column {data.target_names[target] if data.target_names else target!r} of y"
    if isinstance(data.loss, losses.Cox):
        raise ValueError(f"y has no event in {where}, and a Cox model needs one")
    if data.classes is None:
        raise ValueError(f"{owner} has no entry of positive weight in {where}")
    missing = [label for label, found in zip(data.classes, seen, strict=True) if not found]
    raise ValueError(
        f"class {checks.listing(missing)} of {owner} is missing from {where}; every class needs "
        "a training row, so merge or drop rare classes, or stratify the folds"
    )


def _read_indexes(of_X: Any, **arguments: Any) -> dict[str, Any]:
    others = {name: index_of(values) for name, values in arguments.items() if values is not None}
    return compare_indexes({"X": of_X, **others})


def _require_usable(X: Any, sizes: np.ndarray, names: Names, dtype: Any) -> None:
    if not np.isfinite(sizes).all():
        require_finite(X, names)
    require_in_range("X", sizes, names, dtype)


def _as_float(array: Any, boundary: Boundary) -> Any:
    return (
        array.astype(boundary.dtype)
        if checks.is_traced(array)
        else np.asarray(array, boundary.dtype)
    )


def _read_sparse(X: Any) -> Any:
    if isinstance(X, JAXSparse):
        stored: Any = X.to_bcoo() if hasattr(X, "to_bcoo") else X
        if stored.ndim != 2 or getattr(stored, "n_sparse", 0) != 2:
            raise ValueError("a JAX sparse X must be a BCOO matrix with no batch or dense axes")
        if checks.is_traced(stored):
            return stored
        values, indices = np.asarray(stored.data), np.asarray(stored.indices)
        real = (indices < stored.shape).all(axis=1)  # BCOO pads with indices out of range
        X = scipy.sparse.coo_array((values[real], tuple(indices[real].T)), shape=stored.shape)
    checks.numeric("X", np.empty(0, X.dtype))
    kind = scipy.sparse.csc_array if X.format == "csc" else scipy.sparse.csr_array
    X = kind(intact("X", X), dtype=np.float32 if X.dtype == np.float32 else np.float64)
    if not X.has_canonical_format:
        X = X.copy()
        X.sum_duplicates()
    return X
