"""Products with a model matrix, which is a NumPy array, a SciPy CSR array or `Slots`.

Where `intercept` is true, a first column of ones is implied. A `root` is `(q, q)`, or `(k, q, q)`
for a batch, whose axis then leads in the result too.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array, lax

from jaxglm._batching import blocking
from jaxglm._coded import sparse_source
from jaxglm._data import Rows
from jaxglm._design import Design
from jaxglm._precision import host_scope
from jaxglm._slots import Slots
from jaxglm._streamed import Source

_CHUNK_ENTRIES = 2**20


def for_solvers(X: Any) -> Any:
    return X.source() if isinstance(X, Slots) else X


def dense(X: Any) -> np.ndarray:
    return X if isinstance(X, np.ndarray) else X.toarray()


def complete_rows(X: Any) -> np.ndarray:
    """(n,) Which rows of a NumPy or SciPy array hold no NaN."""
    return ~np.isnan(abs(X).sum(axis=1) if scipy.sparse.issparse(X) else X.min(1, initial=0))


def with_column(X: Any, column: np.ndarray) -> Any:
    if isinstance(X, Slots):
        return Slots.joined([X, Slots.of_numbers([column])], len(column))
    return _joined(X, column[:, None])


def _joined(*parts: Any) -> Any:
    """Side by side; sparse if any part is."""
    if any(map(scipy.sparse.issparse, parts)):
        return scipy.sparse.hstack(list(map(scipy.sparse.csr_array, parts)), format="csr")
    return np.concatenate(parts, axis=-1)


def times(X: Any, coef: np.ndarray, intercept: bool) -> np.ndarray:
    """`X @ coef`, summing over the first axis of `coef`."""
    if coef.ndim > 2:
        return times(X, coef.reshape(len(coef), -1), intercept).reshape(-1, *coef.shape[1:])
    return X @ coef[1:] + coef[0] if intercept else X @ coef


def transposed_times(X: Any, values: Any, intercept: bool) -> Any:
    """`values @ X` for `(n,)` or `(m, n)` values; sparse if both are."""
    if isinstance(X, Slots) and scipy.sparse.issparse(values):
        X = X.sparse()
    product = values @ X
    return _joined(np.asarray(values.sum(axis=-1))[..., None], product) if intercept else product


def _projected(X: Any, root: np.ndarray, intercept: bool) -> Iterator[tuple[slice, np.ndarray]]:
    """`X @ root`, a few rows at a time."""
    columns = np.ascontiguousarray(np.moveaxis(root, -2, 0))
    step = max(1, _CHUNK_ENTRIES // max(1, columns[0].size))
    for start in range(0, max(X.shape[0], 1), step):
        rows = slice(start, start + step)
        yield rows, np.moveaxis(times(X[rows], columns, intercept), 0, -2)


def _is_small(X: Any, root: np.ndarray) -> bool:
    """Whether to form `X @ root`, which for many sparse rows costs far more than compiling."""
    return isinstance(X, np.ndarray) or (not isinstance(X, Slots) and X.shape[0] <= root.shape[-1])


def _by_operator(f: Callable[..., Array], X: Any, intercept: bool, root: Any, *rest: Any) -> Any:
    """`f(design, root, *rest)` for each fit, with the solvers' operator for a sparse X."""
    source = X.source() if isinstance(X, Slots) else sparse_source(X, float)
    arguments = (root, *rest) if root.ndim > 2 else tuple(x[None] for x in (root, *rest))
    with host_scope():
        values = np.asarray(_for_each_fit(f, intercept, source, arguments))
    return values if root.ndim > 2 else values[0]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _for_each_fit(f: Callable[..., Array], intercept: bool, X: Source, arguments: Any) -> Array:
    design = X.design(jnp.ones(X.shape[0], bool), intercept, blocking(*X.shape, 1).chunk)
    return lax.map(lambda each: f(design, *each), arguments)


def _row_variances(design: Design, root: Array) -> Array:
    return design.row_variances(root)


def _gram(design: Design, root: Array, weights: Array) -> Array:
    rows = Rows.weighing(weights)
    return design.for_gram().total(lambda part, some: part.times(root).gram(some.weights), rows)


def row_variances(X: Any, root: np.ndarray, intercept: bool) -> np.ndarray:
    """(n,) The squared norm of each row of `X @ root`."""
    if not _is_small(X, root):
        return _by_operator(_row_variances, X, intercept, root)
    return np.concatenate([squared_norms(part) for _, part in _projected(X, root, intercept)], -1)


def squared_norms(rows: np.ndarray) -> np.ndarray:
    return np.einsum("...j,...j->...", rows, rows)


def gram(X: Any, weights: np.ndarray, root: np.ndarray, intercept: bool) -> np.ndarray:
    """(q, q) `root' X' diag(weights) X root`, for weights that are not negative."""
    if not _is_small(X, root):
        return _by_operator(_gram, X, intercept, root, weights)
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


def group_roots(
    X: Any, weights: np.ndarray, codes: Any, groups: np.ndarray, root: np.ndarray, intercept: bool
) -> Iterator[np.ndarray]:
    """For each of some groups, a matrix B of at most q rows whose B'B is the `gram` of its rows."""
    X = X.sparse() if isinstance(X, Slots) and len(groups) else X
    for group in groups:
        rows, q = np.flatnonzero(codes == group), root.shape[-1]
        total = root[..., :0, :]
        for at, part in _projected(X[rows], root, intercept):
            total = np.concatenate([total, part * np.sqrt(weights[..., rows[at], None])], axis=-2)
            if total.shape[-2] > q:
                values, vectors = np.linalg.eigh(total.mT @ total)
                total = (vectors * np.sqrt(values.clip(0))[..., None, :]).mT
        yield total
