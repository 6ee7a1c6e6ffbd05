"""Infers from the parameters' displacement whether a transformation precedes the optimizer.

Before the optimizer, parameters move against the transformation's input. After it they move with
that input, and a penalty gradient would make them diverge.
"""

from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from sal_optax._core.numerics import cast_to_float32
from sal_optax._core.sharding import replicate_arrays

_SAMPLE_SIZE = 256  # The number of tracked elements, spread over the model.
_AFTER_THRESHOLD, _BEFORE_THRESHOLD = 3, 10  # In standard deviations of a sign test.
CHAIN_ORDER_LABELS = ("right", "wrong: after the optimizer, it does nothing")


class ChainOrderState(NamedTuple):
    """A sign test on a sample of elements, each of which votes once per observation."""

    last_updates: jax.Array
    last_params: jax.Array
    vote_count: jax.Array
    vote_margin: jax.Array  # The votes for "after" minus those for "before".

    @classmethod
    def unknown(cls) -> ChainOrderState:
        shapes = (_SAMPLE_SIZE, _SAMPLE_SIZE, (), ())
        return cls(*(jnp.zeros(shape, jnp.float32) for shape in shapes))

    @property
    def after_optimizer(self) -> jax.Array:
        return self.vote_margin > _AFTER_THRESHOLD * jnp.sqrt(self.vote_count)

    @property
    def is_final(self) -> jax.Array:
        """Only "before" is final: a penalty can temporarily move parameters with the input."""
        return -self.vote_margin > _BEFORE_THRESHOLD * jnp.sqrt(self.vote_count)

    def observe(self, updates: Iterable[jax.Array], params: Iterable[jax.Array]) -> ChainOrderState:
        """Compares the last observed updates with the displacement since, and stores new ones."""
        param_sample = _sample_elements(params)
        votes = jnp.sign(self.last_updates) * jnp.sign(param_sample - self.last_params)
        votes = jnp.where(self.is_final, 0, votes)
        totals = self.vote_count + jnp.sum(jnp.abs(votes)), self.vote_margin + jnp.sum(votes)
        return ChainOrderState(_sample_elements(updates), param_sample, *totals)

    def replace_updates(self, updates: Iterable[jax.Array]) -> ChainOrderState:
        """Replaces the updates of the last observation."""
        return self._replace(last_updates=_sample_elements(updates))


def _sample_elements(arrays: Iterable[jax.Array]) -> jax.Array:
    """Samples each array's middle row, as a border pixel or a padding token has no gradient."""
    arrays = [jnp.atleast_1d(x) for x in arrays if x.size] or [jnp.zeros(1)]
    arrays = arrays[:: -(-len(arrays) // _SAMPLE_SIZE)]
    count = _SAMPLE_SIZE // len(arrays)
    rows = [x[(*(size // 2 for size in x.shape[:-1]), slice(count))] for x in arrays]
    sample = jnp.concatenate(replicate_arrays(list(map(cast_to_float32, rows))))
    return jnp.nan_to_num(jnp.pad(sample, (0, _SAMPLE_SIZE - len(sample))))
