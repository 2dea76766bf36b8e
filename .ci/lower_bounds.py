"""Print each dependency that users install, pinned to its lower bound."""

import sys
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
extras = project["optional-dependencies"]
optional = [need for name in ("formula", "plot", "sklearn", "xarray") for need in extras[name]]
needs = project["dependencies"] + optional
if unbounded := [need for need in needs if ">=" not in need]:
    sys.exit(f"pyproject.toml gives no lower bound for {unbounded}")
print(*(need.replace(">=", "==") for need in needs))
