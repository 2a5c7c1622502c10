"""A formula's model matrix on the host, with its factors still as codes."""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from numpy.typing import DTypeLike

from jaxglm._coded import Codes, Lookup
from jaxglm._streamed import ALIGNMENT

_DENSE_ENTRIES = 2**20  # up to which a dense matrix is faster, and shares its compiled programs
_CODE_COST = 4  # of a slot with codes, in dense columns


class Slot(NamedTuple):
    """Some columns, whose row i is `values[i] * table[codes[i]]`."""

    table: Lookup
    codes: Any = None  # (n,), or None for a number, whose table has one row
    values: Any = None  # (n,), or None if all are 1

    @property
    def n_codes(self) -> int:
        return self.table.shape[0]

    def shifted(self, start: int, width: int) -> Slot:
        table = self.table
        moved = table._replace(columns=table.columns + start, shape=(self.n_codes, width))
        return self._replace(table=moved)

    def joint_codes(self, other: Slot) -> np.ndarray | None:
        if self.codes is None or other.codes is None:
            return other.codes if self.codes is None else self.codes
        return self.codes + self.n_codes * other.codes

    def times(self, other: Slot) -> Slot:
        """Every product of a column of each, with this one's varying fastest."""
        a, b = self.table, other.table
        table = Lookup(
            np.add.outer(a.shape[0] * b.codes, a.codes).ravel(),
            np.add.outer(a.shape[1] * b.columns, a.columns).ravel(),
            np.multiply.outer(b.entries, a.entries).ravel(),
            (a.shape[0] * b.shape[0], a.shape[1] * b.shape[1]),
        )
        values = [x for x in (self.values, other.values) if x is not None]
        product = functools.reduce(np.multiply, values) if values else None
        return Slot(table, self.joint_codes(other), product)

    def plus(self, other: Slot) -> Slot:
        """Two factors as one, with a code for each pair of their levels."""
        a, b = self.table, other.table
        pairs = np.arange(a.shape[0] * b.shape[0]).reshape(b.shape[0], a.shape[0])
        table = Lookup(
            np.append(pairs[:, a.codes], pairs.T[:, b.codes]),
            np.append(np.tile(a.columns, b.shape[0]), np.tile(b.columns, a.shape[0])),
            np.append(np.tile(a.entries, b.shape[0]), np.tile(b.entries, a.shape[0])),
            (pairs.size, a.shape[1]),
        )
        return Slot(table, self.joint_codes(other))


def _single(column: int, width: int, entry: float = 1.0) -> Lookup:
    return Lookup(np.zeros(1, int), np.array([column]), np.array([entry]), (1, width))


def _sparse(table: Lookup) -> Any:
    return scipy.sparse.csr_array((table.entries, (table.codes, table.columns)), table.shape)


@dataclass(frozen=True)
class Slots:
    """The sum of slots that share no column. It multiplies and takes rows as an array does."""

    slots: tuple[Slot, ...]
    shape: tuple[int, int]

    __array_ufunc__ = None  # so that `array @ slots` is left to this class

    @staticmethod
    def of_numbers(columns: Iterable[np.ndarray]) -> Slots:
        values = tuple(columns)
        slots = (Slot(_single(j, len(values)), None, x) for j, x in enumerate(values))
        return Slots(tuple(slots), (len(values[0]), len(values)))

    @staticmethod
    def of_codes(codes: np.ndarray, contrasts: Any) -> Slots:
        """The rows `contrasts[codes]`, for sparse contrasts with a row for each level."""
        contrasts = contrasts.tocoo()
        table = Lookup(contrasts.row, contrasts.col, contrasts.data, contrasts.shape)
        return Slots((Slot(table, codes.astype(np.int32)),), (len(codes), contrasts.shape[1]))

    @staticmethod
    def product(factors: Sequence[Slots], scale: float = 1) -> Slots:
        """An interaction: every product of one column from each, the first varying fastest."""
        constant = [] if scale == 1 else [Slot(_single(0, 1, scale))]
        choices = itertools.product(*(factor.slots for factor in factors))
        return Slots(
            tuple(functools.reduce(Slot.times, [*each, *constant]) for each in choices),
            (factors[0].shape[0], math.prod(factor.shape[1] for factor in factors)),
        )

    @staticmethod
    def joined(blocks: Sequence[Slots], n: int) -> Slots:
        """Side by side."""
        *starts, width = [0, *itertools.accumulate(int(block.shape[1]) for block in blocks)]
        placed = zip(blocks, starts, strict=True)
        return Slots(tuple(x.shifted(at, width) for b, at in placed for x in b.slots), (n, width))

    def first_invalid(self) -> tuple[int, int, float] | None:
        """The row, column and value of an entry that is NaN or infinite."""
        for table, codes, values in self.slots:
            if values is not None and not (finite := np.isfinite(values)).all():
                row = int(finite.argmin())
                own = table.codes == (0 if codes is None else codes[row])
                return row, int(table.columns[own.argmax()]), values[row]
        return None

    def compact(self) -> np.ndarray | Slots:
        """As an array, unless the codes save much time and memory."""
        cost = sum(1 if slot.codes is None else _CODE_COST for slot in self.slots)
        if math.prod(self.shape) <= _DENSE_ENTRIES or self.shape[1] <= cost:
            return self.toarray()
        return self

    def toarray(self) -> np.ndarray:
        if any(slot.n_codes > self.shape[0] for slot in self.slots):
            return self.sparse().toarray("F")  # the tables below would be larger than the result
        dense = np.zeros(self.shape, order="F")
        for table, codes, values in self.slots:
            columns, places = np.unique(table.columns, return_inverse=True)
            small = np.zeros((len(columns), table.shape[0]))
            small[places, table.codes] = table.entries
            block = small if codes is None else small.take(codes, axis=1)
            dense.T[columns] = block if values is None else block * values
        return dense

    def __getitem__(self, rows: np.ndarray) -> np.ndarray | Slots:
        """The rows that a mask selects."""
        slots = (
            Slot(slot.table, *(None if x is None else x[rows] for x in slot[1:]))
            for slot in self.slots
        )
        return Slots(tuple(slots), (int(rows.sum()), self.shape[1])).compact()

    def __mul__(self, factors: np.ndarray) -> Slots:
        """Each column times its own factor."""
        tables = (x.table for x in self.slots)
        scaled = (x._replace(entries=x.entries * factors[x.columns]) for x in tables)
        slots = (x._replace(table=table) for x, table in zip(self.slots, scaled, strict=True))
        return Slots(tuple(slots), self.shape)

    def __abs__(self) -> Slots:
        slots = (
            Slot(table._replace(entries=abs(table.entries)), codes, x if x is None else abs(x))
            for table, codes, x in self.slots
        )
        return Slots(tuple(slots), self.shape)

    def __matmul__(self, coef: np.ndarray) -> np.ndarray:
        total = np.zeros((self.shape[0], *coef.shape[1:]))
        for table, codes, values in self.slots:
            by_code = _sparse(table) @ coef
            part = by_code if codes is None else by_code.take(codes, axis=0)
            total += part if values is None else (part.T * values).T
        return total

    def __rmatmul__(self, per_row: np.ndarray) -> Any:
        return sum(per_row @ self._indicator(x) @ _sparse(x.table) for x in self.slots)

    def _indicator(self, slot: Slot) -> Any:
        n = self.shape[0]
        codes = np.zeros(n, np.int32) if slot.codes is None else slot.codes
        values = np.ones(n) if slot.values is None else slot.values
        return scipy.sparse.csr_array((values, codes, np.arange(n + 1)), (n, slot.n_codes))

    def sparse(self) -> Any:
        """As a SciPy CSR array."""
        indicators = scipy.sparse.hstack([self._indicator(x) for x in self.slots], "csr")
        return indicators @ scipy.sparse.vstack([_sparse(x.table) for x in self.slots], "csr")

    def source(self) -> Codes:
        """For the solvers."""
        n = self.shape[0]
        numbers = [slot for slot in self.slots if slot.codes is None]
        factors = [slot for slot in self.slots if slot.values is None]
        slopes = [x for x in self.slots if x.codes is not None and x.values is not None]
        spare = math.isqrt(2 * n) - sum(slot.n_codes for slot in slopes)
        coded = [functools.reduce(Slot.plus, group) for group in _groups(factors, spare)] + slopes
        *starts, count = [0, *itertools.accumulate(slot.n_codes for slot in coded)]
        full, codes = _aligned((len(numbers), n), float), _aligned((len(coded), n), np.int32)
        for row, slot in zip(full, numbers, strict=True):
            np.multiply(slot.values, slot.table.entries[0], row)
        for row, slot, start in zip(codes, coded, starts, strict=True):
            np.add(slot.codes, start, row)
        table = Lookup(
            np.concatenate([x.table.codes + at for x, at in zip(coded, starts, strict=True)]),
            np.concatenate([slot.table.columns for slot in coded]),
            np.concatenate([slot.table.entries for slot in coded]),
            (count, self.shape[1]),
        )
        values = None
        if slopes:
            values = np.stack([np.ones(n) if x.values is None else x.values for x in coded])
        places = np.array([slot.table.columns[0] for slot in numbers], np.int32)
        return Codes(self.shape, full.dtype, full, places, codes, values, table)


def _aligned(shape: tuple[int, int], dtype: DTypeLike) -> Any:
    """An empty array that JAX will share, and not copy."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % ALIGNMENT :][:size].view(dtype).reshape(shape)


def _groups(factors: list[Slot], spare: int) -> list[list[Slot]]:
    """The fewest groups of factors to code jointly, with about `spare` codes in all.

    A curvature costs a pass over the rows for each pair of groups, and a cell for each two codes.
    """

    def size(group: list[Slot]) -> int:
        return math.prod(slot.n_codes for slot in group)

    for count in range(1, len(factors) + 1):
        groups: list[list[Slot]] = [[] for _ in range(count)]
        for factor in sorted(factors, key=lambda slot: -slot.n_codes):
            min(groups, key=size).append(factor)
        if sum(map(size, groups)) <= max(spare, 1.1 * sum(slot.n_codes for slot in factors)):
            return groups
    return []
