"""Real data sets at default settings."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from support import expected, frame, needs_reference

import jaxreg as jr

pytestmark = needs_reference
LOSSES = {
    "golub_leukemia": "logistic",
    "riboflavin": "squared",
    "khan": "multinomial",
    "spam": "logistic",
    "car_claims": "poisson",
    "we8there": "logistic",
}


def load(name):
    """X, y and the offset."""
    facts = expected("benchmarks/expected.json")[name]
    table = frame(f"benchmarks/{facts['file']}")
    if name == "we8there":
        counts = scipy.sparse.csr_array((table["count"], (table.row, table.col)))
        return counts, frame("benchmarks/we8there_ratings.csv").Overall > 3, None
    table = table.drop(columns=facts["not_features"])
    y = table.pop(facts["response"])
    if name == "car_claims":
        exposure = table.pop("exposure")
        return pd.get_dummies(table), y, np.log(exposure)
    return table, y, None


LARGE = [pytest.param(name, marks=pytest.mark.native_only) for name in list(LOSSES)[2:-1]]
LARGE.append(pytest.param("we8there", marks=pytest.mark.slow))


@pytest.mark.parametrize("name", [*list(LOSSES)[:2], *LARGE])
def test_every_cell_converges(name):
    X, y, offset = load(name)
    cv = jr.cross_validate(X, y, LOSSES[name], offset=offset)
    assert cv.converged.all()
    assert cv.path.converged.all()
    assert cv.mean.min() < cv.mean[0]
    assert cv.path.steps.max() <= 15

    # The KKT conditions at the chosen λ, from scratch.
    fit = cv.best
    if LOSSES[name] == "multinomial":
        miss = pd.get_dummies(y).to_numpy() - fit.predict_proba(X)
    else:
        miss = y - (
            fit.predict_proba(X)[:, 1] if fit.classes is not None else fit.predict(X, offset)
        )
    pull = (
        (X if name == "we8there" else X.to_numpy(float)).T @ np.asarray(miss) / len(y) / cv.lam_min
    )
    np.testing.assert_allclose(pull[fit.coef != 0], np.sign(fit.coef[fit.coef != 0]), atol=1e-4)
    assert np.abs(pull).max() <= 1 + 1e-4


@pytest.mark.parametrize(
    ("file", "response", "culprits"),
    [
        (
            "untidy/penguins_raw.csv",
            "Body Mass (g)",
            ["Sex", "Comments", "Culmen Length (mm)"],
        ),
        ("untidy/bechdel_movies.csv.gz", "budget", ["imdb", "title", "intgross"]),
        ("untidy/steak_survey.csv", "RespondentID", ["Do you ever smoke cigarettes?"]),
        ("untidy/pulitzer_circulation.csv", None, ["Newspaper", "Daily Circulation, 2004"]),
    ],
)
def test_untidy_frames_get_an_error_that_names_the_columns(file, response, culprits):
    X = frame(file)
    y = X.pop(response or X.columns[-1])
    with pytest.raises(ValueError, match="Fill in|Convert it") as caught:
        jr.cross_validate(X, y)
    assert all(repr(name) in str(caught.value) for name in culprits)
