"""Which linear functions of the coefficients a fit determines, however its model is coded.

A function is estimable if it does not change along the directions that the data leave open: those
of aliased columns, and those in which a separated fit diverges. One random direction of each kind
stands for all.
"""

import warnings
from typing import Any

import numpy as np

from jaxglm._model.sample import NewRows, Sample
from jaxglm._result import Fit
from jaxglm._status import FitWarning


def _negligible(direction: np.ndarray) -> float:
    """The share of its terms below which a sum is rounding error."""
    return float(np.finfo(direction.dtype).eps) ** 0.5


def moved_coefficients(sample: Sample, null: np.ndarray) -> np.ndarray:
    """Which coefficients a null direction changes."""
    sizes = np.abs(null) * sample.row_spread
    return sizes > _negligible(null) * sizes.sum(axis=-1, keepdims=True)


def moved_rows(sample: Sample, null: np.ndarray, X: Any) -> np.ndarray:
    """Which predictions a null direction changes."""
    size = sample.predictor(abs(X), np.abs(null)) + (np.abs(null) @ sample.row_spread)[..., None]
    return np.abs(sample.predictor(X, null)) > _negligible(null) * size


def moved(functions: np.ndarray, direction: np.ndarray, fit: Fit) -> np.ndarray:
    """(m,) Which rows of an `(m, q)` matrix a direction changes; `(k, m)` for a batch.

    A change that is tiny beside the function's standard error does not count. Such is that of an
    average over rows, some of which are separated and so have all but reached their limit.
    """
    terms = np.abs(direction) @ np.abs(functions).T
    errors = np.linalg.norm(functions @ np.nan_to_num(fit.root), axis=-1)
    return np.abs(direction @ functions.T) > _negligible(direction) * (terms + 100 * errors)


def diverging(functions: np.ndarray, fit: Fit) -> np.ndarray:
    """Which rows of an `(m, q)` matrix have no finite estimate, because of separation."""
    return np.logical_or(*(moved(functions, ray, fit) for ray in np.moveaxis(fit.rays, -2, 0)))


def untestable(sample: Sample, functions: np.ndarray, fit: Fit, own_null: Any = None) -> np.ndarray:
    """Which rows of a hypothesis have no estimate. `own_null` is that of each response in a batch.

    A function of the columns that were kept is taken in the model without the others, as in the
    table of coefficients.
    """
    unknown = diverging(functions, fit)
    if (touching := fit.aliased @ (functions != 0).T).any():
        unknown |= touching & moved(functions, sample.null, fit)
    return unknown if own_null is None else unknown | moved(functions, own_null, fit)


def _undetermined_rows(sample: Sample, aliased: np.ndarray, X: Any) -> np.ndarray:
    """(m,) Dropping an aliased column is harmless only for rows that obey the same dependence."""
    if not aliased.any() or X is sample.X:
        return np.zeros(X.shape[0], bool)
    if (unknown := moved_rows(sample, sample.null, X)).any():
        warnings.warn(
            f"{unknown.sum()} of these rows are unlike the training data in an aliased column, as "
            "an empty cell of an interaction is. The data do not determine their predictions, "
            "which are NaN. To give that column no effect, take its term out of the model.",
            FitWarning,
            stacklevel=4,
        )
    return unknown


def estimable_rows(sample: Sample, fit: Fit, data: Any, offset: Any, exposure: Any) -> NewRows:
    """`Sample.new_rows`, with those that the fit does not determine counted as incomplete."""
    rows = sample.new_rows(data, offset, exposure)
    if not (unknown := _undetermined_rows(sample, fit.aliased, rows.X)).any():
        return rows
    complete = rows.complete.copy()
    complete[complete] = ~unknown
    return NewRows(rows.X[~unknown], rows.offset[~unknown], complete, rows.labels)
