"""One model from a formula, then 10,000 in one call."""

import time
from pathlib import Path

import numpy as np
import pandas as pd

import jaxglm

crabs = pd.read_csv(Path(__file__).parent / "crabs.csv")
model = jaxglm.glm("has_satellite ~ width", crabs, "binomial")
print(model.summary())

rng = np.random.default_rng(0)
X = rng.normal(size=(500, 5))
counts = rng.poisson(np.exp(1 + X @ rng.normal(0, 0.2, (5, 10_000))))
print("\nFitting 10,000 Poisson responses to 500 rows and 5 predictors:")
for call in ("first call, with compiling", "second call"):
    start = time.perf_counter()
    fits = jaxglm.fit(X, counts, "poisson")
    print(f"  {call}: {time.perf_counter() - start:.2f} s, {fits.converged.sum():,} converged")
