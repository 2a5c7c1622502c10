"""Choosing how a job is to be fitted, from its shape and its kind."""

from typing import Literal

import numpy as np

from jaxglm._batching import blocking
from jaxglm._descent import Descent
from jaxglm._devices import is_sharded
from jaxglm._objective import Form
from jaxglm._problem import Job, Settings

_WARM_UP = 2**18  # rows times fits, from which float32 sweeps repay compiling a second loop
_WARM_UP_TRACED = 2**15  # the same in a caller's program, which is compiled to be run many times
_LARGE = 2**24  # multiplications in one curvature
_TYPICAL_RESAMPLES = 2048


def settings_for(job: Job) -> Settings:
    (n, q), problem, wide = job.shape, job.problem, job.X.dtype == np.float64
    resampling = problem.resampler is not None
    # A resample's result must not depend on how many others there are.
    count = _TYPICAL_RESAMPLES if resampling else job.n_fits or 1
    basis: Literal["plain", "centred", "orthonormal"] = "orthonormal"
    descent = isinstance(problem.solver, Descent)
    covariance = problem.wants_covariance(q)
    if problem.omit is not None:
        basis = "plain"
    elif problem.net is not None or not covariance:
        basis = "centred"  # a penalty is on the columns as they are
    elif job.n_fits is None and job.intercept and wide and not descent:
        basis = "centred"  # enough for most single fits, and the second pass takes the others
    lanes, chunk = blocking(n, q, count, problem.takes_turns)
    repaid = n * count >= (_WARM_UP if job.on_host else _WARM_UP_TRACED)
    warm_up = job.n_fits is not None and wide and repaid and not descent
    large = job.n_fits is None and n * q * q >= _LARGE and wide and not descent
    form: Form = "root"
    if problem.net is not None and not descent and (problem.net.has_l1 or not covariance):
        form = "matrix" if covariance and q <= max(n // 4, 64) else "operator"
    large &= form != "operator"
    if sharded := not job.on_host and is_sharded(job):
        # Pieces of an axis that is split between devices would have to be gathered.
        lanes, chunk, large = lanes if resampling else count, 0, False
    return Settings(
        intercept=job.intercept,
        basis=basis,
        warm_up=warm_up,
        large=large,
        # It sends a few more fits to the second pass, which a small host job may never compile.
        by_slope=warm_up or large or (covariance and not job.on_host and not descent),
        chunk=chunk,
        lanes=lanes,
        lean=resampling or problem.candidate is not None,
        covariance=covariance,
        form=form,
        sharded=sharded,
    )
