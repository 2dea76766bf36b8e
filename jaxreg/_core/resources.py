"""What a call may use: devices, memory, and the engine that suits them."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jaxreg._core import checks, xla
from jaxreg._core.boundary import EXACT
from jaxreg._core.limits import usable_memory
from jaxreg._core.module import record

_MEMORY = 2**29  # the default budget, unless that is over a quarter of what there is
_SMALL = 2**20  # bytes, too few to be worth asking the system about
_EXHAUSTED = re.compile("RESOURCE_EXHAUSTED|Out of memory|_OUT_OF_MEMORY")
_METHODS = ("auto", "coordinates", "products")


@record
class Resources:
    devices: tuple[Any, ...]  # in the order of their processes; empty for JAX's default device
    memory: int  # the budget, in bytes
    method: str
    has_own_budget: bool  # whether the user gave it
    by_products: bool = False  # whether to solve as on an accelerator
    is_accelerated: bool = False  # whether there is one to solve on
    moments_on_device: bool = False

    @classmethod
    def of(
        cls, devices: Any = None, memory: Any = None, method: Any = "auto", X: Any = None
    ) -> "Resources":
        """Check those arguments. An ``X`` that was put on some devices brings its own."""
        if not (isinstance(method, str) and method in _METHODS):
            raise ValueError(f"method must be one of {_METHODS}, not {method!r}")
        is_concrete = isinstance(X, jax.Array) and not checks.is_traced(X)
        if devices is None and is_concrete and (X.committed or checks.is_sharded(X)):
            devices = X.sharding.device_set
        devices = () if devices is None else _read_devices(devices)
        budget = _budget() if memory is None else checks.number("memory", memory, positive=True)
        resources = cls(devices, int(budget), method, memory is not None)
        if method == "products":
            return dataclasses.replace(
                resources.for_jax(), by_products=True, moments_on_device=True
            )
        return resources

    def for_jax(self) -> "Resources":
        """For work on the devices. Until then, nothing asks what they are, which starts XLA."""
        if self.is_accelerated or xla.is_cpu(*self.devices[:1]):
            return self
        return dataclasses.replace(
            self,
            memory=self.memory if self.has_own_budget else int(_device_budget(self.devices)),
            by_products=True,
            is_accelerated=True,
            moments_on_device=True,
        )

    @contextlib.contextmanager
    def computing(self, traced: bool) -> Iterator[None]:
        """Work on these devices. If it runs out of their memory, the error names the remedy."""
        # A traced program may be exported for an accelerator from a machine that has none.
        is_exact = self.by_products and (traced or self.is_accelerated)
        try:
            with jax.default_matmul_precision("highest") if is_exact else contextlib.nullcontext():
                yield
        except (RuntimeError, ValueError) as error:
            if not _EXHAUSTED.search(str(error)):
                raise
            raise MemoryError(
                f"the device ran out of memory{_size_asked(str(error))}, with a budget of "
                f"{_in_units(self.memory)}; lower memory= for smaller chunks, use float32, or give "
                "X as a memory-mapped file. The same call resumes from a checkpoint= folder, "
                "whatever its memory="
            ) from error

    @contextlib.contextmanager
    def in_float64(self) -> Iterator[None]:
        """`computing`, with float64 at hand whatever the data's type and JAX's settings."""
        with EXACT.computing(), self.computing(traced=False):
            yield

    def holds(self, X: Any) -> bool:
        """Whether ``X`` is on the one device that may solve, and so need not visit the host."""
        if self.method == "coordinates" or not isinstance(X, jax.Array) or checks.is_traced(X):
            return False
        return self.for_jax().by_products and len(X.devices() | set(self.devices)) == 1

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


def _device_budget(devices: tuple[Any, ...]) -> float:
    """A quarter of what the accelerators have free, or of the host's memory, which their chunks
    pass through. Rounded down to a power of two, it seldom changes, and so compiles nothing new."""
    default = jax.config.jax_default_device
    if not devices:
        devices = (default if isinstance(default, jax.Device) else jax.local_devices()[0],)
    own = [d.memory_stats() or {} for d in devices if d.process_index == jax.process_index()]
    if len(own) < len(devices) or not all("bytes_limit" in stats for stats in own):
        return _budget()  # which several processes agree on, as they must
    free = len(own) * min(stats["bytes_limit"] - stats.get("bytes_in_use", 0) for stats in own)
    return 1 << int(max(min(free, usable_memory()) / 4, _SMALL)).bit_length() - 1


def _size_asked(message: str) -> str:
    """What XLA's message says of the allocation that failed."""
    found = re.search(r"allocat\w+(?: request for)? ([\d.]+) ?(bytes|[KMGT]?i?B)", message)
    if not found:
        return ""
    size = float(found[1]) * 1024 ** ("KMGT".find(found[2][0]) + 1)
    return f" when it needed {_in_units(size)} more"


def _in_units(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.1f} MiB"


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


def out_of_memory(what: str, remedy: str) -> MemoryError:
    """A cause and a remedy for an allocation that failed though `require_room` let it pass."""
    room = _in_units(usable_memory())
    return MemoryError(f"{what} ran out of the {room} that this process may use; {remedy}")
