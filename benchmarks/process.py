"""Fresh processes, their memory, and the processor."""

import multiprocessing
import platform
import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any


def new_process() -> ProcessPoolExecutor:
    """No contender inherits another's compiled code, threads or memory."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with new_process() as process:
        return process.submit(function, *arguments).result()


def processor() -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return named[1] if named else platform.machine()


def resident(kind: str) -> float:
    """An entry of this process's status in MB, such as VmHWM for its peak. It needs Linux."""
    if not (status := Path("/proc/self/status")).exists():
        return float("nan")
    entries = dict(line.split(":", 1) for line in status.read_text().splitlines())
    return int(entries[kind].split()[0]) * 1024 / 1e6


def reset_peak() -> float:
    """Start the peak anew from the MB that are resident now, and return those."""
    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return float("nan")
    return resident("VmRSS")
