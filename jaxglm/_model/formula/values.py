"""What an expression evaluates to: a column, a matrix or a dict of columns, and any metadata."""

from typing import Any

import numpy as np
import pandas as pd
from formulaic import FactorValues

from jaxglm._model.table import plain


def _unwrapped(values: Any) -> Any:
    return values.__wrapped__ if isinstance(values, FactorValues) else values


def as_array(values: Any) -> np.ndarray:
    """(n,) or (n, c)."""
    values = _unwrapped(values)
    return (
        np.column_stack(list(values.values())) if isinstance(values, dict) else np.asarray(values)
    )


def is_missing(values: Any) -> np.ndarray:
    """(n,) Which rows lack a value."""
    missing = pd.isna(as_array(values))
    return missing.any(axis=1) if missing.ndim == 2 else missing


def taken(values: Any, rows: np.ndarray) -> Any:
    """The rows that a mask selects."""
    if isinstance(values, FactorValues):
        return FactorValues(taken(values.__wrapped__, rows), metadata=values.__formulaic_metadata__)
    if isinstance(values, dict):
        return {name: taken(column, rows) for name, column in values.items()}
    if np.shape(values)[:1] != rows.shape:  # which the materializer refuses
        return values
    if isinstance(values, pd.Series | pd.Categorical):
        return plain(pd.Series(values)[rows].reset_index(drop=True))
    return values[rows] if isinstance(values, pd.DataFrame) else np.asarray(values)[rows]
