"""Solvers of one's own, and the built-in ones that are made of the same parts."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn.linear_model import Lasso, LogisticRegression
from support import N, P, close, compilations, least_squares, normal_equations, problem

import jaxreg as jr

DATA = X, Y = problem()
ZERO = np.zeros(P)
SIZE = 1 / np.linalg.norm(X, 2) ** 2 * N
TREE, FREE_BIAS = {"w": ZERO, "b": 0.0}, {"w": True, "b": False}


def lasso(lam, fit_intercept=False):
    return Lasso(lam, fit_intercept=fit_intercept, tol=1e-14, max_iter=10**5).fit(X, Y)


def with_bias(params, data):
    return least_squares(params["w"], (data[0], data[1] - params["b"]))


class Ista(jr.Solver):
    size: float

    def init(self, problem, params):
        return ()

    def step(self, problem, params, state):
        return problem.prox(params - self.size * problem.grad(params), self.size), state


class PackedIsta(Ista):
    packs_params = True


class TreeIsta(Ista):
    def step(self, problem, params, state):
        moved = optax.tree.add_scale(params, -self.size, problem.grad(params))
        return problem.prox(moved, self.size), state


def test_five_lines_give_the_lasso_with_its_certificate_and_history():
    options = {"penalty": 0.4 * jr.l1(), "solver": Ista(SIZE), "history": True}
    solution = jr.minimize(least_squares, ZERO, DATA, **options)
    assert solution.converged
    close(solution.params, lasso(0.4).coef_, 1e-6)
    w = np.sign(step := SIZE * X.T @ Y / N) * np.maximum(np.abs(step) - 0.4 * SIZE, 0)
    assert solution.history.norm[1] == pytest.approx(np.linalg.norm(w))
    with compilations() as seen, pytest.warns(jr.ConvergenceWarning, match="diverged"):
        jr.minimize(least_squares, ZERO, DATA, **options | {"solver": Ista(9 * SIZE)})
    assert not seen


@pytest.mark.parametrize("kind", [PackedIsta, TreeIsta])
def test_a_solver_sees_the_users_tree_or_one_array(kind):
    penalty, wanted = jr.on(0.4 * jr.l1(), FREE_BIAS), lasso(0.4, True)
    found = jr.minimize(with_bias, TREE, DATA, penalty=penalty, solver=kind(SIZE / 2)).params
    close(np.r_[found["w"], found["b"]], np.r_[wanted.coef_, wanted.intercept_], 1e-6)


def test_a_solver_of_ones_own_is_swept_and_differentiated(x64):
    def total(lam, size):
        return jr.minimize(
            least_squares, ZERO, DATA, penalty=lam * jr.l1(), solver=Ista(size)
        ).params.sum()

    slopes = jax.jit(jax.vmap(jax.grad(total)))(np.array([0.4, 0.4]), np.array([1, 9]) * SIZE)
    signs = np.sign(lasso(0.4).coef_)
    A = X[:, signs != 0]
    assert slopes[0] == pytest.approx(-np.linalg.solve(A.T @ A / N, signs[signs != 0]).sum())
    assert np.isnan(slopes[1])


def test_a_solver_of_ones_own_fits_a_linear_model():
    fit = jr.fit(X, Y, penalty=0.4 * jr.l1(), solver=Ista(SIZE / 2))
    close(fit.coef, lasso(0.4, True).coef_, 1e-6)


def test_a_step_costs_one_gradient_and_the_loss_is_traced_once():
    traces, calls = [], []

    def counted(w, data):
        traces.append(1)
        jax.debug.callback(lambda: calls.append(1))
        return least_squares(w, data)

    def evaluations(steps):
        calls.clear()
        jr.minimize(counted, ZERO, DATA, solver=Ista(SIZE), tol=0, max_steps=steps)
        jax.effects_barrier()
        return len(calls)

    assert evaluations(27) - evaluations(17) == 10  # both end within one stage of the loop
    assert len(traces) == 1


def test_a_solver_that_misreports_its_gradient_is_not_believed():
    class Boaster(jr.Solver):
        def step(self, problem, params, state):
            return params, state

        def last_evaluation(self, state):
            return 0.0, jnp.zeros(P)

    with pytest.warns(jr.ConvergenceWarning, match="budget"):
        assert not jr.minimize(least_squares, ZERO, DATA, solver=Boaster(), max_steps=9).converged


def test_a_problem_stands_alone():
    task = jr.Problem(with_bias, DATA, jr.on(0.5 * jr.l1(), FREE_BIAS))
    params, rows = {"w": np.linspace(-1, 1, P), "b": 2.0}, np.array([3, 3, 7])
    errors = X @ params["w"] + 2 - Y
    assert task.n_rows == N
    assert task.value(params) == pytest.approx(np.mean(errors**2) / 2)
    assert task.penalty_value(params) == pytest.approx(1.8)
    close(task.grad(params, rows)["w"], X[rows].T @ errors[rows] / 3, 1e-14)
    assert task.prox(params, 1.0)["b"] == 2
    close(task.prox(params, 1.0)["w"], [-0.5, -0.1, 0, 0, 0.1, 0.5], 1e-14)
    smooth = jr.Problem(least_squares, DATA, 0.3 * jr.l2())
    assert np.abs(smooth.grad(normal_equations(X, Y, 0.3, fit_intercept=False)[0])).max() < 1e-13


def stepping(step, state=()):
    class Mine(jr.Solver):
        def init(self, problem, params):
            return state

    Mine.step = lambda self, *arguments: step(*arguments)
    return Mine()


class Named(Ista):
    rule: str = "fixed"


@pytest.mark.parametrize(
    ("solver", "message"),
    [
        (stepping(lambda _, p, s: p), r"Mine.step must return \(params, state\)"),
        (stepping(lambda _, p, s: (p["w"], s)), "params from Mine.step must have the structure"),
        (stepping(lambda _, p, s: (p | {"w": p["w"][1:]}, s)), r"\['w'\] must have the shape \(6,"),
        (stepping(lambda _, p, s: (p, (1.0,))), "state from Mine.step must have the structure"),
        (stepping(lambda _, p, s: (p, s / 2), 1), "began as int"),
        (stepping(lambda task, p, s: (task.prox(p, p["w"]), s)), "one step size"),
        (stepping(lambda task, p, s: (task.grad(p["w"]), s)), "params must be shaped like"),
        (jr.Solver(), "must define step"),
        (Named(0.1), r"Named.rule.*jr.static"),
        (Ista, "solver must be a solver"),
    ],
)
def test_a_mistake_in_a_solver_is_named(solver, message):
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=message):
        jr.minimize(with_bias, TREE, DATA, solver=solver)


@pytest.mark.parametrize(
    "tx",
    [optax.lbfgs(), optax.sgd(optax.linear_schedule(0, SIZE, 5), 0.5)],
    ids=["lbfgs", "schedule"],
)
def test_optax_reaches_ridge(tx):
    penalty = jr.on(0.3 * jr.l2(), FREE_BIAS)
    found = jr.minimize(with_bias, TREE, DATA, penalty=penalty, solver=jr.Optax(tx)).params
    close(np.r_[found["w"], found["b"]], np.r_[*normal_equations(X, Y, 0.3)], 1e-6)


def test_optax_hands_the_whole_penalty_to_a_proximal_transformation():
    solver = jr.Optax(lambda penalty: jr.proximal_adagrad(1.0, penalty))
    penalty = 0.4 * jr.l1() + jr.tikhonov(np.eye(P))
    found = jr.minimize(least_squares, ZERO, DATA, penalty=penalty, solver=solver).params
    A, b = np.r_[X, np.sqrt(N) * np.eye(P)], np.r_[Y, ZERO]
    close(found, Lasso(0.4 * N / len(b), fit_intercept=False, tol=1e-14).fit(A, b).coef_, 1e-6)
    with pytest.raises(ValueError, match="function of the penalty"):
        jr.minimize(least_squares, ZERO, DATA, penalty=penalty, solver=jr.Optax(optax.adam(0.1)))
    with pytest.raises(TypeError, match="optax transformation"):
        jr.Optax(0.1)


def test_optax_in_batches_is_the_usual_training_loop(x64):
    tx = optax.adam(optax.cosine_decay_schedule(0.1, 12))
    w, state = ZERO, tx.init(ZERO)
    for first in [0, 20, 40] * 4:
        A, b = X[first : first + 20], Y[first : first + 20]
        updates, state = jax.jit(tx.update)(A.T @ (A @ w - b) / len(b), state)
        w = w + np.asarray(updates)
    close(
        jr.minimize(least_squares, ZERO, DATA, solver=jr.Optax(tx, 20, 4), tol=0).params, w, 1e-12
    )


def logistic(w, data):
    z = data[0] @ w
    return jnp.mean(jnp.logaddexp(0, z) - data[1] * z)


@pytest.mark.parametrize("unit", [1, 1e-6, 1e6])
def test_svrg_converges_linearly_in_any_units(unit):
    A, y = problem("logistic", n=400)
    options = {"penalty": 0.01 * unit**2 * jr.l2(), "solver": jr.SVRG(epochs=80), "history": True}
    solution = jr.minimize(logistic, ZERO, (A * unit, y), **options)
    peer = LogisticRegression(fit_intercept=False, solver="newton-cholesky", tol=1e-13)
    peer.set_params(**{"alpha": 4.0} if "alpha" in peer.get_params() else {"C": 0.25})
    close(solution.params * unit, peer.fit(A, y).coef_[0], 1e-6)
    assert np.all(np.diff(solution.history.objective) < 1e-15)


@pytest.mark.parametrize("solver", [jr.SVRG(), jr.SVRG(0.01, 5, key=3)], ids=["own", "fixed"])
def test_svrg_certifies_a_lasso_with_exact_zeros(solver):
    found = jr.minimize(least_squares, ZERO, DATA, penalty=0.8 * jr.l1(), solver=solver).params
    close(found, lasso(0.8).coef_, 1e-6)
    np.testing.assert_array_equal(found == 0, lasso(0.8).coef_ == 0)


def test_svrg_survives_a_row_that_its_sample_misses():
    A, y = problem(n=2000)
    A[1234] *= 30
    solution = jr.minimize(least_squares, ZERO, (A, y), solver=jr.SVRG())
    close(solution.params, np.linalg.lstsq(A, y)[0], 1e-6)
