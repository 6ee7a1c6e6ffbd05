"""The field's ring buffer of recent patterns."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from sal_optax._core.numerics import cast_to_float32, safe_sqrt
from sal_optax._core.patterns import split_direction_and_norm
from sal_optax._core.versions import FORMAT_VERSION


class FieldState(NamedTuple):
    """State of an :class:`EmergenceField`, with H = ``history_length`` and d = ``dimensions``.

    Attributes:
        format_version: The version of the checkpoint format.
        size: The number of occupied slots. They precede the empty ones.
        cursor: The index of the slot for the next pattern.
        history: (H, d) patterns, normalized to unit length.
        offsets: (H,) each pattern's component along the constant unit vector.
        contrasts: (H,) each pattern's norm after subtracting its mean.
        distances: (H, H) pairwise cosine distances, 0 for an empty slot.
    """

    format_version: jax.Array
    size: jax.Array
    cursor: jax.Array
    history: jax.Array
    offsets: jax.Array
    contrasts: jax.Array
    distances: jax.Array


class Query(NamedTuple):
    """A pattern's features as `FieldState` defines them, and its distance to each slot."""

    is_valid: jax.Array
    direction: jax.Array
    centered: jax.Array
    offset: jax.Array
    contrast: jax.Array
    distances: jax.Array


def init_history(history_length: int, dimensions: int) -> FieldState:
    """Returns an empty ring buffer."""
    return FieldState(
        format_version=jnp.full((), FORMAT_VERSION, jnp.int32),
        size=jnp.zeros((), jnp.int32),
        cursor=jnp.zeros((), jnp.int32),
        history=jnp.zeros((history_length, dimensions), jnp.float32),
        offsets=jnp.zeros(history_length, jnp.float32),
        contrasts=jnp.zeros(history_length, jnp.float32),
        distances=jnp.zeros((history_length, history_length), jnp.float32),
    )


def get_occupied_mask(state: FieldState) -> jax.Array:
    """Returns whether each slot contains a pattern."""
    return jnp.arange(len(state.history), dtype=jnp.int32) < state.size


def make_query(state: FieldState, vector: jax.Array) -> Query:
    """Computes the features of the flattened pattern `vector`, in one pass over the history."""
    direction, norm = split_direction_and_norm(vector)
    direction = cast_to_float32(direction)
    mean = jnp.mean(direction)
    centered = direction - mean
    # Equals 1 - cosine, without that formula's catastrophic cancellation for close patterns.
    distances = jnp.sum(jnp.square(state.history - direction[None]), axis=1) / 2
    return Query(
        is_valid=norm > 0,
        direction=direction,
        centered=centered,
        offset=mean * len(direction) ** 0.5,
        contrast=safe_sqrt(jnp.sum(jnp.square(centered))),
        distances=jnp.where(get_occupied_mask(state), distances, 0),
    )


def append_pattern(state: FieldState, query: Query) -> FieldState:
    """Overwrites the oldest pattern with `query`, if `query` is valid."""
    capacity = len(state.history)
    slot = jnp.where(query.is_valid, state.cursor, capacity)  # Out-of-bounds writes are dropped.

    def write_slot(array: jax.Array, value: jax.Array) -> jax.Array:
        return array.at[slot].set(value, mode="drop")

    increment = query.is_valid.astype(jnp.int32)
    distances = jnp.where(jnp.arange(capacity, dtype=jnp.int32) == slot, 0, query.distances)
    return state._replace(
        size=jnp.minimum(state.size + increment, capacity),
        cursor=(state.cursor + increment) % capacity,
        history=write_slot(state.history, query.direction),
        offsets=write_slot(state.offsets, query.offset),
        contrasts=write_slot(state.contrasts, query.contrast),
        distances=write_slot(state.distances, distances).at[:, slot].set(distances, mode="drop"),
    )
