"""Rows that the processes of ``jax.distributed`` hold between them.

Every function here is collective: all the processes must call it, in the same order.
"""

import dataclasses
import pickle
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather

from jaxreg._core.arrays import bucket

Value = TypeVar("Value")


def from_each(function: Callable[[], Value]) -> list[Value]:
    """What ``function`` returns in each process. An error in one is raised in all."""
    try:
        outcome: Any = function()
    except (ValueError, TypeError, OSError) as error:
        outcome = error
    message = np.frombuffer(pickle.dumps(outcome), np.uint8)
    size = bucket(process_allgather(np.int32(len(message))).max(), 1024, bits=3)
    messages = process_allgather(np.pad(message, (0, size - len(message))))
    outcomes = [pickle.loads(each.tobytes()) for each in messages]
    for process, each in enumerate(outcomes):
        if isinstance(each, Exception):
            raise type(each)(f"in process {process}: {each}")
    return outcomes


def own_rows(values: Any) -> Any:
    """This process's rows of an array that is sharded over several; anything else as it is."""
    if not isinstance(values, jax.Array) or values.is_fully_addressable:
        return values
    places: Any = values.sharding.devices_indices_map(values.shape)
    owners = sorted({(index[0].start or 0, d.process_index) for d, index in places.items()})
    in_order = owners == sorted(dict(owners).items(), key=lambda pair: pair[::-1])
    if not in_order or values.sharding.shard_shape(values.shape)[1:] != values.shape[1:]:
        raise ValueError("an array on several processes must be split by rows, in their order")
    shards = {shard.index[0].start or 0: shard.data for shard in values.addressable_shards}
    return np.concatenate([shards[start] for start in sorted(shards)])


@dataclasses.dataclass(frozen=True)
class SharedRows:
    """A matrix of which each process holds a run of rows."""

    own: Any  # dense, or SciPy's CSR
    starts: np.ndarray  # each process's first row, and then the count of all rows

    @property
    def shape(self) -> tuple[int, int]:
        return int(self.starts[-1]), self.own.shape[1]

    @property
    def span(self) -> range:
        """Which rows are this process's."""
        return range(*self.starts[jax.process_index() :][:2])

    def join(self, name: str, values: Any) -> Any:
        """All the rows of an argument of which each process gives its own, or gives None."""

        def read() -> Any:
            if values is None:
                return None
            if np.ma.is_masked(values):
                raise ValueError(f"{name} must be free of missing values, but some are masked")
            array = np.asarray(own_rows(values))
            if array.ndim and len(array) != len(self.span):
                raise ValueError(f"{name} has {len(array)} rows, but X has {len(self.span)}")
            return np.broadcast_to(array, (len(self.span), *array.shape[1:]))

        parts = from_each(read)
        if len({part if part is None else part.shape[1:] for part in parts}) > 1:
            raise ValueError(f"every process must give {name} alike: with the same columns, or not")
        return None if values is None else np.concatenate(parts)


def of_each_part(X: Any, function: Callable[[Any], Value]) -> list[Value]:
    """``function`` of each process's rows of X; or of X, if one holds them all."""
    return from_each(lambda: function(X.own)) if isinstance(X, SharedRows) else [function(X)]


def over_rows(X: Any, rows: np.ndarray, function: Callable[[Any, np.ndarray], Any]) -> Any:
    """function(X, rows), which has a line for each row, by whichever processes hold them."""
    if not isinstance(X, SharedRows):
        return np.asarray(function(X, rows))
    owners = np.searchsorted(X.starts, rows, "right") - 1
    parts = from_each(lambda: function(X.own, rows[owners == jax.process_index()] - X.span.start))
    return np.concatenate(parts)[np.argsort(np.argsort(owners, kind="stable"))]
