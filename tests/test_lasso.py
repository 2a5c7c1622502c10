"""The elastic net: against glmnet's answers, and against its own optimality conditions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxglm
from jaxglm import ElasticNet, Status

from cases import REFERENCE, reference_arguments
from simulate import kkt_residual, problem, quiet_fit


@pytest.mark.parametrize("name", [name for name in REFERENCE if REFERENCE[name].get("penalty")])
def test_matches_r_with_exact_zeros(name):
    fit = jaxglm.fit(**reference_arguments(REFERENCE[name]))
    assert_allclose(fit.coef, REFERENCE[name]["expect"]["coef"], rtol=1e-6, atol=0)
    assert np.isnan(fit.se).all()
    assert not fit.aliased.any()


@pytest.mark.parametrize("seed", range(12))
def test_kkt_with_correlated_repeated_and_badly_scaled_columns(seed):
    rng = np.random.default_rng(seed)
    X, y = problem("binomial", n=rng.integers(8, 200), p=14, seed=seed)
    X = (X + rng.choice([0, 1, 30]) * X[:, :1]) * 10 ** rng.uniform(-2, 2, 14) + rng.normal(size=14)
    X[:, 5], X[:, 6] = X[:, 4], 3.0
    alpha, l1_ratio = 10 ** rng.uniform(-4, -1), rng.choice([1, 1, 0.5])
    fit = jaxglm.fit(X, y, "binomial", penalty=ElasticNet(alpha, l1_ratio))
    assert kkt_residual(X, y, fit.coef, alpha, l1_ratio) < 1e-6
    assert fit.coef[7] == 0


@pytest.mark.parametrize(("p", "l1_ratio"), [(120, 1.0), (120, 0.3), (20_000, 1.0), (20_000, 0.0)])
def test_more_columns_than_rows(p, l1_ratio):
    X, y = problem("binomial", n=40, p=p)
    fit = jaxglm.fit(X, y, "binomial", penalty=ElasticNet(0.02, l1_ratio))
    assert kkt_residual(X, y, fit.coef, 0.02, l1_ratio) < 1e-6
    if l1_ratio == 1:
        assert fit.df_resid == 40 - np.count_nonzero(fit.coef) > 0


def test_factors_and_standardization():
    X, y = problem("binomial", p=14)
    factor, sd = np.arange(14) / 7, X.std(axis=0)
    fit = jaxglm.fit(X, y, "binomial", penalty=ElasticNet(0.03, 0.8, True, factor))
    assert kkt_residual(X / sd, y, fit.coef * np.r_[1, sd], 0.03, 0.8, factor) < 1e-7
    assert fit.coef[1] != 0
    assert 0 in fit.coef


@pytest.mark.parametrize(
    ("family", "link", "alpha", "slope"),
    [
        ("gamma", "inverse", 0.2, lambda y, eta, _: 1 / eta - y),
        ("gaussian", "log", 0.5, lambda y, eta, _: (y - np.exp(eta)) * np.exp(eta)),
        ("negative_binomial", "log", 0.2, lambda y, e, t: (y - np.exp(e)) / (1 + np.exp(e) / t)),
    ],
)
def test_other_families(family, link, alpha, slope):
    X, y = problem(family, p=7)
    fit = jaxglm.fit(X, y, family, link=link, penalty=ElasticNet(alpha, 1))
    assert kkt_residual(X, y, fit.coef, alpha, 1, slope=lambda e: slope(y, e, fit.theta)) < 1e-6
    assert 0 < np.count_nonzero(fit.coef[1:]) < 7


def test_a_batch_with_its_own_alphas_and_a_degenerate_response():
    X, Y = problem("binomial", n=1500, p=14, k=200)
    Y[:, 3], alphas = 0, np.geomspace(1e-4, 0.1, 200)
    fits = quiet_fit(X, Y, "binomial", penalty=ElasticNet(alphas, 1))
    assert_array_equal(fits.status, np.where(np.arange(200) == 3, Status.SEPARATED, 0))
    for j in np.flatnonzero(fits.converged):
        assert kkt_residual(X, Y[:, j], fits.coef[j], alphas[j], 1) < 1e-6


def test_gradients_pass_through_the_coefficients_left_in():
    X, y = problem("binomial", p=6)

    def coef(alpha, X):
        return jaxglm.fit(X, y, "binomial", penalty=ElasticNet(alpha, 0.7)).coef

    with jax.enable_x64(True):
        by_alpha, by_X = jax.jacrev(coef, (0, 1))(0.05, jnp.array(X))
    nudge = np.random.default_rng(0).normal(size=X.shape)
    numerical = (coef(0.05 + 1e-5, X + 1e-5 * nudge) - coef(0.05 - 1e-5, X - 1e-5 * nudge)) / 2e-5
    assert 0 in numerical
    assert_allclose(np.array(by_alpha) + np.tensordot(np.array(by_X), nudge), numerical, rtol=1e-4)


def test_bootstrap_resamples_are_lasso_fits():
    (X, y), lasso = problem("binomial", p=14), ElasticNet(0.04, 1)
    result = jaxglm.bootstrap(X, y, "binomial", key=0, n_resamples=100, penalty=lasso)
    alone = jaxglm.fit(X, y, "binomial", freq_weights=result.resample_weights(7), penalty=lasso)
    assert_allclose(result.coef[7], alone.coef, rtol=1e-6)
    assert_array_equal(result.conf_int(), result.conf_int(method="percentile"))


def test_refusals():
    X, y = problem("poisson")
    with pytest.raises(ValueError, match="exact zeros"):
        jaxglm.fit(X, y, "poisson", penalty=ElasticNet(1, 0.5), solver=jaxglm.Descent())
    with pytest.raises(ValueError, match='method="ml" only'):
        jaxglm.fit(X, y, jaxglm.NegativeBinomial(method="cox_reid"), penalty=ElasticNet(1, 1))


def test_wide_and_strongly_correlated():
    X, y = problem("binomial", n=40, p=120)
    X += 5 * X[:, :1]
    fit = jaxglm.fit(X, y, "binomial", penalty=ElasticNet(1e-3, 1))
    assert kkt_residual(X, y, fit.coef, 1e-3, 1) < 1e-6
    assert fit.n_iter < 25


def test_a_free_column_that_separates_some_rows():
    X, y = [[0, -1], [0, 1], [0, 2], [0, 0], [1, 1], [1, -2]], [0, 1, 0, 1, 1, 1]
    fit = quiet_fit(X, y, "binomial", penalty=ElasticNet(0.1, 1, factor=[0, 1]))
    assert (fit.status, fit.df_resid) == (Status.SEPARATED, 4)
    assert_array_equal(fit.diverged, [False, True, False])
