"""Penalties that name columns."""

import pickle
import subprocess
import sys

import cvxpy as cp
import jax
import numpy as np
import pandas as pd
import pytest
from scipy.interpolate import BSpline
from support import close, cvx_solve

import jaxreg as jr

ROWS = 120
rng = np.random.default_rng(0)
BANDS, AREAS = rng.integers(0, 4, ROWS), rng.integers(0, 3, ROWS)
FRAME = pd.DataFrame(
    {
        "age": rng.normal(size=ROWS),
        "band": pd.Categorical.from_codes(BANDS, ["young", "adult", "middle", "old"]),
        "value": rng.normal(size=ROWS),
        "area": np.array(list("ABC"))[AREAS],
    }
)
X = np.column_stack([FRAME.age, np.eye(4)[BANDS], FRAME.value, np.eye(3)[AREAS]])
Y = X @ [0.3, 0, -0.5, 1, 0.7, -0.4, 0.3, 0, -0.2] + 0.3 * rng.normal(size=ROWS)
AGE, BAND, VALUE, AREA = 0, slice(1, 5), 5, slice(6, 9)
RIDGE = 0.01 * jr.l2()  # it makes each solution unique


def norms(w, *groups):
    return sum(cp.norm(cp.hstack([cp.vec(w[part], "C") for part in group])) for group in groups)


def assert_solves(penalty, definition, X=X, frame=FRAME, **options):
    fit = jr.fit(frame, Y, penalty=penalty + RIDGE, **options)
    w, b = cp.Variable(X.shape[1]), cp.Variable()
    cost, *constraints = definition(w)
    smooth = cp.sum_squares(Y - X @ w - b) / (2 * ROWS) + 0.005 * cp.sum_squares(w)
    assert fit.converged
    assert fit.value == pytest.approx(cvx_solve(smooth + cost, constraints), rel=1e-7)
    np.testing.assert_allclose(fit.coef, w.value, atol=1e-4)
    return fit


NATIVE = {
    "a free column": (0.1 * jr.l1({"age": 0}), lambda w: [0.1 * cp.norm1(w[1:])]),
    "a level wins over its column": (
        0.1 * jr.l1({"band[adult]": 2, "band": 0}),
        lambda w: [0.1 * np.array([1, 0, 2, 0, 0, 1, 1, 1, 1]) @ cp.abs(w)],
    ),
    "weights follow the chosen columns": (
        jr.on(0.02 * jr.l1([1, 2, 3, 4]), columns=["area", "age"]),
        lambda w: [0.02 * np.array([4, 0, 0, 0, 0, 0, 1, 2, 3]) @ cp.abs(w)],
    ),
    "a net on one column": (
        jr.on(0.1 * jr.elastic_net(0.5), columns="band"),
        lambda w: [0.05 * cp.norm1(w[BAND]) + 0.025 * cp.sum_squares(w[BAND])],
    ),
    "bounds": (
        jr.box({"band": -0.1}, {"age": 0.2}) + jr.on(jr.nonnegative(), columns=["value"]),
        lambda w: [0, w[BAND] >= -0.1, w[AGE] <= 0.2, w[VALUE] >= 0],
    ),
    "a group for each column": (
        0.1 * jr.group_lasso("columns"),
        lambda w: [0.1 * norms(w, [AGE], [BAND], [VALUE], [AREA])],
    ),
    "weighted groups": (
        0.1 * jr.group_lasso("columns", weights={"age": 0, "area": 2}),
        lambda w: [0.1 * norms(w, [BAND], [VALUE]) + 0.2 * norms(w, [AREA])],
    ),
    "joined columns": (
        0.1 * jr.group_lasso({"age": "numbers", "value": "numbers"}, weights="sqrt_size"),
        lambda w: [
            0.1 * (2**0.5 * norms(w, [AGE, VALUE]) + 2 * norms(w, [BAND]))
            + 0.1 * 3**0.5 * norms(w, [AREA])
        ],
    ),
    "two group penalties": (
        jr.on(0.1 * jr.group_lasso("columns"), columns=["area", "age"])
        + jr.on(0.05 * jr.sparse_group_lasso("columns"), columns=["band"]),
        lambda w: [0.1 * norms(w, [AREA], [AGE]) + 0.025 * (norms(w, [BAND]) + cp.norm1(w[BAND]))],
    ),
}


@pytest.mark.parametrize("name", NATIVE)
def test_weights_bounds_and_groups_match_cvxpy(name):
    assert_solves(*NATIVE[name])


@pytest.mark.native_only
def test_they_never_start_xla():
    script = (
        "import jax._src.xla_bridge as bridge, pickle, sys, jaxreg as jr;"
        "frame, y, penalties = pickle.load(sys.stdin.buffer);"
        "[jr.cross_validate(frame, y, penalty=each, lams=[1, 0.1]) for each in penalties];"
        "assert not bridge.backends_are_initialized()"
    )
    given = pickle.dumps((FRAME, Y, [penalty + RIDGE for penalty, _ in NATIVE.values()]))
    assert subprocess.run([sys.executable, "-c", script], input=given).returncode == 0


def test_bands_are_exactly_monotone_under_an_elastic_net():
    fit = assert_solves(
        0.04 * jr.elastic_net(0.5) + jr.on(jr.monotone(), columns=["band"]),
        lambda w: [0.02 * cp.norm1(w) + 0.01 * cp.sum_squares(w), cp.diff(w[BAND]) >= 0],
    )
    rises = np.diff(fit.coef[BAND])
    assert rises[0] == rises[2] == 0 < rises[1]
    assert fit.coef[7] == 0


@pytest.mark.both_engines
def test_each_category_is_ordered_by_itself_and_through_its_reference_level():
    def definition(w):  # the first level of each is the reference, at 0
        band, area = cp.hstack([0, w[:3]]), cp.hstack([0, w[3:5]])
        return [0.01 * (cp.tv(band) + cp.tv(area)), cp.diff(band) >= 0]

    penalty = 0.01 * jr.on(jr.total_variation(), columns=["band", "area"])
    penalty += jr.on(jr.monotone(), columns=["band"])
    fit = assert_solves(penalty, definition, X[:, [2, 3, 4, 7, 8, 0]], formula="band + area + age")
    assert fit.coef[0] == 0


@pytest.mark.both_engines
def test_constraints_and_smooth_terms_name_columns():
    penalty = jr.linear_constraint({"area": 1, "age": -1}, 0.5, 0.5)
    penalty += jr.on(jr.l1_ball(1), columns=["band"]) + jr.on(jr.tikhonov([[2]]), columns=["value"])
    assert_solves(
        penalty,
        lambda w: [cp.square(w[VALUE]), cp.sum(w[AREA]) - w[AGE] == 0.5, cp.norm1(w[BAND]) <= 1],
    )


@pytest.mark.both_engines
@pytest.mark.parametrize(
    ("formula", "columns"),
    [
        ("bs(age, knots=[-1, 1])", ["age"]),
        ("bs(age, knots=[-1, 1])", None),
        ("bs(2 * age + 1, knots=[-1, 3], include_intercept=True)", ["age"]),
        ("bs(age.round(15), knots=[-1, 1])", ["bs(age.round(15), knots=[-1, 1])"]),
    ],
)
def test_a_monotone_spline_is_the_best_whose_coefficients_all_rise(formula, columns):
    age = FRAME.age.to_numpy()
    y = np.exp(-2 * (age - age.min())) * 9 + 0.4 * age + 0.1 * Y  # it falls at first
    basis = BSpline.design_matrix(age, [age.min()] * 4 + [-1, 1] + [age.max()] * 4, 3).toarray()
    w = cp.Variable(6)
    cvx_solve(cp.sum_squares(y - basis @ w), [cp.diff(w) >= 0])
    rising = jr.monotone() if columns is None else jr.on(jr.monotone(), columns=columns)
    curve = jr.fit(FRAME, y, penalty=rising, formula=formula).predict(FRAME)
    np.testing.assert_allclose(curve, basis @ w.value, atol=1e-5)
    assert np.diff(curve[age.argsort()]).min() > -1e-8


@pytest.mark.parametrize(
    ("penalty", "formula", "name", "message"),
    [
        (jr.monotone(), "cr(age, df=4)", "age", r"cr\(age, df=4\) may fall between its knots"),
        (jr.monotone(), "bs(age, df=4, extrapolation='extend')", "age", "turn beyond its bounds"),
        (jr.monotone(), "bs(-age, df=4)", "age", "may not rise with it. Name the term"),
        (jr.monotone(), "bs(age, df=4) * area", "age", "several terms use it"),
        (jr.monotone(), "C(band, contr.sum)", "band", "contrasts, not levels"),
        (jr.monotone(), "band:area", "band:area", "a table, not a sequence"),
        (jr.monotone(), "bs(age, df=4) + value", None, "several terms.*jr.on"),
        (jr.total_variation(), "poly(age, 3)", "age", r"poly\(age, 3\) says nothing"),
        (jr.total_variation(), "cc(age, df=4)", None, "says nothing"),
        (jr.total_variation(), "cr(age, df=4, constraints='center')", "age", "says nothing"),
    ],
)
def test_an_order_that_is_not_that_of_the_effect_is_refused(penalty, formula, name, message):
    with pytest.raises(ValueError, match=message):
        jr.fit(
            FRAME, Y, penalty=jr.on(penalty, columns=[name]) if name else penalty, formula=formula
        )


def test_a_column_finds_the_terms_that_a_formula_makes_of_it():
    groups = jr.group_lasso("columns", weights={"age": 0})
    fit = jr.fit(FRAME, Y, penalty=100 * groups, formula="bs(age, df=4) + area")
    assert list(fit.coef != 0) == [True] * 4 + [False] * 2


def test_an_array_takes_positions():
    weights = np.isin(np.arange(9), [0, 8])
    by_place = jr.fit(X, Y, penalty=jr.on(0.1 * jr.l1(), columns=np.array([0, -1])) + RIDGE)
    close(by_place.coef, jr.fit(X, Y, penalty=0.1 * jr.l1(weights) + RIDGE).coef, 1e-12)


def test_several_targets_keep_their_own_strengths():
    targets, lams = np.column_stack([Y, -Y]), np.array([0.01, 0.1])
    together = jr.fit(FRAME, targets, penalty=lams * jr.on(jr.l1(), columns=["band"]) + RIDGE)
    for k, lam in enumerate(lams):
        alone = jr.fit(FRAME, targets[:, k], penalty=lam * jr.on(jr.l1(), columns=["band"]) + RIDGE)
        close(together.coef[:, k], alone.coef, 1e-7)


def test_a_named_penalty_is_a_pytree_that_prints_its_names():
    penalty = 2 * jr.on(jr.group_lasso("columns", weights={"b": 1, 3: 2}), columns=["b", 3])
    text = "2 * on(group_lasso('columns'), columns=['b', 3])"
    assert repr(jax.tree.map(lambda leaf: leaf, penalty)) == text


@pytest.mark.parametrize(
    ("penalty", "message"),
    [
        (jr.l1({"agee": 0}), "weights names 'agee', but X has no such column; did you mean 'age'"),
        (jr.on(jr.l1(), columns=["zip"]), "columns names 'zip'.* it has 'age', 'band'"),
        (jr.on(jr.l1(), columns=[0]), "columns names 0"),
        (jr.on(jr.l1(), columns=["area", "area[B]"]), r"'area\[B\]' more than once"),
        (jr.on(jr.l1([1, 2]), columns=["area"]), "weights has shape"),
        (jr.on(jr.group_lasso([1, 2]), columns=["area"]), "groups has 2 ids"),
        (jr.on(jr.monotone(), columns=["age"]), "'age' has only one coefficient"),
        (jr.on(jr.k_sparse(1), columns=["area"]), "not convex"),
        (jr.group_lasso({"zip": 1}), "groups names 'zip'"),
        (jr.group_lasso("columns", weights={"zip": 1}), "weights names 'zip'"),
        (jr.linear_constraint({"zip": 1}, 0), "A names 'zip'"),
    ],
)
def test_a_wrong_name_is_refused(penalty, message):
    with pytest.raises(ValueError, match=message):
        jr.fit(FRAME, Y, penalty=penalty)


@pytest.mark.parametrize("penalty", [jr.l1({"age": 0}), jr.on(jr.l1(), columns=["age"])])
def test_names_need_a_frame(penalty):
    with pytest.raises(ValueError, match="no names, so pass a data frame"):
        jr.fit(X, Y, penalty=penalty)


@pytest.mark.parametrize(
    "penalty",
    [jr.on(jr.l1(), columns=["a"]), jr.group_lasso("columns"), jr.linear_constraint({"a": 1}, 0)],
)
def test_names_need_a_linear_model(penalty):
    with pytest.raises(TypeError, match="needs a linear model"):
        penalty(np.ones(3))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"mask": ["age"]}, "columns="),
        ({"mask": True, "columns": ["age"]}, "not both"),
        ({"columns": {"age", "area"}}, "in order"),
        ({"columns": []}, "at least one"),
        ({"columns": np.array([True, False])}, "name or position"),
    ],
)
def test_on_checks_its_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jr.on(jr.l1(), **arguments)
