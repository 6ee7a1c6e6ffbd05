"""Tunix's NNX models with Qwix's LoRA, where only the adapters are trained."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import qwix
from flax import nnx
from tunix.models.gemma3 import model as gemma3
from tunix.models.llama3 import model as llama3

from ..notation import make_tokens
from .checks import (
    assert_requires_tracing,
    compute_next_token_loss,
    format_matrices,
    make_token_tasks,
    measure_relative_forgetting,
)


def make_inputs(batch):
    count, length = batch.shape
    positions = jnp.broadcast_to(jnp.arange(length), batch.shape)
    return batch, positions, None, jnp.tril(jnp.ones((count, length, length), bool))


def add_lora(model):
    provider = qwix.LoraProvider(module_path=".*einsum|.*_proj", rank=4, alpha=8.0)
    example = make_inputs(jnp.ones((2, 8), jnp.int32))
    return qwix.apply_lora_to_model(model, provider, *example, rngs=nnx.Rngs(1))


def split_model(model, trained):
    graph, params, frozen = nnx.split(model, trained, ...)

    def logits(params, frozen, batch):
        return nnx.merge(graph, params, frozen, copy=True)(*make_inputs(batch))[0]

    return logits, params, frozen


def test_llama_3_at_full_size():
    config = llama3.ModelConfig.llama3p2_1b()
    model = nnx.eval_shape(lambda: llama3.Llama3(config, rngs=nnx.Rngs(0)))
    logits, params, frozen = split_model(model, nnx.Param)
    assert_requires_tracing(params)
    assert format_matrices(logits, params, frozen, make_tokens(1, 8)) == {
        "embedder/input_embedding": "eo",
        **{f"{name}_proj/w": "ioo" for name in "qkv"},
        "o_proj/w": "iio",
        **{f"{name}_proj/kernel": "io" for name in ("gate", "up", "down")},
    }


def test_adapters_of_gemma_3_at_full_size():
    config = gemma3.ModelConfig.gemma3_270m()
    model = nnx.eval_shape(lambda: add_lora(gemma3.Gemma3(config, rngs=nnx.Rngs(0))))
    logits, params, frozen = split_model(model, nnx.LoRAParam)
    assert_requires_tracing(params)
    assert format_matrices(logits, params, frozen, make_tokens(1, 8)) == {
        "q_einsum/w_lora_a": "io",
        "q_einsum/w_lora_b": "ioo",
        "kv_einsum/w_lora_a": "io",
        "kv_einsum/w_lora_b": "iooo",
        "attn_vec_einsum/w_lora_a": "iio",
        "attn_vec_einsum/w_lora_b": "io",
        **{f"{name}_proj/kernel_lora_{ab}": "io" for name in ("gate", "up", "down") for ab in "ab"},
    }


@pytest.fixture(scope="module")
def relative_forgetting():
    sizes = {"num_layers": 1, "num_embed": 64, "embed_dim": 32, "hidden_dim": 48, "head_dim": 8}
    config = dataclasses.replace(gemma3.ModelConfig.gemma3_270m(), param_dtype=jnp.float32, **sizes)
    base, random = gemma3.Gemma3(config, rngs=nnx.Rngs(0)), np.random.default_rng(0)

    def randomize_matrix(x):  # Tunix expects a checkpoint, and leaves its MLPs at zero
        return jnp.asarray(random.normal(0, 32**-0.5, x.shape), x.dtype) if x.ndim > 1 else x

    nnx.update(base, jax.tree.map(randomize_matrix, nnx.state(base, nnx.Param)))
    logits, params, frozen = split_model(add_lora(base), nnx.LoRAParam)

    def loss_fn(params, batch):
        return compute_next_token_loss(logits(params, frozen, batch), batch)

    return measure_relative_forgetting(loss_fn, params, *make_token_tasks(64))


def test_tiny_adapters_forget_less_than_under_adam(relative_forgetting):
    assert relative_forgetting < 0.7


@pytest.mark.xfail(strict=True, reason="adapters that must learn everything are under-regularized")
def test_tiny_adapters_forget_half_as_much(relative_forgetting):
    assert relative_forgetting < 0.5
