"""A dense design whose rows are split between devices. The compiler sums products over them."""

import dataclasses
import functools
import itertools
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxreg._core.processes import SharedRows
from jaxreg._data.dataset import Dataset
from jaxreg._designs.design import Dense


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
        return np.where(self._rows < 0, 0, spread) if is_weight else spread

    def design(self, data: Dataset, centre: np.ndarray) -> Dense:
        X, first = data.own_rows
        mesh = Mesh(np.array(list(self.runs)), ("rows",))
        shards = []
        for device in mesh.local_devices:
            run, shard = self.runs[device], np.zeros((self.length, len(centre)), centre.dtype)
            shard[: len(run)] = X[run.start - first : run.stop - first] - centre
            shards.append(jax.device_put(shard, device))
        shape = len(self.runs) * self.length, len(centre)
        sharding = NamedSharding(mesh, PartitionSpec("rows"))
        matrix = jax.make_array_from_single_device_arrays(shape, sharding, shards)
        return Dense(matrix, len(self.runs))
