"""The Python expressions in a formula, such as log(x + 1): what they read, and their values."""

import ast
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from formulaic.transforms import TRANSFORMS
from formulaic.utils.code import sanitize_variable_names
from formulaic.utils.stateful_transforms import stateful_eval

# Integers and booleans stay as they are where they name levels, index, or enter logic.
_EXACT = re.compile(r"^C\(|[&|~\[]|astype")


def _parse(expression: str) -> tuple[ast.Expression, dict[ast.AST, str], list[str]]:
    """The syntax tree, its nodes that read a name, and the names that it calls."""
    quoted: dict[str, str] = {}
    plain = sanitize_variable_names(expression, {}, quoted, template="_quoted_{}")
    tree = ast.parse(plain, mode="eval")
    nodes = list(ast.walk(tree))
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    called = [call.func for call in calls]
    bound = {node.arg for node in nodes if isinstance(node, ast.arg)}
    bound |= {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    names = [node for node in nodes if isinstance(node, ast.Name) and node.id not in bound]
    reads: dict[ast.AST, str] = {n: quoted.get(n.id, n.id) for n in names if n not in called}
    reads |= {
        call: ast.literal_eval(call.args[0]) for call in calls if ast.unparse(call.func) == "Q"
    }
    return tree, reads, [node.id for node in names if node in called]


def names_in(expression: str) -> tuple[list[str], list[str]]:
    """The names that an expression reads, and those it calls.

    formulaic's own list leaves out the arguments of stateful transforms such as bs().
    """
    _, reads, calls = _parse(expression)
    return list(dict.fromkeys(reads.values())), calls


def evaluate(
    expression: str, frame: pd.DataFrame, context: Mapping[str, Any], state: dict[str, Any]
) -> Any:
    """`state` holds the centres and knots of transforms: filled in once, and used after that."""
    tree, reads, _ = _parse(expression)
    names = TRANSFORMS | dict(context) | {"_counted": _counted}
    aliases = {}
    # Each mention of a column gets a name of its own. A column then hides no function, as in C(C),
    # and formulaic, which files a transform's state under its text, confuses no two transforms.
    for count, (node, name) in enumerate(reads.items()):
        if name in frame:
            aliases[node] = alias = f"_{name.encode().hex()}_{count}"
            # As floats, lest x**5 overflow.
            widened = frame[name].dtype.kind in "bi" and not _EXACT.search(expression)
            names[alias] = frame[name].astype(float) if widened else frame[name]
    with np.errstate(all="ignore"):
        return stateful_eval(ast.unparse(_Rewriter(aliases).visit(tree)), names, None, state, None)


def _counted(value: Any) -> Any:
    """A condition as 0 or 1. NumPy would take the sum of two for their "or"."""
    return value.astype(int) if getattr(value, "dtype", None) == np.bool_ else value


class _Rewriter(ast.NodeTransformer):
    """Puts aliases in place of columns, and makes arithmetic count conditions as R does."""

    def __init__(self, aliases: Mapping[ast.AST, str]) -> None:
        self.aliases = aliases

    def visit(self, node: ast.AST) -> Any:
        if node in self.aliases:
            return ast.Name(self.aliases[node])
        node = self.generic_visit(node)
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Sub):
            node.left = self._counted(node.left)
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
            node.operand = self._counted(node.operand)
        return node

    def _counted(self, node: ast.expr) -> ast.expr:
        """Only where a column is read: the body of a lambda cannot see the formula's names."""
        names = {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}
        if names.isdisjoint(self.aliases.values()):
            return node
        return ast.Call(ast.Name("_counted"), [node], [])
