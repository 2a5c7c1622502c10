"""One fit, from NumPy input to coefficients and standard errors; and a new process's first."""

import subprocess
import sys
from functools import partial

import numpy as np

from benchmarks import peers
from benchmarks.data import Job, simulate
from benchmarks.harness import Contender, Suite
from benchmarks.rscript import r_call


def timed(peer, order, job):
    X, Y = simulate(job)
    fit, y = peer(job, np.asarray(X, order=order)), Y[:, 0].copy()
    repeats = 200 if job.n < 1000 else 1

    def call():
        coef, se = zip(*(fit(y) for _ in range(repeats)), strict=True)
        return {"coef": np.array(coef), "se": np.array(se)}

    return fit and call


def ours(job, X):
    import jaxglm

    def fit(y):
        result = jaxglm.fit(X, y, job.family, link=job.link)
        return result.coef, result.se

    return fit


def glmax(job, X):
    import jax

    fit, design = jax.jit(peers.glmax_function(job)), peers.with_intercept(X)
    return lambda y: jax.device_get(fit(design, y))


def fastglm(job, X):
    expression = f'unlist(fastglm(X, y, {job.family}(), method = 2)[c("coefficients", "se")])'
    call = r_call("fastglm", expression, X=peers.with_intercept(X), y=simulate(job)[1])
    return call and (lambda y: call().reshape(2, -1))


def suite(title, jobs, rivals, order="C"):
    contenders = [Contender(name, partial(timed, peer, order)) for name, peer in rivals.items()]
    return Suite(title, jobs, Contender("jaxglm", partial(timed, ours, order)), contenders)


def new_process(lines, job):
    reading = "import pandas as pd; crabs = pd.read_csv('examples/crabs.csv'); "
    command = [sys.executable, "-c", reading + lines.format(job)]
    return lambda: {
        "exit": np.array(
            [1.0 + subprocess.run(command, capture_output=True, check=True).returncode]
        )
    }


PEERS = peers.LOOPS | {"glmax": glmax, "fastglm": fastglm}
del PEERS["statsmodels"]  # many times slower than the rest on these
TALL, SMALL = Job("poisson", "log", 1_000_000, 50), Job("poisson", "log", 200, 5)
OURS_FIRST = "import jaxglm; print(jaxglm.glm('{}', crabs, 'binomial').summary())"
THEIRS_FIRST = (
    "from statsmodels.genmod.api import GLM, families; "
    "print(GLM.from_formula('{}', crabs, family=families.Binomial()).fit().summary())"
)

SUITES = [
    suite("One fit", [TALL, Job("binomial", "logit", 50_000, 500), SMALL], PEERS),
    suite("One fit, in Fortran order", [TALL], PEERS, "F"),
    suite("One small fit against scikit-learn", [SMALL], {"scikit-learn": peers.scikit_learn}),
    Suite(
        "A new process, from the imports to a printed summary",
        ["has_satellite ~ width"],
        Contender("jaxglm", partial(new_process, OURS_FIRST)),
        [Contender("statsmodels", partial(new_process, THEIRS_FIRST))],
    ),
]
