"""Generalized linear models in JAX: one fit, or thousands at once.

>>> jaxglm.fit([[0.0], [1.0]], [4, 12], "poisson").predict([[2.0]]).round(6)
array([36.])
"""

from jaxglm._families import Family, NegativeBinomial, Tweedie
from jaxglm._fit import fit
from jaxglm._links import Link
from jaxglm._result import Fit
from jaxglm._scoring import Fisher
from jaxglm._status import FitWarning, Status

__all__ = [
    "Family",
    "Fisher",
    "Fit",
    "FitWarning",
    "Link",
    "NegativeBinomial",
    "Status",
    "Tweedie",
    "fit",
]
