"""What a cross-validation gives besides its scores: predictions, a table and a summary."""

import numpy as np
import pandas as pd
import pytest
import scipy.special
from sklearn.model_selection import RepeatedKFold, TimeSeriesSplit
from support import N, close, problem

import jaxreg as jr

FOLDS, LAMS = np.arange(N) % 3, [0.02, 0.3, 0.1]
WEIGHTS = np.random.default_rng(0).integers(0, 4, N).astype(float)
PRODUCTS = {"method": "products"}


@pytest.mark.parametrize(
    ("loss", "features", "targets", "penalty", "options"),
    [
        ("squared", 6, 0, jr.l1(), {}),
        ("squared", 6, 2, jr.l1(), {}),
        ("squared", 6, 2, jr.multi_task(), {}),
        ("squared", 6, 2, jr.l2(), {}),
        ("squared", 100, 2, jr.l2(), {}),
        ("poisson", 100, 0, jr.l1(), {}),
        ("multinomial", 6, 0, jr.l1(), {}),
        ("squared", 6, 2, jr.l2(), {"kernel": jr.Kernel("rbf", gamma=0.1)}),
        ("hinge", 6, 0, jr.l2(), {"kernel": jr.Kernel("rbf", gamma=0.1)}),
        pytest.param("logistic", 6, 0, jr.l1(), PRODUCTS, marks=pytest.mark.slow),
    ],
)
def test_each_row_is_predicted_by_the_fold_that_held_it_out(
    loss, features, targets, penalty, options
):
    X, y = problem(loss, p=features)
    y, offset = np.c_[y, np.cos(y)] if targets else y, np.sin(X[:, 0]) / 4
    arguments, options = (X, y, loss, penalty, LAMS), options | {"offset": offset}
    cv = jr.cross_validate(*arguments, FOLDS, keep=True, sample_weight=WEIGHTS, **options)
    options.pop("method", None)
    for fold in range(3):
        path = jr.path(*arguments, sample_weight=WEIGHTS * (fold != FOLDS), **options)
        close(
            cv.held_out[:, fold == FOLDS], path.linear_predictor(X, offset)[:, fold == FOLDS], 1e-6
        )
    plain = jr.cross_validate(*arguments, FOLDS, sample_weight=WEIGHTS, **options)
    assert plain.held_out is None
    close(cv.scores, plain.scores, 1e-6)
    assert cv.to_xarray()["held_out"].shape == cv.held_out.shape


def test_rows_that_are_held_out_never_or_twice():
    X, y = problem()
    cv = jr.cross_validate(X, y, lams=LAMS, folds=TimeSeriesSplit(3), keep=True)
    assert np.isnan(cv.held_out[:, : N // 4]).all()
    assert np.isfinite(cv.held_out[:, N // 4 :]).all()
    with pytest.raises(ValueError, match="row 0 is held out 2 times"):
        jr.cross_validate(X, y, folds=RepeatedKFold(n_repeats=2), keep=True)


def test_predictions_come_from_the_chosen_fits():
    X, y = problem("logistic")
    cv = jr.cross_validate(X, np.where(y, "yes", "no"), "logistic", lams=20, keep=True)
    assert cv.lam_min < cv.lam_1se
    for lam, fit, value in (("min", cv.best, cv.lam_min), ("1se", cv.best_1se, cv.lam_1se)):
        np.testing.assert_array_equal(cv.predict(X, lam=lam), fit.predict(X))
        close(cv.predict_proba(X, lam=lam), fit.predict_proba(X))
        close(cv.linear_predictor(X, lam=lam), fit.linear_predictor(X))
        close(cv.held_out_mean(lam), scipy.special.expit(cv.held_out[cv.lams == value][0]))
    close(cv.linear_predictor(X, 1.0), cv.best.linear_predictor(X) + 1)
    with pytest.raises(ValueError, match="lam must be 'min' or '1se'"):
        cv.predict(X, lam=0.1)
    with pytest.raises(ValueError, match="keep=True"):
        jr.cross_validate(X, y, lams=LAMS).held_out_mean()


@pytest.mark.parametrize("keep_path", [True, False])
def test_the_table_of_several_targets_on_a_grid(keep_path):
    X, y = problem()
    Y = pd.DataFrame({"a": y, "b": np.cos(7 * y)})
    options = {"grid": {"l1_ratio": [0.1, 1]}, "keep": True, "keep_path": keep_path}
    cv = jr.cross_validate(X, Y, "squared", jr.elastic_net, LAMS, FOLDS, **options)
    table = cv.to_frame()
    assert len(table) == 2 * 3 * 2
    assert ("nonzero" in table) == keep_path
    close(table.set_index(["l1_ratio", "lam", "target"]).loc[(1, 0.3, "b"), "se"], cv.se[1, 1, 1])
    for t, name in enumerate(Y):
        own = table[table["target"] == name]
        [best] = own[own["chosen"].str.contains("min")].itertuples()
        assert (best.mean, best.lam) == (own["mean"].min(), cv.lam_min[t])
        assert best.l1_ratio == cv.best_params["l1_ratio"][t]
        assert not keep_path or best.nonzero == np.count_nonzero(cv.best.coef[:, t])
        close(np.mean((cv.held_out_mean()[:, t] - Y[name]) ** 2), best.mean)
    assert "over 2 targets" in repr(cv)


def test_the_summary_of_a_grid_of_arrays():
    X, y = problem()
    grid = {"weights": [np.arange(6.0, 0, -1), np.arange(1.0, 7)]}
    cv = jr.cross_validate(X, y, "squared", jr.l1, LAMS, FOLDS, grid=grid)
    assert f"{cv.lam_min:.6g}: score {cv.mean.min():.6g}" in repr(cv)
    assert cv.to_frame()["chosen"].str.contains("min").argmax() == cv.mean.argmin()
