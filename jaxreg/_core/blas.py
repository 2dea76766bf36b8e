"""A passing limit on the threads of BLAS, whose setting usually belongs to the whole process."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

from threadpoolctl import ThreadpoolController

_turn = threading.Lock()


@contextlib.contextmanager
def blas_threads(most: int) -> Iterator[None]:
    """Only the first of overlapping callers sets a limit: a second would restore the first's."""
    with contextlib.ExitStack() as stack:
        if _turn.acquire(blocking=False):
            stack.callback(_turn.release)
            for library in _libraries():
                if (threads := library.get_num_threads()) > most:
                    stack.callback(library.set_num_threads, threads)
                    library.set_num_threads(most)
        yield


@functools.cache  # the search takes some 20 ms
def _libraries() -> Any:
    return ThreadpoolController().select(user_api="blas").lib_controllers
