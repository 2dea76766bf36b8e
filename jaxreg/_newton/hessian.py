"""Hessians of the loss in the coefficients, with the intercept eliminated."""

import math
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxreg._core.arrays import divide, epsilon, lead
from jaxreg._core.module import Module
from jaxreg._designs.design import Design
from jaxreg._penalties.composite import Composite
from jaxreg._solvers.splitting.krylov import conjugate_gradients
from jaxreg.losses._coupling import Coupling

MOST_PROBED = 2**20  # entries of z at once, where a matrix is formed by products
_MAX_CG_STEPS = 250
_CG_REDUCTION = 0.05


class RowCurvature(Module):
    """Each row's weighted Hessian in z: diag(diagonal) plus the coupling."""

    diagonal: Array  # shaped like z
    coupling: Coupling | None
    inverse: Array  # of the intercept's Hessian; 0 without an intercept

    @classmethod
    def of(cls, diagonal: Array, coupling: Coupling | None, has_intercept: ArrayLike) -> Self:
        total = diagonal.sum(axis=0)
        if coupling is None or diagonal.ndim == 1:
            inverse = divide(1, total)
        else:  # scaled, since the outputs may differ in their units
            block = coupling.intercept_hessian(total)
            roots = lax.rsqrt(jnp.diagonal(block))
            units = jnp.outer(roots, roots)
            inverse = units * jnp.linalg.inv(units * block)
        return cls(diagonal, coupling, jnp.where(has_intercept, inverse, 0))

    def times(self, dz: Array) -> Array:
        if self.coupling is None:
            return self.diagonal * dz
        return self.diagonal * dz + self.coupling.times(dz)

    def intercept_step(self, slopes: Array) -> Array:
        """The Newton step of the intercept alone, given the rows' weighted slopes."""
        total = slopes.sum(axis=0)
        return -(self.inverse * total if self.inverse.ndim < 2 else self.inverse @ total)

    def balance(self, slopes: Array) -> Array:
        """The slopes after that step. With an intercept they sum to 0: implicit centring."""
        return slopes + self.times(self.intercept_step(slopes))


class Hessian(Module):
    """A positive semidefinite operator on arrays shaped like the coefficients."""

    diagonal: Array

    def dot(self, v: Array) -> Array:
        raise NotImplementedError

    def solve(self, free: Array, ridge: Array, rhs: Array) -> Array:
        """Solve (H + diag(ridge))·x = rhs over the ``free`` entries. The others are 0.

        By default roughly: the free set may well change afterwards.
        """
        scaling = jnp.where(free, divide(1, self.diagonal + ridge), 0)

        def times(v: Array) -> Array:
            return self.dot(v) + ridge * v

        return conjugate_gradients(
            times, scaling.__mul__, free * rhs, _CG_REDUCTION, _MAX_CG_STEPS
        )[0]


class Unfactored(Hessian):
    """A matrix that a large batch of problems shares, so that only products with it are cheap."""

    matrix: Array

    def dot(self, v: Array) -> Array:
        return self.matrix @ v


class Gram(Hessian):
    """A Hessian held as a matrix over the flattened coefficients."""

    matrix: Array

    @classmethod
    def of(cls, matrix: Array, shape: tuple[int, ...]) -> Self:
        return cls(jnp.maximum(jnp.diagonal(matrix), 0).reshape(shape), matrix)

    def rescale(self, factors: Array) -> Self:
        """The Hessian after each feature's column is multiplied by its factor."""
        flat = jnp.broadcast_to(lead(factors, self.diagonal), self.diagonal.shape).ravel()
        return self.of(self.matrix * flat * flat[:, None], self.diagonal.shape)

    def dot(self, v: Array) -> Array:
        return (self.matrix @ v.ravel()).reshape(v.shape)

    def solve(self, free: Array, ridge: Array, rhs: Array) -> Array:
        chosen = free.ravel()
        system = jnp.where(chosen & chosen[:, None], self.matrix, 0)
        system += jnp.diag(jnp.where(chosen, ridge.ravel(), 1))
        factor = lax.linalg.cholesky(system, symmetrize_input=False)
        x: Array = jax.scipy.linalg.cho_solve((factor, True), jnp.where(free, rhs, 0).ravel())
        return x.reshape(rhs.shape)


class Operator(Hessian):
    """A Hessian applied through products with X, so that it is never stored."""

    design: Design
    rows: RowCurvature
    factors: Array  # multiply the columns of the design
    penalty: Composite | None  # whose smooth terms count too, expanded at ``anchor``
    anchor: Array

    @classmethod
    def of(
        cls, design: Design, rows: RowCurvature, factors: Array, penalty: Composite, anchor: Array
    ) -> Self:
        own = rows.diagonal if rows.coupling is None else rows.diagonal + rows.coupling.diagonal()
        squares = design.squared_tdot(own)
        sums = design.tdot(own)
        centring = jnp.where(jnp.any(rows.inverse != 0), divide(sums**2, own.sum(0)), 0)
        spread = jnp.maximum(squares - centring, epsilon(squares) ** 0.5 * squares)
        diagonal = spread * lead(factors, spread) ** 2
        return cls(diagonal, design, rows, factors, penalty if penalty.smooth else None, anchor)

    def dot(self, v: Array) -> Array:
        factors = lead(self.factors, v)
        slopes = self.rows.balance(self.rows.times(self.design.dot(factors * v)))
        product = factors * self.design.tdot(slopes)
        if self.penalty is not None:
            product += jax.jvp(jax.grad(self.penalty.smooth_value), (self.anchor,), (v,))[1]
        return product

    def as_gram(self) -> Gram:
        shape = self.anchor.shape
        is_plain = len(shape) == 1 and self.rows.coupling is None
        own = self.design.gram(self.rows.diagonal, self.rows.inverse) if is_plain else None
        if own is not None:
            gram = Gram.of(own, shape).rescale(self.factors)
            if self.penalty is None:
                return gram
            return Gram.of(gram.matrix + jax.hessian(self.penalty.smooth_value)(self.anchor), shape)
        size = math.prod(shape)
        batch = max(1, min(size, MOST_PROBED // self.rows.diagonal.size))
        batch = max(k for k in range(1, batch + 1) if size % k == 0)  # a remainder compiles twice
        units = jnp.eye(size, dtype=self.anchor.dtype).reshape(size, *shape)
        matrix = lax.map(self.dot, units, batch_size=batch).reshape(size, size)
        return Gram.of((matrix + matrix.T) / 2, shape)
