"""What people write in formulas, above all if they come from R, and what to make of it."""

import re
from typing import Any

import numpy as np

_QUOTED = r"""`[^`]*`|'[^']*'|"[^"]*\""""
_CALL = re.compile(r"([\w.]+)\([^()]*\)|\{[^{}]*\}")

_HINTS = frozendict(
    {
        r"\b(as\.)?(factor|ordered|character)\(": "For a factor, write C(g).",
        r"\bas\.(numeric|integer)\(": "To convert a column, write I(x.astype(float)).",
        r"\brelevel\(": "For another reference level, write C(g, contr.treatment('b')).",
        r"\b(ns|s|rcs)\(": "For a natural spline, write cr(x, df=4, constraints='center').",
        r"::": "Leave out the name of the package.",
        r"\$": "Name the columns alone, without the table.",
        r"\([^()]*[^()|]\|[^()|]*\)": "Random effects are not fitted. Try C(g) or cluster errors.",
        r"%in%": "To test for membership, write I(g.isin(['a', 'b'])).",
        r"&|\|\||!(?!=)": "Write logic as I((x > 1) & ~(z < 2)), with | for or.",
        r"\bcut\(": "For bins, write C(np.digitize(x, [10, 20])).",
        r"\binteraction\(": "For an interaction, write a:b.",
        r"\b(mean|sd)\(": "To standardize, write center(x) or scale(x).",
        r"\b(min|max)\(": "For a cap or a floor, write pmin(x, 10) or pmax(x, 0).",
        r"^[^~(]*[<>=/][^~]*~": "Put a computed response in I(), as in I(y > 0).",
    }
)


def _log(x: Any, base: Any = None) -> Any:
    """NumPy's would take the base as the place for its result."""
    return np.log(x) if base is None else np.log(x) / np.log(base)


def _cbind(*columns: Any) -> np.ndarray:
    return np.column_stack(columns)


# What a formula may use besides formulaic's transforms.
NAMES = frozendict(
    {
        "offset": np.asarray,
        "cbind": _cbind,
        "log": _log,
        "ifelse": np.where,
        "pmin": np.minimum,
        "pmax": np.maximum,
        "TRUE": True,
        "FALSE": False,
    }
) | {name: getattr(np, name) for name in ("sqrt", "log1p", "expm1", "sin", "cos")}


def with_powers(text: str) -> str:
    """With ** for ^, which inside a call would be Python's exclusive or."""
    return re.sub(rf"({_QUOTED})|\^", lambda match: match[1] or "**", text)


def has_dot(text: str) -> bool:
    """Whether the formula has the dot that stands for all other columns."""
    return bool(re.search(r"(?<![\w.)\]])\.(?![\w.])", re.sub(_QUOTED, "_", text)))


def treats_missing(expression: str) -> bool:
    functions = r"fillna|[bf]fill|interpolate|(is|not)(na|null)|isnan|nan_to_num"
    return bool(re.search(rf"\b({functions})\(", expression))


def hint(text: str) -> str:
    """Advice to append to an error about this formula."""
    plain = re.sub(_QUOTED, "_", text)
    return next((f" {advice}" for habit, advice in _HINTS.items() if re.search(habit, plain)), "")


def check_operators(text: str) -> None:
    """Refuse what the formula language would read, but not as it was meant."""
    outer = re.sub(_QUOTED, "x", with_powers(text))
    while (fewer := _CALL.sub(lambda call: f"{call[1]}_call", outer)) != outer:
        outer = fewer
    if re.search(r"\w\s*\*\*", outer):
        raise ValueError(
            f"In {text!r}, a power of one term is that term again. For a square, write I(x**2)."
        )
    if re.search(r"[-:*/]\s*offset_call|\boffset_call\s*[:*/]", outer):
        raise ValueError(
            f"In {text!r}, offset() must be a term that is added by itself. Put any arithmetic "
            "inside it, as in offset(-x)."
        )
