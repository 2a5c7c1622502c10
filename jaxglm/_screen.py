"""`screen`: test each of many candidate columns beside the same covariates."""

import warnings
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from jaxglm._arrays import matrix
from jaxglm._batching import blocking, map_blocks
from jaxglm._data import Data
from jaxglm._devices import mesh_for, replicated
from jaxglm._engine import Batch, solve
from jaxglm._families import Family
from jaxglm._fit import run
from jaxglm._inputs import check_labels, prepare
from jaxglm._labels import column_names
from jaxglm._likelihood import Likelihood
from jaxglm._links import Link
from jaxglm._penalties import Firth
from jaxglm._precision import libraries
from jaxglm._problem import Estimate, Job, rows_of
from jaxglm._result import Fit
from jaxglm._score_test import null_of, score_test
from jaxglm._scoring import Fisher
from jaxglm._settings import settings_for
from jaxglm._status import FitWarning, Status
from jaxglm._theta import uses_cox_reid
from jaxglm._tree import Record, is_sparse, is_traced
from jaxglm._trouble import describe, describe_candidates
from jaxglm._wald import log_pvalue
lazy from jaxglm._progress import progress

_FLOAT32_ROWS = 20_000
_SLAB = 2**21  # coefficients held at once, before all but the candidates' own are dropped


class Screen(Record):
    """The result of `screen`: a frozen pytree, for m candidates.

    Attributes:
        coef: `(m,)` each candidate's coefficient; under the score test, its first scoring step.
        se: `(m,)` its standard error.
        statistic: `(m,)` `coef / se`, or for "lrt" the fall in deviance over the dispersion.
        log_pvalue: `(m,)` the natural logarithm of `pvalue`, which does not underflow.
        status: `(m,)` each fit's `Status`.
        aliased: `(m,)` marks candidates that the covariates explain, such as constant ones.
        null: the `Fit` of the covariates alone.

    >>> result = jaxglm.screen(np.empty((2, 0)), [4, 12], [[0, 1], [1, 0]], "poisson")
    >>> np.exp(result.coef).round(3)
    array([3.   , 0.333])
    """

    coef: Any
    se: Any
    statistic: Any
    log_pvalue: Any
    status: Any
    aliased: Any
    null: Fit

    @property
    def pvalue(self) -> Any:
        """`(m,)` Two-sided p-values.

        >>> jaxglm.screen(np.empty((2, 0)), [4, 12], [[0], [1]], "poisson").pvalue.round(4)
        array([0.0571])
        """
        return libraries(self.log_pvalue)[0].exp(self.log_pvalue)


def screen(
    X: Any,
    y: Any,
    candidates: Any,
    family: str | Family,
    *,
    test: str = "wald",
    link: str | Link | None = None,
    intercept: bool = True,
    weights: Any = None,
    freq_weights: Any = None,
    offset: Any = None,
    trials: Any = None,
    penalty: Firth | None = None,
    solver: Fisher | None = None,
    dtype: DTypeLike | None = None,
) -> Screen:
    """Fit `y` to `X` plus one column of `candidates`, for each column in turn.

    Args:
        X: `(n, p)` covariates; p may be 0.
        candidates: `(n, m)` of any real dtype, in memory, memory-mapped or SciPy sparse. An int8
            column whose only negative value is -127 has missing genotypes, as if they were NaN.
        test: "wald", or "lrt" for the likelihood ratio, which holds even if a candidate separates
            the outcomes. "score" needs only the fit to `X`, and is some ten times faster. An
            estimated theta is held at that fit's value, except for "wald".
        penalty: `Firth()`, with the Wald test, gives finite estimates for rare candidates.

    The other arguments are those of `fit`, for one response.

    >>> result = jaxglm.screen(crabs[["width"]], crabs.satellites, crabs[["weight"]], "poisson")
    >>> result.pvalue.round(3)
    array([0.005])
    """
    test = _checked_test(test, penalty, solver)
    data, likelihood = Data(y, weights, freq_weights, offset, trials), Likelihood.of(family, link)
    check_labels(X, data, likelihood, penalty, candidates=candidates)
    names = column_names(X)
    candidates, X = matrix("candidates", candidates), matrix("X", X)
    if X.ndim != 2 or X.shape[1] + intercept == 0:
        raise ValueError(
            f"`X` must have shape (n, p), not {X.shape}. For no covariates, pass np.empty((n, 0)) "
            "and keep the intercept."
        )
    if candidates.ndim != 2 or candidates.shape[0] != X.shape[0] or not candidates.shape[1]:
        raise ValueError(
            f"`candidates` must have shape (n, m), with a row for each row of X {X.shape} and at "
            f"least one column, not {candidates.shape}."
        )
    job, to_jax = prepare(
        X,
        data,
        likelihood,
        intercept,
        penalty=penalty,
        solver=solver,
        dtype=dtype,
        batch=True,
        candidate=candidates.T.tocsr() if is_sparse(candidates) else candidates.T,
    )
    if job.n_fits is not None:
        raise ValueError("A screen is for one response: `y` and the weights must have shape (n,).")
    if test == "lrt" and job.X.dtype == np.float32 and job.shape[0] > _FLOAT32_ROWS:
        raise ValueError(
            f"Over more than {_FLOAT32_ROWS:,} rows, float32 cannot resolve the difference between "
            'two deviances. Use float64, or test="wald" or "score".'
        )
    null = run(job.changed(candidate=None))
    with job.scope():
        result = _scores(job, null) if test == "score" else _fits(job, null, test)
    result = result._replace(null=null._replace(columns=names))
    if not is_traced(result):
        trouble = [f"In the fit without candidates: {text}" for text in describe(null)]
        if trouble := trouble + describe_candidates(result.status, result.aliased, null):
            warnings.warn("\n".join(trouble), FitWarning, stacklevel=2)
    return jax.device_put(result) if to_jax and job.on_host else result


def _checked_test(test: str, penalty: Any, solver: Any) -> str:
    test = "lrt" if str(test).lower() == "lr" else str(test).lower()
    if test not in ("wald", "lrt", "score"):
        raise ValueError(f'`test` must be "wald", "lrt" or "score", not {test!r}.')
    if penalty is not None and not (isinstance(penalty, Firth) and test == "wald"):
        raise ValueError('The only penalty that leaves a valid test is Firth(), with test="wald".')
    if not isinstance(solver, Fisher | None):
        raise TypeError(f"A screen needs the default solver or jaxglm.Fisher(...), not {solver!r}.")
    return test


def _scores(job: Job, fit: Fit) -> Screen:
    candidates, null = job.problem.candidate, null_of(job.changed(candidate=None), fit)
    if job.on_host:
        count = candidates.shape[0]
        lanes = blocking(job.shape[0], 1, count).lanes
        mesh = mesh_for(count / lanes)
        null = replicated(null, mesh)

        def block(at: np.ndarray) -> Any:
            columns = np.ascontiguousarray(rows_of(candidates, at).T)
            return score_test(null, columns, job.intercept, mesh)

        found = map_blocks(block, np.arange(count), lanes * mesh.size)
    else:
        found = score_test(null, candidates.T, job.intercept)
    coef, se, status, aliased = found
    return Screen(coef, se, coef / se, log_pvalue(coef / se, None), status, aliased, fit)


def _fits(job: Job, null: Fit, test: str) -> Screen:
    xp, likelihood = libraries(null.coef)[0], job.problem.likelihood
    start = xp.append(xp.nan_to_num(null.coef), xp.zeros_like(null.deviance))
    job = job.changed(start=start)._replace(n_fits=job.problem.candidate.shape[0])
    if test == "lrt" and likelihood.estimates_theta:
        job = job.changed(likelihood=likelihood.at_theta(null.theta))
    fits = _in_slabs(job) if job.on_host else _own(solve(job))
    df: Any = fits.df_resid
    if not likelihood.family.has_dispersion:
        cox_reid = uses_cox_reid(likelihood, df)
        df = None if cox_reid is None else xp.where(cox_reid, df, np.inf)
    with np.errstate(divide="ignore", invalid="ignore"):
        statistic = signed = fits.coef / fits.se
        if test == "lrt":
            known = (xp.maximum(fits.status, null.status) <= Status.SEPARATED) & ~fits.aliased
            fall = xp.maximum(null.deviance - fits.deviance, 0)
            statistic = xp.where(known, fall / fits.dispersion, np.nan)
            signed = xp.sqrt(statistic)
    log_p = log_pvalue(signed, df)
    return Screen(fits.coef, fits.se, statistic, log_p, fits.status, fits.aliased, null)


def _own(fits: Estimate) -> Estimate:
    """With the candidate's entry in place of each vector."""
    return jax.tree.map(
        lambda x: x if x.ndim == 1 else x[:, -1].copy(), fits._replace(root=None, rays=None)
    )


def _in_slabs(job: Job) -> Estimate:
    problem, batch = job.problem, Batch(job, settings_for(job))
    size, slabs = max(_SLAB // job.shape[1], 1), []
    for first in progress(range(0, problem.candidate.shape[0], size), unit=" slabs"):
        some = problem.candidate[first : first + size]
        slabs.append(_own(batch.solve(problem._replace(candidate=some), some.shape[0])))
    return jax.tree.map(lambda *parts: np.concatenate(parts), *slabs)
