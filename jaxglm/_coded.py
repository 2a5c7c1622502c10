"""A model matrix of a few full columns and a few codes in each row, as factors give.

The coded part is Z T. Z has one entry for each of a row's codes, and the small sparse table T says
what each code puts in each column. Sums over the rows are taken by code, and then folded by T.
"""

from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxglm._control import cond, while_loop
from jaxglm._design import Dense, Design, Mapped
from jaxglm._lanes import any_lane
from jaxglm._precision import dot, tolerances
from jaxglm._streamed import Compressed, Source
from jaxglm._tree import Record, cast, static

_CHUNK = 2**15  # rows
_DENSE_ENTRIES = 2**20
_SCATTER_COST = 40  # of one scattered addition, in the multiplications of a matrix product
_UNCHECKED: Any = frozendict({"mode": "promise_in_bounds", "wrap_negative_indices": False})


class Lookup(Record):
    """A sparse table: the code `codes[i]` puts `entries[i]` in the column `columns[i]`."""

    codes: Any
    columns: Any
    entries: Any
    shape: tuple[int, int] = static()

    def times(self, coef: Array) -> Array:
        """T `coef`, for a vector or a matrix."""
        return _sum_by(self.codes, self.shape[0], (_at(coef, self.columns).T * self.entries).T)

    def fold(self, by_code: Array) -> Array:
        """T' `by_code`, for a vector or a matrix."""
        return _sum_by(self.columns, self.shape[1], (_at(by_code, self.codes).T * self.entries).T)


def _at(values: Array, index: Array) -> Array:
    return values.at[index].get(**_UNCHECKED)


def _sum_by(index: Array, count: int, values: Array) -> Array:
    return jnp.zeros((count, *values.shape[1:]), values.dtype).at[index].add(values, **_UNCHECKED)


class Codes(Source):
    """Row i has `full[:, i]` in the columns `places`, plus `values[:, i] @ table[codes[:, i]]`.

    No row has two entries for one column, unless one is zero.
    """

    full: Any  # (d, n)
    places: Any  # (d,)
    codes: Any  # (s, n)
    values: Any  # (s, n), or None if all are 1
    table: Lookup

    def design(self, present: Array, intercept: bool, chunk: int) -> Coded:
        (n, p), shift, blank = self.shape, int(intercept), self.table.shape[0]
        full = jnp.concatenate([jnp.ones((shift, n), self.dtype), self.full.astype(self.dtype)])
        table = cast(self.table, self.dtype)
        values = None if self.values is None else jnp.where(present, self.values, 0)
        return Coded(
            Dense(jnp.where(present, full, 0)),
            jnp.concatenate([jnp.zeros(shift, jnp.int32), self.places + shift]),
            jnp.where(present, self.codes, blank),
            None if values is None else values.astype(self.dtype),
            table._replace(columns=table.columns + shift, shape=(blank + 1, p + shift)),
            chunk=_CHUNK,
        )


def sparse_source(X: Any, dtype: DTypeLike) -> Source:
    """A SciPy CSR array with no duplicates: as codes if they are small and fast, else as it is."""
    (n, p), dtype, lengths = X.shape, np.dtype(dtype), np.diff(X.indptr)
    places = np.flatnonzero(np.bincount(X.indices, minlength=p) > 0.9 * n).astype(np.int32)
    others = np.setdiff1d(np.arange(p, dtype=np.int32), places)
    rest = X[:, others] if len(places) else X
    counts = np.diff(rest.indptr)
    depth = int(counts.max())
    if not 0 < _SCATTER_COST * depth**2 <= p**2 or depth > 3 + 5 * counts.mean():
        return Compressed((n, p), dtype, X.indptr, X.indices, X.data, int(lengths.max()))
    filled, count = np.arange(depth) < counts[:, None], len(others)
    codes, values = np.zeros((depth, n), np.int32), np.zeros((depth, n), rest.dtype)
    codes.T[filled], values.T[filled] = rest.indices, rest.data
    table = Lookup(np.arange(count, dtype=np.int32), others, np.ones(count), (count, p))
    return Codes((n, p), dtype, X[:, places].T.toarray("C"), places, codes, values, table)


class Coded(Design):
    """`Codes` as an operator, whose products are gathers and segment sums."""

    full: Dense
    places: Array
    codes: Array
    values: Array | None
    table: Lookup

    @property
    def width(self) -> int:
        return self.table.shape[1]

    @property
    def height(self) -> int:
        return self.codes.shape[1]

    def for_gram(self) -> Self:
        return self._replace(chunk=self.chunk and max(self.chunk, self.table.shape[0] ** 2 // 4))

    def part(self, start: Any, size: int) -> Coded:
        def cut(x: Any) -> Any:
            return None if x is None else lax.dynamic_slice_in_dim(x, start, size, 1)

        full = self.full.part(start, size)
        return Coded(full, self.places, cut(self.codes), cut(self.values), self.table)

    def take(self, rows: Array) -> Coded:
        values = None if self.values is None else self.values[:, rows]
        return Coded(self.full.take(rows), self.places, self.codes[:, rows], values, self.table)

    def _valued(self, slot: Array, per_row: Array) -> Array:
        return per_row if self.values is None else (per_row.T * self.values[slot]).T

    def _plus_coded(self, start: Array, coef: Array) -> Array:
        """`start` plus the coded part's product with a vector or a matrix."""
        by_code = self.table.times(coef)

        def add(total: Array, slot: Array) -> tuple[Array, None]:
            return total + self._valued(slot, _at(by_code, self.codes[slot])), None

        return lax.scan(add, start, jnp.arange(len(self.codes)), unroll=8)[0]

    def _by_code(self, per_row: Array) -> Array:
        """Z' `per_row`."""

        def add(total: Array, slot: Array) -> tuple[Array, None]:
            return total.at[self.codes[slot]].add(self._valued(slot, per_row), **_UNCHECKED), None

        zeros = jnp.zeros(self.table.shape[0], per_row.dtype)
        return lax.scan(add, zeros, jnp.arange(len(self.codes)))[0]

    def _pairs(self) -> Array:
        return jnp.stack(np.triu_indices(len(self.codes)), axis=1)

    def _cells(self, pair: Array, per_row: Array) -> tuple[Array, Array]:
        """For two slots, each row's place in the flattened half of Z'Z, and what it has there."""
        i, j = pair
        products = self._valued(i, self._valued(j, per_row)) * jnp.where(i == j, 0.5, 1)
        return self.codes[i] * self.table.shape[0] + self.codes[j], products

    def rescaled(self, divisors: Array) -> Self:
        table = self.table._replace(entries=self.table.entries / divisors[self.table.columns])
        if self.values is not None:  # its values move too, so that they are safe to square
            largest = self._largest_by_code()
            unit = jnp.where(largest > 0, largest / jnp.frexp(largest)[0] / 2, 1)
            table = table._replace(entries=table.entries * unit[table.codes])
            self = self._replace(values=self.values / _at(unit, self.codes))
        return self._replace(full=self.full.rescaled(divisors[self.places]), table=table)

    def centred(self, centre: Array) -> tuple[Self, Array]:
        full, taken = self.full.centred(centre[self.places])
        return self._replace(full=full), jnp.zeros_like(centre).at[self.places].set(taken)

    def matvec(self, coef: Array) -> Array:
        return self._plus_coded(self.full.matvec(coef[self.places]), coef)

    def rmatvec(self, values: Array) -> Array:
        coded = self.table.fold(self._by_code(values))
        return coded.at[self.places].add(self.full.rmatvec(values))

    def gram(self, weights: Array) -> Array:
        count, fold, places = self.table.shape[0], self.table.fold, self.places

        def add(total: Array, pair: Array) -> tuple[Array, None]:
            cells, products = self._cells(pair, weights)
            return total.at[cells].add(products, **_UNCHECKED), None

        half = lax.scan(add, jnp.zeros(count**2, weights.dtype), self._pairs())[0]
        mixed = lax.map(lambda column: self._by_code(column * weights), self.full.columns)
        mixed = fold(mixed.T).at[places].add(self.full.gram(weights) / 2)
        half = fold(fold(half.reshape(count, count)).T).at[:, places].add(mixed)
        return half + half.T

    def _largest_by_code(self) -> Array:
        zeros = jnp.zeros(self.table.shape[0], self.table.entries.dtype)
        sizes = 1 if self.values is None else jnp.abs(self.values)
        return zeros.at[self.codes].max(sizes, **_UNCHECKED)

    def largest(self, like: Array) -> Array:
        table = self.table
        sizes = self._largest_by_code()[table.codes] * jnp.abs(table.entries)
        coded = jnp.zeros(self.width, sizes.dtype).at[table.columns].max(sizes)
        return coded.at[self.places].max(self.full.largest(like))

    def times(self, matrix: Array) -> Design:
        return Combined(self, (matrix,), "product", chunk=_DENSE_ENTRIES // matrix.shape[1] + 1)

    def product(self, matrix: Array) -> Dense:
        return Dense(self._plus_coded(dot(self.full.columns.T, matrix[self.places]), matrix).T)

    def row_variances(self, root: Array) -> Array:
        """From the entries of R R' that each row meets, unless too many digits cancel."""
        cov = dot(root, root.T)
        cells = self.table.times(self.table.times(cov).T).ravel()

        def add_pair(total: Array, pair: Array) -> tuple[Array, None]:
            at, products = self._cells(pair, jnp.ones_like(total))
            return total + 2 * products * _at(cells, at), None

        def add_column(total: Array, each: tuple[Array, Array]) -> tuple[Array, None]:
            column, row = each
            partners = self._plus_coded(self.full.matvec(row[self.places]), 2 * row)
            return total + column * partners, None

        total = lax.scan(add_pair, jnp.zeros(self.height, root.dtype), self._pairs())[0]
        total = lax.scan(add_column, total, (self.full.columns, cov[self.places]))[0]
        terms = self.absolute().matvec(jnp.sqrt(jnp.diagonal(cov))) ** 2
        lost = any_lane(_has_lost_digits(total, terms).any())
        return cond(lost, lambda: Design.row_variances(self, root), lambda: total)

    def absolute(self) -> Self:
        return self._each_entry(self.full.absolute(), jnp.abs)

    def squared(self) -> Self:
        return self._each_entry(self.full.squared(), jnp.square)

    def _each_entry(self, full: Dense, f: Any) -> Self:
        table = self.table._replace(entries=f(self.table.entries))
        values = None if self.values is None else f(self.values)
        return self._replace(full=full, values=values, table=table)

    def spread(self, centre: Array, weights: Array) -> Array:
        """By column: the spread within each of its codes, between them, and of the other rows."""
        table, stored = self.table, None if self.values is None else self.values != 0
        mass = self._replace(values=stored)._by_code(weights)
        mean, within = self._by_code(weights) / jnp.where(mass > 0, mass, 1), 0 * mass
        if self.values is not None:
            squares = jnp.where(self.values != 0, self.values - _at(mean, self.codes), 0) ** 2
            within = self._replace(values=squares)._by_code(weights)
        mass, mean, within = (x[table.codes] for x in (mass, mean, within))
        between = mass * (mean * table.entries - centre[table.columns]) ** 2
        parts = within * table.entries**2 + between
        squares, covered = (_sum_by(table.columns, self.width, x) for x in (parts, mass))
        squares += centre**2 * jnp.maximum(weights.sum() - covered, 0)
        return squares.at[self.places].set(self.full.spread(centre[self.places], weights))


class Combined(Mapped):
    """X U for a coded X, whose Gram matrix needs no dense product."""

    def gram(self, weights: Array) -> Array:
        """U' (X'WX) U, with the columns in which that has cancelled taken again from the rows."""
        design, (U,) = self.design, self.arguments
        plain = design.gram(weights)
        gram, terms = dot(U.T, dot(plain, U)), dot(jnp.abs(jnp.diagonal(plain)), U**2)
        # An entry is as accurate as its column is small, so the smallest columns come last.
        sizes = jnp.abs(jnp.diagonal(gram)) / terms

        def redo(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            gram, lost = carry
            j = jnp.where(lost, sizes, -1).argmax()
            column = dot(design.rmatvec(weights * design.matvec(U[:, j])), U)
            return gram.at[j].set(column).at[:, j].set(column), lost.at[j].set(False)

        lost = _has_lost_digits(jnp.diagonal(gram), terms)
        return while_loop(lambda carry: carry[1].any(), redo, (gram, lost))[0]


def _has_lost_digits(total: Array, terms: Array) -> Array:
    """Whether a sum is too small, beside the size of its terms, to be used in a factor."""
    limits = tolerances(total.dtype)
    return limits.eps * terms > limits.factor / 10 * jnp.abs(total)
