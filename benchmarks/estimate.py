"""An ESTIMATE of each sweep's time on an H100, from a count of its work. It needs no GPU.

Nothing here is a measurement of a GPU: `python -m benchmarks.accelerator` makes those.
"""

import argparse
import collections
import dataclasses
from unittest import mock

import jax
import numpy as np

from benchmarks import problems, sweeps
from benchmarks.counting import Counts, Kernel, count
from jaxreg._newton import gram

# The rates are 70% of those published for the H100 SXM. The delays are assumed.
BANDWIDTH = 0.7 * 3.35e12  # bytes a second
EXACT, FAST = 0.7 * 67e12, 0.7 * 495e12  # operations a second: FP32 or FP64, and TF32
FACTORING = 2e12  # operations a second, in a batch of factorizations
LAUNCH, WAIT = 3e-6, 15e-6  # seconds for the shortest kernel, and for a condition to reach the host
COLUMN = {"factor": 2e-6, "solve": 0.5e-6}  # seconds for each column of a matrix, at least
TRANSFER = 10e9  # bytes a second, to and from pageable memory on the host

NAMES = "many-lasso", "tall-cv", "logistic-cv", "wide-cv"
MEMORY = 2**34  # the default budget on an idle H100
SAMPLED_TARGETS = 50


def seconds_of(kernel: Kernel, dtype: type) -> tuple[str, float]:
    """What limits a kernel, and its time."""
    if kernel.kind == "wait":
        return "waits", WAIT
    if kernel.kind in COLUMN:
        return "factors", kernel.depth * COLUMN[kernel.kind] + kernel.operations / FACTORING
    rate = FAST if kernel.kind == "fast product" and dtype == np.float32 else EXACT
    limits = {"launches": LAUNCH, "bytes": kernel.bytes / BANDWIDTH}
    return max((limits | {"operations": kernel.operations / rate}).items(), key=lambda x: x[1])


def estimate(counts: Counts, dtype: type) -> collections.Counter[str]:
    """Seconds, by what limits them."""
    seconds = collections.Counter[str]()
    for kernel, times in counts.items():
        limit, each = seconds_of(kernel, dtype)
        seconds[limit] += times * each
    return seconds


def report(name: str, scale: int, dtype: type, sampled: int) -> None:
    problem = problems.make(name)
    X, y, folds = problem.X.astype(dtype), problem.y.astype(dtype), problem.folds
    shapes = (len(X) * scale, X.shape[1]), (len(X) * scale,)
    if y.ndim == 2:
        y, shapes = y[:, :sampled], (X.shape, (len(X), y.shape[1] * scale))
    elif X.shape[1] > len(X):  # ten times the rows would no longer be wide
        shapes = X.shape, y.shape

    def solve(X: jax.Array, y: jax.Array) -> tuple[jax.Array, ...]:
        ids = None if folds is None else np.resize(folds, len(X))
        given = dataclasses.replace(problem, X=X, y=y, folds=ids)
        share = y[0].size / np.prod(shapes[1][1:])  # a sample of targets is solved as the whole is
        busy = {kind: int(share * size) for kind, size in gram._BUSY.items()}
        with mock.patch.multiple(gram, _BUSY=busy, _STEADY=share * gram._STEADY):
            (coef, _), result, _ = sweeps.jaxreg(given, None, method="products", memory=MEMORY)
        return result.converged.mean(), coef, getattr(result, "mean", 0)

    with jax.enable_x64(dtype == np.float64):
        whole = tuple(jax.ShapeDtypeStruct(shape, dtype) for shape in shapes)
        counts, (converged, *_) = count(solve, (X, y), whole)
        moved = sum(v.size for v in (*whole, *jax.eval_shape(solve, *whole))) * X.itemsize
    seconds = estimate(counts, dtype)
    seconds["transfers"] = moved / TRANSFER
    total, waits = seconds.total(), counts[Kernel("wait")]
    cells = [
        f"{name}, {' × '.join(f'{n:,}' for n in (*shapes[0], *shapes[1][1:]))}",
        dtype.__name__,
        f"{converged:.0%}",
        f"{sum(k.operations * n for k, n in counts.items()) / 1e9:,.0f}",
        f"{sum(k.bytes * n for k, n in counts.items()) / 1e9:,.0f}",
        f"{counts.total() - waits:,.0f}",
        f"{waits:,.0f}",
        f"{total:.2g}",
        ", ".join(f"{limit} {each / total:.0%}" for limit, each in seconds.most_common(3)),
    ]
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.estimate", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of {', '.join(NAMES)}")
    parser.add_argument("--scale", type=int, default=10, help="times the usual rows or targets")
    parser.add_argument("--type", choices=["float32", "float64"], help="only this precision")
    parser.add_argument("--sample", type=int, default=SAMPLED_TARGETS, help="targets to solve")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(NAMES):
        parser.error(f"no such sweep: {', '.join(unknown)}")
    print(
        "The counts are of the program lowered for CUDA. The seconds are ESTIMATED, not measured.\n"
    )
    columns = "Sweep", "Type", "Converged", "GFLOP", "GB", "Kernels", "Waits"
    print(f"| {' | '.join(columns)} | Estimated seconds on an H100 | Mostly |\n{'| --- ' * 9}|")
    for name in arguments.names or NAMES:
        for dtype in [arguments.type] if arguments.type else ["float32", "float64"]:
            report(name, arguments.scale, getattr(np, dtype), arguments.sample)


if __name__ == "__main__":
    main()
