"""Inference from a covariance matrix: sandwich estimates, tables and linear hypotheses."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse
from formulaic.errors import FormulaicError
from formulaic.utils.constraints import LinearConstraints
from scipy import special

from jaxglm._model.state import State
from jaxglm._result import Fit
from jaxglm._wald import log_pvalue


class Covariance(NamedTuple):
    """root @ root.T. Variances from the root keep their digits when X is ill-conditioned."""

    root: np.ndarray
    label: str | None = None  # None for the model's own


def model_based(state: State) -> Covariance:
    return Covariance(state.fit.root * np.sqrt(state.fit.dispersion))


def sandwich(state: State, kind: str | None, cluster: Any) -> Covariance:
    kind = ("HC3" if cluster is None else "HC0") if kind is None else str(kind).upper()
    kinds = ("HC0", "HC1", "HC2", "HC3") if cluster is None else ("HC0", "HC1")
    if kind not in kinds:
        with_clusters = "" if cluster is None else " with clusters"
        raise ValueError(f"`kind` must be one of {', '.join(kinds)}{with_clusters}, not {kind!r}.")
    sample, bread, n = state.sample, state.fit.root, state.nobs
    score = state.weights * state.rows.score
    with np.errstate(divide="ignore", invalid="ignore"):
        df_ratio = np.float64(n) / (n - state.rank)
        if cluster is None:
            power = {"HC2": 1, "HC3": 2}.get(kind, 0)
            if power and (state.hat == 1).any():
                raise ValueError(
                    f"{kind} is undefined, since row {sample.labels[state.hat.argmax()]} has "
                    "leverage 1. Use HC0 or HC1."
                )
            spread = sample.repeats * score**2 / ((1 - state.hat) ** power if power else 1)
            meat = sum(
                (part.T * spread[rows]) @ part for rows, part in sample.chunks(sample.X, bread)
            )
            meat, label = meat * (df_ratio if kind == "HC1" else 1), kind
        else:
            codes = cluster_codes(state, "cluster", cluster)
            count, every = codes.max() + 1, np.arange(len(codes))
            if count < 2:
                raise ValueError("Cluster errors need at least two clusters.")
            members = scipy.sparse.csr_array((sample.repeats * score, (codes, every)))
            totals = sample.transposed_times(sample.X, members) @ bread
            meat = totals.T @ totals * count / (count - 1)
            meat *= df_ratio * (n - 1) / n if kind == "HC1" else 1
            by = f" by {cluster}" if isinstance(cluster, str) else ""
            label = f"{kind}, {count} clusters{by}"
    if not np.isfinite(meat).all():
        return Covariance(bread * np.nan, label)
    values, vectors = np.linalg.eigh(meat)
    return Covariance(bread @ (vectors * np.sqrt(values.clip(0))), label)


def cluster_codes(state: State, argument: str, given: Any) -> np.ndarray:
    """Integer codes for the rows used, from a column name or one label per row of the table."""
    sample = state.sample
    already_cut = not isinstance(given, str) and np.shape(given) == (len(state.y),)
    if already_cut and len(state.y) != len(sample.table):
        labels = pd.Series(given.loc[sample.labels] if isinstance(given, pd.Series) else given)
    else:
        labels = sample.table.per_row(argument, given)[sample.used]
    codes = pd.factorize(labels, sort=True)[0]
    if (codes < 0).any():
        raise ValueError(
            f"`{argument}` is missing in {np.sum(codes < 0)} rows that the fit used, first in row "
            f"{sample.labels[codes.argmin()]}. Drop them from the data, and fit again."
        )
    return codes


def wald_table(state: State, estimate: Any, se: Any, index: Any, level: float) -> pd.DataFrame:
    with np.errstate(divide="ignore", invalid="ignore"):
        statistic = estimate / se
    margin = state.critical(level) * se
    columns = {"estimate": estimate, "se": se, "statistic": statistic}
    columns["pvalue"] = np.exp(log_pvalue(statistic, state.fit.df_test))
    return pd.DataFrame(columns | {"lower": estimate - margin, "upper": estimate + margin}, index)


def tail_probability(chi_square: Any, df: Any, df_test: Any) -> tuple[Any, Any]:
    """The statistic and p-value: of chi-squared, or of F if `df_test` is finite."""
    with np.errstate(divide="ignore", invalid="ignore"):
        chi_square = np.where(np.asarray(df) > 0, np.maximum(chi_square, 0), np.nan)
        by_f = np.isfinite(df_test)
        statistic = np.where(by_f, chi_square / df, chi_square)
        f_tail = special.fdtrc(df, np.where(by_f, df_test, 1), statistic)
        return statistic[()], np.where(by_f, f_tail, special.chdtrc(df, statistic))[()]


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
    statistic, pvalue = tail_probability(chi_square, len(matrix), df_test)
    test = {"statistic": statistic, "df": len(matrix), "pvalue": pvalue}
    if len(matrix) > 1:
        return test
    return {"estimate": estimate[..., 0], "se": np.where(known, errors[..., 0], np.nan)} | test
