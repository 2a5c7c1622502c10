"""`screen` against a loop over `fit`, and against statsmodels' score test."""

import jax
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, stats

import jaxglm
from jaxglm import Status

from simulate import problem, quiet_fit, quietly


def awkward(X, y):
    """Genotypes, then a constant, a missing value, a separator, a copy, and extreme units."""
    G = np.random.default_rng(1).binomial(2, 0.3, (len(y), 12)).astype(float)
    G[:, 0], G[3, 1], G[:, 2], G[:, 3] = 0.1, np.nan, (y < 1) & (X[:, 0] > 0), X[:, 1] - 7
    G[:, 4], G[:, 5], G[:, 6] = 1e-30 * G[:, 4], 1e6 + G[:, 5], X[:, 0] + 1e-5 * G[:, 6]
    return G


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("binomial", {}),
        ("binomial", {"penalty": jaxglm.Firth()}),
        ("gaussian", {"weights": np.linspace(0, 1, 60)}),
    ],
)
def test_wald_equals_a_loop(family, options):
    X, y = problem(family)
    G = awkward(X, y)
    with pytest.warns(jaxglm.FitWarning, match=r"candidates 0, 3\). Aliased") as caught:
        result = jaxglm.screen(X, y, G, family, **options)
    assert len(caught) == 1
    assert result.status[1] == Status.INVALID_INPUT
    for j in {*range(12)} - {1}:
        fit = quiet_fit(np.c_[X, G[:, j]], y, family, **options)
        assert (result.status[j], result.aliased[j]) == (fit.status, fit.aliased[-1])
        for name in ("se", "pvalue", *["coef"] * (not fit.diverged[-1])):
            assert_allclose(getattr(result, name)[j], getattr(fit, name)[-1], rtol=1e-6)


@pytest.mark.parametrize("family", ["binomial", "gaussian"])
def test_likelihood_ratio_holds_for_a_separating_candidate(family):
    X, y = problem("binomial")
    G = awkward(X, y)
    result = quietly(jaxglm.screen, X, y, G, family, test="lrt")
    assert np.isnan(result.pvalue[[0, 1, 3]]).all()
    for j in (2, 4, 5, 6, 7):
        fit = quiet_fit(np.c_[X, G[:, j]], y, family)
        fall = (jaxglm.fit(X, y, family).deviance - fit.deviance) / fit.dispersion
        tail = stats.chi2(1) if family == "binomial" else stats.f(1, 55)
        assert_allclose([result.statistic[j], result.pvalue[j]], [fall, tail.sf(fall)], rtol=1e-6)


def test_score_test_matches_statsmodels():
    X, y = problem("binomial")
    G, plain = awkward(X, y), awkward(X, y)
    plain[:, 4:7] = (G[:, 4:7] - np.c_[np.zeros(60), np.full(60, 1e6), X[:, 0]]) * [1e30, 1, 1e5]
    result = quietly(jaxglm.screen, X, y, G, "binomial", test="score")
    null = sm.GLM(y, sm.add_constant(X), sm.families.Binomial()).fit(tol=1e-13)
    assert_array_equal(np.flatnonzero(np.isnan(result.pvalue)), [0, 1, 3])
    assert_array_equal(np.flatnonzero(result.aliased), [0, 3])
    for j in (2, 4, 5, 6, 7):
        statistic, pvalue = null.score_test(plain[:, [j]], observed=False)
        assert_allclose(
            [result.statistic[j] ** 2, result.pvalue[j]], np.r_[statistic, pvalue], 1e-6
        )


@pytest.mark.parametrize("test", ["wald", "score"])
def test_small_integers_sparse_and_mapped_candidates_with_a_masked_row(test, tmp_path):
    X, y = problem("binomial", n=1500)
    G = np.random.default_rng(0).binomial(2, 0.1, (1500, 800)).astype(np.int8)
    np.save(tmp_path / "G.npy", G)
    X[0], weights = np.nan, np.arange(1500) > 0
    mapped, compressed = (
        jaxglm.screen(X, y, held, "binomial", test=test, weights=weights)
        for held in (np.load(tmp_path / "G.npy", mmap_mode="r"), sparse.csr_array(G))
    )
    assert_array_equal(mapped.statistic, compressed.statistic)
    last = jaxglm.fit(np.c_[X, G[:, -1]][1:], y[1:], "binomial").statistic[-1]
    assert_allclose(mapped.statistic[-1], last, rtol=1e-7 if test == "wald" else 0.01)


@pytest.mark.parametrize("test", ["lrt", "score"])
def test_under_jit(test):
    X, y = problem("binomial")
    G = awkward(X, y)

    def pvalues(G):
        return quietly(jaxglm.screen, X, y, G, "binomial", test=test).pvalue

    with jax.enable_x64(True):
        assert_allclose(jax.jit(pvalues)(G), pvalues(G), rtol=1e-6)


def test_bad_arguments():
    X, y = problem("binomial")
    with pytest.raises(ValueError, match="a row for each row"):
        jaxglm.screen(X, y, X.T, "binomial")
    with pytest.raises(ValueError, match="`test` must be"):
        jaxglm.screen(X, y, X, "binomial", test="t")
    with pytest.raises(ValueError, match="float32 cannot resolve"):
        jaxglm.screen(
            *(tall := problem("binomial", 30_000)), tall[0], "binomial", test="lrt", dtype="f4"
        )
    with pytest.raises(ValueError, match="only penalty"):
        jaxglm.screen(X, y, X, "binomial", test="lrt", penalty=jaxglm.Firth())


@pytest.mark.parametrize("test", ["wald", "score"])
def test_the_missing_code_of_int8_genotypes_is_no_dosage(test):
    X, y = problem("binomial")
    genotypes = np.random.default_rng(0).integers(0, 3, (60, 3)).astype(np.int8)
    genotypes[5, 1:], genotypes[6, 2] = -127, -20  # the last column holds other numbers
    with pytest.warns(jaxglm.FitWarning, match="-127 is a missing genotype"):
        result = jaxglm.screen(X, y, genotypes, "binomial", test=test)
    assert list(result.status == jaxglm.Status.INVALID_INPUT) == [False, True, False]
