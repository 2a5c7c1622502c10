"""What a model offers beyond the stored R cases, against statsmodels and direct computation."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import special, stats

import jaxglm
from jaxglm import glm

from cases import table
from simulate import quietly


@pytest.mark.parametrize(
    ("formula", "family", "arguments"),
    [
        ("satellites ~ bs(width, df=4) + C(color)", "quasipoisson", {}),
        ("weight ~ width + C(spine)", "gamma", {"link": "log", "weights": "color"}),
    ],
)
def test_frequency_weights_equal_the_expanded_table(crabs, formula, family, arguments):
    counts = np.random.default_rng(0).integers(0, 3, len(crabs))
    crabs = crabs.assign(site=np.arange(len(crabs)) % 9)
    model = glm(formula, crabs, family, freq_weights=counts, **arguments)
    expanded = glm(formula, crabs.loc[crabs.index.repeat(counts)], family, **arguments)
    scalars = "nobs df_resid df_null deviance null_deviance pearson_chi2 dispersion loglik aic bic"
    for name in scalars.split():
        assert_allclose(getattr(model, name), getattr(expanded, name), rtol=1e-8, err_msg=name)
    for result in (
        lambda m: m.table(),
        lambda m: m.hat.groupby(level=0).first(),
        lambda m: m.cooks_distance.groupby(level=0).first(),
        lambda m: m.residuals().groupby(level=0).first(),
        lambda m: m.robust("HC1").se,
        lambda m: m.robust("HC3").se,
        lambda m: m.robust("HC1", cluster="site").se,
        lambda m: m.conf_int(method="profile"),
        lambda m: m.anova(),
        lambda m: m.drop1(),
        lambda m: m.margins(),
        lambda m: m.link_test(),
    ):
        assert_allclose(result(model), result(expanded), rtol=1e-6)


def test_hc2_and_linear_hypotheses_against_statsmodels(crabs):
    formula = "weight ~ width * C(spine)"
    model, theirs = glm(formula, crabs, "gaussian"), smf.ols(formula, crabs).fit()
    assert_allclose(model.robust("HC2").se, theirs.HC2_se[model.se.index])
    for hypothesis in ("C(spine)[T.2] = 2 * width + 1", "width:C(spine)[T.2] = 0, width = 0.2"):
        ours, wanted = model.test(hypothesis), theirs.f_test(hypothesis)
        assert_allclose(ours[["statistic", "pvalue"]], [wanted.fvalue, wanted.pvalue])
    for hypothesis, meant in [
        ("C(spine)[T.2] = C(spine)[T.3] = 0", "C(spine)[T.2] = 0, C(spine)[T.3] = 0"),
        ("-(width - Intercept * 2) / 4 == -1e-3", "width = 2 * Intercept + 0.004"),
    ]:
        assert_allclose(model.test(hypothesis)["statistic"], theirs.f_test(meant).fvalue)
    for hypothesis in ("widht = 0", "width > 0", "width * width = 1", "1 / width = 1"):
        with pytest.raises(ValueError, match=r"Cannot read.*Intercept, width"):
            model.test(hypothesis)
    columns = pd.DataFrame(crabs[["width", "color"]].to_numpy())
    numbered = jaxglm.Model.from_arrays(columns, crabs.weight, "gaussian")
    assert_allclose(numbered.test("`1` = 0")["pvalue"], numbered.pvalue["1"])
    with pytest.raises(ValueError, match="which are Intercept, `0`, `1`"):
        numbered.test("1 = 0")
    with pytest.raises(ValueError, match="not independent"):
        model.test("width = 0, 2 * width = 0")
    assert np.isnan(quietly(model.robust, cluster="has_satellite").test(np.eye(6)[1:4])["pvalue"])


def test_anova_of_two_models(crabs):
    small, large = (
        glm(f"satellites ~ {x}", crabs, "quasipoisson") for x in ("width", "width + C(color)")
    )
    assert_allclose(small.anova(large), large.anova().iloc[[1]])
    assert_allclose(large.anova(small), small.anova(large))
    for other, message in [
        (glm("satellites ~ width + weight", crabs[1:], "quasipoisson"), "different rows"),
        (glm("color ~ width + weight", crabs, "quasipoisson"), "different responses"),
        (glm("satellites ~ weight + color", crabs, "quasipoisson"), "Neither model is nested"),
        (glm("satellites ~ width + color", crabs, "poisson"), "family or link"),
        (large.robust(), "robust"),
    ]:
        with pytest.raises(ValueError, match=message):
            small.anova(other)
    family = jaxglm.NegativeBinomial(method="ml")
    small, large = (glm(f"satellites ~ {x}", crabs, family) for x in ("1", "width"))
    assert_allclose(small.anova(large)["statistic"], 2 * (large.loglik - small.loglik))


def test_separation_leaves_likelihood_inference_standing():
    data = table("endometrial")
    model = quietly(glm, "hg ~ nv + pi + eh", data, "binomial")
    assert "diverged" in model.summary()
    assert "Warning: Separation" in model.summary()
    lower, upper = model.conf_int(method="profile").loc["nv"]
    at_lower = glm("hg ~ pi + eh", data, "binomial", offset=lower * data.nv)
    assert_allclose(at_lower.deviance - model.deviance, stats.chi2.ppf(0.95, 1), rtol=1e-7)
    assert upper == np.inf
    rest = glm("hg ~ pi + eh", data[data.nv == 0], "binomial")
    assert_allclose(model.robust("HC0").se.drop("nv"), rest.robust("HC0").se, rtol=1e-6)
    without = glm("hg ~ pi + eh", data, "binomial")
    assert_allclose(model.drop1().loc["nv", "statistic"], without.deviance - rest.deviance)
    assert list(model.predict_conf_int()["se"].isna()) == list(data.nv == 1)


def test_leverage_keeps_its_digits_in_a_cubic_of_calendar_years():
    data = pd.DataFrame(
        {"year": np.arange(1980, 2020), "y": np.random.default_rng(0).poisson(9, 40)}
    )
    raw = glm("y ~ year + I(year**2) + I(year**3)", data, "poisson")
    orthogonal = glm("y ~ poly(year, 3)", data, "poisson")
    assert_allclose(raw.hat, orthogonal.hat, rtol=1e-6)
    assert_allclose(
        raw.robust().predict_conf_int(), orthogonal.robust().predict_conf_int(), rtol=1e-6
    )


@pytest.mark.parametrize(
    ("family", "law"),
    [
        ("gaussian", lambda mu, phi: stats.norm(mu, phi**0.5)),
        ("poisson", lambda mu, phi: stats.poisson(mu)),
        ("binomial", lambda mu, phi: stats.binom(5, mu)),
        ("gamma", lambda mu, phi: stats.gamma(1 / phi, scale=mu * phi)),
        ("inverse_gaussian", lambda mu, phi: stats.invgauss(mu * phi, scale=1 / phi)),
        (jaxglm.NegativeBinomial(2.0), lambda mu, phi: stats.nbinom(2, 2 / (2 + mu))),
    ],
)
def test_quantile_residuals_against_scipy(family, law):
    x = np.linspace(-1, 1, 100)
    y = law(special.expit(x), 0.5).rvs(random_state=0)
    options = {"trials": 5} if family == "binomial" else {"link": "log"}
    model = glm("y ~ x", {"x": x, "y": y}, family, **options)
    fitted, u = law(model.fitted, model.dispersion), special.ndtr(model.residuals("quantile"))
    if hasattr(fitted.dist, "pmf"):
        assert stats.kstest((u - fitted.cdf(y - 1)) / fitted.pmf(y), "uniform").pvalue > 0.01
    else:
        assert_allclose(u, fitted.cdf(y), rtol=1e-9)


def test_tweedie_quantile_residuals_against_simulation():
    model = glm("rain ~ forecast", table("innsbruck_rain"), jaxglm.Tweedie(1.5))
    y, u = table("innsbruck_rain").rain, special.ndtr(model.residuals("quantile"))
    rng = np.random.default_rng(0)
    for row in np.flatnonzero(y > 0)[:5]:
        root, phi = model.fitted[row] ** 0.5, model.dispersion
        draws = rng.gamma(rng.poisson(2 * root / phi, 400_000), phi * root / 2)
        assert_allclose(u[row], np.mean(draws <= y[row]), atol=0.003)


def test_assumption_checks(crabs):
    model = glm("satellites ~ width + weight", crabs, "poisson")
    theirs = smf.glm("satellites ~ width + weight", crabs, family=sm.families.Poisson()).fit(
        tol=1e-12
    )
    assert_allclose(model.overdispersion()["pvalue"], stats.chi2.sf(theirs.pearson_chi2, 170), 1e-6)
    squared = crabs.assign(square=np.log(theirs.mu) ** 2)
    larger = smf.glm("satellites ~ width + weight + square", squared, family=theirs.family).fit()
    assert_allclose(model.link_test()["statistic"], theirs.deviance - larger.deviance, rtol=1e-6)
    r = np.corrcoef(crabs.width, crabs.color)[0, 1]
    assert_allclose(glm("weight ~ width + color", crabs, "gaussian").vif()["vif"], 1 / (1 - r**2))
    with pytest.raises(ValueError, match="Binary outcomes"):
        glm("has_satellite ~ width", crabs, "binomial").overdispersion()


def test_compare_links(crabs):
    model = glm("weight ~ width", crabs, "gamma", link="log")
    links, inverse = model.compare_links(), glm("weight ~ width", crabs, "gamma")
    assert list(links.index) == ["log", "inverse", "identity"]
    change = (inverse.fitted - model.fitted).abs()
    wanted = [inverse.deviance, inverse.aic, change.mean(), change.max()]
    assert_allclose(links.loc["inverse"].iloc[:4].astype(float), wanted)


def test_plots_draw_the_model_and_keep_text_literal(crabs):
    data = crabs.rename(columns={"width": "$a_$"})
    model = glm("satellites ~ `$a_$` + C(color)", data, "poisson")
    figure = model.plot()
    assert_allclose(
        figure.axes[0].lines[0].get_xydata(), np.c_[model.fitted, model.residuals("pearson")]
    )
    ax = model.plot_curve("$a_$", at={"color": 4})
    x, y = ax.lines[1].get_data()
    assert_allclose(y, model.predict({"$a_$": x, "color": np.full(len(x), 4)}))
    ax.figure.canvas.draw()  # which fails on malformed mathematics
    assert [label.get_text() for label in model.plot_curve("color").get_xticklabels()] == list(
        "1234"
    )


@pytest.mark.parametrize("family", ["poisson", "gaussian"])
def test_cluster_tests_have_one_degree_of_freedom_less_than_the_clusters(crabs, family):
    sites = np.arange(173) % 5
    model = glm("satellites ~ width + weight", crabs, family).robust(cluster=sites)
    wald = model.table()
    assert_allclose(model.pvalue, 2 * stats.t.sf(abs(model.statistic), 4))
    assert_allclose(wald["pvalue"], model.pvalue)
    assert_allclose(wald["upper"] - model.coef, stats.t.ppf(0.975, 4) * model.se)
    test = model.test("width = 0, weight = 0")
    assert_allclose(test["pvalue"], stats.f.sf(test["statistic"], 2, 4))
    for interval in (model.margins(), model.predict_conf_int(crabs[:2], scale="link")):
        assert_allclose(interval.eval("(upper - estimate) / se"), stats.t.ppf(0.975, 4))
    assert "Pr(>|t|)" in model.summary()
    batch = glm("~ width + weight", crabs, family, responses=crabs[["satellites"]])
    assert_allclose(batch.robust(cluster=sites).pvalue.iloc[0], model.pvalue)


@pytest.mark.parametrize("clusters", [2, 30])
def test_clusters_cannot_estimate_what_one_of_them_determines(crabs, clusters):
    data = crabs.assign(site=np.arange(173) % clusters).eval("treated = site == 1")
    model = glm("weight ~ center(width) + treated", data, "gaussian")
    with pytest.warns(jaxglm.FitWarning, match="cannot estimate the variance of .*treated"):
        robust = model.robust(cluster="site")
    assert list(robust.se.isna()) == [clusters == 2, False, True]
    assert np.isnan(robust.test("treated = 0")["pvalue"])
    assert list(robust.margins()["se"].isna()) == [False, True]
    batch = glm("~ center(width) + treated", data, "gaussian", responses=data[["weight"]])
    with pytest.warns(jaxglm.FitWarning, match="one cluster alone"):
        assert_allclose(batch.robust(cluster="site").se.iloc[0], robust.se)


@pytest.mark.parametrize("rows", [173, 40])
def test_poisson_against_negative_binomial_is_on_the_boundary(crabs, rows):
    data = crabs[:rows]
    large = glm("satellites ~ width", data, "negative_binomial")
    best = smf.negativebinomial("satellites ~ width", data).fit(disp=0, method="newton").llf
    for right, df in [("width", 1), ("1", 2)]:
        small = glm(f"satellites ~ {right}", data, "poisson")
        statistic = 2 * (best - small.loglik)
        fewer = stats.chi2.sf(statistic, 1) if df == 2 else 0
        wanted = [df, statistic, (fewer + stats.chi2.sf(statistic, df)) / 2]
        for test in (small.anova(large), large.anova(small)):
            assert_allclose(test[["df", "statistic", "pvalue"]].iloc[0], wanted, rtol=1e-6)
    with pytest.raises(ValueError, match="Neither model is nested"):
        large.anova(glm("satellites ~ width + weight", data, "poisson"))
    even = (glm("color ~ width", data, family) for family in ("poisson", "negative_binomial"))
    assert jaxglm.Model.anova(*even)["pvalue"].item() == 1


def test_advice_for_a_log_binomial_fit_on_its_boundary(crabs):
    with pytest.warns(jaxglm.FitWarning, match='risk ratios.*"poisson".*robust'):
        glm("has_satellite ~ width", crabs, "binomial", link="log")
