"""The covariance that inference uses: the model's own, or a sandwich estimate."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse
from scipy import special

from jaxglm._intervals import checked_level
from jaxglm._model.matrix import cluster_gram, gram, group_roots, squared_norms
from jaxglm._model.sample import Sample
from jaxglm._model.state import State, per_fit
from jaxglm._model.table import Table
from jaxglm._penalties import Firth
from jaxglm._result import Fit
from jaxglm._status import Status

_ISOLATED = 1 - 1e-8  # a cluster's leverage in a direction that it alone determines
_MOST_HIDDEN = 0.5  # of a variance, above which cluster errors are not given


class Covariance(NamedTuple):
    """root @ root.T. Variances from the root keep their digits when X is ill-conditioned."""

    root: np.ndarray  # NaN if the fit has no covariance
    df: Any  # of t and F tests; infinite for z and chi-squared
    sandwich: Sandwich | None = None  # None for the model's own
    # What one cluster alone determines leaves no trace in the residuals. This is the part of the
    # fit's own root that lies in such directions.
    hidden: np.ndarray | None = None

    def of_fits(self, at: slice | int) -> Covariance:
        """For some fits of a batch."""
        hidden = None if self.hidden is None else self.hidden[at]
        return Covariance(self.root[at], self.df[at], self.sandwich, hidden)

    def errors(self, variances: Callable[[np.ndarray], np.ndarray], fit: Fit) -> np.ndarray:
        """The standard errors of some linear functions, which have `variances(root)`."""
        errors = np.sqrt(variances(self.root))
        if self.hidden is None:
            return errors
        return np.where(variances(self.hidden) > _MOST_HIDDEN * variances(fit.root), np.nan, errors)

    def errors_of(self, functions: np.ndarray, fit: Fit) -> np.ndarray:
        """(m,) For the rows of an `(m, q)` matrix."""
        return self.errors(lambda root: squared_norms(functions @ root), fit)


def critical(df: Any, level: float) -> float:
    """The multiple of a standard error in a two-sided interval."""
    return float(special.stdtrit(df, (1 + checked_level(level)) / 2))


def df_of(fit: Fit) -> np.ndarray:
    return np.full(np.shape(fit.deviance), np.inf if fit.df_test is None else fit.df_test)


def _if_sound(fit: Fit, root: np.ndarray) -> np.ndarray:
    sound = np.isin(fit.status, (Status.CONVERGED, Status.SEPARATED)) & ~np.isnan(fit.dispersion)
    return np.where(sound[..., None, None], root, np.nan)


def model_based(fit: Fit) -> Covariance:
    root = fit.root * np.sqrt(fit.dispersion)[..., None, None]
    return Covariance(_if_sound(fit, root), df_of(fit))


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

    def covariance(self, state: State) -> Covariance:
        """Where it is undefined, a single model raises and a batch has NaN."""
        fit = state.fit
        with np.errstate(all="ignore"):
            meat = self._meat(state) * _trusted(state)[..., None, None]
        finite = np.isfinite(meat).all(axis=(-2, -1), keepdims=True)
        values, vectors = np.linalg.eigh(np.where(finite, meat, 0))
        root = fit.root @ np.where(finite, vectors * np.sqrt(values.clip(0))[..., None, :], np.nan)
        if self.codes is None:
            return Covariance(_if_sound(fit, root), df_of(fit))
        df = np.minimum(df_of(fit), self._count(state) - 1)
        return Covariance(_if_sound(fit, root), df, None, self._hidden(state))

    def _totals(self, values: np.ndarray) -> np.ndarray:
        """From rows to clusters, along the last axis."""
        codes: Any = self.codes
        return values @ scipy.sparse.csr_array(
            (np.ones(len(codes)), (np.arange(len(codes)), codes))
        )

    def _count(self, state: State) -> np.ndarray:
        return np.count_nonzero(self._totals(state.weights), axis=-1)

    def _hidden(self, state: State) -> np.ndarray:
        sample, root = state.sample, np.nan_to_num(state.fit.root)
        weights = np.nan_to_num(sample.repeats * state.weighted(state.rows.information))
        # A cluster's leverage in any one direction is at most the sum of its rows' leverages.
        leverage = np.atleast_2d(self._totals(sample.repeats * state.hat))
        suspects = np.flatnonzero((leverage > _ISOLATED).any(axis=0))
        hidden = np.zeros_like(root)
        for part in group_roots(sample.X, weights, self.codes, suspects, root, sample.intercept):
            _, sizes, directions = np.linalg.svd(part, full_matrices=False)
            own = np.abs(sizes**2 - 1) < 1 - _ISOLATED
            directions = (directions * own[..., None])[..., : own.sum(axis=-1).max(), :]
            hidden += root @ directions.mT @ directions
        return hidden

    def _meat(self, state: State) -> np.ndarray:
        sample, bread, n = state.sample, state.fit.root, state.nobs
        score = state.weighted(state.rows.score)
        if self.codes is not None:
            meat = cluster_gram(
                sample.X, sample.repeats * score, self.codes, bread, sample.intercept
            )
            count = self._count(state)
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
