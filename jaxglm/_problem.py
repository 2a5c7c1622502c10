"""What goes into one fit, and what comes out of it."""

from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxglm._data import Data
from jaxglm._likelihood import Likelihood
from jaxglm._objective import Summary
from jaxglm._precision import dot, tolerances
from jaxglm._resampling import Resampler
from jaxglm._scoring import Fisher
from jaxglm._status import Status
from jaxglm._tree import Record, cast, static


class Problem(NamedTuple):
    """All that may differ between the fits of a batch. There, such leaves gain a first axis."""

    data: Data
    likelihood: Likelihood
    solver: Fisher
    start: Any = None  # (q,)
    omit: Any = None  # (q,) marks columns to leave out, for submodels of one X
    root: Any = None  # (q, q) of the inverse curvature near the start, if that is known
    resampler: Resampler | None = None
    resample: Any = None  # () which of its resamples to fit

    def drawn(self, dtype: DTypeLike) -> "Problem":
        """In one dtype, and with the data of its resample if it is one."""
        problem = cast(self, dtype)
        data = jax.tree.map(lambda x: x.astype(dtype), problem.data)
        if problem.resampler is not None:
            data = problem.resampler.resample(data, problem.likelihood, problem.resample)
        return problem._replace(data=data)

    def tol(self, like: Array) -> float:
        return self.solver.tol or tolerances(like.dtype).step

    @property
    def axes(self) -> "Problem":
        """The `in_axes` that map over the fits of a batch."""

        def beyond(ndim: int, tree: Any) -> Any:
            return jax.tree.map(lambda leaf: 0 if np.ndim(leaf) > ndim else None, tree)

        return beyond(1, self)._replace(
            likelihood=beyond(0, self.likelihood), root=None, resample=beyond(0, self.resample)
        )

    def take(self, at: Any) -> "Problem":
        """Some fits of a batch, with what they share."""
        return jax.tree.map(lambda x, axis: x if axis is None else x[at], self, self.axes)


class Job(Record):
    """One call's work, checked and ready. Its arrays are all NumPy's, or all JAX's."""

    X: Any
    problem: Problem
    n_fits: int | None = static()  # None for a single fit
    intercept: bool = static()

    @property
    def on_host(self) -> bool:
        return not isinstance(self.problem.data.y, jax.Array)

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of rows and of coefficients."""
        return self.X.shape[0], self.X.shape[1] + self.intercept

    def changed(self, **changes: Any) -> "Job":
        return self._replace(problem=self.problem._replace(**changes))

    def in_jax(self, dtype: DTypeLike) -> "Job":
        data = jax.tree.map(lambda x: jnp.asarray(x, dtype), self.problem.data)
        return cast(self._replace(X=jnp.asarray(self.X, dtype)).changed(data=data), dtype)


class Settings(NamedTuple):
    """The choices that a fit is compiled for."""

    intercept: bool
    basis: Literal["plain", "centred", "orthonormal"]  # of the first pass
    warm_up: bool = False  # whether its early sweeps are in float32
    chunk: int = 0  # rows per piece of a sweep
    lanes: int = 1  # fits per block
    lean: bool = False  # whether to leave out the q by q results


class Estimate(NamedTuple):
    """One fit's results, in the units of the caller's X."""

    coef: Array
    se: Array
    root: Array | None
    deviance: Array
    dispersion: Array
    theta: Array | None
    df_resid: Array
    n_iter: Array
    status: Array
    aliased: Array
    diverged: Array
    confounded: Array  # coefficients whose meaning has changed with the aliasing in this fit alone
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
    confounded: Array,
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
        confounded=confounded,
        step=step / scale,
    )
