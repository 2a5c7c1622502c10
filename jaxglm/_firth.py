"""Mean bias reduction, by turns with the coefficients.

Firth's adjustment adds h mu'' / (2 mu') to the score of a row with leverage h. With the leverages
held fixed that is the slope of a loss, which the scoring loop can minimize like any other. So the
estimate is the fit whose leverages are those that it was fitted with.
"""

from typing import ClassVar

import jax.numpy as jnp
from jax import Array

from jaxglm._linalg import solve
from jaxglm._objective import Objective
from jaxglm._precision import tolerances
from jaxglm._tree import Record, select


class Leverages(Record):
    """The search for that fixed point, with Anderson's acceleration. All are per unit of weight."""

    current: Array  # (n,)
    found: Array  # (n,) at the fit of the turn before
    shortfall: Array  # (n,) from that turn's `current` to `found`
    size: Array  # of the step that it called for
    settled: Array

    theta: ClassVar = None
    hopeless: ClassVar = False
    max_turns: ClassVar = 60

    @staticmethod
    def equal(objective: Objective) -> Leverages:
        rows = objective.rows
        current = jnp.where(rows.present, (~objective.pinned).sum() / rows.weights.sum(), 0)
        far = jnp.full_like(objective.unit, jnp.inf)
        return Leverages(current, current, 0 * current, far, far < 0)

    def applied(self, objective: Objective) -> Objective:
        return objective._replace(rows=objective.rows._replace(leverage=self.current))

    def reopened(self) -> Leverages:
        """From the same leverages, for an objective that has changed."""
        far = self.size + jnp.inf
        return self._replace(shortfall=0 * self.shortfall, size=far, settled=far < 0)

    def turn(self, objective: Objective, coef: Array, active: Array) -> Leverages:
        """Propose the next leverages from a fit that has converged at the current ones."""
        design, rows, likelihood = objective.design, objective.rows, objective.likelihood
        eta, root = objective.predictor(coef), objective.unadjusted().root(coef, jnp.array(True))
        found = jnp.where(rows.present, likelihood.information(eta) * design.row_variances(root), 0)
        shortfall = found - self.current
        push = design.rmatvec(rows.weighted(shortfall * likelihood.adjustment(eta)[1]))
        size, limits = objective.size(coef, solve(root, push)), tolerances(coef.dtype)
        settled = (size <= limits.step) | ((size <= limits.noise) & (size >= self.size))

        change = rows.weighted(shortfall - self.shortfall)
        mix = (rows.weighted(shortfall) * change).sum() / (change**2).sum()
        # While shortfalls keep their direction, the fixed point lies ahead even if they grow.
        onward = (rows.weighted(shortfall) * rows.weighted(self.shortfall)).sum() > 0
        mix = jnp.where(onward & (mix > 0), 0, jnp.clip(mix, -20, 0.9))
        mix = jnp.where(jnp.isfinite(self.size + mix), mix, 0)
        proposed = jnp.clip(found - mix * (found - self.found), found / 2, 2 * found)
        current = jnp.where(settled, self.current, proposed)
        return select(active, Leverages(current, found, shortfall, size, settled), self)
