"""`bootstrap`: refit a GLM to many resamples of its rows."""

import operator
import warnings
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from jaxglm._arrays import label_codes, numeric
from jaxglm._data import Data
from jaxglm._engine import solve
from jaxglm._families import Family
from jaxglm._fit import run
from jaxglm._inputs import check_labels, prepare, working_dtype
from jaxglm._labels import column_names
from jaxglm._likelihood import Likelihood
from jaxglm._links import Link
from jaxglm._precision import libraries, standard_promotion
from jaxglm._problem import Job, Problem
from jaxglm._random import key_words
from jaxglm._replicates import Bootstrap, Plan, Refits, describe_resamples
from jaxglm._resampling import KINDS, Units
from jaxglm._result import Fit
from jaxglm._settings import settings_for
from jaxglm._status import FitWarning, Status
from jaxglm._tree import copied, is_sparse, is_traced
from jaxglm._trouble import describe

_arrange = jax.jit(Units.of, static_argnums=0)


def bootstrap(
    X: Any,
    y: Any,
    family: str | Family,
    *,
    key: Any,
    n_resamples: int = 2000,
    kind: str | None = None,
    cluster: Any = None,
    strata: Any = None,
    link: str | Link | None = None,
    intercept: bool = True,
    weights: Any = None,
    freq_weights: Any = None,
    offset: Any = None,
    trials: Any = None,
    penalty: Any = None,
    solver: Any = None,
    start: Any = None,
    dtype: DTypeLike | None = None,
) -> Bootstrap:
    """Fit a GLM, and again to each of many resamples, to full convergence.

    Args:
        key: a JAX key or an int. Resample i depends only on the key and on i.
        n_resamples: how many to draw.
        kind: "pairs" draws rows, or clusters, with replacement; "trials" draws the individual
            trials of binomial data; "bayesian" gives rows or clusters Dirichlet weights;
            "parametric" draws new responses from the fit. The default is "pairs", but grouped
            binomial data need a choice.
        cluster: `(n,)` labels of the groups of rows that are drawn together.
        strata: `(n,)` labels of the groups within which to draw, keeping their sizes.

    The other arguments are those of `fit`. With `y` of shape `(n, k)`, the results gain a leading
    axis, and all responses share the same resamples of rows.

    >>> X, y = crabs[["width"]].to_numpy(), crabs.has_satellite.to_numpy()
    >>> result = jaxglm.bootstrap(X, y, "binomial", key=0)
    >>> result.coef.shape, result.conf_int()[1].round(1)
    ((2000, 2), array([0.3, 0.7]))
    """
    data = Data(numeric("y", y) if is_sparse(y) else y, weights, freq_weights, offset, trials)
    likelihood = Likelihood.of(family, link)
    check_labels(X, data, likelihood, penalty, cluster=cluster, strata=strata)
    job, to_jax = prepare(
        X,
        data,
        likelihood,
        intercept,
        penalty=penalty,
        solver=solver,
        start=start,
        dtype=dtype,
        batch=True,
    )
    # The result keeps the data, to draw from them again.
    result = resample(copied(job), None, key, n_resamples, kind, cluster, strata)
    result = result._replace(
        plan=result.plan._replace(fit=result.fit._replace(columns=column_names(X)))
    )
    if not is_traced(result) and (trouble := describe(result.fit) + describe_resamples(result)):
        warnings.warn("\n".join(trouble), FitWarning, stacklevel=2)
    return jax.device_put(result) if to_jax and job.on_host else result


@standard_promotion()
def resample(
    job: Job,
    fit: Fit | None,
    key: Any,
    n_resamples: int,
    kind: str | None,
    cluster: Any,
    strata: Any,
) -> Bootstrap:
    """`bootstrap`, from a prepared job and its fit if that is known, and with no warning."""
    data, n = job.problem.data, job.shape[0]
    if operator.index(n_resamples) < 2:
        raise ValueError(f"`n_resamples` must be at least 2, not {n_resamples}.")
    kind = _checked_kind(kind, job.problem, cluster is not None, strata is not None)
    present = data.present_in_any() if data.multipliers else None
    cluster, strata = (
        label_codes("cluster", cluster, n, present),
        label_codes("strata", strata, n, present),
    )
    _check_clusters(cluster, strata, present)
    if job.on_host and is_traced((key, cluster, strata)):
        job = job.in_jax(working_dtype(job.X.dtype, job.X))
    with job.scope():
        shared = key_words(key), _arrange(n, present, cluster, strata)
    shared = jax.tree.map(np.asarray, shared) if job.on_host else shared
    if kind in ("pairs", "bayesian") and not is_traced((shared[1], data.freq_weights)):
        _check_strata(shared[1], data.freq_weights)
    plan = Plan(job, fit or run(job), shared[0], shared[1], kind)
    return Bootstrap(plan.each_response(lambda one: _refits(one, n_resamples)), plan)


def _refits(plan: Plan, n_resamples: int) -> Refits:
    """The fit to each resample of one response."""
    xp, _ = libraries(plan.fit.coef)
    job = plan.resampling_job()._replace(n_fits=n_resamples)
    # Whole blocks, so that no resample's neighbours depend on how many were asked for.
    lanes = settings_for(job).lanes
    count = -(-n_resamples // lanes) * lanes if job.on_host else n_resamples
    fits = solve(job.changed(resample=xp.arange(count, dtype=np.int32))._replace(n_fits=count))
    lost = (fits.status[:, None] > Status.SEPARATED) | fits.aliased | (fits.null != 0)
    coef = xp.where(fits.diverged, xp.where(fits.coef < 0, -np.inf, np.inf), fits.coef)
    refits = Refits(
        coef=xp.where(lost, np.nan, coef),
        se=fits.se,
        status=fits.status,
        iterate=fits.coef,
        null=fits.null,
        rays=fits.rays,
    )
    return jax.tree.map(lambda x: x[:n_resamples], refits)


def _checked_kind(kind: str | None, problem: Problem, clustered: bool, stratified: bool) -> str:
    data, family = problem.data, problem.likelihood.family
    known = not is_traced(data)

    def whole(values: Any) -> bool:
        return values is None or not known or not np.any(np.asarray(values) % 1 > 0)

    if kind is None and family.takes_trials:
        grouped = data.trials is not None and (not known or np.any(np.asarray(data.trials) > 1))
        if grouped or (data.trials is None and not whole(data.y) and data.weights is not None):
            raise ValueError(
                'For grouped binomial data, choose `kind`: "trials" resamples the individual '
                'outcomes, and "pairs" whole rows, which needs many rows but allows for '
                "overdispersion."
            )
    kind = "pairs" if kind is None else kind
    if kind not in KINDS:
        raise ValueError(f"`kind` must be one of {', '.join(KINDS)}, not {kind!r}.")
    if kind == "trials" and (clustered or not family.takes_trials):
        raise ValueError('kind="trials" is for binomial data without clusters. Use "pairs".')
    if kind == "parametric":
        if clustered or stratified:
            raise ValueError(
                "Parametric resamples keep every row, and take no `cluster` or `strata`."
            )
        if (
            problem.likelihood.estimates_theta
            and data.multipliers
            and known
            and any(
                np.any((np.asarray(x) != 0) & (np.asarray(x) != 1))
                for x in data.multipliers.values()
            )
        ):
            raise ValueError("Parametric resamples cannot re-estimate theta from weighted rows.")
        power = vars(family).get("power")
        if power is not None and not is_traced(power) and not np.all((power > 1) & (power < 2)):
            raise ValueError("Parametric Tweedie resamples need a power strictly between 1 and 2.")
    counts = {}
    if kind == "trials" or (kind == "parametric" and family.takes_trials):
        counts = (
            data.multipliers
            if kind == "parametric" or data.trials is None
            else {"trials": data.trials}
        )
    if kind in ("pairs", "trials") and not clustered:
        counts = counts | {"freq_weights": data.freq_weights}
    for name, values in counts.items():
        if not whole(values):
            raise ValueError(
                f'{kind.title()} resamples need whole numbers as `{name}`. Use kind="bayesian".'
            )
    return kind


def _check_clusters(cluster: Any, strata: Any, present: Any) -> None:
    if cluster is None or is_traced((cluster, strata, present)):
        return
    used = slice(None) if present is None else np.asarray(present)
    if cluster.max() == 0:
        raise ValueError("`cluster` has a single cluster, which leaves nothing to resample.")
    if (
        strata is not None
        and len(np.unique(np.c_[cluster, strata][used], axis=0)) > cluster.max() + 1
    ):
        raise ValueError("Each cluster must lie within one stratum, but some span several.")


def _check_strata(units: Units, copies: Any) -> None:
    repeated = copies is not None and not units.clustered and np.any(np.asarray(copies) > 1)
    if np.max(units.size) < 2 and not repeated:
        unit = "cluster" if units.clustered else "row"
        raise ValueError(f"No stratum has more than one {unit}, which leaves nothing to resample.")
