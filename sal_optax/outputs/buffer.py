"""Fixed-size storage of reference rows, in which every reference has an equal share."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

_EMPTY = np.iinfo(np.int32).max


class Rows(NamedTuple):
    """Reference examples. Every array has them on its first axis."""

    inputs: tuple[jax.Array, ...]  # the leaves of a batch
    targets: tuple[Any, ...]  # for each term
    masks: tuple[jax.Array, ...]  # for each term, the positions that are no padding


class Buffer(NamedTuple):
    """Rows sorted by priority, so that the occupied ones lead and references alternate."""

    rows: Rows
    priorities: jax.Array  # each row's index within its own reference

    @property
    def row_count(self) -> jax.Array:
        return jnp.sum(self.priorities != _EMPTY, axis=-1, dtype=jnp.int32)

    def read_rows(self, read_index: jax.Array, count: int) -> Rows:
        """Returns the next `count` occupied rows, cyclically."""
        period = jnp.maximum(self.row_count, 1)
        indices = (read_index % period * count + jnp.arange(count, dtype=jnp.int32)) % period
        return gather_rows(self.rows, indices)

    def add_rows(self, rows: Rows) -> Buffer:
        """Adds one reference, and evicts rows from those that have the most."""
        new_priorities = jnp.arange(len(rows.masks[0]), dtype=jnp.int32)
        joined = jax.tree.map(lambda *x: jnp.concatenate(x), self, Buffer(rows, new_priorities))
        return gather_rows(joined, jnp.argsort(joined.priorities)[: len(self.priorities)])

    def clear(self) -> Buffer:
        """Zeroes every row and marks it as unoccupied."""
        return Buffer(
            jax.tree.map(jnp.zeros_like, self.rows), jnp.full_like(self.priorities, _EMPTY)
        )


def gather_rows[T](tree: T, indices: Any) -> T:
    return jax.tree.map(lambda x: x[indices], tree)


def make_empty_buffer(abstract_rows: Rows, capacity: int) -> Buffer:
    rows = jax.tree.map(lambda x: jnp.zeros((capacity, *x.shape[1:]), x.dtype), abstract_rows)
    return Buffer(rows, jnp.full(capacity, _EMPTY, jnp.int32))
