"""A formula's expressions on one table: which rows have a value, and what it is.

As in R, an expression that looks at other rows sees them before any incomplete one is dropped.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from jaxglm._model.formula.dependence import Reach, known_reach, observed_reach, required
from jaxglm._model.formula.expression import Expression, learns
from jaxglm._model.formula.values import is_missing, taken
from jaxglm._model.table import frame_of


class Evaluation:
    """`weights` says how often each row counts. `reach` is filled in on the training rows."""

    def __init__(
        self,
        columns: Mapping[str, pd.Series],
        weights: np.ndarray,
        categories: Mapping[str, pd.CategoricalDtype],
        reach: dict[str, Reach],
    ) -> None:
        self.columns, self.weights = columns, weights
        self._categories, self._reach = categories, reach
        self._known = {name: column.notna().to_numpy() for name, column in columns.items()}
        self._evaluated: dict[str, tuple[Any, np.ndarray]] = {}

    def frame(self, names: Iterable[str], rows: np.ndarray) -> pd.DataFrame:
        """With the categories of the training data, so that their order and codes carry over."""
        frame = frame_of({name: self.columns[name] for name in names}, rows)
        for name in self._categories.keys() & set(frame):
            if (column := frame[name]).dtype is not (dtype := self._categories[name]):
                codes = dtype.categories.get_indexer(column)
                # As objects, unseen numbers too are reported as levels.
                seen = ((codes >= 0) | column.isna()).all()
                frame[name] = (
                    pd.Categorical.from_codes(codes, dtype=dtype) if seen else column.astype(object)
                )
        return frame

    def _having(self, names: Iterable[str]) -> np.ndarray:
        return np.logical_and.reduce(
            [np.ones(len(self.weights), bool), *(self._known[x] for x in names)]
        )

    def _reach_of(self, expression: Expression) -> Reach:
        if expression.text not in self._reach:
            if (reach := known_reach(expression)) is None:
                rows = self._having(required(expression)) & (self.weights > 0)
                frame = self.frame(expression.variables, rows)
                reach = observed_reach(expression, frame) if rows.any() else Reach.ROW
            if reach > Reach.ROW and np.any((self.weights != 0) & (self.weights != 1)):
                raise ValueError(
                    f"`{expression.text}` depends on the other rows, and cannot count them by "
                    "`freq_weights`. Use center() or scale(), or compute it as a column."
                )
            self._reach[expression.text] = reach
        return self._reach[expression.text]

    def _widely(self, expression: Expression) -> tuple[Any, np.ndarray]:
        """Its values on every row that it may look at, and which those are."""
        if expression.text not in self._evaluated:
            # Functions that we do not know may not cope with missing values.
            known = known_reach(expression) is not None
            rows = self._having([] if known else required(expression)) & (self.weights > 0)
            rows |= self._reach_of(expression) >= Reach.LAGGED
            values = expression.evaluate(self.frame(expression.variables, rows), self.weights[rows])
            self._evaluated[expression.text] = values, rows
        return self._evaluated[expression.text]

    def complete(self, expression: Expression) -> np.ndarray:
        """(n,) The rows for which nothing is missing. A NaN that a transform makes is not."""
        if expression.is_column:
            return self._known[expression.text]
        complete, whole = self._having(required(expression)), self._having(expression.variables)
        ordered = self._reach_of(expression) >= Reach.LAGGED
        if (ordered and complete.any()) or (complete & ~whole & (self.weights > 0)).any():
            values, rows = self._widely(expression)
            complete[rows] &= ~(is_missing(values) & (ordered | ~whole[rows]))
        return complete

    def values(self, expression: Expression, rows: np.ndarray) -> Any:
        """For some of the rows that are `complete`."""
        if expression.is_column:
            return self.frame(expression.variables, rows)[expression.text]
        narrow = self._reach_of(expression) is Reach.ROW and expression.text not in self._evaluated
        if narrow and not any(map(learns, expression.calls())):
            return expression.evaluate(self.frame(expression.variables, rows))
        values, own = self._widely(expression)
        return taken(values, rows[own])
