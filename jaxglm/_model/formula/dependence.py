"""Which rows the value of an expression depends on: its own, all of them, or its neighbours."""

import ast
import enum
from typing import Any

import numpy as np
import pandas as pd

from jaxglm._model.formula import functions
from jaxglm._model.formula.expression import Expression, learns
from jaxglm._model.formula.values import as_array


class Reach(enum.IntEnum):
    ROW = 0  # log(x); also center(x), once it has learned the centre
    POOLED = 1  # x - x.mean()
    LAGGED = 2  # lag(x), which means the same in another table
    ORDERED = 3  # cumsum(x)


# Functions that give NaN for NaN, row by row.
_ARITHMETIC = (functions.log, functions.exp10, functions.identity, functions.cbind, abs)
# With these the user deals with missing values. The text is for methods.
_FOR_MISSING = (
    *(np.isnan, np.nan_to_num, pd.isna, pd.notna),
    *("fillna", "ffill", "bfill", "interpolate", "isna", "isnull", "notna", "notnull"),
)
# These too can give a value for a row in which an argument is missing.
_SELECTING = (functions.ifelse, functions.lag, "shift")


def _passes_missing(callee: Any) -> bool:
    elementwise = isinstance(callee, np.ufunc) and callee.signature is None
    return elementwise or learns(callee) or callee in (*_ARITHMETIC, functions.categorical)


def required(expression: Expression) -> set[str]:
    """The columns without which a row has no value. ifelse(smoker, packs, 0) requires none."""
    handling = (
        x
        for x in ast.walk(expression.tree)
        if expression.reads(x) and expression.callee(x) in _FOR_MISSING
    )
    # Of a method only the object counts, and not what it is filled in with.
    handled = (expression.reads(x.func) or expression.reads(x) for x in handling)  # type: ignore[attr-defined]
    return _required(expression, expression.tree, False).difference(*handled)


def _required(expression: Expression, node: ast.AST, spared: bool) -> set[str]:
    if node in expression.mentions:
        return set() if spared else {expression.mentions[node]}
    if not expression.reads(node):
        return set()
    children = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.Call):
        callee = expression.callee(node)
        spared = callee in (*_FOR_MISSING, *_SELECTING) or (spared and _passes_missing(callee))
        if isinstance(callee, str):
            children[0] = node.func.value  # type: ignore[attr-defined]
    elif isinstance(node, ast.BinOp):
        spared |= isinstance(node.op, ast.BitAnd | ast.BitOr)
    else:
        spared &= isinstance(node, ast.UnaryOp | ast.Compare | ast.keyword)
    return set().union(*(_required(expression, child, spared) for child in children))


def known_reach(expression: Expression) -> Reach | None:
    """From the functions that it calls; None if some of them could do anything."""
    reach = Reach.ROW
    for node in ast.walk(expression.tree):
        if node in expression.mentions or not expression.reads(node):
            continue
        callee = expression.callee(node)
        if callee is functions.lag:
            reach = Reach.LAGGED
        elif not isinstance(node, ast.BinOp | ast.UnaryOp | ast.Compare | ast.keyword) and not (
            _passes_missing(callee) or callee is functions.ifelse
        ):
            return None
    return reach


def observed_reach(expression: Expression, frame: pd.DataFrame) -> Reach:
    """From what happens to its values when the rows are reordered, or stand alone."""
    # A copy learns from these rows, which need not be the ones to learn from.
    expression = expression.untrained()
    whole = as_array(expression.evaluate(frame))

    def differs(rows: np.ndarray) -> bool:
        try:
            values = as_array(expression.evaluate(frame.iloc[rows].reset_index(drop=True)))
        except ValueError, LookupError:  # as when one row has no quantiles to cut at
            return True
        return whole.ndim > 0 and not _same(values, whole[rows])

    if whole.ndim and len(whole) != len(frame):  # which the materializer refuses
        return Reach.ROW
    if differs(np.random.default_rng(0).permutation(len(frame))[::-1]):
        return Reach.ORDERED
    # The extremes are on opposite sides of any summary of a column.
    ranks = (pd.factorize(frame[name], sort=True)[0] for name in expression.variables)
    extremes = [row for rank in ranks for row in (rank.argmin(), rank.argmax())]
    return Reach.POOLED if any(differs(np.array([row])) for row in extremes) else Reach.ROW


def _same(one: np.ndarray, other: np.ndarray) -> bool:
    if one.shape != other.shape or not np.array_equal(known := ~pd.isna(one), ~pd.isna(other)):
        return False
    one, other = one[known], other[known]
    if "f" not in (one.dtype.kind, other.dtype.kind):
        return np.array_equal(one, other)
    one, other = one.astype(float), other.astype(float)
    size = np.abs(other[np.isfinite(other)]).max(initial=0)
    return np.allclose(one, other, rtol=1e-9, atol=1e-9 * size)
