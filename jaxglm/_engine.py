"""Solving a job. Host data go through the compiled passes block by block."""

import jax
import numpy as np

from jaxglm._batching import map_blocks, repair_lanes
from jaxglm._devices import mesh_for, replicated
from jaxglm._padding import padded, trimmed
from jaxglm._problem import Estimate, Job, Problem, Settings
from jaxglm._programs import (
    basis_of,
    first_alone,
    first_block_on_host,
    second_alone,
    second_block,
)
from jaxglm._settings import settings_for
from jaxglm._status import Status
from jaxglm._streamed import Source
from jaxglm._traced import solve_traced


def solve(job: Job) -> Estimate:
    with job.scope():
        if not job.on_host:
            return solve_traced(job)
        return trimmed(_solve_on_host(padded(job)), job.shape[1])


def _solve_on_host(job: Job) -> Estimate:
    """Fit NumPy data. The second pass is compiled only if some fit needs it."""
    X, problem, settings = job.X, job.problem, settings_for(job)
    if job.n_fits is not None:
        return Batch(job, settings).solve(problem, job.n_fits)
    X = jax.device_put(X) if isinstance(X, Source) else X
    first = first_alone(X, problem, settings).on_host()
    if not settings.covariance or int(first.status) != Status.NOT_CONVERGED:
        return first
    return jax.tree.map(np.array, second_alone(first, X, problem.data.present, problem, settings))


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
            return first_block_on_host(self.basis, placed.take(at), settings._replace(mesh=mesh))

        estimate = map_blocks(first, np.arange(count), settings.lanes * mesh.size)

        def second(at: np.ndarray) -> Estimate:
            unfinished = jax.tree.map(lambda x: x[at], estimate)
            return second_block(unfinished, self.X, self.present, problem.take(at), settings)

        unfinished = np.flatnonzero(estimate.status == Status.NOT_CONVERGED)
        if problem.wants_covariance(self.shape[1]) and len(unfinished):
            lanes = min(repair_lanes(*self.shape), settings.lanes)
            repaired = jax.tree.leaves(map_blocks(second, unfinished, lanes))
            for whole, part in zip(jax.tree.leaves(estimate), repaired, strict=True):
                whole[unfinished] = part
        return estimate
