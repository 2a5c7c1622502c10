"""The part of `Model` that looks at its rows and checks its assumptions."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from jaxglm._links import Link
from jaxglm._model import checks, plots
from jaxglm._model.residuals import residuals
from jaxglm._model.results import Results
from jaxglm._model.state import State, require_likelihood, require_unshrunk, require_wald


class Diagnostics(Results[float, pd.Series]):
    _state: State

    def _by_row(self, values: Any) -> pd.Series:
        return pd.Series(values, self._state.sample.labels)

    def _by_likelihood(self, what: str) -> State:
        self._refuse_robust(what)
        require_likelihood(self._state, what)
        return self._state

    @property
    def fitted(self) -> pd.Series:
        """`(n,)` Fitted means; probabilities for binomial data."""
        return self._by_row(self._state.rows.mean)

    @property
    def hat(self) -> pd.Series:
        """`(n,)` Leverages."""
        return self._by_row(self._state.hat)

    @property
    def cooks_distance(self) -> pd.Series:
        """`(n,)` Cook's distances; NaN where the leverage is 1."""
        hat = self.hat.where(self.hat < 1)
        return (self.residuals("pearson") / (1 - hat)) ** 2 * hat / (self.dispersion * self.rank)

    def residuals(self, kind: str = "deviance", seed: int = 0) -> pd.Series:
        """`(n,)` Residuals: "deviance", "pearson", "working", "response" or "quantile".

        Quantile residuals are standard normal if the model is right. For discrete responses they
        are randomized, by `seed`.

        >>> crab_model.residuals("response").head(2).round(3).tolist()
        [0.152, -0.238]
        """
        return self._by_row(residuals(self._state, kind, seed))

    def compare_links(self, links: Sequence[str | Link] | None = None) -> pd.DataFrame:
        """Refit under each link that suits the family, or under `links`: one row for each.

        The columns are deviance, aic, mean_change and max_change (of the fitted means from this
        model's), and status.

        >>> crab_model.compare_links(["logit", "probit"])["aic"].round(2).to_dict()
        {'logit': 198.45, 'probit': 198.04}
        """
        require_unshrunk(self._state, "compare_links()")
        return checks.compare_links(self._state, None if links is None else list(links))

    def overdispersion(self) -> pd.Series:
        """Pearson's test that counts vary no more than the family allows.

        It gives dispersion, statistic, df and pvalue. The p-value is rough if most means are small.

        >>> counts = jaxglm.glm("satellites ~ width", crabs, "poisson")
        >>> round(float(counts.overdispersion()["dispersion"]), 2)
        3.18
        """
        require_unshrunk(self._state, "overdispersion()")
        return checks.overdispersion(self._state)

    def link_test(self) -> pd.Series:
        """Pregibon's test of the link: whether the squared linear predictor improves the fit.

        It gives the likelihood-ratio statistic, df and pvalue.

        >>> round(float(crab_model.link_test()["pvalue"]), 2)
        0.36
        """
        return checks.link_test(self._by_likelihood("link_test()"))

    def vif(self) -> pd.DataFrame:
        """Variance inflation by term: vif, df, and se_factor, which is vif^(1 / (2 df)).

        >>> model = jaxglm.glm("has_satellite ~ width + weight", crabs, "binomial")
        >>> model.vif()["vif"].round(1).tolist()
        [3.2, 3.2]
        """
        require_wald(self._state, "vif()")
        return checks.variance_inflation(self._state)

    def plot(self) -> Any:
        """Draw four diagnostic panels, and return the matplotlib figure.

        >>> len(crab_model.plot().axes)
        4
        """
        require_wald(self._state, "plot()")
        return plots.diagnostics(self._state, self.cooks_distance.to_numpy())
