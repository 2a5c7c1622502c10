"""Small seeded problems, and comparisons of fits."""

import warnings

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import jaxglm


def problem(family, n=60, p=3, k=None, seed=0):
    """X and y, or k columns of y, with moderate effects under the log or logit link."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, p))
    eta = 0.5 + X @ rng.normal(0, 0.5 / np.sqrt(max(p, 1)), (p, k) if k else p)
    draw = {
        "binomial": lambda: rng.binomial(1, special.expit(eta)),
        "poisson": lambda: rng.poisson(np.exp(eta)),
        "negative_binomial": lambda: rng.poisson(rng.gamma(2, np.exp(eta + 1) / 2)),
        "gamma": lambda: rng.gamma(5, np.exp(eta) / 5),
        "gaussian": lambda: rng.normal(np.exp(eta), 0.3),
    }
    return X, draw[family]().astype(float)


def quietly(f, *args, **kwargs):
    with warnings.catch_warnings(action="ignore", category=jaxglm.FitWarning):
        return f(*args, **kwargs)


def quiet_fit(*args, **kwargs):
    return quietly(jaxglm.fit, *args, **kwargs)


def assert_same_fit(fit, other, at=(), rtol=1e-7):
    """`fit`, or the part `at` of a batch, equals `other` in all that is determined."""
    for name in ("status", "aliased", "diverged"):
        assert_array_equal(np.asarray(getattr(fit, name))[at], getattr(other, name), err_msg=name)
    finite = ~np.asarray(other.diverged)
    assert_allclose(
        np.asarray(fit.coef)[at][finite], other.coef[finite], rtol=rtol, atol=rtol / 100
    )
    for name in ("se", "deviance", "dispersion", "df_resid"):
        values = np.asarray(getattr(fit, name))[at]
        assert_allclose(values, getattr(other, name), rtol=rtol, atol=1e-12, err_msg=name)


def kkt_residual(X, y, coef, alpha, l1_ratio, factor=1.0, slope=None):
    """The largest gradient that an elastic net leaves unbalanced, relative to alpha.

    `slope` gives that of each row's log-likelihood from its linear predictor; by default, logistic.
    """
    eta = coef[0] + X @ coef[1:]
    residual = y - special.expit(eta) if slope is None else slope(eta)
    b, l1 = coef[1:], alpha * factor * l1_ratio
    force = residual @ X / len(y) - alpha * factor * (1 - l1_ratio) * b
    excess = np.where(b == 0, np.maximum(np.abs(force) - l1, 0), np.abs(force - l1 * np.sign(b)))
    return max(excess.max(), abs(residual.mean())) / alpha
