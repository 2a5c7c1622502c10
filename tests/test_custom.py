"""Links and families made from one function give the built-in answers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import special, stats
from numpy.testing import assert_allclose

import jaxglm
from jaxglm import Family, Link

from cases import HARD, hard_arguments
from simulate import assert_same_fit, problem, quiet_fit

PROBIT = Link.from_cdf(stats.norm.cdf)
POISSON = Family.from_cumulant(jnp.exp, lambda y, dispersion: -special.gammaln(y + 1))
BINOMIAL = Family.from_cumulant(jax.nn.softplus)
GAMMA = Family.from_cumulant(lambda t: -jnp.log(-t), has_dispersion=True)


@pytest.mark.parametrize(
    ("name", "custom"),
    [
        ("tail_probit_outlier", {"link": PROBIT}),
        ("sep_tied_threshold", {"link": PROBIT}),
        ("overshoot_logit", {"family": BINOMIAL, "link": None}),
        ("zeros_one_level", {"family": POISSON, "link": None}),
        ("finite_steep_decay", {"family": POISSON, "link": None}),
        ("skew_gamma_log", {"family": GAMMA}),
        ("start_gamma_inverse", {"link": Link.from_inverse(lambda eta: 1 / eta)}),
    ],
)
def test_hard_inputs(name, custom):
    arguments = hard_arguments(HARD[name])
    assert_same_fit(quiet_fit(**arguments | custom), quiet_fit(**arguments))


def test_what_is_derived_from_one_function():
    assert (POISSON.means, BINOMIAL.means, GAMMA.means) == ((0, np.inf), (0, 1), (0, np.inf))
    assert_allclose(POISSON.canonical_link(jnp.array([1e-9, 7.0])), np.log([1e-9, 7]), rtol=1e-6)
    assert_allclose(jax.grad(PROBIT)(0.5), np.sqrt(2 * np.pi), rtol=1e-6)
    X, y = problem("poisson")
    with pytest.raises(ValueError, match=r"must lie in \(0, inf\)"):
        jaxglm.fit(X, y, GAMMA)
    with pytest.raises(ValueError, match="monotone"):
        Link.from_inverse(jnp.sin)
    with pytest.raises(ValueError, match="from 0 to 1"):
        Link.from_cdf(jnp.tanh)
    with pytest.raises(ValueError, match="convex"):
        Family.from_cumulant(lambda t: -(t**2))


def test_in_batches_formulas_and_the_bootstrap(crabs):
    X, Y = problem("poisson", k=3)
    assert_same_fit(jaxglm.fit(X, Y, POISSON), jaxglm.fit(X, Y[:, 2], "poisson"), 2)
    ours, theirs = (jaxglm.glm("satellites ~ width", crabs, f) for f in (POISSON, "poisson"))
    assert_allclose([ours.aic, ours.null_deviance], [theirs.aic, theirs.null_deviance])
    assert_allclose(ours.cooks_distance, theirs.cooks_distance)
    assert np.isnan(jaxglm.glm("has_satellite ~ width", crabs, BINOMIAL).aic)
    ours, theirs = (
        jaxglm.bootstrap(X, Y[:, 0], f, key=0, n_resamples=50) for f in (POISSON, "poisson")
    )
    assert_allclose(ours.conf_int(), theirs.conf_int())


def test_formulas_that_square_their_argument_keep_the_whole_line():
    squareplus = Link.from_inverse(lambda eta: (eta + jnp.sqrt(eta**2 + 4)) / 2)
    assert (squareplus.domain, squareplus.means) == ((-np.inf, np.inf), (0, np.inf))
    student = Link.from_cdf(lambda eta: 0.5 + eta / jnp.sqrt(2 + eta**2) / 2)
    assert_allclose(student(0.975), 4.302653, rtol=1e-5)


def test_unusable_functions_are_refused_at_once():
    with pytest.raises(ValueError, match="from 0 to 1, but this goes from 1 to 0"):
        Link.from_cdf(lambda eta, scale: stats.norm.sf(eta / scale), 2.0)
    with pytest.raises(ValueError, match=r"jax\.numpy"):
        Link.from_cdf(lambda eta, scale: np.tanh(eta / scale), 2.0)
    with pytest.raises(ValueError, match="elementwise"):
        Link.from_inverse(lambda eta: jax.nn.sigmoid(eta) ** np.arange(60))
    guessing = Link.from_cdf(lambda eta, rate: rate + (1 - rate) * jax.nn.sigmoid(eta), 0.5)
    assert_allclose(guessing.inverse(0.0), 0.75)


def test_float32_with_numpy_constants_and_another_link():
    X, y = problem("poisson")
    family = Family.from_cumulant(lambda t: jnp.exp(t * np.sqrt(1)))
    link = Link.from_inverse(lambda eta: jnp.exp(eta * np.sqrt(1)))
    fit = jaxglm.fit(X, y, family, link=link, dtype="float32")
    assert_allclose(fit.coef, jaxglm.fit(X, y, "poisson").coef, atol=1e-4)


def test_a_function_is_read_anew_for_each_fit_and_never_after_it():
    (X, y), rate, shift = problem("poisson"), 1.0, np.zeros(1)

    def inverse(eta):
        return jnp.exp(rate * eta + jnp.sum(shift))

    link, family = Link.from_inverse(inverse), Family.from_cumulant(inverse)
    first = jaxglm.fit(X, y, "poisson", link=link)
    predicted, rate = first.predict(X), 2.0
    for options in ({"link": link}, {"link": Link.from_inverse(inverse)}, {"family": family}):
        again = jaxglm.fit(X, y, **{"family": "poisson"} | options)
        assert_allclose(2 * again.coef[1:], first.coef[1:])
    shift[0] = 1
    assert_allclose(2 * jaxglm.fit(X, y, "poisson", link=link).coef[0] + 1, first.coef[0])
    assert_allclose(first.predict(X[:5]), predicted[:5])


def test_equal_functions_share_their_programs(compiled):
    X, y = problem("poisson")
    for _ in range(2):
        compiled.clear()
        jaxglm.fit(X, y, "poisson", link=Link.from_inverse(lambda eta: jnp.exp(1.25 * eta)))
    assert not [name for name in compiled if "first" in name]


SOFTPLUS = Link.from_inverse(jax.nn.softplus)


def test_float32_loss_far_out_in_the_tail_of_a_custom_link():
    def loss(eta):
        return jaxglm.nll(eta, 3, "poisson", link=SOFTPLUS)

    for eta in jnp.array([-40.0, -70.0]):
        assert_allclose(jax.value_and_grad(loss)(eta), [np.log(6) - 3 * eta, -3], rtol=1e-5)


@pytest.mark.parametrize(
    ("family", "link"), [("poisson", SOFTPLUS), ("gamma", SOFTPLUS), ("gamma", "log")]
)
def test_float32_never_claims_to_have_converged_far_from_the_optimum(family, link):
    X, y = problem("gamma")
    for size in (1e6, 1e12, 1e18, 1e25):
        exact, fit = (quiet_fit(X, y * size, family, link=link, dtype=d) for d in ("f8", "f4"))
        assert fit.converged or size > 1e12
        if fit.converged:
            assert_allclose([fit.coef, fit.se], [exact.coef, exact.se], rtol=2e-3)


def test_float32_does_not_lose_small_counts_beside_huge_ones():
    X, y = problem("gamma", n=100)
    X[:, 2] = np.arange(100) % 3 == 0
    for low, high in [(1e3, 1e5), (1e9, 1e17), (1e12, 1e26), (1e17, 1e26)]:
        counts = np.round(y * np.where(X[:, 2], high, low))
        exact, fit = (quiet_fit(X, counts, "poisson", dtype=dtype) for dtype in ("f8", "f4"))
        assert fit.converged or high > 1e5
        assert not fit.converged or np.allclose(fit.coef, exact.coef, atol=0.05)
