"""Coordinates in which the columns of X are easy to work with."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxglm._data import Rows
from jaxglm._design import Dense, Design, scattered_rows
from jaxglm._linalg import orthogonalize
from jaxglm._precision import dot
from jaxglm._streamed import Source, Streamed

_CENTRING_ROWS = 4096


class Scaled(NamedTuple):
    """The model matrix, with each column divided by a power of two: exact, and safe to square."""

    design: Design
    scale: Array  # (q,) the divisors
    usable: Array  # (n,) which rows of X are finite
    present: Array  # (n,) which rows are kept; the others are zero


class Basis(NamedTuple):
    """Well-conditioned columns Z = (X / scale - centre) T, which all the fits of a batch share."""

    design: Design
    scale: Array  # (q,)
    centre: Array  # (q,)
    transform: Array | None  # (q, q) T; None for the identity
    inverse: Array | None  # (q, q)
    aliased: Array  # (q,) columns left out, which are zero in Z
    grain: Array  # (q,) the size of the terms each column of Z was summed from
    mean_squares: Array  # (q,) of the columns of Z
    radius: Array  # the largest norm of a row of Z
    usable: Array  # (n,)
    size: Array  # the number of rows kept

    def to_scaled(self, coef: Array) -> Array:
        """From coefficients of Z to those of X / scale, for a vector or the columns of a matrix."""
        coef = coef if self.transform is None else dot(self.transform, coef)
        return recentred(coef, -self.centre)

    def from_scaled(self, coef: Array) -> Array:
        coef = recentred(coef, self.centre)
        return coef if self.inverse is None else dot(self.inverse, coef)


def recentred(coef: Array, centre: Array) -> Array:
    """The coefficients, or columns of them, after `centre` has been taken from each row of X."""
    first = jnp.arange(len(coef)).reshape(-1, *[1] * (coef.ndim - 1)) == 0
    return jnp.where(first, coef + dot(centre, coef), coef)


def design_of(X: Array | Source, present: Array, intercept: bool, chunk: int) -> Design:
    """The model matrix, with zeros in the rows that are not present."""
    if isinstance(X, Source):
        return X.design(present, intercept, chunk)
    columns = jnp.concatenate([jnp.ones((int(intercept), len(X)), X.dtype), X.T])
    return Dense(jnp.where(present, columns, 0), chunk=chunk)


def divisor(largest: Array) -> Array:
    """The power of two that brings a magnitude to between 1 and 2."""
    return jnp.where(largest > 0, largest / (2 * jnp.frexp(largest)[0]), 1)


def scaled(X: Array | Source, present: Array, intercept: bool, chunk: int) -> Scaled:
    # Multiplying by zero finds NaN and infinity with a sum, which is faster than `all`.
    usable = jnp.ones(X.shape[0], bool) if isinstance(X, Source) else (X * 0).sum(axis=1) == 0
    present = present & usable
    design = design_of(X, present, intercept, chunk)
    scale = divisor(design.largest(present))
    return Scaled(design.rescaled(scale), scale, usable, present)


def shared_basis(matrix: Scaled, intercept: bool, kind: str) -> Basis:
    """The columns as they are, centred, or with aliased ones dropped in order and orthonormal.

    Only a dense matrix is made orthonormal, since others would lose their form.
    """
    design, present = matrix.design, matrix.present.astype(matrix.scale.dtype)
    size, centre = jnp.maximum(present.sum(), 1), jnp.zeros_like(matrix.scale)
    if intercept and kind != "plain":
        # Any point among the rows will do, so a sample saves a pass over a streamed matrix.
        few = design
        if isinstance(design, Streamed):
            few = design.take(scattered_rows(design.height, min(design.height, _CENTRING_ROWS)))
        sums = few.rmatvec(jnp.ones(few.height, centre.dtype))
        design, centre = design.centred((sums / jnp.maximum(sums[0], 1)).at[0].set(0))
    squares, radius = _sizes(design, present)
    norms = jnp.sqrt(squares + size * centre**2)
    transform, inverse, aliased, grain = None, None, norms == 0, norms
    if kind == "orthonormal":
        factor = orthogonalize(design, present, aliased, norms)
        aliased = ~factor.kept
        if isinstance(design, Dense):
            transform = factor.root * jnp.sqrt(size)
            centred, design = design, design.times(transform)
            grain = dot(norms, jnp.abs(transform))
            inverse = dot(design.columns, centred.columns.T) / size
            squares, radius = _sizes(design, present)
    return Basis(
        design=design,
        scale=matrix.scale,
        centre=centre,
        transform=transform,
        inverse=inverse,
        aliased=aliased,
        grain=grain / jnp.sqrt(size),
        mean_squares=squares / size,
        radius=radius,
        usable=matrix.usable,
        size=size,
    )


def _sizes(design: Design, present: Array) -> tuple[Array, Array]:
    """The columns' sums of squares, and the largest norm of a row."""

    def sizes(part: Design, rows: Rows) -> tuple[Array, Array]:
        squares = part.squared()
        ones = jnp.ones(part.width, present.dtype)
        return squares.rmatvec(rows.weights), jnp.sqrt(squares.matvec(ones).max())

    return design.total(
        sizes, Rows.weighing(present), lambda a, b: (a[0] + b[0], jnp.maximum(a[1], b[1]))
    )
