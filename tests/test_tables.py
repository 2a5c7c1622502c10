"""Tables as people hold them, and predictions for new ones."""

import decimal
import itertools
import math
import pickle
import re

import formulaic
import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import jaxglm
from jaxglm import FitWarning, glm

from simulate import quietly

FORMULA = "y ~ x + I(age**2) + group + flag + C(grade)"


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    n = 120
    return pd.DataFrame(
        {
            "y": rng.integers(0, 2, n),
            "count": rng.poisson(3, n),
            "x": rng.normal(size=n).round(3),
            "age": rng.integers(18, 90, n),
            "group": rng.choice(["b", "a", "c"], n),
            "flag": rng.random(n) < 0.5,
            "grade": rng.integers(1, 4, n),
            "years": rng.uniform(1, 3, n),
            "site": rng.integers(0, 12, n),
        }
    )


def assert_same_model(model, other):
    pd.testing.assert_frame_equal(model.table(), other.table(), rtol=1e-8)


HOLDERS = {
    "polars": pl.from_pandas,
    "lazy": lambda d: pl.from_pandas(d).lazy(),
    "polars enum": lambda d: pl.from_pandas(d).cast({"group": pl.Enum(["a", "b", "z", "c"])}),
    "polars categorical": lambda d: pl.from_pandas(d).cast({"group": pl.Categorical}),
    "arrow": pa.Table.from_pandas,
    "arrow dictionary": lambda d: pa.Table.from_pandas(d.astype({"group": "category"})),
    "lists": lambda d: d.to_dict("list"),
    "series and arrays": lambda d: d.to_dict("list") | {"y": d.y.set_axis(d.index[::-1] + 5)},
    "nullable": lambda d: d.convert_dtypes(),
    "arrow dtypes": lambda d: d.convert_dtypes(dtype_backend="pyarrow"),
    "objects": lambda d: d.astype(object),
    "small integers": lambda d: d.astype({"age": "uint8", "grade": "int8"}),
    "decimals": lambda d: d.assign(x=[decimal.Decimal(str(v)) for v in d.x]),
    "unused levels": lambda d: d.assign(group=pd.Categorical(d.group, ["0", "a", "b", "c", "d"])),
    "repeated index": lambda d: d.set_index(d.site),
    "two-level index": lambda d: d.set_index([d.site, d.group.rename("g")]),
    "boolean response": lambda d: d.assign(y=d.y == 1),
    "text response": lambda d: d.assign(y=np.where(d.y, "yes", "no")),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_any_table_gives_the_same_model(data, holder):
    clean, held = glm(FORMULA, data, "binomial"), HOLDERS[holder](data)
    model = glm(FORMULA, held, "binomial")
    assert_same_model(model, clean)
    assert_allclose(model.predict(held), clean.fitted)


@pytest.mark.parametrize(
    "holder",
    [
        "polars",
        "polars enum",
        "arrow",
        "arrow dictionary",
        "lists",
        "arrow dtypes",
        "objects",
        "nullable",
    ],
)
def test_rows_with_missing_values_go_with_their_weights_and_clusters(data, holder):
    holes = data.convert_dtypes()
    for row, column in enumerate(["y", "x", "group", "flag", "grade", "years"]):
        holes.loc[3 * row, column] = None
    holes.loc[1, "count"] = None  # not in the model
    held, kept = HOLDERS[holder](holes), data.drop(index=range(0, 18, 3))
    model = glm(FORMULA, held, "binomial", weights="years", offset=data.x.to_numpy() ** 2 / 9)
    clean = glm(FORMULA, kept, "binomial", weights="years", offset=kept.x**2 / 9)
    assert_same_model(model, clean)
    for cluster in ("site", data.site.to_numpy(), kept.site):
        assert_same_model(model.robust(cluster=cluster), clean.robust(cluster="site"))
    assert "114 (6 rows dropped for missing values)" in model.summary()
    assert list(model.fitted.index) == list(kept.index)
    assert list(np.flatnonzero(model.predict(held, offset=0).isna())) == [3, 6, 9, 12]


def test_columns_of_a_dict_are_never_padded(data):
    with pytest.raises(ValueError, match="one length, but 'y' has 120, 'x' has 119"):
        glm("y ~ x", {"y": data.y.to_numpy(), "x": data.x.to_numpy()[1:]}, "binomial")
    with pytest.raises(ValueError, match="`x` are labelled differently"):
        glm("y ~ x", {"y": data.y[1:], "x": data.x[1:].reset_index(drop=True)}, "binomial")


def test_clusters_stay_with_their_rows(data):
    table = data.assign(x=data.x.mask(data.index < 3)).set_axis(data.grade)
    model = glm("y ~ x", table, "binomial")
    wanted = model.robust(cluster="site")
    assert_same_model(model.robust(cluster=table.dropna().site), wanted)
    table["site"] = np.sort(table.site)
    assert_same_model(model.robust(cluster="site"), wanted)


def test_long_identifiers_and_numbered_columns(data):
    grades = [None, *(2**60 + data.grade[1:]).tolist()]
    model = glm("y ~ C(grade)", pl.DataFrame({"y": data.y.tolist(), "grade": grades}), "binomial")
    assert_allclose(model.coef, glm("y ~ C(grade)", data[1:], "binomial").coef)
    numbered = data[["y", "x", "age"]].rename(columns={"x": 2019, "age": 2020})
    assert_allclose(
        glm("y ~ .", numbered, "binomial").coef, glm("y ~ x + age", data, "binomial").coef
    )


@pytest.mark.parametrize(
    "right",
    [
        "group * C(grade)",
        "0 + group:x + C(grade, contr.sum)",
        "bs(x, df=4):group + poly(age, 2)",
        "C(group, contr.treatment('c')):C(grade, contr.poly) + scale(age)",
        "cr(age, df=3) + 2:x + I(x > 0) + C(site, contr.helmert) - 1",
    ],
)
def test_columns_are_formulaics_and_new_data_reuse_the_encoding(data, right):
    X = formulaic.model_matrix(right, data)
    model = quietly(glm, f"years ~ {right}", data, "gaussian")
    assert list(model.coef.index) == list(X.columns)
    assert_allclose(X.to_numpy(float) @ model.coef.fillna(0), model.fitted)
    some = data.iloc[[7, 7, 2]]
    assert list(model.predict(some).index) == [7, 7, 2]
    assert_allclose(model.predict(some), model.fitted[[7, 7, 2]])


def test_odd_names_own_functions_and_r_idioms(data):
    def decades(age):
        return age / scale

    scale, log = 10, "not the function"  # noqa: F841
    plain = glm("count ~ x + I(age / 10) + group", data, "poisson", exposure="years")
    odd = data.rename(columns={"x": "größe (cm)", "count": "n.claims", "group": "the group"})
    formula = "n.claims ~ `größe (cm)` + decades(age) + C(`the group`) + offset(log(years))"
    model = glm(formula, odd, "poisson")
    assert_allclose(model.coef, plain.coef)
    assert_allclose(model.predict(odd), plain.fitted)
    assert list(model.margins().index) == ["größe (cm)", "age", "the group[T.b]", "the group[T.c]"]
    assert_same_model(glm("y ~ .", data[["y", "x"]], "binomial"), glm("y ~ x", data, "binomial"))
    paired = glm("cbind(count, grade) ~ x", data, "binomial")
    assert_same_model(paired, glm("count ~ x", data, "binomial", trials=data["count"] + data.grade))
    model = glm("y ~ I(x * math.pi) + np.add(flag, flag)", data, "binomial")
    assert_allclose(model.coef * [1, math.pi, 2], glm("y ~ x + flag", data, "binomial").coef)
    assert_allclose(pickle.loads(pickle.dumps(model)).predict(data), model.fitted)


def test_rows_without_trials_are_absent(data):
    some = data.assign(yes=data.y * (data.group != "a"), no=data.grade * (data.group != "a"))
    model = glm("cbind(yes, no) ~ group", some, "binomial")
    alone = glm("cbind(yes, no) ~ group", some[some.group != "a"], "binomial")
    assert_same_model(model, alone)
    pd.testing.assert_series_equal(model.residuals("response"), alone.residuals("response"))
    assert "rows with zero weight" in model.summary()


def test_summary_names_the_success_and_escapes_html(data):
    marked = data.assign(y=np.where(data.y, "<b>", "&"), group=data.group + "<script>")
    summary = glm("y ~ group", marked, "binomial").summary()
    assert "y = <b>" in summary
    page = summary._repr_html_()
    assert "group[T.b&lt;script&gt;]" in page
    assert "<script>" not in page
    assert "<b>" not in page
    assert page.count("<td") + page.count("<th") == page.count("tex2jax_ignore mathjax_ignore")


def test_offsets_are_never_left_out_of_predictions(data):
    by_name = glm("count ~ x", data, "poisson", exposure="years")
    by_array = glm("count ~ x", data, "poisson", offset=np.log(data.years))
    assert_allclose(by_name.predict(data), by_array.fitted)
    assert_allclose(by_name.predict(data, exposure=1), by_array.predict(data, offset=0))
    with pytest.raises(ValueError, match="no column 'years'"):
        by_name.predict(data[["x"]])
    with pytest.raises(ValueError, match="needs `offset=`"):
        by_array.predict_conf_int(data)
    with pytest.raises(ValueError, match=r"not replace the formula's offset\(log\(years\)\)"):
        glm("count ~ x + offset(log(years))", data, "poisson").predict(data, offset=0)


def test_prediction_warns_of_rows_that_an_aliased_fit_cannot_determine(data, monkeypatch):
    with pytest.warns(FitWarning, match="Aliased.*twice"):
        model = glm("y ~ x + twice", data.assign(twice=2 * data.x), "binomial")
    assert model.predict({"x": [5], "twice": [10]}).notna().all()
    monkeypatch.delattr("jaxglm._model.sample.run")  # later predictions fit nothing
    with pytest.warns(FitWarning, match="1 of these rows"):
        assert list(model.predict({"x": [5, 5], "twice": [10, 9]}).isna()) == [False, True]


@pytest.mark.parametrize(
    ("formula", "arguments", "message"),
    [
        ("y ~ Age", {}, "no column 'Age'. Did you mean 'age'"),
        ("y ~ log(yeers)", {}, "no column 'yeers'. Did you mean 'years'"),
        ("y ~ x", {"weights": "w"}, "no column 'w'"),
        ("y ~ logg(x)", {}, "calls 'logg'"),
        ("y ~ log(x)", {}, r"`log\(x\)` must be finite, but is nan in row"),
        ("y ~ name", {}, "`name` has 120 levels in 120 rows"),
        ("y ~ C(name)", {}, "nearly one level per row"),
        ("y ~ price", {}, "`price` holds numbers as text"),
        ("y ~ mixed", {}, "`mixed` holds 1 both as text and as a number"),
        ("y ~ .", {}, "column named 1 would be taken for the intercept"),
        ("log(group) ~ x", {}, r"Unable to evaluate `log\(group\)`"),
        ("y ~ C(`class`)", {}, r"inside a call write Q\('class'\)"),
        ("y ~ day", {}, "`day` holds dates"),
        ("y ~ x + empty", {}, "no rows to fit: of 120, 120 have missing"),
        ("group ~ x", {}, "two levels, but `group` has 3"),
        ("count ~ x", {}, "response `count` must lie between 0 and 1.*row r"),
        ("group ~ x", {"family": "poisson"}, "response `group` must hold numbers"),
        ("y ~ factor(grade)", {}, r"not defined. For a factor, write C\(g\)"),
        ("y ~ x + (1 | site)", {}, "Random effects are not fitted"),
        ("y ~ data$x", {}, "Name the columns alone"),
        ("y ~ x + x^2", {}, r"write I\(x\*\*2\)"),
        ("y ~ x - offset(log(years))", {}, "added by itself"),
        ("y ~ offset(years):group", {}, "added by itself"),
        ("y ~ x + y", {}, "on the right side"),
        ("y ~ C(group, levels=['b', 'a'])", {}, "`levels=` leaves out: {'c'}"),
        ("y ~ x +", {}, "Cannot read the formula"),
        ("~ x", {}, "needs a response"),
        ("y + count ~ x", {}, "one response"),
        ("y ~ x", {"weights": np.ones(5)}, r"shape \(120,\)"),
        ("y ~ x", {"weights": pd.Series(np.ones(120))}, "labelled differently"),
        ("y ~ x", {"exposure": "years"}, "needs the log"),
        ("count ~ x", {"family": "poisson", "exposure": "y"}, "`exposure` must be positive"),
    ],
)
def test_error_names_the_cause(data, formula, arguments, message):
    names = [f"r{i}" for i in range(120)]
    data = data.assign(name=names, price=data.x.round(1).astype(str), empty=np.nan).set_axis(names)
    data["day"] = pd.date_range("2020", periods=120)
    data["mixed"], data["class"], data[1] = [1, "1", 2] * 40, data.grade, 0
    with pytest.raises(ValueError, match=message):
        glm(formula, data, **{"family": "binomial"} | arguments)


def test_new_data_must_fit_the_encoding(data):
    model = glm("y ~ x + group", data, "binomial")
    with pytest.raises(ValueError, match="`group` has levels that the fit has not seen: 'd'"):
        model.predict({"x": [0, 0], "group": ["a", "d"]})
    with pytest.raises(ValueError, match="`x` was numeric"):
        model.predict({"x": ["1"], "group": ["a"]})
    assert model.predict({"x": [None], "group": ["a"]}).isna().all()
    assert model.predict_conf_int(data[:0]).shape == (0, 4)


def test_r_s_powers_and_functions_keep_their_meaning(data):
    right = "C(grade) + x:I(grade^2) + log(age, 2) + ifelse(x > 0, sqrt(years), pmin(x, -1))"
    made = {"squared": data.x * data.grade**2, "doublings": np.log2(data.age)}
    made["bent"] = np.where(data.x > 0, data.years**0.5, data.x.clip(upper=-1))
    plain = glm("y ~ C(grade) + doublings + bent + squared", data.assign(**made), "binomial")
    assert_allclose(glm(f"y ~ {right}", data, "binomial").coef, plain.coef)


@pytest.mark.parametrize(
    ("formula", "meant"),
    [
        ("y ~ I((x > 0) + (age > 50))", "y ~ I(1 * (x > 0) + 1 * (age > 50))"),
        ("y ~ I(-(x > 0) - flag)", "y ~ I(0 - 1 * (x > 0) - flag)"),
        ("I(flag + flag) ~ offset(grade^-1)", "I(2 * flag) ~ offset(1 / grade)"),
        ("y ~ C(C) + offset(offset)", "y ~ C(grade) + offset(years)"),
        ("y ~ center(`a $`) + center(`a %`)", "y ~ center(x) + center(age)"),
        ("y ~ I(center(x) * center(x))", "y ~ I(center(x)**2)"),
        ("y ~ x + offset(center(years))", "y ~ x + offset(years - mean_years)"),
        ("y ~ I(x.map(lambda v: -v + 1))", "y ~ I(1 - x)"),
        ("y ~ other", "y ~ group"),
    ],
)
def test_expressions_mean_what_they_do_in_r(data, formula, meant):
    mean_years = data.years.mean()  # noqa: F841
    data = data.assign(C=data.grade, offset=data.years, **{"a $": data.x, "a %": data.age})
    data["other"] = data.group.map({"a": "A", "b": "B", "c": "__other__"})
    model, wanted = glm(formula, data, "gaussian"), glm(meant, data, "gaussian")
    assert_allclose(model.coef, wanted.coef)
    assert_allclose(model.predict(data[:3]), wanted.fitted[:3])


def test_a_dot_leaves_out_a_transformed_response(data):
    model = glm("scale(years) ~ .", data[["years", "x"]], "gaussian")
    assert list(model.coef.index) == ["Intercept", "x"]


def test_new_data_take_the_categories_of_the_fit(data):
    ranked = pd.Categorical(data.group, ["c", "a", "b"], ordered=True)
    held = data.assign(group=ranked, grade=data.grade.astype("category"))
    for right in ("grade + I(group > 'c')", "grade + I(group.cat.codes)"):
        model = glm(f"y ~ x + {right}", held, "binomial")
        for new in (data[:2], data[:2].astype({"group": "category"})):
            assert_allclose(model.predict(new), model.fitted[:2])
    with pytest.raises(ValueError, match="`grade` has levels that the fit has not seen: 7"):
        model.predict(data.assign(grade=7))
    x, y = model.plot_curve("x", at={"grade": 2, "group": "b"}).lines[1].get_data()
    assert_allclose(y, model.predict({"x": x, "grade": 2, "group": "b"}))


@pytest.mark.parametrize(
    "term",
    [
        "I(x - x.mean())",
        "I(age > np.median(age))",
        "offset(years / max(years))",
        "I(age - age[0])",
        "C(pd.qcut(age, 2))",
    ],
)
def test_a_term_that_pools_rows_cannot_be_carried_to_new_ones(data, term):
    model = glm(f"y ~ np.tanh(x) + {term}", data, "binomial")
    assert_allclose(model.predict(), model.fitted)
    for use in (lambda: model.predict(data[:3]), model.margins):
        with pytest.raises(ValueError, match=f"`{re.escape(term)}` depends on the other rows"):
            use()


def test_exploring_a_small_table_compiles_little(data, compiled):
    # No other test has this link, so none has compiled its programs.
    link = jaxglm.Link.from_cdf(lambda eta: jax.nn.sigmoid(2 * eta))
    model = glm("y ~ x + group", data, "binomial", link=link)
    assert len(compiled) >= 1
    compiled.clear()
    str(model.summary()), model.anova(), model.drop1()
    assert compiled == []
    terms = ["x", "log(age)", "group", "flag", "C(grade)", "x:years"]
    for i, chosen in enumerate(itertools.combinations(terms, 3)):
        str(glm(f"y ~ {' + '.join(chosen)}", data[i:], "binomial", link=link).summary())
    assert i == 19
    assert len(compiled) <= 1


def test_from_arrays(data):
    model = jaxglm.Model.from_arrays(
        data[["x", "age"]], data["count"], "poisson", exposure=data.years
    )
    plain = glm("count ~ x + age", data, "poisson", exposure="years")
    assert_same_model(model, plain)
    pd.testing.assert_frame_equal(model.margins(), plain.margins())
    pd.testing.assert_frame_equal(model.drop1(), plain.drop1())
    held = jaxglm.Model.from_arrays(
        pl.from_pandas(data[["x", "age"]]), data["count"], "poisson", exposure=data.years
    )
    assert_same_model(held, plain)
    swapped = data[["age", "x"]]
    holders = [HOLDERS[name](swapped) for name in ("polars", "arrow", "lists")]
    for new in (swapped, *holders, data[["x", "age"]].to_numpy()):
        assert_allclose(model.predict(new, exposure=data.years.to_numpy()), plain.fitted)


def test_a_dict_of_series_is_matched_by_label(data):
    shuffled = {"y": data.y, "x": data.x[::-1]}
    assert_allclose(glm("y ~ x", shuffled, "binomial").coef, glm("y ~ x", data, "binomial").coef)
