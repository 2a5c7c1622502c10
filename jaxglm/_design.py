"""The model matrix as an operator: X b, X'r and X'WX, a chunk of rows at a time."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxglm._control import fori_loop
from jaxglm._data import Rows
from jaxglm._precision import dot
from jaxglm._tree import Record, static

_TABLE_ENTRIES = 2**22  # the most column products to hold at once
_TABLE_LANES = 4  # the fewest fits that repay building them
_BAND = 96  # the fewest columns in a band of X'WX


def _add[T](one: T, other: T) -> T:
    return jax.tree.map(jnp.add, one, other)


class Design(Record):
    """All that the solvers ask of a model matrix of n rows and q columns.

    An operator defines `width`, `height`, `part`, `take` and the changes of coordinates. The
    products then follow from those of its parts, and it overrides the ones it can do faster.
    """

    chunk: int = static(kw_only=True, default=0)  # rows per piece of a sweep; 0 for all at once

    @property
    def width(self) -> int:
        raise NotImplementedError

    @property
    def height(self) -> int:
        raise NotImplementedError

    def part(self, start: Any, size: int) -> Design:
        """Consecutive rows, held in memory."""
        raise NotImplementedError

    def take(self, rows: Array) -> Design:
        """Any rows, held in memory."""
        raise NotImplementedError

    def rescaled(self, divisors: Array) -> Design:
        raise NotImplementedError

    def centred(self, centre: Array) -> tuple[Design, Array]:
        """With multiples of the intercept taken from other columns, and those that were taken."""
        raise NotImplementedError

    def matvec(self, coef: Array) -> Array:
        return self._by_row(lambda part: part.matvec(coef))

    def rmatvec(self, values: Array) -> Array:
        return self.total(lambda part, rows: part.rmatvec(rows.weights), Rows.weighing(values))

    def gram(self, weights: Array) -> Array:
        rows = Rows.weighing(weights)
        return self.for_gram().total(lambda part, rows: part.gram(rows.weights), rows)

    def gram_times(self, weights: Array, coef: Array) -> Array:
        """X'WX coef, in one pass."""
        rows = Rows.weighing(weights)
        return self.total(lambda part, rows: part.rmatvec(rows.weights * part.matvec(coef)), rows)

    def for_gram(self) -> Self:
        """With chunks long enough to repay the q by q matrix that each yields."""
        return self._replace(chunk=self.chunk and max(self.chunk, 4 * self.width))

    def largest(self, like: Array) -> Array:
        """(q,) The largest magnitude in each column. `like` is any `(n,)` array."""
        return self.total(lambda part, _: part.largest(like), Rows.weighing(like), jnp.maximum)

    def times(self, matrix: Array) -> Design:
        return Mapped(self, (matrix,), "times", chunk=self.chunk)

    def absolute(self) -> Design:
        return Mapped(self, (), "absolute", chunk=self.chunk)

    def squared(self) -> Design:
        return Mapped(self, (), "squared", chunk=self.chunk)

    def row_variances(self, root: Array) -> Array:
        """(n,) The diagonal of X R R' X'."""
        return self.times(root).squared().matvec(jnp.ones(root.shape[1], root.dtype))

    def variances(self, shares: Array) -> Array:
        """(q,) The variance of each column, under weights that sum to 1."""
        squares = self.squared().rmatvec(shares)
        variances = self.spread(self.rmatvec(shares), shares)
        noise = (64 * jnp.finfo(shares.dtype).eps) ** 2 * squares
        return jnp.where(variances > noise, variances, 0)

    def spread(self, centre: Array, weights: Array) -> Array:
        """(q,) The weighted sums of squares about `centre`."""
        rows = Rows.weighing(weights)
        return self.total(lambda part, rows: part.spread(centre, rows.weights), rows)

    def vectorized(self, rows: Rows) -> tuple[Design, Rows]:
        """The same problem, with any absent rows added that make a sweep faster."""
        return self, rows

    def _chunks(self) -> tuple[int, int]:
        """Their number and size. The last steps back to full size, and so repeats some rows."""
        count = -(-self.height // (self.chunk or self.height))
        return count, min(self.height, _whole_vectors(-(-self.height // count)))

    def total[T](
        self, f: Callable[[Design, Rows], T], rows: Rows, combine: Callable[[T, T], T] = _add
    ) -> T:
        """Sum `f` over chunks of rows, so that its intermediate arrays stay in cache."""
        n, (count, size) = self.height, self._chunks()
        if count == 1:
            return f(self.part(0, n), rows)

        @jax.jit
        def piece(i: Array) -> T:
            start = jnp.minimum(i * size, n - size)
            some = rows.map(lambda x: lax.dynamic_slice_in_dim(x, start, size))
            return f(self.part(start, size), some.without(start + jnp.arange(size) < i * size))

        zero = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(piece, 0))
        return fori_loop(count, lambda i, total: combine(total, piece(i)), zero)

    def _by_row(self, f: Callable[[Design], Array]) -> Array:
        n, (count, size) = self.height, self._chunks()
        starts = jnp.minimum(jnp.arange(count) * size, n - size)
        pieces = lax.map(lambda start: f(self.part(start, size)), starts)
        return lax.dynamic_update_slice(pieces.ravel()[:n], pieces[-1], (n - size,))


class Mapped(Design):
    """What a method makes of each part of a design, computed when it is needed."""

    design: Design
    arguments: tuple[Array, ...]
    method: str = static()

    @property
    def width(self) -> int:
        return jax.eval_shape(lambda: self.part(0, 1)).width

    @property
    def height(self) -> int:
        return self.design.height

    def part(self, start: Any, size: int) -> Design:
        return getattr(self.design.part(start, size), self.method)(*self.arguments)


class Dense(Design):
    """A model matrix held in full."""

    columns: Array  # (q, n): with rows last, every product reads memory in order

    @property
    def width(self) -> int:
        return self.columns.shape[0]

    @property
    def height(self) -> int:
        return self.columns.shape[1]

    def part(self, start: Any, size: int) -> Dense:
        whole = size == self.height
        return Dense(
            self.columns if whole else lax.dynamic_slice_in_dim(self.columns, start, size, axis=1)
        )

    def take(self, rows: Array) -> Dense:
        return Dense(self.columns[:, rows])

    def rescaled(self, divisors: Array) -> Self:
        return self._replace(columns=self.columns / divisors[:, None])

    def centred(self, centre: Array) -> tuple[Self, Array]:
        return self._replace(columns=self.columns - centre[:, None] * self.columns[0]), centre

    def matvec(self, coef: Array) -> Array:
        return dot(coef, self.columns)

    def rmatvec(self, values: Array) -> Array:
        return dot(self.columns, values)

    def gram(self, weights: Array) -> Array:
        return _gram(self.columns, weights)

    def largest(self, like: Array) -> Array:
        return jnp.abs(self.columns).max(axis=1)

    def times(self, matrix: Array) -> Self:
        return self._replace(columns=dot(matrix.T, self.columns))

    def absolute(self) -> Self:
        return self._replace(columns=jnp.abs(self.columns))

    def squared(self) -> Self:
        return self._replace(columns=self.columns**2)

    def spread(self, centre: Array, weights: Array) -> Array:
        return dot((self.columns - centre[:, None]) ** 2, weights)

    def vectorized(self, rows: Rows) -> tuple[Design, Rows]:
        n = self.height
        extra = (0, 0 if 0 < self.chunk < n else _whole_vectors(n) - n)
        design = self._replace(columns=jnp.pad(self.columns, ((0, 0), extra)))
        return design, rows.map(lambda values: jnp.pad(values, extra))


def scattered_rows(n: int, count: int) -> Array:
    """One row from each of `count` equal runs, in no pattern that sorted data could share."""
    index, run = jnp.arange(count, dtype=jnp.uint32), n // count
    within = ((index * np.uint32(2654435769)) >> 8) * 2.0**-24 * run  # by the golden ratio
    return (index * run + within.astype(jnp.uint32)).astype(jnp.int32)


def _whole_vectors(rows: int) -> int:
    """Round up to whole SIMD vectors: a few rows left over can slow `exp` by half."""
    multiple = 16 if rows > 128 else 8
    return -(-rows // multiple) * multiple


def _plain_gram(columns: Array, weights: Array) -> Array:
    """Wide ones by bands of the lower triangle, which saves nearly half the products."""
    q = len(columns)
    count = min(q // _BAND, 6)
    if count < 2:
        return dot(columns * weights[None], columns.T)
    bands = [
        jnp.pad(dot(columns[a:b] * weights[None], columns[:b].T), ((0, 0), (0, q - b)))
        for a, b in itertools.pairwise(q * i // count for i in range(count + 1))
    ]
    lower = jnp.concatenate(bands)
    return jnp.where(jnp.tri(q, dtype=bool), lower, lower.T)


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
