"""An X that is known only by its products."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NoReturn, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from jaxreg._core import checks

Product: TypeAlias = Callable[[np.ndarray], np.ndarray]
Selection: TypeAlias = slice | np.ndarray

_EPSILON = float(np.finfo(float).eps)
_MOST_ROUNDING = 1e-4  # of a product; more is no rounding of float32
_ADJOINT_MARGIN = 100  # times the rounding, within which the two products must agree
_LEAST_MISMATCH = 1e-11  # that is refused
_HUGE = 1e30  # a trial step so long may overflow, through no fault of the operator


@dataclasses.dataclass(frozen=True, eq=False)
class ImplicitMatrix:
    """A real matrix, as two functions of one float64 vector. It can be indexed like an array."""

    shape: tuple[int, int]
    dtype: np.dtype[np.floating[Any]]
    times: Product
    adjoint: Product
    precision: float = _EPSILON  # the relative error of a product
    ndim = 2

    @property
    def T(self) -> Self:
        return dataclasses.replace(
            self, shape=self.shape[::-1], times=self.adjoint, adjoint=self.times
        )

    def __matmul__(self, vectors: ArrayLike) -> np.ndarray:
        """One vector at a time, since many a ``matvec`` would transform a matrix's wrong axis."""
        if checks.is_traced(vectors):
            raise TypeError("X is an operator, which cannot be used under jit, grad or vmap")
        vectors = np.asarray(vectors)
        columns = vectors.reshape(len(vectors), -1).T
        images = np.empty((len(columns), self.shape[0]), np.result_type(self.dtype, vectors))
        for image, column in zip(images, columns, strict=True):
            image[:] = self.times(np.array(column, float))
        return images.T.reshape(self.shape[0], *vectors.shape[1:])

    def __getitem__(self, index: Selection | tuple[Selection, Selection]) -> Self:
        rows, columns = index if isinstance(index, tuple) else (index, slice(None))
        return self._rows(rows).T._rows(columns).T

    def _rows(self, index: Selection) -> Self:
        rows = np.arange(self.shape[0])[index]
        return dataclasses.replace(
            self,
            shape=(len(rows), self.shape[1]),
            times=lambda w: self.times(w)[rows],
            adjoint=lambda r: self.adjoint(np.bincount(rows, r, self.shape[0]).astype(float)),
        )

    def __array__(self, *_: object, **__: object) -> NoReturn:
        refuse_operator("this call")


def refuse_operator(what: str) -> NoReturn:
    raise TypeError(
        f"{what} needs the columns of X, and a LinearOperator gives only its products. "
        "If the matrix is small, pass X @ np.eye(X.shape[1])"
    )


def wrap_operator(X: Any) -> Any:
    """An `ImplicitMatrix`, if X has a ``shape`` and a ``matvec`` as SciPy's do; else X itself."""
    if not (callable(getattr(X, "matvec", None)) and hasattr(X, "shape")):
        return X
    if len(X.shape) != 2:
        raise ValueError(f"the operator X must have shape (rows, features), not {X.shape}")
    dtype = np.dtype(getattr(X, "dtype", None))
    if dtype.kind == "c":
        _refuse_complex(f"its dtype is {dtype}")
    rows, features = map(int, X.shape)
    return ImplicitMatrix(
        shape=(rows, features),
        dtype=np.dtype(np.float32 if dtype == np.float32 else np.float64),
        times=functools.partial(_product, X, "matvec", rows),
        adjoint=functools.partial(_product, X, "rmatvec", features),
    )


def verified(X: ImplicitMatrix) -> ImplicitMatrix:
    """X with its measured ``precision``. It must be linear, and ``adjoint`` must be its adjoint."""
    random = np.random.default_rng(0)
    w = random.standard_normal((2, X.shape[1]))
    r = random.standard_normal((2, X.shape[0]))
    z, rounding = _sum_test(X.times, w, "matvec")
    try:
        g, adjoint_rounding = _sum_test(X.adjoint, r, "rmatvec")
    except NotImplementedError as error:
        raise TypeError(
            "the operator X has no adjoint, which a fit needs: give it an rmatvec, for Xᵀ·r"
        ) from error
    rounding = max(rounding, adjoint_rounding, _EPSILON)
    left = np.sum(r * z, axis=1)
    right = np.sum(g * w, axis=1)
    mismatch = _share(left - right, np.append(r * z, g * w))
    allowed = _ADJOINT_MARGIN * max(rounding, float(np.finfo(X.dtype).eps))
    if mismatch > max(allowed, _LEAST_MISMATCH):
        raise ValueError(
            "the rmatvec of the operator X is not the adjoint of its matvec: for random w and r, "
            f"r·matvec(w) is {left[0]:.12g}, but rmatvec(r)·w is {right[0]:.12g}. Check its "
            "scaling and its edges; an inverse is the adjoint only of an orthonormal transform"
        )
    return dataclasses.replace(X, precision=max(rounding, mismatch))


def _sum_test(product: Product, pair: np.ndarray, name: str) -> tuple[np.ndarray, float]:
    """The images of two vectors, and the share by which they miss the image of their sum."""
    images = np.array([product(vector) for vector in (*pair.copy(), pair.sum(axis=0))])
    miss = _share(images[0] + images[1] - images[2], images)
    if miss > _MOST_ROUNDING:
        raise ValueError(
            f"the operator X is not linear: {name}(a + b) differs from {name}(a) + {name}(b) by "
            f"{miss:.1e} of their size. Pass a constant term as offset"
        )
    return images[:2], miss


def _share(part: np.ndarray, whole: np.ndarray) -> float:
    """The ratio of the norms, whose squares might overflow."""
    unit = np.abs(whole).max()
    # np.linalg.norm would wake BLAS's threads, which then spin beside the solver.
    return float(np.sum((part / unit) ** 2) / np.sum((whole / unit) ** 2)) ** 0.5 if unit else 0.0


def _product(X: Any, name: str, size: int, vector: np.ndarray) -> np.ndarray:
    """The user's method, which may overwrite ``vector``. Its result may be a buffer of its own."""
    if not hasattr(X, name):
        raise NotImplementedError(f"{name} is not defined")
    is_moderate = vector.min() > -_HUGE and vector.max() < _HUGE
    found = np.asarray(getattr(X, name)(vector))
    if found.dtype.kind == "c":
        _refuse_complex(f"its {name} returned {found.dtype}")
    if found.size != size:
        raise ValueError(
            f"the {name} of the operator X must return {size} numbers, not shape {found.shape}"
        )
    if is_moderate and not np.isfinite(found).all():
        raise ValueError(f"the {name} of the operator X returned NaN or inf for a finite vector")
    return np.array(found, float).reshape(size)


def _refuse_complex(cause: str) -> NoReturn:
    raise TypeError(
        f"the operator X must be real, but {cause}. Stack the real and imaginary parts of its "
        "result, and of y; or use jr.minimize, which takes complex numbers"
    )
