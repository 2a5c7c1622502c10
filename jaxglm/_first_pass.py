"""The pass that every fit takes: fast, and sufficient for ordinary data.

It repairs nothing. It reports convergence only after checking it with a Newton step from a float64
score, and leaves every other fit `NOT_CONVERGED`, for the second pass.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxglm._basis import Basis
from jaxglm._bordered import bordered_basis
from jaxglm._control import cond, while_loop
from jaxglm._curvature import FORMS
from jaxglm._descent import Descended, Descent
from jaxglm._firth import Leverages
from jaxglm._lanes import any_lane
from jaxglm._linalg import alias_floor, conjugate_gradients, eliminate, solve
from jaxglm._objective import Objective, Summary, unit_of
from jaxglm._precision import tolerances
from jaxglm._problem import Estimate, Outcome, Problem, Settings
from jaxglm._schedule import Minimizer, by_descent, by_scoring
from jaxglm._scoring import Iterate
from jaxglm._start import null_intercept, typical_mean
from jaxglm._status import Status
from jaxglm._theta import Search


def first_pass(basis: Basis, problem: Problem, settings: Settings) -> Estimate:
    dtype, solver = basis.scale.dtype, problem.solver
    original = problem._replace(resampler=None).drawn(dtype)
    if original.candidate is not None:
        basis = bordered_basis(basis, original.candidate, original.data.present, settings.intercept)
    valid = original.data.is_valid(original.likelihood.family, basis.usable)
    problem = problem.drawn(dtype)
    likelihood, nobs = problem.likelihood, problem.data.nobs()
    pinned = basis.aliased if problem.omit is None else basis.aliased | problem.omit
    design, rows = basis.design, problem.data.rows()
    design, rows = (design, rows) if settings.sharded else design.vectorized(rows)
    objective = Objective(
        design,
        likelihood,
        rows,
        pinned,
        unit_of(likelihood, rows),
        # The bound is loose for correlated columns, so it must be worth the pass that it saves.
        basis.radius if problem.net is None or settings.warm_up else None,
        shrinkage=problem.shrinkage(design, rows, basis.scale, settings.intercept),
        # On a convex loss the check at the end proves the optimum, however the steps were judged.
        by_slope=settings.by_slope and likelihood.is_convex,
        form=settings.form,
    )
    search = problem.search(objective, nobs)
    if isinstance(search, Search) and not settings.covariance:
        search = search._replace(cox_reid=None)
    objective = objective if search is None else search.applied(objective)
    start = jnp.where(pinned, 0, _start(basis, objective, problem, settings))
    # The check's own step finishes a resample from where float32 leaves it, if that step is
    # Newton's and nothing is needed but coefficients and their errors.
    rough = (
        problem.resampler is not None
        and settings.warm_up
        and likelihood.is_canonical
        and not likelihood.family.has_dispersion
        and search is None
        and objective.is_smooth
    )

    state: Any
    minimize: Minimizer[Any]
    if isinstance(solver, Descent):
        state, minimize = Descended(start, jnp.int32(0)), by_descent(basis, solver)
    else:
        state, minimize = by_scoring(basis, objective, start, valid, problem, settings, rough)
    if search is None:
        state, coef, finished = minimize(objective, state, valid)
    else:
        (state, coef, finished), search = _alternate(minimize, objective, state, search, valid)
        objective = search.applied(objective)

    summary = objective.summary(coef, settings.covariance, deviance=not rough)
    if objective.form == "root":
        step, root, error = _newton_step(basis, objective, coef, summary)
    else:
        step, root, error = _lasso_step(basis, objective, coef, summary, state.curvature)
    size, tol, limits = objective.size(coef, step), solver.tolerance(nobs), tolerances(dtype)
    if rough:
        close = size * (error + size) <= tol
    elif isinstance(solver, Descent):
        close = size <= max(10 * tol, limits.noise if solver.optimizer else 100 * tol)
    else:  # the deviance too must be at its least, even if it is tiny
        decrement = (summary.score * step).sum() - objective.rise(coef, step)
        close = (size <= 10 * tol) & (decrement <= max(tol, limits.step) / 100 * summary.deviance)
    converged = finished & close & jnp.isfinite(error + summary.deviance)
    if not objective.is_smooth and likelihood.can_separate and problem.wants_covariance(len(coef)):
        converged &= ~_may_be_separated(objective, coef, settings.intercept)
    status = jnp.where(converged, Status.CONVERGED, Status.NOT_CONVERGED)
    return Outcome(
        coef=basis.to_scaled(jnp.where(converged, coef + step, coef)),
        step=basis.to_scaled(state.step if isinstance(state, Iterate) else step),
        root=None if root is None else basis.to_scaled(root),
        summary=summary,
        theta=None if search is None else search.theta,
        n_iter=state.n_iter,
        status=jnp.where(valid, status, Status.INVALID_INPUT),
        pinned=pinned,
        diverged=jnp.zeros_like(pinned),
        rays=jnp.zeros((2, len(coef)), dtype),
        null=jnp.zeros_like(coef),
    ).report(objective, basis.scale, nobs)


def _start(basis: Basis, objective: Objective, problem: Problem, settings: Settings) -> Array:
    if problem.start is not None:
        return basis.from_scaled(problem.start * basis.scale)
    likelihood, rows, zeros = objective.likelihood, objective.rows, jnp.zeros_like(basis.scale)
    typical = typical_mean(likelihood, rows)
    if settings.intercept:
        return basis.from_scaled(zeros.at[0].set(1)) * null_intercept(likelihood, rows, typical)
    if basis.transform is None:
        return zeros
    # The closest that these columns come to a constant mean.
    target = jnp.where(rows.present, likelihood.link(typical) - rows.offset, 0)
    return objective.design.rmatvec(target) / basis.size


def _newton_step(
    basis: Basis, objective: Objective, coef: Array, summary: Summary
) -> tuple[Array, Array | None, Array]:
    """The step, a root of the inverse information, and its error: infinite if it is not sound."""
    pinned, shrinkage = objective.pinned, objective.shrinkage
    if summary.information is None:
        weights = objective.rows.weighted(
            objective.likelihood.information(objective.predictor(coef))
        )
        ridge = 0 if shrinkage is None else shrinkage.l2
        step = conjugate_gradients(
            objective.design, weights, ridge, None, ~pinned, summary.score, 1e-4
        )
        return step, None, jnp.zeros((), coef.dtype)
    factor = eliminate(summary.information, pinned)
    # Columns may be independent in X, and yet not on the rows that carry this fit's weight.
    free = ~pinned if shrinkage is None else ~pinned & ~shrinkage.penalized
    weight = jnp.where(free, jnp.diagonal(summary.information) / basis.mean_squares, 0).max()
    floor = alias_floor(factor.U, 4 * basis.grain * jnp.sqrt(weight))
    # The lasso may split an effect between equal columns, and needs no factor to do so.
    needed = ~pinned if objective.is_smooth else free
    sound = jnp.all(~needed | (factor.kept & (factor.pivots > floor)))
    sound &= factor.accurate | (not objective.is_smooth)
    root, error = factor.root, jnp.where(needed, factor.error, 0).max()
    return solve(root, summary.score), root, jnp.where(sound, error, jnp.inf)


def _lasso_step(
    basis: Basis, objective: Objective, coef: Array, summary: Summary, curvature: Array
) -> tuple[Array, Array | None, Array]:
    """`_newton_step` under an L1 penalty. The root is that of the coefficients left in."""
    objective = objective._replace(coarse=summary.information is None)
    if summary.information is not None:
        objective, curvature = objective._replace(form="matrix"), summary.information
    step, found = FORMS[objective.form].step(objective, curvature, coef, summary.score)
    root, error = None, jnp.zeros((), coef.dtype)
    if summary.information is not None:
        _, root, error = _newton_step(basis, objective.on_support(coef + step), coef, summary)
    return step, root, jnp.where(found, error, jnp.inf)


def _may_be_separated(objective: Objective, coef: Array, intercept: bool) -> Array:
    """Whether some row has all but stopped pulling, while a column is free to go on moving it.

    A lasso step is found by its effect on the slope, and so cannot see such a column.
    """
    likelihood, rows, shrinkage = objective.likelihood, objective.rows, objective.shrinkage
    assert shrinkage is not None
    free = (~shrinkage.penalized & ~objective.pinned)[int(intercept) :].any()

    def faded() -> Array:
        eta = objective.predictor(coef)
        pull = jnp.where(rows.present, jnp.abs(likelihood.expansion(rows.y, eta)[1]), 0)
        faint = pull <= tolerances(eta.dtype).step * pull.max()
        return (rows.present & faint & (likelihood.limit(rows.y, eta)[1] != 0)).any()

    return free & cond(any_lane(free), faded, lambda: free)


def _alternate[T, S: Search | Leverages](
    minimize: Minimizer[T], objective: Objective, state: T, search: S, active: Array
) -> tuple[tuple[T, Array, Array], S]:
    """Fit the coefficients in turns with what the search is for."""
    type Carry = tuple[Array, Array, tuple[Any, Array, Array], Any]

    def turn(carry: Carry) -> Carry:
        turns, going, (state, _, _), search = carry
        current = search.applied(objective)
        state, coef, finished = minimize(current, state, going)
        search = search.turn(current, coef, going & finished)
        going = finished & ~search.settled & (turns < search.max_turns)
        return turns + 1, going, (state, coef, finished & search.settled), search

    zeros = jnp.zeros(objective.pinned.shape, objective.unit.dtype)
    first = jnp.array(0), active, (state, zeros, jnp.array(False)), search
    *_, result, search = while_loop(lambda carry: carry[1], turn, first)
    return result, search
