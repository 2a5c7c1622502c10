"""Settings for the tests and for the examples in docstrings."""

import os
from importlib.metadata import version

import pytest

# Nearly all the time goes to compiling small programs, so the tests ask XLA not to optimize them.
# `make test OPTIMIZE=1` runs them as users' code runs.
if not os.environ.get("OPTIMIZE"):
    flags = ["--xla_backend_optimization_level=0", os.environ.get("XLA_FLAGS", "")]
    if version("jaxlib").startswith("0.10."):
        flags.append("--xla_cpu_use_fusion_emitters=false")
    os.environ["XLA_FLAGS"] = " ".join(flags)


@pytest.fixture(autouse=True)
def _names_for_examples(doctest_namespace):
    import jax
    import numpy as np

    import jaxglm

    doctest_namespace.update(jax=jax, jnp=jax.numpy, np=np, jaxglm=jaxglm)
