"""A sample with its fit, and the per-row quantities that inference is built from."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
import pandas as pd
from jax import Array

from jaxglm._calculus import with_curvature
from jaxglm._data import Data
from jaxglm._elementwise import on_host
from jaxglm._fit import run
from jaxglm._inputs import prepare
from jaxglm._likelihood import Likelihood
from jaxglm._model.matrix import for_solvers, row_variances
from jaxglm._model.sample import Sample
from jaxglm._nll import density_weight
from jaxglm._penalties import ElasticNet
from jaxglm._problem import Job
from jaxglm._result import Fit
from jaxglm._status import FitWarning, Status
from jaxglm._theta import theta_loss
from jaxglm._tree import copied, is_sparse
from jaxglm._trouble import describe

_SMALL = 2**17  # entries of X
_COMPILING = 2**26  # entries of X that can be fitted in less time than a batch takes to compile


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


def _saturated(likelihood: Likelihood, y: Array, dispersion: Array) -> Array:
    saturated = likelihood.family.saturated(y, dispersion)
    return y * math.nan if saturated is None else saturated


def _theta_information(y: Array, mu: Array, theta: Array) -> Array:
    return with_curvature(lambda theta: theta_loss(y, mu, theta), theta)[2]


def options_of(sample: Sample, penalty: Any, solver: Any, dtype: Any) -> dict[str, Any]:
    """The options of `fit`, with a penalty's named factors put in the order of the columns."""
    if isinstance(penalty, ElasticNet) and isinstance(penalty.factor, dict | pd.Series):
        penalty = penalty._replace(factor=sample.by_column("factor", dict(penalty.factor), 1.0))
    return {"penalty": copied(penalty), "solver": solver, "dtype": dtype}


def job_of(sample: Sample, likelihood: Likelihood, **options: Any) -> Job:
    """`options` are those of `fit`, or an `X` or `data` in place of the sample's, or `omit`."""
    X, data, omit = (
        options.pop("X", sample.X),
        options.pop("data", sample.data),
        options.pop("omit", None),
    )
    data = jax.tree.map(np.transpose, data)
    job, _ = prepare(for_solvers(X), data, likelihood, sample.intercept, **options)
    return job if omit is None else job.changed(omit=omit)._replace(n_fits=len(omit))


@dataclass(frozen=True)
class State:
    """Nothing here is computed until it is asked for.

    In a block of a batch, the fit, the responses and what follows from them have a leading axis.
    """

    sample: Sample
    likelihood: Likelihood  # as it was asked for, with theta unknown if it was estimated
    options: dict[str, Any]  # penalty, solver and dtype
    fit: Fit

    @staticmethod
    def of(sample: Sample, likelihood: Likelihood, options: dict[str, Any], start: Any) -> State:
        state = State(
            sample, likelihood, options, run(job_of(sample, likelihood, **options, start=start))
        )
        if state.trouble:
            warnings.warn("\n".join(state.trouble), FitWarning, stacklevel=3)
        return state

    @cached_property
    def trouble(self) -> list[str]:
        return self.sample.notes + describe(self.fit, self.sample.names)

    @cached_property
    def fitted_likelihood(self) -> Likelihood:
        return self.likelihood.at_theta(self.fit.theta)

    def on_rows(self, f: Callable[..., Any], *arguments: Any) -> Any:
        """An elementwise function of the fitted likelihood and of per-row arguments."""
        return on_host(f, per_fit(self.fitted_likelihood), *arguments)

    def refit(self, **changes: Any) -> Fit:
        """Another fit to these rows, with theta held at its estimate."""
        return run(job_of(self.sample, self.fitted_likelihood, **self.options | changes))

    def _one_by_one(self, count: int, budget: int) -> bool:
        """Whether to make these refits singly, by the program that the fit itself has compiled."""
        single = np.ndim(self.fit.deviance) == 0 and not is_sparse(self.sample.X)
        return single and count * math.prod(self.sample.shape) <= budget

    def without(self, omit: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """(m,) Deviances and residual degrees of freedom without the slopes in `(m, q)` masks."""
        sample = self.sample
        if not self._one_by_one(len(omit), _COMPILING):
            fits = self.refit(omit=omit)
            return settled_deviance(fits), fits.df_resid
        # With zeros in their place, each is a fit of the shape that has been compiled.
        each = [self.refit(X=sample.X * ~mask[sample.intercept :]) for mask in omit]
        return np.array(list(map(settled_deviance, each))), np.array([x.df_resid for x in each])

    @property
    def df_test(self) -> Any:
        """The denominator degrees of freedom of tests; infinite for z and chi-squared."""
        return math.inf if self.fit.df_test is None else self.fit.df_test

    @cached_property
    def nobs(self) -> Any:
        return np.sum(self.sample.repeats * (self.weights > 0), axis=-1)

    @property
    def rank(self) -> Any:
        return np.sum(~self.fit.aliased, axis=-1)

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

    @cached_property
    def eta(self) -> np.ndarray:
        return self.sample.predictor(self.sample.X, self.fit.coef) + self.sample.offset

    @cached_property
    def rows(self) -> RowTerms:
        return self.on_rows(_row_terms, self.y, self.eta)

    def weighted(self, values: Any) -> np.ndarray:
        """Times the weights. An absent row gives zero, whatever it holds."""
        return self.weights * np.where(self.weights > 0, values, 0)

    def total(self, values: Any) -> Any:
        """The weighted sum over all observations."""
        return np.sum(self.sample.repeats * self.weighted(values), axis=-1)

    @cached_property
    def hat(self) -> np.ndarray:
        require_wald(self, "Leverage")
        variance = row_variances(self.sample.X, self.fit.root, self.sample.intercept)
        hat = self.weighted(self.rows.information * variance)
        return np.where(hat > 1 - 1e-10, 1.0, hat)

    @cached_property
    def null_deviance(self) -> Any:
        sample, (lowest, highest) = self.sample, self.likelihood.means
        if not sample.intercept:
            deviance = self.total(self.on_rows(_row_terms, self.y, sample.offset).deviance)
            return np.where(np.isfinite(deviance), deviance, np.nan)[()]
        usual = (
            all(x is None for x in self.options.values()) and not self.likelihood.estimates_theta
        )
        if usual and self._one_by_one(1, _SMALL):
            return self.without(np.arange(sample.shape[1])[None] > 0)[0][0]
        with np.errstate(invalid="ignore"):
            mean = self.total(self.y) / self.total(1.0)
        if sample.data.offset is None and np.all((lowest < mean) & (mean < highest)):
            return self.total(self.on_rows(Likelihood.deviance_at_mean, self.y, per_fit(mean)))
        return settled_deviance(
            self.refit(X=np.empty((sample.shape[0], 0)), penalty=None, solver=None)
        )[()]

    @cached_property
    def loglik(self) -> Any:
        """As R's `logLik`; NaN for families with no density."""
        family, deviance = self.likelihood.family, self.fit.deviance
        if family.name == "binomial" and np.all((self.y == 0) | (self.y == 1)):
            return -deviance / 2  # the saturated model is certain of every outcome
        size = density_weight(family, self.sample.data)
        size = np.where(size > 0, size, 1)
        with np.errstate(divide="ignore", invalid="ignore"):
            dispersion = deviance / self.total(1 / size) if family.has_dispersion else 1.0
            saturated = self.on_rows(_saturated, self.y, per_fit(dispersion) / size)
            loglik = self.total(saturated / size) - deviance / dispersion / 2
        return np.where(dispersion == 0, np.inf, loglik)[()]

    def criterion(self, cost: Any) -> Any:
        """An information criterion that charges `cost` for each parameter."""
        count = self.nobs - self.fit.df_resid if is_shrunk(self) else self.rank
        count = count + self.likelihood.family.has_dispersion + self.likelihood.estimates_theta
        return cost * count - 2 * self.loglik

    @cached_property
    def theta_se(self) -> Any:
        if not self.likelihood.estimates_theta:
            return None
        known = np.isfinite(self.fit.theta) & (not is_shrunk(self))
        theta = per_fit(np.where(known, self.fit.theta, 1))
        information = self.total(on_host(_theta_information, self.y, self.rows.mean, theta))
        return np.where(known & (information > 0), information, np.nan)[()] ** -0.5

    def with_offset(self, offset: np.ndarray) -> Data:
        """The data for a batch of refits, each with one row of `offset` added."""
        return self.sample.data._replace(offset=offset + self.sample.offset)


def per_fit(tree: Any) -> Any:
    """With a last axis, so that each fit's values broadcast over its rows."""
    return jax.tree.map(lambda x: np.asarray(x)[..., None], tree)


def settled_deviance(fit: Fit) -> np.ndarray:
    """The deviance where it is at its lowest, as under separation too; otherwise NaN."""
    return np.where(np.asarray(fit.status) <= Status.SEPARATED, fit.deviance, np.nan)


class Fitted(Protocol):
    """The state of a model or of a batch."""

    @property
    def options(self) -> dict[str, Any]: ...
    @property
    def fit(self) -> Fit: ...


def is_shrunk(state: Fitted) -> bool:
    return isinstance(state.options["penalty"], ElasticNet)


def require_unshrunk(state: Fitted, what: str) -> None:
    if is_shrunk(state):
        raise ValueError(
            f"{what} does not apply under an ElasticNet penalty, which biases the estimates. Fit "
            "without the penalty, or use the bootstrap or held-out data."
        )


def require_wald(state: Fitted, what: str) -> None:
    require_unshrunk(state, what)
    if state.fit.root is None:
        raise ValueError(
            f"{what} needs the covariance, which this fit lacks. Ask for it with "
            "Descent(covariance=True)."
        )


def require_likelihood(state: Fitted, what: str) -> None:
    require_unshrunk(state, what)
    if (penalty := state.options["penalty"]) is not None:
        raise ValueError(
            f"{what} compares maximized likelihoods, and the {type(penalty).__name__} penalty "
            "moves the fit off the maximum. Use test() or Wald intervals, or drop the penalty."
        )
