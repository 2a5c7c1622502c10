"""Pictures of a fitted model."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from jaxglm._model.residuals import has_distribution, residuals
from jaxglm._model.sample import Sample
from jaxglm._model.state import State
from jaxglm._plotting import axes, literal, pyplot

_MOST_POINTS = 5000
_GUIDE: frozendict[str, Any] = frozendict({"color": "0.5", "linewidth": 0.8, "linestyle": "--"})


def _scatter(ax: Any, x: np.ndarray, y: np.ndarray) -> None:
    many = len(x) > _MOST_POINTS
    ax.plot(x, y, ".", markersize=2 if many else 6, alpha=0.2 if many else 0.5, rasterized=many)


def _trend(ax: Any, x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> None:
    """Averages within bins of equal count."""
    order = np.argsort(x)
    bins = np.array_split(order[np.isfinite(y[order])], int(np.clip(np.sqrt(len(x)) / 2, 2, 20)))
    points = [[np.average(v[at], weights=weights[at]) for v in (x, y)] for at in bins if len(at)]
    ax.plot(*np.transpose(points), color="C3")


def diagnostics(state: State, cooks_distance: np.ndarray) -> Any:
    figure, ((fitted, normal), (spread, leverage)) = pyplot().subplots(
        2, 2, figsize=(9, 7), layout="constrained"
    )
    mean, repeats, pearson = state.rows.mean, state.sample.repeats, residuals(state, "pearson")
    with np.errstate(divide="ignore", invalid="ignore"):
        scale = np.where(state.hat < 1, np.sqrt(state.fit.dispersion * (1 - state.hat)), np.nan)

    _scatter(fitted, mean, pearson)
    _trend(fitted, mean, pearson, repeats)
    fitted.axhline(0, **_GUIDE)
    fitted.set(title="Residuals against fitted", xlabel="Fitted mean", ylabel="Pearson residual")

    kind = "quantile" if has_distribution(state) else "deviance"
    values = residuals(state, kind) / (1 if kind == "quantile" else scale)
    order = np.argsort(values)[: np.sum(~np.isnan(values))]
    ranks = np.cumsum(repeats[order]) - repeats[order] / 2
    _scatter(normal, special.ndtri(ranks / repeats[order].sum()), values[order])
    normal.axline((0, 0), slope=1, **_GUIDE)
    normal.set(title="Normal Q-Q", xlabel="Normal quantile", ylabel=f"{kind.title()} residual")

    size = np.sqrt(np.abs(pearson / scale))
    _scatter(spread, mean, size)
    _trend(spread, mean, size, repeats)
    spread.set(title="Scale-location", xlabel="Fitted mean", ylabel="√|standardized residual|")

    _scatter(leverage, state.hat, pearson / scale)
    leverage.axhline(0, **_GUIDE)
    for row in np.argsort(-np.nan_to_num(cooks_distance))[:3]:
        label, point = literal(state.sample.labels[row]), (state.hat[row], (pearson / scale)[row])
        leverage.annotate(label, point, (-4, 4), textcoords="offset points", ha="right", fontsize=8)
    leverage.margins(y=0.1)
    leverage.set(
        title="Leverage, with the most influential rows",
        xlabel="Leverage",
        ylabel="Standardized residual",
    )
    return figure


def _levels(sample: Sample, name: str) -> list[object] | None:
    """Those of a factor, or of a number that is used as a condition and so has none between."""
    expressions = sample.formula.expressions.values() if sample.formula else []
    if any(name in expression.conditions() for expression in expressions):
        return list(pd.factorize(sample.variables[name], sort=True)[1])
    return sample.levels_of(name)


def _typical(sample: Sample, name: str, column: pd.Series) -> Any:
    """A variable's mean or its commonest level, among the observations."""
    known = column.notna().to_numpy()
    column, repeats = column[known], sample.repeats[known]
    if (levels := _levels(sample, name)) is None:
        return np.average(column, weights=repeats)
    return levels[np.bincount(pd.factorize(column, sort=True)[0], repeats).argmax()]


def curve(
    state: State,
    name: str,
    at: Mapping[str, Any],
    band: Callable[[Any, Any], pd.DataFrame],
    ax: Any,
) -> Any:
    """`band(X, offset)` gives the fitted mean with its limits."""
    sample, frame = state.sample, state.sample.variables
    for wanted in (name, *at):
        if wanted not in frame:
            raise ValueError(f"{wanted!r} is not a variable of the model: {', '.join(frame)}.")
    levels = _levels(sample, name)
    x = frame[name]
    grid = pd.DataFrame({name: np.linspace(x.min(), x.max(), 200) if levels is None else levels})
    for other, column in frame.drop(columns=name).items():
        grid[other] = at[str(other)] if other in at else _typical(sample, str(other), column)
    # The points are moved to the same offset as the curve, where the link allows that.
    rate = sample.data.offset is not None and state.fit.link.name == "log"
    observed = state.y * np.exp(-sample.offset) if rate else state.y
    offset = 0.0 if rate else np.sum(sample.offset * sample.repeats) / sample.repeats.sum()
    fitted = band(sample.encode(grid[list(frame)]), offset)

    ax = axes(ax)
    if levels is None:
        _scatter(ax, x.to_numpy(float), observed)
        ax.plot(grid[name], fitted["estimate"], color="C3")
        ax.fill_between(grid[name], fitted["lower"], fitted["upper"], color="C3", alpha=0.2, lw=0)
    else:
        jitter = np.random.default_rng(0).uniform(-0.15, 0.15, len(x))
        _scatter(ax, pd.Index(levels).get_indexer(pd.Index(x)) + jitter, observed)
        ax.vlines(range(len(levels)), fitted["lower"], fitted["upper"], color="C3", zorder=3)
        ax.plot(fitted["estimate"].to_numpy(), "o", color="C3")
        ax.set_xticks(range(len(levels)), list(map(literal, levels)))
    per = " per unit of exposure" if rate else "" if sample.data.trials is None else " (proportion)"
    ax.set(xlabel=literal(name), ylabel=literal(sample.response) + per)
    return ax
