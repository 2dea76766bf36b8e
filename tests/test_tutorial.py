"""Each claim of docs/tutorial.md, on the numbers behind its figure."""

import functools

import numpy as np
import pytest
from matplotlib.figure import Figure
from support import close

from examples.tutorial import capacity, geometry, units


@functools.cache
def numbers(draw):
    return draw(Figure())


@pytest.mark.parametrize("cure", ["degree 2", "3 non-zeros", "‖w‖² ≤ 4"])
def test_stepping_back_mends_overfitting(cure):
    errors = numbers(capacity.overfitting)
    assert errors[cure] < errors["degree 10"] / 100


def test_more_data_helps_overfitting_and_not_underfitting():
    errors, noise = numbers(capacity.more_data), capacity.NOISE**2
    assert errors[10][-1] < 1.2 * noise < errors[10][0] / 100
    assert errors[1][-1] > max(4 * noise, errors[1][0] / 2)


def test_the_descent_direction_is_parallel_to_the_constrained_optimum():
    found = numbers(geometry.balls)
    close(found["descent"], found["path"].multiplier[:, None] * found["path"].coef)


def test_bounds_and_strengths_map_one_to_one_while_active():
    found = numbers(geometry.balls)
    lams, active = found["path"].multiplier, found["active"]
    close(found["path"].coef, found["ridge"])
    assert (np.diff(lams[active]) < 0).all()
    assert (~active).any()
    assert not lams[~active].any()


def test_sgd_shrinks_by_a_fixed_factor():
    close(numbers(geometry.shrinkage)["norms"], 0.9 ** np.arange(31), 1e-12)


def test_l2_makes_weights_small_and_l1_makes_them_zero():
    found = numbers(geometry.shrinkage)
    assert found["ridge"].all()
    assert (np.diff(np.linalg.norm(found["ridge"], axis=1)) > 0).all()
    assert {0, 2, 4, 10} <= set(np.count_nonzero(found["lasso"], axis=1))


def test_small_weights_resist_perturbed_inputs():
    (free, large), (held, small) = numbers(geometry.perturbed_inputs).values()
    assert free[-1] - free[0] == pytest.approx(large, rel=0.15)
    assert held[-1] - held[0] == pytest.approx(small, rel=0.15)
    assert small < large / 4


def test_legendre_features_beat_monomials_under_one_penalty():
    errors = numbers(units.fairness)[0]
    assert (errors["Legendre"] < errors["Polynomial"]).all()


def test_unscaled_features_are_penalized_unfairly():
    effects, middle = numbers(units.fairness)[1], 12
    assert effects[False][middle, 1] < 0.05 * effects[False][middle, 0]
    close(effects[True][:, 0], effects[True][:, 1], 0.05)


def test_a_penalized_intercept_does_harm():
    errors = numbers(units.fairness)[2]
    assert np.ptp(errors["free"]) < 1e-10
    assert errors["penalized"][-1] > 30 * errors["free"][-1]


def test_the_dimension_falls_and_with_it_the_gap_between_training_and_test_error():
    found = numbers(capacity.bias_and_variance)
    assert (np.diff(found["dimension"]) < 0).all()
    close(found["gap"], found["theory"], 0.1)


def test_bias_rises_as_variance_falls():
    split = numbers(capacity.bias_and_variance)["split"]
    assert (np.diff(split.variance) < 0).all()
    assert (np.diff(split.bias_squared) > 0).all()
    assert 0 < split.error.argmin() < len(split.values) - 1
