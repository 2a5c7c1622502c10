"""The pass that every fit takes: fast, and sufficient for ordinary data.

It repairs nothing. It reports convergence only after checking it at full precision, and leaves
every other fit `NOT_CONVERGED`, for the second pass.
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxglm._basis import Basis
from jaxglm._linalg import alias_floor, eliminate, solve
from jaxglm._objective import Objective, unit_of
from jaxglm._precision import dot, tolerances
from jaxglm._problem import Estimate, Problem, Settings, report
from jaxglm._scoring import Iterate, Schedule, score
from jaxglm._start import null_intercept, typical_mean
from jaxglm._status import Status
from jaxglm._theta import Search, uses_cox_reid
from jaxglm._tree import cast, select

_MAX_SWEEPS = 25
_MAX_TURNS = 12


def first_pass(basis: Basis, problem: Problem, settings: Settings) -> Estimate:
    problem = problem.drawn(basis.scale.dtype)
    likelihood = problem.likelihood
    aliased = basis.aliased if problem.omit is None else basis.aliased | problem.omit
    rows, nobs, valid = problem.data.fold(likelihood.family, basis.usable)
    theta = jnp.full_like(nobs, jnp.inf) if likelihood.estimates_theta else None
    unit = unit_of(likelihood, rows)
    design, rows = basis.design.vectorized(rows)
    objective = Objective(design, likelihood.at_theta(theta), rows, aliased, unit, basis.radius)
    tol = problem.tol(nobs)
    schedule = Schedule(tol, problem.solver.max_iter, _MAX_SWEEPS)
    state = Iterate.at(jnp.where(aliased, 0, _start(basis, objective, problem, settings)))
    if settings.warm_up:
        # On a convex loss the check at the end proves the optimum, however the steps were judged.
        objective = objective._replace(by_slope=likelihood.is_convex)
        # From about 16 columns, a new curvature costs more than the sweeps it would save.
        schedule = schedule._replace(period=1 if basis.design.width < 16 else 3, stale=1e-3)
        guess = _with_curvature(basis, objective, state, problem, settings)
        state = _warm_up(objective, guess, valid, schedule)

    if theta is None:
        state = score(objective, state, valid, schedule)
    else:
        cox_reid = uses_cox_reid(likelihood, nobs - (~aliased).sum())
        state, theta = _alternate(objective, state, cox_reid, valid, schedule)
        objective = objective._replace(likelihood=likelihood.at_theta(theta))

    coef = state.estimate
    summary = objective.summary(coef)
    factor = eliminate(summary.information, aliased)
    step = solve(factor.root, summary.score)
    # Columns may be independent in X, and yet not on the rows that carry this fit's weight.
    diagonal = jnp.diagonal(summary.information)
    weight = jnp.where(aliased, 0, diagonal / basis.mean_squares).max()
    floor = alias_floor(factor.U, 4 * basis.grain * jnp.sqrt(weight))
    converged = (
        state.converged
        & factor.accurate
        & jnp.all(aliased | (factor.kept & (factor.pivots > floor)))
        & (objective.size(coef, step) <= 10 * tol)
        & (
            (summary.score * step).sum()
            <= max(tol, tolerances(nobs.dtype).step) / 100 * summary.deviance
        )
        & jnp.isfinite(summary.deviance)
    )
    status = jnp.where(converged, Status.CONVERGED, Status.NOT_CONVERGED)
    return report(
        likelihood=likelihood,
        summary=summary,
        coef=dot(basis.transform, jnp.where(converged, coef + step, coef)),
        step=dot(basis.transform, state.step),
        root=dot(basis.transform, factor.root),
        scale=basis.scale,
        theta=theta,
        nobs=nobs,
        n_iter=state.n_iter,
        status=jnp.where(valid, status, Status.INVALID_INPUT),
        aliased=aliased,
        diverged=jnp.zeros_like(aliased),
        confounded=jnp.zeros_like(aliased),
    )


def _start(basis: Basis, objective: Objective, problem: Problem, settings: Settings) -> Array:
    if problem.start is not None:
        return dot(basis.inverse, problem.start * basis.scale)
    likelihood, rows = objective.likelihood, objective.rows
    typical = typical_mean(likelihood, rows)
    if settings.intercept:
        return basis.inverse[:, 0] * null_intercept(likelihood, rows, typical)
    if settings.basis != "orthonormal":
        return jnp.zeros_like(basis.scale)
    # The closest that these columns come to a constant mean.
    target = jnp.where(rows.present, likelihood.link(typical) - rows.offset, 0)
    return objective.design.rmatvec(target) / basis.size


def _with_curvature(
    basis: Basis, objective: Objective, state: Iterate, problem: Problem, settings: Settings
) -> Iterate:
    """A guess at the curvature, which saves computing the first one."""
    if problem.root is not None:
        root = dot(basis.inverse, problem.root * basis.scale[:, None])
        return state._replace(root=root, drift=jnp.ones_like(state.size))
    if settings.basis != "orthonormal":
        return state
    # At a constant mean, it is a multiple of the identity in an orthonormal basis.
    likelihood, rows = objective.likelihood, objective.rows
    curvature = likelihood.information(likelihood.link(typical_mean(likelihood, rows)))
    root = jnp.diag(jnp.where(objective.pinned, 0, lax.rsqrt(curvature * rows.weights.sum())))
    return state._replace(root=root, drift=jnp.ones_like(state.size))


def _warm_up(objective: Objective, state: Iterate, active: Array, schedule: Schedule) -> Iterate:
    """Take the first, long steps in float32, at half the cost. They only provide a start."""
    # End close enough, and with a curvature fresh enough, that one float64 step will finish.
    stale = schedule.stale if schedule.period > 1 else 1e-7
    schedule = schedule._replace(tol=max(schedule.tol, 3e-5), stale=stale)
    rough = score(cast(objective, jnp.float32), cast(state, jnp.float32), active, schedule)
    return select(jnp.isfinite(rough.value), cast(rough.resumed(), state.coef.dtype), state)


def _alternate(
    objective: Objective, state: Iterate, cox_reid: Array | None, active: Array, schedule: Schedule
) -> tuple[Iterate, Array]:
    """Fit the coefficients and theta in turns, starting from the Poisson fit."""
    Carry = tuple[Array, Array, Iterate, Search]

    def turn(carry: Carry) -> Carry:
        turns, going, state, search = carry
        current = objective._replace(likelihood=objective.likelihood.at_theta(search.theta))
        state = score(current, state.resumed(), going, schedule._replace(stale=0.0, period=1))
        search = search.turn(current, state, cox_reid, going & state.converged)
        return turns + 1, state.converged & ~search.settled & (turns < _MAX_TURNS), state, search

    first = (jnp.array(0), active, state, Search.from_poisson(state.value))
    *_, state, search = lax.while_loop(lambda carry: carry[1], turn, first)
    return state._replace(converged=state.converged & search.settled), search.theta
