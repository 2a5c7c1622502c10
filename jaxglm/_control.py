"""JAX's loops and branches, in a form that a caller's `shard_map` accepts.

There, a type says along which mesh axes a value varies, and a carry that starts as a constant may
not end up depending on the data. So these mark all that they pass on as varying along every axis.
Elsewhere they are JAX's own.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax


def _axes(tree: Any) -> set[str]:
    return {axis for x in jax.tree.leaves(tree) for axis in jax.typeof(x).manual_axis_type.varying}


def varying[T](tree: T) -> T:
    if not (manual := jax.sharding.get_abstract_mesh().manual_axes):
        return tree
    return jax.tree.map(
        lambda x: lax.pcast(x, tuple(a for a in manual if a not in _axes(x)), to="varying"), tree
    )


def varying_as[T](inputs: Any, results: T) -> T:
    """Undo `varying` for axes along which no input differs, and so no result."""

    def one(x: Array) -> Array:
        if not (axes := tuple(sorted(_axes(x) - _axes(inputs)))):
            return x
        return lax.psum(jnp.where(lax.axis_index(axes) == 0, x, 0), axes).astype(x.dtype)

    return jax.tree.map(one, results)


def while_loop[T](going: Callable[[T], Array], body: Callable[[T], T], first: T) -> T:
    return lax.while_loop(going, lambda carry: varying(body(carry)), varying(first))


def fori_loop[T](count: Any, body: Callable[[Array, T], T], first: T) -> T:
    return lax.fori_loop(0, count, lambda i, carry: varying(body(i, carry)), varying(first))


def cond[T](flag: Array | bool, yes: Callable[..., T], no: Callable[..., T], *operands: Any) -> T:
    return lax.cond(flag, lambda *xs: varying(yes(*xs)), lambda *xs: varying(no(*xs)), *operands)
