"""Small jobs, where fixed costs are the whole wait. Each figure is a median of three processes.

The data is made beforehand, so that a new process has imported nothing else on jaxreg's behalf.
"""

import statistics
import time
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

import jaxreg as jr
from benchmarks import optimizers
from benchmarks.case import OURS
from benchmarks.measure import REPEATS, Bench, all_converged, measure, print_header, print_row
from benchmarks.problems import correlated_design
from benchmarks.process import in_new_process, resident

SHAPES = [(rows, features) for rows in range(288, 313) for features in range(11, 31)]
PATIENCE = 10  # seconds, after which the remaining shapes are left out
LAM = 0.1

Row = tuple[str, str, str, bool]  # the job, what was measured, the target, and convergence


def in_new_processes(function: Callable[..., Any], *arguments: Any) -> tuple[Any, ...]:
    """The median of each figure that ``function`` returns, and whether its last always holds."""
    calls = [in_new_process(function, *arguments) for _ in range(REPEATS)]
    *figures, flags = zip(*calls, strict=True)
    return *map(statistics.median, figures), all(flags)


def diabetes() -> tuple[np.ndarray, np.ndarray]:
    from sklearn.datasets import load_diabetes

    return load_diabetes(return_X_y=True)


def time_cross_validate(X: np.ndarray, y: np.ndarray, loss: Any) -> tuple[float, bool]:
    start = time.perf_counter()
    result = jr.cross_validate(X, y, loss, jr.l1())
    return time.perf_counter() - start, all_converged(result)


def first_cross_validate(bench: Bench) -> Row:
    seconds, converged = in_new_processes(time_cross_validate, *diabetes(), "squared")
    return "First `cross_validate` on the diabetes data", f"{seconds:.3g} s", "0.1 s", converged


def time_fits(X: np.ndarray, y: np.ndarray) -> tuple[float, bool]:
    seconds = []
    for _ in range(101):
        start = time.perf_counter()
        result = jr.fit(X, y, penalty=LAM * jr.l1())
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:]), all_converged(result)


def repeated_fit(bench: Bench) -> Row:
    seconds, converged = in_new_processes(time_fits, *diabetes())
    return "A repeated `fit` on the diabetes data", f"{1e3 * seconds:.3g} ms", "1 ms", converged


def our_lasso(X: np.ndarray, y: np.ndarray) -> Any:
    return jr.fit(X, y, penalty=LAM * jr.l1())


def time_shapes(
    lasso: Callable[..., Any], tables: list[tuple[np.ndarray, np.ndarray]]
) -> tuple[float, int, float, bool]:
    """Seconds for a shape, the shapes done, the MB gained after the first, and convergence."""
    seconds, memory, converged = [], [], True
    for X, y in tables:
        start = time.perf_counter()
        result = lasso(X, y)
        seconds.append(time.perf_counter() - start)
        converged &= bool(getattr(result, "converged", True))
        memory.append(resident("VmRSS"))
        if sum(seconds) > PATIENCE:
            break
    return statistics.fmean(seconds), len(seconds), memory[-1] - memory[0], converged


def many_shapes(bench: Bench) -> Row:
    tables = []
    for seed, shape in enumerate(SHAPES):
        rng = np.random.default_rng(seed)
        X = correlated_design(rng, *shape)
        tables.append((X, X[:, ::4] @ rng.normal(size=X[0, ::4].size) + rng.normal(size=len(X))))
    seconds, done, growth, converged = in_new_processes(time_shapes, our_lasso, tables)
    measured = f"{1e3 * seconds:.3g} ms each; memory grew by {growth:.1f} MB over {done} shapes"
    if bench.admits("scikit-learn Lasso"):
        from sklearn.linear_model import Lasso

        theirs = min(time_shapes(Lasso(LAM).fit, tables)[0] for _ in range(REPEATS))
        measured = f"{theirs / seconds:.3g}× scikit-learn ({1e3 * theirs:.3g} ms), at {measured}"
    job = f"A lasso on each of {len(SHAPES)} shapes near 300 × 20"
    return job, measured, "2×, in flat memory", converged


def own_logistic(y: Any, z: Any) -> Any:
    return jnp.logaddexp(0, z) - y * z


def own_loss(bench: Bench) -> Row:
    """The logistic loss written as a function, so that both calls solve the same model."""
    X, signal = optimizers.regression_data(1_000, 100)
    y = (2 * signal + np.random.default_rng(1).logistic(size=len(X)) > 0).astype(float)
    own, converged = in_new_processes(time_cross_validate, X, y, own_logistic)
    built_in, also = in_new_processes(time_cross_validate, X, y, "logistic")
    measured = f"{own:.3g} s, or {own / built_in:.3g} times the built-in loss ({built_in:.3g} s)"
    job = "First `cross_validate` under a user's loss, 1,000 × 100"
    return job, measured, "1 s, or 4 times the built-in loss", converged and also


def time_minimize(who: str, problem: optimizers.Regression) -> tuple[float, float, bool]:
    return measure("minimize", who, problem, None)[:3]


def first_minimize(bench: Bench) -> Row:
    """jaxopt too starts in a new process, and its compilation counts as jaxreg's does."""
    problem = optimizers.make_lasso(300, 20)
    seconds, error, converged = in_new_processes(time_minimize, OURS, problem)
    measured = f"{seconds:.3g} s (error {error:.0e})"
    for peer in bench.peers("minimize"):
        with bench.skipping(peer.name):
            theirs, error, _ = in_new_processes(time_minimize, peer.name, problem)
            beside = f"{theirs / seconds:.2f}× jaxopt ({theirs:.3g} s, error {error:.0e})"
            measured = f"{beside}, at {measured}"
    return "First `minimize` of a lasso, 300 × 20", measured, "0.7× jaxopt", converged


JOBS = {
    "diabetes-cv": first_cross_validate,
    "repeated-fit": repeated_fit,
    "shapes": many_shapes,
    "own-loss": own_loss,
    "first-minimize": first_minimize,
}
NAMES = tuple(JOBS)


def report(bench: Bench, names: list[str]) -> None:
    print_header("Small jobs", "Job", "Measured", "Target", "Converged")
    for name in names:
        with bench.skipping(f"`{name}`"):
            *cells, converged = JOBS[name](bench)
            print_row(*cells, "yes" if converged else "no")
