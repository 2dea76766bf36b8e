"""How a cross-validated lasso's time and memory grow, up to a file that is not loaded."""

import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np

import jaxreg as jr
from benchmarks.problems import correlated_design
from benchmarks.process import in_new_process, resident

SHAPES = {  # rows, columns, targets
    "1×": (20_000, 100, 10),
    "10× rows": (200_000, 100, 10),
    "10× columns": (20_000, 1_000, 10),
    "10× targets": (20_000, 100, 100),
    "A mapped file": (1_000_000, 500, 1),
}
BLOCK = 20_000  # rows


def write(folder: str, rows: int, columns: int, targets: int) -> None:
    rng = np.random.default_rng(0)
    truth = rng.normal(size=(columns, targets)) * (rng.random((columns, targets)) < 0.1)
    X = np.lib.format.open_memmap(Path(folder, "X.npy"), "w+", float, (rows, columns))
    for start in range(0, rows, BLOCK):
        X[start : start + BLOCK] = correlated_design(rng, BLOCK, columns)
    X.flush()
    signal = X @ truth
    np.save(Path(folder, "y.npy"), signal + 0.5 * signal.std(0) * rng.normal(size=signal.shape))


def measure(folder: str, is_mapped: bool) -> str:
    """Memory is the process's own, which leaves out the pages that the system caches."""
    X = np.load(Path(folder, "X.npy"), mmap_mode="r" if is_mapped else None)
    y, seconds, peak = np.load(Path(folder, "y.npy")), [], 0.0
    with ThreadPoolExecutor(1) as thread:
        for _ in range(4):
            start = time.perf_counter()
            sweep = thread.submit(jr.cross_validate, X, y, lams=50, progress=False)
            while wait([sweep], 0.02).not_done:
                peak = max(peak, resident("RssAnon"))
            seconds.append(time.perf_counter() - start)
            assert sweep.result().converged.all()
    return f"{(X.nbytes + y.nbytes) / 1e6:,.0f} | {min(seconds[1:]):.2f} | {peak:,.0f}"


if __name__ == "__main__":
    print(
        "| Size | Rows × columns × targets | Input MB | Seconds | Peak MB |\n" + "| --- " * 5 + "|"
    )
    for name, shape in SHAPES.items():
        with tempfile.TemporaryDirectory() as folder:
            write(folder, *shape)
            figures = in_new_process(measure, folder, "mapped" in name)
        print(f"| {name} | {' × '.join(f'{size:,}' for size in shape)} | {figures} |", flush=True)
