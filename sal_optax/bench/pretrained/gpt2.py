"""Loads, runs and samples GPT-2 checkpoints, such as distilbert/distilgpt2."""

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import traverse_util

from sal_optax.bench.errors import DataError
from sal_optax.bench.models import GPT, Weights, checkpoints

END_OF_TEXT = "<|endoftext|>"
_ACTIVATIONS = {
    **dict.fromkeys(["gelu_new", "gelu_fast", "gelu_pytorch_tanh"], nn.gelu),
    **dict.fromkeys(["silu", "swish"], nn.silu),
    "gelu": functools.partial(nn.gelu, approximate=False),
    "quick_gelu": lambda x: x * nn.sigmoid(1.702 * x),
    "relu": nn.relu,
    "tanh": nn.tanh,
}
# `reorder_and_upcast_attn` and the dropout rates do not affect inference in float32.
_SUPPORTED_CONFIG = {
    "model_type": ["gpt2"],
    "activation_function": _ACTIVATIONS,
    "add_cross_attention": [False],
    "is_causal": [True],
    "pruned_heads": [None, {}],
    "scale_attn_weights": [True, False],
    "scale_attn_by_inverse_layer_idx": [True, False],
    "tie_word_embeddings": [True, False],
}


def _build_model(checkpoint: str | Path) -> GPT:
    config = checkpoints.read_config(checkpoint, _SUPPORTED_CONFIG)

    def get_number(key: str, default: float | None = None, expected_type: Any = int) -> Any:
        value: Any = default if config.get(key) is None else config[key]
        if not isinstance(value, expected_type) or not 0 < value < math.inf:
            noun = "integer" if expected_type is int else "number"
            raise DataError(
                f"config.json of {checkpoint} needs a positive {noun} for `{key}`, got {value!r}."
            )
        return value

    model = GPT(
        vocabulary_size=get_number("vocab_size"),
        max_length=get_number("n_positions"),
        width=get_number("n_embd"),
        layer_count=get_number("n_layer"),
        head_count=get_number("n_head"),
        mlp_width=get_number("n_inner", 4 * get_number("n_embd")),
        epsilon=get_number("layer_norm_epsilon", 1e-5, int | float),
        activation=_ACTIVATIONS[config.get("activation_function", "gelu_new")],
        tied=config.get("tie_word_embeddings", True),
        scale_by_head_size=config.get("scale_attn_weights", True),
        scale_by_layer_index=config.get("scale_attn_by_inverse_layer_idx", False),
        gpt2_format=True,
        dtype=None,
    )
    if model.width % model.head_count:
        raise DataError(f"In config.json of {checkpoint}, `n_head` must divide `n_embd`.")
    return model


def _convert_name(name: str) -> str:
    name = name.replace("h.", "h_", 1)
    leaf = "embedding" if name.startswith(("wte", "wpe")) else "kernel"
    return name.replace("weight", "scale" if "ln_" in name else leaf)


def load(checkpoint: str | Path) -> tuple[GPT, Weights, Callable[[str], list[int]]]:
    """Returns the model, its flat weights and a function from text to token ids.

    Args:
        checkpoint: A directory or a model name on Hugging Face.

    Raises:
        DataError: A file is missing or corrupt, or config.json has an unsupported entry.
    """
    model = _build_model(checkpoint)
    stored = {
        name.removeprefix("transformer."): weight
        for name, weight in checkpoints.read_weights(checkpoint).items()
        if not name.endswith((".attn.bias", ".attn.masked_bias"))  # causal masks
    }
    if model.tied:
        stored = checkpoints.merge_tied_weights(checkpoint, stored, "wte.weight", "lm_head.weight")
    weights = {_convert_name(k): x.T if k == "lm_head.weight" else x for k, x in stored.items()}
    shapes = jax.eval_shape(model.init, jax.random.key(0), jnp.zeros((1, 1), jnp.int32))
    checkpoints.check_shapes(checkpoint, weights, checkpoints.flatten_weights(shapes["params"]))
    tokenizer = checkpoints.read_tokenizer(checkpoint)

    def encode(text: str) -> list[int]:
        ids = tokenizer.encode(text).ids
        if max(ids, default=0) >= model.vocabulary_size:
            raise DataError(
                f"tokenizer.json of {checkpoint} produced the token id {max(ids)}, but "
                f"`vocab_size` is {model.vocabulary_size}."
            )
        return ids

    return model, weights, encode


def _split_name(name: str) -> tuple[str, ...]:
    module, leaf = name.rsplit(".", 1)
    return *module.split(".", 1), leaf


def run(model: GPT, weights: Weights, tokens: jax.Array, *cache_arguments: Any) -> Any:
    """Returns next-token logits and each layer's key-value cache.

    Args:
        model: The model from `load`.
        weights: Flat weights, as from `load`.
        tokens: Token ids of shape (batch, length).
        *cache_arguments: Optionally, the caches and the start position for `GPT.decode`.
    """
    _check_length(model, tokens.shape[1])
    params = traverse_util.unflatten_dict({_split_name(name): x for name, x in weights.items()})
    return model.apply({"params": params}, tokens, *cache_arguments, method="decode")


def _check_length(model: GPT, length: int) -> None:
    if model.max_length and length > model.max_length:
        raise ValueError(f"The length {length} exceeds the model's {model.max_length} positions.")


@functools.partial(jax.jit, static_argnames=("model", "count", "length"))
def sample(
    model: GPT, weights: Weights, key: jax.Array, first: int, count: int, length: int
) -> jax.Array:
    """Samples token ids of shape (count, length) at temperature 1.

    Args:
        model: The model from `load`.
        weights: Flat weights, as from `load`.
        key: A PRNG key.
        first: The token that precedes every sequence.
        count: The number of sequences.
        length: The number of tokens in each.
    """

    def sample_token(carry: Any, position: jax.Array) -> tuple[Any, jax.Array]:
        token, caches = carry
        logits, caches = run(model, weights, token[:, None], caches, position)
        # The inverse CDF needs one random number per sequence, not one per vocabulary entry.
        cumulative = jnp.cumsum(jax.nn.softmax(logits[:, 0]), axis=-1)
        uniform = jax.random.uniform(jax.random.fold_in(key, position), (count, 1))
        token = jnp.sum(cumulative < uniform * cumulative[:, -1:], axis=-1, dtype=jnp.int32)
        return (token, caches), token

    _check_length(model, length)
    empty = jnp.zeros((count, length, model.head_count, model.width // model.head_count))
    carry = jnp.full(count, first, jnp.int32), [(empty, empty)] * model.layer_count
    return jax.lax.scan(sample_token, carry, jnp.arange(length))[1].T
