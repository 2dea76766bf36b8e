"""First-order steps for a large split problem, f(x) + g(x) + Σᵢ hᵢ(Dᵢx). They factor nothing.

    x = prox_τg(u),    w = x − τ∇f(x),
    ŷ = the multipliers that answer D(w + x − u − τDᵀy) at the steps t, as in `lagrangian.py`,
    û = w − τDᵀŷ.

This is PD3O (Yan, 2018), and (u, y) then moves past (û, ŷ). It converges if τ ≤ 1/L for the
curvature L of f, and t ≥ τ‖D‖². Below that limit, τ keeps the errors of stationarity and of
feasibility level, since the larger one is the residual. Under a weak penalty x drifts for long
where f is flat, so each burst of iterations starts with momentum, until the drift turns.
"""

import dataclasses
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxreg._core.arrays import divide, epsilon, select
from jaxreg._penalties.composite import Composite
from jaxreg._solvers.problem import PackedProblem, Point
from jaxreg._solvers.solver import Solver
from jaxreg._solvers.splitting.certificate import Estimated
from jaxreg._solvers.splitting.lagrangian import Duals, Lagrangian, largest, minus, probes, times
from jaxreg._solvers.splitting.spectra import Eigenpair, leaf_scales, length, refined

_BURST, _BURSTS = 10, 3  # iterations in a burst, and bursts in a step
_FIRST_POWERS = 8  # products for each spectrum in the first step; a later one adds one
_ACCURACY = 1e-4  # of the objective and the constraints, whatever the tolerance
# The ratio of the two errors at which the objective falls fastest, and at which the larger does.
_EARLY_LEVEL, _LATE_LEVEL = 30, 4


class _Iterate(NamedTuple):
    u: Array
    multipliers: Duals  # y
    pull: Array  # Dᵀy


class _Drift(NamedTuple):
    move: Array  # of u in the last burst
    bursts: Array  # in this run of momentum
    speed: Array  # the squared slope of the descent at which that run began


class _Balance(NamedTuple):
    """τ, unless the curvature forbids it."""

    step: Array
    change: Array  # the last, in its logarithm
    turns: Array  # how often the change has turned

    def toward(self, step: Array, wish: Array) -> "_Balance":
        """Go part of the way to ``wish`` times ``step``. Turns damp it, or x would swing too."""
        change = jnp.clip(jnp.log(jnp.where(wish >= 0, wish, 1)), -2, 2)
        turns = self.turns + (change * self.change < 0)
        return _Balance(step * jnp.exp(change / (2 + turns)), change, turns)


class _FirstOrderState(NamedTuple):
    x: Array  # the parameters are this, tidied
    held: Duals  # the multipliers of g, if there is one
    multipliers: Duals
    pull: Array
    momentum: _Drift
    scales: Array  # of τ, for each entry
    spectra: tuple[Eigenpair, ...]  # of the Hessian, and of each DᵢᵀDᵢ
    ceiling: Array  # on the objective, above which a step has failed
    is_quadratic: Array  # whether the loss has been so along every step
    balance: _Balance
    taken: Array  # steps
    estimate: Array  # of the residual
    evaluation: tuple[Array, Array]


class FirstOrderSteps(Solver):
    """What `PrimalDual` becomes for a large problem."""

    packs_params = True
    # One entry's error is about the root of the objective's, so this suits `_ACCURACY`.
    tol: ClassVar[float] = 1e-2

    def default_steps(self) -> int:
        return 1000

    def init(self, problem: PackedProblem, params: Array) -> _FirstOrderState:  # type: ignore[override]
        own, mapped = _parts(problem, params)
        zeros, one = jnp.zeros_like(params), jnp.ones((), params.dtype)
        start, cost = problem.point_of(params), problem.rough_value(params)
        may_rise = any(piece.penalty.has_set for piece in mapped.pieces)
        return _FirstOrderState(
            x=params,
            held=() if own is None else (zeros,),
            multipliers=tuple(map(jnp.zeros_like, mapped.images(params))),
            pull=zeros,
            momentum=_Drift(zeros, 0 * one, jnp.inf * one),
            scales=leaf_scales(problem, start),
            spectra=(Eigenpair.unknown(params),) * (1 + len(mapped.pieces)),
            ceiling=jnp.inf * one if may_rise else 2 * (abs(start.value) + abs(cost)),
            is_quadratic=jnp.array(True),
            balance=_Balance(jnp.inf * one, 0 * one, 0 * one),
            taken=jnp.int32(0),
            estimate=one,
            evaluation=(one, zeros),
        )

    def warm_start(  # type: ignore[override]
        self, problem: PackedProblem, params: Array, state: _FirstOrderState
    ) -> _FirstOrderState:
        pull = _parts(problem, params)[1].backward(state.multipliers)
        fresh = self.init(problem, params)
        return fresh._replace(held=state.held, multipliers=state.multipliers, pull=pull)

    def multipliers(self, state: _FirstOrderState) -> Estimated:
        return Estimated(state.held + state.multipliers, state.estimate)

    def last_evaluation(self, state: _FirstOrderState) -> tuple[Array, Array]:
        return state.evaluation

    def step(  # type: ignore[override]
        self, problem: PackedProblem, params: Array, state: _FirstOrderState
    ) -> tuple[Array, _FirstOrderState]:
        own, mapped = _parts(problem, params)
        start, count = problem.point_of(params), jnp.where(state.taken, 1, _FIRST_POWERS)
        hessian, *grams = refined(state.spectra, problem, mapped, start, state.scales, count)
        # The terms share the bound on ‖D‖² equally. A map of zeros may take any step.
        norms = tuple(jnp.where(gram.value > 0, len(grams) * gram.bound, 1) for gram in grams)
        # Where the loss is flat, the longest step is the one that moves x by its own size.
        reach = divide(length(params), _force(norms, state.multipliers) + length(start.gradient))
        longest = jnp.where(hessian.value > 0, 1 / hessian.bound, jnp.where(reach > 0, reach, 1))
        step = jnp.minimum(state.balance.step, longest)
        iteration = _Iteration(own, mapped, step, state.scales, longest, norms, state.is_quadratic)

        u = sum((iteration.steps * held for held in state.held), state.x)
        first = _Iterate(u, state.multipliers, state.pull)
        end, momentum = lax.fori_loop(0, _BURSTS, iteration.burst, (first, state.momentum))
        x = iteration.shrink(end.u)
        point = problem.at(iteration.tidied(x, end.multipliers))
        held = tuple((end.u - x) / iteration.steps for _ in state.held)
        horizon = (state.taken + 1) * _BURSTS * _BURST * (1 + momentum.bursts / 2)
        errors = iteration.errors(point, held, end, horizon)
        wish = jnp.fmax(errors.imbalance, iteration.pace(first, end))
        following = _FirstOrderState(
            x=x,
            held=held,
            multipliers=end.multipliers,
            pull=end.pull,
            momentum=momentum,
            scales=state.scales,
            spectra=(hessian, *grams),
            ceiling=state.ceiling,
            is_quadratic=state.is_quadratic & _is_quadratic(start, point),
            balance=state.balance.toward(step, wish),
            taken=state.taken + 1,
            estimate=errors.residual,
            evaluation=(point.value, point.gradient),
        )

        # A step that left the loss's domain, or met more curvature than it could bear, is undone.
        unit = jnp.sqrt(state.scales)
        met = Eigenpair.seen((point.x - params) / unit, unit * (point.gradient - start.gradient))
        shorter = state._replace(
            momentum=state.momentum._replace(bursts=0 * momentum.bursts),
            spectra=following.spectra,
            is_quadratic=following.is_quadratic,
            balance=state.balance._replace(step=step / 4),
            taken=following.taken,
            evaluation=(start.value, start.gradient),
        )
        is_sound = (problem.objective(point) <= state.ceiling) & (step * met.value <= 1.5)
        return select(is_sound, (point.x, following), (params, shorter))


def _parts(problem: PackedProblem, like: Array) -> tuple[Composite | None, Lagrangian]:
    """g, if there is one, and the terms that were split off."""
    pieces = Lagrangian.of(problem, like).pieces
    n_own = len(pieces) - len(problem.composite.splits)
    mapped = Lagrangian.over(pieces[n_own:], problem.smooth, like)
    return pieces[0].penalty if n_own else None, mapped


def _is_quadratic(old: Point, new: Point) -> Array:
    """Whether the trapezoid rule on the gradients gives the change in the loss."""
    change = jnp.vdot(old.gradient + new.gradient, new.x - old.x) / 2
    size = jnp.abs(old.value) + jnp.abs(new.value)
    return jnp.less_equal(jnp.abs(new.value - old.value - change), epsilon(size) ** 0.5 * size)


def _force(norms: tuple[Array, ...], multipliers: Duals) -> ArrayLike:
    """A bound on ‖Dᵀy‖ that its terms cannot lower by cancelling."""
    return jnp.sqrt(sum(n * jnp.vdot(y, y) for n, y in zip(norms, multipliers, strict=True)))


class _Estimates(NamedTuple):
    """The certificate's errors, in units that are the same for all the entries of a leaf."""

    stationarity: Array
    distance: Array
    violation: Array  # the distance, of the constraints alone
    gap: Array
    drift: Array  # the share of the objective that as many steps again would gain at this pace

    @property
    def residual(self) -> Array:
        """It errs on the high side, since a test that fails is costly."""
        excess = jnp.maximum(self.gap + self.drift, self.violation)
        excess = jnp.where(excess > _ACCURACY, jnp.sqrt(excess), excess)
        return jnp.minimum(
            jnp.maximum(2 * jnp.maximum(self.stationarity, self.distance), excess), 1
        )

    @property
    def imbalance(self) -> Array:
        level = jnp.where(self.gap + self.drift > _ACCURACY, _EARLY_LEVEL, _LATE_LEVEL)
        return self.stationarity / jnp.maximum(self.distance, self.gap) / level


@dataclasses.dataclass(frozen=True)
class _Iteration:
    own: Composite | None
    mapped: Lagrangian
    step: Array
    scales: Array
    longest: Array  # of the steps allowed
    norms: tuple[Array, ...]  # t/τ, for each term
    is_quadratic: Array

    @property
    def steps(self) -> Array:
        return self.step * self.scales

    def shrink(self, u: Array) -> Array:
        return u if self.own is None else self.own.prox(u, self.steps)

    def respond(self, images: Duals, multipliers: Duals, step: Array) -> tuple[Duals, Duals]:
        steps = tuple(step * norm for norm in self.norms)
        return self.mapped.respond(images, times(steps, multipliers), steps)

    def advance(self, old: _Iterate, relaxation: Array) -> _Iterate:
        x = self.shrink(old.u)
        w = x - self.steps * jax.grad(self.mapped.smooth)(x)
        ahead = w - self.steps * old.pull
        ahead = ahead if self.own is None else ahead + x - old.u
        multipliers, _ = self.respond(self.mapped.images(ahead), old.multipliers, self.step)
        pull = self.mapped.backward(multipliers)
        new = _Iterate(w - self.steps * pull, multipliers, pull)
        relaxed: _Iterate = jax.tree.map(lambda a, b: a + relaxation * (b - a), old, new)
        return relaxed

    def burst(self, _: Array, both: tuple[_Iterate, _Drift]) -> tuple[_Iterate, _Drift]:
        old, (move, count, first_speed) = both
        # With no g, a quadratic loss bears a relaxation near 2 at any τ ≤ 1/L. Any other loss
        # may curve twice as much on the way as where it was measured.
        load = self.step / self.longest
        most = 1.8 if self.own is None else 0.95 * (2 - load / 2)
        most = jnp.where(self.is_quadratic, most, 0.95 * (2 - load))

        def advance(k: Array, iterate: _Iterate) -> _Iterate:  # the last ŷ is a subgradient
            return self.advance(iterate, jnp.where(k < _BURST - 1, most, 1).astype(move.dtype))

        u = old.u + count / (count + 2) * move
        new = lax.fori_loop(0, _BURST, advance, old._replace(u=u))
        own_move = (new.u - u) / self.steps
        speed = jnp.vdot(own_move, self.scales * own_move)
        # Momentum also feeds the swings between x and y, so each run must start calmer.
        is_calm = speed < jnp.where(count > 0, 2, 0.9) * first_speed
        goes_on = is_calm & (jnp.vdot(own_move, move) > 0) & (2 * self.step > self.longest)
        first_speed = jnp.where(goes_on & (count == 0), speed, first_speed)
        return new, _Drift(new.u - old.u, jnp.where(goes_on, count + 1, 0), first_speed)

    def tidied(self, x: Array, multipliers: Duals) -> Array:
        """x, with 0 for each tiny entry that a zero of a constraint or of a sparse term reads.

        A constraint must hold as a share of its own terms, which at 0 only 0 does.
        """
        counts = [piece.penalty.has_set or not piece.is_mapped for piece in self.mapped.pieces]
        if not any(counts):
            return x
        images = self.mapped.images(x)
        _, points = self.respond(images, multipliers, self.longest)
        zeros = tuple(c * (z == 0) * probes(z)[0] for c, z in zip(counts, points, strict=True))
        misses = largest(times(zeros, images), x) / jnp.sqrt(jnp.stack(self.norms) / len(counts))
        negligible = jnp.minimum(4 * misses.max(), _ACCURACY * jnp.abs(x).max())
        x = jnp.where((self.mapped.backward(zeros) != 0) & (jnp.abs(x) <= negligible), 0, x)
        return x if self.own is None else self.own.project(x)

    def pace(self, old: _Iterate, new: _Iterate) -> Array:
        """How far u moved over how far y did, each in the metric of its steps. 1 suits the gap."""
        dual = self.step * _force(self.norms, minus(new.multipliers, old.multipliers))
        return length((new.u - old.u) / jnp.sqrt(self.scales)) / dual

    def errors(self, point: Point, held: Duals, end: _Iterate, horizon: Array) -> _Estimates:
        x, unit, eps = point.x, jnp.sqrt(self.scales), epsilon(point.x)
        step = self.longest
        rest = unit * sum(held, point.gradient + end.pull)
        sizes = jnp.abs(x) / unit
        size = sizes.max()
        force = jnp.maximum(
            _force(self.norms, end.multipliers) / (4 * x.size**0.5), 1e-4 * size / step
        )

        images = self.mapped.images(x)
        multipliers, points = self.respond(images, end.multipliers, step)
        gap = distance = violation = jnp.zeros_like(size)
        objective = jnp.abs(point.value) + eps**0.5 * size**2 / step
        objective += 0 if self.own is None else jnp.abs(self.own.cost(x))
        parts = zip(self.mapped.pieces, images, points, multipliers, self.norms, strict=True)
        for piece, image, z, y, norm in parts:
            cost, own = piece.penalty.cost(z), piece.penalty.cost(image)
            gap += jnp.abs(jnp.where(own < jnp.inf, own - cost, 0) - jnp.vdot(y, image - z))
            objective += jnp.abs(cost)
            miss = divide(jnp.abs(image - z).max(), size * jnp.sqrt(norm / 4))
            distance = jnp.maximum(distance, miss)
            if piece.penalty.has_set:  # it costs nothing, but the objective may be near 0
                objective += 1e-2 * jnp.abs(jnp.vdot(y, z))
                violation = jnp.maximum(violation, miss)
        fall = horizon * self.step * jnp.vdot(rest, rest)
        stationarity = divide(jnp.abs(rest), sizes / step / 2 + force).max()
        return _Estimates(
            stationarity, distance, violation, divide(gap, objective), divide(fall, objective)
        )
