"""The acceleration of BCa intervals, from influence values rather than n refits."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxglm._basis import scaled
from jaxglm._batching import blocking
from jaxglm._objective import Objective
from jaxglm._precision import dot, standard_promotion
from jaxglm._problem import Job
from jaxglm._resampling import as_trials
from jaxglm._tree import cast


@jax.jit
@standard_promotion()
def acceleration(job: Job, aliased: Array, gradients: Array) -> Array:
    """(m,) A sixth of the skewness of the influence values of m functions of the coefficients.

    `gradients` is `(m, q)`, and the problem's `start` is the estimate.
    """
    X, resampler = job.X, cast(job.problem.resampler, job.X.dtype)
    problem = job.problem._replace(resampler=None).drawn(X.dtype)
    assert resampler is not None
    likelihood, units = problem.likelihood.at_theta(resampler.theta), resampler.units
    matrix = scaled(X, problem.data.present, job.intercept, blocking(*job.shape, 1).chunk)
    rows = problem.data.rows()
    objective = Objective(matrix.design, likelihood, rows, aliased, rows.y[0], careful=True)
    coef = problem.start * matrix.scale
    root, eta = objective.root(coef, jnp.array(False)), objective.predictor(coef)

    # Each row holds copies of one kind of individual, or of two if trials are resampled.
    copies = problem.data.freq_weights
    copies = jnp.where(rows.present, 1 if copies is None else copies, 0).astype(X.dtype)
    outcomes, counts = rows.y[None], copies[None]
    if resampler.kind == "trials":
        trials, y, _ = as_trials(problem.data)
        outcomes, counts = jnp.stack([0 * y, 0 * y + 1]), copies * trials * jnp.stack([1 - y, y])
    slopes = likelihood.expansion(outcomes, jnp.broadcast_to(eta, outcomes.shape))[1]
    scores = jnp.where(counts > 0, -slopes * rows.weights / counts.sum(axis=0), 0)

    def influence(direction: Array) -> tuple[Array, Array]:
        """The units' values, centred in their strata, and how many individuals have each."""
        values = scores * matrix.design.matvec(dot(root, direction))
        if units.clustered:
            values, sizes = units.totals((counts * values)[0])[None], (units.size > 0)[None] * 1.0
        else:
            values, sizes = jax.vmap(units.totals)(values), jax.vmap(units.totals)(counts)
        total, size = (units.stratum_totals(x.sum(axis=0)) for x in (sizes * values, sizes))
        return jnp.where(sizes > 0, values - total / size, 0).ravel(), sizes.ravel()

    def moments(direction: Array) -> tuple[Array, Array]:
        values, sizes = influence(direction)
        values /= jnp.abs(values).max()
        return (sizes * values**2).sum(), (sizes * values**3).sum()

    directions = dot(gradients.astype(X.dtype) / matrix.scale, root)
    m, q = directions.shape
    if m <= q * q:
        second, third = lax.map(moments, directions)
    else:
        values, sizes = lax.map(influence, jnp.eye(q, dtype=X.dtype))
        second, third = _mixed_moments(directions, values, sizes[0])
    return jnp.nan_to_num(third / second**1.5 / 6)


def _mixed_moments(mixtures: Array, values: Array, sizes: Array) -> tuple[Array, Array]:
    """Sums of squares and cubes of each row of `mixtures @ values`, each on a scale of its own.

    The `(m, n)` product is never formed, so a prediction for every row does not cost n squared.
    """
    mixtures /= jnp.abs(mixtures).max(axis=1, keepdims=True)
    values /= jnp.abs(values).max()

    def squares(weights: Array) -> Array:
        return (dot(mixtures, dot(values * weights, values.T)) * mixtures).sum(axis=1)

    return squares(sizes), (lax.map(squares, sizes * values) * mixtures.T).sum(axis=0)
