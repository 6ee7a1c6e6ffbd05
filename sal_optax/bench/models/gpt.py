"""A pre-norm decoder-only transformer, for training from scratch and for GPT-2 checkpoints."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

type KVCache = tuple[jax.Array, jax.Array]  # each (batch, positions, heads, head size)

_GPT2_NAMES = {
    "tokens": "wte",
    "positions": "wpe",
    "qkv": "attn.c_attn",
    "mix": "attn.c_proj",
    "up": "mlp.c_fc",
    "down": "mlp.c_proj",
    "head": "lm_head",
}


class GPT(nn.Module):
    """A language model with unrolled layers. `dtype` is that of the arithmetic."""

    width: int = 192
    layer_count: int = 3
    head_count: int = 4
    vocabulary_size: int = 256
    tied: bool = False
    dtype: Any = jnp.float32
    max_length: int | None = None  # defaults to the length of the input
    mlp_width: int | None = None  # defaults to 4 * width
    activation: Callable[[jax.Array], jax.Array] = nn.gelu
    epsilon: float = 1e-6
    # GPT-2's layer names, no output bias, and attention that supports the options below and a cache
    gpt2_format: bool = False
    scale_by_head_size: bool = True
    scale_by_layer_index: bool = False

    def __call__(self, tokens: jax.Array) -> jax.Array:
        """Returns next-token logits."""
        return self.decode(tokens)[0]

    @nn.compact
    def decode(
        self, tokens: jax.Array, caches: list[KVCache] | None = None, start: Any = 0
    ) -> tuple[jax.Array, list[KVCache]]:
        """Returns the logits and each layer's cache, for `tokens` at positions from `start`."""
        config, length = self.clone(parent=None, name=None), tokens.shape[1]
        embed = functools.partial(_make_layer, config, nn.Embed, features=self.width)
        embedding = embed("tokens", num_embeddings=self.vocabulary_size)
        positions = embed("positions", num_embeddings=self.max_length or length)
        x, new_caches = embedding(tokens) + positions(start + jnp.arange(length)), []
        for index, cache in enumerate(caches or [None] * self.layer_count):
            name = f"h_{index}" if self.gpt2_format else None
            x, cache = Block(lambda: config, index, name=name)(x, cache, start)
            new_caches.append(cache)
        x = _make_norm(config, "ln_f")(x)
        if self.tied:
            return embedding.attend(x), new_caches
        options = {"features": self.vocabulary_size, "use_bias": not self.gpt2_format}
        return _make_layer(config, nn.Dense, "head", **options)(x), new_caches


def _make_layer(config: GPT, layer_type: Any, name: str, **options: Any) -> Any:
    name = _GPT2_NAMES[name] if config.gpt2_format else name
    return layer_type(dtype=config.dtype, name=name, **options)


def _make_norm(config: GPT, gpt2_name: str) -> nn.LayerNorm:
    name = gpt2_name if config.gpt2_format else None
    return nn.LayerNorm(config.epsilon, config.dtype, name=name)


class Block(nn.Module):
    """Causal self-attention and a feed-forward layer, each after a LayerNorm."""

    get_config: Callable[[], GPT]  # Flax would adopt a module-valued field as a submodule
    index: int

    @nn.compact
    def __call__(self, x: jax.Array, cache: KVCache | None, start: Any) -> tuple[Any, KVCache]:
        config, (batch_size, length, width) = self.get_config(), x.shape
        dense = functools.partial(_make_layer, config, nn.Dense)
        qkv = dense("qkv", features=3 * width)(_make_norm(config, "ln_1")(x))
        head_shape = batch_size, length, config.head_count, -1
        query, key, value = (part.reshape(head_shape) for part in jnp.split(qkv, 3, -1))
        if config.gpt2_format:
            if cache is not None:
                key = jax.lax.dynamic_update_slice_in_dim(cache[0], key, start, axis=1)
                value = jax.lax.dynamic_update_slice_in_dim(cache[1], value, start, axis=1)
            if not config.scale_by_head_size:
                query *= query.shape[-1] ** 0.5
            if config.scale_by_layer_index:
                query /= self.index + 1
            mask = jnp.arange(key.shape[1]) <= start + jnp.arange(length)[:, None]
            attended = nn.dot_product_attention(query, key, value, mask=mask)
        else:
            use_cudnn = config.dtype == jnp.bfloat16 and jax.default_backend() == "gpu"
            attended = jax.nn.dot_product_attention(
                query, key, value, is_causal=True, implementation="cudnn" if use_cudnn else "xla"
            )
        x = x + dense("mix", features=width)(attended.reshape(x.shape))
        hidden = dense("up", features=config.mlp_width or 4 * width)(_make_norm(config, "ln_2")(x))
        return x + dense("down", features=width)(config.activation(hidden)), (key, value)
