"""Keeps data-parallel replicas equal under `jax.pmap` and `jax.shard_map`.

Each replica has its own replay buffer, so the replay gradient must be averaged like the training
gradient.
"""

from collections.abc import Hashable
from typing import Any

import jax

from sal_optax._core.sharding import get_varying_axes

# `jax.pmap` uses this name if it is given none. No collective can have averaged the gradients.
_UNNAMED_PMAP_AXIS = "_internal_pmap_axis_name"


def find_replica_axes(
    caller: str, axis_name: Hashable | None, grads: Any, batch: Any
) -> tuple[Hashable, ...]:
    """Returns the axes over which to average the replay gradient.

    Args:
        caller: The name of the transformation, for errors.
        axis_name: The user's argument: a name, a tuple of names, or `None` to infer them.
        grads: The incoming gradients.
        batch: The training batch.
    """
    if axis_name is not None:
        return axis_name if isinstance(axis_name, tuple) else (axis_name,)
    mesh = jax.sharding.get_abstract_mesh()
    axes = [axis for axis in mesh.manual_axes if mesh.shape[axis] > 1]
    axes = [axis for axis in axes if axis != _UNNAMED_PMAP_AXIS]
    if axes and not get_varying_axes(jax.lax.axis_index(axes[0])):  # `check_vma` is off
        raise ValueError(
            f"{caller}() runs under jax.pmap or jax.shard_map, where each replica has its own "
            "replay buffer, and the replicas' parameters would diverge. Pass "
            f"axis_name={axes[0] if len(axes) == 1 else tuple(axes)!r} if the gradients are "
            "averaged over the replicas, or axis_name=() if each trains an independent model."
        )
    averaged_axes = get_varying_axes(batch) - get_varying_axes(grads)
    return tuple(axis for axis in axes if axis in averaged_axes)


def choose_varying_axes(
    replica_axes: tuple[Hashable, ...], data: Any, settings: Any, grads: Any
) -> tuple[frozenset[Hashable], frozenset[Hashable]]:
    """Returns the axes on which the next state varies, and those on which its gradient does.

    Args:
        replica_axes: The result of `find_replica_axes`.
        data: The batch and the keyword arguments of the loss.
        settings: The state and the hyperparameters.
        grads: The incoming gradients.
    """
    data_axes = get_varying_axes(data)
    state_axes = data_axes | get_varying_axes((settings, grads))
    # On another data axis, differentiation sums a replicated parameter's gradient, as the user's.
    return state_axes, (state_axes - data_axes) | (state_axes & set(replica_axes))


def average_over_replicas(
    grads: list[jax.Array],
    replica_axes: tuple[Hashable, ...],
    varying_axes: frozenset[Hashable],
    loss_type: Any,
) -> list[jax.Array]:
    """Averages local gradients. They are summed where `loss_fn` has already averaged the loss."""
    for axis in replica_axes:
        is_averaged = axis in varying_axes - loss_type.manual_axis_type.varying
        grads = (jax.lax.psum if is_averaged else jax.lax.pmean)(grads, axis)
    return grads
