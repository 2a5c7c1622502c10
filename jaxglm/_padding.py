"""Growing small problems to a few standard sizes, since compiling costs far more than fitting."""

from typing import Any

import numpy as np

from jaxglm._batching import power_of_two
from jaxglm._data import Data
from jaxglm._problem import Estimate, Job

_SMALL = 2**17  # entries of X times fits


def padded(job: Job) -> Job:
    """Add absent rows, empty columns, and the defaults of the per-row arguments."""
    (n, q), problem = job.shape, job.problem
    small = n * q * (job.n_fits or 1) <= _SMALL and isinstance(job.X, np.ndarray)
    if not small or problem.resampler is not None:
        return job
    rows, columns = max(256, power_of_two(n)), max(8, power_of_two(q))

    def grown(values: Any, *size: int, dtype: Any = job.X.dtype) -> Any:
        if values is None:
            return None
        result = np.zeros(values.shape[: -len(size)] + size, dtype)
        result[tuple(map(slice, values.shape))] = values
        return result

    penalty = problem.penalty
    if problem.net is not None:
        penalty = problem.net._replace(factor=grown(problem.net.factor, columns - job.intercept))
    ones = np.ones(n)
    trials = ones if problem.likelihood.family.takes_trials else None
    defaults = Data(None, ones, ones, 0 * ones, trials)
    given = (default if x is None else x for x, default in zip(problem.data, defaults, strict=True))
    return job._replace(X=grown(job.X, rows, columns - job.intercept)).changed(
        data=Data(*(grown(values, rows) for values in given)),
        penalty=penalty,
        start=grown(problem.start, columns),
        omit=grown(problem.omit, columns, dtype=bool),
    )


def trimmed(estimate: Estimate, q: int) -> Estimate:
    """Without the empty columns."""
    names = ("coef", "se", "aliased", "diverged", "rays", "null", "step")
    vectors = {name: getattr(estimate, name)[..., :q] for name in names}
    root = None if estimate.root is None else estimate.root[..., :q, :q]
    return estimate._replace(root=root, **vectors)
