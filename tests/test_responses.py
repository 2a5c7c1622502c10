"""`glm(..., responses=)`: each response has the results that it would have alone."""

import tracemalloc

import mpmath
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from scipy import sparse, special, stats

import jaxglm
from jaxglm import FitWarning, Status, glm
from jaxglm._model import responses
from jaxglm._model.tails import tail_probability

N, RIGHT = 40, "x + group"


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    x = np.where(np.arange(N) == 7, np.nan, rng.normal(size=N))
    columns = {"x": x, "group": np.resize(list("abc"), N), "site": np.arange(N) // 5}
    return pd.DataFrame(columns | {"size": rng.uniform(1, 2, N)}, [f"s{i}" for i in range(N)])


@pytest.fixture(scope="module")
def counts(data):
    values = np.random.default_rng(1).poisson(6, (N, 4))
    return pd.DataFrame(values, data.index, ["p53", "myc", "ras", "abl"])


@pytest.fixture(scope="module")
def holes(counts):
    holes = counts.astype("Int64")
    holes.iloc[:5, 1] = holes.iloc[[9, 20], 2] = None  # the first is a whole site
    return holes


@pytest.fixture
def small_blocks(monkeypatch):
    gather = responses.Responses.gather
    monkeypatch.setattr(responses.Responses, "gather", lambda self, f, *_: gather(self, f, 1, 3))


@pytest.mark.usefixtures("small_blocks")
def test_every_result_equals_that_of_a_single_model(data, holes):
    def fit(formula, **options):
        return glm(formula, data.join(holes), "gaussian", offset="size", **options)

    batch, reduced = fit(f"~ {RIGHT}", responses=holes), fit("~ x", responses=holes)
    kinds = [{"kind": "HC1"}, {"kind": "HC3"}, {"kind": "HC1", "cluster": "site"}]
    robust = [batch.robust(**kind) for kind in kinds]
    hypotheses = ["x = 0.1 + group[T.b]", "group[T.b] = 0, group[T.c] = 0"]
    assert list(batch) == list(holes)
    for name in ("p53", "myc", "ras"):
        alone = fit(f"{name} ~ {RIGHT}")
        scalars = "nobs rank df_resid df_null deviance null_deviance pearson_chi2 dispersion status"
        for field in f"coef se statistic pvalue converged loglik aic bic {scalars}".split():
            assert_allclose(getattr(batch, field).loc[name], getattr(alone, field), rtol=1e-7)
        pairs = [(batch.table("x"), alone.table().loc["x"].iloc[:4])]
        pairs += [(batch.anova(reduced), alone.anova(fit(f"{name} ~ x")).iloc[0])]
        pairs += [(batch.test(h), alone.test(h)) for h in hypotheses]
        for ours, kind in zip(robust, kinds, strict=True):
            theirs = alone.robust(**kind)
            pairs += [(ours.se, theirs.se), (ours.test(hypotheses[1]), theirs.test(hypotheses[1]))]
            assert_frame_equal(ours[name].cov, theirs.cov, rtol=1e-7)
        for table, wanted in pairs:
            assert_allclose(table.loc[name, wanted.index], wanted, rtol=1e-7)
        assert_allclose(batch.predict(data)[name], alone.predict(data), rtol=1e-7)
        assert (
            str(batch[name].summary()).split("after")[0] == str(alone.summary()).split("after")[0]
        )
        clustered = robust[2][name], alone.robust(**kinds[2])
        assert clustered[0].summary().heading == clustered[1].summary().heading
        assert_allclose(*(model._sandwich.codes for model in clustered))  # for the bootstrap
        pd.testing.assert_series_equal(batch[name].cooks_distance, alone.cooks_distance)
        assert_frame_equal(batch[name].margins(), alone.margins())


def on_disk(values, path):
    np.save(path / "counts.npy", values.astype(np.int16))
    return np.load(path / "counts.npy", mmap_mode="r")


@pytest.mark.usefixtures("small_blocks")
def test_any_holder_gives_the_same_batch(data, counts, holes, tmp_path):
    values, gaps = counts.to_numpy(), holes.astype(float).to_numpy()
    formats = (sparse.csr_array, sparse.csc_matrix, sparse.coo_array, sparse.lil_array)
    complete = [values.astype(np.uint8), on_disk(values, tmp_path), values.tolist()]
    complete += [kind(values) for kind in formats]
    incomplete = [gaps.astype(np.float32), np.ma.array(values, mask=np.isnan(gaps))]
    incomplete += [pl.from_pandas(holes), pa.Table.from_pandas(holes, preserve_index=False)]
    incomplete += [holes.astype(object), holes.to_dict("list"), dict(holes.items())]
    for table, holders in ((counts, complete), (holes, incomplete)):
        wanted = glm(RIGHT, data, "gaussian", responses=table)
        reduced = glm("x", data, "gaussian", responses=table)
        for holder in holders:
            batch = glm(RIGHT, data, "gaussian", responses=holder)
            assert_allclose(batch.robust().se, wanted.robust().se, rtol=1e-12)
            if list(batch) != [0, 1, 2, 3]:
                assert_frame_equal(batch.anova(reduced), wanted.anova(reduced))


def test_arguments_may_differ_by_response(data, counts):
    size = counts * 0 + np.random.default_rng(2).uniform(1, 2, counts.shape)
    size.iloc[3, 2] = np.nan
    batch = glm(RIGHT, data, "poisson", responses=counts, exposure=size, offset=0.5)
    alone = glm(f"ras ~ {RIGHT}", data.join(counts), "poisson", exposure=size.ras, offset=0.5)
    assert_frame_equal(batch["ras"].table(), alone.table())
    assert_allclose([batch.aic["ras"], batch.bic["ras"]], [alone.aic, alone.bic])
    assert_allclose(batch.fitted["ras"].dropna(), alone.fitted)
    assert_frame_equal(batch.predict(data, exposure=size, offset=0.5).drop("s7"), batch.fitted)
    with pytest.raises(ValueError, match="needs `exposure=`"):
        batch.predict(data, offset=0)


def test_one_warning_names_the_responses_in_trouble(data, counts):
    spoiled = counts.astype(float).assign(ras=np.nan)
    spoiled.loc["s3", "myc"], spoiled.loc[data.group == "a", "abl"] = np.inf, np.nan
    with pytest.warns(FitWarning) as caught:
        batch = glm(RIGHT, data, "gaussian", responses=spoiled)
    (message,) = (str(warning.message) for warning in caught)
    assert "2 of 4 fits (responses myc, ras). The data are invalid" in message
    assert "(response abl). Aliased" in message
    table = batch.table("x")
    assert list(table["status"] == Status.INVALID_INPUT) == [False, True, True, False]
    assert_allclose(table["padj"].dropna(), stats.false_discovery_control(table["pvalue"].dropna()))
    assert list(batch.robust().se["x"].isna()) == [False, True, True, False]
    with pytest.raises(ValueError, match=r"`myc` must be finite.*row s3"):
        batch["myc"]
    # Without the reference level, the column of level b would compare it with c.
    assert list(batch.coef.loc["abl"].dropna().index) == ["x"]
    assert np.isnan(batch.test("group[T.b] = 0").loc["abl", "pvalue"])
    assert list(batch.fitted["abl"].isna()) == list(data.dropna().group == "a")


def test_leverage_one_costs_only_that_response_its_robust_errors(data, counts):
    lonely = counts.assign(myc=counts.myc.where((data.group != "b") | (data.index == "s1")))
    with pytest.warns(FitWarning, match=r"1 of 4 responses \(myc\) have no HC3"):
        robust = glm(RIGHT, data, "gaussian", responses=lonely).robust()
    assert list(robust.se["x"].isna()) == [False, True, False, False]


def test_errors_name_the_cause(data, counts):
    for given, message in [
        ({"responses": counts[::-1]}, "labelled differently"),
        ({"responses": dict(counts[::-1].items())}, "labelled differently"),
        ({"responses": counts.T}, "transposed"),
        ({"responses": sparse.csr_array(counts.to_numpy().T)}, "transposed"),
        ({"responses": pl.from_pandas(counts.T.reset_index())}, "transposed"),
        ({"responses": pd.DataFrame(np.eye(N), columns=data.index)}, "transposed"),
        ({"responses": counts[1:]}, r"40 rows, and has shape \(39, 4\)"),
        ({"responses": counts.p53}, r"shape \(40, k\)"),
        ({"responses": counts[[]]}, "no columns"),
        ({"responses": counts.assign(id="s")}, "'id' of `responses` must hold numbers"),
        ({"responses": pl.from_pandas(counts.reset_index())}, "'index' of `responses` must hold"),
        ({"weights": np.ones((N, 3))}, "`weights` is for 3 responses"),
        ({"weights": counts.iloc[:, ::-1]}, "another order"),
        ({"family": jaxglm.NegativeBinomial([1, 2])}, "`theta` is for 2 responses"),
        ({"formula": "size ~ x"}, "no left side"),
    ]:
        with pytest.raises(ValueError, match=message):
            glm(data=data, **{"formula": "~ x", "family": "poisson", "responses": counts} | given)
    values = counts.to_numpy(copy=True)
    batch = glm(RIGHT, data, "gaussian", responses=values)
    for other, message in [
        (glm("x", data, "gaussian", responses=values[:, ::-1]), "differ in their responses"),
        (glm("group", data, "gaussian", responses=values), "different rows"),
        (glm("I(x**2)", data, "gaussian", responses=values), "Neither model is nested"),
        (glm("x", data, "poisson", responses=values), "family or link"),
        (batch.robust(), "robust"),
    ]:
        with pytest.raises(ValueError, match=message):
            batch.anova(other)
    with pytest.raises(ValueError, match=r"Did you mean 'group\[T.b\]'"):
        batch.table("group[b]x.b")
    with pytest.raises(KeyError, match="no response 4"):
        batch[4]
    values[0, 2] += 1
    with pytest.raises(ValueError, match="response 2 have changed"):
        batch.robust()


@pytest.mark.usefixtures("small_blocks")
def test_responses_are_never_converted_whole():
    def peak(k):
        values = sparse.csc_array(np.random.default_rng(0).poisson(6, (250, k)).astype(np.int8))
        tracemalloc.start()
        try:
            glm("1", {"x": np.ones(250)}, "gaussian", responses=values).robust().table("Intercept")
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(6)
    assert peak(156) - peak(6) < 150 * 250 * 8


@pytest.mark.parametrize("df", [1, 2, 7, 300])
def test_log_pvalues_do_not_underflow(df):
    for x in (30.0, 3e3, 1e6):
        wanted = mpmath.gammainc(df / 2, x / 2, mpmath.inf, regularized=True)
        found = tail_probability(x, df, np.inf).log_pvalue
        assert_allclose(found, float(mpmath.log(wanted)), rtol=1e-10, atol=1e-15)
    for x, df_test in ((1e200, 4), (1e6, 500), (4e3, 5000)):
        wanted = mpmath.betainc(df_test / 2, df / 2, 0, df_test / (df_test + x), regularized=True)
        found = tail_probability(x, df, df_test).log_pvalue
        assert_allclose(found, float(mpmath.log(wanted)), rtol=1e-10)


def test_a_missing_response_is_fitted_at_its_own_exposure(data, counts, holes):
    size = counts * 0 + np.random.default_rng(2).uniform(1, 2, counts.shape)
    batch = glm(RIGHT, data, "poisson", responses=holes, exposure=size)
    alone = glm(f"myc ~ {RIGHT}", data.join(holes), "poisson", exposure=size.myc)
    assert_allclose(batch.fitted["myc"], alone.predict(data, exposure=size.myc).dropna())


def test_a_change_of_sign_in_the_responses_is_noticed(data, counts):
    values = counts.to_numpy(float, copy=True)
    batch = glm(RIGHT, data, "gaussian", responses=values)
    values[:2, 1] *= -1
    with pytest.raises(ValueError, match="response 1 have changed"):
        batch.robust()


def test_quantile_residuals_are_not_drawn_from_the_stream_that_simulated_the_data():
    rng = np.random.default_rng(0)
    data = {"x": rng.uniform(size=250), "y": rng.binomial(1, 0.5, 250)}
    residuals = glm("y ~ x", data, "binomial").residuals("quantile")
    assert abs(np.corrcoef(data["x"], residuals)[0, 1]) < 0.2


def test_quantile_residuals_of_rounded_proportions():
    data = pd.DataFrame({"events": np.arange(N) % 4, "n": 3})
    counted = glm("events ~ 1", data, "binomial", trials="n")
    rounded = glm("p ~ 1", data.assign(p=(data.events / 3).round(4)), "binomial", weights="n")
    assert_allclose(rounded.residuals("quantile"), counted.residuals("quantile"), atol=1e-3)


def test_quantile_residuals_of_outliers_are_finite():
    y = np.r_[np.full(N, 1000), 0, 3000]
    model = glm("y ~ 1", {"y": y}, "poisson")
    found, mu = model.residuals("quantile").to_numpy()[-2:], model.fitted[0]
    log_tails = stats.poisson.logpmf(y[-2:], mu)  # which the first term dominates
    assert_allclose(found, special.ndtri_exp(log_tails) * [1, -1], rtol=0.005)


def test_a_curve_is_drawn_at_the_commonest_level_among_the_observations():
    cells = {"x": [0.0, 1.0, 0.0, 1.0], "g": list("aabb"), "y": [1, 2, 6, 9], "n": [1, 1, 5, 5]}
    model = glm("y ~ x + g", cells, "poisson", freq_weights="n")
    drawn = model.plot_curve("x").lines[1].get_ydata()[[0, -1]]
    assert_allclose(drawn, model.fitted[2:])
