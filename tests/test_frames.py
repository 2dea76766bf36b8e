"""Categorical and text columns give the fit of the matrix that one would have built by hand."""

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
from support import close, compilations, normal_equations

import jaxreg as jr

RNG, ROWS = np.random.default_rng(0), 120
AREAS = ["north", "east", "south"]  # not in sorted order
AGE, IS_NEW = RNG.uniform(18, 80, ROWS), RNG.random(ROWS) < 0.3
AREA, FUEL = RNG.choice(AREAS, ROWS), RNG.choice(["petrol", "diesel"], ROWS)
Y = AGE / 20 + 2 * (AREA == "east") - (FUEL == "diesel") + RNG.normal(size=ROWS)
FRAME = pd.DataFrame({"age": AGE, "area": pd.Categorical(AREA, AREAS), "fuel": FUEL, "new": IS_NEW})
BY_HAND = np.c_[AGE, AREA[:, None] == AREAS, FUEL[:, None] == ["diesel", "petrol"], IS_NEW]
NAMES = "age", "area[north]", "area[east]", "area[south]", "fuel[diesel]", "fuel[petrol]", "new"
RIDGE = 0.1 * jr.l2()
FIT = jr.fit(FRAME, Y, penalty=RIDGE)

ARROW = pa.table(FRAME)
POLARS = pl.DataFrame({"age": AGE, "area": AREA, "fuel": FUEL, "new": IS_NEW})
HELD = {
    "pandas": FRAME,
    "objects": FRAME.astype({"fuel": object, "new": object, "age": object}),
    "nullable": FRAME.astype({"fuel": "string[python]", "new": "boolean", "age": "Float64"}),
    "pandas on arrow": ARROW.to_pandas(types_mapper=pd.ArrowDtype),
    "polars": POLARS.cast({"area": pl.Enum(AREAS)}),
    "polars categorical": POLARS.cast({"area": pl.Enum(AREAS), "fuel": pl.Categorical}),
    "arrow": ARROW,
    "arrow in chunks": pa.concat_tables([ARROW[:50], ARROW[50:]]),
    "arrow batch": ARROW.to_batches()[0],
}
LIBRARIES = pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, pa.table])


@pytest.mark.parametrize("held", HELD.values(), ids=HELD)
def test_each_level_gets_a_column_in_the_order_of_its_category(held):
    fit, (coef, intercept) = jr.fit(held, Y, penalty=RIDGE), normal_equations(BY_HAND, Y, 0.1)
    assert fit.feature_names == NAMES
    assert fit.terms == ("age", "area", "area", "area", "fuel", "fuel", "new")
    assert fit.levels == {"area": tuple(AREAS), "fuel": ("diesel", "petrol")}
    close(fit.coef, coef)
    close(FIT.predict(held), BY_HAND @ coef + intercept)


TOOLS = {
    "ridge": lambda X: jr.ridge(X, Y, 0.1).predict(X),
    "path": lambda X: jr.path(X, Y, lams=3).predict(X),
    "cross_validate": lambda X: jr.cross_validate(X, Y, lams=3, folds=3).mean,
    "kernel": lambda X: jr.fit(X, Y, penalty=RIDGE, kernel="rbf").predict(X),
    "best_subset": lambda X: jr.best_subset(X, Y, 2).predict(X),
    "ridge_lam": lambda X: jr.ridge_lam(X, 3),
    "loo": lambda X: jr.loo(X, Y, penalty=RIDGE).mean,
    "criteria": lambda X: jr.information_criteria(X, Y, lams=3).best["aic"].predict(X),
}


@pytest.mark.parametrize("tool", TOOLS.values(), ids=TOOLS)
def test_every_entry_point_encodes(tool):
    close(tool(FRAME), tool(BY_HAND))


@LIBRARIES
def test_new_rows_are_read_by_name_and_levels_by_value(make):
    rows = np.flatnonzero((AREA == "south") & (FUEL == "petrol"))[:3]
    new = {"id": ["a", None, "c"], "new": IS_NEW[rows] * 1, "fuel": FUEL[rows], "area": AREA[rows]}
    new |= {"day": np.arange(3).astype("M8[ms]"), "age": AGE[rows]}
    close(FIT.predict(make(new)), BY_HAND[rows] @ FIT.coef + FIT.intercept, 1e-14)
    numeric = jr.fit(FRAME[["age", "new"]], Y)
    close(numeric.predict(make(new)), numeric.predict(BY_HAND[rows][:, [0, -1]]), 1e-14)


def test_levels_match_whatever_their_type_and_order():
    bands = RNG.integers(1, 4, ROWS)
    fit = jr.fit(pd.DataFrame({"band": pd.Categorical(bands, [3, 1, 2, 9])}), Y, penalty=RIDGE)
    assert fit.feature_names == ("band[3]", "band[1]", "band[2]", "band[9]")
    assert fit.coef[3] == 0
    for new in (
        pd.DataFrame({"band": [2, 3]}),
        pd.DataFrame({"band": np.float32([2, 3])}),
        pd.DataFrame({"band": pd.Categorical([2.0, 3.0], [7.0, 2.0, 3.0])}),
        pd.DataFrame({"band": [decimal.Decimal(2), decimal.Decimal(3)]}),
        pl.DataFrame({"band": ["2", "3"]}),
        pa.table({"band": pa.array([2, 3], pa.int8()).dictionary_encode()}),
    ):
        close(fit.predict(new), fit.coef[[2, 0]] + fit.intercept, 1e-14)


def test_chunks_may_have_dictionaries_of_their_own():
    chunks = [pa.array(part).dictionary_encode() for part in (["b", "a", "b"], ["c", "a"])]
    fit = jr.fit(pa.table({"x": pa.chunked_array(chunks)}), [1, 2, 1, 3, 2], fit_intercept=False)
    assert fit.to_frame()["coef"].round(9).to_dict() == {"x[b]": 1, "x[a]": 2, "x[c]": 3}


def test_bands_from_cut_are_levels_that_can_be_saved():
    bands = pd.DataFrame({7: pd.cut(AGE, [0, 30, 50, 100]), "sparse": AGE})
    fit, file = jr.fit(bands, Y, penalty=RIDGE), io.BytesIO()
    assert fit.feature_names == ("7[(0, 30]]", "7[(30, 50]]", "7[(50, 100]]", "sparse")
    jr.save(file, fit)
    close(jr.load(io.BytesIO(file.getvalue())).predict(bands[::-1]), fit.predict(bands)[::-1], 0)


def test_many_levels_stay_sparse():
    codes = RNG.integers(0, 300, 2000)
    X = pd.DataFrame({"x": RNG.normal(size=2000), "zone": pd.Categorical(codes, range(300))})
    y, dense = codes % 3 + RNG.normal(size=2000), np.c_[X["x"], np.eye(300)[codes]]
    fit = jr.fit(X, y, penalty=1e-3 * jr.l2())
    matrix = fit.design_matrix(X)
    assert scipy.sparse.issparse(matrix)
    assert matrix.nnz == 2 * 2000
    close(matrix.toarray(), dense, 0)
    for each in fit, jr.ridge(X, y, 1e-3):
        close(each.coef, normal_equations(dense, y, 1e-3)[0], 1e-6)
        close(each.predict(X[:1]), each.predict(X)[:1], 1e-14)


@LIBRARIES
@pytest.mark.parametrize(
    ("column", "message"),
    [
        (["a", "b", None] * 40, "missing values.*column 'x', first at row 2.*such as 'unknown'"),
        ([1.0, None] * 60, "missing values.*column 'x', first at row 1. Fill in"),
        ([f"P-{i}" for i in range(ROWS)], "identifier in column 'x'.*Drop"),
        (["1", "2", "3"] * 40, "like numbers in column 'x'.*categorical if the numbers are codes"),
        (["1.5", "2e3", "?"] * 40, r"like numbers.*row 2 of 'x' is '\?'"),
        (["1,234", "12,000.5"] * 60, "like numbers.*row 0 of 'x' is '1,234'"),
        (["+13%", "−2%", "$5", " 7 €"] * 30, "like numbers"),
        ([f"P-{i % 70}" for i in range(ROWS)], "identifier in column 'x'.*fewer than two rows"),
        (["east"] * 119 + ["east "], "letter case in column 'x': row 119 is 'east '.*are 'east'"),
        (["New York", "new\xa0 york"] * 60, "differs only in spaces or letter case"),
        ([[1], [2]] * 60, "not numeric: 'x'"),
    ],
)
def test_a_doubtful_column_is_named_with_its_remedy(make, column, message):
    with pytest.raises(ValueError, match=message):
        jr.fit(make({"area": AREA, "x": column}), Y)


def test_what_is_declared_or_plainly_a_code_is_taken_as_it_is():
    ids = pd.Categorical([f"P-{i}" for i in range(ROWS)])
    X = pd.DataFrame({"id": ids, "n": pd.Categorical(["1", "2"] * 60), "zip": ["012", "345"] * 60})
    assert len(jr.fit(X.assign(band=["18-29", "> 60"] * 60), Y, penalty=RIDGE).coef) == ROWS + 6
    days = pd.Categorical(["2024-01-01", "2024-01-02"] * 60)
    X = pd.DataFrame({"day": days, "gene": pd.Categorical(["Aa", "aa", "AA"] * 40)})
    assert len(jr.fit(X, Y, penalty=RIDGE).coef) == 5


MOMENTS = pd.date_range("2023-11-28 08:15", periods=40, freq="1013h", tz="UTC").repeat(3)
DATE_FORMATS = (
    "%Y-%m-%d|%d/%m/%Y|%m/%d/%y|%d.%m.%Y|%d.%m.%y|%Y/%m/%d|%d-%b-%y|%d %B %Y|%b %d, %Y|%d%b%Y|"
    "%A, %B %d, %Y|%Y-%m-%dT%H:%M:%SZ|%Y-%m-%d %H:%M:%S.%f%z|%m/%d/%Y %I:%M %p|%c|%Y%m%dT%H%M%S|"
    "%a, %d %b %Y %H:%M:%S GMT|%H:%M|%I:%M:%S %p|%Y-%m|%b %Y|%b-%y|%m/%Y|%d %b|%Y-W%W|%m/%d|%B %d"
)
AMOUNT_FORMATS = (
    "EUR {}|{} EUR|US${}|₹{}|R$ {},00|CHF 1'{}00.-|{} kg|{}kg|{}.5 m²|-{} °C|{} km/h|{} %|{}k|"
    "${}M|1\u202f{}0 zł|{} years|{} sq. ft.|5 ft {} in|{}h 30m|~{}|€{} per month|({}.00)|"
    "${}/mo|{}/100|PKR {}|Rs. {}"
)


@pytest.mark.parametrize("form", DATE_FORMATS.split("|"))
def test_dates_and_times_in_text_are_refused(form):
    with pytest.raises(ValueError, match="looks like dates or times in column 'x'.*days since"):
        jr.fit(pd.DataFrame({"x": MOMENTS.strftime(form)}), Y)


@pytest.mark.parametrize("form", AMOUNT_FORMATS.split("|"))
def test_amounts_in_text_are_refused(form):
    amounts = [form.format(20 + row % 30) for row in range(ROWS - 1)]
    with pytest.raises(ValueError, match="looks like numbers in column 'x'"):
        jr.fit(pl.DataFrame({"x": [*amounts, "unknown"]}), Y)


@pytest.mark.parametrize(
    "levels",
    [
        [f"{letter}{k}" for letter in "AB" for k in range(15)],
        *([f"{word} {k}" for k in range(30)] for word in ("zone", "Market", "Outlet", "Gene")),
        ["FR10", "FR21", "FR22"],
        ["rs334", "rs7412"],
        [f"{k}-{k + 4}" for k in range(0, 100, 5)],
        [f"{k}{seat}" for k in range(1, 16) for seat in "ABC"],
        [f"{k}th grade" for k in range(4, 20)],
        [f"{k} rooms" for k in range(1, 9)],
        ["36 months", "60 months"],
        ["$0 - $24,999", "$25,000 - $49,999", "$50,000+"],
        ["06:00", "14:00", "22:00"],
        ["2023-Q4", "2024-Q1"],
        ["January", "May", "Monday"],
        ["1.2.3", "1.10.0", "beta", "rc"],
    ],
    ids=lambda levels: levels[0],
)
def test_levels_with_digits_in_their_names_are_levels(levels):
    fit = jr.ridge(pd.DataFrame({"x": np.resize(levels, ROWS)}), Y, 0.1)
    assert fit.levels == {"x": tuple(sorted(levels))}


@pytest.mark.parametrize(
    ("new", "message"),
    [
        (FRAME.assign(area=["east", "west"] * 60), "'area' has level 'west', first at row 1.*Map"),
        (FRAME.assign(fuel=["petrol", None] * 60), "missing values.*'fuel', first at row 1"),
        (FRAME.assign(fuel=np.nan), "missing values.*'fuel', first at row 0"),
        (FRAME.assign(age="old"), "'age' must hold numbers.*'old'"),
        (FRAME.drop(columns="fuel"), "lacks columns that the model uses: 'fuel'"),
        (FRAME[["age", "age", "area", "fuel", "new"]], "several columns named 'age'"),
        (FRAME[:0], "no rows"),
        (BY_HAND, "must be a data frame with 'age', 'area', 'fuel', 'new'"),
    ],
)
def test_bad_new_rows(new, message):
    with pytest.raises((ValueError, TypeError), match=message):
        FIT.predict(new)


def test_fits_with_equal_encodings_are_alike_as_pytrees():
    other = pickle.loads(pickle.dumps(jr.fit(HELD["polars"], -Y, penalty=RIDGE)))
    assert jax.tree.structure(other) == jax.tree.structure(FIT)
    predict = jax.jit(lambda fit: fit.predict(FRAME))
    close(predict(FIT), FIT.predict(FRAME), 1e-5)
    with compilations() as seen:
        close(predict(other), -FIT.predict(FRAME), 1e-5)
    assert not seen


def test_a_checkpoint_knows_the_encoding(tmp_path):
    first = jr.path(FRAME, Y, lams=3, checkpoint=tmp_path)
    close(
        jr.path(HELD["arrow"], Y, lams=3, checkpoint=tmp_path).predict(FRAME), first.predict(FRAME)
    )
    renamed = FRAME.assign(area=FRAME["area"].cat.rename_categories(list("abc")))  # the same matrix
    with pytest.raises(ValueError, match="other X"):
        jr.path(renamed, Y, lams=3, checkpoint=tmp_path)
