"""The first call: building the penalty and one call at default settings, in a new process.

jaxreg's time is the median over three new processes, after import. A peer has its code loaded,
keeps its own default tolerance, and gets the best of three calls. Memory is the largest of the
three peaks, above what the process held with its imports and the input.
"""

import functools
import statistics
from typing import Any

from benchmarks import additive, breadth, real, sweeps
from benchmarks.case import OURS, Contender
from benchmarks.measure import (
    CASES,
    Bench,
    Measurement,
    fastest,
    measure,
    megabytes,
    print_header,
    print_row,
    settle,
    take_turns,
)
from benchmarks.process import in_new_process

HEADLINE = *real.SETS, *sweeps.PEERS
OTHERS = (
    "mcp-path",
    "svc",
    "linear-svc",
    "kernel-ridge",
    "cox-wide",
    "cox-tall",
    "tariff",
    *additive.NAMES,
)
NAMES = *HEADLINE, *breadth.MODELS, *OTHERS
COLUMNS = (
    *("Problem", "Peer", "Ratio", "jaxreg, s", "Peer, s", "Error", "Peer's error"),
    *("Converged", "Extra peak MB", "Input + output MB"),
)


def call_peer(name: str, peer: Contender, problem: Any) -> Measurement:
    """Its first call that counts, which always has an error."""
    if peer.compiles:
        measure(name, peer.name, problem, None)
    settle()
    found = measure(name, peer.name, problem, None)
    if found.error is not None:
        return found
    return found._replace(
        error=measure(name, peer.name, CASES[name].rehearsal(problem), None).error
    )


def compare(bench: Bench, name: str) -> float | None:
    """Print the case's row, and return its ratio if a peer ran."""
    problem = bench.problem(name)
    runs = {OURS: functools.partial(in_new_process, measure, name, OURS, problem, None)}
    found: dict[str, list[Measurement]] = {OURS: []}
    for peer in bench.peers(name):
        with bench.skipping(f"{peer.name} on `{name}`"):
            found[peer.name] = [call_peer(name, peer, problem)]
            runs[peer.name] = functools.partial(measure, name, peer.name, problem, None)
    take_turns(runs, found)
    ours = found.pop(OURS)
    seconds = statistics.median(each.seconds for each in ours)
    cells = {
        "Problem": f"`{name}`",
        "jaxreg, s": f"{seconds:.3g}",
        "Error": f"{max(each.error for each in ours):.0e}",
        "Converged": "yes" if all(each.converged for each in ours) else "no",
        "Extra peak MB": f"{max(each.extra_mb for each in ours):.0f}",
        "Input + output MB": f"{megabytes((problem.X, problem.y)):.1f} + {ours[0].output_mb:.1f}",
    }
    ratio = None
    if found:
        best, *slower = sorted(found, key=lambda who: fastest(found[who]))
        ratio = fastest(found[best]) / seconds
        cells |= {"Peer": best, "Ratio": f"{ratio:.2f}×", "Peer, s": f"{fastest(found[best]):.3g}"}
        cells["Peer's error"] = f"{found[best][0].error:.0e}"
        bench.notes += [f"Slower on `{name}`: {p}, {fastest(found[p]):.3g} s." for p in slower]
    print_row(*(cells.get(column, "") for column in COLUMNS))
    return ratio


def table(bench: Bench, title: str, names: list[str]) -> dict[str, float]:
    if names:
        print_header(title, *COLUMNS)
    ratios = {}
    for name in names:
        with bench.skipping(f"`{name}`"):
            if (ratio := compare(bench, name)) is not None:
                ratios[name] = ratio
    return ratios


def print_mean(ratios: dict[str, float], count: int) -> None:
    mean, least = statistics.geometric_mean(ratios.values()), min(ratios, key=ratios.__getitem__)
    print(f"\nGeometric mean over {len(ratios)} of the {count} problems: {mean:.2f}×.")
    print(f"Least ratio: {ratios[least]:.2f}×, on `{least}`.")


def report(bench: Bench, names: list[str]) -> None:
    for title, members in ("First call", HEADLINE), ("Breadth", breadth.MODELS):
        if ratios := table(bench, title, [name for name in names if name in members]):
            print_mean(ratios, len(members))
    table(bench, "First call, outside the means", [name for name in names if name in OTHERS])
