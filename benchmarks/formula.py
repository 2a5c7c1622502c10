"""From a data frame and a formula to a printed summary."""

import numpy as np

from benchmarks.data import Job, simulate
from benchmarks.harness import Contender, Suite

FORMULA = "y ~ a + b + log(c) + group + region"


def frame(job):
    import pandas as pd

    X, Y = simulate(job)
    return pd.DataFrame(
        {
            "y": Y[:, 0],
            "a": X[:, 0],
            "b": X[:, 1],
            "c": np.exp(X[:, 2]),
            "group": np.array(list("abc"))[np.digitize(X[:, 3], [-0.5, 0.5])],
            "region": np.array(list("NESW"))[np.digitize(X[:, 4], [-0.7, 0, 0.7])],
        }
    )


def ours(job):
    import jaxglm

    data = frame(job)

    def call():
        model = jaxglm.glm(FORMULA, data, job.family)
        str(model.summary())
        return {
            "coef": model.coef[["a", "b"]].to_numpy()[None],
            "se": model.se[["a", "b"]].to_numpy()[None],
        }

    return call


def statsmodels(job):
    import statsmodels.api as sm

    data, family = frame(job), getattr(sm.families, job.family.title())()

    def call():
        result = sm.GLM.from_formula(FORMULA.replace("log", "np.log"), data, family=family).fit()
        str(result.summary())
        return {
            "coef": result.params[["a", "b"]].to_numpy()[None],
            "se": result.bse[["a", "b"]].to_numpy()[None],
        }

    return call


SUITES = [
    Suite(
        "Formula to summary",
        [Job("binomial", "logit", 200, 5), Job("binomial", "logit", 200_000, 5)],
        Contender("jaxglm", ours),
        [Contender("statsmodels", statsmodels)],
    )
]
