"""The routines that are written so as to compile quickly, against their plain forms."""

import jax
import numpy as np
import pytest

import jaxreg as jr
from jaxreg._solvers import anderson


@pytest.mark.parametrize("count", [0, 1, 3, 4, 6])
def test_the_blend_of_a_ring_has_the_shortest_step(count):
    history = np.random.default_rng(count).normal(size=(count + 1, 3, 7))
    ring = np.zeros((4, 3, 7))
    for k, record in enumerate(history):
        ring[k % 4] = record
    last, changes = history[-1], history[-1] - history[-4:]
    weights = np.linalg.lstsq(changes[:, 2].T, last[2])[0]
    with jax.enable_x64(True):
        found = jax.jit(anderson.blend)(ring, np.int32(count))
    np.testing.assert_allclose(found, (last - np.tensordot(weights, changes, 1))[:2], atol=1e-7)


@pytest.mark.parametrize("radius", [1e-30, 1e-10, 1.0, 1e10, 1e30])
def test_a_ball_knows_its_inside_where_squares_overflow_or_vanish(radius):
    ball, unit = jr.l2_ball(radius=radius), np.float32([0.6, 0.8])
    for length in 1e-35, 0.99 * radius:
        assert ball(length * unit) == 0
        np.testing.assert_array_equal(ball.prox(length * unit), length * unit)
    for length in 1.01 * radius, 3e38:
        assert ball(length * unit) == np.inf
        np.testing.assert_allclose(ball.prox(length * unit), radius * unit, rtol=1e-6)
