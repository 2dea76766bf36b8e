"""Set-up shared by the tests and by the examples in docstrings and docs."""

import gc
import os
import zlib
from pathlib import Path

os.environ["SCIPY_ARRAY_API"] = "1"  # or scikit-learn skips one of its checks
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")  # the programs are small, and run once
os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from sklearn.datasets import load_diabetes

import jaxreg as jr
from jaxreg._core import xla

os.environ["NUMBA_DISABLE_JIT"] = "1"  # skglm takes far longer to compile than to solve
gc.set_threshold(50_000, 20, 100)  # tracing makes many objects, and few cycles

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
    parser.addoption("--slow", action="store_true", help="run the slow tests, and no others")
    parser.addoption("--one-in", type=int, default=1, help="run one test in so many")
    parser.addoption("--turn", type=int, default=0, help="which of those samples to run")


def pytest_configure(config):
    if config.getoption("--engine") == "jax":
        os.environ["JAXREG_CORE"] = "none"


def pytest_collection_modifyitems(config, items):
    option = config.option

    def is_wanted(item):
        marks = {mark.name for mark in item.iter_markers()}
        if (zlib.crc32(item.nodeid.encode()) + option.turn) % option.one_in:
            return False
        if option.engine == "jax":
            is_linear = item.path.stem.removeprefix("test_") in ON_BOTH_ENGINES
            return "both_engines" in marks or (is_linear and not marks & {"native_only", "slow"})
        return option.keyword or option.slow == ("slow" in marks)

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
def rng():
    """A test's own draws. From a shared generator they would depend on which tests ran before."""
    return np.random.default_rng(0)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(autouse=True)
def _forget_only_between_tests(monkeypatch):
    """jaxreg drops its programs now and then, which a test would take for a recompilation."""
    xla.enter(may_forget=True)
    monkeypatch.setattr(xla, "_MOST_PROGRAMS", np.inf)
