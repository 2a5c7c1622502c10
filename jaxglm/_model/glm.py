"""`glm`: a model from a formula and a table."""

import inspect
from typing import Any, overload

from jaxglm._families import Family
from jaxglm._likelihood import Likelihood
from jaxglm._links import Link
from jaxglm._model.batch import ModelBatch
from jaxglm._model.intake import from_formula
from jaxglm._model.model import Model
from jaxglm._model.responses import BatchState, Responses, is_matrix
from jaxglm._model.state import State, options_of


@overload
def glm(
    formula: str, data: Any, family: str | Family, *, responses: None = None, **options: Any
) -> Model: ...
@overload
def glm(
    formula: str, data: Any, family: str | Family, *, responses: Any, **options: Any
) -> ModelBatch: ...
def glm(  # type: ignore[misc]
    formula: str,
    data: Any,
    family: str | Family,
    *,
    responses: Any = None,
    link: str | Link | None = None,
    weights: Any = None,
    freq_weights: Any = None,
    offset: Any = None,
    exposure: Any = None,
    trials: Any = None,
    penalty: Any = None,
    solver: Any = None,
    start: Any = None,
    dtype: Any = None,
) -> Model | ModelBatch:
    """Fit a generalized linear model given by a formula.

    Args:
        formula: such as "y ~ log(x) + C(group) * age", in formulaic's syntax. It may call your own
            functions. Write names with spaces in backticks.
        data: a pandas, Polars or Arrow table of n rows, or a dict of columns. Rows with a missing
            value in anything the model uses are dropped.
        responses: `(n, k)`, a column per response: a table, a dict, or a NumPy, memory-mapped or
            SciPy sparse matrix. The formula then has no left side, the per-row arguments may be
            `(n, k)` too, and the result is a `ModelBatch`. A missing value drops its row for that
            response only.
        exposure: a column name or `(n,)` positive values, whose logarithm joins the offset.

    The other arguments are those of `fit`; the per-row ones may be column names.

    >>> jaxglm.glm("satellites ~ width", crabs, "quasipoisson").table().round(3)
               estimate     se  statistic  pvalue  lower  upper
    Intercept    -3.305  0.967     -3.417   0.001 -5.214 -1.395
    width         0.164  0.036      4.606   0.000  0.094  0.234
    """
    caller = inspect.currentframe().f_back  # type: ignore[union-attr]
    scope = {**caller.f_globals, **caller.f_locals} if caller else {}
    likelihood = Likelihood.of(family, link)
    given = {"weights": weights, "freq_weights": freq_weights, "trials": trials}
    given |= {"offset": offset, "exposure": exposure}
    matrices = {k: v for k, v in given.items() if responses is not None and is_matrix(v)}
    sample = from_formula(formula, data, scope, likelihood, given | dict.fromkeys(matrices))
    options = options_of(sample, penalty, solver, dtype)
    if responses is None:
        if sample.data.y is None:
            raise ValueError(f'The formula needs a response, as in "y ~ x"; got {formula!r}.')
        return Model(State.of(sample, likelihood, options, start))
    if sample.data.y is not None:
        raise ValueError(
            f'With `responses` the formula has no left side, as in "~ x"; got {formula!r}.'
        )
    batch = Responses.of(sample, responses, matrices, likelihood, options)
    return ModelBatch(BatchState.of(batch, start))
