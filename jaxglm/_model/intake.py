"""From the caller's data to a `Sample`: incomplete rows are dropped, and the rest are checked."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from jaxglm._arrays import enforce
from jaxglm._data import Data
from jaxglm._likelihood import Likelihood
from jaxglm._links import CLogLog, Log
from jaxglm._model import matrix
from jaxglm._model.formula import Formula, Term
from jaxglm._model.sample import Sample, array_table
from jaxglm._model.table import Table, complete_rows, frame_of, numbers, plain
from jaxglm._trouble import listing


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


def _successes_and_trials(counts: np.ndarray, has_trials: bool) -> tuple[np.ndarray, np.ndarray]:
    if counts.shape[1] != 2 or counts.dtype.kind not in "biuf" or has_trials:
        raise ValueError(
            "cbind(successes, failures) takes two columns of numbers, and no `trials`."
        )
    if not counts.any():
        raise ValueError("There are no rows to fit: none has a success or a failure.")
    return counts[:, 0], counts.sum(axis=1, dtype=float)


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
    frame = frame_of(columns, used)

    y, success, response = None, None, ""
    if formula.response is not None:
        response, values = formula.response.expr, formula.evaluate(formula.response, frame)
        if np.ndim(values) == 2:
            values, trials = _successes_and_trials(np.asarray(values), "trials" in arguments)
            # Rows with no trials are absent, and so give no level or knot, as with `trials=`.
            arguments["trials"] = np.full(len(table), np.nan)
            arguments["trials"][used] = trials
            tried = (trials != 0) | (values != 0)
            used[used] = tried
            values, frame = values[tried], frame_of(columns, used)
        y, success = _response(values, response, likelihood)
    arguments = {name: values[used] for name, values in arguments.items()}
    labels = table.index[used]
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
    X, table = array_table(X, None)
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
