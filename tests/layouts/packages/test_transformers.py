"""The Flax models of Transformers 4, whose GPT-2 stores each `kernel` transposed."""

import functools

import jax
import transformers

from ..notation import format_inferred, format_traced, make_tokens
from .checks import (
    assert_protects,
    assert_requires_tracing,
    compute_next_token_loss,
    format_matrices,
    make_token_tasks,
)


def make_abstract_model(model_class, config):
    model = model_class(config, _do_init=False)
    init = functools.partial(model.init_weights, input_shape=(1, 8))
    return lambda p, batch: model(batch, params=p).logits, jax.eval_shape(init, jax.random.key(0))


def test_gpt_2_at_full_size():
    logits, params = make_abstract_model(
        transformers.FlaxGPT2LMHeadModel, transformers.GPT2Config()
    )
    assert_requires_tracing(params)
    assert format_matrices(logits, params, make_tokens(1, 8)) == {
        **{f"{name}/kernel": "oi" for name in ("c_attn", "c_proj", "c_fc")},
        **{f"{name}/embedding": "eo" for name in ("wte", "wpe")},
    }


def test_bert_layouts_are_inferred():
    config = transformers.BertConfig(num_hidden_layers=2)
    logits, params = make_abstract_model(transformers.FlaxBertForMaskedLM, config)
    assert format_inferred(params) == format_traced(logits, params, make_tokens(1, 8))


def test_tiny_gpt_2_forgets_less():
    config = transformers.GPT2Config(vocab_size=64, n_positions=8, n_embd=32, n_layer=1, n_head=2)
    model = transformers.FlaxGPT2LMHeadModel(config)

    def loss_fn(params, batch):
        return compute_next_token_loss(model(batch, params=params).logits, batch)

    assert_protects(loss_fn, model.params, *make_token_tasks(64))
