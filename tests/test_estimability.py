"""Whatever can be estimated gets its estimate and its error, however the model is coded."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special

import jaxglm
from jaxglm import glm

from simulate import quietly

rng = np.random.default_rng(0)
DATA = pd.DataFrame({"x": rng.normal(size=90), "g": np.repeat(list("abc"), 30)})
DATA["y"] = rng.poisson(np.exp(1 + DATA.x / 3)) * (DATA.g != "a")
NEW = pd.DataFrame({"x": 0.5, "g": list("abc")})


def coded(data, order):
    return data.astype({"g": pd.CategoricalDtype(list(order))})


def c_against_b(coef):
    return coef.get("g[T.c]", 0) - coef.get("g[T.b]", 0)


@pytest.mark.parametrize("robust", [False, True])
@pytest.mark.parametrize("order", ["abc", "bca"])
def test_a_level_with_no_events_costs_only_its_own_contrasts(order, robust):
    model = quietly(glm, "y ~ x + g", coded(DATA, order), "poisson")
    rest = glm("y ~ x + g", DATA[30:], "poisson")
    model, rest = (m.robust("HC0") if robust else m for m in (model, rest))
    hypothesis = "g[T.c] = g[T.b]" if order == "abc" else "g[T.c] = 0"
    assert_allclose(model.test(hypothesis), rest.test("g[T.c] = 0"), rtol=1e-7)
    assert model.test("g[T.b] = 0" if order == "abc" else "g[T.a] = 0").drop("df").isna().all()
    intervals = model.predict_conf_int(NEW)
    assert_allclose(intervals[1:], rest.predict_conf_int(NEW[1:]), rtol=1e-7)
    assert np.isnan(intervals["se"][0])
    wanted = rest.margins().loc["x", ["estimate", "se"]] * 2 / 3
    assert_allclose(model.margins().loc["x", ["estimate", "se"]], wanted, rtol=1e-7)


def test_in_a_batch_with_no_events_or_no_rows_at_the_reference_level():
    responses = pd.DataFrame({"silent": DATA.y, "missing": DATA.y.mask(DATA.g == "a")})
    batch = quietly(glm, "~ x + g", DATA, "poisson", responses=responses)
    wanted = glm("y ~ x + g", DATA[30:], "poisson").test("g[T.c] = 0")
    assert_allclose(batch.test("g[T.c] = g[T.b]")[wanted.index], [wanted] * 2, rtol=1e-7)
    assert batch.test("g[T.b] = 0")["pvalue"].isna().all()


@pytest.mark.parametrize("first", [[0] * 30, [2] + [0] * 29, [2, 3]], ids=["none", "one", "rare"])
def test_bootstrap_of_a_contrast_does_not_depend_on_the_reference_level(first):
    data = DATA[30 - len(first) :].assign(y=[*first, *DATA.y[30:]])
    tables = []
    for order in ("abc", "bca"):
        model = quietly(glm, "y ~ x + g", coded(data, order), "poisson")
        resamples = quietly(model.bootstrap, key=0, n_resamples=100)
        assert not np.isfinite(resamples.coef).all(axis=None)
        tables.append(
            pd.concat([resamples.table(function=c_against_b), resamples.predict_conf_int(NEW[1:])])
        )
    assert not tables[0][["n_failed", "n_diverged"]].any(axis=None)
    assert_allclose(*tables, rtol=1e-5)


def test_a_difference_of_two_diverged_coefficients_has_no_replicate():
    data = DATA.assign(y=np.isin(np.arange(90), [0, 30]) + 3 * (DATA.g == "c"))
    resamples = quietly(glm("y ~ g", data, "poisson").bootstrap, key=0, n_resamples=100)
    drawn = np.array([resamples.result.resample_weights(i)[[0, 30]] > 0 for i in range(100)])
    table = quietly(resamples.table, method="percentile", function=lambda b: b["g[T.b]"])
    wanted = np.bincount(drawn.sum(axis=1))[:2]
    assert table[["n_failed", "n_diverged"]].iloc[0].tolist() == wanted.tolist()


@pytest.mark.parametrize("seed", range(4))
def test_profile_limits_under_complete_separation(seed):
    X = np.random.default_rng(seed).normal(size=(30, 1 + seed))
    sign = np.sign(X[:, 0] - 0.5)
    model = quietly(jaxglm.Model.from_arrays, X, sign > 0, "binomial")
    limits = model.conf_int(method="profile").to_numpy()
    A = sign[:, None] * np.column_stack([np.ones(30), X])
    for (j, side), limit in np.ndenumerate(limits):
        # A limit is infinite if some direction that separates the outcomes leads that way.
        towards = (2 * side - 1) * np.eye(A.shape[1])[j]
        best = optimize.linprog(-towards, -A, np.zeros(30), bounds=(-1, 1))
        if best.fun < -1e-9:
            assert limit == towards[j] * np.inf
            continue
        others = np.delete(A, j, axis=1)
        least = optimize.minimize(
            lambda b, others=others, fixed=A[:, j] * limit: (
                -2 * special.log_expit(others @ b + fixed).sum()
            ),
            np.zeros(others.shape[1]),
        )
        assert_allclose(least.fun, 3.841459, rtol=1e-4)


def test_a_fold_with_every_event_has_an_infinite_held_out_deviance():
    X, folds = DATA[["x"]].to_numpy(), np.arange(90) % 3
    with pytest.warns(jaxglm.FitWarning, match="a fold holds every event"):
        result = jaxglm.path(X, np.isin(np.arange(90), [0, 3]), "binomial", folds=folds, n_alphas=3)
    assert np.isposinf(result.cv_deviance).all()
    assert np.isnan(result.best_alpha)
