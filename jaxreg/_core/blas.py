"""A passing limit on the threads of BLAS, whose setting belongs to the whole process."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

from threadpoolctl import ThreadpoolController

_lock = threading.Lock()
_limits = contextlib.ExitStack()
_holders = 0


@contextlib.contextmanager
def blas_threads(most: int) -> Iterator[None]:
    """Where callers overlap, the first one's limit holds until the last one leaves."""
    global _holders
    with _lock:
        if not _holders:
            allowed = min([most, *(library["num_threads"] for library in _libraries().info())])
            _limits.enter_context(_libraries().limit(limits=allowed))
        _holders += 1
    try:
        yield
    finally:
        with _lock:
            _holders -= 1
            if not _holders:
                _limits.close()


@functools.cache  # the search takes some 20 ms
def _libraries() -> Any:
    return ThreadpoolController().select(user_api="blas")
