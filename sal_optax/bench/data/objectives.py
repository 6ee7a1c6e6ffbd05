"""Training losses and evaluation metrics."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

type PerExampleFn = Callable[[jax.Array, jax.Array], jax.Array]  # of outputs and targets


class Objective(NamedTuple):
    """A loss, a metric, and a sampler of targets from the model's predictive distribution."""

    name: str
    sign: int  # +1 where a higher score is better
    digits: int
    loss: PerExampleFn
    score: PerExampleFn
    sample_targets: Callable[[jax.Array, jax.Array], jax.Array]  # (key, outputs) -> targets


def _compute_cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    losses = optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), labels)
    return losses.reshape(len(losses), -1).mean(1)


def _compute_accuracy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return 100.0 * (logits.argmax(-1) == labels)


def _compute_squared_error(outputs: jax.Array, targets: jax.Array) -> jax.Array:
    return jnp.square(outputs - targets).mean(-1)


def _add_noise(key: jax.Array, outputs: jax.Array) -> jax.Array:
    return outputs + jax.random.normal(key, outputs.shape)


ACCURACY = Objective(
    "accuracy, %", 1, 1, _compute_cross_entropy, _compute_accuracy, jax.random.categorical
)
TEXT_LOSS = Objective(
    "loss, nats", -1, 3, _compute_cross_entropy, _compute_cross_entropy, jax.random.categorical
)
SQUARED_ERROR = Objective(
    "squared error", -1, 3, _compute_squared_error, _compute_squared_error, _add_noise
)
