"""Reading one argument as an array, however the caller holds it."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxglm._coded import sparse_source
from jaxglm._streamed import Source, Strided
from jaxglm._tree import is_sparse, is_traced

_SMALL_SPARSE = 2**20  # entries, up to which a dense matrix is faster
_STREAMED = 2**21  # entries of X, from which a single fit reads it in place
_STREAMED_IN_BATCH = 2**25  # the same for a batch, which repays a copy in better coordinates


def numeric(name: str, values: Any) -> Any:
    """A JAX array as it is, and anything else as a NumPy array of real numbers."""
    if isinstance(values, list | tuple) and is_traced(values):
        values = jnp.asarray(values)
    if is_sparse(values):
        values = values.toarray()
    if isinstance(values, np.ma.MaskedArray):
        values = np.ma.filled(values.astype(float), np.nan)
    try:
        array = values if isinstance(values, jax.Array) else np.asarray(values)
        if array.dtype == object and not any(isinstance(x, str | bytes) for x in array.ravel()):
            array = array.astype(float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"`{name}` must be an array of numbers, none missing: {error}") from None
    if array.dtype.kind not in "biuf" and not jnp.issubdtype(array.dtype, jnp.floating):
        kind = "text" if array.dtype.kind in "OSUT" else str(array.dtype)
        raise ValueError(f"`{name}` must hold real numbers, not {kind}.")
    return array


def matrix(name: str, values: Any) -> Any:
    """`numeric`, but a large SciPy sparse matrix stays sparse."""
    if not is_sparse(values) or values.ndim != 2 or math.prod(values.shape) <= _SMALL_SPARSE:
        return numeric(name, values)
    numeric(name, np.empty(0, values.dtype))
    return values


def per_row(name: str, values: Any, n: int) -> Any:
    if values is None:
        return None
    array = (matrix if name == "y" else numeric)(name, values)
    if array.ndim == 0 and name != "y":
        return array.reshape(1).repeat(n)
    if array.ndim not in (1, 2) or array.shape[0] != n:
        raise ValueError(
            f"`{name}` must have shape ({n},) or ({n}, k) to match the {n} rows of X, "
            f"not {array.shape}."
        )
    return array


def label_codes(name: str, labels: Any, n: int, present: Any) -> Any:
    """Labels as integers below n."""
    if labels is None:
        return None
    if np.shape(labels) != (n,):
        raise ValueError(
            f"`{name}` must have shape ({n},), one label per row, not {np.shape(labels)}."
        )
    if is_traced(labels):
        return jnp.unique(labels, return_inverse=True, size=n)[1].astype(jnp.int32)
    labels = np.asarray(labels)
    used = np.ones(n, bool) if present is None or is_traced(present) else np.asarray(present)
    if labels.dtype.kind in "fO":
        known = np.array([x is not None and str(x) not in ("nan", "<NA>", "NaT") for x in labels])
        enforce(f"`{name}` must not be missing", known | ~used, labels, range(n))
    codes = np.zeros(n, np.int32)
    codes[used] = np.unique(labels[used], return_inverse=True)[1]
    return codes


def held(X: Any, dtype: np.dtype, batch: bool) -> Any:
    """X in the form that its design operator is made from."""
    if isinstance(X, Source):
        return X._replace(dtype=dtype)
    if is_sparse(X := matrix("X", X)):
        return sparse_source(canonical(X), dtype)
    readable = X.dtype.isnative and X.dtype.itemsize <= 8
    if readable and X.size >= (_STREAMED_IN_BATCH if batch else _STREAMED):
        return Strided.of(X, dtype)
    # A view: JAX remembers the dtype with which it has traced an array object.
    return np.asarray(X, dtype).view()


def canonical(X: Any) -> Any:
    """By rows, with one entry for each place, and without changing the caller's matrix."""
    X = X.tocsr()
    if not X.has_canonical_format:
        X = X.copy()
        X.sum_duplicates()
    return X


def enforce(rule: str, holds: np.ndarray, values: np.ndarray, labels: Any) -> None:
    if not holds.all():
        row = holds.argmin()
        raise ValueError(f"{rule}, but row {labels[row]} is {values[row]}.")
