"""Residuals."""

import numpy as np
from scipy import special

from jaxglm._model.state import State

KINDS = ("deviance", "pearson", "working", "response", "quantile")


def residuals(state: State, kind: str, seed: int = 0) -> np.ndarray:
    if kind not in KINDS:
        raise ValueError(f"`kind` must be one of {', '.join(KINDS)}, not {kind!r}.")
    rows = state.rows
    if kind == "deviance":
        return np.sign(rows.pearson) * np.sqrt(state.weights * rows.deviance.clip(0))
    if kind == "pearson":
        return np.sqrt(state.weights) * rows.pearson
    if kind == "quantile":
        return _quantile(state, seed)
    return rows.working if kind == "working" else state.y - rows.mean


def has_distribution(state: State) -> bool:
    family = state.likelihood.family
    compound = family.name == "tweedie" and 1 < vars(family)["power"] < 2
    return compound or (family.name in _TAILS and family.name != "tweedie")


def _quantile(state: State, seed: int) -> np.ndarray:
    """The normal quantile of each response's probability, drawn within its jump if it has one."""
    if not has_distribution(state):
        name = state.likelihood.family.name
        raise ValueError(f"Quantile residuals need a distribution, which this {name} family lacks.")
    dispersion = state.fit.dispersion / np.where(state.weights > 0, state.weights, np.nan)
    with np.errstate(all="ignore"):
        tails = _TAILS[state.likelihood.family.name](state, state.y, state.rows.mean, dispersion)
    below, at_most, at_least, above = tails
    # A stream of its own, since simulated predictors may well have come from the same seed.
    u = np.random.default_rng(seed).spawn(1)[0].uniform(size=len(state.y))
    lower, upper = below + u * (at_most - below), at_least + u * (above - at_least)
    values = np.where(lower < upper, special.ndtri(lower), -special.ndtri(upper))
    # Where a tail underflows, beyond 37, the deviance residual has all but the same value.
    with np.errstate(all="ignore"):
        far = residuals(state, "deviance") / np.sqrt(state.fit.dispersion)
    return np.where(np.minimum(lower, upper) <= 0, far, values)


type Tails = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]  # P(Y < y), <=, >=, >


def _continuous(lower: np.ndarray, upper: np.ndarray) -> Tails:
    return lower, lower, upper, upper


def _gaussian(state: State, y: np.ndarray, mu: np.ndarray, dispersion: np.ndarray) -> Tails:
    z = (y - mu) / np.sqrt(dispersion)
    return _continuous(special.ndtr(z), special.ndtr(-z))


def _gamma(state: State, y: np.ndarray, mu: np.ndarray, dispersion: np.ndarray) -> Tails:
    shape, x = 1 / dispersion, y / mu / dispersion
    return _continuous(special.gammainc(shape, x), special.gammaincc(shape, x))


def _inverse_gaussian(state: State, y: np.ndarray, mu: np.ndarray, dispersion: np.ndarray) -> Tails:
    scale = np.sqrt(dispersion * y)
    z = (y / mu - 1) / scale
    mirror = np.exp(2 / (dispersion * mu) + special.log_ndtr(-(y / mu + 1) / scale))
    return _continuous(special.ndtr(z) + mirror, special.ndtr(-z) - mirror)


def _counts(y: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> Tails:
    """From P(Y < k) and P(Y >= k) at k = y and y + 1, stacked."""
    return np.where(y > 0, lower[0], 0), lower[1], np.where(y > 0, upper[0], 1), upper[1]


def _poisson(state: State, y: np.ndarray, mu: np.ndarray, dispersion: np.ndarray) -> Tails:
    k, mu = y / dispersion + [[0], [1]], mu / dispersion
    return _counts(y, special.gammaincc(k, mu), special.gammainc(k, mu))


def _binomial(state: State, y: np.ndarray, mu: np.ndarray, dispersion: np.ndarray) -> Tails:
    trials = state.weights if state.sample.data.trials is None else state.sample.data.trials
    k = y * trials + [[0], [1]]
    rest = (1 - y) * trials + [[1], [0]]  # trials - k + 1, which a rounded y may leave below 1
    upper = np.where(rest > 0, special.betainc(k, rest, mu), 0)
    return _counts(y, np.where(rest > 0, special.betaincc(k, rest, mu), 1), upper)


def _negative_binomial(
    state: State, y: np.ndarray, mu: np.ndarray, dispersion: np.ndarray
) -> Tails:
    theta, k = np.minimum(state.fit.theta, 1e12), y + np.array([[0], [1]])
    share = mu / (mu + theta)
    return _counts(y, special.betaincc(k, theta, share), special.betainc(k, theta, share))


def _tweedie(state: State, y: np.ndarray, mu: np.ndarray, dispersion: np.ndarray) -> Tails:
    """A Poisson number of gamma amounts, summed over the numbers that have any probability."""
    power = vars(state.likelihood.family)["power"]
    rate = mu ** (2 - power) / (dispersion * (2 - power))
    shape, x = (2 - power) / (power - 1), y / (dispersion * (power - 1) * mu ** (power - 1))
    # Where very many numbers are likely, the terms vary smoothly and a sample of them serves.
    stride = np.maximum(1, np.floor(np.sqrt(rate * min(1, 1 / shape)) / 2))
    first = np.maximum(1, np.floor(rate - 9 * np.sqrt(rate)))
    lower, upper = np.exp(-rate), np.zeros_like(rate)
    for i in range(int(np.nanmax((18 * np.sqrt(rate) + 30) / stride, initial=0))):
        count = first + i * stride
        mass = stride * np.exp(count * np.log(rate) - rate - special.gammaln(count + 1))
        lower = lower + mass * special.gammainc(count * shape, x)
        upper = upper + mass * special.gammaincc(count * shape, x)
    return np.where(y > 0, lower, 0), lower, np.where(y > 0, upper, 1), upper


_TAILS = frozendict(
    {
        "gaussian": _gaussian,
        "gamma": _gamma,
        "inverse_gaussian": _inverse_gaussian,
        "poisson": _poisson,
        "binomial": _binomial,
        "negative_binomial": _negative_binomial,
        "tweedie": _tweedie,
    }
)
