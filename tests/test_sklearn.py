"""The estimators against scikit-learn's own, tightly solved, on real data."""

import inspect

import numpy as np
import pytest
import scipy.sparse
import sklearn.exceptions
import sklearn.linear_model
import sklearn.svm
from sklearn.base import clone
from sklearn.datasets import load_breast_cancer, load_diabetes, load_wine
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, scale
from support import close, compilations

import jaxreg as jr
import jaxreg.sklearn as models

pytestmark = pytest.mark.filterwarnings(
    "ignore::FutureWarning", "ignore::DeprecationWarning", "ignore:.*:UserWarning:sklearn"
)

DIABETES, CANCER, WINE = (
    (scale(X)[:250], y[:250])
    for X, y in (load(return_X_y=True) for load in (load_diabetes, load_breast_cancer, load_wine))
)
TARGETS = DIABETES[0], np.c_[DIABETES[1], np.sqrt(DIABETES[1])]
TIGHT = {"tol": 1e-11, "max_iter": 10**5}
BRIEF = {"tol": None, "max_iter": 10}
OWN = {"RegularizedClassifier", "RegularizedRegressor"}


def peer_class(name):
    return getattr(sklearn.svm if "SV" in name else sklearn.linear_model, name)


def both(name, data, options, theirs=None):
    """Ours and scikit-learn's, fitted with the same uneven weights."""
    weights = np.random.default_rng(0).uniform(0.5, 2, len(data[1]))
    pair = getattr(models, name)(**options), peer_class(name)(**options | (theirs or {}))
    return [model.fit(*data, sample_weight=weights) for model in pair]


def agree(ours, theirs, names, tol=1e-6):
    for name in names.split():
        close(getattr(ours, name), getattr(theirs, name), tol)


@pytest.mark.parametrize("name", sorted(set(models.__all__) - OWN))
def test_parameters_and_defaults_are_scikit_learns(name):
    ours = inspect.signature(getattr(models, name)).parameters
    for key, theirs in inspect.signature(peer_class(name)).parameters.items():
        is_changing = name.startswith("Logistic") and key in ("C", "Cs", "solver")
        is_changing |= (key, theirs.default) == ("solver", "lbfgs")  # "auto" from 1.10 on
        assert is_changing or theirs.default in (ours[key].default, "deprecated", "warn")
        # 1.9 still takes this deprecated one by position. We follow 1.10, which takes none so.
        is_leaving = (name, key) == ("LogisticRegression", "penalty")
        assert ours[key].kind == (theirs.KEYWORD_ONLY if is_leaving else theirs.kind)


@pytest.mark.parametrize(
    ("name", "data", "options"),
    [
        ("LinearRegression", DIABETES, {}),
        ("LinearRegression", TARGETS, {"fit_intercept": False}),
        ("LinearRegression", DIABETES, {"positive": True, "tol": 1e-11}),
        ("Ridge", DIABETES, {"alpha": 30}),
        ("Ridge", TARGETS, {"alpha": np.array([1.0, 300])}),
        ("Ridge", DIABETES, {"alpha": 30, "solver": "sparse_cg", **TIGHT}),
        ("Lasso", DIABETES, TIGHT),
        ("Lasso", TARGETS, {"alpha": 0.1, "positive": True, **TIGHT}),
        ("ElasticNet", DIABETES, {"l1_ratio": 0.8, "fit_intercept": False, **TIGHT}),
    ],
)
def test_regressors(name, data, options):
    ours, theirs = both(name, data, options)
    close(ours.coef_, theirs.coef_)
    close(ours.predict(data[0]), theirs.predict(data[0]))
    if hasattr(theirs, "rank_"):
        agree(ours, theirs, "rank_ singular_")


@pytest.mark.parametrize(
    ("name", "data", "options", "names"),
    [
        ("RidgeCV", DIABETES, {"store_cv_results": True}, "cv_results_ best_score_"),
        ("RidgeCV", TARGETS, {"alpha_per_target": True, "alphas": [1, 20, 40]}, "best_score_"),
        ("RidgeCV", DIABETES, {"scoring": "neg_mean_absolute_error"}, "best_score_"),
        ("RidgeCV", DIABETES, {"cv": 4}, "best_score_"),
        ("LassoCV", DIABETES, TIGHT, "alphas_ mse_path_"),
        (
            "ElasticNetCV",
            DIABETES,
            {"l1_ratio": [0.5, 0.9], **TIGHT},
            "alphas_ mse_path_ l1_ratio_",
        ),
    ],
)
def test_cross_validated_regressors(name, data, options, names):
    agree(*both(name, data, options), f"coef_ intercept_ alpha_ {names}")


@pytest.mark.parametrize(
    ("data", "options", "theirs"),
    [
        (CANCER, {"C": 0.3, "class_weight": "balanced"}, {"solver": "newton-cholesky"}),
        (CANCER, {"C": 0.1, "l1_ratio": 0.5, "solver": "saga"}, {}),
        (CANCER, {"C": 0.1, "solver": "liblinear", "intercept_scaling": 2}, {}),
        (WINE, {"class_weight": {0: 3, 1: 1, 2: 0.5}}, {"solver": "newton-cg"}),
    ],
)
def test_logistic_regression(data, options, theirs):
    ours, theirs = both("LogisticRegression", data, options | TIGHT, theirs)
    agree(ours, theirs, "coef_ intercept_", 1e-5)
    close(ours.predict_proba(data[0]), theirs.predict_proba(data[0]), 1e-5)


def test_logistic_regression_takes_alpha_or_c():
    by_alpha, by_c = (
        models.LogisticRegression(**o).fit(*CANCER) for o in ({"alpha": 4}, {"C": 0.25})
    )
    close(by_alpha.coef_, by_c.coef_, 1e-12)
    with pytest.raises(ValueError, match="not both"):
        models.LogisticRegression(alpha=4, C=1).fit(*CANCER)


@pytest.mark.parametrize("refit", [True, False])
def test_cross_validated_logistic_regression(refit):
    options = {"Cs": [0.01, 0.3, 10], "cv": 3, "scoring": "neg_log_loss", "refit": refit, **TIGHT}
    # In 1.9, the line search of newton-cg fails before it reaches this tolerance.
    theirs = {"solver": "newton-cholesky", "use_legacy_attributes": False}
    pair = both("LogisticRegressionCV", WINE, options, theirs)
    agree(*pair, "coef_ intercept_ scores_ coefs_paths_", 1e-5)
    assert pytest.approx(pair[1].C_) == pair[0].C_


@pytest.mark.parametrize(
    ("data", "options"),
    [
        (CANCER, {"class_weight": "balanced"}),
        (CANCER, {"loss": "hinge"}),
        (WINE, {"penalty": "l1", "class_weight": {0: 3, 1: 1, 2: 0.5}}),
    ],
)
def test_linear_svc_without_an_intercept(data, options):
    agree(
        *both("LinearSVC", data, {"C": 0.1, "fit_intercept": False, **options, **TIGHT}),
        "coef_",
        1e-5,
    )


def test_linear_svc_leaves_its_intercept_free_as_libsvm_does():
    ours = models.LinearSVC(loss="hinge", C=0.1, tol=1e-10).fit(*CANCER)
    agree(
        ours,
        sklearn.svm.SVC(kernel="linear", C=0.1, tol=1e-10).fit(*CANCER),
        "coef_ intercept_",
        1e-5,
    )


@pytest.mark.parametrize(
    ("data", "options"),
    [
        (CANCER, {"class_weight": "balanced"}),
        (WINE, {"kernel": "poly", "coef0": 1, "gamma": "auto", "decision_function_shape": "ovo"}),
        (WINE, {"kernel": "linear", "C": 0.05, "break_ties": True}),
        ((WINE[0] @ WINE[0].T, WINE[1]), {"kernel": "precomputed", "C": 0.05}),
    ],
)
def test_svc(data, options):
    ours, theirs = both("SVC", data, {"tol": 1e-10, **options})
    agree(ours, theirs, "support_ n_support_ dual_coef_ intercept_ class_weight_", 1e-4)
    close(ours.decision_function(data[0]), theirs.decision_function(data[0]), 1e-5)
    assert (ours.predict(data[0]) == theirs.predict(data[0])).all()
    if ours.kernel == "linear":
        agree(ours, theirs, "coef_ support_vectors_", 1e-5)


@pytest.mark.parametrize(
    ("name", "data", "options"),
    [
        ("SGDRegressor", DIABETES, {"tol": 1.0}),
        ("SGDRegressor", DIABETES, {"loss": "huber", "epsilon": 20, "average": 300, "tol": 1.0}),
        ("SGDRegressor", DIABETES, {"loss": "epsilon_insensitive", "learning_rate": "adaptive"}),
        ("SGDRegressor", DIABETES, {"penalty": "elasticnet", "alpha": 2, "l1_ratio": 0.9, **BRIEF}),
        ("SGDClassifier", CANCER, {"alpha": 0.01, "class_weight": "balanced"}),
        (
            "SGDClassifier",
            CANCER,
            {"alpha": 0.05, "penalty": "l1", "loss": "modified_huber", **BRIEF},
        ),
        ("SGDClassifier", CANCER, {"alpha": 0.01, "early_stopping": True, "shuffle": False}),
        ("SGDClassifier", WINE, {"alpha": 0.1, "loss": "log_loss", "class_weight": {0: 2}}),
        ("Perceptron", WINE, {}),
    ],
)
def test_the_sgd_family_takes_scikit_learns_steps(name, data, options):
    ours, theirs = both(name, data, {"random_state": 3, **options})
    agree(ours, theirs, "coef_ intercept_ n_iter_ t_")
    if hasattr(theirs, "predict_proba"):
        close(ours.predict_proba(data[0]), theirs.predict_proba(data[0]))


@pytest.mark.parametrize(("data", "average"), [(WINE, False), (CANCER, True)])
def test_partial_fit_carries_on(data, average):
    (X, y), options = data, {"random_state": 0, "alpha": 0.1, "average": average}
    options["fit_intercept"] = not average  # scikit-learn's forgets it between averaged calls
    pair = models.SGDClassifier(**options), sklearn.linear_model.SGDClassifier(**options)
    for model in pair:
        for start in range(3):
            model.partial_fit(X[start::3], y[start::3], classes=np.unique(y))
    agree(*pair, "coef_ intercept_ t_")
    with pytest.raises(ValueError, match="classes"):
        pair[0].partial_fit(X, y + 1)


def test_an_average_over_several_calls_is_that_over_one():
    (X, y), model = WINE, models.SGDClassifier(shuffle=False, alpha=0.1, average=True, **BRIEF)
    whole = clone(model).fit(X, y)
    for _ in range(BRIEF["max_iter"]):
        model.partial_fit(X, y, classes=[0, 1, 2])
    agree(model, whole, "coef_ intercept_")


@pytest.mark.parametrize("model", [models.Ridge(tol=1e-10), models.Lasso(0.01, tol=1e-10)], ids=str)
def test_large_sparse_input_equals_dense(model):
    X = scipy.sparse.random(1100, 60, 0.1, "csc", random_state=0)
    y = X @ np.arange(60.0)
    agree(clone(model).fit(X, y), clone(model).fit(X.toarray(), y), "coef_ intercept_")


def test_a_warm_start_saves_steps():
    model = models.LogisticRegression(warm_start=True)
    cold = model.fit(*CANCER).n_iter_[0]
    assert model.set_params(alpha=1.1).fit(*CANCER).n_iter_[0] < cold


@pytest.mark.native_only
def test_a_grid_search_over_a_pipeline_compiles_nothing_new():
    pipeline = make_pipeline(StandardScaler(), models.ElasticNet()).fit(*DIABETES)
    grid = {"elasticnet__alpha": [0.1, 1, np.float64(3)], "elasticnet__l1_ratio": [0, 0.5, 1]}
    with compilations() as seen:
        search = GridSearchCV(pipeline, grid, cv=KFold(3)).fit(*DIABETES)
    assert not seen
    assert search.best_score_ > 0.4


def test_the_general_estimators_are_the_librarys_fits():
    (X, y), penalty = DIABETES, jr.group_lasso(np.arange(10) // 2)
    model = clone(models.RegularizedRegressor("poisson", penalty, alpha=5)).fit(X, y)
    close(model.predict(X), jr.fit(X, y, "poisson", 5 * penalty).predict(X))
    model = models.RegularizedClassifier(alpha=1 / len(WINE[1])).fit(*WINE)
    agree(
        model,
        sklearn.linear_model.LogisticRegression(solver="newton-cg", **TIGHT).fit(*WINE),
        "coef_",
    )


@pytest.mark.parametrize(
    "model",
    [
        models.SVC(probability=True),
        models.LinearSVC(multi_class="crammer_singer"),
        models.LinearSVC(intercept_scaling=10),
        models.SGDClassifier(learning_rate="pa1"),
        models.LogisticRegressionCV(use_legacy_attributes=True),
    ],
    ids=str,
)
def test_what_is_not_honoured_is_refused(model):
    with pytest.raises(ValueError, match=str(model).split("(")[1].split("=")[0]):
        model.fit(*CANCER)


def test_a_spent_budget_gives_scikit_learns_warning():
    with pytest.warns(sklearn.exceptions.ConvergenceWarning, match="raise max_iter or tol"):
        models.LogisticRegression(max_iter=1).fit(*CANCER)


@pytest.mark.parametrize("kind", [models.LinearSVC, models.LogisticRegression])
def test_no_steps_leave_the_zero_model(kind):
    with pytest.warns(sklearn.exceptions.ConvergenceWarning, match="max_iter"):
        model = kind(max_iter=0).fit(*WINE)
    assert model.n_iter_ == 0
    close(model.decision_function(WINE[0]), np.zeros((len(WINE[1]), 3)))


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("data", [WINE, CANCER], ids=["three", "two"])
def test_logistic_regression_takes_a_class_of_no_weight(data, fit_intercept, dtype):
    (X, y), options = data, {"class_weight": {1: 0}, "fit_intercept": fit_intercept}
    ours = models.LogisticRegression(**options).fit(X.astype(dtype), y)
    theirs = sklearn.linear_model.LogisticRegression(**options, **TIGHT).fit(X, y)
    close(ours.predict_proba(X), theirs.predict_proba(X), 5e-3)


@pytest.mark.parametrize("kind", [models.LinearSVC, models.SVC, models.RegularizedClassifier])
def test_a_class_of_no_weight_leaves_the_others_to_be_learnt(kind):
    (X, y), kept = WINE, WINE[1] != 1
    predicted = kind(class_weight={1: 0}).fit(X, y).predict(X)
    np.testing.assert_array_equal(predicted[kept], y[kept])
    assert kind is models.LinearSVC or 1 not in predicted  # which scores it −1 everywhere


@pytest.mark.filterwarnings("ignore:The least populated class")
def test_cross_validation_takes_a_class_of_one_row():
    X, y = WINE[0], np.r_[3, WINE[1][1:]]
    model = models.LogisticRegressionCV(alphas=[1.0], scoring="neg_log_loss", tol=1e-9).fit(X, y)
    assert np.isfinite(model.scores_).all()
    agree(model, sklearn.linear_model.LogisticRegression(**TIGHT).fit(X, y), "coef_", 1e-4)


def test_an_infinite_c_is_the_hard_margin():
    agree(*both("SVC", WINE, {"C": np.inf, "kernel": "linear", "tol": 1e-8}), "coef_", 1e-4)
    with pytest.warns(sklearn.exceptions.ConvergenceWarning) as caught:
        model = models.SVC(C=np.inf, kernel="linear").fit(CANCER[0][:, :2], CANCER[1])
    assert "separates" in str(caught[-1].message)
    assert model.fit_status_ == 1


def test_a_kernel_may_read_text():
    def shared_letters(some, others):
        return np.array([[len(set(a) & set(b)) for b in others] for a in some])

    words = ["ab", "abc", "b", "xy", "yz", "cz"], [0, 0, 0, 1, 1, 1]
    ours, theirs = both("SVC", words, {"kernel": shared_letters, "tol": 1e-9})
    close(ours.decision_function(["a", "zx"]), theirs.decision_function(["a", "zx"]), 1e-6)


def test_svc_on_sparse_rows_has_sparse_attributes():
    data = scipy.sparse.csr_array(WINE[0]), WINE[1]
    ours, theirs = both("SVC", data, {"kernel": "linear", "tol": 1e-10})
    close(ours.coef_.toarray(), theirs.coef_.toarray(), 1e-4)
    close(ours.dual_coef_.toarray(), theirs.dual_coef_.toarray(), 1e-4)


def test_ridge_without_a_penalty_has_the_least_norm_under_any_solver():
    X, y = DIABETES[0][:6], DIABETES[1][:6]
    model = models.Ridge(0, fit_intercept=False, solver="lsqr").fit(X, y)
    close(model.coef_, np.linalg.pinv(X) @ y)
