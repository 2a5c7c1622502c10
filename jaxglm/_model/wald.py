"""Inference from a covariance matrix: sandwich estimates, tables and linear hypotheses."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from formulaic.errors import FormulaicError
from formulaic.utils.constraints import LinearConstraints

from jaxglm._model.matrix import cluster_gram, gram
from jaxglm._model.sample import Sample
from jaxglm._model.state import State, per_fit
from jaxglm._model.table import Table
from jaxglm._model.tails import tail_probability
from jaxglm._penalties import Firth
from jaxglm._result import Fit
from jaxglm._status import Status
from jaxglm._wald import log_pvalue


class Covariance(NamedTuple):
    """root @ root.T. Variances from the root keep their digits when X is ill-conditioned."""

    root: np.ndarray
    label: str | None = None  # None for the model's own
    clusters: np.ndarray | None = None  # (n,) codes, which a bootstrap then follows


def model_based(fit: Fit) -> Covariance:
    return Covariance(fit.root * np.sqrt(fit.dispersion)[..., None, None])


class Sandwich(NamedTuple):
    """A kind of robust covariance."""

    kind: str
    codes: np.ndarray | None  # of the clusters
    label: str

    @staticmethod
    def of(sample: Sample, kind: str | None, cluster: Any) -> "Sandwich":
        kind = ("HC3" if cluster is None else "HC0") if kind is None else str(kind).upper()
        kinds = ("HC0", "HC1", "HC2", "HC3") if cluster is None else ("HC0", "HC1")
        if kind not in kinds:
            where = "" if cluster is None else " with clusters"
            raise ValueError(f"`kind` must be one of {', '.join(kinds)}{where}, not {kind!r}.")
        if cluster is None:
            return Sandwich(kind, None, kind)
        codes = cluster_codes(sample, "cluster", cluster)
        if codes.max() == 0:
            raise ValueError("Cluster errors need at least two clusters.")
        by = f" by {cluster}" if isinstance(cluster, str) else ""
        return Sandwich(kind, codes, f"{kind}, {codes.max() + 1} clusters{by}")

    def root(self, state: State) -> np.ndarray:
        """Where the covariance is undefined, a single model raises and a batch has NaN."""
        bread = state.fit.root
        with np.errstate(all="ignore"):
            meat = self._meat(state) * _trusted(state)[..., None, None]
        finite = np.isfinite(meat).all(axis=(-2, -1), keepdims=True)
        values, vectors = np.linalg.eigh(np.where(finite, meat, 0))
        return bread @ np.where(finite, vectors * np.sqrt(values.clip(0))[..., None, :], np.nan)

    def _meat(self, state: State) -> np.ndarray:
        sample, bread, n = state.sample, state.fit.root, state.nobs
        score = state.weighted(state.rows.score)
        if self.codes is not None:
            meat = cluster_gram(
                sample.X, sample.repeats * score, self.codes, bread, sample.intercept
            )
            order = np.argsort(self.codes)
            starts = np.flatnonzero(np.diff(self.codes[order], prepend=-1))
            count = np.logical_or.reduceat(state.weights[..., order] > 0, starts, -1).sum(axis=-1)
            factor = count / (count - 1) * ((n - 1) / (n - state.rank) if self.kind == "HC1" else 1)
            return meat * factor[..., None, None]
        spread = sample.repeats * score**2
        if self.kind == "HC1":
            spread = spread * per_fit(n / (n - state.rank))
        elif power := {"HC2": 1, "HC3": 2}.get(self.kind):
            if state.hat.ndim == 1 and (state.hat == 1).any():
                raise ValueError(
                    f"{self.kind} is undefined, since row {sample.labels[state.hat.argmax()]} has "
                    "leverage 1. Use HC0 or HC1."
                )
            spread = spread / (1 - state.hat) ** power
        return gram(sample.X, spread, bread, sample.intercept)


def _trusted(state: State) -> np.ndarray:
    """1, or NaN where Firth's estimate is finite only by its penalty."""
    if not isinstance(state.options["penalty"], Firth):
        return np.ones(())
    separated = np.asarray(state.refit(penalty=None).status == Status.SEPARATED)
    if separated.ndim == 0 and separated:
        raise ValueError(
            "The data are separated, so some residuals are near zero whatever the truth is, and "
            "robust errors would be far too small. Use the Firth model's own errors."
        )
    return np.where(separated, np.nan, 1)


def cluster_codes(sample: Sample, argument: str, given: Any) -> np.ndarray:
    """Integer codes for the rows used, from a column name or one label per row of the table."""
    n = sample.shape[0]
    if not isinstance(given, str) and np.shape(given) == (n,) and n != len(sample.table):
        if isinstance(given, pd.Series) and given.index.is_unique:
            given = given.reindex(sample.labels)
        labels = Table(pd.DataFrame(index=sample.labels)).per_row(argument, given)
    else:
        labels = sample.table.per_row(argument, given)[sample.used]
    codes = pd.factorize(labels, sort=True)[0]
    if (codes < 0).any():
        raise ValueError(
            f"`{argument}` is missing in {np.sum(codes < 0)} rows that the fit used, first in row "
            f"{sample.labels[codes.argmin()]}. Drop them from the data, and fit again."
        )
    return codes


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
