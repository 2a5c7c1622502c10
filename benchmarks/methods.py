"""Each method of a model, first call and warm. Usage: python -m benchmarks.methods [rows]"""

import sys
import time

from benchmarks.data import Job
from benchmarks.formula import FORMULA, frame
from benchmarks.harness import duration

# Ours, and statsmodels' where it has one, as functions of a fitted model and its data.
METHODS = {
    "summary": (lambda m, d: str(m.summary()), lambda m, d: str(m.summary())),
    "table": (lambda m, d: m.table(), lambda m, d: (m.pvalues, m.conf_int())),
    "predict": (lambda m, d: m.predict(d), lambda m, d: m.predict(d)),
    "predict_conf_int": (
        lambda m, d: m.predict_conf_int(d),
        lambda m, d: m.get_prediction(d).summary_frame(),
    ),
    "residuals": (lambda m, d: m.residuals(), lambda m, d: m.resid_deviance),
    "cooks_distance": (
        lambda m, d: m.cooks_distance,
        lambda m, d: m.get_influence().cooks_distance,
    ),
    "robust": (lambda m, d: m.robust("HC0").se, lambda m, d: _robust(m, "HC0")),
    "robust by cluster": (
        lambda m, d: m.robust(cluster="site").se,
        lambda m, d: _robust(m, "cluster", groups=d.site),
    ),
    "test": (lambda m, d: m.test("a = b"), lambda m, d: m.t_test("a = b")),
    "margins": (lambda m, d: m.margins(), lambda m, d: m.get_margeff(dummy=True).margeff_se),
    "anova": (lambda m, d: m.anova(), None),
    "drop1": (lambda m, d: m.drop1(), None),
    "profile intervals": (lambda m, d: m.conf_int(method="profile"), None),
    "link_test": (lambda m, d: m.link_test(), None),
    "vif": (lambda m, d: m.vif(), None),
    "compare_links": (lambda m, d: m.compare_links(["logit", "probit"]), None),
}


def _robust(result, kind, **options):
    result._get_robustcov_results(kind, use_self=True, **options)
    return result.bse


def timed(fit, method, data):
    """The first call, and the best of three more. Each gets a new model, with nothing cached."""
    seconds = []
    for _ in range(4):
        model = method and fit()
        start = time.perf_counter()
        method(model, data) if method else fit()
        seconds.append(time.perf_counter() - start)
    return f"{duration(seconds[0])} | {duration(min(seconds[1:]))}"


if __name__ == "__main__":
    import numpy as np
    import statsmodels.api as sm

    import jaxglm

    rows = int(sys.argv[1]) if len(sys.argv) > 1 else 200
    data = frame(Job("binomial", "logit", rows, 5)).assign(site=np.arange(rows) // 5)
    theirs = FORMULA.replace("log", "np.log")
    fits = (
        lambda: jaxglm.glm(FORMULA, data, "binomial"),
        lambda: sm.GLM.from_formula(theirs, data, family=sm.families.Binomial()).fit(),
    )
    print("| Method | jaxglm, first | warm | statsmodels, first | warm |\n" + "| --- " * 5 + "|")
    print("| fit |", " | ".join(timed(fit, None, data) for fit in fits), "|")
    for name, methods in METHODS.items():
        cells = [timed(fit, f, data) if f else " | " for fit, f in zip(fits, methods, strict=True)]
        print(f"| {name} |", " | ".join(cells), "|", flush=True)
