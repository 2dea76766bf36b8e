"""Cox's partial likelihood (Cox, 1972), with Efron's (1977) or Breslow's (1974) rule for ties.

An event of row i at time t has the loss log(Σⱼ vⱼ·exp(zⱼ)) − zᵢ, over the rows j of its stratum
with startⱼ < t ≤ timeⱼ. Where d events tie, Efron's rule takes the mean of d such logarithms, in
which the tied rows count 1, 1 − 1/d, ..., 1/d times.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxreg._core import checks
from jaxreg._core.arrays import namespace
from jaxreg._core.labels import INDEX, Names, compare_indexes, index_of
from jaxreg._core.module import static
from jaxreg.losses._base import Loss, Response, read_numbers
from jaxreg.losses._risk_sets import PartialLikelihood, RiskSets
from jaxreg.losses._times import without_rounding

_FIELDS = "time", "event", "start", "stratum"


def survival(time: Any, event: Any, start: Any = None, strata: Any = None) -> np.ndarray:
    """The y of a Cox model: a structured array, with the fields time, event, start and stratum.

    If an argument is a pandas series, a fifth field, index, keeps the labels of the rows, which
    must then agree with those of X. Times that differ only by rounding count as equal.

    Args:
        time: when each row had its event, or was censored.
        event: 1 or True for an event, and 0 or False for a censored row.
        start: for late entry and covariates that change. A row is at risk in (start, time].
        strata: labels of any type. Each stratum has a baseline hazard of its own.

    >>> jr.survival([5, 8, 8], [True, False, True])[1:]["event"]
    array([False,  True])
    """
    given = {"time": time, "event": event, "start": start, "strata": strata}
    indexes = compare_indexes({name: index_of(values) for name, values in given.items()})
    if checks.is_traced(given):
        raise TypeError("survival needs values that are known; call it outside jit, grad and vmap")
    columns = {
        name: checks.labels(name, values)[0] if name == "strata" else _numbers(name, values)
        for name, values in given.items()
        if values is not None or name in ("time", "event")
    }
    time, event = columns["time"], columns["event"]
    for name, values in columns.items():
        if values.ndim != 1 or values.shape != time.shape:
            wanted = f"({len(time)},), as time has" if time.ndim == 1 else "(rows,)"
            raise ValueError(f"{name} must have shape {wanted}, not {values.shape}")
    checks.require("event", event, (event == 0) | (event == 1), "1 (an event) or 0 (censored)")
    start, strata = columns.get("start", -np.inf), columns.get("strata", np.int8(0))
    checks.require("start", start, start < time, "before time")
    fields = {"time": time, "event": event == 1, "start": start, "stratum": strata}
    if indexes:
        (fields[INDEX],) = indexes.values()
    y = np.empty(len(time), [(name, np.asarray(values).dtype) for name, values in fields.items()])
    for name, values in fields.items():
        y[name] = values
    return y


def _numbers(name: str, values: Any) -> np.ndarray:
    array = np.asarray(checks.numeric(name, values), float)
    checks.finite(name, array)
    return array


def is_survival(y: Any) -> bool:
    return isinstance(y, np.ndarray) and y.dtype.names in (_FIELDS, (*_FIELDS, INDEX))


def as_table(y: Any) -> np.ndarray:
    """The fields of `survival` as the columns of a float64 array, with the strata numbered."""
    if not is_survival(y) or y.ndim != 1:
        raise ValueError("the Cox loss needs a y from jr.survival(time, event)")
    read_numbers(y["time"], None)  # the array may have been edited
    checks.require("start", y["start"], y["start"] < y["time"], "before time")
    time, start = without_rounding(y["time"], y["start"])
    checks.require("start", y["start"], start < time, "before time by more than rounding")
    codes = np.unique(y["stratum"], return_inverse=True)[1]
    return np.column_stack([time, y["event"], start, codes])


def given_survival(function: Callable[..., Any]) -> Callable[..., Any]:
    """A user's ``function`` of a `survival` y, as one of its table. The strata stay numbered."""

    @functools.wraps(function)
    def of_table(table: np.ndarray, *others: Any, **options: Any) -> Any:
        y = np.empty(len(table), list(zip(_FIELDS, (float, bool, float, int), strict=True)))
        y["time"], y["event"], y["start"], y["stratum"] = table.T
        return function(y, *others, **options)

    return of_table


class Cox(Loss):
    """Minus the log partial likelihood of proportional hazards, for a y from `jaxreg.survival`.

    It is a function of all the rows at once. Called on them, it gives each row's share, which is 0
    for a censored row. ``ties`` is ``"efron"`` or ``"breslow"``. ``predict`` gives the
    relative hazard eᶻ. No intercept is fitted, since one would not change the loss.

    >>> jr.losses.Cox()(jr.survival([1, 2, 3], [1, 1, 0]), np.zeros(3)).round(3)
    array([1.099, 0.693, 0.   ])
    """

    _built_in_as = "cox"
    _couples_rows = _is_shift_invariant = True
    ties: str = static(default="efron")

    def __post_init__(self) -> None:
        if self.ties not in ("efron", "breslow"):
            raise ValueError(f"ties must be 'efron' or 'breslow', not {self.ties!r}")

    def __call__(self, y: Any, z: Any) -> Any:
        if checks.is_traced(y):
            raise TypeError("the Cox loss cannot take a traced y; close over the survival data")
        likelihood, z = (
            self._likelihood(as_table(y)),
            namespace(z).asarray(z) * 1.0,
        )
        if z.shape != (len(y),):
            raise ValueError(f"z must have shape {(len(y),)}, as y has, not {z.shape}")
        terms, events = likelihood.at(z, np.ones(len(z))), likelihood.events
        logs = likelihood.over_ties(terms.logs) / likelihood.over_ties(terms.weights)
        return likelihood.to_rows(logs - terms.shifted[events])

    def _likelihood(self, table: np.ndarray) -> PartialLikelihood:
        return PartialLikelihood.of(RiskSets.of(table), self.ties == "efron")

    def mean(self, z: Any) -> Any:
        if isinstance(z, np.ndarray) and z.dtype.kind == "f":
            limit = -np.log(np.finfo(z.dtype).tiny)
            if (abs(z) > limit).any():  # hazards of 0 or infinity would rank no rows
                raise ValueError(
                    f"a relative hazard is beyond the range of {z.dtype}, since its logarithm is "
                    f"beyond ±{limit:.0f}; linear_predictor gives those, which rank the rows alike"
                )
        return namespace(z).exp(z)

    def _read(self, y: Any, names: Names, dtype: Any) -> Response:
        return Response(as_table(y))

    def _events(self, table: np.ndarray) -> np.ndarray:
        return table[:, _FIELDS.index("event")] > 0

    def _shape_of_z(self, y: Any) -> tuple[int, ...]:
        return (len(y),)
