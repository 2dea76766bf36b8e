"""The fits of a path, one at a time, each with its rows' derivatives and its leverage."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg import losses
from jaxreg._analysis.face import face_of
from jaxreg._analysis.leverage import Leverage, free_columns, leverage
from jaxreg._core.arrays import lead
from jaxreg._core.boundary import EXACT
from jaxreg._data.dataset import Dataset
from jaxreg._data.frames import encode
from jaxreg._linear.fit import fit
from jaxreg._linear.problem import independent_targets, match_columns
from jaxreg._linear.results import Fit
from jaxreg._newton.lanes import Lane, Model, build_lanes
from jaxreg._penalties.elementwise import l1
from jaxreg._penalties.penalty import Penalty, as_penalty
from jaxreg._sweep.sweeps import path, read_concrete


class RowTerms(NamedTuple):
    """Each row's loss at a fit. Arrays have the axes (rows[, outputs[, outputs]])."""

    deviance: Any
    z: Any
    slope: Any
    bend: Any  # ∂²loss/∂z²
    response: Any  # −∂²loss/∂z∂y · ∂ŷ/∂z, which is ``bend`` for a canonical link


class StudiedFit(NamedTuple):
    """One fit. Its penalty is ``strength`` times the one that ``leverage`` was made for."""

    rows: RowTerms
    weights: np.ndarray
    leverage: Leverage
    strength: float
    columns: tuple[int, ...]  # its independent target, as an index into y's last axis


def require_curvature(what: str, loss: losses.Loss) -> None:
    if isinstance(loss, losses._Kinked):
        raise ValueError(f"{what} needs a smooth loss, and {loss} has a kink; use cross_validate")


@dataclasses.dataclass(frozen=True)
class Study:
    """A fit or a path, and what is needed to look into it. That is done in float64."""

    data: Dataset
    y: Any  # as it was given
    penalty: Penalty
    result: Any
    fit_intercept: bool
    standardize: bool

    @classmethod
    def of(
        cls, what: str, X: Any, y: Any, loss: Any, penalty: Any, lams: Any, options: dict[str, Any]
    ) -> "Study":
        if refused := {"grid", "resamples"} & set(options):
            raise TypeError(f"{what} takes no {refused.pop()}; call it once for each point")
        if refused := {"kernel", "start"} & set(options):
            raise TypeError(f"{what} takes no {refused.pop()}")
        formula, fit_intercept = options.pop("formula", None), options.get("fit_intercept", True)
        sample_weight = options.get("sample_weight")
        X, y, options["fit_intercept"] = encode(X, y, formula, fit_intercept, sample_weight)
        data = read_concrete(what, X, y, loss, sample_weight, options.get("offset"))
        require_curvature(what, data.loss)
        data.require_row_weights(what)
        if data.loss.outputs is not None or data.loss._couples_rows:
            raise ValueError(f"{what} does not take {data.loss}; use cross_validate")
        penalty = l1() if penalty is None and lams is not None else as_penalty(penalty)
        arguments = X, y, loss, penalty
        result = fit(*arguments, **options) if lams is None else path(*arguments, lams, **options)
        flags = options["fit_intercept"], options.get("standardize", False)
        return cls(data, y, match_columns(data, penalty), result, *flags)

    @property
    def is_lone(self) -> bool:
        return isinstance(self.result, Fit)

    @property
    def n_targets(self) -> int:
        return independent_targets(self.data, self.penalty)

    @property
    def free_outputs(self) -> int:
        """How many numbers one row of one problem has to fit."""
        outputs = self.data.n_outputs // (self.n_targets or 1)
        return int(outputs - self.data.loss._is_shift_invariant)

    def tabulate(self, measure: Callable[[StudiedFit], Any]) -> np.ndarray:
        """``measure`` of every fit, with the axes (λ, ...[, independent target])."""
        with EXACT.computing():
            table = np.array([measure(solved) for solved in self._solutions()])
        if not self.n_targets:
            return table
        return np.moveaxis(table.reshape(self.n_targets, -1, *table.shape[1:]), 0, -1)

    def export(self, table: np.ndarray) -> Any:
        """A table in the caller's precision, and without the axis of λ for a lone fit."""
        table = np.asarray(table[0] if self.is_lone else table, self.data.boundary.dtype)
        return self.data.boundary.export(table)

    def choose(self, badness: np.ndarray) -> tuple[Any, Fit]:
        """Each target's least bad λ, and the fit there."""
        index = np.where(np.isnan(badness), np.inf, badness).argmin(axis=0)
        return self.result.lams[index], self.result._each_target_at((index,))

    def _solutions(self) -> Iterator[StudiedFit]:
        y, offset, penalty = EXACT.cast((self.data.y, self.data.offset, self.penalty))
        data = dataclasses.replace(self.data, y=y, offset=offset, boundary=EXACT)
        model = Model.of(data, self.fit_intercept, self.standardize)
        fits = [self.result] if self.is_lone else list(self.result)
        lams = np.ones(1) if self.is_lone else np.asarray(self.result.lams, float)
        atoms = [term.atom for term in penalty._terms if term.strength or term.atom.is_constraint]
        sweeps_bound = not self.is_lone and all(atom.is_constraint for atom in atoms)
        # For a quadratic problem, one decomposition serves every λ > 0 and every target.
        is_shared = model.is_quadratic and all(atom.is_quadratic for atom in atoms)
        is_shared &= not self.n_targets or all(np.ndim(v) < 2 for v in jax.tree.leaves(penalty))
        middle = float(np.median(lams[lams > 0])) if lams.any() else 0.0
        known: dict[float, Leverage] = {}
        for target in range(self.n_targets or 1):
            columns, targets = ((target,), np.array([target])) if self.n_targets else ((), None)
            lanes = build_lanes(model, data, penalty, data.weights[None], targets, sweeps_bound)
            lane = jax.tree.map(lambda values: np.asarray(values)[0], lanes)
            for lam, each in zip(lams, fits, strict=True):
                point = (np.asarray(v, float)[..., *columns] for v in (each.coef, each.intercept))
                rows, *local = jax.tree.map(np.asarray, _expand(model, lane, *point))
                taken_off = (data.y[..., *columns] - lane.y).reshape(rows.z.shape)
                rows = rows._replace(z=rows.z + taken_off)
                base = middle if is_shared and lam else lam
                if not is_shared:
                    known.clear()
                if base not in known:
                    known[base] = self._leverage(lane, base, rows, *local)
                yield StudiedFit(
                    rows, data.weights, known[base], lam / base if base else 1, columns
                )

    def _leverage(self, lane: Lane, lam: float, rows: RowTerms, *local: np.ndarray) -> Leverage:
        face = face_of(_penalty_at(lane, np.asarray(lam)), *local)
        columns = free_columns(self.data.X, np.asarray(lane.scale), face, rows.z.shape[1])
        return leverage(columns, rows.bend, self.data.weights, face.curvature, self.fit_intercept)


_penalty_at = jax.jit(Lane.penalty_at)


@jax.jit
def _expand(
    model: Model, lane: Lane, coef: Array, intercept: Array
) -> tuple[RowTerms, Array, Array, Array]:
    """The rows' derivatives; then w, the loss's gradient in it, and its Hessian's diagonal."""
    loss, scale, weights = model.loss, lead(lane.scale, coef), lead(lane.weights, lane.y)
    shifted = model.design.dot(coef) + (intercept + model.centre @ coef - lane.level)
    z, ones = shifted + lane.offset, jnp.ones_like(shifted)
    _, slope, curvature, coupling = loss._expand(lane.y, z)
    response = curvature
    if not loss._is_classifier:
        _, mixed = jax.jvp(lambda y: loss._expand(y, z).slope, (lane.y,), (ones,))
        response = -mixed * jax.jvp(loss.mean, (z,), (ones,))[1]
    deviance, slope, curvature, response = (
        jnp.where(weights > 0, values, 0)
        for values in (loss.deviance(lane.y, z), slope, curvature, response)
    )

    def matrices(diagonal: Array) -> Array:
        plain: Array = jax.vmap(jnp.diag)(diagonal.reshape(len(z), -1))
        if coupling is None:
            return plain
        times = coupling.weighted(1.0 * (lane.weights > 0)).times
        return plain + jax.vmap(times, out_axes=1)(jnp.eye(z.shape[-1]))

    deviance, z, flat = (values.reshape(len(z), -1) for values in (deviance, z, slope))
    rows = RowTerms(deviance.sum(axis=1), z, flat, matrices(curvature), matrices(response))
    diagonal = model.design.squared_tdot(weights * jnp.abs(curvature)) / scale**2
    return rows, coef * scale, model.design.tdot(weights * slope) / scale, diagonal
