"""Factor X'WX in column order, to the accuracy of a QR decomposition when that is needed.

It keeps to the products that a design operator offers.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxglm._control import cond, fori_loop, while_loop
from jaxglm._data import Rows
from jaxglm._design import Design
from jaxglm._lanes import any_lane
from jaxglm._precision import dot, tolerances
from jaxglm._tree import select

_MAX_ROUNDS = 6
_WIDEST_PANEL = 24  # the most columns that are faster to eliminate one by one
_LAPACK = 256  # columns; with fewer, it is no faster in a batch and takes longer to compile
_NOISE = 100  # rounding errors in a Gram matrix, in units of eps


class Factor(NamedTuple):
    """X'WX = U^-T diag(pivots) U^-1, on the columns that are kept.

    Column j of X U is what is left of column j after regressing it on the kept ones before it,
    and its pivot is its weighted sum of squares.
    """

    U: Array  # (q, q) unit upper triangular
    pivots: Array  # (q,)
    kept: Array  # (q,) bool
    error: Array  # (q,) the relative rounding error of each pivot

    @property
    def root(self) -> Array:
        """(q, q) A matrix R with R R' = (X'WX)^-1, which is zero for columns not kept."""
        return self.U * jnp.where(self.kept, lax.rsqrt(jnp.where(self.kept, self.pivots, 1)), 0)

    @property
    def accurate(self) -> Array:
        return jnp.all(~self.kept | (self.error <= tolerances(self.U.dtype).factor))


def solve(root: Array, vector: Array) -> Array:
    """(X'WX)^-1 vector, from `Factor.root`."""
    return dot(root, dot(vector, root))


def eliminate(gram: Array, skip: Array, floor: Array | float = 0.0) -> Factor:
    """Gaussian elimination that passes over `skip`, and over pivots lost in rounding or `floor`."""
    eps = tolerances(gram.dtype).eps
    diagonal = jnp.abs(jnp.diagonal(gram))
    least = jnp.where(skip, jnp.inf, jnp.maximum(floor, _NOISE * eps * diagonal))
    q = len(gram)
    method = _by_columns if q <= _WIDEST_PANEL else _by_panels if q < _LAPACK else _by_cholesky
    U, pivots = _unpack(method(gram, least))
    error = eps * dot(diagonal, U**2) / jnp.abs(pivots)
    return Factor(U, pivots, pivots > least, error)


def _unpack(work: Array) -> tuple[Array, Array]:
    index = jnp.arange(len(work))
    return jnp.where(index[:, None] < index, work, index[:, None] == index), jnp.diagonal(work)


@custom_vmap
def _by_columns(gram: Array, least: Array) -> Array:
    """U above the diagonal, and the pivots on it. Any further axes are other matrices."""
    index = jnp.arange(len(gram)).reshape(-1, *[1] * (least.ndim - 1))

    def step(j: Array, work: Array) -> Array:
        # Above row j, `work` holds U; from row j down, what remains to be eliminated.
        row = lax.dynamic_index_in_dim(work, j, 0, keepdims=False)
        column = lax.dynamic_index_in_dim(work, j, 1, keepdims=False)
        pivot = lax.dynamic_index_in_dim(row, j, keepdims=False)
        usable = pivot > lax.dynamic_index_in_dim(least, j, keepdims=False)
        multiplier = jnp.where(usable, row / jnp.where(usable, pivot, 1), 0)
        updated = jnp.where((index == j)[:, None], -multiplier, work - column[:, None] * multiplier)
        return jnp.where(index > j, updated, work)

    return fori_loop(len(gram), step, gram)


@_by_columns.def_vmap
def _(size: int, batched: list[bool], *arguments: Array) -> tuple[Array, bool]:
    """With the lanes last, where they fill the SIMD vectors that a short row cannot."""
    lanes_last = (
        jnp.moveaxis(x if has_lanes else jnp.broadcast_to(x, (size, *x.shape)), 0, -1)
        for x, has_lanes in zip(arguments, batched, strict=True)
    )
    return jnp.moveaxis(_by_columns(*lanes_last), -1, 0), True


def _by_panels(gram: Array, least: Array) -> Array:
    """`_by_columns`, several columns at a time, so that most of the work is matrix products."""
    q = len(gram)
    count = math.ceil(math.sqrt(q) / 2)
    width = math.ceil(q / count)
    extra = count * width - q
    index, least = jnp.arange(q + extra), jnp.pad(least, (0, extra))

    def step(panel: Array, work: Array) -> Array:
        start = panel * width
        rows = lax.dynamic_slice_in_dim(work, start, width, 0)
        floors = lax.dynamic_slice_in_dim(least, start, width)
        corner = _by_columns(lax.dynamic_slice_in_dim(rows, start, width, 1), floors)
        U, pivots = _unpack(corner)
        columns = dot(lax.dynamic_slice_in_dim(work, start, width, 1), U)
        usable = (pivots > floors)[:, None] & (index >= start + width)
        multipliers = jnp.where(
            usable,
            dot(lax.optimization_barrier(U.T), rows) / jnp.where(usable, pivots[:, None], 1),
            0,
        )
        inside = ((start <= index) & (index < start + width))[:, None]
        update = dot(lax.dynamic_update_slice_in_dim(columns, U, start, 0), multipliers)
        work = jnp.where(inside & (index >= start), 0, work) - update
        finished = lax.dynamic_update_slice_in_dim(columns, corner, start, 0)
        return lax.dynamic_update_slice_in_dim(work, finished, start, 1)

    return fori_loop(count, step, jnp.pad(gram, (0, extra)))[:q, :q]


def _by_cholesky(gram: Array, least: Array) -> Array:
    """`_by_panels` at a third of the cost, unless a column must be passed over."""
    identity = jnp.eye(len(gram), dtype=gram.dtype)
    # A column of zeros is passed over at no cost.
    used = jnp.isfinite(least) | (jnp.diagonal(gram) != 0)
    lower = lax.linalg.cholesky(jnp.where(used, gram, identity), symmetrize_input=False)
    diagonal = jnp.diagonal(lower)
    U = lax.linalg.triangular_solve(
        lower, identity * diagonal, left_side=True, lower=True, transpose_a=True
    )
    work = jnp.where(identity == 1, jnp.where(used, diagonal**2, 0), U)
    failed = ~jnp.all(~used | (diagonal**2 > least))
    return cond(
        any_lane(failed), lambda: jnp.where(failed, _by_panels(gram, least), work), lambda: work
    )


def alias_floor(U: Array, norms: Array) -> Array:
    """(q,) The pivots below which columns of X U are no more than rounding in X itself.

    `norms` are those of the columns of X, so that the verdict does not depend on their units.
    """
    return (tolerances(U.dtype).alias * dot(norms, jnp.abs(U))) ** 2


def refine(gram: Array, regram: Callable[[Array], Array], skip: Array, norms: Array) -> Factor:
    """Eliminate, and repeat on the Gram matrix `regram(U)` of X U until every pivot is certain.

    A Gram matrix holds half the digits of X. Each further round starts from columns that are more
    nearly orthogonal, and so recovers more; well-conditioned columns need none.
    """
    eps = tolerances(gram.dtype).eps
    identity = jnp.eye(len(gram), dtype=gram.dtype)

    class State(NamedTuple):
        factor: Factor
        dropped: Array
        unsure: Array
        rounds: Array

    def round_(state: State) -> State:
        U = state.factor.U
        current = cond(any_lane(state.unsure & (state.rounds > 0)), regram, lambda _: gram, U)
        new = eliminate(current, state.dropped, alias_floor(U, norms))
        U = dot(U, new.U)
        noise = _NOISE * eps * dot(jnp.abs(jnp.diagonal(current)), new.U**2)
        dropped = state.dropped | ~(new.pivots + noise > alias_floor(U, norms))
        # A column found dependent only now must leave the combinations it has entered.
        entered = dropped[:, None] & (identity == 0) & (U != 0)
        certain = dropped | (new.kept & (new.error <= tolerances(gram.dtype).factor))
        error = jnp.where(certain & ~entered.any(), new.error, jnp.inf)
        factor = Factor(jnp.where(entered, 0, U), new.pivots, new.kept & ~dropped, error)
        unsure = (~certain.all() | entered.any()) & (state.rounds + 1 < _MAX_ROUNDS)
        return select(state.unsure, State(factor, dropped, unsure, state.rounds + 1), state)

    zeros = jnp.zeros_like(jnp.diagonal(gram))
    first = State(
        Factor(identity + zeros, zeros, ~skip, zeros), skip, jnp.array(True), jnp.array(0)
    )
    return while_loop(lambda state: any_lane(state.unsure), round_, first).factor


def orthogonalize(
    design: Design, weights: Array, skip: Array, norms: Array | None = None
) -> Factor:
    """The factor of X'WX, with columns that depend on earlier ones left out."""
    rows = Rows.weighing(weights)

    def gram(U: Array | None) -> Array:
        return design.for_gram().total(
            lambda part, some: (part if U is None else part.times(U)).gram(some.weights), rows
        )

    first = gram(None)
    return refine(first, gram, skip, jnp.sqrt(jnp.diagonal(first)) if norms is None else norms)


def null_space(factor: Factor, design: Design, weights: Array, ignored: Array) -> Array:
    """(q, q) Directions that move no row that has weight, with rounding residue set to zero."""
    null = jnp.where(factor.kept | ignored, 0, factor.U)
    norms = jnp.sqrt(design.squared().rmatvec(weights))
    # An entry is real if the other columns cannot make up for leaving its column out.
    inflation = (factor.root**2).sum(axis=1, keepdims=True)
    real = null**2 > alias_floor(null, norms) * inflation
    return jnp.where(real, null, 0)


def mixture(directions: Array) -> Array:
    """(q,) A random sum of the columns. What is orthogonal to it is so to each of them."""
    weights = np.random.default_rng(0).uniform(1, 2, len(directions))
    return dot(directions, jnp.asarray(weights, directions.dtype))


def conjugate_gradients(
    design: Design,
    weights: Array,
    ridge: Any,
    root: Array | None,
    free: Array,
    vector: Array,
    accuracy: float = 0.0,
) -> Array:
    """(X'WX + diag(ridge))^-1 vector, on the `free` columns and with no q by q matrix of its own.

    `root` is that of a nearby inverse, which leaves only a few steps to take.
    """
    if root is None:
        diagonal = lax.stop_gradient(design.squared().rmatvec(jnp.abs(weights)) + ridge)
        usable = free & (diagonal > 0)
        stretch = jnp.where(usable, lax.rsqrt(jnp.where(usable, diagonal, 1)), 0)
        into = out_of = functools.partial(jnp.multiply, stretch)
    else:
        into, out_of = functools.partial(dot, root.T), functools.partial(dot, root)

    def product(u: Array) -> Array:
        coef = out_of(u)
        return into(design.gram_times(weights, coef) + ridge * coef)

    return out_of(solve_positive(product, into(vector), accuracy))


def solve_positive(
    product: Callable[[Array], Array], vector: Array, accuracy: float = 0.0
) -> Array:
    """A positive definite system, solved differentiably to this accuracy or to rounding."""

    # JAX's own `cg` cannot be transposed inside a derivative rule.
    def solver(product: Callable[[Array], Array], vector: Array) -> Array:
        size = jnp.abs(vector).max()
        vector = vector / jnp.where(size > 0, size, 1)
        goal = max(accuracy**2, tolerances(vector.dtype).eps ** 1.44) * dot(vector, vector)
        return iterate(product, vector, goal, 3 * len(vector) + 20) * size

    return lax.custom_linear_solve(product, vector, solver, symmetric=True)


def iterate(product: Callable[[Array], Array], vector: Array, goal: Array, steps: Any) -> Array:
    """Conjugate gradients, until the residual's sum of squares is down to `goal`."""
    type State = tuple[Array, Array, Array, Array]

    def step(state: State) -> State:
        count, x, residual, direction = state
        image, before = product(direction), dot(residual, residual)
        length = before / dot(direction, image)
        x, residual = x + length * direction, residual - length * image
        return count + 1, x, residual, residual + dot(residual, residual) / before * direction

    def unfinished(state: State) -> Array:
        return (dot(state[2], state[2]) > goal) & (state[0] < steps)

    return while_loop(unfinished, step, (jnp.array(0), 0 * vector, vector, vector))[1]
