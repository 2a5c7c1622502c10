"""A shared model matrix with one more column, which differs from fit to fit."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxglm._basis import Basis, Scaled, divisor
from jaxglm._data import Rows
from jaxglm._design import Dense, Design
from jaxglm._precision import dot, tolerances


class Bordered(Design):
    """Under `vmap`, the products with the shared columns become matrix products."""

    shared: Design
    column: Array  # (n,)

    @property
    def width(self) -> int:
        return self.shared.width + 1

    @property
    def height(self) -> int:
        return len(self.column)

    def part(self, start: Any, size: int) -> Design:
        column = lax.dynamic_slice_in_dim(self.column, start, size)
        return Bordered(self.shared.part(start, size), column)

    def matvec(self, coef: Array) -> Array:
        return self.shared.matvec(coef[:-1]) + coef[-1] * self.column

    def rmatvec(self, values: Array) -> Array:
        return jnp.append(self.shared.rmatvec(values), (self.column * values).sum())

    def gram(self, weights: Array) -> Array:
        edge = self.rmatvec(weights * self.column)
        return jnp.block([[self.shared.gram(weights), edge[:-1, None]], [edge[None]]])

    def times(self, matrix: Array) -> Design:
        if not isinstance(product := self.shared.times(matrix[:-1]), Dense):
            return super().times(matrix)
        return Dense(product.columns + matrix[-1, :, None] * self.column, chunk=self.chunk)

    def absolute(self) -> Design:
        return self._replace(shared=self.shared.absolute(), column=jnp.abs(self.column))

    def squared(self) -> Design:
        return self._replace(shared=self.shared.squared(), column=self.column**2)

    def vectorized(self, rows: Rows) -> tuple[Design, Rows]:
        shared, rows = self.shared.vectorized(rows)
        column = jnp.pad(self.column, (0, shared.height - self.height))
        return self._replace(shared=shared, column=column), rows


def _scaled(column: Array, present: Array) -> tuple[Array, Array]:
    """The column divided by a power of two, with zeros where it is absent or not finite."""
    column = jnp.where(present & jnp.isfinite(column), column, 0)
    scale = divisor(jnp.abs(column).max())
    return column / scale, scale


def bordered_matrix(matrix: Scaled, column: Array) -> Scaled:
    column, scale = _scaled(column, matrix.present)
    design = Bordered(matrix.design, column, chunk=matrix.design.chunk)
    return matrix._replace(design=design, scale=jnp.append(matrix.scale, scale))


def bordered_basis(basis: Basis, column: Array, present: Array, intercept: bool) -> Basis:
    """Extend a basis by what is new in the column, as `shared_basis` would have."""
    usable, design, size = basis.usable & jnp.isfinite(column), basis.design, basis.size
    column, scale = _scaled(column, present)
    grain, centre = jnp.sqrt((column**2).sum() / size), column.sum() / size * intercept
    # XLA would fuse this into the next product, and make that ten times slower.
    column = lax.optimization_barrier(column - jnp.where(present, centre, 0))
    if basis.transform is not None:
        shares = design.rmatvec(column) / size
        column -= design.matvec(shares)
        grain += dot(jnp.abs(shares), basis.grain)
    spread = jnp.sqrt((column**2).sum() / size)
    aliased = ~(spread > tolerances(column.dtype).alias * grain)
    stretch, transform, inverse = jnp.where(aliased, 0, 1), None, None
    if basis.transform is not None and basis.inverse is not None:
        stretch, below = jnp.where(aliased, 0, 1 / spread), 0 * shares[None]
        above = -stretch * dot(basis.transform, shares)[:, None]
        transform = jnp.block([[basis.transform, above], [below, stretch]])
        inverse = jnp.block([[basis.inverse, shares[:, None]], [below, spread]])
    column *= stretch
    return Basis(
        design=Bordered(design, column, chunk=design.chunk),
        scale=jnp.append(basis.scale, scale),
        centre=jnp.append(basis.centre, centre),
        transform=transform,
        inverse=inverse,
        aliased=jnp.append(basis.aliased, aliased),
        grain=jnp.append(basis.grain, grain * stretch),
        mean_squares=jnp.append(basis.mean_squares, (spread * stretch) ** 2),
        radius=jnp.hypot(basis.radius, jnp.abs(column).max()),
        usable=usable,
        size=size,
    )
