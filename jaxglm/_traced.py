"""Fitting JAX data, in a program that composes with the caller's transformations."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap

from jaxglm._batching import blocking, lanes_with_own_X, scan_blocks
from jaxglm._control import varying, varying_as
from jaxglm._derivative import differentiable
from jaxglm._devices import automatic, is_sharded
from jaxglm._first_pass import first_pass
from jaxglm._lanes import only_if
from jaxglm._precision import standard_promotion
from jaxglm._problem import Estimate, Job, Problem
from jaxglm._programs import basis_of, first_block, second_alone
from jaxglm._settings import settings_for
from jaxglm._status import Status


@jax.jit
@standard_promotion()
def solve_traced(job: Job) -> Estimate:
    return varying_as(job, automatic(_differentiable_passes, varying(job)))


def _differentiable_passes(job: Job) -> Estimate:
    estimate = (_passes if job.n_fits else _single)(lax.stop_gradient(job))
    X = jnp.where(jnp.isfinite(job.X), job.X, 0)

    def attach(estimate: Estimate, problem: Problem) -> Estimate:
        problem, own = problem.drawn(X.dtype), X
        if problem.candidate is not None:
            own = jnp.column_stack([X, jnp.nan_to_num(problem.candidate, posinf=0, neginf=0)])
        return differentiable(job.intercept, estimate, (own, problem))

    if job.n_fits is None:
        return attach(estimate, job.problem)
    return jax.vmap(attach, (0, job.problem.axes))(estimate, job.problem)


@jax.jit
def _passes(job: Job) -> Estimate:
    X, problem, settings = job.X, job.problem, settings_for(job)
    present = problem.data.present_in_any()
    basis = basis_of(X, present, settings)

    def finish(first: Estimate, problem: Problem) -> Estimate:
        if not settings.covariance:
            return first
        second = functools.partial(second_alone, settings=settings)
        return only_if(first.status == Status.NOT_CONVERGED, second, first, X, present, problem)

    if job.n_fits is None:
        return finish(first_pass(basis, problem, settings), problem)
    first = scan_blocks(
        lambda at: first_block(basis, problem.take(at), settings), job.n_fits, settings.lanes
    )
    return jax.vmap(finish, (0, problem.axes))(first, problem)


_single = custom_vmap(_passes)


@_single.def_vmap
@standard_promotion()
def _(size: int, batched: list[Job], job: Job) -> tuple[Estimate, Estimate]:
    """A caller's long `vmap` goes in blocks, and if its fits have one X, as a batch."""
    (mapped,) = batched
    n, q = job.X.shape[-2], job.X.shape[-1] + job.intercept
    as_in_batch = jax.tree.map(lambda b, axis: b == (axis == 0), mapped.problem, job.problem.axes)

    def block(at: Any) -> Estimate:
        some = jax.tree.map(lambda x, b: x[at] if b else x, job, mapped)
        return jax.vmap(_passes, (jax.tree.map(lambda b: 0 if b else None, mapped),))(some)

    if mapped.X:
        estimate = scan_blocks(block, size, size if is_sharded(job) else lanes_with_own_X(n, q))
    elif all(jax.tree.leaves(as_in_batch)) and size > blocking(n, q, size).lanes:
        estimate = _passes(job._replace(n_fits=size))
    else:
        estimate = block(slice(None))
    return estimate, jax.tree.map(lambda _: True, estimate)
