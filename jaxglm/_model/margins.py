"""Average marginal effects.

Changing a variable changes only the columns of the terms that use it, so only those are encoded.
"""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxglm._model.estimability import diverging, moved
from jaxglm._model.formula.encoding import Formula, Term
from jaxglm._model.formula.slopes import slope
from jaxglm._model.matrix import dense
from jaxglm._model.prediction import means
from jaxglm._model.state import State
from jaxglm._model.table import Table
from jaxglm._nll import density_weight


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
        # A binomial row stands for its trials, whether they came as `trials` or as `weights`.
        family = state.likelihood.family
        trials = density_weight(family, self.sample.data) if family.takes_trials else 1
        share = self.sample.repeats * trials
        self.share = share / share.sum()
        _, first, second = means(self.fit.link, self.eta)
        self.slope, self.curvature = self.share * first, self.share * second
        self.bend = self.sample.transposed_times(self.sample.X, self.curvature)

    def effects(self) -> tuple[list[str], np.ndarray, np.ndarray]:
        """The names of m effects, their estimates, and their `(m, q)` gradients."""
        fit, variables = self.fit, self._variables()
        with np.errstate(invalid="ignore"):
            found = [(variable, each) for variable in variables for each in self._effects(variable)]
        gradients = np.reshape([effect.gradient for _, effect in found], (-1, len(fit.coef)))
        gradients = np.where(np.isfinite(gradients).all(axis=1, keepdims=True), gradients, np.nan)
        unknown = diverging(gradients, fit)
        # A variable that only repeats others is out of the model, as in the table of coefficients.
        repeating = [variable for variable in variables if fit.aliased[variable.columns].all()]
        unknown |= np.array([variable in repeating for variable, _ in found], bool)
        aliased = fit.aliased.copy()
        aliased[[column for variable in repeating for column in variable.columns]] = False
        if aliased.any():
            unknown |= moved(gradients, self.sample.null_direction(aliased), fit)
        estimates = np.where(unknown, np.nan, [effect.estimate for _, effect in found])
        return [effect.name for _, effect in found], estimates, gradients

    def _variables(self) -> list[_Variable]:
        formula, terms = self.sample.formula, self.sample.terms
        if formula is None:
            return [_Variable(term.name, [term], True) for term in terms]
        uses = {text: expression.variables for text, expression in formula.expressions.items()}
        reads = {t.name: {name for x in t.factors for name in uses.get(x, [])} for t in terms}
        users = {name: [t for t in terms if name in reads[t.name]] for name in formula.variables}
        return [
            _Variable(name, some, all(len(reads[term.name]) == 1 for term in some))
            for name, some in users.items()
            if some
        ]

    def _effects(self, variable: _Variable) -> list[Effect]:
        name, formula = variable.name, self.sample.formula
        if formula is not None and (levels := self.sample.levels_of(name)) is not None:
            reference = formula.reference(name)
            levels.sort(key=lambda level: level != reference)
            return self._contrasts(variable, levels, [f"{name}[T.{x}]" for x in levels[1:]])
        if self._is_binary(variable):
            return self._contrasts(variable, [0, 1], [name])
        if formula is None or [term.name for term in variable.terms] == [name]:
            return [self._linear(variable)]
        return [self._derivative(variable, formula)]

    def _is_binary(self, variable: _Variable) -> bool:
        if self.sample.formula is None:
            values = self.sample.predictor(self.sample.X, 1.0 * self._own(variable))
        else:
            values = self.sample.variables[variable.name].dropna().to_numpy(float)
        return bool(np.all((values == 0) | (values == 1)) and 0 < values.mean() < 1)

    def _own(self, variable: _Variable) -> np.ndarray:
        """(q,) Marks the variable's columns."""
        return np.isin(np.arange(len(self.fit.coef)), variable.columns)

    def _encoded(self, variable: _Variable, values: Any, rows: Any = slice(None)) -> Any:
        """The variable's columns, with other values in some rows."""
        if self.sample.formula is None:
            return np.asarray(values, float)[:, None]
        changed = self.sample.variables.iloc[rows].copy(deep=False)
        changed[variable.name] = values
        return self.sample.encode(changed.reset_index(drop=True), variable.terms)

    def _linear(self, variable: _Variable) -> Effect:
        """For a number that is a column itself, and enters no other."""
        (column,) = variable.columns
        coef, average = self.fit.coef[column], self.slope.sum()
        gradient = coef * self.bend
        gradient[column] += average
        return Effect(variable.name, coef * average, gradient)

    def _derivative(self, variable: _Variable, formula: Formula) -> Effect:
        """By the product rule: a term's derivative is the sum of one for each of its factors."""
        sample, coef = self.sample, self.fit.coef
        rate, gradient, smooth = np.zeros(len(self.eta)), np.zeros(len(coef)), False
        for text, expression in formula.expressions.items():
            terms = [term for term in variable.terms if text in term.factors]
            if not terms or text in formula.levels:
                continue
            frame = formula.on(Table(sample.variables)).frame(formula.variables, self.share >= 0)
            if (slopes := slope(expression, frame, variable.name)) is not None and slopes.any():
                change = sample.encode(frame, terms, slopes={text: slopes})
                columns = [column for term in terms for column in term.columns]
                rate += change @ coef[columns]
                gradient[columns] += self.slope @ change
                smooth = True
        gradient += sample.transposed_times(sample.X, self.curvature * rate)
        # A variable that enters through steps alone has a slope of zero, but it has an effect.
        return Effect(variable.name, self.slope @ rate if smooth else np.nan, gradient)

    def _contrasts(self, variable: _Variable, levels: list[Any], names: list[str]) -> list[Effect]:
        """From the first level to each other one."""
        sample, columns, n = self.sample, variable.columns, len(self.eta)
        dtype = float if sample.formula is None else sample.variables[variable.name].dtype
        values = pd.Series(levels, dtype=dtype).array
        if variable.alone:  # then every row at a level is the same, and one stands for all
            table = dense(self._encoded(variable, values, np.zeros(len(levels), int)))
            at_levels: Any = table[:, None]
        else:
            at_levels = (self._encoded(variable, values[np.full(n, i)]) for i in range(len(levels)))
        own = self.fit.coef * self._own(variable)
        rest = self.eta - sample.predictor(sample.X, own)

        def average(encoded: Any) -> tuple[float, np.ndarray]:
            mean, first, _ = means(self.fit.link, rest + encoded @ own[columns])
            slopes = self.share * first
            gradient = sample.transposed_times(sample.X, slopes)
            gradient[columns] = (slopes.sum(keepdims=True) if variable.alone else slopes) @ encoded
            return self.share @ mean, gradient

        (base, base_gradient), *others = map(average, at_levels)
        return [
            Effect(name, mean - base, gradient - base_gradient)
            for name, (mean, gradient) in zip(names, others, strict=True)
        ]
