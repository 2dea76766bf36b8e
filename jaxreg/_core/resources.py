"""What a call may use: devices, memory, and the engine that suits them."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jaxreg._core import checks, xla
from jaxreg._core.limits import usable_memory

_MEMORY = 2**29  # the default budget, unless that is over a quarter of what there is
_SMALL = 2**20  # bytes, too few to be worth asking the system about
_METHODS = ("auto", "coordinates", "products")


@dataclasses.dataclass(frozen=True)
class Resources:
    devices: tuple[Any, ...]  # in the order of their processes; empty for JAX's default device
    memory: int  # the budget, in bytes
    by_products: bool  # whether to solve as on an accelerator
    by_coordinates: bool  # whether the native engine was asked for by name

    @classmethod
    def of(
        cls, devices: Any = None, memory: Any = None, method: Any = "auto", X: Any = None
    ) -> "Resources":
        """Check those arguments. A sharded ``X`` brings its own devices."""
        if not (isinstance(method, str) and method in _METHODS):
            raise ValueError(f"method must be one of {_METHODS}, not {method!r}")
        if devices is None and checks.is_sharded(X):
            devices = X.sharding.device_set
        devices = () if devices is None else _read_devices(devices)
        budget = _budget() if memory is None else checks.number("memory", memory, positive=True)
        by_products = method == "products" or (method == "auto" and not xla.is_cpu(*devices[:1]))
        return cls(devices, int(budget), by_products, method == "coordinates")

    @property
    def own_devices(self) -> tuple[Any, ...]:
        """Those of this process."""
        return tuple(d for d in self.devices if d.process_index == jax.process_index())

    @property
    def spans_processes(self) -> bool:
        return self.own_devices != self.devices


@functools.cache
def _budget() -> float:
    return min(_MEMORY, usable_memory() / 4)


def _read_devices(devices: Any) -> tuple[Any, ...]:
    listed = devices.devices.flat if isinstance(devices, Mesh) else devices
    listed = list(listed) if isinstance(listed, Iterable) else [listed]
    if not listed or not all(isinstance(device, jax.Device) for device in listed):
        raise TypeError(f"devices must be a mesh, or a list such as jax.devices(), not {devices!r}")
    processes = {device.process_index for device in listed}
    if processes not in ({jax.process_index()}, set(range(jax.process_count()))):
        raise ValueError("devices must be this process's own, or include some of every process")
    return tuple(sorted(set(listed), key=lambda device: (device.process_index, device.id)))


def with_automatic_axes(array: Any) -> Any:
    """The same shards, on a mesh that leaves sums over them to the compiler."""
    if not (checks.is_sharded(array) and isinstance(array.sharding, NamedSharding)):
        return array
    mesh = array.sharding.mesh
    sharding = array.sharding.update(mesh=Mesh(mesh.devices, mesh.axis_names))
    shards = [shard.data for shard in array.addressable_shards]
    return jax.make_array_from_single_device_arrays(array.shape, sharding, shards)


def require_room(what: str, entries: float, dtype: Any, remedy: str) -> None:
    """Refuse arrays larger than the memory that this process may use, before any is made."""
    size = entries * np.dtype(dtype).itemsize
    if size > _SMALL and size > (room := usable_memory()):
        raise MemoryError(
            f"{what} would take {size / 2**30:,.1f} GiB, and this process may use "
            f"{room / 2**30:,.1f} GiB; {remedy}"
        )
