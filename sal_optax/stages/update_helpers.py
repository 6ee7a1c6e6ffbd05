"""Helpers shared by the `init` and `update` functions of all stages."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sal_optax._core.nonfinite import select_if_valid
from sal_optax._core.numerics import apply_in_float32
from sal_optax._core.sharding import reshard_like
from sal_optax._core.trees import unflatten_like
from sal_optax._core.xla_workarounds import prevent_fusion


def make_scalar(value: float = 0, dtype: Any = jnp.float32) -> jax.Array:
    """Returns a scalar with its own buffer, so that a state that contains it can be donated."""
    return jnp.full((), value, dtype)


def select_next_state(is_finite: jax.Array, new_state: Any, state: Any) -> Any:
    """Returns `new_state` with the sharding of `state` if `is_finite`, and otherwise `state`."""
    return select_if_valid(is_finite, reshard_like(state, new_state), state)


def scale_updates(updates: Any, factor: jax.Array, is_tracked: Sequence[bool]) -> Any:
    """Multiplies the tracked leaves by a scalar or by one factor each, preserving their dtypes."""
    leaves, factor = jax.tree.leaves(updates), prevent_fusion(factor)
    leaf_indices = np.flatnonzero(is_tracked)
    factors = [factor] * len(leaf_indices)
    if factor.ndim:
        indices = list(np.arange(len(leaf_indices), dtype=np.uint32))
        factors = [factor[index] for index in prevent_fusion(indices, used_with=factor)]
    for leaf_index, leaf_factor in zip(leaf_indices, factors, strict=True):
        leaves[leaf_index] = apply_in_float32(leaves[leaf_index], jnp.multiply, leaf_factor)
    return unflatten_like(updates, leaves)


def group_metrics_by_parameter(
    parameter_names: list[str], **metrics: jax.Array
) -> dict[str, dict[str, jax.Array]]:
    """Converts vectors with one element per parameter into one dictionary per parameter."""
    return {
        parameter_name: {name: values[..., index] for name, values in metrics.items()}
        for index, parameter_name in enumerate(parameter_names)
    }
