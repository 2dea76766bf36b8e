import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from penalty_cases import CONVEX
from support import P, close, compilations, cvx_fit, least_squares, normal_equations, problem

import jaxreg as jr

DATA = X, Y = problem()
ZERO = np.zeros(P)
# A fixed step η cuts the error by 1 − ημ, for the least curvature μ.
FIXED_STEPS = np.log(1e-10) / np.log(1 - 0.05 * (np.linalg.eigvalsh(X.T @ X / len(X))[0] + 0.3))


def ridge(lam):
    return normal_equations(X, Y, lam, fit_intercept=False)[0]


def solve(**options):
    return jr.minimize(least_squares, ZERO, DATA, **options)


@pytest.mark.parametrize(
    ("solver", "most_steps"),
    [
        (jr.GradientDescent(), 150),
        (jr.GradientDescent(0.05), FIXED_STEPS),
        (jr.GradientDescent(optax.linear_schedule(0.0, 0.05, 10)), FIXED_STEPS + 10),
        (jr.ProximalGradient(), 80),
        (jr.LBFGS(), 30),
    ],
    ids=["search", "fixed", "schedule", "fista", "lbfgs"],
)
def test_solvers_reach_closed_form_ridge(solver, most_steps):
    solution = solve(penalty=0.3 * jr.l2(), solver=solver, tol=1e-10)
    assert solution.converged
    assert solution.residual <= 1e-10
    assert solution.steps <= most_steps
    close(solution.params, ridge(0.3), 1e-8)
    assert solution.value == pytest.approx(
        jr.objective(least_squares, 0.3 * jr.l2())(ridge(0.3), DATA)
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", CONVEX)
def test_every_convex_penalty_matches_cvxpy(name):
    penalty, definition = CONVEX[name]
    value, coef = cvx_fit(X, Y, "squared", definition, fit_intercept=False)
    solution = solve(penalty=penalty)
    assert solution.value == pytest.approx(value, rel=1e-7)
    close(solution.params, coef, 1e-4)


def test_ista_and_fista_give_the_same_exact_zeros():
    ista, fista = (
        solve(penalty=0.8 * jr.l1(), solver=jr.ProximalGradient(accelerate=a))
        for a in (False, True)
    )
    _, coef = cvx_fit(
        X, Y, "squared", lambda w: (4 * CONVEX["l1"][1](w)[0], []), fit_intercept=False
    )
    assert (np.abs(coef) < 1e-7).any()
    for solution in (ista, fista):
        np.testing.assert_array_equal(solution.params == 0, np.abs(coef) < 1e-7)
    assert fista.steps <= ista.steps


def test_blending_reaches_the_same_answer_in_fewer_steps_than_fista():
    data = X * np.geomspace(1, 10, X.shape[1]), Y
    fista, blended = (
        jr.minimize(least_squares, np.zeros(X.shape[1]), data, penalty=0.1 * jr.l1(), solver=solver)
        for solver in (jr.ProximalGradient(anderson=0), jr.ProximalGradient())
    )
    close(blended.params, fista.params, 1e-5)
    assert blended.steps <= fista.steps / 2


def test_a_ball_gives_ridge_and_its_lambda():
    def within(C):
        return solve(penalty=jr.l2_ball(squared_radius=C), solver=jr.ProjectedGradient(), tol=1e-11)

    active = within(np.sum(ridge(2.0) ** 2))
    close(active.params, ridge(2.0), 1e-9)
    assert active.multiplier == pytest.approx(2.0, rel=1e-8)
    for slack in (within(100.0), within(np.inf)):
        close(slack.params, ridge(0.0), 1e-8)
        assert slack.multiplier == 0
    assert not within(0.0).params.any()
    assert within(0.0).multiplier == np.inf


def test_an_l1_ball_gives_the_lasso_and_its_lambda():
    lasso = solve(penalty=0.4 * jr.l1(), tol=1e-11)
    ball = solve(penalty=jr.l1_ball(np.abs(lasso.params).sum()), tol=1e-11)
    close(ball.params, lasso.params, 1e-9)
    assert ball.multiplier == pytest.approx(0.4, rel=1e-8)
    assert lasso.multiplier is None


def test_a_pytree_with_a_free_bias():
    def loss(params, data):
        return least_squares(params["w"], (data[0], data[1] - params["b"]))

    penalty = jr.on(0.3 * jr.l2(), {"w": True, "b": False})
    params = jr.minimize(loss, {"w": ZERO, "b": 0}, DATA, penalty=penalty).params
    coef, intercept = normal_equations(X, Y, 0.3)
    close(np.r_[params["w"], params["b"]], np.r_[coef, intercept], 1e-6)


def test_vmap_over_lambda_bound_step_and_data(x64):
    def run(lam, C, step, y):
        penalty = lam * jr.l2() + jr.l2_ball(squared_radius=C)
        return jr.minimize(
            least_squares, ZERO, (X, y), penalty=penalty, solver=jr.ProjectedGradient(step)
        )

    bounds = np.array([np.inf, np.sum(ridge(2.0) ** 2), np.inf])
    batch = jax.vmap(run)(
        np.array([0.3, 0.0, 0.0]), bounds, np.array([0.05, 0.03, 9.0]), np.stack([2 * Y, Y, Y])
    )
    assert batch.status.tolist() == [jr.Status.CONVERGED] * 2 + [jr.Status.DIVERGED]
    close(batch.params[:2], [2 * ridge(0.3), ridge(2.0)], 1e-6)
    assert "2 converged, 1 diverged" in repr(batch)


def test_failures_are_reported():
    with pytest.warns(jr.ConvergenceWarning, match="diverged") as caught:
        assert solve(solver=jr.GradientDescent(9.0)).status == jr.Status.DIVERGED
    assert caught[0].filename == __file__
    with pytest.warns(jr.ConvergenceWarning, match="diverged"):
        assert not solve(solver=jr.GradientDescent(9.0), max_steps=5).converged
    with pytest.warns(jr.ConvergenceWarning, match="budget"):
        assert solve(max_steps=3).status == jr.Status.MAX_STEPS
    with pytest.warns(jr.ConvergenceWarning, match="precision"):
        assert solve(tol=1e-30).status == jr.Status.STALLED
    with pytest.warns(jr.ConvergenceWarning):  # a tiny step is not convergence
        assert not solve(solver=jr.GradientDescent(1e-30)).converged


@pytest.mark.parametrize(("x_unit", "y_unit"), [(1e-8, 1), (1e8, 1), (1, 1e-9), (1e5, 1e9)])
def test_convergence_does_not_depend_on_units(x_unit, y_unit):
    solution = jr.minimize(least_squares, ZERO, (X * x_unit, Y * y_unit))
    close(solution.params * x_unit / y_unit, ridge(0.0), 1e-6)


def test_one_huge_column_does_not_hide_the_others():
    units = np.array([1e9, 1, 1, 1, 1, 1])
    with pytest.warns(jr.ConvergenceWarning):
        assert not jr.minimize(least_squares, ZERO, (X * units, Y), max_steps=50).converged


@pytest.mark.parametrize("solver", [jr.ProximalGradient(), jr.LBFGS()], ids=repr)
def test_far_starts_zero_solutions_and_warm_starts(solver):
    def loss(w, rate):
        return jnp.sum(jnp.exp(w) - rate * w)

    close(
        jr.minimize(loss, np.array([80.0, -50.0]), 3.0, solver=solver).params, [np.log(3)] * 2, 1e-7
    )
    assert np.abs(jr.minimize(loss, np.array([1.0, -2.0]), 1.0, solver=solver).params).max() < 1e-12
    assert jr.minimize(loss, np.full(2, np.log(3)), 3.0, solver=solver).steps == 0


def test_a_step_that_overflows_is_shortened():
    def loss(w, data):
        z = w * data[0]
        return jnp.mean(jnp.log(1 + jnp.exp(z)) - data[1] * z)

    data = np.float32([-200, -1, 1, 2, 300]), np.float32([0, 1, 0, 1, 1])
    solution = jr.minimize(loss, np.float32(0), data, penalty=0.1 * jr.l2())
    assert solution.params.dtype == np.float32
    assert solution.params == pytest.approx(0.0393467, rel=1e-4)


def test_history():
    solution = solve(penalty=0.3 * jr.l2(), solver=jr.GradientDescent(), history=True)
    log = solution.history
    assert len(log.objective) == len(log.norm) == len(log.residual) == solution.steps + 1
    assert (log.objective[0], log.norm[0]) == (pytest.approx(np.mean(Y**2) / 2), 0)
    assert np.all(np.diff(log.objective) <= 1e-14)
    assert (log.residual[-1], log.norm[-1]) == (
        solution.residual,
        pytest.approx(np.linalg.norm(solution.params)),
    )


def test_numpy_gives_numpy_and_jax_gives_jax():
    host = solve()
    assert (type(host.params), host.params.dtype) == (np.ndarray, np.float64)
    assert not jax.config.jax_enable_x64
    device = jr.minimize(least_squares, jnp.zeros(P), DATA)
    assert isinstance(device.params, jax.Array)
    assert device.params.dtype == np.float32
    close(device.params, host.params, 1e-3)


def test_new_numbers_do_not_recompile():
    def run(number, tol, cap):
        penalty = number * jr.l1() + jr.l2_ball(radius=number)
        return solve(
            penalty=penalty, solver=jr.ProximalGradient(number / 100), tol=tol, max_steps=cap
        )

    with compilations() as seen:
        for arguments in [
            (0.5, 1e-3, 9000),
            (1, 1e-4, 9001),
            (np.float64(2), np.float32(1e-5), None),
        ]:
            run(*arguments)
    assert len(seen) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"penalty": jr.l1(), "solver": jr.GradientDescent()}, "ProximalGradient"),
        ({"penalty": jr.nonnegative(), "solver": jr.LBFGS()}, "ProjectedGradient"),
        ({"penalty": jr.l1(), "solver": jr.ProjectedGradient()}, "needs a constraint"),
        ({"penalty": jr.l1_ball(1) + jr.k_sparse(1)}, "no exact prox"),
        ({"penalty": 0.1}, "penalty must be"),
        ({"solver": "sgd"}, "solver must be"),
        ({"tol": -1}, "tol"),
        ({"max_steps": 2.5}, "max_steps"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        solve(**options)


def test_bad_data():
    with pytest.raises(ValueError, match=r"data\[1\].*row 2"):
        jr.minimize(least_squares, ZERO, (X, np.where(np.arange(len(Y)) == 2, np.nan, Y)))
    with pytest.raises(ValueError, match="scalar"):
        jr.minimize(lambda w, _: w, ZERO)


@pytest.mark.slow
@pytest.mark.parametrize(
    "solver",
    [jr.ProximalGradient(), jr.ProximalGradient(anderson=0), jr.GradientDescent(), jr.LBFGS()],
    ids=repr,
)
def test_a_search_never_ends_above_its_start(solver, x64):
    def wells(w, _):
        return jnp.sum(2 - jnp.exp(-(w**2)) + 0.01 * jnp.sin(w))

    def rise(start, steps):
        end = jr.minimize(wells, start, solver=solver, max_steps=steps)
        return end.value - wells(start, None)

    starts = np.geomspace(1e-4, 3, 40).repeat(3)
    assert jax.vmap(rise)(starts, np.tile([1, 4, 100], 40)).max() <= 1e-14


@pytest.mark.filterwarnings("ignore::jaxreg.ConvergenceWarning")
@pytest.mark.parametrize("solver", [jr.ProximalGradient(), jr.LBFGS()], ids=repr)
@pytest.mark.parametrize(("dtype", "largest"), [(np.float32, 1e5), (np.float64, 1e10)])
def test_awkward_columns_are_never_certified_far_from_the_optimum(solver, dtype, largest):
    shifts, statuses = (1, np.linspace(0, 1, len(Y))[:, None]), set()
    for shift, size in itertools.product(shifts, np.geomspace(1, largest, 6)):
        A, y = (X + size * shift * (np.arange(P) < 2)).astype(dtype), Y.astype(dtype)
        found = jr.minimize(least_squares, ZERO.astype(dtype), (A, y), solver=solver, max_steps=999)
        statuses.add(int(found.status))
        if found.converged:
            A = A.astype(float)
            best = np.linalg.lstsq(A, y, rcond=0)[0]
            ours, least = (
                np.sum((A.astype(np.longdouble) @ w - y) ** 2) for w in (found.params, best)
            )
            assert ours <= least * (1 + (1e-4 if dtype == np.float32 else 1e-7)), size
    assert {jr.Status.CONVERGED, jr.Status.STALLED} <= statuses


@pytest.mark.parametrize(("rows", "columns"), [(600, 3), (600, 300), (2**16, 20)])
def test_the_residual_sees_along_a_narrow_valley(rows, columns):
    rng = np.random.default_rng(0)
    A = rng.normal(size=(rows, columns))
    y = A[:, 0] - A[:, 1] + rng.normal(size=rows)
    A[:, :2] += 1e10 * rng.random((rows, 1))
    w = np.r_[0, np.linalg.lstsq(A[:, 1:], y)[0]]  # the best fit that ignores the difference
    assert jr.optimality_residual(least_squares, w, (A, y)) > 0.1


@pytest.mark.parametrize("calls_back", [False, True])
def test_a_loss_with_its_own_gradient_rule_converges(calls_back):
    @jax.custom_vjp
    def opaque(w):
        return jnp.sum((w - 1) ** 2) / 2

    def slope(w):  # a callback has no derivative
        shape = jax.ShapeDtypeStruct(w.shape, w.dtype)
        return jax.pure_callback(lambda w: w - 1, shape, w) if calls_back else w - 1

    opaque.defvjp(lambda w: (opaque(w), slope(w)), lambda g, scale: (scale * g,))
    solution = jr.minimize(lambda w, _: opaque(w), np.zeros(2, np.float32))
    assert solution.converged
    close(solution.params, [1, 1], 1e-4)
