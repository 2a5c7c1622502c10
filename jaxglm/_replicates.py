"""The result of a bootstrap."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxglm import _intervals
from jaxglm._basis import design_of
from jaxglm._batching import blocking
from jaxglm._data import Data
from jaxglm._influence import acceleration
from jaxglm._precision import host_scope, libraries, standard_promotion
from jaxglm._problem import Job
from jaxglm._resampling import Resampler, Units
from jaxglm._result import Fit
from jaxglm._status import FitWarning, Status
from jaxglm._tree import Record, is_traced, static
from jaxglm._trouble import coefficient_names, listing
lazy from jaxglm._progress import progress


class Plan(Record):
    """The data, their fit, and how they are resampled: enough to draw any resample again."""

    job: Job
    fit: Fit
    key: Any
    units: Units
    kind: str = static()

    def each_response[T](self, f: Callable[[Plan], T]) -> T:
        """`f` of the plan for one response, with a leading axis if there are many."""

        def one(j: Any) -> T:
            job = self.job._replace(problem=self.job.problem.take(j), n_fits=None)
            return f(self._replace(job=job, fit=jax.tree.map(lambda x: x[j], self.fit)))

        count = self.job.n_fits
        if not self.job.on_host:
            return f(self) if count is None else jax.lax.map(one, jnp.arange(count))
        with host_scope():
            if count is None:
                return jax.tree.map(np.asarray, f(self))
            results = [one(j) for j in progress(range(count), unit=" responses")]
            return jax.tree.map(lambda *parts: np.stack(parts), *results)

    def resampling_job(self) -> Job:
        """For one response: its resamples, which start from its fit and with its curvature."""
        fit, xp = self.fit, libraries(self.fit.coef)[0]
        eta = xp.asarray(_predictor(self.job, fit.coef)) if self.kind == "parametric" else None
        resampler = Resampler(self.key, self.units, eta, fit.dispersion, fit.theta, self.kind)
        root = None if fit.root is None else xp.nan_to_num(fit.root)
        return self.job.changed(start=xp.nan_to_num(fit.coef), root=root, resampler=resampler)

    def acceleration(self, gradients: Any) -> Any:
        """(m,) For BCa intervals of functions of the coefficients with `(m, q)` gradients."""
        return self.each_response(
            lambda one: acceleration(one.resampling_job(), one.fit.aliased, gradients)
        )

    def checked_method(self, method: str | None) -> str:
        penalized = self.job.problem.net is not None
        has_bca = self.kind in ("pairs", "trials") and not penalized and self.fit.root is not None
        if method is None:
            return "bca" if has_bca else "percentile"
        if method not in _intervals.METHODS:
            raise ValueError(
                f"`method` must be one of {', '.join(_intervals.METHODS)}, not {method!r}."
            )
        if method == "bca" and not has_bca:
            raise ValueError(
                'BCa needs pairs or trials, no ElasticNet, and a covariance. Use "percentile".'
            )
        if method == "studentized" and (self.fit.root is None or penalized):
            raise ValueError('Studentized intervals need standard errors. Use "percentile".')
        data, family = self.job.problem.data, self.job.problem.likelihood.family
        averaged = self.kind == "parametric" and data.freq_weights is not None
        if method == "studentized" and averaged and family.has_dispersion:
            raise ValueError(
                "Parametric resamples draw only the average of a row's copies, which cannot give "
                'the dispersion that studentizing needs. Repeat the rows, or use "percentile".'
            )
        return method


@jax.jit
@standard_promotion()
def _predictor(job: Job, coef: Any) -> Any:
    data, chunk = job.problem.data, blocking(*job.shape, 1).chunk
    eta = design_of(job.X, data.present, job.intercept, chunk).matvec(coef)
    return eta if data.offset is None else eta + data.offset.astype(eta.dtype)


@jax.jit
@standard_promotion()
def _drawn(job: Job, index: Any) -> Data:
    data = job.problem._replace(resample=index).drawn(job.X.dtype).data
    if job.problem.resampler is not None and job.problem.resampler.kind == "parametric":
        original = job.problem.data
        y = data.y if original.trials is None else data.y * original.trials
        copies = jnp.ones_like(y) if original.freq_weights is None else original.freq_weights
        return original._replace(y=y, freq_weights=copies)
    return data


class Refits(NamedTuple):
    """The fits to B resamples."""

    coef: Any  # (B, q) as `Bootstrap` reports them
    se: Any  # (B, q)
    status: Any  # (B,)
    # A function of the coefficients can have a value where some of them have none.
    iterate: Any  # (B, q) where each fit ended
    null: Any  # (B, q) a direction that the resample's missing rows leave undetermined
    rays: Any  # (B, 2, q) in which it diverges


class Bootstrap(Record):
    """The result of `bootstrap`: a frozen pytree. It keeps the data, to draw resamples again.

    The shapes below are for one response, q coefficients and B resamples. Several responses add a
    leading axis to each.

    >>> x, y = np.repeat([[0.0], [1.0]], 50, axis=0), np.arange(100) % 7
    >>> result = jaxglm.bootstrap(x, y, "poisson", key=0, n_resamples=500)
    >>> result.se.round(1), result.n_failed
    (array([0.1, 0.1]), array([0, 0]))
    """

    refits: Refits
    plan: Plan

    def __repr__(self) -> str:
        return f"<Bootstrap: {self.plan.kind}, replicates of shape {np.shape(self.coef)}>"

    def _like_coef(self, values: Any) -> Any:
        return libraries(self.coef)[0].asarray(values)

    @property
    def coef(self) -> Any:
        """`(B, q)` The replicates: infinite if they diverged, and NaN if aliased or failed."""
        return self.refits.coef

    @property
    def replicate_se(self) -> Any:
        """`(B, q)` Each resample's own standard errors."""
        return self.refits.se

    @property
    def status(self) -> Any:
        """`(B,)` Each resample's `Status`."""
        return self.refits.status

    @property
    def fit(self) -> Fit:
        """The `Fit` to the original data."""
        return self.plan.fit

    @property
    def estimate(self) -> Any:
        """`(q,)` The coefficients for the original data."""
        return self._like_coef(self.fit.coef)

    @property
    def n_failed(self) -> Any:
        """`(q,)` How many replicates are NaN."""
        return libraries(self.coef)[0].isnan(self.coef).sum(axis=-2)

    @property
    def n_diverged(self) -> Any:
        """`(q,)` How many replicates are infinite."""
        return libraries(self.coef)[0].isinf(self.coef).sum(axis=-2)

    @property
    def se(self) -> Any:
        """`(q,)` Standard deviations: NaN if a replicate failed, and infinite if one diverged."""
        return _intervals.standard_deviation(self.coef)

    @standard_promotion()
    def conf_int(self, level: float = 0.95, method: str | None = None) -> Any:
        """`(q, 2)` Limits by the method "bca", "percentile", "basic" or "studentized".

        The default is "bca" for pairs and trials, and "percentile" otherwise. Failed replicates
        count as lying beyond each limit, which may then be infinite or NaN, with a warning.

        >>> result = jaxglm.bootstrap(np.empty((99, 0)), np.arange(99), "gaussian", key=0)
        >>> result.conf_int(0.9, "percentile").round()
        array([[44., 54.]])
        """
        method, fit, q = self.plan.checked_method(method), self.fit, self.coef.shape[-1]
        xp, _ = libraries(self.coef)
        skew = self._like_coef(self.plan.acceleration(np.eye(q))) if method == "bca" else None
        lost = fit.aliased | fit.diverged | (xp.asarray(fit.status)[..., None] > Status.SEPARATED)
        estimate, errors = xp.where(lost, np.nan, self.estimate), (fit.se, self.replicate_se)
        limits = _intervals.limits(method, level, estimate, self.coef, skew, errors)
        if not is_traced(limits):
            warn_of_limits(np.asarray(limits), ~np.asarray(fit.aliased), coefficient_names(fit))
        return limits

    def resample_weights(self, i: int) -> Any:
        """`(n,)` The frequency weights that give resample i; for kind="trials", its trials.

        >>> result = jaxglm.bootstrap(np.empty((99, 0)), np.arange(99), "gaussian", key=0)
        >>> mean = np.average(np.arange(99), weights=result.resample_weights(7))
        >>> bool(np.isclose(mean, result.coef[7, 0]))
        True
        """
        return self._resample(i, "trials" if self.plan.kind == "trials" else "freq_weights")

    def resample_response(self, i: int) -> Any:
        """`(n,)` The `y` of resample i, which is new for the kinds "trials" and "parametric".

        >>> result = jaxglm.bootstrap(np.empty((99, 0)), np.arange(99), "gaussian", key=0)
        >>> result.resample_response(7)[:3]
        array([0., 1., 2.])
        """
        return self._resample(i, "y")

    def _resample(self, i: int, field: str) -> Any:
        count, plan = self.coef.shape[-2], self.plan
        index = i if is_traced(i) else np.int32(range(count)[i])
        data = plan.job.problem.data
        shared = (
            field != "y"
            and plan.kind != "trials"
            and all(np.ndim(x) == 1 for x in data.multipliers.values())
        )
        values = plan.each_response(lambda one: getattr(_drawn(one.resampling_job(), index), field))
        return self._like_coef(values[0] if shared and plan.job.n_fits else values)


def describe_resamples(result: Bootstrap, names: Sequence[str] | None = None) -> list[str]:
    """A paragraph for each way in which resamples have gone wrong."""
    coef, names = np.asarray(result.coef), names or coefficient_names(result.fit)
    wanted = ~np.asarray(result.fit.aliased)[..., None, :]
    kinds = {
        "have no finite estimate of {}, because of separation. They rank as infinite, so the "
        "standard error is infinite, and so is any limit that they reach.": np.isinf(coef),
        "give no value for {}, which is aliased in them or whose fit failed. They are NaN, and "
        "so is the standard error; each limit is made wide enough for any values they might "
        "have had. Resampling within `strata` keeps rare levels in.": np.isnan(coef) & wanted,
    }
    return [
        f"{mask.any(axis=-1).sum()} of {mask[..., 0].size} resamples "
        + text.format(listing([names[j] for j in np.unique(np.nonzero(mask)[-1])]))
        for text, mask in kinds.items()
        if mask.any()
    ]


def warn_of_limits(limits: np.ndarray, wanted: np.ndarray, names: Sequence[Any]) -> None:
    unknown = ~np.isfinite(limits).all(axis=-1) & wanted
    if unknown.any():
        which = listing([names[j] for j in np.unique(np.nonzero(unknown)[-1]).tolist()])
        warnings.warn(
            f"A limit is infinite or NaN for {which}: too many resamples are separated or failed, "
            "or the fit itself has no finite estimate. The data support no narrower bootstrap "
            "interval; a profile interval may do better.",
            FitWarning,
            stacklevel=4,
        )
