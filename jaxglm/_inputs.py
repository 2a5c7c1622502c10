"""Turning a caller's arguments into a problem, or into an error that names what is wrong."""

import warnings
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from jaxglm._arrays import canonical, enforce, held, matrix, numeric, per_row
from jaxglm._data import Data
from jaxglm._descent import Descent
from jaxglm._labels import check_columns, check_rows
from jaxglm._likelihood import Likelihood
from jaxglm._penalties import ElasticNet, Firth
from jaxglm._problem import Job, Problem
from jaxglm._scoring import Fisher
from jaxglm._status import FitWarning
from jaxglm._streamed import Source
from jaxglm._tree import is_sparse, is_traced

MAX_COEFFICIENTS = 8192  # a fit holds about a dozen q by q matrices, which is 7 GB at this size


def prepare(
    X: Any,
    data: Data,
    likelihood: Likelihood,
    intercept: bool,
    *,
    penalty: Any = None,
    solver: Any = None,
    start: Any = None,
    dtype: DTypeLike | None = None,
    batch: bool = False,
    candidate: Any = None,
) -> tuple[Job, bool]:
    """The job, and whether its results are to be JAX arrays even if it runs on the host.

    `batch` says that it will be fitted many times, though its arguments ask for one fit.
    """
    X = X if isinstance(X, Source) else matrix("X", X)
    if len(X.shape) != 2:
        hint = " For a single predictor, pass X[:, None]." if X.ndim == 1 else ""
        raise ValueError(f"`X` must have shape (n, p), not {X.shape}.{hint}")
    n, q = X.shape[0], X.shape[1] + intercept
    if n == 0:
        raise ValueError("`X` is empty: there are no rows to fit.")
    if q == 0:
        raise ValueError("`X` has no columns and intercept=False, so there is nothing to fit.")
    if data.y is None:
        raise ValueError("`y` is required.")
    check_trials(data, likelihood)
    data = Data(*(per_row(name, values, n) for name, values in data._asdict().items()))
    data = Data(*(x if x is None else x.T.tocsr() if is_sparse(x) else x.T for x in data))
    if start is not None:
        start = numeric("start", start)
        if start.ndim not in (1, 2) or start.shape[-1] != q:
            order = ", the intercept first" if intercept else ""
            raise ValueError(
                f"`start` must have shape ({q},) or (k, {q}){order}; got {start.shape}."
            )
    likelihood = numeric_leaves("family", likelihood)
    problem = Problem(data, likelihood, *_checked_method(solver, penalty, X.shape[1]), start)
    problem = _checked_pairing(problem._replace(candidate=candidate))
    job = Job(X, problem, _count(problem), bool(intercept))
    if q > MAX_COEFFICIENTS and problem.wants_covariance(q):
        raise ValueError(
            f"The model is too large: it has {q:,} coefficients, and the limit is "
            f"{MAX_COEFFICIENTS:,}. Use solver=jaxglm.Descent(), or an ElasticNet penalty."
        )

    dtype, returns_jax = _dtype(X, problem, dtype)
    if returns_jax and not all(map(_in_host_memory, jax.tree.leaves(job))):
        return job.in_jax(dtype), True
    if not all(type(x) is np.ndarray for x in jax.tree.leaves(job)):
        job = jax.tree.map(lambda x: x if is_sparse(x) else np.asarray(x), job)
    job = job._replace(X=canonical(X)) if is_sparse(X) else job
    check_values(job)
    return job._replace(X=held(job.X, dtype, batch or job.n_fits is not None)), returns_jax


def check_labels(X: Any, data: Data, likelihood: Likelihood, penalty: Any, **per_row: Any) -> None:
    """Arguments are paired by position, which their labels must not contradict."""
    check_rows(X=X, **data._asdict(), **per_row)
    parameters = vars(likelihood.family) | getattr(penalty, "__dict__", {})
    check_columns("X", X, factor=parameters.pop("factor", None))
    by_response = {name: x for name, x in data._asdict().items() if hasattr(x, "columns")}
    check_columns("y", data.y, **by_response, **parameters)


def check_trials(data: Data, likelihood: Likelihood) -> None:
    if data.trials is not None and not likelihood.family.takes_trials:
        raise ValueError(f"`trials` is for binomial data, not the {likelihood.family.name} family.")


def _checked_method(solver: Any, penalty: Any, p: int) -> tuple[Any, Any]:
    if not isinstance(solver, Fisher | Descent | None):
        raise TypeError(f"`solver` must be jaxglm.Fisher() or jaxglm.Descent(...), not {solver!r}.")
    if not isinstance(penalty, ElasticNet | Firth | None):
        raise TypeError(
            f"`penalty` must be jaxglm.ElasticNet(...) or jaxglm.Firth(), not {penalty!r}."
        )
    if isinstance(penalty, ElasticNet):
        penalty = numeric_leaves("penalty", penalty)
        if penalty.factor is not None and (shape := np.shape(penalty.factor)) != (p,):
            raise ValueError(f"`factor` must have shape ({p},), one per column, not {shape}.")
        if penalty.has_l1 and isinstance(solver, Descent):
            raise ValueError(
                "Descent cannot give the exact zeros of an L1 penalty. Use l1_ratio=0, or the "
                "default solver."
            )
    return solver or Fisher(), penalty


def _checked_pairing(problem: Problem) -> Problem:
    """Refuse what a penalty cannot be combined with, and settle how theta is estimated."""
    likelihood, family = problem.likelihood, problem.likelihood.family
    descent = isinstance(problem.solver, Descent)
    if problem.is_firth:
        if family.name not in ("binomial", "poisson"):
            raise ValueError(
                f"Firth() is for the binomial and Poisson families, not {family.name}."
            )
        if descent:
            raise ValueError(
                "Firth() needs leverages, which Descent lacks. Use the default solver."
            )
    if likelihood.estimates_theta and problem.net is not None:
        if vars(family)["method"] == "cox_reid":
            raise ValueError('Under ElasticNet, theta is estimated by method="ml" only.')
        return problem._replace(likelihood=likelihood._replace(family=family._replace(method="ml")))
    return problem


def numeric_leaves(name: str, record: Any) -> Any:
    """With lists of numbers as arrays."""

    def is_list(x: Any) -> bool:
        return isinstance(x, list | tuple) and len(x) > 0

    if isinstance(record, Likelihood):
        link = jax.tree.map(lambda x: numeric("link", x), record.link)
        return Likelihood(numeric_leaves(name, record.family), link)
    return jax.tree.map(lambda x: numeric(name, x), record, is_leaf=is_list)


def _count(problem: Problem) -> int | None:
    """The number of fits that the arguments ask for."""
    arrays = problem.data._asdict() | {"start": problem.start}
    counts = {name: x.shape[0] for name, x in arrays.items() if x is not None and x.ndim == 2}
    parameters = vars(problem.likelihood.family) | (
        vars(problem.penalty) if problem.penalty else {}
    )
    for name in sorted(parameters.keys() & {"theta", "power", "alpha", "l1_ratio"}):
        value = parameters[name]
        if np.ndim(value) > 1:
            raise ValueError(f"`{name}` must be a number or have shape (k,), not {value.shape}.")
        if np.ndim(value):
            counts[name] = len(value)
    if counts and problem.data.y.ndim == 1 and counts.keys() & parameters.keys():
        raise ValueError("A parameter has one value per response, but `y` has shape (n,).")
    if len(set(counts.values())) > 1:
        sizes = ", ".join(f"`{name}` has {size}" for name, size in counts.items())
        raise ValueError(f"The shapes disagree on the number of responses: {sizes}.")
    if 0 in counts.values():
        raise ValueError("`y` is empty: there are no responses to fit.")
    return next(iter(counts.values()), None)


def _dtype(X: Any, problem: Problem, requested: DTypeLike | None) -> tuple[np.dtype, bool]:
    """The dtype to fit in, and whether the results are JAX arrays."""
    if requested is not None and np.dtype(requested) not in (np.float32, np.float64):
        raise ValueError(f"`dtype` must be float32 or float64, not {np.dtype(requested)}.")
    floating = [
        x
        for x in jax.tree.leaves((X, problem.data, problem.candidate))
        if x.dtype.kind not in "biu"
    ]
    if not (is_traced((X, problem)) or any(isinstance(x, jax.Array) for x in floating)):
        return np.dtype(requested or np.float64), False
    wide = not floating or any(x.dtype.itemsize >= 8 for x in floating)
    return working_dtype(
        requested or (np.float64 if wide else np.float32), None if requested else X
    ), True


def working_dtype(wanted: DTypeLike, X: Any) -> np.dtype:
    """What JAX's settings leave of a dtype."""
    dtype = jax.dtypes.canonicalize_dtype(wanted)
    if dtype != wanted and (X is None or X.dtype == np.float64):
        warnings.warn(
            "Fitting in float32, which narrows the float64 `X`, because another argument is a JAX "
            "array and jax_enable_x64 is off. Pass only NumPy arrays, turn on x64, or convert X.",
            FitWarning,
            stacklevel=5,
        )
    return dtype


def _in_host_memory(x: Any) -> bool:
    if not isinstance(x, jax.Array):
        return True
    return not is_traced(x) and [device.platform for device in x.devices()] == ["cpu"]


def check_values(job: Job) -> None:
    """Raise for invalid data in a single fit, or in what the fits of a batch share."""
    X, problem = job.X, job.problem
    data, present = problem.data, problem.data.present_in_any()
    if problem.start is not None and not np.isfinite(problem.start).all():
        raise ValueError("`start` must be finite, not NaN or infinite.")
    if not present.any():
        raise ValueError("There are no rows to fit: every row has zero weight or zero trials.")
    with np.errstate(over="ignore", invalid="ignore"):
        unchecked = X.dtype.kind == "f" and not isinstance(X, Source)
        suspect = unchecked and not np.isfinite((X.data if is_sparse(X) else X).sum())
        # A row's sum may also overflow, so each suspect is looked at.
        suspects = ~np.isfinite(np.ravel(X.sum(axis=1))) & present if suspect else []
    for row in np.flatnonzero(suspects):
        values = numeric("X", X[[row]])[0]
        if not (finite := np.isfinite(values)).all():
            raise ValueError(
                f"`X` must be finite, not NaN or infinite, but row {row}, column {finite.argmin()} "
                f"is {values[finite.argmin()]}. Drop the row, or give it zero weight."
            )
    if job.n_fits is not None:
        shared = Data(*(x if x is not None and x.ndim == 1 else None for x in data))
        # Counts cannot be judged without their trials.
        data = shared._replace(y=None) if shared.trials is not data.trials else shared
    for rule in data.rules(problem.likelihood.family):
        values, subject = getattr(data, rule.argument), f"`{rule.argument}`"
        enforce(f"{subject} {rule.text}", rule.holds | ~present, values, range(X.shape[0]))
