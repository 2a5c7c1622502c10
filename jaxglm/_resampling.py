"""Resamples, each a change to the per-row data of a fit that leaves X alone."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import sequential_vmap

from jaxglm import _random
from jaxglm._data import Data
from jaxglm._likelihood import Likelihood
from jaxglm._tree import Record, static

KINDS = ("pairs", "trials", "bayesian", "parametric")


class Units(Record):
    """What is resampled: rows or clusters, put in order of stratum with absent ones last."""

    position: Array | None  # (n,) of each row's unit; None if that is the row's own index
    first: Array  # (n,) by position: where the unit's stratum begins
    size: Array  # (n,) by position: how many units its stratum has; 0 if it is absent
    clustered: bool = static()

    @staticmethod
    def of(n: int, present: Array | None, cluster: Array | None, strata: Array | None) -> Units:
        """`cluster` and `strata` are integer codes below n."""
        zeros = jnp.zeros(n, jnp.int32)
        if present is None and cluster is None and strata is None:
            return Units(None, zeros, zeros + n, False)
        group = jnp.where(
            True if present is None else present, zeros if strata is None else strata, n
        )
        if cluster is not None:
            group = (zeros + n).at[cluster].min(group)
        order = jnp.argsort(group)
        group, position = group[order], zeros.at[order].set(jnp.arange(n, dtype=jnp.int32))
        sizes = jnp.bincount(group, length=n + 1).at[n].set(0)
        first, size = (jnp.cumsum(sizes) - sizes)[group], sizes[group]
        position = position if cluster is None else position[cluster]
        return Units(position, first.astype(jnp.int32), size.astype(jnp.int32), cluster is not None)

    def totals(self, values: Array) -> Array:
        """From rows to positions."""
        return (
            values
            if self.position is None
            else jnp.zeros_like(values).at[self.position].add(values)
        )

    def to_rows(self, values: Array) -> Array:
        return values if self.position is None else values[self.position]

    def stratum_totals(self, values: Array) -> Array:
        """By position, the sum over the unit's stratum."""
        return jnp.zeros_like(values).at[self.first].add(values, mode="drop")[self.first]


class Resampler(Record):
    """Resample i depends on the key and on i, and on nothing else."""

    key: Array  # the raw words of a Threefry key
    units: Units
    eta: Array | None  # (n,) the fitted linear predictor, for parametric resamples
    dispersion: Array
    theta: Array | None
    kind: str = static()

    def resample(self, data: Data, likelihood: Likelihood, index: Array) -> Data:
        key = jax.random.fold_in(jax.random.wrap_key_data(self.key, impl="threefry2x32"), index)
        ones = jnp.ones(data.y.shape, data.y.dtype)
        copies = (
            None if data.freq_weights is None else jnp.where(data.present, data.freq_weights, 0)
        )
        if self.kind == "parametric":
            return self._simulated(key, data, likelihood.at_theta(self.theta))
        if self.kind == "trials":
            first, second = jax.random.split(key)
            trials, y, weights = as_trials(data)
            drawn = self._multinomial(first, trials * (ones if copies is None else copies))
            return Data(_random.binomial(second, drawn, y), weights, None, data.offset, drawn)
        own = None if self.units.clustered else copies
        if self.kind == "bayesian":
            drawn = self._dirichlet(key, own, ones)
        else:
            drawn = self._counts(key, ones) if own is None else self._multinomial(key, own)
        return data._replace(
            freq_weights=drawn * copies if copies is not None and own is None else drawn
        )

    def _counts(self, key: Array, ones: Array) -> Array:
        def counts(key: Array, units: Units) -> Array:
            # Without the barrier, XLA fuses the generator into the scatter and cannot vectorize it.
            chosen = lax.optimization_barrier(units.first + _random.integers_below(key, units.size))
            drawn = (
                jnp.zeros_like(units.size).at[chosen].add(jnp.minimum(units.size, 1), mode="drop")
            )
            return units.to_rows(drawn).astype(ones.dtype)

        # One resample at a time keeps long tallies in cache.
        return (counts if len(ones) < 2048 else sequential_vmap(counts))(key, self.units)

    def _multinomial(self, key: Array, copies: Array) -> Array:
        units = self.units
        sizes = units.totals(copies)
        before = jnp.cumsum(sizes) - sizes
        remaining = units.stratum_totals(sizes) - (before - before[units.first])
        begins = units.first == jnp.arange(len(sizes))
        return units.to_rows(
            _random.multinomial(key, sizes, jnp.where(units.size > 0, remaining, 0), begins)
        )

    def _dirichlet(self, key: Array, copies: Array | None, ones: Array) -> Array:
        units = self.units
        if copies is None:
            sizes, draws = (units.size > 0) * ones, _random.exponential(key, ones)
        else:
            sizes = units.totals(copies)
            draws = jax.random.gamma(key, sizes, dtype=ones.dtype)
        draws = jnp.where(sizes > 0, draws, 0)
        scale = units.stratum_totals(sizes) / units.stratum_totals(draws)
        return units.to_rows(jnp.where(sizes > 0, draws * scale, 0))

    def _simulated(self, key: Array, data: Data, likelihood: Likelihood) -> Data:
        assert self.eta is not None
        rows = data.rows()
        mean = likelihood.link.mean(likelihood.inside(self.eta))
        if likelihood.family.name == "binomial" and not data.multipliers:
            return data._replace(
                y=(_random.uniform(key, self.eta) <= mean.value).astype(rows.y.dtype)
            )
        # The average of a row's trials or copies is all that the coefficients depend on.
        weights = jnp.where(rows.present, rows.weights, 1)
        safe = jax.tree.map(lambda x: jnp.where(rows.present, x, 0.5), mean)
        y = _random.responses(key, likelihood.family, safe, self.dispersion / weights)
        return Data(y, rows.weights if data.multipliers else None, None, data.offset)


def as_trials(data: Data) -> tuple[Any, Any, Any]:
    """Binomial data as trials, proportions and any further weights; zero where rows are absent."""
    trials, weights = (data.weights, None) if data.trials is None else (data.trials, data.weights)
    trials = jnp.where(data.present, 1 if trials is None else trials, 0).astype(data.y.dtype)
    return trials, jnp.where(trials > 0, data.rows().y, 0), weights
