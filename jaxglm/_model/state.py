"""A sample with its fit, and the per-row quantities that inference is built from."""

import math
import warnings
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from jax import Array
from scipy import special

from jaxglm._calculus import with_curvature
from jaxglm._data import Data
from jaxglm._elementwise import on_host
from jaxglm._fit import run
from jaxglm._inputs import prepare
from jaxglm._intervals import checked_level
from jaxglm._likelihood import Likelihood
from jaxglm._model.sample import Sample
from jaxglm._nll import density_weight
from jaxglm._problem import Job
from jaxglm._result import Fit
from jaxglm._status import FitWarning, Status
from jaxglm._theta import theta_loss
from jaxglm._trouble import describe


class RowTerms(NamedTuple):
    """Unweighted, at each row's linear predictor."""

    mean: Any
    deviance: Any
    pearson: Any
    working: Any
    score: Any
    information: Any


def _row_terms(likelihood: Likelihood, y: Array, eta: Array) -> RowTerms:
    eta = likelihood.inside(eta)
    mean = likelihood.link.mean(eta)
    slope = with_curvature(likelihood.link.inverse, eta)[1]
    return RowTerms(
        mean=mean.value,
        deviance=2 * likelihood.half_deviance(y, eta),
        pearson=likelihood.pearson_residual(y, eta),
        working=likelihood.family.residual(y, mean) / slope,
        score=-likelihood.expansion(y, eta)[1],
        information=likelihood.information(eta),
    )


def _deviance_at_mean(likelihood: Likelihood, y: Array, mu: Array) -> Array:
    return 2 * likelihood.half_deviance(y, likelihood.link(mu))


def _saturated(likelihood: Likelihood, y: Array, dispersion: Array) -> Array:
    saturated = likelihood.family.saturated(y, dispersion)
    return y * math.nan if saturated is None else saturated


def _theta_information(y: Array, mu: Array, theta: Array) -> Array:
    return with_curvature(lambda theta: theta_loss(y, mu, theta), theta)[2]


def job_of(sample: Sample, likelihood: Likelihood, **options: Any) -> Job:
    """`options` are those of `fit`, or an `X` or `data` in place of the sample's, or `omit`."""
    X, data, omit = (
        options.pop("X", sample.X),
        options.pop("data", sample.data),
        options.pop("omit", None),
    )
    job, _ = prepare(X, data, likelihood, sample.intercept, **options)
    return job if omit is None else job.changed(omit=omit)._replace(n_fits=len(omit))


@dataclass(frozen=True)
class State:
    """Nothing here is computed until it is asked for."""

    sample: Sample
    likelihood: Likelihood  # as it was asked for, with theta unknown if it was estimated
    options: dict[str, Any]  # solver and dtype
    fit: Fit

    @staticmethod
    def of(sample: Sample, likelihood: Likelihood, options: dict[str, Any], start: Any) -> "State":
        state = State(
            sample, likelihood, options, run(job_of(sample, likelihood, **options, start=start))
        )
        if state.trouble:
            warnings.warn("\n".join(state.trouble), FitWarning, stacklevel=3)
        return state

    @cached_property
    def trouble(self) -> list[str]:
        return describe(self.fit, self.sample.names)

    @cached_property
    def fitted_likelihood(self) -> Likelihood:
        return self.likelihood.at_theta(self.fit.theta)

    def refit(self, **changes: Any) -> Fit:
        """Another fit to these rows, with theta held at its estimate."""
        return run(job_of(self.sample, self.fitted_likelihood, **self.options | changes))

    @property
    def df_test(self) -> float:
        """The denominator degrees of freedom of tests; infinite for z and chi-squared."""
        return math.inf if self.fit.df_test is None else float(self.fit.df_test)

    def critical(self, level: float) -> float:
        """The multiple of a standard error in a two-sided interval."""
        return float(special.stdtrit(self.df_test, (1 + checked_level(level)) / 2))

    @cached_property
    def nobs(self) -> float:
        return float(self.sample.repeats[self.weights > 0].sum())

    @property
    def rank(self) -> int:
        return int(np.sum(~self.fit.aliased))

    @cached_property
    def y(self) -> np.ndarray:
        """The response; a proportion for binomial data."""
        data = self.sample.data
        return data.y if data.trials is None else data.y / np.where(data.trials > 0, data.trials, 1)

    @cached_property
    def weights(self) -> np.ndarray:
        """The weight of one observation in each row: prior weight times trials."""
        multipliers = self.sample.data._replace(freq_weights=None).multipliers.values()
        return math.prod(multipliers, start=np.ones_like(self.y))

    @property
    def offset(self) -> Any:
        return 0.0 if self.sample.data.offset is None else self.sample.data.offset

    @cached_property
    def eta(self) -> np.ndarray:
        return self.sample.times(self.sample.X, self.fit.coef) + self.offset

    @cached_property
    def rows(self) -> RowTerms:
        return on_host(_row_terms, self.fitted_likelihood, self.y, self.eta)

    def total(self, values: np.ndarray) -> float:
        """The weighted sum over all observations."""
        return float(np.sum(self.sample.repeats * self.weights * values))

    @cached_property
    def hat(self) -> np.ndarray:
        variance = self.sample.row_norms(self.sample.X, self.fit.root) ** 2
        hat = self.weights * self.rows.information * variance
        return np.where(hat > 1 - 1e-10, 1.0, hat)

    @cached_property
    def null_deviance(self) -> float:
        sample, likelihood = self.sample, self.fitted_likelihood
        if not sample.intercept:
            deviance = self.total(on_host(_row_terms, likelihood, self.y, self.offset).deviance)
            return deviance if math.isfinite(deviance) else math.nan
        mean = self.total(self.y) / self.total(np.ones_like(self.y))
        if sample.data.offset is None and likelihood.means[0] < mean < likelihood.means[1]:
            return self.total(on_host(_deviance_at_mean, likelihood, self.y, mean))
        return float(settled_deviance(self.refit(X=np.empty((len(self.y), 0)))))

    @cached_property
    def loglik(self) -> float:
        """As R's `logLik`; NaN for families with no density."""
        family, data, deviance = self.likelihood.family, self.sample.data, float(self.fit.deviance)
        repeats, weights = self.sample.repeats, self.weights
        size = density_weight(family, data)
        size = np.where(size > 0, size, 1)
        copies = repeats * weights / size
        dispersion = deviance / copies.sum() if family.has_dispersion else 1.0
        if dispersion == 0:
            return math.inf
        saturated = on_host(_saturated, self.fitted_likelihood, self.y, dispersion / size)
        return float(copies @ saturated - deviance / dispersion / 2)

    @property
    def n_parameters(self) -> int:
        return self.rank + self.likelihood.family.has_dispersion + self.likelihood.estimates_theta

    @cached_property
    def theta_se(self) -> float | None:
        if not self.likelihood.estimates_theta:
            return None
        if not np.isfinite(self.fit.theta):
            return math.nan
        information = self.total(
            on_host(_theta_information, self.y, self.rows.mean, self.fit.theta)
        )
        return information**-0.5 if information > 0 else math.nan

    def with_offset(self, offset: np.ndarray) -> Data:
        """The data for a batch of refits, each with one column of `offset` added."""
        return self.sample.data._replace(offset=offset + np.reshape(self.offset, (-1, 1)))


def settled_deviance(fit: Fit) -> np.ndarray:
    """The deviance where it is at its lowest, as under separation too; otherwise NaN."""
    return np.where(np.asarray(fit.status) <= Status.SEPARATED, fit.deviance, np.nan)
