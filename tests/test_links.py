"""Links, families and tail probabilities against mpmath."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from jaxglm import Family, Link, NegativeBinomial, Tweedie, nll
from jaxglm._calculus import stirling_error, with_curvature
from jaxglm._likelihood import Likelihood
from jaxglm._wald import log_pvalue

mp.mp.dps = 60

# The log of the probability, and of its complement.
LOG_PROBABILITY = {
    "logit": lambda e: -mp.log1p(mp.exp(-e)),
    "probit": lambda e: mp.log(mp.ncdf(e)) if e < 0 else mp.log1p(-mp.ncdf(-e)),
    "cauchit": lambda e: mp.log(0.5 + mp.atan(e) / mp.pi),
    "cloglog": lambda e: mp.log(-mp.expm1(-mp.exp(e))) if e < 0 else mp.log1p(-mp.exp(-mp.exp(e))),
    "loglog": lambda e: -mp.exp(-e),
}
MIRROR = {"cloglog": "loglog", "loglog": "cloglog"}
ETAS = [-60, -37.6, -15.1, -14.9, -6.1, -5.9, -4.6, -1, -0.2, 0, 1e-9, 0.7, 3, 6.2, 13.1, 37.6, 60]


@pytest.fixture(autouse=True)
def _float64():
    with jax.enable_x64(True):
        yield


@pytest.mark.parametrize("name", LOG_PROBABILITY)
@pytest.mark.parametrize(("dtype", "rtol"), [("float64", 1e-11), ("float32", 2e-4)])
def test_probabilities_and_two_derivatives_hold_in_the_tails(name, dtype, rtol):
    link, eta = Link.named(name), np.array(ETAS, dtype)
    exact = {
        "log": LOG_PROBABILITY[name],
        "log_complement": lambda e: LOG_PROBABILITY[MIRROR.get(name, name)](-e),
    }
    tiny = np.finfo(dtype).tiny * 1e4
    for field, f in exact.items():
        ours = jax.jit(
            lambda e, field=field: with_curvature(lambda e: getattr(link.mean(e), field), e)
        )
        for order, values in enumerate(ours(eta)):
            wanted = [float(mp.diff(f, mp.mpf(float(e)), order)) for e in eta]
            assert_allclose(values, wanted, rtol=rtol * (1, 1, 10)[order], atol=tiny)
    wanted = [float(mp.exp(exact["log"](mp.mpf(float(e))))) for e in eta]
    assert_allclose(link.inverse(eta), wanted, rtol=rtol, atol=tiny)


@pytest.mark.parametrize(
    "link",
    [
        *LOG_PROBABILITY,
        *("identity", "log", "inverse", "inverse_squared", "sqrt"),
        Link.power(-0.3),
        NegativeBinomial(2.0).canonical_link,
    ],
)
def test_inverse_undoes_the_link(link):
    link, mu = Link.named(link), np.array([1e-100, 1e-12, 0.01, 0.5, 0.9, 1 - 1e-9])
    assert_allclose(jax.jit(lambda mu: link.inverse(link(mu)))(mu), mu, rtol=1e-12)


def test_logarithms_are_exact_to_rounding():
    rng = np.random.default_rng(0)
    x = np.concatenate([np.exp(rng.uniform(-700, 700, 5000)), 1 + rng.normal(size=5000) * 1e-5])
    assert_allclose(jnp.log(jnp.array(x)), np.log(x), rtol=5e-16)
    x = np.concatenate([x, -np.exp(rng.uniform(-40, 0, 5000))])
    assert_allclose(jnp.log1p(jnp.array(x)), np.log1p(x), rtol=8e-16)
    special = jnp.array([0, np.inf, -1, np.nan, 1])
    assert_allclose(jnp.log(special), [-np.inf, np.inf, np.nan, np.nan, 0])


def test_stirling_error():
    x = [1e-8, 0.3, 1, 9.99, 10, 250, 1e9]
    wanted = [
        mp.loggamma(v) - (v - 0.5) * mp.log(v) + v - mp.log(2 * mp.pi) / 2 for v in map(mp.mpf, x)
    ]
    assert_allclose(jax.jit(stirling_error)(jnp.array(x)), np.array(wanted, float), rtol=1e-12)


@pytest.mark.parametrize(
    ("family", "variance"),
    [
        (Family.named("poisson"), lambda m: m),
        (Family.named("gamma"), lambda m: m**2),
        (Family.named("inverse_gaussian"), lambda m: m**3),
        (Tweedie(1.0), lambda m: m),
        (Tweedie(1.4), lambda m: m ** mp.mpf(1.4)),
        (Tweedie(2.0), lambda m: m**2),
        (NegativeBinomial(0.7), lambda m: m + m**2 / mp.mpf(0.7)),
        (NegativeBinomial(1e9), lambda m: m + m**2 / 10**9),
        (NegativeBinomial(np.inf), lambda m: m),
    ],
)
def test_deviance_is_the_integral_of_the_variance_function(family, variance):
    y, mu = np.array([0.3, 4, 1e12, 2e-7]), np.array([2, 0.01, 1e12 + 3e6, 3e-7])
    likelihood = Likelihood.of(family, "identity")
    wanted = [
        mp.quad(lambda t, y=y: (y - t) / variance(t), [m, y]) for y, m in zip(y, mu, strict=True)
    ]
    half_deviance = jax.jit(likelihood.half_deviance)(y, mu)
    assert_allclose(half_deviance, np.array(wanted, float), rtol=1e-7)
    information = jax.jit(likelihood.information)(mu)
    assert_allclose(information, [float(1 / variance(mp.mpf(m))) for m in mu], rtol=1e-12)


@pytest.mark.parametrize(
    "family",
    [
        "gaussian",
        "binomial",
        "poisson",
        "gamma",
        "inverse_gaussian",
        Tweedie(1.5),
        NegativeBinomial(3.0),
    ],
)
def test_canonical_link_makes_observed_curvature_the_expected(family):
    family = Family.named(family)
    likelihood = Likelihood(family, family.canonical_link)
    eta, y = family.canonical_link(jnp.array([0.2, 0.7])), jnp.array([0.9, 0.1])
    observed = jax.jit(lambda eta: with_curvature(lambda e: likelihood.loss(y, e), eta)[2])(eta)
    assert_allclose(observed, jax.jit(likelihood.information)(eta), rtol=1e-11)


@pytest.mark.parametrize("xp", [np, jnp])
def test_log_pvalues_hold_far_past_underflow(xp):
    t = np.array([0, 1e-3, 1, 2.9, 3.1, 4.1, 8, 50, 1e4, 1e30])
    for df in (1, 4, 37.5, 3000):
        x = [mp.mpf(df) / (df + mp.mpf(v) ** 2) for v in t]
        wanted = [float(mp.log(mp.betainc(df / 2, 0.5, 0, v, regularized=True))) for v in x]
        assert_allclose(log_pvalue(xp.asarray(-t), xp.asarray(float(df))), wanted, rtol=1e-9)
    normal = [float(mp.log(2 * mp.ncdf(-v))) for v in t[1:-2]]
    assert_allclose(log_pvalue(xp.asarray(t[1:-2]), None), normal, rtol=1e-9)
    assert_allclose(log_pvalue(xp.asarray(t[1:-2]), xp.asarray(1e9)), normal, rtol=1e-5)


def test_nll_takes_arguments_by_row_and_by_response_as_fit_does():
    eta, y, w = np.zeros((3, 2)), np.arange(6).reshape(3, 2), np.array([1.0, 2.0, 3.0])
    theta, mu = np.array([1.0, 2.0]), np.exp(w)[:, None]
    wanted = -w[:, None] * stats.nbinom.logpmf(y, theta, theta / (theta + mu))
    assert_allclose(nll(eta, y, NegativeBinomial([1, 2]), weights=w, offset=w), wanted)
    by_response = nll(eta, y, NegativeBinomial(theta), offset=theta)
    assert_allclose(by_response, -stats.nbinom.logpmf(y, theta, theta / (theta + np.exp(theta))))
    with pytest.warns(UserWarning, match=r"`weights` .* rows or .* columns"):
        square = nll(eta[:2], y[:2], NegativeBinomial(theta), weights=w[:2])
    assert_allclose(square, nll(eta, y, NegativeBinomial(theta), weights=w)[:2])
    with pytest.raises(ValueError, match=r"`theta` has shape \(2,\)"):
        nll(eta[:, :1], y[:, :1], NegativeBinomial(theta))
    with pytest.raises(ValueError, match=r"row 2, column 1 is -1"):
        nll(eta, 4 - y, "poisson")
    with pytest.raises(ValueError, match="`dispersion` must be positive"):
        nll(eta, y, "quasipoisson", dispersion=-1)
    assert np.isnan(nll(jnp.zeros(1), 2, "quasipoisson", dispersion=-1))
