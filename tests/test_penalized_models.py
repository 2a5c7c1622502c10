"""Models under a penalty report what holds there, and refuse the rest."""

import formulaic
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from jaxglm import ElasticNet, Firth, FitWarning, glm

FORMULA = "has_satellite ~ width + C(color)"
BY_LIKELIHOOD = ["anova", "drop1", "link_test"]


def test_named_factors_obey_the_optimality_conditions(crabs):
    named, factor = {"C(color)[T.4]": 0.2, "C(color)": 3, "width": 0}, np.array([0, 0, 3, 3, 0.2])
    X = formulaic.model_matrix(FORMULA, crabs).rhs.to_numpy(float)
    for given in (named, pd.Series(named), factor[1:]):
        model = glm(FORMULA, crabs, "binomial", penalty=ElasticNet(0.01, 1, factor=given))
        score = X.T @ (crabs.has_satellite - special.expit(X @ model.coef)) / len(X)
        active = model.coef.to_numpy() != 0
        assert list(active) == [True, True, False, False, True]
        assert_allclose(score[active], (0.01 * factor * np.sign(model.coef))[active], atol=1e-9)
        assert np.all(abs(score[~active]) < 0.01 * factor[~active])
        assert_allclose(model.aic, model.deviance + 2 * 3)
    with pytest.raises(ValueError, match=r"`factor` names 'color'.*Did you mean 'C\(color\)'"):
        glm(FORMULA, crabs, "binomial", penalty=ElasticNet(0.01, 1, factor={"color": 0}))


def test_nothing_wald_is_reported_under_an_elastic_net(crabs):
    model = glm(FORMULA, crabs, "binomial", penalty=ElasticNet(0.01, 1))
    assert model.table().drop(columns="estimate").isna().all(axis=None)
    assert "Std. Error" not in model.summary()
    for method in [*BY_LIKELIHOOD, "conf_int", "predict_conf_int", "robust", "margins", "vif"]:
        with pytest.raises(ValueError, match="does not apply under an ElasticNet"):
            getattr(model, method)()
    resamples = model.bootstrap(0, 199)
    limits = np.quantile(resamples.coef, [0.025, 0.975], axis=0).T
    assert_allclose(resamples.conf_int(), limits)


def test_firth_in_a_table_adds_a_half_to_each_cell():
    data = pd.DataFrame({"group": ["a", "b"], "y": [0, 7], "n": [10, 12]})
    model = glm("y ~ group", data, "binomial", trials="n", penalty=Firth())
    p = (data.y + 0.5) / (data.n + 1)
    estimate, se = np.diff(special.logit(p))[0], np.sqrt(np.sum(1 / (data.n * p * (1 - p))))
    assert_allclose(model.conf_int().iloc[1], stats.norm(estimate, se).interval(0.95), rtol=1e-7)
    assert_allclose(model.test("group[T.b] = 0")["statistic"], (estimate / se) ** 2, rtol=1e-7)
    loglik, best = (stats.binom.logpmf(data.y, data.n, x).sum() for x in (p, data.y / data.n))
    assert_allclose([model.loglik, model.deviance], [loglik, 2 * (best - loglik)], rtol=1e-7)
    for method in BY_LIKELIHOOD:
        with pytest.raises(ValueError, match="Firth penalty moves the fit"):
            getattr(model, method)()
    with pytest.raises(ValueError, match="Firth penalty moves the fit"):
        model.conf_int(method="profile")
    with pytest.raises(ValueError, match=r"separated.*far too small"):
        model.robust("HC0")


def test_only_separated_responses_lose_their_robust_errors_under_firth(crabs):
    responses = crabs[["has_satellite"]].assign(split=crabs.width > 26)
    batch = glm("width", crabs, "binomial", responses=responses, penalty=Firth())
    with pytest.warns(FitWarning, match=r"1 of 2 responses \(split\).*separated"):
        errors = batch.robust("HC0").se
    assert errors.loc["split"].isna().all()
    X, p = np.c_[np.ones(len(crabs)), crabs.width], batch.fitted["has_satellite"].to_numpy()
    influence = np.linalg.solve((X.T * p * (1 - p)) @ X, X.T * (crabs.has_satellite.to_numpy() - p))
    assert_allclose(errors.iloc[0], np.linalg.norm(influence, axis=1), rtol=1e-7)
