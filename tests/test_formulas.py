"""What a formula means: against R on generated formulas, and case by case."""

import datetime
import json
import pickle
import types
import warnings

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxglm import FitWarning, glm

from cases import DATA, floats

FOLDER = DATA / "formulas"
CASES = [json.loads(line) for line in (FOLDER / "cases.jsonl").read_text().splitlines()]
TABLES = {path.stem: pd.read_csv(path) for path in FOLDER.glob("*.csv")}
WHOLE, GAPS = TABLES["whole"], TABLES["gaps"]


@pytest.mark.filterwarnings("ignore:.*outside the range of a bs")
@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case['formula']}, {case['table']}")
def test_against_r(case):
    data = TABLES[case["table"]]
    model = glm(case["formula"], data, case["family"], weights="w" if case["weighted"] else None)
    assert list(data.index.difference(model.fitted.index)) == case["dropped"]
    assert model.rank == len(model.coef) == case["rank"]
    assert_allclose(model.deviance, case["deviance"], rtol=1e-8)
    assert_allclose(model.fitted[:4], case["fitted"], rtol=1e-6, atol=1e-8)
    if case["coef"]:
        sums = np.append(model.nobs, model._state.sample.X.sum(axis=0))
        assert_allclose(np.sort(sums), case["column_sums"], rtol=1e-8, atol=1e-9)
        assert_allclose(np.sort(model.coef), case["coef"], rtol=1e-5, atol=1e-8)
    if case["predicted"]:
        predicted = model.predict(TABLES["new"], scale="link")
        assert_allclose(predicted, floats(case["predicted"]), rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize(
    ("term", "meant"),
    [
        ("I(age > 60 | smoker)", lambda d: (d.age > 60) | (d.smoker == 1)),
        ("I(~smoker)", lambda d: d.smoker == 0),
        ("{z^2 * (age > 60 | smoker)}", lambda d: d.z**2 * ((d.age > 60) | (d.smoker == 1))),
        ("I(`big`^4 * [1e-24][0])", lambda d: d.big.astype(float) ** 4 / 1e24),
        ("I(np.power(big, 4).astype(float) / 1e24)", lambda d: d.big.astype(float) ** 4 / 1e24),
        ("I(np.bitwise_and(age, 4))", lambda d: d.age & 4),
        ("I(np.array([0, 5, 1, 3])[k])", lambda d: d.k.map({1: 5, 2: 1, 3: 3})),
        ("I(age.map(lambda v: v % 3 or 7))", lambda d: (d.age % 3).replace(0, 7)),
        ("I(g == 'a|b^' | h.isin(['high']))", lambda d: d.h == "high"),
        ("I(np.array([[0, 5, 1, 3][i] for i in k]))", lambda d: d.k.map({1: 5, 2: 1, 3: 3})),
        ("packs.fillna(packs.mean())", lambda d: d.packs.fillna(d.packs.mean())),
        ("np.where(np.isnan(packs), 0, packs)", lambda d: d.packs.fillna(0)),
        ("np.cumsum(z)", lambda d: d.z.cumsum()),
    ],
)
def test_python_expressions_with_r_s_operators(term, meant):
    data = WHOLE.assign(meant=meant(WHOLE), y=WHOLE.y.mask(WHOLE.index % 7 == 0))
    model, wanted = (glm(f"y ~ {x}", data, "gaussian") for x in (term, "meant"))
    assert_allclose(model.coef, wanted.coef)


def test_integer_levels_keep_their_names():
    model = glm("y ~ C(2 * k + smoker) + C(pmin(age // 30, 1))", WHOLE, "gaussian")
    assert [name[-4:] for name in model.coef.index[[1, -1]]] == ["T.3]", "T.1]"]


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ . - aeg", {}, "no column 'aeg'. Did you mean 'age'"),
        ("y ~ x - log(zz)", {}, "no column 'zz'"),
        ("y ~ I(age & 4)", {}, "np.bitwise_and"),
        ("y ~ I(~age)", {}, "for conditions"),
        ("y ~ I(log(x) > 0)", {}, "must be finite"),
        ("y ~ lag(x)", {"freq_weights": "k"}, "cannot count them"),
        ("y ~ poly(k, 3)", {}, "distinct values"),
        ("cbind(k, -k) ~ x", {}, "not negative, but row 0"),
    ],
)
def test_error_names_the_cause(formula, options, message):
    with pytest.raises(ValueError, match=message):
        glm(formula, WHOLE, "gaussian", **options)


@pytest.mark.parametrize(
    "term",
    ["center(x)", "scale(x)", "poly(x, 3)", "bs(x, df=6)", "cr(x, df=3, constraints='center')"],
)
def test_transforms_count_frequency_weights_of_any_size(term):
    counts = WHOLE.age % 4
    expanded = glm(f"y ~ {term}", WHOLE.loc[WHOLE.index.repeat(counts)], "gaussian")
    assert_allclose(glm(f"y ~ {term}", WHOLE, "gaussian", freq_weights=counts).coef, expanded.coef)
    huge = glm("y ~ center(x)", WHOLE, "gaussian", freq_weights=counts * 10**9)
    assert_allclose(huge.coef["Intercept"], np.average(WHOLE.y, weights=counts))


def test_rows_with_zero_weight_are_in_a_series_but_in_no_summary():
    kept = WHOLE.index % 5 != 0
    lagged = glm("y ~ lag(x)", WHOLE, "gaussian", weights=kept * 1.0)
    wanted = glm("y ~ before", WHOLE.assign(before=WHOLE.x.shift())[kept], "gaussian")
    assert_allclose(lagged.coef, wanted.coef)
    formula, spoilt = "y ~ I(x - x.mean()) + bs(z, df=4)", WHOLE.copy()
    spoilt.loc[~kept, ["x", "z"]] = 999
    model = glm(formula, spoilt, "gaussian", weights=kept * 1.0)
    assert_allclose(model.coef, glm(formula, WHOLE[kept], "gaussian").coef)


def test_a_spline_is_continued_beyond_its_range_with_a_warning():
    model = glm("y ~ bs(x, df=3)", WHOLE, "gaussian")
    with pytest.warns(FitWarning, match="1 of these rows lie outside"):
        predicted = model.predict({"x": [0, 9]})
    assert_allclose(predicted, np.polyval(np.polyfit(WHOLE.x, WHOLE.y, 3), [0, 9]))


SHIFT = 1.0


def shifted(x):
    return x + SHIFT


def test_a_model_keeps_the_values_of_the_callers_variables(monkeypatch):
    knots, settings, powers = np.array([0.0]), types.SimpleNamespace(cap=1.0), [2]

    def raised(z):
        return z ** powers[0]

    formula = "y ~ pmax(x, knots[0]) + pmin(z, settings.cap) + raised(z) + log(shifted(age))"
    model = glm(formula, WHOLE, "gaussian")
    before = model.predict(WHOLE), model.margins()
    knots[0], settings.cap, powers[0] = 1, 2, 3
    monkeypatch.setitem(globals(), "SHIFT", 5.0)
    assert_array_equal(model.predict(WHOLE), before[0])
    assert_array_equal(model.margins(), before[1])
    assert glm(formula, WHOLE, "gaussian").deviance != model.deviance


def test_conditions_in_curves_and_with_a_missing_branch():
    model = glm("y ~ I(x > 0 | smoker) + ifelse(smoker, packs, 0)", WHOLE, "gaussian")
    x, y = model.plot_curve("x").lines[1].get_data()
    assert_allclose(y, model.predict({"x": x, "smoker": 0, "packs": [None] * len(x)}))
    assert np.isfinite(y).all()


def test_a_pickle_holds_only_the_columns_that_the_model_uses(monkeypatch):
    data = WHOLE.assign(name=[f"secret {i}" for i in WHOLE.index])
    model = glm("y ~ shifted(x) + bs(z, df=4) + g", data, "gaussian", weights=data.w)
    stored = pickle.dumps(model)
    assert b"secret" not in stored
    monkeypatch.setitem(globals(), "SHIFT", 5.0)
    loaded = pickle.loads(stored)
    assert_allclose(loaded.predict(data), model.fitted)
    assert_allclose(loaded.robust(cluster=data.age).se, model.robust(cluster="age").se)
    with pytest.raises(ValueError, match="pickled model does not keep the column 'age'"):
        loaded.robust(cluster="age")


@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize(
    "holder",
    [
        pa.Table.from_pandas,
        lambda d: pa.Table.from_pandas(d).to_pandas(types_mapper=pd.ArrowDtype),
        lambda d: {name: pa.array(column) for name, column in d.items()},
        lambda d: pa.concat_tables([pa.Table.from_pandas(part) for part in (d[:9], d[9:])]),
        pd.DataFrame.to_dict,
    ],
)
def test_categories_keep_their_order(holder, ordered):
    types = {"g": ["c", "a", "b"], "k": [3, 1, 2], "h": ["no dose", "high"]}
    data = GAPS[["x", *types]]
    if holder is not pd.DataFrame.to_dict:  # which gives plain values
        data = data.astype({k: pd.CategoricalDtype(v, ordered) for k, v in types.items()})
    model, wanted = (glm("h ~ x + g + k", d, "binomial") for d in (holder(data), data))
    pd.testing.assert_frame_equal(model.table(), wanted.table())
    assert_allclose(model.predict(holder(data)), wanted.predict(data))


@pytest.mark.parametrize("dtype", ["str", "category"])
@pytest.mark.parametrize("words", [("no", "Yes"), ("No", "yes"), ("false", "TRUE"), ("no", " yes")])
def test_a_text_response_is_ordered_without_regard_to_case(words, dtype):
    data = WHOLE.assign(said=np.take(words, WHOLE.smoker)).astype({"said": dtype})
    assert_allclose(*(glm(f"{y} ~ x", data, "binomial").coef for y in ("said", "smoker")))


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (WHOLE.k.astype(str).mask(WHOLE.index == 3, "?"), r"numbers, and also '\?'"),
        (WHOLE.smoker.astype(object).mask(WHOLE.index == 3, "NA"), "numbers, and also 'NA'"),
        (WHOLE.age.astype(str).mask(WHOLE.index == 3, "4O"), "numbers, and also '4O'"),
        (WHOLE.w.astype(str).mask(WHOLE.index == 3, "<0.1"), "numbers, and also '<0.1'"),
        ([datetime.date(2020, 1, k) for k in WHOLE.k], "holds dates"),
        ([datetime.time(k) for k in WHOLE.k], "holds dates or times"),
    ],
)
def test_a_column_does_not_become_a_factor_by_accident(column, message):
    data = WHOLE.assign(column=column)
    with pytest.raises(ValueError, match=message):
        glm("y ~ column", data, "gaussian")
    assert glm("y ~ C(column)", data, "gaussian").rank == data.column.nunique()


def test_levels_that_look_alike_are_named():
    data = WHOLE.assign(g=np.take(["a", "A", "a ", "b"], WHOLE.age % 4))
    with pytest.warns(FitWarning, match="'A' and 'a' and 'a '"):
        assert "case or spacing" in glm("y ~ g", data, "gaussian").summary()
    with warnings.catch_warnings(action="error"):
        glm("y ~ C(g, levels=['a', 'A', 'a ', 'b'])", data, "gaussian")
        glm("y ~ g", WHOLE.assign(g=np.take(["0", "1", "2+"], WHOLE.k - 1)), "gaussian")
    with pytest.raises(ValueError, match="differ only in case"):
        glm("g ~ x", data[data.g.isin(["a", "A"])], "binomial")
