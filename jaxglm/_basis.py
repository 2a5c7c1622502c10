"""Coordinates in which the columns of X are easy to work with."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxglm._design import Dense
from jaxglm._linalg import orthogonalize
from jaxglm._precision import dot


class Scaled(NamedTuple):
    """The model matrix, with each column divided by a power of two: exact, and safe to square."""

    design: Dense
    scale: Array  # (q,) the divisors
    usable: Array  # (n,) which rows of X are finite
    present: Array  # (n,) which rows are kept; the others are zero


class Basis(NamedTuple):
    """Well-conditioned columns Z = (X / scale - centre) T, which all the fits of a batch share."""

    design: Dense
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
        return _add_to_first(coef, -dot(self.centre, coef))

    def from_scaled(self, coef: Array) -> Array:
        coef = _add_to_first(coef, dot(self.centre, coef))
        return coef if self.inverse is None else dot(self.inverse, coef)


def _add_to_first(coef: Array, amount: Array) -> Array:
    first = jnp.arange(len(coef)).reshape(-1, *[1] * amount.ndim) == 0
    return jnp.where(first, coef + amount, coef)


def scaled(X: Array, present: Array, intercept: bool, chunk: int) -> Scaled:
    # Multiplying by zero finds NaN and infinity with a sum, which is faster than `all`.
    usable = (X * 0).sum(axis=1) == 0
    present = present & usable
    columns = jnp.concatenate([jnp.ones((int(intercept), len(X)), X.dtype), X.T])
    columns = jnp.where(present, columns, 0)
    largest = jnp.abs(columns).max(axis=1)
    scale = jnp.where(largest > 0, largest / (2 * jnp.frexp(largest)[0]), 1)
    return Scaled(Dense(columns / scale[:, None], chunk), scale, usable, present)


def shared_basis(matrix: Scaled, intercept: bool, kind: str) -> Basis:
    """The columns as they are, centred, or orthonormal with aliased ones dropped in order."""
    columns, present = matrix.design.columns, matrix.present.astype(matrix.scale.dtype)
    size = jnp.maximum(present.sum(), 1)
    norms = jnp.sqrt((columns**2).sum(axis=1))
    movable = (jnp.arange(len(columns)) > 0) & (intercept and kind != "plain")
    centre = jnp.where(movable, columns.sum(axis=1) / size, 0)
    design = centred = matrix.design._replace(columns=columns - centre[:, None] * present)
    transform, inverse, aliased, grain = None, None, norms == 0, norms
    if kind == "orthonormal":
        factor = orthogonalize(centred, present, aliased, norms)
        transform, aliased = factor.root * jnp.sqrt(size), ~factor.kept
        design, grain = centred.times(transform), dot(norms, jnp.abs(transform))
        inverse = dot(design.columns, centred.columns.T) / size
    return Basis(
        design=design,
        scale=matrix.scale,
        centre=centre,
        transform=transform,
        inverse=inverse,
        aliased=aliased,
        grain=grain / jnp.sqrt(size),
        mean_squares=(design.columns**2).sum(axis=1) / size,
        radius=jnp.sqrt((design.columns**2).sum(axis=0).max()),
        usable=matrix.usable,
        size=size,
    )
