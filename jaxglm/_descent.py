"""Minimizing the loss with an optax optimizer."""

import functools
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
lazy import optax

from jaxglm._control import while_loop
from jaxglm._data import Rows
from jaxglm._objective import Objective
from jaxglm._precision import tolerances
from jaxglm._random import integers_below, key_words
from jaxglm._scoring import check_stopping
from jaxglm._start import typical_mean
from jaxglm._tree import Record, select, static

_WIDEST_COVARIANCE = 1000


class Descent(Record):
    """A solver that minimizes the negative log-likelihood with an optax optimizer.

    It works on standardized coefficients and an average loss, so that the usual learning rates
    suit any units. The status is `CONVERGED` only if a Newton step confirms the optimum.

    Attributes:
        optimizer: any optax optimizer. The default is L-BFGS, or Adam with minibatches. Keep one
            object and reuse it, since each new one is compiled anew.
        max_iter: the most updates.
        tol: the change in the linear predictor at which to stop: by default 1e-8 for L-BFGS, 1e-6
            for other optimizers and 1e-3 with minibatches, and at least 1e-5 in float32.
        batch_size: rows per update, drawn with `key`; None for all of them.
        covariance: whether to compute standard errors; by default, up to 1,000 coefficients.
            Without them no q by q matrix is formed, and aliasing and separation go undiagnosed.

    >>> import optax
    >>> X, y = crabs[["width"]], crabs.has_satellite
    >>> jaxglm.fit(X, y, "binomial", solver=jaxglm.Descent(optax.adam(0.03))).coef.round(3)
    array([-12.351,   0.497])
    """

    optimizer: Any = static(default=None)
    max_iter: int = static(default=10_000)
    tol: float | None = static(default=None)
    batch_size: int | None = static(default=None)
    key: Any = None
    covariance: bool | None = static(default=None)

    def __post_init__(self) -> None:
        check_stopping(self.max_iter, self.tol)
        if self.optimizer is not None and not hasattr(self.optimizer, "update"):
            raise TypeError("`optimizer` must be an optax optimizer, such as optax.adam(0.03).")
        if self.batch_size is not None and (
            operator.index(self.batch_size) < 1 or self.key is None
        ):
            raise ValueError("Minibatches need a positive `batch_size` and a `key`.")
        if self.key is not None:
            vars(self)["key"] = key_words(self.key)

    def wants_covariance(self, q: int) -> bool:
        return q <= _WIDEST_COVARIANCE if self.covariance is None else self.covariance

    def tolerance(self, like: Array) -> float:
        default = 1e-3 if self.batch_size else 0 if self.optimizer is None else 1e-6
        return self.tol or max(default, tolerances(like.dtype).step)


class Descended(NamedTuple):
    coef: Array
    n_iter: Array


def descend(
    objective: Objective, start: Descended, mean_squares: Array, active: Array, solver: Descent
) -> Descended:
    """Run the optimizer until the gradient is small. The caller judges where it has arrived."""
    rows, likelihood, n = objective.rows, objective.likelihood, len(objective.rows.y)
    size = solver.batch_size if solver.batch_size and solver.batch_size < n else None
    default = optax.lbfgs()
    if solver.batch_size:
        default = optax.adam(optax.exponential_decay(0.05, solver.max_iter, 1e-4))
    optimizer = optax.with_extra_args_support(solver.optimizer or default)

    # Coordinates in which the optimum is about 1 away, and the curvature is about 1.
    typical = likelihood.link(typical_mean(likelihood, rows))
    unit = jnp.ones_like(typical)
    if likelihood.link.has_units:
        spread = rows.average(jnp.abs(rows.y - objective.predictor(start.coef)))
        unit = (
            likelihood.clearance(typical)
            if likelihood.has_edges
            else jnp.where(spread > 0, spread, 1)
        )
    curvature = rows.weights.sum() * likelihood.information(typical)
    ridge = 0 if objective.shrinkage is None else objective.shrinkage.l2 / curvature
    stretch = jnp.where(objective.pinned, 0, unit * lax.rsqrt(mean_squares + ridge))

    def evaluate(objective: Objective, u: Array) -> tuple[Array, Array]:
        value, score = objective.first_order(start.coef + stretch * u)
        return value / (curvature * unit**2), -score * stretch / (curvature * unit**2)

    def minibatch(step: Array) -> Objective:
        assert size is not None
        key = jax.random.fold_in(jax.random.wrap_key_data(solver.key, impl="threefry2x32"), step)
        present = jnp.cumsum(rows.present, dtype=jnp.int32)
        at = jnp.searchsorted(present, integers_below(key, jnp.full(size, present[-1])) + 1)
        some = Rows(rows.y[at], rows.weights[at] * present[-1] / size, rows.offset[at])
        return objective._replace(design=objective.design.take(at), rows=some)

    class State(NamedTuple):
        u: Array
        value: Array
        gradient: Array
        inner: Any
        steps: Array

    def update(state: State) -> State:
        current = objective if size is None else minibatch(state.steps)
        value, gradient = (
            (state.value, state.gradient) if size is None else evaluate(current, state.u)
        )

        @jax.custom_jvp
        def value_fn(u: Array) -> Array:
            return evaluate(current, u)[0]

        @value_fn.defjvp
        def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
            value, gradient = evaluate(current, *primals)
            return value, (gradient * tangents[0]).sum()

        step, inner = optimizer.update(
            gradient, state.inner, state.u, value=value, grad=gradient, value_fn=value_fn
        )
        inner = jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), inner, state.inner)
        step = step.astype(state.u.dtype)
        if likelihood.has_edges:
            step *= _fraction_inside(objective, start.coef + stretch * state.u, stretch * step)
        if size is None:
            # A line search has been to the new point already.
            kept = [optax.tree_utils.tree_get(inner, name) for name in ("value", "grad")]
            reusable = (
                solver.optimizer is None and not solver.batch_size and not likelihood.has_edges
            )
            value, gradient = kept if reusable else evaluate(objective, state.u + step)
        return State(state.u + step, value, gradient, inner, state.steps + 1)

    def epoch(state: State) -> State:
        end = jnp.minimum(state.steps + n // (size or n), solver.max_iter)
        state = while_loop(lambda state: state.steps < end, update, state)
        value, gradient = evaluate(objective, state.u)
        return state._replace(value=value, gradient=gradient)

    def running(state: State) -> Array:
        large = jnp.linalg.norm(state.gradient) > solver.tolerance(unit) / 10
        return active & large & (state.steps < solver.max_iter)

    def guarded(advance: Any, carry: tuple[State, Array]) -> tuple[State, Array]:
        """Stop at the last finite point, or once steps no longer move it."""
        new = advance(carry[0])
        finite = jnp.isfinite(new.value + new.gradient.sum())
        moving = (new.u != carry[0].u).any() | (solver.optimizer is not None)
        return select(finite, new, carry[0]), finite & moving

    u = jnp.zeros_like(start.coef)
    inner = jax.tree.map(lambda x: jnp.asarray(x, jnp.asarray(x).dtype), optimizer.init(u))
    first = State(u, *evaluate(objective, u), inner, start.n_iter)
    end, _ = while_loop(
        lambda carry: carry[1] & running(carry[0]),
        functools.partial(guarded, update if size is None else epoch),
        (first, jnp.array(True)),
    )
    return Descended(start.coef + stretch * end.u, end.steps)


def _fraction_inside(objective: Objective, coef: Array, step: Array) -> Array:
    """How much of a step leaves every mean valid."""
    eta, move = objective.predictor(coef), objective.design.matvec(step)
    ends = objective.likelihood.ends(eta)
    room = jnp.where(move > 0, ends.max() - eta, eta - ends.min()) / jnp.abs(move)
    limit = jnp.where(objective.rows.present, room, jnp.inf).min()
    return jnp.where(limit > 1, 1, limit / 2)
