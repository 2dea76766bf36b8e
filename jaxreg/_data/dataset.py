"""A linear model's data, checked once at the entry."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax.experimental.sparse import JAXSparse

from jaxreg import losses
from jaxreg._core import checks
from jaxreg._core.boundary import Boundary
from jaxreg._core.labels import Names, by_name, compare_indexes, index_of
from jaxreg._core.processes import SharedRows, from_each, own_rows
from jaxreg._core.resources import require_room

_COPIES = 4  # shaped like y: itself, and at least the predictor and the loss's two derivatives


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Arrays are NumPy's unless they are traced."""

    X: Any  # (rows, features): dense in its own dtype, CSR or CSC, a traced BCOO, or `SharedRows`
    y: Any  # (rows,) or (rows, columns), with class labels encoded
    offset: Any  # broadcast to the shape of z
    weights: Any  # (rows,), summing to 1
    loss: losses.Loss
    boundary: Boundary
    feature_names: tuple[Any, ...] | None
    target_names: tuple[Any, ...] | None
    classes: tuple[Any, ...] | None
    is_mapped: bool  # whether X is a file's memory map
    has_offset: bool
    indexes: dict[str, Any]  # the first pandas index among the arguments, under that one's name

    @property
    def is_dense(self) -> bool:
        return not is_sparse(self.X)

    @property
    def is_shared(self) -> bool:
        return isinstance(self.X, SharedRows)

    @property
    def outputs(self) -> tuple[int, ...]:
        """The shape of one row's linear predictor z, and of the intercept. It need not be y's."""
        return tuple(self.offset.shape[1:])

    @property
    def n_outputs(self) -> int:
        return math.prod(self.outputs)

    @property
    def coef_names(self) -> tuple[Names, Names]:
        """The names along the axes of the coefficients."""
        is_multinomial = isinstance(self.loss, losses.Multinomial)
        return self.feature_names, self.classes if is_multinomial else self.target_names

    @property
    def own_rows(self) -> tuple[Any, int]:
        """The rows of X that this process holds, and the index of the first."""
        return (self.X.own, self.X.span.start) if self.is_shared else (self.X, 0)

    def streams(self, memory: int) -> bool:
        """Whether X is to stay on disk, given a budget of ``memory`` bytes."""
        return self.is_mapped and self.X.nbytes > memory and not self.boundary.traced

    def require_finite(self) -> None:
        """Check X. That takes a pass over it, so it is left to whatever reads X first."""
        if not self.is_shared:  # checked on entry, so that every process hears of an error
            require_finite(self.X, self.feature_names)


def is_sparse(X: Any) -> bool:
    return bool(scipy.sparse.issparse(X)) or isinstance(X, JAXSparse)


def read_dataset(X: Any, y: Any, loss: Any, sample_weight: Any, offset: Any) -> Dataset:
    """Check and convert the arguments that `fit`, `ridge` and the sweeps share."""
    loss = losses._as_loss(loss)
    names, target_names = checks.column_names(X), checks.column_names(y)
    given = [v for v in (X, y, sample_weight, offset) if isinstance(v, jax.Array | JAXSparse)]
    indexes = _read_indexes(X=X, y=y, sample_weight=sample_weight, offset=offset)
    X, is_mapped = read_features(X), isinstance(X, np.memmap)
    boundary = Boundary.of(X.data if is_sparse(X) else X, given)
    if y is None:
        raise TypeError("y is required, and is None")
    y, classes = _encode(y, loss, boundary.dtype) if loss._is_classifier else (_read("y", y), None)
    _check_rows("y", y, X.shape[0], max_ndim=2)
    _check_domain(y, loss, target_names)
    y = _as_float(y, boundary)
    weights = _read_weights(sample_weight, X.shape[0], boundary)
    if classes and checks.is_traced(y) and not isinstance(loss, losses.Multinomial):
        y, is_readable = _encode_traced(y, weights, loss)
        weights = jnp.where(is_readable, weights, jnp.nan).astype(boundary.dtype)
    outputs = classes if isinstance(loss, losses.Multinomial) else target_names
    offset = _as_float(read_offset(offset, y.shape, outputs), boundary)
    has_offset = checks.is_traced(offset) or bool(offset.any())
    offset = (jnp if checks.is_traced(offset) else np).broadcast_to(offset, y.shape)
    described = names, target_names, classes, is_mapped, has_offset, indexes
    data = Dataset(X, y, offset, weights, loss, boundary, *described)
    if not checks.is_traced((y, weights)):
        require_all_classes(data, weights, "the rows of positive weight")
    return data


def read_shared_dataset(X: Any, y: Any, loss: Any, sample_weight: Any, offset: Any) -> Dataset:
    """`read_dataset`, where each process gives its own rows. All but X are then joined."""
    own: Any = None

    def read() -> tuple[int, Any]:
        nonlocal own
        own, names = read_features(own_rows(X)), checks.column_names(X)
        if is_sparse(own):
            raise ValueError("X must be dense when devices span several processes")
        require_finite(own, names)
        return len(own), (own.shape[1], own.dtype, names)

    counts, kinds = zip(*from_each(read), strict=True)
    if len(set(kinds)) > 1:
        raise ValueError("X must have the same columns, and the same type, in every process")
    shared = SharedRows(own, np.cumsum([0, *counts]))
    given = {"y": y, "sample_weight": sample_weight, "offset": offset}
    indexes = _read_indexes(X=X, **given)
    names, target_names = checks.column_names(X), checks.column_names(y)
    given["offset"] = _in_order_of_outputs(offset, target_names)
    joined = {name: shared.join(name, values) for name, values in given.items()}
    data = read_dataset(np.broadcast_to(own[0], shared.shape), loss=loss, **joined)
    return dataclasses.replace(
        data, X=shared, feature_names=names, target_names=target_names, indexes=indexes
    )


def read_features(X: Any) -> Any:
    """A matrix with at least one row and one column."""
    if hasattr(X, "sparse") and checks.column_names(X):  # a data frame of sparse columns
        X = X.sparse.to_coo() if all(kind.fill_value == 0 for kind in X.dtypes) else X
    X = _read_sparse(X) if is_sparse(X) else _on_host(checks.numeric("X", X))
    if X.ndim != 2:
        raise ValueError(
            f"X must have shape (rows, features), not {X.shape}; for one feature use X[:, None]"
        )
    if 0 in X.shape:
        raise ValueError(f"X has no {'rows' if X.shape[0] == 0 else 'columns'}: shape {X.shape}")
    return X


def require_finite(X: Any, names: tuple[Any, ...] | None) -> None:
    if not is_sparse(X):
        checks.finite("X", X, names)
    elif scipy.sparse.issparse(X) and not np.isfinite(X.data).all():
        entries = X.tocoo()
        bad = ~np.isfinite(entries.data)
        checks.refuse_non_finite("X", entries.row[bad], entries.col[bad], names)


def read_offset(offset: Any, shape: tuple[int, ...], outputs: Names) -> Any:
    """An offset that broadcasts to ``shape``: a scalar, one value per row, or one per entry."""
    if offset is None:
        return np.zeros((1,) * len(shape))
    offset = _read("offset", _in_order_of_outputs(offset, outputs))
    if offset.ndim:
        _check_rows("offset", offset, shape[0], max_ndim=len(shape))
    if offset.shape[1:] not in ((), (1,), shape[1:]):
        raise ValueError(f"offset must have shape {shape} or {shape[:1]}, not {offset.shape}")
    return offset.reshape(offset.shape + (1,) * (len(shape) - offset.ndim))


def require_all_classes(data: Dataset, weights: np.ndarray, where: str) -> None:
    """Refuse rows that lack a class: its intercept would run off to infinity."""
    if data.classes is None:
        return
    y, is_multinomial = data.y[weights > 0], isinstance(data.loss, losses.Multinomial)
    seen = (y > 0).any(0) if is_multinomial else np.array([(y < 1).any(0), (y > 0).any(0)])
    if seen.all():
        return
    owner = "y"
    if seen.ndim == 2:
        target = int(seen.all(0).argmin())
        seen = seen[:, target]
        owner = f"column {data.target_names[target] if data.target_names else target!r} of y"
    missing = [label for label, found in zip(data.classes, seen, strict=True) if not found]
    raise ValueError(
        f"class {checks.listing(missing)} of {owner} is missing from {where}; every class needs "
        "a training row, so merge or drop rare classes, or stratify the folds"
    )


def _read_indexes(**arguments: Any) -> dict[str, Any]:
    indexes = {name: index_of(values) for name, values in arguments.items()}
    compare_indexes(indexes)
    return next(({name: index} for name, index in indexes.items() if index is not None), {})


def _in_order_of_outputs(offset: Any, outputs: Names) -> Any:
    names = checks.column_names(offset)
    if names is None or len(names) == 1:
        return offset
    return by_name("offset", _read("offset", offset), (None, names), (None, outputs))


def _check_domain(y: Any, loss: losses.Loss, names: Names) -> None:
    if names is None:
        loss._check(y)
    for j, name in enumerate(names or ()):
        try:
            loss._check(y[:, j])
        except ValueError as error:
            raise ValueError(f"in column {name!r}, {error}") from None


def _on_host(array: Any) -> Any:
    return array if checks.is_traced(array) else np.asarray(array)


def _as_float(array: Any, boundary: Boundary) -> Any:
    return (
        array.astype(boundary.dtype)
        if checks.is_traced(array)
        else np.asarray(array, boundary.dtype)
    )


def _read(name: str, values: Any) -> Any:
    if scipy.sparse.issparse(values):
        require_room(f"a dense {name}", math.prod(values.shape), values.dtype, "give fewer targets")
    array = _on_host(checks.numeric(name, values.toarray() if is_sparse(values) else values))
    checks.finite(name, array, checks.column_names(values))
    return array


def _check_rows(name: str, array: Any, rows: int, max_ndim: int) -> None:
    if not 1 <= array.ndim <= max_ndim or 0 in array.shape[1:]:
        wanted = "(rows,)" if max_ndim == 1 else "(rows,) or (rows, targets)"
        raise ValueError(f"{name} must have shape {wanted}, not {array.shape}")
    if array.shape[0] != rows:
        raise ValueError(f"{name} has {array.shape[0]} rows, but X has {rows}")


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
    X = kind(X, dtype=np.float32 if X.dtype == np.float32 else np.float64)
    X.check_format()  # SciPy's own loops trust the indices
    if not X.has_canonical_format:
        X = X.copy()
        X.sum_duplicates()
    return X


def _read_weights(sample_weight: Any, rows: int, boundary: Boundary) -> Any:
    if sample_weight is None:
        return np.full(rows, 1 / rows)
    weights = _read("sample_weight", sample_weight)
    _check_rows("sample_weight", weights, rows, max_ndim=1)
    if checks.is_traced(weights):  # NaN makes a negative weight fail, not mislead
        weights = jnp.where(weights >= 0, weights.astype(boundary.dtype), jnp.nan)
        return weights / weights.sum()
    checks.require("sample_weight", weights, weights >= 0, "≥ 0")
    if not weights.any():
        raise ValueError("sample_weight must have a positive entry, but all are 0")
    weights = weights.astype(np.float64) / weights.max()
    return weights / weights.sum()


def _encode(y: Any, loss: losses.Loss, dtype: Any) -> tuple[Any, tuple[Any, ...]]:
    """Class labels as 0 and 1 or as one-hot rows, and the sorted labels."""
    is_multinomial = isinstance(loss, losses.Multinomial)
    if is_multinomial and np.ndim(y) == 2:
        shares = _read("y", y)
        checks.require("y", shares, shares >= 0, "class labels, or rows of probabilities")
        total = shares.sum(axis=1)
        checks.require("the sum of a row of y", total, abs(total - 1) < 1e-5, "1")
        return shares / total[:, None], checks.column_names(y) or tuple(range(shares.shape[1]))
    if checks.is_traced(y):
        if is_multinomial:
            raise ValueError("under a JAX transformation, the multinomial loss needs a one-hot y")
        return jnp.asarray(y), (0, 1)  # for `_encode_traced`, once the weights are known
    labels, classes, codes = checks.labels("y", y)
    if isinstance(loss, losses.Logistic) and _are_proportions(classes):
        return labels, (0, 1)
    if len(classes) < 2:
        raise ValueError(f"y must have two classes or more, but has only {checks.listing(classes)}")
    if is_multinomial:
        if any(isinstance(label, float) and label % 1 for label in classes) and (
            2 * len(classes) > len(labels)
        ):
            raise ValueError(f"y must hold class labels, but has {len(classes)} distinct numbers")
        what = f"{len(classes):,} classes of {len(labels):,} rows"
        remedy = "merge rare classes, and check that y holds labels, not ids or amounts"
        require_room(what, _COPIES * len(labels) * len(classes), dtype, remedy)
        return codes[..., None] == np.arange(len(classes)), classes
    if len(classes) == 2:
        return codes, classes
    raise ValueError(
        f"y must have two classes, but has {len(classes)}: {checks.listing(classes)}; "
        "use loss='multinomial'"
    )


def _are_proportions(values: tuple[Any, ...]) -> bool:
    """Whether sorted ``values`` are numbers in [0, 1], and not just its ends."""
    ends = values[:1] + values[-1:]
    is_within = all(isinstance(end, float | int) and 0 <= end <= 1 for end in ends)
    return is_within and any(0 < value < 1 for value in values[:2])


def _encode_traced(y: Any, weights: Any, loss: losses.Loss) -> tuple[Any, Any]:
    """Labels as 0 and 1 by their sign, and whether that is how they would be read untraced.

    ``classes`` cannot depend on traced values, so labels such as 1 and 2 must fail, not mislead.
    """
    counts, seen = (weights > 0).reshape(-1, *(1,) * (y.ndim - 1)), jax.lax.stop_gradient(y)
    low, high = jnp.where(counts, seen, jnp.inf).min(), jnp.where(counts, seen, -jnp.inf).max()
    are_two = jnp.all((seen == low) | (seen == high) | ~counts)
    is_signed = ((low <= 0) & (high > 0)) | ((low == high) & (abs(low) <= 1))
    are_proportions = (low >= 0) & (high <= 1) & isinstance(loss, losses.Logistic)
    encoded = jnp.where(are_proportions & (y >= 0) & (y <= 1), y, y > 0)
    return encoded, are_proportions | (are_two & is_signed)
