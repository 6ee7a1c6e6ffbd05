"""The models that several scenario modules share, besides the default MLP."""

import jax
import jax.numpy as jnp
import optax

from sal_optax.bench.data.objectives import SQUARED_ERROR, TEXT_LOSS
from sal_optax.bench.data.samplers import IGNORE_INDEX
from sal_optax.bench.models import CNN, GPT
from sal_optax.bench.models.mlp import HE_NORMAL, make_he_mlp
from sal_optax.bench.training.supervised import Trainer


def _compute_masked_loss(logits: jax.Array, targets: jax.Array) -> jax.Array:
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.maximum(targets, 0))
    return losses.mean(1, where=targets != IGNORE_INDEX)


SMALL_CNN = Trainer(CNN((16, 32), 64, HE_NORMAL, head_name="Perceptron_0"))
REGRESSOR = Trainer(make_he_mlp((64, 64, 1)), SQUARED_ERROR)
SMALL_GPT = Trainer(GPT(32, 2, 2), TEXT_LOSS._replace(loss=_compute_masked_loss))
