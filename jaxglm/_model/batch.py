"""`ModelBatch`: one formula fitted to many responses."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from jaxglm._model import deviance_tests, estimability, prediction, wald
from jaxglm._model.covariance import Covariance, Sandwich, model_based
from jaxglm._model.hypothesis import constraints
from jaxglm._model.model import Model
from jaxglm._model.responses import BatchState, is_matrix, matching, own_offset
from jaxglm._model.results import Results
from jaxglm._model.sample import Sample
from jaxglm._model.state import State, require_likelihood, require_wald
from jaxglm._model.table import Table, suggestion
from jaxglm._model.tails import benjamini_hochberg
from jaxglm._status import FitWarning
from jaxglm._trouble import listing


class ModelBatch(Results[pd.Series, pd.DataFrame]):
    """The result of `glm(..., responses=)`, for k responses and q coefficients.

    `coef`, `se`, `statistic` and `pvalue` are `(k, q)` data frames, and a `Model`'s scalars are
    `(k,)` Series. A coefficient is NaN where it is aliased, or where a response's missing rows
    would change its meaning. The batch refers to the caller's responses, and does not copy them.

    >>> batch = jaxglm.glm("~ width", crabs, "poisson", responses=crabs[["satellites", "spine"]])
    >>> batch.coef.round(3)
                Intercept  width
    satellites     -3.305  0.164
    spine           1.418 -0.019
    """

    _state: BatchState

    def __init__(self, state: BatchState, covariance: Covariance | None = None) -> None:
        self._state = state
        self._robust = covariance

    def __repr__(self) -> str:
        formula, likelihood = self._sample.formula, self._state.likelihood
        return (
            f"<ModelBatch {formula.text if formula else ''}: {likelihood.family.name}, "
            f"{likelihood.link.name} link, {len(self):,} responses, "
            f"{self.fit.converged.sum():,} converged>"
        )

    def __len__(self) -> int:
        return len(self.names)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.names)

    def __contains__(self, name: Any) -> bool:
        return name in self.names

    def __getitem__(self, name: Any) -> Model:
        """One response as a `Model`, without fitting again. A matrix's responses are 0, 1, ...

        >>> batch = jaxglm.glm("~ width", crabs, "poisson", responses=crabs[["satellites"]])
        >>> batch["satellites"]
        <Model satellites ~ width: poisson, log link, 173 observations, CONVERGED>
        """
        if name not in self:
            raise KeyError(f"There is no response {name!r}. {suggestion(name, self.names)}")
        if not isinstance(j := self.names.get_loc(name), int | np.integer):
            raise KeyError(f"More than one response is named {name!r}.")
        state = self._state.single(int(j))
        if self._robust is None or self._sandwich is None:
            return Model(state)
        sandwich = self._sandwich.subset(state.sample.used[self._sample.used])
        return Model(state, self._robust.of_fits(int(j))._replace(sandwich=sandwich))

    @property
    def _sample(self) -> Sample:
        return self._state.responses.sample

    def _unknown(self, at: slice = slice(None)) -> np.ndarray:
        moved = estimability.moved_coefficients(self._sample, self._state.null[at])
        return self.fit.aliased[at] | moved

    def _by_coefficient(self, values: Any) -> pd.DataFrame:
        values = np.where(self._unknown(), np.nan, values)
        return pd.DataFrame(values, self.names, self._sample.names, copy=False)

    def _by_fit(self, values: Any) -> pd.Series:
        return pd.Series(values, self.names, copy=True)

    def _computed(self, f: Callable[[State], Any]) -> pd.Series:
        return self._by_fit(self._state.over_blocks(f))

    def _tests(self, columns: dict[str, Any], status: np.ndarray) -> pd.DataFrame:
        order = ["estimate", "se", "df", "deviance", "df_resid", "resid_deviance", "statistic"]
        table = {
            name: columns[name] for name in [*order, "pvalue", "log_pvalue"] if name in columns
        }
        table |= {"padj": benjamini_hochberg(columns["pvalue"]), "status": status}
        return pd.DataFrame(table, self.names)

    @property
    def names(self) -> pd.Index:
        """`(k,)` The responses' labels."""
        return self._state.responses.names

    @property
    def status(self) -> pd.Series:
        """`(k,)` How each fit ended, as the integers of `Status`."""
        return self._by_fit(self.fit.status)

    @property
    def converged(self) -> pd.Series:
        """`(k,)` Whether the status is `CONVERGED` or `BOUNDARY`."""
        return self._by_fit(self.fit.converged)

    @property
    def fitted(self) -> pd.DataFrame:
        """`(n, k)` Fitted means, also where a response is missing."""
        return self.predict()

    def table(self, column: str) -> pd.DataFrame:
        """`(k, 7)` The Wald test of one coefficient in every response.

        The columns are estimate, se, statistic, pvalue, log_pvalue (natural, and free of
        underflow), padj (Benjamini-Hochberg, over the responses that have a p-value) and status.

        >>> counts = crabs[["satellites", "spine"]]
        >>> batch = jaxglm.glm("~ width", crabs, "poisson", responses=counts)
        >>> batch.table("width").round(2)
                    estimate    se  statistic  pvalue  log_pvalue  padj  status
        satellites      0.16  0.02       8.22     0.0      -36.10   0.0       0
        spine          -0.02  0.02      -0.84     0.4       -0.91   0.4       0
        """
        names = self._sample.names
        if column not in names:
            raise ValueError(
                f"The model has no coefficient {column!r}. {suggestion(column, names)}"
            )
        estimate, se = self.coef[column].to_numpy(), self.se[column].to_numpy()
        return self._tests(wald.wald_columns(estimate, se, self._df_test), self.fit.status)

    def test(self, hypothesis: Any) -> pd.DataFrame:
        """`Model.test` for every response, with log_pvalue, padj and status as in `table`.

        >>> counts = crabs[["satellites", "spine"]]
        >>> batch = jaxglm.glm("~ width", crabs, "poisson", responses=counts)
        >>> batch.test("width = 0.15")["padj"].round(2).to_dict()
        {'satellites': 0.48, 'spine': 0.0}
        """
        state, names = self._state, self._sample.names
        require_wald(state, "test()")
        matrix, target = constraints(hypothesis, names)

        def block(at: slice) -> dict[str, Any]:
            fit = state.fits(at)
            covariance = model_based(fit) if self._robust is None else self._robust.of_fits(at)
            unknown = estimability.untestable(self._sample, matrix, fit, state.null[at])
            return wald.wald_test(matrix, target, fit, covariance, unknown)

        return self._tests(state.responses.gather(block, len(names) ** 2), self.fit.status)

    def anova(self, other: ModelBatch) -> pd.DataFrame:
        """`Model.anova(other)` for every response, with log_pvalue, padj and status as in `table`.

        Unlike a Wald test, this holds for a response with no counts in one group. If the larger
        model adds one coefficient, its estimate and se are given. The status is the worse of two.

        >>> counts = crabs[["satellites", "spine"]]
        >>> full, null = (jaxglm.glm(f, crabs, "poisson", responses=counts) for f in ("width", "1"))
        >>> full.anova(null)["statistic"].round(2).to_dict()
        {'satellites': 64.91, 'spine': 0.7}
        """
        if not isinstance(other, ModelBatch):
            raise TypeError(f"`other` must be a ModelBatch, not {type(other).__name__}.")
        for batch in (self, other):
            batch._refuse_robust("anova()")
            require_likelihood(batch._state, "anova()")
        small, large = sorted(
            (self, other), key=lambda x: (x._state.likelihood.estimates_theta, x.rank.sum())
        )
        deviance_tests.check_same_rows(small._sample, large._sample)
        if not (
            self.names.equals(other.names)
            and np.array_equal(self._state.checksums, other._state.checksums)
        ):
            raise ValueError(
                "The batches differ in their responses or the order of them, or in the weights, "
                "offsets or trials that each response has."
            )
        deviance_tests.check_nested(small._sample, large._sample)

        def block(at: slice) -> dict[str, Any]:
            return deviance_tests.likelihood_ratio(small._state.block(at), large._state.block(at))

        n, q = large._sample.shape
        columns = self._state.responses.gather(block, max(n, q * q))
        added = set(large._sample.names) - set(small._sample.names)
        if len(added) == 1 == q - small._sample.shape[1]:
            columns |= dict(large.table(added.pop())[["estimate", "se"]].items())
        return self._tests(columns, columns["status"])

    def robust(self, kind: str | None = None, cluster: Any = None) -> ModelBatch:
        """This batch with sandwich covariances, as `Model.robust` gives them.

        >>> counts = crabs[["satellites", "spine"]]
        >>> batch = jaxglm.glm("~ width", crabs, "poisson", responses=counts)
        >>> batch.robust("HC0").se["width"].round(3).to_dict()
        {'satellites': 0.03, 'spine': 0.013}
        """
        require_wald(self._state, "robust()")
        method, q = Sandwich.of(self._sample, kind, cluster), self._sample.shape[1]
        covariance = self._state.over_blocks(method.covariance, 1 if cluster is None else q)
        result = ModelBatch(self._state, covariance._replace(sandwich=method))
        if (lost := (np.isnan(result._errors) & ~np.isnan(self.fit.se)).any(axis=1)).any():
            names = listing(list(self.names[lost]))
            warnings.warn(
                f"{lost.sum()} of {len(self)} responses ({names}) have no {method.kind} errors: a "
                "row has leverage 1, one cluster alone determines a coefficient, too few rows or "
                "clusters are left, or a Firth fit's data are separated.",
                FitWarning,
                stacklevel=2,
            )
        return result

    def predict(
        self, data: Any = None, scale: str = "response", offset: Any = None, exposure: Any = None
    ) -> pd.DataFrame:
        """`(m, k)` `Model.predict` for every response. An offset or exposure may be `(m, k)`.

        It is NaN where a response's missing rows leave it undetermined.

        >>> counts = crabs[["satellites", "spine"]]
        >>> batch = jaxglm.glm("~ width", crabs, "poisson", responses=counts)
        >>> batch.predict({"width": [22.0, 30.0]}).round(2)
           satellites  spine
        0        1.36   2.70
        1        5.04   2.31
        """
        state, sample, own = self._state, self._sample, {}
        given = {"offset": offset, "exposure": exposure}
        for name, neutral in (("offset", 0), ("exposure", 1)):
            if data is not None and is_matrix(given[name]):
                own[name] = matching(name, given[name], Table(data), state.responses.columns["y"])
                given[name] = neutral
        rows = estimability.estimable_rows(sample, self.fit, data, **given)

        def block(at: slice) -> np.ndarray:
            if data is None and state.responses.columns.keys() & given.keys():
                total = state.read(at)[0].offset
            else:
                parts = {name: x.read(at)[rows.complete].T for name, x in own.items()}
                total = rows.offset + own_offset(parts)
            values = prediction.predict(sample, state.fits(at), rows.X, total, scale)
            if (null := state.null[at]).any():
                values = np.where(estimability.moved_rows(sample, null, rows.X), np.nan, values)
            return prediction.with_gaps(values, rows)

        values = state.responses.gather(block, max(len(rows.labels), sample.shape[1]))
        return pd.DataFrame(values.T, rows.labels, self.names, copy=False)
