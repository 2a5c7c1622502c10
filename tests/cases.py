"""Reading the stored cases: fits made in R, and hard inputs with known answers."""

import json
from pathlib import Path

import formulaic
import numpy as np
import pandas as pd

import jaxglm

DATA = Path(__file__).parent / "data"


def _read(folder):
    return {path.stem: json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))}


REFERENCE = _read(DATA / "reference" / "cases")
HARD = _read(DATA / "hard")
UNPENALIZED = [
    name for name, case in REFERENCE.items() if not (case.get("penalty") or case.get("firth"))
]


def table(name):
    return pd.read_csv(DATA / "reference" / "data" / f"{name}.csv")


def family_and_link(case):
    family, link = case["family"], case["link"]
    if family == "tweedie":
        family = jaxglm.Tweedie(**case["family_args"])
    elif family == "negative_binomial":
        family = jaxglm.NegativeBinomial(**case["family_args"], method="ml")
    return {
        "family": family,
        "link": jaxglm.Link.power(**case["link_args"]) if link == "power" else link,
    }


def floats(values):
    """An array in which null is NaN."""
    return np.array(values, dtype=float)


def reference_arguments(case):
    """The keywords of `fit` for a reference case, with columns in the order of its answers."""
    data = table(case["data"])
    y, X = formulaic.model_matrix(case["formula"], data)
    X = X[case["expect"]["names"]]
    intercept = "Intercept" in X.columns
    per_row = {
        k: data.loc[X.index, case[k]].to_numpy() for k in ("weights", "offset", "trials") if case[k]
    }
    return {
        "X": X.to_numpy(float)[:, int(intercept) :],
        "y": y.to_numpy(float)[:, 0],
        "intercept": intercept,
        **family_and_link(case),
        **per_row,
    } | penalty(case)


def penalty(case):
    if case.get("penalty"):
        return {"penalty": jaxglm.ElasticNet(**case["penalty"])}
    return {"penalty": jaxglm.Firth()} if case.get("firth") else {}


def hard_arguments(case):
    arrays = {
        k: floats(case[k]) for k in ("X", "y", "weights", "offset", "trials") if case[k] is not None
    }
    return arrays | family_and_link(case)
