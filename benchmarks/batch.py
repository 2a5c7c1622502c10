"""Many responses on one X, from NumPy input to NumPy coefficients and standard errors."""

from functools import partial

import numpy as np

from benchmarks import peers
from benchmarks.data import Job, simulate
from benchmarks.harness import Contender, Suite


def ours(job, spoil=None):
    import jaxglm

    X, Y = simulate(job)
    if spoil:
        spoil(X, Y)

    def call():
        fit = jaxglm.fit(X, Y, job.family, link=job.link)
        return {"coef": fit.coef, "se": fit.se}

    return call


def loop(peer, job):
    X, Y = simulate(job, responses=int(np.clip(2e6 / (job.n * job.p), 8, 100)))
    fit, columns = peer(job, X), np.ascontiguousarray(Y.T)

    def call():
        coef, se = zip(*map(fit, columns), strict=True)
        return {"coef": np.array(coef), "se": np.array(se)}

    return fit and call


def glmax(job):
    import jax

    # Blocks that stay in cache are its fastest setting on a CPU.
    fit, on_cpu = peers.glmax_function(job), jax.default_backend() == "cpu"
    lanes = int(np.clip((2**19 if on_cpu else 2**26) / (job.n * job.p), 4, job.k // 4))
    X, Y = simulate(job, responses=4 * lanes)
    design, blocks = peers.with_intercept(X), Y.T.reshape(4, lanes, job.n).copy()
    mapped = jax.jit(jax.vmap(fit, (None, 0)))

    def call():
        coef, se = zip(*(mapped(design, block) for block in blocks), strict=True)
        return {"coef": np.concatenate(coef), "se": np.concatenate(se)}

    return call


def rare_level(X, Y):
    """Make the last predictor a factor level, which has events in every response."""
    X[:, -1] = np.arange(len(X)) % 5 == 0


def degenerate(X, Y):
    """Spoil one response in twenty: all zero, with a NaN, or with no events in a level."""
    rare_level(X, Y)
    Y[:, 19::60] = 0
    Y[0, 39::60] = np.nan
    Y[X[:, -1] == 1, 59::60] = 0


JOBS = [
    Job("poisson", "log", 2_000, 10, 5_000),
    Job("poisson", "log", 50, 2, 50_000),
    Job("poisson", "log", 200, 5, 20_000),
    Job("poisson", "log", 1_000, 50, 1_000),
    Job("poisson", "log", 20_000, 50, 256),
    Job("binomial", "logit", 500, 5, 10_000),
    Job("binomial", "logit", 20_000, 2, 500),
    Job("binomial", "logit", 10_000, 20, 500),
    Job("binomial", "probit", 2_000, 10, 2_000),
    Job("gamma", "log", 2_000, 10, 2_000),
]
PEERS = [Contender(name, partial(loop, peer), loops=True) for name, peer in peers.LOOPS.items()]

SUITES = [
    Suite(
        "Batches: time per fit",
        JOBS,
        Contender("jaxglm", ours),
        [*PEERS, Contender("glmax", glmax)],
    ),
    Suite(
        "Batches with 5% degenerate responses: time per fit",
        [JOBS[0], JOBS[2], JOBS[5], JOBS[7]],
        Contender("jaxglm", partial(ours, spoil=degenerate)),
        [Contender("jaxglm on the clean batch", partial(ours, spoil=rare_level))],
    ),
]
