"""Average marginal effects, against statsmodels, mpmath and differences of predictions."""

import dataclasses

import mpmath as mp
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import special

import jaxglm
from jaxglm import glm

from simulate import quietly

rng = np.random.default_rng(0)
DATA = pd.DataFrame(
    {
        "x": np.exp(rng.normal(2, 4, 200)) * (rng.random(200) < 0.7),
        "u": rng.normal(size=200),
        "z": rng.integers(1, 10, 200),
        "smoker": rng.integers(0, 2, 200),
        "g": rng.choice(list("abc"), 200),
    }
)
DATA["y"] = rng.binomial(1, special.expit(DATA.u + DATA.smoker + np.log1p(DATA.x) / 4 - 1))


def bent(x):
    return special.erf(np.log1p(x.to_numpy()) / 9)


def slope_of(model):
    return model.fitted * (1 - model.fitted)


@pytest.mark.parametrize(
    ("term", "f"),
    [
        ("log(x + 1)", lambda x: mp.log(x + 1)),
        ("log(x + 1e-4, 2)", lambda x: mp.log(x + 1e-4, 2)),
        (
            "I(np.arcsinh(x)^2 / (1 + x) - sqrt(x + 2))",
            lambda x: mp.asinh(x) ** 2 / (1 + x) - mp.sqrt(x + 2),
        ),
        ("exp10(-abs(x + 1) / 9)", lambda x: 10 ** (-(x + 1) / 9)),
        ("bent(x)", lambda x: mp.erf(mp.log1p(x) / 9)),
        ("I(x.clip(upper=7).add(1).pow(0.5))", lambda x: mp.sqrt(min(x, 7) + 1)),
        ("ifelse(x > 1, log(x), x - 1)", lambda x: mp.log(x) if x > 1 else x - 1),
    ],
)
def test_derivatives_on_a_skewed_variable_with_zeros(term, f):
    model = glm(f"y ~ {term}", DATA, "binomial")
    rates = np.array([mp.diff(f, x) for x in DATA.x], float)
    wanted = model.coef.iloc[1] * np.mean(rates * slope_of(model))
    assert_allclose(model.margins().loc["x", "estimate"], wanted, rtol=1e-7)


@pytest.mark.parametrize(
    "right",
    [
        "poly(u, 3) + poly(sin(3 * u), 2, raw=True):g",
        "bs(u, df=5, include_intercept=True) + z",
        "bs(np.tanh(u), df=4):smoker + scale(u):center(u)",
        "cr(u, df=3, constraints='center')",
        "0 + cc(u, df=4)",
        "u:I(u^2) + I(u * (z > 5)) + ifelse(smoker, u, 0)",
        "I(u * (z > 5).astype(float) * scale(u))",
        "I(np.column_stack([u, z]) @ [1.0, 0.2])",
        "np.linalg.norm(np.c_[u, z], axis=1) + np.sum(np.array([u, z]), axis=0)",
        "I(poly(u, 2)[:, 1])",
        "I(np.array([a * a * b for a, b in zip(u, z)]))",
    ],
)
def test_derivatives_through_transforms_and_products(right):
    model = glm(f"y ~ {right}", DATA, "binomial")
    up, down = (quietly(model.predict, DATA.assign(u=DATA.u + h)) for h in (1e-6, -1e-6))
    assert_allclose(model.margins().loc["u", "estimate"], np.mean(up - down) / 2e-6, rtol=1e-6)


def test_one_model_has_one_set_of_effects_however_it_is_written():
    data = DATA.rename(columns={"u": "ground_floor"})
    one, other = (
        glm(f"y ~ log(z) + {term}", data, "binomial").margins().sort_index()
        for term in ("ifelse(smoker, exp(ground_floor), 0)", "exp(ground_floor):smoker")
    )
    pd.testing.assert_frame_equal(one, other)
    assert one.notna().all(axis=None)


def test_a_variable_that_enters_only_by_steps_has_no_slope():
    for term in ("I(u * (z > 5))", "u + C(z > 5)", "u + np.floor(z / 4)", "u + I(z // 4)"):
        effects = glm(f"y ~ {term}", DATA, "binomial").margins()["estimate"]
        assert effects.isna().to_dict() == {"u": False, "z": True}


@pytest.mark.parametrize("dtype", [int, float])
def test_a_column_of_zeros_and_ones_changes_from_one_to_the_other(dtype):
    data = DATA.astype({"smoker": dtype})
    wanted = smf.logit("y ~ u + smoker", data).fit(disp=0).get_margeff(dummy=True)
    for model in (
        glm("y ~ u + smoker", data, "binomial"),
        jaxglm.Model.from_arrays(data[["u", "smoker"]], data.y, "binomial"),
    ):
        assert list(model.margins().index) == ["u", "smoker"]
        assert_allclose(model.margins()["estimate"], wanted.margeff, rtol=1e-6)
        assert_allclose(model.margins()["se"], wanted.margeff_se, rtol=1e-6)


@pytest.mark.parametrize(
    "right", ["C(g, contr.treatment('c'))", "0 + C(g, contr.SAS)", "C(g, levels=['c', 'a', 'b'])"]
)
def test_the_chosen_reference_level_is_used(right):
    effects = glm(f"y ~ {right}", DATA, "binomial").margins()["estimate"]
    means = DATA.groupby("g").y.mean()
    assert list(effects.index) == ["g[T.a]", "g[T.b]"]
    assert_allclose(effects, means[["a", "b"]] - means["c"])


def test_grouped_rows_count_by_their_trials():
    formula, data = " ~ z + I(z^2) + g", DATA.assign(no=1 - DATA.y)
    groups = data.groupby(["z", "g"], as_index=False)[["y", "no"]].sum().eval("n = y + no")
    wanted = glm("y" + formula, data, "binomial").margins()
    for model in (
        glm("cbind(y, no)" + formula, groups, "binomial"),
        glm("I(y / n)" + formula, groups, "binomial", weights="n"),
    ):
        pd.testing.assert_frame_equal(model.margins(), wanted)


@pytest.mark.parametrize("order", ["abc", "acb", "cab"])
def test_an_empty_cell_leaves_only_the_effects_that_do_not_need_it(order):
    data = DATA[(DATA.g != "c") | (DATA.smoker == 0)].astype(
        {"g": pd.CategoricalDtype(list(order))}
    )
    model = quietly(glm, "y ~ u + g * smoker", data, "binomial")
    effects = model.margins()["estimate"].dropna()
    assert list(effects.index) == ["u", "g[T.b]"][: 1 + (order[0] == "a")]
    assert_allclose(effects["u"], model.coef["u"] * slope_of(model).mean())
    with pytest.warns(jaxglm.FitWarning, match="empty cell"):
        predicted = model.predict({"u": 0, "g": ["c", "c"], "smoker": [0, 1]})
    assert list(predicted.isna()) == [False, True]


def test_margins_against_statsmodels_and_predictions(crabs):
    model = glm("has_satellite ~ width + weight", crabs, "binomial", link="probit")
    theirs = smf.probit("has_satellite ~ width + weight", crabs).fit(disp=0).get_margeff()
    assert_allclose(model.margins()["estimate"], theirs.margeff, rtol=1e-6)
    model = glm("has_satellite ~ width + weight", crabs, "binomial")
    theirs = smf.logit("has_satellite ~ width + weight", crabs).fit(disp=0).get_margeff()
    assert_allclose(model.margins()["se"], theirs.margeff_se, rtol=1e-6)

    model = glm("has_satellite ~ width + I(width**2) + C(spine)", crabs, "binomial")
    margins = model.margins()["estimate"]
    assert list(margins.index) == ["width", "spine[T.2]", "spine[T.3]"]
    slope = model.coef["width"] + 2 * model.coef["I(width ** 2)"] * crabs.width
    assert_allclose(margins["width"], np.mean(slope * model.fitted * (1 - model.fitted)), rtol=1e-6)
    change = model.predict(crabs.assign(spine=3)) - model.predict(crabs.assign(spine=1))
    assert_allclose(margins["spine[T.3]"], change.mean())


def test_margins_errors_through_interactions(crabs):
    model = glm("has_satellite ~ log(weight) * C(spine) + C(color)", crabs, "binomial")

    def effects(coef):
        moved = jaxglm.Model(dataclasses.replace(model._state, fit=model.fit._replace(coef=coef)))

        def mean(**values):
            return moved.predict(crabs.assign(**values)).mean()

        slope = (mean(weight=crabs.weight + 1e-4) - mean(weight=crabs.weight - 1e-4)) / 2e-4
        return np.array([slope, mean(spine=3) - mean(spine=1), mean(color=2) - mean(color=1)])

    coef = model.fit.coef
    steps = 1e-5 * np.eye(len(coef))
    jacobian = np.array([effects(coef + step) - effects(coef - step) for step in steps]).T / 2e-5
    margins = model.margins().loc[["weight", "spine[T.3]", "color[T.2]"]]
    assert_allclose(margins["estimate"], effects(coef), rtol=1e-5)
    assert_allclose(margins["se"] ** 2, np.diag(jacobian @ model.fit.cov @ jacobian.T), rtol=1e-4)


def test_an_aliased_variable_has_no_marginal_effect_to_report(crabs):
    with pytest.warns(jaxglm.FitWarning, match="Aliased"):
        model = glm(
            "has_satellite ~ width + inches", crabs.assign(inches=crabs.width / 2.54), "binomial"
        )
    assert model.margins().isna().all(axis=1).to_dict() == {"width": False, "inches": True}


def test_functions_that_end_with_the_data_or_fill_them_in():
    def steepening(x):
        if (x < 0).any():
            raise ValueError("x must not be negative")
        return (x + 1) ** 2

    data = DATA.assign(v=DATA.u.clip(0), w=DATA.u.mask(DATA.z == 3))
    model = glm("y ~ steepening(v) + w.fillna(0)", data, "binomial")
    rates = [2 * (data.v + 1), data.w.notna()]
    wanted = [model.coef.iloc[1 + j] * np.mean(rates[j] * slope_of(model)) for j in range(2)]
    assert_allclose(model.margins()["estimate"][:2], wanted, rtol=1e-5)
    assert glm("y ~ pd.qcut(u, 3) + z", data, "binomial").margins()["se"].notna().sum() == 1
