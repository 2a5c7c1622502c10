"""From a data frame and a formula: to a printed summary, and with many factors."""

from functools import partial

import numpy as np

from benchmarks.data import Job, simulate
from benchmarks.harness import Contender, Suite

FORMULA = "y ~ a + b + log(c) + group + region"
LEVELS = (2, 3, 6, 11, 22, 40, 69, 170)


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


def policies(job):
    """Counts with 4 numeric columns and 8 factors, whose levels are unequally common."""
    import pandas as pd

    rng = np.random.default_rng(0)
    columns = {f"x{j}": rng.normal(size=job.n) for j in range(4)}
    eta = sum(columns.values()) / 8 - 0.5
    for count in LEVELS:
        codes = rng.choice(count, job.n, p=rng.dirichlet(np.full(count, 3)))
        eta += rng.normal(0, 0.15, count)[codes]
        columns[f"f{count}"] = pd.Categorical.from_codes(codes, [f"{i:03}" for i in range(count)])
    return pd.DataFrame(columns), rng.poisson(np.exp(eta))


def ours_with_factors(job):
    import jaxglm

    predictors, y = policies(job)
    formula, data = "y ~ " + " + ".join(predictors), predictors.assign(y=y)

    def call():
        model = jaxglm.glm(formula, data, job.family)
        return {"coef": model.coef.to_numpy()[None], "se": model.se.to_numpy()[None]}

    return call


def glum_with_factors(job, tol):
    """By its categorical columns, which is faster than its formulas."""
    import tabmat
    from glum import GeneralizedLinearRegressor

    predictors, y = policies(job)

    def call():
        X = tabmat.from_df(predictors, drop_first=True)
        model = GeneralizedLinearRegressor(family=job.family, alpha=0, gradient_tol=tol).fit(X, y)
        mu = model.predict(X)
        edge = X.transpose_matvec(mu)
        information = np.block([[mu.sum(), edge], [edge[:, None], X.sandwich(mu)]])
        se = np.sqrt(np.diag(np.linalg.inv(information)))
        return {"coef": np.append(model.intercept_, model.coef_)[None], "se": se[None]}

    return call


SUITES = [
    Suite(
        "Formula to summary",
        [Job("binomial", "logit", 200, 5), Job("binomial", "logit", 200_000, 5)],
        Contender("jaxglm", ours),
        [Contender("statsmodels", statsmodels)],
    ),
    Suite(
        "Factors, from a data frame to coefficients and errors",
        [Job("poisson", "log", 600_000, 4 + sum(LEVELS) - len(LEVELS))],
        Contender("jaxglm", ours_with_factors),
        [
            Contender(f"glum at {tol:g}", partial(glum_with_factors, tol=tol))
            for tol in (1e-4, 1e-7)
        ],
    ),
]
