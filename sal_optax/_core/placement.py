"""Reads arrays out of refs and host memory for a computation, and writes results back."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sal_optax._core.checks import is_traced


def is_ref(leaf: Any) -> bool:
    """Whether a leaf is a mutable `jax.Ref`, as in an NNX variable with `ref=True`."""
    return isinstance(leaf, jax.Ref)


def is_offloaded(leaf: Any) -> bool:
    """Whether a leaf is a JAX array in host memory, such as `pinned_host`."""
    if not isinstance(leaf, jax.Array) or is_ref(leaf):
        return False
    # On a CPU, the type of a `jit` result does not record its `out_shardings`' memory kind.
    is_pinned = not is_traced(leaf) and leaf.sharding.memory_kind == "pinned_host"
    return is_pinned or jax.typeof(leaf).memory_space == jax.memory.Space.Host


def read_refs[T](tree: T) -> T:
    """Replaces each ref with its current value."""
    return jax.tree.map(lambda leaf: leaf[...] if is_ref(leaf) else leaf, tree)


def load_arrays[T](tree: T, *, lazily: bool = False) -> T:
    """Returns `tree` with arrays that a computation on the device accepts.

    Args:
        tree: Any pytree. Refs are read, and offloaded arrays are copied to device memory.
        lazily: Whether to return offloaded arrays as NumPy arrays where possible. Only those that
            the caller computes with then occupy device memory.
    """

    def load_leaf(leaf: Any) -> Any:
        if not is_offloaded(leaf):
            return leaf
        is_key = jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        if lazily and not is_traced(leaf) and not is_key and leaf.is_fully_addressable:
            return np.asarray(leaf)
        return jax.device_put(leaf, jax.memory.Space.Device)

    return jax.tree.map(load_leaf, read_refs(tree))


def store_like(original: Any, array: Any) -> Any:
    """Returns `array` in the memory space of `original`. A ref is updated in place."""
    if is_ref(original):
        original[...] = array
        return original
    if not is_offloaded(original):
        return array
    return jax.device_put(array, jax.memory.Space.Host if is_traced(array) else original.sharding)
