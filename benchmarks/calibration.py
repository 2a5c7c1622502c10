"""How often null genes are called significant. Usage: python -m benchmarks.calibration"""

import warnings

import numpy as np
import pandas as pd

import jaxglm

GENES = 4000
MEANS = {"5 to 2,000": (5, 2000), "0.5 to 5": (0.5, 5)}


def null_tables(per_group, rng):
    """Wald and likelihood-ratio tests of GENES genes for each range of means."""
    n = 2 * per_group
    samples = pd.DataFrame({"group": ["a", "b"] * per_group, "size": rng.uniform(0.7, 1.4, n)})
    mean = np.concatenate([np.exp(rng.uniform(*np.log(ends), GENES)) for ends in MEANS.values()])
    theta = np.exp(rng.uniform(0, np.log(20), len(mean)))
    counts = rng.poisson(rng.gamma(theta, np.outer(samples["size"], mean) / theta))
    full, null = (
        jaxglm.glm(formula, samples, "negative_binomial", responses=counts, exposure="size")
        for formula in ("~ group", "~ 1")
    )
    return full.table("group[T.b]"), full.anova(null)


if __name__ == "__main__":
    from scipy.stats import false_discovery_control

    warnings.simplefilter("ignore", jaxglm.FitWarning)
    titles = [f"Means {means}: `table` | `anova`" for means in MEANS]
    print("| Samples |", " | ".join(titles), "|\n" + "| --- " * 5 + "|")
    for per_group in (3, 6, 20):
        tables, cells = null_tables(per_group, np.random.default_rng(0)), []
        for start in range(0, len(MEANS) * GENES, GENES):
            for table in tables:
                pvalues = table["pvalue"][start : start + GENES].dropna()
                found = np.sum(false_discovery_control(pvalues) < 0.05)
                cells.append(f"{np.mean(pvalues < 0.05):.1%} ({found})")
        print(f"| {per_group} against {per_group} |", " | ".join(cells), "|", flush=True)
