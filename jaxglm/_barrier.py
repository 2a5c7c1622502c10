"""A logarithmic barrier, for optima on the edge of the valid means."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jaxglm._calculus import with_curvature
from jaxglm._data import Rows
from jaxglm._design import Design
from jaxglm._likelihood import Likelihood
from jaxglm._precision import tolerances
from jaxglm._status import Status
from jaxglm._tree import Record

type Expansion = tuple[Array, Array, Array]

_FIRST_STRENGTH = 1e-2
_DECAY = 1e-2


class Barrier(Record):
    """Holds each row off any edge where its own loss stays finite, and so would let it through.

    Close to an edge the objective continues as a parabola. It is then finite everywhere, and a
    fit that starts among invalid means is pulled back. At strength zero nothing is changed.
    """

    strength: Array
    typical: Array  # a valid mean, for rows whose response is not one
    rounding: Array  # the rounding error of the linear predictors
    gap: Array  # from the closest row to an edge, at the optimum under the barrier before
    anchor: Array  # (q,) the latest optimum with every row clear of the edges

    @staticmethod
    def first(typical: Array, coef: Array) -> Barrier:
        zero = jnp.zeros_like(typical)
        return Barrier(zero + _FIRST_STRENGTH, typical, zero, zero + jnp.inf, coef)

    def _reference(self, likelihood: Likelihood, y: Array) -> Array:
        """A valid linear predictor for each row, which sets the scale of its barrier."""
        lowest, highest = likelihood.means
        return likelihood.link(jnp.where((lowest < y) & (y < highest), y, self.typical))

    def resolution(self, likelihood: Likelihood, y: Array) -> Array:
        """The smallest distance from an edge against which steps can be measured."""
        room = likelihood.clearance(self._reference(likelihood, y))
        noise = self.rounding / tolerances(room.dtype).noise
        return jnp.where(self.strength > 0, jnp.sqrt(self.strength) * room + noise, 0)

    def gaps(self, likelihood: Likelihood, y: Array, eta: Array) -> Array:
        """(2, n) The distance to each edge relative to the reference's; 1 if it needs no wall."""
        ends = likelihood.ends(eta)[:, None]
        soft = jnp.isfinite(ends) & jnp.isfinite(likelihood.half_deviance(y, ends))
        ends = jnp.where(soft, ends, 0)
        return jnp.where(soft, (eta - ends) / (self._reference(likelihood, y) - ends), 1)

    def added(
        self, expand: Callable[[Array], Expansion], likelihood: Likelihood, y: Array, eta: Array
    ) -> Expansion:
        """The loss, slope and curvature that `expand` gives, with the barrier's added."""
        reference, ends = self._reference(likelihood, y), likelihood.ends(eta)
        room = likelihood.clearance(reference)
        margin = self.strength * room * 1e-3 + self.rounding
        on = self.strength > 0
        inside = jnp.where(on, jnp.clip(eta, ends.min() + margin, ends.max() - margin), eta)
        height = self.strength * likelihood.information(reference) * room**2

        def wall(eta: Array) -> Array:
            return -height * jnp.log(self.gaps(likelihood, y, eta)).sum(axis=0)

        loss, slope, curvature = (
            own + jnp.where(on, added, 0)
            for own, added in zip(expand(inside), with_curvature(wall, inside), strict=True)
        )
        beyond = eta - inside
        curvature = jnp.where(beyond == 0, curvature, jnp.maximum(curvature, height / margin**2))
        return (
            loss + beyond * (slope + beyond * curvature / 2),
            slope + beyond * curvature,
            curvature,
        )

    def lowered(
        self, design: Design, likelihood: Likelihood, rows: Rows, coef: Array
    ) -> tuple[Barrier, Array, Array]:
        """From the optimum under this barrier: the next one, a status, and the optimum made valid.

        The status is `NOT_CONVERGED` until the barrier is as low as rounding allows. Then either
        a row has followed it down to an edge, or one more fit is made without it.
        """
        limits = tolerances(coef.dtype)
        terms = design.absolute().matvec(jnp.abs(coef)) + jnp.abs(rows.offset)
        rounding = 2 * limits.eps * jnp.where(rows.present, terms, 0).max()
        room = likelihood.clearance(likelihood.link(self.typical))
        strength = self.strength * _DECAY
        strength = jnp.where(strength < 10 * (rounding / room + limits.eps), 0, strength)

        eta = design.matvec(coef) + rows.offset
        gap = jnp.where(rows.present, self.gaps(likelihood, rows.y, eta), 1).min()
        on_edge = (strength == 0) & ((gap < self.gap / 2) | (gap < 10 * self.strength))
        status = jnp.where(on_edge & (gap > -limits.noise), Status.BOUNDARY, Status.NOT_CONVERGED)
        status = jnp.where(self.strength == 0, Status.CONVERGED, status)

        # A row may have slipped a hair past its edge. Step back towards an optimum where none had.
        here = likelihood.clearance(eta)
        there = likelihood.clearance(design.matvec(self.anchor) + rows.offset)
        slipped = rows.present & (here < rounding) & (self.strength > 0)
        back = jnp.where(slipped & (there > rounding), (rounding - here) / (there - here), 0).max()
        anchor = jnp.where(slipped.any(), self.anchor, coef)
        valid = coef + back * (self.anchor - coef)
        return Barrier(strength, self.typical, rounding, gap, anchor), status, valid
