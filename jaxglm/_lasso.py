"""The Newton step under an L1 penalty: the minimum of a quadratic plus a kink at each zero.

Accelerated proximal gradient steps find which coefficients are zero, and a linear solve finds the
others, in turns. By conjugate gradients, both ask only for products with the curvature, and so
vectorize where coordinate descent would not.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxglm._control import cond, while_loop
from jaxglm._lanes import any_lane
from jaxglm._linalg import eliminate, iterate, solve
from jaxglm._precision import tolerances
from jaxglm._tree import select

_PROXIMAL_STEPS = 12
_BOLD_ROUNDS = 8
_MAX_ROUNDS = 60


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

    def pull(self, point: "_Point") -> Array:
        """The slope that the penalty does not balance, which is zero at the minimum."""
        force, sign = self.score - point.image, jnp.sign(self.coef + point.step)
        return force - jnp.where(sign == 0, jnp.clip(force, -self.l1, self.l1), sign * self.l1)

    def imbalance(self, point: "_Point") -> Array:
        return (self.pull(point) ** 2 * self.compliance).sum()


class _Point(NamedTuple):
    step: Array
    image: Array  # H step


def lasso_step(model: Quadratic, accuracy: float) -> tuple[Array, Array]:
    """The step, and whether it has cut the unbalanced slope to this fraction, or to rounding."""
    zero = _Point(0 * model.score, 0 * model.score)
    terms = jnp.where(model.coef == 0, 0, model.l1 + jnp.abs(model.coef) * model.diagonal)
    rounding = ((4 * tolerances(terms.dtype).eps * terms) ** 2 * model.compliance).sum()
    goal = accuracy**2 * model.imbalance(zero) + rounding

    direct, q = model.matrix is not None, len(terms)
    Carry = tuple[Array, _Point, Array, Array]

    def unfinished(carry: Carry) -> Array:
        most = _MAX_ROUNDS + 8 * q * direct
        return any_lane(model.imbalance(carry[1]) > goal) & (carry[0] < most)

    def round_(carry: Carry) -> Carry:
        rounds, start, stiffness, blocked = carry
        point, stiffness = _proximal(
            model, start, stiffness, goal, direct & (rounds >= _BOLD_ROUNDS)
        )
        if direct:
            # Changing many zeros at once can go on for ever. One at a time, it comes to an end.
            point = select(
                rounds < _BOLD_ROUNDS, point, select(blocked, start, _admit(model, start))
            )
        # Long solves are wasted while the zeros are still changing.
        steps = jnp.minimum(12 * 1.4**rounds, min(3 * q + 20, 1000))
        needed = model.imbalance(point) > goal
        new = cond(any_lane(needed), lambda: _on_support(model, point, goal, steps), lambda: point)
        blocked = ((model.coef + new.step == 0) & (new.step != point.step)).any()
        return rounds + 1, select(needed, new, point), stiffness, blocked

    first = jnp.array(0), zero, jnp.ones_like(goal), goal < 0
    point = while_loop(unfinished, round_, first)[1]
    return point.step, model.imbalance(point) <= goal


def _admit(model: Quadratic, point: _Point) -> _Point:
    """One step of coordinate descent, for the zero that is pulled hardest."""
    pull = jnp.where(model.coef + point.step == 0, model.pull(point), 0)
    hardest = jnp.arange(len(pull)) == jnp.argmax(pull**2 * model.compliance)
    move = jnp.where(hardest, pull * model.compliance, 0)
    return _Point(point.step + move, point.image + model.product(move))


def _proximal(
    model: Quadratic, start: _Point, stiffness: Array, goal: Array, skip: Array
) -> tuple[_Point, Array]:
    """FISTA with restarts. `stiffness` is the most curvature met, relative to the diagonal."""

    class State(NamedTuple):
        point: _Point
        ahead: _Point  # where momentum has carried it
        age: Array
        stiffness: Array

    def advance(carry: tuple[Array, State]) -> tuple[Array, State]:
        count, (point, ahead, age, stiffness) = carry
        rate = model.compliance / stiffness
        target = ahead.step + rate * (model.score - ahead.image)
        step = jnp.clip(-model.coef, target - rate * model.l1, target + rate * model.l1)
        new, move = _Point(step, model.product(step)), step - ahead.step
        met = (move * (new.image - ahead.image)).sum() / (move**2 * model.diagonal).sum()
        age = jnp.where((move * (step - point.step) * model.diagonal).sum() < 0, 0, age + 1)
        onward = _Point(*(x + age / (age + 3) * (x - y) for x, y in zip(new, point, strict=True)))
        state = select(
            met > 1.3 * stiffness,
            State(point, point, 0 * age, jnp.minimum(1.1 * met, len(step))),
            State(new, onward, age, stiffness),
        )
        return count + 1, select(model.imbalance(point) > goal, state, carry[1])

    def unfinished(carry: tuple[Array, State]) -> Array:
        return any_lane(model.imbalance(carry[1].point) > goal) & (
            carry[0] < _PROXIMAL_STEPS * ~skip
        )

    first = State(start, start, 0 * stiffness, stiffness)
    last = while_loop(unfinished, advance, (jnp.array(0), first))[1]
    return last.point, last.stiffness


def _on_support(model: Quadratic, point: _Point, goal: Array, steps: Array) -> _Point:
    """Move the coefficients that are not zero towards their optimum, stopping any that reach it."""
    coef = model.coef + point.step
    stretch = jnp.where((coef != 0) | (model.l1 == 0), jnp.sqrt(model.compliance), 0)
    pull = model.pull(point)
    # Columns on the support may be dependent. The step then runs on until one of them is zero.
    damping = 1000 * tolerances(coef.dtype).eps

    def product(u: Array) -> Array:
        return stretch * model.product(stretch * u) + damping * u

    if model.matrix is None:
        direction = stretch * iterate(product, stretch * pull, goal / 4, steps)
    else:
        damped = model.matrix + jnp.diag(damping * model.diagonal)
        direction = solve(eliminate(damped, stretch == 0).root, pull)
    reach = jnp.where((coef * direction < 0) & (model.l1 > 0), -coef / direction, jnp.inf)

    def attempt(carry: tuple[Array, Array, _Point]) -> tuple[Array, Array, _Point]:
        length = jnp.maximum(carry[1], jnp.minimum(reach.min(), 1))
        step = jnp.where(reach <= length, -model.coef, point.step + length * direction)
        move = step - point.step
        change = model.product(move)
        lower = (move * (change / 2 - pull)).sum() < 0
        shorter = jnp.minimum(length / 4, 64 * reach.min())
        new = select(lower, _Point(step, point.image + change), point)
        return ~lower & (length > reach.min()), shorter, new

    return while_loop(lambda carry: carry[0], attempt, (goal >= 0, jnp.ones_like(goal), point))[2]
