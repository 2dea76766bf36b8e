"""A term of a formula has pandas' meaning, for each row alone, now and after it is stored."""

import io
import pickle
import sys
import types
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from support import close

import jaxreg as jr

RNG, ROWS = np.random.default_rng(2), 90
BANDS = ["young", "middle", "old"]
DATA = pd.DataFrame(
    {
        "x": RNG.normal(5, 1, ROWS),
        "age": RNG.integers(18, 90, ROWS).astype(np.int8),
        "pay": RNG.integers(20_000, 200_000, ROWS).astype(np.int32),
        "bits": RNG.integers(0, 8, ROWS).astype(np.uint8),
        "key": 2**60 + RNG.integers(0, 99, ROWS),
        "dose": RNG.choice([0.1, 0.2, 0.3, 0.7], ROWS).astype(np.float32),
        "new": RNG.random(ROWS) < 0.4,
        "area": RNG.choice(["north", "east", "south"], ROWS),
        "band": pd.Categorical(RNG.choice(BANDS, ROWS), BANDS, ordered=True),
        "day": pd.date_range("2024-01-01", periods=ROWS, freq="61h", tz="Asia/Tokyo"),
    }
)
Y = DATA["x"].to_numpy() + RNG.normal(size=ROWS)
RIDGE = 0.1 * jr.l2()
HERE = sys.modules[__name__]
CAP, RATES = 5.0, {"north": 1.0, "east": 2.0, "south": 4.0}
TABLE, LIMITS = pd.Series(RATES), types.SimpleNamespace(cap=5.0)
SCORES = dict(zip(BANDS, [1, 5, 2], strict=True))


def fifth(x):
    return x**5


def limit():
    return CAP


def capped(x):
    return np.minimum(x, limit())


def within_limits(x):
    return np.minimum(x, LIMITS.cap)


def imputed(x):
    return x.fillna(x.mean())


def fitted(formula, data=DATA, **options):
    return jr.ridge(data, Y[: len(data)], 1.0, formula=formula, **options)


def saved(result):
    jr.save(file := io.BytesIO(), result)
    return file.getvalue()


def copies(fit):
    loaded = jr.load(io.BytesIO(saved(fit)), formula=fit.formula)
    return fit, loaded, pickle.loads(pickle.dumps(fit))


EXACT = DATA[["age", "pay", "bits", "key"]].astype(object)  # Python's integers
MEANINGS = {
    "age ** 2": EXACT.age**2,
    "pay ** 5": EXACT.pay**5,
    "np.square(pay)": EXACT.pay**2,
    "log(pay ** 5)": 5 * np.log(DATA.pay.astype(float)),
    "age ** -1": 1 / EXACT.age,
    "bits - 4": EXACT.bits - 4,
    "-bits": -EXACT.bits,
    "bits & 2": DATA.bits & 2,
    "(bits ^ 5) | 8": (DATA.bits ^ 5) | 8,
    "bits << 62": EXACT.bits * 2**62,
    "key % 2": DATA.key % 2,
    "key * 31 % 7": EXACT.key * 31 % 7,
    "key - 2 ** 60": DATA.key - 2**60,
    "dose > 0.2": DATA.dose > 0.2,
    "dose == 0.3": DATA.dose == 0.3,
    "dose > np.float64(0.2)": DATA.dose > np.float64(0.2),
    "np.floor(dose * 10)": np.floor(DATA.dose * 10),
    "exp(200 * dose) > 1e50": DATA.dose > 0.5,
    "(age > 50) & ~new": (DATA.age > 50) & ~DATA.new,
    "(age > 50) - new": 1 * (DATA.age > 50) - DATA.new,
    "(age > 50) + (age < 30)": (DATA.age > 50) | (DATA.age < 30),
    "exp10(bits)": 10**EXACT.bits,
    "band > 'young'": DATA.band > "young",
    "np.where(area == 'east', age, 0) * 100": (DATA.area == "east") * EXACT.age * 100,
}


@pytest.mark.parametrize("text", MEANINGS)
@pytest.mark.parametrize("form", ["I({})", "I(np.asarray({}))"], ids=["stored", "code"])
def test_a_term_means_what_it_does_in_pandas_with_no_overflow(form, text):
    wanted = MEANINGS[text].to_numpy(float)
    for fit in copies(fitted(form.format(text))):
        np.testing.assert_allclose(fit.design_matrix(DATA)[:, 0], wanted, rtol=1e-14)


@pytest.mark.parametrize(
    ("formula", "wanted"),
    [
        ("I(age.clip(20, 80) ** 2)", EXACT.age.clip(20, 80) ** 2),
        ("pay.pow(5)", EXACT.pay**5),
        ("fifth(pay)", EXACT.pay**5),
        ("I(np.log(fifth(pay)))", 5 * np.log(DATA.pay.astype(float))),
        ("I(day.dt.year ** 3 + day.dt.hour)", 2024**3 + DATA.day.dt.hour.astype(float)),
        ("band.cat.codes.astype(int)", DATA.band.cat.codes),
        ("band.map(SCORES)", DATA.band.astype(object).map(SCORES)),
        ("x.apply(lambda v: min(v, CAP))", DATA.x.clip(upper=5)),
        ("np.array([len(text) for text in area])", DATA.area.str.len()),
        ("area.str.count('t') + np.max([x, age], 0)", 1 + DATA.age),
        ("age.where(new).fillna(6) & 5", EXACT.age.where(DATA.new, 6).astype(int) & 5),
        ("pay.astype(str).str.len()", 5 + (DATA.pay >= 100_000)),
    ],
)
def test_code_means_the_same_for_the_frames_of_any_library(formula, wanted):
    fit = fitted(f"{{{formula}}}")
    for data in DATA, pl.from_pandas(DATA):
        np.testing.assert_allclose(fit.design_matrix(data)[:, 0], wanted.to_numpy(float), 1e-14)


@pytest.mark.parametrize("form", ["I({})", "I(np.asarray({}))"], ids=["stored", "code"])
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("new + (age > 50)", r"adds truth values.*a \| b"),
        ("-new", "negates truth values"),
        ("x & 1", "truth values or integers"),
        ("area == 'East'", "compares column 'area' with 'East'.*some are 'east'"),
        ("gap > 5", "missing values.*column 'gap', first at row 3"),
        ("untidy == 'east'", "only in spaces or letter case.*'east ' and 'east'"),
    ],
)
def test_a_term_that_could_mean_two_things_is_refused(form, text, message):
    is_clean = DATA.index != 3
    data = DATA.assign(gap=DATA.x.where(is_clean), untidy=DATA.area.where(is_clean, "east "))
    with pytest.raises(ValueError, match=message):
        fitted(form.format(text), data)


def test_stray_spaces_are_levels_only_where_they_are_declared():
    data = DATA.assign(area=DATA.area.where(DATA.index != 3, "east "))
    with pytest.raises(ValueError, match="row 3 is 'east ', and others are 'east'"):
        fitted("C(area, contr.sum)", data)
    assert len(fitted("C(area, levels=['north', 'south', 'east', 'east '])", data).coef) == 3


@pytest.mark.parametrize(
    ("name", "left"),
    [
        ("y", "center(y)"),
        ("y", "scale(y)"),
        ("y", "y.clip(0, 9)"),
        ("y", "log(Q('y'))"),
        ("sale.price", "log(`sale.price`)"),
        ("scale", "I(2 * scale)"),
        (1, "`1`"),
    ],
)
def test_the_dot_leaves_out_the_response(name, left):
    data = pd.DataFrame({"x": DATA.x, name: Y, "new": DATA.new})
    assert jr.fit(data, formula=f"{left} ~ .").feature_names == ("x", "new")


def test_numbered_columns_are_neither_the_intercept_nor_its_absence():
    data = pd.DataFrame(RNG.normal(size=(ROWS, 3)))
    for formula in ".", "`0` + `1` + `2`":
        close(fitted(formula, data).design_matrix(data), data.to_numpy(), 0)
    assert fitted(". - `1`", data).feature_names == ("0", "2")
    assert fitted("0 + `1`", data).intercept == 0
    with pytest.raises(ValueError, match="names 'id', but X has no such column"):
        fitted(". - id", data)


@pytest.mark.parametrize(
    "formula",
    [
        "I(x - x.mean())",
        "I(x > np.median(x))",
        "I(x / max(x))",
        "x.fillna(x.median())",  # which has no gap to fill yet
        "imputed(x)",
        "I(x.where(x < 99).ffill())",
        "I(x.mask(x > 99, np.mean(x.abs())))",
        "I(x.abs().rank())",
        "I(x.abs().clip(upper=x.abs().quantile(0.99)))",
        "I(x.abs().shift().fillna(0))",
        "I(x + np.arange(len(x)))",
        "pd.cut(x, 3)",
        "I(area.astype('category').cat.codes)",
        "I(x * Y)",
        "scale(x, center=age)",
    ],
)
def test_a_term_that_reads_other_rows_is_refused(formula):
    with pytest.raises(ValueError, match="depends on the other rows"):
        fitted(formula)


@pytest.mark.parametrize(
    ("formula", "wanted"),
    [
        ("x.clip(upper=CAP)", DATA.x.clip(upper=5)),
        ("x.clip(upper=LIMITS.cap)", DATA.x.clip(upper=5)),
        ("x.clip(upper=HERE.CAP)", DATA.x.clip(upper=5)),
        ("x.clip(upper=limit())", DATA.x.clip(upper=5)),
        ("capped(x)", DATA.x.clip(upper=5)),
        ("area.map(RATES)", DATA.area.map(RATES)),
        ("area.map(RATES.get)", DATA.area.map(RATES)),
        ("area.map(TABLE)", DATA.area.map(RATES)),
    ],
)
def test_the_values_that_a_term_takes_from_outside_are_frozen(formula, wanted, monkeypatch):
    monkeypatch.setattr(HERE, "TABLE", TABLE.copy())
    fit = fitted(formula)
    file, pickled = saved(fit), pickle.dumps(fit)
    monkeypatch.setattr(HERE, "CAP", 4.0)
    monkeypatch.setattr(LIMITS, "cap", 4.0)
    monkeypatch.setitem(RATES, "east", 9.0)
    TABLE["east"] = 9.0
    for each in fit, jr.load(io.BytesIO(file), formula=formula), pickle.loads(pickled):
        close(each.design_matrix(DATA)[:, 0], wanted, 0)
    assert jax.tree.structure(fitted(formula)) != jax.tree.structure(fit)  # or `jit` would mix them


def test_a_change_that_cannot_be_frozen_out_is_refused(monkeypatch):
    fit, file = fitted("within_limits(x)"), saved(fitted("capped(x)"))
    monkeypatch.setattr(LIMITS, "cap", 4.0)
    monkeypatch.setattr(HERE, "capped", np.negative)
    for each in fit, jr.load(io.BytesIO(file), formula="capped(x)"):
        with pytest.raises(ValueError, match="no longer gives the values"):
            each.predict(DATA)


@pytest.mark.parametrize(
    ("formula", "change", "message"),
    [
        ("I(area == 'east')", {"area": "EAST"}, "level 'EAST'.*does not know"),
        ("np.where(area != 'east', x, 0)", {"area": "west"}, "level 'west'"),
        ("area.isin(['east'])", {"area": "east "}, "level 'east '"),
        ("area.str.startswith('e')", {"area": "East"}, "letter case.*'East' and 'east'"),
        ("area.str.startswith('e')", {"area": 3}, "was of the type text"),
        ("area.str.startswith('e')", {"area": None}, "missing values"),
        ("I(x.abs() > 5)", {"x": np.nan}, "missing values"),
        ("I(age == 30)", {"age": "30"}, "must hold numbers"),
        ("age.isin([30])", {"age": "30"}, "must hold numbers"),
        ("I(~new)", {"new": 2}, "must be True or False"),
        ("I(band > 'young')", {"band": "baby"}, "level 'baby'"),
        ("I(day.dt.hour)", {"day": pd.Timestamp("2024-01-01")}, "was of the type datetime"),
    ],
)
def test_a_column_of_new_rows_is_checked_however_it_is_used(formula, change, message):
    for fit in copies(fitted(formula)):
        with pytest.raises(ValueError, match=message):
            fit.predict(DATA.assign(**change))


@pytest.mark.parametrize(
    ("formula", "change", "wanted"),
    [
        ("I(~new)", {"new": 1}, 0),
        ("I(bits & 2)", {"bits": 6.0}, 2),
        ("I(band > 'young')", {"band": "middle"}, 1),
        ("I(area.str.strip().str.lower() == 'east')", {"area": " EAST"}, 1),
        ("area.str.len()", {"area": "centre"}, 6),
        ("x.fillna(0)", {"x": None}, 0),
        ("I(day.dt.hour)", {"day": pd.Timestamp("2024-01-01", tz="UTC")}, 9),
    ],
)
def test_new_rows_of_another_type_are_read_as_the_training_rows_were(formula, change, wanted):
    assert fitted(formula).design_matrix(DATA[:1].assign(**change)).item() == wanted


BAD = pd.DataFrame({"x": [30.0, -1.0, np.nan], "area": ["a", "east ", None]})
WEIGHTS = np.r_[0, 0, 0, RNG.uniform(1, 2, ROWS - 3)]
CLEAN = DATA[["x", "area"]][3:]


@pytest.mark.parametrize("make", [pd.DataFrame, pl.from_pandas])
@pytest.mark.parametrize(
    "formula",
    [
        None,
        "scale(x) + poly(log(x), 2) + area",
        "bs(x, df=5) + I(area == 'east')",
        "cr(x.abs(), df=3, constraints='center') + C(area, contr.sum) + C(x > 20)",
    ],
)
def test_rows_of_weight_0_shape_nothing(make, formula):
    data, options = make(pd.concat([BAD, CLEAN])), {"penalty": RIDGE, "formula": formula}
    found = jr.fit(data, Y, sample_weight=WEIGHTS, **options)
    wanted = jr.fit(CLEAN, Y[3:], sample_weight=WEIGHTS[3:], **options)
    assert found.feature_names == wanted.feature_names
    close(found.coef, wanted.coef)
    close(found.predict(CLEAN), wanted.predict(CLEAN))
    close(
        found.score(data, Y, sample_weight=WEIGHTS),
        wanted.score(CLEAN, Y[3:], sample_weight=WEIGHTS[3:]),
    )


def test_a_row_of_weight_0_is_predicted_only_if_it_can_be_encoded():
    data = pd.concat([BAD[:2], CLEAN[:1], CLEAN])
    options = {"penalty": jr.l2(), "formula": "bs(x, df=4)", "sample_weight": WEIGHTS}
    folds = [(np.arange(10, ROWS), np.arange(10))]
    held_out = jr.cross_validate(data, Y, lams=[0.1], folds=folds, keep=True, **options).held_out
    left_out = jr.loo(data, Y, **options)
    assert np.isnan([held_out[0, :2], left_out.linear_predictor[:2]]).all()
    close(held_out[0, 2], held_out[0, 3])
    close(left_out.linear_predictor[2], left_out.best.predict(CLEAN[:1])[0])


def test_rows_of_weight_0_do_not_reach_survival_curves():
    data, y = pd.concat([BAD, CLEAN]), jr.survival(np.exp(Y), Y > 4)
    found, wanted = (
        jr.survival_curves(
            jr.fit(rows, times, "cox", RIDGE, sample_weight=weights),
            rows,
            times,
            CLEAN[:2],
            sample_weight=weights,
        )
        for rows, times, weights in [(data, y, WEIGHTS), (CLEAN, y[3:], WEIGHTS[3:])]
    )
    close(found.survival, wanted.survival)


def test_rows_of_weight_0_are_no_reference_and_do_not_scale_the_response():
    data = DATA.assign(y=np.r_[1e3, np.nan, Y[2:]])
    data["area"] = pd.Categorical(["a", "a", "a", *CLEAN.area])
    for left in "scale(y)", "I(y - y.mean())":
        found = jr.inference(data, formula=f"{left} ~ x + area", sample_weight=WEIGHTS > 0)
        wanted = jr.inference(data[3:], formula=f"{left} ~ x + area")
        pd.testing.assert_frame_equal(found.to_frame(), wanted.to_frame(), atol=1e-9)


@pytest.mark.parametrize("name", ["version-2-floats.npz", "version-2-floats.pickle"])
def test_a_formula_that_was_stored_without_kinds_predicts_as_it_was_fitted(name):
    """Never write these files again. Their terms were computed in float64, and code in int8."""
    file, k, cap = Path(__file__).parent / "stored" / name, np.arange(40), 50
    data = pd.DataFrame({"dose": np.float32([0.1, 0.2, 0.3])[k % 3], "bits": k % 8})
    data["age"] = np.int8(20 + k)
    if name.endswith("npz"):
        fit = jr.load(file, formula="scale(age.clip(upper=cap) ** 2)")
    else:
        fit = pickle.loads(file.read_bytes())
    wrapped = np.minimum(20 + k, cap).astype(np.int8) ** 2
    scaled = (wrapped - wrapped.mean()) / wrapped.std(ddof=1)
    wanted = np.c_[k % 3 > 0, k % 8 > 0, 1 * (k % 8 > 2) + (k > 10), scaled]
    for each in fit, jr.load(io.BytesIO(saved(fit)), formula=fit.formula):
        close(each.design_matrix(data), wanted, 1e-14)


def test_files_of_version_3_always_load():
    """Never write this file again. It holds the values of cap, rates and kept."""
    k = np.arange(40)
    data = pd.DataFrame({"dose": np.float32([0.1, 0.2, 0.3])[k % 3], "age": np.int8(20 + k)})
    data["area"] = np.array(["north", "east"])[k % 2]
    formula = "I(dose > 0.2) + fifth(age.clip(upper=cap)) + area.map(rates) + area.isin(kept)"
    fit = jr.load(Path(__file__).parent / "stored" / "version-3-formula.npz", formula=formula)
    wanted = np.c_[k % 3 == 2, np.minimum(20 + k, 50) ** 5, 1 + k % 2, k % 2]
    np.testing.assert_array_equal(fit.design_matrix(data), wanted)
    with pytest.raises(ValueError, match="letter case.*'EAST'"):
        fit.predict(data.assign(area="EAST"))
