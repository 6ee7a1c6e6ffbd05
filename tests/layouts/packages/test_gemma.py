"""Google DeepMind's `gemma`: Linen modules whose weights are the operands of einsums."""

import dataclasses

import jax
import jax.numpy as jnp
from gemma import gm

from ..notation import make_tokens
from .checks import (
    assert_protects,
    assert_requires_tracing,
    compute_next_token_loss,
    format_matrices,
    make_token_tasks,
)

GEMMA_3 = {
    "embedder/input_embedding": "eo",
    "q_einsum/w": "oio",
    "kv_einsum/w": "ooio",
    "attn_vec_einsum/w": "iio",
    "mlp/gating_einsum": "ooi",
    "mlp/linear": "io",
}


def make_logits_fn(model):
    return lambda params, batch: model.apply({"params": params}, tokens=batch).logits


def get_parameter_shapes(model):
    return jax.eval_shape(lambda x: model.init(jax.random.key(0), tokens=x), make_tokens(1, 8))[
        "params"
    ]


def make_tiny_model():
    full = gm.nn.Gemma3_1B.config
    sizes = {"num_embed": 64, "embed_dim": 32, "hidden_dim": 48, "num_heads": 2, "head_dim": 8}
    config = dataclasses.replace(full, attention_types=full.attention_types[:1], **sizes)
    return gm.nn.Gemma3_1B(config=config, dtype=jnp.float32)


def test_gemma_3_at_full_size():
    model = gm.nn.Gemma3_1B()
    params = get_parameter_shapes(model)
    assert_requires_tracing(params)
    assert format_matrices(make_logits_fn(model), params, make_tokens(1, 8)) == GEMMA_3


def test_gemma_lora_layouts():
    model = gm.nn.LoRA(rank=4, model=make_tiny_model())
    adapters = {"lora/a": "iio io", "lora/b": "io ioo iooo"}  # the rank is a's output and b's input
    assert (
        format_matrices(make_logits_fn(model), get_parameter_shapes(model), make_tokens(1, 8))
        == GEMMA_3 | adapters
    )


def test_tiny_gemma_forgets_less():
    model, (old, new) = make_tiny_model(), make_token_tasks(64)
    params = jax.jit(lambda: model.init(jax.random.key(0), tokens=old))()["params"]
    logits = make_logits_fn(model)
    assert_protects(
        lambda p, batch: compute_next_token_loss(logits(p, batch), batch), params, old, new
    )
