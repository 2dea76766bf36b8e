"""Complex parameters and data, against cvxpy and closed forms."""

import io

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.sparse
from support import close, cvx_solve

import jaxreg as jr

slow = pytest.mark.slow
draw = np.random.default_rng(0)


def normal(*shape):
    return draw.normal(size=shape) + 1j * draw.normal(size=shape)


A, D, ROOT = normal(12, 6), normal(3, 6), draw.normal(size=(6, 6))
Y = A @ np.array([2, 2, 1j, 0, 0, -1 - 1j]) + 0.3 * normal(12)
START, IDS, WEIGHTS = np.zeros(6, complex), [0, 0, 1, 1, 2, 2], np.array([0, 1, 2, 1, 2, 1])
TARGET = normal(4, 3)


def squared(z, data):
    return jnp.mean(jnp.abs(data[0] @ z - data[1]) ** 2) / 2


def distance(z, target):
    return jnp.vdot(z - target, z - target).real / 2


def misfit(z):
    return cp.sum_squares(A @ z - Y) / (2 * len(Y))


def groups(z):
    return sum(cp.norm(z[k : k + 2]) for k in (0, 2, 4))


def best(cost, rules=lambda z: (), is_complex=True):
    z = cp.Variable(6, complex=is_complex)
    return cvx_solve(misfit(z) + cost(z), list(rules(z))), z.value


def lasso(lam):
    return best(lambda z: lam * cp.norm1(z))[1]


def size(z):
    return jnp.sum(jnp.abs(z))


def soften(z, step):
    return z * (1 - step / jnp.sqrt(jnp.maximum(z.real**2 + z.imag**2, step**2)))


CASES = {
    "a sum with a prox": (
        0.2 * (jr.l1(WEIGHTS) + jr.group_lasso(IDS) + jr.l2()) + jr.tikhonov(ROOT.T @ ROOT / 10),
        lambda z: (
            0.2 * (WEIGHTS @ cp.abs(z) + groups(z) + cp.sum_squares(z) / 2)
            + cp.sum_squares(ROOT @ z) / 20
        ),
    ),
    "a sum that is split": (
        0.1 * (jr.total_variation() + jr.compose(jr.l1(), scipy.sparse.csr_array(D[1:])))
        + jr.linear_constraint(D[:1], Y[:1], Y[:1])
        + jr.compose(jr.nonnegative(), jnp.imag),
        lambda z: 0.1 * (cp.norm1(z[1:] - z[:-1]) + cp.norm1(D[1:] @ z)),
        lambda z: [D[:1] @ z == Y[:1], cp.imag(z) >= 0],
    ),
}


@slow
@pytest.mark.parametrize("name", CASES)
def test_minimize_matches_cvxpy(name):
    penalty, *model = CASES[name]
    found, (value, z) = jr.minimize(squared, START, (A, Y), penalty=penalty), best(*model)
    assert found.converged
    assert found.params.dtype == np.complex128
    assert found.value == pytest.approx(value, rel=1e-7)
    close(found.params, z, 1e-4)


@slow
def test_a_ball_gives_the_lam_of_its_lasso():
    wanted = lasso(0.5)
    penalty = jr.l1_ball(np.abs(wanted).sum()) + 0.2 * jr.l1()
    found = jr.minimize(squared, START, (A, Y), penalty=penalty)
    close(found.params, wanted, 1e-4)
    assert found.multiplier == pytest.approx(0.3, rel=1e-4)


@slow
def test_real_and_complex_leaves_mix_in_single_precision():
    def loss(params, data):
        return squared(params["z"], (data[0], data[1] - params["shift"]))

    start = {"z": np.zeros(6, np.complex64), "shift": np.float32(0)}
    penalty = 0.1 * jr.l1() + jr.on(jr.box(0.5, 1), {"z": False, "shift": True})
    data = A.astype(np.complex64), Y.astype(np.complex64)
    found = jr.minimize(loss, start, data, penalty=penalty)
    z, shift = cp.Variable(6, complex=True), cp.Variable()
    objective = cp.sum_squares(A @ z + shift - Y) / 24 + 0.1 * (cp.norm1(z) + cp.abs(shift))
    assert found.converged
    assert found.value == pytest.approx(cvx_solve(objective, [shift >= 0.5, shift <= 1]), rel=1e-5)
    assert (found.params["z"].dtype, found.params["shift"].dtype) == (np.complex64, np.float32)


@slow
def test_real_parameters_stay_real_under_complex_data_and_maps():
    penalty = 0.1 * jr.compose(jr.total_variation(), D)
    value, _ = best(lambda w: 0.1 * cp.norm1((D[1:] - D[:-1]) @ w), is_complex=False)
    found = jr.minimize(squared, np.zeros(6), (A, Y), penalty=penalty)
    assert found.params.dtype == np.float64
    assert found.value == pytest.approx(value, rel=1e-7)
    X, y = np.vstack([A.real, A.imag]), np.concatenate([Y.real, Y.imag])
    fit = jr.fit(X, y, penalty=penalty / 2, fit_intercept=False)
    assert fit.converged
    close(fit.coef, found.params, 1e-4)


@slow
def test_a_sweep_matches_cvxpy_and_is_saved():
    lams, file = [1.0, 0.1], io.BytesIO()
    jr.save(file, jr.minimize_cv(squared, START, (A, Y), lams=lams, folds=np.arange(12) % 2))
    cv = jr.load(io.BytesIO(file.getvalue()))
    close(cv.path.params, [lasso(lam) for lam in lams], 1e-4)
    assert cv.lam_min == 0.1


def test_derivatives_are_those_of_the_closed_form(x64):
    weights = np.array([0, 1, 1, 1.0])
    target = jnp.array([0, 3 + 4j, 0.1j, 0])

    def solved(target, lam):
        return jr.minimize(distance, 0 * target, target, penalty=lam * jr.l1(weights)).params

    def exact(target, lam):
        return jnp.concatenate([target[:1], soften(target[1:], lam)])

    found, wanted = (
        jax.jit(jax.grad(lambda *at, f=f: distance(f(*at), Y[:4]), (0, 1)))(target, 0.5)
        for f in (solved, exact)
    )
    close(found[0], wanted[0], 1e-7)
    close(found[1], wanted[1], 1e-7)


@slow
def test_the_nuclear_norm_obeys_the_laws():
    jr.check_penalty(jr.nuclear_norm(), TARGET)


def test_values_and_proxes():
    U, s, Vt = np.linalg.svd(TARGET, full_matrices=False)
    close(jr.nuclear_norm().prox(TARGET, 1.5), U * np.maximum(s - 1.5, 0) @ Vt, 1e-12)
    close(jr.custom_penalty(size, soften).prox(Y), jr.l1().prox(Y), 1e-14)
    close(jr.mcp(3).prox(np.array([0.5j, 2j, -4])), [0, 1.5j, -4], 1e-14)
    close(jr.l1().prox(np.array([3e200 + 4e200j]), 1e200) / 1e200, [2.4 + 3.2j], 1e-14)
    assert jr.total_variation((0, 1), isotropic=True)(np.array([[0, 3j], [4, 4]])) == 10


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (jr.proximal_adam(0.1, None), optax.adam(0.1)),
        (jr.proximal_adagrad(0.1, None), optax.adagrad(0.1)),
        (jr.proximal_sgd(0.1, None, 0.9), optax.sgd(0.1, 0.9)),
    ],
)
def test_with_no_penalty_the_optimizers_are_optaxs(ours, theirs):
    z, gradient = jnp.asarray(TARGET[0]), jnp.asarray(TARGET[1])
    found, wanted = (jax.jit(tx.update)(gradient, tx.init(z), z)[0] for tx in (ours, theirs))
    close(found, wanted, 1e-5)


def test_proximal_adam_finds_the_lasso():
    optimizer = jr.proximal_adam(optax.cosine_decay_schedule(0.1, 1000), 0.5 * jr.l1())

    def step(_, both):
        z, state = both
        updates, state = optimizer.update(jax.grad(squared)(z, (A, Y)).conj(), state, z)
        return optax.apply_updates(z, updates), state

    z, _ = jax.lax.fori_loop(
        0, 1000, step, (jnp.asarray(START), optimizer.init(jnp.asarray(START)))
    )
    close(z, lasso(0.5), 1e-3)
    assert np.array_equal(z == 0, np.abs(lasso(0.5)) < 1e-6)


@slow
def test_a_solver_that_sees_the_leaves_gets_the_direction_of_ascent():
    solver = jr.Optax(optax.sgd(0.2))
    found = jr.minimize(squared, START, (A, Y), penalty=jr.l2(), solver=solver)
    close(found.params, np.linalg.solve(A.conj().T @ A + 12 * np.eye(6), A.conj().T @ Y), 1e-6)


@pytest.mark.parametrize(
    ("penalty", "name"),
    [
        (jr.nonnegative(), "nonnegative"),
        (jr.box(0, 1), "box"),
        (jr.simplex(), "simplex"),
        (jr.monotone(), "monotone"),
        (jr.linear_constraint(np.ones(6), upper=1), "linear_constraint"),
    ],
)
def test_an_order_is_refused_by_name(penalty, name):
    with pytest.raises(TypeError, match=f"not complex.*{name}|{name}.*not complex"):
        jr.minimize(squared, START, (A, Y), penalty=penalty)
    with pytest.raises(TypeError, match="not complex"):
        jr.proximal_sgd(0.1, penalty).init(START)


def test_bad_input_is_refused():
    with pytest.raises(TypeError, match="real number"):
        jr.minimize(lambda z, _: jnp.sum(z**2), START)
    with pytest.raises(ValueError, match="NaN"):
        jr.minimize(squared, START, (A, np.where(Y.real > 0, Y, complex(0, np.nan))))
    with pytest.raises(ValueError, match="same lower and upper"):
        jr.linear_constraint(D, 0, 1)
