"""Pairs bootstrap, draws included, against a loop of refits."""

from functools import partial

import numpy as np

from benchmarks import peers
from benchmarks.data import Job, simulate
from benchmarks.harness import Contender, Suite


def ours(job):
    import jaxglm

    X, Y = simulate(job, responses=1)

    def call():
        result = jaxglm.bootstrap(X, Y[:, 0], job.family, link=job.link, key=0, n_resamples=job.k)
        # The replicates are random, so contenders are compared on the estimate.
        return {"replicates of ours": result.coef, "estimate": result.estimate[None]}

    return call


def loop(peer, job):
    X, Y = simulate(job, responses=1)
    y, rng = Y[:, 0], np.random.default_rng(0)
    whole = peer(job, X, errors=False)
    estimate = whole and whole(y)[0][None]

    def refit():
        # Only the distinct rows, with their counts as weights: a third less work than X[rows].
        counts = np.bincount(rng.integers(job.n, size=job.n), minlength=job.n)
        rows = np.flatnonzero(counts)
        return peer(job, X[rows], errors=False)(y[rows], counts[rows].astype(float))[0]

    def call():
        count = int(np.clip(2e6 / (job.n * job.p), 8, 100))
        return {"replicates": np.array([refit() for _ in range(count)]), "estimate": estimate}

    return whole and call


SUITES = [
    Suite(
        "Bootstrap: time per resample",
        [
            Job("binomial", "logit", 10_000, 20, 2_000),
            Job("poisson", "log", 200, 5, 10_000),
            Job("poisson", "log", 2_000, 50, 2_000),
            Job("gamma", "log", 2_000, 10, 2_000),
            Job("binomial", "probit", 2_000, 10, 2_000),
            Job("binomial", "logit", 100_000, 10, 4_000),
        ],
        Contender("jaxglm", ours),
        [Contender(name, partial(loop, peer), loops=True) for name, peer in peers.LOOPS.items()],
    )
]
