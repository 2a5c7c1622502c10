"""The forms in which the scoring loop keeps its curvature, and how each gives a step."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxglm._lasso import Quadratic, lasso_step
from jaxglm._linalg import solve
from jaxglm._objective import Objective
from jaxglm._precision import dot
from jaxglm._tree import cast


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
        model = Quadratic(lambda v: dot(kept, v), jnp.diagonal(kept), coef, score, 0 * score)
        return _penalized_step(
            objective, model if objective.coarse else model._replace(matrix=kept)
        )


class Operator(Root):
    """Nothing: products with X'WX go through X, which for a wide X is cheaper than forming it."""

    def kept(
        self, objective: Objective, curvature: Any, coef: Array, expected: Array
    ) -> tuple[Array, Array]:
        return jnp.zeros((0, 0), coef.dtype), jnp.array(True)

    def step(
        self, objective: Objective, kept: Array, coef: Array, score: Array
    ) -> tuple[Array, Array]:
        assert objective.shrinkage is not None
        l2, weights = objective.shrinkage.l2, objective.curvatures(coef)
        # Only the score needs float64. Dividing by the largest keeps the rest within float32.
        heaviest = _largest(weights)
        design, weights = cast((objective.design, weights / heaviest), jnp.float32)

        def product(v: Array) -> Array:
            # Not `gram_times`, whose chunks are too short for the products of a wide X.
            image = design.rmatvec(weights * design.matvec(cast(v / _largest(v), jnp.float32)))
            return image.astype(v.dtype) * heaviest * _largest(v) + l2 * v

        diagonal = design.squared().rmatvec(weights).astype(coef.dtype) * heaviest + l2
        return _penalized_step(objective, Quadratic(product, diagonal, coef, score, 0 * score))


def _largest(values: Array) -> Array:
    return jnp.abs(values).max() + jnp.finfo(values.dtype).tiny


def _penalized_step(objective: Objective, model: Quadratic) -> tuple[Array, Array]:
    assert objective.shrinkage is not None
    l1 = model.l1 if objective.shrinkage.l1 is None else objective.shrinkage.l1
    # A column that is zero on this fit's rows has no curvature, and its penalty takes it to zero.
    flat = ~objective.pinned & ~(model.diagonal > 0)
    idle = (l1 > 0) & (jnp.abs(model.score) <= l1)
    diagonal, coef = jnp.where(objective.pinned | flat, 0, jnp.stack([model.diagonal, model.coef]))
    accuracy = 1e-2 if model.matrix is None else 1e-7
    step, found = lasso_step(model._replace(diagonal=diagonal, coef=coef, l1=l1), accuracy)
    return jnp.where(flat & idle, -model.coef, step), found & jnp.all(~flat | idle)


FORMS = frozendict({"root": Root(), "matrix": Matrix(), "operator": Operator()})
