"""Calls `apply_fn` on reference rows that are sharded as the user's batches are."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax


class RowSharding(NamedTuple):
    """The sharding of the first axis of the reference batches."""

    axes: tuple[str, ...] = ()
    shard_count: int = 1
    explicit: jax.NamedSharding | None = None  # set if those mesh axes are explicit


def get_row_sharding(leaf: Any) -> RowSharding:
    sharding = getattr(leaf, "sharding", None)
    if not isinstance(sharding, jax.NamedSharding) or not any(sharding.spec[:1]):
        return RowSharding()
    axes, mesh = tuple(jax.tree.leaves(sharding.spec[0])), sharding.mesh
    explicit = jax.NamedSharding(mesh.abstract_mesh, jax.P(axes)) if mesh.explicit_axes else None
    return RowSharding(axes, math.prod(mesh.shape[axis] for axis in axes), explicit)


def call_on_rows[T](
    function: Callable[..., T],
    abstract_params: Mapping[str, jax.ShapeDtypeStruct],
    row_sharding: RowSharding,
    params: Mapping[str, jax.Array],
    inputs: tuple[jax.Array, ...],
) -> T:
    """Computes `function(params, inputs)` from inside a region of automatic mesh axes.

    A model that was written for explicit axes gets them back. On automatic axes, rows of unsharded
    batches are split as far as they divide, or each device would compute all of them.
    """
    shardings: dict[str, Any] = {name: x.sharding for name, x in abstract_params.items()}
    if explicit := [sharding for sharding in shardings.values() if sharding is not None]:
        specs = {name: jax.P() if each is None else each.spec for name, each in shardings.items()}
        input_specs = (jax.P(row_sharding.axes or None),) * len(inputs)
        axes = explicit[0].mesh.explicit_axes
        wrapped: Any = jax.sharding.explicit_axes(
            function, axes=axes, in_sharding=(specs, input_specs)
        )
        return wrapped(params, inputs)

    mesh, axes = jax.typeof(next(iter(params.values()))).sharding.mesh, ()
    for axis in mesh.auto_axes:
        divides = len(inputs[0]) % math.prod(mesh.shape[each] for each in (*axes, axis)) == 0
        if divides and axis in (row_sharding.axes or mesh.auto_axes):
            axes += (axis,)
    if axes:
        inputs = jax.lax.with_sharding_constraint(inputs, jax.NamedSharding(mesh, jax.P(axes)))
    return function(params, inputs)


def eval_shape_on_auto_axes(function: Callable[..., Any], *structs: Any) -> Any:
    """Like `jax.eval_shape`, but with automatic axes in place of the structs' explicit ones."""
    meshes = [x.sharding.mesh for x in jax.tree.leaves(structs) if x.sharding is not None]
    if not meshes:
        return jax.eval_shape(function, *structs)
    axis_types = dict.fromkeys(meshes[0].explicit_axes, jax.sharding.AxisType.Auto)
    with jax.sharding.use_abstract_mesh(meshes[0].update_axis_types(axis_types)):
        unsharded = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), structs)
        return jax.eval_shape(function, *unsharded)
