"""Fitting a sequence of penalties: a block at a time, each from where the one before has ended.

Of a wide X, a block sees only the columns that are in the model or are close to entering it. Any
other that its fits turn out to need is added, and the block is fitted again.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxglm._arrays import held
from jaxglm._basis import Basis
from jaxglm._batching import power_of_two
from jaxglm._engine import Batch, solve
from jaxglm._objective import Form, Objective
from jaxglm._penalties import ElasticNet
from jaxglm._problem import Estimate, Job, Problem, Settings
from jaxglm._settings import settings_for

_LANES = 20  # alphas in a block
_NARROWEST = 256  # columns in a working set


class Point(NamedTuple):
    """The fit at one penalty."""

    coef: Any
    deviance: Any
    theta: Any
    status: Any
    rays: Any

    @staticmethod
    def of(estimate: Estimate) -> Point:
        return Point(
            estimate.coef, estimate.deviance, estimate.theta, estimate.status, estimate.rays
        )

    def widened(self, columns: np.ndarray, q: int) -> Point:
        """With zeros for all but these columns, to which it was fitted."""

        def spread(values: np.ndarray) -> np.ndarray:
            whole = np.zeros((*values.shape[:-1], q), values.dtype)
            whole[..., columns] = values[..., : len(columns)]
            return whole

        return self._replace(coef=spread(self.coef), rays=spread(self.rays))

    def objective(self, basis: Basis, problem: Problem) -> tuple[Objective, Array]:
        """The unpenalized objective of a problem, and this point's coefficients in its basis."""
        problem = problem.drawn(basis.scale.dtype)
        likelihood, rows = problem.likelihood.at_theta(self.theta), problem.data.rows()
        objective = Objective(basis.design, likelihood, rows, basis.aliased, rows.y[0])
        return objective, basis.from_scaled(self.coef * basis.scale)


@jax.jit(static_argnames="intercept")
def thresholds(basis: Basis, problem: Problem, points: Point, intercept: bool) -> Array:
    """(k, q) The L1 penalty below which each column would leave zero; NaN for a free one."""
    lasso = problem._replace(penalty=problem.net._replace(alpha=1.0, l1_ratio=1.0, has_l1=True))  # type: ignore[union-attr]

    def one(point: Point) -> Array:
        objective, coef = point.objective(basis, problem)
        shrinkage: Any = lasso.drawn(coef.dtype).shrinkage(
            basis.design, objective.rows, basis.scale, intercept
        )
        free = shrinkage.l1 == 0
        pull = jnp.abs(objective.first_order(coef)[1]) / jnp.where(free, 1, shrinkage.l1)
        return jnp.where(free, jnp.nan, pull)

    return jax.vmap(one)(points)


def penalized(job: Job) -> Any:
    """(q,) Which coefficients are."""
    net: Any = job.problem.net
    columns = np.ones(job.X.shape[1], bool) if net.factor is None else net.factor > 0
    return (np if job.on_host else jnp).pad(columns, (int(job.intercept), 0))


class Continuation:
    """The fits of one host problem under many penalties, and with any weights."""

    def __init__(self, job: Job, X: Any) -> None:
        """`X` is the caller's, from which columns can be taken."""
        self.job, self.X = job, X
        self.whole = self._batch(job)

    @staticmethod
    def _batch(job: Job) -> Batch:
        job = job._replace(n_fits=_LANES)
        settings: Settings = settings_for(job)
        form: Form = "operator" if settings.form == "operator" else "matrix"
        lanes = math.ceil(_LANES / math.ceil(_LANES / settings.lanes))  # in equal parts
        return Batch(job, settings._replace(lean=True, covariance=False, form=form, lanes=lanes))

    def null(self) -> Point:
        """The fit without the penalized columns, with a leading axis of length 1."""
        job, q = self.job, self.job.shape[1]
        free = np.flatnonzero(~penalized(job))
        # An empty column stands in if none is free.
        X = (
            self.X[:, free[int(job.intercept) :] - job.intercept]
            if len(free)
            else np.zeros((job.shape[0], 1))
        )
        part = job._replace(X=held(X, job.X.dtype, batch=False)).changed(penalty=None)
        point = Point.of(solve(part))
        return jax.tree.map(lambda x: x[None], point.widened(free, q))

    def fit(self, problem: Problem, alphas: np.ndarray, start: Point) -> Point:
        """For falling `alphas`, from the fit at a larger one."""
        filled = np.pad(alphas, (0, -len(alphas) % _LANES), "edge").reshape(-1, _LANES)
        blocks: list[Point] = []
        guess = np.tile(np.nan_to_num(start.coef), (_LANES, 1))
        for i, some in enumerate(filled):
            if blocks:
                start = jax.tree.map(lambda x: x[-1:], blocks[-1])
                # Where some predictors have no mean, only a start that has been fitted is safe.
                ahead = (
                    np.full_like(some, filled[i - 1, -1]) if problem.likelihood.has_edges else some
                )
                guess = _extrapolated(filled[i - 1], np.nan_to_num(blocks[-1].coef), ahead)
            blocks.append(self._block(problem, some, start, guess))
        return jax.tree.map(lambda *parts: np.concatenate(parts)[: len(alphas)], *blocks)

    def _block(
        self, problem: Problem, alphas: np.ndarray, start: Point, guess: np.ndarray
    ) -> Point:
        """The fits at `alphas`, on a working set of columns that grows until it is enough."""
        (n, q), net = self.job.shape, problem.net
        assert net is not None
        coef, bars = np.nan_to_num(start.coef[0]), alphas * net.l1_ratio

        def fitted(batch: Batch, columns: Any, penalty: ElasticNet) -> Point:
            # Fits that start together share their first curvature, if they need one.
            first = guess[:, columns] if batch.settings.form == "operator" else coef[columns]
            some = problem._replace(penalty=penalty._replace(alpha=alphas), start=first)
            return Point.of(batch.solve(some, _LANES))

        if q > 2 * _NARROWEST and net.has_l1:
            pull = self._pull(problem, start)[0]
            # Most columns that will enter are past the block's least penalty already.
            expected = np.count_nonzero(coef) + min((pull > bars[-1]).sum() // 4, n // 8)
            needed = (coef != 0) | np.isinf(pull)
            while (size := power_of_two(int(max(expected, needed.sum() + 1, _NARROWEST)))) < q / 2:
                chosen = np.sort(np.argsort(-np.where(needed, np.inf, pull), stable=True)[:size])
                points = fitted(*self._narrowed(chosen, net)).widened(chosen, q)
                guess = points.coef
                pull = (self._pull(problem, points) / bars[:, None]).max(axis=0)
                pull[chosen] = np.minimum(pull[chosen], 1)
                if not (pull > 1).any():
                    return points
                # Each round keeps every column that an earlier one has used, so the rounds end.
                needed |= guess.any(axis=0) | (pull > 1)
        return fitted(self.whole, slice(None), net)

    def _narrowed(self, chosen: np.ndarray, net: Any) -> tuple[Batch, np.ndarray, ElasticNet]:
        """The batch and the penalty for some coefficients, which include any intercept."""
        job = self.job
        columns = chosen[int(job.intercept) :] - job.intercept
        batch = self._batch(job._replace(X=held(self.X[:, columns], job.X.dtype, batch=True)))
        return (
            batch,
            chosen,
            net._replace(factor=None if net.factor is None else net.factor[columns]),
        )

    def _pull(self, problem: Problem, points: Point) -> np.ndarray:
        """(k, q) The `thresholds`, infinite for a free column."""
        found = thresholds(self.whole.basis, problem, points, self.job.intercept)
        return np.nan_to_num(np.asarray(found), nan=np.inf, posinf=np.inf)


def _extrapolated(known: np.ndarray, coef: np.ndarray, alphas: np.ndarray) -> np.ndarray:
    """(k, q) Starts at `alphas`, on the line in log alpha through two of the `known` fits."""
    middle, last = coef[_LANES // 2], coef[-1]
    with np.errstate(divide="ignore", invalid="ignore"):
        reach = np.log(alphas / known[-1]) / np.log(known[-1] / known[_LANES // 2])
    # Far beyond the known fits, or from equal alphas, the line says nothing.
    guess = last + np.where(np.abs(reach) <= 3, reach, 0)[:, None] * (last - middle)
    return np.where(guess * last > 0, guess, 0).astype(coef.dtype)
