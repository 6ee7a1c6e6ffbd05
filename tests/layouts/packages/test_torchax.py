"""PyTorch models of Transformers, which torchax converts to a function and a flat dict."""

import jax
import pytest
import torch
import torchax
import transformers

from ..notation import make_tokens
from .checks import (
    assert_requires_tracing,
    compute_next_token_loss,
    format_matrices,
    make_token_tasks,
    measure_relative_forgetting,
)


def make_tiny_llama():
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=64,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=1,
        num_attention_heads=2,
        attn_implementation="eager",
    )
    model = transformers.LlamaForCausalLM(config).eval()
    arrays, apply_fn = torchax.extract_jax(model)
    params = {name: arrays.pop(name) for name, _ in model.named_parameters()}

    def compute_logits(params, tokens):
        return apply_fn(params | arrays, (tokens,), {"use_cache": False, "return_dict": False})[0]

    return compute_logits, jax.device_put(params)


def test_llama_layouts():
    compute_logits, params = make_tiny_llama()
    assert_requires_tracing(params)
    projections = ("q", "k", "v", "o", "gate", "up", "down")
    assert format_matrices(compute_logits, params, make_tokens(2, 8)) == {
        "embed_tokens/weight": "eo",
        "lm_head/weight": "oi",
        **{f"{name}_proj/weight": "oi" for name in projections},
    }


@pytest.fixture(scope="module")
def relative_forgetting():
    compute_logits, params = make_tiny_llama()

    def compute_loss(params, batch):
        return compute_next_token_loss(compute_logits(params, batch), batch)

    return measure_relative_forgetting(compute_loss, params, *make_token_tasks(64))


def test_tiny_llama_forgets_less_than_under_adam(relative_forgetting):
    assert relative_forgetting < 1


@pytest.mark.xfail(strict=True, reason="protect() retains 0.71 of Adam's forgetting on this model")
def test_tiny_llama_forgets_half_as_much(relative_forgetting):
    assert relative_forgetting < 0.5
