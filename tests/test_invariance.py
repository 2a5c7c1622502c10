"""Every verb leaves its arguments and the process alone, and answers the same for the same data."""

import multiprocessing
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import jaxglm
from jaxglm import Model, _arrays, glm
from jaxglm.sklearn import GLMRegressor

from processes import outputs, start
from simulate import problem


def arguments(seed):
    rng = np.random.default_rng(seed)
    X, y = problem("poisson", n=90, p=7, seed=seed)
    per_row = {"weights": rng.integers(1, 4, 90) * 1.0, "offset": rng.normal(0, 0.1, 90)}
    return {
        "X": X,
        "y": y,
        "candidates": rng.normal(size=(90, 2)),
        "folds": np.arange(90) % 3,
        **per_row,
    }


def shared(a):
    return {name: a[name] for name in ("weights", "freq_weights", "offset") if name in a}


def of_model(model):
    return [
        model.table()["pvalue"],
        model.drop1()["pvalue"],
        model.margins()["statistic"],
        model.deviance,
    ]


def by_formula(a, **options):
    X = np.asarray(a["X"])
    table = {f"x{j}": X[:, j] for j in range(7)} | {"y": np.asarray(a["y"])}
    return glm(
        "y ~ .", table, "poisson", **{k: np.asarray(v) for k, v in shared(a).items()}, **options
    )


def resampled(a):
    return jaxglm.bootstrap(a["X"], a["y"], "poisson", key=0, n_resamples=50, **shared(a))


# Each gives a result, and then reads from that what does not depend on units.
VERBS = {
    "fit": (
        lambda a: jaxglm.fit(a["X"], a["y"], "poisson", **shared(a)),
        lambda r: [r.statistic, r.deviance],
    ),
    "screen": (
        lambda a: jaxglm.screen(a["X"], a["y"], a["candidates"], "poisson", **shared(a)),
        lambda r: [r.statistic],
    ),
    "score test": (
        lambda a: jaxglm.screen(
            a["X"], a["y"], a["candidates"], "poisson", test="score", **shared(a)
        ),
        lambda r: [r.statistic],
    ),
    "path": (
        lambda a: jaxglm.path(
            a["X"], a["y"], "poisson", folds=a["folds"], standardize=True, **shared(a)
        ),
        lambda r: [r.alphas, r.deviance, r.cv_deviance],
    ),
    "from_arrays": (lambda a: Model.from_arrays(a["X"], a["y"], "poisson", **shared(a)), of_model),
    "glm": (by_formula, of_model),
    "estimator": (
        lambda a: GLMRegressor("poisson").fit(
            a["X"], a["y"], a.get("weights", a.get("freq_weights"))
        ),
        lambda r: [r.fit_.statistic],
    ),
    "bootstrap": (resampled, lambda r: [r.conf_int() / r.fit.se[:, None], r.resample_response(3)]),
    "model bootstrap": (
        lambda a: by_formula(a).bootstrap(0, 50),
        lambda r: [r.table().eval("lower / se")],
    ),
}
DETERMINISTIC = [name for name in VERBS if "bootstrap" not in name]


def answer(verb, a):
    call, read = VERBS[verb]
    return np.concatenate([np.ravel(x) for x in read(call(a))])


@pytest.mark.parametrize("verb", VERBS)
def test_arguments_are_neither_changed_nor_kept(verb):
    (call, read), a = VERBS[verb], arguments(0)
    before = pickle.dumps(a)
    result = call(a)
    assert pickle.dumps(a) == before
    for values in a.values():
        values[:] = values[::-1] * 2
    for found, wanted in zip(read(result), read(call(arguments(0))), strict=True):
        assert_array_equal(found, wanted)


def test_parameters_of_a_family_or_a_penalty_are_not_kept():
    a, theta, factor = arguments(0), np.array([2.0, 3.0]), np.ones(7)
    table = pd.DataFrame(a["X"]).add_prefix("x")
    batch = glm("~ .", table, jaxglm.NegativeBinomial(theta), responses=np.c_[a["y"], a["y"]])
    model = by_formula(a, penalty=jaxglm.ElasticNet(0.1, 0, factor=factor))
    before = batch[1].drop1(), model.bootstrap(0, 9).coef
    theta[:], factor[:] = 9, 9
    assert_array_equal(batch[1].drop1(), before[0])
    assert_array_equal(model.bootstrap(0, 9).coef, before[1])


@pytest.mark.parametrize("dtype", [int, float])
@pytest.mark.parametrize("verb", ["fit", "from_arrays"])
def test_a_sparse_matrix_with_unsorted_indices_is_left_as_it_is(verb, dtype, monkeypatch):
    monkeypatch.setattr(_arrays, "_SMALL_SPARSE", 0)
    a = arguments(0)
    dense = np.round(a["X"]).astype(dtype)
    flipped = sparse.csr_matrix(dense[:, ::-1])
    X = sparse.csr_matrix((flipped.data, 6 - flipped.indices, flipped.indptr), dense.shape)
    before = [x.copy() for x in (X.data, X.indices, X.indptr)]
    result = VERBS[verb][0](a | {"X": X})
    predicted = result.predict(X, offset=0)
    for found, wanted in zip((X.data, X.indices, X.indptr), before, strict=True):
        assert_array_equal(found, wanted)
    assert_allclose(predicted, VERBS[verb][0](a | {"X": dense}).predict(dense, offset=0), rtol=1e-7)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("verb", DETERMINISTIC)
def test_row_order_and_grouping_do_not_matter(verb, seed):
    a, rng = arguments(seed), np.random.default_rng(seed)
    order = rng.permutation(90)
    assert_allclose(answer(verb, {k: v[order] for k, v in a.items()}), answer(verb, a), rtol=1e-5)
    counts = a.pop("weights")
    expanded = {k: v.repeat(counts.astype(int), axis=0) for k, v in a.items()}
    assert_allclose(answer(verb, a | {"freq_weights": counts}), answer(verb, expanded), rtol=1e-5)


@pytest.mark.parametrize("verb", VERBS)
def test_units_names_and_table_libraries_do_not_matter(verb):
    a = arguments(0)
    wanted, units = answer(verb, a), 10 ** np.random.default_rng(0).uniform(-6, 6, 7)
    assert_allclose(answer(verb, a | {"X": a["X"] * units}), wanted, rtol=1e-5)
    table = pd.DataFrame(a["X"], columns=["floor", "a b", "C", "$x$", "x.1", "log", "größe"])
    for held in (table, pl.from_pandas(table), pa.Table.from_pandas(table)):
        assert_allclose(answer(verb, a | {"X": held, "y": pd.Series(a["y"])}), wanted, rtol=1e-5)


@pytest.mark.parametrize("seed", range(3))
def test_a_model_does_not_depend_on_level_order_or_column_names(seed):
    rng, a = np.random.default_rng(seed), arguments(seed)
    data = pd.DataFrame({"y": a["y"], "x": a["X"][:, 0], "g": rng.choice(list("abc"), 90)})
    other = data.astype({"g": pd.CategoricalDtype(list(rng.permutation(list("abc"))[::-1]))})
    other.columns = ["n.events", "round trip", "C"]
    one = glm("y ~ I(x^2) + x * g", data, "poisson")
    two = glm("n.events ~ I(`round trip`^2) + `round trip` * C(C)", other, "poisson")
    for read in (
        lambda m: m.predict_conf_int(),
        lambda m: m.robust().predict_conf_int(),
        lambda m: m.anova(),
        lambda m: m.margins().iloc[0],
        lambda m: m.cooks_distance,
    ):
        assert_allclose(read(one), read(two), rtol=1e-6)


@pytest.mark.parametrize(
    ("verb", "name"),
    [
        ("fit", "y"),
        ("fit", "weights"),
        ("screen", "candidates"),
        ("path", "folds"),
        ("bootstrap", "offset"),
    ],
)
def test_pandas_arguments_are_never_paired_against_their_labels(verb, name):
    a = {k: pd.DataFrame(v).squeeze(axis=1) for k, v in arguments(0).items()}
    with pytest.raises(ValueError, match=f"rows of `{name}` are labelled differently"):
        VERBS[verb][0](a | {name: a[name][::-1]})


def test_a_fit_matches_named_columns_by_name():
    a = arguments(0)
    X = pd.DataFrame(a["X"]).add_prefix("x")
    fit, other = jaxglm.fit(X, a["y"], "poisson"), X.iloc[:, ::-1].assign(extra="text")
    for held in (other, pl.from_pandas(other), pa.Table.from_pandas(other)):
        assert_allclose(fit.predict(held), fit.predict(a["X"]))
    with pytest.raises(ValueError, match="one column named 'x3'"):
        fit.predict(X.rename(columns={"x3": "z"}))
    with pytest.raises(ValueError, match="`factor` has the columns of `X` in another order"):
        jaxglm.path(X, a["y"], "poisson", factor=X.std()[::-1])
    with pytest.raises(ValueError, match="`weights` has the columns of `y` in another order"):
        jaxglm.fit(X, X, "gaussian", weights=X.abs().iloc[:, ::-1])


def test_threads_leave_no_warning_filter_behind(crabs):
    def fit(_):
        return glm("has_satellite ~ width + C(color)", crabs, "binomial").predict(crabs).sum()

    wanted, filters = fit(0), list(warnings.filters)
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(fit, range(100))) == {wanted}
    assert warnings.filters == filters


@pytest.mark.parametrize("verb", ["fit", "score test", "glm", "bootstrap"])
def test_jax_s_search_for_nans_stops_no_healthy_fit(verb):
    wanted = answer(verb, arguments(0))
    with jax.debug_nans(True), jax.debug_infs(True):
        assert_array_equal(answer(verb, arguments(0)), wanted)


IN_A_NEW_PROCESS = """
import multiprocessing, sys, warnings
import jaxglm
from jaxglm._progress import progress

def fit(_=None):
    return jaxglm.fit([[0.0], [1.0]], [4, 12], "poisson")

fit(), list(progress(range(3)))
print("loaded:", [name for name in ("pandas", "optax", "matplotlib") if name in sys.modules])
print("start method:", multiprocessing.get_start_method(allow_none=True), flush=True)
with multiprocessing.get_context("fork").Pool(1) as pool:
    pool.map_async(fit, [0]).get(60)
"""


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_a_fit_leaves_a_new_process_as_it_was_and_a_forked_one_raises():
    (output,) = outputs(start(1, "-c", IN_A_NEW_PROCESS))
    assert "loaded: []" in output
    assert "start method: None" in output
    assert "RuntimeError: This process was forked" in output
