"""Spreading the blocks of a batch over this process's devices."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P


def local_devices() -> list[Any]:
    """All of them, unless the caller has chosen one with `jax.default_device`."""
    chosen = jax.config.jax_default_device is not None
    return list(jax.device_put(0).devices()) if chosen else jax.local_devices()


def mesh_for(blocks: float) -> Mesh:
    """The devices for a job of this many blocks."""
    return Mesh(np.array(local_devices()[: None if blocks > 1 else 1]), ("fits",))


def replicated[T](tree: T, mesh: Mesh) -> T:
    return jax.device_put(tree, NamedSharding(mesh, P()))


def across[T](mesh: Mesh | None, f: Callable[..., T], axes: Any) -> Callable[..., T]:
    """`f` on each device's share of the fits, which lie along `axes` as for `vmap`.

    The devices exchange nothing, so a slow fit delays only its own.
    """
    if mesh is None or mesh.size == 1:
        return f

    def spec(axis: int | None) -> P:
        return P() if axis is None else P(*[None] * axis, "fits")

    specs = jax.tree.map(spec, axes, is_leaf=lambda axis: axis is None)
    return jax.shard_map(f, mesh=mesh, in_specs=specs, out_specs=P("fits"), check_vma=False)


def is_sharded(tree: Any) -> bool:
    """Whether the compiler is to split work on any of these arrays between devices."""
    meshes = (
        jax.typeof(x).sharding.mesh for x in jax.tree.leaves(tree) if isinstance(x, jax.Array)
    )
    return any(m.shape[a] > 1 for m in meshes for a in m.axis_names if a not in m.manual_axes)


def automatic[T](f: Callable[..., T], *tree: Any) -> T:
    """`f(*tree)`, with the compiler placing its steps even on a mesh of explicit axes."""
    meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(tree))
    if not (mesh := next((mesh for mesh in meshes if mesh.explicit_axes), None)):
        return f(*tree)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(f, axes=mesh.explicit_axes, out_sharding=P())(*tree)
