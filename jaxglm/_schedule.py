"""How the first pass takes its steps: which are cheap, and when the curvature is renewed."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxglm._basis import Basis
from jaxglm._descent import Descended, Descent, descend
from jaxglm._design import scattered_rows
from jaxglm._objective import Objective
from jaxglm._problem import Problem, Settings
from jaxglm._scoring import Iterate, Schedule, score
from jaxglm._start import typical_mean
from jaxglm._tree import cast, select

# From an objective, a solver's state and whether to run: its new state, its coefficients, and
# whether it has finished.
type Minimizer[T] = Callable[[Objective, T, Array], tuple[T, Array, Array]]

_MAX_SWEEPS = 25
_LASSO_PERIOD = 16
_LARGE_PERIOD = 8


def by_descent(basis: Basis, solver: Descent) -> Minimizer[Descended]:
    def minimize(
        objective: Objective, state: Descended, active: Array
    ) -> tuple[Descended, Array, Array]:
        state = descend(objective, state, basis.mean_squares, active, solver)
        return state, state.coef, active

    return minimize


def by_scoring(
    basis: Basis,
    objective: Objective,
    start: Array,
    active: Array,
    problem: Problem,
    settings: Settings,
    rough: bool,
) -> tuple[Iterate, Minimizer[Iterate]]:
    state, turns = Iterate.at(start), problem.takes_turns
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
