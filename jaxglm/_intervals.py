"""Bootstrap confidence limits, for NumPy and JAX arrays alike.

No replicate is dropped. An infinite one ranks as such, and one that is NaN is put wherever it
widens the interval most, so that a limit it could move without bound is infinite.
"""

from typing import Any

import numpy as np

from jaxglm._precision import libraries

METHODS = ("bca", "percentile", "basic", "studentized")


def checked_level(level: float) -> float:
    if not 0 < level < 1:
        raise ValueError(f"`level` must be between 0 and 1, such as 0.95, not {level}.")
    return level


def standard_deviation(replicates: Any) -> Any:
    """Over the second-last axis: NaN if a replicate failed, and else infinite if one diverged."""
    xp, _ = libraries(replicates)
    spread = xp.where(xp.isinf(replicates), 0, replicates).std(axis=-2, ddof=1)
    return xp.where(xp.isinf(replicates).any(axis=-2), spread + np.inf, spread)


def limits(
    method: str,
    level: float,
    estimate: Any,
    replicates: Any,
    acceleration: Any = None,
    errors: tuple[Any, Any] | None = None,
) -> Any:
    """`(..., q, 2)` from `(..., q)` estimates and their `(..., B, q)` replicates.

    `errors` are the standard errors of each, for the studentized method.
    """
    xp, special = libraries(replicates)
    tail = xp.full_like(estimate, (1 - checked_level(level)) / 2)
    low, high, centre = tail, 1 - tail, estimate[..., None, :]
    with np.errstate(all="ignore"):
        if method == "bca":
            below, unknown = (
                _share_below(replicates - centre),
                xp.isnan(replicates).mean(axis=-2, dtype=replicates.dtype),
            )

            def corrected(probability: Any, below: Any) -> Any:
                bias = special.ndtri(below)
                z = bias + special.ndtri(probability)
                return special.ndtr(bias + z / xp.maximum(1 - acceleration * z, 0))

            low, high = corrected(low, below), corrected(high, xp.minimum(below + unknown, 1))
        if method == "studentized":
            assert errors is not None
            replicates = xp.where(
                xp.isinf(replicates), replicates, (replicates - centre) / errors[1]
            )
        lower, upper = _quantile(replicates, low, -np.inf), _quantile(replicates, high, np.inf)
        if method == "basic":
            lower, upper = 2 * estimate - upper, 2 * estimate - lower
        if errors is not None and method == "studentized":
            lower, upper = estimate - upper * errors[0], estimate - lower * errors[0]
    return xp.where(xp.isfinite(estimate)[..., None], xp.stack([lower, upper], axis=-1), np.nan)


def _share_below(errors: Any) -> Any:
    """Over the second-last axis, the share that is negative, with half of the ties.

    With discrete data many resamples have the original estimate, but only to rounding.
    """
    xp, _ = libraries(errors)
    spread = xp.where(xp.isfinite(errors), abs(errors), np.nan)
    # A quantile, which a few wild replicates do not move.
    usual = _quantile(spread, xp.full_like(errors[..., 0, :], 0.75), 0)[..., None, :]
    tied = spread <= xp.finfo(errors.dtype).eps ** (1 / 3) * usual
    return xp.where(tied, 0.5, errors < 0).astype(errors.dtype).mean(axis=-2)


def _quantile(values: Any, probability: Any, unknown: float) -> Any:
    """NumPy's default quantile over the second-last axis, but with infinities ranked."""
    xp, _ = libraries(values)
    ordered, last = (
        xp.sort(xp.where(xp.isnan(values), unknown, values), axis=-2),
        values.shape[-2] - 1,
    )
    rank = xp.nan_to_num(probability) * last
    floor = xp.floor(rank)
    a, b = (
        xp.take_along_axis(ordered, xp.minimum(at, last).astype(int)[..., None, :], axis=-2)[
            ..., 0, :
        ]
        for at in (floor, xp.ceil(rank))
    )
    between = xp.where(xp.isinf(a) | xp.isinf(b), a + b, a + (rank - floor) * (b - a))
    return xp.where(xp.isnan(probability), np.nan, between)
