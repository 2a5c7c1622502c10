"""The Newton step under an L1 penalty: the minimum of a quadratic plus a kink at each zero.

Each round frees every zero that is pulled hard enough, solves for the free coefficients, and solves
again without those that have crossed zero. Levenberg's damping makes that go downhill even when the
free columns are dependent. By conjugate gradients it needs only products with the curvature, and so
vectorizes where coordinate descent would not.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxglm._control import while_loop
from jaxglm._linalg import eliminate, iterate, solve
from jaxglm._precision import tolerances
from jaxglm._tree import select

_MAX_ROUNDS = 200
_MAX_SOLVES = 10  # in a round
_MAX_PRODUCTS = 500  # in a solve


class Quadratic(NamedTuple):
    """d'Hd / 2 - score'd + sum(l1 |coef + d|), as a function of the step d."""

    product: Callable[[Array], Array]  # with H
    diagonal: Array  # of H; zero for a coefficient that must not move
    coef: Array
    score: Array
    l1: Array
    matrix: Array | None = None  # H, if it is to be factored

    @property
    def compliance(self) -> Array:
        return jnp.where(self.diagonal > 0, 1 / self.diagonal, 0)

    def pull(self, point: _Point) -> Array:
        """The slope that the penalty does not balance, which is zero at the minimum."""
        force, sign = self.score - point.image, jnp.sign(self.coef + point.step)
        return force - jnp.where(sign == 0, jnp.clip(force, -self.l1, self.l1), sign * self.l1)

    def imbalance(self, point: _Point) -> Array:
        return (self.pull(point) ** 2 * self.compliance).sum()


class _Point(NamedTuple):
    step: Array
    image: Array  # H step


def lasso_step(model: Quadratic, accuracy: float) -> tuple[Array, Array]:
    """The step, and whether it has cut the unbalanced slope to this fraction, or to rounding."""
    zero, eps = _Point(0 * model.score, 0 * model.score), tolerances(model.score.dtype).eps
    terms = jnp.where(model.coef == 0, 0, model.l1 + jnp.abs(model.coef) * model.diagonal)
    goal = accuracy**2 * model.imbalance(zero) + ((4 * eps * terms) ** 2 * model.compliance).sum()
    type Carry = tuple[Array, _Point, Array]

    def unfinished(carry: Carry) -> Array:
        return (model.imbalance(carry[1]) > goal) & (carry[0] < _MAX_ROUNDS)

    def round_(carry: Carry) -> Carry:
        rounds, point, damping = carry
        new, solves, lower = _damped(model, point, damping, goal, unfinished(carry))
        damping *= jnp.where(lower, jnp.where(solves <= 3, 0.1, 0.3), 10)
        return rounds + 1, select(lower, new, point), jnp.maximum(damping, 1000 * eps)

    damping = jnp.full_like(goal, 0.1 if model.matrix is None else 1e-3)
    point = while_loop(unfinished, round_, (jnp.array(0), zero, damping))[1]
    return point.step, model.imbalance(point) <= goal


def _damped(
    model: Quadratic, start: _Point, damping: Array, goal: Array, active: Array
) -> tuple[_Point, Array, Array]:
    """One round: where it ends, how many solves that took, and whether the model is lower there."""
    coef, pull = model.coef + start.step, model.pull(start)
    signs = jnp.where(coef == 0, jnp.sign(pull), jnp.sign(coef))
    enough = jnp.maximum(goal / 4, model.imbalance(start) / 100)
    ridge = damping * model.diagonal

    class State(NamedTuple):
        move: Array
        image: Array  # H move
        free: Array
        solves: Array
        going: Array

    def advance(state: State) -> State:
        stretch = jnp.where(state.free & state.going, jnp.sqrt(model.compliance), 0)
        force = pull - state.image - ridge * state.move
        if model.matrix is None:

            def product(u: Array) -> Array:
                return stretch * model.product(stretch * u) + damping * u

            change = stretch * iterate(product, stretch * force, enough, _MAX_PRODUCTS)
        else:
            change = solve(eliminate(model.matrix + jnp.diag(ridge), stretch == 0).root, force)
        crossed = ((coef + (state.move + change)) * signs < 0) & (model.l1 > 0)
        move = jnp.where(crossed, -coef, state.move + change)
        going = crossed.any() & (state.solves + 1 < _MAX_SOLVES)
        return State(move, model.product(move), state.free & ~crossed, state.solves + 1, going)

    first = State(0 * coef, 0 * coef, (signs != 0) | (model.l1 == 0), jnp.array(0), active)
    end = while_loop(lambda state: state.going, advance, first)
    step = jnp.where(coef + end.move == 0, -model.coef, start.step + end.move)
    lower = (end.move * (pull - end.image / 2)).sum() > 0
    return _Point(step, start.image + end.image), end.solves, lower
