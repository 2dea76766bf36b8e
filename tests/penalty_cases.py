"""Every penalty, on 6 features, beside its definition in cvxpy: a cost and constraints."""

import cvxpy as cp
import jax.numpy as jnp
import numpy as np

import jaxreg as jr

Q = np.array([1.0, 0.0, 2.0, 0.5, 1.0, 3.0])
LOW, HIGH = np.array([-1, -np.inf, 0.2, -0.1, -2, 0]), np.array([0.3, 1, 2, 0.1, np.inf, 0])
IDS, GROUP_WEIGHTS = np.array(["b", "a", "b", "c", "b", "a"]), {"a": 2.0, "b": 1.0, "c": 0.0}
DIFFERENCES = np.diff(np.eye(6), axis=0)
FALLING = np.array([3.0, 2.0, 2.0, 1.0, 0.5, 0.25])


def l1(w, q=1.0):
    return cp.sum(cp.multiply(q, cp.abs(w)))


def l2(w, q=1.0):
    return cp.sum(cp.multiply(q, cp.square(w))) / 2


def boxed(w):
    return [w >= np.maximum(LOW, -1e3), w <= np.minimum(HIGH, 1e3)]


def groups(w, weights=None):
    return sum((weights or {}).get(k, 1) * cp.norm(cp.vec(w[k == IDS], "C")) for k in "abc")


def softplus(w):
    return jnp.sum(jnp.logaddexp(0, w))


def positive_part(w):
    return jnp.sum(jnp.maximum(w, 0))


def lower_positive_part(w, step):
    return w - jnp.clip(w, 0, step)


def centred(w):
    return w - w.mean()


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
    "groups": (0.3 * jr.group_lasso(IDS), lambda w: (0.3 * groups(w), [])),
    "weighted groups + l2 + sign": (
        0.3 * jr.group_lasso(IDS, weights=GROUP_WEIGHTS) + 0.1 * jr.l2() + jr.nonnegative(),
        lambda w: (0.3 * groups(w, GROUP_WEIGHTS) + 0.1 * l2(w), [w >= 0]),
    ),
    "sparse groups": (
        0.4 * jr.sparse_group_lasso(IDS, 0.25),
        lambda w: (0.3 * groups(w) + 0.1 * l1(w), []),
    ),
    "multi-task": (
        0.2 * jr.multi_task(Q),
        lambda w: (0.2 * Q @ cp.norm(w, axis=1) if w.ndim == 2 else 0.2 * l1(w, Q), []),
    ),
    "nuclear": (
        0.5 * jr.nuclear_norm(),
        lambda w: (0.5 * (cp.normNuc(w) if w.ndim == 2 else cp.norm(w)), []),
    ),
    "tikhonov": (jr.tikhonov(DIFFERENCES.T @ DIFFERENCES), lambda w: (l2(DIFFERENCES @ w), [])),
    "slope": (0.1 * jr.slope(FALLING), lambda w: (0.1 * cp.dotsort(cp.abs(w), FALLING), [])),
    "simplex": (jr.simplex(), lambda w: (0, [w >= 0, cp.sum(w) == 1])),
    "own smooth": (jr.custom_penalty(softplus), lambda w: (cp.sum(cp.logistic(w)), [])),
    "own prox": (
        0.5 * jr.custom_penalty(positive_part, lower_positive_part),
        lambda w: (0.5 * cp.sum(cp.pos(w)), []),
    ),
    "own set": (jr.custom_constraint(centred), lambda w: (0, [cp.sum(w) == 0])),
}


ORDERED = {
    "total variation": (0.4 * jr.total_variation(), lambda w: (0.4 * cp.tv(w), [])),
    "fused + box": (
        0.4 * jr.total_variation() + 0.2 * jr.elastic_net(0.5) + jr.box(-1, 2),
        lambda w: (0.4 * cp.tv(w) + 0.1 * l1(w) + 0.1 * l2(w), [w >= -1, w <= 2]),
    ),
    "falling + l1": (
        jr.monotone(False) + 0.2 * jr.l1(),
        lambda w: (0.2 * l1(w), [cp.diff(w) <= 0]),
    ),
    "l2 ball along an axis": (jr.l2_ball(radius=2, axis=0), lambda w: (0, [cp.norm(w) <= 2])),
}


def mcp(w, lam, gamma):
    size = np.minimum(np.abs(w), gamma * lam)
    return lam * size - size**2 / (2 * gamma)


def scad(w, lam, gamma):
    size = np.minimum(np.abs(w), gamma * lam)
    bent = (2 * gamma * lam * size - size**2 - lam**2) / (2 * (gamma - 1))
    return np.where(size <= lam, lam * size, bent)


# Beside each entry's value, in NumPy.
CONCAVE = {
    "mcp": (0.6 * jr.mcp(2, Q), lambda w: mcp(w, 0.6 * Q, 2)),
    "scad": (0.6 * jr.scad(2.5), lambda w: scad(w, 0.6, 2.5)),
    "mcp + l2 + box": (
        0.6 * jr.mcp(1.5) + 0.1 * jr.l2() + jr.box(-2, 1),
        lambda w: np.where((w < -2) | (w > 1), np.inf, mcp(w, 0.6, 1.5) + 0.05 * w**2),
    ),
}
