"""The operators and functions of a formula's expressions, with the meaning that R gives them.

A condition that is unknown in some rows is one of pandas' nullable booleans, whose logic is R's.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from formulaic.transforms import TRANSFORMS

from jaxglm._model.formula import transforms

_EXACT_INTEGERS = 2**53  # up to which a float holds every integer


def _kind(value: Any) -> str:
    """NumPy's letter for the type of a value or of its entries."""
    dtype = (
        np.dtype(type(value)) if isinstance(value, int | float) else getattr(value, "dtype", None)
    )
    return "O" if dtype is None else dtype.kind


def real(value: Any) -> Any:
    """Integers and conditions as floats, which do not overflow."""
    if _kind(value) not in "biu":
        return value
    return float(value) if isinstance(value, int) else value.astype(float)


def counted(value: Any) -> Any:
    """A condition as 0 or 1. NumPy would take the sum of two for their "or"."""
    if _kind(value) not in "bi" or isinstance(value, int):
        return value
    return real(value) if np.any(pd.isna(value)) else value.astype(np.int64)


def product(op: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
    """A product or a power. That of integers is an integer only if it fits in one."""
    result = op(real(a), real(b))
    whole = _kind(a) in "biu" and _kind(b) in "biu"
    if whole and np.all((result % 1 == 0) & (abs(result) < _EXACT_INTEGERS)):
        return result.astype(np.int64) if np.ndim(result) else int(result)
    return result


def _unknown_where(missing: Any, values: Any) -> Any:
    if not np.any(missing):
        return values
    values = pd.Series(values)
    return (values.astype("boolean") if values.dtype == bool else values).mask(missing)


def compared(op: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
    """A comparison, which is unknown where either side is missing."""
    return _unknown_where(pd.isna(a) | pd.isna(b), op(a, b))


def condition(value: Any) -> Any:
    """An operand of &, | or ~. With other numbers, R's logic and Python's bits would disagree."""
    if _kind(value) == "b":
        return np.bool_(value) if isinstance(value, bool) else value
    missing = pd.isna(value)
    if not np.all(missing | (value == 0) | (value == 1)):
        raise ValueError(
            "&, | and ~ are for conditions, or for columns of 0 and 1. Compare other numbers "
            "first, as in x != 0, or use np.bitwise_and for their bits."
        )
    return compared(operator.eq, value, 1)


def ifelse(test: Any, yes: Any, no: Any) -> Any:
    missing = np.asarray(pd.isna(test))
    if missing.any():
        test = pd.Series(real(test)).fillna(0)
    yes, no = (real(x) if np.any(pd.isna(x)) else x for x in (yes, no))
    return _unknown_where(missing, np.where(test, yes, no))


def log(x: Any, base: Any = None) -> Any:
    """NumPy's would take the base as the place for its result."""
    return np.log(x) if base is None else np.log(x) / np.log(base)


def exp10(x: Any) -> Any:
    return np.power(10.0, x)


def identity(x: Any) -> Any:
    return x


def cbind(*columns: Any) -> np.ndarray:
    return np.column_stack([real(column) for column in columns])


def cumsum(x: Any) -> np.ndarray:
    """As in R, it is unknown from the first missing value on."""
    return np.cumsum(np.asarray(x, float))


def lag(x: Any, offset: int = 1) -> pd.Series:
    values = pd.Series(x)
    return (values.astype("boolean") if values.dtype == bool else values).shift(offset)


def categorical(values: Any, *contrasts: Any, levels: Any = None, **options: Any) -> Any:
    """formulaic's C, which would put the rows of a level that is not listed in the reference."""
    if levels is not None and (extra := set(pd.Series(values).dropna().unique()) - set(levels)):
        raise ValueError(f"The data have levels that `levels=` leaves out: {extra}.")
    return TRANSFORMS["C"](values, *contrasts, levels=levels, **options)


_OWN = frozendict(
    C=categorical,
    I=identity,
    offset=identity,
    cbind=cbind,
    log=log,
    exp10=exp10,
    ifelse=ifelse,
    pmin=np.minimum,
    pmax=np.maximum,
    lag=lag,
    cumsum=cumsum,
    TRUE=True,
    FALSE=False,
)
_NUMPY = frozendict({name: getattr(np, name) for name in ("sqrt", "log1p", "expm1", "sin", "cos")})

# What a formula may use without defining it.
NAMES: frozendict[str, Any] = frozendict(TRANSFORMS) | transforms.NAMES | _OWN | _NUMPY
