"""A user's JAX function, held as the computation that it traces to."""

import hashlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Literal, jaxpr_as_fun, subjaxprs

from jaxglm._precision import host_scope


class Snapshot:
    """An elementwise function of `arity` arguments, with the values that it read when it was taken.

    A function's identity says nothing of the variables that it reads. Two snapshots are equal if
    they compute the same, and then share their compiled programs.
    """

    def __init__(self, function: Callable[..., Array], arity: int = 1) -> None:
        self.function, self.arity = function, arity
        self._jaxprs = {name: self._traced(name) for name in ("float32", "float64")}
        self._digest = _digest(self._jaxprs["float64"])

    def _traced(self, dtype: str) -> Any:
        # A new function each time, since JAX remembers what the old one traced to.
        def fresh(*arguments: Array) -> Array:
            return jnp.asarray(self.function(*arguments), dtype).reshape(())

        try:
            with host_scope(), jax.enable_x64(dtype == "float64"):
                jaxpr = jax.make_jaxpr(fresh)(*[jax.ShapeDtypeStruct((), dtype)] * self.arity)
                return jaxpr.with_consts([np.array(value) for value in jaxpr.consts])
        except (TypeError, ValueError, IndexError) as error:
            raise ValueError(
                "The function must be elementwise and written with jax.numpy, and must not close "
                "over traced values or over an array with a value for each row."
            ) from error

    @property
    def is_current(self) -> bool:
        """Whether the function still computes what it did."""
        return _digest(self._traced("float64")) == self._digest

    def __call__(self, first: Array, *rest: Any) -> Array:
        evaluate = jaxpr_as_fun(self._jaxprs[first.dtype.name])
        arguments = (jnp.asarray(x, first.dtype) for x in (first, *rest))
        return jnp.vectorize(lambda *each: evaluate(*each)[0])(*arguments)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Snapshot) and self._digest == other._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    def __repr__(self) -> str:
        return repr(self.function)

    def __reduce__(self) -> tuple[Any, ...]:
        return Snapshot, (self.function, self.arity)


def _digest(jaxpr: Any) -> str:
    digest = hashlib.sha256(str(jaxpr).encode())
    for value in _constants(jaxpr):
        digest.update(np.asarray(value).tobytes())
    return digest.hexdigest()


def _constants(jaxpr: Any) -> Iterator[Any]:
    """The numbers in a computation, which its printed form leaves out or abbreviates."""
    yield from jaxpr.consts
    yield from (x.val for eqn in jaxpr.eqns for x in eqn.invars if isinstance(x, Literal))
    for inner in subjaxprs(jaxpr):
        yield from _constants(inner)
