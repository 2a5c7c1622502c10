"""The labels on tables that are passed as arrays. They must not contradict the positions."""

from typing import Any

import numpy as np
lazy import narwhals.stable.v2 as nw


def _index(values: Any) -> Any:
    """A pandas object's row labels, or None. A list has an `index` too, but it is a method."""
    return values.index if hasattr(values, "iloc") else None


def column_names(values: Any) -> tuple[Any, ...] | None:
    """Those of a pandas, Polars or Arrow table; None for an array, or for pandas' 0, 1, ..."""
    if not hasattr(values, "columns"):
        return None
    if hasattr(values, "iloc"):
        return None if type(values.columns).__name__ == "RangeIndex" else tuple(values.columns)
    return tuple(nw.from_native(values).columns)


def labelled_differently(name: str, other: str) -> ValueError:
    return ValueError(
        f"The rows of `{name}` are labelled differently from those of {other}, or are in another "
        "order. Align them with .loc, or pass .to_numpy() to match by position."
    )


def check_rows(**arguments: Any) -> None:
    """Refuse pandas arguments of one length whose row labels disagree."""
    labels = {name: index for name, x in arguments.items() if (index := _index(x)) is not None}
    for name, index in labels.items():
        first = next(iter(labels))
        if len(index) == len(labels[first]) and not index.equals(labels[first]):
            raise labelled_differently(name, f"`{first}`")


def check_columns(argument: str, table: Any, **others: Any) -> None:
    """Refuse other tables, or Series by column, that have this table's names in another order."""
    if (names := column_names(table)) is None:
        return
    for name, values in others.items():
        labels = _index(values) if np.ndim(values) == 1 else column_names(values)
        if labels is not None and tuple(labels) != names and set(labels) == set(names):
            raise ValueError(f"`{name}` has the columns of `{argument}` in another order.")


def in_order(X: Any, names: tuple[Any, ...] | None) -> Any:
    """The columns of a table that a fit was made with. An array is taken as it is."""
    if names is None or (own := column_names(X)) in (None, names):
        return X
    for name in names:
        if own.count(name) != 1:
            raise ValueError(
                f"`X` must have one column named {name!r}, as it had in the fit. To match the "
                "columns by position, pass an array."
            )
    return nw.from_native(X)[:, list(map(own.index, names))].to_native()
