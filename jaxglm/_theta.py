"""Estimating the theta of a negative binomial, in turns with the coefficients."""

from collections.abc import Callable
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxglm._calculus import (
    STIRLING_FROM,
    flattening,
    log_ratio,
    stirling_error,
    stirling_series,
    with_curvature,
    with_slope,
)
from jaxglm._control import cond, while_loop
from jaxglm._data import Rows
from jaxglm._lanes import any_lane
from jaxglm._likelihood import Likelihood
from jaxglm._linalg import solve
from jaxglm._objective import Objective
from jaxglm._precision import dot, tolerances
from jaxglm._tree import Record, select

ML_FROM_DF = 100  # "auto" uses maximum likelihood from this many residual degrees of freedom
_MAX_STEPS = 60
_LONGEST_STEP = 2.5  # in log theta


def uses_cox_reid(likelihood: Likelihood, df_resid: Array) -> Array | None:
    """Whether this fit adjusts theta; None if no fit with this likelihood does."""
    method = getattr(likelihood.family, "method", "ml") if likelihood.estimates_theta else "ml"
    return None if method == "ml" else (df_resid < ML_FROM_DF) | (method == "cox_reid")


def theta_loss(y: Array, mu: Array, theta: Array) -> Array:
    """The Poisson log-likelihood of each row minus its negative binomial one, for any theta."""
    return y - mu - (y + theta) * log_ratio(y, mu, theta) + flattening(y, theta)


def theta_derivatives(rows: Rows, mu: Array) -> Callable[[Array], tuple[Array, Array]]:
    """From log theta to the slope and curvature of the rows' total `theta_loss`.

    Autodiff would take twice the passes over the rows. The `flattening` of a large count is a short
    series. Small counts are dear, but take few values, so they are tallied beforehand.
    """
    y, counts = rows.y, jnp.arange(STIRLING_FROM, dtype=rows.y.dtype)
    small = y < STIRLING_FROM
    bins = jnp.where(small & rows.present, y, STIRLING_FROM).astype(jnp.int32)
    tally = jnp.bincount(bins, rows.weights, length=STIRLING_FROM + 1)
    fractional = any_lane(rows.weighted(jnp.where(small, y % 1, 0)).sum() > 0)

    def by_row(theta: Array) -> Array:
        own = rows.without(~small).weighted(flattening(y, theta)).sum()
        return own + tally[-1] * stirling_error(theta)

    def tallied(theta: Array) -> Array:
        return dot(tally, jnp.append(flattening(counts, theta), stirling_error(theta)))

    def derivatives(x: Array) -> tuple[Array, Array]:
        theta = jnp.exp(x)
        inverse, excess = 1 / (y + theta), (y - mu) / (mu + theta)
        share = theta * inverse
        _, first, second = with_curvature(stirling_series, inverse)
        # For a large count, log1p(y / theta) / 2 - stirling_series(inverse) joins in.
        pull = inverse * (share * first - y / 2)
        bend = inverse * (y / 2 * (1 + share) - share**2 * (inverse * second + 2 * first))
        slope = theta * (excess - log_ratio(y, mu, theta)) + jnp.where(small, 0, pull)
        curvature = slope - (theta * excess) * (share * excess) + jnp.where(small, 0, bend)
        rest = cond(fractional, lambda: _in_log(by_row, x), lambda: _in_log(tallied, x))
        return rows.weighted(slope).sum() + rest[0], rows.weighted(curvature).sum() + rest[1]

    return derivatives


def _in_log(f: Callable[[Array], Array], x: Array) -> tuple[Array, Array]:
    """The slope and curvature of f(exp(x))."""
    return with_curvature(lambda x: f(jnp.exp(x)), x)[1:]


class _Adjustment(NamedTuple):
    """Half the log determinant of the information, to first order about the current fit."""

    leverage: Array  # (n,)
    trend: Array  # its slope in 1 / theta that comes from the coefficients moving with theta


def _adjustment(objective: Objective, coef: Array, theta: Array) -> _Adjustment:
    design, rows, likelihood = objective.design, objective.rows, objective.likelihood
    eta = objective.predictor(coef)
    expected, observed = lax.map(lambda kind: objective.root(coef, kind), jnp.array([True, False]))
    variance = design.row_variances(expected)
    information, growth = with_slope(likelihood.information, eta)
    # Raising 1 / theta shrinks each row's slope at this rate.
    mu = likelihood.link.mean(eta).value
    slope = likelihood.expansion(rows.y, eta)[1]
    shift = solve(observed, design.rmatvec(rows.weighted(slope * mu / (1 + mu / theta))))
    trend = rows.weighted(variance * growth * design.matvec(shift)).sum() / 2
    return _Adjustment(rows.weighted(variance * information), trend)


class Search(Record):
    """The search for a theta that is the best one at the means fitted with it.

    That is an optimum of the profile likelihood, or of Cox and Reid's adjusted one. Taking turns
    alone can crawl or oscillate, so the turns drive a secant method within a bracket. It works in
    log(1 / theta + 0.1 / mu), where the Poisson family is an ordinary end point.
    """

    theta: Array
    settled: Array
    origin: Array  # 0.1 / mu, for the largest mean of the Poisson fit
    position: Array  # of the previous turn
    shortfall: Array  # from there to the best theta at its means
    low: Array
    high: Array
    cox_reid: Array | None

    max_turns: ClassVar = 12

    @staticmethod
    def from_poisson(like: Array, cox_reid: Array | None) -> Search:
        far = jnp.full_like(like, jnp.inf)
        return Search(far, far < 0, far, far, far, -far, far, cox_reid)

    def applied(self, objective: Objective) -> Objective:
        return objective._replace(likelihood=objective.likelihood.at_theta(self.theta))

    @property
    def hopeless(self) -> Array:
        """With a single positive count, the adjusted likelihood can rise all the way to zero."""
        return self.theta < tolerances(self.theta.dtype).eps ** 0.8

    def reopened(self) -> Search:
        """From the same theta, for an objective that has changed."""
        fresh = Search.from_poisson(self.theta, self.cox_reid)
        return fresh._replace(theta=self.theta, origin=self.origin)

    def turn(self, objective: Objective, coef: Array, active: Array) -> Search:
        """Propose the next theta from a fit that has converged at the current one."""
        best, found, largest = _best_theta(objective, coef, self.theta, self.cox_reid, active)
        first = jnp.isinf(self.origin)
        origin = jnp.where(first, 0.1 / largest, self.origin)
        position = jnp.log(1 / self.theta + origin)
        shortfall = jnp.log(1 / best + origin) - position
        low = jnp.where(shortfall > 0, position, self.low)
        high = jnp.where(shortfall > 0, self.high, position)
        gain = (position - self.position) / (self.shortfall - shortfall)
        # The first turn is a leap from the Poisson fit, and says little about the slope here.
        local = (jnp.abs(position - self.position) < 1) & (gain > 0)
        step = shortfall * jnp.where(local, jnp.minimum(gain, 10), 1)
        # Poisson means can be wild enough to call for a theta at which nothing can be fitted.
        longest = jnp.where(first, jnp.log(100) - position, _LONGEST_STEP)
        new = position + jnp.minimum(step, longest)
        slow = jnp.abs(shortfall) > 0.7 * jnp.abs(self.shortfall)
        halve = (new < low) | (new > high) | (slow & jnp.isfinite(high - low))
        new = jnp.where(halve, (low + high) / 2, new)
        tol = 10 * tolerances(best.dtype).step
        arrived = found & (jnp.abs(shortfall) <= tol)
        settled = arrived | (high - low <= tol / 10)
        poisson = jnp.isinf(best) & ~halve
        theta = jnp.where(poisson, jnp.inf, 1 / jnp.maximum(jnp.exp(new) - origin, 0))
        theta = jnp.where(arrived, best, jnp.where(settled, self.theta, theta))
        moved = Search(theta, settled, origin, position, shortfall, low, high, self.cox_reid)
        return select(active, moved, self)


def _best_theta(
    objective: Objective, coef: Array, theta: Array, cox_reid: Array | None, active: Array
) -> tuple[Array, Array, Array]:
    """The best theta at the means of a fit, whether it was found, and the largest mean."""
    rows, likelihood = objective.rows, objective.likelihood
    eta = objective.predictor(coef)
    mu = jnp.where(rows.present, likelihood.link.mean(eta).value, 0)
    typical = rows.average(mu)
    adjustment = _Adjustment(jnp.zeros_like(mu), jnp.zeros_like(typical))
    if cox_reid is not None:
        adjusted = cond(
            any_lane(cox_reid & active),
            lambda: _adjustment(objective, coef, theta),
            lambda: adjustment,
        )
        adjustment = select(cox_reid, adjusted, adjustment)

    def penalty(value: Array) -> Array:
        """What Cox and Reid add to the loss."""
        if cox_reid is None:
            return 0 * value
        # The trend is bent to grow like the rest, which keeps the optimum finite.
        trend = adjustment.trend * (1 / typical + 1 / theta) * jnp.log1p(typical / value)
        return trend - (adjustment.leverage * jnp.log1p(mu / value)).sum() / 2

    unadjusted = theta_derivatives(rows, mu)

    def derivatives(x: Array) -> tuple[Array, Array]:
        return jax.tree.map(jnp.add, _in_log(penalty, x), unadjusted(x))

    # The slope of the loss in 1 / theta at the Poisson fit, where the loss is zero.
    excess = rows.weighted((rows.y - mu) ** 2 - rows.y).sum() + (adjustment.leverage * mu).sum()
    poisson_is_optimal = ~(excess / 2 - adjustment.trend > 0)

    # A few large counts can make the Poisson fit a local optimum only, so look inside regardless.
    first = jnp.isinf(theta)
    moments = 1 / rows.average(jnp.where(mu > 0, rows.y / mu - 1, 0) ** 2)
    largest = jnp.maximum(mu.max(), 1)
    ceiling = largest * jnp.where(poisson_is_optimal, 100, tolerances(mu.dtype).eps ** -0.6)
    start = jnp.where(first, jnp.clip(moments, 1e-3, largest), theta)
    log_theta, found = _minimize(
        derivatives, jnp.log(start), jnp.log(ceiling), active & (typical > 0)
    )
    finite = (log_theta < jnp.log(ceiling)) & (typical > 0)
    best, rivalled = jnp.exp(log_theta), finite & first & poisson_is_optimal

    def beats_poisson() -> Array:
        return penalty(best) + rows.weighted(theta_loss(rows.y, mu, best)).sum() < 0

    finite &= ~rivalled | cond(any_lane(rivalled), beats_poisson, lambda: rivalled)
    return jnp.where(finite, best, jnp.inf), found | ~finite, largest


def _minimize(
    derivatives: Callable[[Array], tuple[Array, Array]], start: Array, ceiling: Array, active: Array
) -> tuple[Array, Array]:
    """Newton's method in one variable, within a bracket: the point, and whether it was found."""
    limits = tolerances(start.dtype)

    class State(NamedTuple):
        x: Array
        low: Array
        high: Array
        found: Array
        steps: Array

    def searching(state: State) -> Array:
        inside = (state.x < ceiling) & (state.x > jnp.log(limits.eps))
        return active & ~state.found & inside & (state.steps < _MAX_STEPS)

    def step(state: State) -> State:
        slope, curvature = derivatives(state.x)
        low = jnp.where(slope < 0, state.x, state.low)
        high = jnp.where(slope < 0, state.high, state.x)
        # On the way to infinity the loss decays exponentially, and Newton's steps stay near 1.
        newton = (curvature > 0) & (jnp.abs(slope) < 0.8 * curvature)
        x = state.x + jnp.where(newton, -slope / curvature, -jnp.sign(slope) * _LONGEST_STEP)
        inside = (low <= x) & (x <= high) & (newton | (high - low > 2 * _LONGEST_STEP))
        x = jnp.where(inside, x, (low + high) / 2)
        # Turns go on until this step is tiny, and its error is about its square.
        found = (newton & inside & (jnp.abs(x - state.x) <= 0.03)) | (high - low <= limits.step)
        return State(x, low, high, found, state.steps + 1)

    far = jnp.full_like(start, jnp.inf)
    end = while_loop(searching, step, State(start, -far, far, ~active, jnp.array(0)))
    return end.x, end.found
