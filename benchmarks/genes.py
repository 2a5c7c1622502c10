"""Negative binomial responses, each with its own theta, from counts to estimates and errors."""

from functools import partial

import numpy as np

from benchmarks.data import Job
from benchmarks.harness import Contender, Suite
from benchmarks.peers import with_intercept


def counts(job, responses=None):
    """X, whose first column splits the samples in two, and counts with thetas from 2 to 10."""
    X = np.random.default_rng(0).normal(size=(job.n, job.p))
    X[:, 0] = np.arange(job.n) % 2
    Y = np.empty((job.n, responses or job.k))
    for j in range(Y.shape[1]):
        rng = np.random.default_rng([1, j])
        mu = np.exp(rng.uniform(3, 6) + X @ rng.normal(0, 0.5 / np.sqrt(job.p), job.p))
        theta = rng.uniform(2, 10)
        Y[:, j] = rng.poisson(rng.gamma(theta, mu / theta))
    return X, Y


def ours(job, method):
    import jaxglm

    X, Y = counts(job)
    samples = {f"x{j}": column for j, column in enumerate(X.T)}
    family = jaxglm.NegativeBinomial(method=method)

    def call():
        batch = jaxglm.glm("~ " + " + ".join(samples), samples, family, responses=Y)
        batch.table("x0")
        return {"coef": batch.fit.coef, "se": batch.fit.se}

    return call


def errors(design, mu, alpha):
    return np.sqrt(np.diag(np.linalg.inv((design.T * (mu / (1 + alpha * mu))) @ design)))


def rustystats(design):
    from rustystats._rustystats import fit_negbinomial_py

    def fit(y):
        result, _ = fit_negbinomial_py(y, design, "log")
        return result.params, result.bse()

    return fit


def pydeseq2(design, cox_reid):
    """Its per-gene steps, without the shrinkage of dispersions: means, dispersion, coefficients."""
    from pydeseq2.dispersions import fit_alpha_mle
    from pydeseq2.glm import irls_solver

    (n, q), inverse = design.shape, np.linalg.pinv(design)
    sizes = np.ones(n)

    def fit(y):
        rough = np.maximum(design @ (inverse @ y), 1)
        alpha = np.clip(np.sum(((y - rough) ** 2 - rough) / rough**2) / (n - q), 1e-8, 10)
        mu = irls_solver(y, sizes, design, alpha)[1]
        alpha = fit_alpha_mle(y, design, mu, alpha, 1e-8, max(10, n), cr_reg=cox_reid)[0]
        coef, mu, *_ = irls_solver(y, sizes, design, alpha)
        return coef, errors(design, mu, alpha)

    return fit


def loop(peer, job):
    X, Y = counts(job, responses=min(job.k, 100_000 // job.n, 500))
    fit, columns = peer(with_intercept(X)), np.ascontiguousarray(Y.T)

    def call():
        coef, se = zip(*map(fit, columns), strict=True)
        return {"coef": np.array(coef), "se": np.array(se)}

    return call


def glmax(job):
    import glmax
    import jax

    def fit(design, y):
        fitted = glmax.fit(glmax.NegativeBinomial(), design, y)
        return fitted.params.beta, glmax.infer(fitted).se

    # Blocks that stay in cache are its fastest setting on a CPU.
    entries = 2**19 if jax.default_backend() == "cpu" else 2**26
    lanes = int(np.clip(entries / (job.n * job.p), 4, job.k // 4))
    X, Y = counts(job, responses=4 * lanes)
    design, blocks = with_intercept(X), Y.T.reshape(4, lanes, job.n).copy()
    mapped = jax.jit(jax.vmap(fit, (None, 0)))

    def call():
        coef, se = zip(*(mapped(design, block) for block in blocks), strict=True)
        return {"coef": np.concatenate(coef), "se": np.concatenate(se)}

    return call


JOBS = [
    Job("negative_binomial", "log", 2_000, 10, 2_000),
    Job("negative_binomial", "log", 12, 1, 20_000),
]

SUITES = [
    Suite(
        "Genes, with theta by maximum likelihood: time per fit",
        JOBS,
        Contender("jaxglm", partial(ours, method="ml")),
        [
            Contender("rustystats", partial(loop, rustystats), loops=True),
            Contender("PyDESeq2", partial(loop, partial(pydeseq2, cox_reid=False)), loops=True),
            Contender("glmax", glmax),
        ],
    ),
    # This is the default for few samples, and only one peer offers it.
    Suite(
        "Genes, with theta by Cox-Reid: time per fit",
        JOBS[1:],
        Contender("jaxglm", partial(ours, method="cox_reid")),
        [Contender("PyDESeq2", partial(loop, partial(pydeseq2, cox_reid=True)), loops=True)],
    ),
]
