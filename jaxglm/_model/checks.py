"""Checks of a model's assumptions."""

import dataclasses
from typing import Any

import jax
import numpy as np
import pandas as pd
from scipy import special

from jaxglm._families import Binomial
from jaxglm._fit import run
from jaxglm._likelihood import Likelihood
from jaxglm._links import Link
from jaxglm._model.matrix import with_column
from jaxglm._model.state import State, job_of, settled_deviance
from jaxglm._model.tails import tail_probability

_POSITIVE = ("log", "identity", "sqrt")
_SUITABLE_LINKS = frozendict(
    {
        "binomial": ("logit", "probit", "cloglog", "loglog", "cauchit", "log"),
        "gaussian": ("identity", "log", "inverse"),
        "gamma": ("inverse", "log", "identity"),
        "inverse_gaussian": ("inverse_squared", "inverse", "log", "identity"),
    }
)


def overdispersion(state: State) -> pd.Series:
    family, df = state.likelihood.family, float(state.fit.df_resid)
    if family.name.removeprefix("quasi") not in ("binomial", "poisson", "negative_binomial"):
        raise ValueError(
            f"The {family.name} family has a free dispersion, so there is none to test."
        )
    if isinstance(family, Binomial) and np.all(state.weights <= 1):
        raise ValueError(
            "Binary outcomes cannot show overdispersion. Group them into trials first."
        )
    statistic = state.total(state.rows.pearson**2)
    ratio, pvalue = (statistic / df, special.chdtrc(df, statistic)) if df > 0 else (np.nan, np.nan)
    return pd.Series({"dispersion": ratio, "statistic": statistic, "df": df, "pvalue": pvalue})


def link_test(state: State) -> pd.Series:
    eta = state.eta
    squared = (eta - eta.mean()) ** 2 if state.sample.intercept else eta**2
    larger = state.refit(X=with_column(state.sample.X, squared))
    change = settled_deviance(state.fit) - settled_deviance(larger)
    df = state.fit.df_resid - larger.df_resid
    df_test = larger.df_resid if np.isfinite(state.df_test) else np.inf
    statistic, pvalue, _ = tail_probability(change / larger.dispersion, df, df_test)
    return pd.Series({"statistic": statistic, "df": df, "pvalue": pvalue}, dtype=float)


def variance_inflation(state: State) -> pd.DataFrame:
    """Fox and Monette's generalized factors, from the correlations of the estimates."""
    sample, fit = state.sample, state.fit
    kept = [j for term in sample.terms for j in term.columns if not fit.aliased[j]]
    root = fit.root / np.linalg.norm(fit.root, axis=1, keepdims=True).clip(1e-300)

    # A term's factor is the product of its determinants in the correlations and in their inverse.
    unknown, inverse = np.isnan(fit.se[kept]).any(), np.zeros_like(root)
    if not unknown:
        inverse[kept] = np.linalg.pinv(root[kept], rtol=0).T

    def log_det(rows: np.ndarray) -> float:
        return float(2 * np.log(np.linalg.svd(rows, compute_uv=False)).sum())

    rows = {}
    for term in sample.terms:
        own = term.columns
        if fit.aliased[own].any():
            inflation = np.inf
        else:
            inflation = np.nan if unknown else np.exp(log_det(root[own]) + log_det(inverse[own]))
        df = len(term.columns)
        rows[term.name] = {"vif": inflation, "df": df, "se_factor": inflation ** (0.5 / df)}
    return pd.DataFrame.from_dict(rows, "index", columns=["vif", "df", "se_factor"]).rename_axis(
        "term"
    )


def compare_links(state: State, links: list[Any] | None) -> pd.DataFrame:
    family, own = state.likelihood.family, state.likelihood.link
    if state.sample.data.offset is not None:
        raise ValueError(
            "An offset or exposure is on the scale of one link, and means something else under "
            "another. Fit the rate, with the exposure as `weights`, to compare links."
        )
    if links is None:
        links = [own, *_SUITABLE_LINKS.get(family.name.removeprefix("quasi"), _POSITIVE)]
    rows = {}
    for link in links:
        likelihood = Likelihood(
            family, own if link is own else Link.named(link).current()
        ).checked()
        parameters = "".join(f"({value:g})" for value in jax.tree.leaves(likelihood.link))
        if (name := likelihood.link.name + parameters) in rows:
            continue
        fit = run(job_of(state.sample, likelihood, **state.options))
        other = dataclasses.replace(state, likelihood=likelihood, fit=fit)
        change = np.abs(other.rows.mean - state.rows.mean)
        rows[name] = {
            "deviance": float(settled_deviance(fit)),
            "aic": other.criterion(2) + 0 * float(settled_deviance(fit)),
            "mean_change": np.average(change, weights=state.sample.repeats),
            "max_change": change.max(),
            "status": fit.status.name,
        }
    return pd.DataFrame.from_dict(rows, "index").rename_axis("link")
