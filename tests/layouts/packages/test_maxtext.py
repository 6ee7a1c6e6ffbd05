"""MaxText, which stacks layers along axis 1 and experts along axis 0."""

from pathlib import Path

import jax.numpy as jnp
import maxtext
import pytest
from flax import nnx
from maxtext.configs import pyconfig
from maxtext.utils import model_creation_utils

from ..notation import format_inferred, format_traced, make_tokens
from .checks import (
    assert_protects,
    assert_requires_tracing,
    compute_next_token_loss,
    format_matrices,
    make_token_tasks,
)

CPU_SETTINGS = {
    "run_name": "layouts",
    "hardware": "cpu",
    "skip_jax_distributed_system": True,
    "enable_checkpointing": False,
    "log_config": False,
    "attention": "dot_product",
    "per_device_batch_size": 2,
    "max_target_length": 8,
    "max_prefill_predict_length": 4,
}
TINY_SETTINGS = {
    "vocab_size": 64,
    "base_emb_dim": 32,
    "base_mlp_dim": 48,
    "base_num_query_heads": 2,
    "base_num_kv_heads": 2,
    "head_dim": 8,
    "base_num_decoder_layers": 3,
    "dtype": "float32",
}

NON_MLP_LAYOUTS = {
    "token_embedder/embedding": "eo",
    **{f"{name}/kernel": "iboo" for name in ("query", "key", "value")},
    "out/kernel": "ibio",
    **{f"{position}_self_attention_layer_norm/scale": "ob" for position in ("pre", "post")},
    "logits_dense/kernel": "io",
}


def make_builder(**settings):
    base = Path(maxtext.__file__).parent / "configs" / "base.yml"
    config = pyconfig.initialize(["", str(base)], **CPU_SETTINGS, **settings)
    return lambda: model_creation_utils.from_config(config, rngs=nnx.Rngs(params=0, dropout=1))


def split_model(model):
    graph, params, rest = nnx.split(model, nnx.Param, ...)

    def logits(params, rest, batch):
        positions = jnp.broadcast_to(jnp.arange(batch.shape[1]), batch.shape)
        return nnx.merge(graph, params, rest, copy=True)(batch, positions, enable_dropout=False)

    return logits, params, rest


def test_llama_2_at_full_size():
    logits, params, rest = split_model(nnx.eval_shape(make_builder(model_name="llama2-7b")))
    mlp = {f"{name}/kernel": "ibo" for name in ("wi_0", "wi_1", "wo")}
    assert format_matrices(logits, params, rest, make_tokens(2, 8)) == NON_MLP_LAYOUTS | mlp
    assert format_inferred(params) == format_traced(logits, params, rest, make_tokens(2, 8))


@pytest.mark.parametrize("sparse", [False, True])
def test_mixtral_at_full_size(sparse):
    build = make_builder(model_name="mixtral-8x7b", sparse_matmul=sparse, megablox=False)
    logits, params, rest = split_model(nnx.eval_shape(build))
    assert_requires_tracing(params)
    input_projection = "bbio" if sparse else "obio"  # dense experts all receive every token
    experts = {
        "MoeBlock_0/wi_0": input_projection,
        "MoeBlock_0/wi_1": input_projection,
        "MoeBlock_0/wo": "bbio",
    }
    expected = NON_MLP_LAYOUTS | experts | {"gate/kernel": "ibo"}
    assert format_matrices(logits, params, rest, make_tokens(2, 8)) == expected


def test_tiny_model_forgets_less():
    logits, params, rest = split_model(make_builder(**TINY_SETTINGS)())

    def loss_fn(params, batch):
        return compute_next_token_loss(logits(params, rest, batch), batch)

    assert_protects(loss_fn, params, *make_token_tasks(64))
