"""Keeps a non-finite step out of a state."""

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from sal_optax._core.xla_workarounds import prevent_fusion


def all_finite(*values: ArrayLike | None) -> jax.Array:
    """Whether every element of `values` is finite. `None` is ignored."""
    return jnp.all(jnp.array([jnp.all(jnp.isfinite(x)) for x in values if x is not None]))


def select_if_valid[T](is_valid: jax.Array, new_state: T, old_state: T) -> T:
    """Returns `new_state` if `is_valid` is true, and otherwise `old_state`."""
    return optax.tree.where(prevent_fusion(is_valid), new_state, old_state)
