"""Settings for the tests and for the examples in docstrings."""

import gc
import itertools
import os
import sys
from pathlib import Path

import pytest

# Nearly all the time goes to compiling small programs, so the tests ask XLA not to optimize them.
# `make test OPTIMIZE=1` runs them as users' code runs.
if not os.environ.get("OPTIMIZE"):
    os.environ["XLA_FLAGS"] = (
        f"--xla_backend_optimization_level=0 {os.environ.get('XLA_FLAGS', '')}"
    )
    os.environ["JAX_TRACEBACK_IN_LOCATIONS_LIMIT"] = "0"


os.environ["MPLBACKEND"] = "Agg"
gc.set_threshold(200_000, 50)  # tracing makes many objects, and hardly any garbage
_TESTS_RUN, _MAPS = itertools.count(), Path("/proc/self/maps")


@pytest.fixture(scope="session")
def crabs():
    import pandas as pd

    return pd.read_csv(Path(__file__).parent / "examples" / "crabs.csv")


@pytest.fixture(scope="session", autouse=True)
def _names_for_examples(doctest_namespace, crabs):
    import jax
    import numpy as np

    import jaxglm

    crab_model = jaxglm.glm("has_satellite ~ width", crabs, "binomial")
    doctest_namespace.update(jax=jax, jnp=jax.numpy, np=np, jaxglm=jaxglm)
    doctest_namespace.update(crabs=crabs, crab_model=crab_model)


@pytest.fixture
def compiled():
    """The names of the programs that are compiled during a test."""
    import jax

    names = []

    def record(event, duration, fun_name=None, **_):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(record)
    yield names
    jax.monitoring.unregister_event_duration_listener(record)


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close("all")


@pytest.fixture(autouse=True)
def _unload_programs():
    """Linux allows a process 65,530 memory mappings, and each compiled program takes hundreds."""
    if next(_TESTS_RUN) % 10 == 0 and _MAPS.exists() and _MAPS.read_bytes().count(b"\n") > 40_000:
        sys.modules["jax"].clear_caches()
        gc.collect()
