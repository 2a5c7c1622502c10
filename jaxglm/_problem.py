"""What goes into one fit, and what comes out of it."""

import contextlib
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxglm._data import Data, Rows, dosages
from jaxglm._descent import Descent
from jaxglm._design import Design
from jaxglm._firth import Leverages
from jaxglm._likelihood import Likelihood
from jaxglm._objective import Form, Objective, Summary
from jaxglm._penalties import ElasticNet, Firth, Shrinkage
from jaxglm._precision import dot, host_scope, standard_promotion
from jaxglm._resampling import Resampler
from jaxglm._scoring import Fisher
from jaxglm._status import Status
from jaxglm._streamed import Source, Strided
from jaxglm._theta import Search, uses_cox_reid
from jaxglm._tree import Record, cast, is_sparse, static

_WIDEST_PENALIZED = 2048  # columns, up to which a penalized fit's information is formed


class Problem(NamedTuple):
    """All that may differ between the fits of a batch. There, such leaves gain a first axis."""

    data: Data
    likelihood: Likelihood
    solver: Fisher | Descent
    penalty: ElasticNet | Firth | None = None
    start: Any = None  # (q,)
    omit: Any = None  # (q,) marks columns to leave out, for submodels of one X
    root: Any = None  # (q, q) of the inverse curvature near the start, if that is known
    resampler: Resampler | None = None
    resample: Any = None  # () which of its resamples to fit
    candidate: Any = None  # (n,) a last column of X that is this fit's own

    def drawn(self, dtype: DTypeLike) -> Problem:
        """In one dtype, and with the data of its resample if it is one."""
        problem = cast(self, dtype)
        data = jax.tree.map(lambda x: x.astype(dtype), self.data)
        candidate = None if self.candidate is None else dosages(self.candidate, dtype)
        if problem.resampler is not None:
            data = problem.resampler.resample(data, problem.likelihood, problem.resample)
        return problem._replace(data=data, candidate=candidate)

    def shrinkage(
        self, design: Design, rows: Rows, scale: Array, intercept: bool
    ) -> Shrinkage | None:
        return self.net.shrinkage(design, rows, scale, intercept) if self.net else None

    def search(self, objective: Objective, nobs: Array) -> Search | Leverages | None:
        """What is to be fitted in turns with the coefficients."""
        if self.likelihood.estimates_theta:
            df_resid = nobs - (~objective.pinned).sum()
            return Search.from_poisson(nobs, uses_cox_reid(self.likelihood, df_resid))
        return Leverages.equal(objective) if self.is_firth else None

    @property
    def net(self) -> ElasticNet | None:
        return self.penalty if isinstance(self.penalty, ElasticNet) else None

    @property
    def is_firth(self) -> bool:
        return isinstance(self.penalty, Firth)

    @property
    def takes_turns(self) -> bool:
        return self.likelihood.estimates_theta or self.is_firth

    def wants_covariance(self, q: int) -> bool:
        return self.solver.wants_covariance(q) and (self.net is None or q <= _WIDEST_PENALIZED)

    @property
    def axes(self) -> Problem:
        """The `in_axes` that map over the fits of a batch."""

        def beyond(ndim: int, tree: Any) -> Any:
            return jax.tree.map(lambda leaf: 0 if np.ndim(leaf) > ndim else None, tree)

        penalty = beyond(0, self.net)._replace(factor=None) if self.net else self.penalty
        return beyond(1, self)._replace(
            penalty=penalty,
            likelihood=beyond(0, self.likelihood),
            root=None,
            resample=beyond(0, self.resample),
        )

    def take(self, at: Any) -> Problem:
        """Some fits of a batch, with what they share."""
        return jax.tree.map(lambda x, axis: x if axis is None else rows_of(x, at), self, self.axes)


def rows_of(values: Any, at: Any) -> Any:
    if isinstance(at, np.ndarray) and at.ndim and (np.diff(at) == 1).all():
        at = slice(at[0], at[-1] + 1)  # which is cheaper to copy
    return values[at].toarray() if is_sparse(values) else values[at]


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
        return self.X.shape[0], self.X.shape[1] + self.intercept + (
            self.problem.candidate is not None
        )

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """The JAX settings under which to compute with this job's arrays."""
        with host_scope() if self.on_host else standard_promotion():
            yield

    def changed(self, **changes: Any) -> Job:
        return self._replace(problem=self.problem._replace(**changes))

    def in_jax(self, dtype: DTypeLike) -> Job:
        X = self.X.array() if isinstance(self.X, Strided) else self.X
        if isinstance(X, Source) or any(
            map(is_sparse, (X, *self.problem.data, self.problem.candidate))
        ):
            raise ValueError("SciPy sparse data cannot be mixed with traced or device arrays.")
        data = jax.tree.map(lambda x: jnp.asarray(x, dtype), self.problem.data)
        return cast(self._replace(X=jnp.asarray(X, dtype)).changed(data=data), dtype)


class Settings(NamedTuple):
    """The choices that a fit is compiled for."""

    intercept: bool
    basis: Literal["plain", "centred", "orthonormal"]  # of the first pass
    warm_up: bool = False  # whether its early sweeps are in float32
    large: bool = False  # whether it is one fit, whose curvature is dear enough to use sparingly
    by_slope: bool = False  # whether steps on a convex loss may be judged without its value
    chunk: int = 0  # rows per piece of a sweep
    lanes: int = 1  # fits per block
    lean: bool = False  # whether only the coefficients and their standard errors are wanted
    covariance: bool = True  # whether q by q matrices may be formed
    form: Form = "root"
    sharded: bool = False  # whether the caller has split the data between devices
    mesh: Mesh | None = None  # the devices that each take a share of a block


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
    rays: Any  # (2, q) in which a separated fit diverges
    null: Array  # (q,) a random direction that the aliasing in this fit alone leaves undetermined
    step: Array  # the step still proposed at the end, which is the evidence for separation


class Spread(NamedTuple):
    df_resid: Array
    dispersion: Array
    se: Array


def spread_of(
    likelihood: Likelihood,
    pearson: Array,
    nobs: Array,
    root: Array | None,
    pinned: Array,
    shrinkage: Shrinkage | None,
) -> Spread:
    """Where a result does not exist, this gives a finite stand-in, for the sake of derivatives."""
    ones = jnp.ones(pinned.shape, nobs.dtype)
    variances = ones if root is None else dot(root**2, ones)
    used = jnp.where(pinned, 0, ones)
    if shrinkage is not None and root is not None:  # the trace of the hat matrix
        used = jnp.where((variances > 0) | ~shrinkage.penalized, used - shrinkage.l2 * variances, 0)
    df_resid = nobs - used.sum()
    if shrinkage is not None and root is None:
        df_resid = jnp.where((shrinkage.l2 * used).any(), jnp.nan, df_resid)
    dispersion = jnp.ones_like(nobs)
    if likelihood.family.has_dispersion:
        dispersion = pearson / jnp.where(df_resid > 0, df_resid, 1)
    variances *= dispersion
    return Spread(
        df_resid, dispersion, jnp.sqrt(jnp.where(variances > 0, variances, 1)) * (variances > 0)
    )


class Outcome(NamedTuple):
    """Where a pass has left one fit, in terms of the columns X / scale."""

    coef: Array
    step: Array
    root: Array | None
    summary: Summary
    theta: Array | None
    n_iter: Array
    status: Array
    pinned: Array  # columns left out
    diverged: Array
    rays: Array
    null: Array

    def report(self, objective: Objective, scale: Array, nobs: Array) -> Estimate:
        """Return to the caller's units, and blank out what the status does not support."""
        likelihood, shrinkage, status = objective.likelihood, objective.shrinkage, self.status
        unused = self.pinned if shrinkage is None else self.pinned | shrinkage.zeroed(self.coef)
        spread = spread_of(likelihood, self.summary.pearson, nobs, self.root, unused, shrinkage)
        valid = status != Status.INVALID_INPUT
        known = (spread.df_resid > 0) | (not likelihood.family.has_dispersion)
        wald = (status == Status.CONVERGED) | (status == Status.SEPARATED)
        wald &= (
            ~self.pinned & ~self.diverged & known & (self.root is not None and shrinkage is None)
        )

        def if_valid(value: Array) -> Array:
            return jnp.where(valid, value, jnp.nan)

        return Estimate(
            coef=if_valid(jnp.where(self.pinned, 0, self.coef / scale)),
            se=jnp.where(wald, spread.se / scale, jnp.nan),
            root=None if self.root is None else self.root / scale[:, None],
            deviance=if_valid(self.summary.deviance),
            dispersion=jnp.where(valid & known, spread.dispersion, jnp.nan),
            theta=None if self.theta is None else if_valid(self.theta),
            df_resid=if_valid(spread.df_resid),
            n_iter=self.n_iter,
            status=status.astype(jnp.int32),
            aliased=self.pinned & valid & (shrinkage is None or ~shrinkage.penalized),
            diverged=self.diverged,
            rays=self.rays / scale,
            null=self.null / scale,
            step=self.step / scale,
        )
