"""Every public call, cold and warm. Usage: python -m benchmarks.methods [rows]

The data are claim counts with two numbers and two factors. Each call gets a new copy of them, and a
new model with nothing cached. "Cold" is its first time in a process that has made the calls above.
"""

import ast
import sys
import time
import warnings
from functools import cached_property

import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import statsmodels.api as sm
from sklearn.linear_model import LogisticRegression, PoissonRegressor

import jaxglm
from benchmarks.harness import duration
from jaxglm.sklearn import GLMClassifier, GLMRegressor

FORMULA = "claims ~ age + np.log(power) + fuel + area"
POISSON = sm.families.Poisson()


class Inputs:
    """What the calls work on. Each attribute is made on first use, which is before the timing."""

    def __init__(self, n):
        rng = np.random.default_rng(7)
        age, power = rng.uniform(18, 80, n), rng.lognormal(4, 0.4, n)
        fuel, area = rng.choice(["diesel", "petrol"], n), rng.choice(list("ABCDEFGHI"), n)
        mean = np.exp(-0.01 * age + 0.2 * np.log(power) + 0.2 * (fuel == "diesel"))
        self.Y = rng.poisson(mean[:, None], (n, 100)).astype(float)
        self.y, self.site = self.Y[:, 0].copy(), np.arange(n) // 7
        columns = {"claims": self.y, "age": age, "power": power, "fuel": fuel, "area": area}
        self.data = pd.DataFrame(columns | {"site": self.site})
        self.X = pd.get_dummies(self.data.iloc[:, 1:5], drop_first=True).to_numpy(float)
        self.design = sm.add_constant(self.X)

    fit = cached_property(lambda s: jaxglm.fit(s.X, s.y, "poisson"))
    model = cached_property(lambda s: jaxglm.glm(FORMULA, s.data, "poisson"))
    batch = cached_property(lambda s: jaxglm.glm(FORMULA[7:], s.data, "poisson", responses=s.Y))
    null = cached_property(lambda s: jaxglm.glm("~ age", s.data, "poisson", responses=s.Y))
    boot = cached_property(lambda s: s.model.bootstrap(0, 200))
    path = cached_property(lambda s: jaxglm.path(s.X, s.y, "poisson"))
    arrays = cached_property(lambda s: sm.GLM(s.y, s.design, POISSON).fit())
    theirs = cached_property(lambda s: sm.GLM.from_formula(FORMULA, s.data, family=POISSON).fit())


def robust(result, kind, **options):
    result._get_robustcov_results(kind, use_self=True, **options)
    return result.bse


NEWTON = {"solver": "newton-cholesky", "tol": 1e-8}
ESTIMATORS = GLMRegressor, GLMClassifier, PoissonRegressor, LogisticRegression  # named in the calls
# Ours, and that of statsmodels or scikit-learn where there is one.
CALLS = {
    "fit": ("jaxglm.fit(X, y, 'poisson').pvalue", "sm.GLM(y, design, POISSON).fit().pvalues"),
    "Fit.predict": ("fit.predict(X)", "arrays.predict(design)"),
    "nll": (
        "jaxglm.nll(X[:, 0] / 50, y, 'poisson')",
        "POISSON.loglike_obs(y, np.exp(X[:, 0] / 50))",
    ),
    "screen, 99 columns": ("jaxglm.screen(X, y, Y[:, 1:], 'poisson')", None),
    "path": ("jaxglm.path(X, y, 'poisson')", None),
    "Path.plot": ("path.plot()", None),
    "GLMRegressor": (
        "GLMRegressor('poisson').fit(X, y).predict(X)",
        "PoissonRegressor(alpha=0, **NEWTON).fit(X, y).predict(X)",
    ),
    "GLMClassifier": (
        "GLMClassifier().fit(X, y > 1).predict_proba(X)",
        "LogisticRegression(alpha=0, **NEWTON).fit(X, y > 1).predict_proba(X)",
    ),
    "glm": (
        "jaxglm.glm(FORMULA, data, 'poisson')",
        "sm.GLM.from_formula(FORMULA, data, family=POISSON).fit()",
    ),
    "from_arrays": (
        "jaxglm.Model.from_arrays(X, y, 'poisson')",
        "sm.GLM(y, design, POISSON).fit()",
    ),
    "summary": ("str(model.summary())", "str(theirs.summary())"),
    "table": ("model.table()", "theirs.pvalues, theirs.conf_int()"),
    "predict": ("model.predict(data)", "theirs.predict(data)"),
    "predict_conf_int": (
        "model.predict_conf_int(data)",
        "theirs.get_prediction(data).summary_frame()",
    ),
    "residuals": ("model.residuals()", "theirs.resid_deviance"),
    "quantile residuals": ("model.residuals('quantile')", None),
    "cooks_distance": ("model.cooks_distance", "theirs.get_influence().cooks_distance"),
    "robust": ("model.robust('HC0').se", "robust(theirs, 'HC0')"),
    "robust, by cluster": (
        "model.robust(cluster='site').se",
        "robust(theirs, 'cluster', groups=site)",
    ),
    "test": ("model.test('age = 0')", "theirs.t_test('age = 0')"),
    "margins": ("model.margins()", "theirs.get_margeff(dummy=True).margeff_se"),
    "anova": ("model.anova()", None),
    "drop1": ("model.drop1()", None),
    "profile intervals": ("model.conf_int(method='profile')", None),
    "overdispersion": ("model.overdispersion()", None),
    "link_test": ("model.link_test()", None),
    "vif": ("model.vif()", None),
    "compare_links": ("model.compare_links()", None),
    "plot": ("model.plot()", None),
    "plot_curve": ("model.plot_curve('age')", None),
    "bootstrap, 200 resamples": ("model.bootstrap(0, 200)", None),
    "its table": ("boot.table()", None),
    "its predict_conf_int": ("boot.predict_conf_int(data[:20])", None),
    "glm, 100 responses": ("jaxglm.glm(FORMULA[7:], data, 'poisson', responses=Y)", None),
    "their table": ("batch.table('age')", None),
    "their test": ("batch.test('age = 0')", None),
    "their anova": ("batch.anova(null)", None),
    "their robust errors": ("batch.robust().se", None),
}


def timed(call, n):
    """The first call, and the best of three more."""
    code, seconds = compile(call, call, "eval"), []
    read = {node.id for node in ast.walk(ast.parse(call)) if isinstance(node, ast.Name)}
    for _ in range(4):
        inputs = Inputs(n)
        names = {name: getattr(inputs, name) for name in read if hasattr(inputs, name)}
        start = time.perf_counter()
        jax.block_until_ready(eval(code, globals() | names))
        seconds.append(time.perf_counter() - start)
        plt.close("all")
    return seconds[0], min(seconds[1:])


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    rows = int(sys.argv[1]) if len(sys.argv) > 1 else 350
    print("| Call | Cold | Warm | Peer, warm | Ratio |\n" + "| --- " * 5 + "|")
    for name, (ours, theirs) in CALLS.items():
        (cold, warm), peer = timed(ours, rows), theirs and timed(theirs, rows)[1]
        versus = f"{duration(peer)} | {peer / warm:.1f}" if peer else " | "
        print(f"| {name} | {duration(cold)} | {duration(warm)} | {versus} |", flush=True)
