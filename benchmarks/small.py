"""The first call and later ones on the diabetes data, with and without JAX's persistent cache."""

import statistics
import tempfile
import time

from benchmarks.process import in_new_process

CALLS = "fit", "cross_validate"


def _time(call: str, cache: str | None) -> tuple[float, float]:
    import jax
    from sklearn.datasets import load_diabetes

    import jaxreg as jr

    jax.config.update("jax_compilation_cache_dir", cache)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    (X, y), seconds = load_diabetes(return_X_y=True), []
    for _ in range(50):
        start = time.perf_counter()
        getattr(jr, call)(X, y, penalty=0.1 * jr.l1())
        seconds.append(time.perf_counter() - start)
    return seconds[0], statistics.median(seconds)


def report() -> None:
    """Each figure is the median over three new processes."""
    print("\n| Call | First, s | First with a full cache, s | Later, ms |\n" + "| --- " * 4 + "|")
    for call in CALLS:
        with tempfile.TemporaryDirectory() as cache:
            in_new_process(_time, call, cache)
            cold, warm = ([in_new_process(_time, call, c) for _ in range(3)] for c in (None, cache))
        first, later = map(statistics.median, zip(*cold, strict=True))
        cached = statistics.median(seconds for seconds, _ in warm)
        print(f"| `{call}` | {first:.2f} | {cached:.2f} | {1e3 * later:.2g} |", flush=True)
