"""Time jaxreg beside its peers: the first call, small jobs, and later calls at equal accuracy."""

import argparse
import importlib.metadata
import os

import jax

from benchmarks import equal, external, first, small
from benchmarks.case import CORES
from benchmarks.measure import CASES, Bench
from benchmarks.process import new_process, processor

SECTIONS = {"first": first, "small": small, "equal": equal}


def select(words: list[str], is_redrawn: bool) -> dict[str, list[str]]:
    """The cases of each section. A section runs whole unless some of its cases are named."""
    asked = [title for title in SECTIONS if title in words]
    named = [word for word in dict.fromkeys(words) if word not in SECTIONS]
    offered = {title: list(SECTIONS[title].NAMES) for title in asked or SECTIONS}
    if is_redrawn:
        drawn = {name for name, case in CASES.items() if case.is_drawn}
        offered = {title: [n for n in names if n in drawn] for title, names in offered.items()}
    known = dict.fromkeys(name for names in offered.values() for name in names)
    if unknown := [name for name in named if name not in known]:
        raise ValueError(f"no such case: {', '.join(unknown)}; choose from {', '.join(known)}")
    if not known:
        raise ValueError("--seed and --rho apply to none of these cases")
    return {
        title: chosen or names
        for title, names in offered.items()
        if (chosen := [name for name in named if name in names]) or (names and (asked or not named))
    }


def describe(bench: Bench) -> None:
    installed = {d.name: d.version for d in importlib.metadata.distributions()}
    names = ["jax"]
    if bench.peer is not None:
        installed |= {"glmnet": external.glmnet_version()}
        names += [
            "scikit-learn",
            "glmnet",
            "skglm",
            "jaxopt",
            "himalaya",
            "glum",
            "cvxpy",
        ]
    print(", ".join(f"{name} {installed.get(name) or 'missing'}" for name in names))
    backend = bench.process.submit(jax.default_backend).result()
    print(f"{CORES} cores of {processor()}; JAX runs on {backend}")


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog=" ".join(
            f"Cases of {title}: {', '.join(s.NAMES)}." for title, s in SECTIONS.items()
        ),
    )
    parser.add_argument("names", nargs="*", help=f"sections ({', '.join(SECTIONS)}) and cases")
    peers = parser.add_mutually_exclusive_group()
    peers.add_argument("--alone", action="store_true", help="run jaxreg without its peers")
    peers.add_argument("--peer", default="", help="run only the peers whose name contains this")
    parser.add_argument("--seed", type=int, help="draw other data")
    parser.add_argument("--rho", type=float, help="the correlation of neighbouring columns")
    arguments = parser.parse_intermixed_args()
    draw = {name: value for name in ("seed", "rho") if (value := vars(arguments)[name]) is not None}
    try:
        chosen = select(arguments.names, bool(draw))
    except ValueError as error:
        parser.error(str(error))
    # A first call finds nothing compiled, and on a GPU the processes share its memory.
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    with new_process() as process:
        bench = Bench(process, None if arguments.alone else arguments.peer, draw)
        describe(bench)
        for title, names in chosen.items():
            SECTIONS[title].report(bench, names)
            bench.print_notes()


if __name__ == "__main__":
    main()
