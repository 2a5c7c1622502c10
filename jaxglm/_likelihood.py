"""A family under a link, as a function of one row's linear predictor."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from jaxglm._calculus import with_curvature, with_slope
from jaxglm._families import Binomial, Family, Gaussian, NegativeBinomial
from jaxglm._links import CLogLog, Identity, Link, Log, Logit, LogLog, Probit
from jaxglm._tree import Record, copied, select

_CANONICAL: frozendict[str, type] = frozendict(
    {"gaussian": Identity, "binomial": Logit, "poisson": Log}
)
_CONVEX: frozendict[str, type | tuple[type, ...]] = _CANONICAL | {
    "binomial": (Logit, Probit, CLogLog, LogLog),
    "gamma": Log,
    "negative_binomial": Log,
}


class Likelihood(Record):
    """Every method is elementwise, and none applies weights."""

    family: Family
    link: Link

    @staticmethod
    def of(family: str | Family, link: str | Link | None) -> Likelihood:
        """From a caller's arguments, with nothing left in it that the caller could change."""
        family = Family.named(family).current()
        link = family.default_link if link is None else Link.named(link).current()
        return copied(Likelihood(family, link).checked())

    def checked(self) -> Likelihood:
        family, link = self.family, self.link
        capped = link.means[1] < family.means[1] and link.means == Binomial.means
        if capped and not isinstance(family, Gaussian):
            raise ValueError(
                f"The {link.name} link gives means between 0 and 1, which does not suit the "
                f"{family.name} family. Use log, identity, inverse, sqrt or Link.power."
            )
        return self

    @property
    def estimates_theta(self) -> bool:
        return isinstance(self.family, NegativeBinomial) and self.family.theta is None

    def at_theta(self, theta: Array | None) -> Likelihood:
        """The same likelihood with a negative binomial's theta, if there is one, set."""
        return self if theta is None else self._replace(family=self.family._replace(theta=theta))

    @property
    def is_canonical(self) -> bool:
        """Whether the observed curvature is known to be the expected one."""
        return isinstance(self.link, _CANONICAL.get(self.family.name.removeprefix("quasi"), ()))

    @property
    def is_convex(self) -> bool:
        """Whether the loss is known to be convex and finite for every linear predictor."""
        return isinstance(self.link, _CONVEX.get(self.family.name.removeprefix("quasi"), ()))

    def loss(self, y: Array, eta: Array) -> Array:
        return self.family.loss(y, self.link.mean(eta))

    def deviance_at_mean(self, y: Array, mu: Array) -> Array:
        return 2 * self.half_deviance(y, self.link(mu))

    def half_deviance(self, y: Array, eta: Array) -> Array:
        return self.family.half_deviance(y, self.link.mean(eta))

    def expansion(self, y: Array, eta: Array) -> tuple[Array, Array, Array]:
        """The loss, infinite at an invalid mean, with its slope and its observed curvature."""
        if self.is_canonical:
            return *with_slope(lambda eta: self.loss(y, eta), eta), self.information(eta)
        loss, slope, curvature = with_curvature(lambda eta: self.loss(y, eta), eta)
        if self.has_edges:
            loss = jnp.where(self.clearance(eta) > 0, loss, jnp.inf)
        return loss, slope, curvature

    def information(self, eta: Array) -> Array:
        """The expected curvature, which is R's working weight."""
        return self.family.information(*with_slope(self.link.mean, eta))

    def adjustment(self, eta: Array) -> tuple[Array, Array, Array]:
        """Firth's loss for each unit of leverage, -log |mu'| / 2, with its slope and curvature."""

        def loss(eta: Array) -> Array:
            mean, slope = with_slope(self.link.mean, eta)
            level, rate = mean.log, slope.log
            if self.family.takes_trials:  # from the nearer tail, where the logarithm is accurate
                upper = mean.log_complement, slope.log_complement
                level, rate = select(mean.value > 0.5, upper, (level, rate))
            return -(level + jnp.log(jnp.abs(rate))) / 2

        return with_curvature(loss, eta)

    def pearson_residual(self, y: Array, eta: Array) -> Array:
        mean = self.link.mean(eta)
        residual = self.family.residual(y, mean)
        # The variance of a perfectly fitted row may underflow to zero.
        exact = (self.family.variance(mean) == 0) & (residual**2 == 0)
        safe = jax.tree.map(lambda x: jnp.where(exact, 0.5, x), mean)
        return residual / jnp.where(exact, 1, self.family.deviation(safe))

    @property
    def means(self) -> tuple[float, float]:
        """The open interval of means that both the family and the link allow."""
        (a, b), (c, d) = self.family.means, self.link.means
        return max(a, c), min(b, d)

    @property
    def some_mean(self) -> float:
        """A valid mean, to stand in for rows that are absent."""
        lowest, highest = self.means
        if math.isfinite(highest - lowest):
            return (lowest + highest) / 2
        return min(max(0.5, lowest + 0.5), highest - 0.5)

    @property
    def has_edges(self) -> bool:
        """Whether some linear predictors give no valid mean."""
        return self.link.bounded or self.means != self.link.means

    @property
    def can_separate(self) -> bool:
        """Whether a response can lie at or beyond an end of the valid means."""
        return any(math.isfinite(end) for end in self.means)

    def ends(self, like: Array) -> Array:
        """(2,) The linear predictors of the lowest and the highest mean; infinite unless edges."""
        return jnp.stack([self.link(jnp.array(end, like.dtype)) for end in self.means])

    def clearance(self, eta: Array) -> Array:
        """The distance to the nearest edge of the valid linear predictors; negative outside."""
        ends = self.ends(eta)
        return jnp.minimum(eta - ends.min(0), ends.max(0) - eta)

    def inside(self, eta: Array) -> Array:
        """The nearest linear predictor that is valid, or on an edge."""
        return (
            jnp.clip(eta, self.ends(eta).min(0), self.ends(eta).max(0)) if self.has_edges else eta
        )

    def limit(self, y: Array, eta: Array) -> tuple[Array, Array]:
        """The end of the valid means that a row heads for, and the sign of eta's infinity there.

        The sign is 0 if the row has its own optimum, or if that end is an edge.
        """
        lowest, highest = self.means
        down, up = y <= lowest, y >= highest
        if isinstance(self.family, Gaussian):
            # Its loss stays finite, so other rows can drag this one all the way.
            mu, near = self.link.mean(eta).value, jnp.finfo(eta.dtype).eps ** 0.4
            dragged = mu - lowest < near * (y - lowest), highest - mu < near * (highest - y)
            down, up = dragged[0] | (down & ~dragged[1]), dragged[1] | (up & ~dragged[0])
        ends = self.ends(y)
        signs = jnp.where(jnp.isinf(ends), jnp.sign(ends), 0)
        sign = jnp.where(down, signs[0], jnp.where(up, signs[1], 0))
        return jnp.where(down, lowest, highest).astype(y.dtype), sign
