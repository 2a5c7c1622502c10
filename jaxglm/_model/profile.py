"""Profile-likelihood confidence intervals."""

import numpy as np
from scipy import special

from jaxglm._intervals import checked_level
from jaxglm._model.state import State, settled_deviance
from jaxglm._status import Status

_MAX_ROUNDS = 60
_FAR = 1e3  # a limit is infinite if the profile is still too low this many units out
_OFFSET_ENTRIES = 2**24


def profile_limits(state: State, level: float) -> np.ndarray:
    """(q, 2) Where the scaled profile deviance has risen by a chi-squared quantile."""
    fit = state.fit
    target = special.ndtri((1 + checked_level(level)) / 2)
    limits = np.full((len(fit.coef), 2), np.nan)
    if fit.status > Status.SEPARATED or not fit.dispersion > 0:
        return limits
    # Along a ray the deviance stays at its least, so a coefficient that follows one has no limit.
    endless = np.column_stack([(fit.rays < 0).any(axis=0), (fit.rays > 0).any(axis=0)])
    limits = np.where(endless, [-np.inf, np.inf], limits)
    ends = np.argwhere(~fit.aliased[:, None] & ~endless)
    for group in np.array_split(ends, 1 + len(ends) * len(state.y) // _OFFSET_ENTRIES):
        if len(group):
            column, side = group.T
            limits[column, side] = _search(state, column, 2.0 * side - 1, target)
    return limits


def _search(state: State, column: np.ndarray, sign: np.ndarray, target: float) -> np.ndarray:
    """Find all the limits together. Each round refits every one as a batch.

    The root of the rise in deviance is nearly linear in the coefficient, so secants converge fast.
    """
    fit, sample = state.fit, state.sample
    omit = np.arange(len(fit.coef)) == column[:, None]
    values = sample.predictor(sample.X, omit.astype(float))
    centre, se = fit.coef[column], fit.se[column]
    # A unit of distance is a standard error or, failing that, what moves the predictor by about 1.
    fallback = np.maximum(np.abs(centre) / 4, 1 / np.abs(values).max(axis=1))
    unit = sign * np.where(se > 0, se, fallback)
    # Along the line on which the others' estimates move with this one, each start is nearly right.
    with np.errstate(invalid="ignore", divide="ignore"):
        trend = np.nan_to_num(fit.cov[column] / se[:, None] ** 2)

    low, high = np.zeros(len(column)), np.full(len(column), np.inf)
    last, last_root = low.copy(), low.copy()
    distance, found = np.full(len(column), target), np.full(len(column), np.nan)
    searching = np.ones(len(column), bool)
    for _ in range(_MAX_ROUNDS):
        shift = np.where(searching, distance, last) * unit
        data = state.with_offset(values * (centre + shift)[:, None])
        refits = state.refit(
            data=data, omit=omit | fit.aliased, start=fit.coef + trend * shift[:, None]
        )
        # A refit with no valid means lies outside the interval.
        rise = np.nan_to_num(settled_deviance(refits) - fit.deviance, nan=np.inf, posinf=np.inf)
        root = np.sqrt(rise.clip(0) / fit.dispersion)
        inside = root < target
        low, high = np.where(inside, distance, low), np.where(inside, high, distance)
        with np.errstate(invalid="ignore", divide="ignore"):
            secant = distance + (target - root) * (distance - last) / (root - last_root)
        usable = np.isfinite(root + last_root) & (low <= secant) & (secant <= high)
        close = usable & (np.abs(root - target) < 1e-7)
        # The interval can also end at the edge of the valid means, before the threshold.
        pinched = (high - low < 1e-9 * high) & state.likelihood.has_edges
        endless = inside & (distance > _FAR)
        ended = searching & (close | pinched | endless)
        found[ended] = np.where(close, secant, np.where(endless, np.inf, low))[ended]
        searching &= ~ended
        if not searching.any():
            break
        fallback = np.where(np.isinf(high), np.inf, (low + high) / 2)
        proposal = np.minimum(np.where(usable, secant, fallback), 4 * np.maximum(low, distance))
        last, last_root = np.where(searching, distance, 0), root
        distance = np.where(searching, proposal, distance)
    return centre + found * unit
