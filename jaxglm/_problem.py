"""What goes into one fit, and what comes out of it."""

from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxglm._data import Data
from jaxglm._likelihood import Likelihood
from jaxglm._objective import Summary
from jaxglm._precision import dot, tolerances
from jaxglm._scoring import Fisher
from jaxglm._status import Status


class Problem(NamedTuple):
    """All that may differ between the fits of a batch. There, such leaves gain a first axis."""

    data: Data
    likelihood: Likelihood
    start: Any = None  # (q,)
    omit: Any = None  # (q,) marks columns to leave out, for submodels of one X


class Settings(NamedTuple):
    """The choices that a fit is compiled for."""

    intercept: bool
    solver: Fisher
    basis: Literal["plain", "centred", "orthonormal"]  # of the first pass
    warm_up: bool = False  # whether its early sweeps are in float32
    chunk: int = 0  # rows per piece of a sweep

    def tol(self, like: Array) -> float:
        return self.solver.tol or tolerances(like.dtype).step


class Estimate(NamedTuple):
    """One fit's results, in the units of the caller's X."""

    coef: Array
    se: Array
    root: Array
    deviance: Array
    dispersion: Array
    theta: Array | None
    df_resid: Array
    n_iter: Array
    status: Array
    aliased: Array
    diverged: Array
    step: Array  # the step still proposed at the end, which is the evidence for separation


def report(
    *,
    likelihood: Likelihood,
    summary: Summary,
    coef: Array,
    step: Array,
    root: Array,
    scale: Array,
    theta: Array | None,
    nobs: Array,
    n_iter: Array,
    status: Array,
    aliased: Array,
    diverged: Array,
) -> Estimate:
    """Leave the solver's scaled columns, and blank out what the status does not support."""
    df_resid = nobs - (~aliased).sum().astype(nobs.dtype)
    dispersion = jnp.ones_like(nobs)
    if likelihood.family.has_dispersion:
        dispersion = jnp.where(df_resid > 0, summary.pearson / df_resid, jnp.nan)
    wald = ~aliased & ~diverged & ((status == Status.CONVERGED) | (status == Status.SEPARATED))
    variances = dot(root**2, jnp.ones_like(scale)) * dispersion
    se = jnp.where(wald, jnp.sqrt(variances) / scale, jnp.nan)
    valid = status != Status.INVALID_INPUT

    def if_valid(value: Array) -> Array:
        return jnp.where(valid, value, jnp.nan)

    return Estimate(
        coef=if_valid(jnp.where(aliased, 0, coef / scale)),
        se=se,
        root=root / scale[:, None],
        deviance=if_valid(summary.deviance),
        dispersion=if_valid(dispersion),
        theta=None if theta is None else if_valid(theta),
        df_resid=if_valid(df_resid),
        n_iter=n_iter,
        status=status.astype(jnp.int32),
        aliased=aliased & valid,
        diverged=diverged,
        step=step / scale,
    )
