"""One fit in each peer: `peer(job, X)` gives `fit(y, weights) -> (coef, se)`, or None.

Each is called by its fastest route, and set up outside the timed call where it allows that.
"""

import numpy as np

from benchmarks.data import INVERSE


def with_intercept(X):
    return np.column_stack([np.ones(len(X)), X])


def standard_errors(job, design, y, coef):
    """For peers that give none, or only slowly."""
    mu = INVERSE[job.link](design @ coef)
    if job.family == "gamma":
        dispersion = np.sum((y / mu - 1) ** 2) / (len(y) - len(coef))
        return np.sqrt(dispersion * np.diag(np.linalg.inv(design.T @ design)))
    root = design * np.sqrt(mu if job.family == "poisson" else mu * (1 - mu))[:, None]
    return np.sqrt(np.diag(np.linalg.inv(root.T @ root)))


def statsmodels(job, X, errors=True):
    import statsmodels.api as sm

    links = {"log": sm.families.links.Log, "logit": sm.families.links.Logit}
    link = links.get(job.link, sm.families.links.Probit)()
    family, design = getattr(sm.families, job.family.title())(link), with_intercept(X)

    def fit(y, weights=None):
        result = sm.GLM(y, design, family, freq_weights=weights).fit()
        return result.params, result.bse if errors else None

    return fit


def _estimator(job, X, model, errors):
    design = with_intercept(X) if errors else None

    def fit(y, weights=None):
        model.fit(X, y, sample_weight=weights)
        coef = np.append(model.intercept_, model.coef_)
        return coef, standard_errors(job, design, y, coef) if errors else None

    return None if job.link == "probit" else fit


def glum(job, X, errors=True):
    from glum import GeneralizedLinearRegressor

    model = GeneralizedLinearRegressor(family=job.family, link=job.link, alpha=0, gradient_tol=1e-7)
    return _estimator(job, X, model, errors)


def scikit_learn(job, X, errors=True):
    from sklearn import linear_model

    options = {"solver": "newton-cholesky", "tol": 1e-6}
    model = {
        "poisson": linear_model.PoissonRegressor(alpha=0, **options),
        "gamma": linear_model.GammaRegressor(alpha=0, **options),
        "binomial": linear_model.LogisticRegression(alpha=0, **options),
    }
    return _estimator(job, X, model[job.family], errors)


def rustystats(job, X, errors=True):
    # The compiled core, which skips the data frame that its public interface needs.
    from rustystats._rustystats import fit_glm_py

    design = np.ascontiguousarray(with_intercept(X))

    def fit(y, weights=None):
        result = fit_glm_py(y, design, job.family, job.link, weights=weights)
        return result.params, result.bse() if errors else None

    return None if job.link == "probit" else fit


def glmax_function(job):
    """A JAX function from a design with its intercept, and y, to coefficients and errors."""
    import glmax

    link = {"log": glmax.LogLink, "logit": glmax.LogitLink, "probit": glmax.ProbitLink}[job.link]
    family = getattr(glmax, job.family.title())(link())

    def fit(design, y):
        fitted = glmax.fit(family, design, y)
        return fitted.params.beta, glmax.infer(fitted).se

    return fit


LOOPS = {
    "statsmodels": statsmodels,
    "glum": glum,
    "scikit-learn": scikit_learn,
    "rustystats": rustystats,
}
