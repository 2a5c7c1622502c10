"""What the solvers ask of each floating-point type, and the JAX settings they run under."""

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike
lazy import scipy.special
lazy from jax.scipy import special as jax_special


class Tolerances(NamedTuple):
    eps: float
    step: float  # the change in the linear predictor at which a fit has converged
    noise: float  # the largest change that may be put down to rounding, once steps stop shrinking
    factor: float  # the relative error allowed in a factor of X'WX
    alias: float  # a combination of columns this small, relative to its terms, is zero


_TOLERANCES = frozendict(
    {
        np.dtype("float64"): Tolerances(2.0**-52, step=1e-8, noise=1e-5, factor=1e-9, alias=2e-12),
        np.dtype("float32"): Tolerances(2.0**-23, step=1e-5, noise=3e-3, factor=2e-4, alias=5e-7),
    }
)


def tolerances(dtype: DTypeLike) -> Tolerances:
    return _TOLERANCES[np.dtype(dtype)]


def dot(a: Array, b: Array) -> Array:
    """A matrix product at full precision, which GPUs and TPUs do not give float32 by default."""
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def libraries(like: Any) -> tuple[Any, Any]:
    """The array module and the special functions that suit an array: JAX's, or NumPy's."""
    if isinstance(like, jax.Array):
        return jnp, jax_special
    return np, scipy.special


@functools.cache
def _first_process() -> int:
    """The process in which jaxglm first ran JAX. A forked one inherits the answer."""
    return os.getpid()


@contextlib.contextmanager
def standard_promotion() -> Iterator[None]:
    """JAX's default settings, whatever the caller has chosen for their own code.

    NaN and infinity are ordinary values here, such as the standard error of an aliased column.
    """
    if _first_process() != os.getpid():
        raise RuntimeError(
            "This process was forked from one that had run JAX, whose threads it lacks, so a fit "
            'would hang. Start workers with multiprocessing.get_context("spawn"), or pass all the '
            "responses to one call."
        )
    with (
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.debug_nans(False),
        jax.debug_infs(False),
    ):
        yield


@contextlib.contextmanager
def host_scope() -> Iterator[None]:
    """Compute now, with float64 available, even inside a caller's `jit`. Each thread enters it."""
    with jax.enable_x64(True), jax.core.eval_context(), jax.set_mesh(None), standard_promotion():
        yield
