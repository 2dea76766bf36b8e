"""A design whose rows are split between devices. The compiler sums products over them."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxreg._core.processes import SharedRows, from_each
from jaxreg._data.dataset import Dataset
from jaxreg._designs.centring import less_centre
from jaxreg._designs.design import Dense, Design
from jaxreg._designs.sparse import Sparse


@dataclasses.dataclass(frozen=True)
class Shards:
    """Which rows each device holds. Shards are padded to one length, with rows of weight 0."""

    runs: dict[Any, range]

    @classmethod
    def of(cls, X: Any, devices: tuple[Any, ...]) -> "Shards":
        starts = X.starts if isinstance(X, SharedRows) else (0, len(X))
        groups = itertools.groupby(devices, lambda device: device.process_index)
        runs: dict[Any, range] = {}
        for (_, group), ends in zip(groups, itertools.pairwise(starts), strict=True):
            own = list(group)
            cuts = itertools.pairwise(np.linspace(*ends, len(own) + 1).round().astype(int))
            runs |= {device: range(*cut) for device, cut in zip(own, cuts, strict=True)}
        return cls(runs)

    @property
    def length(self) -> int:
        return max(map(len, self.runs.values()))

    @functools.cached_property
    def _rows(self) -> np.ndarray:
        """The row of X in each place of the design, or −1 for padding."""
        rows = np.full((len(self.runs), self.length), -1)
        for shard, run in zip(rows, self.runs.values(), strict=True):
            shard[: len(run)] = run
        return rows.ravel()

    def spread(self, values: np.ndarray, is_weight: bool = False) -> np.ndarray:
        """Values along the rows, padded as the design is."""
        spread: np.ndarray = values[self._rows]
        return np.where(self._rows < 0, 0, spread.T).T if is_weight else spread

    def design(self, data: Dataset, centre: np.ndarray) -> Design:
        X, first = data.own_rows
        devices = list(self.runs)
        mesh = Mesh(np.array(devices), ("rows",))

        def rows_of(device: Any) -> Any:
            return X[self.runs[device].start - first : self.runs[device].stop - first]

        def joined(parts: Iterable[np.ndarray], length: int, axis: int) -> jax.Array:
            """One array from this process's parts, each padded with zeros to ``length``."""
            shards = []
            for device, part in zip(mesh.local_devices, parts, strict=True):
                widths = [(0, 0)] * part.ndim
                widths[axis] = 0, length - part.shape[axis]
                shards.append(jax.device_put(np.pad(part, widths), device))
            shape = list(shards[0].shape)
            shape[axis] *= len(devices)
            spec = PartitionSpec(*("rows" if k == axis else None for k in range(len(shape))))
            sharding = NamedSharding(mesh, spec)
            return jax.make_array_from_single_device_arrays(tuple(shape), sharding, shards)

        if data.is_dense:
            parts = (
                np.subtract(rows_of(d), centre, dtype=centre.dtype) for d in mesh.local_devices
            )
            return Dense(joined(parts, self.length, 0), len(devices))

        def strips_of(device: Any) -> Sparse:
            place = devices.index(device) * self.length, len(devices) * self.length
            return Sparse.of_rows(less_centre(rows_of(device), centre), *place)

        def side_by_side(*parts: np.ndarray) -> jax.Array:
            most = max(from_each(lambda: max(part.shape[-1] for part in parts)))
            return joined(parts, most, parts[0].ndim - 1)

        design: Sparse = jax.tree.map(side_by_side, *map(strips_of, mesh.local_devices))
        return design
