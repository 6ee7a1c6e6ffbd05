"""The CNN and the ResNet."""

import functools
import itertools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from sal_optax.bench.models.mlp import LECUN_NORMAL, MLP, OUTPUT_SIZE

# Up to this feature map size, XLA's CPU convolution is ten times slower than a matrix product.
_MAX_PATCH_MAP_SIZE = 4


def _convolve_patches(x: jax.Array, kernel: jax.Array, strides: Any, *_: Any, **__: Any) -> Any:
    """A "SAME" convolution as one matrix product, which is much faster in a `scan` on a CPU."""
    size, stride = len(kernel), strides[0]
    padding = jax.lax.padtype_to_pads(x.shape[1:3], kernel.shape[:2], strides, "SAME")
    x = jnp.pad(x, ((0, 0), *padding, (0, 0)))
    height, width = (extent - size + 1 for extent in x.shape[1:3])
    offsets = itertools.product(range(size), repeat=2)
    patches = [x[:, i : i + height : stride, j : j + width : stride] for i, j in offsets]
    return jnp.concatenate(patches, -1) @ kernel.reshape(-1, kernel.shape[-1])


def _convolve_symmetric(x: jax.Array, kernel: jax.Array, strides: Any, *_: Any, **__: Any) -> Any:
    return _convolve_patches(x, kernel, (1, 1))[:, :: strides[0], :: strides[1]]


make_patch_conv = functools.partial(nn.Conv, conv_general_dilated=_convolve_patches)


class CNN(nn.Module):
    """3 x 3 convolutions of stride 2 on greyscale images, then one hidden dense layer."""

    channels: tuple[int, ...] = (32, 64, 64)
    hidden_width: int = 128
    kernel_init: Any = LECUN_NORMAL
    head_name: str | None = None  # nests the dense layers in a submodule

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        x, init = images[..., None], self.kernel_init
        for channels in self.channels:
            x = nn.relu(make_patch_conv(channels, (3, 3), 2, kernel_init=init)(x))
        if self.head_name:
            return MLP((self.hidden_width, OUTPUT_SIZE), kernel_init=init, name=self.head_name)(x)
        dense = functools.partial(nn.Dense, kernel_init=init)
        return dense(OUTPUT_SIZE)(nn.relu(dense(self.hidden_width)(x.reshape(len(x), -1))))


class ResNet(nn.Module):
    """A stem, then stages of basic blocks. Each later stage doubles the width with stride 2.

    By default it takes greyscale images and uses GroupNorm, so that all state is in the weights.
    With `timm_format` it has timm's stem, padding, BatchNorm and layer names, and returns a list
    with the logits of each of `heads`, which are (name, class count) pairs.
    """

    width: int = 16
    stage_count: int = 3
    blocks_per_stage: int = 1
    timm_format: bool = False
    heads: tuple[tuple[str, int], ...] = ()

    @nn.compact
    def __call__(self, images: jax.Array, train: bool = False) -> Any:
        def convolve(x: jax.Array, name: str, width: int, size: int, stride: int) -> jax.Array:
            if not self.timm_format:
                conv = make_patch_conv(width, (size, size), stride, use_bias=False)
                return nn.GroupNorm(4)(conv(x))
            is_small = x.shape[1] <= _MAX_PATCH_MAP_SIZE
            x = nn.Conv(
                width,
                (size, size),
                stride,
                padding=size // 2,  # symmetric as in PyTorch; "SAME" differs at stride 2
                use_bias=False,
                conv_general_dilated=_convolve_symmetric if is_small else None,
                name=name,
            )(x)
            return nn.BatchNorm(not train, momentum=0.9, name=name.replace("conv", "bn"))(x)

        if self.timm_format:
            x = nn.relu(convolve(images, "conv1", self.width, 7, 2))
            x = nn.max_pool(jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0))), (3, 3), (2, 2))  # x >= 0
        else:
            x = nn.relu(convolve(images[..., None], "conv1", self.width, 3, 2))
        for stage in range(self.stage_count):
            for block in range(self.blocks_per_stage):
                prefix, width = f"layer{stage + 1}_{block}", self.width << stage
                stride = 2 if stage and not block else 1
                branch = nn.relu(convolve(x, f"{prefix}.conv1", width, 3, stride))
                branch = convolve(branch, f"{prefix}.conv2", width, 3, 1)
                shortcut = x if stride == 1 else convolve(x, f"{prefix}.conv3", width, 1, stride)
                x = nn.relu(shortcut + branch)
        if self.timm_format:
            return [nn.Dense(size, name=name)(x.mean((1, 2))) for name, size in self.heads]
        return nn.Dense(OUTPUT_SIZE)(x.mean((1, 2)))
