"""The gate in front of XLA: whether it is needed at all, and whether it is safe to use."""

import functools
import importlib.util
import os
import sys
from typing import Any

import jax

# A program keeps up to 100 memory maps, and at 65,530 of those Linux ends the process.
_MOST_PROGRAMS = 300
_PLUGINS = "jax_plugins", "libtpu"  # the packages that give JAX its accelerators

compiled: set[Any] = set()  # the kinds of job whose programs are at hand
_programs = 0
_was_started = _is_stranded = False


def is_cpu(device: Any = None) -> bool:
    """Whether ``device``, or else JAX's default one, is a CPU."""
    device = device or jax.config.jax_default_device
    if device is None and may_have_accelerator():
        device = jax.default_backend()  # starting XLA takes longer than a small sweep
    return device is None or bool(getattr(device, "platform", device) == "cpu")


@functools.cache
def may_have_accelerator() -> bool:
    """As far as can be told without starting XLA."""
    named = jax.config.jax_platforms
    return named != "cpu" and bool(named or any(map(importlib.util.find_spec, _PLUGINS)))


def enter(may_forget: bool) -> None:
    """Called before each use of XLA. If ``may_forget``, it bounds the compiled programs."""
    global _programs
    if _is_stranded:
        raise RuntimeError(
            "this call needs XLA, whose threads did not survive the fork that made this process; "
            "start workers with multiprocessing.get_context('spawn')"
        )
    _count_programs()
    if may_forget and _programs > _MOST_PROGRAMS:
        _programs = 0
        compiled.clear()
        _forget_own_programs()


def _forget_own_programs() -> None:
    """Other code's compiled functions are left alone."""
    jitted: Any = type(jax.jit(abs))
    for name, module in list(sys.modules.items()):
        for value in vars(module).values() if name.startswith("jaxreg.") else ():
            if type(value) is jitted:
                value.clear_cache()


@functools.cache
def _count_programs() -> None:
    def listen(event: str, duration_secs: float, **_: Any) -> None:
        global _programs
        _programs += event.endswith("backend_compile_duration")

    jax.monitoring.register_event_duration_secs_listener(listen)


def _before_fork() -> None:
    from jax._src.xla_bridge import backends_are_initialized  # every public way would start them

    global _was_started
    _was_started = backends_are_initialized()


def _after_fork() -> None:
    global _is_stranded
    _is_stranded = _was_started


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
