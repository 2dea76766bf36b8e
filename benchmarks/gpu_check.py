"""Compile jaxreg's programs for an H100 with XLA's GPU compiler. It needs no GPU, and runs nothing.

Each program must keep its temporaries within the budget and one copy of its input, and must ask for
full precision in every product but the shared Hessian's. Each is timed in a process of its own.
"""

import argparse
import concurrent.futures
import multiprocessing
import os
import re
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

# Autotuning needs the device.
os.environ["XLA_FLAGS"] = "--xla_gpu_autotune_level=0"
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"

import jax
import numpy as np
import optax
from jax.experimental import topologies

import jaxreg as jr

MEMORY = 2**32
# The published figures of the H100 SXM.
DEVICE = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "l2_cache_size": 50 * 2**20,
    "device_memory_size": 84_929_347_584,
    "memory_bandwidth": 3_352_320_000_000,
}
TALL = (200_000, 500), (200_000,)
MIDDLING = (20_000, 500), (20_000,)


class Case(NamedTuple):
    function: Callable[[Any, Any], Any]  # of X and y
    shapes: tuple[tuple[int, ...], tuple[int, ...]]
    shares_hessian: bool = False


class Compiled(NamedTuple):
    seconds: float
    kernels: int
    temporaries: int
    rough_products: int


def sweep(loss: str) -> Callable[[Any, Any], Any]:
    def scores(X: Any, y: Any) -> Any:
        lams = np.geomspace(0.3, 0.003, 50)
        folds = np.arange(len(X)) % 10
        options = {"method": "products", "memory": MEMORY}
        return jr.cross_validate(X, y, loss, lams=lams, folds=folds, **options).mean

    return scores


def least_squares(w: Any, data: Any) -> Any:
    return ((data[0] @ w - data[1]) ** 2).mean() / 2


def minimizer(penalty: jr.Penalty, solver: jr.Solver) -> Callable[[Any, Any], Any]:
    def params(X: Any, y: Any) -> Any:
        return jr.minimize(least_squares, 0 * X[0], (X, y), penalty=penalty, solver=solver).params

    return params


def step_of(transformation: optax.GradientTransformation) -> Callable[[Any, Any], Any]:
    def step(X: Any, y: Any) -> Any:
        w = X[0]
        updates, _ = transformation.update(X[1] * y[0], transformation.init(w), w)
        return optax.apply_updates(w, updates)

    return step


def derivative(case: Case) -> Case:
    """Of the sum of its result, in y."""
    return case._replace(function=jax.grad(lambda X, y: case.function(X, y).sum(), 1))


LASSO = 0.1 * jr.l1()
RIDGE = 0.1 * jr.l2()
CASES = {
    "many-lasso": Case(sweep("squared"), ((1_000, 200), (1_000, 10_000)), shares_hessian=True),
    "tall-cv": Case(sweep("squared"), TALL, shares_hessian=True),
    "logistic-cv": Case(sweep("logistic"), ((100_000, 200), (100_000,)), shares_hessian=True),
    "wide-cv": Case(sweep("squared"), ((200, 20_000), (200,))),
    "fit": Case(lambda X, y: jr.fit(X, y, "logistic", LASSO).coef, MIDDLING),
    "ridge": Case(lambda X, y: jr.ridge(X, y, 0.1).coef, MIDDLING),
    "gradient": Case(minimizer(RIDGE, jr.GradientDescent()), MIDDLING),
    "sgd": Case(minimizer(RIDGE, jr.SGD(0.01)), MIDDLING),
    "proximal": Case(minimizer(LASSO, jr.ProximalGradient()), MIDDLING),
    "projected": Case(minimizer(jr.l2_ball(squared_radius=1.0), jr.ProjectedGradient()), MIDDLING),
    "lbfgs": Case(minimizer(RIDGE, jr.LBFGS()), MIDDLING),
    "svrg": Case(minimizer(LASSO, jr.SVRG()), MIDDLING),
    "optax": Case(minimizer(RIDGE, jr.Optax(optax.adam(0.01))), MIDDLING),
    "primal-dual": Case(
        minimizer(LASSO + jr.linear_constraint(np.ones(500), 0, 0), jr.PrimalDual()), MIDDLING
    ),
    "proximal-sgd": Case(step_of(jr.proximal_sgd(0.01, LASSO)), MIDDLING),
    "proximal-adagrad": Case(step_of(jr.proximal_adagrad(0.01, LASSO)), MIDDLING),
    "proximal-adam": Case(step_of(jr.proximal_adam(0.01, LASSO)), MIDDLING),
}
for name in "logistic-cv", "fit", "ridge", "proximal", "proximal-adam":
    CASES[f"grad-{name}"] = derivative(CASES[name])


def on_h100() -> jax.sharding.Sharding:
    figures = " ".join(f"{name}: {value}" for name, value in DEVICE.items())
    config = (
        'platform_name: "CUDA" dnn_version_info { major: 9 } runtime_version { major: 13 } '
        f"gpu_device_info {{ cuda_compute_capability {{ major: 9 }} {figures} }}"
    )
    topology = topologies.get_topology_desc("", "cuda", target_config=config, topology="1x1x1")
    mesh = jax.sharding.Mesh(np.array(topology.devices[:1]), "device")
    return jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec())


def compile_case(name: str) -> Compiled:
    case = CASES[name]
    sharding = on_h100()
    arguments = [
        jax.ShapeDtypeStruct(shape, np.float32, sharding=sharding) for shape in case.shapes
    ]
    start = time.perf_counter()
    lowered = jax.jit(case.function).lower(*arguments)
    program = lowered.compile()
    seconds = time.perf_counter() - start
    products = [line for line in lowered.as_text().splitlines() if "stablehlo.dot_general" in line]
    size = case.shapes[0][1]
    shared = rf"precision = \[HIGH, HIGH\].*-> tensor<({size}x)?{size}xf32>"
    return Compiled(
        seconds=seconds,
        kernels=len(re.findall(r" (fusion|custom-call)\(", program.as_text())),
        temporaries=program.memory_analysis().temp_size_in_bytes,
        rough_products=sum(
            "HIGHEST" not in line and not (case.shares_hessian and re.search(shared, line))
            for line in products
        ),
    )


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of {', '.join(CASES)}")
    names = parser.parse_args().names or list(CASES)
    if unknown := set(names) - set(CASES):
        parser.error(f"no such program: {', '.join(unknown)}")
    print("| Program | Seconds | Kernels | Temporaries, MiB |\n| --- | --- | --- | --- |")
    faults = []
    spawning = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, spawning, max_tasks_per_child=1) as pool:
        for name, found in zip(names, pool.map(compile_case, names), strict=True):
            megabytes = found.temporaries / 2**20
            print(f"| `{name}` | {found.seconds:.1f} | {found.kernels} | {megabytes:,.0f} |")
            if found.temporaries > MEMORY + 4 * sum(map(np.prod, CASES[name].shapes)):
                faults.append(f"{name}: its temporaries are over the budget")
            if found.rough_products:
                faults.append(f"{name}: {found.rough_products} products lack full precision")
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
