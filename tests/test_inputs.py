"""Data as users hold it gives the clean result; bad data gets an error that says where."""

import datetime
import decimal
import io
import pickle

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
from support import N, P, close, problem

import jaxreg as jr

X, Y = problem()
COUNTS = np.round(np.abs(X) * 40)
NAMES = list("abcdef")
DAYS = [datetime.date(2020, 1, 1 + i % 28) for i in range(N)]
FRAME = pd.DataFrame(X, columns=NAMES)
ENTRY_POINTS = {
    "fit": lambda X, y, **options: jr.fit(X, y, penalty=0.1 * jr.l1(), **options),
    "ridge": lambda X, y, **options: jr.ridge(X, y, 0.1, **options),
    "path": lambda X, y, **options: jr.path(X, y, lams=3, **options),
    "cross_validate": lambda X, y, **options: (
        jr.cross_validate(X, y, lams=3, folds=3, **options).path
    ),
}
every_entry_point = pytest.mark.parametrize("run", ENTRY_POINTS.values(), ids=ENTRY_POINTS)


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def spoil(array, index, value):
    array = array.astype(type(value) if isinstance(value, float) else object)
    array[index] = value
    return array


@every_entry_point
def test_any_container_equals_the_float64_cast(run):
    wanted = run(COUNTS, Y).coef
    for held in [
        COUNTS.astype(np.uint8),
        COUNTS.astype(np.int64),
        COUNTS.astype(">f8"),
        COUNTS.astype(object),
        COUNTS.tolist(),
        np.asfortranarray(COUNTS),
        np.repeat(COUNTS, 2, axis=1)[:, ::2],
        np.ma.array(COUNTS),
        read_only(COUNTS),
        pd.DataFrame(COUNTS).astype({0: "Int64", 1: "Float64", 2: "UInt8", 3: object}),
    ]:
        for y in (read_only(Y), pd.Series(Y, dtype="Float64"), Y.tolist()):
            close(run(held, y).coef, wanted, 1e-12)
    flags = COUNTS > 50
    close(
        run(pd.DataFrame(flags, dtype="boolean"), Y > 2).coef,
        run(flags * 1.0, (Y > 2) * 1.0).coef,
        1e-12,
    )


@every_entry_point
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"X": spoil(X, (7, 2), np.nan)}, "X has NaN.* column 2, first at row 7"),
        ({"X": spoil(X, (7, 2), np.inf)}, "X has NaN.* column 2, first at row 7"),
        ({"X": np.ma.masked_equal(X, X[7, 2])}, "column 2, first at row 7"),
        ({"X": spoil(X, (7, 2), "n/a").tolist()}, "X must be numeric.*row 7, column 2"),
        (
            {"X": pd.DataFrame(X).assign(city="Oslo", day=pd.Timestamp(0))},
            "not numeric: 'day'",
        ),
        (
            {"X": pd.DataFrame({"age": pd.array([1, None] * (N // 2), "Int64")})},
            "column 'age', first at row 1",
        ),
        ({"X": list(np.ma.masked_equal(X, X[7, 2]))}, "column 2, first at row 7"),
        ({"X": np.ma.array(COUNTS.astype(int).astype("M8[D]"))}, "X must hold real numbers"),
        ({"X": pl.DataFrame({"a": Y, "day": DAYS})}, "not numeric: 'day'"),
        ({"X": pa.table({"a": Y, "day": DAYS})}, "not numeric: 'day'"),
        ({"X": pa.record_batch({"a": Y, "day": DAYS})}, "not numeric: 'day'"),
        ({"X": pl.DataFrame({"a": Y, "b": [True, None] * (N // 2)})}, "'b', first at row 1"),
        ({"X": pa.table({"a": Y, "b": [1, None] * (N // 2)})}, "'b', first at row 1"),
        ({"X": pl.LazyFrame({"a": Y})}, "collect it"),
        ({"y": pl.Series(DAYS)}, "y must hold real numbers"),
        ({"X": X + 1j}, "X must hold real numbers"),
        ({"X": X[:, 0]}, r"X must have shape \(rows, features\)"),
        ({"X": [[1, 2], [3]]}, "rows of X have unequal lengths"),
        ({"X": X[:0], "y": Y[:0]}, "X has no rows"),
        ({"y": Y[1:]}, "y has 47 rows, but X has 48"),
        ({"y": spoil(Y, 3, np.nan)}, "y must be free of NaN.*row 3"),
        ({"y": pd.Series([1, None] * (N // 2), dtype="Int64")}, "y must be free of NaN.*row 1"),
        ({"y": spoil(np.c_[Y, Y], (3, 1), np.nan)}, r"column 1, first at row 3\. Drop those"),
        ({"y": ["a"] * N}, "y must be numeric.*row 0"),
        ({"sample_weight": spoil(np.ones(N), 5, -1.0)}, "sample_weight must be ≥ 0, but row 5"),
        ({"sample_weight": np.zeros(N)}, "sample_weight must have a positive entry"),
        ({"sample_weight": np.ones(3)}, "sample_weight has 3 rows"),
        ({"offset": spoil(Y, 4, np.inf)}, "offset.*row 4"),
        ({"offset": np.ones((N, 2))}, "offset must have shape"),
    ],
)
def test_bad_data(run, changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        run(**{"X": X, "y": Y, **changes})


def test_sparse_input_is_checked_and_left_as_it_was():
    with pytest.raises(ValueError, match="column 2, first at row 7"):
        jr.fit(scipy.sparse.csc_array(spoil(X, (7, 2), np.nan)), Y)
    halves = np.tile(X / 2, 2).ravel(), np.tile(np.arange(P), 2 * N), np.arange(N + 1) * 2 * P
    doubled = scipy.sparse.csr_matrix(halves, shape=X.shape)
    options = {"penalty": 0.1 * jr.l1(), "standardize": True}
    close(jr.fit(doubled, Y, **options).coef, jr.fit(X, Y, **options).coef)
    assert doubled.nnz == 2 * X.size


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jr.fit(X, Y, "hinged"), "loss must be.*'logistic'"),
        (lambda: jr.fit(X, Y, lambda y, z: np.ones(2)), "one number for a row"),
        (lambda: jr.fit(X, -np.ones(N), "poisson"), "y must be ≥ 0.*row 0"),
        (lambda: jr.fit(X, np.zeros(N), "gamma"), "y must be > 0"),
        (lambda: jr.fit(X, np.arange(N) % 3, "logistic"), "two classes.*multinomial"),
        (lambda: jr.fit(X, ["a"] * N, "logistic"), "only 'a'"),
        (lambda: jr.fit(X, Y, "multinomial"), "class labels"),
        (lambda: jr.fit(X, ["a", np.nan, "b"] * (N // 3), "logistic"), "missing values.*row 1"),
        (lambda: jr.fit(X, Y, penalty=jr.l1(np.ones(3))), r"weights has shape \(3,\)"),
        (lambda: jr.fit(X, Y, penalty=jr.box(-2, -1) + jr.nonnegative()), "contradict"),
        (lambda: jr.fit(X, Y, penalty=jr.l1(), solver=jr.GradientDescent()), "ProximalGradient"),
        (
            lambda: jr.fit(X, np.ma.masked_equal(np.arange(N) % 3, 2), "multinomial"),
            "missing.*row 2",
        ),
        (lambda: jr.cross_validate(X, Y, folds=np.ma.masked_equal(np.arange(N) % 3, 2)), "missing"),
        (lambda: jr.fit(X, pd.DataFrame({"a": Y**2, "b": -(Y**2)}), "poisson"), "column 'b'"),
        (lambda: jr.fit(X, pd.DataFrame({"a": Y > 2, "b": True}), "hinge"), "False of column 'b'"),
        (
            lambda: jr.cross_validate(
                X, np.arange(N) == 1, "logistic", folds=["n", "s"] * (N // 2)
            ),
            "class True of y is missing from the training rows of fold 's'",
        ),
        (lambda: jr.fit(FRAME, Y, penalty=jr.l1({"z": 0})), "'z', but X has no such column"),
        (lambda: jr.fit(FRAME, Y, penalty=jr.l1(pd.Series({"a": 0, "z": 1}))), "unknown: 'z'"),
        (lambda: jr.losses.Tweedie(2), "power"),
        (lambda: jr.losses.Huber(0), "delta"),
        (lambda: jr.path(X, Y, lams=[1, -1]), "lams must be.*entry 1"),
        (lambda: jr.path(X, Y, lams=0), "lams must be at least 1"),
        (lambda: jr.path(X, Y, penalty=jr.nonnegative()), "nothing for lams to scale"),
        (lambda: jr.path(X, Y, penalty=jr.l1(), grid={"a": [1]}), "function of the grid"),
        (lambda: jr.path(X, Y, penalty=jr.elastic_net, grid={"l1_ratio": 1}), "sequence"),
        (lambda: jr.path(X, Y, resamples=5), "resamples must be"),
        (lambda: jr.cross_validate(X, Y, folds=1), "folds must be at least 2"),
        (lambda: jr.cross_validate(X, Y, folds=N + 1), "only 48 rows"),
        (lambda: jr.cross_validate(X, Y, folds=[0, 1]), "one id for each"),
        (lambda: jr.cross_validate(X, Y, folds=[([0, N], [1])]), "fold 0.*entry 1"),
        (lambda: jr.cross_validate(X, Y, groups=np.arange(N)), "groups is for a splitter"),
        (lambda: jr.cross_validate(X, Y, score="best"), "score must be"),
        (lambda: jr.cross_validate(X, Y, score="auc"), "classification"),
    ],
)
def test_bad_options(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@every_entry_point
@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, pa.table, pa.record_batch])
def test_any_data_frame_gives_its_values_and_names(run, make):
    values = np.c_[COUNTS[:, :5], COUNTS[:, 5] > 50]
    kinds = float, np.float32, int, np.uint8, float, bool
    columns = {name: v.astype(kind) for name, v, kind in zip(NAMES, values.T, kinds, strict=True)}
    columns["e"] = [decimal.Decimal(value) for value in columns["e"]]
    result = run(make(columns), Y)
    assert result.feature_names == tuple(NAMES)
    close(result.coef, run(values, Y).coef, 1e-12)
    assert run(make({"a": X[:, 0].astype(np.float32)}), np.float32(Y)).coef.dtype == np.float32


def test_columns_may_share_a_name():
    fit = jr.ridge(pd.DataFrame(X, columns=list("aabbcc")), Y, 0.1)
    assert fit.feature_names == tuple("aabbcc")
    close(fit.coef, jr.ridge(X, Y, 0.1).coef, 1e-12)


GROUPS = pd.Series(list("xxyyyy"), NAMES)
WEIGHTS = pd.Series([0.0, 5, 1, 9, 1, 2], NAMES)


@pytest.mark.parametrize(
    ("given", "plain"),
    [
        (jr.l1(WEIGHTS[::-1]), jr.l1(WEIGHTS.values)),
        (jr.group_lasso(GROUPS[::-1]) / 9, jr.group_lasso(GROUPS.values) / 9),
        (
            jr.group_lasso(GROUPS, weights=pd.Series({"y": 0.1, "x": 9})),
            jr.group_lasso(GROUPS.values, weights=[9, 0.1]),
        ),
        (jr.multi_task(WEIGHTS[::-1]), jr.multi_task(WEIGHTS.values)),
        (
            jr.l1() + jr.box(WEIGHTS[::-1], WEIGHTS + 1),
            jr.l1() + jr.box(WEIGHTS.values, WEIGHTS.values + 1),
        ),
        (jr.l2({"b": 5, "a": 0, "f": 2, "d": 9}), jr.l2(WEIGHTS.values)),
        (jr.l1() / 9 + jr.box(-WEIGHTS[::-1] / 9), jr.l1() / 9 + jr.box(-WEIGHTS.values / 9)),
    ],
)
def test_weights_and_bounds_are_matched_by_name(given, plain):
    close(jr.fit(FRAME, Y, penalty=given).coef, jr.fit(X, Y, penalty=plain).coef)
    close(jr.path(FRAME, Y, penalty=given, lams=3).coef, jr.path(X, Y, penalty=plain, lams=3).coef)


@pytest.mark.slow
def test_the_analyses_match_by_name_too():
    matrix = pd.DataFrame(np.diag(WEIGHTS), NAMES, NAMES).iloc[::-1, ::-1]
    wanted = jr.loo(X, Y, penalty=jr.l2(WEIGHTS.values)).mean
    for penalty in jr.l2(WEIGHTS[::-1]), jr.tikhonov(matrix):
        close(jr.loo(FRAME, Y, penalty=penalty).mean, wanted, 1e-6)
    tuning = jr.tune(FRAME, Y, penalty=lambda lam: lam * jr.l2(WEIGHTS[::-1]), start=0.1)
    cv = jr.cross_validate(X, Y, penalty=jr.l2(WEIGHTS.values), lams=[tuning.params], folds=5)
    close(tuning.mean, cv.mean[0], 1e-6)


def test_both_axes_of_a_table_are_matched_by_name():
    targets = pd.DataFrame({"u": Y, "v": -Y})
    weights, offset = pd.DataFrame({"u": WEIGHTS, "v": 1.0}), targets.assign(u=X[:, 0], v=0)
    fit = jr.fit(FRAME, targets, penalty=jr.l1(weights.iloc[::-1, ::-1]), offset=offset[["v", "u"]])
    plain = jr.fit(X, targets.values, penalty=jr.l1(weights.values), offset=offset.values)
    close(fit.coef, plain.coef)
    close(fit.predict(X, offset[["v", "u"]]), plain.predict(X, offset.values))


def test_a_start_is_matched_by_name():
    y, options = np.median(Y) < Y, {"loss": "logistic", "penalty": 0.01 * jr.l1(), "tol": 0}
    fit = jr.fit(FRAME, y, start=WEIGHTS[::-1], max_steps=1, **options)
    close(fit.coef, jr.fit(X, y, start=WEIGHTS.values, max_steps=1, **options).coef)


@pytest.mark.parametrize(
    ("held", "fault"),
    [(X, "no names"), (FRAME.rename(columns={"a": "A"}), "unknown: 'a'; missing: 'A'")],
)
def test_names_that_cannot_be_matched_are_refused(held, fault):
    for options in [
        {"penalty": jr.l1(WEIGHTS)},
        {"penalty": jr.box(WEIGHTS)},
        {"penalty": jr.group_lasso(GROUPS)},
        {"start": WEIGHTS},
    ]:
        with pytest.raises(ValueError, match=f"{fault}.*to_numpy"):
            jr.fit(held, Y, **options)
    numbered = jr.l1(WEIGHTS.reset_index(drop=True))
    close(jr.fit(held, Y, penalty=numbered).coef, jr.fit(X, Y, penalty=jr.l1(WEIGHTS.values)).coef)


def test_a_lone_column_serves_every_target_unless_it_names_one():
    targets = pd.DataFrame({"u": Y, "v": -Y})
    fit = jr.fit(X, targets, offset=FRAME[["a"]])
    close(fit.coef, jr.fit(X, targets.values - X[:, :1]).coef)
    with pytest.raises(ValueError, match="missing: 'v'"):
        jr.fit(X, targets, offset=targets[["u"]])


def test_a_score_matches_targets_and_their_weights_by_name():
    targets, weights = pd.DataFrame({"u": Y, "v": Y**2}), FRAME[["a", "b"]] ** 2
    weights.columns = ["u", "v"]
    fit = jr.fit(X, targets)
    wanted = np.average((targets - fit.predict(X)) ** 2, axis=0, weights=weights)
    for y in targets, targets[["v", "u"]], targets.values:
        close(fit.score(X, y, "squared_error", sample_weight=weights[["v", "u"]]), wanted)


@every_entry_point
@pytest.mark.parametrize("name", ["y", "sample_weight", "offset"])
def test_rows_whose_indexes_differ_are_refused(run, name):
    backwards = pd.Series(Y**2)[::-1]
    with pytest.raises(ValueError, match=f"X and {name} have different indexes"):
        run(FRAME, **{"y": Y, name: backwards})
    wanted = run(X[::-1], **{"y": Y, name: backwards.to_numpy()}).coef
    for index in backwards.index.astype("Int64"), pd.CategoricalIndex(backwards.index):
        close(run(FRAME[::-1].set_axis(index), **{"y": Y, name: backwards}).coef, wanted)


@pytest.mark.parametrize(
    "call",
    [
        lambda fit, other: jr.cross_validate(FRAME, Y, lams=2, folds=other.round() % 3),
        lambda fit, other: jr.fit(X, pd.Series(Y), sample_weight=other),
        lambda fit, other: fit.predict(FRAME, other),
        lambda fit, other: fit.score(FRAME, other),
        lambda fit, other: fit.score(FRAME, Y, sample_weight=other),
        lambda fit, other: fit.score(X, pd.Series(Y), offset=other),
    ],
)
def test_any_two_indexes_must_agree(call):
    with pytest.raises(ValueError, match="have different indexes"):
        call(jr.fit(FRAME, Y), pd.Series(Y**2)[::-1])


def test_a_model_fitted_with_an_offset_needs_one_to_predict():
    fit, file = jr.fit(X, Y, offset=X[:, 0]), io.BytesIO()
    jr.save(file, fit)
    copies = jr.load(io.BytesIO(file.getvalue())), pickle.loads(pickle.dumps(fit))
    for model in fit, *copies, *(run(X, Y, offset=X[:, 0]) for run in ENTRY_POINTS.values()):
        with pytest.raises(ValueError, match=r"fitted with an offset.*offset=0"):
            model.predict(X)
        with pytest.raises(ValueError, match="fitted with an offset"):
            model.score(X, Y)
        close(model.predict(X, offset=0).T, X @ model.coef.T + model.intercept)


@pytest.mark.parametrize("values", [(0.2, 0.6), (0.0, 0.5), (0.5, 1.0), (0.3, 0.3)])
def test_proportions_are_not_labels_however_few_their_values(values):
    shares = np.where(np.median(Y) < Y, *values)
    fit = jr.fit(X, shares, "logistic")
    miss = fit.predict_proba(X)[:, 1] - shares
    np.testing.assert_allclose(np.c_[X, np.ones(N)].T @ miss / N, 0, atol=1e-8)


def test_traced_labels_give_the_untraced_fit_or_fail(x64):
    def fit(y):
        return jr.fit(X, y, "squared_hinge", 0.1 * jr.l2())

    traced, is_high = jax.jit(fit), np.median(Y) < Y
    for pair in (1, 0), (1, -1), (2, 0):
        close(traced(np.where(is_high, *pair)).coef, fit(is_high).coef, 1e-6)
    for y in is_high + 1, is_high - 1, np.arange(N) % 3:
        assert not traced(y).converged


def test_classes_that_differ_only_in_spaces_are_refused():
    codes = np.arange(len(X)) % 4
    with pytest.raises(ValueError, match="differ only in spaces, such as 'no' and 'no '"):
        jr.fit(X, np.array(["yes", "no", "no ", "yes"])[codes], "multinomial", jr.l2())
    letters = np.array(["\n", " ", "A", "a"])
    fit = jr.fit(X, letters[codes], "multinomial", jr.l2())
    close(fit.coef, jr.fit(X, codes, "multinomial", jr.l2()).coef)
