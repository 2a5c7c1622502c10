"""A model matrix that stays where the caller has it, and is read a chunk of rows at a time."""

import mmap
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike
from numpy.lib.stride_tricks import as_strided

from jaxglm._design import Dense, Design
from jaxglm._precision import dot
from jaxglm._tree import Stored, static

ALIGNMENT = 64  # bytes; JAX shares a NumPy array that is aligned so, and copies any other


class Source(Stored):
    """X in a form other than a plain array. Its rows are finite wherever they count."""

    shape: tuple[int, int] = static()
    dtype: Any = static()  # of the fit

    def design(self, present: Array, intercept: bool, chunk: int) -> Design:
        ones = jnp.ones(self.shape[1] + intercept, self.dtype)
        return Streamed(self, present, ones, 0 * ones, chunk=chunk)

    def rows(self, at: Array) -> Array:
        """(m, p) Any m rows."""
        raise NotImplementedError

    def run(self, start: Any, size: int) -> Array:
        """(size, p) Consecutive rows."""
        return self.rows(start + jnp.arange(size))


class Strided(Source):
    """A dense X in C or Fortran order, such as a memory-mapped one."""

    memory: Any
    first: Any  # where X begins in it
    by_rows: bool = static()

    @staticmethod
    def of(X: np.ndarray, dtype: DTypeLike) -> Strided:
        by_rows = not X.flags.f_contiguous
        flat = X.ravel("C" if by_rows else "F")
        # Begin at the aligned address just before X. That is on the same page, and is never used.
        first = flat.ctypes.data % ALIGNMENT // flat.itemsize
        before = as_strided(flat, (2,), (-first * flat.itemsize,))[1:]
        # Run past the end too, within its page, lest each address compile its own program.
        room = -(flat.ctypes.data + flat.nbytes) % mmap.PAGESIZE // flat.itemsize
        length = flat.size + min(ALIGNMENT // flat.itemsize, first + room)
        memory = as_strided(before, (length,), flat.strides, writeable=False)
        return Strided(X.shape, np.dtype(dtype), memory, np.int64(first), by_rows)

    def array(self) -> np.ndarray:
        flat = self.memory[self.first :][: self.shape[0] * self.shape[1]]
        return flat.reshape(self.shape, order="C" if self.by_rows else "F")

    def _slices(self, starts: Array, size: int) -> Array:
        return jax.vmap(lambda i: lax.dynamic_slice_in_dim(self.memory, self.first + i, size))(
            starts
        )

    def rows(self, at: Array) -> Array:
        (n, p), at = self.shape, at.astype(self.first.dtype)
        if self.by_rows:
            return self._slices(at * p, p)
        return self.memory[self.first + at + n * jnp.arange(p)[:, None]].T

    def run(self, start: Any, size: int) -> Array:
        n, p = self.shape
        if self.by_rows:
            flat = lax.dynamic_slice_in_dim(self.memory, self.first + start * p, size * p)
            return flat.reshape(size, p)
        return self._slices(start + n * jnp.arange(p), size).T


class Compressed(Source):
    """A sparse X by rows, of which only a chunk is ever dense."""

    starts: Any  # (n + 1,)
    columns: Any
    values: Any
    depth: int = static()  # the most entries in a row

    def rows(self, at: Array) -> Array:
        entries = self.starts[at, None] + jnp.arange(self.depth)
        values = jnp.where(entries < self.starts[at + 1, None], self.values[entries], 0)
        dense = jnp.zeros((len(at), self.shape[1]), values.dtype)
        return dense.at[jnp.arange(len(at))[:, None], self.columns[entries]].add(values)


class Streamed(Design):
    """The columns of a source after an intercept if there is one, scaled and centred as read."""

    source: Source
    present: Array  # (n,) the other rows read as zero
    scale: Array  # (q,)
    centre: Array  # (q,)

    @property
    def width(self) -> int:
        return len(self.scale)

    @property
    def height(self) -> int:
        return self.source.shape[0]

    def _read(self, rows: Array, present: Array) -> Rowwise:
        intercept, dtype = self.width - rows.shape[1], self.scale.dtype
        rows = rows.astype(jnp.promote_types(self.source.dtype, dtype))
        rows = (rows / self.scale[intercept:] - self.centre[intercept:]).astype(dtype)
        ones = jnp.broadcast_to(present, (intercept, len(rows))).astype(dtype)
        return Rowwise(ones, jnp.where(present[:, None], rows, 0))

    def part(self, start: Any, size: int) -> Rowwise:
        present = lax.dynamic_slice_in_dim(self.present, start, size)
        return self._read(self.source.run(start, size), present)

    def take(self, rows: Array) -> Dense:
        return self._read(self.source.rows(rows), self.present[rows]).dense()

    def rescaled(self, divisors: Array) -> Self:
        return self._replace(scale=self.scale * divisors, centre=self.centre / divisors)

    def centred(self, centre: Array) -> tuple[Self, Array]:
        return self._replace(centre=self.centre + centre), centre


class Rowwise(Design):
    """A chunk in the order it was read, since transposing it would cost more than its products."""

    ones: Array  # (1, m) the intercept's column, or (0, m)
    rows: Array  # (m, p)

    @property
    def width(self) -> int:
        return len(self.ones) + self.rows.shape[1]

    def dense(self) -> Dense:
        return Dense(jnp.concatenate([self.ones, self.rows.T]))

    def matvec(self, coef: Array) -> Array:
        first = len(self.ones)
        return dot(self.rows, coef[first:]) + (coef[0] * self.ones[0] if first else 0)

    def rmatvec(self, values: Array) -> Array:
        return jnp.concatenate([dot(self.ones, values), dot(values, self.rows)])

    def gram(self, weights: Array) -> Array:
        slopes = Dense(self.rows.T).gram(weights)
        if not len(self.ones):
            return slopes
        edge = self.rmatvec(weights * self.ones[0])
        return jnp.block([[edge[None]], [edge[1:, None], slopes]])

    def largest(self, like: Array) -> Array:
        return jnp.concatenate([self.ones.max(axis=1), jnp.abs(self.rows).max(axis=0)])

    def times(self, matrix: Array) -> Dense:
        return self.dense().times(matrix)

    def absolute(self) -> Self:
        return self._replace(rows=jnp.abs(self.rows))

    def squared(self) -> Self:
        return self._replace(rows=self.rows**2)

    def spread(self, centre: Array, weights: Array) -> Array:
        return self.dense().spread(centre, weights)
