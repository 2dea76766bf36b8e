"""Every penalty, on 6 features, beside its definition in cvxpy: a cost and constraints."""

import cvxpy as cp
import numpy as np

import jaxreg as jr

Q = np.array([1.0, 0.0, 2.0, 0.5, 1.0, 3.0])
LOW, HIGH = np.array([-1, -np.inf, 0.2, -0.1, -2, 0]), np.array([0.3, 1, 2, 0.1, np.inf, 0])


def l1(w, q=1.0):
    return cp.sum(cp.multiply(q, cp.abs(w)))


def l2(w, q=1.0):
    return cp.sum(cp.multiply(q, cp.square(w))) / 2


def boxed(w):
    return [w >= np.maximum(LOW, -1e3), w <= np.minimum(HIGH, 1e3)]


CONVEX = {
    "l1": (0.2 * jr.l1(), lambda w: (0.2 * l1(w), [])),
    "weighted l1": (0.2 * jr.l1(Q), lambda w: (0.2 * l1(w, Q), [])),
    "l2": (0.7 * jr.l2(), lambda w: (0.7 * l2(w), [])),
    "weighted l2": (jr.l2(Q), lambda w: (l2(w, Q), [])),
    "elastic net": (jr.elastic_net(0.3, Q), lambda w: (0.3 * l1(w, Q) + 0.7 * l2(w, Q), [])),
    "box": (jr.box(LOW, HIGH), lambda w: (0, boxed(w))),
    "nonnegative": (jr.nonnegative(), lambda w: (0, [w >= 0])),
    "l1 + box": (0.1 * jr.l1() + jr.box(LOW, HIGH), lambda w: (0.1 * l1(w), boxed(w))),
    "l2 ball": (jr.l2_ball(squared_radius=0.5), lambda w: (0, [cp.norm(w) <= 0.5**0.5])),
    "l1 ball": (jr.l1_ball(1.2), lambda w: (0, [cp.norm1(w) <= 1.2])),
    "l2 ball + elastic net + sign": (
        jr.l2_ball(radius=0.3) + 0.2 * jr.elastic_net(0.5, Q) + jr.nonnegative(),
        lambda w: (0.1 * l1(w, Q) + 0.1 * l2(w, Q), [cp.norm(w) <= 0.3, w >= 0]),
    ),
    "l1 ball + elastic net + sign": (
        jr.l1_ball(0.4) + 0.2 * jr.elastic_net(0.5, Q) + jr.nonnegative(),
        lambda w: (0.1 * l1(w, Q) + 0.1 * l2(w, Q), [cp.norm1(w) <= 0.4, w >= 0]),
    ),
}
