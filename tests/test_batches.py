"""Many responses at once: each column is the fit it would be alone, whatever its neighbours."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxglm
from jaxglm import FitWarning, Status

from simulate import assert_same_fit, problem, quiet_fit


@pytest.mark.parametrize(
    ("family", "link", "n", "p", "k"),
    [
        ("poisson", "log", 60, 3, 4),
        ("poisson", "log", 1100, 3, 300),  # float32 sweeps, several blocks, chunks of rows
        ("binomial", "logit", 250, 26, 1100),  # stale curvature, elimination by panels
    ],
)
def test_batch_equals_loop(family, link, n, p, k):
    X, Y = problem(family, n, p, k)
    offset = np.linspace(-0.3, 0.3, n)
    batch = jaxglm.fit(X, Y, family, link=link, offset=offset)
    assert batch.cov.shape == (k, p + 1, p + 1)
    assert batch.predict(X, offset=offset).shape == Y.shape
    for j in {*range(0, k, 1 + k // 12), k - 1}:
        alone = jaxglm.fit(X, Y[:, j], family, link=link, offset=offset)
        assert_same_fit(batch, alone, j)
        assert_allclose(batch.predict(X, offset)[:, j], alone.predict(X, offset), rtol=1e-7)


def test_bad_columns_leave_the_others_unchanged():
    X, Y = problem("poisson", 1100, 3, 300)
    X[:, 2], offset = np.arange(1100) % 7 == 0, np.zeros(1100)
    clean = jaxglm.fit(X, Y, "poisson", offset=offset)
    Y[:, 3], Y[5, 70], Y[9, 71], Y[X[:, 2] == 1, 299] = 0, np.nan, -1, 0
    with pytest.warns(FitWarning) as caught:
        fit = jaxglm.fit(X, Y, "poisson", offset=offset)
    (message,) = (str(warning.message) for warning in caught)
    assert "2 of 300 fits (responses 70, 71). The data are invalid" in message
    assert "2 of 300 fits (responses 3, 299). Separation" in message
    good = np.setdiff1d(np.arange(300), [3, 70, 71, 299])
    assert_array_equal(fit.coef[good], clean.coef[good])
    assert_array_equal(fit.se[good], clean.se[good])
    assert np.isnan(fit.coef[[70, 71]]).all()
    assert_array_equal(fit.converged, np.isin(np.arange(300), good))
    assert_array_equal(fit.diverged[299], [False, False, False, True])
    assert np.isfinite(fit.se[299, :3]).all()


def test_per_response_weights_give_each_fit_its_own_rank():
    X, Y = problem("poisson", k=6)
    X[:, 1] = np.arange(60) < 10
    X[59, [0, 2]] = 1e13  # a code for "missing", in a row that only one response uses
    rng = np.random.default_rng(1)
    weights, offset = rng.uniform(0.5, 2, Y.shape), rng.normal(0, 0.2, Y.shape)
    weights[59, :5] = weights[:10, 1] = weights[10:, 2] = weights[:, 3] = 0
    Y[weights == 0] = np.nan
    fit = quiet_fit(X, Y, "poisson", weights=weights, offset=offset)
    assert_array_equal(fit.aliased[:3, 2], [False, True, True])
    assert fit.status[3] == Status.INVALID_INPUT
    for j in (0, 1, 2, 4):
        alone = quiet_fit(X, Y[:, j], "poisson", weights=weights[:, j], offset=offset[:, j])
        assert_same_fit(fit, alone, j)


def test_theta_and_start_per_response():
    X, Y = problem("negative_binomial", k=4)
    theta = [0.5, 2, 40, np.inf]
    fit = jaxglm.fit(X, Y, jaxglm.NegativeBinomial(theta), start=np.full((4, 4), 0.1))
    assert_array_equal(fit.theta, theta)
    assert_same_fit(fit, jaxglm.fit(X, Y[:, 1], jaxglm.NegativeBinomial(2.0)), 1)
    assert_same_fit(fit, jaxglm.fit(X, Y[:, 3], "poisson"), 3)


def test_threads_neither_hang_nor_mix_results():
    problems = [problem("poisson", 1100, 3, 300, seed) for seed in range(6)]

    def fit(data):
        return jaxglm.fit(*data, "poisson", offset=np.zeros(1100))

    with ThreadPoolExecutor(6) as pool:
        together = list(pool.map(fit, problems, timeout=120))
    for data, result in zip(problems, together, strict=True):
        assert result.coef.dtype == np.float64
        assert_array_equal(result.coef, fit(data).coef)
    assert not jax.config.jax_enable_x64


def test_import_loads_no_heavy_library_and_sets_nothing():
    code = (
        "import sys, jax; before = dict(jax.config.values); import jaxglm;"
        "assert before == jax.config.values;"
        "assert not {'pandas', 'matplotlib', 'sklearn'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
