"""Seeded invariants, and verdicts on degenerate data against independent computations."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import linalg, optimize, special, stats

import jaxglm
from jaxglm import Status

from simulate import assert_same_fit, problem, quiet_fit

MODELS = [("poisson", "log"), ("binomial", "probit"), ("gamma", "log")]
every_model = pytest.mark.parametrize(("family", "link"), MODELS)
every_seed = pytest.mark.parametrize("seed", range(5))


@every_model
@every_seed
def test_rescaling_and_shifting_columns(family, link, seed):
    X, y = problem(family, seed=seed)
    rng = np.random.default_rng(seed)
    scale, shift = 10.0 ** rng.integers(-200, 200, 3), 10.0 ** rng.integers(0, 7, 3)
    plain, moved = (jaxglm.fit(Z, y, family, link=link) for Z in (X, (X + shift) * scale))
    assert_allclose(moved.coef[1:] * scale, plain.coef[1:], rtol=1e-6)
    assert_allclose(moved.se[1:] * scale, plain.se[1:], rtol=1e-6)
    assert_allclose(moved.predict((X + shift) * scale), plain.predict(X), rtol=1e-6)


@pytest.mark.parametrize("unit", [1e-100, 1e-9, 1e9, 1e100])
def test_units_of_response_weights_and_offset(unit):
    X, y = problem("gamma")
    for family, link, power in [
        ("gamma", "log", 0),
        ("gamma", "inverse", -1),
        ("gaussian", "identity", 1),
    ]:
        plain = jaxglm.fit(X, y, family, link=link)
        scaled = jaxglm.fit(X, y * unit, family, link=link, weights=1 / unit)
        assert_allclose(scaled.coef[1:], plain.coef[1:] * unit**power, rtol=1e-7)
        assert_allclose(scaled.se, plain.se * unit**power, rtol=1e-7)
    offset = np.log(unit) * (1 + 5 * X[:, 0])
    shift = np.log(unit) * np.array([1, 5, 0, 0])
    fit = jaxglm.fit(X, y, "gamma", link="log", offset=offset)
    assert_allclose(fit.coef + shift, jaxglm.fit(X, y, "gamma", link="log").coef, atol=1e-9)


@every_model
@every_seed
def test_order_repetition_and_absence_of_rows(family, link, seed):
    X, y = problem(family, seed=seed)
    rng = np.random.default_rng(seed)
    counts = rng.integers(0, 4, len(y))
    rows = rng.permutation(np.repeat(np.arange(len(y)), counts))
    repeated = jaxglm.fit(X[rows], y[rows], family, link=link)
    assert_same_fit(jaxglm.fit(X, y, family, link=link, freq_weights=counts), repeated)

    kept = counts > 0
    dropped = jaxglm.fit(X[kept], y[kept], family, link=link, weights=counts[kept])
    X[~kept], y[~kept] = rng.choice([np.nan, np.inf, 1e300], (np.sum(~kept), 3)), np.nan
    offset = np.where(kept, 0, -np.inf)
    assert_same_fit(jaxglm.fit(X, y, family, link=link, weights=counts, offset=offset), dropped)


@every_seed
def test_grouped_against_ungrouped_binomial(seed):
    rng = np.random.default_rng(seed)
    X, trials = rng.normal(size=(20, 2)), rng.integers(0, 9, 20)
    group = np.repeat(np.arange(20), trials)
    y = rng.binomial(1, special.expit(X[group, 0]))
    successes = np.bincount(group, y, 20)
    grouped = jaxglm.fit(X, successes, "binomial", trials=trials)
    ungrouped = jaxglm.fit(X[group], y, "binomial")
    assert_allclose(grouped.coef, ungrouped.coef, rtol=1e-8)
    assert_allclose(grouped.cov, ungrouped.cov, rtol=1e-7)
    assert grouped.df_resid == np.sum(trials > 0) - 3
    proportions = successes / np.maximum(trials, 1)
    assert_same_fit(jaxglm.fit(X, proportions, "binomial", weights=trials), grouped)


def awkward_design(rng):
    n, p = rng.integers(2, 40), rng.integers(1, 7)
    kinds = [
        lambda: rng.normal(size=n),
        lambda: rng.random(n) < 0.2,
        lambda: rng.integers(-2, 3, n),
        lambda: rng.standard_t(1, n).round(2),
    ]
    return np.column_stack([kinds[kind]() for kind in rng.integers(4, size=p)]).astype(float)


def separated_rows(A, sign):
    """By linear programming: the rows that some direction moves outwards, moving no other."""
    free = np.eye(len(A))[:, sign != 0]
    result = optimize.linprog(
        np.append(np.zeros(A.shape[1]), -np.ones(free.shape[1])),
        A_ub=np.hstack([-sign[:, None] * A, free]),
        b_ub=np.zeros(len(A)),
        A_eq=np.hstack([(sign == 0)[:, None] * A, 0 * free]),
        b_eq=np.zeros(len(A)),
        bounds=[(None, None)] * A.shape[1] + [(0, 1)] * free.shape[1],
    )
    return free @ result.x[A.shape[1] :] > 0.5


@pytest.mark.parametrize(("family", "link"), [("binomial", "logit"), *MODELS[:2]])
def test_separation_and_aliasing_against_linear_algebra(family, link):
    verdicts = []
    for seed in range(200):
        rng = np.random.default_rng(seed)
        X = awkward_design(rng)
        A = np.column_stack([np.ones(len(X)), X])
        eta = np.clip(A @ rng.normal(size=A.shape[1]) * rng.choice([0.3, 2]), -9, 9)
        y = (
            rng.binomial(1, special.expit(eta))
            if family == "binomial"
            else rng.poisson(np.exp(eta))
        )
        fit = quiet_fit(X, y, family, link=link)

        ranks = [np.linalg.matrix_rank(A[:, : j + 1]) for j in range(A.shape[1])]
        kept = np.diff(ranks, prepend=0) > 0
        assert_array_equal(fit.aliased, ~kept)
        out = separated_rows(A, 2.0 * y - 1 if family == "binomial" else -1.0 * (y == 0))
        if link == "probit" and not fit.converged and not out.any():
            # That is right only if the rows that decide some direction are so far out that float64
            # cannot weigh them against the others. The deviance must still be the least.
            signed = (2 * y - 1)[:, None] * A[:, kept]
            assert fit.status is Status.NOT_CONVERGED
            assert np.linalg.matrix_rank(signed[signed @ fit.coef[kept] < 8]) < kept.sum()
            least = optimize.minimize(
                lambda b, B=signed: -2 * special.log_ndtr(B @ b).sum(), np.zeros(kept.sum())
            )
            assert fit.deviance <= least.fun + 1e-9
            continue
        assert fit.status is (Status.SEPARATED if out.any() else Status.CONVERGED), seed
        null = linalg.null_space((A * ~out[:, None])[:, kept])
        assert_array_equal(fit.diverged[kept], (np.abs(null) > 1e-9).any(axis=1))
        assert_array_equal(np.isnan(fit.se), fit.aliased | fit.diverged)
        assert_allclose(fit.predict(X)[out], y[out], atol=1e-9)
        if out.any() and not out.all():
            rest, determined = quiet_fit(X[~out], y[~out], family, link=link), np.isfinite(fit.se)
            assert_allclose(fit.deviance, rest.deviance, rtol=1e-8, atol=1e-10)
            assert_allclose(fit.coef[determined], rest.coef[determined], rtol=1e-6, atol=1e-8)
            assert_allclose(fit.se[determined], rest.se[determined], rtol=1e-6)
        verdicts.append(out.any())
    assert 20 < sum(verdicts) < 160


@pytest.mark.parametrize("shift", [0, 2000])
def test_boundary_optima_against_constrained_optimization(shift):
    statuses = []
    for seed in range(25):
        rng = np.random.default_rng(seed)
        X = rng.uniform(size=(20, 2))
        y = rng.poisson(6 * X[:, 0] ** 2 + seed % 2)
        A = np.column_stack([np.ones(20), X])

        def deviance(coef, A=A, y=y):
            return 2 * special.kl_div(y, np.maximum(A @ coef, 1e-300)).sum()

        constraint = optimize.LinearConstraint(A, 0)
        best = optimize.minimize(deviance, [y.mean(), 0, 0], constraints=constraint, tol=1e-13)
        fit = quiet_fit(X + shift, y, "poisson", link="identity")
        assert_allclose(fit.deviance, best.fun, rtol=1e-7)
        assert fit.status is (Status.BOUNDARY if (A @ best.x).min() < 1e-6 else Status.CONVERGED)
        assert fit.predict(X + shift).min() >= 0
        statuses.append(fit.status)
    assert len(set(statuses)) == 2


def test_gaussian_group_with_a_negative_mean_is_separated_under_the_log_link():
    X, y = np.repeat([[0.0], [1.0]], 4, axis=0), np.array([2, 3, 2.5, 2.5, -1, 0.5, -0.3, 0.2])
    fit = quiet_fit(X, y, "gaussian", link="log")
    assert fit.status is Status.SEPARATED
    assert_allclose([fit.coef[0], fit.deviance], [np.log(2.5), 0.5 + np.sum(y[4:] ** 2)])


@pytest.mark.parametrize(
    "start", [[50, 50, -50, 50], [-900, 0, 0, 0], [900, 0, 0, 0], [0, 1e6, 0, 0]]
)
@pytest.mark.parametrize(("family", "link"), [*MODELS[:2], ("poisson", "identity")])
def test_a_bad_start_changes_nothing(family, link, start):
    X, y = problem(family)
    y += 2 * (link == "identity")
    fit = jaxglm.fit(X, y, family, link=link, start=np.array(start, float))
    assert_same_fit(fit, jaxglm.fit(X, y, family, link=link))


def test_groups_whose_counts_differ_by_twelve_orders():
    group = np.repeat([0.0, 1.0], 10)
    y = np.random.default_rng(0).poisson(np.where(group == 1, 1e12, 2))
    fit, (low, high) = jaxglm.fit(group[:, None], y, "poisson"), y.reshape(2, 10).sum(axis=1)
    assert_allclose(fit.coef, np.log([low / 10, high / low]), rtol=1e-8)
    assert_allclose(fit.se, np.sqrt([1 / low, 1 / low + 1 / high]), rtol=1e-8)


def test_far_point_that_fits_perfectly_changes_nothing():
    X, y = problem("binomial")
    plain = jaxglm.fit(X, y, "binomial")
    for distance in (1e4, 1e8, 1e12):
        fit = jaxglm.fit(np.vstack([X, distance * plain.coef[1:]]), np.append(y, 1), "binomial")
        assert_allclose([fit.coef, fit.se], [plain.coef, plain.se], rtol=1e-7)


def test_nearly_aliased_column_is_kept_and_exact():
    X, y = problem("poisson")
    plain = jaxglm.fit(X, y, "poisson")
    X[:, 1] = X[:, 0] + 1e-8 * X[:, 1]
    fit = jaxglm.fit(X, y, "poisson")
    assert_allclose([fit.coef[2] * 1e-8, fit.se[2] * 1e-8], [plain.coef[2], plain.se[2]], rtol=1e-6)


def test_more_columns_than_rows():
    X, y = problem("gaussian", n=20, p=40)
    fit = quiet_fit(X, y, "gaussian")
    assert_array_equal(fit.aliased, np.arange(41) >= 20)
    assert (fit.status, fit.df_resid) == (Status.CONVERGED, 0)
    assert_allclose(fit.predict(X), y, atol=1e-9)
    assert np.isnan(fit.se).all()


@pytest.mark.parametrize("method", ["ml", "cox_reid"])
def test_theta_against_direct_optimization(method):
    for seed in range(4):
        X, y = problem("negative_binomial", n=25, p=2, seed=seed)
        if seed == 3:  # one large count, fitted exactly, makes the Poisson fit a local optimum
            X[:, 1], y[0] = np.arange(25) == 0, 5000
        A = np.column_stack([np.ones(25), X])

        def loss(log_theta, X=X, y=y, A=A):
            theta = np.exp(log_theta)
            mu = jaxglm.fit(X, y, jaxglm.NegativeBinomial(theta)).predict(X)
            adjustment = np.linalg.slogdet(A.T * (mu / (1 + mu / theta)) @ A)[1] / 2
            loglik = stats.nbinom.logpmf(y, theta, theta / (theta + mu)).sum()
            return adjustment * (method == "cox_reid") - loglik

        best = optimize.minimize_scalar(loss, bounds=(-3, 5), options={"xatol": 1e-8})
        fit = jaxglm.fit(X, y, jaxglm.NegativeBinomial(method=method))
        assert_allclose(fit.theta, np.exp(best.x), rtol=1e-5)
        test = stats.t(22) if method == "cox_reid" else stats.norm
        assert_allclose(fit.pvalue, 2 * test.sf(np.abs(fit.statistic)), rtol=1e-9)
