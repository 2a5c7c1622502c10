"""The rows that a model is fitted to, and new rows in the same encoding."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse

from jaxglm import _arrays
from jaxglm._data import Data
from jaxglm._fit import run
from jaxglm._inputs import prepare
from jaxglm._likelihood import Likelihood
from jaxglm._model import matrix
from jaxglm._model.formula.encoding import Formula, Term
from jaxglm._model.table import Table, is_table, numbers, suggestion
from jaxglm._result import Fit
from jaxglm._tree import is_sparse


class NewRows(NamedTuple):
    """Rows to predict for."""

    X: Any  # of the complete rows
    offset: np.ndarray
    complete: np.ndarray
    labels: pd.Index


@dataclass(frozen=True)
class Sample:
    """A model matrix with its names and its per-row arguments."""

    X: Any  # without the intercept, in a form that `matrix` takes
    data: Data  # `offset` includes the log exposure; `y` is None or `(k, n)` for a batch
    intercept: bool
    names: list[str]
    terms: list[Term]
    response: str
    success: Any  # the level that a text response counts as 1
    table: Table
    used: np.ndarray  # which rows of the table
    n_missing: int
    sources: Mapping[str, Any]  # for each per-row argument: its column, True for values, or None
    formula: Formula | None
    frame: pd.DataFrame | None  # the formula's variables on the rows used

    @property
    def labels(self) -> pd.Index:
        return self.table.index[self.used]

    @property
    def notes(self) -> list[str]:
        """On what looks wrong in the data, but may be meant."""
        return [] if self.formula is None else self.formula.notes

    @property
    def repeats(self) -> np.ndarray:
        """How many observations each row stands for."""
        return (
            np.ones(self.X.shape[0]) if self.data.freq_weights is None else self.data.freq_weights
        )

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of rows and of coefficients."""
        return self.X.shape[0], len(self.names)

    @property
    def offset(self) -> Any:
        return 0.0 if self.data.offset is None else self.data.offset

    def by_column(self, argument: str, named: dict[str, Any], default: float) -> np.ndarray:
        """(p,) From values named by term or by column. A column's own overrides its term's."""
        slopes = list(enumerate(self.names))[self.intercept :]
        places = {term.name: term.columns for term in self.terms}
        places |= {name: [j] for j, name in slopes}
        for name in named.keys() - places.keys():
            raise ValueError(
                f"`{argument}` names {name!r}, which is no term or column of the model. "
                f"{suggestion(name, places)}"
            )
        values = np.full(len(self.names), default)
        for name in sorted(named, key=lambda name: -len(places[name])):
            values[places[name]] = named[name]
        return values[self.intercept :]

    def predictor(self, X: Any, coef: np.ndarray) -> np.ndarray:
        """(m,) A model matrix, given without its intercept, times `coef`; (k, m) for a batch."""
        return matrix.times(X, coef.T, self.intercept).T

    def transposed_times(self, X: Any, values: np.ndarray) -> np.ndarray:
        """(q,) `values @ X`, with the intercept's column put back."""
        return matrix.transposed_times(X, values, self.intercept)

    @cached_property
    def row_spread(self) -> np.ndarray:
        """(q,) The mean absolute value of each column."""
        n = self.X.shape[0]
        return self.transposed_times(abs(self.X), np.full(n, 1 / n))

    def random_coef(self) -> np.ndarray:
        """(q,) Coefficients under which each column moves the linear predictor about as much."""
        spread = self.row_spread
        return np.random.default_rng(0).uniform(1, 2, len(spread)) / np.where(spread > 0, spread, 1)

    def regress(self, target: np.ndarray, present: Any = None) -> Fit:
        """Least squares for an `(n,)` or `(k, n)` target, on the rows that are `present`."""
        data = Data(target.T, None if present is None else 1.0 * present.T)
        X, gaussian = matrix.for_solvers(self.X), Likelihood.of("gaussian", None)
        return run(prepare(X, data, gaussian, self.intercept)[0])

    @cached_property
    def aliased(self) -> np.ndarray:
        """(q,) The columns that depend on earlier ones."""
        return self.regress(np.cos(np.arange(self.X.shape[0]))).aliased

    def null_direction(self, aliased: np.ndarray, present: Any = None) -> np.ndarray:
        """(q,) A random change of the coefficients that leaves the present rows' fit as it is.

        For a batch, `aliased` is `(k, q)` and `present` is `(k, n)`.
        """
        mixture = np.where(aliased, self.random_coef(), 0)
        return mixture - self.regress(self.predictor(self.X, mixture), present).coef

    @cached_property
    def null(self) -> np.ndarray:
        """(q,) The null direction of all the rows. It costs a fit, and each prediction needs it."""
        return self.null_direction(self.aliased)

    def subset(self, kept: np.ndarray, n_missing: int) -> Sample:
        """Some of the rows, in the same encoding. Of the others, `n_missing` were incomplete."""
        if kept.all():
            return self
        used = self.used.copy()
        used[used] = kept
        return replace(
            self,
            X=self.X[kept],
            data=Data(*(None if values is None else values[kept] for values in self.data)),
            used=used,
            n_missing=self.n_missing + n_missing,
            frame=None if self.frame is None else self.frame[kept].reset_index(drop=True),
        )

    @cached_property
    def variables(self) -> pd.DataFrame:
        """The predictors as the user knows them, on the rows used."""
        if self.formula is None or self.frame is None:
            return pd.DataFrame(matrix.dense(self.X), columns=self.names[self.intercept :])
        return self.frame

    def levels_of(self, name: str) -> list[object] | None:
        """The values of a variable that acts as a factor; None for a numeric one."""
        column, formula = self.variables[name], self.formula
        factors = [formula.expressions[x].factor_of for x in formula.levels] if formula else []
        if column.dtype.kind in "iuf" and name not in factors:
            return None
        return list(pd.factorize(column, sort=True)[1])

    def encode(
        self,
        frame: pd.DataFrame,
        terms: list[Term] | None = None,
        slopes: Mapping[str, np.ndarray] = frozendict(),
    ) -> Any:
        """The model matrix, or the columns of some terms, for other values of the variables."""
        if self.formula is None:
            return frame.to_numpy(float)
        evaluation, rows = self.formula.on(Table(frame)), np.ones(len(frame), bool)
        return self.formula.encode(evaluation, rows, terms, slopes).compact()

    def new_rows(self, data: Any, offset: Any, exposure: Any) -> NewRows:
        if data is None:
            if offset is not None or exposure is not None:
                raise ValueError("`offset` and `exposure` belong to new rows: pass `data` too.")
            total = np.zeros(self.X.shape[0]) if self.data.offset is None else self.data.offset
            return NewRows(self.X, total, np.ones(len(total), bool), self.labels)
        if self.formula is None:
            X, table = array_table(data, self.names[self.intercept :])
            complete = matrix.complete_rows(X)
            X, total = X[complete], np.zeros(complete.sum())
        else:
            table = Table(data)
            evaluation = self.formula.on(table, in_order=True)
            complete = self.formula.complete(evaluation)
            X, total = np.empty((0, self.X.shape[1])), np.zeros(complete.sum())
            if complete.any():
                X = self.formula.encode(evaluation, complete).compact()
                total = total + self.formula.offset(evaluation, complete)
        for name, given in (("offset", offset), ("exposure", exposure)):
            if (given := self._for_new_rows(name, given)) is not None:
                values = numbers(f"`{name}`", table.per_row(name, given))[complete]
                if name == "exposure" and (values < 0).any():
                    raise ValueError("`exposure` must not be negative.")
                with np.errstate(divide="ignore"):
                    total = total + (np.log(values) if name == "exposure" else values)
        return NewRows(X, total, complete, table.index)

    def _for_new_rows(self, name: str, given: Any) -> Any:
        """The offset or exposure to predict with: the one given, or else the fit's column."""
        source = self.sources.get(name)
        if given is None:
            if source is None or isinstance(source, str):
                return source
            raise ValueError(
                f"The model was fitted with an array as `{name}`, so predicting needs "
                f"`{name}=` too. Pass {name}={int(name == 'exposure')} to leave it out."
            )
        if source is None and self.formula is not None and self.formula.offsets:
            raise ValueError(
                f"`{name}=` would not replace the formula's {self.formula.offsets[0].text}, which "
                "is computed from the new data. Set its columns there."
            )
        if source is None and name == "exposure":
            raise ValueError("The model was fitted without `exposure`. Did you mean `offset=`?")
        return given


def array_table(X: Any, names: list[str] | None) -> tuple[Any, Table]:
    """An array of predictors, and a table with its row labels and any columns it has."""
    if is_table(X):
        table = Table(X)
        labelled = not isinstance(getattr(X, "columns", None), pd.RangeIndex)
        chosen = names if labelled and names else table.names
        X = np.array([numbers(f"`{name}`", table.column(name)) for name in chosen]).T
    else:
        X = _arrays.matrix("X", X)
        X = (
            scipy.sparse.csr_array(_arrays.canonical(X), dtype=float)
            if is_sparse(X)
            else np.asarray(X, float)
        )
        table = Table(pd.DataFrame(index=pd.RangeIndex(X.shape[0] if X.ndim else 0)))
    if X.ndim != 2 or (names is not None and X.shape[1] != len(names)):
        raise ValueError(f"`X` must have shape (n, {len(names) if names else 'p'}), not {X.shape}.")
    return X, table
