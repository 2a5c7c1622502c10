"""Predictions with their standard errors."""

import warnings
from typing import Any

import numpy as np
import pandas as pd

from jaxglm._elementwise import on_host
from jaxglm._links import Link
from jaxglm._model.margins import inverse_with_slopes
from jaxglm._model.sample import NewRows, Sample
from jaxglm._model.state import State
from jaxglm._model.wald import Covariance
from jaxglm._result import check_scale
from jaxglm._status import FitWarning


def predict(state: State, X: Any, offset: Any, scale: str) -> np.ndarray:
    check_scale(scale)
    eta = state.sample.times(X, state.fit.coef) + offset
    return eta if scale == "link" else on_host(Link.inverse, state.fit.link, eta)


def interval(
    state: State, covariance: Covariance, X: Any, offset: Any, scale: str, level: float
) -> pd.DataFrame:
    """A Wald interval for the linear predictor, carried through the link."""
    check_scale(scale)
    sample, fit = state.sample, state.fit
    eta = predict(state, X, offset, "link")
    unknown = (np.isnan(fit.se) & ~fit.aliased).astype(float)
    se = np.where(sample.times(abs(X), unknown) > 0, np.nan, sample.row_norms(X, covariance.root))
    ends = eta + np.array([[-1], [1]]) * state.critical(level) * se
    if scale == "response":
        eta, slope, _ = on_host(inverse_with_slopes, fit.link, eta)
        se, ends = (
            se * np.abs(slope),
            np.sort(on_host(_valid_mean, state.fitted_likelihood, ends), axis=0),
        )
    return pd.DataFrame({"estimate": eta, "se": se, "lower": ends[0], "upper": ends[1]})


def _valid_mean(likelihood: Any, eta: Any) -> Any:
    return likelihood.link.inverse(likelihood.inside(eta))


def spread_out(values: Any, rows: NewRows) -> Any:
    """Values for the complete rows, put under the labels of all the rows."""
    positions = np.flatnonzero(rows.complete)
    return values.set_axis(positions).reindex(range(len(rows.labels))).set_axis(rows.labels)


def warn_if_not_estimable(sample: Sample, aliased: np.ndarray, X: Any) -> None:
    """Dropping an aliased column is harmless only for rows that obey the same dependence."""
    if not aliased.any():
        return
    spread = sample.row_spread()
    weights = np.random.default_rng(0).uniform(1, 2, len(aliased))
    mixture = np.where(aliased, weights / np.where(spread > 0, spread, 1), 0)
    null = mixture - sample.regress(sample.times(sample.X, mixture))
    size = sample.times(abs(X), np.abs(null)) + np.abs(null) @ spread
    if count := np.sum(np.abs(sample.times(X, null)) > 1e-8 * size):
        warnings.warn(
            f"{count} of these rows are unlike the training data in an aliased column, so the data "
            "do not determine their predictions. That column is taken to have no effect.",
            FitWarning,
            stacklevel=4,
        )
