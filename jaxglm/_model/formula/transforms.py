"""The transforms that learn from the training rows: centres, orthogonal polynomials and splines.

formulaic computes their columns. What they learn is worked out here, as if each row were repeated
by its entry in `_weights`, and is kept in `_state`. With `_slope`, each gives the derivative of
its columns instead.
"""

import functools
import warnings
from typing import Any

import numpy as np
from formulaic.transforms import TRANSFORMS
lazy from scipy.interpolate import BSpline, CubicSpline

from jaxglm._status import FitWarning


def _known(x: Any, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The values to learn from, and their weights."""
    x = np.asarray(x, float)
    if x.ndim != 1:
        raise ValueError(f"It takes one column, not values of shape {x.shape}.")
    used = np.isfinite(x) & (weights > 0)
    if not used.any():
        raise ValueError("It has no finite value.")
    return x[used], weights[used]


def scale(
    data: Any,
    center: Any = True,
    scale: Any = True,
    ddof: float = 1,
    *,
    _state: dict[str, Any],
    _weights: np.ndarray,
    _slope: bool = False,
) -> np.ndarray:
    """`center` and `scale` may be the numbers to use."""
    data = (
        np.column_stack(list(data.values())) if isinstance(data, dict) else np.asarray(data, float)
    )

    def learned(column: np.ndarray) -> tuple[float, float]:
        x, weights = _known(column, _weights)
        mean = np.average(x, weights=weights) if center is True else float(center)
        count = np.ceil(weights).sum()
        variance = np.average((x - mean) ** 2, weights=weights) * count / (count - ddof)
        return mean, np.sqrt(variance) if scale is True else float(scale or 1)

    if not _state:
        _state["center"], _state["scale"] = np.apply_along_axis(learned, 0, data)
    return (np.ones_like(data) if _slope else data - _state["center"]) / _state["scale"]


def center(data: Any, **memory: Any) -> np.ndarray:
    return scale(data, scale=False, **memory)


def standardize(
    x: Any, center: Any = True, rescale: Any = True, ddof: float = 0, **memory: Any
) -> np.ndarray:
    return scale(x, center, rescale, ddof, **memory)


def poly(
    x: Any,
    degree: int = 1,
    raw: bool = False,
    *,
    _state: dict[str, Any],
    _weights: np.ndarray,
    _slope: bool = False,
) -> Any:
    """By the three-term recurrence of orthogonal polynomials."""
    x = np.asarray(x, float)
    if not (raw or _state):
        known, weights = _known(x, _weights)
        if degree >= len(np.unique(known)):
            raise ValueError("The degree must be less than the number of distinct values.")
        alpha, norms = _state["alpha"], _state["norms2"] = {}, {}
        before, current = 0 * known, 0 * known + 1
        for k in range(degree + 1):
            norms[k] = weights @ current**2
            alpha[k] = weights @ (known * current**2) / norms[k]
            beta = norms[k] / norms[k - 1] if k else 0
            before, current = current, (known - alpha[k]) * current - beta * before
    if not _slope:
        return TRANSFORMS["poly"](x, degree, raw, _state=_state)
    if raw:
        return np.column_stack([k * x ** (k - 1) for k in range(1, degree + 1)])
    alpha, norms = _state["alpha"], _state["norms2"]
    values, slopes = [0 * x, 0 * x + 1], [0 * x, 0 * x]
    for k in range(degree):
        beta = norms[k] / norms[k - 1] if k else 0
        slopes.append(values[-1] + (x - alpha[k]) * slopes[-1] - beta * slopes[-2])
        values.append((x - alpha[k]) * values[-1] - beta * values[-2])
    return np.column_stack(slopes[2:]) / np.sqrt([norms[k + 1] for k in range(degree)])


def _quantiles(x: np.ndarray, weights: np.ndarray, count: int) -> np.ndarray:
    """NumPy's and R's default quantiles of the repeated values, at `count` equal steps."""
    order = np.argsort(x)
    ends = np.cumsum(np.ceil(weights[order]))
    ranks = np.linspace(0, ends[-1] - 1, count + 2)[1:-1]
    below, above = (x[order][np.searchsorted(ends, f(ranks), "right")] for f in (np.floor, np.ceil))
    return below + ranks % 1 * (above - below)


def bs(
    x: Any,
    df: int | None = None,
    knots: Any = None,
    degree: int = 3,
    include_intercept: bool = False,
    lower_bound: float | None = None,
    upper_bound: float | None = None,
    extrapolation: str | None = None,
    *,
    _state: dict[str, Any],
    _weights: np.ndarray,
    _slope: bool = False,
) -> Any:
    """B-splines. As in R, the outer pieces go on beyond the range, with a warning."""
    x = np.asarray(x, float)
    if not _state:
        known, weights = _known(x, _weights)
        lower = _state["lower_bound"] = known.min() if lower_bound is None else lower_bound
        upper = _state["upper_bound"] = known.max() if upper_bound is None else upper_bound
        if df and knots is None and (count := df - degree - include_intercept) >= 0:
            inside = (lower <= known) & (known <= upper)
            df, knots = None, _quantiles(known[inside], weights[inside], count)
    lower, upper = _state["lower_bound"], _state["upper_bound"]
    outside = (x < lower) | (x > upper)
    if _slope:
        size = len(_state["knots"]) - degree - 1
        slopes = BSpline(_state["knots"], np.eye(size), degree)(x, nu=1)
        slopes[outside & (extrapolation in ("clip", "zero"))] = 0
        return slopes[:, int(not include_intercept) :]
    if extrapolation is None and (beyond := np.sum(outside & (_weights > 0))):
        warnings.warn(
            f"{beyond} of these rows lie outside the range of a bs() term, {lower:g} to {upper:g}. "
            "Its outer polynomials are continued there, which the data may not support.",
            FitWarning,
            stacklevel=2,
        )
    knots = None if knots is None else np.sort(np.atleast_1d(knots))
    return TRANSFORMS["bs"](
        x,
        df,
        knots,
        degree,
        include_intercept,
        extrapolation=extrapolation or "extend",
        _state=_state,
    )


def _cubic(
    name: str,
    x: Any,
    *arguments: Any,
    _state: dict[str, Any],
    _weights: np.ndarray,
    _slope: bool = False,
    **options: Any,
) -> Any:
    """A natural or a cyclic cubic spline. Its knots depend on the distinct values alone."""
    x = np.asarray(x, float)

    def columns(x: np.ndarray, state: dict[str, Any]) -> Any:
        return TRANSFORMS[name](x, *arguments, _state=state, **options)

    def matrix(x: np.ndarray, state: dict[str, Any]) -> np.ndarray:
        return np.column_stack(list(columns(x, state).values()))

    if not _state:
        known, weights = _known(x, _weights)
        columns(known, _state)
        if isinstance(options.get("constraints"), str):  # which centres the columns
            free = matrix(known, _state | {"constraints": None})
            _state["constraints"] = np.average(free, 0, weights)[None]
    if not _slope:
        return columns(x, _state)
    knots = np.array(_state["knots"])
    spline = CubicSpline(
        knots, matrix(knots, _state), bc_type="periodic" if _state["cyclic"] else "natural"
    )
    slopes = spline(x if _state["cyclic"] else x.clip(knots[0], knots[-1]), 1)
    slopes[
        ((x < knots[0]) | (x > knots[-1])) & (options.get("extrapolation") in ("clip", "zero"))
    ] = 0
    return slopes


NAMES: frozendict[str, Any] = frozendict(
    center=center, scale=scale, standardize=standardize, poly=poly, bs=bs
) | {name: functools.partial(_cubic, name) for name in ("cr", "cs", "cc")}
