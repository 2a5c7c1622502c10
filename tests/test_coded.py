"""Factors as codes, and sparse matrices: the answers are those of the dense matrix."""

import tracemalloc

import formulaic
import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import sparse

import jaxglm
from jaxglm import FitWarning, Status, glm
from jaxglm._coded import Codes, sparse_source
from jaxglm._model.formula.encoding import Formula
from jaxglm._model.table import Table
from jaxglm._slots import Slots
from jaxglm._streamed import Compressed

from simulate import quietly

N = 9000
RIGHT = "x + year + C(town) + C(region) + a * b + x:a"


@pytest.fixture(scope="module")
def data():
    """Regions are sets of towns, and so aliased. One cell of a by b has no events in `rare`."""
    rng = np.random.default_rng(0)
    columns = {"x": rng.normal(size=N), "year": rng.integers(1990, 2020, N)}
    columns |= {"town": rng.integers(0, 100, N), "site": rng.integers(0, 3000, N)}
    data = pd.DataFrame(columns | {"a": rng.choice(list("abcd"), N)})
    data["b"], data["region"] = rng.choice(list("uvwxyz"), N), data.town // 25
    data["w"], data["y"] = rng.uniform(0.5, 2, N), rng.poisson(np.exp(data.x / 5 + data.town / 200))
    data["rare"] = data.y.mask((data.a == "b") & (data.b == "w"), 0)
    return data


def encoded(right, data):
    formula, every = Formula(right, Table(data), {}), np.ones(len(data))
    return formula.learn(formula.training(Table(data), every), every > 0)


def dummies(right, data):
    return pd.DataFrame(formulaic.model_matrix(right, data))


def assert_acts_as(source, X):
    """Every operation of a design, on the rows that are present."""
    rng, present = np.random.default_rng(0), np.arange(len(X)) % 7 > 0
    X = np.c_[np.ones(len(X)), X] * present[:, None]
    (n, q), rows = X.shape, np.array([5, 7, 5, 1])
    w, b, R = rng.uniform(size=n) * present, rng.uniform(1, 2, q), rng.normal(size=(q, q))
    b[0] = 1  # centring takes multiples of the intercept, as it stands

    @jax.jit
    def results(source, w, b, R):
        design = source.design(present, True, 64)
        centred, centre = design.rescaled(b).centred(b * (np.arange(q) > 0))
        return centre, [
            centred.matvec(b),
            design.rmatvec(w),
            design.gram(w),
            design.largest(w),
            design.absolute().matvec(b),
            design.squared().rmatvec(w),
            design.spread(b, w),
            design.row_variances(R),
            design.times(R).gram(w),
            design.take(rows).matvec(b),
        ]

    with jax.enable_x64(True):
        centre, found = jax.tree.map(np.asarray, results(source, w, b, R))
    wanted = [(X / b - np.outer(present, centre)) @ b, w @ X, (X.T * w) @ X, abs(X).max(axis=0)]
    wanted += [abs(X) @ b, w @ X**2, w @ (X - b) ** 2, ((X @ R) ** 2).sum(axis=1)]
    wanted += [R.T @ (X.T * w) @ X @ R, X[rows] @ b]
    for ours, theirs in zip(found, wanted, strict=True):
        assert_allclose(ours, theirs, rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize(
    "right", ["a + C(b, contr.sum) + C(region, contr.poly)", "2:year + a * b + bs(x, df=4):a"]
)
def test_a_formula_s_codes_act_as_its_matrix(data, right):
    data = data[:2500]
    slots = encoded(right, data)
    X, rng = dummies(right, data).to_numpy(float)[:, 1:], np.random.default_rng(0)
    coef, values = rng.normal(size=(X.shape[1], 2)), rng.normal(size=(2, len(X)))
    assert_allclose(slots.sparse().toarray(), X, atol=1e-14)
    assert_allclose(abs(slots) @ coef, abs(X) @ coef)
    assert_allclose(values @ slots, values @ X)
    assert_allclose(slots[values[0] > 0], X[values[0] > 0], atol=1e-14)
    assert len(slots.source().codes) < sum(slot.codes is not None for slot in slots.slots)
    assert_acts_as(slots.source(), X)


@pytest.mark.parametrize(("density", "form"), [(0.01, Codes), (0.3, Compressed)])
def test_a_sparse_matrix_acts_as_the_dense_one(density, form):
    X = sparse.random_array((200, 60), density=density, rng=0).toarray()
    X[:, 9] = np.arange(200) - 50.0
    source = sparse_source(sparse.csr_array(X), float)
    assert isinstance(source, form)
    assert_acts_as(source, X)


def poisson(y, X, **options):
    return sm.GLM(y, X, sm.families.Poisson(), **options).fit(tol=1e-12)


def test_aliased_factors_with_weights_against_statsmodels(data):
    with pytest.warns(FitWarning, match=r"Aliased.*C\(region\)\[T.1\]"):
        model = glm(f"y ~ {RIGHT}", data, "poisson", weights="w")
    assert isinstance(model._state.sample.X, Slots)
    X = dummies(RIGHT.replace(" + C(region)", ""), data)
    theirs = poisson(data.y, X, var_weights=data.w)
    assert_allclose(model.coef.dropna(), theirs.params, rtol=1e-7)
    assert_allclose(model.se.dropna(), theirs.bse, rtol=1e-7)
    cov, X, mu = theirs.cov_params().to_numpy(), X.to_numpy(float), theirs.mu
    hat = data.w * mu * np.sum(X @ cov * X, axis=1)
    assert_allclose(model.hat, hat, rtol=1e-7)
    influence = pd.DataFrame(X @ cov).mul(data.w * (data.y - mu), axis=0)
    hc3 = np.linalg.norm(influence.div(1 - hat, axis=0), axis=0)
    assert_allclose(model.robust().se.dropna(), hc3, rtol=1e-7)
    for cluster in ("site", "b"):
        totals = influence.groupby(data[cluster]).sum()
        se = np.linalg.norm(totals, axis=0) * np.sqrt(len(totals) / (len(totals) - 1))
        found = quietly(model.robust, cluster=cluster).se[model.coef.notna()]
        # Within one level of b, that cluster alone decides the effect of a.
        lost = found.index.str.match(r"[ab]\[") & (cluster == "b")
        assert_allclose(found, np.where(lost, np.nan, se), rtol=1e-6)


def test_a_cell_with_no_events_separates(data):
    with pytest.warns(FitWarning, match=r"Separation.*for a\[T.b\]:b\[T.w\],"):
        model = glm(f"rare ~ {RIGHT}", data, "poisson", weights="w")
    assert model.status == Status.SEPARATED
    rest, known = data[(data.a != "b") | (data.b != "w")], model.se.dropna().index
    theirs = poisson(rest.rare, dummies(RIGHT, rest)[known], var_weights=rest.w)
    assert len(known) == model.rank - 1
    assert_allclose(model.coef[known], theirs.params, rtol=1e-7)
    assert_allclose(model.se[known], theirs.bse, rtol=1e-7)
    assert_allclose(model.deviance, theirs.deviance)


def test_ridge_resamples_solve_their_normal_equations(data):
    right, alpha = "x + C(town) + a * b", 0.01
    penalty = jaxglm.ElasticNet(alpha, 0, standardize=True)
    model = glm(f"w ~ {right}", data, "gaussian", penalty=penalty)
    assert isinstance(model._state.sample.X, Slots)
    resamples, X = model.bootstrap(0, 2), dummies(right, data).to_numpy(float)
    counts = resamples.result.resample_weights(1)
    for coef, shares in ((model.coef, np.ones(N) / N), (resamples.coef.loc[1], counts / N)):
        ridge = alpha * np.diag(shares @ (X - shares @ X) ** 2)
        wanted = np.linalg.solve((X.T * shares) @ X + ridge, X.T @ (shares * data.w))
        assert_allclose(coef, wanted, rtol=1e-6, atol=1e-9)


def test_a_batch_on_a_sparse_matrix_is_least_squares(data):
    X, Y = dummies("x + C(town) + a * b", data).to_numpy(float), data[["w", "y"]].to_numpy()
    fit = jaxglm.fit(sparse.csr_array(X[:, 1:]), Y, "gaussian")
    assert_allclose(fit.coef.T, np.linalg.lstsq(X, Y)[0], rtol=1e-7, atol=1e-10)


def test_no_dummy_matrix_is_built():
    n, levels = 40_000, 2000
    data = pd.DataFrame({"g": np.arange(n) % levels, "x": np.linspace(0, 1, n)})
    tracemalloc.start()
    try:
        X = encoded("C(g) * x", data).compact()
        X.source(), X @ np.ones(X.shape[1])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert X.shape == (n, 2 * levels - 1)
    assert peak < levels**2 * 8 / 2


@pytest.mark.parametrize(
    ("right", "message"),
    [
        ("C(town) * C(site)", r"term `C\(town\):C\(site\)` it has 2\d\d,\d+ columns"),
        ("C(site) * (x + year)", r"term `C\(site\)` it has 8,\d+ columns.*limit is 8,192"),
    ],
)
def test_a_model_too_large_names_its_size_and_term(data, right, message):
    with pytest.raises(ValueError, match=message):
        glm(f"y ~ {right}", data, "poisson")
