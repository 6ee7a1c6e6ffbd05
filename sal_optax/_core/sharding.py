"""Keeps each array's sharding constant from one step to the next."""

import math
from collections.abc import Callable, Hashable
from typing import Any, cast

import jax
from jax.experimental import multihost_utils

from sal_optax._core.checks import is_traced

_MIN_SHARDED_SIZE = 2**18  # Elements: a rank-64 factor for 4,096 inputs.


def call_with_output_sharding[T](template: Any, compute: Callable[..., T], *args: Any) -> T:
    """Returns `compute(*args)`, with each result sharded like the matching leaf of `template`.

    Explicit axes do not support contractions over a sharded axis or most factorizations, so
    `compute` runs with automatic axes.
    """
    shardings = jax.tree.map(lambda leaf: jax.typeof(leaf).sharding, template)
    meshes = [x.mesh for x in jax.tree.leaves(shardings) if x.mesh.explicit_axes]
    if not meshes:
        return compute(*args)
    specs = jax.tree.map(lambda x: jax.NamedSharding(meshes[0], x.spec), shardings)
    with jax.sharding.use_abstract_mesh(meshes[0]):
        return cast(T, jax.sharding.auto_axes(compute, out_sharding=specs)(*args))


def reshard_like[T](template: T, tree: T) -> T:
    """Gives each array the explicit sharding of the matching leaf of `template`."""

    def reshard_leaf(old: jax.Array, new: jax.Array) -> jax.Array:
        expected, actual = jax.typeof(old).sharding, jax.typeof(new).sharding
        if expected.spec == actual.spec or expected.mesh.empty:
            return new
        return jax.sharding.reshard(new, expected)

    return jax.tree.map(reshard_leaf, template, tree)


def replicate_arrays[T](tree: T) -> T:
    """Replicates arrays over automatic axes, where the compiler would shard some of them.

    `init` replicates them, and a state whose sharding changes causes a recompilation.
    """

    def replicate_leaf(leaf: jax.Array) -> jax.Array:
        mesh = jax.typeof(leaf).sharding.mesh
        if not mesh.auto_axes:
            return leaf
        return jax.lax.with_sharding_constraint(leaf, jax.NamedSharding(mesh, jax.P()))

    return jax.tree.map(replicate_leaf, tree)


def shard_large_arrays[T](tree: T) -> T:
    """Shards each large stack of factors along its longest axis, and replicates the rest.

    It uses only shapes, since `jit` hides the parameters' shardings on automatic axes.
    """

    def shard_leaf(leaf: jax.Array) -> jax.Array:
        mesh = jax.typeof(leaf).sharding.mesh
        if leaf.ndim < 3 or leaf.size < _MIN_SHARDED_SIZE:
            return replicate_arrays(leaf)
        longest_axis, axes = leaf.shape.index(max(leaf.shape)), ()
        for axis in mesh.explicit_axes or mesh.auto_axes:
            if (
                leaf.shape[longest_axis] % math.prod(mesh.shape[name] for name in (*axes, axis))
                == 0
            ):
                axes += (axis,)
        if not axes:
            return replicate_arrays(leaf)
        sharding = jax.NamedSharding(mesh, jax.P(*[None] * longest_axis, axes))
        apply_sharding = (
            jax.sharding.reshard if mesh.explicit_axes else jax.lax.with_sharding_constraint
        )
        return apply_sharding(leaf, sharding)

    return jax.tree.map(shard_leaf, tree)


def get_varying_axes(tree: Any) -> frozenset[Hashable]:
    """Returns the `shard_map` axes that any array varies over, as tracked by `check_vma`."""
    tracers = filter(is_traced, jax.tree.leaves(tree))
    return frozenset().union(*(jax.typeof(x).manual_axis_type.varying for x in tracers))


def add_varying_axes[T](tree: T, axes: frozenset[Hashable]) -> T:
    """Makes every array vary over `axes`. Differentiation then inserts no `psum` for it."""

    def cast_leaf(leaf: Any) -> Any:
        missing_axes = tuple(sorted(axes - get_varying_axes(leaf), key=str))
        return jax.lax.pcast(leaf, missing_axes, to="varying") if missing_axes else leaf

    return jax.tree.map(cast_leaf, tree) if axes else tree


def cast_to_varying[T](tree: T, reference: Any) -> T:
    """Inside `shard_map`, makes `tree` vary over every mesh axis that `reference` varies over."""
    return add_varying_axes(tree, get_varying_axes(reference))


def gather_to_host[T](tree: T) -> T:
    """Converts arrays to NumPy, including those that span several hosts."""

    def gather_leaf(leaf: Any) -> Any:
        is_sharded = isinstance(leaf, jax.Array) and not leaf.is_fully_replicated
        is_remote = is_sharded and not leaf.is_fully_addressable
        return multihost_utils.process_allgather(leaf, tiled=True) if is_remote else leaf

    return jax.device_get(jax.tree.map(gather_leaf, tree))
