"""Generalized linear models in JAX: one fit, or thousands at once.

>>> jaxglm.fit([[0.0], [1.0]], [4, 12], "poisson").predict([[2.0]]).round(6)
array([36.])
"""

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

# These need pandas or scikit-learn, which are slow to import.
lazy import jaxglm.sklearn as sklearn  # noqa: F401
lazy from jaxglm._model.batch import ModelBatch
lazy from jaxglm._model.glm import glm
lazy from jaxglm._model.model import Model
lazy from jaxglm._model.resamples import ModelBootstrap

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


def __dir__() -> list[str]:
    return __all__
