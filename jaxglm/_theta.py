"""Estimating the theta of a negative binomial, in turns with the coefficients."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxglm._calculus import log1p, stirling_error, with_curvature, with_slope
from jaxglm._lanes import any_lane
from jaxglm._likelihood import Likelihood
from jaxglm._linalg import solve
from jaxglm._objective import Objective
from jaxglm._precision import tolerances
from jaxglm._scoring import Iterate
from jaxglm._tree import select

ML_FROM_DF = 100  # "auto" uses maximum likelihood from this many residual degrees of freedom
_MAX_STEPS = 60
_LONGEST_STEP = 2.5  # in log theta


def uses_cox_reid(likelihood: Likelihood, df_resid: Array) -> Array | None:
    """Whether this fit adjusts theta; None if no fit with this likelihood does."""
    method = getattr(likelihood.family, "method", "ml") if likelihood.estimates_theta else "ml"
    return None if method == "ml" else (df_resid < ML_FROM_DF) | (method == "cox_reid")


def theta_loss(likelihood: Likelihood, y: Array, eta: Array, theta: Array) -> Array:
    """Minus each row's log-likelihood, less the Poisson one at mu = y. Stable for any theta."""
    saturated = log1p(y / theta) / 2 - stirling_error(y + theta) + stirling_error(theta)
    return likelihood.at_theta(theta).half_deviance(y, eta) + saturated


class _Adjustment(NamedTuple):
    """Half the log determinant of the information, to first order about the current fit."""

    leverage: Array  # (n,)
    trend: Array  # its slope in 1 / theta that comes from the coefficients moving with theta


def _adjustment(objective: Objective, state: Iterate, theta: Array) -> _Adjustment:
    design, rows, likelihood = objective.design, objective.rows, objective.likelihood
    coef, yes = state.estimate, jnp.array(True)
    eta = objective.predictor(coef)
    root = objective.factor(objective.sweep(coef, yes).curvature, coef, yes).root
    variance = design.row_variances(root)
    information, growth = with_slope(likelihood.information, eta)
    # Raising 1 / theta shrinks each row's slope at this rate.
    mu = likelihood.link.mean(eta).value
    slope = likelihood.expansion(rows.y, eta)[1]
    shift = solve(state.root, design.rmatvec(rows.weighted(slope * mu / (1 + mu / theta))))
    trend = rows.weighted(variance * growth * design.matvec(shift)).sum() / 2
    return _Adjustment(rows.weighted(variance * information), trend)


def update_theta(
    objective: Objective, state: Iterate, theta: Array, cox_reid: Array | None, active: Array
) -> tuple[Array, Array]:
    """The best theta at the means of a converged fit, and whether it is the current one.

    Repeated with the coefficients refitted, this ends at an optimum of the profile likelihood,
    or of Cox and Reid's adjusted one.
    """
    rows, likelihood = objective.rows, objective.likelihood
    eta = objective.predictor(state.estimate)
    mu = jnp.where(rows.present, likelihood.link.mean(eta).value, 0)
    typical = rows.average(mu)
    adjustment = _Adjustment(jnp.zeros_like(mu), jnp.zeros_like(typical))
    if cox_reid is not None:
        adjusted = lax.cond(
            any_lane(cox_reid & active),
            lambda: _adjustment(objective, state, theta),
            lambda: adjustment,
        )
        adjustment = select(cox_reid, adjusted, adjustment)

    def loss(log_theta: Array) -> Array:
        value = jnp.exp(log_theta)
        total = rows.weighted(theta_loss(likelihood, rows.y, eta, value)).sum()
        if cox_reid is None:
            return total
        # The trend is bent to grow like the rest, which keeps the optimum finite.
        trend = adjustment.trend * (1 / typical + 1 / theta) * jnp.log1p(typical / value)
        return total - (adjustment.leverage * log1p(mu / value)).sum() / 2 + trend

    # The slope of `loss` in 1 / theta at the Poisson fit, where `loss` has this value.
    excess = rows.weighted((rows.y - mu) ** 2 - rows.y).sum() + (adjustment.leverage * mu).sum()
    poisson_is_optimal = ~(excess / 2 - adjustment.trend > 0)
    poisson = rows.weighted(likelihood.at_theta(jnp.inf * typical).half_deviance(rows.y, eta)).sum()

    # A few large counts can make the Poisson fit a local optimum only, so look inside regardless.
    first = jnp.isinf(theta)
    moments = 1 / rows.average(jnp.where(mu > 0, rows.y / mu - 1, 0) ** 2)
    largest = jnp.maximum(mu.max(), 1)
    ceiling = largest * jnp.where(poisson_is_optimal, 100, tolerances(mu.dtype).eps ** -0.6)
    start = jnp.where(first, jnp.clip(moments, 1e-3, largest), theta)
    log_theta, value, found = _minimize(loss, jnp.log(start), jnp.log(ceiling), active & (typical > 0))
    finite = (log_theta < jnp.log(ceiling)) & (typical > 0)
    finite &= ~(first & poisson_is_optimal) | (value < poisson)
    new = jnp.where(active, jnp.where(finite, jnp.exp(log_theta), jnp.inf), theta)

    # What matters of theta is the variance, of which mu^2 / theta may be a small part.
    change = jnp.abs(1 / new - 1 / theta) / (1 / theta + 0.1 / largest)
    settled = change <= 10 * tolerances(mu.dtype).step
    return new, settled & (found | ~finite)


def _minimize(
    loss: Callable[[Array], Array], start: Array, ceiling: Array, active: Array
) -> tuple[Array, Array, Array]:
    """Newton's method in one variable, within a bracket: the point, its loss, and success."""
    limits = tolerances(start.dtype)

    class State(NamedTuple):
        x: Array
        value: Array
        low: Array
        high: Array
        found: Array
        steps: Array

    def searching(state: State) -> Array:
        inside = (state.x < ceiling) & (state.x > jnp.log(limits.eps))
        return active & ~state.found & inside & (state.steps < _MAX_STEPS)

    def step(state: State) -> State:
        value, slope, curvature = with_curvature(loss, state.x)
        low = jnp.where(slope < 0, state.x, state.low)
        high = jnp.where(slope < 0, state.high, state.x)
        # On the way to infinity the loss decays exponentially, and Newton's steps stay near 1.
        newton = (curvature > 0) & (jnp.abs(slope) < 0.8 * curvature)
        x = state.x + jnp.where(newton, -slope / curvature, -jnp.sign(slope) * _LONGEST_STEP)
        inside = (low <= x) & (x <= high)
        x = jnp.where(inside, x, (low + high) / 2)
        found = (newton & inside & ((x - state.x) ** 2 <= limits.step)) | (high - low <= limits.step)
        return State(x, value, low, high, found, state.steps + 1)

    far = jnp.full_like(start, jnp.inf)
    end = lax.while_loop(searching, step, State(start, far, -far, far, ~active, jnp.array(0)))
    return end.x, end.value, end.found
