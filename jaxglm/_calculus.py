"""Elementwise derivatives, and functions whose values and derivatives both hold in the tails.

A `where` here guards its input as well as its output: in reverse mode, an infinity in the branch
not taken would otherwise turn the gradient into NaN.
"""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

STIRLING_FROM = 10


def with_slope[T](f: Callable[[Array], T], x: Array) -> tuple[T, T]:
    """The value and the derivative of an elementwise function."""
    return jax.jvp(f, (x,), (jnp.ones_like(x),))


def with_curvature(f: Callable[[Array], Array], x: Array) -> tuple[Array, Array, Array]:
    """The value and the first two derivatives of an elementwise function."""
    (value, slope), (_, curvature) = with_slope(lambda x: with_slope(f, x), x)
    return value, slope, curvature


def sum_series(coefficients: Sequence[float], x: Array) -> Array:
    """The polynomial with these coefficients, lowest power first."""
    total = jnp.full_like(x, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = coefficient + total * x
    return total


def magnitude(x: Array) -> Array:
    """|x|, taking zero as positive, so that functions pieced together on `x < 0` stay smooth."""
    return jnp.where(x < 0, -x, x)


def expm1(x: Array) -> Array:
    """exp(x) - 1. JAX differentiates its own as expm1(x) + 1, which is zero below -37."""
    return jnp.where(x < -1, jnp.exp(x) - 1, jnp.expm1(x))


def box_cox(log_x: Array, power: ArrayLike) -> Array:
    """(x^power - 1) / power, which is log x at power zero."""
    zero = jnp.equal(power, 0)
    safe = jnp.where(zero, 1, power)
    t = power * jnp.where(zero, log_x, 0)
    series = log_x * (1 + t / 2 + t**2 / 6)  # carries the derivatives in `power`
    return jnp.where(zero, series, expm1(jnp.where(zero, 0, safe * log_x)) / safe)


def times_log(y: Array, x: Array, log_x: Array) -> Array:
    """y log x, with 0 log 0 = 0."""
    return y * jnp.where((y == 0) & (x == 0), 0, log_x)


@jax.custom_jvp
def log_ratio(a: Array, b: Array, shift: Array) -> Array:
    """log((a + shift) / (b + shift)), for a ratio near 1 or far from it."""
    return jnp.sign(a - b) * jnp.log1p(jnp.abs(a - b) / (jnp.minimum(a, b) + shift))


# Autodiff would square the ratio, which can overflow.
log_ratio.defjvps(
    lambda tangent, _, a, b, shift: tangent / (a + shift),
    lambda tangent, _, a, b, shift: -tangent / (b + shift),
    lambda tangent, _, a, b, shift: tangent * ((b - a) / (b + shift) / (a + shift)),
)


def divergence(y: Array, mu: Array, log_mu: Array) -> Array:
    """y log(y / mu) - y + mu, to full precision when both are huge or when mu underflows."""
    floor = math.sqrt(jnp.finfo(mu.dtype).tiny)
    ratio = jnp.where(y > 0, jnp.maximum(mu, floor) / jnp.where(y > 0, y, 1), 1)
    underflow = jnp.where((y > 0) & (mu < floor), log_mu - math.log(floor), 0)
    # ratio - 1 and its logarithm share their rounding error, which cancels near ratio = 1.
    linear = jnp.where(mu < floor, mu - y, y * (ratio - 1))
    return jnp.where(y > 0, linear - y * (jnp.log(ratio) + underflow), mu)


def stirling_error(x: Array) -> Array:
    """log Gamma(x) minus Stirling's formula, for x > 0.

    Differences of log Gamma at large arguments cancel; differences of this do not.
    """
    shift = STIRLING_FROM
    small = x < shift
    low = jnp.where(small, x, 1)
    # Gamma(x + 10) = x (x + 1) ... (x + 9) Gamma(x), which is arranged here to take two logarithms.
    top = 1 / (low + shift)
    rising = math.prod((low + i) * top for i in range(1, shift))
    recurrence = -(low + 0.5) * jnp.log(low * top) - jnp.log(rising) - shift
    return stirling_series(1 / jnp.where(small, x + shift, x)) + jnp.where(small, recurrence, 0)


def stirling_series(inverse: Array) -> Array:
    """`stirling_error` at 1 / inverse, from `STIRLING_FROM` on, at a tenth of the cost."""
    terms = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156)
    return sum_series(terms, inverse**2) * inverse


def poisson_peak(x: Array) -> Array:
    """x log x - x - log x!, the Poisson log density at its mean, without the cancellation."""
    positive = jnp.where(x > 0, x, 1)
    return jnp.where(x > 0, -jnp.log(2 * math.pi * positive) / 2 - stirling_error(positive), 0)


def flattening(y: Array, theta: Array) -> Array:
    """How much lower the negative binomial log density is than the Poisson one, at mu = y."""
    return jnp.log1p(y / theta) / 2 - stirling_error(y + theta) + stirling_error(theta)
