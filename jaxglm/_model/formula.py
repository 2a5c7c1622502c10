"""From a formula and a table to a model matrix, and the same again for new data."""

import ast
import builtins
import importlib
import re
import types
import warnings
from collections.abc import Iterable, Mapping, Sized
from typing import Any, NamedTuple

import formulaic
import numpy as np
import pandas as pd
from formulaic.errors import DataMismatchWarning, FormulaicError
from formulaic.transforms import TRANSFORMS
from formulaic.utils.code import sanitize_variable_names
from formulaic.utils.stateful_transforms import stateful_eval

from jaxglm._inputs import MAX_COEFFICIENTS
from jaxglm._model import habits
from jaxglm._model.materializer import Materializer, too_wide
from jaxglm._model.matrix import dense
from jaxglm._model.table import Table, plain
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
        available = {"__formulaic_variables_available__": table.names}
        try:
            parsed: Any = formulaic.Formula(habits.with_powers(text), _context=available)
        except (FormulaicError, SyntaxError) as error:
            reason = str(error).splitlines()[0].removesuffix(" (<unknown>, line 1)").rstrip(".")
            raise ValueError(
                f"Cannot read the formula {text!r}: {reason}.{habits.hint(text)}"
            ) from None
        habits.check_operators(text)
        left, right = list(getattr(parsed, "lhs", [])), getattr(parsed, "rhs", parsed)
        if not isinstance(right, formulaic.SimpleFormula):
            raise ValueError(
                f"The formula {text!r} has several parts; random effects are not fitted."
            )
        if len(left) > 1 or any(len(term.factors) != 1 for term in left):
            raise ValueError(
                "The left side of the formula must be one response. For binomial counts, pass "
                "`trials=` or write cbind(successes, failures); for many, pass `responses=`."
            )
        if left and left[0] in list(right):
            raise ValueError(f"The response `{left[0]}` is on the right side of {text!r} too.")
        self.text = text
        self.response = left[0].factors[0] if left else None
        self.offsets = [t.factors[0] for t in right if re.fullmatch(r"offset\(.*\)", str(t))]
        self._spec: Any = formulaic.Formula([t for t in right if t.factors[0] not in self.offsets])
        self._scope: dict[str, Any] = {}
        self.levels: dict[str, pd.Index] = {}
        factors = [*self.offsets, *(factor for term in self._spec for factor in term.factors)]
        self.uses = {factor.expr: self._resolve(factor, table, scope) for factor in factors}
        self.variables = list(dict.fromkeys(name for names in self.uses.values() for name in names))
        self.response_variables = self._resolve(self.response, table, scope) if left else []

    def _resolve(self, factor: Any, table: Table, scope: Mapping[str, Any]) -> list[str]:
        """The columns that a factor reads. Its other names are kept from the caller's scope."""
        if factor.eval_method.value != "python":
            names = [factor.expr] if factor.eval_method.value == "lookup" else []
            return [name for name in names if name in table.names or table.column(name)]
        values, functions = _names_in(factor.expr)
        for name in functions + [name for name in values if name not in table.names]:
            known = name in TRANSFORMS or name in habits.NAMES or hasattr(builtins, name)
            found: Any = scope.get(name)
            if name not in scope or (known and name in functions and not callable(found)):
                if name in functions and not known:
                    raise ValueError(
                        f"The formula calls {name!r}, which is not defined.{habits.hint(self.text)}"
                    )
                if not known:
                    if dotted := [
                        c for c in table.names if c.startswith(f"{name}.") and c in factor.expr
                    ]:
                        raise ValueError(f"Inside a call, write `{dotted[0]}` in backticks.")
                    table.column(name)
            elif _is_column(found, len(table)):
                raise ValueError(f"{name!r} has one value per row. Make it a column of the data.")
            else:
                module = isinstance(found, types.ModuleType)
                self._scope[name] = _Module(found.__name__) if module else found
        return [name for name in values if name in table.names]

    def _context(self) -> dict[str, Any]:
        return habits.NAMES | {
            name: importlib.import_module(value.name) if isinstance(value, _Module) else value
            for name, value in self._scope.items()
        }

    def _typed(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Integers and booleans as floats, lest x**5 overflow or a + b mean "or".

        They stay as they are where they name levels, index, or enter logic.
        """
        exact = re.compile(r"^C\(|[&|~\[]|astype")
        kept = {name for expr, names in self.uses.items() if exact.search(expr) for name in names}
        widened = [name for name in frame if frame[name].dtype.kind in "bi" and name not in kept]
        return frame.astype(dict.fromkeys(widened, float)) if widened else frame

    def evaluate(self, factor: Any, frame: pd.DataFrame) -> Any:
        """The values of the response or of an offset."""
        if factor.eval_method.value == "lookup":
            return frame[factor.expr]
        names = dict(TRANSFORMS) | self._context() | dict(frame.items())
        with np.errstate(all="ignore"):
            return stateful_eval(factor.expr, names, None, None, None)

    def offset(self, frame: pd.DataFrame) -> np.ndarray:
        """The sum of the formula's offset() terms."""
        terms = [np.asarray(self.evaluate(factor, frame), float) for factor in self.offsets]
        return np.sum(terms, axis=0)

    def _materialize(self, spec: Any, frame: pd.DataFrame, new: bool, **options: Any) -> Any:
        materializer = Materializer(self._typed(frame), self._context(), self.levels, new)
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

    def encode(self, frame: pd.DataFrame) -> Slots:
        """The model matrix of rows with no missing values, less the intercept."""
        return self._materialize(self._spec, frame, True).__wrapped__

    def pooling(self, frame: pd.DataFrame) -> str | None:
        """A column or offset that changes when a training row is alone, as x - x.mean() does."""
        known, rows = (TRANSFORMS.keys() | habits.NAMES.keys()) - self._scope.keys(), set()
        for expr, names in self.uses.items():
            if set(re.findall(r"(?<![\w.])(?!contr\.)([\w.]+)\(", expr)) - known:
                # The extremes are on opposite sides of any summary of a column.
                ranks = (pd.factorize(frame[name], sort=True)[0] for name in names)
                rows |= {row for rank in ranks for row in (rank.argmin(), rank.argmax())}
        if not rows:
            return None
        names = [*self.names[self.intercept :], *(offset.expr for offset in self.offsets)]

        def values(frame: pd.DataFrame, chosen: np.ndarray) -> np.ndarray:
            offsets = (np.resize(self.evaluate(x, frame), len(frame)) for x in self.offsets)
            return np.column_stack(
                [dense(self.encode(frame)[chosen]), *(x[chosen] for x in offsets)]
            )

        among = values(frame, np.isin(np.arange(len(frame)), list(rows)))
        for row, wanted in zip(sorted(rows), among, strict=True):
            alone = values(frame.iloc[[row]].reset_index(drop=True), np.ones(1, bool))[0]
            if not (same := np.isclose(alone, wanted, rtol=1e-9, atol=1e-12)).all():
                return names[same.argmin()]
        return None


def _is_column(value: Any, n: int) -> bool:
    """Whether a value from the caller's scope has one entry per row, and hardly by chance."""
    sized = isinstance(value, Sized) and not isinstance(value, str | Mapping | type)
    return sized and getattr(value, "ndim", 1) > 0 and len(value) == n > 20


def complete_rows(columns: Iterable[pd.Series], n: int) -> np.ndarray:
    complete = np.ones(n, bool)
    for column in columns:
        complete &= column.notna().to_numpy()
    return complete


def frame_of(columns: Mapping[str, pd.Series], rows: np.ndarray) -> pd.DataFrame:
    """The chosen rows, which are complete, in plain dtypes."""
    chosen = (
        columns if rows.all() else {k: v[rows].reset_index(drop=True) for k, v in columns.items()}
    )
    chosen = {name: plain(column) for name, column in chosen.items()}
    return pd.DataFrame(chosen, index=pd.RangeIndex(np.count_nonzero(rows)), copy=False)


def _names_in(expression: str) -> tuple[list[str], list[str]]:
    """The names that an expression reads, and those it calls.

    formulaic's own list leaves out the arguments of stateful transforms such as bs().
    """
    aliases: dict[str, str] = {}
    nodes = list(ast.walk(ast.parse(sanitize_variable_names(expression, {}, aliases), mode="eval")))
    calls = [
        node for node in nodes if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)
    ]
    called = [call.func for call in calls]
    bound = {node.arg for node in nodes if isinstance(node, ast.arg)}
    bound |= {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    names = [node for node in nodes if isinstance(node, ast.Name) and node.id not in bound]
    values = [aliases.get(node.id, node.id) for node in names if node not in called]
    values += [ast.literal_eval(call.args[0]) for call in calls if ast.unparse(call.func) == "Q"]
    return list(dict.fromkeys(values)), [node.id for node in names if node in called]
