"""Simulated regression problems."""

from typing import NamedTuple

import numpy as np
from scipy import special

INVERSE = {"log": np.exp, "logit": special.expit, "probit": special.ndtr}


class Job(NamedTuple):
    family: str
    link: str
    n: int
    p: int
    k: int = 1

    def __str__(self):
        return f"{self.k:,} {self.family} {self.link}, n={self.n:,}, p={self.p}"


def simulate(job, responses=None):
    """X, and a column of y per response. The linear predictors have mean 0.5 and spread 0.5."""
    X = np.random.default_rng(0).normal(size=(job.n, job.p))
    Y = np.empty((job.n, responses or job.k))
    for j in range(Y.shape[1]):
        rng = np.random.default_rng([1, j])
        mu = INVERSE[job.link](0.5 + X @ rng.normal(0, 0.5 / np.sqrt(job.p), job.p))
        if job.family == "gamma":
            Y[:, j] = rng.gamma(2, mu / 2)
        else:
            Y[:, j] = rng.binomial(1, mu) if job.family == "binomial" else rng.poisson(mu)
    return X, Y
