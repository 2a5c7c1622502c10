"""Inference from a covariance matrix: tables and tests."""

from typing import Any

import numpy as np
import pandas as pd

from jaxglm._model.covariance import Covariance, critical
from jaxglm._model.tails import tail_probability
from jaxglm._result import Fit
from jaxglm._wald import log_pvalue


def wald_columns(estimate: Any, se: Any, df_test: Any) -> dict[str, Any]:
    with np.errstate(divide="ignore", invalid="ignore"):
        statistic = estimate / se
    log = log_pvalue(statistic, None if np.isinf(df_test).all() else df_test)
    columns = {"estimate": estimate, "se": se, "statistic": statistic}
    return columns | {"pvalue": np.exp(log), "log_pvalue": log}


def wald_table(estimate: Any, se: Any, df: Any, index: Any, level: float) -> pd.DataFrame:
    columns, margin = wald_columns(estimate, se, df), critical(df, level) * se
    del columns["log_pvalue"]
    return pd.DataFrame(columns | {"lower": estimate - margin, "upper": estimate + margin}, index)


def wald_test(
    matrix: np.ndarray, target: np.ndarray, fit: Fit, covariance: Covariance, unknown: np.ndarray
) -> dict[str, Any]:
    """The test of one hypothesis, for one fit or for a batch on leading axes.

    `unknown` marks the equations that have no estimate.
    """
    estimate = np.where(unknown, np.nan, fit.coef @ matrix.T - target)
    errors = np.where(unknown, np.nan, covariance.errors_of(matrix, fit))
    spread = matrix @ covariance.root
    with np.errstate(divide="ignore", invalid="ignore"):
        left, singular, _ = np.linalg.svd(
            np.nan_to_num(spread / errors[..., None]), full_matrices=False
        )
        whitened = np.einsum("...i,...ij->...j", estimate / errors, left) / singular
    # With fewer clusters than equations, the covariance is singular.
    chi_square = np.where(singular[..., -1] > 1e-7, np.sum(whitened**2, axis=-1), np.nan)
    statistic, pvalue, log = tail_probability(chi_square, len(matrix), covariance.df)
    df = np.full(np.shape(statistic), len(matrix))
    test = {"statistic": statistic, "df": df, "pvalue": pvalue, "log_pvalue": log}
    if len(matrix) > 1:
        return test
    return {"estimate": estimate[..., 0], "se": errors[..., 0]} | test
