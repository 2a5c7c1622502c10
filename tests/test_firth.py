"""Firth's correction: against brglm2's answers, and against the adjusted score equation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

import jaxglm
from jaxglm import Firth

from cases import REFERENCE, reference_arguments
from simulate import assert_same_fit, problem


def adjusted_score(X, y, coef):
    """Of a logistic regression."""
    X = np.column_stack([np.ones(len(X)), X])
    mu = special.expit(X @ coef)
    leverage = (np.linalg.qr(X * np.sqrt(mu * (1 - mu))[:, None]).Q ** 2).sum(axis=1)
    return (y - mu + leverage * (0.5 - mu)) @ X


@pytest.mark.parametrize("name", [name for name in REFERENCE if REFERENCE[name].get("firth")])
def test_matches_r(name):
    fit, expect = jaxglm.fit(**reference_arguments(REFERENCE[name])), REFERENCE[name]["expect"]
    for field in ("coef", "se", "deviance"):
        assert_allclose(getattr(fit, field), expect[field], rtol=1e-6, err_msg=field)
    assert_allclose(fit.pvalue, expect["p"], rtol=1e-6)


def test_separated_and_empty_responses_in_a_batch_are_finite():
    X, Y = problem("binomial", n=14, p=4, k=300)
    Y[:, 0], Y[:, 1] = 0, X[:, 0] > 0
    fits = jaxglm.fit(X, Y, "binomial", penalty=Firth())
    for j in range(300):
        assert_allclose(adjusted_score(X, Y[:, j], fits.coef[j]), 0, atol=1e-6)
    assert_same_fit(fits, jaxglm.fit(X, Y[:, 1], "binomial", penalty=Firth()), 1, rtol=1e-6)


def test_saturated_poisson_cells_gain_half_a_count():
    fit = jaxglm.fit([[0], [1]], [0, 7], "poisson", offset=np.log([2, 3]), penalty=Firth())
    assert_allclose(fit.predict([[0], [1]], offset=0), [0.5 / 2, 7.5 / 3], rtol=1e-7)


def test_aliased_columns_are_left_out():
    X, y = problem("binomial")
    with pytest.warns(jaxglm.FitWarning, match="Aliased"):
        fit = jaxglm.fit(np.c_[X, X[:, 0] - X[:, 1]], y, "binomial", penalty=Firth())
    assert_allclose(adjusted_score(X, y, fit.coef[:-1]), 0, atol=1e-7)


def test_resamples_equal_fits_to_repeated_rows():
    X, y = problem("binomial", n=20)
    result = jaxglm.bootstrap(X, y, "binomial", key=0, n_resamples=200, penalty=Firth())
    at = np.repeat(np.arange(20), result.resample_weights(3).astype(int))
    assert_allclose(adjusted_score(X[at], y[at], result.coef[3]), 0, atol=1e-6)
    assert np.isfinite(result.conf_int()).all()


def test_gradient_under_a_link_where_the_adjustment_is_no_penalty():
    X, y = problem("binomial", n=20)

    def total(X):
        fit = jaxglm.fit(X, y, "binomial", link="probit", penalty=Firth())
        return fit.coef[1] + fit.se[2]

    with jax.enable_x64(True):
        gradient = np.array(jax.jit(jax.grad(total))(jnp.array(X)))
    nudge = 1e-4 * np.random.default_rng(0).normal(size=X.shape)
    assert_allclose(np.vdot(gradient, nudge), (total(X + nudge) - total(X - nudge)) / 2, rtol=1e-3)


def test_refusals():
    X, y = problem("poisson")
    with pytest.raises(ValueError, match="binomial and Poisson"):
        jaxglm.fit(X, y, "quasipoisson", penalty=Firth())
    with pytest.raises(ValueError, match="Descent"):
        jaxglm.fit(X, y, "poisson", penalty=Firth(), solver=jaxglm.Descent())
