"""MRI of 256 × 256 complex pixels under isotropic total variation, to 1e-4 of the optimum.

jaxreg runs at its default settings, and decides for itself when to stop. Its first call is the
median over three new processes, after import and with compilation. PyProximal and a Chambolle–Pock
loop under ``jit`` are told the fewest iterations that reach the accuracy, and get the best of three
calls. Each runs with equal primal and dual steps, as textbooks have them, and with the best of
several ratios. Run ``python -m benchmarks.imaging``, with values of λ to try others.
"""

import argparse
import functools
import importlib.util
import os
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jaxreg as jr
from benchmarks.case import CORES
from benchmarks.measure import REPEATS, print_header, print_row, settle
from benchmarks.process import in_new_process, processor
from examples.inverse_problems import misfit, scan

SIDE, ACCURACY = 256, 1e-4
LAMS = 0.002, 0.005, 0.02
PRIMAL_STEPS = 1 / 3, 0.7, 1.5, 3.0, 6.0  # the first is about equal to the dual step
MOST_ITERATIONS, STRIDE = 6000, 10


class Problem(NamedTuple):
    mask: np.ndarray
    measured: np.ndarray
    lam: float


def differences(image: Array) -> Array:
    down = jnp.pad(image[1:] - image[:-1], ((0, 1), (0, 0)))
    return jnp.stack([down, jnp.pad(image[:, 1:] - image[:, :-1], ((0, 0), (0, 1)))])


def divergence(field: Array) -> Array:
    down, across = (
        jnp.pad(field[0, :-1], ((1, 1), (0, 0))),
        jnp.pad(field[1, :, :-1], ((0, 0), (1, 1))),
    )
    return down[1:] - down[:-1] + across[:, 1:] - across[:, :-1]


def lengths(field: Array) -> Array:
    squares = field.real**2 + field.imag**2
    return jnp.sqrt(squares[0] + squares[1])


@jax.jit
def objective(problem: Problem, image: Array) -> Array:
    return misfit(image, problem[:2]) + problem.lam * lengths(differences(image)).sum()


@jax.jit
def chambolle_pock(problem: Problem, step: float, count: int, state=None):
    """The misfit's prox is exact, by two Fourier transforms. The image comes first."""
    mask, measured, lam = problem

    def iterate(_, state):
        image, ahead, dual = state
        dual += differences(ahead) / (8 * step)
        dual *= lam / jnp.maximum(lam, lengths(dual))
        spectrum = jnp.fft.fft2(image + step * divergence(dual), norm="ortho")
        new = jnp.fft.ifft2((spectrum + step * measured) / (1 + step * mask), norm="ortho")
        return new, 2 * new - image, dual

    zeros = jnp.zeros_like(measured)
    return lax.fori_loop(0, count, iterate, state or (zeros, zeros, differences(zeros)))


def by_hand(problem: Problem, step: float, count: int, watch: Callable | None = None) -> None:
    state = None
    for _ in range(count // STRIDE if watch else 1):
        state = jax.block_until_ready(
            chambolle_pock(problem, step, STRIDE if watch else count, state)
        )
        if watch:
            watch(state[0], STRIDE)


def by_pyproximal(problem: Problem, step: float, count: int, watch: Callable | None = None) -> None:
    """Its `PrimalDual`, on the stacked operator. That spares it a linear solve in each prox."""
    import pylops
    import pyproximal

    shape, places = (SIDE, SIDE), np.flatnonzero(problem.mask)
    fourier = pylops.signalprocessing.FFT2D(shape, norm="ortho", engine="scipy", dtype=complex)
    sampling = pylops.Restriction(SIDE**2, places, dtype=complex) @ fourier
    operator = pylops.VStack([sampling, pylops.Gradient(shape, kind="forward", dtype=complex)])
    terms = [pyproximal.L2(b=problem.measured.ravel()[places]), pyproximal.L21(2, problem.lam)]
    pyproximal.optimization.primaldual.PrimalDual(
        pyproximal.L2(sigma=0.0),
        pyproximal.VStack(terms, nn=[len(places), 2 * SIDE**2]),
        operator,
        np.zeros(SIDE**2, complex),
        tau=step,
        mu=1 / (9 * step),
        niter=count,
        callback=watch and (lambda image: watch(image.reshape(shape), 1)),
    )


def by_jaxreg(problem: Problem, tol: float | None = None) -> jr.Solution:
    penalty = problem.lam * jr.total_variation(axis=(0, 1), isotropic=True)
    return jr.minimize(misfit, 0 * problem.measured, problem[:2], penalty=penalty, tol=tol)


def seconds_of(call: Callable[[], object]) -> float:
    settle()
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def first_and_later(problem: Problem) -> tuple[float, float, jr.Solution]:
    call = functools.partial(by_jaxreg, problem)
    return seconds_of(call), seconds_of(call), call()


def iterations(peer: Callable, problem: Problem, step: float, goal: float, most: int) -> int | None:
    """The fewest that bring the objective down to ``goal``, or None if ``most`` do not."""
    taken = 0

    def watch(image: Array, count: int) -> None:
        nonlocal taken
        taken += count
        if objective(problem, image) <= goal:
            raise InterruptedError

    try:
        peer(problem, step, most, watch)
    except InterruptedError:
        return taken
    return None


def peer_cells(peer: Callable, problem: Problem, goal: float, ours: float) -> list[str]:
    """With equal steps and with the best: its seconds, its iterations, and its time over ours."""
    counts: dict[float, int] = {}
    for step in PRIMAL_STEPS:
        most = min(counts.values(), default=MOST_ITERATIONS)
        if count := iterations(peer, problem, step, goal, most):
            counts[step] = count

    def cell(step: float | None) -> str:
        if step not in counts:
            return f"over {MOST_ITERATIONS} iterations"
        call = functools.partial(peer, problem, step, counts[step])
        seconds = min(seconds_of(call) for _ in range(REPEATS))
        return f"{seconds:.3g} s, {counts[step]} iterations: {seconds / ours:.2f}×"

    return [cell(PRIMAL_STEPS[0]), cell(min(counts, key=counts.__getitem__, default=None))]


def compare(lam: float) -> None:
    _, mask, measured = scan(SIDE)
    problem = Problem(mask, measured, lam)
    firsts, laters, (found, *_) = zip(
        *(in_new_process(first_and_later, problem) for _ in range(REPEATS)), strict=True
    )
    first, later = statistics.median(firsts), min(laters)
    with jax.enable_x64(True):
        ends = by_jaxreg(problem, 1e-4).params, chambolle_pock(problem, 1.0, MOST_ITERATIONS)[0]
        best = min(float(objective(problem, image)) for image in ends)
        goal, error = best * (1 + ACCURACY), float(objective(problem, found.params)) / best - 1
        ours = f"{error:.0e}", "yes" if found.converged else "no"
        if importlib.util.find_spec("pyproximal"):
            cells = peer_cells(by_pyproximal, problem, goal, first)
            print_row(f"{lam:g}", "First", f"{first:.3g}", *ours, "PyProximal", *cells)
        else:
            print_row(f"{lam:g}", "First", f"{first:.3g}", *ours, "PyProximal is missing", "", "")
        cells = peer_cells(by_hand, jax.device_put(problem), goal, later)
        print_row(f"{lam:g}", "Later", f"{later:.3g}", *ours, "Loop under `jit`", *cells)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.imaging", description=__doc__)
    parser.add_argument("lams", nargs="*", type=float, default=LAMS)
    lams = parser.parse_args().lams
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"  # a first call finds nothing compiled
    print(f"jax {jax.__version__}; {CORES} cores of {processor()}")
    columns = "λ", "Call", "jaxreg, s", "Error", "Converged", "Peer"
    print_header("MRI under total variation", *columns, "With equal steps", "With its best steps")
    for lam in lams:
        compare(lam)


if __name__ == "__main__":
    main()
