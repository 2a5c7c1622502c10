"""The scikit-learn estimators, and passing results between processes."""

import importlib
import pickle
import sys

import joblib
import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import LogisticRegression, PoissonRegressor
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import jaxglm
from jaxglm.sklearn import GLMClassifier, GLMRegressor

from simulate import problem

EXACT = {"solver": "newton-cholesky", "tol": 1e-12}


@pytest.mark.filterwarnings("ignore::jaxglm.FitWarning")
@pytest.mark.parametrize("estimator", [GLMRegressor(), GLMClassifier()], ids=repr)
def test_scikit_learn_s_own_checks(estimator):
    check_estimator(estimator, on_skip=None)


@pytest.mark.filterwarnings("ignore:'C' was deprecated")  # from scikit-learn 1.10
def test_classifier_equals_logistic_regression():
    (X, y), weights = problem("binomial"), np.linspace(0, 3, 60)
    labels = np.where(y, "yes", "no")
    ours = GLMClassifier().fit(X, labels, weights)
    theirs = LogisticRegression(C=np.inf, **EXACT).fit(X, labels, weights)
    for name in ("coef_", "intercept_"):
        assert_allclose(getattr(ours, name), getattr(theirs, name), rtol=1e-7, strict=True)
    for method in ("predict_proba", "decision_function"):
        assert_allclose(getattr(ours, method)(X), getattr(theirs, method)(X), rtol=1e-6)
    assert list(ours.predict(X)) == list(theirs.predict(X))


def test_classes_follow_probabilities_under_an_asymmetric_link():
    X, y = problem("binomial")
    model, new = GLMClassifier("cloglog").fit(X, y), np.linspace(-3, 3, 300).reshape(3, -1).T * 9
    assert list(model.predict(new)) == list(model.predict_proba(new).argmax(axis=1))


@pytest.fixture(scope="module")
def workers():
    yield
    joblib.externals.loky.get_reusable_executor().shutdown()


@pytest.mark.usefixtures("workers")
def test_a_parallel_search_equals_that_of_poisson_regressor():
    (X, y), scores = problem("poisson"), []
    for estimator, n_jobs in ((GLMRegressor("poisson"), 2), (PoissonRegressor(**EXACT), 1)):
        pipeline = make_pipeline(StandardScaler(), estimator)
        grid = {f"{pipeline.steps[-1][0]}__alpha": [0.01, 1.0]}
        search = GridSearchCV(pipeline, grid, cv=2, n_jobs=n_jobs, refit=False, error_score="raise")
        scores.append(search.fit(X, y).cv_results_["mean_test_score"])
    assert_allclose(*scores, rtol=1e-7)


@pytest.mark.usefixtures("workers")
def test_results_pass_between_processes(crabs):
    table, right = pl.from_pandas(crabs), "bs(width, df=4) + C(color) + np.log(weight)"
    model = jaxglm.glm(f"has_satellite ~ {right}", table, "binomial").robust()

    def use(sent):
        model = pickle.loads(sent)
        return pickle.dumps((model.predict_conf_int(crabs, "link"), model.fit))

    (answer,) = joblib.Parallel(2)([joblib.delayed(use)(pickle.dumps(model))])
    intervals, fit = pickle.loads(answer)
    assert_allclose(intervals, model.predict_conf_int(crabs, "link"))
    assert_allclose(fit.pvalue, model.fit.pvalue)


def test_errors_name_the_cause():
    X, y = problem("poisson")
    for estimator, arguments, message in [
        (GLMRegressor(alpha=1, penalty=jaxglm.Firth()), (y,), "`alpha` or `penalty`"),
        (GLMRegressor(alpha=-1), (y,), "`alpha` must be finite and not negative"),
        (GLMRegressor("gamma"), (y,), "`y` must be positive"),
        (GLMRegressor(), (y, -y), "`sample_weight` must be finite, not negative"),
        (GLMClassifier(), (y,), "OneVsRestClassifier"),
    ]:
        with pytest.raises(ValueError, match=message):
            estimator.fit(X, *arguments)


def test_a_missing_extra_is_named(monkeypatch, crabs):
    monkeypatch.delitem(sys.modules, "jaxglm.sklearn")
    for name in ("sklearn.base", "matplotlib.pyplot"):
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ImportError, match="pip install -U scikit-learn"):
        importlib.import_module("jaxglm.sklearn")
    importlib.reload(importlib.import_module("jaxglm._plotting"))  # which forgets matplotlib
    with pytest.raises(ImportError, match="pip install matplotlib"):
        jaxglm.glm("has_satellite ~ width", crabs, "binomial").plot()


def test_the_scale_of_sample_weight_does_not_matter_to_a_negative_binomial(crabs):
    X, y = crabs[["width"]][:60], crabs.satellites[:60]
    wanted = jaxglm.fit(X, y, jaxglm.NegativeBinomial(method="ml"), weights=crabs.color[:60])
    for scale in (1e-3, 1, 1e3):
        model = GLMRegressor("negative_binomial").fit(X, y, crabs.color[:60] * scale)
        assert_allclose([*model.coef_, model.fit_.theta], [wanted.coef[1], wanted.theta], rtol=1e-6)
