"""A logarithmic barrier, for optima on the edge of the valid means."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jaxglm._calculus import with_curvature
from jaxglm._likelihood import Likelihood
from jaxglm._precision import tolerances
from jaxglm._tree import Record

Expansion = tuple[Array, Array, Array]

FIRST_STRENGTH = 1e-2
DECAY = 1e-2


class Barrier(Record):
    """Holds each row off any edge where its own loss stays finite, and so would let it through.

    Close to an edge the objective continues as a parabola. It is then finite everywhere, and a
    fit that starts among invalid means is pulled back. At strength zero nothing is changed.
    """

    strength: Array
    typical: Array  # a valid mean, for rows whose response is not one

    @property
    def is_last(self) -> Array:
        return self.strength <= tolerances(self.strength.dtype).eps ** 0.72

    def _reference(self, likelihood: Likelihood, y: Array) -> Array:
        """A valid linear predictor for each row, which sets the scale of its barrier."""
        lowest, highest = likelihood.means
        return likelihood.link(jnp.where((lowest < y) & (y < highest), y, self.typical))

    def resolution(self, likelihood: Likelihood, y: Array) -> Array:
        """The distance from an edge within which a row's position no longer matters."""
        return jnp.sqrt(self.strength) * likelihood.clearance(self._reference(likelihood, y))

    def gaps(self, likelihood: Likelihood, y: Array, eta: Array) -> Array:
        """(2, n) The distance to each edge relative to the reference's; 1 if it needs no barrier."""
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
        eps = tolerances(eta.dtype).eps
        margin = self.strength * room * 1e-3 + 2 * eps * jnp.where(jnp.isinf(ends), 0, ends).max()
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
        return loss + beyond * (slope + beyond * curvature / 2), slope + beyond * curvature, curvature
