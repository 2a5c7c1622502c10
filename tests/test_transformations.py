"""`fit` under a caller's jit and vmap, and the precision rule."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxglm
from jaxglm import FitWarning, Status

from simulate import assert_same_fit, problem, quiet_fit


def mixed_batch(k):
    X, Y = problem("poisson", k=k)
    X[:, 1] = np.arange(60) < 10
    weights = np.ones_like(Y)
    Y[:, 1], Y[0, 2], Y[:10, 3:12], weights[:10, 12], weights[0, 13] = 0, np.nan, 0, 0, -1
    return X, Y, weights


def test_callers_vmap_and_jit_give_the_same_fits_and_statuses():
    X, Y, weights = mixed_batch(16)
    with (
        jax.enable_x64(True),
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
    ):
        fit = jax.jit(jax.vmap(lambda y, w: jaxglm.fit(X, y, "poisson", weights=w), 1))(Y, weights)
        assert fit.predict(X).shape == Y.shape
        assert fit.pvalue.shape == (16, 4)
    assert_array_equal(np.asarray(fit.status)[[2, 13]], Status.INVALID_INPUT)
    for j in set(range(16)) - {2, 13}:
        assert_same_fit(fit, quiet_fit(X, Y[:, j], "poisson", weights=weights[:, j]), j)


def test_a_long_vmap_is_a_batch_of_several_blocks():
    X, Y, weights = mixed_batch(2100)
    with jax.enable_x64(True):
        fit = jax.vmap(lambda y, w: jaxglm.fit(X, y, "poisson", weights=w), 1)(Y, weights)
    for j in (0, 1, 3, 11, 12, 2099):
        assert_same_fit(fit, quiet_fit(X, Y[:, j], "poisson", weights=weights[:, j]), j)


def test_a_vmap_with_an_x_for_each_fit_in_several_blocks():
    X, Y, weights = mixed_batch(600)
    Xs = X * np.linspace(1, 2, 600)[:, None, None]
    with jax.enable_x64(True):
        fit = jax.vmap(lambda X, y, w: jaxglm.fit(X, y, "poisson", weights=w))(Xs, Y.T, weights.T)
    for j in (0, 1, 3, 12, 599):
        assert_same_fit(fit, quiet_fit(Xs[j], Y[:, j], "poisson", weights=weights[:, j]), j)


def test_host_data_inside_jit_stay_float64_and_leave_no_trace():
    X, y = problem("poisson")
    seen = []

    @jax.jit
    def predict(new):
        seen.append(jaxglm.fit(X, y, "poisson"))
        return seen[0].predict(new)

    assert_allclose(predict(jnp.asarray(X)), seen[0].predict(X), rtol=1e-5)
    for value in (seen[0].coef, seen[0].cov, seen[0].pvalue, seen[0].predict(X)):
        assert type(value) is np.ndarray
        assert value.dtype == np.float64
    assert jnp.asarray(X).dtype == jnp.asarray(y).dtype == jnp.float32


@pytest.mark.parametrize("family", ["poisson", "binomial"])
def test_float32_converges_on_calendar_years(family):
    X, y = problem(family, n=200)
    X[:, 0] = np.round(2010 + 5 * X[:, 0])
    X = X.astype(np.float32)
    exact, fit = jaxglm.fit(X, y, family), jaxglm.fit(jnp.asarray(X), jnp.asarray(y), family)
    assert isinstance(fit.coef, jax.Array)
    assert (fit.coef.dtype, exact.coef.dtype) == (np.float32, np.float64)
    assert fit.status == Status.CONVERGED
    assert_allclose(fit.coef / exact.se, exact.statistic, atol=1e-4)
    assert_allclose(fit.se, exact.se, rtol=1e-4)
    narrow = jaxglm.fit(X, y, family, dtype="float32")
    assert type(narrow.coef) is np.ndarray
    assert_array_equal(narrow.coef, fit.coef)


@pytest.mark.parametrize(("family", "link"), [("binomial", "log"), ("negative_binomial", "log")])
def test_float32_arrays_stay_float32_when_x64_is_on(family, link):
    def everything(X, y):
        fit = jaxglm.fit(X, y, family, link=link)
        return fit, fit.pvalue, fit.predict(X)

    with jax.enable_x64(True):
        results = jax.eval_shape(everything, jnp.ones((9, 2), "float32"), jnp.ones(9, "float32"))
    assert {x.dtype.name for x in jax.tree.leaves(results)} == {"float32", "int32", "bool"}


def test_float32_says_when_it_is_too_coarse():
    X, y = problem("poisson", n=200)
    X[:, 0] = 1.7e9 + 100 * X[:, 0]
    with pytest.warns(FitWarning, match="Aliased.*column 0"):
        jaxglm.fit(jnp.asarray(X), jnp.asarray(y), "poisson")


def test_narrowing_float64_predictors_warns():
    X, y = problem("poisson", n=200)
    with pytest.warns(FitWarning, match="narrows"):
        assert jaxglm.fit(X, jnp.asarray(y), "poisson").coef.dtype == jnp.float32
    assert jaxglm.fit(X, jnp.asarray(y, int), "poisson").coef.dtype == np.float64


def test_small_problems_share_their_compilation(caplog):
    jaxglm.fit(*problem("poisson"), "poisson")
    with jax.log_compiles():
        for n, p in [(30, 1), (100, 5), (255, 7)]:
            jaxglm.fit(*problem("poisson", n, p), "poisson", weights=np.ones(n))
    assert "Compiling" not in caplog.text
