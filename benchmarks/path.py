"""Logistic lasso paths over 100 alphas, and their cross-validation."""

from typing import NamedTuple

import numpy as np
from scipy import special

from benchmarks.harness import Contender, Suite
from benchmarks.rscript import r_call


class Job(NamedTuple):
    n: int
    p: int
    correlation: float = 0.0  # between neighbouring columns
    folds: int = 0

    def __str__(self):
        return (
            f"n={self.n:,}, p={self.p:,}"
            + f", correlation {self.correlation}" * bool(self.correlation)
            + f", {self.folds} folds" * bool(self.folds)
        )


def simulate(job):
    """X, y, the alphas and the folds. Twenty columns have an effect."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(job.p, job.n)).T
    for j in range(1, job.p):
        X[:, j] = job.correlation * X[:, j - 1] + np.sqrt(1 - job.correlation**2) * X[:, j]
    y = rng.binomial(1, special.expit(X[:, :: job.p // 20] @ rng.normal(0, 0.5, 20))).astype(float)
    largest = np.abs((y - y.mean()) @ X).max() / job.n
    alphas = largest * np.geomspace(1, 1e-2 if job.p > job.n else 1e-4, 100)
    return X, y, alphas, np.arange(job.n) % job.folds if job.folds else None


def ours(job):
    import jaxglm

    X, y, alphas, folds = simulate(job)

    def call():
        result = jaxglm.path(X, y, "binomial", alphas=alphas, folds=folds)
        return {"cv": result.cv_deviance[None]} if job.folds else {"coef": result.coef[None, :, 1:]}

    return call


def glmnet(job):
    X, y, alphas, folds = simulate(job)
    common = 'X, y, family = "binomial", lambda = alphas, standardize = FALSE, thresh = 1e-10'
    if job.folds:
        expression = f"cv.glmnet({common}, foldid = folds)$cvm"
        call = r_call("glmnet", expression, X=X, y=y, alphas=alphas, folds=folds + 1)
        return call and (lambda: {"cv": call()[None]})
    call = r_call("glmnet", f"as.matrix(glmnet({common})$beta)", X=X, y=y, alphas=alphas)
    return call and (lambda: {"coef": call().reshape(1, -1, job.p)})


def adelie(job):
    import adelie as ad

    X, y, alphas, _ = simulate(job)
    options = {"lmda_path": alphas, "early_exit": False, "progress_bar": False, "tol": 1e-10}

    def call():
        return {"coef": ad.grpnet(X, ad.glm.binomial(y), **options).betas.toarray()[None]}

    return None if job.folds else call


SUITES = [
    Suite(
        "Lasso paths",
        [Job(20_000, 200), Job(20_000, 200, 0.8), Job(20_000, 200, folds=10), Job(500, 5_000)],
        Contender("jaxglm", ours),
        [Contender("glmnet", glmnet), Contender("adelie", adelie)],
    )
]
