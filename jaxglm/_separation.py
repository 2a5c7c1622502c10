"""Proving that no finite estimate exists.

Some rows are fitted best at an infinite linear predictor: a zero count under the log link, say.
They are separated if some direction in the coefficients moves each of them that way and moves no
other row. The likelihood then rises without end, towards the fit of the remaining rows alone.
The iterates only suggest which rows; the verdict rests on finding such a direction.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxglm._control import while_loop
from jaxglm._lanes import any_lane
from jaxglm._linalg import mixture, null_space, orthogonalize
from jaxglm._objective import Objective
from jaxglm._precision import dot, tolerances
from jaxglm._tree import select

_MAX_TRIES = 4
_INSIDE = 0.99  # of the way to the edge of the cone, so that every separated row still moves


class Separation(NamedTuple):
    rows: Array  # (n,) the separated rows
    direction: Array  # (q,) moves all of them outwards, and no other
    pinned: Array  # (q,) columns that are aliased on the remaining rows
    null: Array  # (q,) a random direction that moves none of the remaining rows

    @staticmethod
    def none(whole: Objective) -> Separation:
        zeros = jnp.zeros(whole.pinned.shape, whole.rows.y.dtype)
        return Separation(jnp.zeros(whole.rows.y.shape, bool), zeros, whole.pinned, zeros)

    def remainder(self, whole: Objective) -> Objective:
        return whole._replace(rows=whole.rows.without(self.rows), pinned=self.pinned)


def extend(
    known: Separation, whole: Objective, coef: Array, step: Array, active: Array
) -> Separation:
    """Look for more separated rows, among those that `step` moves out or `coef` has put far out."""
    design, rows, likelihood = whole.design, whole.rows, whole.likelihood
    limits = tolerances(coef.dtype)
    held = whole.pinned if whole.shrinkage is None else whole.pinned | whole.shrinkage.penalized
    live = rows.present & ~known.rows
    eta = whole.predictor(coef)
    sign = jnp.where(rows.present, likelihood.limit(rows.y, eta)[1], 0)
    slope = jnp.where(live, likelihood.expansion(rows.y, eta)[1], 0)
    pull = jnp.abs(slope)
    outward = sign * whole.moves(coef, step) > 1e-3
    suspects = live & (sign != 0) & (outward | (pull <= limits.eps**0.4 * pull.max()))

    def attempt(carry: tuple[Array, Array, Separation]) -> tuple[Array, Array, Separation]:
        tries, suspects, found = carry
        rest = jnp.where(live & ~suspects, 1, 0).astype(coef.dtype)
        factor = orthogonalize(design, rest, held)
        null = null_space(factor, design, rest, held)

        def outwards(guess: Array) -> tuple[Array, Array]:
            direction = dot(null, guess)
            rounding = 4 * limits.alias * design.absolute().matvec(dot(abs(null), abs(guess)))
            return direction, suspects & (sign * design.matvec(direction) > rounding)

        by_step, by_coef = outwards(step), outwards(coef)
        direction, moved = select(by_step[1].sum() >= by_coef[1].sum(), by_step, by_coef)
        moves = design.matvec(direction)
        downhill = rows.weighted(jnp.where(suspects, slope * moves, 0)).sum() <= 0
        proved = moved.any() & (moved == suspects).all() & downhill & factor.accurate

        # Enough of the earlier direction keeps the earlier rows moving out.
        against = -moves / design.matvec(known.direction)
        direction += 2 * jnp.where(known.rows, against, 0).max(initial=0) * known.direction
        direction += known.direction
        new = Separation(
            known.rows | suspects,
            direction,
            whole.pinned | (~factor.kept & ~held),
            mixture(null),
        )
        return tries + 1, moved & (moved != suspects).any(), select(proved, new, found)

    def unsettled(carry: tuple[Array, Array, Separation]) -> Array:
        return any_lane(carry[1].any()) & (carry[0] < _MAX_TRIES)

    return while_loop(unsettled, attempt, (jnp.array(0), suspects & active, known))[2]


def near_limit(separation: Separation, whole: Objective, coef: Array) -> Array:
    """Move the coefficients out until every separated row is fitted all but exactly."""
    likelihood, rows = whole.likelihood, whole.rows
    eta = whole.predictor(coef)
    end, _ = likelihood.limit(rows.y, eta)
    gap = tolerances(coef.dtype).eps ** 0.7
    target = likelihood.link(jnp.where(end == likelihood.means[0], end + gap, end - gap))
    if not likelihood.link.has_units:  # a heavy tail would take the other rows' digits with it
        target = jnp.clip(target, -(gap**-0.5), gap**-0.5)
    distance = (target - eta) / whole.design.matvec(separation.direction)
    return coef + jnp.where(separation.rows, distance, 0).max(initial=0) * separation.direction


def rays(separation: Separation, whole: Objective, coef: Array) -> Array:
    """(2, q) Two directions in which the likelihood keeps rising, as far apart as can be found.

    Such directions form a cone. A linear function of the coefficients is estimable if neither of
    these changes it, has an infinite estimate if both move it one way, and else has none at all.
    """
    out, direction, null = separation.rows, separation.direction, separation.null
    moves = whole.design.matvec(direction)
    ratios = whole.design.matvec(null) / moves
    least, most = jnp.where(out, ratios, jnp.inf).min(), jnp.where(out, ratios, -jnp.inf).max()
    wide = most - least > tolerances(coef.dtype).noise * (abs(most) + abs(least))
    sideways = jnp.where(wide, (2 * null - (most + least) * direction) / (most - least), 0)
    # Long enough to move each row by as much again as it is out already.
    length = jnp.where(out, jnp.maximum(abs(whole.predictor(coef)), 1) / abs(moves), 0).max()
    return length * jnp.stack([direction - _INSIDE * sideways, direction + _INSIDE * sideways])


def limit_deviance(separation: Separation, whole: Objective, coef: Array) -> Array:
    """The separated rows' share of the deviance: zero, but for the Gaussian family."""
    rows = whole.rows
    miss = rows.y - whole.likelihood.limit(rows.y, whole.predictor(coef))[0]
    return rows.weighted(jnp.where(separation.rows, miss**2, 0)).sum()
