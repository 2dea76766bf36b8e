"""Saved results."""

import datetime
import io
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from support import QUANTILE, P, close, least_squares, log_cosh, problem

import jaxreg as jr

STORED = Path(__file__).parent / "stored"
X, Y = problem()
LABELS = np.array(["no", "yes"])[problem("logistic")[1].astype(int)]
NAMES = ["<b>é", 1, 2.5, ("a", 1), datetime.date(2020, 1, 2), pd.Timestamp("2020-01-03")]
FRAME = pd.DataFrame(X, columns=pd.Index(NAMES, dtype=object))

RESULTS = {
    "classifier": lambda: jr.fit(FRAME, LABELS, "logistic", 0.01 * jr.l1()),
    "quantile": lambda: jr.fit(X, Y, QUANTILE, 0.1 * jr.l1()),
    "history": lambda: jr.fit(
        X, Y, penalty=jr.l2_ball(radius=1), solver=jr.ProjectedGradient(), history=True
    ),
    "kernel": lambda: jr.fit(
        scipy.sparse.csr_array(X), LABELS, "hinge", 0.1 * jr.l2(), kernel="rbf"
    ),
    "subset": lambda: jr.best_subset(X, Y, 2),
    "path": lambda: jr.path(X, Y, lams=3, resamples=jr.Bootstrap(2)),
    "cv": lambda: jr.cross_validate(
        FRAME, np.c_[Y, Y**2], penalty=jr.elastic_net, grid={"l1_ratio": [0.5, 1]}, lams=3, folds=3
    ),
}
POLICIES = pd.DataFrame(
    {
        "a": X[:, 0],
        "b": np.exp(X[:, 1]),
        "kind": LABELS,
        "band": pd.Categorical(np.arange(len(X)) % 3),
    }
)
FORMULA = (
    "bs(a, df=4) + cr(log(b), df=3, constraints='center') + C(band, contr.sum) + kind:poly(a, 2)"
)
OWN_FORMULA = "scale(a.abs()) + band"
RIDGE = 0.1 * jr.l2()
ENCODED = {
    "categories": lambda: jr.fit(POLICIES, Y, penalty=RIDGE),
    "formula": lambda: jr.fit(POLICIES, Y, penalty=RIDGE, formula=FORMULA),
    "code": lambda: jr.fit(POLICIES, Y, penalty=RIDGE, formula=OWN_FORMULA),
    "relaxed": lambda: jr.cross_validate(POLICIES, Y, lams=3, folds=3, relax=[0, 1], keep=True),
    "cox": lambda: jr.fit(POLICIES, jr.survival(np.exp(Y), X[:, 2] > 0), "cox", RIDGE),
    "inference": lambda: jr.inference(POLICIES, Y, "squared", robust="HC0"),
}
SMALL = least_squares, jnp.zeros(P), (X, Y)
OTHERS = {
    "loo": lambda: jr.loo(POLICIES, Y, penalty=jr.l2(), lams=[0.1, 1]),
    "criteria": lambda: jr.information_criteria(POLICIES, Y, penalty=jr.l2(), lams=[0.1, 1]),
    "curves": lambda: jr.survival_curves(ENCODED["cox"](), POLICIES, jr.survival(np.exp(Y), Y > 2)),
    "counts": lambda: jr.fit(X, np.abs(Y), jr.losses.NegativeBinomial(3.0)),
    "no path": lambda: jr.cross_validate(POLICIES, Y, lams=3, folds=3, keep_path=False),
    "solution": pytest.param(
        lambda: jr.minimize(
            lambda w, data: (least_squares(w, data), {"size": w @ w}),
            *SMALL[1:],
            solver=jr.SGD(0.01, epochs=2, key=jax.random.key(0)),
            tol=0,
            has_aux=True,
            history=True,
            monitor=jnp.sum,
        ),
        marks=pytest.mark.slow,
    ),
    "minimize_cv": pytest.param(
        lambda: jr.minimize_cv(*SMALL, penalty=jr.l2(), lams=[0.1, 1], folds=2),
        marks=pytest.mark.slow,
    ),
}


def stored(result):
    jr.save(file := io.BytesIO(), result)
    return io.BytesIO(file.getvalue())


@pytest.mark.parametrize("kind", RESULTS)
def test_a_result_comes_back_whole(kind, tmp_path):
    result = RESULTS[kind]()
    jr.save(tmp_path / "result", result)
    loaded = jr.load(tmp_path / "result")
    assert [file.name for file in tmp_path.iterdir()] == ["result"]
    assert (type(loaded), repr(loaded)) == (type(result), repr(result))
    for new, old in zip(jax.tree.leaves(loaded), jax.tree.leaves(result), strict=True):
        np.testing.assert_array_equal(new, old, strict=True)
    new, old = (getattr(each, "best", each) for each in (loaded, result))
    assert new.feature_names == old.feature_names
    np.testing.assert_array_equal(new.predict(X), old.predict(X), strict=True)


@pytest.mark.parametrize("kind", RESULTS)
def test_files_of_version_1_always_load(kind):
    """Never write these files again: they stand for the ones that users hold."""
    loaded, fresh = jr.load(STORED / f"version-1-{kind}.npz"), RESULTS[kind]()
    assert type(loaded) is type(fresh)
    assert np.all(loaded.converged)
    if kind == "cv":
        close(loaded.to_xarray()["scores"], fresh.scores, 1e-6)
        loaded, fresh = loaded.best, fresh.best
    assert (loaded.feature_names, repr(loaded.loss)) == (fresh.feature_names, repr(fresh.loss))
    np.testing.assert_array_equal(loaded.classes, fresh.classes)
    close(loaded.linear_predictor(X), fresh.linear_predictor(X), 1e-6)


@pytest.mark.parametrize("make", [*ENCODED.values(), *OTHERS.values()], ids=[*ENCODED, *OTHERS])
def test_every_kind_of_result_comes_back_whole(make):
    result = make()
    loaded = jr.load(stored(result), formula=OWN_FORMULA)
    assert jax.tree.structure(loaded) == jax.tree.structure(result)
    for pair in zip(jax.tree.leaves(loaded), jax.tree.leaves(result), strict=True):
        is_key = hasattr(pair[1], "dtype") and jnp.issubdtype(pair[1].dtype, jax.dtypes.prng_key)
        np.testing.assert_array_equal(*(map(jax.random.key_data, pair) if is_key else pair))


@pytest.mark.parametrize("kind", ENCODED)
def test_files_of_version_2_always_load(kind):
    """Never write these files again either."""
    formula = OWN_FORMULA if kind == "code" else None
    loaded, fresh = jr.load(STORED / f"version-2-{kind}.npz", formula=formula), ENCODED[kind]()
    assert type(loaded) is type(fresh)
    # A lasso may share an effect between a category's two levels in any way, so counts can differ.
    tables = (each.to_frame().drop(columns="nonzero", errors="ignore") for each in (loaded, fresh))
    pd.testing.assert_frame_equal(*tables, rtol=1e-5)
    if kind != "inference":
        close(loaded.predict(POLICIES[5:9]), fresh.predict(POLICIES)[5:9], 1e-6)
    if kind == "relaxed":
        close(loaded.held_out, fresh.held_out, 1e-6)


def test_code_is_not_stored_but_given_again():
    fit = jr.fit(X, Y, log_cosh, 0.1 * jr.l1())
    loaded = jr.load(stored(jr.load(stored(fit))))
    np.testing.assert_array_equal(loaded.predict(X), fit.predict(X))
    with pytest.raises(ValueError, match="pass loss=log_cosh"):
        loaded.loss(1.0, 1.0)
    assert jr.load(stored(fit), loss=log_cosh).loss(1.0, 1.0) == 0

    def square(A, B):
        return (A @ B.T) ** 2

    machine = jr.fit(X, Y, penalty=jr.l2(), kernel=square)
    with pytest.raises(ValueError, match="pass kernel=square"):
        jr.load(stored(machine))
    close(jr.load(stored(machine), kernel=square).predict(X), machine.predict(X), 1e-15)


def archive(**arrays):
    np.savez(file := io.BytesIO(), **arrays)
    return file.getvalue()


def header(**entries):
    return np.frombuffer(json.dumps(entries).encode(), np.uint8)


WHOLE = (STORED / "version-1-path.npz").read_bytes()


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "truncated"),
        (b"a,b\n1,2\n", "not a .npz file"),
        (WHOLE[:-30], "truncated"),
        (WHOLE[:200] + bytes(9) + WHOLE[209:], "damaged"),
        (archive(coef=Y), "not a result of jaxreg"),
        (archive(jaxreg=header(version=1, result=None), a=np.array([None])), "allow_pickle"),
        (archive(jaxreg=header(version=1, result={"array": "a"})), "damaged result"),
        (archive(jaxreg=header(version=4)), "version 4, newer than 3; upgrade"),
    ],
    ids=["empty", "text", "cut", "changed", "foreign", "pickle", "partial", "newer"],
)
def test_a_bad_file_gets_a_clear_error(tmp_path, contents, message):
    (tmp_path / "bad.npz").write_bytes(contents)
    with pytest.raises(ValueError, match=f"bad.npz.*{message}"):
        jr.load(tmp_path / "bad.npz")


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def fill_the_disk(file, **arrays):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    file, fit = tmp_path / "old.npz", jr.ridge(X, Y, 1.0)
    file.write_bytes(WHOLE)
    with pytest.raises(TypeError, match="takes a Fit, Path or CrossValidation"):
        jr.save(file, fit.coef)
    with pytest.raises(TypeError, match="feature_names.0 holds a range"):
        jr.save(file, fit._replace(feature_names=(range(2),)))
    monkeypatch.setattr(np, "savez", fill_the_disk)
    with pytest.raises(OSError, match="No space.*old.npz"):
        jr.save(file, fit)
    assert (list(tmp_path.iterdir()), file.read_bytes()) == ([file], WHOLE)


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666])
def test_saving_over_a_file_keeps_its_mode(tmp_path, mode):
    (file := tmp_path / "fit.npz").touch()
    file.chmod(mode)
    before = file.stat().st_mode
    jr.save(file, jr.ridge(X, Y, 1.0))
    assert file.stat().st_mode == before
