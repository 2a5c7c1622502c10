"""Average marginal effects."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from jax import Array

from jaxglm._calculus import with_curvature
from jaxglm._elementwise import on_host
from jaxglm._links import Link
from jaxglm._model.matrix import dense, difference
from jaxglm._model.sample import Sample
from jaxglm._model.state import State

Effect = tuple[str, float, np.ndarray]  # its name, its value, and its gradient in the coefficients


def inverse_with_slopes(link: Link, eta: Array) -> tuple[Array, Array, Array]:
    return with_curvature(link.inverse, eta)


def variables(sample: Sample) -> pd.DataFrame:
    """The predictors as the user knows them, on the rows used."""
    if sample.formula is None or sample.frame is None:
        return pd.DataFrame(dense(sample.X), columns=sample.names[sample.intercept :])
    return sample.frame


def levels_of(sample: Sample, name: str, column: pd.Series) -> list[object] | None:
    """The values of a variable that acts as a factor; None for a numeric one."""
    declared = re.compile(rf"C\(\s*`?{re.escape(name)}`?\s*[,)]")
    factors = [] if sample.formula is None else sample.formula.levels
    if column.dtype.kind in "iuf" and not any(map(declared.match, factors)):
        return None
    return list(pd.factorize(column, sort=True)[1])


def effects(state: State) -> Iterator[Effect]:
    sample, coef, link = state.sample, state.fit.coef, state.fit.link
    frame, formula = variables(sample), sample.formula
    share = sample.repeats * (1 if sample.data.trials is None else sample.data.trials)
    share = share / share.sum()

    def with_value(name: str, values: object) -> Any:
        changed = frame.copy(deep=False)
        changed[name] = values
        return sample.encode(changed)

    def average(name: str, level: object) -> tuple[float, np.ndarray]:
        X = with_value(name, pd.Series([level], dtype=frame[name].dtype).repeat(len(frame)).array)
        mean, slope, _ = on_host(
            inverse_with_slopes, link, sample.predictor(X, coef) + sample.offset
        )
        return share @ mean, sample.transposed_times(X, share * slope)

    _, slope, curvature = on_host(inverse_with_slopes, link, state.eta)
    for name, column in frame.items():
        name = str(name)
        uses = (
            [name] if formula is None else [e for e, used in formula.uses.items() if name in used]
        )
        if all(expression.startswith("offset(") for expression in uses):
            continue
        if (levels := levels_of(sample, name, column)) is not None:
            base, base_gradient = average(name, levels[0])
            for level in levels[1:]:
                mean, gradient = average(name, level)
                yield f"{name}[T.{level}]", mean - base, gradient - base_gradient
            continue
        stepwise = formula is not None and any(e in formula.levels or _STEP.search(e) for e in uses)
        if stepwise:  # a step has no derivative
            yield name, np.nan, coef * np.nan
            continue
        # The columns are differentiated numerically, since a formula may call any function. The
        # steps stay within the data, where splines and logarithms are defined.
        x = column.to_numpy(float)
        step = 1e-5 * (np.minimum(x.std(), np.abs(x)) if x.min() > 0 or x.max() < 0 else x.std())
        down, up = np.maximum(x - step, x.min()), np.minimum(x + step, x.max())
        change = difference(with_value(name, up), with_value(name, down))
        with np.errstate(invalid="ignore", divide="ignore"):
            weight = share / (up - down)
            rise = change @ coef[sample.intercept :]
            direct = np.append([0.0] * sample.intercept, (weight * slope) @ change)
            gradient = direct + sample.transposed_times(sample.X, weight * curvature * rise)
            yield name, float(weight * slope @ rise), gradient


_STEP = re.compile(r"[<>]|[=!]=|//|floor|ceil|round")
