"""Every family under every link, crossed with every way of fitting.

Nearly every case compiles a program of its own, so the file's name keeps it out of the default run.
Select cases as in `pytest tests/crossing.py -k "gamma-sqrt or firth"`.
"""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxglm
from jaxglm import ElasticNet, Family, Link, NegativeBinomial, Status

from simulate import assert_same_fit

N = 200
BINOMIAL = ("binomial", "quasibinomial")
NAMED = ("gaussian", *BINOMIAL, "poisson", "quasipoisson", "gamma", "inverse_gaussian")
FAMILIES = {name: name for name in NAMED} | {
    "tweedie": jaxglm.Tweedie(1.5),
    "given_theta": NegativeBinomial(2.0),
    "estimated_theta": NegativeBinomial(),
    "cumulant": Family.from_cumulant(jnp.exp),
}
GENERAL = {name: name for name in ("identity", "log", "inverse", "inverse_squared", "sqrt")}
GENERAL["power"] = Link.power(1 / 3)
PROBABILITY = {name: name for name in ("logit", "probit", "cloglog", "loglog", "cauchit")}
PROBABILITY["cdf"] = Link.from_cdf(jax.scipy.stats.gumbel_r.cdf)
LINKS = GENERAL | PROBABILITY | {"canonical": FAMILIES["cumulant"].canonical_link}

REFUSED = [(f, k) for f in FAMILIES if f not in ("gaussian", *BINOMIAL) for k in PROBABILITY]
PAIRS = [pair for pair in itertools.product(FAMILIES, GENERAL | PROBABILITY) if pair not in REFUSED]
PAIRS.append(("cumulant", "canonical"))


class Case:
    """Three responses from a family and link, with means well inside the valid range."""

    def __init__(self, family, link):
        rng = np.random.default_rng(0)
        self.name, self.family, self.link = family, FAMILIES[family], Link.named(LINKS[link])
        self.X, self.weights = rng.uniform(-1, 1, (N, 3)), rng.uniform(0.5, 2, N)
        self.copies = rng.integers(0, 4, N)
        means = [0.2, 0.4] if family in BINOMIAL or link in PROBABILITY else [3.0, 5.0]
        with jax.enable_x64(True):
            low, high = np.asarray(self.link(np.array(means)))
            eta = (low + high + (high - low) * self.X @ [0.6, -0.4, 0]) / 2
            mu = np.tile(np.asarray(self.link.inverse(eta))[:, None], 3)
        # Under a link with an edge, single trials often put the optimum on the boundary.
        trials = 10 if link in GENERAL else 1
        draws = {
            "gaussian": lambda: rng.normal(mu, mu.mean() / 5),
            "binomial": lambda: rng.binomial(trials, mu) / trials,
            "gamma": lambda: rng.gamma(8, mu / 8),
            "inverse_gaussian": lambda: rng.wald(mu, 30),
            "tweedie": lambda: rng.gamma(rng.poisson(2 * mu**0.5), mu**0.5 / 2),
            "theta": lambda: rng.poisson(rng.gamma(3, mu / 3)),
        }
        kind = "theta" if family.endswith("theta") else family.removeprefix("quasi")
        self.Y = draws.get(kind, lambda: rng.poisson(mu))().astype(float)
        self.y = self.Y[:, 0]

    def fit(self, **changes):
        given = {"X": self.X, "y": self.y, "weights": self.weights} | changes
        return jaxglm.fit(family=self.family, link=self.link, **given)

    @functools.cached_property
    def plain(self):
        return self.fit()

    def force(self, fit):
        """Minus the gradient of the mean loss, from `nll` and not from the solver."""
        family = self.family if fit.theta is None else NegativeBinomial(float(fit.theta))
        X = np.c_[np.ones(N), self.X]
        with jax.enable_x64(True):
            slope = jax.grad(lambda eta: jaxglm.nll(eta, self.y, family, link=self.link).sum())
            return -(self.weights * np.asarray(slope(X @ fit.coef))) @ X / self.weights.sum()


@pytest.fixture(scope="module", params=PAIRS, ids="-".join)
def case(request):
    return Case(*request.param)


@pytest.mark.parametrize(("family", "link"), REFUSED)
def test_refused_link(family, link):
    with pytest.raises(ValueError, match="gives means between 0 and 1, which does not suit"):
        jaxglm.fit([[0.0], [1.0]], [1, 2], FAMILIES[family], link=LINKS[link])


def test_weights(case):
    assert case.plain.status == Status.CONVERGED
    assert_allclose(case.force(case.plain), 0, atol=1e-8)
    if case.name == "estimated_theta":
        mu, thetas = case.plain.predict(case.X), case.plain.theta * np.c_[[0.9999, 1, 1.0001]]
        loglik = stats.nbinom.logpmf(case.y, thetas, thetas / (thetas + mu)) @ case.weights
        assert loglik.argmax() == 1


def test_freq_weights(case):
    rows = np.repeat(np.arange(N), case.copies)[:256]  # as many as share one program
    repeated = case.fit(X=case.X[rows], y=case.y[rows], weights=case.weights[rows])
    assert_same_fit(case.fit(freq_weights=np.bincount(rows, minlength=N)), repeated, rtol=1e-6)


def test_batch(case):
    batch = case.fit(y=case.Y)
    for j, y in enumerate(case.Y.T):
        assert_same_fit(batch, case.fit(y=y), j, rtol=1e-6)


def test_descent(case):
    fit = case.fit(solver=jaxglm.Descent())
    assert_allclose((fit.coef - case.plain.coef) / case.plain.se, 0, atol=1e-4)
    assert_allclose(fit.se, case.plain.se, rtol=1e-4)


@pytest.mark.parametrize("l1_ratio", [0, 1], ids=["ridge", "lasso"])
def test_penalty(case, l1_ratio):
    # Half of what zeroes every slope, so that the lasso keeps some and drops others.
    alpha = np.abs(case.force(case.fit(X=0 * case.X, penalty=ElasticNet(1.0, 1)))[1:]).max() / 2
    fit = case.fit(penalty=ElasticNet(alpha, l1_ratio))
    force, b = case.force(fit) / alpha, fit.coef[1:]
    pull = np.where(b == 0, force[1:].clip(-1, 1), np.sign(b)) if l1_ratio else b
    assert b.any()
    assert_allclose(force, [0, *pull], atol=1e-6)


def test_firth(case):
    if case.name not in ("binomial", "poisson"):
        with pytest.raises(ValueError, match="is for the binomial and Poisson families"):
            case.fit(penalty=jaxglm.Firth())
        return
    fit, X = case.fit(penalty=jaxglm.Firth()), np.c_[np.ones(N), case.X]
    derivatives = [case.link.inverse, jax.grad(case.link.inverse)]
    derivatives.append(jax.grad(derivatives[1]))
    with jax.enable_x64(True):
        mu, slope, bend = (np.asarray(jax.jit(jax.vmap(f))(X @ fit.coef)) for f in derivatives)
    w = case.weights * slope**2 / (mu * (1 - mu) if case.name == "binomial" else mu)
    hat = (np.linalg.qr(X * np.sqrt(w)[:, None]).Q ** 2).sum(axis=1)
    adjustment = (hat * bend / slope / 2) @ X / case.weights.sum()
    assert_allclose(case.force(fit), -adjustment, atol=1e-8)


def test_bootstrap(case):
    given = {"link": case.link, "weights": case.weights, "kind": "pairs", "n_resamples": 4}
    result = jaxglm.bootstrap(case.X, case.y, case.family, key=0, **given)
    for i in range(4):
        again = case.fit(freq_weights=result.resample_weights(i))
        assert result.status[i] == again.status
        assert_allclose((result.coef[i] - again.coef) / case.plain.se, 0, atol=1e-5)
        assert_allclose(result.replicate_se[i], again.se, rtol=1e-5)


def test_gradient(case):
    rng, size = np.random.default_rng(1), case.plain.se
    along = rng.normal(size=(N, 3)), rng.normal(size=N), size[0] * rng.normal(size=N)

    def summary(t, X, y, weights):
        moved = {"X": X + t[0] * along[0], "weights": weights + t[1] * along[1]}
        fit = case.fit(y=y, offset=t[2] * along[2], **moved)
        return ((fit.coef + fit.se) / size).sum()

    data, steps = (case.X, case.y, case.weights), 1e-4 * np.eye(3)
    expected = [(summary(h, *data) - summary(-h, *data)) / 2e-4 for h in steps]
    with jax.enable_x64(True):
        found = np.asarray(jax.jit(jax.grad(summary))(np.zeros(3), *(x.view() for x in data)))
    assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


def test_float32(case):
    fit = case.fit(dtype="float32")
    assert fit.coef.dtype == np.float32
    assert_allclose((fit.coef - case.plain.coef) / case.plain.se, 0, atol=1e-3)
    assert_allclose([*fit.se, fit.deviance], [*case.plain.se, case.plain.deviance], rtol=1e-3)
