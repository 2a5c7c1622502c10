"""Reading columns from the tables that people hold."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd

from jaxglm._trouble import listing


class Table:
    """A pandas, Polars or Arrow table, or a dict of columns, read one column at a time."""

    def __init__(self, data: Any) -> None:
        if isinstance(data, Mapping):
            try:
                scalars = all(np.ndim(column) == 0 for column in data.values())
                columns = {name: _series(column) for name, column in data.items()}
                data = pd.DataFrame(columns, index=[0] if scalars else None)
            except ValueError as error:
                raise ValueError(f"The columns of `data` do not form a table: {error}") from None
        self._frame: Any = data
        if isinstance(data, pd.DataFrame):
            self.index = data.index
        else:
            try:
                frame = nw.from_native(data)
            except TypeError:
                raise TypeError(
                    "`data` must be a pandas, Polars or Arrow table, or a dict of columns, "
                    f"not {type(data).__name__}."
                ) from None
            self._frame = frame.collect() if isinstance(frame, nw.LazyFrame) else frame
            self.index = pd.RangeIndex(len(self._frame))
        self.names = list(self._frame.columns)

    def __len__(self) -> int:
        return len(self.index)

    def column(self, name: str) -> pd.Series:
        """A column under a fresh index. Its dtype may be nullable."""
        if name not in self.names:
            raise ValueError(f"The data have no column {name!r}. {suggestion(name, self.names)}")
        if self.names.count(name) > 1:
            raise ValueError(f"The data have more than one column named {name!r}.")
        return _series(self._frame[name]).reset_index(drop=True).rename(name)

    def per_row(self, argument: str, value: Any) -> pd.Series:
        """An argument given as a column name, a number, or one value per row."""
        if isinstance(value, str):
            return self.column(value)
        if np.ndim(value) == 0:
            return pd.Series(np.full(len(self), value))
        if np.ndim(value) > 1 or len(value) != len(self):
            raise ValueError(
                f"`{argument}` must be a column name or have shape ({len(self)},), like the rows "
                f"of the data, not {np.shape(value)}."
            )
        self.check_labels(argument, value)
        return _series(value).reset_index(drop=True)

    def check_labels(self, argument: str, value: Any) -> None:
        """Refuse pandas data whose row labels disagree with the table's."""
        if isinstance(value, pd.Series | pd.DataFrame) and not value.index.equals(self.index):
            raise ValueError(
                f"The rows of `{argument}` are labelled differently from those of the data, or are "
                "in another order. Align them with .loc, or pass .to_numpy() to match by position."
            )


def suggestion(name: Any, names: Iterable[Any]) -> str:
    """What to say of a name that is not among `names`."""
    known = list(map(str, names))
    folded = {other.lower().strip(): other for other in known}
    close = difflib.get_close_matches(str(name).lower(), folded, n=1)
    return f"Did you mean {folded[close[0]]!r}?" if close else f"It has {listing(known)}."


def _series(values: Any) -> Any:
    values = nw.from_native(values, series_only=True, pass_through=True)
    if not isinstance(values, nw.Series):
        gaps = isinstance(values, list) and any(value is None for value in values)
        return values if np.ndim(values) == 0 else pd.Series(values, dtype=object if gaps else None)
    if isinstance(values.to_native(), pd.Series):
        return values.to_native()
    if isinstance(values.dtype, nw.Enum | nw.Categorical):
        declared = isinstance(values.dtype, nw.Enum) or nw.is_ordered_categorical(values)
        levels = values.cat.get_categories().to_list() if declared else None
        return pd.Series(pd.Categorical(values.to_list(), categories=levels))
    if values.dtype.is_integer() and values.null_count():
        return pd.Series(values.to_numpy()).astype("Int64")
    return pd.Series(values.to_numpy())


def plain(column: pd.Series) -> pd.Series:
    """A column with no missing values, as NumPy numbers or booleans if that is what it holds."""
    if isinstance(column.dtype, pd.CategoricalDtype) or column.dtype in (np.float64, np.int64):
        return column
    if isinstance(column.dtype, pd.ArrowDtype) and column.dtype.kind == "O":
        column = column.astype(object)
    kind = pd.api.types.infer_dtype(column)
    if kind in ("floating", "mixed-integer-float", "decimal"):
        return column.astype(float)
    return column.astype({"integer": np.int64, "boolean": bool}.get(kind, column.dtype))


def numbers(label: str, column: pd.Series) -> np.ndarray:
    """A column as floats, with NaN where it is missing."""
    missing = column.isna().to_numpy()
    known = plain(column[~missing] if missing.any() else column)
    if known.dtype.kind not in "biuf" and len(known):
        raise ValueError(f"{label} must hold numbers, but has values such as {known.iloc[0]!r}.")
    values = np.full(len(column), np.nan)
    values[~missing] = known.to_numpy(float)
    return values
