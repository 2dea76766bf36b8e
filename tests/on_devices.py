"""What the child processes of test_devices.py run."""

import functools
import re
import warnings
from unittest import mock

import jax
import numpy as np
import pytest
import scipy.sparse
from jax._src.lib import _jax
from jax.sharding import NamedSharding, PartitionSpec
from sklearn.model_selection import GroupKFold
from support import close, least_squares, normal_equations, problem

import jaxreg as jr
from jaxreg._newton import gram_backend, newton

warnings.simplefilter("error", jr.ConvergenceWarning)
ROWS = 50  # which four devices do not divide
WEIGHTS, OFFSET = np.arange(ROWS) % 4, np.cos(np.arange(ROWS))
LAMS = [0.1, 0.02]


def same(cv, expected):
    close(cv.path.coef, expected.path.coef, 1e-6)
    close(cv.path.intercept, expected.path.intercept, 1e-6)
    close(cv.scores, expected.scores, 1e-6)


def spy(module, name):
    return mock.patch.object(module, name, wraps=getattr(module, name))


def by_rows(*arrays):
    mesh = jax.make_mesh((jax.device_count(),), ("rows",))  # its axes are explicit
    sharding = NamedSharding(mesh, PartitionSpec("rows"))
    with jax.enable_x64(True):
        return [jax.make_array_from_callback(a.shape, sharding, a.__getitem__) for a in arrays]


def minimize_on_shards():
    X, y = problem()
    with jax.enable_x64(True):
        solution = jr.minimize(least_squares, np.zeros(6), by_rows(X, y), penalty=jr.l2())
        close(solution.params, normal_equations(X, y, 1, fit_intercept=False)[0], 1e-6)
        with pytest.raises(ValueError, match="free of NaN"):
            jr.minimize(least_squares, np.zeros(6), by_rows(X, np.r_[y[1:], np.nan]))


def four_devices():
    devices, (X, y) = jax.devices(), problem(n=ROWS)
    used, solve_all = set(), gram_backend.solve_systems

    def watched(*arguments):
        cells = solve_all(*arguments)
        used.add(cells.coef.device)
        return cells

    with mock.patch.object(gram_backend, "solve_systems", watched):
        spread = jr.cross_validate(X, y, lams=LAMS, folds=6, devices=devices[1:])
    assert used == set(devices[1:])
    same(spread, jr.cross_validate(X, y, lams=LAMS, folds=6))

    X, y = problem("logistic", n=ROWS)
    options = {"sample_weight": WEIGHTS, "offset": OFFSET, "standardize": True, "folds": 2}
    solve = functools.partial(jr.cross_validate, X, y, "logistic", lams=LAMS, **options)
    alone = solve()
    with spy(newton, "_descend") as descend:  # three problems for two devices: they are spread
        same(solve(devices=devices[:2]), alone)
    assert {call.args[0].design.matrix.device for call in descend.call_args_list} == set(
        devices[:2]
    )
    with spy(newton, "_descend") as descend:  # for four: the rows are
        same(solve(devices=jax.make_mesh((2, 2), ("a", "b"))), alone)
    arguments = descend.call_args.args
    assert [shard.data.shape for shard in arguments[0].design.matrix.addressable_shards] == [
        (13, 6)
    ] * 4
    with jax.enable_x64(True), jax.default_matmul_precision("highest"):
        program = newton._descend.lower(*arguments).compile().as_text()
    assert set(re.findall(r" (all-\w+|collective-\w+)", program)) == {"all-reduce"}

    X, y = problem()
    with jax.enable_x64(True):
        close(jr.path(*by_rows(X, y), lams=LAMS).coef, jr.path(X, y, lams=LAMS).coef)
    minimize_on_shards()
    with pytest.raises(TypeError, match="devices must be a mesh"):
        jr.path(X, y, devices=4)


def connect(process, port):
    """Join the other process. The result compares a shared sweep with a lone one."""
    # Gloo would listen wherever the host's name points, and JAX has no option for that.
    gloo = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
    _jax.make_gloo_tcp_collectives, address = gloo, f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, process, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    own = [slice(17), slice(17, ROWS)][process]

    def compare(*, by_row, checkpoint=None, **options):
        parts = {name: values[own] for name, values in by_row.items()}
        shared = jr.cross_validate(**parts, **options, devices=jax.devices(), checkpoint=checkpoint)
        same(shared, jr.cross_validate(**by_row, **options))

    return compare


def sparse_rows(process, port, folder):
    compare, (X, y) = connect(process, port), problem("logistic", n=ROWS)
    X = scipy.sparse.csr_array(np.where((abs(X) > 1.5) | (np.arange(6) == 2), X, 0))
    with spy(newton, "_descend") as descend:
        rows = {"X": X, "y": y, "folds": np.arange(ROWS) % 2}
        compare(by_row=rows, loss="logistic", lams=3, standardize=True)
    held = descend.call_args_list[0].args[0].design.by_column.values
    assert 4 * held.addressable_shards[0].data.size == held.size
    with pytest.raises(ValueError, match="the same type, in every process"):
        jr.path([X, X.toarray()][process], y, devices=jax.devices())


def dense_rows(process, port, folder):
    compare = connect(process, port)
    X, y = problem(n=ROWS)
    rows = {"X": X + 1e4, "y": y, "sample_weight": WEIGHTS, "offset": OFFSET}
    for _ in range(2):  # the second resumes; one fold lies wholly in one process
        compare(by_row=rows | {"folds": np.arange(ROWS) // 17}, lams=LAMS, checkpoint=folder)

    X, y = problem("logistic", n=ROWS)
    rows = {"X": X, "y": np.array(["no", "yes"])[y.astype(int)], "groups": np.arange(ROWS) % 5}
    compare(by_row=rows, loss="logistic", lams=LAMS, folds=GroupKFold(2), score="auc")

    X, y = problem()
    lams = np.geomspace(1, 0.01, 7)
    with spy(gram_backend, "solve_systems") as solves:
        close(jr.path(*by_rows(X, y), lams=lams).coef, jr.path(X, y, lams=lams).coef)
    solved = {lam for call in solves.call_args_list for lam in call.args[4]}
    assert solved == set(lams[[[0, 4, 1, 5], [2, 6, 3]][process]])
    minimize_on_shards()
    with pytest.raises(ValueError, match="in process 1: X has NaN"):
        jr.path(X * [1, np.nan][process], y, devices=jax.devices())
    with pytest.raises(ValueError, match="in process 0: y has 47 rows, but X has 48"):
        jr.path(X, y[1 - process :], devices=jax.devices())
