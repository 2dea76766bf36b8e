"""Spreading a sweep's tasks over cores or devices, with a progress bar and a prompt Ctrl-C."""

import contextlib
import itertools
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from typing import Any, Self, TypeVar

import jax

from jaxreg._core.blas import blas_threads
from jaxreg._core.limits import usable_cores as _cores
from jaxreg._core.pool import Pool

Item = TypeVar("Item")
Result = TypeVar("Result")

_BAR_DELAY = 2.0  # seconds; a sweep that ends sooner shows nothing


class Workers:
    """A pool of threads. Each engine uses one core for a task, and frees the interpreter's lock."""

    def __init__(
        self, devices: tuple[Any, ...] = (), cells: int = 0, progress: bool | None = False
    ) -> None:
        self.devices = devices or (jax.config.jax_default_device,)
        self.cores = _cores()
        # Spare threads keep the cores busy while others wait for Python, and even out the end.
        self.threads = (
            self.cores + min(self.cores, 4) if len(self.devices) == 1 else 2 * len(devices)
        )
        self._pool: Pool | None = None
        self._thread: Any = None  # each thread's own values; like `_limits`, made with the pool
        self._is_stopped = False
        self._lock = threading.Lock()
        self._bar: Any = None
        if progress or (progress is None and _is_watched()):
            from tqdm.auto import tqdm  # its import is slow, and warns in a bare notebook

            delay = 0 if progress else _BAR_DELAY
            self._bar = tqdm(total=cells, unit="fit", delay=delay, leave=bool(progress))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._is_stopped = True
        if self._pool is not None:
            self._pool.close()
            self._limits.close()
        if self._bar is not None:
            self._bar.close()

    def map(
        self,
        function: Callable[[Item], Result],
        items: Iterable[Item],
        uses_blas: bool = True,
        most: int = 0,
    ) -> Iterator[Result]:
        """Apply ``function`` in the threads. Results come in order.

        A ``most`` that is not 0 bounds how many run at once.
        """
        items = list(items)
        if len(items) <= 1 or hasattr(self._thread, "device"):  # a worker must not wait for others
            yield from map(function, items)
            return
        turn = threading.Semaphore(most or self.threads)

        def call(item: Item) -> Result:
            with turn, jax.default_device(self._thread.device):  # it holds for one thread only
                return function(item)

        if self._pool is None:
            self._thread = threading.local()
            self._limits = contextlib.ExitStack()
            turns = itertools.cycle(self.devices)
            self._pool = Pool(self.threads, lambda: setattr(self._thread, "device", next(turns)))
        if uses_blas:  # its threads spin while they wait, and would take the other tasks' cores
            self._limits.enter_context(blas_threads(_cores() // min(len(items), self.threads) or 1))
        for result in [self._pool.submit(call, item) for item in items]:
            yield result()
        self._limits.close()

    def check(self) -> None:
        """Called now and then: abandons the task once the sweep has been stopped."""
        if self._is_stopped:
            raise CancelledError

    def expect(self, cells: int) -> None:
        """Add so many to the total that the progress bar shows."""
        if self._bar is not None:
            self._bar.total += cells

    def advance(self, cells: int) -> None:
        self.check()
        if self._bar is not None:
            with self._lock:
                self._bar.update(cells)


def _is_watched() -> bool:
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
