"""What a GPU would be given to run, read without one."""

import functools
import re

import jax
import numpy as np
import pytest

import jaxreg as jr

pytestmark = pytest.mark.slow

MEMORY = 2**26
#          rows, features, targets or classes
SHAPES = {"tall": (40_000, 100, 3), "wide": (200, 20_000, 3), "many": (1_000, 60, 400)}
# The batched factorizations and solves, and sorts. Anything else may be slow, or call the host.
KERNELS = "potrf|getrf|trsm|lu_pivots_to_permutation|topk|top_k|Sharding"


def sweep(loss, X, y):
    folds, lams = np.arange(len(X)) % 10, np.geomspace(0.1, 0.01, 10)
    cv = jr.cross_validate(X, y, loss, lams=lams, folds=folds, method="products", memory=MEMORY)
    return cv.mean, cv.path.coef, cv.best.linear_predictor(X), cv.converged


@pytest.mark.parametrize("loss", ["squared", "logistic", "multinomial"])
@pytest.mark.parametrize("kind", SHAPES)
def test_a_sweep_for_cuda_stays_on_the_device_in_full_precision_and_in_budget(x64, kind, loss):
    rows, features, columns = SHAPES[kind]
    y_shape = (rows, columns) if kind == "many" else (rows,)
    y_shape = (rows, min(columns, 40)) if loss == "multinomial" else y_shape
    X, y = (jax.ShapeDtypeStruct(shape, np.float64) for shape in ((rows, features), y_shape))
    program = jax.jit(functools.partial(sweep, loss))
    text = jax.export.export(program, platforms=["cuda"])(X, y).mlir_module()

    calls = set(re.findall(r"custom_call @([\w.]+)", text))
    assert not {call for call in calls if not re.search(KERNELS, call)}
    assert not re.search(r"stablehlo\.(infeed|outfeed|send|recv)", text)

    # Only the Hessian that the lanes borrow may be rough: its strips, and the mean they lose.
    products = re.findall(
        r"dot_general .*?(?:precision = \[(\w+), \w+\].*)?-> tensor<(\w*)f64>", text
    )
    assert len(products) == text.count("stablehlo.dot_general") > 10
    rough = {(precision, shape) for precision, shape in products if precision != "HIGHEST"}
    may_borrow = kind != "wide" and loss != "multinomial"
    assert rough == (
        {("HIGH", f"{features}x{features}x"), ("HIGH", f"{features}x")} if may_borrow else set()
    )

    # XLA's CPU compiler stands in for the GPU's. One copy of the input comes on top of the budget.
    options = {"xla_backend_optimization_level": 0}
    sizes = program.lower(X, y).compile(options).memory_analysis()
    assert sizes.temp_size_in_bytes <= MEMORY + sizes.argument_size_in_bytes


@pytest.mark.parametrize("penalty", [jr.nuclear_norm(), jr.multi_task()], ids=repr)
def test_the_derivative_of_a_compiled_fit_keeps_full_precision(penalty):
    X, Y = np.split(np.random.default_rng(0).normal(size=(20, 7)).astype(np.float32), [4], axis=1)

    @jax.jit
    def total(lam):
        fit = jr.fit(X, Y, penalty=lam * penalty, method="products")
        return fit.coef.sum() + fit.value

    def count_rough(function):
        text = jax.jit(function).trace(0.1).lower(lowering_platforms=("cuda",)).as_text()
        return sum("dot_general" in line and "HIGHEST" not in line for line in text.splitlines())

    assert count_rough(jax.grad(total)) <= count_rough(total)
