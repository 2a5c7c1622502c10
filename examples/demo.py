"""One model with its bootstrap, then a model for each of 7,126 genes in one call."""

import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import jaxglm

HERE = Path(__file__).parent

crabs = pd.read_csv(HERE / "crabs.csv")
model = jaxglm.glm("has_satellite ~ width", crabs, "binomial")
print(model.summary())
print("\nOdds ratios, with BCa intervals from 2,000 resamples:")
print(model.bootstrap(key=0).table(exponentiate=True).loc[["width"]].round(3))

counts = pd.read_csv(HERE / "yeast" / "counts.csv", index_col="gene").T
samples = pd.DataFrame({"mutant": counts.index.str.startswith("Snf2")}, counts.index)
# A sample's depth is its median ratio to the geometric mean, over the genes seen in every sample.
logs = np.log(counts.loc[:, counts.all()])
samples["depth"] = np.exp((logs - logs.mean()).median(axis=1))

start = time.perf_counter()
with warnings.catch_warnings(action="ignore", category=jaxglm.FitWarning):  # counted below
    full, null = (
        jaxglm.glm(formula, samples, "negative_binomial", responses=counts, exposure="depth")
        for formula in ("~ mutant", "~ 1")
    )
tests = full.anova(null)
seconds = time.perf_counter() - start

print(f"\nYeast, snf2 mutant against wild type: {len(tests):,} genes in {len(samples)} cultures")
tests["log2_fold_change"] = tests["estimate"] / np.log(2)
print(tests.nsmallest(10, "log_pvalue")[["log2_fold_change", "statistic", "pvalue", "padj"]])
print(f"\n{(tests['padj'] < 0.05).sum():,} genes differ at a false discovery rate of 5%.")
for status, count in tests["status"].value_counts().sort_index().items():
    print(f"{jaxglm.Status(status).name}: {count:,}")
print(f"The fits and tests took {seconds:.1f} s, with compiling.")
