"""The per-row arguments of a fit, the rules they obey, and the form the solvers take them in."""

import functools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxglm._families import Family

_MISSING_GENOTYPE = -127  # in int8, as bed-reader gives it


class Rows(NamedTuple):
    """One fit's data, each `(n,)`. Where the weight is zero the rest may hold anything."""

    y: Array  # a proportion for binomial data
    weights: Array  # prior weights times frequency weights times trials
    offset: Array
    leverage: Array | None = None  # per unit of weight, if Firth's adjustment is to use it

    @staticmethod
    def weighing(values: Array) -> Rows:
        """Only to carry `values` through a sweep, as weights."""
        return Rows(values, values, values)

    @property
    def present(self) -> Array:
        return self.weights > 0

    def weighted(self, values: Array) -> Array:
        return jnp.where(self.present, self.weights * values, 0)

    def average(self, values: Array) -> Array:
        return self.weighted(values).sum() / self.weights.sum()

    def map(self, f: Callable[[Array], Array]) -> Rows:
        return jax.tree.map(f, self)

    def without(self, dropped: Array) -> Rows:
        return self._replace(weights=jnp.where(dropped, 0, self.weights))


class Rule(NamedTuple):
    argument: str
    holds: Any  # one boolean per row
    text: str


class Data(NamedTuple):
    """The per-row arguments of `fit`: NumPy or JAX, and `(n,)`, or `(k, n)` in a batch."""

    y: Any
    weights: Any = None
    freq_weights: Any = None
    offset: Any = None
    trials: Any = None

    @property
    def multipliers(self) -> dict[str, Any]:
        """The given arguments that multiply into a row's weight."""
        names = ("weights", "freq_weights", "trials")
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    @property
    def present(self) -> Any:
        """Which rows count. One with an invalid weight does, so that a rule finds it."""
        masks = [values != 0 for values in self.multipliers.values()]
        return functools.reduce(operator.and_, masks) if masks else np.ones(self.y.shape[-1:], bool)

    def present_in_any(self) -> Any:
        """(n,) Which rows count in some fit of a batch."""
        present = self.present
        return present if present.ndim == 1 else present.any(axis=0)

    def rules(self, family: Family) -> Iterator[Rule]:
        """What every present row must satisfy, in the order in which to report it."""
        for name, values in self._asdict().items():
            if values is not None:
                yield Rule(name, abs(values) < math.inf, "must be finite, not NaN or infinite")
        for name, values in self.multipliers.items():
            yield Rule(name, values >= 0, "must not be negative")
        if self.y is None:
            return
        if self.trials is None:
            yield Rule("y", family.supports(self.y), f"{family.support} ({family.name} family)")
        else:
            yield Rule("y", self.y >= 0, "must not be negative")
            yield Rule("y", self.y <= self.trials, "must not exceed `trials`")

    def valid(self, family: Family) -> Any:
        """Which rows obey every rule."""
        return functools.reduce(operator.and_, (rule.holds for rule in self.rules(family)))

    def rows(self) -> Rows:
        ones = jnp.ones(self.y.shape, self.y.dtype)
        weights = jnp.where(self.present, math.prod(self.multipliers.values(), start=ones), 0)
        y = self.y
        if self.trials is not None:
            # XLA may multiply by the reciprocal, which can leave all successes just short of 1.
            share = y / jnp.where(self.present, self.trials, 1)
            y = jnp.where(y == self.trials, 1 + (share - lax.stop_gradient(share)), share)
        return Rows(y, weights, jnp.zeros_like(ones) if self.offset is None else self.offset)

    def nobs(self) -> Array:
        copies = 1 if self.freq_weights is None else self.freq_weights
        return jnp.where(self.present, copies, 0).astype(self.y.dtype).sum()

    def is_valid(self, family: Family, usable: Array) -> Array:
        """Whether one fit's data are valid. `usable` marks the rows whose predictors are finite."""
        # A sum of floats, since XLA's CPU backend reduces booleans one at a time.
        broken = (self.present & ~(self.valid(family) & usable)).astype(jnp.float32).sum()
        return (broken == 0) & (self.nobs() > 0)


def dosages(columns: Array, dtype: DTypeLike) -> Array:
    """`(n,)` or `(n, m)` candidates as floats, with NaN for a missing genotype."""
    values = columns.astype(dtype)
    if columns.dtype != jnp.int8:
        return values
    coded = columns == _MISSING_GENOTYPE
    return jnp.where(coded & (jnp.where(coded, 0, columns).min(axis=0) >= 0), jnp.nan, values)
