"""Links and families made from a single function."""

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxglm._calculus import magnitude, with_curvature, with_slope
from jaxglm._control import fori_loop
from jaxglm._families import Family
from jaxglm._links import Link, Mean
from jaxglm._precision import host_scope
from jaxglm._snapshot import Snapshot
from jaxglm._tree import is_traced, select, static

type Function = Callable[..., Array]
type Interval = tuple[float, float]

_REAL: Interval = (-math.inf, math.inf)
_DOMAINS = (_REAL, (0.0, math.inf), (-math.inf, 0.0))
# Each can be squared, as in x / sqrt(1 + x^2), which an overflow would bend back to zero.
_PROBES = np.array(
    [1e-150, 1e-100, 1e-30, 1e-6, 0.01, 0.1, 0.3, 1, 2, 5, 30, 600, 1e30, 1e100, 1e150]
)


def _probe(f: Function, domain: Interval, *parameters: Any) -> np.ndarray:
    """The values of `f` across a domain, in order, which are NaN only where they overflow."""
    lowest, highest = domain
    x = np.concatenate([-_PROBES[::-1], _PROBES])
    if math.isfinite(lowest) or math.isfinite(highest):
        x = np.sort(np.concatenate([lowest + _PROBES, highest - _PROBES]))
        x = x[(lowest < x) & (x < highest)]
    with host_scope():
        values = np.asarray(jax.jit(f)(x, *parameters))
    moderate = (np.abs(x) > 1e-7) & (np.abs(x) < 10)
    return values * np.nan if np.isnan(values[moderate]).any() else values


def _range_of(f: Function, domain: Interval, *parameters: Any) -> tuple[Interval, bool] | None:
    """The interval that a monotone function covers, and whether it rises; None if it is not one."""
    values = _probe(f, domain, *parameters)
    # Past an overflow, a formula such as exp(x) / (1 + exp(x)) gives NaN.
    values = values[~np.isnan(values)]
    pairs = [
        (a, b)
        for a, b in itertools.pairwise(values)
        if not math.isclose(a, b, rel_tol=1e-9, abs_tol=1e-15)
    ]
    if not pairs or len({a < b for a, b in pairs}) > 1:
        return None
    rises = bool(pairs[0][0] < pairs[0][1])

    def limit(outermost: float, before: float, unbounded: float) -> float:
        settled = math.isclose(outermost, before, rel_tol=1e-9, abs_tol=1e-9)
        return round(float(outermost), 9) + 0.0 if settled else unbounded

    values = values if rises else values[::-1]
    return (limit(values[0], values[1], -math.inf), limit(values[-1], values[-2], math.inf)), rises


class CustomLink(Link):
    function: Any = static(kw_only=True)  # a `Snapshot`, or the derivative of one
    given_domain: Interval | None = static(kw_only=True, default=None)
    parameters: tuple[Any, ...] = ()
    domain: Interval = static(default=_REAL)
    means: Interval = static(default=(0.0, 1.0))  # type: ignore[misc]
    rises: bool = static(default=True)
    symmetric: bool = static(default=False)  # 1 - h(eta) = h(-eta), which has the tail's digits
    name = "custom"

    @property
    def bounded(self) -> bool:  # type: ignore[override]
        return self.domain != _REAL

    @property
    def has_units(self) -> bool:  # type: ignore[override]
        return self.bounded

    def current(self) -> Link:
        if self.function.is_current:
            return self
        if self.parameters:
            return link_from_cdf(self.function.function, self.parameters)
        return link_from_inverse(self.function.function, self.given_domain)

    def predictor(self, mu: Array) -> Array:
        return _inverted(self, mu)

    def value(self, eta: Array) -> Array:
        return self.function(eta, *self.parameters)

    def mean(self, eta: Array) -> Mean:
        if not self.symmetric:
            return _mean_of(self.value(eta))
        tail = _mean_of(self.value(-magnitude(eta)))
        return select(eta < 0, tail, tail.mirrored())


def _mean_of(mu: Array) -> Mean:
    """A mean too close to 0 or 1 for its logarithm to be differentiated counts as being there."""
    limits = jnp.finfo(mu.dtype)
    vanished, certain = jnp.abs(mu) < limits.tiny / limits.eps, mu == 1
    # The second derivative of a logarithm squares its argument, so that is brought close to 1.
    safe = jnp.where(vanished, 1, mu)
    size = lax.stop_gradient(safe)
    log_mu = jnp.where(vanished, -jnp.inf, jnp.log(size) + jnp.log1p((safe - size) * (1 / size)))
    log_complement = jnp.where(certain, -jnp.inf, jnp.log1p(-jnp.where(certain, 0, mu)))
    return Mean(mu - lax.stop_gradient(jnp.where(vanished, mu, 0)), log_mu, 1 - mu, log_complement)


@jax.custom_jvp
def _inverted(link: CustomLink, mu: Array) -> Array:
    """Solve h(eta) = mu by bisection, on a scale that covers every magnitude."""
    largest, small = jnp.finfo(mu.dtype).max ** 0.49, jnp.finfo(mu.dtype).tiny ** 0.4

    def halve(_: Array, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bracket
        a, b = jnp.maximum(jnp.abs(low), small), jnp.maximum(jnp.abs(high), small)
        geometric = jnp.sign(low + high) * jnp.sqrt(a) * jnp.sqrt(b)
        middle = jnp.where(jnp.maximum(a, b) > 4 * jnp.minimum(a, b), geometric, (low + high) / 2)
        middle = jnp.where((low < 0) & (high > 0), 0, middle)
        value = link.value(middle)
        beyond = jnp.where(jnp.isnan(value), middle > 0, (value > mu) == link.rises)
        return jnp.where(beyond, low, middle), jnp.where(beyond, middle, high)

    low, high = (jnp.full_like(mu, end).clip(-largest, largest) for end in link.domain)
    eta = fori_loop(jnp.finfo(mu.dtype).nmant + 16, halve, (low, high))[1]
    first, last = link.domain if link.rises else link.domain[::-1]
    eta = jnp.where(mu == link.means[0], first, jnp.where(mu == link.means[1], last, eta))
    return jnp.where((link.means[0] <= mu) & (mu <= link.means[1]), eta, jnp.nan)


@_inverted.defjvp
def _(primals: tuple[CustomLink, Array], tangents: tuple[CustomLink, Array]) -> tuple[Array, Array]:
    (link, mu), eta = primals, _inverted(*primals)
    inside = (link.means[0] < mu) & (mu < link.means[1])
    safe = jnp.where(inside, eta, min(max(0, link.domain[0] + 0.5), link.domain[1] - 0.5))
    slope = with_slope(link.value, safe)[1]
    shift = jax.jvp(lambda link: link.value(safe), (link,), tangents[:1])[1]
    return eta, jnp.where(inside, (tangents[1] - shift) / slope, 0)


def _interval(domain: Any) -> Interval | None:
    return None if domain is None else (float(domain[0]), float(domain[1]))


def link_from_inverse(inverse: Function, domain: Interval | None = None) -> CustomLink:
    h, domain = Snapshot(inverse), _interval(domain)
    for candidate in (domain,) if domain else _DOMAINS:
        if found := _range_of(h, candidate):
            means, rises = found
            return CustomLink(
                function=h,
                given_domain=domain,
                domain=candidate,
                means=means,
                rises=rises,
                symmetric=candidate == _REAL and means == (0, 1) and rises and _is_symmetric(h),
            )
    raise ValueError("The inverse link must be monotone. Give the `domain` on which it is.")


def _is_symmetric(h: Function) -> bool:
    values = _probe(h, _REAL)
    return bool(np.all(np.abs(np.nan_to_num(values + values[::-1], nan=1) - 1) < 1e-14))


def link_from_cdf(cdf: Function, parameters: tuple[Any, ...]) -> CustomLink:
    if not parameters:
        link = link_from_inverse(cdf)
        if link.means != (0, 1) or not link.rises:
            raise _not_a_cdf(link.means, link.rises)
        return link
    # Only its direction is checked: the parameters may bound its support, or keep it from 0 or 1.
    snapshot = Snapshot(cdf, 1 + len(parameters))
    found = None if is_traced(parameters) else _range_of(snapshot, _REAL, *parameters)
    if found and not found[1]:
        raise _not_a_cdf(*found)
    return CustomLink(function=snapshot, parameters=parameters)


def _not_a_cdf(means: Interval, rises: bool) -> ValueError:
    start, end = means if rises else means[::-1]
    return ValueError(
        f"A distribution function rises from 0 to 1, but this goes from {start:g} to {end:g}."
    )


class _NaturalMean(NamedTuple):
    """A `Mean` that also knows its natural parameter."""

    value: Array
    log: Array
    complement: Array
    log_complement: Array
    natural: Array


@dataclasses.dataclass(frozen=True)
class _Derivative:
    """b', as a value that is equal whenever b is the same, and so compiles once."""

    b: Snapshot

    def __call__(self, theta: Array) -> Array:
        return with_slope(self.b, theta)[1]


class _CanonicalLink(CustomLink):
    name = "canonical"

    def current(self) -> Link:
        if (b := self.function.b).is_current:
            return self
        return family_from_cumulant(b.function, None, False, self.given_domain).link

    def mean(self, eta: Array) -> Mean:
        return _NaturalMean(*super().mean(eta), eta)  # type: ignore[return-value]


class CumulantFamily(Family):
    """The family with log density (y theta - b(theta)) / dispersion + normalizer(y, dispersion)."""

    b: Snapshot = static()
    link: CustomLink = static()
    closed: tuple[bool, bool] = static()  # whether a response can lie at each end of the means
    normalizer: Snapshot | None = static()
    has_dispersion: bool = static()  # type: ignore[misc]
    name = "custom"

    @property
    def means(self) -> Interval:  # type: ignore[override]
        return self.link.means

    @property
    def support(self) -> str:  # type: ignore[override]
        (lowest, highest), (left, right) = self.means, self.closed
        return f"must lie in {'[' if left else '('}{lowest:g}, {highest:g}{']' if right else ')'}"

    @property
    def canonical_link(self) -> Link:
        return self.link

    def supports(self, y: Any) -> Any:
        (lowest, highest), (left, right) = self.means, self.closed
        return (y >= lowest if left else y > lowest) & (y <= highest if right else y < highest)

    def current(self) -> Family:
        b, normalizer = self.b, self.normalizer
        if b.is_current and (normalizer is None or normalizer.is_current):
            return self
        given = None if normalizer is None else normalizer.function
        return family_from_cumulant(b.function, given, self.has_dispersion, self.link.given_domain)

    def _natural(self, mean: Mean) -> Array:
        own = isinstance(mean, _NaturalMean)
        return mean.natural if own else _finite(self.link(mean.value), mean.value)  # type: ignore[attr-defined]

    def _least_loss(self, y: Array) -> Array:
        theta = lax.stop_gradient(_finite(self.link(y), y))
        return self.b(theta) - y * theta

    def loss(self, y: Array, mean: Mean) -> Array:
        theta = self._natural(mean)
        return self.b(theta) - y * theta

    def half_deviance(self, y: Array, mean: Mean) -> Array:
        return jnp.maximum(self.loss(y, mean) - self._least_loss(y), 0)

    def variance(self, mean: Mean) -> Array:
        return with_curvature(self.b, self._natural(mean))[2]

    def information(self, mean: Mean, slope: Mean) -> Array:
        if isinstance(slope, _NaturalMean):
            return slope.value
        variance = self.variance(mean)
        return slope.value**2 / jnp.where(variance > 0, variance, jnp.inf)

    def saturated(self, y: Array, dispersion: Array) -> Array | None:
        if self.normalizer is None:
            return y * jnp.nan
        return self.normalizer(y, dispersion) - self._least_loss(y) / dispersion


def _finite(theta: Array, y: Array) -> Array:
    """A natural parameter far enough out to give the limit, and not so far that y theta cancels."""
    far = jnp.where(y == 0, jnp.finfo(y.dtype).max ** 0.3, 40)
    return jnp.where(jnp.isinf(theta), jnp.sign(theta) * far, theta)


def family_from_cumulant(
    cumulant: Function, normalizer: Function | None, has_dispersion: bool, domain: Interval | None
) -> CumulantFamily:
    b, domain = Snapshot(cumulant), _interval(domain)
    for candidate in (domain,) if domain else _DOMAINS:
        found = _range_of(_Derivative(b), candidate)
        if found and found[1] and not np.isnan(_probe(b, candidate)).all():
            break
    else:
        raise ValueError("The cumulant function must be convex. Give the `domain` on which it is.")
    link = _CanonicalLink(
        function=_Derivative(b), given_domain=domain, domain=candidate, means=found[0]
    )

    def attained(y: float, side: int) -> bool:
        """Whether the loss of a response at this end of the means has a finite limit."""
        if math.isinf(y):
            return False
        values = _probe(lambda theta: b(theta) - y * theta, candidate)[::side]
        return bool(np.abs(values[np.isfinite(values)][:2]).max() < 50)

    closed = attained(link.means[0], 1), attained(link.means[1], -1)
    return CumulantFamily(
        b=b,
        link=link,
        closed=closed,
        normalizer=None if normalizer is None else Snapshot(normalizer, 2),
        has_dispersion=has_dispersion,
    )
