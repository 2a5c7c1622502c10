"""Predictions with their standard errors."""

from typing import Any

import numpy as np
import pandas as pd

from jaxglm._calculus import with_curvature
from jaxglm._elementwise import on_host
from jaxglm._links import Link
from jaxglm._model.covariance import Covariance, critical
from jaxglm._model.estimability import moved_rows
from jaxglm._model.matrix import row_variances
from jaxglm._model.sample import NewRows, Sample
from jaxglm._model.state import State, per_fit
from jaxglm._result import Fit, check_scale


def means(link: Link, eta: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The means, and their first two derivatives in the linear predictor."""
    return on_host(_inverse_with_slopes, link, eta)


def _inverse_with_slopes(link: Link, eta: Any) -> Any:
    return with_curvature(link.inverse, eta)


def predict(sample: Sample, fit: Fit, X: Any, offset: Any, scale: str) -> np.ndarray:
    """(m,), or (k, m) for a batch."""
    check_scale(scale)
    eta = sample.predictor(X, fit.coef) + offset
    return eta if scale == "link" else on_host(Link.inverse, per_fit(fit.link), eta)


def interval(
    state: State, covariance: Covariance, X: Any, offset: Any, scale: str, level: float
) -> pd.DataFrame:
    """A Wald interval for the linear predictor, carried through the link."""
    check_scale(scale)
    sample, fit = state.sample, state.fit
    eta = predict(sample, fit, X, offset, "link")
    se = covariance.errors(lambda root: row_variances(X, root, sample.intercept), fit)
    if fit.rays.any():
        se = np.where(moved_rows(sample, fit.rays, X).any(axis=0), np.nan, se)
    ends = eta + np.array([[-1], [1]]) * critical(covariance.df, level) * se
    if scale == "response":
        eta, slope, _ = means(fit.link, eta)
        se, ends = (
            se * np.abs(slope),
            np.sort(on_host(_valid_mean, state.fitted_likelihood, ends), axis=0),
        )
    return pd.DataFrame({"estimate": eta, "se": se, "lower": ends[0], "upper": ends[1]})


def _valid_mean(likelihood: Any, eta: Any) -> Any:
    return likelihood.link.inverse(likelihood.inside(eta))


def with_gaps(values: np.ndarray, rows: NewRows) -> np.ndarray:
    """Values for the complete rows, along the last axis, with NaN for the other rows."""
    result = np.full((*values.shape[:-1], len(rows.labels)), np.nan)
    result[..., rows.complete] = values
    return result


def spread_out(values: Any, rows: NewRows) -> Any:
    """A pandas object for the complete rows, put under the labels of all the rows."""
    positions = np.flatnonzero(rows.complete)
    return values.set_axis(positions).reindex(range(len(rows.labels))).set_axis(rows.labels)
