"""Starting values."""

import math

import jax.numpy as jnp
from jax import Array

from jaxglm._data import Rows
from jaxglm._likelihood import Likelihood
from jaxglm._links import Log


def typical_mean(likelihood: Likelihood, rows: Rows) -> Array:
    """The average response, or a stand-in of the same size if that is not a valid mean."""
    average = rows.average(rows.y)
    lowest, highest = likelihood.means
    if math.isfinite(highest - lowest):
        stand_in = jnp.full_like(average, (lowest + highest) / 2)
    else:
        edge, inward = (lowest, 1) if math.isfinite(lowest) else (highest, -1)
        stand_in = edge + inward * jnp.where(average == edge, 1, jnp.abs(average - edge))
    return jnp.where((lowest < average) & (average < highest), average, stand_in)


def null_intercept(likelihood: Likelihood, rows: Rows, typical: Array) -> Array:
    """An intercept that absorbs the offset, and gives valid means if any does."""
    target = likelihood.link(typical)
    top = jnp.where(rows.present, rows.offset, -jnp.inf).max()
    if isinstance(likelihood.link, Log):
        intercept = target - top - jnp.log(rows.average(jnp.exp(rows.offset - top)))
    else:
        intercept = target - rows.average(rows.offset)
    if not likelihood.has_edges:
        return intercept
    bottom = jnp.where(rows.present, rows.offset, jnp.inf).min()
    ends, margin = likelihood.ends(target), likelihood.clearance(target) / 10
    return jnp.clip(intercept, ends.min() + margin - bottom, ends.max() - margin - top)
