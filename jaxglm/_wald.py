"""Tail probabilities of Wald statistics, for NumPy and JAX arrays alike."""

import math
from typing import Any

import jax
import numpy as np

from jaxglm._precision import libraries

_SERIES_TERMS = 50
_FRACTION_TERMS = 20


def log_pvalue(statistic: Any, df: Any) -> Any:
    """The log of the two-sided p-value: normal if `df` is None or infinite, else Student's t."""
    with np.errstate(all="ignore"):
        return (_compiled if isinstance(statistic, jax.Array) else _log_pvalue)(statistic, df)


def _log_pvalue(statistic: Any, df: Any) -> Any:
    xp, special = libraries(statistic)
    normal = special.log_ndtr(-abs(statistic)) + math.log(2)
    if df is None:
        return normal
    student = _log_student(abs(statistic), xp.where(xp.isinf(df), 1, df), xp, special)
    return xp.where(xp.isinf(df), normal, student)


_compiled = jax.jit(_log_pvalue)


def _log_student(t: Any, df: Any, xp: Any, special: Any) -> Any:
    """log P(|T| > t), which is log I_x(df / 2, 1 / 2) at x = df / (df + t^2).

    Library versions of I underflow, and JAX's loses digits as df grows. Both expansions here have
    only positive terms.
    """
    a, ratio = df / 2, t / xp.sqrt(df)
    large = xp.log(a) / 2 - 1 / (8 * a) + 1 / (192 * a**3) - 1 / (640 * a**5)
    gammas = xp.where(a > 30, large, special.gammaln(a + 0.5) - special.gammaln(a))
    log_beta = math.log(math.pi) / 2 - gammas
    far = (t > 3) | (ratio > 1)

    # Near zero, the power series of 1 - I.
    r = xp.where(far, 0, ratio)
    y, series = r**2 / (1 + r**2), xp.ones_like(r)
    for m in reversed(range(_SERIES_TERMS)):
        series = 1 + series * y * ((a + m + 0.5) / (m + 1.5))
    near = xp.log1p(-2 * r * series * xp.exp(-(a + 0.5) * xp.log1p(r**2) - log_beta))

    # In the tail, Gauss's continued fraction for 2F1(1/2, 1; a + 1; -z).
    r = xp.where(far, ratio, 1)
    z, fraction = r**-2, xp.ones_like(r)
    for m in reversed(range(_FRACTION_TERMS)):
        fraction = 1 + z * ((m + 1) * (a + m + 0.5) / (a + 2 * m + 1) / (a + 2 * m + 2)) / fraction
        fraction = 1 + z * ((m + 0.5) * (a + m) / (a + 2 * m) / (a + 2 * m + 1)) / fraction
    log_x = -xp.where(r > 1, 2 * xp.log(r) + xp.log1p(z), xp.log1p(xp.minimum(r, 1) ** 2))
    tail = a * log_x + xp.log1p(z) / 2 - xp.log(a * fraction) - log_beta
    return xp.where(far, tail, near)
