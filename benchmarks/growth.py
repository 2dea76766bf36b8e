"""How the breadth problems grow in time and memory at ten times the rows, columns or outputs."""

import sys
import time

from benchmarks import breadth
from benchmarks.measure import all_converged, print_header, print_row
from benchmarks.process import in_new_process, reset_peak, resident

SIZES = {  # rows, columns and outputs to start from
    "ball-ridge": (5_000, 200, 1),
    "ball-lasso": (500, 2_000, 1),
    "slope-path": (200, 2_000, 1),
    "fused-path": (500, 2_000, 1),
    "zero-sum-path": (300, 500, 1),
    "nuclear-path": (2_000, 50, 20),
    "group-path": (500, 2_000, 1),
    "group-logistic": (500, 1_000, 1),
    "quantile-path": (10_000, 50, 1),
    "softmax-probe": (10_000, 50, 5),
    "text-logistic": (10_000, 20_000, 1),
    "text-svm": (10_000, 20_000, 1),
}
AXES = "rows", "columns", "outputs"


def measure(name: str, sizes: dict[str, int]) -> str:
    problem = breadth.draw(name, **sizes)
    before, start = reset_peak(), time.perf_counter()
    result = breadth.jaxreg_fits(problem, None).result
    figures = f"{time.perf_counter() - start:.2g} s, {resident('VmHWM') - before:.0f} MB"
    return figures if all_converged(result) else f"{figures}, not converged"


def main(names: list[str]) -> None:
    print_header("Growth", "Problem", "Size", "1×", *(f"10× {axis}" for axis in AXES))
    for name in names:
        base = dict(zip(AXES, SIZES[name], strict=True))
        grown = [base | {axis: 10 * size} for axis, size in base.items() if size > 1]
        cells = [in_new_process(measure, name, sizes) for sizes in (base, *grown)]
        size = " × ".join(f"{size:,}" for size in base.values() if size > 1)
        print_row(f"`{name}`", size, *cells, *[""] * (len(AXES) - len(grown)))


if __name__ == "__main__":
    main(sys.argv[1:] or list(SIZES))
