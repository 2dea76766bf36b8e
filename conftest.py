"""Set-up shared by the tests and by the examples in docstrings and docs."""

import os
from pathlib import Path

os.environ["SCIPY_ARRAY_API"] = "1"  # or scikit-learn skips one of its checks

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from sklearn.datasets import load_diabetes

import jaxreg as jr
from jaxreg._core import resources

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


def pytest_addoption(parser):
    parser.addoption("--products", action="store_true", help="solve as on an accelerator")


def pytest_configure(config):
    if config.getoption("--products"):
        resources.is_cpu = lambda *_: False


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
