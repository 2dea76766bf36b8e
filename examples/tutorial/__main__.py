"""Draw every figure: ``python -m examples.tutorial [folder]``."""

import sys
from pathlib import Path

from matplotlib.figure import Figure

from examples.tutorial import capacity, geometry, units

folder = Path(sys.argv[1] if len(sys.argv) > 1 else "docs/figures")
folder.mkdir(parents=True, exist_ok=True)
for draw in (*capacity.FIGURES, *geometry.FIGURES, *units.FIGURES):
    figure = Figure(figsize=(11, 3.5), layout="constrained")
    draw(figure)
    figure.savefig(file := folder / f"{draw.__name__}.png", dpi=85)
    print(file)
