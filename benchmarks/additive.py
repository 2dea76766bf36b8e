"""Additive models of four smooth terms, with strengths by REML. The error is against the truth."""

import functools
from typing import Any, NamedTuple

import numpy as np
import scipy.special

import jaxreg as jr
from benchmarks import external
from benchmarks.case import OURS, Answer, Case, Contender

FORMULA = "s(a) + s(b) + s(c) + s(d)"
FAMILIES = {"gaussian": "squared", "binomial": "logistic", "poisson": "poisson"}
SIZES = {"gam": 2000, "bam": 200_000}


class Additive(NamedTuple):
    X: Any  # a data frame
    y: np.ndarray
    truth: np.ndarray  # the linear predictor
    family: str


def make(family: str, rows: int, seed: int = 0, rho: float = 0.3) -> Additive:
    """A wave, a slope that steepens, a narrow bump, and a variable with no effect."""
    import pandas as pd

    rng = np.random.default_rng(seed)
    normals = rho**0.5 * rng.normal(size=rows) + (1 - rho) ** 0.5 * rng.normal(size=(4, rows))
    a, b, c, d = scipy.special.ndtr(normals)
    z = np.sin(2 * np.pi * a) + b**3 + np.exp(-50 * (c - 0.3) ** 2) - 0.5
    draws = {
        "gaussian": lambda: rng.normal(z),
        "binomial": lambda: rng.binomial(1, scipy.special.expit(z)),
        "poisson": lambda: rng.poisson(np.exp(z)),
    }
    return Additive(pd.DataFrame({"a": a, "b": b, "c": c, "d": d}), draws[family](), z, family)


def jaxreg(problem: Additive, tol: None) -> Answer:
    loss = FAMILIES[problem.family]
    tuning = jr.tune(problem.X, problem.y, loss, penalty=jr.smooth, formula=FORMULA, score="reml")
    return Answer(tuning.best, tuning)


def error(problem: Additive, output: Any) -> float:
    z = output.linear_predictor(problem.X) if isinstance(output, jr.Fit) else output
    return float(np.sqrt(np.mean((z - problem.truth) ** 2)))


def _contenders(function: str) -> tuple[Contender, ...]:
    names = {"gam": ["gam", "gam, cubic splines"], "bam": ["bam", "bam, discrete"]}[function]
    peers = (Contender(name, functools.partial(external.mgcv, name), digits=None) for name in names)
    return Contender(OURS, jaxreg), *peers


CASES = [
    Case(
        name=f"{function}-{family}",
        make=functools.partial(make, family, rows),
        error=error,
        accuracy=np.inf,
        contenders=_contenders(function),
        is_drawn=True,
    )
    for function, rows in SIZES.items()
    for family in FAMILIES
]
NAMES = tuple(case.name for case in CASES)
