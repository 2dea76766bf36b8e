"""Finding the compiled core."""

import functools
import importlib
import importlib.util
import os
from typing import Any

from jaxreg._core.boundary import warn


@functools.cache
def core() -> Any:
    """The core for this processor's widest vectors, or None where none was built.

    The environment variable JAXREG_CORE names another: baseline, avx2, avx512, or none.
    """
    chosen = os.environ.get("JAXREG_CORE")
    if chosen == "none":
        return None
    if importlib.util.find_spec("jaxreg._native._processor"):
        runnable = importlib.import_module("jaxreg._native._processor").variants()
        if chosen and chosen not in runnable:
            raise ValueError(f"JAXREG_CORE must be none or one of {runnable}, not {chosen!r}")
        for variant in [chosen] if chosen else runnable:
            if importlib.util.find_spec(name := f"jaxreg._native._{variant}"):
                return importlib.import_module(name)
    warn(
        "jaxreg's compiled core is missing, so it uses its JAX engine, which is much slower on a "
        "CPU. To get the fast one, install GCC or Clang and run `pip install .` in jaxreg's "
        "source again. Set JAXREG_CORE=none to silence this.",
        UserWarning,
    )
    return None
