"""The forms in which the scoring loop keeps its curvature, and how each gives a step."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxglm._lasso import Quadratic, lasso_step
from jaxglm._linalg import solve
from jaxglm._objective import Objective
from jaxglm._precision import dot


class Root:
    """A root of the inverse curvature: the step is two products."""

    def kept(
        self, objective: Objective, curvature: Any, coef: Array, expected: Array
    ) -> tuple[Array, Array]:
        """What to keep of a sweep's curvature, and whether that was positive definite."""
        factor = objective.factor(curvature, coef, expected)
        return factor.root, jnp.all(factor.kept | objective.pinned)

    def corrected(self, kept: Array, step: Array, before: Array, after: Array) -> Array:
        """The BFGS update, from the scores before and after a step."""
        whitened, observed = dot(before, kept), dot(before - after, kept)
        bend = (step * (before - after)).sum()
        correction = (whitened * jnp.sqrt(bend / (whitened**2).sum()) - observed) / bend
        return kept + step[:, None] * correction

    def step(
        self, objective: Objective, kept: Array, coef: Array, score: Array
    ) -> tuple[Array, Array]:
        """The step to the minimum of the quadratic model, and whether that was found."""
        return solve(kept, score), jnp.array(True)


class Matrix(Root):
    """The curvature itself, since under an L1 penalty the columns to solve for keep changing."""

    def kept(
        self, objective: Objective, curvature: Any, coef: Array, expected: Array
    ) -> tuple[Array, Array]:
        return curvature, jnp.array(True)

    def corrected(self, kept: Array, step: Array, before: Array, after: Array) -> Array:
        predicted, observed = dot(kept, step), before - after
        gained, lost = (x / jnp.sqrt((step * x).sum()) for x in (observed, predicted))
        return kept + gained[:, None] * gained - lost[:, None] * lost

    def step(
        self, objective: Objective, kept: Array, coef: Array, score: Array
    ) -> tuple[Array, Array]:
        return _penalized_step(objective, lambda v: dot(kept, v), jnp.diagonal(kept), coef, score)


class Operator(Root):
    """Nothing: products with X'WX go through X, which for a wide X is cheaper than forming it."""

    def kept(
        self, objective: Objective, curvature: Any, coef: Array, expected: Array
    ) -> tuple[Array, Array]:
        return jnp.zeros((0, 0), coef.dtype), jnp.array(True)

    def step(
        self, objective: Objective, kept: Array, coef: Array, score: Array
    ) -> tuple[Array, Array]:
        design, weights = objective.design, objective.curvatures(coef)
        assert objective.shrinkage is not None
        l2 = objective.shrinkage.l2

        def product(v: Array) -> Array:
            return design.rmatvec(weights * design.matvec(v)) + l2 * v

        diagonal = design.squared().rmatvec(weights) + l2
        return _penalized_step(objective, product, diagonal, coef, score)


def _penalized_step(
    objective: Objective, product: Any, diagonal: Array, coef: Array, score: Array
) -> tuple[Array, Array]:
    assert objective.shrinkage is not None
    l1 = 0 * score if objective.shrinkage.l1 is None else objective.shrinkage.l1
    # A column that is zero on this fit's rows has no curvature, and its penalty takes it to zero.
    flat = ~objective.pinned & ~(diagonal > 0)
    diagonal = jnp.where(objective.pinned | flat, 0, diagonal)
    model = Quadratic(product, diagonal, jnp.where(diagonal > 0, coef, 0), score, l1)
    step, found = lasso_step(model, 1e-7 if objective.careful else 1e-2)
    idle = (l1 > 0) & (jnp.abs(score) <= l1)
    return jnp.where(flat & idle, -coef, step), found & jnp.all(~flat | idle)


FORMS = {"root": Root(), "matrix": Matrix(), "operator": Operator()}
