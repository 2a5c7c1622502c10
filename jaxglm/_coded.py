"""A model matrix of a few full columns and a few more entries in each row, as factors give."""

from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxglm._design import Dense, Design, Mapped
from jaxglm._precision import dot
from jaxglm._streamed import Compressed, Source

_CHUNK = 2**15  # rows; each chunk of a sweep yields a whole q by q matrix, so they are long
_DENSE_ENTRIES = 2**20
_SCATTER_COST = 40  # of one scattered addition, in the multiplications of a matrix product
_UNCHECKED: Any = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


class Codes(Source):
    """Row i holds `full[:, i]` in the columns `places`, and `values[:, i]` in `codes[:, i]`.

    No row has two entries for one column, unless one is zero.
    """

    full: Any  # (d, n)
    places: Any  # (d,)
    codes: Any  # (s, n)
    values: Any  # (s, n)

    def design(self, present: Array, intercept: bool, chunk: int) -> "Coded":
        (n, p), shift = self.shape, int(intercept)
        full = jnp.concatenate([jnp.ones((shift, n), self.dtype), self.full])
        return Coded(
            Dense(jnp.where(present, full, 0)),
            jnp.concatenate([jnp.zeros(shift, jnp.int32), self.places + shift]),
            self.codes + shift,
            jnp.where(present, self.values, 0).astype(self.dtype),
            jnp.zeros(p + shift, self.dtype),
            chunk=max(_CHUNK, (p + shift) ** 2 // 4),
        )


def sparse_source(X: Any, dtype: DTypeLike) -> Source:
    """A SciPy CSR array with no duplicates: as codes if they are small and fast, else as it is."""
    (n, p), dtype, lengths = X.shape, np.dtype(dtype), np.diff(X.indptr)
    places = np.flatnonzero(np.bincount(X.indices, minlength=p) > 0.9 * n).astype(np.int32)
    others = np.setdiff1d(np.arange(p, dtype=np.int32), places)
    rest = X[:, others] if len(places) else X
    counts = np.diff(rest.indptr)
    depth = int(counts.max())
    if _SCATTER_COST * depth**2 > p**2 or depth > 3 + 5 * counts.mean():
        return Compressed((n, p), dtype, X.indptr, X.indices, X.data, int(lengths.max()))
    filled = np.arange(depth) < counts[:, None]
    codes, values = np.zeros((depth, n), np.int32), np.zeros((depth, n), rest.dtype)
    codes.T[filled], values.T[filled] = others[rest.indices], rest.data
    full = X[:, places].T.toarray("C").astype(dtype, copy=False)
    return Codes((n, p), dtype, full, places, codes, values)


class Coded(Design):
    """`Codes` as an operator, whose products are gathers and segment sums."""

    full: Dense
    places: Array
    codes: Array
    values: Array
    zeros: Array  # (q,)

    @property
    def width(self) -> int:
        return len(self.zeros)

    @property
    def height(self) -> int:
        return self.codes.shape[1]

    def _with_rows(self, full: Dense, codes: Array, values: Array) -> "Coded":
        return Coded(full, self.places, codes, values, self.zeros)

    def part(self, start: Any, size: int) -> "Coded":
        slots = (lax.dynamic_slice_in_dim(x, start, size, 1) for x in (self.codes, self.values))
        return self._with_rows(self.full.part(start, size), *slots)

    def take(self, rows: Array) -> "Coded":
        return self._with_rows(self.full.take(rows), self.codes[:, rows], self.values[:, rows])

    def _each_entry(self, per_column: Array) -> Array:
        return per_column.at[self.codes].get(**_UNCHECKED)

    def _plus_coded(self, start: Array, coef: Array) -> Array:
        """`start` plus the coded entries' product with a vector or a matrix."""

        def add(total: Array, slot: tuple[Array, Array]) -> tuple[Array, None]:
            return total + (coef.at[slot[0]].get(**_UNCHECKED).T * slot[1]).T, None

        return lax.scan(add, start, (self.codes, self.values), unroll=8)[0]

    def _sums(self, per_row: Array, values: Array) -> Array:
        """By column, the sums over the coded entries of `values` times `per_row`."""

        def add(total: Array, slot: tuple[Array, Array]) -> tuple[Array, None]:
            return total.at[slot[0]].add((slot[1] * per_row).T, **_UNCHECKED), None

        zeros = jnp.zeros((self.width, *per_row.shape[:-1]), per_row.dtype)
        return lax.scan(add, zeros, (self.codes, values))[0]

    def rescaled(self, divisors: Array) -> Self:
        values = self.values / self._each_entry(divisors)
        return self._replace(full=self.full.rescaled(divisors[self.places]), values=values)

    def centred(self, centre: Array) -> tuple[Self, Array]:
        full, taken = self.full.centred(centre[self.places])
        return self._replace(full=full), self.zeros.at[self.places].set(taken)

    def matvec(self, coef: Array) -> Array:
        return self._plus_coded(self.full.matvec(coef[self.places]), coef)

    def rmatvec(self, values: Array) -> Array:
        return self._sums(values, self.values).at[self.places].add(self.full.rmatvec(values))

    def gram(self, weights: Array) -> Array:
        q, places = self.width, self.places

        def add(total: Array, pair: Array) -> tuple[Array, None]:
            (i, j), codes, values = pair, self.codes, self.values
            products = weights * values[i] * values[j] * jnp.where(i == j, 0.5, 1)
            return total.at[codes[i] * q + codes[j]].add(products, **_UNCHECKED), None

        half = jnp.zeros(q * q, weights.dtype)
        if len(self.codes):
            half = lax.scan(add, half, jnp.stack(np.triu_indices(len(self.codes)), axis=1))[0]
        mixed = self._sums(self.full.columns * weights, self.values)
        mixed = mixed.at[places].add(self.full.gram(weights) / 2)
        half = half.reshape(q, q).at[:, places].add(mixed)
        return half + half.T

    def largest(self, like: Array) -> Array:
        coded = self.zeros.at[self.codes].max(jnp.abs(self.values), **_UNCHECKED)
        return coded.at[self.places].max(self.full.largest(like))

    def times(self, matrix: Array) -> Design:
        return Mapped(self, (matrix,), "product", chunk=_DENSE_ENTRIES // matrix.shape[1] + 1)

    def product(self, matrix: Array) -> Dense:
        return Dense(self._plus_coded(dot(self.full.columns.T, matrix[self.places]), matrix).T)

    def absolute(self) -> Self:
        return self._replace(full=self.full.absolute(), values=jnp.abs(self.values))

    def squared(self) -> Self:
        return self._replace(full=self.full.squared(), values=self.values**2)

    def spread(self, centre: Array, weights: Array) -> Array:
        stored = self.values != 0
        squares = self._sums(weights, stored * (self.values - self._each_entry(centre)) ** 2)
        squares += centre**2 * jnp.maximum(weights.sum() - self._sums(weights, stored), 0)
        return squares.at[self.places].set(self.full.spread(centre[self.places], weights))
