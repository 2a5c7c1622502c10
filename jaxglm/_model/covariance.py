"""The covariance that inference uses: the model's own, or a sandwich estimate."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxglm._model.matrix import cluster_gram, gram
from jaxglm._model.sample import Sample
from jaxglm._model.state import State, per_fit
from jaxglm._model.table import Table
from jaxglm._penalties import Firth
from jaxglm._result import Fit
from jaxglm._status import Status


class Covariance(NamedTuple):
    """root @ root.T. Variances from the root keep their digits when X is ill-conditioned."""

    root: np.ndarray
    sandwich: Sandwich | None = None  # None for the model's own


def model_based(fit: Fit) -> Covariance:
    return Covariance(fit.root * np.sqrt(fit.dispersion)[..., None, None])


class Sandwich(NamedTuple):
    """A kind of robust covariance."""

    kind: str
    codes: np.ndarray | None = None  # (n,) of the clusters, which a bootstrap then follows
    column: str | None = None  # that the clusters were read from

    @staticmethod
    def of(sample: Sample, kind: str | None, cluster: Any) -> Sandwich:
        kind = ("HC3" if cluster is None else "HC0") if kind is None else str(kind).upper()
        kinds = ("HC0", "HC1", "HC2", "HC3") if cluster is None else ("HC0", "HC1")
        if kind not in kinds:
            where = "" if cluster is None else " with clusters"
            raise ValueError(f"`kind` must be one of {', '.join(kinds)}{where}, not {kind!r}.")
        if cluster is None:
            return Sandwich(kind)
        codes = cluster_codes(sample, "cluster", cluster)
        if codes.max() == 0:
            raise ValueError("Cluster errors need at least two clusters.")
        return Sandwich(kind, codes, cluster if isinstance(cluster, str) else None)

    @property
    def label(self) -> str:
        if self.codes is None:
            return self.kind
        by = "" if self.column is None else f" by {self.column}"
        return f"{self.kind}, {self.codes.max() + 1} clusters{by}"

    def subset(self, kept: np.ndarray) -> Sandwich:
        """For some of the rows, which may lack whole clusters."""
        if self.codes is None:
            return self
        return self._replace(codes=np.unique(self.codes[kept], return_inverse=True)[1])

    def root(self, state: State) -> np.ndarray:
        """Where the covariance is undefined, a single model raises and a batch has NaN."""
        bread = state.fit.root
        with np.errstate(all="ignore"):
            meat = self._meat(state) * _trusted(state)[..., None, None]
        finite = np.isfinite(meat).all(axis=(-2, -1), keepdims=True)
        values, vectors = np.linalg.eigh(np.where(finite, meat, 0))
        return bread @ np.where(finite, vectors * np.sqrt(values.clip(0))[..., None, :], np.nan)

    def _meat(self, state: State) -> np.ndarray:
        sample, bread, n = state.sample, state.fit.root, state.nobs
        score = state.weighted(state.rows.score)
        if self.codes is not None:
            meat = cluster_gram(
                sample.X, sample.repeats * score, self.codes, bread, sample.intercept
            )
            order = np.argsort(self.codes)
            starts = np.flatnonzero(np.diff(self.codes[order], prepend=-1))
            count = np.logical_or.reduceat(state.weights[..., order] > 0, starts, -1).sum(axis=-1)
            factor = count / (count - 1) * ((n - 1) / (n - state.rank) if self.kind == "HC1" else 1)
            return meat * factor[..., None, None]
        spread = sample.repeats * score**2
        if self.kind == "HC1":
            spread = spread * per_fit(n / (n - state.rank))
        elif power := {"HC2": 1, "HC3": 2}.get(self.kind):
            if state.hat.ndim == 1 and (state.hat == 1).any():
                raise ValueError(
                    f"{self.kind} is undefined, since row {sample.labels[state.hat.argmax()]} has "
                    "leverage 1. Use HC0 or HC1."
                )
            spread = spread / (1 - state.hat) ** power
        return gram(sample.X, spread, bread, sample.intercept)


def _trusted(state: State) -> np.ndarray:
    """1, or NaN where Firth's estimate is finite only by its penalty."""
    if not isinstance(state.options["penalty"], Firth):
        return np.ones(())
    separated = np.asarray(state.refit(penalty=None).status == Status.SEPARATED)
    if separated.ndim == 0 and separated:
        raise ValueError(
            "The data are separated, so some residuals are near zero whatever the truth is, and "
            "robust errors would be far too small. Use the Firth model's own errors."
        )
    return np.where(separated, np.nan, 1)


def cluster_codes(sample: Sample, argument: str, given: Any) -> np.ndarray:
    """Integer codes for the rows used, from a column name or one label per row of the table."""
    n = sample.shape[0]
    if not isinstance(given, str) and np.shape(given) == (n,) and n != len(sample.table):
        if isinstance(given, pd.Series) and given.index.is_unique:
            given = given.reindex(sample.labels)
        labels = Table(pd.DataFrame(index=sample.labels)).per_row(argument, given)
    else:
        labels = sample.table.per_row(argument, given)[sample.used]
    codes = pd.factorize(labels, sort=True)[0]
    if (codes < 0).any():
        raise ValueError(
            f"`{argument}` is missing in {np.sum(codes < 0)} rows that the fit used, first in row "
            f"{sample.labels[codes.argmin()]}. Drop them from the data, and fit again."
        )
    return codes
