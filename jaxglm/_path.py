"""`path`: elastic net fits along a sequence of penalties, with cross-validation."""

import functools
import operator
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxglm._arrays import label_codes, matrix, numeric
from jaxglm._basis import Basis
from jaxglm._batching import map_blocks
from jaxglm._calculus import flattening
from jaxglm._continuation import Continuation, Point, penalized, thresholds
from jaxglm._control import cond
from jaxglm._data import Data
from jaxglm._devices import automatic
from jaxglm._engine import solve
from jaxglm._families import Family
from jaxglm._inputs import check_labels, prepare
from jaxglm._lanes import any_lane
from jaxglm._likelihood import Likelihood
from jaxglm._links import Link
from jaxglm._path_result import Path, describe_path
from jaxglm._penalties import ElasticNet
from jaxglm._precision import tolerances
from jaxglm._problem import Job, Problem
from jaxglm._programs import basis_of
from jaxglm._random import key_words
from jaxglm._scoring import Fisher
from jaxglm._settings import settings_for
from jaxglm._status import FitWarning, Status
from jaxglm._tree import is_sparse, is_traced


def path(
    X: Any,
    y: Any,
    family: str | Family,
    *,
    l1_ratio: Any = 1.0,
    alphas: Any = None,
    folds: Any = None,
    key: Any = 0,
    n_alphas: int = 100,
    standardize: bool = False,
    factor: Any = None,
    link: str | Link | None = None,
    intercept: bool = True,
    weights: Any = None,
    freq_weights: Any = None,
    offset: Any = None,
    trials: Any = None,
    solver: Fisher | None = None,
    dtype: DTypeLike | None = None,
) -> Path:
    """Fit `ElasticNet(alpha, l1_ratio, standardize, factor)` to one response, for many alphas.

    Args:
        alphas: `(n_alphas,)` in any order. By default they fall geometrically from the smallest
            that zeroes every penalized coefficient, to 1e-4 of it, or 1e-2 if p exceeds n. No
            alpha does that for ridge, which starts where `l1_ratio=0.001` would.
        folds: for cross-validation, a number of random folds, or `(n,)` labels of your own.
        key: a JAX key or an int, which draws the random folds.
        n_alphas: how many to fit, if `alphas` is not given.

    The other arguments are those of `fit` and of `ElasticNet`.

    >>> X, y = crabs[["width", "weight"]].to_numpy(), crabs.has_satellite.to_numpy()
    >>> result = jaxglm.path(X, y, "binomial", folds=5, standardize=True)
    >>> result.coef.shape, result.coef[0, 1:], bool(result.best_alpha < result.one_se_alpha)
    ((100, 3), array([0., 0.]), True)
    """
    if not isinstance(solver, Fisher | None):
        raise TypeError(f"A path needs the default solver, or jaxglm.Fisher(...), not {solver!r}.")
    if isinstance(factor, dict):
        raise TypeError("`factor` must have one number per column. Only `glm` takes names.")
    if np.ndim(l1_ratio):
        raise ValueError(f"`l1_ratio` must be a number, not of shape {np.shape(l1_ratio)}.")
    alphas = _checked_alphas(alphas, n_alphas)
    data, likelihood = Data(y, weights, freq_weights, offset, trials), Likelihood.of(family, link)
    net = ElasticNet(1.0, l1_ratio, standardize, factor)
    check_labels(X, data, likelihood, net, folds=folds)
    X = matrix("X", X)
    job, to_jax = prepare(
        X,
        data,
        likelihood,
        intercept,
        penalty=net if alphas is None else net._replace(alpha=alphas[0]),
        solver=solver,
        dtype=dtype,
        batch=True,
    )
    if job.n_fits is not None:
        raise ValueError("A path is for one response: `y` and the weights must have shape (n,).")
    with job.scope():
        held_out = _folds(folds, key, job)
        if job.on_host:
            X = X.tocsc() if is_sparse(X) else np.asarray(X)
            result = _on_host(job, X, alphas, n_alphas, held_out)
        else:
            result = _traced(job, alphas, held_out, n_alphas)
    if not is_traced(result) and (trouble := describe_path(result)):
        warnings.warn("\n".join(trouble), FitWarning, stacklevel=2)
    return jax.device_put(result) if to_jax and job.on_host else result


def _checked_alphas(alphas: Any, n_alphas: int) -> Any:
    if alphas is None:
        if operator.index(n_alphas) < 1:
            raise ValueError(f"`n_alphas` must be at least 1, not {n_alphas}.")
        return None
    alphas = numeric("alphas", alphas)
    if alphas.ndim != 1 or not len(alphas):
        raise ValueError(f"`alphas` must have shape (n_alphas,), not {alphas.shape}.")
    return ElasticNet(alphas if is_traced(alphas) else np.asarray(alphas, float), 1).alpha


def _folds(folds: Any, key: Any, job: Job) -> Any:
    """(1 + folds, n) The rows that each fit leaves out: none for the first."""
    n, present = job.shape[0], job.problem.data.present
    if folds is None:
        return np.zeros((1, n), bool)
    if is_traced(folds) or (job.on_host and is_traced(key)):
        raise ValueError("`folds` cannot be traced, nor can `key` unless the data are.")
    if np.ndim(folds):
        codes = label_codes("folds", folds, n, present)
        count = int(codes.max()) + 1
    else:
        if not isinstance(count := np.asarray(folds).item(), int):
            raise TypeError(
                f"`folds` must be a whole number or a label for each row, not {folds!r}."
            )
        draws = jax.random.bits(jax.random.wrap_key_data(key_words(key), impl="threefry2x32"), (n,))
        codes = jnp.argsort(jnp.lexsort((draws, ~present))) % max(count, 1)
    rows = n if is_traced(present) else int(present.sum())
    if not 2 <= count <= rows:
        raise ValueError(f"`folds` must give from 2 to {rows} folds, not {count}.")
    codes = np.asarray(codes) if job.on_host else codes
    return codes == np.arange(-1, count)[:, None]


def _without(problem: Problem, rows: Any) -> Problem:
    weights = problem.data.weights
    weights = np.float32(1) * ~rows * (1 if weights is None else weights)
    return problem._replace(data=problem.data._replace(weights=weights))


def _top_threshold(basis: Basis, job: Job, null: Point) -> Any:
    """The L1 penalty from which `null` is the fit; NaN if that is no valid fit."""
    xp = np if job.on_host else jnp
    valid = (null.status[0] <= np.int32(Status.SEPARATED)) & (null.deviance[0] < np.inf)
    largest = xp.nan_to_num(thresholds(basis, job.problem, null, job.intercept)).max()
    return xp.where(valid, largest, np.nan)


def _sequence(job: Job, largest: Any, count: int) -> Any:
    net: Any = job.problem.net
    least = 1e-2 if job.X.shape[1] > job.shape[0] else 1e-4
    # If no column has any pull, as with a constant response, every alpha gives the same fit.
    largest = (largest + (largest == 0)) / (net.l1_ratio + 1e-3 * (net.l1_ratio == 0))
    return largest * np.geomspace(1, least, count, dtype=job.X.dtype)


def _on_host(job: Job, X: Any, alphas: Any, count: int, held_out: np.ndarray) -> Path:
    continuation = Continuation(job, X)
    basis, net = continuation.whole.basis, job.problem.net
    assert net is not None
    null = continuation.null()
    largest = _top_threshold(basis, job, null)
    if alphas is None and np.isnan(largest):
        raise ValueError(
            "The model without the penalized columns has no valid fit, so there is no alpha at "
            "which to start. Add an intercept, use another link, or give `alphas`."
        )
    alphas = _sequence(job, largest, count) if alphas is None else alphas.astype(job.X.dtype)
    order = np.argsort(-alphas, stable=True)

    def fold(at: np.ndarray) -> tuple[Point, Any]:
        rows = held_out[at[0]]
        points = continuation.fit(_without(job.problem, rows), alphas[order], null)
        points = jax.tree.map(lambda x: x[np.argsort(order)], points)
        tested = _tested(basis, _without(job.problem, ~rows), points) if at[0] else None
        none = np.zeros_like(alphas), np.zeros((), alphas.dtype)
        return jax.tree.map(lambda x: np.asarray(x)[None], (points, tested or none))

    points, tested = map_blocks(fold, np.arange(len(held_out)), 1)
    zeroed = (alphas >= largest / net.l1_ratio) if net.l1_ratio else alphas < 0
    points.coef[0, zeroed] = null.coef  # exactly, even at the threshold
    return Path.of(alphas, points, tested, job)


@jax.jit(static_argnames="count")
def _traced(job: Job, alphas: Any, held_out: Array, count: int) -> Path:
    return automatic(functools.partial(_all_at_once, count=count), job, alphas, held_out)


def _all_at_once(job: Job, alphas: Any, held_out: Array, count: int) -> Path:
    net: Any = job.problem.net
    basis = basis_of(job.X, job.problem.data.present, settings_for(job))
    if alphas is None:
        null = jax.tree.map(lambda x: x[None], Point.of(solve(job.changed(omit=penalized(job)))))
        largest = _top_threshold(basis, job, null)
        alphas = _sequence(job, largest * (1 + 100 * Fisher().tolerance(largest)), count)

    def fold(rows: Array) -> tuple[Point, Any]:
        problem = _without(job.problem, rows)._replace(penalty=net._replace(alpha=alphas))
        points = Point.of(solve(job._replace(problem=problem, n_fits=len(alphas))))
        return points, _tested(basis, _without(job.problem, ~rows), points)

    alphas = alphas.astype(job.X.dtype)
    points, tested = lax.map(fold, held_out)
    return Path.of(alphas, points, tested, job)


@jax.jit
def _tested(basis: Basis, problem: Problem, points: Point) -> tuple[Array, Array]:
    """The deviance of each point on a problem's rows, and the total weight of those."""

    def deviance(point: Point) -> Array:
        objective, coef = point.objective(basis, problem)
        _, further = point._replace(coef=point.coef + point.rays.mean(0)).objective(basis, problem)
        total, rows = objective.summary(coef, information=False).deviance, objective.rows
        # A separated fit has stopped on its way to infinity, and a deviance may be following it.
        separated = point.status == Status.SEPARATED
        beyond = cond(
            any_lane(separated),
            lambda: objective.summary(further, information=False).deviance,
            lambda: total,
        )
        growing = ~(beyond <= total + tolerances(total.dtype).noise * (total + rows.weights.sum()))
        total = jnp.where(separated & growing, jnp.inf, total)
        if point.theta is not None:  # deviances at different thetas do not compare
            total += 2 * rows.weighted(flattening(rows.y, point.theta)).sum()
        return jnp.where(
            point.status <= Status.SEPARATED,
            jnp.nan_to_num(total, nan=jnp.inf, posinf=jnp.inf),
            jnp.nan,
        )

    weight = problem.drawn(basis.scale.dtype).data.rows().weights.sum()
    return lax.map(deviance, points, batch_size=16), weight
