"""Ordered levels in formulas, in `inference` and under REML."""

import numpy as np
import pandas as pd
import pytest
from statsmodels.miscmodels.ordinal_model import OrderedModel
from support import close
from test_ordinal import ORDERED, WEIGHTED, X, Y

import jaxreg as jr

# Of MASS::polr, whose Hessian is by finite differences.
R_SE = 0.13756079, 0.34773367, 0.21384698, 0.09200038, 0.21764242, 0.34850490


@pytest.mark.parametrize("kind", ["series", "falling numbers", "intervals"])
def test_the_left_of_a_formula_keeps_its_order(kind):
    frame = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "y": ORDERED[kind]()})
    fit = jr.fit(frame, loss="ordinal", formula="y ~ a + b")
    close(fit.predict_proba(frame), jr.fit(X[:, :2], Y, "ordinal").predict_proba(X[:, :2]))


def test_an_ordered_y_is_still_labels_or_numbers_to_other_losses():
    frame = pd.DataFrame({"a": X[:, 0], "y": pd.Categorical(Y, ordered=True)})
    for loss in ("squared", "multinomial"):
        close(jr.fit(frame, loss=loss, formula="y ~ a").coef, jr.fit(X[:, :1], Y, loss).coef)


def test_plain_errors_are_those_of_mass():
    result = jr.inference(X, Y, "ordinal", **WEIGHTED)
    close(result.se, R_SE, 1e-5)
    assert "against class" not in repr(result)
    with pytest.raises(ValueError, match="no intervals"):
        result.interval(X, offset=0)


def test_robust_errors_are_those_of_statsmodels():
    model = OrderedModel(Y, X, distr="logit")
    peer = model.fit(method="bfgs", gtol=1e-8, maxiter=500, disp=False, cov_type="HC0")
    close(jr.inference(X, Y, "ordinal", "HC0").se, peer.bse[:6], 1e-5)


@pytest.mark.parametrize(
    "options", [{}, {"robust": True}, {"groups": np.arange(120) % 20}], ids=str
)
def test_two_levels_have_the_logistic_errors(options):
    ordinal, logistic = (
        jr.inference(X, Y > 1, loss, **options) for loss in ("ordinal", "logistic")
    )
    close(ordinal.p_value, logistic.p_value)


def test_reml_finds_a_curve_and_a_line():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.uniform(-3, 3, (1500, 2)), columns=["a", "b"])
    truth = 2 * np.sin(frame.a) + frame.b / 2
    y = np.digitize(truth + rng.logistic(size=1500), [-1, 0, 2])
    tuning = jr.tune(frame, y, "ordinal", penalty=jr.smooth, formula="s(a) + s(b)", score="reml")
    assert tuning.converged
    assert np.std(tuning.best.linear_predictor(frame) - truth) < 0.2
    penalty = jr.smooth(tuning.params)
    edf = jr.inference(frame, y, "ordinal", penalty=penalty, formula="s(a) + s(b)").edf
    assert edf["s(b)"] < 3 < 5 < edf["s(a)"]
