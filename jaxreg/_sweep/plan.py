"""What a sweep asks for, checked and sized before any work begins."""

import collections
import dataclasses
import itertools
import math
import numbers
from collections.abc import Callable, Iterator, Mapping, Sized
from typing import Any, NamedTuple

import numpy as np

from jaxreg import losses
from jaxreg._core import checks
from jaxreg._core.resources import require_room
from jaxreg._data.dataset import Dataset
from jaxreg._data.folds import Split, everything
from jaxreg._linear.lams import most_bounds
from jaxreg._linear.problem import Settings, independent_targets, match_columns, read_lams
from jaxreg._penalties.bounded import Bounded
from jaxreg._penalties.elementwise import l1, l2
from jaxreg._penalties.penalty import Penalty, as_penalty
from jaxreg._sweep.splits import count_resamples, read_resamples

_RESERVED = ("lam", "lams", "fold", "resample", "feature", "row", "target", "class")
_POINT = 1024  # bytes of the Python objects at a grid point, at least


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The arguments of a sweep, as the user gave them."""

    settings: Settings
    penalty: Penalty | Callable[..., Penalty] | None
    lams: Any
    lam_ratio: float | None
    grid: Mapping[str, Any] | None
    relax: Any
    resamples: Any
    progress: bool | None
    checkpoint: Any
    keep: bool = False
    keep_path: bool = True


class Plan(NamedTuple):
    grid: dict[str, list[Any]]  # with "relax" first, if there are mixes
    mixes: list[float]  # the values of γ, for relaxed fits
    penalties: list[Penalty]  # one for each point of the other axes, the last varying fastest
    kept: list[Split]  # all the rows, and then the resamples
    given: Any  # the values of λ, or None for an automatic grid
    n_lams: int
    ratio: float | None
    n_targets: int
    sweeps_bound: bool
    n_coef: int  # of one target
    n_cells: int

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.grid.values()))

    @property
    def axes(self) -> tuple[str, ...]:
        return *self.grid, "lam"

    @property
    def n_mixes(self) -> int:
        """How often each λ comes along a path: once for each γ."""
        return len(self.mixes) or 1

    def arranged(self, table: Any, axis: int) -> Any:
        """``table``, whose grid point and λ are on ``axis`` and the next, with `axes` for them."""
        before = table.shape[:axis]
        after = table.shape[axis + 2 :]
        if not self.mixes:
            return table.reshape(*before, *self.shape, self.n_lams, *after)
        table = table.reshape(*before, *self.shape[1:], self.n_lams, self.n_mixes, *after)
        return np.moveaxis(table, axis + len(self.shape), axis)

    def place(self, cell: tuple[Any, ...]) -> tuple[Any, Any]:
        """The grid point and the place along the path, from an index for each of `axes`."""
        mix, *point, lam = cell if self.mixes else (0, *cell)
        shape = self.shape[bool(self.mixes) :]
        return np.ravel_multi_index(point, shape) if point else 0, lam * self.n_mixes + mix

    def strengths(self, lams: Any) -> Any:
        """Numbers in the order of ``lams``' regularizing: a larger bound regularizes less."""
        return -lams if self.sweeps_bound else lams


def known_part(data: Dataset) -> Dataset:
    """The data as splits see it. Under a transformation they cannot depend on what is traced."""
    rows = len(data.y)
    unknown = dict[str, Any]()
    if checks.is_traced(data.X):
        unknown |= {"X": np.empty((rows, 0))}
    if checks.is_traced(data.y):
        unknown |= {"y": np.broadcast_to(0.0, data.y.shape), "classes": None}
        unknown |= {"loss": losses.Squared()}
    if checks.is_traced(data.weights):
        unknown |= {"weights": np.full(rows, 1 / rows), "target_weights": None}
    return dataclasses.replace(data, **unknown)


def read_plan(what: str, data: Dataset, options: Options, folds: list[Split]) -> Plan:
    boundary = data.boundary
    n_folds = len(folds)
    n_points = _count_points(options.penalty, options.grid)
    each = 4 * data.X.shape[1] * boundary.dtype.itemsize + _POINT  # a resolved penalty
    require_room(f"a penalty on {data.X.shape[1]:,} columns", each, np.uint8, "use fewer columns")
    require_room(f"{n_points:,} grid points", n_points * each, np.uint8, "ask for a coarser grid")
    grid = {name: list(values) for name, values in (options.grid or {}).items()}
    if boundary.traced:
        _check_traceable(what, options, grid)
        grid = collections.OrderedDict(grid)  # JAX would sort the keys of a plain one
    if options.resamples is not None and not options.keep_path:
        raise ValueError("resamples are refits of the path, so they need keep_path=True")
    mixes = _read_mixes(data, options)
    if options.keep:
        _check_kept(data, folds)
    n_points *= len(mixes) or 1
    unmade = _penalties(data, options.penalty, grid, l1 if options.settings.kernel is None else l2)
    penalties = [next(unmade)]  # the first tells the size of the result
    n_targets, sweeps_bound = _shared_traits(data, penalties)
    is_count = isinstance(options.lams, numbers.Integral)
    given = None if is_count else read_lams("lams", options.lams).reshape(-1)
    n_lams = checks.count("lams", options.lams) if given is None else len(given)
    is_capped = given is None and sweeps_bound
    n_lams = min(n_lams, most_bounds(data, penalties[0])) if is_capped else n_lams
    ratio = options.lam_ratio
    ratio = None if ratio is None else checks.number("lam_ratio", ratio, most=1, positive=True)
    n_coef = data.X.shape[options.settings.kernel is None]

    def count_cells(n_kept: int) -> int:
        """The number of fits, if there is room for their results."""
        n_cells = (n_kept + n_folds) * n_points * n_lams * max(n_targets, 1)
        n_fits = n_kept * n_points * n_lams if options.keep_path else 2
        entries = n_fits * n_coef * data.n_outputs + 5 * n_cells
        entries += bool(options.keep) * n_points * n_lams * data.offset.size
        remedy = "ask for fewer λ, targets, grid points or resamples in one call"
        remedy += ", or pass keep_path=False" if n_folds and options.keep_path else ""
        remedy += ", or pass keep=False" if options.keep else ""
        require_room(f"the result of {what}", entries, boundary.dtype, remedy)
        return int(n_cells)

    count_cells(1 + count_resamples(options.resamples))
    penalties += unmade
    _shared_traits(data, penalties)
    n_lams = min(n_lams, *(most_bounds(data, p) for p in penalties)) if is_capped else n_lams
    kept = [everything(data), *read_resamples(known_part(data), options.resamples)]
    traits = n_targets, sweeps_bound, n_coef, count_cells(len(kept))
    if mixes:
        _check_relaxable(penalties, sweeps_bound)
        grid = {"relax": mixes, **grid}
    return Plan(grid, mixes, penalties, kept, given, n_lams, ratio, *traits)


def _read_mixes(data: Dataset, options: Options) -> list[float]:
    if options.relax is None:
        return []
    if isinstance(options.relax, bool | np.bool_):
        raise TypeError("relax must be values of γ, such as [0, 0.5, 1], or None")
    mixes = np.asarray(read_lams("relax", options.relax), float).reshape(-1)
    checks.require("relax", mixes, mixes <= 1, "between 0 and 1", "entry")
    if "relax" in (options.grid or {}):
        raise ValueError("with relax, grid cannot have an axis named 'relax' too")
    if options.settings.kernel is not None or data.is_shared:
        raise ValueError("relax cannot be used with a kernel, or on the rows of several processes")
    return list(mixes.tolist())


def _check_relaxable(penalties: list[Penalty], sweeps_bound: bool) -> None:
    if sweeps_bound:
        raise ValueError(
            f"relax cannot be used with {penalties[0]}: a refit keeps the constraints, so it "
            "would be the same fit"
        )
    for atom in (term.atom for penalty in penalties for term in penalty._terms):
        if atom.is_constraint and not atom.is_convex:
            raise ValueError(f"relax cannot be used with {atom.name}, which is not convex")


def _check_kept(data: Dataset, folds: list[Split]) -> None:
    tests = [fold.test for fold in folds if fold.test is not None]
    counts = np.bincount(np.concatenate(tests), minlength=len(data.y))
    if counts.max() > 1:
        raise ValueError(
            f"keep=True needs each row to be held out once at most, but row {counts.argmax()} is "
            f"held out {counts.max()} times; cross-validate once for each repeat"
        )


def _check_traceable(what: str, options: Options, grid: dict[str, list[Any]]) -> None:
    numbers_only = all(
        checks.is_traced(value) or np.asarray(value).dtype.kind in "biuf"
        for values in grid.values()
        for value in values
    )
    needs = {
        "lams to be the values of λ, not a count": isinstance(options.lams, numbers.Integral),
        "a grid of numbers": not numbers_only,
        "relax=None": options.relax is not None,
        "keep=False": options.keep,
        "kernel=None": options.settings.kernel is not None,
        "checkpoint=None": options.checkpoint is not None,
        "devices=None; shard its arguments instead": len(options.settings.resources.devices) > 1,
    }
    for need, is_unmet in needs.items():
        if is_unmet:
            raise TypeError(f"under jit, grad or vmap, {what} needs {need}")


def _count_points(penalty: Any, grid: Mapping[str, Any] | None) -> int:
    """Check a grid, and count its points."""
    if not grid:
        return 1
    if isinstance(penalty, Penalty) or not callable(penalty):
        raise TypeError(
            "with a grid, penalty must be a function of the grid's names, as in "
            "penalty=jr.elastic_net, grid={'l1_ratio': [0.5, 1]}"
        )
    for name, values in grid.items():
        if name in _RESERVED:
            raise ValueError(f"grid cannot have an axis named {name!r}; that name is taken")
        if not isinstance(values, Sized) or len(values) == 0:
            raise ValueError(f"grid[{name!r}] must be a sequence of values, not {values!r}")
    return math.prod(map(len, grid.values()))


def _penalties(
    data: Dataset, penalty: Any, grid: dict[str, Any], default: Callable[[], Penalty]
) -> Iterator[Penalty]:
    """The penalty at every grid point, the last axis varying fastest."""
    for values in itertools.product(*grid.values()):
        made = penalty(**dict(zip(grid, values, strict=True))) if grid else penalty
        yield match_columns(data, default() if penalty is None else as_penalty(made))


def _shared_traits(data: Dataset, penalties: list[Penalty]) -> tuple[int, bool]:
    """The number of independent targets, and whether λ scales a set's bound."""
    traits = set()
    for penalty in penalties:
        atoms = [term.atom for term in penalty._terms]
        sweeps_bound = all(atom.is_constraint for atom in atoms)
        if sweeps_bound and sum(isinstance(atom, Bounded) for atom in atoms) != 1:
            raise ValueError(
                f"there is nothing for lams to scale in {penalty}; add a penalty such as jr.l1(), "
                "or one norm ball, simplex or k_sparse"
            )
        traits.add((independent_targets(data, penalty), sweeps_bound))
    if len(traits) > 1:
        raise ValueError(
            "a grid cannot mix penalties with bare constraints, or separate with coupled targets"
        )
    return traits.pop()
