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
    """Well-conditioned columns Z = (X / scale) T, which all the fits of a batch share."""

    design: Dense
    transform: Array  # (q, q) T
    inverse: Array  # (q, q) from coefficients of X / scale to those of Z
    scale: Array  # (q,)
    aliased: Array  # (q,) columns left out, which are zero in Z
    grain: Array  # (q,) the size of the terms each column of Z was summed from
    mean_squares: Array  # (q,) of the columns of Z
    radius: Array  # the largest norm of a row of Z
    usable: Array  # (n,)
    size: Array  # the number of rows kept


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
    identity = jnp.eye(len(columns), dtype=columns.dtype)
    centre = (columns.sum(axis=1) / size * (1 - identity[0])) * (intercept and kind != "plain")
    design = matrix.design._replace(columns=columns - centre[:, None] * present)
    shift = identity[:, :1] * centre
    transform, inverse, aliased = identity - shift, identity + shift, norms == 0
    grain = norms
    if kind == "orthonormal":
        factor = orthogonalize(design, present, aliased, norms)
        root = factor.root * jnp.sqrt(size)
        design, transform, aliased = design.times(root), dot(transform, root), ~factor.kept
        inverse = dot(design.columns, columns.T) / size
        grain = dot(norms, jnp.abs(root))
    radius = jnp.sqrt((design.columns**2).sum(axis=0).max())
    return Basis(
        design=design,
        transform=transform,
        inverse=inverse,
        scale=matrix.scale,
        aliased=aliased,
        grain=grain / jnp.sqrt(size),
        mean_squares=(design.columns**2).sum(axis=1) / size,
        radius=radius,
        usable=matrix.usable,
        size=size,
    )
