"""The benchmarks for a GPU, rehearsed on the CPU."""

import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest
from jax import lax
from support import child_environment

from benchmarks import accelerator
from benchmarks.counting import Kernel, count
from jaxreg._core.arrays import apply_if, repeat_while


@pytest.mark.slow
def test_the_gpu_benchmark_checks_answers_and_then_writes_each_row(tmp_path):
    arguments = "squared", "many-lasso", "--small", "--types", "float32", "--minutes", "30"
    output = tmp_path / "rows.md"
    subprocess.run(
        [sys.executable, "-m", "benchmarks.accelerator", *arguments, "--output", output],
        cwd=Path(__file__).parents[1],
        env={k: v for k, v in child_environment().items() if k != "JAXREG_CORE"},
        check=True,
    )
    text = output.read_text(encoding="utf-8")
    assert text.index("squared, float32, on cpu: right") < text.index("| many-lasso")
    rows = [line.split(" | ") for line in text.splitlines() if line.startswith("| many-lasso")]
    assert [row[1] for row in rows[:3]] == [
        "jaxreg, JAX engine",
        "jaxreg, native engine",
        "scikit-learn lasso_path",
    ]
    assert all(float(row[3]) > 0 and float(row[4]) > 0 for row in rows[:3])
    assert "later, to jaxreg, native engine" in text


def test_a_row_that_overruns_is_stopped():
    assert accelerator.within(1, time.sleep, 600) == ([], "stopped after 1 s")


def test_the_count_of_a_small_program_is_the_one_by_hand():
    def program(A, limit):
        def step(state):
            k, v = state
            v = apply_if(k % 2 == 0, lambda v: A.T @ v, v)
            return k + 1, lax.fori_loop(0, 3, lambda _, v: A @ v, v)

        with jax.default_matmul_precision("highest"):
            return repeat_while(lambda state: state[0] < limit, step, (0, A[0]), 100)[0][1]

    large = jax.ShapeDtypeStruct((100, 100), np.float32)
    counts, _ = count(program, (np.eye(2, dtype="f"), 6), (large, 6))
    products = {kernel: times for kernel, times in counts.items() if kernel.operations}
    assert products == {Kernel("product", 2 * 100**2, 4 * (100**2 + 200)): 6 * 3 + 3}
    assert counts[Kernel("wait")] == 7 + 6
