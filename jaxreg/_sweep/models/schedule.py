"""Running the paths of any model: in pieces, side by side, and through a checkpoint."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxreg._backend import pieces
from jaxreg._core import checks
from jaxreg._core.arrays import namespace
from jaxreg._core.boundary import Boundary
from jaxreg._core.module import PyTree
from jaxreg._core.resources import Resources, require_room
from jaxreg._core.workers import Workers
from jaxreg._data.folds import Split
from jaxreg._solvers.entry import Solution
from jaxreg._solvers.path import Sweep, Warm, along, along_folds
from jaxreg._sweep.checkpoint import Checkpoint, digest
from jaxreg._sweep.models.checkpoint import open_folder, remembered


@dataclasses.dataclass(frozen=True)
class ModelSchedule:
    sweep: Sweep
    lams: Any
    boundary: Boundary
    resources: Resources
    progress: bool | None
    checkpoint: Any

    def run(self, folds: list[Split]) -> tuple[Solution, list[Any]]:
        """The path on all the rows; and the folds' scores, statuses and residuals, (fold, λ)."""
        sweep, boundary, devices = self.sweep, self.boundary, self.resources.devices
        if self.resources.spans_processes:
            raise ValueError("devices must be this process's own; or shard data over all yourself")
        if boundary.traced and self.checkpoint is not None:
            raise TypeError("a checkpoint cannot be kept under jit, grad or vmap")
        size = len(self.lams) * _bytes((sweep.task.params, sweep.task.state))
        require_room("the path", size, np.uint8, "ask for fewer λ")
        if len(devices) > 1 and (boundary.traced or not folds):  # else the folds are shared out
            rows = NamedSharding(Mesh(np.array(devices), "rows"), PartitionSpec("rows"))
            sweep, devices = sweep._replace(sharding=rows), ()
        is_serial = boundary.traced or any(map(checks.is_sharded, jax.tree.leaves(sweep)))
        cold = sweep.cold()
        groups = self._groups(folds, cold)
        store = (
            None
            if self.checkpoint is None
            else open_folder(self.checkpoint, sweep, self.lams, folds)
        )
        fits = len(self.lams) * (1 + len(folds))
        with (
            Workers(devices, fits, False if boundary.traced else self.progress) as workers,
            jax.default_device(workers.devices[0]),
        ):
            in_pieces = store or workers._bar is not None or size > self.resources.memory
            length = 1 if in_pieces and not boundary.traced else len(self.lams)

            def work(group: list[int] | None) -> Any:
                with boundary.computing(), self.resources.computing(boundary.traced):
                    own, start = sweep, cold
                    if not (is_serial or sweep.sharding):  # once, and not for each piece
                        own, start = jax.device_put((own, start), jax.config.jax_default_device)
                    solve: Any = functools.partial(along, own)
                    if group is not None:
                        solve, start = _on_folds(own, start, [folds[k] for k in group])
                    name = "path" if group is None else f"folds-{digest(group)[:16]}"
                    walk = solve, start, length, store, name
                    return self._walk(*walk, lambda n: workers.advance(n * len(group or [0])))

            most = 2 * len(workers.devices) if self.resources.is_accelerated else 0
            spread = functools.partial(workers.map, most=most)
            path, *judged = (map if is_serial else spread)(work, [None, *groups])
        if not folds:
            return path, []
        order = np.argsort(np.concatenate(groups))
        return path, [
            self._joined([v.T for v in each])[order] for each in zip(*judged, strict=True)
        ]

    def _groups(self, folds: list[Split], cold: Warm) -> list[list[int]]:
        """Folds that run together. They have the same sizes, and each has a copy of its rows."""
        each = _bytes(self.sweep.task.data) + 2 * _bytes(cold)
        most = min(
            self.resources.memory // each, -(-len(folds) // (len(self.resources.devices) or 1))
        )
        sizes = [(int(fold.repeats.sum()), len(fold.test)) for fold in folds]  # type: ignore[arg-type]
        ranked = sorted(range(len(folds)), key=sizes.__getitem__)
        alike = [list(group) for _, group in itertools.groupby(ranked, sizes.__getitem__)]
        return [
            [group[k] for k in part]
            for group in alike
            for part in pieces(range(len(group)), max(most, 1))
        ]

    def _walk(
        self,
        solve: Callable[[Any, Warm], tuple[Warm, PyTree]],
        warm: Warm,
        length: int,
        store: Checkpoint | None,
        name: str,
        advance: Callable[[int], None],
    ) -> PyTree:
        parts = []
        for first in range(0, len(self.lams), length):
            piece = functools.partial(solve, self.lams[first : first + length], warm)
            warm, part = remembered(store, f"{name}-{first}", piece) if store else piece()
            parts.append(self.boundary.export(jax.block_until_ready(part)))
            advance(length)
        return jax.tree.map(lambda *each: self._joined(each), *parts)

    def _joined(self, parts: Any) -> Any:
        if len(parts) == 1:
            return parts[0]
        if self.resources.devices and not (self.boundary.on_host or self.boundary.traced):
            parts = jax.device_put(parts, self.resources.devices[0])
        return namespace(*parts).concatenate(parts)


def _on_folds(sweep: Sweep, cold: Warm, folds: list[Split]) -> tuple[Any, Warm]:
    train = np.stack([np.repeat(np.arange(len(fold.repeats)), fold.repeats) for fold in folds])
    test = np.array([fold.test for fold in folds])
    solve = functools.partial(along_folds, sweep, train=train, test=test)
    return solve, jax.tree.map(lambda leaf: namespace(leaf).stack([leaf] * len(folds)), cold)


def _bytes(tree: PyTree) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
