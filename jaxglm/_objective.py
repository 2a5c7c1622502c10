"""What the scoring loop minimizes: the weighted loss of one fit, as a function of coefficients."""

import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxglm._barrier import Barrier
from jaxglm._control import cond
from jaxglm._data import Rows
from jaxglm._design import Design
from jaxglm._families import Binomial
from jaxglm._lanes import any_lane
from jaxglm._likelihood import Likelihood
from jaxglm._linalg import Factor, eliminate, refine
from jaxglm._penalties import Shrinkage
from jaxglm._precision import dot
from jaxglm._tree import Record, cast, static

# A row whose curvature has underflowed still pulls, as if its optimum were this much further.
_FARTHEST = 1e6

type Form = Literal["root", "matrix", "operator"]


class Sweep(NamedTuple):
    """The sums from one pass over the rows."""

    value: Array
    score: Array  # (q,) minus the gradient
    curvature: Any  # (q, q)


class Summary(NamedTuple):
    """The sums that describe a finished fit."""

    deviance: Array
    pearson: Array
    score: Array  # (q,)
    information: Any  # (q, q) expected


class Objective(Record):
    design: Design
    likelihood: Likelihood
    rows: Rows
    pinned: Array  # (q,) coefficients that stay where they are
    unit: Array  # what counts as a large change in a linear predictor
    radius: Array | None = None  # a bound on the norms of the rows, to save a pass in `size`
    barrier: Barrier | None = None
    shrinkage: Shrinkage | None = None
    careful: bool = static(default=False)  # whether to factor the curvature to full accuracy
    by_slope: bool = static(default=False)  # whether to leave the value at zero, saving its logs
    coarse: bool = static(default=False)  # whether to sum the curvature of a sweep in float32
    form: Form = static(default="root")  # in which the scoring loop keeps the curvature

    @property
    def is_newton(self) -> bool:
        """Whether steps from a fresh, observed curvature converge quadratically."""
        direct = self.form == "matrix" and not self.coarse
        return self.is_smooth or (direct and self.likelihood.is_convex)

    @property
    def is_smooth(self) -> bool:
        """Whether a step is a plain linear solve."""
        return self.form == "root"

    def rise(self, coef: Array, step: Array) -> Array | int:
        """What a step adds to the L1 penalty, which the score leaves out."""
        return 0 if self.shrinkage is None else self.shrinkage.rise(coef, step)

    def on_support(self, coef: Array) -> Objective:
        """With the zeros of an L1 penalty pinned."""
        if self.shrinkage is None:
            return self
        return self._replace(pinned=self.pinned | self.shrinkage.zeroed(coef))

    def unadjusted(self) -> Objective:
        """Without Firth's adjustment or a barrier, so that its curvature is the information."""
        return self._replace(rows=self.rows._replace(leverage=None), barrier=None)

    def predictor(self, coef: Array) -> Array:
        return self.design.matvec(coef) + self.rows.offset

    def _expansion(self, rows: Rows, eta: Array, expected: Array) -> tuple[Array, Array, Array]:
        y = rows.y

        def at(eta: Array) -> tuple[Array, Array, Array]:
            loss, slope, observed = self.likelihood.expansion(y, eta)
            information = self.likelihood.information(eta)
            if self.careful and not self.likelihood.link.has_units:
                reach = _FARTHEST * jnp.maximum(jnp.abs(eta), 1)
                information = jnp.maximum(information, jnp.abs(slope) / reach)
            if rows.leverage is not None:
                added = [rows.leverage * term for term in self.likelihood.adjustment(eta)]
                loss, slope, observed = loss + added[0], slope + added[1], observed + added[2]
                information += jnp.maximum(added[2], 0)
            if self.form != "root" and not self.likelihood.is_convex:
                # Nothing will test the curvature for definiteness, so each row must give some.
                observed = jnp.maximum(observed, information / 16)
            return loss, slope, jnp.where(expected, information, observed)

        return at(eta) if self.barrier is None else self.barrier.added(at, self.likelihood, y, eta)

    def curvatures(self, coef: Array) -> Array:
        """(n,) The weights W of the observed curvature X'WX."""
        expansion = self._expansion(self.rows, self.predictor(coef), jnp.array(False))
        return self.rows.weighted(expansion[2])

    def sweep(
        self, coef: Array, expected: Array, fresh: Array | bool = True, basis: Array | None = None
    ) -> Sweep:
        """Evaluate at `coef`, with expected or observed curvature, of the columns X `basis`.

        The curvature is zero unless `fresh`, and None if that is known beforehand.
        """

        def sums(fresh: Array | bool, part: Design, rows: Rows) -> Sweep:
            terms = self._expansion(rows, part.matvec(coef) + rows.offset, expected)
            loss, slope, weights = map(rows.weighted, terms)

            def gram(weights: Array) -> Array:
                if self.coarse:
                    return _coarse_gram(part, weights)
                return (part if basis is None else part.times(basis)).gram(weights)

            if isinstance(fresh, bool):
                curvature = gram(weights) if fresh else None
            else:
                curvature = cond(fresh, gram, lambda _: zeros(), weights)
            value = jnp.zeros((), coef.dtype) if self.by_slope else loss.sum()
            return Sweep(value, -part.rmatvec(slope), curvature)

        def total(fresh: Array | bool) -> Sweep:
            design = self.design if fresh is False else self.design.for_gram()
            return design.total(functools.partial(sums, fresh), self.rows)

        zeros = functools.partial(jnp.zeros, (len(coef), len(coef)), coef.dtype)
        if self.coarse and not isinstance(fresh, bool):  # adding zeros for each chunk would tell
            sweep = cond(
                fresh, lambda: total(True), lambda: total(False)._replace(curvature=zeros())
            )
        else:
            sweep = total(fresh)
        if self.shrinkage is None:
            return sweep
        value = sweep.value + (0 if self.by_slope else self.shrinkage.value(coef))
        return Sweep(
            value, sweep.score - self.shrinkage.l2 * coef, self._ridged(sweep.curvature, basis)
        )

    def _ridged(self, curvature: Any, basis: Array | None = None) -> Any:
        if self.shrinkage is None or curvature is None:
            return curvature
        l2 = self.shrinkage.l2
        return curvature + (jnp.diag(l2) if basis is None else dot(basis.T * l2, basis))

    def first_order(self, coef: Array) -> tuple[Array, Array]:
        """The value and the score."""
        return self.sweep(coef, jnp.array(False), fresh=False)[:2]

    def factor(self, curvature: Array, coef: Array, expected: Array) -> Factor:
        """Factor the curvature that `sweep` gave for these arguments."""
        if not self.careful:
            return eliminate(curvature, self.pinned)
        norms = jnp.sqrt(jnp.abs(jnp.diagonal(curvature)))
        return refine(
            curvature, lambda U: self.sweep(coef, expected, basis=U).curvature, self.pinned, norms
        )

    def root(self, coef: Array, expected: Array) -> Array:
        """(q, q) A root of the inverse curvature at `coef`."""
        return self.factor(self.sweep(coef, expected).curvature, coef, expected).root

    def moves(self, coef: Array, step: Array) -> Array:
        """(n,) How far a step moves each linear predictor, relative to what is large for it."""
        eta, likelihood = self.predictor(coef), self.likelihood
        unit = self.unit if likelihood.link.has_units else jnp.maximum(jnp.abs(eta), 1)
        if likelihood.has_edges:
            room = jnp.abs(likelihood.clearance(eta))
            if self.barrier is not None:
                room += self.barrier.resolution(likelihood, self.rows.y)
            unit = room if likelihood.link.has_units else jnp.minimum(room, unit)
        return jnp.where(self.rows.present, self.design.matvec(step) / unit, 0)

    def size(self, coef: Array, step: Array) -> Array:
        """The largest of the `moves`, or a bound on it."""
        if self.radius is None or self.likelihood.has_edges:
            return jnp.abs(self.moves(coef, step)).max()
        return self.radius * jnp.sqrt(((step / self.unit) ** 2).sum())

    def summary(self, coef: Array, information: bool, deviance: bool = True) -> Summary:
        """The flags say whether to include these two, which cost the most."""
        likelihood, zero = self.likelihood, jnp.zeros((), coef.dtype)

        def sums(part: Design, rows: Rows) -> Summary:
            eta = likelihood.inside(part.matvec(coef) + rows.offset)
            pearson, gram = zero, None
            if likelihood.family.has_dispersion:
                pearson = rows.weighted(likelihood.pearson_residual(rows.y, eta) ** 2).sum()
            if information:
                gram = part.gram(rows.weighted(likelihood.information(eta)))
            slope = likelihood.expansion(rows.y, eta)[1]
            if rows.leverage is not None:
                slope += rows.leverage * likelihood.adjustment(eta)[1]
            score = -part.rmatvec(rows.weighted(slope))
            return Summary(
                _deviance(likelihood, rows, eta) if deviance else zero, pearson, score, gram
            )

        total = (self.design.for_gram() if information else self.design).total(sums, self.rows)
        ridge = 0 if self.shrinkage is None else self.shrinkage.l2 * coef
        return total._replace(
            score=total.score - ridge, information=self._ridged(total.information)
        )


def _coarse_gram(part: Design, weights: Array) -> Array:
    largest = jnp.abs(weights).max()  # they may lie beyond the range of float32
    part, weights = cast((part, weights / jnp.where(largest > 0, largest, 1)), jnp.float32)
    return largest * part.gram(weights).astype(largest.dtype)


def _deviance(likelihood: Likelihood, rows: Rows, eta: Array) -> Array:
    def total(half: Callable[[Array, Array], Array]) -> Array:
        return 2 * rows.weighted(half(rows.y, eta)).sum()

    if not isinstance(likelihood.family, Binomial):
        return total(likelihood.half_deviance)
    # For outcomes of 0 and 1 the loss is the deviance, at a third of the cost.
    proportions = any_lane(rows.weighted(rows.y * (1 - rows.y)).sum() > 0)
    return cond(
        proportions, lambda: total(likelihood.half_deviance), lambda: total(likelihood.loss)
    )


def unit_of(likelihood: Likelihood, rows: Rows) -> Array:
    """What counts as a large change in a linear predictor that has no edge to be measured by."""
    if likelihood.has_edges or not likelihood.link.has_units:
        return jnp.ones((), rows.y.dtype)
    spread = rows.average(jnp.abs(rows.y - rows.offset))
    return jnp.where(spread > 0, spread, 1)
