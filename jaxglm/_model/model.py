"""`Model`: a fitted GLM with names, tests and diagnostics."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxglm._bootstrap import resample
from jaxglm._families import Family
from jaxglm._likelihood import Likelihood
from jaxglm._links import Link
from jaxglm._model import deviance_tests, plots, prediction, wald
from jaxglm._model.covariance import Covariance, Sandwich, cluster_codes, model_based
from jaxglm._model.diagnostics import Diagnostics
from jaxglm._model.estimability import estimable_rows, untestable
from jaxglm._model.hypothesis import constraints
from jaxglm._model.intake import from_arrays
from jaxglm._model.margins import Margins
from jaxglm._model.profile import profile_limits
from jaxglm._model.resamples import ModelBootstrap
from jaxglm._model.state import State, job_of, options_of, require_wald
from jaxglm._model.summary import Summary, summarize
from jaxglm._replicates import describe_resamples
from jaxglm._status import FitWarning, Status
from jaxglm._trouble import listing


class Model(Diagnostics):
    """A fitted model, from `glm` or `Model.from_arrays`. Nothing is computed until asked for.

    Per-coefficient results are pandas objects of length q, in which aliased columns are NaN.
    Per-row results have the labels of the n rows used; under frequency weights they describe one
    of each row's copies.

    >>> model = jaxglm.glm("has_satellite ~ width", crabs, "binomial")
    >>> model.coef.round(4).to_dict(), model.nobs, round(model.aic, 2)
    ({'Intercept': -12.3508, 'width': 0.4972}, 173, 198.45)
    """

    def __init__(self, state: State, covariance: Covariance | None = None) -> None:
        self._state = state
        self._robust = covariance

    @staticmethod
    def from_arrays(
        X: Any,
        y: Any,
        family: str | Family,
        *,
        link: str | Link | None = None,
        intercept: bool = True,
        names: Sequence[str] | None = None,
        weights: Any = None,
        freq_weights: Any = None,
        offset: Any = None,
        exposure: Any = None,
        trials: Any = None,
        penalty: Any = None,
        solver: Any = None,
        start: Any = None,
        dtype: Any = None,
    ) -> Model:
        """Fit `y`, which is `(n,)`, on the `(n, p)` columns of `X`, as `glm` does for a formula.

        The columns are called `names`, or as in a data frame, or else x0, x1 and so on.

        >>> jaxglm.Model.from_arrays(crabs[["width"]], crabs.satellites, "poisson").coef.round(3)
        Intercept   -3.305
        width        0.164
        dtype: float64
        """
        likelihood = Likelihood.of(family, link)
        given = {"weights": weights, "freq_weights": freq_weights, "trials": trials}
        given |= {"offset": offset, "exposure": exposure}
        sample = from_arrays(X, y, names, bool(intercept), likelihood, given)
        options = options_of(sample, penalty, solver, dtype)
        return Model(State.of(sample, likelihood, options, start))

    def __repr__(self) -> str:
        sample, likelihood = self._state.sample, self._state.likelihood
        what = sample.formula.text if sample.formula else sample.response
        return (
            f"<Model {what}: {likelihood.family.name}, {likelihood.link.name} link, "
            f"{self.nobs} observations, {self.status.name}>"
        )

    def _covariance(self, what: str) -> Covariance:
        require_wald(self._state, what)
        return self._robust or model_based(self.fit)

    def _by_coefficient(self, values: Any) -> pd.Series:
        return pd.Series(np.where(self.fit.aliased, np.nan, values), self._state.sample.names)

    def _by_fit(self, values: Any) -> float:
        return float(values)

    def _computed(self, f: Callable[[State], Any]) -> float:
        return float(f(self._state))

    def _count(self, values: float) -> float:
        return int(values) if values.is_integer() else values

    @property
    def cov(self) -> pd.DataFrame:
        """`(q, q)` The covariance of the estimates; NaN in the rows and columns where `se` is."""
        fit, names = self.fit, self._state.sample.names
        if fit.root is None:
            require_wald(self._state, "The covariance")
        if self._robust is not None:
            fit = fit._replace(se=self._errors, root=self._robust.root, dispersion=np.float64(1))
        return pd.DataFrame(fit.cov, names, names)

    @property
    def status(self) -> Status:
        """How the fit ended."""
        return self.fit.status

    @property
    def converged(self) -> bool:
        """Whether the status is `CONVERGED` or `BOUNDARY`."""
        return bool(self.fit.converged)

    def summary(self) -> Summary:
        """The coefficient table with the fit's statistics and any trouble, for printing.

        >>> "Residual deviance: 194.45 on 171 degrees of freedom" in str(crab_model.summary())
        True
        """
        return summarize(self._state, self.table(), self._robust, self._cluster_trouble())

    def _cluster_trouble(self) -> list[str]:
        lost = np.isnan(self._errors) & ~np.isnan(self.fit.se)
        if not lost.any():
            return []
        return [
            f"The clusters cannot estimate the variance of {listing(list(self.coef.index[lost]))}, "
            "so the standard error is NaN. It rests mostly on what one cluster alone determines, "
            "as when a predictor is constant within two clusters, or marks a single one."
        ]

    def table(self, exponentiate: bool = False, level: float = 0.95) -> pd.DataFrame:
        """`(q, 6)` Columns estimate, se, statistic, pvalue, and Wald limits lower and upper.

        `exponentiate` gives odds ratios under the logit link and rate ratios under the log. It
        transforms the estimate and the limits, and `se` by the delta method.

        >>> ratios = crab_model.table(exponentiate=True)
        >>> ratios.loc["width", ["estimate", "lower", "upper"]].round(3).tolist()
        [1.644, 1.347, 2.007]
        """
        coef = self.coef
        table = wald.wald_table(
            coef.to_numpy(), self.se.to_numpy(), self._df_test, coef.index, level
        )
        if exponentiate:
            with np.errstate(over="ignore"):
                table[["estimate", "lower", "upper"]] = np.exp(
                    table[["estimate", "lower", "upper"]]
                )
            table["se"] *= table["estimate"]
        return table

    def conf_int(self, level: float = 0.95, method: str = "wald") -> pd.DataFrame:
        """`(q, 2)` Columns lower and upper, by the method "wald" or "profile".

        Profile intervals, R's default, are more accurate in small samples and hold under
        separation, where one limit is infinite.

        >>> crab_model.conf_int(method="profile").loc["width"].round(3).tolist()
        [0.308, 0.709]
        """
        if method == "wald":
            require_wald(self._state, "conf_int()")
            return self.table(level=level)[["lower", "upper"]]
        if method != "profile":
            raise ValueError(f'`method` must be "wald" or "profile", not {method!r}.')
        require_wald(self._state, "A profile interval")
        limits = profile_limits(self._by_likelihood("A profile interval"), level)
        return pd.DataFrame(limits, self._state.sample.names, ["lower", "upper"])

    def predict(
        self, data: Any = None, scale: str = "response", offset: Any = None, exposure: Any = None
    ) -> pd.Series:
        """`(m,)` Means, or with `scale="link"` linear predictors, for the m rows of `data`.

        A row with a missing predictor gets NaN. An offset or exposure that was given as a column
        name is read from `data`; one that was given as an array must be given again. With no
        `data`, the rows are those of the fit.

        >>> crab_model.predict({"width": [21.0, None, 33.5]}).round(3).tolist()
        [0.129, nan, 0.987]
        """
        rows = estimable_rows(self._state.sample, self.fit, data, offset, exposure)
        values = prediction.predict(self._state.sample, self.fit, rows.X, rows.offset, scale)
        return pd.Series(prediction.with_gaps(values, rows), rows.labels)

    def predict_conf_int(
        self,
        data: Any = None,
        scale: str = "response",
        offset: Any = None,
        exposure: Any = None,
        level: float = 0.95,
    ) -> pd.DataFrame:
        """`(m, 4)` `predict` with columns estimate, se, lower and upper.

        The interval is for the mean. It is made on the link scale, so it holds only valid means.

        >>> crab_model.predict_conf_int({"width": [26.5]}).round(3)
           estimate    se  lower  upper
        0     0.695  0.04  0.612  0.768
        """
        covariance = self._covariance("predict_conf_int()")
        rows = estimable_rows(self._state.sample, self.fit, data, offset, exposure)
        table = prediction.interval(self._state, covariance, rows.X, rows.offset, scale, level)
        return prediction.spread_out(table, rows)

    def robust(self, kind: str | None = None, cluster: Any = None) -> Model:
        """This model with a sandwich covariance: "HC0" to "HC3" (the default), or by cluster.

        `cluster` is a column name or `(n,)` labels. Its `kind` is "HC0" (the default), with the
        factor G / (G - 1) for G clusters, or "HC1", with (n - 1) / (n - rank) as well. Tests
        are then t and F, on G - 1 degrees of freedom.

        >>> crab_model.robust("HC0").se.round(3).tolist()
        [2.476, 0.095]
        """
        require_wald(self._state, "robust()")
        method = Sandwich.of(self._state.sample, kind, cluster)
        model = Model(self._state, method.covariance(self._state)._replace(sandwich=method))
        if trouble := model._cluster_trouble():
            warnings.warn(trouble[0], FitWarning, stacklevel=2)
        return model

    def test(self, hypothesis: Any) -> pd.Series:
        """A Wald test of linear equations in the coefficients, such as "a = b" or "a = 0, b = 0".

        It gives statistic (chi-squared, or F if the dispersion is estimated), df and pvalue; for
        one equation also the estimate of left side minus right, and its se. An `(m, q)` matrix L
        tests L coef = 0.

        >>> crab_model.test("width = 0.3").round(3).to_dict()
        {'estimate': 0.197, 'se': 0.102, 'statistic': 3.758, 'df': 1.0, 'pvalue': 0.053}
        """
        matrix, target = constraints(hypothesis, self._state.sample.names)
        covariance = self._covariance("test()")
        unknown = untestable(self._state.sample, matrix, self.fit)
        result = wald.wald_test(matrix, target, self.fit, covariance, unknown)
        return pd.Series(result, dtype=float).drop("log_pvalue")

    def anova(self, other: Model | None = None) -> pd.DataFrame:
        """Likelihood-ratio tests: of each term added in order, or of this model against `other`.

        The columns are df, deviance, df_resid, resid_deviance, statistic (chi-squared, or F if the
        dispersion is estimated) and pvalue. `other` must have the same rows, and be nested in
        this model or contain it; the result is then one row. A theta estimated by maximum
        likelihood is each model's own there; a Cox-Reid theta is the larger model's, with F tests.
        A Poisson model is nested in a negative binomial one, on its boundary, which the test
        allows for.

        >>> crab_model.anova().loc["width", ["df", "deviance"]].round(2).tolist()
        [1.0, 31.31]
        """
        state = self._by_likelihood("anova()")
        if other is None:
            return deviance_tests.sequential(state)
        if not isinstance(other, Model):
            raise TypeError(f"`other` must be a Model, not {type(other).__name__}.")
        return deviance_tests.comparison(state, other._by_likelihood("anova()"))

    def drop1(self) -> pd.DataFrame:
        """Likelihood-ratio tests of dropping each term that is in no interaction; as `anova`.

        >>> model = jaxglm.glm("has_satellite ~ width + C(color)", crabs, "binomial")
        >>> model.drop1()["pvalue"].round(3).to_dict()
        {'width': 0.0, 'C(color)': 0.072}
        """
        return deviance_tests.single_deletions(self._by_likelihood("drop1()"))

    def bootstrap(
        self,
        key: Any,
        n_resamples: int = 2000,
        kind: str | None = None,
        cluster: Any = None,
        strata: Any = None,
    ) -> ModelBootstrap:
        """Refit to resamples of the rows, as `jaxglm.bootstrap` does, and label the results.

        `cluster` and `strata` are column names or `(n,)` labels. A model with cluster errors
        resamples its own clusters by default.

        >>> crab_model.bootstrap(key=0).table(exponentiate=True).loc["width", "lower"].round(1)
        np.float64(1.4)
        """
        state = self._state
        cluster, strata = (
            None if given is None else cluster_codes(state.sample, name, given)
            for name, given in (("cluster", cluster), ("strata", strata))
        )
        if cluster is None and self._sandwich is not None:
            cluster = self._sandwich.codes
        job = job_of(state.sample, state.likelihood, batch=True, **state.options)
        result = resample(job, state.fit, key, n_resamples, kind, cluster, strata)
        if trouble := describe_resamples(result, state.sample.names):
            warnings.warn("\n".join(trouble), FitWarning, stacklevel=2)
        return ModelBootstrap(state, result)

    def margins(self, level: float = 0.95) -> pd.DataFrame:
        """Average marginal effects on the mean, with delta-method errors; columns as in `table`.

        A numeric variable gets its derivative through every term that uses it. A factor gets the
        change from its reference level to each other one, and a column of 0 and 1 the change from
        0 to 1. Any offset is held fixed. An effect that the data do not determine is NaN.

        >>> crab_model.margins().loc["width", ["estimate", "se"]].round(3).tolist()
        [0.095, 0.014]
        """
        covariance, margins = self._covariance("margins()"), Margins(self._state)
        names, estimates, gradients = margins.effects()
        se = covariance.errors_of(gradients, self.fit) + 0 * estimates
        return wald.wald_table(estimates, se, covariance.df, names, level)

    def plot_curve(
        self,
        variable: str,
        at: Mapping[str, Any] | None = None,
        level: float = 0.95,
        ax: Any = None,
    ) -> Any:
        """Draw the data and the fitted mean with its band over one variable; return the axes.

        The other variables are at their values in `at`, or else their means or commonest levels.

        >>> crab_model.plot_curve("width").get_xlabel()
        'width'
        """
        covariance = self._covariance("plot_curve()")

        def band(X: Any, offset: Any) -> pd.DataFrame:
            return prediction.interval(self._state, covariance, X, offset, "response", level)

        return plots.curve(self._state, variable, at or {}, band, ax)
