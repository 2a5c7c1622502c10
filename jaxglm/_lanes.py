"""Control flow across the lanes of a `vmap`, ours or a caller's.

Under `vmap`, a `cond` on a per-lane flag runs both branches for every lane. The tools here give
flags that are the same in all lanes, so that work nobody needs is really skipped.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import custom_vmap

from jaxglm._control import cond, fori_loop
from jaxglm._precision import standard_promotion

_GATHERED_LANES = 8


@custom_vmap
def _mean_over_lanes(x: Array) -> Array:
    return x


@_mean_over_lanes.def_vmap
def _(size: int, batched: list[bool], x: Array) -> tuple[Array, bool]:
    return _mean_over_lanes(x.mean(axis=0) if batched[0] else x), False


def share(flag: Array) -> Array:
    """The fraction of lanes in which a scalar flag is set."""
    return _mean_over_lanes(flag.astype(jnp.float32))


def any_lane(flag: Array) -> Array:
    """Whether a scalar flag is set in any lane."""
    return share(flag) > 0


def only_if[T](needed: Array, update: Callable[..., T], state: T, *operands: Any) -> T:
    """`update(state, *operands)` if needed, else `state`.

    Under `vmap` the lanes that need it are gathered into small blocks, so that the cost follows
    their number. `update` must not close over arrays.
    """
    update = jax.jit(update)

    @custom_vmap
    def branch(needed: Array, state: T, operands: Any) -> T:
        return cond(needed, update, lambda state, *_: state, state, *operands)

    @branch.def_vmap
    @standard_promotion()
    def _(size: int, batched: Any, needed: Array, state: T, operands: Any) -> tuple[T, Any]:
        def spread(leaf: Array, has_lanes: bool) -> Array:
            return leaf if has_lanes else jnp.broadcast_to(leaf, (size, *leaf.shape))

        needed, state = jax.tree.map(spread, (needed, state), tuple(batched[:2]))
        lanes, count = min(size, _GATHERED_LANES), needed.sum()
        order = jnp.argsort(~needed)
        axes = jax.tree.map(lambda has_lanes: 0 if has_lanes else None, batched[2])

        def step(block: Array, result: T) -> T:
            at = order[jnp.minimum(block * lanes + jnp.arange(lanes), count - 1)]
            taken = jax.tree.map(lambda x, b: x[at] if b else x, operands, batched[2])
            new = jax.vmap(update, (0, *axes))(jax.tree.map(lambda x: x[at], state), *taken)
            return jax.tree.map(lambda x, part: x.at[at].set(part), result, new)

        result = fori_loop((count + lanes - 1) // lanes, step, state)
        return result, jax.tree.map(lambda _: True, result)

    return branch(needed, state, operands)
