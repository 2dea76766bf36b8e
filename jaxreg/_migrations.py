"""What opens the files, pickles and checkpoints of earlier releases.

- Format 1 has a record's later fields under ``"added"``.
- Format 2 has no values from the caller in a formula's code. Its factors record no kinds of
  columns, and `Factor.compute` gives such a factor the arithmetic that it was fitted with.
- A pickle may name a class where it no longer is. `Module` gives a newer field its default.
- A checkpoint of release 0.1 holds no grid, seals no chunk, and has probed built-in terms too.
"""

import dataclasses
import functools
import sys
from typing import Any

import jax
import numpy as np

from jaxreg import losses
from jaxreg._core.resources import Resources
from jaxreg._data.factors import Factor, FormulaTerm
from jaxreg._linear.engines import choose_backend
from jaxreg._linear.lams import Scales
from jaxreg._native.structure import is_form
from jaxreg._newton.backend import LanesBackend
from jaxreg._newton.newton import Newton
from jaxreg._newton.scales import curvatures, lam_max
from jaxreg._solvers.watch import History

# A pickle names each class by its module. Add a line here for one that moves or is renamed.
_OLD_PLACES: dict[tuple[str, str], type] = {
    ("jaxreg._solvers.loop", "History"): History,
    ("jaxreg._data.encoding", "Factor"): Factor,
    ("jaxreg._data.encoding", "Term"): FormulaTerm,
    ("jaxreg._data.factors", "Term"): FormulaTerm,
}


def restore_places() -> None:
    for (module, name), kind in _OLD_PLACES.items():
        setattr(sys.modules[module], name, kind)


def current_fields(record: dict[str, Any]) -> dict[str, Any]:
    return {**record["fields"], **record.get("added", {})}


def code_parts(parts: list[Any]) -> list[Any]:
    """A factor's columns, its state, and its scope."""
    return [*parts, {}][:3]


def is_first_checkpoint(header: dict[str, str]) -> bool:
    return "probes" not in header


class FirstScales(Scales):
    """The automatic grid of release 0.1, which took no note of the columns' spreads."""

    @property
    def disparity(self) -> float:
        return 1.0

    @property
    def weakest_ratio(self) -> float:
        return self.depth

    @functools.cached_property
    def _tops(self) -> tuple[float, float]:
        """With a kink or a block, λmax depends on the solver, and that release had only JAX's."""
        job = self.job
        penalty = job.resolved[self.point]
        is_kinked = isinstance(job.data.loss, losses._Kinked) and job.kernel is None
        if penalty.splits or (is_form(penalty) and not is_kinked):
            return super()._tops
        resources = Resources.of(job.resources.devices or None, method="products")
        backend = choose_backend(dataclasses.replace(job, resources=resources))
        assert isinstance(backend, LanesBackend)
        with backend.computing():
            found = [_exact_lam_max(each) for each in backend.on_all_rows(self.point)]
            return max(found), backend.scales(self.point)[1]


def _exact_lam_max(method: Any) -> float:
    """It made no allowance for a prox whose zeros are not exact."""
    assert isinstance(method, Newton)

    def of_lane(lane: Any, null: Any) -> jax.Array:
        return lam_max(lane.penalty, null.w, null.gradient, curvatures(method.model, lane, null))

    return float(np.max(jax.vmap(of_lane)(method.lanes, method.null_model())))
