"""Generalized linear models in JAX: one fit, or thousands at once.

>>> jaxglm.fit([[0.0], [1.0]], [4, 12], "poisson").predict([[2.0]]).round(6)
array([36.])
"""

import importlib
from typing import TYPE_CHECKING, Any

from jaxglm._bootstrap import bootstrap
from jaxglm._descent import Descent
from jaxglm._families import Family, NegativeBinomial, Tweedie
from jaxglm._fit import fit
from jaxglm._links import Link
from jaxglm._nll import nll
from jaxglm._path import path
from jaxglm._path_result import Path
from jaxglm._penalties import ElasticNet, Firth
from jaxglm._replicates import Bootstrap
from jaxglm._result import Fit
from jaxglm._scoring import Fisher
from jaxglm._screen import Screen, screen
from jaxglm._status import FitWarning, Status

if TYPE_CHECKING:
    from jaxglm._model.batch import ModelBatch
    from jaxglm._model.glm import glm
    from jaxglm._model.model import Model
    from jaxglm._model.resamples import ModelBootstrap

# These need pandas, which is slow to import, so they are loaded on first use.
_LAZY = {
    "glm": "_model.glm",
    "Model": "_model.model",
    "ModelBatch": "_model.batch",
    "ModelBootstrap": "_model.resamples",
}

__all__ = [
    "Bootstrap",
    "Descent",
    "ElasticNet",
    "Family",
    "Firth",
    "Fisher",
    "Fit",
    "FitWarning",
    "Link",
    "Model",
    "ModelBatch",
    "ModelBootstrap",
    "NegativeBinomial",
    "Path",
    "Screen",
    "Status",
    "Tweedie",
    "bootstrap",
    "fit",
    "glm",
    "nll",
    "path",
    "screen",
]


def __getattr__(name: str) -> Any:
    if name == "sklearn":
        return importlib.import_module("jaxglm.sklearn")
    if name not in _LAZY:
        raise AttributeError(f"module 'jaxglm' has no attribute {name!r}")
    return getattr(importlib.import_module(f"jaxglm.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return __all__
