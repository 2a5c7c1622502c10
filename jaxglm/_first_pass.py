"""The pass that every fit takes: fast, and sufficient for ordinary data.

It repairs nothing. It reports convergence only after checking it with a Newton step from a float64
score, and leaves every other fit `NOT_CONVERGED`, for the second pass.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax.numpy as jnp
from jax import Array, lax

from jaxglm._basis import Basis
from jaxglm._bordered import bordered_basis
from jaxglm._control import while_loop
from jaxglm._curvature import FORMS
from jaxglm._descent import Descended, Descent, descend
from jaxglm._design import scattered_rows
from jaxglm._firth import Leverages
from jaxglm._linalg import alias_floor, conjugate_gradients, eliminate, solve
from jaxglm._objective import Objective, Summary, unit_of
from jaxglm._precision import tolerances
from jaxglm._problem import Estimate, Outcome, Problem, Settings
from jaxglm._scoring import Iterate, Schedule, score
from jaxglm._start import null_intercept, typical_mean
from jaxglm._status import Status
from jaxglm._theta import Search
from jaxglm._tree import cast, select

T = TypeVar("T")
S = TypeVar("S", bound=Search | Leverages)
# From an objective, a solver's state and whether to run: its new state, its coefficients, and
# whether it has finished.
Minimizer = Callable[[Objective, T, Array], tuple[T, Array, Array]]

_MAX_SWEEPS = 25
_LASSO_PERIOD = 16
_LARGE_PERIOD = 8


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
        by_slope=settings.warm_up and likelihood.is_convex,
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
        state, minimize = Descended(start, jnp.int32(0)), _descent(basis, solver)
    else:
        state, minimize = _scoring(basis, objective, start, valid, problem, settings, rough)
    if search is None:
        state, coef, finished = minimize(objective, state, valid)
    else:
        (state, coef, finished), search = _alternate(minimize, objective, state, search, valid)
        objective = search.applied(objective)

    precision = None if not settings.covariance else jnp.float32 if rough else dtype
    summary = objective.summary(coef, precision, deviance=not rough)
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
        confounded=jnp.zeros_like(pinned),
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
        step = conjugate_gradients(objective.design, weights, ridge, None, ~pinned, summary.score)
        return step, None, jnp.zeros((), coef.dtype)
    factor = eliminate(summary.information, pinned)
    # Columns may be independent in X, and yet not on the rows that carry this fit's weight.
    free = ~pinned if shrinkage is None else ~pinned & ~shrinkage.penalized
    weight = jnp.where(free, jnp.diagonal(summary.information) / basis.mean_squares, 0).max()
    floor = alias_floor(factor.U.astype(coef.dtype), 4 * basis.grain * jnp.sqrt(weight))
    # The lasso may split an effect between equal columns, and needs no factor to do so.
    needed = ~pinned if objective.is_smooth else free
    sound = jnp.all(~needed | (factor.kept & (factor.pivots > floor)))
    sound &= factor.accurate | (not objective.is_smooth)
    root, error = cast((factor.root, jnp.where(needed, factor.error, 0).max()), coef.dtype)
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


def _descent(basis: Basis, solver: Descent) -> Minimizer[Descended]:
    def minimize(
        objective: Objective, state: Descended, active: Array
    ) -> tuple[Descended, Array, Array]:
        state = descend(objective, state, basis.mean_squares, active, solver)
        return state, state.coef, active

    return minimize


def _scoring(
    basis: Basis,
    objective: Objective,
    start: Array,
    active: Array,
    problem: Problem,
    settings: Settings,
    rough: bool,
) -> tuple[Iterate, Minimizer[Iterate]]:
    state, turns = Iterate.at(start), problem.likelihood.estimates_theta or problem.is_firth
    if objective.form == "operator":
        state = state._replace(curvature=state.curvature[:0, :0])
    sweeps = _MAX_SWEEPS if objective.is_smooth else 4 * _MAX_SWEEPS
    schedule = Schedule(problem.solver.tolerance(start), problem.solver.max_iter, sweeps)
    close = jnp.array(False)
    coarse = settings.large or (settings.warm_up and objective.form == "matrix")
    if settings.warm_up:
        # From about 16 columns, a new curvature costs more than the sweeps it would save.
        period = 6 if rough else 1 if len(start) < 16 else 3
        sparing = schedule._replace(period=period, stale=1e-3)
        if not objective.is_smooth:
            sparing = schedule._replace(period=_LASSO_PERIOD)
        state = _with_curvature(basis, objective, state, problem)
        state, close = _warm_up(objective._replace(coarse=coarse), state, active, sparing)
        schedule = schedule if turns else sparing
    elif settings.large:
        schedule = schedule._replace(period=_LARGE_PERIOD, stale=1e-3, max_sweeps=2 * sweeps)
        if problem.start is None:
            state = _from_subsample(objective, state, active, schedule)

    def minimize(
        objective: Objective, state: Iterate, active: Array
    ) -> tuple[Iterate, Array, Array]:
        if rough:
            return state, state.coef, close
        state = state.resumed() if turns else state
        state = score(objective._replace(coarse=coarse), state, active, schedule)
        return state, state.estimate, state.converged

    return state, minimize


def _with_curvature(
    basis: Basis, objective: Objective, state: Iterate, problem: Problem
) -> Iterate:
    """A guess at the curvature, which saves computing the first one."""
    if objective.form == "matrix":  # which fits from one start and with equal weights will share
        rough, coef = cast((objective, state.coef), jnp.float32)
        root = rough.sweep(coef, jnp.array(True)).curvature
    elif objective.form == "operator" or problem.candidate is not None:
        return state
    elif problem.root is not None:
        root = basis.from_scaled(problem.root * basis.scale[:, None])
    elif basis.transform is not None:
        # At a constant mean, it is a multiple of the identity in an orthonormal basis.
        likelihood, rows = objective.likelihood, objective.rows
        curvature = likelihood.information(likelihood.link(typical_mean(likelihood, rows)))
        root = jnp.diag(jnp.where(objective.pinned, 0, lax.rsqrt(curvature * rows.weights.sum())))
    else:
        return state
    return state._replace(curvature=root.astype(state.coef.dtype), drift=jnp.ones_like(state.size))


def _warm_up(
    objective: Objective, state: Iterate, active: Array, schedule: Schedule
) -> tuple[Iterate, Array]:
    """Take the first, long steps in float32, at half the cost. They only provide a start."""
    # End close enough, and with a curvature fresh enough, that one float64 step will finish.
    stale = schedule.stale if schedule.period > 1 else 1e-7
    schedule = schedule._replace(tol=max(schedule.tol, 3e-5), stale=stale)
    rough = score(cast(objective, jnp.float32), cast(state, jnp.float32), active, schedule)
    moved = cast(
        rough.resumed()._replace(length=0 * rough.length, step=rough.step), state.coef.dtype
    )
    return select(jnp.isfinite(rough.value), moved, state), rough.converged


def _from_subsample(
    objective: Objective, state: Iterate, active: Array, schedule: Schedule
) -> Iterate:
    """A start and a curvature from a fit to a few of the rows, if there are enough of them."""
    n, q = objective.design.height, objective.design.width
    count = max(n // 24, 100 * q)
    if count > n // 6:
        return state
    at = scattered_rows(n, count)
    rows = objective.rows.map(lambda values: values[at])
    rows = rows._replace(weights=rows.weights * objective.rows.weights.sum() / rows.weights.sum())
    design = objective.design.take(at)._replace(chunk=objective.design.chunk)
    few = objective._replace(design=design, rows=rows, coarse=True)
    found = score(
        few, state, active, schedule._replace(tol=3e-3, period=1, stale=0.0, max_sweeps=9)
    )
    start = Iterate.at(found.estimate)._replace(
        curvature=found.curvature, drift=jnp.ones_like(found.size), expected=found.expected
    )
    return select(found.converged, start, state)


def _alternate(
    minimize: Minimizer[T], objective: Objective, state: T, search: S, active: Array
) -> tuple[tuple[T, Array, Array], S]:
    """Fit the coefficients in turns with what the search is for."""
    Carry = tuple[Array, Array, tuple[Any, Array, Array], Any]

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
