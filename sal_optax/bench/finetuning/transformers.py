"""Pythia, Llama-style and BERT checkpoints as functions of flat weights with stacked layers."""

import collections
import dataclasses
import functools
import re
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from sal_optax.bench.models import Weights, checkpoints

_SUPPORTED_CONFIG = {
    "model_type": ["gpt_neox", "llama", "bert"],
    "hidden_act": ["gelu", "silu"],
    "rope_scaling": [None],
    "use_parallel_residual": [True],
    "position_embedding_type": ["absolute"],
}
_PREFIX = re.compile(r"^(gpt_neox\.|model\.|encoder\.)")
_LAYER = re.compile(r"layers?\.(\d+)\.(.+)")
_UNUSED = re.compile(r"pooler\.|inv_freq|attention\.(masked_)?bias")


@dataclasses.dataclass(frozen=True)
class Architecture:
    model_type: str
    head_count: int
    head_size: int
    rotary_size: int
    rotary_base: float
    norm_epsilon: float
    start_token: int


def load_transformer(checkpoint: str) -> tuple[Architecture, Weights]:
    """Stacks the layers under `layers.`, with each matrix as (layers, inputs, outputs)."""
    config = checkpoints.read_config(checkpoint, _SUPPORTED_CONFIG)
    head_size = config["hidden_size"] // config["num_attention_heads"]
    architecture = Architecture(
        model_type=config["model_type"],
        head_count=config["num_attention_heads"],
        head_size=head_size,
        rotary_size=int(head_size * config.get("rotary_pct", 1)),
        rotary_base=config.get("rope_theta", config.get("rotary_emb_base", 0)),
        norm_epsilon=config.get("rms_norm_eps") or config["layer_norm_eps"],
        start_token=config.get("bos_token_id", 0),
    )
    weights, layers = {}, collections.defaultdict(dict)
    for stored_name, weight in checkpoints.read_weights(checkpoint).items():
        if _UNUSED.search(name := _PREFIX.sub("", stored_name)):
            continue
        if match := _LAYER.match(name):
            layers[f"layers.{match[2]}"][int(match[1])] = weight.T
        else:
            weights[name] = weight
    stacks = {name: jnp.stack([x[i] for i in range(len(x))]) for name, x in layers.items()}
    return architecture, weights | stacks


def _apply_linear(weights: Mapping[str, Any], name: str, x: jax.Array) -> jax.Array:
    return x @ weights[f"{name}.weight"] + weights.get(f"{name}.bias", 0)


def _apply_norm(
    model: Architecture, weights: Mapping[str, Any], name: str, x: jax.Array
) -> jax.Array:
    if model.model_type != "llama":
        x -= jnp.mean(x, axis=-1, keepdims=True)
    x *= jax.lax.rsqrt(jnp.mean(jnp.square(x), axis=-1, keepdims=True) + model.norm_epsilon)
    return x * weights[f"{name}.weight"] + weights.get(f"{name}.bias", 0)


def _split_heads(model: Architecture, x: jax.Array) -> jax.Array:
    return x.reshape(*x.shape[:2], -1, model.head_size)


def _rotate(model: Architecture, x: jax.Array, positions: jax.Array) -> jax.Array:
    half = model.rotary_size // 2
    angles = positions[:, None, None] * model.rotary_base ** (-jnp.arange(half) / half)
    first, second, rest = jnp.split(x, [half, 2 * half], axis=-1)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1)


def _attend(query: jax.Array, key: jax.Array, value: jax.Array, mask: jax.Array) -> jax.Array:
    attended = jax.nn.dot_product_attention(query, key, value, mask=mask)
    return attended.reshape(*attended.shape[:2], -1)


def _get_layers(weights: Weights) -> Weights:
    return {
        name.removeprefix("layers."): x for name, x in weights.items() if name.startswith("layers.")
    }


def _apply_decoder_layer(
    model: Architecture, positions: jax.Array, x: jax.Array, inputs: tuple[Weights, Any]
) -> tuple[jax.Array, Any]:
    layer, cache = inputs
    linear, norm = (
        functools.partial(_apply_linear, layer),
        functools.partial(_apply_norm, model, layer),
    )
    is_llama, normalized = model.model_type == "llama", norm("input_layernorm", x)
    if is_llama:
        query, key, value = (
            _split_heads(model, linear(f"self_attn.{n}_proj", normalized)) for n in "qkv"
        )
    else:
        fused = _split_heads(model, linear("attention.query_key_value", normalized))
        query, key, value = (fused[:, :, index::3] for index in range(3))
    query, key = _rotate(model, query, positions), _rotate(model, key, positions)
    if cache is not None:
        key, value = cache = tuple(
            old.at[:, positions].set(new) for old, new in zip(cache, (key, value), strict=True)
        )
    attended = _attend(
        query, key, value, (jnp.arange(key.shape[1]) <= positions[:, None])[None, None]
    )
    if is_llama:
        x += linear("self_attn.o_proj", attended)
        normalized = norm("post_attention_layernorm", x)
        hidden = jax.nn.silu(linear("mlp.gate_proj", normalized)) * linear(
            "mlp.up_proj", normalized
        )
        return x + linear("mlp.down_proj", hidden), cache
    hidden = jax.nn.gelu(
        linear("mlp.dense_h_to_4h", norm("post_attention_layernorm", x)), approximate=False
    )
    return x + linear("attention.dense", attended) + linear("mlp.dense_4h_to_h", hidden), cache


def _apply_decoder(
    model: Architecture, weights: Weights, tokens: jax.Array, positions: jax.Array, cache: Any
) -> tuple[jax.Array, Any]:
    embedding = weights["embed_tokens.weight" if model.model_type == "llama" else "embed_in.weight"]
    apply_layer = functools.partial(_apply_decoder_layer, model, positions)
    x, cache = jax.lax.scan(apply_layer, embedding[tokens], (_get_layers(weights), cache))
    x = _apply_norm(
        model, weights, "norm" if model.model_type == "llama" else "final_layer_norm", x
    )
    return x @ weights.get("embed_out.weight", weights.get("lm_head.weight", embedding)).T, cache


def compute_logits(model: Architecture, weights: Weights, tokens: jax.Array) -> jax.Array:
    return _apply_decoder(model, weights, tokens, jnp.arange(tokens.shape[1]), None)[0]


@functools.partial(jax.jit, static_argnums=(0, 4))
def sample_tokens(
    model: Architecture, weights: Weights, key: jax.Array, first_tokens: jax.Array, length: int
) -> jax.Array:
    """Continues each of `first_tokens` to `length` tokens, at temperature 1."""
    layer_count, width = weights["layers.input_layernorm.weight"].shape
    if model.model_type == "llama":
        width = weights["layers.self_attn.k_proj.weight"].shape[-1]
    cache = jnp.zeros(
        (layer_count, len(first_tokens), length, width // model.head_size, model.head_size)
    )

    def sample_next(carry: Any, position: jax.Array) -> tuple[Any, jax.Array]:
        tokens, cache = carry
        logits, cache = _apply_decoder(model, weights, tokens[:, None], position[None], cache)
        return (
            jax.random.categorical(jax.random.fold_in(key, position), logits[:, 0]),
            cache,
        ), tokens

    return jax.lax.scan(sample_next, (first_tokens, (cache, cache)), jnp.arange(length))[1].T


def compute_embeddings(model: Architecture, weights: Weights, tokens: jax.Array) -> jax.Array:
    """Returns BERT's mean-pooled unit embeddings. Token 0 is padding."""
    is_token = tokens > 0

    def apply_layer(x: jax.Array, layer: Weights) -> tuple[jax.Array, None]:
        linear, norm = (
            functools.partial(_apply_linear, layer),
            functools.partial(_apply_norm, model, layer),
        )
        query, key, value = (
            _split_heads(model, linear(f"attention.self.{n}", x)) for n in ("query", "key", "value")
        )
        attended = linear(
            "attention.output.dense", _attend(query, key, value, is_token[:, None, None])
        )
        x = norm("attention.output.LayerNorm", x + attended)
        hidden = jax.nn.gelu(linear("intermediate.dense", x), approximate=False)
        return norm("output.LayerNorm", x + linear("output.dense", hidden)), None

    x = weights["embeddings.word_embeddings.weight"][tokens]
    x += weights["embeddings.position_embeddings.weight"][: tokens.shape[1]]
    x += weights["embeddings.token_type_embeddings.weight"][0]
    x, _ = jax.lax.scan(
        apply_layer, _apply_norm(model, weights, "embeddings.LayerNorm", x), _get_layers(weights)
    )
    pooled = jnp.sum(x * is_token[..., None], axis=1)
    return pooled / jnp.linalg.norm(pooled, axis=-1, keepdims=True)
