"""Rao's test of adding a column to a fit, which needs no fit of its own."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh

from jaxglm._basis import design_of
from jaxglm._control import cond
from jaxglm._data import dosages
from jaxglm._devices import across, automatic
from jaxglm._precision import dot, standard_promotion, tolerances
from jaxglm._problem import Job
from jaxglm._result import Fit
from jaxglm._status import Status


class Null(NamedTuple):
    """What the test needs of the fit without a candidate."""

    weights: Array  # (n,) working weights
    whitened: Array  # (q, n) the columns, orthonormal under those weights
    probes: Array  # (q + 1, n) the same times the weights, and then each row's score
    present: Array  # (n,)
    dispersion: Array
    status: Array


@jax.jit
@standard_promotion()
def null_of(job: Job, fit: Fit) -> Null:
    return automatic(_null_of, job, fit)


def _null_of(job: Job, fit: Fit) -> Null:
    problem = job.problem.drawn(job.X.dtype)
    rows, likelihood = problem.data.rows(), problem.likelihood.at_theta(fit.theta)
    design: Any = design_of(job.X, rows.present, job.intercept, 0).part(0, job.shape[0])
    eta = design.matvec(fit.coef) + rows.offset
    weights = rows.weighted(likelihood.information(eta))
    scores = -rows.weighted(likelihood.expansion(rows.y, eta)[1])
    whitened = design.times(fit.root).columns
    # Whatever the fit has left of its own score must not pass for a candidate's.
    scores -= weights * dot(dot(whitened, scores), whitened)
    probes = jnp.vstack([whitened * weights, scores])
    return Null(weights, whitened, probes, rows.present, fit.dispersion, fit.status)


@jax.jit(static_argnames=("intercept", "mesh"))
@standard_promotion()
def score_test(null: Null, columns: Array, intercept: bool, mesh: Mesh | None = None) -> Any:
    """For `(n, m)` columns: the first scoring step, its error, the status, and aliasing."""
    test = across(mesh, functools.partial(_test, intercept=intercept), (None, 1))
    return automatic(test, null, columns)


def _test(null: Null, columns: Array, intercept: bool) -> tuple[Array, Array, Array, Array]:
    columns, limits = dosages(columns, null.weights.dtype), tolerances(null.weights.dtype)
    origin = columns[jnp.argmax(null.weights)] * intercept
    columns = jnp.where(null.present[:, None], columns - origin, 0)
    sums, total = dot(null.probes, columns), dot(null.weights, columns**2)
    shares, score = sums[:-1], sums[-1]
    valid, rest = jnp.isfinite(total), total - (shares**2).sum(axis=0)

    def directly() -> Array:
        return dot(null.weights, (columns - dot(null.whitened.T, shares)) ** 2)

    # The difference has lost its digits if the other columns nearly explain this one.
    rest = cond((rest < limits.eps**0.3 * total).any(), directly, lambda: rest)
    aliased = rest <= limits.eps**1.25 * total + limits.alias**2 * origin**2 * null.weights.sum()
    sound = (null.status == Status.CONVERGED) | (null.status == Status.SEPARATED)
    rest = jnp.where(aliased, 1, rest)
    coef = jnp.where(valid & sound, jnp.where(aliased, 0, score / rest), jnp.nan)
    se = jnp.where(valid & sound & ~aliased, jnp.sqrt(null.dispersion / rest), jnp.nan)
    status = jnp.where(valid, null.status, Status.INVALID_INPUT).astype(jnp.int32)
    return coef, se, status, aliased & valid
