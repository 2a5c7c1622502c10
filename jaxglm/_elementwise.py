"""Applying the JAX functions of links and families to NumPy arrays, in float64."""

import functools
import math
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
    size = math.prod(shape)
    flat = [np.broadcast_to(np.asarray(x, dtype), shape).reshape(-1) for x in leaves]
    length = min(_PIECE, max(256, power_of_two(size)))
    with host_scope():
        pieces = [
            _apply(
                f, jax.tree.unflatten(structure, [_filled(x[i : i + length], length) for x in flat])
            )
            for i in range(0, max(size, 1), length)
        ]
    return jax.tree.map(lambda *parts: np.concatenate(parts)[:size].reshape(shape), *pieces)


def _filled(values: np.ndarray, length: int) -> np.ndarray:
    """Made up to a length with repeats, which are as valid as the rest."""
    if len(values) == length:
        return values
    filled = np.full(length, values[0] if len(values) else 0, values.dtype)
    filled[: len(values)] = values
    return filled
