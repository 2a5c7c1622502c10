"""The bootstrap, against ordinary refits, SciPy's intervals and known coverage."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxglm
from jaxglm import FitWarning, Status, _batching, _random, bootstrap
from jaxglm._links import Mean
from jaxglm._random import key_words

from simulate import problem, quietly

X, y = problem("poisson")
GROUP = np.arange(60) // 5
COPIES = np.arange(60) % 4


def test_generator_is_threefry():
    key = jax.random.key(7)
    high, low = _random.random_words(key, 100)
    assert_array_equal(high ^ low, jax.random.bits(key, (100,)))
    limits = np.random.default_rng(0).integers(1, 2**31, 100)
    wanted = [
        ((int(a) << 32) + int(b)) * int(n) >> 64 for a, b, n in zip(high, low, limits, strict=True)
    ]
    assert_array_equal(_random.integers_below(key, jnp.asarray(limits)), wanted)


@pytest.mark.parametrize(
    ("kind", "groups", "copies"),
    [
        ("pairs", {}, None),
        ("pairs", {"strata": GROUP % 2}, COPIES),
        ("pairs", {"cluster": GROUP.astype(str), "strata": GROUP % 2}, COPIES),
        ("bayesian", {"cluster": GROUP}, None),
        ("bayesian", {"strata": GROUP % 2}, COPIES),
        ("parametric", {}, None),
    ],
)
def test_each_resample_is_an_ordinary_fit(kind, groups, copies):
    offset = X[:, 0] ** 2 / 9
    result = quietly(
        bootstrap,
        X,
        y,
        "poisson",
        key=1,
        n_resamples=300,
        kind=kind,
        offset=offset,
        freq_weights=copies,
        **groups,
    )
    for i in (0, 299):
        counts, response = result.resample_weights(i), result.resample_response(i)
        fit = jaxglm.fit(X, response, "poisson", offset=offset, freq_weights=counts)
        assert_allclose([result.coef[i], result.replicate_se[i]], [fit.coef, fit.se], rtol=1e-7)
    original = np.ones(60) if copies is None else copies
    drawn = np.array([result.resample_weights(i) for i in range(300)])
    assert_allclose(drawn.mean(axis=0), original, rtol=0.25)
    assert (drawn.std(axis=0)[original > 0] > 0.5).all() == (kind != "parametric")
    strata = groups.get("strata", np.zeros(60, int))
    if "cluster" in groups:
        times = (drawn[:, original > 0] / original[original > 0]).T
        assert_allclose(pd.DataFrame(times).groupby(GROUP[original > 0]).std(), 0, atol=1e-12)
    else:
        assert_allclose(
            [np.bincount(strata, row) for row in drawn], [np.bincount(strata, original)] * 300
        )


def test_large_resamples_converge_fully_and_reestimate_theta():
    X, y = problem("negative_binomial", n=300)
    family = jaxglm.NegativeBinomial(method="ml")
    result = bootstrap(X, y, family, key=0, n_resamples=10)
    for i in range(10):
        fit = jaxglm.fit(X, y, family, freq_weights=result.resample_weights(i))
        assert_allclose([result.coef[i], result.replicate_se[i]], [fit.coef, fit.se], rtol=1e-6)


def test_resamples_depend_only_on_the_key_and_their_number(monkeypatch):
    many = bootstrap(X, y, "poisson", key=3, n_resamples=1500)
    assert_array_equal(
        bootstrap(X, y, "poisson", key=jax.random.key(3), n_resamples=100).coef, many.coef[:100]
    )
    assert not np.allclose(bootstrap(X, y, "poisson", key=4, n_resamples=100).coef, many.coef[:100])
    several = bootstrap(X, np.c_[y + 1, y], "poisson", key=3, n_resamples=100)
    assert several.conf_int().shape == (2, 4, 2)
    assert_allclose(several.coef[1], many.coef[:100], rtol=1e-7)
    assert_array_equal(several.resample_weights(5), many.resample_weights(5))
    monkeypatch.setattr(_batching, "_BLOCK_ENTRIES", 1000)
    assert_allclose(
        bootstrap(X, y, "poisson", key=3, n_resamples=100).coef, many.coef[:100], rtol=1e-7
    )


def test_under_jit():
    def run(key, cluster):
        result = bootstrap(X, y, "poisson", key=key, n_resamples=200, cluster=cluster)
        return result, result.conf_int()

    with jax.enable_x64(True):
        (traced, limits), (host, host_limits) = jax.jit(run)(5, 3 * GROUP), run(5, GROUP)
    assert_allclose(traced.coef, host.coef, rtol=1e-7)
    assert_allclose(limits, host_limits, rtol=1e-7)


@pytest.mark.parametrize("method", ["percentile", "basic", "bca"])
def test_intervals_against_scipy(method):
    # For a mean, the jackknife that SciPy uses gives exactly the influence values.
    values = np.random.default_rng(0).exponential(size=40)
    ours = bootstrap(np.empty((40, 0)), values, "gaussian", key=0)
    replicates = type("Result", (), {"bootstrap_distribution": ours.coef[:, 0]})
    theirs = stats.bootstrap(
        (values,),
        np.mean,
        n_resamples=0,
        bootstrap_result=replicates,
        method=method,
        confidence_level=0.9,
    )
    assert_allclose(ours.conf_int(0.9, method)[0], theirs.confidence_interval, rtol=1e-9)


def test_studentized_interval_and_acceleration_by_cluster():
    result = bootstrap(X, y, "poisson", key=0, n_resamples=200, cluster=GROUP)
    pivots = np.quantile(
        (result.coef - result.estimate) / result.replicate_se, [0.975, 0.025], axis=0
    )
    assert_allclose(
        result.conf_int(method="studentized").T, result.estimate - pivots * result.fit.se
    )
    nudged = [jaxglm.fit(X, y, "poisson", weights=1 + 1e-6 * (g == GROUP)).coef for g in range(12)]
    influence = np.array(nudged) - result.estimate
    wanted = np.sum(influence**3, axis=0) / np.sum(influence**2, axis=0) ** 1.5 / 6
    assert_allclose(result.plan.acceleration(np.eye(4)), wanted, atol=1e-5)


def test_separated_resamples_are_never_dropped():
    design, events = [[0.0], [1.0]], [1, 8]
    with pytest.raises(ValueError, match="choose `kind`"):
        bootstrap(design, events, "binomial", trials=20, key=0)
    with pytest.warns(FitWarning, match="of 2000 resamples have no finite estimate"):
        result = bootstrap(design, events, "binomial", trials=20, key=0, kind="trials")
    assert_allclose(np.mean(result.status == Status.SEPARATED), (39 / 40) ** 40, atol=0.03)
    assert_array_equal(result.n_failed, 0)
    assert_array_equal(result.se, np.inf)
    with pytest.warns(FitWarning, match="limit is infinite"):
        limits = result.conf_int(method="percentile")
    assert_array_equal(np.isfinite(limits), [[False, True], [True, False]])
    assert (limits[0, 0], limits[1, 1]) == (-np.inf, np.inf)
    i = np.argmin(result.status)
    fit = jaxglm.fit(
        design, result.resample_response(i), "binomial", trials=result.resample_weights(i)
    )
    assert_allclose(result.coef[i], fit.coef)
    x, outcomes = np.repeat(design, 20, axis=0), np.r_[np.arange(20) < 1, np.arange(20) < 8]
    rows = quietly(bootstrap, x, outcomes, "binomial", key=0)
    assert_allclose(result.plan.acceleration(np.eye(2)), rows.plan.acceleration(np.eye(2)))


@pytest.mark.parametrize("rare_is_reference", [False, True])
def test_resamples_that_lose_a_level_fail_only_what_depends_on_it(rare_is_reference):
    rare = np.arange(60) < 2
    design = np.c_[X[:, :2], rare ^ rare_is_reference]
    with pytest.warns(FitWarning, match="give no value for"):
        result = bootstrap(design, y + 1, "poisson", key=0, n_resamples=200)
    lost = sum(not result.resample_weights(i)[rare].any() for i in range(200))
    assert_array_equal(result.n_failed, [lost * rare_is_reference, 0, 0, lost])
    assert_array_equal(np.isnan(result.se), result.n_failed > 0)
    assert_array_equal(np.isfinite(quietly(result.conf_int)).any(axis=1), result.n_failed == 0)
    assert not bootstrap(
        design, y + 1, "poisson", key=0, n_resamples=200, strata=rare
    ).n_failed.any()


@pytest.mark.parametrize(
    "family",
    [
        "gaussian",
        "binomial",
        "poisson",
        "gamma",
        "inverse_gaussian",
        jaxglm.NegativeBinomial(2.0),
        jaxglm.Tweedie(1.5),
    ],
)
def test_parametric_draws_have_the_familys_moments(family):
    family, n = jaxglm.Family.named(family), 40_000
    mean, dispersion = Mean.of(jnp.full(n, 0.6)), jnp.full(n, 0.25)
    draws = jax.jit(_random.responses)(jax.random.key(0), family, mean, dispersion)
    assert_allclose([draws.mean(), draws.var()], [0.6, family.variance(mean)[0] / 4], rtol=0.04)


def test_cluster_intervals_cover():
    rng = np.random.default_rng(0)
    cluster = np.arange(120) // 3
    x = rng.normal(size=40)[cluster, None]
    Y = x + rng.normal(size=(40, 150))[cluster] * 2 + rng.normal(size=(120, 150))

    def coverage(**options):
        limits = bootstrap(x, Y, "gaussian", key=0, n_resamples=400, **options).conf_int(0.9)[:, 1]
        return np.mean((limits[:, 0] < 1) & (limits[:, 1] > 1))

    assert 0.82 < coverage(cluster=cluster) < 0.96
    assert coverage() < 0.78


def test_model_gives_intervals_for_functions_of_the_coefficients(crabs):
    model = jaxglm.glm("has_satellite ~ width", crabs, "binomial")
    resamples = model.bootstrap(key=0)
    assert_allclose(resamples.conf_int(), resamples.result.conf_int())
    ratio = resamples.conf_int(function=lambda b: np.exp(b["width"]))
    assert_allclose(ratio, resamples.table(exponentiate=True)[["lower", "upper"]][1:], rtol=1e-5)
    new = {"width": [None, 25.0]}
    means = resamples.predict_conf_int(new, method="percentile")
    wanted = 1 / (1 + np.exp(-resamples.coef @ [1, 25]))
    assert_allclose(means[["lower", "upper"]], [[np.nan] * 2, wanted.quantile([0.025, 0.975])])
    assert sum(bar.get_height() for bar in resamples.plot().axes[0].patches) == 2000


def test_functions_of_diverged_replicates_take_their_limits():
    data = {"x": [0, 1], "events": [1, 8]}
    model = jaxglm.glm("events ~ x", data, "binomial", trials=20)
    resamples = quietly(model.bootstrap, key=0, kind="trials")
    table = quietly(resamples.table, method="percentile", function=lambda b: np.exp(b))
    assert (table.loc["Intercept", "lower"], table.loc["x", "upper"]) == (0, np.inf)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"kind": "wild"}, "`kind` must be one of"),
        ({"kind": "trials"}, "binomial"),
        ({"n_resamples": 1}, "at least 2"),
        ({"cluster": GROUP[:5]}, r"shape \(60,\)"),
        ({"cluster": GROUP * 0}, "single cluster"),
        ({"cluster": np.where(GROUP, GROUP, np.nan)}, "must not be missing"),
        ({"cluster": GROUP, "strata": COPIES}, "within one stratum"),
        ({"cluster": GROUP, "strata": GROUP}, "more than one cluster"),
        ({"strata": np.arange(60), "kind": "bayesian"}, "more than one row"),
        ({"freq_weights": COPIES / 2}, "whole numbers"),
        ({"kind": "parametric", "cluster": GROUP}, "no `cluster`"),
        ({"kind": "parametric", "family": "quasipoisson"}, "no distribution"),
    ],
)
def test_error_names_the_cause(arguments, message):
    with pytest.raises(ValueError, match=message):
        bootstrap(X, y, **{"family": "poisson", "key": 0} | arguments)


def test_a_model_with_cluster_errors_resamples_its_clusters(crabs):
    model, groups = jaxglm.glm("has_satellite ~ width", crabs, "binomial"), np.arange(173) // 4
    inherited = model.robust(cluster=groups).bootstrap(key=0)
    assert_array_equal(inherited.coef, model.bootstrap(key=0, cluster=groups).coef)


@pytest.mark.parametrize("first", [3, 4, 5, 6])
def test_bca_counts_half_of_the_replicates_that_tie_with_the_estimate(first):
    # The mean of 0s and 1s is discrete, and a refit reproduces a tied value only to rounding.
    values = 1.0 * (np.arange(40) < first)
    ours = bootstrap(np.empty((40, 0)), values, "gaussian", key=0)
    exact = type("Result", (), {"bootstrap_distribution": np.round(ours.coef[:, 0] * 40) / 40})
    theirs = stats.bootstrap((values,), np.mean, n_resamples=0, bootstrap_result=exact)
    assert_allclose(ours.conf_int()[0], theirs.confidence_interval, atol=1e-9)


def test_acceleration_of_many_functions_is_that_of_each():
    plan = bootstrap(X, y, "poisson", key=0, n_resamples=200, cluster=GROUP).plan
    gradients = np.r_[np.random.default_rng(0).normal(size=(19, 4)), np.zeros((1, 4))]
    wanted = np.concatenate([plan.acceleration(part) for part in np.split(gradients, 5)])
    assert_allclose(plan.acceleration(gradients), wanted, atol=1e-12)


def test_values_of_a_function_are_matched_by_label(crabs):
    resamples = jaxglm.glm("has_satellite ~ width", crabs, "binomial").bootstrap(key=0)
    centre = resamples.estimate
    wanted = resamples.table(function=lambda b: b - centre)
    for shuffled in (
        lambda b: (b - centre).sort_values(),
        lambda b: {**(b - centre).sort_values()},
    ):
        assert_allclose(resamples.table(function=shuffled), wanted)
    with pytest.raises(ValueError, match="same labels"):
        resamples.table(function=lambda b: b[b > 0.4])


def test_studentizing_is_refused_where_resamples_lose_the_dispersion():
    X, y = problem("gaussian")
    result = jaxglm.bootstrap(X, y, "gaussian", key=0, kind="parametric", freq_weights=COPIES)
    with pytest.raises(ValueError, match="average of a row's copies"):
        result.conf_int(method="studentized")


@pytest.mark.parametrize("kind", ["pairs", "bayesian"])
@pytest.mark.parametrize("family", ["poisson", "binomial"])
def test_the_fast_route_gives_exact_refits(family, kind):
    # Enough rows for float32 steps, with weights that are uneven enough to strain float32 sums.
    X, y = problem(family, n=300)
    weights = np.exp(3 * X[:, 0])
    result = bootstrap(X, y, family, key=0, n_resamples=200, kind=kind, weights=weights)
    drawn = np.column_stack([result.resample_weights(i) for i in range(200)])
    fits = jaxglm.fit(X, y, family, weights=weights, freq_weights=drawn)
    assert_allclose(result.coef, fits.coef, atol=1e-8)
    assert_allclose(result.replicate_se, fits.se, rtol=1e-5)


@pytest.mark.parametrize("key", [2**32 + 5, -3])
def test_an_integer_key_is_the_same_however_it_is_held(key):
    with jax.enable_x64(True):
        for held in (np.int64(key), np.array(key), jax.numpy.array(key)):
            assert key_words(held).tolist() == list(divmod(key % 2**64, 2**32))
