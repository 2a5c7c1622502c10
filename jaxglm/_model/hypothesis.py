"""Reading a linear hypothesis about the coefficients."""

import ast
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from formulaic.errors import FormulaicError
from formulaic.utils.constraints import LinearConstraints


def constraints(hypothesis: Any, names: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """The matrix L and the vector c of a hypothesis L coef = c."""
    if isinstance(hypothesis, list) and hypothesis and all(isinstance(h, str) for h in hypothesis):
        hypothesis = ", ".join(hypothesis)
    try:
        if isinstance(hypothesis, str):
            # formulaic's parser reads a = b = 0 as one equation, and refuses a = -1.
            rows = np.array(list(_equations(hypothesis, names)))
            matrix, target = rows[:, :-1], -rows[:, -1]
        else:
            parsed = LinearConstraints.from_spec(hypothesis, list(names))
            matrix = np.asarray(parsed.constraint_matrix, float)
            target = np.asarray(parsed.constraint_values, float)
    except FormulaicError, LookupError, ValueError, RuntimeError, SyntaxError:
        raise ValueError(
            f"Cannot read {hypothesis!r} as linear equations in the coefficients, which are "
            f"{', '.join(map(_written, names[:30]))}{', ...' * (len(names) > 30)}."
        ) from None
    if np.linalg.matrix_rank(matrix) < len(matrix):
        raise ValueError(f"The equations in {hypothesis!r} are not independent.")
    return matrix, target


def _written(name: str) -> str:
    """A name that is a number needs backticks, lest the 0 of "a = 0" be taken for it."""
    return f"`{name}`" if re.fullmatch(r"-?[\d.]+", name) else name


def _equations(text: str, names: Sequence[str]) -> Iterator[np.ndarray]:
    """(q + 1,) each: the multipliers and the constant of a sum that is held to be zero."""
    # Names such as C(a)[T.<1] or a:b are no expressions, so they are swapped for plain ones.
    aliases = {_written(name): f"_{j}_" for j, name in enumerate(names)}
    pattern = "|".join(map(re.escape, sorted(aliases, key=len, reverse=True)))
    text = re.sub(rf"`?(?<![\w.])({pattern})(?![\w.\[(:])`?", lambda m: aliases[m[1]], text)
    places = {alias: j for j, alias in enumerate(aliases.values())}
    tree = ast.parse(re.sub("==?", "==", " ".join(text.split())), mode="eval").body
    for part in tree.elts if isinstance(tree, ast.Tuple) else [tree]:
        sides = [part, ast.Constant(0)]
        if isinstance(part, ast.Compare) and all(isinstance(x, ast.Eq) for x in part.ops):
            sides = [part.left, *part.comparators]
        for left, right in itertools.pairwise(_linear(side, places) for side in sides):
            if np.array_equal(left[:-1], right[:-1]):
                raise ValueError("No coefficient is left.")
            yield left - right


def _linear(node: ast.expr, places: dict[str, int]) -> np.ndarray:
    """(q + 1,) The multiplier of each coefficient in an expression, and then its constant."""
    positions = np.arange(len(places) + 1)
    match node:
        case ast.Name(alias):
            return 1.0 * (positions == places[alias])
        case ast.Constant(int(value) | float(value)):
            return float(value) * (positions == len(places))
        case ast.UnaryOp(ast.UAdd() | ast.USub() as sign, operand):
            return _linear(operand, places) * (-1 if isinstance(sign, ast.USub) else 1)
        case ast.BinOp(left, operator, right):
            a, b = _linear(left, places), _linear(right, places)
            match operator:
                case ast.Add():
                    return a + b
                case ast.Sub():
                    return a - b
                case ast.Mult() if not a[:-1].any():
                    return a[-1] * b
                case ast.Mult() if not b[:-1].any():
                    return a * b[-1]
                case ast.Div() if b[-1] and not b[:-1].any():
                    return a / b[-1]
    raise ValueError("It is not linear.")
