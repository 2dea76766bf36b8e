"""The memory and the cores that this process may use, in a container or out of one."""

import contextlib
import ctypes
import functools
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_ROOT = Path("/")


def usable_memory() -> float:
    """In bytes: the least of the machine's, its control groups' and the process's own limits."""
    return min([_shared_memory(), *_process_limits()])


def usable_cores() -> int:
    """Those that the process may run on, or fewer under a control group's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return math.ceil(min(cores or 1, _quota()))


def _process_limits() -> list[int]:
    if sys.platform != "win32":
        with contextlib.suppress(ImportError):
            import resource

            kinds = resource.RLIMIT_AS, resource.RLIMIT_DATA
            return [limit for kind in kinds if (limit := resource.getrlimit(kind)[0]) > 0]
    return []


@functools.cache
def _shared_memory() -> float:
    files = "memory.max", "memory.limit_in_bytes"  # of versions 2 and 1
    limits = [size for group in _groups("memory") for size in _numbers(group, *files)]
    return min([_installed_memory(), *limits])


def _installed_memory() -> float:
    if hasattr(os, "sysconf"):
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    kibibytes = ctypes.c_ulonglong()
    if windows := getattr(ctypes, "windll", None):
        windows.kernel32.GetPhysicallyInstalledSystemMemory(ctypes.byref(kibibytes))
    return 1024 * kibibytes.value or math.inf


@functools.cache
def _quota() -> float:
    """In cores. Each version gives a time and the period in which it may be spent."""
    files = "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"
    times = [_numbers(group, *files) for group in _groups("cpu")]
    return min((pair[0] / pair[1] for pair in times if len(pair) == 2), default=math.inf)


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's control group and those above it, whose limits hold too.

    A container may see its own group at the top, under a path that names the host's.
    """
    for line in _text(_ROOT / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            top = _ROOT / "sys/fs/cgroup" / (controller if controllers else "")
            own = PurePosixPath(path.lstrip("/"))
            yield from (top / group for group in (own, *own.parents))


def _numbers(folder: Path, *files: str) -> list[int]:
    """The positive numbers in whichever files exist. No limit is written as "max" or -1."""
    words = [word for file in files for word in _text(folder / file).split()]
    return [int(word) for word in words if word.isdigit() and int(word)]


def _text(file: Path) -> str:
    try:
        return file.read_text(errors="replace")
    except OSError:
        return ""
