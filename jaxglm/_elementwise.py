"""Applying the JAX functions of links and families to NumPy arrays, in float64."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxglm._batching import power_of_two
from jaxglm._precision import host_scope

_PIECE = 2**16


@functools.partial(jax.jit, static_argnums=0)
def _apply(f: Callable[..., Any], arguments: Any) -> Any:
    return f(*arguments)


def on_host(f: Callable[..., Any], *arguments: Any) -> Any:
    """`f(*arguments)` for an elementwise `f`, whose arguments' leaves broadcast together.

    The arrays go through in pieces of a few fixed sizes, so that new shapes seldom compile.
    """
    leaves, structure = jax.tree.flatten(arguments)
    shape = np.broadcast_shapes(*map(np.shape, leaves))
    dtype = np.result_type(*leaves, np.float32)
    size = int(np.prod(shape))
    flat = [np.broadcast_to(np.asarray(x, dtype), shape).reshape(-1) for x in leaves]
    piece = min(_PIECE, max(256, power_of_two(size)))
    with host_scope():
        pieces = [
            _apply(
                f, jax.tree.unflatten(structure, [np.resize(x[i : i + piece], piece) for x in flat])
            )
            for i in range(0, max(size, 1), piece)
        ]
    return jax.tree.map(lambda *parts: np.concatenate(parts)[:size].reshape(shape), *pieces)
