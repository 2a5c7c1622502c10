"""Pytree helpers: a frozen record type, and operations on every leaf of one."""

import copy
import dataclasses
import itertools
from collections.abc import Iterable
from typing import Any, Self, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike


def static(**kwargs: Any) -> Any:
    """Declare a field of a `Record` as structure: a new value compiles anew."""
    return dataclasses.field(metadata={"static": True}, **kwargs)


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
class Record:
    """A frozen dataclass that is also a pytree."""

    def __init_subclass__(cls) -> None:
        fields = dataclasses.fields(dataclasses.dataclass(frozen=True)(cls))  # type: ignore[arg-type]
        leaves = [f.name for f in fields if not f.metadata.get("static")]
        structure = [f.name for f in fields if f.metadata.get("static")]

        def flatten(record: Record) -> tuple[list[Any], tuple[Any, ...]]:
            values = vars(record)
            return [values[name] for name in leaves], tuple(values[name] for name in structure)

        def unflatten(fixed: tuple[Any, ...], children: Iterable[Any]) -> Record:
            # JAX rebuilds trees around placeholders, which a constructor's checks would refuse.
            record = object.__new__(cls)
            vars(record).update(zip(leaves + structure, (*children, *fixed), strict=True))
            return record

        jax.tree_util.register_pytree_node(cls, flatten, unflatten)

    def _replace(self, **changes: Any) -> Self:
        record = object.__new__(type(self))
        vars(record).update(vars(self), **changes)
        return record


class Stored(Record):
    """A caller's data, which stay in their own dtype and are converted a part at a time."""


class Packed(Record):
    """A tree as one vector, since each array that leaves a program costs several microseconds."""

    vector: Any
    structure: Any = static()
    layout: tuple[tuple[int, int, tuple[int, ...], Any], ...] = static()

    @staticmethod
    def of(tree: Any) -> Packed:
        leaves, structure = jax.tree.flatten(tree)
        ends = itertools.accumulate(x.size for x in leaves)
        layout = (
            (end - x.size, end, x.shape, x.dtype) for x, end in zip(leaves, ends, strict=True)
        )
        return Packed(jnp.concatenate([x.ravel() for x in leaves]), structure, tuple(layout))

    def on_host(self) -> Any:
        vector = np.asarray(self.vector)
        leaves = [vector[a:b].astype(dtype).reshape(shape) for a, b, shape, dtype in self.layout]
        return self.structure.unflatten(leaves)


def select[T](condition: Array, if_true: T, if_false: T) -> T:
    """`where` on two trees of the same structure."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def cast[T](tree: T, dtype: DTypeLike) -> T:
    """Convert the floating leaves of a tree."""

    def convert(leaf: Any) -> Any:
        kept = is_stored(leaf) or not jnp.issubdtype(jnp.result_type(leaf), jnp.floating)
        return leaf if kept else jnp.asarray(leaf, dtype)

    def is_stored(node: Any) -> bool:
        return isinstance(node, Stored)

    return jax.tree.map(convert, tree, is_leaf=is_stored)


def copied[T](tree: T) -> T:
    """With its own copy of each array or table, which the caller might otherwise write to."""
    return jax.tree.map(lambda x: x if isinstance(x, jax.Array) else copy.deepcopy(x), tree)


def is_sparse(values: Any) -> bool:
    """Whether this is a SciPy sparse array or matrix, without the wait to import that module."""
    return hasattr(values, "tocsr")


def is_traced(tree: Any) -> bool:
    """Whether any leaf belongs to a caller's `jit`, `vmap` or `grad`."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))
