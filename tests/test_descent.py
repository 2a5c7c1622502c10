"""The optax solver."""

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxglm
from jaxglm import Descent, ElasticNet, FitWarning, Status

from cases import REFERENCE, floats, reference_arguments
from simulate import assert_same_fit, problem, quiet_fit

X, y = problem("poisson", n=200)
UNITS = np.array([1e-6, 1, 1e6])


@pytest.mark.parametrize(
    "name",
    [
        "longley_gaussian",
        "prestige_gaussian",
        "birthwt_logit_aliased",
        "heart_binomial_log",
        "clotting_gamma",
        "crabs_negbin",
        "insurance_poisson_offset",
    ],
)
def test_default_reaches_r(name):
    expect = REFERENCE[name]["expect"]
    fit = quiet_fit(**reference_arguments(REFERENCE[name]), solver=Descent())
    assert fit.status is Status.CONVERGED
    assert_allclose(fit.coef, np.nan_to_num(floats(expect["coef"])), rtol=1e-6)
    assert_allclose(fit.se, floats(expect["se"]), rtol=1e-6)


@pytest.mark.parametrize(
    "solver",
    [
        Descent(optax.adam(0.03)),
        Descent(optax.chain(optax.clip(1.0), optax.sgd(optax.linear_schedule(0, 0.3, 10), 0.5))),
        Descent(optax.lbfgs()),
    ],
)
def test_any_optimizer_reaches_the_optimum_in_any_units(solver):
    design = (X + 100) * UNITS
    fit = jaxglm.fit(design, y, "poisson", solver=solver)
    assert_same_fit(fit, jaxglm.fit(design, y, "poisson"), rtol=1e-5)


def test_minibatches():
    fits = [quiet_fit(X, y, "poisson", solver=Descent(batch_size=50, key=key)) for key in (0, 0, 1)]
    assert_allclose(fits[0].coef, jaxglm.fit(X, y, "poisson").coef, atol=3e-3)
    assert np.array_equal(fits[0].coef, fits[1].coef)
    assert not np.array_equal(fits[0].coef, fits[2].coef)
    with pytest.raises(ValueError, match="`key`"):
        Descent(batch_size=50)


def test_statuses_are_honest():
    Y = np.column_stack([y, 0 * y, np.nan * y])
    fit = quiet_fit(X, Y, "poisson", solver=Descent(optax.sgd(1e-3), max_iter=20))
    assert list(fit.status) == [Status.NOT_CONVERGED, Status.SEPARATED, Status.INVALID_INPUT]
    assert fit.n_iter[0] == 20
    assert fit.deviance[0] > jaxglm.fit(X, y, "poisson").deviance + 1


def test_bootstrap():
    fisher, descent = (
        jaxglm.bootstrap(X[:60], y[:60], "poisson", key=0, n_resamples=20, solver=s)
        for s in (None, Descent())
    )
    assert_allclose(descent.coef, fisher.coef, rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize("solver", [None, Descent()])
def test_ridge_matches_r(solver):
    case = REFERENCE["birthwt_logit_ridge"]
    fit = jaxglm.fit(**reference_arguments(case), solver=solver)
    assert_allclose(fit.coef, case["expect"]["coef"], rtol=1e-6)
    assert np.isnan(fit.pvalue).all()


def test_wide_fit_forms_no_square_matrix():
    X, y = problem("gaussian", n=50, p=1200)

    def fit(X):
        return jaxglm.fit(X, y, "gaussian", penalty=ElasticNet(0.5, 0), solver=Descent())

    centred = X - X.mean(axis=0)
    wanted = centred.T @ np.linalg.solve(centred @ centred.T + 25 * np.eye(50), y)
    assert_allclose(fit(X).coef[1:], wanted, rtol=1e-6, atol=1e-10)
    with jax.enable_x64(True):
        program = str(jax.make_jaxpr(jax.grad(lambda X: fit(X).coef[1]))(X))
    assert "1201,1201" not in program
    assert "1200,1200" not in program
    with pytest.raises(ValueError, match="covariance=True"):
        _ = fit(X).cov


def test_failure_without_covariance_is_still_reported():
    with pytest.warns(FitWarning, match="did not converge"):
        jaxglm.fit(X, X[:, 0] > 0, "binomial", solver=Descent(covariance=False))
