"""What all plots share."""

from typing import Any

lazy import matplotlib.pyplot as plt


def pyplot() -> Any:
    try:
        return plt
    except ImportError:
        raise ImportError("Plots need matplotlib: pip install matplotlib") from None


def axes(ax: Any) -> Any:
    return pyplot().subplots(figsize=(6, 4), layout="constrained")[1] if ax is None else ax


def literal(text: object) -> str:
    """A user's text, which matplotlib must not read as mathematics."""
    return str(text).replace("$", r"\$")
