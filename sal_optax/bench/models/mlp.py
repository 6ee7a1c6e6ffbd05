"""The multilayer perceptron, and two models composed of it."""

import functools
from typing import Any, Literal

import flax.linen as nn
import jax

OUTPUT_SIZE = 10
LECUN_NORMAL = nn.initializers.lecun_normal()
HE_NORMAL = nn.initializers.variance_scaling(2, "fan_in", "normal")


class MLP(nn.Module):
    """Dense layers with ReLU between them. The last of `widths` is the output size."""

    widths: tuple[int, ...] = (256, 256, OUTPUT_SIZE)
    normalization: Literal["layer", "batch"] | None = None
    kernel_init: Any = LECUN_NORMAL

    @nn.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        x = inputs.reshape(len(inputs), -1)
        for width in self.widths[:-1]:
            x = nn.Dense(width, kernel_init=self.kernel_init)(x)
            if self.normalization == "layer":
                x = nn.LayerNorm()(x)
            elif self.normalization == "batch":
                is_training = self.is_mutable_collection("batch_stats")
                x = nn.BatchNorm(use_running_average=not is_training, momentum=0.9)(x)
            x = nn.relu(x)
        return nn.Dense(self.widths[-1], kernel_init=self.kernel_init)(x)


make_he_mlp = functools.partial(MLP, kernel_init=HE_NORMAL)


class Autoencoder(nn.Module):
    """Reconstructs flattened images through a 16-dimensional bottleneck."""

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        latent = make_he_mlp((64, 16), name="Perceptron_0")(images)
        return nn.sigmoid(make_he_mlp((64, images[0].size), name="Perceptron_1")(latent))


class ActorCritic(nn.Module):
    """Returns the logits of two actions and the state value, from separate networks."""

    @nn.compact
    def __call__(self, states: jax.Array) -> tuple[jax.Array, jax.Array]:
        logits = make_he_mlp((64, 64, 2), name="Perceptron_0")(states)
        return logits, make_he_mlp((64, 64, 1), name="Perceptron_1")(states)[:, 0]
