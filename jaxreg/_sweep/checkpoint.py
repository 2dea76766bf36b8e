"""A folder of a sweep's finished chunks, from which it can resume."""

import copy
import functools
import hashlib
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg._backend import Job, Task
from jaxreg._core.archive import claim_archive, read_archive, write_archive
from jaxreg._core.module import PyTree
from jaxreg._core.processes import from_each
from jaxreg._data.folds import Split
from jaxreg._kernels.kernel import Kernel
from jaxreg._linear.problem import step_limit
from jaxreg._linear.scores import Score, scored_shape
from jaxreg._migrations import is_first_checkpoint
from jaxreg._penalties.custom import Custom, CustomProx, CustomSet
from jaxreg._penalties.penalty import Penalty
from jaxreg._sweep.plan import Options, Plan
from jaxreg._sweep.tables import Tables
from jaxreg.losses._negative_binomial import is_estimated

Marks = Callable[[bool], dict[str, str]]
Chunk = tuple[int, Task]  # at a grid point

_BLOCK = 2**20  # entries hashed at once
_PROBED_ROWS = 64


class Checkpoint:
    def __init__(self, folder: Any, marks: Marks, is_shared: bool) -> None:
        """Begin a folder, or check that it belongs to the sweep with these ``marks``."""
        self._folder = Path(folder, f"process-{jax.process_index()}" if is_shared else "")
        self._everyone: Any = from_each if is_shared else lambda function: [function()]
        self._everyone(functools.partial(self._claim, marks))

    def _claim(self, marks_of: Marks) -> None:
        marks_of = functools.cache(marks_of)
        folder = self._folder
        file = folder / "sweep.npz"
        # In this order: another sweep may claim the folder between the two looks.
        is_used = folder.is_file() or any(folder.glob("[!.]*"))
        if not file.exists():
            if is_used:
                raise ValueError(f"{folder} holds something else; give checkpoint a new folder")
            folder.mkdir(parents=True, exist_ok=True)
            claim_archive(file, {"checkpoint": {**marks_of(False), "probes": "own code"}}, {})
        found, _ = read_archive(file, "checkpoint")
        self.is_of_first_release = is_first_checkpoint(found)
        marks = marks_of(self.is_of_first_release)
        names = [name for name in found | marks if name != "probes"]
        if changed := [name for name in names if found.get(name) != marks.get(name)]:
            raise ValueError(
                f"the checkpoint {folder} is of a sweep with other {', '.join(changed)}; "
                "give checkpoint a new folder"
            )
        self._seal = digest(marks)

    def lams(self, compute: Callable[[], np.ndarray]) -> np.ndarray:
        """The λ grid that the folder began on, whatever another engine or release would choose."""
        if self.is_of_first_release:  # it stored none
            return compute()
        file = self._folder / "lams.npz"

        def read() -> np.ndarray | None:
            if not file.exists():
                return None
            seal, arrays = read_archive(file, "grid")
            if seal != self._seal:
                raise ValueError(f"{file} is of another sweep; give checkpoint a new folder")
            return arrays["lams"]

        def claim() -> np.ndarray | None:
            claim_archive(file, {"grid": self._seal}, {"lams": proposed})
            return read()

        stored = [lams for lams in self._everyone(read) if lams is not None]
        proposed = stored[0] if stored else compute()
        lams: np.ndarray = self._everyone(claim)[0]
        self._seal = digest((self._seal, lams))
        return lams

    def reseal(self, change: str) -> None:
        """Have the chunks that were kept before some ``change`` solved again."""
        self._seal = digest((self._seal, change))

    def part(self, name: str, count: int) -> "Checkpoint":
        """A folder within this one, for the chunks of ``count`` more λ."""
        part = copy.copy(self)
        part._folder = self._folder / name
        part._seal = digest((self._seal, name, count))
        self._everyone(functools.partial(part._folder.mkdir, exist_ok=True))
        return part

    def remember(self, name: str, compute: Callable[[], list[np.ndarray]]) -> list[np.ndarray]:
        """The arrays that this sweep has kept under ``name``; else computed now, and kept."""
        file = self._folder / f"{name}.npz"
        if file.exists():
            seal, kept = read_archive(file, "arrays")
            if seal == self._seal:
                return [kept[f"array-{i}"] for i in range(len(kept))]
        arrays = compute()
        write_archive(file, {"arrays": self._seal}, {f"array-{i}": v for i, v in enumerate(arrays)})
        return arrays

    def keep(self, tables: Tables, point: int, task: Task) -> None:
        place = [point, *(end for span in task for end in (span.start, span.stop))]
        file = self._folder / f"chunk-{'-'.join(map(str, place))}.npz"
        write_archive(file, {"chunk": place}, tables.part(point, task) | {"seal": self._seal})

    def resume(self, tables: Tables, chunks: list[Chunk]) -> list[Chunk]:
        """Fill in what is finished, however it was cut up then; return the chunks that are not."""

        def restore() -> np.ndarray:
            done = np.zeros_like(tables.scores[:, :, 0], bool).reshape(*tables.scores.shape[:2], -1)
            for file in sorted(self._folder.glob("chunk-*.npz")):
                (point, *ends), part = read_archive(file, "chunk")
                # The first release sealed no chunk. One of another sweep is solved again.
                if part.get("seal", self._seal if self.is_of_first_release else None) != self._seal:
                    continue
                tables.restore(point, Task(range(*ends[:2]), range(*ends[2:])), part)
                done[slice(*ends[:2]), point, slice(*ends[2:])] = True
            return done

        done = np.all(self._everyone(restore), axis=0)
        return [(point, task) for point, task in chunks if not done[:, point][np.ix_(*task)].all()]


def fingerprints(
    job: Job, plan: Plan, score: Score | None, options: Options, probes_all: bool
) -> dict[str, str]:
    """A digest of each argument that bears on the answer.

    A function is known by its name, and by its values at probes of many sizes. The folders of the
    first release probed built-in penalties too, as ``probes_all`` does. Digests take in the names
    of classes and their fields, so tests/released holds folders that must still resume.
    """
    data = job.data
    X = job.data.own_rows[0]
    penalties = job.penalties
    kernel = job.kernel
    is_sparse = not (data.is_dense or data.is_operator)
    X = X.tocsr() if is_sparse else X
    if data.is_operator:  # it is known by one patternless sum of its rows
        X = rounded(X.T @ np.cos(np.arange(X.shape[0]) ** 2.0))[None]
    rows = np.linspace(0, len(data.y) - 1, _PROBED_ROWS).astype(int)
    y = data.y[rows]
    coef = np.empty((X.shape[1], *data.outputs), data.offset.dtype)
    losses = []
    probes = _probes(data.offset[rows])
    if probes_all or not data.loss._is_built_in:
        with data.boundary.computing():
            losses = [np.asarray(data.loss._rows(jnp.asarray(y), jnp.asarray(z))) for z in probes]
    values = [[probed(penalty, w, probes_all) for w in _probes(coef)] for penalty in penalties]
    if score and score.function:
        test = next(s.test for s in job.splits if s.test is not None and data.weights[s.test].any())
        z = np.empty((len(test), *scored_shape(data)[1:]), data.offset.dtype)
        arguments = data, bool(job.n_targets), data.y[test], _probes(z)[2:4]
        score = score.name, score.of_rows(*arguments, data.entry_weights[test])  # type: ignore[assignment]
    function = kernel.kind if isinstance(kernel, Kernel) else kernel
    with jax.enable_x64(data.y.dtype == np.float64 or jax.config.jax_enable_x64):
        sample = X[:_PROBED_ROWS]
        gram = rounded(Kernel(function)(sample, sample)) if callable(function) else 0
    # An estimate follows from the other arguments, but for its last digits.
    loss = data.loss._replace(theta=None) if is_estimated(data.loss) else data.loss
    arguments_by_name = {
        "X": (X.shape, X.data, X.indices, X.indptr) if is_sparse else X,
        "y": data.y,
        "offset": data.offset,
        "sample_weight": data.entry_weights,
        "loss": (loss, rounded(losses)),
        "penalty or grid": (penalties, rounded(values)),
        "lams": (plan.n_lams, plan.ratio) if plan.given is None else plan.given,
        "folds or resamples": [(split, split.test) for split in job.splits],
        "score": rounded(score),
        "kernel": (kernel, gram),
        "fit_intercept or standardize": (bool(job.fit_intercept), bool(job.standardize)),
        "tol or max_steps": (job.tol, step_limit(options.settings.max_steps, data.loss)),
    }
    # These came later, so they are left out where they are not used.
    arguments_by_name |= {"keep": True} if options.keep else {}
    if options.relax is not None:
        arguments_by_name["relax"] = np.ravel(options.relax).astype(float)
    if data.encoding:
        arguments_by_name["X"] = arguments_by_name["X"], data.encoding.digest
    return {name: digest(value) for name, value in arguments_by_name.items()}


def probed(penalty: Penalty, w: PyTree, probes_all: bool) -> list[Any]:
    """Each term's value, and the prox of those that are the user's own."""
    terms = [
        (Penalty((term,)), isinstance(term.atom, CustomProx | CustomSet))
        for term in penalty._terms
        if probes_all or term.masks or isinstance(term.atom, Custom)
    ]
    return [(term(w), term.prox(w, 1.0) if is_own else None) for term, is_own in terms]


def _probes(like: np.ndarray) -> np.ndarray:
    pattern = np.cos(np.arange(like.size) ** 2).reshape(like.shape)
    return np.multiply.outer([1e-4, 1e-2, 1, 10, 1e3, 1e6], pattern).astype(like.dtype)


def rounded(tree: Any) -> Any:
    """Computed values, without the last digits in which processors differ."""

    def text(leaf: Any) -> Any:
        return np.char.mod("%.5g", leaf) if hasattr(leaf, "dtype") else leaf

    return jax.tree.map(text, tree)


def digest(tree: Any) -> str:
    """A hash of a pytree's structure and of every number in it."""
    leaves, structure = jax.tree.flatten(tree)

    def values() -> Iterator[Any]:  # one split's rows at a time
        return (leaf.repeats if isinstance(leaf, Split) else leaf for leaf in leaves)

    arrays = (
        np.atleast_1d(v) for v in values() if isinstance(v, np.ndarray | np.generic | jax.Array)
    )
    described = [(v.shape, str(v.dtype)) if hasattr(v, "dtype") else v for v in values()]
    hashed = hashlib.blake2b(re.sub(r" at 0x\w+", "", repr((structure, described))).encode())
    for array in arrays:
        rows = max(_BLOCK * len(array) // max(array.size, 1), 1)
        for start in range(0, len(array), rows):
            hashed.update(array[start : start + rows].tobytes())
    return hashed.hexdigest()
