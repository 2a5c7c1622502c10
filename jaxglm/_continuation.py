"""Fitting a sequence of penalties: a block at a time, each from where the one before has ended.

Of a wide X, a block sees only the columns that are in the model or are close to entering it. Any
other that its fits turn out to need is added, and the block is fitted again.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxglm._arrays import held
from jaxglm._basis import Basis
from jaxglm._batching import power_of_two
from jaxglm._engine import Batch, settings_for, solve
from jaxglm._objective import Form, Objective
from jaxglm._problem import Estimate, Job, Problem, Settings

_LANES = 16
_NARROWEST = 256  # columns in a working set


class Point(NamedTuple):
    """The fit at one penalty."""

    coef: Any
    deviance: Any
    theta: Any
    status: Any

    @staticmethod
    def of(estimate: Estimate) -> "Point":
        return Point(estimate.coef, estimate.deviance, estimate.theta, estimate.status)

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
        lanes = min(settings.lanes, _LANES)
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
        coef = np.zeros(q, job.X.dtype)
        coef[free] = point.coef[: len(free)]
        return jax.tree.map(lambda x: x[None], point._replace(coef=coef))

    def fit(self, problem: Problem, alphas: np.ndarray, start: Point) -> Point:
        """For falling `alphas`, from the fit at a larger one."""
        blocks = []
        for first in range(0, len(alphas), _LANES):
            some = alphas[first : first + _LANES]
            filled = np.pad(some, (0, _LANES - len(some)), "edge")
            block = self._block(problem, filled, start)
            blocks.append(jax.tree.map(lambda x, some=some: x[: len(some)], block))
            start = jax.tree.map(lambda x: x[-1:], block)
        return jax.tree.map(lambda *parts: np.concatenate(parts), *blocks)

    def _block(self, problem: Problem, alphas: np.ndarray, start: Point) -> Point:
        job, net = self.job, problem.net
        assert net is not None
        coef, q, first = np.nan_to_num(start.coef[0]), job.shape[1], int(job.intercept)
        problem = problem._replace(penalty=net._replace(alpha=alphas), start=coef)
        if q <= 2 * _NARROWEST or not net.has_l1:
            return Point.of(self.whole.solve(problem, _LANES))

        def nearness(points: Point) -> np.ndarray:
            found = thresholds(
                self.whole.basis, problem._replace(penalty=net), points, job.intercept
            )
            return np.nan_to_num(np.asarray(found), nan=np.inf)

        needed, closest = coef != 0, nearness(start)[0]
        # Most columns that will enter are past the block's least penalty already.
        count = needed.sum() + min(
            (closest > alphas[-1] * net.l1_ratio).sum() // 4, job.shape[0] // 8
        )
        needed |= np.isinf(closest)
        expanded = np.tile(coef, (_LANES, 1))
        while (width := power_of_two(max(int(count), int(needed.sum()) + 1, _NARROWEST))) < q / 2:
            chosen = np.sort(np.argsort(-np.where(needed, np.inf, closest), stable=True)[:width])
            columns = chosen[first:] - first
            factor = None if net.factor is None else net.factor[columns]
            part = job._replace(X=held(self.X[:, columns], job.X.dtype, batch=True))
            batch, penalty = self._batch(part), net._replace(alpha=alphas, factor=factor)
            # Fits that start together share their first curvature, if they need one.
            guess = expanded[:, chosen] if batch.settings.form == "operator" else coef[chosen]
            points = Point.of(batch.solve(problem._replace(penalty=penalty, start=guess), _LANES))
            expanded = np.zeros((_LANES, q), coef.dtype)
            expanded[:, chosen] = points.coef
            points = points._replace(coef=expanded)
            closest = (nearness(points) / (alphas[:, None] * net.l1_ratio)).max(axis=0)
            closest[chosen] = np.minimum(closest[chosen], 1)
            if not (closest > 1).any():
                return points
            # Each round keeps every column that an earlier one has used, so the rounds end.
            needed |= expanded.any(axis=0) | (closest > 1)
        return Point.of(self.whole.solve(problem, _LANES))
