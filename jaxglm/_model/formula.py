"""From a formula and a table to a model matrix, and the same again for new data."""

import builtins
import importlib
import keyword
import re
import types
import warnings
from collections.abc import Mapping, Sized
from typing import Any, NamedTuple

import formulaic
import numpy as np
import pandas as pd
from formulaic.errors import DataMismatchWarning, FormulaicError
from formulaic.transforms import TRANSFORMS

from jaxglm._inputs import MAX_COEFFICIENTS
from jaxglm._model import expression, habits
from jaxglm._model.materializer import Materializer, too_wide
from jaxglm._model.table import Table
from jaxglm._slots import Slots

_MOST_REPEATED_ROWS = 10**7


class Term(NamedTuple):
    name: str
    columns: list[int]  # positions among the coefficients
    factors: frozenset[str]


class _Module(NamedTuple):
    """A module that a formula uses, by name, so that a model can be pickled."""

    name: str


class Formula:
    """A parsed formula. `learn` fixes its encoding: the levels, knots and centres of the data."""

    def __init__(self, text: str, table: Table, scope: Mapping[str, Any]) -> None:
        if not isinstance(text, str):
            raise TypeError(
                f'`formula` must be a string such as "y ~ x", not {type(text).__name__}.'
            )
        self.text = text
        self._scope: dict[str, Any] = {}
        self.response, right = _sides(text, table.names)
        self.response_variables = []
        if self.response is not None:
            self.response_variables = self._resolve(self.response, table, scope)
        if habits.has_dot(text):
            # formulaic overlooks what a stateful transform reads, as in scale(y) ~ .
            others = [name for name in table.names if name not in self.response_variables]
            if "1" in others:
                raise ValueError(
                    "A column named 1 would be taken for the intercept. Rename the columns, as "
                    "with add_prefix('x')."
                )
            right = _sides(text, others)[1]
        self.offsets = [t.factors[0] for t in right if re.fullmatch(r"offset\(.*\)", str(t))]
        self._spec: Any = formulaic.Formula([t for t in right if t.factors[0] not in self.offsets])
        self._state: dict[str, Any] = {}  # of the transforms in the response and the offsets
        self._categories: dict[str, pd.CategoricalDtype] = {}
        self._contrasts: dict[tuple[str, bool], Any] = {}
        self.levels: dict[str, pd.Index] = {}
        factors = [*self.offsets, *(factor for term in self._spec for factor in term.factors)]
        self.uses = {factor.expr: self._resolve(factor, table, scope) for factor in factors}
        self.variables = list(dict.fromkeys(name for names in self.uses.values() for name in names))

    def _resolve(self, factor: Any, table: Table, scope: Mapping[str, Any]) -> list[str]:
        """The columns that a factor reads. Its other names are kept from the caller's scope."""
        if factor.eval_method.value == "literal":
            return []
        if factor.eval_method.value == "lookup":
            if factor.expr not in table.names:
                raise table.lacks(factor.expr)
            return [factor.expr]
        values, functions = expression.names_in(factor.expr)
        for name in functions + [name for name in values if name not in table.names]:
            known = name in TRANSFORMS or name in habits.NAMES or hasattr(builtins, name)
            if name in scope and (callable(scope[name]) or not (known and name in functions)):
                self._scope[name] = _kept(name, scope[name], len(table))
            elif not known and name in functions:
                raise ValueError(
                    f"The formula calls {name!r}, which is not defined.{habits.hint(self.text)}"
                )
            elif not known:
                for column in table.names:
                    if column.startswith(f"{name}.") and column in factor.expr:
                        raise ValueError(f"Inside a call, write `{column}` in backticks.")
                raise table.lacks(name)
        return [name for name in values if name in table.names]

    def _context(self) -> Mapping[str, Any]:
        return habits.NAMES | {
            name: importlib.import_module(value.name) if isinstance(value, _Module) else value
            for name, value in self._scope.items()
        }

    def check_missing(self, columns: Mapping[str, pd.Series]) -> None:
        """Refuse a term that is meant to deal with missing values, which it would never see."""
        response = {} if self.response is None else {self.response.expr: self.response_variables}
        for expr, names in (self.uses | response).items():
            if habits.treats_missing(expr) and any(columns[name].isna().any() for name in names):
                raise ValueError(
                    f"`{expr}` looks for missing values, but their rows are dropped before the "
                    "formula is evaluated. Compute it as a column of the data."
                )

    def evaluate(self, factor: Any, frame: pd.DataFrame) -> Any:
        """The values of the response or of an offset."""
        if factor.eval_method.value == "lookup":
            return frame[factor.expr]
        try:
            return expression.evaluate(
                factor.expr, self._typed(frame), self._context(), self._state
            )
        except (TypeError, ValueError, AttributeError) as error:
            raise ValueError(
                f"Unable to evaluate `{factor.expr}`: {error}{habits.hint(self.text)}"
            ) from error

    def _typed(self, frame: pd.DataFrame) -> pd.DataFrame:
        """With the categories of the training data, so that their order and codes carry over."""
        frame = frame.copy(deep=False)
        for name, dtype in self._categories.items():
            if name in frame and frame[name].dtype is not dtype:
                codes = dtype.categories.get_indexer(frame[name])
                # As objects, unseen numbers too are reported as levels.
                seen = (codes >= 0).all()
                frame[name] = (
                    pd.Categorical.from_codes(codes, dtype=dtype)
                    if seen
                    else frame[name].astype(object)
                )
        return frame

    def offset(self, frame: pd.DataFrame) -> np.ndarray:
        """The sum of the formula's offset() terms."""
        terms = [np.asarray(self.evaluate(factor, frame), float) for factor in self.offsets]
        return np.sum(terms, axis=0)

    def _materialize(self, spec: Any, frame: pd.DataFrame, new: bool, **options: Any) -> Any:
        materializer = Materializer(
            self._typed(frame), self._context(), self.levels, self._contrasts, new
        )
        try:
            with np.errstate(all="ignore"), warnings.catch_warnings():
                warnings.simplefilter("error", DataMismatchWarning)
                return materializer.get_model_matrix(spec, **options)
        except DataMismatchWarning as error:  # such rows would join the reference level
            extra = str(error).partition("): ")[2].partition(". They")[0]
            raise ValueError(f"The data have levels that `levels=` leaves out: {extra}.") from None
        except FormulaicError as error:
            raise ValueError(f"{error}{habits.hint(self.text)}") from error

    def learn(self, frame: pd.DataFrame, repeats: np.ndarray | None) -> Slots:
        """Fix the encoding, and give the model matrix of the training rows, less the intercept."""
        dtypes = frame.dtypes.items()
        self._categories = {k: v for k, v in dtypes if isinstance(v, pd.CategoricalDtype)}
        options = {"output": "numpy", "na_action": "ignore"}
        matrix = self._materialize(self._spec, frame, False, **options)
        slots = matrix.__wrapped__
        countable = repeats is not None and repeats.sum() <= _MOST_REPEATED_ROWS
        if countable and any(matrix.model_spec.transform_state.values()):
            # Knots and centres must be those of the table with its rows repeated.
            assert repeats is not None
            expanded = frame.iloc[np.repeat(np.arange(len(frame)), np.ceil(repeats).astype(int))]
            matrix, slots = (
                self._materialize(self._spec, expanded.reset_index(drop=True), False, **options),
                None,
            )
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
        return self.encode(frame) if slots is None else slots

    def encode(self, frame: pd.DataFrame, terms: list[Term] | None = None) -> Slots:
        """The columns of some terms, or of all but the intercept, for rows that are complete."""
        spec = self._spec
        if terms is not None:
            names = {term.name for term in terms}
            spec = spec.subset([term for term in spec.terms if str(term) in names])
        return self._materialize(spec, frame, True).__wrapped__

    def pooling(self, frame: pd.DataFrame) -> str | None:
        """An expression that changes when a training row is alone, as x - x.mean() does."""
        known = (TRANSFORMS.keys() | habits.NAMES.keys()) - self._scope.keys()
        factors = [*self.offsets, *(x for term in self._spec.formula for x in term.factors)]
        for factor in dict.fromkeys(x for x in factors if x.eval_method.value == "python"):
            calls = set(re.findall(r"(?<![\w.])(?!contr\.)([\w.]+)[(\[]", factor.expr))
            if calls - known and self._pools(factor.expr, frame):
                return factor.expr
        return None

    def _pools(self, expr: str, frame: pd.DataFrame) -> bool:
        context, state = self._context(), self._state | self._spec.transform_state

        def at(rows: list[int], frame: pd.DataFrame) -> np.ndarray:
            values = expression.evaluate(expr, frame, context, state)
            values = getattr(values, "__wrapped__", values)
            if isinstance(values, dict):  # as from a spline
                values = np.column_stack(list(values.values()))
            return np.asarray(values)[rows] if np.ndim(values) else np.full(len(rows), values)

        # The extremes are on opposite sides of any summary of a column.
        ranks = (pd.factorize(frame[name], sort=True)[0] for name in self.uses[expr])
        rows = [int(row) for rank in ranks for row in (rank.argmin(), rank.argmax())]
        for row, wanted in zip(rows, at(rows, frame), strict=True):
            try:
                (alone,) = at([0], frame.iloc[[row]].reset_index(drop=True))
            except ValueError, LookupError:  # as when one row has no quantiles to cut at
                return True
            close = np.asarray(alone).dtype.kind == "f" and np.allclose(alone, wanted, 1e-9, 1e-12)
            if not (close or np.array_equal(alone, wanted)):
                return True
        return False


def _sides(text: str, columns: list[str]) -> tuple[Any, Any]:
    """The response's factor, or None, and the terms on the right. A dot stands for `columns`."""
    available = {"__formulaic_variables_available__": columns}
    try:
        parsed: Any = formulaic.Formula(habits.with_powers(text), _context=available)
    except (FormulaicError, SyntaxError) as error:
        reason = str(error).splitlines()[0].removesuffix(" (<unknown>, line 1)").rstrip(".")
        hint = habits.hint(text)
        for name in filter(keyword.iskeyword, columns):
            if isinstance(error, SyntaxError) and re.search(rf"\b{name}\b", text):
                hint = f" Python reserves the name {name}, so inside a call write Q({name!r})."
        raise ValueError(f"Cannot read the formula {text!r}: {reason}.{hint}") from None
    habits.check_operators(text)
    left, right = list(getattr(parsed, "lhs", [])), getattr(parsed, "rhs", parsed)
    if not isinstance(right, formulaic.SimpleFormula):
        raise ValueError(f"The formula {text!r} has several parts; random effects are not fitted.")
    if len(left) > 1 or any(len(term.factors) != 1 for term in left):
        raise ValueError(
            "The left side of the formula must be one response. For binomial counts, pass "
            "`trials=` or write cbind(successes, failures); for many, pass `responses=`."
        )
    if left and left[0] in list(right):
        raise ValueError(f"The response `{left[0]}` is on the right side of {text!r} too.")
    return left[0].factors[0] if left else None, right


def _kept(name: str, value: Any, n: int) -> Any:
    """What a model holds of a value from the caller's scope."""
    sized = isinstance(value, Sized) and not isinstance(value, str | Mapping | type)
    # A shorter list, such as of knots, may have the table's length by chance.
    if sized and getattr(value, "ndim", 1) > 0 and len(value) == n > 20:
        raise ValueError(f"{name!r} has one value per row. Make it a column of the data.")
    return _Module(value.__name__) if isinstance(value, types.ModuleType) else value
