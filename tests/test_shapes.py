"""Wide, sparse, many-target and float32 data."""

import jax
import numpy as np
import pytest
import scipy.sparse
import scipy.special
from jax.experimental.sparse import BCOO
from sklearn.linear_model import LogisticRegression, lasso_path
from support import N, close, compilations, normal_equations, problem

import jaxreg as jr


def assert_lasso_kkt(X, y, fit, lam):
    pull = X.T @ (y - fit.predict(X)) / len(y) / lam
    np.testing.assert_allclose(pull[fit.coef != 0], np.sign(fit.coef[fit.coef != 0]), atol=1e-5)
    assert np.abs(pull).max() <= 1 + 1e-5


@pytest.mark.parametrize("method", ["auto", "products"])
def test_a_wide_path_matches_scikit_learn_with_few_compilations(method):
    X, y = problem(n=100, p=1500)
    with compilations() as seen:
        path = jr.path(X, y, lams=30, method=method)
        jr.path(X, y, lams=7, method=method)
    programs = sum("_descend" in str(details) for details in seen)
    assert programs == 1 if method == "products" else programs <= 1  # for every λ and support
    _, coef, _ = lasso_path(
        X - X.mean(0), y - y.mean(), alphas=path.lams, tol=1e-12, max_iter=10**5
    )
    close(path.coef, coef.T, 1e-6)
    assert_lasso_kkt(X, y, jr.fit(X, y, penalty=1e-4 * jr.l1()), 1e-4)  # from cold, to saturation


@pytest.mark.parametrize("store", [np.asarray, scipy.sparse.csc_array])
@pytest.mark.parametrize("loss", ["squared", "logistic"])
def test_screened_paths_meet_the_conditions_on_every_feature(store, loss):
    rng = np.random.default_rng(1)
    X = rng.normal(size=(80, 4100)) * (rng.random((80, 4100)) < 0.3)
    y = X[:, -6:].sum(1) + rng.normal(size=80)
    y = y if loss == "squared" else 1.0 * (y > 0)
    weights, lower = np.ones(4100), np.where(np.arange(4100) % 2, 0, -np.inf)
    weights[3000], lower[3500] = 0, 0.25  # these two are never 0, however weak
    penalty, folds = jr.l1(weights) + jr.box(lower), np.arange(80) % 3
    lams = np.r_[np.geomspace(0.5, 0.05, 9), 0.004]  # the last step outruns any screening
    cv = jr.cross_validate(store(X), y, loss, penalty, lams, folds, score="squared_error")
    mean = (lambda z: z) if loss == "squared" else scipy.special.expit
    for lam, coef, intercept in zip(lams, cv.path.coef, cv.path.intercept, strict=True):
        pull = X.T @ (y - mean(X @ coef + intercept)) / len(y) / lam
        inside = (coef != 0) & (coef > lower)
        np.testing.assert_allclose(pull[inside], (weights * np.sign(coef))[inside], atol=1e-5)
        assert np.all(coef >= lower)
        assert np.all(np.where(coef > lower, np.abs(pull), pull) <= weights + 1e-5)
    alone = jr.fit(X[folds > 0], y[folds > 0], loss, lams[-1] * penalty)
    error = np.mean((y - mean(alone.linear_predictor(X)))[folds == 0] ** 2)
    assert cv.scores[0, -1] == pytest.approx(error, rel=1e-5)


def test_a_sparse_support_too_large_to_factor():
    rng = np.random.default_rng(3)
    X = scipy.sparse.random_array((6000, 5003), density=2e-3, random_state=rng, format="csc")
    y = X @ rng.normal(size=5003) + rng.normal(size=6000)
    fit = jr.fit(X, y, penalty=2e-5 * jr.l1())
    assert (fit.coef != 0).sum() > 4096
    assert fit.steps < 60
    assert_lasso_kkt(X, y, fit, 2e-5)


def test_a_tall_path_that_cores_share_is_whole_and_in_order(monkeypatch):
    monkeypatch.setattr("jaxreg._core.workers._cores", lambda: 3)
    X, y = problem("logistic", n=9000, p=30)
    lams, folds = (
        np.random.default_rng(4).permutation(np.geomspace(1, 1e-4, 61)),
        np.arange(9000) % 3,
    )
    cv = jr.cross_validate(X, y, "logistic", jr.l1(), lams, folds, score="squared_error")
    for lam, coef, intercept in zip(lams, cv.path.coef, cv.path.intercept, strict=True):
        pull = X.T @ (y - scipy.special.expit(X @ coef + intercept)) / len(y) / lam
        close(pull, np.where(coef == 0, pull.clip(-1, 1), np.sign(coef)), 1e-5)
    for k in np.argsort(lams)[::15]:
        alone = jr.fit(X[folds > 0], y[folds > 0], "logistic", lams[k] * jr.l1())
        error = np.mean((y - scipy.special.expit(alone.linear_predictor(X)))[folds == 0] ** 2)
        assert cv.scores[0, k] == pytest.approx(error, rel=1e-6)


def test_a_working_set_grows_to_all_the_features():
    X, y = problem(n=30, p=2100)
    lams = np.array([1.0, 1e-3])
    path = jr.path(X, y, penalty=jr.elastic_net(1e-3), lams=lams)
    assert (path.coef[0] != 0).sum() > 1000
    for lam, coef, intercept in zip(lams, path.coef, path.intercept, strict=True):
        pull = X.T @ (y - X @ coef - intercept) / len(y) / lam - 0.999 * coef
        close(pull, np.where(coef == 0, pull.clip(-1e-3, 1e-3), 1e-3 * np.sign(coef)), 1e-4)


@pytest.mark.parametrize("jitter", [0, 1e-13, 1e-9, 1e-7, 1e-6, 1e-5, 1e-3])
def test_ridge_scores_where_eigenvalues_nearly_coincide(jitter):
    rng = np.random.default_rng(2)
    train = np.linalg.qr(rng.normal(size=(40, 8)))[0] * (1 + jitter * np.arange(8))
    X = np.r_[train, rng.normal(size=(20, 8)) / 6]
    y, lams = X @ rng.normal(size=8) + rng.normal(size=60) / 10, [10, 0.02, 1e-6, 0]
    split = [(np.arange(40), np.arange(40, 60))] * 2
    cv = jr.cross_validate(X, y, penalty=jr.l2(), lams=lams, folds=split, fit_intercept=False)
    coefs = [
        np.linalg.solve(train.T @ train + 40 * lam * np.eye(8), train.T @ y[:40]) for lam in lams
    ]
    np.testing.assert_allclose(
        cv.mean, np.mean((y[40:] - coefs @ X[40:].T) ** 2, axis=1), rtol=1e-9
    )


def test_a_matrix_too_wide_for_any_gram():
    X, y = problem(n=20, p=200_000)  # its Gram matrix would take 320 GB
    assert_lasso_kkt(X, y, jr.fit(X, y, penalty=0.3 * jr.l1()), 0.3)
    centred = X - X.mean(0)
    wanted = centred.T @ np.linalg.solve(centred @ centred.T + 20 * 50 * np.eye(20), y - y.mean())
    close(jr.path(X, y, penalty=jr.l2(), lams=[50.0]).coef[0], wanted)


def test_wide_logistic_ridge_matches_scikit_learn():
    X, y = problem("logistic", n=40, p=3000)
    peer = LogisticRegression(solver="newton-cg", tol=1e-12).fit(X, y)  # its default is λ = 1/N
    close(jr.fit(X, y, "logistic", jr.l2() / 40).coef, peer.coef_[0], 1e-6)


def test_a_sparse_matrix_too_large_to_be_dense(rng):
    X = scipy.sparse.random_array(
        (100_000, 300_000), density=2e-6, random_state=rng, format="csr"
    )  # 240 GB
    y = X @ rng.normal(size=X.shape[1]) + 5
    assert_lasso_kkt(X, y, jr.fit(X, y, penalty=2e-5 * jr.l1()), 2e-5)


@pytest.mark.parametrize("loss", ["squared", "multinomial"])
def test_sparse_sweeps_equal_dense_ones(loss, rng):
    X, y = problem(loss, n=300, p=400)
    X[:, 1:] *= rng.random((300, 399)) < 0.1
    X[:, 0] += 1e6
    options = {
        "lams": 6,
        "lam_ratio": 0.05,
        "folds": 3,
        "standardize": True,
        "penalty": jr.elastic_net(0.9),
    }
    dense, sparse = (
        jr.cross_validate(rows, y, loss, **options) for rows in (X, scipy.sparse.coo_array(X))
    )
    close(sparse.lams, dense.lams)
    close(sparse.path.coef, dense.path.coef, 1e-6)
    close(sparse.scores, dense.scores, 1e-6)
    close(
        sparse.best.linear_predictor(scipy.sparse.csr_array(X)),
        dense.best.linear_predictor(X),
        1e-6,
    )


def test_bcoo_also_under_jit(x64):
    X, y = problem()
    X *= X > 0
    stored = BCOO.fromdense(X, nse=X.size)  # with padding

    def run(X):
        return jr.fit(X, y, penalty=0.1 * jr.l1(), standardize=True).predict(X)

    for result in (run(stored), jax.jit(run)(stored)):
        assert isinstance(result, jax.Array)
        close(result, run(X))


@pytest.mark.parametrize("n_targets", [N, N + 22])
def test_as_many_targets_as_rows_and_more(n_targets, rng):
    X, _ = problem()
    Y = X[:, :3] @ rng.normal(size=(3, n_targets)) + rng.normal(size=(N, n_targets))
    lone = [jr.fit(X, y, penalty=0.1 * jr.l1()) for y in Y.T]
    for fit in (jr.fit(X, Y, penalty=0.1 * jr.l1()), jr.path(X, Y, lams=[0.1])[0]):
        close(fit.coef, np.transpose([each.coef for each in lone]))
        close(fit.intercept, [each.intercept for each in lone])
        assert fit.converged.shape == (n_targets,)


def test_each_target_may_have_its_own_weights_and_offset(rng):
    X, y = problem("poisson")
    Y, factors, offset = np.c_[y, y[::-1]], rng.uniform(0.1, 3, (6, 2)), rng.normal(size=(N, 2)) / 4
    for loss in ("poisson", "squared"):
        path = jr.path(X, Y, loss, jr.l1(factors), [0.05], offset=offset)
        for t in range(2):
            close(
                path.coef[0, :, t],
                jr.fit(X, Y[:, t], loss, 0.05 * jr.l1(factors[:, t]), offset=offset[:, t]).coef,
                1e-6,
            )


@pytest.mark.parametrize("kind", ["tall", "wide", "ill-conditioned"])
def test_ridge_sweeps_match_the_closed_form(kind):
    X, y = problem(p=90 if kind == "wide" else 6)
    X = X * 10.0 ** np.arange(-4, 8, 2) if kind == "ill-conditioned" else X
    Y, lams, folds = np.c_[y, y**2], [10, 0.1, 1e-4], np.arange(N) % 3
    cv = jr.cross_validate(X, Y, penalty=2 * jr.l2(), lams=lams, folds=folds)
    for i, lam in enumerate(lams):
        coef, intercept = normal_equations(X, Y, 2 * lam)
        close(cv.path[i].predict(X), X @ coef + intercept)
        coef, intercept = normal_equations(X[folds != 1], Y[folds != 1], 2 * lam)
        close(cv.scores[1, i], np.mean((X @ coef + intercept - Y)[folds == 1] ** 2, axis=0))
    assert kind == "ill-conditioned" or not cv.path.steps.any()  # no iteration was needed


@pytest.mark.parametrize(
    ("loss", "penalty"),
    [("squared", jr.l1()), ("squared", jr.l2()), ("logistic", jr.l1())],
    ids=str,
)
def test_float32_stays_float32_and_right_under_large_means(loss, penalty):
    X, y = problem(loss, n=3000)
    X, y = np.float32(X + 2e4), np.float32(y)
    options = {"lams": np.geomspace(0.1, 1e-3, 5), "folds": 3, "standardize": True}
    single, double = (
        jr.cross_validate(rows, y, loss, penalty, **options) for rows in (X, X.astype(float))
    )
    assert single.path.coef.dtype == single.mean.dtype == single.best.intercept.dtype == np.float32
    close(single.path.coef, double.path.coef, 1e-4)
    close(single.scores, double.scores, 1e-5)


@pytest.mark.parametrize(
    ("loss", "penalty"), [("squared", jr.l1()), ("squared", jr.l2()), ("huber", jr.l1())], ids=str
)
def test_a_small_memory_budget_gives_the_same_result(loss, penalty, rng):
    X, y = problem(n=3000)
    Y = y[:, None] + rng.normal(size=(3000, 9))

    def run(memory):
        return jr.cross_validate(
            X, Y, loss, penalty, 30, 3, score="absolute_error", memory=memory, tol=1e-8
        )

    roomy, tight = run(None), run(400_000)
    close(tight.scores, roomy.scores, 1e-6)
    close(tight.path.coef, roomy.path.coef, 1e-6)
