"""The two passes as compiled programs, for one fit or for a block of them."""

import functools

import jax
from jax import Array

from jaxglm._basis import Basis, scaled, shared_basis
from jaxglm._descent import Descent
from jaxglm._devices import across
from jaxglm._first_pass import first_pass
from jaxglm._problem import Estimate, Problem, Settings
from jaxglm._scoring import Fisher
from jaxglm._second_pass import second_pass
from jaxglm._status import Status
from jaxglm._tree import Packed, select

_compiled = functools.partial(jax.jit, static_argnames="settings")
# XLA's default fills half of an AVX-512 register. Only a program that no other calls may say so.
_outermost = functools.partial(_compiled, compiler_options={"xla_cpu_prefer_vector_width": 512})


def _kept(estimate: Estimate, settings: Settings) -> Estimate:
    return estimate._replace(root=None) if settings.lean else estimate


@_compiled
def basis_of(X: Array, present: Array, settings: Settings) -> Basis:
    matrix = scaled(X, present, settings.intercept, settings.chunk)
    return shared_basis(matrix, settings.intercept, settings.basis)


@_outermost
def first_alone(X: Array, problem: Problem, settings: Settings) -> Packed:
    return Packed.of(first_pass(basis_of(X, problem.data.present, settings), problem, settings))


def first_block(basis: Basis, problem: Problem, settings: Settings) -> Estimate:
    def block(basis: Basis, problem: Problem) -> Estimate:
        fits = jax.vmap(lambda one: first_pass(basis, one, settings), (problem.axes,))(problem)
        return _kept(fits, settings)

    return across(settings.mesh, block, (None, problem.axes))(basis, problem)


first_block_on_host = _outermost(first_block)


@_compiled
def second_alone(
    first: Estimate, X: Array, present: Array, problem: Problem, settings: Settings
) -> Estimate:
    matrix = scaled(X, present, settings.intercept, settings.chunk)
    if not isinstance(solver := problem.solver, Descent):
        return _kept(second_pass(first, matrix, problem, settings), settings)
    # Scoring tells why descent has failed, but does not finish a job that the caller's optimizer
    # or budget could not.
    fresh = first._replace(n_iter=0 * first.n_iter)
    second = _kept(
        second_pass(fresh, matrix, problem._replace(solver=Fisher()), settings), settings
    )
    explained = (second.status != Status.CONVERGED) | (second.aliased != first.aliased).any()
    adopted = explained | (
        (solver.optimizer is None and not solver.batch_size) & (first.n_iter < solver.max_iter)
    )
    second = second._replace(n_iter=first.n_iter + second.n_iter)
    return select(adopted & (second.status != Status.NOT_CONVERGED), second, first)


@_compiled
def second_block(
    first: Estimate, X: Array, present: Array, problem: Problem, settings: Settings
) -> Estimate:
    def one(first: Estimate, problem: Problem) -> Estimate:
        return second_alone(first, X, present, problem, settings)

    return jax.vmap(one, (0, problem.axes))(first, problem)
