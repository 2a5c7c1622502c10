"""The scripts in examples/ run, and print what they should."""

import re
import runpy
import socket
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import optimize
from sklearn.metrics import log_loss

import jaxglm
from jaxglm.sklearn import GLMClassifier

from processes import outputs, start

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.fixture
def run(capsys):
    def printed(name):
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    return printed


def decimals(text):
    return [float(number) for number in re.findall(r"-?\d+\.\d+", text)]


def test_every_example_has_a_test():
    assert [
        path.name for path in EXAMPLES.glob("*.py") if f"test_{path.stem}" not in globals()
    ] == []


def test_demo(run):
    text = run("demo")
    assert re.search(r"Intercept +-12\.3508.*\nwidth +0\.4972", text)
    # The top gene is SNF2 itself, which the mutant lacks.
    assert re.search(r"\ngene *\nYOR290C +-8\.", text)
    statuses = re.findall(r"^([A-Z_]+): ([\d,]+)$", text, re.MULTILINE)
    counts = pd.read_csv(EXAMPLES / "yeast" / "counts.csv", index_col="gene")
    silent = sum(~counts.filter(like=group).any(axis=1) for group in ("WT", "Snf2")) > 0
    assert statuses == [("CONVERGED", f"{sum(~silent):,}"), ("SEPARATED", f"{sum(silent):,}")]


def test_influence(run, crabs):
    text = run("influence")
    change, se = decimals(text)
    row = int(re.search(r"crab (\d+)", text)[1])
    whole, rest = (
        jaxglm.glm("has_satellite ~ width", rows, "binomial") for rows in (crabs, crabs.drop(row))
    )
    assert change == pytest.approx(rest.coef["width"] - whole.coef["width"], rel=0.1)
    assert se == pytest.approx(whole.robust("HC0").se["width"], abs=1e-4)


def test_tune_ridge(capsys):
    script = runpy.run_path(str(EXAMPLES / "tune_ridge.py"))
    X, y = script["X"].astype(float), script["y"]

    def held_out(log_alpha):
        model = GLMClassifier(alpha=np.exp(log_alpha)).fit(X[:100], y[:100])
        return 2 * log_loss(y[100:], model.predict_proba(X[100:]))

    best = optimize.minimize_scalar(held_out, bounds=(-6, 3))
    alpha, deviance = decimals(capsys.readouterr().out)
    assert alpha == pytest.approx(np.exp(best.x), rel=0.05)
    assert deviance == pytest.approx(best.fun, abs=0.001)


def test_flax_last_layer(run):
    pytest.importorskip("flax.nnx", exc_type=ImportError, reason="Flax lags the newest JAX")
    first, last, floor = decimals(run("flax_last_layer"))
    assert last - floor < (first - floor) / 4


def test_many_machines():
    with socket.create_server(("127.0.0.1", 0)) as unused:
        address = f"127.0.0.1:{unused.getsockname()[1]}"
    for output in outputs(*(start(1, "examples/many_machines.py", address, "2", i) for i in "01")):
        assert "Equal to one machine's fit: True" in output
