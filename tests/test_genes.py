"""Negative binomial batches with theta estimated: calibration, and the answers of other methods."""

from types import SimpleNamespace

import jax
import mpmath
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

from jaxglm import Status, glm
from jaxglm._data import Rows
from jaxglm._theta import theta_derivatives

from simulate import quietly

EFFECT = "group[T.b]"
K = 4000
GENES = {3: slice(0, K), 6: slice(K, 2 * K), 54: slice(2 * K, 2 * K + 20)}  # by samples per group
SILENT = 2 * K + 20  # a gene with no counts in one group


@pytest.fixture(scope="module")
def study():
    """Null genes with means from 5 to 2,000 and thetas from 1 to 20, in unequal libraries.

    These programs are slow to compile, so every sample size is in one batch, by frequency weights,
    and an empty column gives the reduced model the full one's shape.
    """
    rng, k = np.random.default_rng(0), SILENT + 1
    size = rng.uniform(0.7, 1.4, 12)
    mean, theta = np.exp(rng.uniform(np.log([[5], [1]]), np.log([[2000], [20]]), (2, k)))
    counts, repeats = rng.poisson(rng.gamma(theta, size[:, None] * mean / theta)), np.ones((12, k))
    repeats[6:, GENES[3]], repeats[6:, SILENT], repeats[:, GENES[54]] = 0, 0, 9
    counts[:6, SILENT] = [0, 90, 0, 150, 0, 60]
    samples = pd.DataFrame({"group": ["a", "b"] * 6, "size": size, "empty": 0.0})
    options = {"responses": counts, "exposure": "size", "freq_weights": repeats}
    full, reduced = (
        quietly(glm, formula, samples, "negative_binomial", **options)
        for formula in ("~ group", "~ empty")
    )

    def rows(j):
        at = np.repeat(np.arange(12), repeats[:, j].astype(int))
        return np.c_[np.ones(12), samples.group == "b"][at], counts[at, j], size[at]

    return SimpleNamespace(wald=full.table(EFFECT), ratio=full.anova(reduced), full=full, rows=rows)


@pytest.mark.parametrize("per_group", [3, 6])
def test_null_genes_are_calibrated(study, per_group):
    for table in (study.wald, study.ratio):
        pvalues = table["pvalue"][GENES[per_group]].dropna()
        assert len(pvalues) > 0.998 * K
        assert abs(np.mean(pvalues < 0.05) - 0.05) < 3 * np.sqrt(0.05 * 0.95 / K)
        assert np.sum(stats.false_discovery_control(pvalues) < 0.05) <= 1


def direct_fit(X, y, size, theta):
    """The log-likelihood at its maximum over the coefficients, and Cox and Reid's adjustment."""
    coef = np.linalg.lstsq(X, np.log((y + 0.5) / size))[0]
    for _ in range(40):
        mu = size * np.exp(X @ coef)
        information = (X.T * mu / (1 + mu / theta)) @ X
        coef += np.linalg.solve(information, X.T @ ((y - mu) / (1 + mu / theta)))
    loglik = stats.nbinom.logpmf(y, theta, theta / (theta + mu)).sum()
    return loglik, np.linalg.slogdet(information)[1] / 2


@pytest.mark.parametrize("per_group", GENES)
def test_theta_and_likelihood_ratios_against_scipy(study, per_group):
    df, thetas = 2 * per_group - 2, study.full.theta[GENES[per_group]]
    cox_reid = df < 100

    def best(X, y, size):
        def loss(log_theta):
            loglik, adjustment = direct_fit(X, y, size, np.exp(log_theta))
            return cox_reid * adjustment - loglik

        return np.exp(optimize.minimize_scalar(loss, bounds=(-3, 8), options={"xatol": 1e-9}).x)

    for j in thetas[thetas < 30].index[:4]:
        X, y, size = study.rows(j)
        theta = best(X, y, size)
        assert_allclose(thetas[j], theta, rtol=1e-5)
        null = direct_fit(X[:, :1], y, size, theta if cox_reid else best(X[:, :1], y, size))[0]
        statistic = 2 * (direct_fit(X, y, size, theta)[0] - null)
        pvalue = (stats.f(1, df) if cox_reid else stats.chi2(1)).sf(statistic)
        assert_allclose(study.ratio.loc[j, ["statistic", "pvalue"]], [statistic, pvalue], rtol=1e-5)


def test_a_gene_with_no_counts_in_one_group_has_a_likelihood_ratio_test(study):
    assert study.wald.loc[SILENT, ["se", "pvalue", "padj"]].isna().all()
    (X, y, size), theta, row = study.rows(SILENT), study.full.theta[SILENT], study.ratio.loc[SILENT]
    limit = direct_fit(X[y > 0, :1], y[y > 0], size[y > 0], theta)[0]
    null = direct_fit(X[:, :1], y, size, theta)[0]
    assert_allclose(row["statistic"], 2 * (limit - null), rtol=1e-7)
    assert row["pvalue"] < 0.01
    assert row["status"] == Status.SEPARATED


@pytest.mark.parametrize("y", [[0, 1, 9, 10, 37, 4000], [0, 0.5, 9.5, 10, 37.25, 4000]])
def test_derivatives_in_theta_against_mpmath(y):
    y, mu, weights = np.array([y, [0.1, 3, 9, 14, 20, 4100], [1, 2, 1, 3, 1, 1]], float)

    def loss(x):
        theta, gamma = mpmath.exp(x), mpmath.loggamma
        return sum(
            w * (gamma(theta) - gamma(theta + a) - theta * x + (theta + a) * mpmath.log(theta + m))
            for a, m, w in zip(y, mu, weights, strict=True)
        )

    derivatives = jax.jit(lambda rows, x: theta_derivatives(rows, mu)(x))
    for x in (-8.0, 0.0, 3.0, 12.0):
        with jax.enable_x64(True), mpmath.workdps(40):
            found = derivatives(Rows(y, weights, 0 * y), x)
            assert_allclose(found, [float(mpmath.diff(loss, x, n)) for n in (1, 2)], rtol=1e-8)
