"""The benchmark models, in Flax Linen.

Flax derives each layer's initial weights from its name, so renaming a layer changes the scores.
"""

import flax.linen as nn
import jax

from sal_optax.bench.models.convolutional import CNN, ResNet
from sal_optax.bench.models.gpt import GPT
from sal_optax.bench.models.mlp import MLP, OUTPUT_SIZE

__all__ = ["CNN", "GPT", "MLP", "MODELS", "OUTPUT_SIZE", "ResNet", "Weights"]

type Weights = dict[str, jax.Array]  # flat, with names such as "h_0.mlp.c_fc.kernel"

MODELS: dict[str, nn.Module] = {
    "mlp": MLP(),
    "mlp-norm": MLP(normalization="layer"),
    "cnn": CNN(),
    "resnet": ResNet(),
    "transformer": GPT(),
    "transformer-small": GPT(width=64, layer_count=2),
}
