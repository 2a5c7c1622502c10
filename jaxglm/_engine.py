"""Running the two passes: for host data, block by block; for traced data, as one JAX program."""

import functools
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxglm._basis import Basis, scaled, shared_basis
from jaxglm._batching import blocking, map_blocks, repair_lanes, scan_blocks
from jaxglm._control import varying, varying_as
from jaxglm._derivative import differentiable
from jaxglm._descent import Descent
from jaxglm._devices import across, automatic, is_sharded, mesh_for, replicated
from jaxglm._first_pass import first_pass
from jaxglm._lanes import only_if
from jaxglm._objective import Form
from jaxglm._padding import padded, trimmed
from jaxglm._precision import host_scope, standard_promotion
from jaxglm._problem import Estimate, Job, Problem, Settings
from jaxglm._scoring import Fisher
from jaxglm._second_pass import second_pass
from jaxglm._status import Status
from jaxglm._streamed import Source
from jaxglm._tree import Packed, select

_WARM_UP = 2**18  # rows times fits, from which float32 sweeps repay compiling a second loop
_LARGE = 2**24  # multiplications in one curvature
_TYPICAL_RESAMPLES = 2048

_ALONE = {"xla_cpu_prefer_vector_width": 512}
_compiled = functools.partial(jax.jit, static_argnames="settings")


def solve(job: Job) -> Estimate:
    if not job.on_host:
        return _solve_traced(job)
    with host_scope():
        return trimmed(_solve_on_host(padded(job)), job.shape[1])


def settings_for(job: Job) -> Settings:
    (n, q), problem, wide = job.shape, job.problem, job.X.dtype == np.float64
    resampling = problem.resampler is not None
    # A resample's result must not depend on how many others there are.
    count = _TYPICAL_RESAMPLES if resampling else job.n_fits or 1
    basis: Literal["plain", "centred", "orthonormal"] = "orthonormal"
    descent = isinstance(problem.solver, Descent)
    covariance = problem.wants_covariance(q)
    if problem.omit is not None:
        basis = "plain"
    elif problem.net is not None or not covariance:
        basis = "centred"  # a penalty is on the columns as they are
    elif job.n_fits is None and job.intercept and wide and not descent:
        basis = "centred"  # enough for most single fits, and the second pass takes the others
    lanes, chunk = blocking(n, q, count, problem.takes_turns)
    warm_up = job.n_fits is not None and wide and n * count >= _WARM_UP and not descent
    large = job.n_fits is None and n * q * q >= _LARGE and wide and not descent
    form: Form = "root"
    if problem.net is not None and not descent and (problem.net.has_l1 or not covariance):
        form = "matrix" if covariance and q <= max(n // 4, 64) else "operator"
    large &= form != "operator"
    if sharded := not job.on_host and is_sharded(job):
        # Pieces of an axis that is split between devices would have to be gathered.
        lanes, chunk, large = lanes if resampling else count, 0, False
    return Settings(
        intercept=job.intercept,
        basis=basis,
        warm_up=warm_up,
        large=large,
        # It sends a few more fits to the second pass, which a small host job may never compile.
        by_slope=warm_up or large or not (job.on_host or descent),
        chunk=chunk,
        lanes=lanes,
        lean=resampling or problem.candidate is not None,
        covariance=covariance,
        form=form,
        sharded=sharded,
    )


def _kept(estimate: Estimate, settings: Settings) -> Estimate:
    return estimate._replace(root=None) if settings.lean else estimate


@_compiled
def basis_of(X: Array, present: Array, settings: Settings) -> Basis:
    matrix = scaled(X, present, settings.intercept, settings.chunk)
    return shared_basis(matrix, settings.intercept, settings.basis)


@functools.partial(jax.jit, static_argnames="settings", compiler_options=_ALONE)
def _first_alone(X: Array, problem: Problem, settings: Settings) -> Packed:
    return Packed.of(first_pass(basis_of(X, problem.data.present, settings), problem, settings))


def _first_block(basis: Basis, problem: Problem, settings: Settings) -> Estimate:
    def block(basis: Basis, problem: Problem) -> Estimate:
        fits = jax.vmap(lambda one: first_pass(basis, one, settings), (problem.axes,))(problem)
        return _kept(fits, settings)

    return across(settings.mesh, block, (None, problem.axes))(basis, problem)


_host_block = _compiled(_first_block, compiler_options=_ALONE)


@_compiled
def _second_alone(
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
def _second_block(
    first: Estimate, X: Array, present: Array, problem: Problem, settings: Settings
) -> Estimate:
    def one(first: Estimate, problem: Problem) -> Estimate:
        return _second_alone(first, X, present, problem, settings)

    return jax.vmap(one, (0, problem.axes))(first, problem)


def _solve_on_host(job: Job) -> Estimate:
    """Fit NumPy data. The second pass is compiled only if some fit needs it."""
    X, problem, settings = job.X, job.problem, settings_for(job)
    if job.n_fits is not None:
        return Batch(job, settings).solve(problem, job.n_fits)
    X = jax.device_put(X) if isinstance(X, Source) else X
    first = _first_alone(X, problem, settings).on_host()
    if not settings.covariance or int(first.status) != Status.NOT_CONVERGED:
        return first
    return jax.tree.map(np.array, _second_alone(first, X, problem.data.present, problem, settings))


class Batch:
    """The work on X that a host job's fits share. It serves any others on those rows too."""

    def __init__(self, job: Job, settings: Settings) -> None:
        self.mesh = mesh_for((job.n_fits or 1) / settings.lanes)
        self.shape, self.settings = job.shape, settings
        inputs = job.X, job.problem.data.present_in_any()
        self.X, self.present = jax.device_put(inputs, self.mesh.devices[0])
        self.basis = replicated(basis_of(self.X, self.present, settings), self.mesh)

    def solve(self, problem: Problem, count: int) -> Estimate:
        settings, mesh = self.settings, self.mesh
        # What the fits share goes to the devices once.
        placed = jax.tree.map(
            lambda x, axis: replicated(x, mesh) if axis is None else x, problem, problem.axes
        )

        def first(at: np.ndarray) -> Estimate:
            return _host_block(self.basis, placed.take(at), settings._replace(mesh=mesh))

        estimate = map_blocks(first, np.arange(count), settings.lanes * mesh.size)

        def second(at: np.ndarray) -> Estimate:
            unfinished = jax.tree.map(lambda x: x[at], estimate)
            return _second_block(unfinished, self.X, self.present, problem.take(at), settings)

        unfinished = np.flatnonzero(estimate.status == Status.NOT_CONVERGED)
        if problem.wants_covariance(self.shape[1]) and len(unfinished):
            lanes = min(repair_lanes(*self.shape), settings.lanes)
            repaired = jax.tree.leaves(map_blocks(second, unfinished, lanes))
            for whole, part in zip(jax.tree.leaves(estimate), repaired, strict=True):
                whole[unfinished] = part
        return estimate


@jax.jit
@standard_promotion()
def _solve_traced(job: Job) -> Estimate:
    """Fit JAX data of one dtype, in a program that composes with the caller's transformations."""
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
        second = functools.partial(_second_alone, settings=settings)
        return only_if(first.status == Status.NOT_CONVERGED, second, first, X, present, problem)

    if job.n_fits is None:
        return finish(first_pass(basis, problem, settings), problem)
    first = scan_blocks(
        lambda at: _first_block(basis, problem.take(at), settings), job.n_fits, settings.lanes
    )
    return jax.vmap(finish, (0, problem.axes))(first, problem)


_single = custom_vmap(_passes)


@_single.def_vmap
@standard_promotion()
def _(size: int, batched: list[Job], job: Job) -> tuple[Estimate, Estimate]:
    """A caller's long `vmap` on one X is a batch: it shares a basis, and goes in blocks."""
    (mapped,) = batched
    agree = jax.tree.map(lambda b, axis: b == (axis == 0), mapped.problem, job.problem.axes)
    shares_X = not mapped.X and all(jax.tree.leaves(agree))
    if shares_X and size > blocking(job.X.shape[0], job.shape[1], size).lanes:
        estimate = _passes(job._replace(n_fits=size))
    else:
        estimate = jax.vmap(_passes, (jax.tree.map(lambda b: 0 if b else None, mapped),))(job)
    return estimate, jax.tree.map(lambda _: True, estimate)
