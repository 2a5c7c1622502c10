"""Link functions. Each is plain JAX, and every derivative of one comes from autodiff."""

import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy import special
from jax.typing import ArrayLike

from jaxglm._calculus import expm1, magnitude, sum_series
from jaxglm._tree import Record, is_traced
lazy from jaxglm._custom import link_from_cdf, link_from_inverse


class Mean(NamedTuple):
    """A mean mu in the four forms that likelihoods use, none of them rounded through another."""

    value: Array
    log: Array
    complement: Array
    log_complement: Array

    @staticmethod
    def of(mu: Array, log_mu: Array | None = None) -> Mean:
        return Mean(mu, jnp.log(mu) if log_mu is None else log_mu, 1 - mu, jnp.log1p(-mu))

    def mirrored(self) -> Mean:
        return Mean(self.complement, self.log_complement, self.value, self.log)


class Link(Record):
    """A link function: `link(mu)` is the linear predictor and `link.inverse(eta)` the mean.

    Both act elementwise on arrays of any shape.

    >>> logit = jaxglm.Link.named("logit")
    >>> float(logit(0.5)), float(logit.inverse(0.0))
    (0.0, 0.5)
    """

    name: ClassVar[str]
    means: ClassVar[tuple[float, float]] = (0.0, 1.0)  # the open interval that the inverse maps to
    bounded: ClassVar[bool] = False  # whether some linear predictors have no mean
    has_units: ClassVar[bool] = False  # whether the linear predictor scales with the response

    def __call__(self, mu: ArrayLike) -> Array:
        return self.predictor(_floating(mu))

    def inverse(self, eta: ArrayLike) -> Array:
        """The mean at each linear predictor.

        >>> float(jaxglm.Link.named("sqrt").inverse(3.0))
        9.0
        """
        return self.mean(_floating(eta)).value

    def current(self) -> Link:
        """For a new fit. A custom link reads its function's variables again."""
        return self

    def predictor(self, mu: Array) -> Array:
        """The link itself, which a subclass supplies."""
        raise NotImplementedError

    def mean(self, eta: Array) -> Mean:
        """The inverse link with its logarithm and complement, which a subclass supplies."""
        raise NotImplementedError

    @staticmethod
    def named(name: str | Link) -> Link:
        """The built-in link of this name, in any letter case.

        >>> jaxglm.Link.named("Probit").name
        'probit'
        """
        if isinstance(name, Link):
            return name
        if not isinstance(name, str) or name.lower() not in LINKS:
            raise ValueError(f"Unknown link {name!r}. Use one of {', '.join(LINKS)}, or a Link.")
        return LINKS[name.lower()]

    @staticmethod
    def power(exponent: ArrayLike) -> Link:
        """The link eta = mu^exponent, for a scalar exponent. As in R, 0 is log and 1 is identity.

        >>> float(jaxglm.Link.power(0.25)(16.0))
        2.0
        """
        if not is_traced(exponent):
            if np.ndim(exponent) or not np.isfinite(np.asarray(exponent)):
                raise ValueError(f"The exponent of a link must be a finite number, not {exponent}.")
            if exponent in (0, 1):
                return Identity() if exponent else Log()
        return Power(exponent)

    @staticmethod
    def from_inverse(
        h: Callable[[Array], Array], domain: tuple[float, float] | None = None
    ) -> Link:
        """The link whose inverse is `h`, an elementwise and monotone JAX function.

        `domain` is the interval of valid linear predictors. By default it is the real line if `h`
        is monotone there, and else the positive or the negative half.

        >>> softplus = jaxglm.Link.from_inverse(jax.nn.softplus)
        >>> jaxglm.fit([[0.0], [1.0]], [4, 12], "poisson", link=softplus).coef.round(2)
        array([3.98, 8.02])
        """
        return link_from_inverse(h, domain)

    @staticmethod
    def from_cdf(cdf: Callable[..., Array], *parameters: ArrayLike) -> Link:
        """The link whose inverse is the distribution function `cdf(eta, *parameters)`.

        The parameters are scalars, and a fit can be differentiated with respect to them.

        >>> laplace = jaxglm.Link.from_cdf(jax.scipy.stats.laplace.cdf)
        >>> round(float(laplace(0.25)), 4)
        -0.6931
        """
        return link_from_cdf(cdf, parameters)


def _floating(x: ArrayLike) -> Array:
    x = jnp.asarray(x)
    return x.astype(jnp.result_type(x, float))


class Identity(Link):
    name = "identity"
    means = (-math.inf, math.inf)
    has_units = True

    def predictor(self, mu: Array) -> Array:
        return mu

    def mean(self, eta: Array) -> Mean:
        return Mean.of(eta)


class Log(Link):
    name = "log"
    means = (0.0, math.inf)

    def predictor(self, mu: Array) -> Array:
        return jnp.log(mu)

    def mean(self, eta: Array) -> Mean:
        complement = -expm1(eta)
        near_one = eta > -1
        log_complement = jnp.where(
            near_one, jnp.log(complement), jnp.log1p(-jnp.exp(jnp.where(near_one, -1, eta)))
        )
        return Mean(jnp.exp(eta), eta, complement, log_complement)


class _PowerLaw(Link):
    """eta = mu^exponent, for positive eta."""

    means = (0.0, math.inf)
    bounded = True
    has_units = True

    def predictor(self, mu: Array) -> Array:
        return mu**self.exponent  # type: ignore[attr-defined]

    def mean(self, eta: Array) -> Mean:
        root = 1 / self.exponent  # type: ignore[attr-defined]
        whole = isinstance(root, float) and root.is_integer()  # a product, in place of a slow pow
        return Mean.of(eta ** (int(root) if whole else root), jnp.log(eta) * root)


class Power(_PowerLaw):
    name = "power"
    exponent: Any


class Inverse(_PowerLaw):
    name = "inverse"
    exponent = -1


class InverseSquared(_PowerLaw):
    name = "inverse_squared"
    exponent = -2


class Sqrt(_PowerLaw):
    name = "sqrt"
    exponent = 0.5


class _Symmetric(Link):
    """The quantile function of a distribution that is symmetric about zero."""

    def tail(self, distance: Array) -> Mean:
        """The probability beyond a distance from zero, which is at most one half."""
        raise NotImplementedError

    def mean(self, eta: Array) -> Mean:
        tail = self.tail(magnitude(eta))
        return Mean(*(jnp.where(eta < 0, a, b) for a, b in zip(tail, tail.mirrored(), strict=True)))


class Logit(_Symmetric):
    name = "logit"

    def predictor(self, mu: Array) -> Array:
        return jnp.log(mu) - jnp.log1p(-mu)

    def tail(self, distance: Array) -> Mean:
        odds = jnp.exp(-distance)
        log_body = -jnp.log1p(odds)
        return Mean(odds / (1 + odds), log_body - distance, 1 / (1 + odds), log_body)


class Probit(_Symmetric):
    name = "probit"

    def predictor(self, mu: Array) -> Array:
        return special.ndtri(mu)

    def tail(self, distance: Array) -> Mean:
        # JAX's log_ndtr loses its second derivative far out, and its erfcx is zero near 26.6.
        # Past the switch, twelve terms of the series for Mills' ratio are exact to rounding.
        switch = 15.0 if distance.dtype == jnp.float64 else 6.0
        far = distance > switch
        z = jnp.where(far, distance, switch)
        series = sum_series([math.prod(range(1, 2 * k, 2)) * (-1.0) ** k for k in range(13)], z**-2)
        tail = special.erfc(distance / math.sqrt(2)) / 2
        log_tail = jnp.log(jnp.where(far, series / (z * math.sqrt(2 * math.pi)), tail))
        return Mean(tail, log_tail - jnp.where(far, z**2 / 2, 0), 1 - tail, jnp.log1p(-tail))


class Cauchit(_Symmetric):
    name = "cauchit"

    def predictor(self, mu: Array) -> Array:
        lower = mu < 0.5
        distance = 1 / jnp.tan(math.pi * jnp.where(lower, mu, 1 - mu))
        return jnp.where(lower, -distance, distance)

    def tail(self, distance: Array) -> Mean:
        return Mean.of(jnp.arctan2(jnp.ones_like(distance), distance) / math.pi)


class CLogLog(Link):
    name = "cloglog"

    def predictor(self, mu: Array) -> Array:
        return jnp.log(-jnp.log1p(-mu))

    def mean(self, eta: Array) -> Mean:
        # Just short of overflow the hazard goes on as a straight line, so that gradients stay
        # finite. The mean has been exactly 1 since eta = 4.
        limit = 0.8 * math.log(jnp.finfo(eta.dtype).max)
        beyond = eta > limit
        hazard = jnp.exp(jnp.where(beyond, limit, eta)) * jnp.where(beyond, 1 + eta - limit, 1)
        small = hazard < 0.01
        h = jnp.where(small, hazard, 0)
        series = eta - h / 2 + h**2 / 24 - h**4 / 2880
        log_mu = jnp.where(small, series, Log().mean(-jnp.where(small, 1, hazard)).log_complement)
        return Mean(-expm1(-hazard), log_mu, jnp.exp(-hazard), -hazard)


class LogLog(Link):
    name = "loglog"

    def predictor(self, mu: Array) -> Array:
        return -jnp.log(-jnp.log(mu))

    def mean(self, eta: Array) -> Mean:
        return CLogLog().mean(-eta).mirrored()


class NegativeBinomialLogit(Link):
    """eta = log(mu / (mu + theta)), the canonical link of the negative binomial."""

    name = "negative_binomial_logit"
    means = (0.0, math.inf)
    bounded = True
    theta: Any

    def predictor(self, mu: Array) -> Array:
        return -jnp.log1p(self.theta / mu)

    def mean(self, eta: Array) -> Mean:
        share = Log().mean(eta)
        log_mu = jnp.log(self.theta) + eta - share.log_complement
        return Mean.of(jnp.exp(log_mu), log_mu)


LINKS: frozendict[str, Link] = frozendict(
    {
        link.name: link
        for link in (
            Identity(),
            Log(),
            Logit(),
            Probit(),
            CLogLog(),
            LogLog(),
            Cauchit(),
            Inverse(),
            InverseSquared(),
            Sqrt(),
        )
    }
)
