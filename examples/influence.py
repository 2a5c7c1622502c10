"""Each crab's influence on the slope of a logistic regression, from one gradient."""

from pathlib import Path

import jax
import jax.numpy as jnp
import pandas as pd

import jaxglm

crabs = pd.read_csv(Path(__file__).parent / "crabs.csv")
X, y = crabs[["width"]].to_numpy("float32"), crabs.has_satellite.to_numpy()


def slope(weights):
    return jaxglm.fit(X, y, "binomial", weights=weights).coef[1]


influence = jax.grad(slope)(jnp.ones(len(y)))
row = int(jnp.abs(influence).argmax())
print(f"Dropping crab {row} would move the slope by about {-influence[row]:.4f}")
print(
    f"The sandwich standard error is the norm of the influences: {jnp.linalg.norm(influence):.4f}"
)
