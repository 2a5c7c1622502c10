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
from jaxglm._model.formula.encoding import Formula, Term
from jaxglm._model.formula.levels import folded
from jaxglm._model.formula.values import taken
from jaxglm._model.sample import Sample, array_table
from jaxglm._model.table import Table, numbers, plain
from jaxglm._trouble import listing


def _arguments(table: Table, given: Mapping[str, Any]) -> dict[str, np.ndarray]:
    return {
        name: numbers(f"`{name}`", table.per_row(name, value))
        for name, value in given.items()
        if value is not None
    }


def _present(arguments: dict[str, np.ndarray], n: int) -> np.ndarray:
    """(n,) Zero weight is absence."""
    multipliers = Data(None, **{k: v for k, v in arguments.items() if k != "exposure"}).multipliers
    return np.all([np.ones(n, bool), *(x != 0 for x in multipliers.values())], axis=0)


def _choose(arguments: dict[str, np.ndarray], complete: np.ndarray) -> tuple[np.ndarray, int]:
    """The rows to use, and how many are lost to missing values."""
    present = _present(arguments, len(complete))
    complete = np.all([complete, *(~np.isnan(values) for values in arguments.values())], axis=0)
    if not (present & complete).any():
        raise ValueError(
            f"There are no rows to fit: of {len(complete)}, {np.sum(~complete)} have missing "
            f"values and {np.sum(~present)} have zero weight."
        )
    return present & complete, int(np.sum(present & ~complete))


def _sources(given: Mapping[str, Any]) -> dict[str, Any]:
    """The column that each per-row argument names, or True if it was given by value."""
    return {name: x if x is None or isinstance(x, str) else True for name, x in given.items()}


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
    if all(isinstance(level, str) for level in levels):
        if folded(levels[0]) == folded(levels[1]):
            raise ValueError(
                f"The two levels of `{name}`, {levels[0]!r} and {levels[1]!r}, differ only in case "
                f"or spacing. If they are two outcomes, write I({name} == {levels[1]!r})."
            )
        # Sorting puts "Yes" before "no". Categories in any other order were put so on purpose.
        chosen = getattr(column.dtype, "ordered", False) or levels[0] > levels[1]
        if not chosen and folded(levels[0]) > folded(levels[1]):
            return np.where(codes < 0, np.nan, 1 - codes), levels[0]
    return np.where(codes < 0, np.nan, codes), levels[1]


def _trials(counts: np.ndarray, has_trials: bool, labels: pd.Index) -> np.ndarray:
    if counts.shape[1] != 2 or counts.dtype.kind not in "biuf" or has_trials:
        raise ValueError(
            "cbind(successes, failures) takes two columns of numbers, and no `trials`."
        )
    least = counts.min(axis=1)
    enforce("The counts in cbind() must be numbers, and not negative", least >= 0, least, labels)
    if not counts.any():
        raise ValueError("There are no rows to fit: none has a success or a failure.")
    return counts.sum(axis=1, dtype=float)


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
    arguments, n = _arguments(table, given), len(table)
    repeats = np.nan_to_num(arguments.get("freq_weights", 1.0), posinf=1)
    # The rules refuse a negative weight further on, by its row.
    evaluation = formula.training(table, np.abs(repeats) * _present(arguments, n))
    complete = (
        np.ones(n, bool) if formula.response is None else evaluation.complete(formula.response)
    )

    y, success, response = None, None, ""
    if formula.response is not None:
        answered = _choose(arguments, complete)[0]
        response, values = formula.response.text, evaluation.values(formula.response, answered)
        if np.ndim(values) == 2:
            counts = np.asarray(values)
            values, trials = (
                counts[:, 0],
                _trials(counts, "trials" in arguments, table.index[answered]),
            )
            # Rows with no trials are absent, and so give no level or knot, as with `trials=`.
            arguments["trials"] = np.full(n, np.nan)
            arguments["trials"][answered] = trials
            evaluation.weights = evaluation.weights * _present(arguments, n)
    used, n_missing = _choose(arguments, complete & formula.complete(evaluation))
    if formula.response is not None:
        y, success = _response(taken(values, used[answered]), response, likelihood)
    arguments = {name: values[used] for name, values in arguments.items()}
    labels = table.index[used]
    if formula.offsets:
        arguments["offset"] = formula.offset(evaluation, used) + arguments.get("offset", 0)
    rows = _data(y, arguments, likelihood, labels, response)
    slots = formula.learn(evaluation, used)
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
        sources=_sources(given),
        formula=formula,
        frame=evaluation.frame(formula.variables, used),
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
        sources=_sources(given),
        formula=None,
        frame=None,
    )
