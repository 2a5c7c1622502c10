"""Likelihood-ratio tests, and the tables made of them."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
import pandas as pd

from jaxglm._families import NegativeBinomial
from jaxglm._fit import run
from jaxglm._model.formula.encoding import Term
from jaxglm._model.sample import Sample
from jaxglm._model.state import State, job_of, settled_deviance
from jaxglm._model.tails import tail_probability


def _without(state: State, dropped: Sequence[Sequence[Term]]) -> tuple[np.ndarray, np.ndarray]:
    """The deviance and residual degrees of freedom without each set of terms."""
    if not dropped:
        return np.empty(0), np.empty(0)
    omit = np.zeros((len(dropped), len(state.sample.names)), bool)
    for mask, terms in zip(omit, dropped, strict=True):
        mask[[column for term in terms for column in term.columns]] = True
    return state.without(omit)


def _columns(df: Any, change: Any, scale: Any, state: State, **rest: Any) -> dict[str, Any]:
    with np.errstate(divide="ignore", invalid="ignore"):
        tail = tail_probability(change / np.asarray(scale, float), df, state.df_test)
    return {"df": np.round(df).astype(int), "deviance": change.clip(0), **rest, **tail._asdict()}


def _table(names: list[str], columns: dict[str, Any]) -> pd.DataFrame:
    shown = {k: np.atleast_1d(v) for k, v in columns.items() if k not in ("log_pvalue", "status")}
    return pd.DataFrame(shown, pd.Index(names, name="term"))


def sequential(state: State) -> pd.DataFrame:
    terms, fit = state.sample.terms, state.fit
    deviance, df_resid = _without(state, [terms[i:] for i in range(len(terms))])
    deviance = np.append(deviance, settled_deviance(fit))
    df_resid = np.append(df_resid, fit.df_resid)
    names = [term.name for term in terms]
    rest = {"df_resid": df_resid[1:], "resid_deviance": deviance[1:]}
    return _table(
        names, _columns(-np.diff(df_resid), -np.diff(deviance), fit.dispersion, state, **rest)
    )


def single_deletions(state: State) -> pd.DataFrame:
    terms, fit = state.sample.terms, state.fit
    outermost = [term for term in terms if not any(term.factors < other.factors for other in terms)]
    deviance, df_resid = _without(state, [[term] for term in outermost])
    # As in R, drop1 estimates the dispersion from the deviance, and anova from Pearson's statistic.
    scale = 1.0
    if state.likelihood.family.has_dispersion:
        scale = fit.deviance / fit.df_resid if fit.df_resid > 0 else math.nan
    names, change = [term.name for term in outermost], deviance - settled_deviance(fit)
    rest = {"df_resid": df_resid, "resid_deviance": deviance}
    return _table(names, _columns(df_resid - fit.df_resid, change, scale, state, **rest))


def comparison(one: State, other: State) -> pd.DataFrame:
    check_same_rows(one.sample, other.sample)
    if not np.array_equal(one.y, other.y):
        raise ValueError("The models were fitted to different responses, or to different rows.")
    small, large = sorted((one, other), key=lambda x: (x.likelihood.estimates_theta, x.rank))
    _check_likelihoods(small, large)
    check_nested(small.sample, large.sample)
    name = "comparison" if large.sample.formula is None else large.sample.formula.text
    return _table([name], likelihood_ratio(small, large))


def likelihood_ratio(small: State, large: State) -> dict[str, Any]:
    """The test of nested models, for one response or for a block of them."""
    _check_likelihoods(small, large)
    if large.likelihood.estimates_theta and not small.likelihood.estimates_theta:
        return _freeing_theta(small, large)
    fit, status = large.fit, small.fit.status
    change = settled_deviance(small.fit) - settled_deviance(fit)
    adjusted = np.isfinite(large.df_test)
    if large.likelihood.estimates_theta and not adjusted.all():
        # Deviances under different thetas cannot be compared; log-likelihoods can.
        change = 0 * change + 2 * (large.loglik - small.loglik)
    if large.likelihood.estimates_theta and adjusted.any():
        # Cox-Reid likelihoods of different designs cannot be compared either. As in any F test,
        # the larger model's estimate of the spread serves both.
        held = replace(small, fit=small.fit._replace(theta=fit.theta)).refit()
        change = np.where(adjusted, settled_deviance(held) - settled_deviance(fit), change)
        status = np.where(adjusted, held.status, status)
    rest = {"df_resid": fit.df_resid, "resid_deviance": fit.deviance}
    columns = _columns(large.rank - small.rank, change, fit.dispersion, large, **rest)
    return columns | {"status": np.maximum(status, fit.status)}


def _freeing_theta(small: State, large: State) -> dict[str, Any]:
    """The test of a Poisson model, or of one with a given theta, against an estimated theta."""
    if np.isfinite(large.df_test).any():  # Cox and Reid's theta does not maximize the likelihood
        likelihood = large.likelihood._replace(family=NegativeBinomial(method="ml"))
        fit = run(job_of(large.sample, likelihood, **large.options))
        large = replace(large, likelihood=likelihood, fit=fit)
    fit, added = large.fit, large.rank - small.rank
    theta = np.inf if small.fit.theta is None else small.fit.theta
    known = 0 * (settled_deviance(small.fit) + settled_deviance(fit))
    # With no overdispersion the two fits are one, and differ by rounding alone.
    change = (
        np.where(
            np.isinf(fit.theta) & (added == 0) & np.isinf(theta),
            0,
            2 * (large.loglik - small.loglik),
        )
        + known
    )
    rest = {"df_resid": fit.df_resid, "resid_deviance": fit.deviance}
    columns = _columns(added + 1, change, 1.0, large, **rest)
    # The Poisson family is on the boundary, where the estimate of 1 / theta is zero half the time.
    # The statistic is then an equal mixture of two chi-squareds (Self and Liang, 1987).
    at_zero = np.where(change > 0, -np.inf, 0)
    fewer = np.where(added > 0, tail_probability(change, added, np.inf).log_pvalue, at_zero)
    with np.errstate(invalid="ignore"):
        mixed = np.logaddexp(fewer, columns["log_pvalue"]) - math.log(2)
    log = np.where(np.isinf(theta), mixed, columns["log_pvalue"])
    status = np.maximum(small.fit.status, fit.status)
    return columns | {"pvalue": np.exp(log), "log_pvalue": log, "status": status}


def _check_likelihoods(small: State, large: State) -> None:
    one, other = small.likelihood, large.likelihood
    if other.estimates_theta and not one.estimates_theta:
        counts = one.family.name in ("poisson", "negative_binomial")
        one = one._replace(family=other.family) if counts else one
    a, b = (jax.tree.leaves(likelihood) for likelihood in (one, other))
    forms = {jax.tree.structure(likelihood) for likelihood in (one, other)}
    if len(forms) > 1 or not all(map(np.array_equal, a, b, strict=True)):
        raise ValueError(
            "The models differ in family or link, so neither is nested. Compare by AIC."
        )


def check_same_rows(one: Sample, other: Sample) -> None:
    sizes = one.X.shape[0], other.X.shape[0]
    if sizes[0] != sizes[1] or not one.labels.equals(other.labels):
        raise ValueError(
            f"The models were fitted to different rows ({sizes[0]} and {sizes[1]}), as when a "
            "variable has missing values. Fit both to the same complete rows."
        )
    for name in ("weights", "freq_weights", "trials"):
        a, b = (getattr(sample.data, name) for sample in (one, other))
        if not np.all((1 if a is None else a) == (1 if b is None else b)):
            raise ValueError(f"The models were fitted to rows with different `{name}`.")


def check_nested(small: Sample, large: Sample) -> None:
    """Regress a random linear predictor of the small model on the columns of the large one."""
    target = small.predictor(small.X, small.random_coef()) + small.offset - large.offset
    residual = target - large.predictor(large.X, large.regress(target).coef)
    if np.linalg.norm(residual) > 1e-7 * np.linalg.norm(target):
        raise ValueError(
            "Neither model is nested in the other, so a likelihood-ratio test does not apply. "
            "Compare them by AIC."
        )
