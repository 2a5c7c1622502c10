"""Reading columns from the tables that people hold."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
import scipy.sparse

from jaxglm._labels import labelled_differently
from jaxglm._trouble import listing


class Table:
    """A pandas, Polars or Arrow table, or a dict of columns, read one column at a time."""

    def __init__(self, data: Any) -> None:
        data = _joined(data) if isinstance(data, Mapping) else data
        if isinstance(data, pd.DataFrame):
            # Clusters are read after the fit, when the caller may have sorted their table in place.
            self._frame: Any = data.copy(deep=False)
            self._frame.columns = list(map(str, data.columns))
            self.index = data.index
        else:
            try:
                frame = nw.from_native(data)
            except TypeError:
                raise TypeError(
                    "`data` must be a pandas, Polars or Arrow table, or a dict of columns, "
                    f"not {type(data).__name__}."
                ) from None
            self._frame = frame.collect() if isinstance(frame, nw.LazyFrame) else frame.clone()
            self.index = pd.RangeIndex(len(self._frame))
        self.names = list(self._frame.columns)

    def __len__(self) -> int:
        return len(self.index)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle takes the row labels alone. A model holds its own variables apart from these."""
        return vars(self) | {"_frame": None}

    def lacks(self, name: str) -> ValueError:
        return ValueError(f"The data have no column {name!r}. {suggestion(name, self.names)}")

    def column(self, name: str) -> pd.Series:
        """A column under a fresh index. Its dtype may be nullable."""
        if name not in self.names:
            raise self.lacks(name)
        if self._frame is None:
            raise ValueError(
                f"A pickled model does not keep the column {name!r}. Pass its values instead."
            )
        if self.names.count(name) > 1:
            raise ValueError(f"The data have more than one column named {name!r}.")
        column = _series(nw.to_native(self._frame[name], pass_through=True))
        # A copy, since a table may be a view of an array that the caller goes on to use.
        return pd.Series(column.array, name=name, copy=True)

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
            raise labelled_differently(argument, "the data")


def is_table(data: Any) -> bool:
    if isinstance(data, Mapping | pd.DataFrame):
        return not scipy.sparse.issparse(data)  # the DOK format is a dict
    return isinstance(nw.from_native(data, pass_through=True), nw.DataFrame | nw.LazyFrame)


def suggestion(name: Any, names: Iterable[Any]) -> str:
    """What to say of a name that is not among `names`."""
    known = list(map(str, names))
    folded = {other.lower().strip(): other for other in known}
    close = difflib.get_close_matches(str(name).lower(), folded, n=1)
    return f"Did you mean {folded[close[0]]!r}?" if close else f"It has {listing(known)}."


def _joined(data: Mapping[Any, Any]) -> pd.DataFrame:
    """Columns side by side. pandas alone would pad short ones, and label arrays 0, 1, ..."""
    # DataFrame.to_dict() gives each column as a dict by row label.
    data = {name: pd.Series(x) if isinstance(x, Mapping) else x for name, x in data.items()}
    try:
        columns = {name: _series(column) for name, column in data.items()}
    except ValueError as error:
        raise ValueError(f"The columns of `data` do not form a table: {error}") from None
    sizes = {name: len(x) for name, x in columns.items() if isinstance(x, pd.Series)}
    if len(set(sizes.values())) > 1:
        found = listing([f"{name!r} has {size:,}" for name, size in sizes.items()])
        raise ValueError(f"The columns of `data` must have one length, but {found}.")
    labels = {name: x.index for name, x in data.items() if isinstance(x, pd.Series)}
    index = next(iter(labels.values()), pd.RangeIndex(max(sizes.values(), default=1)))
    for name, other in labels.items():
        if other.equals(index):
            continue
        # Labels can put Series in one order, but do not say which of those an array is in.
        if len(labels) < len(sizes) or not (index.is_unique and index.isin(other).all()):
            raise labelled_differently(name, "the data")
        columns[name] = data[name].reindex(index)
    return pd.DataFrame(columns | {name: columns[name].set_axis(index) for name in sizes}, index)


def _series(values: Any) -> Any:
    if isinstance(values, pd.Series):
        if not hasattr(getattr(values.dtype, "pyarrow_dtype", None), "index_type"):
            return values
        values = values.array.__arrow_array__()
    if hasattr(getattr(values, "type", None), "index_type"):
        return values.to_pandas()  # an Arrow dictionary, as a categorical with the same order
    values = nw.from_native(values, series_only=True, pass_through=True)
    if not isinstance(values, nw.Series):
        gaps = isinstance(values, list) and any(value is None for value in values)
        return values if np.ndim(values) == 0 else pd.Series(values, dtype=object if gaps else None)
    if isinstance(values.dtype, nw.Enum | nw.Categorical):
        return _categorical(values)
    if values.dtype.is_integer() and values.null_count():
        # By way of floats, identifiers above 2**53 would merge.
        known, missing = values.fill_null(0).to_numpy(), values.is_null().to_numpy()
        return pd.Series(pd.arrays.IntegerArray(known, missing))
    return pd.Series(values.to_numpy())


def _categorical(values: nw.Series[Any]) -> pd.Series:
    """A Polars factor, without making a Python object of each row."""
    if ordered := isinstance(values.dtype, nw.Enum) or nw.is_ordered_categorical(values):
        levels = values.cat.get_categories().to_list()
    else:
        levels = sorted(values.drop_nulls().unique().to_list())
    codes = np.full(len(values), -1)
    if levels:
        coded = values.replace_strict(levels, list(range(len(levels))), return_dtype=nw.Int32)
        codes = coded.fill_null(-1).to_numpy()
    return pd.Series(pd.Categorical.from_codes(codes, levels, ordered))


def plain(column: pd.Series) -> pd.Series:
    """As NumPy numbers or booleans if that is what it holds; with gaps, floats or nullable ones."""
    if isinstance(column.dtype, pd.CategoricalDtype) or column.dtype in (np.float64, np.int64):
        return column
    if isinstance(column.dtype, pd.ArrowDtype) and column.dtype.kind == "O":
        column = column.astype(object)
    if column.dtype == object and column.hasnans:
        column = column.mask(column.isna(), np.nan)  # one kind of gap, which converts to a float
    kind = pd.api.types.infer_dtype(column)
    if kind in ("floating", "mixed-integer-float", "decimal"):
        return column.astype(float)
    if column.hasnans:
        return column.astype(
            {"integer": float, "empty": float, "boolean": "boolean"}.get(kind, column.dtype)
        )
    return column.astype({"integer": np.int64, "boolean": bool}.get(kind, column.dtype))


def frame_of(columns: Mapping[str, pd.Series], rows: np.ndarray) -> pd.DataFrame:
    """The chosen rows, in plain dtypes."""
    chosen = (
        columns if rows.all() else {k: v[rows].reset_index(drop=True) for k, v in columns.items()}
    )
    chosen = {name: plain(column) for name, column in chosen.items()}
    return pd.DataFrame(chosen, index=pd.RangeIndex(np.count_nonzero(rows)), copy=False)


def numbers(label: str, column: pd.Series) -> np.ndarray:
    """A column as floats, with NaN where it is missing."""
    missing = column.isna().to_numpy()
    known = plain(column[~missing] if missing.any() else column)
    if known.dtype.kind not in "biuf" and len(known):
        raise ValueError(f"{label} must hold numbers, but has values such as {known.iloc[0]!r}.")
    values = np.full(len(column), np.nan)
    values[~missing] = known.to_numpy(float)
    return values
