"""Derivatives of fits and of `nll`, against finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import jaxglm
from jaxglm import Descent, ElasticNet, Link, NegativeBinomial, Tweedie

from simulate import problem

# The data to simulate, and the keywords of `fit` as a function of two numbers near 1.
MODELS = {
    "gaussian": ("gaussian", lambda a, b: {"family": "gaussian", "link": "log"}),
    "binomial": (
        "binomial",
        lambda a, b: {"family": "quasibinomial", "link": "probit", "trials": 2 * a},
    ),
    "poisson": ("poisson", lambda a, b: {"family": "poisson", "link": Link.power(0.3 * a)}),
    "gamma": (
        "gamma",
        lambda a, b: {"family": "gamma", "link": "log", "penalty": ElasticNet(a / 9, 0, True)},
    ),
    "inverse gaussian": (
        "gamma",
        lambda a, b: {"family": "inverse_gaussian", "link": "log", "solver": Descent()},
    ),
    "tweedie": ("gamma", lambda a, b: {"family": Tweedie(1.5 * a), "freq_weights": 2 * b}),
    "given theta": ("negative_binomial", lambda a, b: {"family": NegativeBinomial(2 * a)}),
    "estimated theta": (
        "negative_binomial",
        lambda a, b: {"family": NegativeBinomial(method="ml")},
    ),
    "cox-reid": ("negative_binomial", lambda a, b: {"family": NegativeBinomial()}),
}


@pytest.fixture
def _float64():
    with jax.enable_x64(True):
        yield


def outputs_along(model):
    """A fit's results as a function of all its inputs at once, a point, and a direction."""
    kind, keywords = MODELS[model]
    X, y = problem(kind, n=40, p=2)
    rng = np.random.default_rng(1)
    point, unravel = ravel_pytree(
        (X, y + 0.25, rng.uniform(1, 2, 40), rng.normal(0, 0.02, 40), 1.0, 1.0)
    )

    def outputs(inputs):
        X, y, weights, offset, a, b = inputs
        fit = jaxglm.fit(X, y, weights=weights, offset=offset, **keywords(a, b))
        scalars = [fit.deviance, fit.dispersion, 0.0 if fit.theta is None else fit.theta]
        xp = jnp if isinstance(fit.coef, jax.Array) else np
        spread = [] if "penalty" in keywords(a, b) else [fit.se, fit.cov[1]]
        return xp.concatenate([fit.coef, *spread, xp.array(scalars)])

    def on_host(x):
        values = outputs(jax.tree.map(np.asarray, unravel(x)))
        assert np.isfinite(values).all()
        return values

    return lambda x: outputs(unravel(x)), on_host, point, rng.normal(size=len(point)) / 3


@pytest.mark.usefixtures("_float64")
@pytest.mark.parametrize("model", MODELS)
def test_reverse_mode_against_finite_differences(model):
    f, on_host, point, direction = outputs_along(model)
    jacobian = jax.jit(jax.jacrev(f))(point)
    wanted = (on_host(point + 1e-4 * direction) - on_host(point - 1e-4 * direction)) / 2e-4
    assert_allclose(jacobian @ direction, wanted, rtol=2e-5, atol=1e-6)


@pytest.mark.usefixtures("_float64")
@pytest.mark.parametrize("model", ["binomial", "estimated theta"])
def test_forward_mode_and_second_derivatives(model):
    f, on_host, point, direction = outputs_along(model)

    def along(t):
        return f(point + t * direction)

    second, first = jax.jit(jax.jacrev(lambda t: (jax.jacfwd(along)(t),) * 2, has_aux=True))(0.0)
    values = np.array([on_host(point + t * direction) for t in np.arange(-2, 3) / 100])
    assert_allclose(first, np.array([1, -8, 0, 8, -1]) @ values / 0.12, rtol=1e-5, atol=1e-7)
    assert_allclose(second, np.array([-1, 16, -30, 16, -1]) @ values / 12e-4, rtol=1e-3, atol=1e-5)


@pytest.mark.usefixtures("_float64")
def test_failed_fits_aliased_columns_and_absent_rows_put_no_nan_in_gradients():
    X, Y = problem("poisson", n=40, p=2, k=4)
    X, weights = np.c_[X, X.sum(axis=1)], np.r_[0.0, np.ones(39)]
    X[0], Y[0], Y[:, 1], Y[5, 2] = np.nan, np.nan, 0, np.nan

    def total(fit):
        return jnp.sum(fit.coef**2) + jnp.nansum(fit.se) + jnp.sum(fit.deviance)

    def one(X, y):
        return total(jaxglm.fit(X, y, "poisson", weights=weights))

    of_batch = jax.jit(jax.grad(one, (0, 1)))(X, Y)
    each = jax.jit(jax.vmap(jax.grad(one, (0, 1)), (None, 1)))(X, Y)
    assert_array_equal(each[0][1:3], 0)
    assert_allclose(of_batch[0], each[0].sum(axis=0), rtol=1e-7, equal_nan=False)
    assert_allclose(of_batch[1], each[1].T, rtol=1e-7, equal_nan=False)
    assert np.abs(of_batch[0][1:, :2]).min() > 0


@pytest.mark.parametrize(
    ("family", "options", "law"),
    [
        ("gaussian", {"link": "log", "weights": 4.0}, lambda mu: stats.norm(mu, (0.3 / 4) ** 0.5)),
        ("binomial", {"trials": 9, "dispersion": 1}, lambda mu: stats.binom(9, mu / (1 + mu))),
        ("poisson", {"dispersion": 1}, stats.poisson),
        ("gamma", {"link": "log"}, lambda mu: stats.gamma(1 / 0.3, scale=0.3 * mu)),
        ("inverse_gaussian", {"link": "log"}, lambda mu: stats.invgauss(0.3 * mu, scale=1 / 0.3)),
        (NegativeBinomial(2.5), {"dispersion": 1}, lambda mu: stats.nbinom(2.5, 2.5 / (2.5 + mu))),
    ],
)
def test_nll_against_scipy(family, options, law):
    eta = np.linspace(-3, 4, 50)
    distribution = law(np.exp(eta))
    y = distribution.rvs(random_state=0)
    wanted = -getattr(distribution, "logpmf", getattr(distribution, "logpdf", None))(y)
    assert_allclose(jaxglm.nll(eta, y, family, **{"dispersion": 0.3} | options), wanted, rtol=1e-11)


def test_nll_without_a_density_is_half_the_deviance():
    X, y = problem("poisson")
    fit = jaxglm.fit(X, y, Tweedie(1.3))
    assert_allclose(
        jaxglm.nll(fit.predict(X, scale="link"), y, Tweedie(1.3)).sum(), fit.deviance / 2
    )
    assert_array_equal(jaxglm.nll([np.nan, 0], [np.nan, 0], "quasipoisson", weights=[0, 2]), [0, 2])
    with pytest.raises(ValueError, match="does not match `eta`"):
        jaxglm.nll(X[:, :1], y, "poisson")
    with pytest.raises(ValueError, match="must not be negative"):
        jaxglm.nll(y, -y, "poisson")


@pytest.mark.parametrize(
    ("family", "link", "reach"),
    [
        *(("binomial", link, 1e4) for link in ("logit", "probit", "cloglog", "loglog", "cauchit")),
        (NegativeBinomial(2.0), "log", 1e4),
        ("poisson", "log", 80),
        (Tweedie(1.5), "log", 80),
    ],
)
def test_nll_gradients_are_finite_in_float32_tails(family, link, reach):
    eta = jnp.repeat(jnp.array([-reach, -70, -20, -9.3, 0, 9.3, 20, 70, reach]), 2)
    y = jnp.tile(jnp.array([0.0, 1.0]), 9)
    loss, pull = jax.vjp(lambda eta: jaxglm.nll(eta, y, family, link=link), eta)
    (gradient,) = pull(jnp.ones_like(loss))
    assert loss.dtype == jnp.float32
    assert np.isfinite(loss + gradient).all()
    assert gradient[1] < 0 < gradient[-2]
    if link == "logit":
        assert_allclose(gradient, np.where(y, -special.expit(-eta), special.expit(eta)), rtol=1e-5)
