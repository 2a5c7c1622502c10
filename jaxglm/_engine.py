"""Running the two passes: for host data, block by block; for traced data, as one JAX program."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxglm._basis import Basis, scaled, shared_basis
from jaxglm._batching import blocking, map_blocks, power_of_two, repair_lanes, scan_blocks
from jaxglm._data import Data
from jaxglm._families import Binomial
from jaxglm._first_pass import first_pass
from jaxglm._lanes import only_if
from jaxglm._precision import host_scope, standard_promotion
from jaxglm._problem import Estimate, Problem, Settings
from jaxglm._scoring import Fisher
from jaxglm._second_pass import second_pass
from jaxglm._status import Status
from jaxglm._tree import cast

_SMALL = 2**17  # entries of X times fits, below which compiling costs far more than padding
_WARM_UP = 2**18  # rows times fits, from which float32 sweeps repay compiling a second loop


def batch_axes(problem: Problem) -> Problem:
    """The `in_axes` that map over the fits of a batch."""

    def axes(tree: Any, ndim: int) -> Any:
        return jax.tree.map(lambda leaf: 0 if np.ndim(leaf) > ndim else None, tree)

    return axes(problem, 1)._replace(likelihood=axes(problem.likelihood, 0))


def take(problem: Problem, at: Any) -> Problem:
    """Some fits of a batch, with what they share."""
    return jax.tree.map(
        lambda leaf, axis: leaf if axis is None else leaf[at], problem, batch_axes(problem)
    )


def _settings(
    X: Any, problem: Problem, count: int | None, intercept: bool, solver: Fisher
) -> Settings:
    n, q, dtype = X.shape[0], X.shape[1] + intercept, X.dtype
    # One well-conditioned fit needs no more than centring; the second pass takes the others.
    alone = count is None and intercept and dtype == np.float64
    return Settings(
        intercept,
        solver,
        basis="plain" if problem.omit is not None else "centred" if alone else "orthonormal",
        warm_up=count is not None and dtype == np.float64 and n * count >= _WARM_UP,
        chunk=blocking(n, q, count or 1).chunk,
    )


@functools.partial(jax.jit, static_argnames="settings")
def _basis(X: Array, present: Array, settings: Settings) -> Basis:
    matrix = scaled(X, present, settings.intercept, settings.chunk)
    return shared_basis(matrix, settings.intercept, settings.basis)


@functools.partial(jax.jit, static_argnames="settings")
def _first_alone(X: Array, problem: Problem, settings: Settings) -> Estimate:
    return first_pass(_basis(X, problem.data.present, settings), cast(problem, X.dtype), settings)


@functools.partial(jax.jit, static_argnames="settings")
def _first_block(basis: Basis, problem: Problem, settings: Settings) -> Estimate:
    def one(problem: Problem) -> Estimate:
        return first_pass(basis, cast(problem, basis.scale.dtype), settings)

    return jax.vmap(one, (batch_axes(problem),))(problem)


@functools.partial(jax.jit, static_argnames="settings")
def _second_alone(
    first: Estimate, X: Array, present: Array, problem: Problem, settings: Settings
) -> Estimate:
    matrix = scaled(X, present, settings.intercept, settings.chunk)
    return second_pass(first, matrix, cast(problem, X.dtype), settings)


@functools.partial(jax.jit, static_argnames="settings")
def _second_block(
    first: Estimate, X: Array, present: Array, problem: Problem, settings: Settings
) -> Estimate:
    def one(first: Estimate, problem: Problem) -> Estimate:
        return _second_alone(first, X, present, problem, settings)

    return jax.vmap(one, (0, batch_axes(problem)))(first, problem)


def solve_on_host(
    X: np.ndarray, problem: Problem, count: int | None, intercept: bool, solver: Fisher
) -> Estimate:
    """Fit NumPy data. The second pass is compiled only if some fit needs it."""
    q = X.shape[1] + intercept
    if X.shape[0] * q * (count or 1) <= _SMALL:
        X, problem = _padded(X, problem, intercept)
    settings = _settings(X, problem, count, intercept, solver)
    present = problem.data.present_in_any()
    with host_scope():
        if count is None:
            estimate = _first_alone(X, problem, settings)
            if np.asarray(estimate.status) == Status.NOT_CONVERGED:
                estimate = _second_alone(estimate, X, present, problem, settings)
            estimate = jax.tree.map(np.array, estimate)
        else:
            estimate = _solve_batch(jnp.asarray(X), present, problem, count, settings)
    vectors = ("coef", "se", "aliased", "diverged", "step")
    trimmed = {name: getattr(estimate, name)[..., :q] for name in vectors}
    return estimate._replace(root=estimate.root[..., :q, :q], **trimmed)


def _solve_batch(
    X: Array, present: np.ndarray, problem: Problem, count: int, settings: Settings
) -> Estimate:
    basis = _basis(X, present, settings)
    q, n = basis.design.columns.shape

    def first(at: np.ndarray) -> Estimate:
        run = slice(at[0], at[-1] + 1) if at[-1] - at[0] == len(at) - 1 else at  # a cheaper copy
        return _first_block(basis, take(problem, run), settings)

    estimate = map_blocks(first, np.arange(count), blocking(n, q, count).lanes)

    def second(at: np.ndarray) -> Estimate:
        unfinished = jax.tree.map(lambda x: x[at], estimate)
        return _second_block(unfinished, X, present, take(problem, at), settings)

    unfinished = np.flatnonzero(estimate.status == Status.NOT_CONVERGED)
    if len(unfinished):
        repaired = map_blocks(
            second, unfinished, min(repair_lanes(n, q), blocking(n, q, count).lanes)
        )
        for whole, part in zip(jax.tree.leaves(estimate), jax.tree.leaves(repaired), strict=True):
            whole[unfinished] = part
    return estimate


def _padded(X: np.ndarray, problem: Problem, intercept: bool) -> tuple[np.ndarray, Problem]:
    """Add absent rows, empty columns and defaults, so that small problems compile alike."""
    n, p = X.shape
    rows, columns = max(256, power_of_two(n)), max(8, power_of_two(p + intercept))

    def grown(values: Any, shape: tuple[int, ...], size: tuple[int, ...]) -> np.ndarray:
        padded = np.zeros(shape[: -len(size)] + size, X.dtype)
        padded[tuple(map(slice, shape))] = values
        return padded

    def per_row(values: np.ndarray | None, default: float | None) -> np.ndarray | None:
        if values is None:
            return None if default is None else grown(default, (n,), (rows,))
        return grown(values, values.shape, (rows,))

    data = problem.data
    trials = 1.0 if isinstance(problem.likelihood.family, Binomial) else None
    data = Data(*map(per_row, data, (None, 1.0, 1.0, 0.0, trials)))
    start, omit = (
        x if x is None else grown(x, x.shape, (columns,)) for x in (problem.start, problem.omit)
    )
    omit = None if omit is None else omit > 0
    return grown(X, X.shape, (rows, columns - intercept)), problem._replace(
        data=data, start=start, omit=omit
    )


@functools.partial(jax.jit, static_argnames=("count", "intercept", "solver"))
@standard_promotion()
def solve_traced(
    X: Array, problem: Problem, count: int | None, intercept: bool, solver: Fisher
) -> Estimate:
    """Fit JAX data of one dtype, in a program that composes with the caller's transformations."""
    settings = _settings(X, problem, count, intercept, solver)
    present = problem.data.present_in_any()
    basis = _basis(X, present, settings)

    def finish(first: Estimate, problem: Problem) -> Estimate:
        second = functools.partial(_second_alone, settings=settings)
        return only_if(first.status == Status.NOT_CONVERGED, second, first, X, present, problem)

    if count is None:
        return finish(first_pass(basis, problem, settings), problem)
    lanes = blocking(len(X), basis.design.width, count).lanes
    first = scan_blocks(lambda at: _first_block(basis, take(problem, at), settings), count, lanes)
    return jax.vmap(finish, (0, batch_axes(problem)))(first, problem)
