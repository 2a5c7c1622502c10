"""Tail probabilities of Wald statistics, for NumPy and JAX arrays alike."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.special
import numpy as np

_FRACTION_TERMS = 40


def log_pvalue(statistic: Any, df: Any) -> Any:
    """The log of the two-sided p-value: normal if `df` is None or infinite, else Student's t."""
    xp, special = _libraries(statistic)
    normal = special.log_ndtr(-abs(statistic)) + math.log(2)
    if df is None:
        return normal
    with np.errstate(all="ignore"):
        student = _log_student(abs(statistic), xp.where(xp.isinf(df), 1, df), xp, special)
    return xp.where(xp.isinf(df), normal, student)


def _libraries(like: Any) -> tuple[Any, Any]:
    if isinstance(like, jax.Array):
        return jnp, jax.scipy.special
    import scipy.special  # noqa: PLC0415  (slow to import, and most fits never need it)

    return np, scipy.special


def _log_student(t: Any, df: Any, xp: Any, special: Any) -> Any:
    """log P(|T| > t), which is log I_x(df / 2, 1 / 2) at x = df / (df + t^2)."""
    a, ratio = df / 2, t / xp.sqrt(df)
    odds = ratio**2
    far = t > 3
    near = xp.log1p(-special.betainc(0.5, a, xp.where(far, 0.5, odds / (1 + odds))))
    # In the tail, where that cancels and then underflows, Gauss's continued fraction for
    # 2F1(1/2, 1; a + 1; -1 / odds) has only positive terms and converges fast for any df.
    z = 1 / xp.where(far, odds, 1)
    fraction = xp.ones_like(z)
    for m in range(_FRACTION_TERMS // 2 - 1, -1, -1):
        fraction = 1 + z * (m + 1) * (a + m + 0.5) / ((a + 2 * m + 1) * (a + 2 * m + 2)) / fraction
        fraction = 1 + z * (m + 0.5) * (a + m) / ((a + 2 * m) * (a + 2 * m + 1)) / fraction
    log_x = -xp.where(ratio > 1, 2 * xp.log(xp.where(far, ratio, 1)) + xp.log1p(z), xp.log1p(odds))
    tail = a * log_x + xp.log1p(z) / 2 - xp.log(a * fraction) - special.betaln(a, 0.5)
    return xp.where(far, tail, near)
