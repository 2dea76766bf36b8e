"""Data beyond memory."""

import subprocess
import sys
import tracemalloc
from unittest import mock

import numpy as np
import pytest
import scipy.sparse
from sklearn.model_selection import LeavePOut
from support import N, P, child_environment, close, least_squares, normal_equations, problem

import jaxreg as jr
from jaxreg._backend import Job
from jaxreg._core import limits, resources
from jaxreg._data.dataset import read_dataset
from jaxreg._data.folds import read_folds
from jaxreg._designs import streamed
from jaxreg._designs.fold_moments import FoldMoments
from jaxreg._newton import steps as newton

X, Y = problem()
SMALL = 2000  # bytes, fewer than X has


def mapped(folder, X):
    np.save(folder / "X.npy", X)
    return np.load(folder / "X.npy", mmap_mode="r")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "penalty", "dtype", "order"),
    [
        ("squared", jr.l1(), np.float32, "F"),
        ("logistic", jr.l1(), np.int16, "C"),
        ("multinomial", jr.l2(), np.float64, "F"),
    ],
)
def test_a_mapped_file_gives_what_memory_does(tmp_path, monkeypatch, loss, penalty, dtype, order):
    monkeypatch.setattr(streamed, "_BLOCK", 100)
    X, y = problem(loss)
    X, y = np.asarray(10 * X + 1000, dtype, order), y.astype(dtype)
    options = {"lams": [0.1, 0.02], "folds": 3, "standardize": True, "memory": 500}
    held, read = (
        jr.cross_validate(A, y, loss, penalty, **options) for A in (X, mapped(tmp_path, X))
    )
    close(read.path.coef, held.path.coef, 1e-6)
    close(read.scores, held.scores, 1e-6)


@pytest.mark.slow
def test_a_wide_file_streams_its_working_sets(tmp_path):
    X, y = problem(p=200)
    read = jr.fit(mapped(tmp_path, X), y, penalty=0.1 * jr.l1(), memory=SMALL)
    close(read.coef, jr.fit(X, y, penalty=0.1 * jr.l1()).coef, 1e-6)


def test_the_squared_loss_reads_each_row_once_and_holds_few(tmp_path, monkeypatch):
    X, y = problem(n=40_000, p=100)
    file, read, seen = mapped(tmp_path, X), FoldMoments._read, []
    monkeypatch.setattr(FoldMoments, "_read", lambda *a: seen.append(a[1]) or read(*a))
    jr.cross_validate(file, y, lams=5, folds=3, memory=2**22)
    np.testing.assert_array_equal(np.sort(np.concatenate(seen)), np.arange(len(X)))
    tracemalloc.start()
    jr.cross_validate(file, y, lams=5, folds=3, memory=2**22)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < X.nbytes / 4


@pytest.fixture
def passes(monkeypatch):
    """A list that gains an entry for each pass over a file, which is read in uneven blocks."""
    seen, blocks = [], streamed.Streamed.blocks
    monkeypatch.setattr(streamed, "_BLOCK", 10 * P)
    monkeypatch.setattr(streamed.Streamed, "blocks", lambda self: seen.append(1) or blocks(self))
    return seen


def test_a_newton_step_takes_one_pass(tmp_path, passes):
    X, y = problem("logistic")
    options = {"sample_weight": np.arange(N) % 3, "offset": np.cos(np.arange(N))}
    fit = jr.fit(mapped(tmp_path, X), y, "logistic", 0.01 * jr.l2(), memory=SMALL, **options)
    close(fit.coef, jr.fit(X, y, "logistic", 0.01 * jr.l2(), **options).coef)
    assert fit.steps > 3
    assert len(passes) == 3 + fit.steps  # the columns' means and spreads, and the start


def test_a_step_that_is_cut_short_on_a_file_still_ends_at_the_optimum(tmp_path, passes):
    X, y = problem("logistic")
    arguments = y, "logistic", 0.01 * jr.l2()
    fit = jr.fit(mapped(tmp_path, X), *arguments, memory=SMALL, start=np.full(P, 30.0))
    close(fit.coef, jr.fit(X, *arguments).coef)
    assert 4 + fit.steps < len(passes) < 4 + 2 * fit.steps


@pytest.mark.slow
def test_folds_share_each_pass(tmp_path, passes, monkeypatch):
    monkeypatch.setattr(Job, "fitting", lambda self, entries, most: most)  # all in one batch
    X, y = problem("logistic", n=405)
    arguments = y, "logistic", jr.l2(), [0.1, 0.05], 2
    with mock.patch.object(newton, "advance", wraps=newton.advance) as steps:
        cv = jr.cross_validate(mapped(tmp_path, X), *arguments, memory=SMALL)
    close(cv.scores, jr.cross_validate(X, *arguments).scores)
    assert len(passes) == 2 + len(cv.lams) + steps.call_count


@pytest.mark.parametrize("loss", ["squared", "huber"])
def test_a_gap_in_a_file_is_named(tmp_path, loss):
    file = mapped(tmp_path, np.where(np.arange(N * P).reshape(N, P) == 20, np.nan, X))
    with pytest.raises(ValueError, match="column 2, first at row 3"):
        jr.path(file, Y, loss, memory=SMALL)


AXIS, ROWS = range(1, 10**6), np.arange(10**6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jr.path(X, Y, resamples=jr.Bootstrap(10**12)), "result of path"),
        (lambda: jr.path(X, Y, penalty=pytest.fail, grid={"a": AXIS, "b": AXIS}), "grid points"),
        (lambda: jr.path(ROWS[:, None], ROWS, lams=1, resamples=jr.Subsample(10**7)), "resamples"),
        (lambda: jr.cross_validate(X, Y, folds=LeavePOut(24)), "32,247,603,683,100 folds"),
        (lambda: jr.fit(ROWS[:, None], ROWS, "multinomial"), "1,000,000 classes"),
        (lambda: jr.fit(scipy.sparse.csr_array((N, 10**13)), Y), "coefficients"),
    ],
)
def test_an_impossible_request_is_refused_before_it_is_built(call, message):
    with pytest.raises(MemoryError, match=f"{message}.* would take .* GiB"):
        call()


def test_a_fold_for_each_row_takes_linear_memory():
    rows = ROWS[:5000]
    data = read_dataset(rows[:, None], rows % 2, "logistic", None, None)
    tracemalloc.start()
    splits = read_folds(data, rows, None, 0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1000 * len(rows)
    np.testing.assert_array_equal(splits[7].repeats, rows != 7)


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/", {"memory.max": "1000000", "cpu.max": "250000 100000"}),
        (
            "0::/pod/own",
            {"pod/memory.max": "1000000", "pod/own/memory.max": "max"}
            | {"pod/cpu.max": "max 100000", "pod/own/cpu.max": "300000 100000"},
        ),
        (
            "4:memory:/host/own\n3:cpu,cpuacct:/own\n1:name=systemd:/",
            {"memory/memory.limit_in_bytes": "1000000", "cpu/cpu.cfs_quota_us": "-1"}
            | {"cpu/cpu.cfs_period_us": "100000", "cpu/own/cpu.cfs_period_us": "100000"}
            | {"cpu/own/cpu.cfs_quota_us": "300000"},
        ),
    ],
    ids=["v2", "v2-nested", "v1"],
)
def test_the_limits_of_a_container_hold(tmp_path, monkeypatch, groups, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(limits, "_ROOT", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    for cached in "_shared_memory", "_quota":
        monkeypatch.setattr(limits, cached, getattr(limits, cached).__wrapped__)
    monkeypatch.setattr(resources, "_budget", resources._budget.__wrapped__)
    assert (limits.usable_memory(), limits.usable_cores()) == (10**6, 3)
    with pytest.raises(MemoryError, match="result of path"):
        jr.path(X, Y, lams=10**5)


def test_a_limit_of_the_process_holds(monkeypatch):
    monkeypatch.setattr("resource.getrlimit", lambda _: (2**30, -1))
    with pytest.raises(MemoryError, match="may use 1.0 GiB"):
        jr.path(X, Y, lams=10**8, memory=SMALL)
    with pytest.raises(MemoryError, match="the history would take"):
        jr.fit(X, Y, solver=jr.LBFGS(), max_steps=10**8, history=True, memory=SMALL)


def test_nothing_needs_unix(tmp_path):
    script = """
import os, sys, jax, numpy, optax, scipy.linalg, scipy.sparse
sys.modules.update(resource=None, fcntl=None, pwd=None, grp=None)
for name in "sysconf", "sched_getaffinity", "register_at_fork", "fork", "chown", "fchmod":
    vars(os).pop(name, None)
import jaxreg as jr
for _ in range(2):
    path = jr.path(numpy.eye(3), [1, 2, 4], penalty=jr.l2(), lams=[1], checkpoint="sweep")
    jr.save("path.npz", path)
"""
    subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=child_environment(), check=True
    )
    close(jr.load(tmp_path / "path.npz").coef[0], jr.ridge(np.eye(3), [1, 2, 4], 1).coef)


def test_what_cannot_fit_is_refused_with_its_size_and_a_remedy(tmp_path):
    tall, wide = np.broadcast_to(1.0, (10**6, 10**6)), np.broadcast_to(1.0, (N, 10**7))
    with pytest.raises(MemoryError, match=r"7,450.6 GiB.*fewer λ"):
        jr.path(wide, Y, lams=10**5)
    with pytest.raises(MemoryError, match=r"GiB.*jr.path"):
        jr.ridge(tall, tall[0], 1.0)
    with pytest.raises(MemoryError, match=r"7,450.6 GiB.*in blocks"):
        jr.Kernel(gamma=1)(tall[:, :1], tall[:, :1])
    with pytest.raises(ValueError, match=r"2,304 bytes.*raise memory"):
        jr.fit(mapped(tmp_path, X), Y, solver=jr.LBFGS(), memory=SMALL)


def batches():
    return ((X[i : i + 10], Y[i : i + 10]) for i in range(0, N, 10))


def descend(data, penalty, history=False, **settings):
    solver = jr.SGD(0.02, **settings)
    options = {"penalty": penalty, "solver": solver, "tol": 0, "history": history}
    return jr.minimize(least_squares, np.zeros(P), data, **options)


@pytest.mark.slow
@pytest.mark.parametrize("penalty", [0.1 * jr.l1(), jr.l2_ball(radius=0.3)], ids=["l1", "ball"])
def test_sgd_on_batches_is_sgd_on_the_array(penalty):
    settings = {"epochs": 3, "average": True, "history": True}
    read, held = (
        descend(batches, penalty, **settings),
        descend((X, Y), penalty, batch_size=10, **settings),
    )
    close(read.params, held.params, 1e-12)
    close(read.history.objective, held.history.objective, 1e-12)
    close(read.residual, held.residual, 1e-6)
    assert read.multiplier == pytest.approx(held.multiplier)


def test_an_iterator_is_read_once_and_proves_nothing():
    once = descend(batches(), jr.l2())
    close(once.params, descend((X, Y), jr.l2(), batch_size=10).params, 1e-12)
    assert not once.converged
    assert once.residual == np.inf


def test_batches_can_converge_and_diverge():
    def solve(step):
        options = {"penalty": jr.l2(), "solver": jr.SGD(step, epochs=500)}
        return jr.minimize(least_squares, np.zeros(P), lambda: [(X, Y)], **options)

    close(solve(0.1).params, normal_equations(X, Y, 1, fit_intercept=False)[0], 1e-6)
    with pytest.warns(jr.ConvergenceWarning, match="diverged"):
        solve(10.0)


@pytest.mark.parametrize(
    ("data", "settings", "message"),
    [
        (batches(), {"epochs": 2}, "lasts one epoch"),
        (batches, {"batch_size": 4}, "no batch_size or key"),
        (iter([]), {}, "no batch"),
        (iter([(X, Y), (X, np.nan * Y)]), {}, r"batch 1 of data\[1\]"),
    ],
)
def test_bad_batches_are_refused(data, settings, message):
    with pytest.raises(ValueError, match=message):
        descend(data, None, **settings)
