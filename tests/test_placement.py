"""Where a job runs on a machine with an accelerator, which the CPU stands in for."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from support import close, compilations, log_cosh, problem

import jaxreg as jr
from jaxreg._core import xla
from jaxreg._core.workers import Workers
from jaxreg._data.dataset import read_dataset
from jaxreg._data.folds import everything
from jaxreg._linear.placement import Place, Work, quickest_place
from jaxreg._linear.problem import Settings, make_job

X, Y = problem()
SWEEP = {"lams": np.geomspace(2, 0.01, 7), "folds": 3}


def work_of(rows, features, targets=1, by_moments=False, splits=11, n_lams=100):
    X = np.broadcast_to(np.float32(1), (rows, features))
    data = read_dataset(X, np.ones((rows, targets), "f"), "squared", None, None)
    splits = [everything(data)] * splits
    job = make_job(data, [jr.l1()], Settings(), Workers(), splits=splits, n_lams=n_lams)
    return Work.of(job, by_moments, is_ridge=False, is_on_device=False)


@pytest.mark.parametrize(
    ("size", "cores", "first", "later"),
    [
        ({"rows": 100, "features": 10}, 16, Place.HOST, Place.HOST),
        ({"rows": 20_000, "features": 200}, 2, Place.HOST, Place.DEVICE),
        ({"rows": 20_000, "features": 200}, 16, Place.HOST, Place.HOST),
        ({"rows": 10**6, "features": 500}, 16, Place.DEVICE, Place.DEVICE),
        ({"rows": 10**6, "features": 500, "splits": 1, "n_lams": 1}, 16, Place.HOST, Place.DEVICE),
        ({"rows": 20_000, "features": 500, "by_moments": True}, 16, Place.HOST, Place.HOST),
        (
            {"rows": 4 * 10**6, "features": 1000, "by_moments": True},
            16,
            Place.MOMENTS_ON_DEVICE,
            Place.MOMENTS_ON_DEVICE,
        ),
        (
            {"rows": 1000, "features": 200, "targets": 50_000, "by_moments": True},
            16,
            Place.DEVICE,
            Place.DEVICE,
        ),
    ],
)
def test_the_rule_counts_compilation_only_once(size, cores, first, later):
    work = work_of(**size)
    assert quickest_place(work, cores) is first
    assert quickest_place(work, cores, compiled=frozenset({first, Place.DEVICE})) is later


@pytest.fixture
def accelerator(monkeypatch):
    """A list that gains an entry whenever the device is asked what it is, which starts XLA."""
    asked = []
    monkeypatch.setattr(xla, "may_have_accelerator", lambda: True)
    monkeypatch.setattr(xla, "is_cpu", lambda *_: bool(asked.append(1)))
    monkeypatch.setattr(xla, "compiled", set())
    return asked


def test_a_small_job_leaves_the_accelerator_alone(accelerator):
    with compilations() as seen:
        results = (
            jr.cross_validate(X, Y),
            jr.fit(X, Y > 2, "logistic", 0.01 * jr.l1()),
            jr.ridge(X, Y, 1),
            jr.path(X, Y, penalty=jr.l2(), kernel="rbf"),
        )
    assert {result.engine for result in results} == {"native"}
    assert not seen
    assert not accelerator


def test_jax_arrays_come_back_from_the_native_engine(accelerator, x64):
    cv = jr.cross_validate(jnp.asarray(X), jnp.asarray(Y), **SWEEP)
    assert cv.engine == "native"
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(cv))
    close(cv.scores, jr.cross_validate(X, Y, **SWEEP).scores, 1e-12)


@pytest.mark.parametrize("hold", [np.asarray, jnp.asarray])
@pytest.mark.parametrize("penalty", [jr.l1(), jr.l2()], ids=repr)
def test_tall_data_has_its_moments_formed_on_the_device(
    accelerator, monkeypatch, x64, penalty, hold
):
    wanted = jr.cross_validate(X, Y, penalty=penalty, **SWEEP)
    monkeypatch.setattr(Work, "of", lambda *_, **__: Work(1e6, 0, 4, 7, 0, False))
    cv = jr.cross_validate(hold(X), Y, penalty=penalty, **SWEEP)
    assert cv.engine == "native"
    assert {place for place, _ in xla.compiled} == {Place.MOMENTS_ON_DEVICE}
    close(cv.scores, wanted.scores, 1e-9)
    close(cv.path.coef, wanted.path.coef, 1e-9)


def test_a_large_job_goes_to_the_device_and_a_middling_one_once_it_is_compiled(
    accelerator, monkeypatch
):
    def solve(seconds):
        monkeypatch.setattr(Work, "of", lambda *_, **__: Work(0, seconds, 1, 7, 0, False))
        return jr.cross_validate(X, Y, **SWEEP)

    first, large, again = solve(5), solve(500), solve(5)
    assert [cv.engine for cv in (first, large, again)] == ["native", "jax", "jax"]
    close(large.scores, first.scores, 1e-6)
    close(large.path.coef, first.path.coef, 1e-6)
    assert jr.cross_validate(X, Y, method="coordinates", **SWEEP).engine == "native"


def test_a_result_names_its_engine_and_keeps_it_in_a_file(tmp_path):
    native, products = (jr.path(X, Y, lams=SWEEP["lams"], method=m) for m in ("auto", "products"))
    assert (native.engine, native[0].engine, products.engine) == ("native", "native", "jax")
    assert jax.tree.structure(native) == jax.tree.structure(products)
    jr.save(tmp_path / "path.npz", products)
    assert jr.load(tmp_path / "path.npz").engine == "jax"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda **how: jr.fit(X, Y, solver=jr.LBFGS(), **how), "run a solver"),
        (
            lambda **how: jr.fit(X, Y, penalty=jr.custom_constraint(jnp.sign, convex=False), **how),
            "nonconvex prox",
        ),
        (
            lambda **how: jax.eval_shape(lambda y: jr.cross_validate(X, y, **SWEEP, **how), Y),
            "traced with folds",
        ),
        (
            lambda **how: jax.eval_shape(lambda y: jr.fit(X, y, log_cosh, **how), Y),
            "one of your own",
        ),
        (
            lambda **how: jax.eval_shape(lambda y: jr.fit(scipy.sparse.csr_array(X), y, **how), Y),
            "sparse X",
        ),
    ],
)
def test_the_native_engine_is_obeyed_or_refused(call, message):
    with pytest.raises(ValueError, match=f"method='coordinates' cannot .*{message}"):
        call(method="coordinates")


def test_a_file_or_a_kernel_that_a_method_cannot_serve_is_refused(tmp_path):
    np.save(tmp_path / "X.npy", X)
    file = np.load(tmp_path / "X.npy", mmap_mode="r")
    assert jr.path(file, Y, memory=2000, method="coordinates").engine == "native"
    with pytest.raises(ValueError, match="raise memory to its 2,304 bytes"):
        jr.path(file, Y, "huber", memory=2000, method="coordinates")
    with pytest.raises(ValueError, match="serves only the squared loss"):
        jr.fit(X, Y > 2, "hinge", jr.l2(), kernel="rbf", method="products")
