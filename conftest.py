"""Set-up shared by the tests and by the examples in docstrings and docs."""

import os
from collections import defaultdict
from pathlib import Path

os.environ["SCIPY_ARRAY_API"] = "1"  # or scikit-learn skips one of its checks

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
        "--cases",
        type=int,
        help="run only so many cases of each parametrized test, unless it is compiles_long",
    )


def pytest_configure(config):
    if config.getoption("--engine") == "jax":
        os.environ["JAXREG_CORE"] = "none"


def pytest_collection_modifyitems(config, items):
    """The JAX engine compiles for every shape, so each run takes only its own share."""

    def is_wanted(item):
        if config.getoption("--engine") == "native":
            return not item.get_closest_marker("compiles_long") or config.option.keyword
        return item.get_closest_marker("compiles_long") or (
            item.path.stem.removeprefix("test_") in ON_BOTH_ENGINES
            and not item.get_closest_marker("native_only")
        )

    wanted = set(filter(is_wanted, items))
    if most := config.getoption("--cases"):
        tests = defaultdict(list)
        for item in items:
            if item in wanted and not item.get_closest_marker("compiles_long"):
                tests[item.nodeid.partition("[")[0]].append(item)
        for cases in tests.values():
            spread = np.linspace(0, len(cases) - 1, most).round().astype(int)
            wanted -= set(cases) - {cases[k] for k in spread}
    config.hook.pytest_deselected(items=[item for item in items if item not in wanted])
    items[:] = [item for item in items if item in wanted]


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
