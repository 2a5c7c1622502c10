"""The scoring loop: damped Newton steps for one fit. Everything else is `vmap` over it."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxglm._control import cond, while_loop
from jaxglm._curvature import FORMS
from jaxglm._lanes import any_lane, share
from jaxglm._objective import Objective
from jaxglm._precision import tolerances
from jaxglm._tree import Record, select, static

_SHORTEST = 2.0**-50  # the fraction of a step at which backtracking gives up
_STRAGGLERS = 1 / 8  # a block does not wait for this share of its fits, if they are slow


class Fisher(Record):
    """Fisher scoring with step control, the default solver.

    It stops once no linear predictor would change by more than `tol`, relative to its own scale:
    by default 1e-8 in float64 and 1e-5 in float32. After the first step it uses the observed
    curvature where that is positive definite, which converges faster under non-canonical links.

    >>> X, y = [[1.0], [2.0], [3.0]], [2, 3, 7]
    >>> bool(jaxglm.fit(X, y, "poisson", solver=jaxglm.Fisher(max_iter=20, tol=1e-6)).converged)
    True
    """

    max_iter: int = static(default=1000)
    tol: float | None = static(default=None)

    def __post_init__(self) -> None:
        check_stopping(self.max_iter, self.tol)

    def wants_covariance(self, q: int) -> bool:
        return True

    def tolerance(self, like: Array) -> float:
        return self.tol or tolerances(like.dtype).step


def check_stopping(max_iter: int, tol: float | None) -> None:
    if not (max_iter >= 1 and max_iter == int(max_iter)):
        raise ValueError(f"max_iter must be a positive whole number, not {max_iter}.")
    if tol is not None and not tol > 0:
        raise ValueError(f"tol must be positive, not {tol}.")


class Schedule(NamedTuple):
    """When the loop stops, and how it saves work."""

    tol: float
    max_iter: Array | int  # accepted steps, counted from the start of the fit
    max_sweeps: int  # passes over the data in this call, accepted or not
    period: int = 1  # steps from one curvature to the next; it comes sooner if progress is slow
    stale: float = 0.0  # a step predicted to be smaller than this gets no new curvature


class Iterate(NamedTuple):
    """The last accepted point, and the step proposed from it."""

    coef: Array
    value: Array  # the objective at `coef`; infinite until it has been evaluated
    step: Array
    length: Array  # the fraction of the step to try next
    size: Array  # of the whole step, by `Objective.size`
    score: Array  # at `coef`
    ratio: Array  # of this step's size to the one before
    curvature: Array  # in the objective's form
    drift: Array  # the distance moved since `curvature` was computed; infinite if it is of no use
    expected: Array  # whether the next curvature is the expected one
    n_iter: Array
    converged: Array
    stalled: Array

    @staticmethod
    def at(coef: Array, n_iter: Array | int = 0) -> Iterate:
        zero = jnp.zeros((), coef.dtype)
        far, no = zero + jnp.inf, jnp.array(False)
        return Iterate(
            coef=coef,
            value=far,
            step=jnp.zeros_like(coef),
            length=zero + 1,
            size=zero,
            score=jnp.zeros_like(coef),
            ratio=zero + 1,
            curvature=jnp.zeros((len(coef), len(coef)), coef.dtype),
            drift=far,
            expected=jnp.asarray(n_iter) == 0,
            n_iter=jnp.asarray(n_iter, jnp.int32),
            converged=no,
            stalled=no,
        )

    @property
    def estimate(self) -> Array:
        """The best coefficients so far. The step that showed convergence is small, and safe."""
        return jnp.where(self.converged, self.coef + self.step, self.coef)

    def resumed(self) -> Iterate:
        """The estimate and its curvature, as the start for a slightly different objective."""
        return Iterate.at(self.estimate, self.n_iter)._replace(
            size=self.size,
            ratio=jnp.where(self.converged, 0, self.ratio),
            curvature=self.curvature,
            drift=self.drift + self.size,
        )


def score(objective: Objective, state: Iterate, active: Array, schedule: Schedule) -> Iterate:
    """Minimize the objective from `state`, unless this lane is not `active`."""

    def running(state: Iterate) -> Array:
        return active & ~state.converged & ~state.stalled & (state.n_iter < schedule.max_iter)

    def waited_for(state: Iterate) -> Array:
        if objective.careful:
            return running(state)
        slow = running(state) & (state.n_iter >= 3) & (state.size > 0.1)
        if schedule.period == 1:  # with stale curvature, steps shrink too unevenly to judge by
            slow &= state.ratio > 0.4
        return running(state) & (~slow | (share(slow) > _STRAGGLERS))

    def keep_going(carry: tuple[Array, Iterate]) -> Array:
        sweeps, state = carry
        return any_lane(waited_for(state)) & (sweeps < schedule.max_sweeps)

    def iterate(carry: tuple[Array, Iterate]) -> tuple[Array, Iterate]:
        sweeps, state = carry
        new = _advance(objective, state, waited_for(state), schedule)
        return sweeps + 1, select(running(state), new, state)

    return while_loop(keep_going, iterate, (jnp.array(0), state))[1]


def _advance(objective: Objective, state: Iterate, urgent: Array, schedule: Schedule) -> Iterate:
    """Try the proposed step. If it is good, propose the next from there; if not, shorten it."""
    limits, form = tolerances(state.coef.dtype), FORMS[objective.form]
    first = jnp.isinf(state.value)
    coef = state.coef + state.length * state.step
    drift = jnp.where(first, state.drift, state.drift + state.length * state.size)
    # Counting steps, rather than judging each fit, keeps the fits of a block in step.
    due = ((state.n_iter + 1) % schedule.period == 0) & (state.size * state.ratio > schedule.stale)
    slow = (state.ratio > 0.6) & (state.n_iter > 2)
    slow &= objective.is_smooth  # inexact steps shrink too unevenly to judge by
    fresh = due | jnp.isinf(drift) | slow
    always = (schedule.period == 1 and not schedule.stale) or objective.form == "operator"
    wanted = True if always else any_lane(urgent & fresh)
    fresh = (fresh & wanted) | always
    summed = False if objective.form == "operator" else wanted
    value, gradient, curvature = objective.sweep(coef, state.expected, summed)

    def keep(curvature: Array) -> tuple[Array, Array]:
        return form.kept(objective, curvature, coef, state.expected)

    def reuse(_: Array) -> tuple[Array, Array]:
        return stale, jnp.isfinite(drift)

    stale = state.curvature
    if schedule.period > 1 and not always:
        taken = state.length * state.step
        usable = ((taken * (state.score - gradient)).sum() > 0) & (state.size > limits.noise**2)
        corrected = form.corrected(stale, taken, state.score, gradient)
        stale = jnp.where(usable & jnp.isfinite(corrected), corrected, stale)
    new = keep(curvature) if wanted is True else cond(wanted, keep, reuse, curvature)
    kept, definite = select(fresh, new, reuse(curvature))
    step, found = form.step(objective, kept, coef, gradient)
    size = objective.size(coef, step)

    # Near the optimum the objective changes by less than its rounding error. The slopes at the two
    # ends of the step still show whether it went down.
    rise = objective.rise(state.coef, state.step)
    decrement = (state.score * state.step).sum() - rise
    rounding = 64 * limits.eps * jnp.abs(state.value)
    lower = value < state.value - rounding - 1e-4 * state.length * decrement
    level = (value <= state.value + rounding) | (state.length * state.size < 0.01)
    downhill = (gradient * state.step).sum() - rise >= -0.9 * decrement
    downhill |= decrement < limits.eps * rounding  # the slopes too are rounding error
    accepted = jnp.isfinite(value) & jnp.isfinite(size) & (first | lower | (level & downhill))

    age = jnp.where(fresh, 0, drift)
    wary = not objective.likelihood.is_convex and not objective.likelihood.has_edges
    newton = fresh & ~state.expected
    ratio = jnp.where(size < state.size, size / state.size, 1)
    rate = jnp.where(fresh, ratio, jnp.maximum(ratio, state.ratio))
    linear = state.expected | (not objective.is_newton)
    remaining = jnp.where(linear, size, size * jnp.minimum(rate, age + size))
    # Newton steps this small shrink fast, unless they are rounding noise.
    noise = newton & objective.is_newton & ~first & (size <= limits.noise) & (ratio > 0.5)
    close = (remaining <= schedule.tol) & (size <= max(limits.noise, schedule.tol**0.4))
    moved = Iterate(
        coef=coef,
        value=value,
        step=step,
        length=_first_length(objective, size),
        size=size,
        score=gradient,
        ratio=ratio,
        curvature=kept,
        drift=jnp.where(definite, age, jnp.inf),
        expected=(~definite & ~state.expected) | (wary & (size > 1)),
        n_iter=state.n_iter + 1,
        converged=definite & found & (close | noise),
        stalled=(~definite & state.expected & (size <= limits.noise))
        | (~found & (not objective.careful)),
    )
    length = state.length * jnp.where(jnp.isfinite(value + size), 0.5, 0.25)
    floor = ~first & (state.drift == 0) & (state.size <= limits.noise) & (length < 0.1)
    shortened = state._replace(
        length=length, converged=floor, stalled=first | (length * state.size < _SHORTEST)
    )
    return select(accepted, moved, shortened)


def _first_length(objective: Objective, size: Array) -> Array:
    """Far out in a tail the curvature vanishes, and a whole Newton step would be absurd."""
    if objective.likelihood.link.has_units:
        return jnp.ones_like(size)
    return jnp.minimum(
        1, (5 if objective.careful or not objective.likelihood.is_convex else 200) / size
    )
