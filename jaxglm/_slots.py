"""A sparse matrix on the host, with a fixed number of entries in each row."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

MAX_COLUMNS = 8192  # a fit holds about ten q by q matrices, which is 5 GB at this size


@dataclass(frozen=True)
class Slots:
    """Row i holds `values[s][i]` in column `columns[s][i]`, for each slot s.

    A numeric predictor is a slot whose column is one integer for all rows. A factor under
    treatment coding is one slot, whose value is zero at the reference level.
    """

    columns: tuple[Any, ...]
    values: tuple[np.ndarray, ...]
    shape: tuple[int, int]

    @staticmethod
    def of_numbers(columns: Iterable[np.ndarray]) -> "Slots":
        values = tuple(columns)
        return Slots(tuple(range(len(values))), values, (len(values[0]), len(values)))

    @staticmethod
    def of_codes(codes: np.ndarray, contrasts: np.ndarray) -> "Slots":
        """The rows `contrasts.T[codes]`, for contrasts of shape (columns, levels)."""
        depth = (contrasts != 0).sum(axis=0).max(initial=0)
        if depth == len(contrasts):
            return Slots(tuple(range(depth)), tuple(contrasts[:, codes]), (len(codes), depth))
        order = np.argsort(contrasts == 0, axis=0, kind="stable")[:depth]
        values = np.take_along_axis(contrasts, order, axis=0)
        columns = tuple(slot[codes] for slot in order.astype(np.int32))
        return Slots(columns, tuple(slot[codes] for slot in values), (len(codes), len(contrasts)))

    @staticmethod
    def product(factors: Sequence["Slots"], scale: float = 1) -> "Slots":
        """An interaction: every product of one column from each, the first varying fastest."""
        if len(factors) == 1 and scale == 1:
            return Slots(**vars(factors[0]))
        widths = [factor.shape[1] for factor in factors]
        strides = [math.prod(widths[:i]) for i in range(len(widths))]
        columns = itertools.product(*(factor.columns for factor in factors))
        values = itertools.product(*(factor.values for factor in factors))
        return Slots(
            tuple(sum(c * s for c, s in zip(each, strides, strict=True)) for each in columns),
            tuple(math.prod(each, start=np.asarray(scale, float)) for each in values),
            (factors[0].shape[0], math.prod(widths)),
        )

    @staticmethod
    def joined(blocks: Sequence["Slots"], n: int) -> "Slots":
        """Side by side."""
        starts = [0, *itertools.accumulate(int(block.shape[1]) for block in blocks)]
        columns = (c + start for b, start in zip(blocks, starts, strict=False) for c in b.columns)
        return Slots(tuple(columns), tuple(v for b in blocks for v in b.values), (n, starts[-1]))

    def first_invalid(self) -> tuple[int, int, float] | None:
        """The row, column and value of an entry that is NaN or infinite."""
        for columns, values in zip(self.columns, self.values, strict=True):
            if not (finite := np.isfinite(values)).all():
                row = int(finite.argmin())
                return row, int(np.broadcast_to(columns, len(values))[row]), values[row]
        return None

    def toarray(self) -> np.ndarray:
        dense, rows = np.zeros(self.shape, order="F"), np.arange(self.shape[0])
        for columns, values in zip(self.columns, self.values, strict=True):
            dense[rows if np.ndim(columns) else slice(None), columns] += values
        return dense
