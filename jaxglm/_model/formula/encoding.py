"""From a formula and a table to a model matrix, and the same again for new data."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from formulaic.errors import FormulaicError

from jaxglm._inputs import MAX_COEFFICIENTS
from jaxglm._model.formula.dependence import Reach
from jaxglm._model.formula.evaluation import Evaluation
from jaxglm._model.formula.expression import Expression
from jaxglm._model.formula.hints import hint
from jaxglm._model.formula.levels import check_levels, lookalikes, too_wide
from jaxglm._model.formula.materializer import Materializer
from jaxglm._model.formula.parsing import parse
from jaxglm._model.table import Table
from jaxglm._slots import Slots


class Term(NamedTuple):
    name: str
    columns: list[int]  # positions among the coefficients
    factors: frozenset[str]


class Formula:
    """A parsed formula. `learn` fixes its encoding: the levels, knots and centres of the data."""

    def __init__(self, text: str, table: Table, scope: Mapping[str, Any]) -> None:
        if not isinstance(text, str):
            raise TypeError(
                f'`formula` must be a string such as "y ~ x", not {type(text).__name__}.'
            )
        self.text = text
        parsed = parse(text, table.names)
        self._spec: Any = parsed.terms
        self.response = parsed.response and Expression(parsed.response, table, scope)
        used = [*parsed.offsets, *(factor for term in parsed.terms for factor in term.factors)]
        # A factor that is only taken away must exist too, since a misspelt one would stay in.
        named = {x.expr: x for x in (*used, *parsed.factors) if x.eval_method.value != "literal"}
        every = {name: Expression(factor, table, scope) for name, factor in named.items()}
        self.expressions = {x.expr: every[x.expr] for x in used if x.expr in every}
        self.offsets = [every[factor.expr] for factor in parsed.offsets]
        self.variables = list(
            dict.fromkeys(v for x in self.expressions.values() for v in x.variables)
        )
        self.levels: dict[str, pd.Index] = {}
        self.notes: list[str] = []  # on what looks wrong in the data, but may be meant
        self._categories: dict[str, pd.CategoricalDtype] = {}
        self._contrasts: dict[tuple[str, bool], Any] = {}
        self._reach: dict[str, Reach] = {}

    def training(self, table: Table, weights: np.ndarray) -> Evaluation:
        """The expressions on the table to learn from, whose rows count `weights` times."""
        names = dict.fromkeys(
            [*(self.response.variables if self.response else []), *self.variables]
        )
        columns = {name: table.column(name) for name in names}
        dtypes = {name: column.dtype for name, column in columns.items()}
        self._categories = {k: v for k, v in dtypes.items() if isinstance(v, pd.CategoricalDtype)}
        return Evaluation(columns, weights, self._categories, self._reach)

    def on(self, table: Table, in_order: bool = False) -> Evaluation:
        """The expressions on other values of the variables, which may be a series `in_order`."""
        for text in self.expressions:
            reach = self._reach.get(text, Reach.ROW)
            if reach is not Reach.ROW and not (in_order and reach is Reach.LAGGED):
                raise ValueError(
                    f"`{text}` depends on the other rows, so it would mean something else for new "
                    "values. Use center() or scale(), or compute it as a column of the data."
                )
        columns = {name: table.column(name) for name in self.variables}
        return Evaluation(columns, np.ones(len(table)), self._categories, self._reach)

    def complete(self, evaluation: Evaluation) -> np.ndarray:
        """(n,) The rows that have a value for the whole right side."""
        masks = map(evaluation.complete, self.expressions.values())
        return np.logical_and.reduce([np.ones(len(evaluation.weights), bool), *masks])

    def offset(self, evaluation: Evaluation, rows: np.ndarray) -> np.ndarray:
        """The sum of the formula's offset() terms."""
        return sum(np.asarray(evaluation.values(x, rows), float) for x in self.offsets)  # type: ignore[return-value]

    def _materialize(self, spec: Any, evaluation: Evaluation, rows: np.ndarray, **how: Any) -> Any:
        materializer = Materializer(
            lambda text: evaluation.values(self.expressions[text], rows),
            int(rows.sum()),
            self.levels,
            self._contrasts,
            **how,
        )
        options = {} if how.get("check") is None else {"output": "numpy", "na_action": "ignore"}
        try:
            with np.errstate(all="ignore"):
                return materializer.get_model_matrix(spec, **options)
        except FormulaicError as error:
            cause = error.__cause__ or error.__context__
            if isinstance(cause, ValueError | Warning):  # which is ours, or the user's
                raise cause from None
            raise ValueError(f"{error}{hint(self.text)}") from error

    def learn(self, evaluation: Evaluation, rows: np.ndarray) -> Slots:
        """Fix the encoding, and give the model matrix of the training rows, less the intercept."""

        def check(name: str, levels: pd.Index) -> None:
            expression = self.expressions[name]
            check_levels(name, levels, int(rows.sum()), expression.declares_factor)
            if "levels" not in (x.arg for x in getattr(expression.tree, "keywords", [])):
                self.notes += lookalikes(name, levels)

        matrix = self._materialize(self._spec, evaluation, rows, check=check)
        self._spec = spec = matrix.model_spec
        self.names = list(spec.column_names)
        self.intercept = any(str(term) == "1" for term in spec.terms)
        self.terms = [
            Term(str(term), columns, frozenset(factor.expr for factor in term.factors))
            for term, columns in spec.term_indices.items()
            if str(term) != "1" and columns
        ]
        if len(self.names) > MAX_COEFFICIENTS:
            raise too_wide(
                max(self.terms, key=lambda term: len(term.columns)).name, len(self.names)
            )
        return matrix.__wrapped__

    def encode(
        self,
        evaluation: Evaluation,
        rows: np.ndarray,
        terms: list[Term] | None = None,
        slopes: Mapping[str, np.ndarray] = frozendict(),
    ) -> Slots:
        """The columns of some terms, or of all but the intercept, for rows that are complete.

        A numeric factor that is named in `slopes` takes those in place of its values.
        """
        spec = self._spec
        if terms is not None:
            names = {term.name for term in terms}
            spec = spec.subset([term for term in spec.terms if str(term) in names])
        return self._materialize(spec, evaluation, rows, slopes=slopes).__wrapped__

    def reference(self, variable: str) -> Any:
        """The level that a variable's coding compares the others with, or else its first."""
        for factor, coding in self._spec.factor_contrasts.items():
            if self.expressions[factor.expr].factor_of == variable and len(coding.levels) > 1:
                entries = abs(coding.get_coding_matrix(sparse=True)).sum(axis=1)
                return coding.levels[np.argmax(np.ravel(entries) == 0)]
        return None
