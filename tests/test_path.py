"""`path`: each point is an optimum, and cross-validation equals a loop over folds."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, special, stats

import jaxglm

from simulate import kkt_residual, problem

X, y = problem("binomial", n=90, p=7)


def assert_optimal(result, X, y, l1_ratio=1, factor=1.0):
    for alpha, coef in zip(result.alphas, result.coef, strict=True):
        assert kkt_residual(X, y, coef, alpha, l1_ratio, factor) < 1e-6


@pytest.mark.parametrize("l1_ratio", [1, 0.4])
def test_starts_at_the_smallest_alpha_that_zeroes_everything(l1_ratio):
    result = jaxglm.path(X, y, "binomial", l1_ratio=l1_ratio)
    assert_allclose(result.alphas[0], np.abs((y - y.mean()) @ X).max() / 90 / l1_ratio)
    assert [coef[1:].any() for coef in result.coef[:2]] == [False, True]
    assert_optimal(result, X, y, l1_ratio)


def test_ridge_with_alphas_in_the_callers_order():
    result = jaxglm.path(X, y, "binomial", l1_ratio=0, alphas=[0.1, 3, 0.001])
    assert_array_equal(result.alphas, [0.1, 3, 0.001])
    assert_optimal(result, X, y, 0)


def test_wide_sparse_matrix_with_a_free_column():
    X, y = problem("binomial", n=60, p=20_000)
    X, factor = np.where(X > 1.5, X, 0), np.r_[0, np.ones(19_999)]
    result = jaxglm.path(sparse.csr_array(X), y, "binomial", factor=factor, n_alphas=30)
    assert_array_equal(np.flatnonzero(result.coef[0]), [0, 1])
    assert_optimal(result, X, y, factor=factor)
    repeated = result.alphas[[5] * 20 + [7]]  # which show no trend to follow
    again = jaxglm.path(sparse.csr_array(X), y, "binomial", factor=factor, alphas=repeated)
    assert_optimal(again, X, y, factor=factor)


def test_cross_validation_equals_a_loop_over_folds():
    labels, weights = np.array(list("abc"))[np.arange(90) % 4 % 3], 1 + np.arange(90) % 5
    result = jaxglm.path(X, y, "binomial", folds=labels, weights=weights)
    means, sizes = [], []
    for label in "abc":
        out = labels == label
        fits = jaxglm.path(X, y, "binomial", alphas=result.alphas, weights=weights * ~out)
        eta = fits.coef[:, :1] + fits.coef[:, 1:] @ X[out].T
        means.append(np.average(-2 * special.log_expit((2 * y[out] - 1) * eta), 1, weights[out]))
        sizes.append(weights[out].sum())
    mean = np.average(means, 0, sizes)
    se = np.sqrt(np.average((means - mean) ** 2, 0, sizes) / 2)
    assert_allclose([result.cv_deviance, result.cv_se], [mean, se], rtol=1e-6)
    assert result.best_alpha == result.alphas[mean.argmin()]
    assert result.one_se_alpha == result.alphas[mean <= mean.min() + se[mean.argmin()]][0]
    assert len(result.plot(names=["$a$", *"bcdefg"]).get_legend().texts) == 7
    assert result.plot_cv().get_xscale() == "log"


def test_random_folds_follow_the_key_and_work_under_jit():
    def curve(X, key):
        return jaxglm.path(X, y, "binomial", folds=3, key=key, n_alphas=4).cv_deviance

    with jax.enable_x64(True):
        assert_allclose(jax.jit(curve)(X, jax.random.key(1)), curve(X, 1), rtol=1e-5)
    assert not np.allclose(curve(X, 1), curve(X, 2))


def test_a_constant_response_is_reported():
    with pytest.warns(jaxglm.FitWarning, match="SEPARATED"):
        assert not jaxglm.path(X, 0 * y, "binomial", n_alphas=3).coef[:, 1:].any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"folds": 1}, "from 2 to 90"),
        ({"folds": 91}, "from 2 to 90"),
        ({"folds": [0, 1]}, "one label per row"),
        ({"alphas": [1, -1]}, "not negative"),
        ({"alphas": []}, "shape"),
        ({"weights": np.ones((90, 2))}, "one response"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        jaxglm.path(X, y, "binomial", **options)


def test_an_estimated_theta_cannot_hide_a_bad_fit_from_cross_validation():
    X, y = problem("negative_binomial", n=90, p=7)
    folds = np.arange(90) % 2
    result = jaxglm.path(X, y, "negative_binomial", alphas=[9, 0.05], folds=folds)
    loglik = 0
    for out in (folds == 0, folds == 1):
        fits = jaxglm.path(X, y, "negative_binomial", alphas=[9, 0.05], weights=~out)
        mu, theta = np.exp(fits.coef[:, 0] + X[out] @ fits.coef[:, 1:].T), fits.theta
        loglik += stats.nbinom.logpmf(y[out, None], theta, theta / (theta + mu)).sum(axis=0)
    assert_allclose(np.diff(result.cv_deviance), -2 * np.diff(loglik) / 90, rtol=1e-6)


def test_no_valid_fit_without_the_penalized_columns():
    arguments = [[1.0], [2], [3], [4]], np.array([2, 3, 7, 8]), "gamma"
    with pytest.raises(ValueError, match="give `alphas`"):
        jaxglm.path(*arguments, intercept=False)
    coef = jaxglm.path(*arguments, intercept=False, alphas=[0.1]).coef
    assert_allclose(coef, [[1 / (np.dot([1, 2, 3, 4], arguments[1]) / 4 + 0.1)]], rtol=1e-7)
