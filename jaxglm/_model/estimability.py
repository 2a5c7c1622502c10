"""What a fit with aliased columns does and does not determine."""

import warnings
from typing import Any

import numpy as np

from jaxglm._model.sample import Sample
from jaxglm._status import FitWarning

_NEGLIGIBLE = 1e-8


def moved_coefficients(sample: Sample, null: np.ndarray) -> np.ndarray:
    """Which coefficients a null direction changes."""
    sizes = np.abs(null) * sample.row_spread
    return sizes > _NEGLIGIBLE * sizes.sum(axis=-1, keepdims=True)


def moved_rows(sample: Sample, null: np.ndarray, X: Any) -> np.ndarray:
    """Which predictions a null direction changes."""
    size = sample.predictor(abs(X), np.abs(null)) + (np.abs(null) @ sample.row_spread)[..., None]
    return np.abs(sample.predictor(X, null)) > _NEGLIGIBLE * size


def warn_if_not_estimable(sample: Sample, aliased: np.ndarray, X: Any) -> None:
    """Dropping an aliased column is harmless only for rows that obey the same dependence."""
    if aliased.any() and (count := moved_rows(sample, sample.null, X).sum()):
        warnings.warn(
            f"{count} of these rows are unlike the training data in an aliased column, so the data "
            "do not determine their predictions. That column is taken to have no effect.",
            FitWarning,
            stacklevel=4,
        )
