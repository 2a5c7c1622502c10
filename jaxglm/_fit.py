"""`fit`: one generalized linear model, or a batch of them, from arrays."""

import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxglm._data import Data
from jaxglm._descent import Descent
from jaxglm._engine import solve
from jaxglm._families import Family
from jaxglm._inputs import check_labels, check_values, prepare
from jaxglm._labels import column_names
from jaxglm._likelihood import Likelihood
from jaxglm._links import Link
from jaxglm._precision import standard_promotion
from jaxglm._problem import Estimate, Job
from jaxglm._result import Fit
from jaxglm._scoring import Fisher
from jaxglm._status import FitWarning, Status
from jaxglm._theta import uses_cox_reid
from jaxglm._tree import is_traced
from jaxglm._trouble import describe


def fit(
    X: Any,
    y: Any,
    family: str | Family,
    *,
    link: str | Link | None = None,
    intercept: bool = True,
    weights: Any = None,
    freq_weights: Any = None,
    offset: Any = None,
    trials: Any = None,
    penalty: Any = None,
    solver: Fisher | Descent | None = None,
    start: Any = None,
    dtype: DTypeLike | None = None,
) -> Fit:
    """Fit a generalized linear model to one response, or to each column of `y`.

    Args:
        X: `(n, p)` predictors, without a column for the intercept.
        y: `(n,)` response, or `(n, k)` for k responses.
        family: a name such as "binomial" or "poisson", or a `Family` such as `Tweedie(1.5)`.
        link: a name such as "log" or "probit", or a `Link`. The default is the canonical link,
            except log for Tweedie and the negative binomial.
        intercept: whether to add an intercept, as the first coefficient.
        weights: `(n,)` or `(n, k)` prior weights, which divide the variance. A row with zero
            weight is absent, whatever it holds.
        freq_weights: `(n,)` or `(n, k)` numbers of times that each row was observed.
        offset: `(n,)` or `(n, k)`, added to the linear predictor.
        trials: `(n,)` or `(n, k)` binomial trials; `y` then counts successes.
        penalty: `ElasticNet(alpha, l1_ratio)` or `Firth()`.
        solver: `Fisher()`, the default, or `Descent(optimizer)`.
        start: `(q,)` or `(k, q)` starting coefficients, for q = p + intercept.
        dtype: float32 or float64. By default NumPy data are fitted in float64, and JAX arrays in
            their own precision.

    Returns:
        A `Fit`, of NumPy arrays unless some of the data are floating JAX arrays or tracers.

    Raises:
        ValueError: for invalid data in a single fit, or in what a batch shares. Any other trouble
            gives one `FitWarning`. Under `jit`, `vmap` or `grad`, only `Fit.status` tells.

    >>> dose = np.array([[1.0], [2.0], [3.0], [4.0]])
    >>> jaxglm.fit(dose, [1, 4, 7, 9], "binomial", trials=10).coef.round(3)
    array([-3.401,  1.424])
    """
    data = Data(y, weights, freq_weights, offset, trials)
    likelihood = Likelihood.of(family, link)
    check_labels(X, data, likelihood, penalty)
    job, to_jax = prepare(
        X, data, likelihood, intercept, penalty=penalty, solver=solver, start=start, dtype=dtype
    )
    result = run(job)._replace(columns=column_names(X))
    if not is_traced(result) and (trouble := describe(result)):
        warnings.warn("\n".join(trouble), FitWarning, stacklevel=2)
    return jax.device_put(result) if to_jax and job.on_host else result


@standard_promotion()
def run(job: Job) -> Fit:
    """`fit`, from a prepared job and with no warning."""
    estimate, problem = solve(job), job.problem
    if job.on_host and job.n_fits is None:  # with scalars in place of arrays of no dimension
        estimate = Estimate._make(x if x is None else x[()] for x in estimate)
        estimate = estimate._replace(status=Status(int(estimate.status)))  # type: ignore[arg-type]
    concrete = not job.on_host and not is_traced(estimate)
    if concrete and (estimate.status == Status.INVALID_INPUT).any():
        # Arrays on a device are copied back only now that something is known to be wrong.
        check_values(jax.tree.map(np.asarray, job))

    xp = np if job.on_host else jnp
    likelihood, df_resid = problem.likelihood, estimate.df_resid
    theta = (
        estimate.theta if likelihood.estimates_theta else getattr(likelihood.family, "theta", None)
    )
    cox_reid = uses_cox_reid(likelihood, df_resid)
    df_test = None if cox_reid is None else xp.where(cox_reid, df_resid, np.inf)[()]
    return Fit(
        coef=estimate.coef,
        se=estimate.se,
        root=estimate.root,
        deviance=estimate.deviance,
        dispersion=estimate.dispersion,
        theta=None if theta is None else xp.full_like(df_resid, theta)[()],
        df_resid=df_resid,
        n_iter=estimate.n_iter,
        status=estimate.status,
        aliased=estimate.aliased,
        diverged=estimate.diverged,
        rays=estimate.rays,
        df_test=df_resid if likelihood.family.has_dispersion else df_test,
        link=jax.tree.map(lambda x: xp.full_like(df_resid, x)[()], likelihood.link),
        intercept=job.intercept,
        has_offset=problem.data.offset is not None,
    )
