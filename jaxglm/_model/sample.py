"""The rows that a model is fitted to: read from a table, with incomplete ones dropped."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse

from jaxglm import _inputs
from jaxglm._arrays import enforce
from jaxglm._data import Data
from jaxglm._fit import run
from jaxglm._inputs import prepare
from jaxglm._likelihood import Likelihood
from jaxglm._links import CLogLog, Log
from jaxglm._model import matrix
from jaxglm._model.formula import Formula, Term
from jaxglm._model.table import Table, complete_rows, frame_of, is_table, numbers, plain, suggestion
from jaxglm._result import Fit
from jaxglm._tree import is_sparse
from jaxglm._trouble import listing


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
    sources: Mapping[str, Any]  # the per-row arguments, as the caller gave them
    formula: Formula | None
    frame: pd.DataFrame | None  # the formula's variables on the rows used

    @property
    def labels(self) -> pd.Index:
        return self.table.index[self.used]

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

    def regress(self, target: np.ndarray, present: Any = None) -> Fit:
        """Least squares for an `(n,)` or `(k, n)` target, on the rows that are `present`."""
        data = Data(target.T, None if present is None else 1.0 * present.T)
        X, gaussian = matrix.for_solvers(self.X), Likelihood.of("gaussian", None)
        return run(prepare(X, data, gaussian, self.intercept)[0])

    @cached_property
    def aliased(self) -> np.ndarray:
        """(q,) The columns that depend on earlier ones."""
        return self.regress(np.cos(np.arange(self.X.shape[0]))).aliased

    def subset(self, kept: np.ndarray, n_missing: int) -> "Sample":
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

    def encode(self, frame: pd.DataFrame) -> Any:
        """The model matrix for other values of the variables."""
        if self.formula is None:
            return frame.to_numpy(float)
        if self._pooling:
            raise ValueError(
                f"`{self._pooling}` depends on the other rows, so it would mean something else for "
                "new values. Use center() or scale(), or compute it as a column of the data."
            )
        return self.formula.encode(frame).compact()

    @cached_property
    def _pooling(self) -> str | None:
        return None if self.formula is None else self.formula.pooling(self.frame)

    def new_rows(self, data: Any, offset: Any, exposure: Any) -> NewRows:
        if data is None:
            if offset is not None or exposure is not None:
                raise ValueError("`offset` and `exposure` belong to new rows: pass `data` too.")
            total = np.zeros(self.X.shape[0]) if self.data.offset is None else self.data.offset
            return NewRows(self.X, total, np.ones(len(total), bool), self.labels)
        if self.formula is None:
            X, table = _array_table(data, self.names[self.intercept :])
            complete = matrix.complete_rows(X)
            X, total = X[complete], np.zeros(complete.sum())
        else:
            table = Table(data)
            columns = {name: table.column(name) for name in self.formula.variables}
            complete = complete_rows(columns.values(), len(table))
            X, total = np.empty((0, self.X.shape[1])), np.zeros(complete.sum())
            if complete.any():
                frame = frame_of(columns, complete)
                X = self.encode(frame)
                if self.formula.offsets:
                    total = total + self.formula.offset(frame)
        for name, given in (("offset", offset), ("exposure", exposure)):
            source = self.sources.get(name)
            if given is None and source is not None and not isinstance(source, str):
                raise ValueError(
                    f"The model was fitted with an array as `{name}`, so predicting needs "
                    f"`{name}=` too. Pass {name}={int(name == 'exposure')} to leave it out."
                )
            if given is not None and source is None and name == "exposure":
                raise ValueError("The model was fitted without `exposure`. Did you mean `offset=`?")
            if (given := source if given is None else given) is not None:
                values = numbers(f"`{name}`", table.per_row(name, given))[complete]
                if name == "exposure" and (values < 0).any():
                    raise ValueError("`exposure` must not be negative.")
                with np.errstate(divide="ignore"):
                    total = total + (np.log(values) if name == "exposure" else values)
        return NewRows(X, total, complete, table.index)


def _array_table(X: Any, names: list[str] | None) -> tuple[Any, Table]:
    """An array of predictors, and a table with its row labels and any columns it has."""
    if is_table(X):
        table = Table(X)
        labelled = not isinstance(getattr(X, "columns", None), pd.RangeIndex)
        chosen = names if labelled and names else table.names
        X = np.array([numbers(f"`{name}`", table.column(name)) for name in chosen]).T
    else:
        X = _inputs.matrix("X", X)
        X = scipy.sparse.csr_array(X, dtype=float) if is_sparse(X) else np.asarray(X, float)
        table = Table(pd.DataFrame(index=pd.RangeIndex(X.shape[0] if X.ndim else 0)))
    if X.ndim != 2 or (names is not None and X.shape[1] != len(names)):
        raise ValueError(f"`X` must have shape (n, {len(names) if names else 'p'}), not {X.shape}.")
    return X, table


def _arguments(table: Table, given: Mapping[str, Any]) -> dict[str, np.ndarray]:
    return {
        name: numbers(f"`{name}`", table.per_row(name, value))
        for name, value in given.items()
        if value is not None
    }


def _choose(arguments: dict[str, np.ndarray], complete: np.ndarray) -> tuple[np.ndarray, int]:
    """The rows to use, and how many are lost to missing values. Zero weight is absence."""
    multipliers = Data(None, **{k: v for k, v in arguments.items() if k != "exposure"}).multipliers
    present = np.all([np.ones_like(complete), *(x != 0 for x in multipliers.values())], axis=0)
    complete = np.all([complete, *(~np.isnan(values) for values in arguments.values())], axis=0)
    if not (present & complete).any():
        raise ValueError(
            f"There are no rows to fit: of {len(complete)}, {np.sum(~complete)} have missing "
            f"values and {np.sum(~present)} have zero weight."
        )
    return present & complete, int(np.sum(present & ~complete))


def _response(values: Any, name: str, likelihood: Likelihood) -> tuple[np.ndarray, Any]:
    """The response as numbers, and the level that counts as a success if it was text."""
    column = plain(pd.Series(values))
    if column.dtype.kind in "biuf" or not likelihood.family.takes_trials:
        return numbers(f"The response `{name}`", column), True if column.dtype == bool else None
    codes, levels = pd.factorize(column, sort=True)
    if len(levels) != 2:
        raise ValueError(
            f"A binomial response must have two levels, but `{name}` has {len(levels)}: "
            f"{listing([repr(level) for level in levels])}. To choose the success, write "
            f"I({name} == {levels[-1]!r})."
        )
    return np.where(codes < 0, np.nan, codes), levels[1]


def _data(
    y: Any, arguments: dict[str, Any], likelihood: Likelihood, labels: pd.Index, response: str
) -> Data:
    """Fold the exposure into the offset, and check every row under the table's own labels."""
    exposure = arguments.pop("exposure", None)
    if exposure is not None:
        check_exposure_link(likelihood)
        holds = (exposure > 0) & (exposure < np.inf)
        enforce("`exposure` must be positive and finite", holds, exposure, labels)
        arguments["offset"] = np.log(exposure) + arguments.get("offset", 0)
    data = Data(y, **arguments)
    check_rules(data, likelihood, labels, response)
    return data


def check_exposure_link(likelihood: Likelihood) -> None:
    if not isinstance(likelihood.link, Log | CLogLog):
        raise ValueError(f"`exposure` needs the log or cloglog link, not {likelihood.link.name}.")


def check_rules(data: Data, likelihood: Likelihood, labels: pd.Index, response: str) -> None:
    for rule in data.rules(likelihood.family):
        subject = f"The response `{response}`" if rule.argument == "y" else f"`{rule.argument}`"
        enforce(f"{subject} {rule.text}", rule.holds, getattr(data, rule.argument), labels)


def from_formula(
    text: str, data: Any, scope: Mapping[str, Any], likelihood: Likelihood, given: Mapping[str, Any]
) -> Sample:
    table = Table(data)
    formula = Formula(text, table, scope)
    needed = dict.fromkeys(formula.response_variables + formula.variables)
    columns = {name: table.column(name) for name in needed}
    formula.check_missing(columns)
    arguments = _arguments(table, given)
    used, n_missing = _choose(arguments, complete_rows(columns.values(), len(table)))
    arguments = {name: values[used] for name, values in arguments.items()}
    frame, labels = frame_of(columns, used), table.index[used]

    y, success, response = None, None, ""
    if formula.response is not None:
        response, values = formula.response.expr, formula.evaluate(formula.response, frame)
        if np.ndim(values) == 2:
            if np.shape(values)[1] != 2 or "trials" in arguments:
                raise ValueError("cbind(successes, failures) takes two columns, and no `trials`.")
            arguments["trials"], values = np.sum(values, axis=1, dtype=float), values[:, 0]
        y, success = _response(values, response, likelihood)
    if formula.offsets:
        arguments["offset"] = formula.offset(frame) + arguments.get("offset", 0)
    rows = _data(y, arguments, likelihood, labels, response)
    slots = formula.learn(frame, rows.freq_weights)
    if invalid := slots.first_invalid():
        row, column, value = invalid
        name = formula.names[column + formula.intercept]
        raise ValueError(f"`{name}` must be finite, but is {value} in row {labels[row]}.")
    return Sample(
        X=slots.compact(),
        data=rows,
        intercept=formula.intercept,
        names=formula.names,
        terms=formula.terms,
        response=response,
        success=success,
        table=table,
        used=used,
        n_missing=n_missing,
        sources=given,
        formula=formula,
        frame=pd.DataFrame(
            {name: frame[name] for name in formula.variables}, frame.index, copy=False
        ),
    )


def from_arrays(
    X: Any, y: Any, names: Any, intercept: bool, likelihood: Likelihood, given: Mapping[str, Any]
) -> Sample:
    X, table = _array_table(X, None)
    if not table.names and isinstance(y, pd.Series) and len(y) == X.shape[0]:
        table = Table(pd.DataFrame(index=y.index))
    names = list(map(str, table.names if names is None else names)) or [
        f"x{j}" for j in range(X.shape[1])
    ]
    if len(set(names)) != X.shape[1] or len(names) != X.shape[1]:
        raise ValueError(
            f"`names` must give {X.shape[1]} different names, one for each column of X."
        )
    column, arguments = table.per_row("y", y), _arguments(table, given)
    used, n_missing = _choose(arguments, column.notna().to_numpy() & matrix.complete_rows(X))
    response = str(getattr(y, "name", None) or "y")
    y, success = _response(column[used], response, likelihood)
    arguments = {name: values[used] for name, values in arguments.items()}
    return Sample(
        X=X[used],
        data=_data(y, arguments, likelihood, table.index[used], response),
        intercept=intercept,
        names=["Intercept"] * intercept + names,
        terms=[Term(name, [j + intercept], frozenset([name])) for j, name in enumerate(names)],
        response=response,
        success=success,
        table=table,
        used=used,
        n_missing=n_missing,
        sources=given,
        formula=None,
        frame=None,
    )
