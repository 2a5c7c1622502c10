"""The derivative of an expression in one of its variables, by the chain rule on its syntax tree."""

import ast
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from jaxglm._elementwise import on_host
from jaxglm._model.formula import functions
from jaxglm._model.formula.expression import Expression, learns
from jaxglm._model.formula.values import as_array

_STEPS = 1e-3 * 8.0 ** -np.arange(11)  # relative to a value; for functions that only run
_AGREEMENT = 1e-4  # between the two best difference quotients, or the derivative does not exist

# The same functions in JAX, which differentiates them.
_IN_JAX: frozendict[Any, Callable[..., Any]] = frozendict(
    {
        ast.Add: jnp.add,
        ast.Sub: jnp.subtract,
        ast.Mult: jnp.multiply,
        ast.Div: jnp.divide,
        ast.FloorDiv: jnp.floor_divide,
        ast.Mod: jnp.mod,
        ast.Pow: jnp.power,
        ast.USub: jnp.negative,
        ast.UAdd: jnp.positive,
        abs: jnp.abs,
        np.clip: jnp.clip,
        functions.exp10: lambda x: 10.0**x,
        functions.log: lambda x, base=np.e: jnp.log(x) / jnp.log(base),
    }
)
_ROUNDING = (np.round, round, "round")


def slope(
    expression: Expression, frame: pd.DataFrame, variable: str, node: Any = None
) -> np.ndarray | None:
    """(n,) or (n, c), like the values; None if the variable enters through steps alone."""
    node = node or expression.tree
    if variable not in expression.reads(node):
        return None
    if node in expression.mentions:
        return frame[variable].notna().to_numpy(float)
    callee = expression.callee(node)
    if callee in _ROUNDING or as_array(expression.evaluate(frame, node=node)).dtype.kind != "f":
        return None

    def value(part: Any) -> np.ndarray:
        return as_array(functions.real(expression.evaluate(frame, node=part)))

    parts = _operands(node, callee)
    read = [part for part in parts if variable in expression.reads(part)]
    if not read or any(isinstance(x, ast.Starred) or value(x).shape != (len(frame),) for x in read):
        # It passes through a matrix or a loop, whose parts do not line up with the rows.
        def whole(x: np.ndarray) -> np.ndarray:
            moved = frame.copy(deep=False)
            moved[variable] = x
            return as_array(expression.evaluate(moved, node=node))

        return _numerically(whole, frame[variable].to_numpy(float))
    slopes = [slope(expression, frame, variable, part) for part in parts]
    if all(each is None for each in slopes):
        return None
    plain = not getattr(node, "keywords", None)
    if callee in (functions.identity, "astype"):
        return slopes[0]
    if callee in (functions.ifelse, np.where) and plain and len(parts) == 3:
        return np.where(value(parts[0]), *(0.0 if x is None else x for x in slopes[1:]))
    if learns(callee) and slopes[0] is not None and node.args:
        memory = {
            "_state": expression.states[node],
            "_weights": np.ones(len(frame)),
            "_slope": True,
        }
        arguments = [expression.evaluate(frame, node=part) for part in node.args]
        options = {x.arg: expression.evaluate(frame, node=x.value) for x in node.keywords}
        return (callee(*arguments, **options, **memory).T * slopes[0].T).T
    if plain and (
        twin := _in_jax(callee if isinstance(node, ast.Call) else type(getattr(node, "op", node)))
    ):
        values = [value(part) for part in parts]
        if all(x.dtype.kind == "f" for x in values):
            return on_host(_differential(twin), values, slopes)

    def partial(part: Any) -> np.ndarray:
        def moved(x: np.ndarray) -> np.ndarray:
            given = {part: pd.Series(x) if x.ndim == 1 else x}
            return as_array(expression.evaluate(frame, node=node, given=given)).astype(float)

        return _numerically(moved, value(part))

    return sum(
        np.where(each.T == 0, 0, partial(part).T * each.T).T
        for part, each in zip(parts, slopes, strict=True)
        if each is not None
    )  # type: ignore[return-value]


def _operands(node: ast.AST, callee: Any) -> list[ast.expr]:
    """The arguments of a call or an operator; none for anything else."""
    match node:
        case ast.Call(function, arguments, keywords):
            receiver = [function.value] if isinstance(callee, str) else []  # type: ignore[attr-defined]
            return [*receiver, *arguments, *(keyword.value for keyword in keywords)]
        case ast.BinOp(left, _, right):
            return [left, right]
        case ast.UnaryOp(_, operand):
            return [operand]
    return []


def _in_jax(function: Any) -> Callable[..., Any] | None:
    if isinstance(function, np.ufunc) and function is vars(np).get(name := function.__name__):
        return getattr(jnp, name, None)
    return next((twin for own, twin in _IN_JAX.items() if own is function), None)


@functools.cache
def _differential(f: Callable[..., Any]) -> Callable[..., Any]:
    """From the arguments of `f` and their slopes, None for a constant, to its own slope."""

    def differential(values: list[Any], slopes: list[Any]) -> Any:
        def term(i: int) -> Any:
            change = jax.jvp(
                lambda x: f(*values[:i], x, *values[i + 1 :]), (values[i],), (slopes[i],)
            )
            return jnp.where(slopes[i] == 0, 0, change[1])

        return sum(term(i) for i, each in enumerate(slopes) if each is not None)

    return differential


def _numerically(f: Callable[[np.ndarray], np.ndarray], x: np.ndarray) -> np.ndarray:
    """For a function of the user's, whose domain may end where the data do."""
    try:
        slopes = _differences(f, x, -np.inf, np.inf)
    except ValueError:
        slopes = f(x) * np.nan
    slopes = np.where(np.isnan(x.T), 0, slopes.T).T
    if np.isnan(slopes).any():
        slopes = np.where(np.isnan(slopes), _differences(f, x, np.nanmin(x), np.nanmax(x)), slopes)
    return slopes


def _differences(
    f: Callable[[np.ndarray], np.ndarray], x: np.ndarray, lowest: float, highest: float
) -> np.ndarray:
    """Central differences within a range, with the best step for each row."""
    sizes = np.abs(x[np.isfinite(x) & (x != 0)])
    unit, centre = np.abs(x) + (np.median(sizes) if len(sizes) else 1), f(x).T
    level = np.abs(centre) + np.nanmedian(np.abs(centre), axis=-1, keepdims=True)
    best, least, before = np.full(centre.shape, np.nan), np.full(centre.shape, np.inf), np.nan
    with np.errstate(all="ignore"):
        for step in _STEPS:
            up, down = np.minimum(x + step * unit, highest), np.maximum(x - step * unit, lowest)
            quotient = (f(up) - f(down)).T / (up - down).T
            error = np.abs(quotient - before) + np.finfo(float).eps * level / (up - down).T
            best, least = np.where(error < least, quotient, best), np.fmin(error, least)
            before = quotient
        return np.where(least <= _AGREEMENT * (np.abs(best) + level / unit.T), best, np.nan).T
