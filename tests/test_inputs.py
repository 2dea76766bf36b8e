"""Data as users hold it gives the clean result; bad data gets an error that says where."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from support import N, P, close, problem

import jaxreg as jr

X, Y = problem()
COUNTS = np.round(np.abs(X) * 40)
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
            "not numeric: 'city', 'day'",
        ),
        (
            {"X": pd.DataFrame({"age": pd.array([1, None] * (N // 2), "Int64")})},
            "column 'age', first at row 1",
        ),
        ({"X": X + 1j}, "X must hold real numbers"),
        ({"X": X[:, 0]}, r"X must have shape \(rows, features\)"),
        ({"X": [[1, 2], [3]]}, "rows of X have unequal lengths"),
        ({"X": X[:0], "y": Y[:0]}, "X has no rows"),
        ({"y": Y[1:]}, "y has 47 rows, but X has 48"),
        ({"y": spoil(Y, 3, np.nan)}, "y must be free of NaN.*row 3"),
        ({"y": pd.Series([1, None] * (N // 2), dtype="Int64")}, "y must be free of NaN.*row 1"),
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
        (lambda: jr.cross_validate(X, Y, score="r2"), "score must be"),
        (lambda: jr.cross_validate(X, Y, score="auc"), "classification"),
    ],
)
def test_bad_options(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
