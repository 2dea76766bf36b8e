"""Formulas give formulaic's own matrix, on the training rows and on new ones, saved or not."""

import builtins
import io
import json
import pickle

import formulaic
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
import statsmodels.formula.api as smf
from scipy.interpolate import CubicSpline
from statsmodels.genmod.families import Poisson
from statsmodels.regression.linear_model import OLS
from support import close

import jaxreg as jr

RNG, ROWS, KNOTS = np.random.default_rng(1), 200, np.array([30.0, 50.0])
DATA = pd.DataFrame(
    {
        "age": np.r_[18, 80, RNG.uniform(18, 80, ROWS - 2)],
        "car value ($)": RNG.lognormal(size=ROWS),
        "doors": RNG.integers(2, 6, ROWS),
        "area": pd.Categorical(RNG.choice(list("ABC"), ROWS), list("CAB")),
        "gender": RNG.choice(["f", "m"], ROWS),
        "zone": [f"z{k % 40}" for k in range(ROWS)],
        "new": RNG.random(ROWS) < 0.4,
    }
)
Y = RNG.poisson(np.exp(DATA["age"] / 80 + 0.5 * (DATA["area"] == "A"))).astype(float)
NEW, RIDGE = DATA.iloc[[150, 7, 33], ::-1], 0.1 * jr.l2()


def capped(x, most):
    return np.minimum(x, most)


LISTED = [
    "bs(age, df=4) + area * gender",
    "area:gender",
    "area + area:gender + age:area",
    "0 + area + gender",
    "area:gender - 1",
    "area * gender * C(doors)",
    "age + area:gender:C(doors)",
    "(age + area + new) ** 2",
    "area / gender",
    "zone * age + poly(age, 2):gender",
    "bs(age, knots=KNOTS, degree=2, include_intercept=True) * gender",
    "cr(age, df=4, constraints='center') + cc(doors, df=3)",
    "log(`car value ($)`) + Q('car value ($)') + scale(doors) + center(np.sqrt(age))",
    "I(age ** 2 / 100) + {doors ** 9 / 1e6} + I((age > 50) & ~new) + I(gender == 'f')",
    "bs(np.clip(age, 25, 70), df=5) + np.where(area != 'B', -age, 0)",
    "C(area, contr.treatment('B')) * C(gender, Treatment(reference='m'))",
    "C(area, contr.sum) * gender + C(doors, contr.poly)",
    "C(doors, levels=[5, 4, 3, 2]) + C(age > 40)",
    ". - zone",
]
OWN = [
    "bs(capped(age, 60), df=4) + area",
    "age.clip(20, 60) + {`car value ($)`.round()}:gender",
    "C(pd.cut(age, [0, 30, 60, 100]), contr.helmert) + zone.str.slice(0, 2)",
]


def dense(matrix):
    return matrix.toarray() if scipy.sparse.issparse(matrix) else matrix


def saved(result):
    jr.save(file := io.BytesIO(), result)
    return io.BytesIO(file.getvalue())


@pytest.mark.parametrize("formula", LISTED + OWN)
def test_the_matrix_is_that_of_formulaic(formula):
    theirs = formulaic.model_matrix(formula, DATA, context=globals())
    fit = jr.fit(DATA, Y, penalty=RIDGE, formula=formula)
    assert (fit.intercept != 0) == ("Intercept" in theirs)
    wanted = theirs.drop(columns="Intercept", errors="ignore")
    assert list(fit.feature_names) == [name.replace("[T.", "[") for name in wanted]
    close(dense(fit.design_matrix(DATA)), wanted.to_numpy(float), 1e-14)
    loaded = jr.load(saved(fit), formula=formula if formula in OWN else None)
    assert loaded._encoding == fit._encoding
    for each in fit, loaded, pickle.loads(pickle.dumps(fit)):
        close(each.predict(NEW), wanted.loc[NEW.index].to_numpy(float) @ fit.coef + fit.intercept)


@pytest.mark.parametrize("make", [pd.DataFrame, pl.from_pandas, pa.table])
def test_a_poisson_model_is_that_of_statsmodels(make):
    formula, data = "claims ~ log(age) + gender * new + C(doors)", DATA.assign(claims=Y)
    theirs = smf.glm(formula.replace("log", "np.log"), data, family=Poisson()).fit(tol=1e-12)
    fit = jr.fit(make(data), loss="poisson", formula=formula)
    close(fit.predict(make(NEW)), theirs.predict(NEW))
    close(fit.to_frame().loc["gender[m]", "coef"], theirs.params["gender[T.m]"])


FORMULA = "bs(age, df=4) + area"
MATRIX = formulaic.model_matrix(FORMULA, DATA).to_numpy(float)[:, 1:]
TOOLS = {
    "ridge": lambda X, **more: jr.ridge(X, Y, 0.1, **more).predict(X),
    "path": lambda X, **more: jr.path(X, Y, lams=3, **more).at(0.01).predict(X),
    "cross_validate": lambda X, **more: jr.cross_validate(X, Y, lams=3, folds=3, **more).predict(X),
    "best_subset": lambda X, **more: jr.best_subset(X, Y, 2, **more).predict(X),
    "ridge_lam": lambda X, **more: jr.ridge_lam(X, 3, **more),
    "effective_dim": lambda X, **more: jr.effective_dim(X, Y, penalty=RIDGE, **more),
    "loo": lambda X, **more: jr.loo(X, Y, penalty=RIDGE, **more).best.predict(X),
    "criteria": lambda X, **more: jr.information_criteria(X, Y, lams=3, **more).aic,
    "tune": pytest.param(
        lambda X, **more: jr.tune(X, Y, penalty=jr.l2, start=0.1, **more).best.predict(X),
        marks=pytest.mark.slow,
    ),
    "bias_variance": pytest.param(
        lambda X, **more: jr.bias_variance(X, Y, X[:9], Y[:9], lams=[1], samples=3, **more).error,
        marks=pytest.mark.slow,
    ),
}


@pytest.mark.parametrize("tool", TOOLS.values(), ids=TOOLS)
def test_every_entry_point_takes_a_formula(tool):
    close(tool(DATA, formula=FORMULA), tool(MATRIX))


def test_the_left_side_names_any_kind_of_y():
    data = DATA.assign(hits=Y, misses=DATA["doors"])
    for formula, loss, y in [
        ("gender", "logistic", DATA["gender"]),
        ("area", "multinomial", DATA["area"]),
        ("hits + misses", "binomial", data[["hits", "misses"]]),
        ("hits + log(misses)", "squared", np.c_[Y, np.log(DATA["doors"])]),
        ("jr.survival(misses, new)", "cox", jr.survival(DATA["doors"], DATA["new"])),
    ]:
        fit = jr.fit(data, loss=loss, penalty=RIDGE, formula=f"{formula} ~ age")
        close(fit.coef, jr.fit(DATA[["age"]], y, loss, RIDGE).coef)
    assert jr.fit(data[["hits", "age"]], Y, formula="hits ~ .").feature_names == ("age",)


def test_the_reference_is_a_level_that_occurs_and_needs_an_intercept():
    data = DATA.assign(area=DATA["area"].cat.set_categories(list("XBAC")))
    means = pd.Series(Y).groupby(DATA["area"].to_numpy()).mean()
    fit = jr.fit(data, Y, formula="area")
    assert fit.feature_names == ("area[X]", "area[A]", "area[C]")
    close(fit.intercept, means["B"])
    close(jr.fit(DATA, Y, formula="area", fit_intercept=False).coef, means[list("CAB")])


def test_only_the_columns_in_the_formula_are_checked():
    data = DATA.assign(id=[f"P{i}" for i in range(ROWS)], gap=np.where(Y > 0, Y, np.nan))
    data["day"] = pd.date_range("2024-01-01", periods=ROWS)
    fit = jr.fit(data, Y, penalty=RIDGE, formula="age + gap.fillna(0) + {day.dt.month} + C(id)")
    close(fit.design_matrix(data).toarray()[:, 1:3], np.c_[Y, data["day"].dt.month], 0)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("age + aera", "names 'aera', but X has no such column. It has 'age'"),
        ("log(agee)", "names 'agee'"),
        ("log(`car value`)", "names 'car value'"),
        ("ns(age, 3)", "calls 'ns', which is not defined. It has the splines"),
        ("age + offset(log(doors))", "pass its values as offset="),
        ("age + car value ($)", "cannot be read.*backticks"),
        ("bs(age, df=", "cannot be read"),
        ("age | area", "several parts"),
        ("1", "no terms"),
        ("I(KNOTS)", "uses no column"),
        ("doors ~ age", "y differs from the left"),
        ("log(gender)", r"log\(gender\) cannot be computed: column 'gender' must hold numbers"),
        ("I(area < 'B')", "column 'area' must hold numbers"),
        ("log(doors - 2)", r"log\(doors - 2\) is NaN or infinite at row \d"),
        ("bs(age, df=1)", r"bs\(age, df=1\) cannot be computed"),
        ("I(age.size)", "a value for each of 200 rows"),
        ("bs(age, knots=[50, 30])", "knots of .* must be in order"),
        ("C(area, Treatment('Z'))", "do not fit its levels, 'C', 'A', 'B'"),
        ("C(doors, levels=[2, 3, 4])", "has level 5"),
        (["age"], "must be text"),
    ],
)
def test_a_bad_formula_says_what_is_wrong(formula, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jr.fit(DATA, Y, formula=formula)


def test_a_formula_needs_a_data_frame():
    with pytest.raises(TypeError, match="must be a data frame"):
        jr.fit(MATRIX, Y, formula="age")


def test_a_spline_refuses_rows_beyond_its_bounds_unless_told_what_to_do():
    with pytest.raises(ValueError, match=r"bs\(age, df=4\).*beyond.*extrapolation='clip'"):
        jr.fit(DATA, Y, formula=FORMULA).predict(NEW.assign(age=99))
    fit = jr.fit(DATA, Y, formula="bs(age, df=4, extrapolation='clip')")
    close(fit.predict(NEW.assign(age=99)), fit.predict(NEW.assign(age=80)), 0)


def test_a_natural_spline_goes_on_straight_and_a_cyclic_one_repeats():
    beyond = pd.DataFrame({"age": [80, 90, 100, 28]})  # the period is 80 − 18
    line = jr.ridge(DATA, Y, 0.1, formula="cr(age, df=4)").predict(beyond)
    close(line[1] - line[0], line[2] - line[1])
    cycle = jr.ridge(DATA, Y, 0.1, formula="cc(age, df=4)").predict(beyond)
    close(cycle[1], cycle[3])


@pytest.mark.parametrize(("spline", "ends"), [("cr", "natural"), ("cc", "periodic")])
@pytest.mark.parametrize("start", ["", "0 + "])
def test_inference_takes_a_spline_that_spans_the_intercept(spline, ends, start):
    table = jr.inference(DATA, Y, formula=f"{start}{spline}(age, knots=KNOTS) + doors").to_frame()
    values = np.eye(4) if ends == "natural" else np.eye(3)[[0, 1, 2, 0]]
    basis = CubicSpline([18, *KNOTS, 80], values, bc_type=ends)(DATA["age"])
    theirs = OLS(Y, np.c_[basis, DATA["doors"]]).fit()
    close(table.loc["doors", ["coef", "se"]].to_numpy(float), [theirs.params[-1], theirs.bse[-1]])


def test_code_in_a_formula_is_given_again():
    cv = jr.cross_validate(DATA, Y, lams=2, folds=2, formula=OWN[0])
    with pytest.raises(ValueError, match=r"bs\(capped\(age, 60\), df=4\).*as formula="):
        jr.load(saved(cv))
    with pytest.raises(ValueError, match="must be the one that was fitted"):
        jr.load(saved(cv), formula=OWN[0].replace("60", "70"))
    close(jr.load(saved(cv), formula=OWN[0]).path.predict(NEW), cv.path.predict(NEW), 0)


def edited(file, old, new):
    arrays, copy = dict(np.load(file)), io.BytesIO()
    header = arrays["jaxreg"].tobytes().decode()
    assert old in header
    assert json.loads(header)["version"] == 3
    np.savez(copy, **arrays | {"jaxreg": np.frombuffer(header.replace(old, new).encode(), "u1")})
    return io.BytesIO(copy.getvalue())


def test_a_loaded_formula_is_data_and_its_text_is_never_evaluated(monkeypatch):
    fit = jr.fit(DATA, Y, formula="bs(log(age), df=4) + area")
    wanted, renamed = fit.predict(NEW), edited(saved(fit), "bs(log(age), df=4)", "1 / 0")
    with monkeypatch.context() as patch:
        for name in ("eval", "exec"):
            patch.setattr(builtins, name, None)
        found = jr.load(renamed).predict(NEW)
    close(found, wanted, 0)
    with pytest.raises(ValueError, match="damaged"):
        jr.load(edited(saved(fit), '"function": "log"', '"function": "np.info"'))
