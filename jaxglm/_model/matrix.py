"""Products with a model matrix, which is a NumPy array or a SciPy CSR array.

Where `intercept` is true, a first column of ones is implied. A `root` is `(q, q)`, or `(k, q, q)`
for a batch, whose axis then leads in the result too.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.sparse

_CHUNK_ENTRIES = 2**20


def times(X: Any, coef: np.ndarray, intercept: bool) -> np.ndarray:
    """`X @ coef`, summing over the first axis of `coef`."""
    if coef.ndim > 2:
        return times(X, coef.reshape(len(coef), -1), intercept).reshape(-1, *coef.shape[1:])
    return X @ coef[1:] + coef[0] if intercept else X @ coef


def transposed_times(X: Any, values: Any, intercept: bool) -> Any:
    """`values @ X` for `(n,)` or `(m, n)` values; sparse if both are."""
    product = values @ X
    return joined(np.asarray(values.sum(axis=-1))[..., None], product) if intercept else product


def joined(*parts: Any) -> Any:
    """Side by side; sparse if any part is."""
    if any(map(scipy.sparse.issparse, parts)):
        return scipy.sparse.hstack(list(map(scipy.sparse.csr_array, parts)), format="csr")
    return np.concatenate(parts, axis=-1)


def dense(X: Any) -> np.ndarray:
    return X.toarray() if scipy.sparse.issparse(X) else X


def _chunks(count: int, width: int) -> Iterator[slice]:
    step = max(1, _CHUNK_ENTRIES // max(1, width))
    return (slice(start, start + step) for start in range(0, max(count, 1), step))


def _projected(X: Any, root: np.ndarray, intercept: bool) -> Iterator[tuple[slice, np.ndarray]]:
    """`X @ root`, a few rows at a time."""
    columns = np.ascontiguousarray(np.moveaxis(root, -2, 0))
    for rows in _chunks(X.shape[0], columns[0].size):
        yield rows, np.moveaxis(times(X[rows], columns, intercept), 0, -2)


def row_variances(X: Any, root: np.ndarray, intercept: bool) -> np.ndarray:
    """(n,) The squared norm of each row of `X @ root`."""
    return np.concatenate([squared_norms(part) for _, part in _projected(X, root, intercept)], -1)


def squared_norms(rows: np.ndarray) -> np.ndarray:
    return np.einsum("...j,...j->...", rows, rows)


def gram(X: Any, weights: np.ndarray, root: np.ndarray, intercept: bool) -> np.ndarray:
    """(q, q) `root' X' diag(weights) X root`, for weights that are not negative."""
    total = np.zeros(root.shape)
    for rows, part in _projected(X, root, intercept):
        total += (part.mT * weights[..., None, rows]) @ part
    return total


def cluster_gram(
    X: Any, scores: np.ndarray, codes: np.ndarray, root: np.ndarray, intercept: bool
) -> np.ndarray:
    """(q, q) `root' T' T root`, where T sums the rows of `diag(scores) X` within each cluster."""
    (*batch, n), count = scores.shape, codes.max() + 1
    cells = codes + count * np.arange(scores.size // n)[:, None]
    rows = np.broadcast_to(np.arange(n), cells.shape)
    members = scipy.sparse.csr_array((scores.ravel(), (cells.ravel(), rows.ravel())))
    totals = transposed_times(X, members, intercept)
    if not batch:
        return gram(totals, np.ones(count), root, False)
    totals = dense(totals).reshape(*batch, count, -1) @ root
    return totals.mT @ totals
