"""`fit` against R, and against hard inputs solved in 70-digit arithmetic."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxglm
from jaxglm import FitWarning, Status

from cases import (
    HARD,
    REFERENCE,
    UNPENALIZED,
    family_and_link,
    floats,
    hard_arguments,
    reference_arguments,
    table,
)
from simulate import quiet_fit, quietly


@pytest.mark.parametrize("name", UNPENALIZED)
def test_matches_r(name):
    expect = REFERENCE[name]["expect"]
    fit = quiet_fit(**reference_arguments(REFERENCE[name]))
    assert fit.status is Status.CONVERGED
    assert_array_equal(fit.aliased, np.isnan(floats(expect["coef"])))
    assert_allclose(fit.coef, np.nan_to_num(floats(expect["coef"])), rtol=1e-6)
    assert_allclose(fit.pvalue, floats(expect["p"]), rtol=1e-6)
    for field in {"se", "statistic", "deviance", "dispersion", "df_resid", "theta"} & set(expect):
        assert_allclose(getattr(fit, field), floats(expect[field]), rtol=1e-6, err_msg=field)


def reference_model(case):
    per_row = {name: case[name] for name in ("weights", "offset", "trials")}
    return quietly(
        jaxglm.glm, case["formula"], table(case["data"]), **family_and_link(case), **per_row
    )


@pytest.mark.parametrize("name", UNPENALIZED)
def test_model_matches_every_value_from_r(name):
    case = REFERENCE[name]
    model, expect = reference_model(case), dict(case["expect"])
    names = expect.pop("names")
    assert list(model.coef.index) == names
    assert f"{expect.pop('test')} value" in model.summary()
    ours = {
        "p": lambda: model.pvalue,
        "se_fit_link": lambda: model.predict_conf_int(scale="link")["se"][:5],
        "se_fit_response": lambda: model.predict_conf_int()["se"][:5],
        "se_cluster": lambda: model.robust(cluster=case["cluster"]).se,
        "se_cluster_hc1": lambda: model.robust("HC1", cluster=case["cluster"]).se,
        "profile_ci": lambda: model.conf_int(method="profile"),
    }
    for key, wanted in expect.items():
        if key in ("anova", "drop1"):
            found = getattr(model, key)().rename(columns={"pvalue": "p"})
            assert list(found.index) == wanted["term"]
            for column in wanted.keys() - {"term", "test"}:
                assert_allclose(found[column], wanted[column], rtol=1e-6, err_msg=f"{key} {column}")
            continue
        if key in ours:
            found = ours[key]()
        elif key.startswith("se_hc"):
            found = model.robust(key[3:]).se
        elif key.startswith("resid_"):
            found = model.residuals(key[6:])[:5]
        else:
            found = getattr(model, key)
            found = found[:5] if key in ("fitted", "hat", "cooks_distance") else found
        assert_allclose(found, floats(wanted), rtol=1e-6, err_msg=key)


def check_hard(fit, expect, at=()):
    status, coef, se, deviance = (
        np.asarray(x)[at] for x in (fit.status, fit.coef, fit.se, fit.deviance)
    )
    outcomes = {"fit": "CONVERGED", "no_mle": "SEPARATED", "boundary": "BOUNDARY"}
    assert Status(status).name == outcomes.get(expect["outcome"], "INVALID_INPUT")
    if "deviance" in expect:
        assert_allclose(deviance, expect["deviance"], rtol=1e-7, atol=1e-12)
    if "coef" in expect:
        wanted, wanted_se = np.nan_to_num(floats(expect["coef"])), floats(expect["se"])
        slack = np.maximum(1e-4 * np.nan_to_num(wanted_se), 1e-6 * np.abs(wanted))
        assert np.all(np.abs(coef - wanted) <= slack)
        assert_allclose(se, wanted_se, rtol=1e-6)
    if "theta" in expect:
        assert_allclose(np.asarray(fit.theta)[at], float(expect["theta"]), rtol=1e-6)
    if expect["outcome"] == "boundary":
        assert np.isnan(se).all()


@pytest.mark.parametrize("name", HARD)
def test_hard_input(name):
    expect, arguments = HARD[name]["expect"], hard_arguments(HARD[name])
    if expect["outcome"] == "error":
        with pytest.raises(ValueError, match="(?i)" + expect["mentions"][0]):
            jaxglm.fit(**arguments)
    elif expect["outcome"] == "fit" and None not in expect["coef"]:
        check_hard(jaxglm.fit(**arguments), expect)
    else:
        word = {"fit": "Aliased", "no_mle": "Separation", "boundary": "boundary"}[expect["outcome"]]
        with pytest.warns(FitWarning, match=word) as caught:
            check_hard(jaxglm.fit(**arguments), expect)
        assert len(caught) == 1


@pytest.mark.parametrize("name", sorted(set(HARD) - {"bad_nan_predictor"}))
def test_hard_input_as_a_column_of_a_batch(name):
    arguments = hard_arguments(HARD[name])
    y = arguments["y"]
    arguments["y"] = np.column_stack([y * np.nan, y, y, y])
    check_hard(quiet_fit(**arguments), HARD[name]["expect"], at=1)
