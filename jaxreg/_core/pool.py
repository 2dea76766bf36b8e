"""Threads that Ctrl-C can neither lose nor block.

An interrupt may land between any two steps of the calling thread. In `concurrent.futures` it can
then leave a lock held, on which a worker waits for ever, or a started thread unlisted. Here the
threads share only queues, each of whose operations is one step.
"""

import contextlib
import functools
import queue
import threading
from collections.abc import Callable
from typing import Any, TypeVar

Result = TypeVar("Result")


class Pool:
    """Up to ``size`` threads, each of which calls ``prepare`` and then takes tasks in order."""

    def __init__(self, size: int, prepare: Callable[[], None] | None = None) -> None:
        self._size, self._prepare = size, prepare
        self._threads: list[threading.Thread] = []
        self._tasks: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._is_closed = False

    def submit(self, function: Callable[..., Result], *arguments: Any) -> Callable[[], Result]:
        """Queue a call. Returns a function, to be called once, that waits for its result."""
        outcome: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._tasks.put((function, arguments, outcome))
        if len(self._threads) < self._size:
            # A daemon: if its start is interrupted it may never run, and must not hold up the exit.
            self._threads.append(threading.Thread(target=self._serve, name="jaxreg", daemon=True))
            self._threads[-1].start()
        return functools.partial(_awaited, outcome)

    def close(self) -> None:
        """Drop the tasks that have not begun, and wait for the others."""
        self._is_closed = True
        for _ in self._threads:
            self._tasks.put(None)
        for thread in self._threads:
            if thread.is_alive():  # one that is still starting will find the pool closed
                thread.join()

    def _serve(self) -> None:
        if self._prepare is not None:
            self._prepare()
        while (task := self._tasks.get()) and not self._is_closed:
            _run(*task)
            del task  # an idle thread must not keep a task's arrays


def _run(function: Callable[..., Any], arguments: Any, outcome: queue.SimpleQueue[Any]) -> None:
    try:
        outcome.put((function(*arguments), None))
    except BaseException as error:
        outcome.put((None, error))


def _awaited(outcome: queue.SimpleQueue[Any]) -> Any:
    while True:  # a wait with no end would not hear Ctrl-C on every system
        with contextlib.suppress(queue.Empty):
            result, error = outcome.get(timeout=0.1)
            break
    if error is not None:
        raise error
    return result
