"""First-order steps for large split problems, and isotropic total variation, against cvxpy."""

import io

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.fft
import scipy.sparse
from support import close, cvx_solve

import jaxreg as jr

slow = pytest.mark.slow
SIDE = 12
FIRST_ORDER, ISOTROPIC = jr.PrimalDual(first_order=True), jr.total_variation((0, 1), isotropic=True)
draw = np.random.default_rng(0)


def picture(side):
    row, column = np.mgrid[:side, :side] / side
    return (np.hypot(row - 0.5, column - 0.4) < 0.3) + 0.5 * (row > 0.7)


TRUTH, ZEROS = picture(SIDE), np.zeros((SIDE, SIDE))
NOISY = TRUTH + 0.1 * draw.normal(size=TRUTH.shape)
IS_SEEN = 1.0 * (draw.random(TRUTH.shape) < 0.5)


def weighted(x, data):
    return jnp.sum(data[0] * (x - data[1]) ** 2) / 2


def sampled(x, data):
    rest = data[0] * jnp.fft.fft2(x, norm="ortho") - data[1]
    return jnp.vdot(rest, rest).real / 2


def variation(x):
    forward = [np.vstack([np.diff(np.eye(n), axis=0), np.zeros(n)]) for n in x.shape]
    both = cp.vstack([cp.vec(forward[0] @ x, "C"), cp.vec(x @ forward[1].T, "C")])
    return cp.sum(cp.norm(cp.abs(both) if x.is_complex() else both, axis=0))


def inpainted(lam, weights=IS_SEEN, seen=NOISY):
    x = cp.Variable(seen.shape)
    misfit = cp.sum(cp.multiply(weights, cp.square(x - seen))) / 2
    return cvx_solve(misfit + lam * variation(x)), x.value


def inpaint(lam, data=(IS_SEEN, NOISY), solver=FIRST_ORDER, **options):
    return jr.minimize(weighted, ZEROS, data, penalty=lam * ISOTROPIC, solver=solver, **options)


@pytest.mark.parametrize("lam", [1e-4, 0.05, 1, 100])
def test_first_order_steps_match_cvxpy_at_any_strength(lam):
    value, _ = inpainted(lam)
    for tol, accuracy in ((None, 2e-4), (1e-6, 2e-6)):
        found = inpaint(lam, tol=tol, max_steps=3000)
        assert found.converged
        assert found.value == pytest.approx(value, rel=accuracy)


def test_the_steps_do_not_depend_on_units():
    plain, scaled = inpaint(0.05), inpaint(0.05 * 2.0**10, (2.0**40 * IS_SEEN, NOISY / 2**30))
    assert scaled.converged
    close(scaled.params * 2**30, plain.params, 1e-3)


def test_a_run_that_is_cut_short_says_so():
    with pytest.warns(jr.ConvergenceWarning, match="first_order=False.*budget"):
        assert inpaint(1e-4, max_steps=1).status == jr.Status.MAX_STEPS


def test_the_solvers_estimate_cannot_pass_a_point(monkeypatch):
    monkeypatch.setattr("jaxreg._solvers.splitting.first_order._Estimates.residual", 1e-9)
    with pytest.warns(jr.ConvergenceWarning):
        found = jr.minimize(
            lambda *at: weighted(*at),  # a new function, so that the program is made anew
            ZEROS,
            (IS_SEEN, NOISY),
            penalty=0.05 * ISOTROPIC,
            solver=FIRST_ORDER,
            tol=1e-8,
            max_steps=1,
        )
    assert found.residual > 1e-4


def test_the_choice_follows_the_size_and_the_band():
    def is_first_order(penalty, *shape, dtype=float):
        solver = jr.PrimalDual()
        return solver.suited_to(penalty, np.zeros(shape, dtype)) is not solver

    near, far = (scipy.sparse.eye_array(2500) - scipy.sparse.eye_array(2500, k=k) for k in (1, 50))
    assert is_first_order(ISOTROPIC, 50, 50)
    assert is_first_order(jr.total_variation((0, 1)), 50, 50)
    assert is_first_order(ISOTROPIC, 40, 40, dtype=complex)
    assert is_first_order(jr.compose(jr.l1(), far), 2500)
    assert not is_first_order(ISOTROPIC, 40, 40)
    assert not is_first_order(jr.compose(jr.l1(), near), 2500)
    assert not is_first_order(jr.linear_constraint(np.ones(50), 1, 1), 50, 50)

    def under_jit(lam):
        assert is_first_order(lam * jr.compose(jr.l1(lam), far), 2500)
        assert not is_first_order(jr.compose(jr.l1(), lambda w: lam * (w[50:] - w[:-50])), 2500)

    jax.eval_shape(under_jit, 1.0)


@slow
def test_a_large_image_is_solved_at_default_settings():
    seen = picture(48) + 0.1 * np.random.default_rng(1).normal(size=(48, 48))
    data = np.float32(1), seen.astype(np.float32)
    found = jr.minimize(weighted, 0 * data[1], data, penalty=0.1 * ISOTROPIC)
    assert found.converged
    assert found.value == pytest.approx(inpainted(0.1, 1, seen)[0], rel=1e-4)
    jr.save(file := io.BytesIO(), found)
    assert np.array_equal(jr.load(io.BytesIO(file.getvalue())).params, found.params)


@slow
def test_undersampled_mri_matches_cvxpy():
    mask, fourier = np.maximum(IS_SEEN, np.eye(SIDE)), scipy.fft.fft(np.eye(SIDE), norm="ortho")
    seen, x = (
        mask * (fourier @ (NOISY * np.exp(1j * TRUTH)) @ fourier),
        cp.Variable(TRUTH.shape, complex=True),
    )
    misfit = cp.sum_squares(cp.multiply(mask, fourier @ x @ fourier) - seen) / 2
    options = {"penalty": 0.05 * ISOTROPIC, "solver": FIRST_ORDER, "tol": 1e-6}
    found = jr.minimize(sampled, 0 * seen, (mask, seen), **options)
    assert found.converged
    assert found.value == pytest.approx(cvx_solve(misfit + 0.05 * variation(x)), rel=2e-6)


@slow
def test_a_flat_loss_under_constraints():
    def solve(upper):
        rules = jr.linear_constraint(lambda x: IS_SEEN * (x - TRUTH), 0, 0) + jr.box(0, upper)
        return rules + jr.total_variation((0, 1))

    def nothing(x, _):
        return 0 * x.sum()

    x, penalty = cp.Variable(TRUTH.shape), solve(2)
    cost = sum(cp.sum(cp.abs(cp.diff(x, axis=axis))) for axis in (0, 1))
    found = jr.minimize(nothing, ZEROS, penalty=penalty, solver=FIRST_ORDER)
    assert found.converged
    assert found.value == pytest.approx(
        cvx_solve(cost, [cp.multiply(IS_SEEN, x - TRUTH) == 0]), 2e-4
    )
    close(IS_SEEN * found.params, IS_SEEN * TRUTH, 2e-4)


@slow
def test_a_curvature_that_grows_shortens_the_steps():
    def poisson(x, counts):
        return jnp.sum(jnp.exp(x["log"] + x["shift"]) - counts * (x["log"] + x["shift"]))

    counts, x = np.random.default_rng(1).poisson(1 + 50 * TRUTH), cp.Variable(TRUTH.shape)
    problem = cp.Problem(cp.Minimize(cp.sum(cp.exp(x) - cp.multiply(counts, x)) + 3 * variation(x)))
    penalty, start = (
        jr.on(3 * ISOTROPIC, {"log": True, "shift": False}),
        {"log": ZEROS, "shift": 0.0},
    )
    found = jr.minimize(poisson, start, counts, penalty=penalty, solver=FIRST_ORDER, tol=1e-5)
    assert found.converged
    assert found.value == pytest.approx(problem.solve(cp.CLARABEL), rel=1e-6)


@slow
def test_a_path_and_its_derivative(x64):
    data, lams = (1.0, NOISY), [0.2, 0.05]
    options = {"penalty": ISOTROPIC, "solver": FIRST_ORDER, "lams": lams}
    path = jr.minimize_path(weighted, ZEROS, data, **options)
    np.testing.assert_allclose(path.value, [inpainted(lam, 1)[0] for lam in lams], rtol=1e-4)

    def error(x):
        return ((x - TRUTH) ** 2).sum()

    slope = jax.grad(lambda lam: error(inpaint(lam, data, tol=1e-7).params))(0.2)
    above, below = (error(inpainted(0.2 + h, 1)[1]) for h in (1e-3, -1e-3))
    assert float(slope) == pytest.approx((above - below) / 2e-3, rel=1e-2)


def test_a_linear_model_takes_isotropic_total_variation(rng):
    X, Y, W = rng.normal(size=(30, 5)), rng.normal(size=(30, 4)), cp.Variable((5, 4))
    cvx_solve(cp.sum_squares(X @ W - Y) / 60 + 0.05 * variation(W))
    fit = jr.fit(X, Y, penalty=0.05 * ISOTROPIC, fit_intercept=False)
    assert fit.converged
    close(fit.coef, W.value, 1e-4)
    with pytest.raises(ValueError, match="total_variation has axis=1"):
        jr.fit(X, Y[:, 0], penalty=ISOTROPIC)


@slow
def test_a_run_of_newton_steps_resumes_as_one_whatever_its_size(monkeypatch):
    arguments = weighted, ZEROS, (IS_SEEN, NOISY)
    begun = jr.minimize(*arguments, penalty=0.1 * ISOTROPIC, tol=0, max_steps=2)
    whole = jr.minimize(*arguments, penalty=0.1 * ISOTROPIC)
    monkeypatch.setattr("jaxreg._solvers.splitting.primal_dual.is_large", lambda *_: True)
    resumed = jr.minimize(*arguments, penalty=0.1 * ISOTROPIC, resume=begun)
    assert resumed.converged
    assert resumed.value == pytest.approx(whole.value, rel=1e-7)
