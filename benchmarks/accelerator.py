"""Large sweeps on JAX's default device, beside the native engine and the peers on its host.

It checks answers first, and prints each row as it ends. It needs no network and no installation.
Every row has a new process and a share of the time, so that none can cost the others theirs.
"""

import argparse
import concurrent.futures
import contextlib
import dataclasses
import functools
import importlib
import importlib.util
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks import answers, problems, sweeps
from benchmarks.case import CORES, Contender
from benchmarks.external import glmnet_version
from benchmarks.problems import ACCURACY, Problem
from benchmarks.process import processor

NAMES = "many-lasso", "tall-cv", "logistic-cv", "many-ridge"
NATIVE = "jaxreg, native engine"
LATER_CALLS, PATIENCE = 3, 5  # later calls stop after so many, or after so many seconds
ROOT = Path(__file__).parents[1]


def within(seconds: float, generate: Callable[..., Iterator[Any]], *arguments: Any) -> Any:
    """What a generator yields in a new process in that time, and why it fell short, if it did."""
    context, end, found = multiprocessing.get_context("spawn"), time.monotonic() + seconds, []
    if seconds < 1:
        return found, "no time was left"
    reader, writer = context.Pipe(duplex=False)
    process = context.Process(target=_relay, args=(writer, generate, arguments))
    process.start()
    writer.close()
    try:
        while reader.poll(max(end - time.monotonic(), 0)):
            is_last, value = reader.recv()
            if is_last:
                return found, value
            found.append(value)
        return found, f"stopped after {seconds:.0f} s"
    except EOFError:
        return found, "its process died"
    finally:
        process.kill()
        with contextlib.suppress(ProcessLookupError):  # its children would slow the next rows
            os.killpg(process.pid, signal.SIGKILL)
        process.join()
        reader.close()


def _relay(writer: Any, generate: Callable[..., Iterator[Any]], arguments: Any) -> None:
    os.setpgid(0, 0)
    warnings.simplefilter("ignore")  # the judge decides what is solved
    try:
        for value in generate(*arguments):
            writer.send((False, value))
        writer.send((True, ""))
    except Exception as error:  # the other rows go on
        writer.send((True, f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"))


def _checked(loss: str, dtype: str) -> Iterator[Any]:
    yield jax.devices()[0].device_kind, *answers.check(loss, dtype)


def _calls(contender: Contender, problem: Problem, core: str | None) -> Iterator[Any]:
    """The seconds of each call at default settings, and the objectives that the first reached."""
    if not contender.compiles:
        jax.config.update("jax_platforms", "cpu")
    jax.devices()  # starting the device's driver is no part of a call
    for module in contender.imports:
        importlib.import_module(module)
    if core:
        importlib.import_module("jaxreg._native").__path__.append(core)
    spent, objectives = 0.0, None
    for call in range(1 + LATER_CALLS):
        start = time.perf_counter()
        output, _, seconds = contender.run(problem, None)
        seconds = seconds or time.perf_counter() - start
        if call == 0 and output is not None:
            objectives = problems.objectives(problem, *output)
        yield seconds, objectives
        if (spent := spent + seconds * (call > 0 or not contender.compiles)) > PATIENCE:
            return


def _built(folder: str) -> Iterator[str]:
    flags = "--quiet", "--no-build-isolation", "--no-deps", "--no-index", "--target", folder
    command = [sys.executable, "-m", "pip", "install", *flags, str(ROOT)]
    environment = os.environ | {"JAXREG_REQUIRE_CORE": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(done.stderr[-300:])
    yield str(Path(folder, "jaxreg", "_native"))


def build_core(folder: str, seconds: float) -> tuple[str | None, str]:
    """Where a newly built core is, if there was none; and why there is none, if that failed."""
    if importlib.util.find_spec("jaxreg._native._processor"):
        return None, ""
    found, failure = within(seconds, _built, folder)
    return next(iter(found), None), failure


def contenders(name: str, types: list[str], has_core: bool) -> list[tuple[Contender, str]]:
    def ours(label: str, method: str) -> Contender:
        run = functools.partial(sweeps.jaxreg, method=method, progress=False)
        return Contender(label, run, compiles=method == "products")

    peers = [each for each in sweeps.PEERS[name] if each.name != "glmnet" or glmnet_version()]
    on_host = [ours(NATIVE, "coordinates")] * has_core + peers
    on_device = [(ours("jaxreg, JAX engine", "products"), dtype) for dtype in types]
    return on_device + [(each, "float64") for each in on_host]


def draw(name: str, scale: int, is_small: bool) -> Problem:
    if not is_small:
        return problems.make(name, scale=scale)
    whole = problems.make(name)
    y = whole.y[:300] if whole.y.ndim == 1 else whole.y[:300, :12]
    folds = None if whole.folds is None else whole.folds[:300] % 3
    return dataclasses.replace(whole, X=whole.X[:300, :20], y=y, folds=folds, lams=whole.lams[::10])


@dataclasses.dataclass(eq=False)
class Row:
    contender: Contender
    dtype: str
    seconds: list[float]
    objectives: np.ndarray | None


def compare(name: str, rows: list[Row]) -> list[str]:
    """The device's ratios. It gets none where its answer is worse than the accuracy allows."""
    judged = [row.objectives for row in rows if row.objectives is not None]
    natives = [row for row in rows if row.contender.name == NATIVE]
    peers = [row for row in rows if not row.contender.compiles and row not in natives]
    lines = []
    for row in (row for row in rows if row.contender.compiles):
        least = np.min(judged, axis=0)
        excess = ((row.objectives - least) / least[0]).max()
        ratios = []
        for others in filter(None, (peers, natives)) if excess <= ACCURACY else ():
            best = min(others, key=lambda other: min(other.seconds))
            first, later = best.seconds[0] / row.seconds[0], min(best.seconds) / min(row.seconds)
            ratios.append(f"{first:.2g}× at first and {later:.3g}× later, to {best.contender.name}")
        words = "; ".join([f"excess objective {excess:.0e}", *ratios])
        lines.append(f"- {name}, {row.dtype}: {words}.")
    return lines


def run(arguments: argparse.Namespace, folder: str, say: Callable[[str], None]) -> bool:
    """Whether every answer on the device was right, and every sweep there ran."""
    end, types = time.monotonic() + 60 * arguments.minutes, arguments.types
    chosen = arguments.names or [*answers.SHAPES, *NAMES]
    cases = [(loss, dtype) for loss in answers.SHAPES if loss in chosen for dtype in types]
    say(f"jax {jax.__version__}, and {CORES} cores of {processor()}\n\n## Answers\n")
    is_sound, allowed = True, 60 * arguments.minutes / 4
    with concurrent.futures.ThreadPoolExecutor(max(CORES // 2, 2)) as pool:
        build = pool.submit(build_core, folder, allowed)
        until = time.monotonic() + allowed
        checks = pool.map(lambda case: within(until - time.monotonic(), _checked, *case), cases)
        for (loss, dtype), (found, failure) in zip(cases, checks, strict=True):
            device, is_right, errors = found[0] if found else ("the device", False, failure)
            say(f"- {loss}, {dtype}, on {device}: {'right' if is_right else 'FAILED'} ({errors})")
            is_sound &= is_right
        core, why_not = build.result()
    if why_not:
        say(f"\nThe native engine is left out, since it could not be built: {why_not}")
    if not glmnet_version():
        say("\nglmnet is left out, since Rscript with glmnet and doParallel is not on the PATH.")

    say("\n## Seconds\n\n| Sweep | Contender | Type | First call | Later call | Note |")
    say("| --- " * 6 + "|")
    plan = {name: contenders(name, types, not why_not) for name in NAMES if name in chosen}
    n_left, summary = sum(map(len, plan.values())), []
    for name, entrants in plan.items():
        problem, rows = draw(name, arguments.scale, arguments.small), []
        for contender, dtype in entrants:
            X, y = (values.astype(dtype, copy=False) for values in (problem.X, problem.y))
            share = (end - time.monotonic()) * min(3 / n_left, 1)  # most rows need far less
            calls, note = within(
                share, _calls, contender, dataclasses.replace(problem, X=X, y=y), core
            )
            seconds, n_left = [each for each, _ in calls], n_left - 1
            shown = (f"{min(each):.3g}" if each else "" for each in (seconds[:1], seconds[1:]))
            say(f"| {' | '.join([name, contender.name, dtype, *shown, note])} |")
            rows += [Row(contender, dtype, seconds, calls[0][1])] if calls else []
            is_sound &= bool(calls) or not contender.compiles
        summary += compare(name, rows)
    say("\n## The JAX engine's speed, as a multiple of the others'\n\n" + "\n".join(summary))
    return is_sound


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.accelerator", description=__doc__)
    known = *answers.SHAPES, *NAMES
    parser.add_argument(
        "names", nargs="*", help=f"only these checks and sweeps: {', '.join(known)}"
    )
    parser.add_argument(
        "--types", nargs="+", choices=answers.LIMITS, default=["float32", "float64"]
    )
    parser.add_argument("--scale", type=int, default=10, help="times the usual rows or targets")
    parser.add_argument("--small", action="store_true", help="rehearse on tiny problems")
    parser.add_argument("--minutes", type=float, default=7.5, help="the time allowed in all")
    parser.add_argument("--output", type=Path, help="a file to which each line is added too")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(known):
        parser.error(f"no such check or sweep: {', '.join(unknown)}")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the checks share the device
    if not arguments.small:
        os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"  # a first call finds nothing compiled

    def say(line: str) -> None:
        print(line, flush=True)
        if arguments.output:
            with arguments.output.open("a", encoding="utf-8") as file:
                print(line, file=file)

    with tempfile.TemporaryDirectory() as folder:
        sys.exit(not run(arguments, folder, say))


if __name__ == "__main__":
    main()
