"""One factor of a formula, such as x or log(x + 1): what it reads, and its values."""

import ast
import builtins
import copy
import operator
from collections.abc import Iterator, Mapping, Sized
from typing import Any

import numpy as np
import pandas as pd

from jaxglm._model.formula import functions, transforms
from jaxglm._model.formula.hints import hint
from jaxglm._model.formula.parsing import name_read, python_tree
from jaxglm._model.formula.scope import kept
from jaxglm._model.table import Table

_LONGEST_LIST = 20  # of knots or the like, which may have the table's length by chance
_OPERATORS = frozendict(
    {
        ast.Mult: "mul",
        ast.Pow: "pow",
        ast.Lt: "lt",
        ast.LtE: "le",
        ast.Gt: "gt",
        ast.GtE: "ge",
        ast.Eq: "eq",
        ast.NotEq: "ne",
    }
)


class Expression:
    """It keeps its own copy of the caller's variables, and whatever its transforms learn."""

    def __init__(self, factor: Any, table: Table, scope: Mapping[str, Any]) -> None:
        self.text = factor.expr
        self.is_column = factor.eval_method.value == "lookup"
        self.tree = ast.Name(self.text) if self.is_column else python_tree(self.text)
        self.mentions: dict[ast.AST, str] = {}  # the nodes that read a column
        self.states: dict[ast.AST, dict[str, Any]] = {}  # of the calls that learn from the data
        self._scope: dict[str, Any] = {}
        nodes = list(ast.walk(self.tree))
        called = [node.func for node in nodes if isinstance(node, ast.Call)]
        bound = {node.arg for node in nodes if isinstance(node, ast.arg)}
        bound |= {x.id for x in nodes if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store)}
        for node in nodes:
            if (name := name_read(node)) is None or name in bound:
                continue
            if node not in called and name in table.names:
                self.mentions[node] = name
            elif self.is_column or isinstance(node, ast.Call):
                raise table.lacks(name)
            else:
                self._look_up(name, node in called, table, scope)
        self.variables = list(dict.fromkeys(self.mentions.values()))

    def _look_up(self, name: str, called: bool, table: Table, scope: Mapping[str, Any]) -> None:
        known = name in functions.NAMES or hasattr(builtins, name)
        if name in scope and (callable(scope[name]) or not (known and called)):
            value = scope[name]
            sized = isinstance(value, Sized) and not isinstance(value, str | Mapping | type)
            if sized and getattr(value, "ndim", 1) > 0 and len(value) == len(table) > _LONGEST_LIST:
                raise ValueError(f"{name!r} has one value per row. Make it a column of the data.")
            self._scope[name] = kept(value)
        elif not known and called:
            raise ValueError(f"The formula calls {name!r}, which is not defined.{hint(self.text)}")
        elif not known:
            for column in table.names:
                if column.startswith(f"{name}.") and column in self.text:
                    raise ValueError(f"Inside a call, write `{column}` in backticks.")
            raise table.lacks(name)

    def untrained(self) -> Expression:
        """A copy whose transforms have learned nothing."""
        fresh = copy.copy(self)
        fresh.states = {}
        return fresh

    def reads(self, node: ast.AST) -> set[str]:
        """The columns that a part of the expression reads."""
        return {self.mentions[x] for x in ast.walk(node) if x in self.mentions}

    def callee(self, node: ast.AST) -> Any:
        """The function that a node calls, or the name of a column's method; None if neither."""
        if not isinstance(node, ast.Call) or node in self.mentions:
            return None
        if self.reads(node.func):
            return getattr(node.func, "attr", None)
        return self._run(node.func, {})

    def calls(self) -> Iterator[Any]:
        """The `callee` of each call that involves a column."""
        for node in ast.walk(self.tree):
            if self.reads(node) and (callee := self.callee(node)) is not None:
                yield callee

    def conditions(self) -> Iterator[str]:
        """The columns that it takes as true or false."""
        for node in ast.walk(self.tree):
            operands: list[Any] = []
            if isinstance(getattr(node, "op", None), ast.BitAnd | ast.BitOr | ast.Invert):
                operands = list(ast.iter_child_nodes(node))
            elif (
                isinstance(node, ast.Call)
                and self.reads(node)
                and self.callee(node) is functions.ifelse
            ):
                operands = node.args[:1]
            yield from (self.mentions[x] for x in operands if x in self.mentions)

    @property
    def factor_of(self) -> str | None:
        """The column that this is, by itself or as the argument of C()."""
        node: Any = self.tree
        if self.callee(node) is functions.categorical and node.args:
            node = node.args[0]
        return self.mentions.get(node)

    @property
    def declares_factor(self) -> bool:
        return self.callee(self.tree) is functions.categorical

    def evaluate(
        self,
        frame: pd.DataFrame,
        weights: np.ndarray | None = None,
        node: ast.expr | None = None,
        given: Mapping[ast.AST, Any] = frozendict(),
    ) -> Any:
        """The values of the expression, or of a `node` in it. `given` replaces those of others.

        A transform that has learned nothing yet learns from these rows, repeated by `weights`.
        """
        if self.is_column:
            return frame[self.text]
        values = {x: frame[name] for x, name in self.mentions.items()} | dict(given)
        translator = _Translator(self, values, np.ones(len(frame)) if weights is None else weights)
        return self._run(translator.visit(node or self.tree, False), translator.names)

    def _run(self, node: ast.expr, names: dict[str, Any]) -> Any:
        code = compile(ast.fix_missing_locations(ast.Expression(node)), "<formula>", "eval")
        try:
            with np.errstate(all="ignore"):
                return eval(code, {**functions.NAMES, **self._scope, **names})
        except (TypeError, ValueError, AttributeError) as error:
            raise ValueError(
                f"Unable to evaluate `{self.text}`: {error}{hint(self.text)}"
            ) from error


def learns(callee: Any) -> bool:
    """Whether a function is one of our `transforms`."""
    return any(callee is transform for transform in transforms.NAMES.values())


class _Translator:
    """Rewrites an expression in terms of `functions`, with a name for each value that it needs.

    Integers and booleans become floats, except where they must be `exact`: where they name levels,
    index, or are compared.
    """

    def __init__(self, expression: Expression, values: Mapping[ast.AST, Any], weights: Any) -> None:
        self.expression, self.values, self.weights = expression, values, weights
        self.names: dict[str, Any] = {}

    def _name(self, value: Any) -> ast.expr:
        self.names[name := f"_value_{len(self.names)}"] = value
        return ast.Name(name)

    def _call(self, function: Any, *arguments: ast.expr) -> ast.expr:
        return ast.Call(self._name(function), list(arguments), [])

    def _applied(self, function: Any, op: ast.AST, *operands: ast.expr) -> ast.expr:
        return self._call(function, self._name(getattr(operator, _OPERATORS[type(op)])), *operands)

    def visit(self, node: Any, exact: bool) -> Any:
        if node in self.values:
            return self._name(self.values[node] if exact else functions.real(self.values[node]))
        if not self.expression.reads(node):
            return node
        match node:
            case ast.BinOp(a, ast.BitAnd() | ast.BitOr() as op, b):
                return ast.BinOp(self._condition(a), op, self._condition(b))
            case ast.UnaryOp(ast.Invert() as op, a):
                return ast.UnaryOp(op, self._condition(a))
            case ast.BinOp(a, ast.Mult() | ast.Pow() as op, b):
                return self._applied(functions.product, op, *(self.visit(x, exact) for x in (a, b)))
            case ast.BinOp(a, op, b):
                return ast.BinOp(self._counted(a, exact), op, self._counted(b, exact))
            case ast.UnaryOp(ast.USub() as op, a):
                return ast.UnaryOp(op, self._counted(a, exact))
            case ast.Compare(a, [op], [b]) if type(op) in _OPERATORS:
                operands = (self.visit(x, x in self.values) for x in (a, b))
                return self._applied(functions.compared, op, *operands)
            case ast.Subscript(value, index):
                return ast.Subscript(self.visit(value, exact), self.visit(index, True))
            case ast.comprehension():
                return self._children(node, True)
            case ast.Call():
                return self._visit_call(node, exact)
        return self._children(node, exact)

    def _condition(self, node: ast.expr) -> ast.expr:
        return self._call(functions.condition, self.visit(node, node in self.values))

    def _counted(self, node: ast.expr, exact: bool) -> ast.expr:
        return self._call(functions.counted, self.visit(node, exact))

    def _visit_call(self, node: Any, exact: bool) -> ast.expr:
        callee = self.expression.callee(node)
        if callee == "astype":
            exact = "float" not in ast.unparse(ast.Tuple(node.args))
        elif isinstance(callee, str):
            exact |= callee in ("isin", "map", "apply") and node.func.value in self.values
        else:
            exact |= (
                callee is functions.categorical or getattr(callee, "__name__", "")[:8] == "bitwise_"
            )
        call = self._children(node, exact and not learns(callee))
        if learns(callee) or hasattr(callee, "__is_stateful_transform__"):
            state = self.expression.states.setdefault(node, {})
            call.keywords.append(ast.keyword("_state", self._name(state)))
        if learns(callee):
            call.keywords.append(ast.keyword("_weights", self._name(self.weights)))
        return call

    def _children(self, node: Any, exact: bool) -> Any:
        new = copy.copy(node)
        for field, value in ast.iter_fields(node):
            if isinstance(value, list):
                setattr(new, field, [x and self.visit(x, exact) for x in value])
            elif isinstance(value, ast.AST):
                setattr(new, field, self.visit(value, exact))
        return new
