"""The pass for fits that the first could not finish: the same loop, with every repair.

It works on X itself, since the shared basis may have rounded away what this fit depends on. It
finds the fit's own rank, then alternates a few scoring steps with a look at what is in the way:
separated rows are set aside, a barrier is lowered towards the edge, theta is updated.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxglm._barrier import Barrier
from jaxglm._basis import Scaled, recentred
from jaxglm._bordered import bordered_matrix
from jaxglm._control import while_loop
from jaxglm._firth import Leverages
from jaxglm._linalg import Factor, mixture, null_space, orthogonalize, solve
from jaxglm._objective import Objective, unit_of
from jaxglm._precision import dot, tolerances
from jaxglm._problem import Estimate, Outcome, Problem, Settings
from jaxglm._scoring import Iterate, Schedule, score
from jaxglm._separation import Separation, extend, limit_deviance, near_limit, rays
from jaxglm._start import null_intercept, typical_mean
from jaxglm._status import Status
from jaxglm._theta import Search
from jaxglm._tree import select

_SWEEPS_PER_ROUND = 8
_MAX_ROUNDS = 150


class _Round(NamedTuple):
    iterate: Iterate
    hint: Array  # (q,) the latest step
    separation: Separation
    barrier: Barrier | None
    search: Search | Leverages | None
    status: Array
    going: Array
    number: Array


def second_pass(first: Estimate, matrix: Scaled, problem: Problem, settings: Settings) -> Estimate:
    problem = problem.drawn(matrix.scale.dtype)
    if problem.candidate is not None:
        matrix = bordered_matrix(matrix, problem.candidate)
    design, likelihood = matrix.design, problem.likelihood
    rows, nobs = problem.data.rows(), problem.data.nobs()
    shrinkage = problem.shrinkage(design, rows, matrix.scale, settings.intercept)
    penalized = jnp.zeros_like(first.aliased) if shrinkage is None else shrinkage.penalized
    centre = jnp.zeros_like(matrix.scale)
    if settings.intercept and settings.form != "root":  # an L1 step cannot refine its factor
        sums = design.rmatvec(rows.weights)
        design, centre = design.centred(jnp.where(penalized, sums / sums[0], 0))
    omit = jnp.zeros_like(first.aliased) if problem.omit is None else problem.omit
    present = rows.present.astype(nobs.dtype)
    # A penalized column is determined whatever the data are.
    rank = orthogonalize(design, present, omit | penalized)
    pinned = omit | (~rank.kept & ~penalized)
    lost = null_space(rank, design, present, first.aliased | penalized)
    typical = typical_mean(likelihood, rows)
    guess, hint = (
        _unalias(rank, pinned, recentred(x * matrix.scale, centre))
        for x in (first.coef, first.step)
    )
    barrier = Barrier.first(typical, guess) if likelihood.has_edges else None
    unit = unit_of(likelihood, rows)
    whole = Objective(design, likelihood, rows, pinned, unit, shrinkage=shrinkage, careful=True)
    whole = whole._replace(form="root" if settings.form == "root" else "matrix")
    search = problem.search(whole, nobs)
    can_separate = likelihood.can_separate and not problem.is_firth
    schedule = Schedule(problem.solver.tolerance(nobs), problem.solver.max_iter, _SWEEPS_PER_ROUND)

    def objective_at(search: Search | Leverages | None, barrier: Barrier | None) -> Objective:
        return (whole if search is None else search.applied(whole))._replace(barrier=barrier)

    def advance(state: _Round) -> _Round:
        objective = objective_at(state.search, state.barrier)
        iterate, separation = state.iterate, state.separation
        if can_separate:
            separation = extend(separation, objective, iterate.coef, state.hint, state.going)
            changed = (separation.rows != state.separation.rows).any()
            iterate = select(changed, Iterate.at(iterate.coef, iterate.n_iter), iterate)
        objective = separation.remainder(objective)
        iterate = score(objective, iterate, state.going, schedule)
        coef, barrier, search, solved = (
            iterate.estimate,
            state.barrier,
            state.search,
            iterate.converged,
        )
        if search is not None:
            search = search.turn(objective, coef, state.going & solved)
            solved &= search.settled
        status = jnp.where(solved, Status.CONVERGED, Status.NOT_CONVERGED)
        if barrier is not None:
            lowered = barrier.lowered(design, objective.likelihood, objective.rows, coef)
            barrier, status, coef = select(solved, lowered, (barrier, status, coef))
            if search is not None:
                search = select(solved, search.reopened(), search)
        # A stall may come from rows that are separated, so it gets one more look.
        stuck = iterate.stalled & (iterate.n_iter <= state.iterate.n_iter + 1) & (state.number > 0)
        stuck |= (iterate.n_iter >= schedule.max_iter) | (state.number >= _MAX_ROUNDS)
        if search is not None:
            stuck |= search.hopeless
        restart = iterate.converged | iterate.stalled
        return _Round(
            iterate=select(restart, Iterate.at(coef, iterate.n_iter), iterate),
            hint=iterate.step,
            separation=separation,
            barrier=barrier,
            search=search,
            status=status.astype(state.status.dtype),
            going=(status == Status.NOT_CONVERGED) & ~stuck,
            number=state.number + 1,
        )

    start = _start(objective_at(search, barrier), rank, guess, typical, settings.intercept)
    state = _Round(
        iterate=Iterate.at(start, first.n_iter)._replace(
            # With no steps left, the first pass's iterate stands.
            coef=jnp.where(first.n_iter < schedule.max_iter, start, guess)
        ),
        hint=hint,
        separation=Separation.none(whole),
        barrier=barrier,
        search=search,
        status=first.status,
        going=jnp.array(True),
        number=jnp.array(0),
    )
    state = while_loop(lambda state: state.going, advance, state)

    coef, separation, yes = state.iterate.coef, state.separation, jnp.array(True)
    whole = objective_at(state.search, None)
    objective = separation.remainder(whole)
    summary = objective.summary(coef, information=True)
    factor = objective.on_support(coef).unadjusted().factor(summary.information, coef, yes)
    beyond = limit_deviance(separation, whole, coef)
    summary = summary._replace(deviance=summary.deviance + beyond, pearson=summary.pearson + beyond)
    needed = ~penalized | whole.is_smooth
    reliable = factor.accurate & jnp.all(factor.kept | separation.pinned | ~needed)
    if coef.dtype == jnp.float32:
        reliable &= _rounding_error(objective, coef, factor) <= tolerances(coef.dtype).noise
    on_edge = state.status == Status.BOUNDARY
    done = (on_edge | ((state.status == Status.CONVERGED) & reliable)) & rank.accurate
    done &= jnp.isfinite(summary.deviance)
    separated = done & separation.rows.any()
    status = jnp.where(separated, Status.SEPARATED, state.status)
    cone = jnp.zeros((2, len(coef)), coef.dtype)
    if can_separate:
        coef = near_limit(separation, whole, coef)
        cone = jnp.where(separated, rays(separation, whole, coef), 0)
    return Outcome(
        summary=summary,
        coef=recentred(coef, -centre),
        step=recentred(state.hint, -centre),
        root=jnp.where(on_edge, jnp.nan, recentred(factor.root, -centre)),
        theta=None if state.search is None else state.search.theta,
        n_iter=state.iterate.n_iter,
        status=jnp.where(done, status, Status.NOT_CONVERGED),
        pinned=pinned,
        diverged=(separation.null != 0) & separated,
        rays=recentred(cone.T, -centre).T,
        null=recentred(mixture(lost), -centre),
    ).report(whole, matrix.scale, nobs)


def _rounding_error(objective: Objective, coef: Array, factor: Factor) -> Array:
    """How far the rounding of the score could move the optimum, by `Objective.size`.

    Rows with huge means can drown the score of the others, which then looks like zero anywhere.
    """
    rows, likelihood = objective.rows, objective.likelihood
    slopes = rows.weighted(jnp.abs(likelihood.expansion(rows.y, objective.predictor(coef))[1]))
    # Errors of random sign add in squares.
    largest = jnp.maximum(slopes.max(), jnp.finfo(coef.dtype).tiny)
    terms = jnp.sqrt(objective.design.squared().rmatvec((slopes / largest) ** 2)) * largest
    errors = tolerances(coef.dtype).eps * terms
    worst = jnp.argmax(errors * jnp.linalg.norm(factor.root, axis=1))
    return objective.size(coef, solve(factor.root, errors * (jnp.arange(len(coef)) == worst)))


def _unalias(rank: Factor, pinned: Array, coef: Array) -> Array:
    """The coefficients that give the same linear predictor without the aliased columns."""
    coef = jnp.where(jnp.isfinite(coef).all(), coef, 0)
    return jnp.where(pinned, 0, coef - dot(rank.U, jnp.where(pinned, coef, 0)))


def _start(whole: Objective, rank: Factor, guess: Array, typical: Array, intercept: bool) -> Array:
    """The first pass's iterate, or if it is better, the least-squares fit to a constant mean."""
    rows, likelihood = whole.rows, whole.likelihood
    target = jnp.where(rows.present, likelihood.link(typical) - rows.offset, 0)
    flat = solve(rank.root, whole.design.rmatvec(target))
    if intercept:
        shifted = rows._replace(offset=whole.predictor(flat))
        flat = flat.at[0].add(
            jnp.where(rank.kept[0], null_intercept(likelihood, shifted, typical), 0)
        )
    values = lax.map(lambda coef: whole.first_order(coef)[0], jnp.stack([guess, flat]))
    return jnp.where(values[0] <= jnp.nan_to_num(values[1], nan=jnp.inf), guess, flat)
