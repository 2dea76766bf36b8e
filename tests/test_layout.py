import ast
import collections
import graphlib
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
    {"_migrations"},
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


def test_no_modules_import_each_other_in_a_circle():
    files = {
        ".".join(file.relative_to(ROOT.parent).with_suffix("").parts): file
        for file in ROOT.rglob("*.py")
    }
    graph = {
        module: {part for name in imported(file) for part in (name, name.rpartition(".")[0])}
        for module, file in files.items()
    }
    order = list(graphlib.TopologicalSorter(graph).static_order())  # a circle raises
    assert order.index("jaxreg._linear.assess") < order.index("jaxreg._linear.results")


def test_no_two_classes_share_a_name_but_public_ones():
    names = collections.Counter(
        node.name
        for file in ROOT.rglob("*.py")
        for node in ast.parse(file.read_text()).body
        if isinstance(node, ast.ClassDef)
    )
    assert {name for name in names if names[name] > 1} == {"ConvergenceWarning", "Perceptron"}


def test_one_function_makes_every_backend():
    makers = {
        file.relative_to(ROOT).as_posix()
        for file in ROOT.rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("Backend")
    }
    assert makers == {"_linear/engines.py", "_sweep/schedule.py"}  # the second wraps it, to relax


def test_only_two_private_names_of_other_libraries_are_used():
    private = {
        (file.name, name.rpartition(".")[0])
        for file in ROOT.rglob("*.py")
        for name in imported(file)
        if "._" in name and not name.startswith("jaxreg")
    }
    # Neither has a public stand-in, and `import jaxreg` reaches neither.
    assert private == {
        ("xla.py", "jax._src.xla_bridge"),
        ("_base.py", "sklearn.utils._param_validation"),
    }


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
