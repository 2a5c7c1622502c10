"""The model matrix as an operator: X b, X'r and X'WX, a chunk of rows at a time."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxglm._data import Rows
from jaxglm._precision import dot
from jaxglm._tree import Record, static

T = TypeVar("T")

_TABLE_ENTRIES = 2**22  # the most column products to hold at once
_TABLE_LANES = 4  # the fewest fits that repay building them


class Dense(Record):
    """A model matrix held in full."""

    columns: Array  # (q, n): with rows last, every product reads memory in order
    chunk: int = static(default=0)  # rows per piece of a sweep; 0 for all at once

    @property
    def width(self) -> int:
        return self.columns.shape[0]

    def matvec(self, coef: Array) -> Array:
        return dot(coef, self.columns)

    def rmatvec(self, values: Array) -> Array:
        return dot(self.columns, values)

    def gram(self, weights: Array) -> Array:
        return _gram(self.columns, weights)

    def times(self, matrix: Array) -> "Dense":
        return self._replace(columns=dot(matrix.T, self.columns))

    def row_variances(self, root: Array) -> Array:
        """(n,) The diagonal of X R R' X'."""
        return (self.times(root).columns ** 2).sum(axis=0)

    def absolute(self) -> "Dense":
        return self._replace(columns=jnp.abs(self.columns))

    def squared(self) -> "Dense":
        return self._replace(columns=self.columns**2)

    def variances(self, shares: Array) -> Array:
        """(q,) The variance of each column, under weights that sum to 1."""
        centred = self.columns - self.rmatvec(shares)[:, None]
        variances, squares = dot(centred**2, shares), dot(self.columns**2, shares)
        return jnp.where(
            variances > (64 * jnp.finfo(shares.dtype).eps) ** 2 * squares, variances, 0
        )

    def take(self, rows: Array) -> "Dense":
        return Dense(self.columns[:, rows])

    def part(self, start: Any, size: int) -> "Dense":
        return Dense(lax.dynamic_slice_in_dim(self.columns, start, size, axis=1))

    def vectorized(self, rows: Rows) -> tuple["Dense", Rows]:
        """The same problem, with absent rows added so that a sweep is whole vectors."""
        n = len(rows.weights)
        extra = (0, 0 if 0 < self.chunk < n else _whole_vectors(n) - n)
        design = self._replace(columns=jnp.pad(self.columns, ((0, 0), extra)))
        return design, Rows(*(jnp.pad(values, extra) for values in rows))

    def total(self, f: Callable[["Dense", Rows], T], rows: Rows) -> T:
        """Sum `f` over chunks of rows, so that its intermediate arrays stay in cache."""
        n = len(rows.weights)
        if not 0 < self.chunk < n:
            return f(self, rows)
        count = -(-n // self.chunk)
        size = min(n, _whole_vectors(-(-n // count)))

        @jax.jit
        def piece(i: Array) -> T:
            # The last chunk steps back to full size, and drops the rows it has seen already.
            start = jnp.minimum(i * size, n - size)
            some = Rows(*(lax.dynamic_slice_in_dim(x, start, size) for x in rows))
            return f(self.part(start, size), some.without(start + jnp.arange(size) < i * size))

        def add(total: T, i: Array) -> tuple[T, None]:
            return jax.tree.map(jnp.add, total, piece(i)), None

        indices = jnp.arange(count)
        zero = jax.tree.map(jnp.zeros_like, jax.eval_shape(piece, indices[0]))
        return lax.scan(add, zero, indices)[0]


def _whole_vectors(rows: int) -> int:
    """Round up to whole SIMD vectors: a few rows left over can slow `exp` by half."""
    multiple = 16 if rows > 128 else 8
    return -(-rows // multiple) * multiple


def _plain_gram(columns: Array, weights: Array) -> Array:
    return dot(columns * weights[None], columns.T)


_gram = custom_vmap(_plain_gram)


@_gram.def_vmap
def _(size: int, batched: list[bool], columns: Array, weights: Array) -> tuple[Array, bool]:
    """For many fits on one X, every X'WX is one row of a single product with a table."""
    q, n = columns.shape[-2:]
    if batched[0] or size < _TABLE_LANES or n * q * q > 2 * _TABLE_ENTRIES:
        axes = [0 if has_lanes else None for has_lanes in batched]
        return jax.vmap(_plain_gram, axes)(columns, weights), True
    left, right, position = _pairs(q)
    table = columns[left] * columns[right]
    return dot(table, weights.T).T[:, position], True


@functools.cache
def _pairs(q: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The pairs of columns i <= j, and the place of each (i, j) among them."""
    left, right = np.triu_indices(q)
    position = np.empty((q, q), np.int32)
    position[left, right] = position[right, left] = np.arange(len(left))
    return left.astype(np.int32), right.astype(np.int32), position
