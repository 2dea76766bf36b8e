"""`path` and `cross_validate`."""

from collections.abc import Mapping
from typing import Any

from jaxreg._core.checks import is_traced
from jaxreg._core.resources import Resources
from jaxreg._data.class_weights import weigh_classes
from jaxreg._data.dataset import Dataset, read_dataset, read_shared_dataset
from jaxreg._data.folds import read_folds
from jaxreg._data.frames import encode
from jaxreg._linear.problem import Settings
from jaxreg._linear.results import Path
from jaxreg._linear.scores import read_score
from jaxreg._sweep.plan import Options, known_part
from jaxreg._sweep.run import run_sweep
from jaxreg._sweep.selection import CrossValidation
from jaxreg._sweep.theta import with_held_theta


def path(
    X: Any,
    y: Any = None,
    loss: Any = "squared",
    penalty: Any = None,
    lams: Any = 100,
    *,
    formula: str | None = None,
    lam_ratio: float | None = None,
    grid: Mapping[str, Any] | None = None,
    relax: Any = None,
    resamples: Any = None,
    sample_weight: Any = None,
    class_weight: Any = None,
    offset: Any = None,
    fit_intercept: bool = True,
    standardize: bool = False,
    tol: Any = None,
    max_steps: int | None = None,
    memory: float | None = None,
    progress: bool | None = None,
    kernel: Any = None,
    devices: Any = None,
    method: str = "auto",
    checkpoint: Any = None,
) -> Path:
    """Fit mean loss + λ·penalty at every λ, each from the solutions before it.

    Given the values of ``lams``, the call is pure, so it composes with ``jit``, ``vmap`` and
    derivatives. Arguments that are not listed here are those of `fit`. A negative binomial's
    unknown θ is estimated once, and held along the path.

    Args:
        penalty: Ω, by default ``jr.l1()``, or ``jr.l2()`` with a kernel. Constraints in it are not
            scaled, with one exception: where it has constraints only, ``lams`` multiplies the
            bound of its norm ball, `simplex` or `k_sparse`.
        lams: the values, in any order, or a count for a geometric grid down from λmax.
        lam_ratio: that grid's smallest λ over its largest. By default 1e-4, or 1e-2 with no more
            rows than features; for ridge 1e-7 and 1e-6.
        grid: more axes to sweep, as ``{name: values}``. ``penalty`` is then a function of those
            names, such as ``jr.elastic_net`` for ``{"l1_ratio": [0.5, 1]}``.
        relax: values of γ in [0, 1], for a leading axis ``"relax"`` of relaxed fits. Each is
            γ·fit + (1 − γ)·refit, where the refit keeps the fit's zeros and the constraints, but
            no penalty. It has converged if both have, and its ``value`` mixes theirs.
        resamples: `Bootstrap`, `Subsample` or arrays of row indices, to refit the path on.
        memory: bytes of working memory for the chunks of work, by default 512 MiB. The input, one
            centred copy of it, and the result come on top. A larger memory-mapped X is not copied.
        progress: whether to show a bar; by default, for long sweeps on a terminal or in a notebook.
        devices: a list of JAX devices, or a mesh, to spread the work over. If they are those of
            several processes, each process passes only its own rows.
        checkpoint: a folder in which to keep finished chunks. The same call resumes from it.

    >>> path = jr.path(X, y, lams=[2.0, 0.5, 0.01])
    >>> (path.coef != 0).sum(axis=1)
    array([ 2,  4, 10])
    """
    X, y, fit_intercept = encode(X, y, formula, fit_intercept, sample_weight)
    resources = Resources.of(devices, memory, method, X)
    data = weigh_classes(_read(X, y, loss, sample_weight, offset, resources), class_weight)
    settings = Settings(
        fit_intercept=fit_intercept,
        standardize=standardize,
        tol=tol,
        max_steps=max_steps,
        resources=resources,
        kernel=kernel,
    )
    options = Options(
        settings=settings,
        penalty=penalty,
        lams=lams,
        lam_ratio=lam_ratio,
        grid=grid,
        relax=relax,
        resamples=resamples,
        progress=progress,
        checkpoint=checkpoint,
    )
    data = with_held_theta(data, penalty, settings, grid)
    result: Path = run_sweep("path", data, options, [], None)
    return result


def cross_validate(
    X: Any,
    y: Any = None,
    loss: Any = "squared",
    penalty: Any = None,
    lams: Any = 100,
    folds: Any = 10,
    *,
    formula: str | None = None,
    score: Any = None,
    keep: bool = False,
    keep_path: bool = True,
    groups: Any = None,
    seed: int = 0,
    lam_ratio: float | None = None,
    grid: Mapping[str, Any] | None = None,
    relax: Any = None,
    resamples: Any = None,
    sample_weight: Any = None,
    class_weight: Any = None,
    offset: Any = None,
    fit_intercept: bool = True,
    standardize: bool = False,
    tol: Any = None,
    max_steps: int | None = None,
    memory: float | None = None,
    progress: bool | None = None,
    kernel: Any = None,
    devices: Any = None,
    method: str = "auto",
    checkpoint: Any = None,
) -> CrossValidation:
    """Fit the `path` on all the rows and on each fold, and choose λ by the held-out score.

    Every fold uses the grid of the full data, and standardizes by its own training rows.
    Arguments that are not listed here are those of `path`. The values of ``grid`` and of ``relax``
    are chosen along with λ. Given a count of ``lams`` and no ``lam_ratio``, the grid goes on at the
    same spacing until the score has turned, so the result may have more λ than the count.

    Args:
        folds: a count (shuffled; stratified for a classifier), an id per row, a scikit-learn
            splitter, or (train, test) pairs of row indices.
        score: ``"deviance"`` (the default; for a loss that is no likelihood, the loss itself),
            ``"squared_error"``, ``"absolute_error"``, ``"misclassification"``, or a function
            ``score(y, z)`` of the held-out targets and linear predictor that returns a value per
            row or one number, lower being better; or ``"accuracy"``, ``"auc"``, ``"r2"`` or
            ``"correlation"``, higher being better.
        keep: if True, the result's ``held_out`` has each row's linear predictor from the fold that
            held it out.
        keep_path: if False, the result has the scores, ``best`` and ``best_1se``, but not the
            path's coefficients, which with many targets are most of the memory.
        groups: passed on to a splitter, such as ``GroupKFold``.
        seed: shuffles the rows when ``folds`` is a count.

    >>> cv = jr.cross_validate(X, y, folds=5)
    >>> print(cv.lam_min < cv.lam_1se, cv.mean.shape, cv.best.coef.shape)
    True (100,) (10,)
    """
    X, y, fit_intercept = encode(X, y, formula, fit_intercept, sample_weight)
    resources = Resources.of(devices, memory, method, X)
    data = weigh_classes(_read(X, y, loss, sample_weight, offset, resources), class_weight)
    if is_traced((folds, groups)):
        raise TypeError("folds and groups set the program's shapes, so they cannot be traced")
    splits = read_folds(known_part(data), folds, groups, seed)
    score = read_score(score, data, splits)
    settings = Settings(
        fit_intercept=fit_intercept,
        standardize=standardize,
        tol=tol,
        max_steps=max_steps,
        resources=resources,
        kernel=kernel,
    )
    options = Options(
        settings=settings,
        penalty=penalty,
        lams=lams,
        lam_ratio=lam_ratio,
        grid=grid,
        relax=relax,
        resamples=resamples,
        progress=progress,
        checkpoint=checkpoint,
        keep=keep,
        keep_path=keep_path,
    )
    data = with_held_theta(data, penalty, settings, grid)
    result: CrossValidation = run_sweep("cross_validate", data, options, splits, score)
    return result


def _read(
    X: Any, y: Any, loss: Any, sample_weight: Any, offset: Any, resources: Resources
) -> Dataset:
    if resources.spans_processes:
        return read_shared_dataset(X, y, loss, sample_weight, offset)
    return read_dataset(X, y, loss, sample_weight, offset, keeps_device=resources.holds(X))


def read_concrete(what: str, X: Any, y: Any, loss: Any, sample_weight: Any, offset: Any) -> Dataset:
    """`read_dataset`, for an entry point that cannot be traced."""
    data = read_dataset(X, y, loss, sample_weight, offset)
    if data.boundary.traced:
        raise TypeError(f"{what} cannot run under jit, grad or vmap; jr.fit and jr.path can")
    data.require_columns(what)
    return data
