"""Batched reservoir sampling, and gathers and scatters on the slots of a replay buffer.

A slot index equal to the capacity is a sentinel for "no slot": nothing is written there.
"""

from typing import Any

import jax
import jax.numpy as jnp

_MAX_COUNT = jnp.iinfo(jnp.int32).max


def _count_cumulatively(mask: jax.Array) -> jax.Array:
    return jnp.cumsum(mask, dtype=jnp.int32)


def _find_nth_true(mask: jax.Array, ranks: jax.Array) -> jax.Array:
    """Returns the index of the true entry of each zero-based rank, or the sentinel."""
    return jnp.sum(_count_cumulatively(mask)[None] <= ranks[:, None], axis=1, dtype=jnp.int32)


def count_true(mask: jax.Array) -> jax.Array:
    """Returns the number of true entries as an int32."""
    return jnp.sum(mask, dtype=jnp.int32)


def add_saturating(total: jax.Array, increment: jax.Array) -> jax.Array:
    """Adds without overflowing int32."""
    return total + jnp.minimum(increment, _MAX_COUNT - total)


def choose_slots(
    key: jax.Array,
    seen_count: jax.Array,
    is_valid: jax.Array,
    is_vacant: jax.Array,
    is_writable: jax.Array,
) -> jax.Array:
    """Returns a slot or the sentinel for each example, as sequential reservoir sampling would.

    Vacant slots are filled first. After that the n-th example replaces each slot with probability
    1 / n, so every example seen so far is equally likely to be stored.

    Args:
        key: A PRNG key.
        seen_count: The number of valid examples before this batch.
        is_valid: Which examples of the batch may be stored.
        is_vacant: Which slots to fill before any example is replaced.
        is_writable: Which slots may be written.
    """
    capacity, ranks = len(is_vacant), _count_cumulatively(is_valid)
    upper_bounds = add_saturating(seen_count, ranks)
    random_slots = jax.random.randint(key, is_valid.shape, 0, upper_bounds, jnp.int32)
    vacant_slots = _find_nth_true(is_vacant, ranks - 1)
    slots = jnp.where(vacant_slots < capacity, vacant_slots, random_slots)
    is_stored = is_valid & (slots < capacity) & gather_rows(is_writable, slots)
    slots = jnp.where(is_stored, slots, capacity)
    # A scatter with duplicate indices is nondeterministic, so only the last example keeps a slot.
    last_ranks = jnp.zeros(capacity + 1, jnp.int32).at[slots].max(ranks)
    return jnp.where(last_ranks[slots] == ranks, slots, capacity)


def select_round_robin(
    mask: jax.Array, start: jax.Array | int, size: int
) -> tuple[jax.Array, jax.Array]:
    """Returns `size` slots of `mask`, cyclically from rank `start`, and which are not repeats."""
    offsets, available_count = jnp.arange(size, dtype=jnp.int32), count_true(mask)
    ranks = (start + offsets) % jnp.maximum(available_count, 1)
    return _find_nth_true(mask, ranks), offsets < available_count


def gather_rows(columns: Any, slots: jax.Array) -> Any:
    """Reads `slots` from every array. The sentinel reads the last row."""
    return jax.tree.map(lambda column: column[jnp.minimum(slots, len(column) - 1)], columns)


def scatter_rows(columns: Any, slots: jax.Array, rows: Any, where: jax.Array | bool = True) -> Any:
    """Writes `rows`, or a scalar, to `slots` of every array."""

    def scatter_column(column: jax.Array, values: Any) -> jax.Array:
        # `checkify` rejects an out-of-bounds index, so a masked row duplicates an active write.
        is_active = (slots < len(column)) & where
        row_indices = jnp.arange(len(slots), dtype=jnp.int32)
        sources = jnp.where(is_active, row_indices, jnp.argmax(is_active).astype(jnp.int32))
        values = jnp.broadcast_to(values, (len(slots), *column.shape[1:]))
        values = jnp.where(is_active.any(), values[sources], column[:1])
        return column.at[jnp.where(is_active.any(), slots[sources], 0)].set(values)

    return jax.tree.map(scatter_column, columns, rows)
