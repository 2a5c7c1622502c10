"""How often 95% intervals for a slope hold its true value.

Usage: python -m benchmarks.coverage [--datasets N] [--resamples B]
"""

import argparse
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special, stats

import jaxglm

SLOPE = 0.5
METHODS = ("bca", "percentile", "basic", "studentized")
CLUSTERS = np.repeat(np.arange(40), 5)


def logistic(rng):
    x = rng.normal(size=100)
    return x, rng.binomial(1, special.expit(-0.5 + SLOPE * x))


def overdispersed(rng):
    """Negative binomial counts with theta 2."""
    x = rng.normal(size=100)
    return x, rng.poisson(np.exp(1 + SLOPE * x) * rng.gamma(2, 1 / 2, len(x)))


def gamma(rng):
    x = rng.normal(size=100)
    return x, np.exp(SLOPE * x) * rng.gamma(2, 1 / 2, len(x))


def clustered(rng):
    """Counts whose clusters share x and a multiplier of mean 1, which leaves the slope as it is."""
    count = CLUSTERS.max() + 1
    x, multiplier = rng.normal(size=count)[CLUSTERS], rng.gamma(4, 1 / 4, count)[CLUSTERS]
    return x, rng.poisson(np.exp(1 + SLOPE * x) * multiplier)


class Setting(NamedTuple):
    name: str
    draw: Callable
    family: str
    link: str
    cluster: np.ndarray | None = None


SETTINGS = [
    Setting("Logistic, 100 rows", logistic, "binomial", "logit"),
    Setting("Gamma, 100 rows", gamma, "gamma", "log"),
    Setting("Overdispersed Poisson, 100 rows", overdispersed, "poisson", "log"),
    Setting("Poisson, 40 clusters of 5, no `cluster=`", clustered, "poisson", "log"),
    Setting("The same data, with `cluster=`", clustered, "poisson", "log", CLUSTERS),
]


def intervals(setting, seed, n_resamples):
    """The slope's limits in one data set: Wald, and then by each method."""
    x, y = setting.draw(np.random.default_rng(seed))
    options = {"link": setting.link, "cluster": setting.cluster, "n_resamples": n_resamples}
    result = jaxglm.bootstrap(x[:, None], y, setting.family, key=seed, **options)
    fit = result.fit
    quantile = special.ndtri(0.975) if fit.df_test is None else stats.t.ppf(0.975, fit.df_test)
    wald = fit.coef[1] + np.array([-1, 1]) * quantile * fit.se[1]
    return [wald, *(result.conf_int(method=method)[1] for method in METHODS)]


def main():
    parser = argparse.ArgumentParser(description="Simulate the coverage of 95% intervals.")
    parser.add_argument("--datasets", type=int, default=1000)
    parser.add_argument("--resamples", type=int, default=1000)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", jaxglm.FitWarning)  # unusable limits are counted below

    print(f"| Data | Wald | {' | '.join(METHODS)} |\n|{' --- |' * (len(METHODS) + 2)}")
    unbounded = 0
    for setting in SETTINGS:
        seeds = range(arguments.datasets)
        limits = np.array([intervals(setting, seed, arguments.resamples) for seed in seeds])
        share = ((limits[..., 0] <= SLOPE) & (limits[..., 1] >= SLOPE)).mean(axis=0)
        error = np.sqrt(share * (1 - share) / arguments.datasets)
        cells = (f"{100 * s:.1f} ± {100 * e:.1f}" for s, e in zip(share, error, strict=True))
        print(f"| {setting.name} | {' | '.join(cells)} |", flush=True)
        unbounded += (~np.isfinite(limits)).any(axis=-1).sum()
    print(f"\nPercent, ± one Monte Carlo standard error. {unbounded} intervals were not finite.")


if __name__ == "__main__":
    main()
