"""Inference from a covariance matrix: tables and tests."""

from typing import Any

import numpy as np
import pandas as pd

from jaxglm._model.state import State
from jaxglm._model.tails import tail_probability
from jaxglm._result import Fit
from jaxglm._wald import log_pvalue


def wald_columns(estimate: Any, se: Any, df_test: Any) -> dict[str, Any]:
    with np.errstate(divide="ignore", invalid="ignore"):
        statistic = estimate / se
    log = log_pvalue(statistic, df_test)
    columns = {"estimate": estimate, "se": se, "statistic": statistic}
    return columns | {"pvalue": np.exp(log), "log_pvalue": log}


def wald_table(state: State, estimate: Any, se: Any, index: Any, level: float) -> pd.DataFrame:
    columns, margin = wald_columns(estimate, se, state.fit.df_test), state.critical(level) * se
    del columns["log_pvalue"]
    return pd.DataFrame(columns | {"lower": estimate - margin, "upper": estimate + margin}, index)


def wald_test(matrix: np.ndarray, target: np.ndarray, fit: Fit, root: np.ndarray) -> dict[str, Any]:
    """The test of one hypothesis, for one fit or for a batch on leading axes."""
    known = ~(np.isnan(fit.se) & (matrix != 0).any(axis=0)).any(axis=-1)
    estimate = np.where(known[..., None], fit.coef @ matrix.T - target, np.nan)
    spread = np.where(known[..., None, None], np.nan_to_num(matrix @ root), 0)
    errors = np.linalg.norm(spread, axis=-1)
    with np.errstate(divide="ignore", invalid="ignore"):
        left, singular, _ = np.linalg.svd(
            np.nan_to_num(spread / errors[..., None]), full_matrices=False
        )
        whitened = np.einsum("...i,...ij->...j", estimate / errors, left) / singular
    # With fewer clusters than equations, the covariance is singular.
    chi_square = np.where(singular[..., -1] > 1e-7, np.sum(whitened**2, axis=-1), np.nan)
    df_test = np.inf if fit.df_test is None else fit.df_test
    statistic, pvalue, log = tail_probability(chi_square, len(matrix), df_test)
    df = np.full(np.shape(statistic), len(matrix))
    test = {"statistic": statistic, "df": df, "pvalue": pvalue, "log_pvalue": log}
    if len(matrix) > 1:
        return test
    return {"estimate": estimate[..., 0], "se": np.where(known, errors[..., 0], np.nan)} | test
