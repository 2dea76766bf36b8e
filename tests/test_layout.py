import ast
import subprocess
import sys
from pathlib import Path

import pytest

import jaxreg as jr

ROOT = Path(jr.__file__).parent
LAYERS = [
    {"_core"},
    {"losses", "_penalties", "features"},
    {"_data", "_solvers"},
    {"_backend"},
    {"_designs"},
    {"_native", "_newton"},
    {"_kernels"},
    {"_linear"},
    {"_sweep"},
    {"_analysis"},
    {"plot", "sklearn"},
    {"__init__"},
]
LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names}


def imported(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_each_layer_imports_only_from_those_above():
    for file in ROOT.rglob("*.py"):
        own = file.relative_to(ROOT).parts[0].removesuffix(".py")
        used = {name.split(".")[1] for name in imported(file) if name.startswith("jaxreg.")}
        assert all(LEVEL[other] < LEVEL[own] for other in used - {own}), file


def test_importing_loads_no_extra_and_changes_no_setting():
    script = (
        "import sys, jax; before = dict(jax.config.values); import jaxreg;"
        "assert not {'sklearn', 'matplotlib', 'xarray', 'pandas'} & set(sys.modules);"
        "assert all(jax.config.values[name] == value for name, value in before.items())"
    )
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT.parent).returncode == 0


@pytest.mark.parametrize("module", [jr, jr.losses])
def test_public_names_are_documented(module):
    assert all(getattr(module, name).__doc__ for name in module.__all__)
