"""One logistic fit per candidate column, beside shared covariates."""

from functools import partial

import numpy as np

from benchmarks import peers
from benchmarks.data import Job, simulate
from benchmarks.harness import Contender, Suite

SAMPLE = 40  # candidates that a looping peer fits


def data(job):
    X, Y = simulate(job, 1)
    return X, Y[:, 0], np.random.default_rng(2).binomial(2, 0.3, (job.n, job.k)).astype(np.int8)


def ours(test, job):
    import jaxglm

    X, y, candidates = data(job)

    def call():
        result = jaxglm.screen(X, y, candidates, job.family, test=test)
        # The score test has no estimate to compare.
        return (
            {"z": result.statistic} if test == "score" else {"coef": result.coef, "se": result.se}
        )

    return call


def loop(peer, job):
    X, y, candidates = data(job)
    fits = [peer(job, np.column_stack([X, column])) for column in candidates.T[:SAMPLE]]

    def call():
        coef, se = np.array([fit(y) for fit in fits])[:, :, -1].T
        return {"coef": coef, "se": se}

    return call


LOOPS = [Contender(name, partial(loop, peer), loops=True) for name, peer in peers.LOOPS.items()]
JOBS = [Job("binomial", "logit", 5_000, 10, 5_000)]
SUITES = [
    Suite(f"Screen, {test} test", JOBS, Contender("jaxglm", partial(ours, test)), LOOPS)
    for test in ("wald", "score")
]
