import jax
import numpy as np
import optax
import pytest
from support import N, P, close, least_squares, normal_equations, problem

import jaxreg as jr

DATA = X, Y = problem()
START = np.linspace(-1, 1, P)


def run(solver, penalty=None):
    return jr.minimize(least_squares, START, DATA, penalty=penalty, solver=solver, tol=0).params


def by_hand(rate, batch, epochs, l2=0.0, l1=0.0):
    """Every iterate."""
    iterates = [START]
    for first in list(range(0, N, batch)) * epochs:
        w, A, b = iterates[-1], X[first : first + batch], Y[first : first + batch]
        step = rate(len(iterates) - 1)
        w = (1 - step * l2) * w - step * A.T @ (A @ w - b) / len(b)
        iterates.append(np.sign(w) * np.maximum(np.abs(w) - step * l1, 0))
    return np.array(iterates[1:])


@pytest.mark.parametrize("batch", [1, 5, 100])  # 5 leaves a short last batch
def test_l2_shrinks_by_exactly_one_minus_eta_lambda(batch):
    close(
        run(jr.SGD(0.01, batch, 2), 0.7 * jr.l2()),
        by_hand(lambda _: 0.01, batch, 2, l2=0.7)[-1],
        1e-13,
    )


def test_l1_is_proximal():
    wanted = by_hand(lambda _: 0.02, 16, 9, l1=2.0)[-1]
    actual = run(jr.SGD(0.02, 16, 9), 2 * jr.l1())
    close(actual, wanted, 1e-13)
    assert 0 < np.sum(actual == 0) == np.sum(wanted == 0)


def test_a_schedule_counts_updates_and_the_average_skips_the_burn_in():
    iterates = by_hand(lambda k: 0.02 / (1 + k), 5, 3)
    solver = jr.SGD(lambda k: 0.02 / (1.0 + k.astype(float)), 5, 3, average=True, burn_in=7)
    close(run(solver), iterates[7:].mean(0), 1e-13)


def test_shuffling_follows_the_key_and_visits_each_row_once():
    first, again, other = (run(jr.SGD(0.01, key=jax.random.key(k))) for k in (0, 0, 1))
    np.testing.assert_array_equal(first, again)
    assert np.abs(first - other).max() > 1e-3
    rows = np.eye(7)  # each visit to row i adds 1 to wᵢ
    visits = jr.minimize(
        lambda w, r: -(r @ w).sum(), np.zeros(7), rows, solver=jr.SGD(1, 3, 4, key=0), tol=0
    )
    np.testing.assert_array_equal(visits.params, 4)


def test_a_decaying_step_approaches_ridge():
    solver = jr.SGD(optax.cosine_decay_schedule(0.02, 12 * 400), 4, 400, key=0)
    close(run(solver, jr.l2()), normal_equations(X, Y, 1.0, fit_intercept=False)[0], 1e-3)


def test_spent_epochs_are_reported():
    with pytest.warns(jr.ConvergenceWarning, match="epochs"):
        solution = jr.minimize(least_squares, START, DATA, solver=jr.SGD(0.01, epochs=3))
    assert (solution.status, solution.steps) == (jr.Status.MAX_STEPS, 3)


def test_bad_input():
    with pytest.raises(ValueError, match="share a first axis"):
        jr.minimize(lambda w, d: w @ w, START, (X, Y[1:]), solver=jr.SGD(0.1))
    for arguments, name in [((0,), "step_size"), ((0.1, 0), "batch_size"), ((0.1, 1, 0), "epochs")]:
        with pytest.raises(ValueError, match=name):
            jr.SGD(*arguments)
