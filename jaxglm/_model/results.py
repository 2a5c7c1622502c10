"""The labelled estimates and statistics that a model and a batch of models have in common."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxglm._model.covariance import Covariance, Sandwich, df_of
from jaxglm._model.matrix import squared_norms
from jaxglm._model.state import State
from jaxglm._result import Fit


class Results[Scalar, Vector]:
    """The shapes below are a `Model`'s. In a `ModelBatch` each gains a row per response."""

    _state: Any
    _robust: Covariance | None

    def _by_coefficient(self, values: Any) -> Vector:
        raise NotImplementedError

    def _by_fit(self, values: Any) -> Scalar:
        raise NotImplementedError

    def _computed(self, f: Callable[[State], Any]) -> Scalar:
        """A statistic that needs the rows."""
        raise NotImplementedError

    def _count(self, values: Scalar) -> Scalar:
        return values

    def _refuse_robust(self, what: str) -> None:
        if self._robust is not None:
            raise ValueError(
                f"{what} rests on the likelihood, and would ignore the robust covariance. Use "
                "test() or Wald intervals, or call it on the model before robust()."
            )

    @property
    def _sandwich(self) -> Sandwich | None:
        return None if self._robust is None else self._robust.sandwich

    @property
    def _errors(self) -> np.ndarray:
        if self._robust is None:
            return self.fit.se
        return self._robust.errors(squared_norms, self.fit) + 0 * self.fit.se

    @property
    def _df_test(self) -> Any:
        return df_of(self.fit) if self._robust is None else self._robust.df

    @property
    def fit(self) -> Fit:
        """The array layer's result, with the model's own covariance."""
        return self._state.fit

    @property
    def coef(self) -> Vector:
        """`(q,)` The estimates."""
        return self._by_coefficient(self.fit.coef)

    @property
    def se(self) -> Vector:
        """`(q,)` Standard errors; NaN under an `ElasticNet`."""
        return self._by_coefficient(self._errors)

    @property
    def statistic(self) -> Vector:
        """`(q,)` Wald statistics: t with an estimated dispersion or cluster errors, else z."""
        return self._by_coefficient(self.fit._replace(se=self._errors).statistic)

    @property
    def pvalue(self) -> Vector:
        """`(q,)` Two-sided p-values."""
        return self._by_coefficient(
            self.fit._replace(se=self._errors, df_test=self._df_test).pvalue
        )

    @property
    def nobs(self) -> Scalar:
        """The number of observations: rows used, or the sum of their frequency weights."""
        return self._count(self._computed(lambda state: state.nobs))

    @property
    def rank(self) -> Scalar:
        """The number of coefficients that are not aliased."""
        return self._count(self._by_fit(np.sum(~self.fit.aliased, axis=-1)))

    @property
    def df_resid(self) -> Scalar:
        """`nobs - rank`; under an `ElasticNet`, the effective degrees of freedom."""
        return self._count(self._by_fit(self.fit.df_resid))

    @property
    def df_null(self) -> Scalar:
        """Residual degrees of freedom of the null model."""
        return self._count(self._computed(lambda state: state.nobs - state.sample.intercept))

    @property
    def deviance(self) -> Scalar:
        """The residual deviance, not divided by the dispersion."""
        return self._by_fit(self.fit.deviance)

    @property
    def null_deviance(self) -> Scalar:
        """The deviance with only the intercept, if there is one, and the offset."""
        return self._computed(lambda state: state.null_deviance)

    @property
    def pearson_chi2(self) -> Scalar:
        """The sum of squared Pearson residuals."""
        return self._computed(lambda state: state.total(state.rows.pearson**2))

    @property
    def dispersion(self) -> Scalar:
        """`pearson_chi2 / df_resid`, or 1 for binomial, Poisson and negative binomial."""
        return self._by_fit(self.fit.dispersion)

    @property
    def loglik(self) -> Scalar:
        """The log-likelihood, as R's `logLik`; NaN for Tweedie and the quasi families."""
        return self._computed(lambda state: state.loglik)

    @property
    def aic(self) -> Scalar:
        """Akaike's criterion. An estimated dispersion or theta counts as a parameter."""
        return self._computed(lambda state: state.criterion(2))

    @property
    def bic(self) -> Scalar:
        """The Bayesian information criterion."""
        return self._computed(lambda state: state.criterion(np.log(state.nobs)))

    @property
    def theta(self) -> Scalar | None:
        """A negative binomial's theta; None for other families."""
        return None if self.fit.theta is None else self._by_fit(self.fit.theta)

    @property
    def theta_se(self) -> Scalar | None:
        """The standard error of an estimated theta, with the means taken as known."""
        if not self._state.likelihood.estimates_theta:
            return None
        return self._computed(lambda state: state.theta_se)
