"""P-values of chi-squared and F statistics, and their adjustment for many tests."""

from typing import Any, NamedTuple

import numpy as np
from scipy import special

_UNDERFLOW = 1e-280
_SERIES_TERMS = 60


class Tail(NamedTuple):
    statistic: Any
    pvalue: Any
    log_pvalue: Any


def tail_probability(chi_square: Any, df: Any, df_test: Any) -> Tail:
    """Of chi-squared, or of F if `df_test` is finite."""
    with np.errstate(all="ignore"):
        chi_square = np.where(np.asarray(df) > 0, np.maximum(chi_square, 0), np.nan)
        by_f = ~np.isinf(df_test)
        statistic = np.where(by_f, chi_square / df, chi_square)
        f_tail = special.fdtrc(df, np.where(by_f, df_test, 1), statistic)
        pvalue = np.where(by_f, f_tail, special.chdtrc(df, statistic))
        log = np.log(pvalue)
        if (far := (pvalue < _UNDERFLOW) & np.isfinite(chi_square)).any():
            log = np.where(far, _log_far_tail(chi_square / 2, df / 2, np.divide(df_test, 2)), log)
        return Tail(statistic[()], pvalue[()], log[()])


def _log_far_tail(x: Any, b: Any, a: Any) -> Any:
    """The log of I(a, b) at a / (a + x), which for infinite `a` is the upper gamma tail Q(b, x).

    Repeated integration by parts gives a series in 1 / x.
    """
    series = 1.0
    for m in reversed(range(_SERIES_TERMS)):
        series = 1 + series * (b - 1 - m) / x / (1 + (m + 1) / a)
    gamma = (b - 1) * np.log(x) - x - special.gammaln(b)
    beta = -a * np.log1p(x / a) - (b - 1) * np.log1p(a / x) - np.log(a) - special.betaln(a, b)
    return np.where(np.isinf(a), gamma, beta) + np.log(series)


def benjamini_hochberg(pvalue: np.ndarray) -> np.ndarray:
    """Adjusted p-values. A NaN is not counted among the tests, and stays NaN."""
    count = np.sum(~np.isnan(pvalue))
    descending = np.argsort(pvalue)[:count][::-1]
    adjusted = np.full(len(pvalue), np.nan)
    adjusted[descending] = np.minimum.accumulate(
        pvalue[descending] * count / np.arange(count, 0, -1)
    )
    return adjusted
