"""Response distributions, each given by its deviance and its variance function."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxglm._calculus import (
    box_cox,
    divergence,
    flattening,
    log_ratio,
    poisson_peak,
    times_log,
)
from jaxglm._links import LINKS, Link, Mean, NegativeBinomialLogit
from jaxglm._tree import Record, is_traced, static
lazy from jaxglm._custom import family_from_cumulant


class Family(Record):
    """An exponential dispersion family. Its methods act elementwise.

    >>> jaxglm.Family.named("gamma").canonical_link.name
    'inverse'
    """

    name: ClassVar[str]
    means: ClassVar[tuple[float, float]] = (0.0, math.inf)  # the open interval of valid means
    support: ClassVar[str] = "must not be negative"  # the rule of `supports`, for messages
    has_dispersion: ClassVar[bool] = True  # whether it is estimated, rather than 1

    @property
    def canonical_link(self) -> Link:
        """The link that makes the linear predictor the natural parameter, up to a factor."""
        raise NotImplementedError

    @property
    def default_link(self) -> Link:
        """The link that `fit` uses when given none."""
        return self.canonical_link

    @property
    def takes_trials(self) -> bool:
        """Whether the response is a proportion."""
        return self.means == (0, 1)

    def current(self) -> Family:
        """For a new fit. A custom family reads its functions' variables again."""
        return self

    def supports(self, y: Any) -> Any:
        """Which responses are possible. Takes NumPy and JAX arrays alike."""
        return y >= 0

    def half_deviance(self, y: Array, mean: Mean) -> Array:
        """Half the unit deviance."""
        raise NotImplementedError

    def loss(self, y: Array, mean: Mean) -> Array:
        """Half the unit deviance plus any function of y alone: what the solvers minimize."""
        return self.half_deviance(y, mean)

    def variance(self, mean: Mean) -> Array:
        """The variance function V(mu)."""
        raise NotImplementedError

    def deviation(self, mean: Mean) -> Array:
        """The root of V(mu). Families rewrite it where V itself would overflow first."""
        return jnp.sqrt(self.variance(mean))

    def information(self, mean: Mean, slope: Mean) -> Array:
        """The working weight mu'^2 / V(mu), where `slope` is the derivative of `mean`.

        Families rewrite it with the slope of log mu, since the ratio is 0 / 0 in the tails.
        """
        return slope.value**2 / self.variance(mean)

    def residual(self, y: Array, mean: Mean) -> Array:
        """y - mu."""
        return y - mean.value

    def saturated(self, y: Array, dispersion: Array) -> Array | None:
        """The log density at mu = y, or None if the family has no density in closed form."""
        return None

    @staticmethod
    def from_cumulant(
        b: Callable[[Array], Array],
        normalizer: Callable[[Array, Array], Array] | None = None,
        has_dispersion: bool = False,
        domain: tuple[float, float] | None = None,
    ) -> Family:
        """The family with log density (y t - b(t)) / dispersion + normalizer(y, dispersion).

        `b` acts elementwise. The mean b', the variance b'' and the canonical link follow by
        autodiff. Without `normalizer`, log-likelihoods are NaN. The dispersion is 1 unless
        `has_dispersion`. `domain` is the interval of t, if it is not the real line or half of it.

        >>> poisson = jaxglm.Family.from_cumulant(jnp.exp)
        >>> np.exp(jaxglm.fit([[0.0], [1.0]], [4, 12], poisson).coef).round(6)
        array([4., 3.])
        """
        return family_from_cumulant(b, normalizer, has_dispersion, domain)

    @staticmethod
    def named(name: str | Family) -> Family:
        """The built-in family of this name, in any letter case.

        >>> jaxglm.Family.named("Poisson").name
        'poisson'
        """
        if isinstance(name, Family):
            return name
        if not isinstance(name, str) or name.lower() not in FAMILIES:
            raise ValueError(
                f"Unknown family {name!r}. Use one of {', '.join(FAMILIES)}, "
                "or an object such as jaxglm.Tweedie(1.5)."
            )
        return FAMILIES[name.lower()]


class Gaussian(Family):
    name = "gaussian"
    means = (-math.inf, math.inf)

    @property
    def canonical_link(self) -> Link:
        return LINKS["identity"]

    def supports(self, y: Any) -> Any:
        return y > -math.inf

    def half_deviance(self, y: Array, mean: Mean) -> Array:
        return (y - mean.value) ** 2 / 2

    def variance(self, mean: Mean) -> Array:
        return jnp.ones_like(mean.value)

    def saturated(self, y: Array, dispersion: Array) -> Array | None:
        return -jnp.log(2 * math.pi * dispersion) / 2 + 0 * y


class Binomial(Family):
    """The response is a proportion; the number of trials is part of its weight."""

    name = "binomial"
    means = (0.0, 1.0)
    support = "must lie between 0 and 1, or count successes out of `trials`"
    has_dispersion = False

    @property
    def canonical_link(self) -> Link:
        return LINKS["logit"]

    def supports(self, y: Any) -> Any:
        return (y >= 0) & (y <= 1)

    def half_deviance(self, y: Array, mean: Mean) -> Array:
        failures = divergence(1 - y, mean.complement, mean.log_complement)
        return divergence(y, mean.value, mean.log) + failures

    def loss(self, y: Array, mean: Mean) -> Array:
        return -times_log(y, mean.value, mean.log) - times_log(
            1 - y, mean.complement, mean.log_complement
        )

    def variance(self, mean: Mean) -> Array:
        return mean.value * mean.complement

    def information(self, mean: Mean, slope: Mean) -> Array:
        return -slope.log * slope.log_complement

    def residual(self, y: Array, mean: Mean) -> Array:
        return y * mean.complement - (1 - y) * mean.value

    def saturated(self, y: Array, dispersion: Array) -> Array | None:
        if self.has_dispersion:
            return None
        trials = 1 / dispersion
        return poisson_peak(y * trials) + poisson_peak((1 - y) * trials) - poisson_peak(trials)


class QuasiBinomial(Binomial):
    name = "quasibinomial"
    has_dispersion = True


class Poisson(Family):
    name = "poisson"
    has_dispersion = False

    @property
    def canonical_link(self) -> Link:
        return LINKS["log"]

    def half_deviance(self, y: Array, mean: Mean) -> Array:
        return divergence(y, mean.value, mean.log)

    def loss(self, y: Array, mean: Mean) -> Array:
        return mean.value - times_log(y, mean.value, mean.log)

    def variance(self, mean: Mean) -> Array:
        return mean.value

    def information(self, mean: Mean, slope: Mean) -> Array:
        return slope.log * slope.value

    def saturated(self, y: Array, dispersion: Array) -> Array | None:
        return None if self.has_dispersion else poisson_peak(y)


class QuasiPoisson(Poisson):
    name = "quasipoisson"
    has_dispersion = True


class Gamma(Family):
    name = "gamma"
    support = "must be positive, not zero or negative"

    @property
    def canonical_link(self) -> Link:
        return LINKS["inverse"]

    def supports(self, y: Any) -> Any:
        return y > 0

    def half_deviance(self, y: Array, mean: Mean) -> Array:
        ratio = y / mean.value
        return ratio - 1 - jnp.log(ratio)

    def loss(self, y: Array, mean: Mean) -> Array:
        return y * jnp.exp(-mean.log) + mean.log

    def variance(self, mean: Mean) -> Array:
        return mean.value**2

    def deviation(self, mean: Mean) -> Array:
        return mean.value

    def information(self, mean: Mean, slope: Mean) -> Array:
        return slope.log**2

    def saturated(self, y: Array, dispersion: Array) -> Array | None:
        return poisson_peak(1 / dispersion) - jnp.log(y * dispersion)


class InverseGaussian(Family):
    name = "inverse_gaussian"
    support = Gamma.support

    @property
    def canonical_link(self) -> Link:
        return LINKS["inverse_squared"]

    def supports(self, y: Any) -> Any:
        return y > 0

    def half_deviance(self, y: Array, mean: Mean) -> Array:
        return (y * jnp.exp(-mean.log) - 1) ** 2 / (2 * y)

    def variance(self, mean: Mean) -> Array:
        return mean.value**3

    def deviation(self, mean: Mean) -> Array:
        return mean.value * jnp.sqrt(mean.value)

    def information(self, mean: Mean, slope: Mean) -> Array:
        return slope.log**2 * jnp.exp(-mean.log)

    def saturated(self, y: Array, dispersion: Array) -> Array | None:
        return -(jnp.log(2 * math.pi * dispersion) + 3 * jnp.log(y)) / 2


class Tweedie(Family):
    """The family with variance mu^power, for a power of at least 1. Its default link is log.

    Powers between 1 and 2 suit positive amounts with exact zeros, such as claims or rainfall.
    `power` is a number, or `(k,)` for k responses.

    >>> fit = jaxglm.fit([[0.0], [0.0], [1.0], [1.0]], [0.0, 2.0, 0.0, 6.0], jaxglm.Tweedie(1.5))
    >>> np.exp(fit.coef).round(6)
    array([1., 3.])
    """

    name = "tweedie"
    support = "must not be negative, nor zero from power 2 on"
    power: Any

    def __post_init__(self) -> None:
        if not is_traced(self.power):
            power = np.asarray(self.power, float)
            if not np.all(np.isfinite(power) & (power >= 1)):
                raise ValueError(
                    f"The Tweedie power must be at least 1, not {self.power}. "
                    'For power 0 use the family "gaussian".'
                )

    @property
    def canonical_link(self) -> Link:
        return Link.power(1 - self.power)

    @property
    def default_link(self) -> Link:
        return LINKS["log"]

    def supports(self, y: Any) -> Any:
        return ((y > 0) | ((y == 0) & (self.power < 2))) & (self.power >= 1)

    def half_deviance(self, y: Array, mean: Mean) -> Array:
        a, positive = 2 - self.power, y > 0
        log_y = jnp.log(jnp.where(positive, y, 1))
        log_ratio = jnp.where(positive, mean.log - log_y, jnp.clip(mean.log, -80, 80))
        natural = box_cox(log_ratio, a - 1)
        amount = jnp.exp(a * log_y) * (box_cox(log_ratio, a) - natural)
        zero = jnp.exp(a * jnp.where(positive, 0, mean.log)) / jnp.where(a > 0, a, 1)
        return jnp.where(positive, amount, zero - y * natural)  # which carries the slope in y

    def variance(self, mean: Mean) -> Array:
        return jnp.exp(self.power * mean.log)

    def deviation(self, mean: Mean) -> Array:
        return jnp.exp(self.power * mean.log / 2)

    def information(self, mean: Mean, slope: Mean) -> Array:
        return slope.log**2 * jnp.exp((2 - self.power) * mean.log)


class NegativeBinomial(Family):
    """Counts with variance mu + mu^2 / theta. Its default link is log.

    `theta` is a positive number, `(k,)` for k responses, or None to estimate it. `method` is then
    "ml" (maximum likelihood, with z tests), "cox_reid" (adjusted for the fitted coefficients,
    with t tests), or "auto": "ml" from 100 residual degrees of freedom and "cox_reid" below.
    An infinite theta is the Poisson family.

    >>> y = [0, 1, 9, 2, 0, 14, 3, 30]
    >>> fit = jaxglm.fit(np.empty((8, 0)), y, jaxglm.NegativeBinomial(method="ml"))
    >>> round(float(fit.theta), 2)
    0.49
    """

    name = "negative_binomial"
    has_dispersion = False
    theta: Any = None
    method: str = static(default="auto")

    def __post_init__(self) -> None:
        if self.method not in ("auto", "ml", "cox_reid"):
            raise ValueError(f'method must be "auto", "ml" or "cox_reid", not {self.method!r}.')
        given = self.theta is not None and not is_traced(self.theta)
        if given and not np.all(np.asarray(self.theta, float) > 0):
            raise ValueError(f"theta must be positive, not {self.theta}.")

    @property
    def canonical_link(self) -> Link:
        if self.theta is None:
            raise ValueError("The canonical link of a negative binomial needs a given theta.")
        return NegativeBinomialLogit(self.theta)

    @property
    def default_link(self) -> Link:
        return LINKS["log"]

    def supports(self, y: Any) -> Any:
        return y >= 0 if self.theta is None else (y >= 0) & (self.theta > 0)

    def finite_theta(self, like: Array) -> Array:
        """Theta, with infinity replaced by a value that gives the Poisson family to rounding."""
        return jnp.minimum(self.theta, float(jnp.finfo(like.dtype).eps) ** -2).astype(like.dtype)

    def half_deviance(self, y: Array, mean: Mean) -> Array:
        # That of y successes and theta failures, at success probability mu / (mu + theta).
        theta = self.finite_theta(mean.value)
        excess = (y - mean.value) / (mean.value + theta)
        scale = (y + theta) / (mean.value + theta)
        log_scale = log_ratio(y, mean.value, theta)
        return divergence(y, mean.value * scale, mean.log + log_scale) + theta * (
            excess - log_scale
        )

    def loss(self, y: Array, mean: Mean) -> Array:
        theta = self.finite_theta(mean.value)
        success = LINKS["logit"].mean(mean.log - jnp.log(theta))
        return -times_log(y, success.value, success.log) - theta * success.log_complement

    def variance(self, mean: Mean) -> Array:
        return mean.value * (1 + mean.value / self.finite_theta(mean.value))

    def deviation(self, mean: Mean) -> Array:
        return jnp.sqrt(mean.value) * jnp.sqrt(1 + mean.value / self.finite_theta(mean.value))

    def information(self, mean: Mean, slope: Mean) -> Array:
        return slope.log * slope.value / (1 + mean.value / self.finite_theta(mean.value))

    def saturated(self, y: Array, dispersion: Array) -> Array | None:
        return poisson_peak(y) - flattening(y, self.finite_theta(y))


FAMILIES: frozendict[str, Family] = frozendict(
    {
        family.name: family
        for family in (
            Gaussian(),
            Binomial(),
            Poisson(),
            Gamma(),
            InverseGaussian(),
            QuasiBinomial(),
            QuasiPoisson(),
            NegativeBinomial(),
        )
    }
)
