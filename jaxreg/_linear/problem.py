"""What `fit`, `ridge` and the sweeps check and settle before any engine is chosen."""

import dataclasses
import math
from collections.abc import Hashable
from types import NoneType
from typing import Any

import jax
import numpy as np

from jaxreg import losses
from jaxreg._backend import Job
from jaxreg._core import checks
from jaxreg._core.arrays import Numbers
from jaxreg._core.module import record
from jaxreg._core.resources import Resources, require_room
from jaxreg._core.workers import Workers
from jaxreg._data.dataset import Dataset
from jaxreg._data.folds import Split, everything
from jaxreg._penalties.atom import Elementwise
from jaxreg._penalties.composite import Composite, resolve
from jaxreg._penalties.custom import CustomSet
from jaxreg._penalties.names import match
from jaxreg._penalties.penalty import Penalty
from jaxreg._penalties.simplex import Simplex
from jaxreg._solvers.solver import Solver, checked_solver, step_budget

TOLERANCES = 1e-9, 1e-5  # the defaults in float64 and float32

# A loop of small fits would spend a third of its time on resolving the same penalty.
_settled: dict[Hashable, tuple[Penalty, Composite]] = {}
_IMMUTABLE = {float, NoneType}
_MOST_SETTLED = 128
_LARGEST_SETTLED = 1024  # coefficients


@record
class Settings:
    """The arguments that `fit` and the sweeps share, as the user gave them."""

    _: dataclasses.KW_ONLY
    fit_intercept: bool = True
    standardize: bool = False
    tol: Any = None
    max_steps: int | None = None
    resources: Resources = dataclasses.field(default_factory=Resources.of)
    kernel: Any = None
    solver: Solver | None = None
    history: bool = False
    keeps_all_digits: bool = False


def make_job(
    data: Dataset,
    penalties: list[Penalty],
    settings: Settings,
    workers: Workers,
    *,
    splits: list[Split] | None = None,
    n_lams: int = 1,
    start: Numbers | None = None,
    sweeps_bound: bool = False,
) -> Job:
    """Check the penalties, and settle the defaults. With no ``splits``, it has all the rows."""
    boundary = data.boundary
    if settings.solver is None:
        max_steps = np.int32(min(step_limit(settings.max_steps, data.loss, settings.kernel), 2**29))
        history_length = 0
    else:
        solver = checked_solver(settings.solver, penalties[0])
        max_steps, history_length = step_budget(solver, settings.max_steps, settings.history)
        require_room("the history", 2 * history_length, boundary.dtype, "lower max_steps")
    settled = [_settle(data, each, settings.standardize) for each in penalties]
    return Job(
        data=data,
        splits=splits or [everything(data)],
        penalties=[penalty for penalty, _ in settled],
        resolved=[composite for _, composite in settled],
        n_targets=independent_targets(data, penalties[0]),
        fit_intercept=settings.fit_intercept,
        standardize=settings.standardize,
        tol=boundary.tolerance(settings.tol, *TOLERANCES),
        max_steps=max_steps,
        resources=settings.resources,
        workers=workers,
        n_lams=n_lams,
        kernel=settings.kernel,
        solver=settings.solver,
        history_length=history_length,
        keeps_all_digits=settings.keeps_all_digits,
        start=start,
        sweeps_bound=sweeps_bound,
    )


def settings_of(job: Job) -> Settings:
    """For another job like this one, which has no kernel or solver."""
    return Settings(
        fit_intercept=job.fit_intercept,
        standardize=job.standardize,
        tol=job.tol,
        max_steps=job.max_steps,
        resources=job.resources,
    )


def step_limit(max_steps: int | None, loss: losses.Loss, kernel: Any = None) -> int:
    if max_steps is not None:
        return checks.count("max_steps", max_steps)
    return 100_000 if kernel is not None else 2000 if isinstance(loss, losses._Kinked) else 200


def is_least_squares(data: Dataset) -> bool:
    """Whether the targets' problems are quadratic, and can share a factorization of dense X."""
    return type(data.loss) is losses.Squared and data.is_dense and data.target_weights is None


def read_lams(name: str, lams: Any) -> Any:
    """A number or a sequence of them, finite and ≥ 0."""
    lams = checks.strengths(name, lams)
    if lams.ndim > 1 or lams.size == 0:
        raise ValueError(
            f"{name} must be a number or a sequence of them, not of shape {lams.shape}"
        )
    return lams


def match_columns(data: Dataset, penalty: Penalty) -> Penalty:
    """The penalty, with whatever in it names columns put in their order."""
    return match(penalty, data.coef_names, (data.X.shape[1], *data.outputs))


def independent_targets(data: Dataset, penalty: Penalty) -> int:
    """How many separate problems the columns of y make; 0 if y as a whole makes one."""
    if not data.outputs or data.loss._is_joint:
        return 0
    elementwise = all(isinstance(term.atom, Elementwise) for term in penalty._terms)
    return int(data.y.shape[1]) if elementwise else 0


def _settle(data: Dataset, penalty: Penalty, standardize: bool) -> tuple[Penalty, Composite]:
    """The penalty in the data's precision, and resolved. Other jobs may share both."""
    key = _key(data, penalty)
    if (settled := _settled.get(key)) is None:
        penalty = data.boundary.cast(penalty)
        settled = penalty, check_penalty(data, penalty, standardize)
        if key is not None:
            if len(_settled) >= _MOST_SETTLED:
                _settled.clear()
            _settled[key] = settled
    return settled


def _key(data: Dataset, penalty: Penalty) -> Hashable:
    """All that `_settle` depends on, for a small elementwise penalty that is made of Python's
    numbers alone. Any other gets None, since an array or a function may change."""
    features = data.X.shape[1]
    if not data.boundary.on_host or features * data.n_outputs > _LARGEST_SETTLED:
        return None
    key: list[Any] = [features, data.outputs, data.loss._is_joint, data.boundary.dtype]
    for term in penalty._terms:
        numbers = term.strength, *vars(term.atom).values()
        is_plain = isinstance(term.atom, Elementwise) and not term.masks
        if not (is_plain and _IMMUTABLE.issuperset(map(type, numbers))):
            return None
        key += type(term.atom), numbers
    return tuple(key)


def check_penalty(data: Dataset, penalty: Penalty, standardize: bool) -> Composite:
    """Refuse a penalty that does not fit the coefficients, or cannot be met; else resolve it."""
    for term in penalty._terms:
        if standardize and isinstance(term.atom, Simplex | CustomSet):
            raise ValueError(
                f"with standardize=True, the coefficients would not meet {term.atom.name}; "
                "scale X yourself, or leave it unscaled"
            )
    leaves = jax.tree.leaves(penalty)
    if any(isinstance(leaf, jax.Array) for leaf in leaves) and not checks.is_traced(leaves):
        penalty = jax.tree.map(lambda v: np.asarray(v) if isinstance(v, jax.Array) else v, penalty)
    is_alike = independent_targets(data, penalty) and all(np.ndim(leaf) < 2 for leaf in leaves)
    shape = data.X.shape[1], *(() if is_alike else data.outputs)
    entries = data.X.shape[1] * data.n_outputs + 4 * math.prod(shape)
    remedy = "use fewer columns, targets or classes"
    require_room("the coefficients and their penalty", entries, data.boundary.dtype, remedy)
    composite = resolve(penalty._terms, np.zeros(shape, data.boundary.dtype), is_scaled=True)
    lower = composite.separable.lower
    if composite.has_set and not data.boundary.traced and np.isnan(np.asarray(lower)).any():
        raise ValueError("the bounds in penalty contradict each other: no coefficient meets them")
    return composite
