"""Inference from a covariance matrix: tables and linear hypotheses."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from formulaic.errors import FormulaicError
from formulaic.utils.constraints import LinearConstraints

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


def constraints(hypothesis: Any, names: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """The matrix L and the vector c of a hypothesis L coef = c."""
    if isinstance(hypothesis, list) and hypothesis and all(isinstance(h, str) for h in hypothesis):
        hypothesis = ", ".join(hypothesis)
    spec, aliases = hypothesis, list(names)
    if isinstance(hypothesis, str):
        # Names such as C(a)[T.<1] or a:b are no expressions, so they are swapped for plain ones.
        aliases = [f"_{j}_" for j in range(len(names))]
        alias = dict(zip(names, aliases, strict=True))
        pattern = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
        spec = re.sub(rf"`?(?<![\w.])({pattern})(?![\w.\[(:])`?", lambda m: alias[m[1]], hypothesis)
        spec = spec.replace("==", "=")
    try:
        parsed = LinearConstraints.from_spec(spec, aliases)
    except (FormulaicError, KeyError, ValueError, RuntimeError, SyntaxError):
        raise ValueError(
            f"Cannot read {hypothesis!r} as linear equations in the coefficients, which are "
            f"{', '.join(names[:30])}{', ...' * (len(names) > 30)}."
        ) from None
    matrix = np.asarray(parsed.constraint_matrix, float)
    if np.linalg.matrix_rank(matrix) < len(matrix):
        raise ValueError(f"The equations in {hypothesis!r} are not independent.")
    return matrix, np.asarray(parsed.constraint_values, float)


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
