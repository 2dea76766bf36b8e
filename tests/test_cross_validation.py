import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics, model_selection
from support import N, close, log_cosh, normal_equations, problem

import jaxreg as jr

X, Y = problem()
LAMS, FOLDS = np.array([0.5, 0.1, 0.01]), np.arange(N) % 3
WEIGHTS = np.random.default_rng(0).uniform(0.5, 2, N)
PAIRS = list(model_selection.PredefinedSplit(FOLDS).split())


def by_hand(X, y, pairs, metric, loss="squared", penalty=None, lams=LAMS, **options):
    """Each fold's scores, from lone fits."""

    def score(lam, train, test):
        weights = WEIGHTS * np.bincount(train, minlength=N)
        fit = jr.fit(X, y, loss, lam * (penalty or jr.l1()), sample_weight=weights, **options)
        return metric(fit, X[test], y[test], WEIGHTS[test])

    return np.array([[score(lam, *pair) for lam in lams] for pair in pairs])


def mse(fit, X, y, weights):
    return metrics.mean_squared_error(y, fit.predict(X), sample_weight=weights)


@pytest.mark.parametrize(
    "splitter",
    [
        model_selection.GroupKFold(3),
        model_selection.TimeSeriesSplit(3),
        model_selection.RepeatedKFold(n_splits=4, n_repeats=3, random_state=0),
        model_selection.ShuffleSplit(2, test_size=0.3, train_size=0.5, random_state=0),
        model_selection.LeaveOneOut(),
    ],
    ids=lambda splitter: type(splitter).__name__,
)
def test_splitters(splitter):
    groups = np.arange(N) // 5 if isinstance(splitter, model_selection.GroupKFold) else None
    cv = jr.cross_validate(X, Y, lams=LAMS, folds=splitter, groups=groups, sample_weight=WEIGHTS)
    pairs = list(splitter.split(X, Y, groups))
    scores, sizes = by_hand(X, Y, pairs, mse), [WEIGHTS[test].sum() for _, test in pairs]
    close(cv.scores, scores)
    close(cv.mean, np.average(scores, axis=0, weights=sizes))
    # Folds that share rows count as so many fewer: twelve of three repeats count as four.
    counts = np.bincount(np.concatenate([test for _, test in pairs]), minlength=N)
    distinct = len(pairs) / np.average(counts, weights=counts * WEIGHTS)
    spread = np.average((scores - cv.mean) ** 2, axis=0, weights=sizes)
    close(cv.se, np.sqrt(spread / (distinct - 1)), 1e-6)


@pytest.mark.parametrize(
    "splitter",
    [
        model_selection.RepeatedKFold(n_splits=5, n_repeats=60, random_state=0),
        model_selection.ShuffleSplit(300, test_size=0.3, random_state=0),
    ],
    ids=lambda splitter: type(splitter).__name__,
)
def test_overlapping_folds_give_the_standard_error_of_the_rows(splitter):
    cv = jr.cross_validate(X, Y, lams=[1.0], folds=splitter, score=lambda y, z: y)
    assert cv.se[0] == pytest.approx(Y.std(ddof=1) / N**0.5, rel=0.1)


def test_the_same_folds_again_change_no_standard_error():
    once, thrice = (jr.cross_validate(X, Y, lams=LAMS, folds=PAIRS * k) for k in (1, 3))
    close(thrice.se, once.se)
    assert np.isnan(jr.cross_validate(X, Y, lams=LAMS, folds=PAIRS[:1] * 3).se).all()


def test_pairs_with_labels_are_not_read_by_position():
    frame = pd.DataFrame(X, index=np.arange(N)[::-1])
    with pytest.raises(ValueError, match="labels or positions"):
        jr.cross_validate(frame, Y, lams=LAMS, folds=[(frame.index[:30], frame.index[30:])])
    mask = pd.Series(FOLDS > 0)
    with pytest.raises(ValueError, match="different indexes"):
        jr.cross_validate(frame, Y, lams=LAMS, folds=[(mask, ~mask)])


@pytest.mark.parametrize("loss", ["squared", "huber"])
@pytest.mark.parametrize("penalty", [jr.l1(), jr.l2()], ids=repr)
def test_an_outlier_in_a_held_out_row_does_not_reach_the_training_rows(loss, penalty):
    wild, train, test = X.copy(), np.flatnonzero(FOLDS > 0), np.flatnonzero(FOLDS == 0)
    wild[0, 1] = 1e12
    pairs = [(train, test[1:]), (test, train)]
    options = {"loss": loss, "penalty": penalty, "standardize": True}
    cv = jr.cross_validate(
        wild, Y, lams=LAMS, folds=pairs, score="squared_error", sample_weight=WEIGHTS, **options
    )
    close(cv.scores[:1], by_hand(X, Y, pairs[:1], mse, **options))


@pytest.mark.parametrize("size", [3, 1e4, 1e12])
@pytest.mark.parametrize("where", ["X", "y", "weights", "a column that is otherwise constant"])
def test_a_fold_is_never_lost_in_the_whole(where, size):
    """Row 0 is wild, and lies in the first of eight folds."""
    wild, y, weights, folds = X.copy(), Y.copy(), WEIGHTS.copy(), np.arange(N) % 8
    if "constant" in where:
        wild[:, 1] = 0.1
    {"y": y, "weights": weights}.get(where, wild[:, 1])[0] *= size
    rest = [np.flatnonzero(folds != k) for k in range(8)]
    options = {"penalty": jr.l2(), "lams": LAMS, "sample_weight": weights, "standardize": True}
    coef = jr.path(wild, y, resamples=rest, **options).resamples.coef[0]
    rows, y, weights = wild[rest[0]], y[rest[0]], weights[rest[0]]
    scale = (
        np.where(np.ptp(rows, axis=0), np.diag(np.cov(rows.T, aweights=weights, ddof=0)), 1) ** 0.5
    )
    close(coef, [normal_equations(rows / scale, y, lam, weights)[0] / scale for lam in LAMS], 1e-12)


@pytest.mark.parametrize("penalty", [jr.l1(), jr.l2()], ids=repr)
def test_a_nearly_perfect_fit_is_scored_without_cancellation(penalty):
    y = X.sum(axis=1) + 1e-7 * Y
    cv = jr.cross_validate(
        X, y, penalty=penalty, lams=[0.0] * 3, folds=FOLDS, sample_weight=WEIGHTS
    )
    close(cv.scores, by_hand(X, y, PAIRS, mse, lams=[0.0] * 3), 1e-2)


@pytest.mark.parametrize(
    ("loss", "score", "metric"),
    [
        (
            "squared",
            "absolute_error",
            lambda f, X, y, w: np.average(abs(y - f.predict(X)), weights=w),
        ),
        ("squared", metrics.mean_squared_error, mse),
        ("squared", lambda y, z: (y - z) ** 2, mse),
        (
            log_cosh,
            None,
            lambda f, X, y, w: np.average(np.log(np.cosh(y - f.predict(X))), weights=w),
        ),
        (
            "poisson",
            None,
            lambda f, X, y, w: metrics.mean_poisson_deviance(y, f.predict(X), sample_weight=w),
        ),
        (
            "logistic",
            "auc",
            lambda f, X, y, w: metrics.roc_auc_score(y, f.linear_predictor(X), sample_weight=w),
        ),
        (
            "logistic",
            "misclassification",
            lambda f, X, y, w: np.average(f.predict(X) != y, weights=w),
        ),
        (
            "multinomial",
            "misclassification",
            lambda f, X, y, w: np.average(f.predict(X) != y, weights=w),
        ),
        (
            "multinomial",
            None,
            lambda f, X, y, w: 2 * metrics.log_loss(y, f.predict_proba(X), sample_weight=w),
        ),
        (
            "multinomial",
            "auc",
            lambda f, X, y, w: metrics.roc_auc_score(
                y, f.predict_proba(X), sample_weight=w, multi_class="ovr"
            ),
        ),
    ],
)
def test_scores(loss, score, metric):
    X, y = problem(loss)
    cv = jr.cross_validate(X, y, loss, lams=LAMS, folds=FOLDS, score=score, sample_weight=WEIGHTS)
    close(cv.scores, by_hand(X, y, PAIRS, metric, loss), 1e-6)
    assert cv.lam_min == LAMS[cv.mean.argmax() if score == "auc" else cv.mean.argmin()]


def test_a_score_cannot_drop_the_weights_silently():
    with pytest.raises(ValueError, match="sample_weight argument"):
        jr.cross_validate(
            X, Y, lams=LAMS, folds=FOLDS, score=lambda y, z: np.mean(y - z), sample_weight=WEIGHTS
        )


def test_folds_are_stratified_and_a_missing_class_is_named():
    y = np.where(np.arange(N) < 3, "rare", "common")
    counts = jr.cross_validate(
        X, y, "logistic", lams=LAMS, folds=3, score=lambda y, z: y.sum()
    ).scores
    np.testing.assert_array_equal(counts, 1)
    for loss in ("logistic", "multinomial"):
        with pytest.raises(
            ValueError, match="class 'rare' of y is missing from the training rows of fold 0"
        ):
            jr.cross_validate(X, y, loss, folds=np.arange(N) // 16)
    with pytest.raises(ValueError, match="fold . lacks one"):
        jr.cross_validate(X, y, "logistic", folds=5, score="auc")


def test_the_seed_decides_the_folds_and_ids_may_be_text():
    first, again, other = (
        jr.cross_validate(X, Y, lams=LAMS, folds=3, seed=s).mean for s in (0, 0, 1)
    )
    np.testing.assert_array_equal(first, again)
    assert np.all(first != other)
    named = jr.cross_validate(X, Y, lams=LAMS, folds=np.array(["a", "b", "c"])[FOLDS])
    np.testing.assert_array_equal(named.mean, jr.cross_validate(X, Y, lams=LAMS, folds=FOLDS).mean)


def test_one_call_covers_grid_folds_targets_and_resamples():
    targets, ratios = (
        np.c_[Y, np.random.default_rng(1).normal(size=N), X.sum(axis=1) + Y],
        [0.1, 1.0],
    )
    options = {"lams": np.geomspace(3, 0.003, 12), "folds": FOLDS}
    cv = jr.cross_validate(
        X,
        targets,
        penalty=jr.elastic_net,
        grid={"l1_ratio": ratios},
        resamples=jr.Bootstrap(2),
        **options,
    )
    assert cv.converged.shape == cv.scores.shape == (3, 2, 12, 3)
    assert cv.path.selection_frequency.shape == (2, 12, 6, 3)
    assert len(set(cv.lam_min)) > 1
    for t, y in enumerate(targets.T):
        lone = [jr.cross_validate(X, y, penalty=jr.elastic_net(r), **options) for r in ratios]
        best = int(np.argmin([each.mean.min() for each in lone]))
        close(cv.mean[..., t], [each.mean for each in lone])
        chosen = cv.best_params["l1_ratio"][t], cv.lam_min[t], cv.lam_1se[t]
        assert chosen == (ratios[best], lone[best].lam_min, lone[best].lam_1se)
        close(cv.best.predict(X)[:, t], lone[best].best.predict(X))
        close(cv.best_1se.predict(X)[:, t], lone[best].best_1se.predict(X))
    assert cv.to_xarray().scores.dims == ("fold", "l1_ratio", "lam", "target")
    assert repr(pickle.loads(pickle.dumps(cv))) == repr(cv)


def test_a_failed_cell_is_marked_and_reported():
    X, y = problem("logistic")
    with pytest.warns(jr.ConvergenceWarning, match="in 4 of 12 fits"):
        cv = jr.cross_validate(X, y, "logistic", lams=[100.0, 50.0, 1e-3], folds=FOLDS, max_steps=1)
    assert cv.converged.tolist() == [[True, True, False]] * 3


def test_a_given_ratio_that_ends_while_the_score_still_falls_is_reported():
    X, y = problem()
    with pytest.warns(UserWarning, match="still improving.*lam_ratio"):
        cv = jr.cross_validate(X, y, lams=20, lam_ratio=0.5, folds=3)
    assert cv.lam_min == cv.lams[-1]
