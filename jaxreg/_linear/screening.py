"""Paths on many features: solve on the few that may matter, and check the rest with one product."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg._core.arrays import lead
from jaxreg._linear.assessment import Assessment
from jaxreg._linear.driver import Cells, Driver, overwhelming
from jaxreg._linear.lanes import Lane, Model
from jaxreg._linear.newton import Iterate

_SMALLEST = 1000  # features in a shortlist. Rows of 2ᵏ numbers would collide in the cache
_GROWTH = 4  # from one size to the next. Each size compiles its own programs
_AT_ONCE = 8  # solutions that one pass over a dense X checks
_NEEDED = 2  # the least urgency of a feature that must be listed; that of a non-zero one is more


def is_worth_screening(model: Model, lanes: Lane) -> bool:
    form = lanes.penalty.separable
    is_selective = lanes.penalty.is_elementwise and np.mean(np.asarray(form.l1) > 0) > 0.5
    return bool(is_selective and model.design.shape[1] >= 2 * _SMALLEST)


class Shortlist:
    """A path on the features that may matter to some lane; the others are 0.

    While those others meet their KKT conditions they add nothing to the duality gap, so the short
    problem's certificate is the whole one's. When one does not, the list is redrawn.
    """

    def __init__(self, model: Model, lanes: Lane, driver: Callable[[Model, Lane], Driver]) -> None:
        self._model, self._lanes = model, lanes
        form, n_features = lanes.penalty.separable, model.design.shape[1]
        excludes_zero = ~((np.asarray(form.lower) <= 0) & (np.asarray(form.upper) >= 0))
        urgency = _NEEDED * np.moveaxis(excludes_zero, 1, 0).reshape(n_features, -1).any(axis=1)
        self._listed = np.empty(0, np.int32)
        self._driver = driver(*self._draw_up(urgency))

    def path(self, lams: np.ndarray, tol: Any) -> Iterator[Cells]:
        """As `Driver.path`, for a penalty that has a null model."""
        null = overwhelming(tol.dtype)
        for tries in itertools.count():
            urgency = self._urgency([self._driver.fit_null_model(tol)], [null], 1)[0]
            if self._suffices(urgency):
                break
            self._redraw(urgency, tries)
        stride = 1 if self._model.design.skips_columns else -(-_AT_ONCE // len(self._lanes.scale))
        done = tries = 0
        spent: Any = 0
        while done < len(lams):
            # Run ahead, and go back to the first solution that the list was too short for.
            ahead = lams[done : done + stride]
            runs = [(self._driver.solve(lam, tol), copy.copy(self._driver)) for lam in ahead]
            urgency = self._urgency([state for state, _ in runs], ahead, stride)
            for k, (state, driver) in enumerate(runs):
                if not self._suffices(urgency[k]):
                    self._driver, tries, spent = driver, tries + 1, spent + np.asarray(state.steps)
                    self._redraw(urgency[k:].max(axis=0), tries)
                    break
                cells = jax.tree.map(np.asarray, driver.cells(state, tol))
                coef = np.zeros(self._lanes.norms.shape, tol.dtype)
                coef[:, self._listed] = cells.coef
                yield cells._replace(coef=coef, steps=cells.steps + spent)
                done, tries, spent = done + 1, 0, 0
            else:
                if 0.6 * len(self._in_play) < np.count_nonzero(urgency[-1] >= _NEEDED):
                    self._redraw(urgency[-1], 0)  # sooner than fail, and solve twice

    def _urgency(self, states: list[Iterate], lams: Any, size: int) -> np.ndarray:
        """A row for each of ``states``, which are padded to ``size``."""
        if len(self._listed) == self._model.design.shape[1]:
            return np.zeros((size, len(self._listed)))
        chosen = np.minimum(np.arange(size), len(states) - 1)
        points, lams = [states[k].point for k in chosen], np.asarray(lams, self._lanes.scale.dtype)
        return np.asarray(_urgency(self._model, self._lanes, points, self._listed, lams[chosen]))

    def _suffices(self, urgency: np.ndarray) -> bool:
        needed = urgency >= _NEEDED
        return bool(np.count_nonzero(needed[self._in_play]) == np.count_nonzero(needed))

    def _redraw(self, urgency: np.ndarray, tries: int) -> None:
        before, urgency = self._listed, urgency.copy()
        if tries > 2:  # the list now only grows, so the tries end
            urgency[self._in_play] = np.inf
        self._driver.take_up(*self._draw_up(urgency), _places(before, self._listed))

    def _draw_up(self, urgency: np.ndarray) -> tuple[Model, Lane]:
        """List the most urgent features, and return the problem on them."""
        model, n_features = self._model, len(urgency)
        wanted = 2 * np.count_nonzero(urgency >= _NEEDED) + 32
        size = max(len(self._listed), _SMALLEST)
        while size < wanted:
            size *= _GROWTH
        if 2 * size > n_features:
            self._listed = self._in_play = np.arange(n_features, dtype=np.int32)
            return model, self._lanes
        self._listed = np.sort(np.argpartition(-urgency, size)[:size]).astype(np.int32)
        plays = np.ones(size, bool)
        if model.design.skips_columns:  # the list's length is then only an upper limit
            plays[np.argsort(-urgency[self._listed], kind="stable")[wanted:]] = False
        self._in_play = self._listed[plays]
        design = model.design.shortlist(self._listed, plays)
        short = model._replace(design=design, centre=np.asarray(model.centre)[self._listed])
        return short, _restrict(self._lanes, self._listed, plays)


def _places(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """Where each of ``new`` is in ``old``; past its end if nowhere. Both are sorted."""
    places = np.searchsorted(old, new)
    return np.where(old.take(places, mode="clip") == new, places, len(old))


@jax.jit
@functools.partial(jax.vmap, in_axes=(0, None, None))
def _restrict(lane: Lane, features: Array, plays: Array) -> Lane:
    penalty, norms = lane.penalty.restrict(features), lane.norms[features]
    form, free = penalty.separable, lead(plays, norms)
    form = form._replace(lower=jnp.where(free, form.lower, 0), upper=jnp.where(free, form.upper, 0))
    penalty = penalty._replace(separable=form)
    return lane._replace(scale=lane.scale[features], norms=norms, penalty=penalty)


@jax.jit
def _urgency(
    model: Model, lanes: Lane, points: list[Assessment], listed: Array, lams: Array
) -> Array:
    """Per point and feature, over all lanes: below 1 within the KKT limit, and over 2 past it."""

    def of_lane(lane: Lane, point: Assessment, lam: Array) -> Array:
        form, products = (
            lane.penalty_at(lam).separable,
            model.design.tdot(point.rows.balance(point.slopes)),
        )
        gradient = products / lead(lane.scale, products)
        pull = jnp.where(jnp.where(gradient < 0, form.upper, form.lower) == 0, 0, jnp.abs(gradient))
        violates = pull > form.l1 + point.sizes.rounding * lane.norms
        return jnp.where(pull > 0, pull / (pull + form.l1), 0) + _NEEDED * violates

    def by_feature(values: Array) -> Array:
        return functools.reduce(jnp.fmax, values).reshape(values.shape[1], -1).max(axis=1)

    def of_point(point: Assessment, lam: Array) -> Array:
        urgency = by_feature(jax.vmap(of_lane, (0, 0, None))(lanes, point, lam))
        return urgency.at[listed].max(jnp.where(by_feature(jnp.abs(point.w)) > 0, jnp.inf, 0))

    return jax.vmap(of_point)(jax.tree.map(lambda *each: jnp.stack(each), *points), lams)
