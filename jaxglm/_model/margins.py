"""Average marginal effects.

Changing a variable changes only the columns of the terms that use it, so only those are encoded.
"""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxglm._model.formula import Term
from jaxglm._model.matrix import dense, difference
from jaxglm._model.prediction import means
from jaxglm._model.state import State

_STEP = re.compile(r"[<>]|[=!]=|//|floor|ceil|round")


class Effect(NamedTuple):
    name: str
    estimate: float
    gradient: np.ndarray  # (q,) in the coefficients


class _Variable(NamedTuple):
    name: str
    terms: list[Term]  # that use it
    alone: bool  # whether those use no other variable

    @property
    def columns(self) -> list[int]:
        return [column for term in self.terms for column in term.columns]


class Margins:
    """The effects of a model's variables on its average mean, with any offset held fixed."""

    def __init__(self, state: State) -> None:
        self.sample, self.fit, self.eta = state.sample, state.fit, state.eta
        trials = self.sample.data.trials
        share = self.sample.repeats * (1 if trials is None else trials)
        self.share = share / share.sum()
        _, slope, curvature = means(self.fit.link, self.eta)
        self.slope, self.curvature = self.share * slope, self.share * curvature
        self.bend = self.sample.transposed_times(self.sample.X, self.curvature)

    def __iter__(self) -> Iterator[Effect]:
        for variable in self._variables():
            unknown = self.fit.aliased[variable.columns].all()
            for name, estimate, gradient in self._effects(variable):
                blank = np.nan if unknown else 0
                yield Effect(name, estimate + blank, gradient + blank)

    def _variables(self) -> list[_Variable]:
        formula, terms = self.sample.formula, self.sample.terms
        if formula is None:
            return [_Variable(term.name, [term], True) for term in terms]
        reads = {t.name: {name for x in t.factors for name in formula.uses[x]} for t in terms}
        users = {name: [t for t in terms if name in reads[t.name]] for name in formula.variables}
        return [
            _Variable(name, some, all(len(reads[term.name]) == 1 for term in some))
            for name, some in users.items()
            if some
        ]

    def _effects(self, variable: _Variable) -> list[Effect]:
        name, formula = variable.name, self.sample.formula
        if formula is None:
            return [self._linear(variable)]
        if (levels := self.sample.levels_of(name)) is not None:
            return self._contrasts(variable, levels)
        uses = {x for term in variable.terms for x in term.factors if name in formula.uses[x]}
        if [term.name for term in variable.terms] == [name]:
            return [self._linear(variable)]
        if any(x in formula.levels or _STEP.search(x) for x in uses):  # a step has no derivative
            return [Effect(name, np.nan, self.fit.coef * np.nan)]
        return [self._derivative(variable)]

    def _encoded(self, variable: _Variable, values: Any, rows: Any = slice(None)) -> Any:
        """The variable's columns, with other values in some rows."""
        changed = self.sample.variables.iloc[rows].copy(deep=False)
        changed[variable.name] = values
        return self.sample.encode(changed.reset_index(drop=True), variable.terms)

    def _linear(self, variable: _Variable) -> Effect:
        """For a number that is a column itself, and enters no other."""
        (column,) = variable.columns
        coef, slope = self.fit.coef[column], self.slope.sum()
        gradient = coef * self.bend
        gradient[column] += slope
        return Effect(variable.name, coef * slope, gradient)

    def _derivative(self, variable: _Variable) -> Effect:
        # The columns are differentiated numerically, since a formula may call any function. The
        # steps stay within the data, where splines and logarithms are defined.
        x = self.sample.variables[variable.name].to_numpy(float)
        step = 1e-5 * (np.minimum(x.std(), np.abs(x)) if x.min() > 0 or x.max() < 0 else x.std())
        down, up = np.maximum(x - step, x.min()), np.minimum(x + step, x.max())
        change = difference(self._encoded(variable, up), self._encoded(variable, down))
        with np.errstate(invalid="ignore", divide="ignore"):
            rate = change @ self.fit.coef[variable.columns] / (up - down)
            gradient = self.sample.transposed_times(self.sample.X, self.curvature * rate)
            gradient[variable.columns] += (self.slope / (up - down)) @ change
        return Effect(variable.name, self.slope @ rate, gradient)

    def _contrasts(self, variable: _Variable, levels: Any) -> list[Effect]:
        """From the first level to each other one."""
        sample, columns, n = self.sample, variable.columns, len(self.eta)
        values = pd.Series(levels, dtype=sample.variables[variable.name].dtype).array
        if variable.alone:  # then every row at a level is the same, and one stands for all
            table = dense(self._encoded(variable, values, np.zeros(len(levels), int)))
            at_levels: Any = table[:, None]
        else:
            at_levels = (self._encoded(variable, values[np.full(n, i)]) for i in range(len(levels)))
        own = np.zeros(len(self.fit.coef))
        own[columns] = self.fit.coef[columns]
        rest = self.eta - sample.predictor(sample.X, own)

        def average(encoded: Any) -> tuple[float, np.ndarray]:
            mean, slope, _ = means(self.fit.link, rest + encoded @ own[columns])
            pull = self.share * slope
            gradient = sample.transposed_times(sample.X, pull)
            gradient[columns] = (pull.sum(keepdims=True) if variable.alone else pull) @ encoded
            return self.share @ mean, gradient

        (base, base_gradient), *others = map(average, at_levels)
        return [
            Effect(f"{variable.name}[T.{level}]", mean - base, gradient - base_gradient)
            for level, (mean, gradient) in zip(levels[1:], others, strict=True)
        ]
