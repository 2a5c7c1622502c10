"""The derivative of a fit, from the equation that it solves: one rule for every solver.

At the optimum the score g(coef, inputs) is zero, and stays so as the inputs change. Hence

    H d(coef) = (dg / d(inputs)) d(inputs),

where H = -dg / d(coef) is the observed Hessian. Everything else in a fit is an explicit function
of the coefficients and the inputs. The rule calls the function that it differentiates, so it
gives higher derivatives too, and it keeps nothing from the iterations.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxglm._calculus import flattening, with_slope
from jaxglm._design import Dense
from jaxglm._linalg import conjugate_gradients, solve_positive
from jaxglm._precision import dot, standard_promotion
from jaxglm._problem import Estimate, Problem, spread_of
from jaxglm._status import Status
from jaxglm._theta import uses_cox_reid
from jaxglm._tree import select

type Inputs = tuple[Array, Problem]  # X, with anything that is not finite set to zero, and the rest


def differentiable(intercept: bool, estimate: Estimate, inputs: Inputs) -> Estimate:
    """The same estimate, as a function of the inputs. One that is not `CONVERGED` is constant."""
    if estimate.theta is None:
        return _at_fixed_theta(intercept, estimate, inputs)
    theta = _theta(intercept, estimate, inputs)
    return _at_fixed_theta(intercept, estimate, _with_theta(inputs, theta))._replace(theta=theta)


def _with_theta(inputs: Inputs, theta: Array) -> Inputs:
    X, problem = inputs
    return X, problem._replace(likelihood=problem.likelihood.at_theta(theta))


def _jvp(f: Callable[[Inputs], Any], inputs: Inputs, tangents: Any) -> Any:
    """The tangent of `f`, through only those inputs that are being differentiated."""
    leaves, structure = jax.tree.flatten(inputs)
    moving = {
        i: t for i, t in enumerate(jax.tree.leaves(tangents)) if not isinstance(t, SymbolicZero)
    }

    def partial(some: dict[int, Array]) -> Any:
        return f(jax.tree.unflatten(structure, [some.get(i, x) for i, x in enumerate(leaves)]))

    return jax.jvp(partial, ({i: leaves[i] for i in moving},), (moving,))[1]


class _Local:
    """One fit as a function of its coefficients, with nothing in it that could give a NaN.

    A NaN in an absent row or a failed fit would reach the inputs that it shares with others.
    """

    def __init__(self, intercept: bool, estimate: Estimate, inputs: Inputs) -> None:
        (X, problem), ok = inputs, estimate.status == Status.CONVERGED
        parameters = problem.likelihood, problem.net
        likelihood, penalty = select(ok, parameters, lax.stop_gradient(parameters))
        valid = likelihood.some_mean
        self.live = ok & problem.data.present
        data = jax.tree.map(lambda x: jnp.where(self.live, x, 1), problem.data)
        rows = data._replace(y=jnp.where(self.live, data.y, valid)).rows()
        copies = jnp.ones_like(rows.y) if data.freq_weights is None else data.freq_weights
        self.nobs = jnp.where(self.live, copies, 0).sum()
        self.rows = rows.without(~self.live)
        self.likelihood = likelihood
        self.design = Dense(jnp.concatenate([jnp.ones((int(intercept), len(X)), X.dtype), X.T]))
        self._inside = lax.stop_gradient(likelihood.link(jnp.array(valid, X.dtype)))
        self.shrinkage, self.unused = None, estimate.aliased
        # Any root that whitens the information at the fit will do, so it is held constant.
        self._root: Any = None
        if problem.is_firth and estimate.root is not None:
            self._root = lax.stop_gradient(jnp.where(ok, estimate.root, 0))
        if penalty is not None:
            weighted = select(ok, self.rows, rows.map(jnp.ones_like))
            self.shrinkage = penalty.shrinkage(
                self.design, weighted, jnp.ones_like(estimate.coef), intercept
            )
            self.unused |= self.shrinkage.zeroed(estimate.coef)

    def predictor(self, coef: Array) -> Array:
        return jnp.where(self.live, self.design.matvec(coef) + self.rows.offset, self._inside)

    def score(self, coef: Array) -> Array:
        slope = self.likelihood.expansion(self.rows.y, self.predictor(coef))[1]
        if self._root is not None:
            slope += self._leverage(coef) * self.likelihood.adjustment(self.predictor(coef))[1]
        score = -self.design.rmatvec(self.rows.weighted(slope))
        if self.shrinkage is None:
            return score
        l1 = 0 if self.shrinkage.l1 is None else self.shrinkage.l1
        return score - self.shrinkage.l2 * coef - l1 * jnp.sign(coef)

    def _leverage(self, coef: Array) -> Array:
        """(n,) Per unit of weight, by Newton's iteration for the inverse of a near identity."""
        information = self.information(coef, self._root)
        inverse = identity = jnp.eye(len(coef), dtype=coef.dtype)
        for _ in range(3):  # exact for derivatives up to the seventh
            inverse = dot(inverse, 2 * identity - dot(information, inverse))
        whitened = dot(self._root.T, self.design.columns)
        variances = (whitened * dot(inverse, whitened)).sum(axis=0)
        return variances * self.likelihood.information(self.predictor(coef))

    def response(self, coef: Array, root: Array | None, free: Array, push: Array) -> Array:
        """The change in the coefficients that cancels a change in the score."""
        if self._root is None:
            curvature = self.likelihood.expansion(self.rows.y, self.predictor(coef))[2]
            l2 = 0 if self.shrinkage is None else self.shrinkage.l2
            return conjugate_gradients(
                self.design, self.rows.weighted(curvature), l2, root, free, push
            )
        # Under most links the adjusted score is no gradient, and its Jacobian is not symmetric.
        root = self._root
        jacobian = jax.jacfwd(lambda u: -dot(self.score(coef + dot(root, u)), root))(0 * coef)
        normal = functools.partial(dot, dot(jacobian.T, jacobian))
        return dot(root, solve_positive(normal, dot(dot(push, root), jacobian)))

    def deviance(self, coef: Array) -> Array:
        return (
            2
            * self.rows.weighted(
                self.likelihood.half_deviance(self.rows.y, self.predictor(coef))
            ).sum()
        )

    def pearson(self, coef: Array) -> Array:
        return self.rows.weighted(
            self.likelihood.pearson_residual(self.rows.y, self.predictor(coef)) ** 2
        ).sum()

    def information(self, coef: Array, root: Array) -> Array:
        """R' X'WX R, which is the identity at the fit."""

        @jax.checkpoint  # or every fit of a batch would keep its own copy of X
        def product(columns: Array, weights: Array, root: Array) -> Array:
            whitened = dot(root.T, columns)
            return dot(whitened * weights[None], whitened.T)

        weights = self.rows.weighted(self.likelihood.information(self.predictor(coef)))
        information = product(self.design.columns, weights, root)
        return (
            information
            if self.shrinkage is None
            else information + dot(root.T * self.shrinkage.l2, root)
        )


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _at_fixed_theta(intercept: bool, estimate: Estimate, inputs: Inputs) -> Estimate:
    return estimate


@functools.partial(_at_fixed_theta.defjvp, symbolic_zeros=True)
@standard_promotion()
def _(intercept: bool, primals: tuple[Estimate, Inputs], tangents: Any) -> tuple[Estimate, Any]:
    inputs, moved = primals[1], tangents[1]
    estimate = _at_fixed_theta(intercept, *primals)
    ok, local = estimate.status == Status.CONVERGED, functools.partial(_Local, intercept, estimate)
    coef = jnp.where(ok, estimate.coef, 0)
    root = None if estimate.root is None else jnp.where(ok, estimate.root, 0)

    here = local(inputs)
    pushed = _jvp(lambda inputs: local(inputs).score(coef), inputs, moved)
    d_coef = here.response(coef, lax.stop_gradient(root), ok & ~here.unused, pushed)

    def along(f: Callable[[_Local, Array], Any]) -> Any:
        return _jvp(lambda both: f(local(both[0]), both[1]), (inputs, coef), (moved, d_coef))  # type: ignore[arg-type]

    d_root = None
    if root is not None:
        # R' I R stays the identity and R stays triangular, which fixes the change in R.
        change = along(lambda fit, coef: fit.information(coef, root))
        d_root = -dot(root, jnp.triu(change) - jnp.diag(jnp.diagonal(change)) / 2)

    def results(both: Any) -> dict[str, Array]:
        fit, (coef, root) = local(both[0]), both[1:]
        spread = spread_of(
            fit.likelihood, fit.pearson(coef), fit.nobs, root, fit.unused, fit.shrinkage
        )
        return spread._asdict() | {"deviance": fit.deviance(coef)}

    found = _jvp(results, (inputs, coef, root), (moved, d_coef, d_root))  # type: ignore[arg-type]
    found |= {"coef": d_coef} | ({} if root is None else {"root": d_root})
    known = {name: ok & jnp.isfinite(getattr(estimate, name)) for name in found}
    zeros = jax.tree.map(lambda x: SymbolicZero(jax.typeof(x).to_tangent_aval()), estimate)
    return estimate, zeros._replace(
        **{name: jnp.where(known[name], t, 0) for name, t in found.items()}
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _theta(intercept: bool, estimate: Estimate, inputs: Inputs) -> Any:
    return estimate.theta


@functools.partial(_theta.defjvp, symbolic_zeros=True)
@standard_promotion()
def _(intercept: bool, primals: tuple[Estimate, Inputs], tangents: Any) -> tuple[Array, Array]:
    """The same rule again, for the slope of the profile likelihood in theta."""
    estimate, inputs = primals
    theta = _theta(intercept, *primals)
    ok = (estimate.status == Status.CONVERGED) & jnp.isfinite(theta)
    fixed = estimate._replace(status=jnp.where(ok, Status.CONVERGED, Status.NOT_CONVERGED))
    cox_reid = uses_cox_reid(inputs[1].likelihood, estimate.df_resid)

    def profile(theta: Array, inputs: Inputs) -> Array:
        inputs = _with_theta(inputs, theta)
        fit, local = _at_fixed_theta(intercept, fixed, inputs), _Local(intercept, fixed, inputs)
        coef = jnp.where(ok, fit.coef, 0)
        loss = local.deviance(coef) / 2 + local.rows.weighted(flattening(local.rows.y, theta)).sum()
        if local.shrinkage is not None:
            loss += local.shrinkage.value(coef)
        if cox_reid is None or fit.root is None:
            return loss
        diagonal = jnp.diagonal(fit.root)
        return loss - jnp.log(jnp.where(ok & cox_reid & (diagonal > 0), diagonal, 1)).sum()

    def slope(theta: Array, inputs: Inputs) -> Array:
        return with_slope(lambda theta: profile(theta, inputs), theta)[1]

    safe = jnp.where(ok, theta, 1)
    curvature = with_slope(lambda theta: slope(theta, inputs), safe)[1]
    pushed = _jvp(lambda inputs: slope(safe, inputs), inputs, tangents[1])
    return theta, jnp.where(ok, -pushed / jnp.where(ok, curvature, 1), 0)
