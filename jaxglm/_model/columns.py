"""Reading a matrix or a table of numbers that may be huge, a few columns at a time."""

from collections.abc import Mapping
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
import scipy.sparse

from jaxglm._model.table import Table, numbers

_SCANNED_ENTRIES = 2**22


class Columns:
    """An `(n, k)` argument, kept as the caller holds it, whose rows are those of `table`."""

    def __init__(self, argument: str, values: Any, table: Table) -> None:
        self.argument, self._values = argument, _readable(argument, values)
        values = self._values
        self.labelled = isinstance(values, dict | pd.DataFrame | nw.DataFrame)
        if isinstance(values, dict):
            self._values = list(values.values())
            self.names = pd.Index(list(values))
            shape = _common_length(argument, values), len(values)
        else:
            shape = values.shape
            if len(shape) != 2:
                raise ValueError(f"`{argument}` must have shape ({len(table)}, k), not {shape}.")
            self.names = pd.Index(values.columns) if self.labelled else pd.RangeIndex(shape[1])
        self._check_rows(shape, table)
        for column in self._values if isinstance(values, dict) else [values]:
            table.check_labels(argument, column)
        self._check_numbers()

    def __len__(self) -> int:
        return len(self.names)

    def _check_rows(self, shape: tuple[int, ...], table: Table) -> None:
        (rows, width), n = shape, len(table)
        if width == 0:
            raise ValueError(f"`{self.argument}` has no columns.")
        # A table of genes by samples often has one more column, of names.
        transposed = rows != n and width in (n, n + self.labelled)
        transposed |= table.index.inferred_type == "string" and self.names.equals(table.index)
        if transposed or rows != n:
            hint = " It looks transposed: each response must be a column." * transposed
            raise ValueError(
                f"`{self.argument}` must have a row for each of the data's {n:,} rows, and has "
                f"shape {tuple(shape)}.{hint}"
            )

    def _check_numbers(self) -> None:
        values = self._values
        if isinstance(values, nw.DataFrame):
            for name, dtype in values.schema.items():
                if not (dtype.is_numeric() or dtype == nw.Boolean):
                    raise ValueError(f"{self._label(name)} must hold numbers, not {dtype}.")
        elif isinstance(values, pd.DataFrame):
            for j in np.flatnonzero([dtype.kind not in "biuf" for dtype in values.dtypes]):
                numbers(self._label(self.names[j]), values.iloc[:, j])
        elif not self.labelled and values.dtype.kind not in "biuf":
            raise ValueError(f"`{self.argument}` must hold real numbers, not {values.dtype}.")

    def _label(self, name: Any) -> str:
        return f"Column {name!r} of `{self.argument}`"

    def read(self, at: slice) -> np.ndarray:
        """(n, m) Some columns as float64, NaN where missing. It may be a view: do not write."""
        values = self._values
        if isinstance(values, list):
            return np.array(list(map(self._floats, self.names[at], values[at], strict=True))).T
        if isinstance(values, pd.DataFrame):
            part = values.iloc[:, at]
            try:
                return part.to_numpy(float)
            except TypeError, ValueError:  # pandas.NA
                return part.to_numpy(object, na_value=np.nan).astype(float)
        if isinstance(values, nw.DataFrame):
            return values[:, at].select(nw.all().cast(nw.Float64)).to_numpy()
        if scipy.sparse.issparse(values):
            part = _coo_columns(values, at) if values.format == "coo" else values[:, at]
            return part.astype(float).toarray()
        return np.asarray(np.ma.filled(values[:, at].astype(float, copy=False), np.nan))

    def _floats(self, name: Any, column: Any) -> np.ndarray:
        array = np.asanyarray(column)
        if array.dtype.kind in "biuf":
            return np.ma.filled(array.astype(float), np.nan)
        return numbers(self._label(name), pd.Series(array))


def _readable(argument: str, values: Any) -> Any:
    if isinstance(values, Mapping):
        return dict(values)
    if scipy.sparse.issparse(values):
        return values if values.format in ("csc", "csr", "coo") else values.tocsc()
    if isinstance(values, pd.DataFrame | np.ndarray):
        return values
    frame = nw.from_native(values, pass_through=True)
    if isinstance(frame, nw.DataFrame | nw.LazyFrame):
        return frame.collect() if isinstance(frame, nw.LazyFrame) else frame
    if isinstance(values, str) or (isinstance(values, list) and set(map(type, values)) == {str}):
        raise TypeError(f"`{argument}` takes the columns, not their names: pass data[names].")
    return np.asarray(values)


def _common_length(argument: str, columns: dict[Any, Any]) -> int:
    shapes = set(map(np.shape, columns.values())) or {(0,)}
    if len(shapes) > 1 or len(shape := shapes.pop()) != 1:
        raise ValueError(f"The columns of `{argument}` must be vectors of one length.")
    return shape[0]


def _coo_columns(matrix: Any, at: slice) -> Any:
    """Converting to a format that can be sliced would copy the whole matrix."""
    found = [np.empty(0, int)]
    for start in range(0, len(matrix.col), _SCANNED_ENTRIES):
        columns = matrix.col[start : start + _SCANNED_ENTRIES]
        found.append(start + np.flatnonzero((at.start <= columns) & (columns < at.stop)))
    kept, shape = np.concatenate(found), (matrix.shape[0], at.stop - at.start)
    positions = matrix.row[kept], matrix.col[kept] - at.start
    return scipy.sparse.coo_array((matrix.data[kept].astype(float), positions), shape)
