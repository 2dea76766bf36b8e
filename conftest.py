"""Set-up shared by the tests and by the examples in docstrings and docs."""

import os
import zlib
from pathlib import Path

os.environ["SCIPY_ARRAY_API"] = "1"  # or scikit-learn skips one of its checks
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")  # the programs are small, and run once

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from sklearn.datasets import load_diabetes

import jaxreg as jr

os.environ["NUMBA_DISABLE_JIT"] = "1"  # skglm takes far longer to compile than to solve

# Compiling is most of the suite's time, so its processes and its runs share compiled programs.
if not jax.config.jax_compilation_cache_dir:
    jax.config.update("jax_compilation_cache_dir", str(Path(__file__).parent / "build/compiled"))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


ON_BOTH_ENGINES = {
    *("certificates", "checkpoint", "cross_validation", "fit", "hard_cases", "inputs", "kernels"),
    *("kinks", "losses", "path", "properties", "published", "real_data", "released", "ridge"),
    *("shapes", "sklearn", "storage", "streaming", "structured", "frames"),
}


def pytest_addoption(parser):
    parser.addoption(
        "--engine",
        choices=["native", "jax"],
        default="native",
        help="jax runs the linear models' tests as an install with no compiled core would",
    )
    parser.addoption(
        "--one-in",
        type=int,
        default=1,
        help="run a fixed sample of the tests, and all of those that are compiles_long",
    )


def pytest_configure(config):
    if config.getoption("--engine") == "jax":
        os.environ["JAXREG_CORE"] = "none"


def pytest_collection_modifyitems(config, items):
    """The JAX engine compiles for every shape, so each run takes only its own share."""

    def is_wanted(item):
        is_native = config.getoption("--engine") == "native"
        if item.get_closest_marker("compiles_long"):
            return not is_native or config.option.keyword
        if zlib.crc32(item.nodeid.encode()) % config.getoption("--one-in"):
            return False
        return is_native or (
            item.path.stem.removeprefix("test_") in ON_BOTH_ENGINES
            and not item.get_closest_marker("native_only")
        )

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)


@pytest.fixture(autouse=True, scope="session")
def _doctest_names(doctest_namespace):
    """In docstrings, X and y are the diabetes data."""
    X, y = load_diabetes(return_X_y=True)
    doctest_namespace.update(jax=jax, jnp=jnp, np=np, jr=jr, X=X, y=y)


@pytest.fixture(autouse=True, scope="module")
def _free_compiled_code():
    """Thousands of live executables would exhaust a process's memory mappings."""
    yield
    jax.clear_caches()


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield
