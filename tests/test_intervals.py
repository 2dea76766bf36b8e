"""Inference under a penalty, and intervals for predictions."""

import io

import jax
import numpy as np
import pytest
import scipy.sparse
import scipy.special
import scipy.stats
import statsmodels.api as sm
from additive import draw
from support import close, compilations

import jaxreg as jr

RNG = np.random.default_rng(0)
X = RNG.normal(size=(120, 5)) + np.array([0, 0, 30, 0, 0])
Z = (X - X.mean(axis=0)) @ [0.6, -0.4, 0.3, 0, 0]
DRAWS = {
    "squared": lambda rng, z: z + rng.normal(size=z.shape),
    "logistic": lambda rng, z: 1 * (rng.random(z.shape) < scipy.special.expit(z)),
    "poisson": lambda rng, z: rng.poisson(np.exp(z)),
    "gamma": lambda rng, z: rng.gamma(3, np.exp(z) / 3),
    "negative_binomial": lambda rng, z: rng.poisson(rng.gamma(4, np.exp(z) / 4)),
}
MEANS = {"squared": np.asarray, "logistic": scipy.special.expit}
Y = DRAWS["squared"](RNG, Z)


def coverage(ends, truth):
    return np.mean((ends[0] <= truth) & (truth <= ends[1]))


@pytest.mark.parametrize("standardize", [False, True])
def test_a_quadratic_penalty_gives_the_posterior(standardize):
    D = np.diff(np.eye(5), axis=0)
    penalty = 0.3 * jr.tikhonov(D.T @ D) + jr.on(0.1 * jr.l2(), columns=[0])
    penalty += jr.compose(0.2 * jr.l2(), D[:2])
    wide = X * [1, 2, 3, 4, 5]
    result = jr.inference(wide, Y, penalty=penalty, standardize=standardize)
    scale = wide.std(axis=0) if standardize else np.ones(5)
    P = (0.3 * D.T @ D + np.diag([0.1, 0, 0, 0, 0]) + 0.2 * D[:2].T @ D[:2]) * np.outer(
        scale, scale
    )
    A = sm.add_constant(wide)
    inverse = np.linalg.inv(A.T @ A + 120 * np.pad(P, (1, 0)))
    estimates = inverse @ A.T @ Y
    edf = np.diag(inverse @ A.T @ A)
    variance = np.sum((Y - A @ estimates) ** 2) / (120 - edf.sum())
    assert result.method == "bayesian"
    close(result.to_frame(intercept=True)["coef"], estimates, 1e-7)
    close(result.covariance, variance * inverse, 1e-7)
    close(list(result.edf.values()), edf[1:], 1e-8)
    assert result.df == pytest.approx(120 - edf.sum())


def test_the_posterior_of_many_classes_is_that_of_their_differences():
    labels = np.digitize(Y, [-0.5, 0.5])
    centred = X[:, :2]
    result = jr.inference(
        centred, labels, "multinomial", penalty=0.1 * jr.l2(), fit_intercept=False
    )
    chances = result.fit.predict_proba(centred)
    curvatures = chances[:, :, None] * (np.eye(3) - chances[:, None])
    hessian = np.einsum("ij,ik,iab->jakb", centred, centred, curvatures).reshape(6, 6)
    against_first = np.kron(np.eye(2), [[-1, 1, 0], [-1, 0, 1]])
    wanted = against_first @ np.linalg.inv(hessian + 12 * np.eye(6)) @ against_first.T
    close(result.covariance, wanted, 1e-8)
    close(result.coef.ravel(), against_first @ result.fit.coef.ravel(), 1e-12)

    lower, upper = result.interval(centred[:3])
    draws = np.random.default_rng(0).multivariate_normal(result.coef.ravel(), wanted, 20_000)
    z = np.pad(centred[:3] @ draws.reshape(-1, 2, 2), [(0, 0), (0, 0), (1, 0)])
    ends = np.quantile(scipy.special.softmax(z, axis=2), [0.025, 0.975], axis=0)
    assert np.array([lower, upper]) == pytest.approx(ends, abs=0.005)


def test_a_penalty_of_no_strength_is_none():
    result = jr.inference(X, Y, penalty=0 * jr.l1() + 0 * jr.mcp())
    assert result.method == "plain"
    close(result.se, sm.OLS(Y, sm.add_constant(X)).fit().bse[1:], 1e-9)


def test_intervals_agree_with_statsmodels():
    A = sm.add_constant(X)
    weights = np.linspace(0.5, 2, 120)
    frame = sm.WLS(Y, A, weights).fit().get_prediction(A, weights=weights).summary_frame(0.1)
    result = jr.inference(X, Y, sample_weight=weights, weighting="precision", level=0.9)
    close(result.interval(X), frame[["mean_ci_lower", "mean_ci_upper"]].T, 1e-9)
    ends = result.interval(scipy.sparse.csr_array(X), "prediction", sample_weight=weights)
    close(ends, frame[["obs_ci_lower", "obs_ci_upper"]].T, 1e-9)
    offset = np.log(weights)
    for loss, family in {"poisson": sm.families.Poisson, "logistic": sm.families.Binomial}.items():
        y = DRAWS[loss](np.random.default_rng(1), Z)
        wanted = (
            sm.GLM(y, A, family(), offset=offset).fit(tol=1e-13).get_prediction(A, offset=offset)
        )
        close(
            jr.inference(X, y, loss, offset=offset).interval(X, offset=offset),
            wanted.conf_int().T,
            1e-7,
        )


def test_a_row_has_no_robust_interval_only_if_it_rests_on_one_row():
    lone = np.c_[X, np.arange(120) == 0]
    result = jr.inference(lone, Y, robust=True)
    lower, upper = result.interval(lone)
    assert np.isnan(lower[0])
    assert (lower[1:] < upper[1:]).all()


@pytest.mark.parametrize("loss", ["squared", "logistic", "poisson"])
def test_on_tall_data_the_debiased_lasso_is_nearly_the_unpenalized_fit(loss):
    rng = np.random.default_rng(0)
    tall = rng.normal(size=(3000, 6)) @ (np.eye(6) + 0.3) + 5
    y = DRAWS[loss](rng, (tall - 5) @ [0.5, -0.4, 0.05, 0, 0, 0])
    plain = jr.inference(tall, y, loss).to_frame(intercept=True)
    with compilations() as seen:
        result = jr.inference(tall, y, loss, penalty=0.03 * jr.l1())
    assert not seen
    assert result.method == "debiased"
    assert (result.fit.coef == 0).any()
    found = result.to_frame(intercept=True)
    assert (abs(found["coef"] - plain["coef"]) < 0.1 * plain["se"]).all()
    close(found["se"], plain["se"], 0.02)


def test_the_debiased_lasso_counts_repeats_and_is_stored():
    rng = np.random.default_rng(0)
    wide = rng.normal(size=(40, 60))
    y = wide[:, 0] * 2 + rng.normal(size=40)
    repeats = rng.integers(0, 3, 40)
    options = {"penalty": 0.4 * jr.l1(), "standardize": True}
    result = jr.inference(scipy.sparse.csr_array(wide), y, sample_weight=repeats, **options)
    wanted = jr.inference(wide.repeat(repeats, axis=0), y.repeat(repeats), **options)
    assert result.to_frame().to_numpy() == pytest.approx(wanted.to_frame().to_numpy(), abs=0.01)
    jr.save(file := io.BytesIO(), result)
    assert np.array_equal(
        jr.load(io.BytesIO(file.getvalue())).interval(wide), result.interval(wide)
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "rows", "lam", "size"),
    [("squared", 80, 0.2, 1.0), ("logistic", 200, 0.06, 1.2), ("poisson", 80, 0.25, 0.4)],
)
def test_debiased_intervals_cover_on_wide_data(loss, rows, lam, size):
    rng = np.random.default_rng(0)
    width = rows + 20
    truth = np.r_[size, -size, size, size / 2, np.zeros(width - 4)]
    root = np.linalg.cholesky(0.5 ** abs(np.subtract.outer(*2 * [np.arange(width)]))).T
    hits = []
    means = []
    for _ in range(50):
        wide, new = rng.normal(size=(2, rows, width)) @ root
        result = jr.inference(wide, DRAWS[loss](rng, wide @ truth), loss, penalty=lam * jr.l1())
        hits.append((result.lower <= truth) & (truth <= result.upper))
        means.append(coverage(result.interval(new), MEANS.get(loss, np.exp)(new @ truth)))
    assert 0.9 <= np.mean(hits, axis=0)[:4].mean() <= 0.98
    assert 0.9 <= np.mean(hits, axis=0)[4:].mean() <= 0.98
    assert 0.9 <= np.mean(means) <= 0.98


@pytest.mark.slow
@pytest.mark.parametrize("loss", DRAWS)
def test_the_intervals_of_an_additive_model_cover(loss):
    rng = np.random.default_rng(0)
    means = []
    new = []
    for seed in range(40):
        table, z = draw("gaussian", 300, seed)
        z = z + 2 * (loss in ("poisson", "negative_binomial"))
        y = DRAWS[loss](rng, z)
        tuning = jr.tune(table, y, loss, penalty=jr.smooth, formula="s(a) + s(b)", score="reml")
        means.append(coverage(tuning.inference.interval(table), MEANS.get(loss, np.exp)(z)))
        if loss != "logistic":
            new.append(
                coverage(tuning.inference.interval(table, "prediction"), DRAWS[loss](rng, z))
            )
    assert 0.9 <= np.mean(means) <= 0.98
    assert loss == "logistic" or 0.9 <= np.mean(new) <= 0.98


def test_a_conformal_interval_is_an_order_statistic_of_the_held_out_errors():
    targets = np.c_[Y, 10 * Y**2]
    cv = jr.cross_validate(X, targets, lams=10, keep=True, keep_path=False)
    jr.save(file := io.BytesIO(), cv)
    for lam in ("min", "1se"):
        margin = np.sort(abs(targets - cv.held_out_mean(lam)), axis=0)[109 - 1]  # ⌈121 × 0.9⌉
        predicted = cv.predict(X[:4], lam=lam)
        ends = jr.load(io.BytesIO(file.getvalue())).interval(X[:4], lam=lam)
        close(ends, [predicted - margin, predicted + margin], 1e-12)


@pytest.mark.parametrize("loss", ["squared", "poisson", "gamma"])
def test_conformal_intervals_cover_under_a_wrong_model(loss):
    rng = np.random.default_rng(0)
    shares = []
    for _ in range(20):
        rows = rng.normal(size=(500, 5))
        y = DRAWS["negative_binomial"](rng, 2 + rows[:, 0] / 2 + np.sin(3 * rows[:, 1]) / 2) + 0.5
        cv = jr.cross_validate(rows[:150], y[:150], loss, lams=10, folds=5, keep=True)
        ends = cv.interval(rows[150:], level=0.95)
        shares.append(coverage(ends, y[150:]))
        assert loss == "squared" or ends[0].min() >= 0
    assert 0.935 <= np.mean(shares) <= 0.97


def test_the_bound_on_false_selections_holds():
    rng = np.random.default_rng(0)
    false = []
    bounds = []
    for _ in range(10):
        wide = rng.normal(size=(60, 80))
        y = wide[:, :2].sum(axis=1) + rng.normal(size=60)
        path = jr.path(wide, y, lams=[0.5, 0.3, 0.15], resamples=jr.Subsample(30))
        false.append((path.selection_frequency[:, 2:] >= 0.6).sum(axis=1))
        bounds.append(path.false_selections(0.6))
    selected = np.count_nonzero(path.resamples.coef, axis=2).mean(axis=0)
    close(bounds[-1], selected**2 / (0.2 * 80), 1e-12)
    assert np.mean(false, axis=0)[-1] > 0
    assert (np.mean(false, axis=0) < np.mean(bounds, axis=0)).all()


def lasso(X=X, y=Y, loss="squared", lam=0.1, **options):
    return jr.inference(X, y, loss, penalty=lam * jr.l1(), **options)


def resampled(resamples):
    return jr.path(X, Y, lams=3, resamples=resamples)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jr.inference(X, Y, penalty=jr.elastic_net(0.5)), "under l1 \\+ l2"),
        (lambda: jr.inference(X, Y, penalty=jr.mcp()), "under mcp"),
        (lambda: jr.inference(X, Y, penalty=jr.l2() + jr.nonnegative()), "nonnegative"),
        (lambda: jr.inference(X, Y, penalty=jr.l2(), robust=True), "no robust errors under a"),
        (lambda: jr.inference(X, Y, "huber", penalty=jr.l2()), "no likelihood"),
        (lambda: jax.grad(lambda lam: lasso(lam=lam).coef[0])(0.1), "cannot run under"),
        (lambda: lasso(y=np.exp(Y), loss="gamma"), "squared, logistic or Poisson"),
        (lambda: lasso(np.c_[X, X[:, 3]]), "collinear"),
        (lambda: lasso(np.c_[X, np.full(120, 0.1)]), "'x5' is constant"),
        (lambda: lasso(X[:5], Y[:5], lam=1e-9), "penalize more"),
        (lambda: lasso().interval(X, "confidence"), "'mean' or 'prediction'"),
        (lambda: lasso(y=Y > 0, loss="logistic").interval(X, "prediction"), "use kind='mean'"),
        (lambda: jr.inference(X, Y, robust=True).interval(X, "prediction"), "about the noise"),
        (lambda: jr.inference(X, Y, offset=Z).interval(X), "fitted with an offset"),
        (lambda: jr.inference(X + 1e9, Y).interval(X + 1e9), "centre them"),
        (lambda: jr.cross_validate(X, Y, lams=3).interval(X), "keep=True"),
        (
            lambda: jr.cross_validate(X, Y, lams=3, keep=True).interval(X, level=0.999),
            "at most 0.992",
        ),
        (
            lambda: jr.cross_validate(X, Y > 0, "logistic", lams=3, keep=True).interval(X),
            "y itself",
        ),
        (lambda: resampled(jr.Bootstrap(3)).false_selections(), "Subsample"),
        (lambda: resampled(jr.Subsample(3, 0.8)).false_selections(), "at most half"),
        (lambda: resampled(jr.Subsample(3)).false_selections(0.5), "above 0.5"),
    ],
)
def test_what_would_mislead_is_refused(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
